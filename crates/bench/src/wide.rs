//! Each feature through each interface, at a usual size and at ten times that.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use qwen_mcp_host::{Host, HostOptions, Launch, ServerConfig, ServerEntry};
use qwen_testkit::mcp::{Mock, MockServer};
use qwen_testkit::{Output, Sandbox};
use serde_json::{Value, json};

use crate::job::{self, Measured, RESULT};
use crate::model::{self, ANSWER, Turn};
use crate::programs::Program;
use crate::{RUNS, interface, median, ms, sandbox, show};

/// Each figure with its name and unit.
pub type Figures = Vec<(&'static str, f64)>;

struct Case {
    name: &'static str,
    /// What `size` counts.
    of: &'static str,
    size: usize,
    run: fn(usize) -> Figures,
}

const CASES: &[Case] = &[
    Case { name: "`-p`, stdio calls", of: "calls", size: 200, run: |calls| calling(calls, Mock::stdio) },
    Case { name: "`-p`, HTTP calls", of: "calls", size: 200, run: |calls| calling(calls, Mock::http) },
    Case { name: "`-p`, SSE calls", of: "calls", size: 200, run: |calls| calling(calls, Mock::sse) },
    Case { name: "Host library", of: "calls", size: 1000, run: library },
    Case { name: "`-p`, 50 tools a server", of: "servers", size: 10, run: many_servers },
    Case { name: "`-p`, an HTTP server", of: "tools", size: 50, run: usable },
    Case { name: "`tool_search`", of: "tools", size: 500, run: search },
    Case { name: "A large result", of: "MB", size: 5, run: large_result },
    Case { name: "Filtering a result into a second tool", of: "KB", size: 200, run: code_mode },
    Case { name: "A saved conversation", of: "messages", size: 1000, run: conversation },
    Case { name: "`-o text`", of: "deltas", size: 10_000, run: |deltas| streaming(deltas, &["hello"], "") },
    Case {
        name: "`-o json`",
        of: "deltas",
        size: 10_000,
        run: |deltas| streaming(deltas, &["hello", "-o", "json"], ""),
    },
    Case {
        name: "stream-json",
        of: "deltas",
        size: 10_000,
        run: |deltas| streaming(deltas, &DRIVEN, r#"{"type":"user","message":{"content":"hello"}}"#),
    },
    Case { name: "ACP", of: "deltas", size: 10_000, run: |deltas| streaming(deltas, &["--acp"], NEW_SESSION) },
    Case { name: "Searching a tree", of: "files", size: 5000, run: tree },
    Case { name: "`mcp call` with a stored token", of: "tokens", size: 10, run: tokens },
    Case { name: "`mcp call` over TLS", of: "KB of result", size: 100, run: tls },
    Case { name: "The interface, a streamed answer", of: "lines", size: 500, run: interface::answer },
    Case { name: "The interface, `@` on resources", of: "resources", size: 1000, run: interface::resources },
    Case { name: "The interface, `@` on files", of: "files", size: 10_000, run: interface::files },
    Case { name: "`mcp add`", of: "entries", size: 100, run: adding },
];

const DRIVEN: [&str; 5] = ["--input-format", "stream-json", "-o", "stream-json", "--include-partial-messages"];
const NEW_SESSION: &str = r#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":1}}
{"jsonrpc":"2.0","id":1,"method":"session/new","params":{"cwd":"/","mcpServers":[]}}"#;

pub fn print(filter: &str) {
    println!("| Case | Sizes | Figure | Usual | Ten times |\n|---|---|---|--:|--:|");
    for case in CASES.iter().filter(|case| case.name.contains(filter)) {
        let [usual, large] =
            [case.size, case.size * 10].map(|size| (0..RUNS).map(|_| (case.run)(size)).collect::<Vec<_>>());
        let mut heading = format!("{} | {} and {} {}", case.name, case.size, case.size * 10, case.of);
        for (place, (figure, _)) in usual[0].iter().enumerate() {
            let [usual, large] = [&usual, &large].map(|runs| show(median(runs.iter().map(|figures| figures[place].1))));
            println!("| {} | {figure} | {usual} | {large} |", std::mem::replace(&mut heading, "|".into()));
        }
    }
}

fn configure(sandbox: &mut Sandbox, url: &str, servers: Value) {
    // A window that never fills keeps compaction out of the other figures.
    let settings = json!({"mcpServers": servers, "model": {"generationConfig": {"contextWindowSize": 100_000_000}}, "tools": {"approvalMode": "yolo"}});
    sandbox.use_model(url).settings(settings);
}

fn ours(sandbox: &mut Sandbox, servers: impl Into<Value>, turns: Vec<Turn>, args: &[&str]) -> Measured {
    job::measure(turns, |url| {
        configure(sandbox, url, servers.into());
        sandbox.command(args)
    })
}

fn pings(count: usize) -> Vec<Turn> {
    (0..count).map(|number| Program::Ours.ping(number)).collect()
}

fn calling(calls: usize, transport: fn(&Mock, &Sandbox) -> MockServer) -> Figures {
    let mut sandbox = sandbox();
    let server = transport(&job::server(20), &sandbox);
    let run = ours(&mut sandbox, json!({"s0": server.entry()}), pings(calls), &["hello"]).having(calls, RESULT);
    vec![("First call (ms)", run.gaps[0]), ("Each of the last 20 turns (ms)", median(run.gaps[calls - 20..].to_vec()))]
}

fn library(calls: usize) -> Figures {
    let sandbox = sandbox();
    let entry = ServerEntry::parse(&Mock::new().echo().stdio(&sandbox).entry()).unwrap().0;
    let config = ServerConfig::new("s", "bench", Launch::new(entry, Default::default(), sandbox.project.clone()));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let host = Host::start(vec![config], HostOptions::default());
        host.settled().await;
        let started = Instant::now();
        for _ in 0..calls {
            assert_eq!(host.call_tool("s", "echo", json!({}), |_| {}).await.unwrap().content.len(), 1);
        }
        vec![("Each call (µs)", ms(started.elapsed()) * 1000.0 / calls as f64)]
    })
}

fn many_servers(count: usize) -> Figures {
    let mut sandbox = sandbox();
    let servers = job::servers(&sandbox, count, 50);
    let run = ours(&mut sandbox, servers, pings(5), &["hello"]).having(5, RESULT).having(count, "(50 tools)");
    let listing = job::time(sandbox.command(&["mcp", "list"]), "50 tools");
    vec![
        ("Launch to first request (ms)", run.to_first_request),
        ("Peak memory (MiB)", run.peak_mib),
        ("Last reply to exit (ms)", run.to_exit),
        ("`mcp list` (ms)", listing),
    ]
}

fn usable(tools: usize) -> Figures {
    let mut sandbox = sandbox();
    let replied = Arc::new(Mutex::new(Instant::now()));
    let (noted, list) = (replied.clone(), json!({"tools": job::tools(tools)}).to_string());
    let server = job::server(1).http_behind(&sandbox, move |request, response| {
        let request = request.json();
        let lists_tools = request["method"] == "tools/list";
        if lists_tools {
            let reply = format!(r#"{{"jsonrpc":"2.0","id":{},"result":{list}}}"#, request["id"]);
            *noted.lock().unwrap() = Instant::now();
            response.send(200, &[("content-type", "application/json")], reply);
        }
        lists_tools
    });
    let run = ours(&mut sandbox, json!({"s0": server.entry()}), pings(1), &["hello"])
        .having(1, RESULT)
        .having(1, &format!("({tools} tools)"));
    let replied = *replied.lock().unwrap();
    vec![("From its list of tools to the model request that has them (ms)", ms(run.first_request_at - replied))]
}

fn search(tools: usize) -> Figures {
    let mut sandbox = sandbox();
    let servers = job::servers(&sandbox, 10, tools / 10);
    let queries = ["baden romi", "find the talsec of volin", "kapur stegra folum query", "dentalx", "搜索 miro"]
        .iter()
        .cycle()
        .take(21);
    let run = ours(
        &mut sandbox,
        servers,
        queries.map(|query| Turn::call("tool_search", json!({"query": query}))).collect(),
        &["hello"],
    )
    .having(21 * 5, "mcp__s");
    vec![
        ("First, which builds the index (ms)", run.gaps[0]),
        ("Each later turn with one (ms)", median(run.gaps[1..].to_vec())),
        ("Peak memory (MiB)", run.peak_mib),
    ]
}

fn large_result(megabytes: usize) -> Figures {
    let (mut sandbox, bytes) = (sandbox(), megabytes * 1_000_000);
    let mock = Mock::new().tool("ping", json!({"large": bytes}));
    let [http, stdio] = [mock.http(&sandbox), mock.stdio(&sandbox)].map(|server| {
        ours(&mut sandbox, json!({"s0": server.entry()}), pings(1), &["hello"]).having(1, &format!("{bytes} bytes"))
    });
    let printing = job::time(sandbox.command(&["mcp", "call", "s0", "ping"]), &"x".repeat(bytes));
    vec![
        ("`-p` over stdio (ms)", stdio.gaps[0]),
        ("`-p` over HTTP (ms)", http.gaps[0]),
        ("`mcp call` (ms)", printing),
        ("Peak memory (MiB)", stdio.peak_mib),
    ]
}

/// One row in a hundred is late, and the second tool must be given those.
fn code_mode(kilobytes: usize) -> Figures {
    let rows: Vec<_> =
        (0..kilobytes * 10).map(|id| json!({"id": id, "late": id % 100 == 0, "note": "n".repeat(65)})).collect();
    let late: Vec<_> = rows.iter().filter(|row| row["late"] == true).cloned().collect();
    let listing = format!("[\n{}\n]", rows.iter().map(Value::to_string).collect::<Vec<_>>().join(",\n"));
    let sent = |turns: &dyn Fn(&Sandbox) -> Vec<Turn>| {
        let mut sandbox = sandbox();
        let server = job::server(100)
            .tool("orders", json!({"text": listing}))
            .tool("flag", json!({"text": RESULT}))
            .stdio(&sandbox);
        let turns = [Turn::call("tool_search", json!({"query": "select:orders,flag"}))]
            .into_iter()
            .chain(turns(&sandbox))
            .collect();
        let run = ours(&mut sandbox, json!({"s0": server.entry()}), turns, &["hello"]).having(1, RESULT);
        assert_eq!(server.calls()[1]["arguments"]["rows"], json!(late));
        (run.request_sizes.iter().sum::<usize>() as f64 / 1000.0, run.gaps[1])
    };
    let program = "return tools.mcp__s0__flag({rows: (await tools.mcp__s0__orders()).filter(row => row.late)})";
    let (with, took) = sent(&|_| vec![Turn::call("run_code", json!({"code": program}))]);
    // The cheapest way without: one search of the saved result.
    let (without, _) = sent(&|sandbox| {
        let search = json!({"pattern": "\"late\":true", "path": sandbox.path("~/.qwen/qwen-rs/projects"), "glob": "result-*", "limit": 1000});
        vec![
            Turn::call("mcp__s0__orders", json!({})),
            Turn::call("grep_search", search),
            Turn::call("mcp__s0__flag", json!({"rows": late})),
        ]
    });
    vec![
        ("Sent to the model, with code mode (KB)", with),
        ("Sent to the model, without (KB)", without),
        ("The program (ms)", took),
    ]
}

fn conversation(messages: usize) -> Figures {
    let mut sandbox = sandbox();
    ours(&mut sandbox, json!({}), Vec::new(), &["--session-id", "s", "hello"]);
    let project = std::fs::read_dir(sandbox.path("~/.qwen/qwen-rs/projects")).unwrap().next().unwrap().unwrap().path();
    let mut file = std::fs::OpenOptions::new().append(true).open(project.join("conversations/s.jsonl")).unwrap();
    for id in (0..messages / 4).map(|id| format!("c{id}")) {
        let records = [
            json!({"user": {"parts": [{"text": "Please look at this. ".repeat(10)}]}}),
            json!({"assistant": {"calls": [{"id": id, "name": "read_file", "arguments": {"file_path": "src/lib.rs"}}]}}),
            json!({"tool": {"call_id": id, "name": "read_file", "parts": [{"text": "let line = \"of code\";\n".repeat(60)}]}}),
            json!({"assistant": {"text": "It does what it says. ".repeat(20)}}),
        ];
        file.write_all(records.map(|message| format!("{}\n", json!({"message": message}))).concat().as_bytes())
            .unwrap();
    }
    let resumed = ours(&mut sandbox, json!({}), Vec::new(), &["-c", "hello"]).having(messages / 4, "Please look");
    sandbox.settings(json!({}));
    let compacted =
        job::measure(Vec::new(), |url| sandbox.use_model(url).command(&["-c", "hello"])).having(1, "was compacted");
    vec![
        ("Launch to first request, resumed (ms)", resumed.to_first_request),
        ("The same, with a compaction (ms)", compacted.to_first_request),
    ]
}

fn streaming(deltas: usize, args: &[&str], opening: &str) -> Figures {
    let run = |pause: Duration| {
        let mut sandbox = sandbox();
        let (url, seen) = model::serve(vec![Turn::Answer(deltas)], || {});
        let mut child = sandbox.use_model(&url).command(args).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().filter(|_| !opening.is_empty());
        stdin.iter_mut().for_each(|stdin| writeln!(stdin, "{opening}").unwrap());
        let mut stdout = BufReader::with_capacity(4096, child.stdout.take().unwrap());
        if opening == NEW_SESSION {
            let opened: Value = serde_json::from_str(&(&mut stdout).lines().nth(1).unwrap().unwrap()).unwrap();
            let params =
                json!({"sessionId": opened["result"]["sessionId"], "prompt": [{"type": "text", "text": "hello"}]});
            writeln!(
                stdin.as_mut().unwrap(),
                "{}",
                json!({"jsonrpc": "2.0", "id": 2, "method": "session/prompt", "params": params})
            )
            .unwrap();
        }
        let (mut printed, mut peak) = (Vec::new(), 0);
        while !String::from_utf8_lossy(&printed[printed.len().saturating_sub(4200)..]).contains(ANSWER) {
            let chunk = stdout.fill_buf().unwrap().to_vec();
            assert!(!chunk.is_empty(), "{:?}", Output::of(child));
            stdout.consume(chunk.len());
            printed.extend(chunk);
            if !pause.is_zero() {
                peak = peak.max(job::peak_kib(child.id()));
                std::thread::sleep(pause);
            }
        }
        let took = ms(seen.lock().unwrap().answered.unwrap().elapsed());
        assert!(String::from_utf8_lossy(&printed).matches("word ").count() >= deltas);
        drop(stdin);
        std::io::copy(&mut stdout, &mut std::io::sink()).unwrap();
        Output::of(child).ok();
        (took, peak as f64 / 1024.0)
    };
    vec![
        ("Streaming (ms)", run(Duration::ZERO).0),
        ("Peak memory, to a slow reader (MiB)", run(Duration::from_micros(200)).1),
    ]
}

fn tree(files: usize) -> Figures {
    // Writing the tree takes far longer than searching it, so the runs share one.
    let mut sandbox = sandbox();
    sandbox.project = crate::installed(&format!("trees/{files}"));
    let written = if sandbox.path(".git").exists() { files } else { 0 };
    for number in written..files {
        let needle = if number % 1000 == 0 { "fn find_the_needle() {}\n" } else { "" };
        let extension = if needle.is_empty() { "rs" } else { "md" };
        sandbox.write(
            &format!("d{}/e{}/f{number}.{extension}", number % 50, number / 50 % 40),
            format!("let value = compute({number});\n").repeat(100) + needle,
        );
    }
    sandbox.write(".gitignore", "target\n*.log\n");
    sandbox.shell("git init -q").ok();
    let turns = [
        Turn::call("grep_search", json!({"pattern": "the_\\w+dle"})),
        Turn::call("glob", json!({"pattern": "**/*.md"})),
    ];
    let run = ours(&mut sandbox, json!({}), turns.into(), &["hello"]).having(files / 500, ".md");
    let ripgrep = |args: &[&str]| {
        let mut command = sandbox.program("rg");
        command.args(["--hidden", "-i", "-g", "!.git"]).args(args).arg(".");
        job::time(command, "f0.md")
    };
    vec![
        ("`grep_search` (ms)", run.gaps[0]),
        ("ripgrep (ms)", ripgrep(&["-n", "the_\\w+dle"])),
        ("`glob` (ms)", run.gaps[1]),
        ("ripgrep `--files` (ms)", ripgrep(&["--files", "-g", "*.md"])),
    ]
}

fn tokens(count: usize) -> Figures {
    let sandbox = sandbox();
    let server = job::server(20).http(&sandbox);
    let record = |number| json!({"serverName": format!("s{number}"), "token": {"accessToken": format!("stored-token-{number}"), "tokenType": "Bearer"}, "mcpServerUrl": server.url(), "updatedAt": 0});
    sandbox.write("~/.qwen/mcp-oauth-tokens.json", (0..count).map(record).collect::<Value>().to_string());
    let took = job::time(
        sandbox.settings(json!({"mcpServers": {"s0": server.entry()}})).command(&["mcp", "call", "s0", "ping"]),
        RESULT,
    );
    assert_eq!(server.received("tools/call")[0]["headers"]["authorization"], "Bearer stored-token-0");
    vec![("Whole run (ms)", took)]
}

fn tls(kilobytes: usize) -> Figures {
    const TERMINATOR: &str = "const read = require('fs').readFileSync;
        const server = require('tls').createServer({ key: read('key.pem'), cert: read('cert.pem'), noDelay: true }, (client) =>
          client.on('error', () => {}).pipe(require('net').connect({ port: process.argv[1], host: '127.0.0.1', noDelay: true })).pipe(client));
        server.listen(0, '127.0.0.1', () => console.log(server.address().port));";
    let mut sandbox = sandbox();
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -keyout key.pem -out cert.pem";
    sandbox
        .shell(&format!("{request} -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"))
        .ok();
    sandbox.set("NODE_EXTRA_CA_CERTS", "cert.pem");
    let plain = Mock::new().tool("ping", json!({"large": kilobytes * 1000})).http(&sandbox).url();
    let mut node =
        sandbox.program("node").args(["-e", TERMINATOR, plain.split([':', '/']).nth(4).unwrap()]).spawn().unwrap();
    let port = BufReader::new(node.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let [plain, secure] = [plain, format!("https://127.0.0.1:{port}/mcp")].map(|url| {
        let call = || {
            job::time(
                sandbox.settings(json!({"mcpServers": {"s": {"httpUrl": url}}})).command(&["mcp", "call", "s", "ping"]),
                "xxxx",
            )
        };
        median([call(), call(), call()])
    });
    node.kill().and_then(|()| node.wait()).unwrap();
    vec![("Whole run, with the system's certificates loaded (ms)", secure), ("The same over plain HTTP (ms)", plain)]
}

fn adding(entries: usize) -> Figures {
    let sandbox = sandbox();
    sandbox.settings(json!({"mcpServers": (0..entries).map(|number| (format!("s{number}"), json!({"command": "npx", "args": ["-y", "server"]}))).collect::<Value>()}));
    vec![("Whole run (ms)", job::time(sandbox.command(&["mcp", "add", "new", "server"]), "Added"))]
}
