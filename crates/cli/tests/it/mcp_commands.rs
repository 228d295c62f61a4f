//! The `qwen mcp` commands that use servers.

use std::io::{BufRead, BufReader};

use qwen_testkit::mcp::Mock;
use qwen_testkit::sandbox;
use serde_json::{Value, json};

use crate::mcp_kit::{TRANSPORTS, WithServer, with, with_stdio};

fn library() -> Mock {
    let arguments = json!([{"name": "to", "required": true}, {"name": "text", "required": true}]);
    let messages = json!([
        {"role": "user", "content": {"type": "text", "text": "Put into {to}: {text}"}},
        {"role": "assistant", "content": {"type": "text", "text": "Gladly."}},
    ]);
    Mock::new()
        .echo()
        .prompt(json!({"name": "translate", "description": "Translates", "arguments": arguments}), messages)
        .resource(json!({"uri": "file:///a.md", "name": "A", "mimeType": "text/markdown", "text": "no line end"}))
        .resource(json!({"uri": "file:///b.bin", "blob": "AAEC"}))
        .template(json!({"uriTemplate": "notes://{topic}", "name": "Notes"}))
}

#[test]
fn every_transport_lists_calls_reads_and_prompts() {
    for (start, transport) in TRANSPORTS.into_iter().zip(["stdio", "http", "sse"]) {
        let (sandbox, _server) = with(start, &library());
        sandbox
            .mcp("list")
            .ok()
            .prints(&format!("({transport}) - Connected, 1 tool, 1 prompt, 2 resources, 1 template\n"));
        assert_eq!(sandbox.mcp("call s echo text=héllo").ok().stdout, "{\"text\":\"héllo\"}\n");
        assert_eq!(sandbox.mcp("read s file:///a.md").ok().stdout, "no line end");
        let prompt = sandbox.mcp("prompt s translate German buildings are tall").ok().stdout;
        assert_eq!(prompt, "user: Put into German: buildings are tall\nassistant: Gladly.\n");
    }
}

#[test]
fn listings_come_as_text_and_as_json() {
    let (sandbox, _server) = with_stdio(library());
    assert_eq!(sandbox.mcp("tools").ok().stdout, "s echo(text?) - Repeats its arguments\n");
    assert_eq!(sandbox.mcp("prompts s").ok().stdout, "translate <to> <text> - Translates\n");
    let resources = "file:///a.md (text/markdown) - A\nfile:///b.bin - file:///b.bin\nnotes://{topic} - Notes\n";
    assert_eq!(sandbox.mcp("resources s").ok().stdout, resources);
    let tool = &sandbox.mcp("tools --json").ok().json()[0];
    assert_eq!([&tool["server"], &tool["inputSchema"]["properties"]["text"]["type"]], ["s", "string"]);
    assert_eq!(sandbox.mcp("prompts --json").ok().json()[0]["arguments"][1]["name"], "text");
    assert_eq!(sandbox.mcp("resources --json").ok().json()[2]["template"], true);
    let read = sandbox.mcp("read s file:///b.bin --json").ok().json();
    assert_eq!(read, json!({"contents": [{"uri": "file:///b.bin", "blob": "AAEC"}]}));
    assert_eq!(sandbox.mcp("read s file:///b.bin").ok().stdout, "\0\x01\x02");
    for words in ["prompt s translate --text=hi to=de --json", "prompt --json s translate --to de hi"] {
        assert_eq!(sandbox.mcp(words).ok().json()["messages"][0]["content"]["text"], "Put into de: hi");
    }
}

#[test]
fn list_succeeds_and_says_why_each_server_is_not_connected() {
    let sandbox = sandbox!();
    sandbox.mcp("list").ok().prints("qwen mcp add");
    let [good, off, pending] = [(); 3].map(|()| Mock::new().echo().stdio(&sandbox));
    let servers =
        json!({"good": good.entry(), "off": off.entry(), "gone": {"command": "no-such-program"}, "bad": {"args": 1}});
    sandbox.settings(json!({"mcpServers": servers, "mcp": {"excluded": ["off"]}}));
    sandbox.write(".mcp.json", json!({"mcpServers": {"pending": pending.entry()}}).to_string());
    let listed = sandbox.mcp("list").ok().prints("✓ good: ").prints("- Disabled\n").prints("- Pending approval\n");
    listed.prints(
        "✗ gone: no-such-program (stdio) - Disconnected\n    the program `no-such-program` was not found on PATH\n",
    );
    let listed = sandbox.mcp("list --json").ok().json();
    let statuses: Vec<_> = listed.as_array().unwrap().iter().map(|server| &server["status"]).collect();
    assert_eq!(statuses, ["connected", "disabled", "disconnected", "invalid", "pending_approval"]);
    sandbox.mcp("call pending echo").exits(1).warns("qwen mcp approve pending");
    sandbox.mcp("tools").exits(1).prints("good echo").warns("server \"gone\": the program");
    sandbox.mcp("reconnect good").ok().prints("Connected");
    sandbox.mcp("reconnect --all").exits(1).prints("✓ good").prints("✗ gone");
    sandbox.mcp("reconnect off").exits(1).prints("qwen mcp enable off");
    assert_eq!([off.starts().len(), pending.starts().len()], [0, 0]);
}

#[test]
fn a_command_starts_only_the_server_that_it_needs() {
    let sandbox = sandbox!();
    let [needed, other] = [(); 2].map(|()| library().stdio(&sandbox));
    sandbox.settings(json!({"mcpServers": {"other": other.entry(), "s": needed.entry()}}));
    let commands =
        ["call s echo", "tools s", "read s file:///a.md", "prompt s translate a b", "doctor s", "reconnect s"];
    commands.iter().chain(&["logs s"]).for_each(|words| drop(sandbox.mcp(words).ok()));
    assert_eq!([needed.starts().len(), other.starts().len()], [commands.len(), 0]);
}

#[test]
fn values_are_typed_by_the_tools_schema() {
    let properties = json!({"id": {"type": "string"}, "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "on": {"type": "boolean"}, "tags": {"$ref": "#/$defs/tags"}});
    let schema = json!({"properties": properties, "required": ["id"], "$defs": {"tags": {"type": "array"}}});
    let (sandbox, server) = with_stdio(Mock::new().define(json!({"name": "t", "inputSchema": schema})));
    let typed = json!({"id": "007=1.10", "n": 5, "on": true, "tags": [1, "a"]});
    assert_eq!(sandbox.mcp(r#"call s t id=007=1.10 n=5 on=true tags=[1,"a"]"#).ok().json(), typed);
    assert_eq!(sandbox.mcp(r#"call s t {"n":"5"}"#).ok().json(), json!({"n": "5"}));
    assert_eq!(
        sandbox.run_with_input(&["mcp", "call", "s", "t", "-"], "\u{feff}{\"id\": 1}\r\n").ok().json(),
        json!({"id": 1})
    );
    for (words, message) in [
        ("call s t n=1", "a value is missing for id; usage: t(id, n?, on?, tags?)"),
        ("call s t id=1 tag=x", "there is no argument `tag`"),
        ("call s t id=1 id=2", "given twice"),
        ("call s t id", "write `id` as key=value"),
        ("call s t {id:1}", "must be a JSON object"),
        ("call s tt", "offers no tool named \"tt\"; choose from: t"),
        ("call z t", "there is no MCP server named \"z\"; choose from: s"),
        ("prompt s p", "has no prompt named \"p\""),
        ("read s a://b", "error -32002: no such resource"),
    ] {
        sandbox.mcp(words).exits(1).warns(message);
    }
    assert_eq!(server.calls().len(), 3);
}

#[test]
fn a_failure_shows_as_one_in_the_servers_words() {
    let failed =
        json!({"isError": true, "content": [{"type": "text", "text": "No."}], "structuredContent": {"quota": 0}});
    let thrown = json!({"code": -32603, "message": "Boom", "data": "disk full"});
    let mock = Mock::new().tool("fail", json!({"result": failed})).tool("throw", json!({"error": thrown}));
    let (sandbox, _server) = with_stdio(mock.tool("terse", json!({"raw": r#"{"id":$ID,"error":"bare words"}"#})));
    assert_eq!(sandbox.mcp("call s fail").exits(1).warns("No.").warns("\"quota\": 0").stdout, "");
    assert_eq!(sandbox.mcp("call s fail --json").exits(1).json()["isError"], true);
    sandbox.mcp("call s throw").exits(1).warns("Boom").warns("disk full");
    sandbox.mcp("call s terse").exits(1).warns("bare words");
}

#[test]
fn one_odd_block_or_definition_costs_only_itself() {
    let content = json!([
        {"type": "text", "text": "fine", "annotations": {"audience": ["robot"]}},
        {"type": "hologram", "depth": 3},
        {"type": "image", "mimeType": "image/png", "data": "AAEC"},
        {"type": "resource_link", "uri": "a://b", "name": "B"},
    ]);
    let mock = Mock::new()
        .define(json!({"description": "nameless"}))
        .define(json!({"name": "bare", "annotations": {"readOnlyHint": "yes"}, "description": 5}))
        .tool("odd", json!({"result": {"content": content}}))
        .on("initialize", json!({"result": {"protocolVersion": "2025-03-26", "capabilities": {"tools": true}}}));
    let (sandbox, _server) = with_stdio(mock);
    sandbox.mcp("list").ok().prints("Connected, 2 tools").prints("an item of tools/list is left out: it has no `name`");
    let shown = "fine\n{\"type\":\"hologram\",\"depth\":3}\n[image/png, 3 bytes; --json gives the data]\n[B: a://b]\n";
    assert_eq!(sandbox.mcp("call s odd").ok().stdout, shown);
    assert_eq!(
        sandbox.mcp("call s odd --json").ok().json()["content"].as_array().unwrap()[1..],
        content.as_array().unwrap()[1..]
    );
    sandbox.mcp("call s bare").ok();
}

#[test]
fn filters_decide_what_can_be_seen_and_called() {
    let (sandbox, server) =
        with_stdio(["a", "b", "c"].iter().fold(Mock::new(), |mock, name| mock.tool(name, Value::Null)));
    sandbox.serve(server.entry_with(json!({"includeTools": ["a(x)", "b"], "excludeTools": ["b"]})));
    assert_eq!(sandbox.mcp("tools s").ok().stdout, "a()\n");
    sandbox.mcp("call s b").exits(1).warns("turned off by `includeTools` or `excludeTools`");
    sandbox.mcp("call s c").exits(1);
    assert_eq!(server.calls().len(), 0);
}

#[test]
fn text_from_a_server_cannot_control_the_terminal_or_forge_a_line() {
    let tool = json!({"name": "t\x1b]0;x\x07", "description": "one\n✓ forged \x1b[2J"});
    let (sandbox, server) = with_stdio(Mock::new().define(tool).on("start", json!({"stderr": "\x1b[2Jwiped\n"})));
    assert_eq!(sandbox.mcp("tools").ok().hides("\x1b").stdout.lines().count(), 1);
    sandbox.mcp("call s u").exits(1).hides("\x1b");
    let crashing = Mock::new().on("start", json!([{"stderr": "\x1b[2Jwiped\n"}, {"exit": 1}])).stdio(&sandbox);
    sandbox.serve(crashing.entry()).mcp("list").ok().prints("wiped").hides("\x1b");
    assert_eq!(server.calls().len(), 0);
}

#[test]
fn doctor_times_each_step_of_a_healthy_server() {
    let (sandbox, _server) = with_stdio(Mock::new().echo().on("start", json!({"stderr": "Error handler installed\n"})));
    let report = sandbox.mcp("doctor").ok().prints("from ~/.qwen/settings.json (user)\n    handshake: ");
    report.prints(" ms, revision 2025-11-25\n    tools/list: ").prints("No trouble found.");
    let report = sandbox.mcp("doctor --json").ok().json();
    assert_eq!([&report["ok"], &report["servers"][0]["steps"][1]["name"]], [&json!(true), &json!("tools/list")]);
}

#[test]
fn doctor_names_the_cause_and_the_fix() {
    let mut sandbox = sandbox!();
    sandbox.set("SERVICE_TOKEN", "hunter2-hunter2");
    let healthy = Mock::new().echo().stdio(&sandbox);
    let noisy = Mock::new().echo().on("start", json!({"raw": "Listening..."})).stdio(&sandbox);
    let crashing = Mock::new().on("start", json!([{"stderr": "no token\n"}, {"exit": 2}])).stdio(&sandbox);
    let sse = Mock::new().echo().sse(&sandbox);
    let page = qwen_testkit::http::serve(|_, response| response.send(200, &[("content-type", "text/html")], "<html>"));
    sandbox.write("plain.sh", "#!/bin/sh");
    for (entry, cause) in [
        (json!({"command": "npx -y pkg"}), "put only the program in `command`"),
        (json!({"command": "./plain.sh"}), "`./plain.sh` is not executable"),
        (healthy.entry_with(json!({"cwd": "nowhere"})), "nowhere does not exist"),
        (healthy.entry_with(json!({"env": {"A": "${NOT_SET}"}})), "NOT_SET is not set"),
        (crashing.entry(), "withheld from it: SERVICE_TOKEN"),
        (noisy.entry(), "not MCP on stdout (Listening...)"),
        (sse.entry_with(json!({"type": "http"})), "the entry says http, but it speaks sse"),
        (json!({"httpUrl": page}), "it answered with a web page"),
        (json!({"httpUrl": "localhost:3000/mcp"}), "its URL is not valid"),
        (json!({"httpUrl": sse.url() + "x"}), "check the URL's path"),
        (healthy.entry_with(json!({"includeTools": ["eco"]})), "\"eco\" in `includeTools` matches none of its tools"),
        (healthy.entry_with(json!({"timeOut": 5})), "did you mean `timeout`?"),
        (Mock::new().stdio(&sandbox).entry(), "it offers no tools, prompts or resources"),
    ] {
        sandbox.serve(entry).mcp("doctor").exits(1).prints(cause).prints("Trouble in 1 of 1 server.").hides("hunter2");
    }
    assert_eq!(sandbox.mcp("doctor s --json").exits(1).json()["ok"], false);
}

#[test]
fn logs_hold_stderr_messages_and_events_but_no_secret() {
    let message = json!({"notify": "notifications/message", "params": {"level": "warning", "data": {"disk": "low"}}});
    let (mut sandbox, server) =
        with_stdio(Mock::new().tool("t", message).on("start", json!({"stderr": "key hunter2-hunter2\n"})));
    sandbox.set("MY_KEY", "hunter2-hunter2").serve(server.entry_with(json!({"env": {"KEY": "$MY_KEY"}})));
    sandbox.mcp("logs s").ok().warns("nothing has been logged");
    sandbox.mcp("call s t").ok();
    let logs = sandbox.mcp("logs s").ok().prints("stderr key ${MY_KEY}").prints(r#"log    warning: {"disk":"low"}"#);
    logs.prints("event  ready in ").hides("hunter2").hides("tools/call");
    sandbox.mcp("call s t key=hunter2-hunter2 --debug").ok();
    sandbox.mcp("logs s").ok().prints(r#""method":"tools/call""#).hides("hunter2");
    sandbox.shell("grep -r hunter2 ~/.qwen").exits(1);
}

#[test]
fn logs_can_be_followed() {
    let (sandbox, _server) =
        with_stdio(Mock::new().tool("t", json!({"notify": "notifications/message", "params": {"data": "news"}})));
    sandbox.mcp("list").ok();
    let mut follower = sandbox.command(&["mcp", "logs", "s", "-f"]).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("ready in")));
    sandbox.mcp("call s t").ok();
    assert!(lines.any(|line| line.ends_with("info: news")));
    follower.kill().unwrap();
    follower.wait().unwrap();
}

#[test]
fn forms_are_answered_from_the_flag_and_otherwise_declined() {
    let properties = json!({"name": {"type": "string"}, "seats": {"type": "integer", "default": 2, "maximum": 8}});
    let form = json!({"message": "Who?", "requestedSchema": {"properties": properties, "required": ["name"]}});
    for start in TRANSPORTS {
        let (sandbox, server) =
            with(start, &Mock::new().tool("book", json!({"ask": "elicitation/create", "params": form})));
        assert_eq!(sandbox.mcp("call s book").ok().json(), json!({"action": "decline"}));
        let answered = sandbox.mcp(r#"call s book --answer {"name":"Ada","other":1}"#).ok().json();
        assert_eq!(answered, json!({"action": "accept", "content": {"name": "Ada", "seats": 2}}));
        sandbox.mcp(r#"call s book --answer {"name":"Ada","seats":9}"#).exits(1).warns("`seats` must be at most 8");
        let declared = |run: usize| server.received("initialize")[run]["params"]["capabilities"].clone();
        assert_eq!(
            [declared(0), declared(1)],
            [json!({"roots": {}}), json!({"roots": {}, "elicitation": {"form": {}}})]
        );
    }
}

#[test]
fn roots_and_pings_are_answered_and_sampling_is_refused() {
    let ask = |mock: Mock, (tool, method)| mock.tool(tool, json!({"ask": method, "params": {}}));
    let asked = [("roots", "roots/list"), ("ping", "ping"), ("sample", "sampling/createMessage")];
    let (sandbox, _server) = with_stdio(asked.into_iter().fold(Mock::new(), ask));
    assert_eq!(
        sandbox.mcp("call s roots").ok().json()["roots"][0]["uri"],
        format!("file://{}", sandbox.project.display())
    );
    assert_eq!(sandbox.mcp("call s ping").ok().json(), json!({}));
    assert_eq!(sandbox.mcp("call s sample").ok().json()["code"], -32601);
}
