//! Because this test exists, `cargo test --workspace` builds `mock-mcp` for the tests of other crates.

use qwen_testkit::Sandbox;
use qwen_testkit::mcp::Mock;
use serde_json::json;

#[test]
fn the_mock_answers_and_keeps_a_record() {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_mock-mcp"));
    let server = Mock::new().echo().stdio(&sandbox);
    let call = json!({"name": "echo", "arguments": {"text": "hi"}});
    let request = json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": call});
    let reply = sandbox.run_with_input(&[server.spec.to_str().unwrap()], format!("{request}\n")).ok().json();
    assert_eq!(reply["result"]["content"][0]["text"], r#"{"text":"hi"}"#);
    assert_eq!(server.calls(), [call]);
    assert_eq!(server.starts()[0].cwd, sandbox.project);
}
