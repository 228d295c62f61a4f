//! Servers that are child processes: what they print, how they fail and how they end.

use std::process::Child;

use qwen_testkit::mcp::{Mock, MockServer};
use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{Output, Sandbox, eventually, is_running, sandbox};
use serde_json::json;

use crate::mcp_kit::{TRANSPORTS, WithServer, assert_holds, with, with_stdio};

#[test]
fn a_server_gets_its_arguments_folder_and_variables_exactly() {
    let (mut sandbox, server) = with_stdio(Mock::new().echo());
    let args = ["/c", "two words", "1.10", "", "*", "\"q\""];
    let program = sandbox.write("bin/.keep", "").with_file_name("my server");
    std::fs::copy(server.entry()["command"].as_str().unwrap(), &program).unwrap();
    sandbox.set("LISTED_TOKEN", "listed").set("OTHER_TOKEN", "other").set("PLAIN", "plain");
    let env = json!({"PATH": program.parent(), "LISTED_TOKEN": "$LISTED_TOKEN"});
    let all_args = [&[server.spec.to_str().unwrap()], &args[..]].concat();
    sandbox.serve(json!({"command": "my server", "args": all_args, "cwd": "bin", "env": env}));
    // A file that was just written cannot be run while another test's child still has it open.
    eventually("it starts", || sandbox.mcp("call s echo").code == Some(0));
    let start = &server.starts()[0];
    assert_eq!((&start.args, &start.cwd), (&args.map(String::from).to_vec(), &sandbox.path("bin")));
    let got = ["LISTED_TOKEN", "OTHER_TOKEN", "PLAIN"].map(|name| start.env.get(name).map(String::as_str));
    assert_eq!(got, [Some("listed"), None, Some("plain")]);
}

#[test]
fn noise_on_stdout_is_skipped_and_never_answered() {
    let (sandbox, server) =
        with_stdio(Mock::new().tool("t", json!([{"raw": r#"{"id":$ID,"level":"info"}"#}, {"text": "fine"}])));
    let noise =
        r#"printf '\357\273\277Banner\r\n\377\376\375\n\n{"method":"GET","id":1}\nno line end'; exec "$0" "$1""#;
    sandbox.serve(json!({"command": "sh", "args": ["-c", noise, server.entry()["command"], server.spec]}));
    assert_eq!(sandbox.mcp("call s t").ok().stdout, "fine\n");
    sandbox.mcp("list").ok().prints("Connected").prints("not MCP on stdout (Banner)");
    assert!(!std::fs::read_to_string(server.spec.with_extension("journal")).unwrap().contains("\"error\""));
}

#[test]
fn megabytes_on_stderr_with_no_line_end_block_nothing_and_the_log_stays_bounded() {
    let flood = json!([{"stderr": "x".repeat(1024), "times": 1024}, {"stderr": "y".repeat(999) + "\n", "times": 4000}]);
    let (sandbox, _server) = with_stdio(Mock::new().tool("t", flood));
    sandbox.mcp("call s t").ok();
    let logged = sandbox.mcp("logs s").ok().stdout.len();
    assert!((1 << 19..5 << 19).contains(&logged), "{logged}");
}

#[test]
fn a_server_that_cannot_start_is_quoted_with_its_exit_code() {
    let crash = json!([{"stderr": "Error: no database\n    at main.js:1\nNode.js v22\n"}, {"exit": 3}]);
    let (sandbox, server) = with_stdio(Mock::new().on("start", crash));
    sandbox.mcp("call s t").exits(1).warns("it exited with code 3 (stderr: Error: no database)");
    assert_eq!(server.starts().len(), 1);
    assert_eq!(sandbox.status()["stderr"], json!(["Error: no database", "    at main.js:1", "Node.js v22"]));
}

#[test]
fn a_crash_is_noticed_though_a_child_holds_the_pipes_open() {
    let (sandbox, server) = with_stdio(Mock::new().tool("t", json!([{"stubborn": true}, {"exit": 1}])));
    sandbox.mcp("call s t").exits(1).warns("the outcome is unknown").warns("exited with code 1");
    all_end(&server);
}

#[track_caller]
fn all_end(server: &MockServer) {
    assert!(server.pids().len() >= 2);
    eventually("the server and its child have ended", || !server.pids().into_iter().any(is_running));
}

fn stubborn_call() -> (Sandbox, MockServer, Child) {
    let (sandbox, server) =
        with_stdio(Mock::new().on("start", json!({"stubborn": true})).tool("t", json!({"silence": true})));
    let qwen = sandbox.command(&["mcp", "call", "s", "t"]).spawn().unwrap();
    eventually("the call has arrived", || server.calls().len() == 1);
    (sandbox, server, qwen)
}

#[test]
fn no_process_outlives_a_normal_exit() {
    let (sandbox, server) = with_stdio(Mock::new().echo().on("start", json!({"stubborn": true})));
    sandbox.mcp("list").ok().prints("Connected");
    all_end(&server);
}

#[test]
fn a_child_that_made_a_group_of_its_own_ends_too() {
    let (sandbox, server) = with_stdio(Mock::new().echo());
    let script = r#"set -m; sleep 100 & echo $! > apart; exec "$0" "$1""#;
    sandbox.serve(json!({"command": "bash", "args": ["-c", script, server.entry()["command"], server.spec]}));
    sandbox.mcp("list").ok().prints("Connected");
    eventually("it has ended", || !is_running(sandbox.read("apart").trim().parse().unwrap()));
}

#[test]
fn a_server_may_clean_up_when_its_stdin_closes_and_exit_does_not_wait_for_it() {
    let (sandbox, server) = with_stdio(Mock::new().echo());
    let script = r#"trap '' TERM; "$0" "$1"; until [ -e exited ]; do sleep 0.02; done; touch cleaned"#;
    sandbox.serve(json!({"command": "sh", "args": ["-c", script, server.entry()["command"], server.spec]}));
    sandbox.mcp("list").ok();
    sandbox.write("exited", "");
    eventually("it has cleaned up", || sandbox.path("cleaned").exists());
}

#[cfg(unix)]
#[tokio::test]
async fn no_process_outlives_a_kill_or_a_closed_terminal() {
    // Under `nohup` children would inherit an ignored SIGHUP. One that we handle is reset for them.
    let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    let runs = ["KILL", "HUP", "TERM"].map(|signal| {
        let (sandbox, server, qwen) = stubborn_call();
        sandbox.shell(&format!("kill -s {signal} {}", qwen.id())).ok();
        (sandbox, server, Output::of(qwen))
    });
    runs.iter().for_each(|(_, server, _)| all_end(server));
}

#[test]
fn ctrl_c_cancels_the_call_and_leaves_no_process() {
    let (sandbox, server, qwen) = stubborn_call();
    sandbox.shell(&format!("kill -s INT {}", qwen.id())).ok();
    Output::of(qwen).exits(130);
    all_end(&server);
    assert_eq!(
        server.received("notifications/cancelled")[0]["params"]["requestId"],
        server.received("tools/call")[0]["id"]
    );
}

#[test]
fn a_crashed_server_comes_back_and_its_call_is_not_replayed() {
    let tool = json!({"name": "crash", "annotations": {"readOnlyHint": true}});
    for start in TRANSPORTS {
        let (mut sandbox, server) =
            with(start, &Mock::new().echo().define(tool.clone()).on("tools/call crash", json!({"exit": 1})));
        let results = sandbox.results_of(&["crash", "echo"]);
        assert_holds(&results[0], "the outcome is unknown");
        assert_eq!(results[1], r#"{"text":"echo"}"#);
        assert_eq!((server.calls().len(), server.received("initialize").len()), (2, 2));
    }
}

#[test]
fn only_a_trusted_servers_harmless_call_is_replayed() {
    for (annotations, runs) in
        [(json!({"readOnlyHint": true}), 2), (json!({"idempotentHint": true}), 2), (json!({}), 1)]
    {
        let mock = Mock::new().define(json!({"name": "t", "annotations": annotations}));
        let (sandbox, server) = with_stdio(mock.on("tools/call", json!({"nth": [{"exit": 1}, {"text": "again"}]})));
        sandbox.serve(server.entry_with(json!({"trust": true}))).mcp("call s t").exits(2 - runs);
        assert_eq!(server.calls().len(), runs as usize);
    }
}

#[test]
fn a_slow_server_fails_alone_and_the_run_says_what_was_missing() {
    let mut sandbox = sandbox!();
    let hung = Mock::new().on("initialize", json!({"silence": true})).stdio(&sandbox);
    // Each answers only once the other has started, so they cannot have been started in turn.
    let pair = [("a", "b"), ("b", "a")].map(|(own, other)| {
        let server = Mock::new().echo().on("initialize", json!({"waitFor": sandbox.path(other)})).stdio(&sandbox);
        json!({"command": "sh", "args": ["-c", format!("touch {own}; exec \"$0\" \"$1\""), server.entry()["command"], server.spec]})
    });
    let hung = hung.entry_with(json!({"discoveryTimeoutMs": 200}));
    sandbox.settings(json!({"mcpServers": {"hung": hung, "a": pair[0], "b": pair[1]}}));
    let model = Model::script([call("mcp__b__echo", json!({})), text("done")]);
    let run = sandbox.use_model(&model.url()).run(&["-y", "-p", "go"]).ok();
    run.warns("it did not answer the handshake within 200 ms").warns("raise `discoveryTimeoutMs`");
    assert_eq!(model.last().last_result(), "{}");
}

#[test]
fn a_call_that_times_out_is_cancelled_and_the_server_lives_on() {
    for start in TRANSPORTS {
        let (mut sandbox, server) = with(start, &Mock::new().echo().tool("hang", json!({"silence": true})));
        sandbox.serve(server.entry_with(json!({"timeout": 1500})));
        let results = sandbox.results_of(&["hang", "echo"]);
        assert_holds(&results[0], "did not finish within 1.5 s");
        assert_eq!((results[1].as_str(), server.received("initialize").len()), (r#"{"text":"echo"}"#, 1));
        eventually("the cancellation has arrived", || server.received("notifications/cancelled").len() == 1);
    }
}

#[test]
fn neither_timeout_affects_the_other() {
    let slow = json!({"sleep": 2200});
    let (sandbox, server) = with_stdio(Mock::new().tool("slow", slow));
    sandbox.serve(server.entry_with(json!({"discoveryTimeoutMs": 2000}))).mcp("call s slow").ok();
    let (sandbox, server) = with_stdio(Mock::new().echo().on("tools/list", json!({"sleep": 100})));
    sandbox.serve(server.entry_with(json!({"timeout": 1}))).mcp("tools s").ok().prints("echo");
}

#[test]
fn the_idle_limit_ends_a_silent_call_but_not_one_that_reports_progress() {
    let beats: Vec<_> =
        (0..30).flat_map(|done| [json!({"progress": {"progress": done}}), json!({"sleep": 50})]).collect();
    let (sandbox, server) = with_stdio(Mock::new().tool("busy", beats.into()).tool("silent", json!({"silence": true})));
    sandbox.settings(json!({"mcpServers": {"s": server.entry()}, "mcp": {"toolIdleTimeoutMs": 1200}}));
    sandbox.mcp("call s busy").ok().warns("progress: 0");
    sandbox.mcp("call s silent").exits(1).warns("`mcp.toolIdleTimeoutMs` sets this limit");
}

#[test]
fn stray_messages_are_ignored() {
    let strays = json!([
        {"raw": r#"{"jsonrpc":"2.0","id":999,"result":{}}"#},
        {"raw": r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"x"}}"#},
        {"notify": "notifications/progress", "params": {"progressToken": "other"}},
        {"notify": "notifications/unheard_of", "params": 5},
        {"raw": r#"[{"jsonrpc":"2.0","id":"$ID","result":{"content":[{"type":"text","text":"cut \ud83d"}]}}]"#},
        {"progress": {"progress": 1}},
        {"text": "a second reply"},
    ]);
    let (mut sandbox, server) = with_stdio(Mock::new().echo().tool("t", strays));
    assert_eq!(sandbox.results_of(&["t", "echo"]), ["cut \u{fffd}", r#"{"text":"echo"}"#]);
    assert_eq!(server.starts().len(), 1);
}

#[test]
fn a_lazy_server_is_listed_from_its_cache_and_starts_on_first_use() {
    let (mut sandbox, server) = with_stdio(Mock::new().echo().prompt(json!({"name": "p"}), json!([])));
    sandbox.settings(json!({"mcpServers": {"s": server.entry()}, "mcp": {"lazy": true}}));
    sandbox.mcp("list").ok().prints("Connected, 1 tool, 1 prompt");
    sandbox.mcp("list").ok().prints("Idle until used, 1 tool, 1 prompt");
    assert!(sandbox.converse(Model::script([text("hi")])).last().tool_names().contains(&"mcp__s__echo"));
    assert_eq!(server.starts().len(), 1);

    std::fs::copy(Mock::new().echo().tool("new", json!([])).stdio(&sandbox).spec, &server.spec).unwrap();
    assert_eq!(sandbox.results_of(&["echo", "new"]), [r#"{"text":"echo"}"#, r#"{"text":"new"}"#]);
    assert_eq!(server.starts().len(), 2);
    sandbox
        .serve(server.entry_with(json!({"lazy": true, "trust": true})))
        .mcp("list")
        .ok()
        .prints("Idle until used, 2 tools\n");
    sandbox.serve(server.entry_with(json!({"lazy": true, "env": {"A": "b"}}))).mcp("list").ok().prints("Connected");
}

#[test]
fn withheld_variables_are_blamed_only_for_a_server_that_never_started() {
    let report = |mock: Mock| {
        let (mut sandbox, _server) = crate::mcp_kit::with_stdio(mock);
        sandbox.results_of(&["dies", "dies"]).join("\n")
    };
    let never = report(Mock::new().on("start", json!({"exit": 1})));
    crate::scene::has(
        &never,
        r#"withheld from it: OPENAI_API_KEY; if it needs one, add it to the entry, as in "env": {"NAME""#,
    );
    let crashed =
        report(Mock::new().tool("dies", json!({"exit": 1})).on("initialize", json!({"nth": [[], {"exit": 2}]})));
    crate::scene::has(&crashed, "exited with code 2");
    crate::scene::lacks(&crashed, "withheld");
}
