//! Prompts as slash commands, and `@` mentions.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, call, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::{Value, json};

use crate::scene::{has, lacks, scene};

fn said(role: &str, text: &str) -> Value {
    json!({"role": role, "content": {"type": "text", "text": text}})
}

fn with_servers(mocks: &[(&str, Mock)]) -> (Sandbox, Model) {
    let mut sandbox = sandbox!();
    let servers: Value = mocks.iter().map(|(name, mock)| (*name, mock.stdio(&sandbox).entry())).collect();
    let model = Model::with(|_| text("done"));
    sandbox.use_model(&model.url()).settings(json!({"mcpServers": servers}));
    (sandbox, model)
}

fn translate() -> Mock {
    let arguments = json!([{"name": "to", "required": true, "description": "A language"}, {"name": "text"}]);
    Mock::new().prompt(
        json!({"name": "translate", "arguments": arguments}),
        json!([said("user", "Be exact."), said("assistant", "I will."), said("user", "{to}|{text}")]),
    )
}

#[test]
fn a_prompt_takes_its_arguments_by_name_or_in_order() {
    let (sandbox, model) = with_servers(&[("s", translate())]);
    for (line, sent) in [
        (r#"/translate --to="old French" --text="a b""#, "old French|a b"),
        (r#"/translate "old French" "a b""#, "old French|a b"),
        ("/translate French buildings aren't tall", "French|buildings aren't tall"),
        ("/s:translate --text=x 法语", "法语|x"),
    ] {
        sandbox.run(&["-p", line]).ok();
        assert_eq!(
            (model.last().said("user"), model.last().said("assistant")),
            (vec!["Be exact.".into(), sent.into()], vec!["I will.".into()])
        );
    }
    sandbox.run(&["-p", "/translate help"]).ok().prints("--to").prints("(required) A language");
    sandbox.run(&["-p", "/translate"]).exits(1).warns("a value is missing for to");
    sandbox.run(&["-p", "/translat x"]).exits(1).warns("did you mean /translate?");
    sandbox.run(&["-p", "/help"]).ok().prints("(MCP: s)");
    assert_eq!(model.requests().len(), 4);
}

#[test]
fn a_prompt_hides_no_command_and_no_other_prompt() {
    let mock = |from: &str| {
        ["help", "shared"]
            .iter()
            .fold(Mock::new(), |mock, name| mock.prompt(json!({"name": name}), json!([said("user", from)])))
    };
    let (sandbox, model) = with_servers(&[("a", mock("from a")), ("b", mock("from b"))]);
    sandbox.run(&["-p", "/help"]).ok().prints("/a:help").prints("/b:shared");
    sandbox.run(&["-p", "/shared"]).exits(1).warns("/a:shared or /b:shared");
    sandbox.run(&["-p", "/b:help"]).ok();
    assert_eq!(model.last().prompt(), "from b");
    sandbox.run(&["-p", "/usr/bin/env is missing"]).ok();
    assert_eq!(model.last().prompt(), "/usr/bin/env is missing");
    sandbox.run(&["-p", "/help", "--disabled-slash-commands", "help"]).exits(1);
}

fn library() -> Mock {
    let resource = |uri: &str| json!({"uri": uri, "name": "n", "text": format!("<body of {uri}>")});
    ["file:///docs/spec.md", "wiki://Rust_(language)", "note://my plan", "doc://规范"]
        .iter()
        .fold(Mock::new(), |mock, uri| mock.resource(resource(uri)))
}

#[test]
fn a_mentioned_resource_is_appended_and_the_reference_stays() {
    let (sandbox, model) = with_servers(&[("myserver", library())]);
    let line = "summarize @myserver:file:///docs/spec.md and list the open questions";
    sandbox.run(&["-p", line]).ok();
    assert!(model.last().prompt().starts_with(line));
    has(&model.last().prompt(), "<body of file:///docs/spec.md>");
    sandbox.run(&["-p", "read @myserver:file:///nowhere"]).exits(1).warns("cannot read @myserver:file:///nowhere");
    assert_eq!(model.requests().len(), 1);
}

#[test]
fn what_stands_around_a_mention_is_no_part_of_it() {
    let (sandbox, model) = with_servers(&[("s", library())]);
    sandbox.write("my file.txt", "<body of the file>");
    let mentions = [
        ("s:file:///docs/spec.md", "file:///docs/spec.md"),
        ("s:wiki://Rust_(language)", "wiki://Rust_(language)"),
        ("s:note://my plan", "note://my plan"),
        ("s:doc://规范", "doc://规范"),
        ("my\\ file.txt", "the file"),
    ];
    let (befores, afters) =
        (["", "see ", "(", "请看", "\""], ["", ".", "?!", ", and", "。然后", "，好", "）", ").", "\"", "\nmore"]);
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..40 {
        let (mention, body) = mentions[random.usize(..mentions.len())];
        let line =
            format!("{}@{mention}{}", befores[random.usize(..befores.len())], afters[random.usize(..afters.len())]);
        sandbox.run(&["-p", &line]).ok();
        assert_eq!(model.last().prompt().matches(&format!("<body of {body}>")).count(), 1, "{line}");
    }
}

#[test]
fn any_other_token_is_a_path_or_just_text() {
    let (sandbox, model) = with_servers(&[("s", library())]);
    sandbox.write("other:x", "<colon>");
    sandbox.write("src/lib.rs", "<code>");
    sandbox.write("~/private", "<private>");
    sandbox.write("secret.key", "<denied>");
    sandbox.run(&["-p", "@other:x @src @alice me@src/lib.rs @ @@"]).ok();
    ["<colon>", "lib.rs\n"].iter().for_each(|part| has(&model.last().prompt(), part));
    lacks(&model.last().prompt(), "<code>");
    sandbox.run(&["-p", "@~/private"]).exits(1).warns("outside the workspace");
    sandbox.run(&["-p", "@secret.key", "--exclude-tools", "Read(*.key)"]).exits(1).warns("forbids");
}

#[test]
fn the_model_lists_resources_and_reads_any_uri() {
    let mock = library()
        .template(json!({"uriTemplate": "row://{id}", "name": "rows"}))
        .on("resources/read row://7", json!({"result": {"contents": [{"uri": "row://7", "text": "seven"}]}}));
    let (sandbox, _, model) = scene(
        mock,
        [call("list_mcp_resources", json!({}))
            .call("read_mcp_resource", json!({"server_name": "demo", "uri": "row://7"}))],
    );
    sandbox.run(&["go"]).ok();
    let results = model.last().results();
    ["file:///docs/spec.md", "row://{id}"].iter().for_each(|uri| has(&results[0], uri));
    assert_eq!(results[1], "seven");
}

#[test]
fn random_quoted_values_reach_their_arguments_by_name_or_in_order() {
    let (sandbox, model) = with_servers(&[("s", translate())]);
    let pieces = ["a", " ", "\n", "字", "😀", "\"", "'", "”", "\\x", "=", "--to", "--text=", "@s:x", "$HOME", "help"];
    let mut random = fastrand::Rng::with_seed(8);
    let mut peer = crate::peer::Peer::driving(&sandbox, &[]);
    for _ in 0..100 {
        let mut value = || (0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
        let values = [value(), value()];
        let [to, text] = values.each_ref().map(|value| {
            let (open, close) = [("\"", "\""), ("'", "'"), ("“", "”")][random.usize(..3)];
            format!("{open}{}{close}", value.replace(close, &format!("\\{close}")))
        });
        let lines = [
            format!("{to} {text}"),
            format!("--text={text}  --to={to}"),
            format!("--text {text} {to}"),
            format!("--to {to}\t{text}"),
        ];
        let line = format!("/translate {}", lines[random.usize(..lines.len())]);
        assert_eq!(peer.turn(&line)["is_error"], false, "{line}");
        assert_eq!(model.last().prompt(), values.join("|"), "{line}");
    }
}

#[test]
fn a_mentioned_blob_is_an_attachment() {
    let png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";
    let mock = Mock::new().resource(json!({"uri": "a:dot", "mimeType": "image/png", "blob": png}));
    let (sandbox, model) = with_servers(&[("s", mock)]);
    sandbox.run(&["-p", "describe @s:a:dot", "-m", "qwen3-vl-plus"]).ok();
    has(model.last().body(), &format!("data:image/png;base64,{png}"));
    lacks(&model.last().prompt(), png);
}

#[test]
fn chinese_may_follow_a_files_name_with_no_space() {
    let (sandbox, _server, model) = scene(Mock::new(), []);
    sandbox.write("文档.md", "MENTIONED");
    sandbox.write("more.md", "IMPORTED");
    sandbox.write("QWEN.md", "@more.md，然后");
    sandbox.run(&["看看@文档.md的内容"]).ok();
    has(model.last().body(), "MENTIONED");
    has(&model.last().system(), "IMPORTED，然后");
}
