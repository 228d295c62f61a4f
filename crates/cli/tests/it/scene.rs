//! A sandbox with a scripted model and, usually, one MCP server.

use qwen_testkit::mcp::{Mock, MockServer};
use qwen_testkit::model::{Model, Reply, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::json;

/// The model gives these replies, and then says "done".
pub fn script(sandbox: &mut Sandbox, replies: impl IntoIterator<Item = Reply>) -> Model {
    let model = Model::script(replies.into_iter().chain([text("done")]));
    sandbox.use_model(&model.url());
    model
}

/// `mock` is the user's server `demo`.
pub fn scene(mock: Mock, replies: impl IntoIterator<Item = Reply>) -> (Sandbox, MockServer, Model) {
    let mut sandbox = sandbox!();
    let server = mock.stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry()}}));
    let model = script(&mut sandbox, replies);
    (sandbox, server, model)
}

pub fn signal(pid: u32, name: &str) {
    assert!(std::process::Command::new("kill").args(["-s", name, &pid.to_string()]).status().unwrap().success());
}

#[track_caller]
pub fn has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

#[track_caller]
pub fn lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "{part:?} is in:\n{text}");
}

#[cfg(unix)]
pub fn mode(path: &std::path::Path) -> u32 {
    std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o777
}
