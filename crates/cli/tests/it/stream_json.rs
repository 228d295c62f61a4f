//! `-o json`, `-o stream-json`, the control protocol, and settings that change meanwhile.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, call, error, hang, reasoning, text};
use qwen_testkit::{eventually, is_running, sandbox};
use serde_json::{Value, json};

use crate::acp;
use crate::peer::Peer;
use crate::scene::{has, scene, script};

#[test]
fn json_reports_servers_real_tool_names_denials_and_totals() {
    let deferred = call("tool_call", json!({"name": "mcp__demo__echo", "arguments": {"text": "x"}})).usage(100, 5);
    let (sandbox, server, _) = scene(Mock::new().echo(), [deferred, text("fine").usage(200, 7)]);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry(), "gone": {"command": "no-such-program"}}}));
    let messages = sandbox.run(&["go", "-o", "json"]).ok().json();
    let [init, asked, denied, _, result] = messages.as_array().unwrap().as_slice() else { panic!("{messages:#}") };
    assert_eq!(
        (&init["mcp_servers"][0], &init["mcp_servers"][1]["status"]),
        (&json!({"name": "demo", "status": "connected"}), &json!("disconnected"))
    );
    has(init["mcp_servers"][1]["error"].as_str().unwrap(), "no-such-program");
    let id = &asked["message"]["content"][0]["id"];
    assert_eq!(
        asked["message"]["content"],
        json!([{"type": "tool_use", "id": id, "name": "mcp__demo__echo", "input": {"text": "x"}}])
    );
    assert_eq!(denied["message"]["content"][0]["is_error"], true);
    assert_eq!(
        result["permission_denials"],
        json!([{"tool_name": "mcp__demo__echo", "tool_use_id": id, "tool_input": {"text": "x"}}])
    );
    assert_eq!(
        (&result["result"], &result["num_turns"], &result["usage"]["total_tokens"]),
        (&json!("fine"), &json!(2), &json!(312))
    );
    assert_eq!(result["stats"]["tools"]["byName"]["mcp__demo__echo"]["fail"], 1);
}

#[test]
fn partial_messages_add_up_to_the_whole_ones() {
    let mut sandbox = sandbox!();
    script(&mut sandbox, [reasoning("hm").text("let ").text("me").call("glob", json!({"pattern": "*"}))]);
    let stdout = sandbox.run(&["go", "-o", "stream-json", "--include-partial-messages"]).ok().stdout;
    let lines: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let gathered = |part: fn(&Value) -> &Value, keys: &[&str]| {
        lines.iter().flat_map(|line| keys.iter().filter_map(|key| part(line)[key].as_str())).collect::<String>()
    };
    assert_eq!(
        gathered(|line| &line["event"]["delta"], &["thinking", "text", "partial_json"]),
        r#"hmlet me{"pattern":"*"}done"#
    );
    assert_eq!(gathered(|line| &line["message"]["content"][0], &["thinking", "text", "name"]), "hmlet meglobdone");
}

#[test]
fn a_failure_is_a_result_on_stdout_and_json_on_stderr() {
    let mut sandbox = sandbox!();
    let stderr = sandbox.run(&["go", "-o", "json"]).exits(1).stderr;
    has(
        serde_json::from_str::<Value>(&stderr).unwrap()["error"]["message"].as_str().unwrap(),
        "no model is configured",
    );
    script(&mut sandbox, [error(401, "bad key")]);
    let result = sandbox.run(&["go", "-o", "json"]).exits(1).json()[1].take();
    assert_eq!((&result["subtype"], &result["is_error"]), (&json!("error_during_execution"), &json!(true)));
    sandbox.run(&["--input-format", "stream-json"]).exits(1).warns("needs --output-format stream-json");
}

#[test]
fn json_schema_holds_the_model_to_the_shape() {
    let mut sandbox = sandbox!();
    let schema = r#"{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}"#;
    let answer = |value| call("structured_output", value);
    script(&mut sandbox, [text("it is four"), answer(json!({"n": "four"})), answer(json!({"n": 4}))]);
    assert_eq!(sandbox.run(&["go", "--json-schema", schema]).ok().stdout, "{\"n\":4}\n");
    sandbox.write("list.json", r#"{"type": "array"}"#);
    script(&mut sandbox, [answer(json!({"value": [1]}))]);
    assert_eq!(
        sandbox.run(&["go", "--json-schema", "@list.json", "-o", "json"]).ok().json()[3]["structured_result"],
        json!([1])
    );
    script(&mut sandbox, [text("no"), text("no")]);
    sandbox.run(&["go", "--json-schema", schema]).exits(1).warns("no answer that fits");
    sandbox.run(&["go", "--json-schema", r#"{"type": 5}"#]).exits(1).warns("not a valid JSON Schema");
}

#[test]
fn a_driven_session_outlives_bad_lines_failures_and_interrupts() {
    let (sandbox, _, model) = scene(Mock::new(), [text("half").hang(), error(400, "no"), hang()]);
    let mut peer = Peer::driving(&sandbox, &["--include-partial-messages"]);
    for line in [
        "{broken",
        "[]",
        r#"{"type": "user"}"#,
        r#"{"type": "control_request", "request": {"subtype": "nope"}}"#,
        &"x".repeat(65 << 20),
    ] {
        peer.send(line);
        assert_eq!(peer.next("control_response")["response"]["subtype"], "error");
    }
    peer.say("one");
    peer.until(|message| message["event"]["delta"]["text"] == "half");
    peer.say("two");
    peer.control(json!({"subtype": "interrupt"}));
    assert_eq!(peer.next("result")["error"]["message"], "interrupted");
    assert_eq!(peer.next("result")["is_error"], true);
    peer.say("three");
    assert_eq!(model.request(2).said("assistant"), ["half"]);
    peer.control(json!({"subtype": "interrupt"}));
    assert_eq!(
        peer.control(json!({"subtype": "set_model", "model": "m2"}))["response"],
        json!({"model": "m2", "subtype": "set_model"})
    );
    assert_eq!(peer.control(json!({"subtype": "set_permission_mode", "mode": "wild"}))["subtype"], "error");
    assert_eq!(
        peer.control(json!({"subtype": "mcp_server_status"}))["response"]["status"],
        json!({"demo": "connected"})
    );
    peer.say("last");
    peer.finish().ok();
    assert_eq!(model.last().json["model"], "m2");
}

#[test]
fn the_driver_allows_changes_or_denies_a_call() {
    let shell = |command| json!({"command": command});
    let mut sandbox = sandbox!();
    let model =
        script(&mut sandbox, [(0..4).fold(text(""), |reply, _| reply.call("run_shell_command", shell("echo asked")))]);
    let mut peer = Peer::driving(&sandbox, &["--exclude-tools", "Bash(id)"]);
    peer.say("go");
    for response in [
        json!({"behavior": "allow", "updatedInput": shell("echo changed")}),
        json!({"behavior": "allow", "updatedInput": shell("id")}),
        json!({"behavior": "deny", "message": "not today"}),
    ] {
        let request = peer.next("control_request");
        assert_eq!(
            (&request["request"]["subtype"], &request["request"]["input"]),
            (&json!("can_use_tool"), &shell("echo asked"))
        );
        peer.answer(&request, response);
    }
    peer.next("control_request");
    peer.finish().ok();
    ["changed", "forbids it", "not today", "denied"]
        .iter()
        .zip(model.last().results())
        .for_each(|(part, result)| has(&result, part));
}

#[test]
fn a_change_to_the_settings_touches_only_its_server_and_keeps_the_conversation() {
    let mut sandbox = sandbox!();
    let [kept, changed, added] = [(); 3].map(|()| Mock::new().echo().stdio(&sandbox));
    let model = Model::with(|_| text("done"));
    let servers = |changed| json!({"mcpServers": {"kept": kept.entry(), "changed": changed}});
    sandbox.use_model(&model.url()).settings(servers(changed.entry()));
    let mut peer = Peer::driving(&sandbox, &[]);
    peer.turn("one");

    sandbox.write("~/.qwen/settings.json", "{\"mcpServers\": {");
    sandbox.settings(servers(changed.entry_with(json!({"env": {"A": "new"}}))));
    eventually("the changed server restarts", || changed.starts().len() == 2 && !is_running(changed.starts()[0].pid));

    sandbox.write(".qwen/settings.json", json!({"mcpServers": {"added": added.entry()}}).to_string());
    let status = |peer: &mut Peer| peer.control(json!({"subtype": "mcp_server_status"}))["response"]["status"].take();
    eventually("the project's server is listed", || status(&mut peer)["added"] == "disconnected");
    assert!(added.starts().is_empty());
    sandbox.shell("qwen mcp approve added; qwen mcp remove changed").ok();
    eventually("one comes and one goes", || status(&mut peer) == json!({"kept": "connected", "added": "connected"}));

    peer.turn("two");
    let request = model.last();
    assert_eq!(
        request.tool_names().into_iter().filter(|name| name.starts_with("mcp__")).collect::<Vec<_>>(),
        ["mcp__kept__echo", "mcp__added__echo"]
    );
    assert_eq!((request.said("user"), kept.starts().len()), (vec!["one".into(), "two".into()], 1));
}

#[test]
fn a_half_saved_file_changes_nothing() {
    let (sandbox, server, _) = scene(Mock::new().echo(), []);
    let mut peer = Peer::driving(&sandbox, &[]);
    peer.turn("/mcp");
    sandbox.write("~/.qwen/settings.json", "{\"mcpServers\": {");
    let stderr = std::io::BufReader::new(peer.child.stderr.take().unwrap());
    has(&std::io::BufRead::lines(stderr).next().unwrap().unwrap(), "the settings stay as they were");
    has(peer.turn("/mcp")["result"].as_str().unwrap(), "demo  1 tool");
    assert!(is_running(server.starts()[0].pid));
}

#[test]
fn a_denial_may_end_the_turn_and_an_interrupt_withdraws_its_question() {
    let mut sandbox = sandbox!();
    let model = Model::with(|_| call("run_shell_command", json!({"command": "true"})));
    let mut peer = Peer::driving(sandbox.use_model(&model.url()), &[]);
    // Often, since the answer and the interrupt race.
    for turn in 1..=50 {
        peer.say("go");
        let request = peer.next("control_request");
        peer.answer(&request, json!({"behavior": "deny", "message": "stop", "interrupt": true}));
        let end = peer.until(|message| message["type"] == "result" || message["request"].is_object());
        assert_eq!((&end["is_error"], model.requests().len()), (&json!(true), turn));
    }

    // What JavaScript writes for a string that was cut inside an emoji.
    peer.send(r#"{"type": "user", "message": {"content": "cut \ud83d"}}"#);
    let request = peer.until(|message| message["request"].is_object() || message["response"].is_object());
    assert!(model.last().prompt().ends_with("cut \u{fffd}"));
    peer.control(json!({"subtype": "interrupt"}));
    assert_eq!(peer.next("control_cancel_request")["request_id"], request["request_id"]);
    peer.send("\\字\\");
    assert_eq!(peer.next("control_response")["response"]["subtype"], "error");
}

#[test]
fn a_server_that_failed_at_first_can_be_reconnected() {
    let (sandbox, _server, model) = scene(Mock::new().echo().on("start", json!({"nth": [{"exit": 1}, []]})), []);
    let mut peer = Peer::driving(&sandbox, &[]);
    has(peer.turn("/mcp")["result"].as_str().unwrap(), "exited with code 1");
    has(peer.turn("/mcp restart")["error"]["message"].as_str().unwrap(), "/mcp reconnect NAME");
    has(peer.turn("/mcp reconnect demo")["result"].as_str().unwrap(), "1 tool");
    peer.turn("go");
    assert!(model.last().tool_names().contains(&"mcp__demo__echo"));
}

#[test]
fn a_driver_and_an_editor_get_no_request_before_discovery_has_settled() {
    for is_editor in [false, true] {
        let (sandbox, server, model) = scene(Mock::new().echo().on("tools/list", json!({"waitFor": "gate"})), []);
        let _peer = if is_editor {
            let (mut editor, session) = acp::open(&sandbox, json!({}), json!([]));
            acp::start(&mut editor, "session/prompt", acp::prompt(&session, "go"));
            editor
        } else {
            let mut driver = Peer::driving(&sandbox, &[]);
            driver.say("go");
            driver
        };
        eventually("the list is asked for", || !server.received("tools/list").is_empty());
        sandbox.write("gate", "");
        assert!(model.request(0).tool_names().contains(&"mcp__demo__echo"));
    }
}
