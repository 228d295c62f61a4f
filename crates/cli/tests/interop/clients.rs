//! Programs that drive the agent, and Qwen Code as the measure of what they expect.

use qwen_testkit::model::{Model, call, error, reasoning, text};
use qwen_testkit::{Output, Sandbox};
use serde_json::{Value, json};

use crate::programs::{everything, installed, python_server, repository, sandbox};

/// Obeys prompts of the form `TOOL ARGUMENTS`, and answers with the tool's result.
fn obedient(sandbox: &mut Sandbox) -> Model {
    let model = Model::with(|request| {
        let prompt = request.prompt();
        // Qwen Code puts reminders in front.
        let prompt = prompt.lines().last().unwrap_or_default();
        match prompt.split_once(' ') {
            _ if request.messages().last().is_some_and(|last| last["role"] == "tool") => text(request.last_result()),
            Some(("think", rest)) => reasoning("hm").text("let me").raw_call("read_file", rest),
            Some((name, arguments)) => call(name, serde_json::from_str(arguments).unwrap_or_default()),
            None if prompt == "stall" => text("half").hang(),
            None if prompt == "fail" => error(401, "bad key"),
            None => text("hello ").text("to you"),
        }
    });
    sandbox.use_model(&model.url());
    model
}

#[test]
fn a_model_calls_real_servers_on_every_transport() {
    let mut sandbox = sandbox();
    let _model = obedient(&mut sandbox);
    for transport in ["stdio", "http", "sse"] {
        let (node, python) = (everything(&sandbox, transport), python_server(&sandbox, "sdk_server.py", transport));
        sandbox.settings(json!({"mcpServers": {"node": node.entry, "python": python.entry}}));
        let ask = |server: &str, prompt: &str| {
            sandbox
                .run(&["-p", prompt, "--allowed-tools", "mcp__*", "--allowed-mcp-server-names", server])
                .ok()
                .hides("warning")
        };
        ask("node", r#"mcp__node__get-sum {"a": "17", "b": 25}"#).prints("is 42");
        assert_eq!(ask("python", r#"mcp__python__add {"a": 40, "b": 2}"#).stdout, "42\n");
    }
}

#[test]
fn a_real_servers_prompts_resources_and_instructions_reach_the_model() {
    let mut sandbox = sandbox();
    let model = Model::with(|_| text("done"));
    let server = everything(&sandbox, "stdio");
    sandbox.use_model(&model.url()).settings(json!({"mcpServers": {"e": server.entry}}));
    sandbox.run(&["-p", "/args-prompt \"New York\""]).ok();
    assert!(
        model.last().prompt().contains("weather in New York") && model.last().system().contains("Everything Server")
    );
    sandbox.run(&["-p", "summarize @e:demo://resource/dynamic/text/3."]).ok();
    assert!(model.last().prompt().contains("Resource 3"));
}

fn run_client(script: &str) {
    let mut sandbox = sandbox();
    let _model = obedient(&mut sandbox);
    sandbox.write(script, std::fs::read(repository("interop/clients").join(script)).unwrap());
    std::os::unix::fs::symlink(installed("node_modules"), sandbox.path("node_modules")).unwrap();
    Output::of(sandbox.program("node").arg(script).arg(&sandbox.binary).spawn().unwrap()).ok().prints("all held");
}

#[test]
fn the_qwen_code_sdk_drives_us() {
    run_client("sdk.test.mjs");
}

#[test]
fn an_editor_on_the_acp_sdk_drives_us() {
    run_client("acp.test.mjs");
}

/// The fields of a message and the types of their values, with the values that scripts branch on.
fn shape(key: &str, value: &Value) -> Value {
    const BRANCHED_ON: &[&str] = &[
        "type",
        "subtype",
        "role",
        "is_error",
        "stop_reason",
        "status",
        "name",
        "tool_name",
        "num_turns",
        "model",
        "permission_mode",
        "index",
        "input",
        "structured_result",
    ];
    // The migration page lists these.
    const ONLY_THEIRS: &[&str] = &["thoughts", "last"];
    match value {
        _ if BRANCHED_ON.contains(&key) => value.clone(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, _)| !ONLY_THEIRS.contains(&key.as_str()))
            .map(|(key, field)| (key.clone(), shape(key, field)))
            .collect(),
        Value::Array(_) if ["tools", "slash_commands", "agents"].contains(&key) => "names".into(),
        Value::Array(items) => items.iter().map(|item| shape("", item)).collect(),
        Value::String(_) => "text".into(),
        Value::Number(_) => "number".into(),
        other => other.clone(),
    }
}

fn shapes(output: &Output) -> (Option<i32>, Vec<Value>) {
    let lines = output.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let messages = lines.flat_map(|line| line.as_array().cloned().unwrap_or_else(|| vec![line]));
    // The migration page lists these too.
    let is_only_theirs = |message: &Value| {
        message["event"]["type"] == "goal_state"
            || message["message"]["content"][0]["text"].as_str().is_some_and(|text| text.starts_with("[API Error"))
    };
    let shape = |mut message: Value| {
        if message["is_error"] == true {
            message["usage"]["total_tokens"] = 0.into();
        }
        shape("", &message)
    };
    (output.code, messages.filter(|message| !is_only_theirs(message)).map(shape).collect())
}

#[test]
fn the_same_conversations_have_the_same_shapes_and_exit_codes_as_in_qwen_code() {
    let mut sandbox = sandbox();
    let _model = obedient(&mut sandbox);
    let server = everything(&sandbox, "stdio");
    sandbox.settings(json!({
        "mcpServers": {"e": server.entry},
        "tools": {"approvalMode": "default"},
        "memory": {"enableManagedAutoMemory": false, "enableManagedAutoDream": false, "enableAutoSkill": false},
        "privacy": {"usageStatisticsEnabled": false},
        "general": {"enableAutoUpdate": false},
    }));
    // Qwen Code counts its `stats` under the name that the model's server gives.
    sandbox.set("OPENAI_MODEL", "scripted");
    let think = format!("think {}", json!({"file_path": sandbox.write("a.txt", "hello")}));
    let echo = r#"mcp__e__echo {"message": "x"}"#;
    for args in [
        &[&think, "-o", "stream-json", "--include-partial-messages"][..],
        &[echo, "-o", "stream-json", "-y"],
        &[echo, "-o", "json"],
        &["fail", "-o", "stream-json"],
        &[&think, "-o", "stream-json", "--max-tool-calls", "0"],
        &[&think, "-o", "json", "--max-session-turns", "1"],
        &["stall", "-o", "json", "--max-wall-time", "2s"],
        &[r#"structured_output {"a": 1}"#, "-o", "stream-json", "--json-schema", r#"{"type": "object"}"#],
        &["hello", "-o", "json", "--resume", "11111111-1111-4111-8111-111111111111"],
    ] {
        let args = [&["-p"], args].concat();
        let theirs = Output::of(sandbox.program(installed("node_modules/.bin/qwen")).args(&args).spawn().unwrap());
        let (ours, theirs) = (shapes(&sandbox.run(&args)), shapes(&theirs));
        assert_eq!((ours.0, ours.1.len()), (theirs.0, theirs.1.len()), "{args:?}");
        ours.1
            .iter()
            .zip(&theirs.1)
            .for_each(|(ours, theirs)| assert!(ours == theirs, "{args:?}\nours:   {ours}\ntheirs: {theirs}"));
    }
}

#[test]
fn qwen_code_honours_our_settings_and_approvals_and_we_honour_its() {
    let sandbox = sandbox();
    let theirs = |args: &[&str]| {
        Output::of(sandbox.program(installed("node_modules/.bin/qwen")).args(args).spawn().unwrap()).ok()
    };
    sandbox.settings(json!({"privacy": {"usageStatisticsEnabled": false}, "general": {"enableAutoUpdate": false}}));
    sandbox.run(&["mcp", "add", "-s", "project", "ours", "-e", "B=1", "-e", "A=2", "mcp-server-memory"]).ok();
    theirs(&["mcp", "add", "-s", "project", "theirs", "--description", "d", "mcp-server-memory"]);
    theirs(&["mcp", "approve", "theirs"]);
    assert_eq!(theirs(&["mcp", "list"]).stdout.matches("Connected").count(), 2);
    assert_eq!(sandbox.run(&["mcp", "list"]).ok().stdout.matches("Connected").count(), 2);
}
