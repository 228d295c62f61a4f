//! `--acp`.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{call, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::scene::{has, script};

pub fn start(peer: &mut Peer, method: &str, params: Value) {
    peer.send(json!({"jsonrpc": "2.0", "id": "ours", "method": method, "params": params}));
}

#[track_caller]
pub fn response(peer: &mut Peer) -> Value {
    peer.until(|message| message["id"] == "ours")
}

#[track_caller]
pub fn request(peer: &mut Peer, method: &str, params: Value) -> Value {
    start(peer, method, params);
    response(peer)
}

/// Answers our next request with this method, and returns its parameters.
#[track_caller]
pub fn serve(peer: &mut Peer, method: &str, result: Value) -> Value {
    let mut request = peer.until(|message| message["method"] == method);
    peer.send(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}));
    request["params"].take()
}

pub fn open(sandbox: &Sandbox, capabilities: Value, servers: Value) -> (Peer, Value) {
    let mut peer = Peer::start(sandbox, &["--acp"]);
    request(&mut peer, "initialize", json!({"protocolVersion": 1, "clientCapabilities": capabilities}));
    let session = request(&mut peer, "session/new", json!({"cwd": sandbox.project, "mcpServers": servers}))["result"]["sessionId"].take();
    (peer, session)
}

pub fn prompt(session: &Value, text: &str) -> Value {
    json!({"sessionId": session, "prompt": [{"type": "text", "text": text}]})
}

fn updates<'a>(peer: &'a Peer, kind: &str) -> Vec<&'a Value> {
    peer.seen
        .iter()
        .map(|message| &message["params"]["update"])
        .filter(|update| update["sessionUpdate"] == kind)
        .collect()
}

#[test]
fn the_editors_servers_work_on_every_transport_and_their_prompts_are_commands() {
    let mut sandbox = sandbox!();
    let mock = Mock::new().echo();
    let with_prompt =
        mock.clone().prompt(json!({"name": "greet", "arguments": [{"name": "who"}]}), json!([])).stdio(&sandbox);
    let (http, sse) = (mock.http(&sandbox), mock.sse(&sandbox));
    let servers = json!([
        {"name": "a", "command": with_prompt.entry()["command"], "args": [with_prompt.spec], "env": [{"name": "FROM", "value": "editor"}]},
        {"type": "http", "name": "b", "url": http.url(), "headers": [{"name": "X-From", "value": "editor"}]},
        {"type": "sse", "name": "c", "url": sse.url(), "headers": []},
        {"name": "broken"},
    ]);
    script(
        &mut sandbox,
        [["a", "b", "c"].iter().fold(text(""), |reply, server| reply.call(&format!("mcp__{server}__echo"), json!({})))],
    );
    let (mut peer, session) = open(&sandbox, json!({}), servers);
    request(&mut peer, "session/set_mode", json!({"sessionId": session, "modeId": "yolo"}));
    assert_eq!(
        request(&mut peer, "session/prompt", prompt(&session, "go"))["result"],
        json!({"stopReason": "end_turn"})
    );
    assert_eq!(
        updates(&peer, "tool_call_update").iter().map(|update| &update["status"]).collect::<Vec<_>>(),
        ["completed"; 3]
    );
    assert_eq!(
        (with_prompt.starts()[0].env["FROM"].as_str(), &http.received("tools/call")[0]["headers"]["x-from"]),
        ("editor", &json!("editor"))
    );
    let commands = updates(&peer, "available_commands_update").pop().unwrap()["availableCommands"].as_array().unwrap();
    assert_eq!(
        commands.last().unwrap(),
        &json!({"name": "greet", "description": "MCP: a.", "input": {"hint": "[who]"}})
    );
    has(&updates(&peer, "agent_message_chunk")[0].to_string(), "broken");
    peer.finish().ok();
}

#[test]
fn an_edit_goes_through_the_editors_files_with_a_diff_and_always_is_remembered() {
    let mut sandbox = sandbox!();
    let path = sandbox.write("a.txt", "on disk");
    let todos = json!({"todos": [{"content": "Edit", "status": "in_progress"}]});
    script(
        &mut sandbox,
        [call("todo_write", todos)
            .call("edit", json!({"file_path": "a.txt", "old_string": "unsaved", "new_string": "edited"}))],
    );
    let (mut peer, session) = open(&sandbox, json!({"fs": {"readTextFile": true, "writeTextFile": true}}), json!([]));
    start(&mut peer, "session/prompt", prompt(&session, "go"));
    serve(&mut peer, "fs/read_text_file", json!({"content": "unsaved text"}));
    let asked = serve(
        &mut peer,
        "session/request_permission",
        json!({"outcome": {"outcome": "selected", "optionId": "proceed_always_project"}}),
    );
    assert_eq!(
        asked["toolCall"]["content"],
        json!([{"type": "diff", "path": path, "oldText": "unsaved text", "newText": "edited text"}])
    );
    serve(&mut peer, "fs/read_text_file", json!({"content": "unsaved text"}));
    assert_eq!(serve(&mut peer, "fs/write_text_file", json!({}))["content"], "edited text");
    response(&mut peer);
    assert_eq!(
        updates(&peer, "plan")[0]["entries"],
        json!([{"content": "Edit", "status": "in_progress", "priority": "medium"}])
    );
    assert_eq!(
        (sandbox.read("a.txt").as_str(), sandbox.read_json(".qwen/settings.json")),
        ("on disk", json!({"permissions": {"allow": ["Edit"]}}))
    );

    // The user's own rule holds before the folder is trusted, and a rule that someone else adds does not.
    script(&mut sandbox, [call("write_file", json!({"file_path": "b", "content": ""}))]);
    sandbox.run(&["go"]).ok().hides("warning");
    sandbox.write(".qwen/settings.json", r#"{"permissions": {"allow": ["Edit", "Bash"]}}"#);
    script(&mut sandbox, [call("run_shell_command", json!({"command": "true"}))]);
    sandbox.run(&["go"]).ok().warns("denied run_shell_command");
}

#[test]
fn images_links_and_embedded_context_reach_the_chosen_model() {
    let mut sandbox = sandbox!();
    let model = script(&mut sandbox, []);
    let linked = url::Url::from_file_path(sandbox.write("my notes.md", "<linked>")).unwrap();
    let (mut peer, session) = open(&sandbox, json!({}), json!([]));
    request(&mut peer, "session/set_model", json!({"sessionId": session, "modelId": "other"}));
    let options = request(
        &mut peer,
        "session/set_config_option",
        json!({"sessionId": session, "configId": "model", "value": "qwen3-vl-plus"}),
    );
    assert_eq!(options["result"]["configOptions"][1]["currentValue"], "qwen3-vl-plus");
    let blocks = json!([
        {"type": "text", "text": "see"},
        {"type": "resource_link", "name": "n", "uri": linked},
        {"type": "resource", "resource": {"uri": "file:///unsaved.rs", "text": "<embedded>"}},
        {"type": "image", "mimeType": "image/gif", "data": "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"},
    ]);
    request(&mut peer, "session/prompt", json!({"sessionId": session, "prompt": blocks}));
    ["<linked>", "<embedded>", "data:image/", "qwen3-vl-plus"].iter().for_each(|part| has(model.last().body(), part));

    let listed = request(&mut peer, "session/list", json!({"cwd": sandbox.project}))["result"]["sessions"].take();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["sessionId"]), (1, &session));
    peer.seen.clear();
    assert!(
        request(&mut peer, "session/resume", json!({"sessionId": session, "cwd": sandbox.project}))["result"]
            .is_object()
    );
    assert!(updates(&peer, "user_message_chunk").is_empty());
}

#[test]
fn bad_requests_get_errors_and_the_connection_goes_on() {
    let mut sandbox = sandbox!();
    let mut peer = Peer::start(&sandbox, &["--acp"]);
    request(&mut peer, "initialize", json!({"protocolVersion": 1}));
    has(
        request(&mut peer, "session/new", json!({"cwd": sandbox.project, "mcpServers": []}))["error"]["message"]
            .as_str()
            .unwrap(),
        "no model is configured",
    );

    script(&mut sandbox, []);
    let (mut peer, session) = open(&sandbox, json!({}), json!([]));
    peer.send("{broken");
    assert_eq!(peer.until(|message| message["error"].is_object())["error"]["code"], -32700);
    for (method, params, code) in [
        ("session/teleport", json!({}), -32601),
        ("session/new", json!({"cwd": "relative"}), -32602),
        ("session/load", json!({"cwd": sandbox.project, "sessionId": "nope"}), -32602),
        ("session/prompt", prompt(&json!("nope"), "x"), -32602),
        ("session/prompt", json!({"sessionId": session}), -32602),
        ("session/prompt", prompt(&session, "/nope"), -32603),
    ] {
        assert_eq!(request(&mut peer, method, params)["error"]["code"], code, "{method}");
    }
    assert_eq!(request(&mut peer, "session/prompt", prompt(&session, "go"))["result"]["stopReason"], "end_turn");
}

#[test]
fn a_session_keeps_its_id_and_outlives_being_loaded_before_its_first_prompt() {
    let mut sandbox = sandbox!();
    script(&mut sandbox, []);
    let (mut peer, session) = open(&sandbox, json!({}), json!([]));
    let loaded = request(&mut peer, "session/load", json!({"sessionId": session, "cwd": sandbox.project}));
    assert_eq!(loaded["result"]["sessionId"], session);
    request(&mut peer, "session/prompt", prompt(&session, "/clear"));
    assert_eq!(request(&mut peer, "session/prompt", prompt(&session, "go"))["result"]["stopReason"], "end_turn");
    let listed = request(&mut peer, "session/list", json!({}))["result"]["sessions"].take();
    assert_eq!((&listed[0]["sessionId"], &listed[0]["title"]), (&session, &json!("go")));
}
