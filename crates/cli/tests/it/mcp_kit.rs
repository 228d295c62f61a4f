//! Shorthand for tests with one server, named `s`.

use qwen_testkit::mcp::{Mock, MockServer};
use qwen_testkit::model::{Model, Reply, call, text};
use qwen_testkit::{Output, Sandbox, sandbox};
use serde_json::{Value, json};

pub trait WithServer {
    fn serve(&self, entry: Value) -> &Self;
    /// `qwen mcp` with these words, which are split at spaces.
    fn mcp(&self, words: &str) -> Output;
    /// The server's item in `qwen mcp list --json`.
    fn status(&self) -> Value;
    /// What the model gets for each call, when it calls these tools of `s` one after another in one run.
    fn results_of(&mut self, tools: &[&str]) -> Vec<String>;
    fn converse(&mut self, model: Model) -> Model;
}

impl WithServer for Sandbox {
    fn serve(&self, entry: Value) -> &Self {
        self.settings(json!({"mcpServers": {"s": entry}}))
    }

    fn mcp(&self, words: &str) -> Output {
        self.run(&["mcp"].into_iter().chain(words.split(' ')).collect::<Vec<_>>())
    }

    fn status(&self) -> Value {
        self.mcp("list --json").ok().json()[0].take()
    }

    fn results_of(&mut self, tools: &[&str]) -> Vec<String> {
        self.converse(Model::script(tools.iter().map(|tool| use_tool(tool)).chain([text("done")]))).last().results()
    }

    fn converse(&mut self, model: Model) -> Model {
        self.use_model(&model.url()).run(&["-y", "-p", "go"]).ok();
        model
    }
}

pub fn use_tool(tool: &str) -> Reply {
    call(&format!("mcp__s__{tool}"), json!({"text": tool}))
}

pub type Start = fn(&Mock, &Sandbox) -> MockServer;
pub const TRANSPORTS: [Start; 3] = [Mock::stdio, Mock::http, Mock::sse];

pub fn with(start: Start, mock: &Mock) -> (Sandbox, MockServer) {
    let sandbox = sandbox!();
    let server = start(mock, &sandbox);
    sandbox.serve(server.entry());
    (sandbox, server)
}

pub fn with_stdio(mock: Mock) -> (Sandbox, MockServer) {
    with(Mock::stdio, &mock)
}

#[track_caller]
pub fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}
