//! MCP servers that misbehave on request.
//!
//! ```text
//! let server = Mock::new().echo().tool("crash", json!([{"stderr": "oh no\n"}, {"exit": 3}])).stdio(&sandbox);
//! sandbox.settings(json!({"mcpServers": {"demo": server.entry()}}));
//! ...
//! assert_eq!(server.calls(), [json!({"name": "echo", "arguments": {"text": "hi"}})]);
//! ```
//!
//! A script is one step or a list of them. If no step replies, the usual reply follows: for a tool, its arguments.
//!
//! | Step | Effect |
//! |---|---|
//! | `{"text": "..."}`, `{"result": {...}}`, `{"error": {...}}` | replies |
//! | `{"large": N}` | replies with N bytes of text |
//! | `{"ask": METHOD, "params": {...}}` | asks the client, and replies with its answer as text |
//! | `{"notify": METHOD, "params": {...}}`, `{"progress": {...}}` | notifies |
//! | `{"raw": "..."}` | sends a line as it is, with `$ID` replaced by the request's id |
//! | `{"stderr": "..."}` | writes to stderr |
//! | `{"add": TOOL}` | adds a tool and announces that |
//! | `{"waitFor": PATH}`, `{"sleep": MS}` | waits for a file, or a while |
//! | `{"silence": true}` | never replies |
//! | `{"exit": CODE}` | exits; a server inside the test drops its connection and sessions instead |
//! | `{"stubborn": true}` | starts a child, and both ignore a closed stdin; the child also ignores SIGTERM |
//! | `{"nth": [SCRIPT, ...]}` | runs the next script each time, across restarts, and then the last one again |
//!
//! `"times": N` repeats a step.

mod http;
mod oauth;
mod script;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

pub use self::oauth::{Issuer, follow_redirects, lock_default_callback_port};
use self::script::Script;
use crate::Sandbox;
use crate::http::{Request, Response, serve};

/// What a server offers and how it behaves.
#[derive(Clone)]
pub struct Mock(Value);

/// A mock that is ready for use, and what it has seen.
pub struct MockServer {
    entry: Value,
    /// The file that holds the mock, which is the first argument of `mock-mcp`.
    pub spec: PathBuf,
}

/// One start of a stdio server.
#[derive(Debug, serde::Deserialize)]
pub struct Start {
    pub pid: u32,
    pub env: std::collections::BTreeMap<String, String>,
    pub cwd: PathBuf,
    /// Those after the first.
    pub args: Vec<String>,
}

impl Default for Mock {
    fn default() -> Self {
        Self::new()
    }
}

impl Mock {
    pub fn new() -> Self {
        Self(json!({ "on": {} }))
    }

    /// Adds `echo`, which takes `text` and answers with its arguments as JSON.
    pub fn echo(self) -> Self {
        let schema = json!({ "type": "object", "properties": { "text": { "type": "string" } } });
        self.define(json!({ "name": "echo", "description": "Repeats its arguments", "inputSchema": schema }))
    }

    /// Adds a tool that takes any object and follows `script`.
    pub fn tool(self, name: &str, script: Value) -> Self {
        self.define(json!({ "name": name, "inputSchema": { "type": "object" } }))
            .on(&format!("tools/call {name}"), script)
    }

    /// Adds a tool by its whole definition.
    pub fn define(self, tool: Value) -> Self {
        self.list("tools", tool)
    }

    /// Adds a prompt. In `messages`, `{name}` stands for an argument's value.
    pub fn prompt(self, prompt: Value, messages: Value) -> Self {
        let key = format!("prompts/get {}", prompt["name"].as_str().unwrap());
        self.list("prompts", prompt).on(&key, json!({ "result": { "messages": messages } }))
    }

    /// Adds a resource, whose `text` or `blob` is what reading it gives.
    pub fn resource(self, resource: Value) -> Self {
        let key = format!("resources/read {}", resource["uri"].as_str().unwrap());
        self.list("resources", resource.clone()).on(&key, json!({ "result": { "contents": [resource] } }))
    }

    pub fn template(self, template: Value) -> Self {
        self.list("resourceTemplates", template)
    }

    fn list(mut self, list: &str, item: Value) -> Self {
        match self.0[list].as_array_mut() {
            Some(items) => items.push(item),
            None => self.0[list] = json!([item]),
        }
        self
    }

    /// Scripts `start`, a method, or a method with a name or URI, as in `tools/call echo`.
    pub fn on(mut self, what: &str, script: Value) -> Self {
        self.0["on"][what] = script;
        self
    }

    /// Sets `instructions`, `capabilities`, `pageSize`, `version` (where 2026-07-28 refuses `initialize`), or
    /// `json` (which makes HTTP replies plain bodies).
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0[key] = value.into();
        self
    }

    fn save(&self, sandbox: &Sandbox) -> PathBuf {
        static SAVED: AtomicUsize = AtomicUsize::new(0);
        let spec = sandbox.home.with_file_name(format!("mock-{}.json", SAVED.fetch_add(1, Ordering::Relaxed)));
        std::fs::write(&spec, self.0.to_string()).unwrap();
        spec
    }

    pub fn stdio(&self, sandbox: &Sandbox) -> MockServer {
        let spec = self.save(sandbox);
        MockServer { entry: json!({ "command": program(sandbox), "args": [spec] }), spec }
    }

    /// Streamable HTTP at `/mcp`, inside this process.
    pub fn http(&self, sandbox: &Sandbox) -> MockServer {
        self.http_behind(sandbox, |_, _| false)
    }

    /// HTTP+SSE at `/sse`, inside this process.
    pub fn sse(&self, sandbox: &Sandbox) -> MockServer {
        self.sse_behind(sandbox, |_, _| false)
    }

    /// `front` sees each request first, and returns whether it has answered.
    pub fn http_behind(&self, sandbox: &Sandbox, front: impl Front) -> MockServer {
        self.remote(sandbox, ("httpUrl", "/mcp"), front)
    }

    pub fn sse_behind(&self, sandbox: &Sandbox, front: impl Front) -> MockServer {
        self.remote(sandbox, ("url", "/sse"), front)
    }

    fn remote(&self, sandbox: &Sandbox, (key, path): (&str, &str), front: impl Front) -> MockServer {
        let spec = self.save(sandbox);
        let script = Arc::new(Script::load(&spec, false));
        let origin = serve(move |mut request, response| {
            if !front(&mut request, response) {
                http::handle(&script, &request, response);
            }
        });
        // A loaded machine may take longer than the 5 s that remote servers get.
        MockServer { entry: json!({ key: origin + path, "discoveryTimeoutMs": 30_000 }), spec }
    }
}

pub trait Front: Fn(&mut Request, &mut Response) -> bool + Send + Sync + 'static {}
impl<F: Fn(&mut Request, &mut Response) -> bool + Send + Sync + 'static> Front for F {}

/// The `mock-mcp` binary, which Cargo builds beside `qwen` for this crate's own test.
pub fn program(sandbox: &Sandbox) -> PathBuf {
    let program = sandbox.binary.with_file_name("mock-mcp").with_extension(std::env::consts::EXE_EXTENSION);
    assert!(program.exists(), "{} is missing; run `cargo build --workspace`", program.display());
    program
}

impl MockServer {
    /// Its entry for `mcpServers`.
    pub fn entry(&self) -> Value {
        self.entry.clone()
    }

    /// Its entry, with more keys.
    pub fn entry_with(&self, more: Value) -> Value {
        let mut entry = self.entry();
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    }

    pub fn url(&self) -> String {
        self.entry["httpUrl"].as_str().or(self.entry["url"].as_str()).unwrap().to_owned()
    }

    /// Line by line, so that reading a long one does not look like a leak to a test that watches memory.
    fn journal(&self) -> impl Iterator<Item = Value> {
        let lines = std::fs::File::open(journal(&self.spec)).into_iter().flat_map(|file| BufReader::new(file).lines());
        lines.filter_map(|line| serde_json::from_str(&line.ok()?).ok())
    }

    /// Each message with this method. One that came over HTTP also has `headers`.
    pub fn received(&self, method: &str) -> Vec<Value> {
        self.journal().filter(|message| message["method"] == method).collect()
    }

    /// The `name` and `arguments` of each tool call.
    pub fn calls(&self) -> Vec<Value> {
        let call = |call: &Value| json!({ "name": call["params"]["name"], "arguments": call["params"]["arguments"] });
        self.received("tools/call").iter().map(call).collect()
    }

    pub fn starts(&self) -> Vec<Start> {
        self.received("start").into_iter().map(|start| serde_json::from_value(start).unwrap()).collect()
    }

    /// Every process that it has been or has started.
    pub fn pids(&self) -> Vec<u32> {
        self.journal().filter_map(|entry| Some(entry["pid"].as_u64()? as u32)).collect()
    }
}

fn journal(spec: &Path) -> PathBuf {
    spec.with_extension("journal")
}

/// `mock-mcp SPEC` serves stdio. `mock-mcp SPEC --listen PORT` prints its origin, and serves HTTP until stdin closes.
pub fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let script = Arc::new(Script::load(args[0].as_ref(), true));
    let env: Value = std::env::vars().collect();
    let cwd = std::env::current_dir().unwrap();
    script.record(&json!({ "method": "start", "pid": std::process::id(), "env": env, "cwd": cwd, "args": args[1..] }));
    match args.get(1).map(String::as_str) {
        Some("--listen") => {
            let listener = std::net::TcpListener::bind(format!("127.0.0.1:{}", args[2])).unwrap();
            println!(
                "{}",
                crate::http::serve_on(listener, move |request, response| http::handle(&script, &request, response))
            );
            std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        }
        _ => script.serve_stdio(),
    }
}
