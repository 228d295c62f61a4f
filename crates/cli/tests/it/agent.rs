//! The main job: a model uses MCP tools under `qwen -p`.

use std::io::Read;
use std::path::Path;

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, call, hang, text};
use qwen_testkit::{Output, eventually, is_running, sandbox};
use serde_json::{Value, json};

use crate::scene::{has, lacks, scene, script, signal};

#[test]
fn a_tool_is_called_over_each_transport_and_the_answer_printed() {
    for transport in [Mock::stdio, Mock::http, Mock::sse] {
        let mut sandbox = sandbox!();
        let server = transport(&Mock::new().echo().set("instructions", "Always echo twice."), &sandbox);
        let model = script(&mut sandbox, [call("mcp__demo__echo", json!({"text": "héllo"}))]);
        let output = sandbox
            .settings(json!({"mcpServers": {"demo": server.entry()}}))
            .run(&["-p", "go", "--allowed-tools", "mcp__demo"])
            .ok();
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("done\n", ""));
        assert_eq!(model.last().results(), [r#"{"text":"héllo"}"#]);
        has(&model.request(0).system(), "Always echo twice.");
        assert_eq!(model.requests().len(), 2);
    }
}

#[test]
fn the_prompt_comes_from_a_flag_words_or_stdin() {
    let mut sandbox = sandbox!();
    let model = Model::with(|request| text(request.prompt()));
    sandbox.use_model(&model.url()).write("a.txt", "mentioned");
    assert_eq!(sandbox.run(&["two", "words"]).ok().stdout, "two words\n");
    assert_eq!(sandbox.run(&["-p", "- a list"]).ok().stdout, "- a list\n");
    assert_eq!(sandbox.run_with_input(&[], "\u{feff}piped\r\n").ok().stdout, "piped\n");
    assert_eq!(sandbox.run_with_input(&["-p", "asked"], "data @a.txt\n").ok().stdout, "data @a.txt\n\nasked\n");
    sandbox.run(&["-p", "one", "two"]).exits(1).warns("cannot be used with");
    sandbox.run(&[]).exits(1).warns("there is no prompt");
    sandbox.run(&["--allowed-tools", "glob", "hello"]).exits(1).warns("takes all the words after it");
    sandbox.run_with_input(&[], vec![b'x'; 17 << 20]).exits(1).warns("larger than 16 MiB");

    let mut left_open = sandbox.command(&["-p", "alone"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let _stdin = left_open.stdin.take();
    Output::of(left_open).ok().prints("alone").warns("going on without stdin");
}

#[test]
fn a_call_that_would_ask_is_denied_with_the_flag_that_allows_it() {
    let (mut sandbox, server, model) = scene(Mock::new().echo(), [call("mcp__demo__echo", json!({}))]);
    sandbox.run(&["go"]).ok().warns("pass --allowed-tools mcp__demo__echo to allow it, or -y");
    has(&model.last().last_result(), "denied");
    assert!(server.calls().is_empty());
    for (settings, flags) in [
        (json!({}), &["-y"][..]),
        (json!({}), &["--allowed-tools", "a,mcp__demo__echo"]),
        (json!({"trust": true}), &[]),
    ] {
        script(&mut sandbox, [call("mcp__demo__echo", json!({}))]);
        sandbox
            .settings(json!({"mcpServers": {"demo": server.entry_with(settings)}}))
            .run(&[&["go"], flags].concat())
            .ok()
            .hides("denied");
    }
    assert_eq!(server.calls().len(), 3);
}

#[test]
fn a_failed_server_is_named_with_its_reason_and_the_run_goes_on() {
    let (sandbox, _, model) = scene(
        Mock::new().on("start", json!([{"stderr": "no database\n"}, {"exit": 3}])),
        [call("mcp__demo__echo", json!({}))],
    );
    sandbox.run(&["go"]).ok().prints("done").warns("MCP server \"demo\" is not available").warns("no database");
    has(&model.last().last_result(), "no database");
}

#[test]
fn a_filtered_tool_can_be_neither_seen_nor_called() {
    let mock = Mock::new().tool("a", json!([])).tool("b", json!([])).tool("c", json!([])).tool("d", json!([]));
    let (sandbox, server, model) =
        scene(mock, [call("mcp__demo__b", json!({})).call("mcp__demo__c", json!({})).call("mcp__demo__d", json!({}))]);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry_with(json!({"includeTools": ["a", "b", "d"], "excludeTools": ["b"]}))}}));
    sandbox.run(&["go", "-y", "--core-tools", "", "--exclude-tools", "mcp__demo__d"]).ok();
    assert_eq!((model.last().tool_names(), server.calls()), (vec!["mcp__demo__a"], vec![]));
}

#[test]
fn any_names_get_distinct_aliases_and_calls_use_the_real_ones() {
    let mut random = fastrand::Rng::with_seed(3);
    let pieces = ["a", "_", "__", ".", " ", "/", "字", "😀", "-", "a-rather-long-piece-of-a-name"];
    let mut names: Vec<String> =
        (0..60).map(|_| (0..random.usize(1..6)).map(|_| pieces[random.usize(..pieces.len())]).collect()).collect();
    names.retain(|name| !name.trim().is_empty());
    names.extend(["a.b/c d".into(), "q__a".into(), "a".into()]);
    names.sort();
    names.dedup();
    let mut sandbox = sandbox!();
    let mock = names.iter().fold(Mock::new(), |mock, name| mock.tool(name, json!([])));
    let servers = [mock.stdio(&sandbox), mock.stdio(&sandbox)];
    let model = Model::with(|request| match request.results().len() {
        0 => request.tool_names().iter().fold(text(""), |reply, name| reply.call(name, json!({}))),
        _ => text("done"),
    });
    sandbox
        .use_model(&model.url())
        .settings(json!({"mcpServers": {"p": servers[0].entry(), "p__q": servers[1].entry()}}));
    sandbox.run(&["go", "-y", "--core-tools", ""]).ok();
    assert!(model.last().tool_names().contains(&"mcp__p__a_b_c_d_09219ja"));
    for server in servers {
        assert_eq!(server.calls().iter().map(|call| call["name"].as_str().unwrap()).collect::<Vec<_>>(), names);
    }
}

fn result_for(reply: Value) -> String {
    let (sandbox, _, model) = scene(Mock::new().tool("t", reply), [call("mcp__demo__t", json!({}))]);
    sandbox.run(&["go", "-y"]).ok();
    model.last().last_result()
}

#[test]
fn results_of_every_kind_reach_the_model() {
    let content = json!([
        {"type": "text", "text": "words", "annotations": {"audience": ["robots"]}},
        {"type": "resource", "resource": {"uri": "a:b", "text": "embedded"}},
        {"type": "resource", "resource": {"uri": "a:c", "mimeType": "text/csv", "blob": "eCx5"}},
        {"type": "resource_link", "uri": "a:d", "name": "linked"},
        {"type": "hologram", "beams": 3},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
    ]);
    let result = result_for(json!({"result": {"content": content}}));
    has(&result, "words\nembedded\nx,y\nResource link: linked <a:d>\n{\"type\":\"hologram\",\"beams\":3}\n");
    has(&result, "audio/wav");
}

#[test]
fn an_image_from_a_tool_reaches_a_model_that_sees_once() {
    let png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";
    let result = json!({"content": [{"type": "image", "mimeType": "image/png", "data": png}], "structuredContent": {"shot": png, "width": 1}});
    let (sandbox, _, model) =
        scene(Mock::new().tool("t", json!({"result": result})), [call("mcp__demo__t", json!({}))]);
    sandbox.run(&["go", "-y", "-m", "qwen3-vl-plus"]).ok();
    has(model.last().body(), &format!("data:image/png;base64,{png}"));
    assert_eq!(model.last().body().matches(png).count(), 1);
    has(&model.last().last_result(), "\"width\":1");
}

#[test]
fn structured_content_and_text_both_arrive_without_repeats() {
    for (texts, structured, expected) in [
        (vec![], json!({"n": 1}), r#"{"n":1}"#),
        (vec!["one row"], json!({"n": 1}), "{\"n\":1}\none row"),
        (vec!["{ \"n\": 1 }"], json!({"n": 1}), r#"{"n":1}"#),
        (vec!["plain"], json!({"result": "plain"}), "plain"),
        (vec!["[ 1, 2 ]"], json!({"entities": [1, 2]}), r#"{"entities":[1,2]}"#),
    ] {
        let content: Vec<_> = texts.iter().map(|text| json!({"type": "text", "text": text})).collect();
        assert_eq!(result_for(json!({"result": {"content": content, "structuredContent": structured}})), expected);
    }
}

#[test]
fn a_failure_reaches_both_the_model_and_the_user_in_the_servers_words() {
    for reply in [
        json!({"result": {"isError": true, "content": [], "structuredContent": {"why": "table is locked"}}}),
        json!({"error": {"code": -32000, "message": "table is locked"}}),
    ] {
        let (sandbox, _, model) = scene(Mock::new().tool("t", reply), [call("mcp__demo__t", json!({}))]);
        sandbox.run(&["go", "-y"]).ok().warns("mcp__demo__t failed").warns("table is locked");
        ["error", "table is locked"].iter().for_each(|part| has(&model.last().last_result(), part));
    }
}

#[test]
fn arguments_are_typed_by_the_original_schema_and_wrong_ones_get_it_back() {
    let schema = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "required": ["n"], "$defs": {"N": {"type": "integer"}},
        "properties": {"n": {"$ref": "#/$defs/N"}, "list": {"anyOf": [{"type": "array"}, {"type": "null"}]}, "id": {"type": "string"}, "flag": {"type": "boolean"}}});
    let odd = json!({"type": "object", "properties": {"x": {"type": "whatever", "$ref": "https://schemas.invalid/x"}}});
    let mock = Mock::new()
        .define(json!({"name": "t", "inputSchema": schema}))
        .define(json!({"name": "odd", "inputSchema": odd}));
    let calls = call("mcp__demo__t", json!({"n": "5", "list": "[1,2]", "id": "7", "flag": null}))
        .call("mcp__demo__t", json!({"n": "many"}))
        .call("mcp__demo__odd", json!({"x": 1}));
    let (sandbox, server, model) = scene(mock, [calls]);
    sandbox.run(&["go", "-y"]).ok();
    assert_eq!(
        server.calls(),
        [
            json!({"name": "t", "arguments": {"n": 5, "list": [1, 2], "id": "7"}}),
            json!({"name": "odd", "arguments": {"x": 1}})
        ]
    );
    ["at /n", "Its schema is", "#/$defs/N"].iter().for_each(|part| has(&model.last().results()[1], part));
    assert_eq!(model.last().tool_schema("mcp__demo__t")["properties"]["n"]["type"], "integer");
}

#[test]
fn a_schema_that_providers_refuse_is_rewritten() {
    let choice = json!({"oneOf": [{"properties": {"a": {"type": "string"}}, "required": ["a"]}, {"properties": {"b": {"$ref": "#"}}, "required": ["b"]}]});
    let mock = Mock::new().define(json!({"name": "choice", "inputSchema": choice})).define(json!({"name": "bare"}));
    let (sandbox, server, model) = scene(mock, [call("mcp__demo__choice", json!({}))]);
    sandbox.run(&["go", "-y"]).ok();
    let request = model.last();
    let rewritten = request.tool_schema("mcp__demo__choice");
    assert_eq!(
        (&rewritten["type"], &rewritten["oneOf"], &rewritten["properties"]["a"]["type"]),
        (&json!("object"), &Value::Null, &json!("string"))
    );
    assert_eq!(request.tool_schema("mcp__demo__bare")["type"], "object");
    assert!(server.calls().is_empty());
}

#[test]
fn read_only_calls_run_together_and_others_wait_their_turn() {
    let mut sandbox = sandbox!();
    let gate = sandbox.path("gate");
    let reader = json!({"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": true}});
    let server = Mock::new()
        .define(reader)
        .on("tools/call read", json!({"waitFor": gate}))
        .tool("write", json!([]))
        .stdio(&sandbox);
    let model = script(
        &mut sandbox,
        [call("mcp__s__read", json!({"n": 1}))
            .call("mcp__s__read", json!({"n": 2}))
            .call("mcp__s__write", json!({"n": 3}))],
    );
    let child = sandbox.settings(json!({"mcpServers": {"s": server.entry()}})).command(&["go", "-y"]).spawn().unwrap();
    eventually("both reads are under way", || server.calls().len() >= 2);
    assert_eq!(server.calls().len(), 2);
    sandbox.write("gate", "");
    Output::of(child).ok();
    assert_eq!(model.last().results(), [r#"{"n":1}"#, r#"{"n":2}"#, r#"{"n":3}"#]);
}

#[test]
fn a_tool_that_a_call_unlocks_is_there_for_the_next_request() {
    let unlock = json!({"add": {"name": "new", "inputSchema": {"type": "object"}}});
    let (sandbox, server, model) = scene(
        Mock::new().tool("unlock", unlock),
        [call("mcp__demo__unlock", json!({})), call("mcp__demo__new", json!({}))],
    );
    sandbox.run(&["go", "-y"]).ok();
    assert!(model.request(1).tool_names().contains(&"mcp__demo__new"));
    assert_eq!(server.calls().len(), 2);
}

#[test]
fn ctrl_c_cancels_the_call_and_leaves_no_process() {
    let (sandbox, server, _) = scene(
        Mock::new().tool("slow", json!([{"stubborn": true}, {"silence": true}])),
        [call("mcp__demo__slow", json!({}))],
    );
    let child = sandbox.command(&["go", "-y"]).spawn().unwrap();
    eventually("the server has a child", || server.pids().len() == 2);
    signal(child.id(), "INT");
    Output::of(child).exits(130);
    eventually("both have ended", || !server.pids().into_iter().any(is_running));
    assert_eq!(
        server.received("notifications/cancelled")[0]["params"]["requestId"],
        server.received("tools/call")[0]["id"]
    );
}

#[test]
fn what_a_model_or_server_says_cannot_drive_the_terminal() {
    let hostile = "a\x1b]52;c;AAAA\x07b\x1b[31mc\u{9b}2J\rd";
    let (sandbox, ..) = scene(
        Mock::new().tool("t", json!({"error": {"code": 1, "message": hostile}})),
        [text(hostile).call("mcp__demo__t", json!({}))],
    );
    sandbox.run(&["go", "-y"]).ok().prints("a␛]52;c;AAAA␇bc\u{fffd}2J␍d").hides("\x1b").hides("\u{9b}");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for format in ["text", "stream-json"] {
        let mut sandbox = sandbox!();
        script(&mut sandbox, [(0..5000).fold(text(""), |reply, _| reply.text("x".repeat(100))).hang()]);
        let mut child = sandbox.command(&["go", "-o", format, "--include-partial-messages"]).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
        assert_eq!(Output::of(child).ok().stderr, "");
    }
}

#[test]
fn limits_end_the_run_with_qwen_codes_exit_codes() {
    let mut sandbox = sandbox!();
    let model =
        Model::with(|request| if request.prompt() == "wait" { hang() } else { call("glob", json!({"pattern": "*"})) });
    sandbox.use_model(&model.url());
    sandbox.run(&["go", "--max-session-turns", "2"]).exits(53).warns("2 model requests");
    assert_eq!(model.requests().len(), 2);
    sandbox.run(&["go", "--max-tool-calls", "3"]).exits(55).warns("3 tool calls");
    assert_eq!(model.last().results().len(), 3);
    sandbox.run(&["wait", "--max-wall-time", "200ms"]).exits(55).warns("time limit");
    sandbox.run(&["go", "--max-wall-time", "soon"]).exits(1).warns("such as 90");
}

#[test]
fn a_model_that_repeats_a_failing_call_is_stopped() {
    let mut sandbox = sandbox!();
    let model = Model::with(|_| call("read_fil", json!({})));
    sandbox.use_model(&model.url()).run(&["go"]).exits(1).warns("the same failing call");
    has(&model.last().last_result(), "The nearest names are: read_file");
}

#[test]
fn the_first_request_is_small_and_context_files_come_in_order() {
    let mut sandbox = sandbox!();
    let model = Model::with(|_| text("done"));
    sandbox.use_model(&model.url()).run(&["hello"]).ok();
    assert!(model.last().body().len() <= 10_000, "{}", model.last().body().len());

    sandbox.write("~/.qwen/QWEN.md", "\u{feff}<1> @~/notes.md");
    sandbox.write("~/notes.md", "<2>");
    sandbox.write("~/private.md", "<private>");
    sandbox.write(
        "QWEN.md",
        "<3> See @docs/a.md. Not `@docs/b.md`, me@docs/b.md or @~/private.md\r\n```\n@docs/b.md\n```",
    );
    sandbox.write("docs/a.md", "<4> @../QWEN.md");
    sandbox.write("docs/b.md", "<quoted>");
    sandbox.write("sub/QWEN.md", "<5>");
    sandbox.write("AGENTS.md", "<6>");
    sandbox.shell("mkdir .git; cd sub; ln -s ~/private.md AGENTS.md; qwen hi --system-prompt '<0>' --append-system-prompt '<7>'").ok().warns("private.md is left out");
    let system = model.last().system();
    assert!(
        (0..8).map(|n| system.find(&format!("<{n}>")).unwrap()).is_sorted() && system.starts_with("<0>"),
        "{system}"
    );
    ["<private>", "<quoted>"].iter().for_each(|part| lacks(&system, part));
}

#[test]
fn a_list_from_the_python_sdk_arrives_once() {
    let content = [1, 2].map(|id| json!({"type": "text", "text": format!("{{\"id\": {id}}}")}));
    let result = json!({"content": content, "structuredContent": {"result": [{"id": 1}, {"id": 2}]}});
    assert_eq!(result_for(json!({"result": result})), "{\"id\": 1}\n{\"id\": 2}");
}

#[test]
fn the_structured_answer_does_not_count_as_a_tool_call() {
    let mut sandbox = sandbox!();
    script(&mut sandbox, [call("structured_output", json!({"n": 7}))]);
    sandbox.run(&["go", "--max-tool-calls", "0", "--json-schema", "{}"]).ok().prints("7");
}

#[tokio::test]
async fn a_panic_ends_its_turn_with_an_error_and_the_session_goes_on() {
    use futures::future::BoxFuture;
    use qwen_core::settings::{Invocation, Settings};
    use qwen_core::{Event, Options, Session};

    struct Trap;
    impl qwen_core::builtin::EditorFiles for Trap {
        fn read<'a>(&'a self, _: &'a Path) -> BoxFuture<'a, Option<String>> {
            panic!("a bug")
        }

        fn write<'a>(&'a self, _: &'a Path, _: &'a str) -> BoxFuture<'a, Option<Result<(), String>>> {
            panic!("a bug")
        }
    }
    let mut sandbox = sandbox!();
    let model = script(&mut sandbox, [call("read_file", json!({"file_path": "a.txt"}))]);
    sandbox.write("a.txt", "");
    let invocation = Invocation {
        env: sandbox.env.clone().into_iter().collect(),
        cwd: sandbox.project.clone(),
        ..Invocation::default()
    };
    let options = Options { editor_files: Some(std::sync::Arc::new(Trap)), ..Options::default() };
    let (session, mut events) = Session::start(Settings::load(invocation).unwrap(), options).unwrap();
    let mut turn = async || {
        session.prompt("go".to_owned());
        loop {
            let event = tokio::time::timeout(std::time::Duration::from_secs(60), events.recv()).await.unwrap();
            if let Some(Event::TurnEnded(outcome)) = event {
                break outcome;
            }
        }
    };
    has(&turn().await.unwrap_err().to_string(), "a bug in qwen");
    assert_eq!(turn().await, Ok(None));
    has(&model.last().last_result(), "interrupted");
}
