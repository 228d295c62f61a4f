//! The three model APIs: what goes out, and how errors are met.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Gate, Model, Reply, call, error, events, hang, reasoning, status, text};
use qwen_testkit::{Output, Sandbox, http, sandbox};
use serde_json::{Value, json};

pub const APIS: [&str; 3] = ["openai", "openai-responses", "anthropic"];

/// A sandbox that uses `model` over `api`, with two files to read.
pub fn set_up(api: &str, model: &Model, generation: Value) -> Sandbox {
    let mut sandbox = sandbox!();
    let entry = json!({"id": "test-model", "baseUrl": model.url(), "envKey": "KEY", "generationConfig": generation});
    sandbox.set("KEY", "sk-model-key").settings(json!({"modelProviders": {api: [entry]}}));
    sandbox.write("a.txt", "alpha");
    sandbox.write("b.txt", "beta");
    sandbox
}

pub fn ask(api: &str, model: &Model) -> Output {
    set_up(api, model, json!({})).run(&["-y", "-p", "go"])
}

pub fn read(name: &str) -> Reply {
    call("read_file", json!({"file_path": name}))
}

fn at_once(reply: Reply) -> Reply {
    reply.header("retry-after", "0")
}

#[test]
fn each_api_runs_parallel_calls_and_answers() {
    for api in APIS {
        let model =
            Model::script([read("a.txt").call("read_file", json!({"file_path": "b.txt"})), text("好").text("!")]);
        assert_eq!(ask(api, &model).ok().stdout, "好!\n");
        let request = model.last();
        assert_eq!(request.results(), ["alpha", "beta"]);
        assert!(!request.system().is_empty());
        let key =
            if api == "anthropic" { ("x-api-key", "sk-model-key") } else { ("authorization", "Bearer sk-model-key") };
        assert_eq!(request.http.header(key.0), Some(key.1));
    }
}

#[test]
fn each_request_extends_the_last_byte_for_byte() {
    for api in APIS {
        let first = reasoning("hm").text("Looking.").call("read_file", json!({"file_path": "a.txt"}));
        let model = Model::script([first, read("b.txt"), text("done")]);
        ask(api, &model).ok();
        let unmarked = |index| model.request(index).body().replace(r#","cache_control":{"type":"ephemeral"}"#, "");
        for index in 1..3 {
            assert!(unmarked(index).starts_with(unmarked(index - 1).strip_suffix("]}").unwrap()), "{api}");
        }
    }
}

#[test]
fn anthropic_requests_mark_the_system_prompt_and_the_last_two_turns_for_caching() {
    let model = Model::script([read("a.txt"), read("b.txt"), text("done")]);
    ask("anthropic", &model).ok();
    let request = model.last();
    let marked: Vec<_> = request.messages().iter().map(|message| message.to_string().contains("ephemeral")).collect();
    assert_eq!(marked, [false, false, true, false, true]);
    assert_eq!(request.json["system"][0]["cache_control"], json!({"type": "ephemeral"}));
}

#[test]
fn generation_config_reaches_each_api_in_its_own_words() {
    let generation = json!({
        "samplingParams": {"temperature": 0.25, "max_tokens": 99},
        "customHeaders": {"X-Team": "blue"},
        "extra_body": {"seed": 7, "stream_options": null},
        "reasoning": {"effort": "low"},
    });
    let names = [
        ("max_tokens", "/reasoning_effort"),
        ("max_output_tokens", "/reasoning/effort"),
        ("max_tokens", "/output_config/effort"),
    ];
    for (api, (limit, effort)) in APIS.into_iter().zip(names) {
        let model = Model::script([text("ok")]);
        set_up(api, &model, generation.clone()).run(&["-p", "go"]).ok();
        let (request, body) = (model.last(), model.last().json);
        assert_eq!(
            json!([body["temperature"], body[limit], body["seed"], body.pointer(effort)]),
            json!([0.25, 99, 7, "low"])
        );
        assert_eq!((body.get("stream_options"), request.http.header("x-team")), (None, Some("blue")));
    }
}

#[test]
fn signatures_go_back_only_to_the_model_that_made_them() {
    for api in ["openai-responses", "anthropic"] {
        let model =
            Model::script([reasoning("hm").call("read_file", json!({"file_path": "a.txt"})), text("a"), text("b")]);
        let mut sandbox = set_up(api, &model, json!({}));
        sandbox.run(&["-p", "go"]).ok();
        assert!(model.last().body().contains("\"signed\""));
        sandbox.use_model(&model.url()).run(&["-c", "--auth-type", "openai", "-m", "other", "-p", "again"]).ok();
        assert_eq!(model.last().results(), ["alpha"]);
        assert!(!model.last().body().contains("\"signed\""));
    }
}

#[test]
fn rate_limits_and_overload_are_retried() {
    for api in APIS {
        let model = Model::script([at_once(status(429, "")), at_once(error(529, "Overloaded")), text("through")]);
        ask(api, &model).ok().prints("through").warns("429");
    }
}

#[test]
fn calls_of_an_attempt_that_fails_midway_never_run() {
    let throttled = r#"data: {"type":"error","error":{"code":"Throttling.RateQuota","message":"slow down"}}"#;
    for api in APIS {
        let write = || call("write_file", json!({"file_path": "c.txt", "content": "x"}));
        let model = Model::script([write().raw(format!("{throttled}\n\n")), write().cut(), text("through")]);
        let sandbox = set_up(api, &model, json!({}));
        sandbox.run(&["-y", "-p", "go"]).ok().prints("through");
        assert!(!sandbox.path("c.txt").exists());
        assert_eq!(model.last().body(), model.request(0).body());
    }
}

#[test]
fn a_stream_that_just_stops_is_no_answer() {
    let model = Model::script([events([json!({"choices": [{"delta": {"content": "hal"}}]})])]);
    set_up("openai", &model, json!({"maxRetries": 0})).run(&["-p", "go"]).exits(1).warns("ended before the reply");
}

#[test]
fn a_spent_quota_stops_at_once_but_dashscopes_token_limit_does_not() {
    let quota = |message| {
        at_once(status(429, json!({"error": {"code": "insufficient_quota", "message": message}}).to_string()))
    };
    let model = Model::script([
        quota("Allocated quota exceeded, please increase your quota limit."),
        quota("Check your plan."),
    ]);
    ask("openai", &model).exits(1).warns("the quota is spent");
    assert_eq!(model.requests().len(), 2);
}

#[test]
fn retries_end_at_the_limit_or_when_the_wait_is_too_long() {
    let model = Model::with(|_| at_once(error(503, "busy")));
    set_up("openai", &model, json!({"maxRetries": 2})).run(&["-p", "go"]).exits(1).warns("busy");
    assert_eq!(model.requests().len(), 3);

    for wait in ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        let model = Model::script([status(429, "").header("retry-after", wait)]);
        ask("openai", &model).exits(1).warns("rate limit, so try again in");
    }
}

#[test]
fn errors_name_a_next_step_and_never_the_key() {
    for (reply, advice) in [
        (error(401, "Incorrect key: sk-model-key\x1b]0;title\x07"), "check the API key"),
        (status(404, "no sk-model-key here"), "base URL"),
        (status(200, "<html>Sign in</html>").header("content-type", "text/html"), "base URL"),
    ] {
        ask("openai", &Model::script([reply])).exits(1).warns(advice).hides("sk-model-key").hides("\x1b]");
    }
    sandbox!().use_model("localhost:8000").run(&["-p", "go"]).exits(1).warns("base URL is not valid");
}

#[test]
fn the_first_token_and_later_silence_have_limits_of_their_own() {
    let run = |reply, generation| set_up("openai", &Model::script([reply]), generation).run(&["-p", "go"]);
    run(hang(), json!({"timeout": 300, "streamIdleTimeoutMs": 1})).exits(1).warns("generationConfig.timeout");
    run(text("a").hang(), json!({"streamIdleTimeoutMs": 100, "maxRetries": 0})).exits(1).warns("streamIdleTimeoutMs");
}

#[test]
fn text_is_shown_while_the_reply_is_still_open() {
    let gate = Gate::default();
    let model = Model::script([text("early\n").wait(&gate).text("late")]);
    let sandbox = set_up("openai", &model, json!({}));
    let mut child = sandbox.command(&["-p", "go"]).spawn().unwrap();
    let mut start = [0; 5];
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut start).unwrap();
    assert_eq!(&start, b"early");
    gate.open();
    Output::of(child).ok().prints("late");
}

#[test]
fn a_field_that_the_server_refuses_is_left_out_from_then_on() {
    let model = Model::script([error(400, "Unrecognized request argument: stream_options"), read("a.txt"), text("ok")]);
    ask("openai", &model).ok();
    let sent: Vec<_> = model.requests().iter().map(|request| request.json.get("stream_options").is_some()).collect();
    assert_eq!(sent, [true, false, false]);

    let model = Model::script([error(400, "max_tokens: 32000 > 8192, which is the maximum allowed"), text("ok")]);
    ask("anthropic", &model).ok();
    assert_eq!(model.last().json["max_tokens"], 8192);
}

#[test]
fn a_tool_that_the_server_refuses_is_named_and_set_aside() {
    for words in ["Invalid schema for function 'glob'", "tools.PLACE.custom.input_schema: JSON schema is invalid"] {
        let model = Model::with(move |request| match request.tool_names().iter().position(|name| *name == "glob") {
            Some(place) => error(400, &words.replace("PLACE", &place.to_string())),
            None => text("ok"),
        });
        ask("openai", &model).ok().warns("without the tool glob");
        assert_eq!(model.last().tool_names().len() + 1, model.request(0).tool_names().len());
    }
}

#[test]
fn schemas_are_plain_on_the_wire_while_the_original_types_and_checks_the_arguments() {
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"ids": {"type": "array", "items": {"type": "integer"}}},
        "properties": {
            "ids": {"anyOf": [{"$ref": "#/$defs/ids"}, {"type": "null"}]},
            "code": {"type": "string", "maxLength": 5000, "pattern": "^[a-z]+$"},
        },
    });
    let leak = "<function=mcp__s__find><parameter=ids>[1, 2]</parameter></function>";
    let model = Model::script([text(leak), call("mcp__s__find", json!({"code": "1"})), text("done")]);
    let sandbox = set_up("openai", &model, json!({}));
    let server = Mock::new().define(json!({"name": "find", "inputSchema": schema})).http(&sandbox);
    sandbox.run(&["-y", "--mcp-config", &json!({"s": server.entry()}).to_string(), "-p", "go"]).ok();
    let plain = json!({"ids": {"type": "array", "items": {"type": "integer"}}, "code": {"type": "string"}});
    assert_eq!(*model.last().tool_schema("mcp__s__find"), json!({"type": "object", "properties": plain}));
    assert_eq!(server.calls(), [json!({"name": "find", "arguments": {"ids": [1, 2]}})]);
}

#[test]
fn a_server_that_cuts_the_prompt_is_pointed_out() {
    let model = Model::script([text("ok").usage(4096, 1), text("ok")]);
    let (sandbox, prompt) = (set_up("openai", &model, json!({})), "many words ".repeat(6000));
    sandbox.run(&["-p", &prompt]).ok().warns("OLLAMA_CONTEXT_LENGTH");
    sandbox.run(&["-p", &prompt]).ok().hides("OLLAMA_CONTEXT_LENGTH");
    let systems = model.last().messages().iter().map(|message| message["role"] == "system").collect::<Vec<_>>();
    assert_eq!(systems, [true, false]);
}

#[test]
fn a_server_that_runs_its_own_model_is_asked_for_the_window() {
    for (server, fingerprint, path, facts) in [
        ("llama.cpp", "", "/props", json!({"default_generation_settings": {"n_ctx": 20_000}})),
        ("uvicorn", "", "/v1/models", json!({"data": [{"id": "test-model", "max_model_len": 20_000}]})),
        ("", "fp_ollama", "/api/ps", json!({"models": [{"name": "test-model:latest", "context_length": 20_000}]})),
    ] {
        // It keeps calling tools, in a window that is nearly full, until it is asked for a summary.
        let origin = http::serve(move |request, response| {
            if request.path() == path {
                return response.json(200, &facts);
            }
            let ends = request.json().get("tools").is_none() || request.json().to_string().contains("THE-SUMMARY");
            let function = json!({"name": "run_shell_command", "arguments": {"command": "sleep 0.05"}});
            let delta =
                if ends { json!({"content": "THE-SUMMARY"}) } else { json!({"tool_calls": [{"function": function}]}) };
            let choices = [json!({"delta": delta, "finish_reason": "stop"})];
            let event =
                json!({"choices": choices, "usage": {"prompt_tokens": 19_000}, "system_fingerprint": fingerprint});
            response.send(200, &[("server", server)], format!("data: {event}\n\n"));
        });
        let args = ["-y", "--max-session-turns", "500", "-p", &"many words ".repeat(2000)];
        sandbox!().use_model(&format!("{origin}/v1")).run(&args).ok().warns("compacted");
    }
}

#[test]
fn local_says_how_to_get_llama_server_and_checks_the_file_first() {
    let mut sandbox = sandbox!();
    let nowhere = sandbox.home.display().to_string();
    sandbox.set("PATH", nowhere).run(&["--local", "-p", "go"]).exits(1).warns("install llama.cpp");
    sandbox.run(&["--local", "models/missing.gguf", "-p", "go"]).exits(1).warns("no model file at models/missing.gguf");
}

#[test]
fn a_hosted_model_is_reached_through_the_proxy_and_gets_the_bounds_that_a_local_one_does_not() {
    let code = json!({"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3000});
    let schema = json!({"type": "object", "properties": {"code": {"$ref": "#/$defs/code"}}, "$defs": {"code": code}});
    let mock = Mock::new().define(json!({"name": "t", "inputSchema": schema}));
    let (mut sandbox, _server, model) = crate::scene::scene(mock, [text("done")]);
    let declared = || model.last().tool_schema("mcp__demo__t")["properties"]["code"].clone();
    // The scripted model is the proxy too.
    sandbox.set("HTTP_PROXY", model.url().trim_end_matches("/v1")).run(&["go"]).ok();
    assert_eq!(model.last().http.target, "/v1/chat/completions");
    assert_eq!(declared(), json!({"type": "string"}));
    sandbox.use_model("http://models.example/v1").run(&["go"]).ok();
    assert_eq!(model.last().http.target, "http://models.example/v1/chat/completions");
    assert_eq!(declared(), code);
}
