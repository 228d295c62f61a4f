//! A real model on llama.cpp's `llama-server`. It is slow, so prompts are tiny and the tests take turns.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use qwen_testkit::model::{Model, text};
use qwen_testkit::{Output, Sandbox, eventually, http, sandbox};
use serde_json::json;

use crate::programs::{self, installed, repository};

const APIS: [&str; 3] = ["openai", "openai-responses", "anthropic"];
const BRIEF: [&str; 5] = ["--core-tools", "none", "--system-prompt", "Be brief.", "-p"];

static GGUF: LazyLock<String> = LazyLock::new(|| {
    let build = Command::new(repository("interop/model/build")).stdout(Stdio::piped()).spawn().unwrap();
    Output::of(build).ok().stdout.trim().to_owned()
});

/// The server's URL, and a shell that ends the server when this process does.
static SERVER: LazyLock<Mutex<(String, Child)>> = LazyLock::new(|| {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let script = r#""$0" --model "$1" --port "$2" --ctx-size 1024 --parallel 1 --threads 1 --jinja & read _; kill $!"#;
    let mut shell = Command::new("sh");
    shell.env_clear().args(["-c", script]).arg(installed("conda/bin/llama-server")).args([&GGUF, &port]);
    let shell = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually("llama-server is ready", || {
        let Ok(mut socket) = std::net::TcpStream::connect(format!("127.0.0.1:{port}")) else { return false };
        socket.write_all(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n").ok();
        BufReader::new(socket).lines().next().is_some_and(|line| line.is_ok_and(|line| line.contains(" 200 ")))
    });
    Mutex::new((format!("http://127.0.0.1:{port}/v1"), shell))
});

fn turn() -> MutexGuard<'static, (String, Child)> {
    SERVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn configure(sandbox: &Sandbox, api: &str, url: &str, max_tokens: u32) {
    let generation = json!({"samplingParams": {"temperature": 0, "max_tokens": max_tokens}});
    sandbox
        .settings(json!({"modelProviders": {api: [{"id": "small", "baseUrl": url, "generationConfig": generation}]}}));
}

fn ask(sandbox: &Sandbox, flags: &[&str], prompt: &str) -> Output {
    sandbox.run(&[flags, &BRIEF, &[prompt]].concat())
}

#[test]
fn each_api_answers_in_text() {
    let server = turn();
    for api in APIS {
        let sandbox = sandbox!();
        configure(&sandbox, api, &server.0, 16);
        ask(&sandbox, &[], "What is the capital of France?").ok().prints("Paris");
    }
}

#[test]
fn each_api_calls_a_tool_of_a_real_server_and_gets_its_result() {
    let server = turn();
    let servers =
        json!({"e": {"command": "mcp-server-everything", "includeTools": ["get-sum"], "trust": true}}).to_string();
    for api in APIS {
        let sandbox = programs::sandbox();
        configure(&sandbox, api, &server.0, 64);
        let prompt = "Call the mcp__e__get-sum tool with a=17 and b=25. Start with <tool_call>";
        // Given its result, a model this small is as likely to call again, which exits with 53, as to answer.
        let run = ask(&sandbox, &["--mcp-config", &servers, "--max-session-turns", "2"], prompt);
        assert!(matches!(run.code, Some(0 | 53)), "{api}: {run:#?}");
        sandbox.shell("grep -rqF 'The sum of 17 and 25 is 42' ~/.qwen").ok();
    }
}

#[test]
fn each_api_recovers_from_the_real_overflow_error() {
    let server = turn();
    for api in APIS {
        let (sandbox, talker) = (sandbox!(), Model::script([text("Apples are red and plums are blue. ".repeat(200))]));
        configure(&sandbox, api, &talker.url(), 16);
        ask(&sandbox, &[], "Tell me of fruit.").ok();
        configure(&sandbox, api, &server.0, 16);
        ask(&sandbox, &["--continue"], "What is the capital of France?").ok().warns("compacted").prints("Paris");
    }
}

#[test]
fn local_runs_a_gguf_file_and_ends_its_server() {
    let _turn = turn();
    let mut sandbox = sandbox!();
    // A name of its own tells this server from any other.
    let link = sandbox.path("own.gguf");
    std::os::unix::fs::symlink(&*GGUF, &link).unwrap();
    sandbox.set("QWEN", env!("CARGO_BIN_EXE_qwen")).set("QWEN_INTEROP_DIR", installed("").display());
    let run = sandbox.program(repository("interop/model/try")).arg(&link).spawn().unwrap();
    Output::of(run).ok().warns("Loading own").prints("got its result");
    eventually("the server ends", || !sandbox.shell("ps -ww -A -o args").ok().stdout.contains(link.to_str().unwrap()));
}

#[test]
fn local_shows_the_progress_of_a_download_and_why_a_model_does_not_load() {
    const STEP: usize = 100_000;
    const SIZE: usize = 600 * STEP;
    let (finish, finished) = std::sync::mpsc::channel::<()>();
    let finished = Mutex::new(finished);
    let hub = http::serve(move |request, response| {
        if request.path().ends_with("/refs") {
            return response.json(200, &json!({"branches": [{"name": "main", "targetCommit": "a".repeat(40)}]}));
        } else if request.path().contains("/tree/") {
            return response
                .json(200, &json!([{"type": "file", "path": "m-Q4_K_M.gguf", "lfs": {"oid": "b".repeat(64)}}]));
        } else if !request.path().ends_with(".gguf") {
            return response.send(404, &[], "");
        }
        write!(response.0, "HTTP/1.1 200 OK\r\ncontent-length: {SIZE}\r\n\r\n").unwrap();
        if request.method == "GET" {
            // A trickle, until the test has seen progress.
            for _ in 0..SIZE / STEP {
                response.0.write_all(&[0; STEP]).unwrap();
                finished.lock().unwrap().recv_timeout(std::time::Duration::from_millis(100)).ok();
            }
        }
    });
    let mut sandbox = programs::sandbox();
    sandbox.set("MODEL_ENDPOINT", &hub).set("HF_ENDPOINT", &hub);
    let mut qwen = sandbox.command(&["--local", "owner/model", "-p", "hi"]).spawn().unwrap();
    let mut lines = BufReader::new(qwen.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Downloading owner/model: ") && !line.ends_with(" 0 MB")));
    drop(finish);
    let rest = lines.collect::<Vec<_>>().join("\n");
    assert!(rest.contains("before the model was ready") && rest.contains("failed to load model"), "{rest}");
    Output::of(qwen).exits(1);
}
