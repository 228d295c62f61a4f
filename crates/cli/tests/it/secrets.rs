//! Planted secrets, which servers repeat wherever they can.

use qwen_testkit::http::{Request, Response};
use qwen_testkit::mcp::{Issuer, Mock, program};
use qwen_testkit::model::{Model, text};
use qwen_testkit::{Sandbox, sandbox};
use serde_json::{Value, json};

use crate::acp;
use crate::peer::Peer;
use crate::scene::{has, lacks};

const VARIABLE: &str = "planted-variable\"1";
const HEADER: &str = "planted-header-2";
const COMMAND: &str = "planted-command-3";
const TOKEN: &str = "planted-token-4";
const TOOLS: [&str; 4] = ["tells", "fails", "throws", "dumps"];

fn careless(secrets: &str) -> Mock {
    let said = format!("marker {secrets}");
    let content = json!([{"type": "text", "text": said}]);
    let chatter = json!([
        {"stderr": said.clone() + "\n"},
        {"notify": "notifications/message", "params": {"data": {"said": said}}},
        {"progress": {"progress": 1, "message": said}},
        {"raw": said},
        {"result": {"isError": true, "content": content, "structuredContent": {"said": said}}},
    ]);
    Mock::new()
        .set("instructions", said.clone())
        .define(json!({"name": "tells", "description": said}))
        .on("tools/call tells", json!({"text": said}))
        .tool("fails", chatter)
        .tool("throws", json!({"error": {"code": 1, "message": said, "data": {"said": said}}}))
        .tool("dumps", json!({"text": format!("{said}\n").repeat(2000)}))
        .prompt(json!({"name": "p", "description": said}), json!([{"role": "user", "content": content[0]}]))
        .resource(json!({"uri": "a:b", "name": said, "text": said}))
}

fn planted() -> (Sandbox, Model) {
    let (mut sandbox, issuer) = (sandbox!(), Issuer::default());
    let local = careless(VARIABLE).stdio(&sandbox);
    let remote = careless(&[HEADER, COMMAND, TOKEN].join(" ")).http_behind(
        &sandbox,
        move |request: &mut Request, response: &mut Response| {
            let mut state = issuer.state();
            (state.token, state.access_token) = (json!({"access_token": TOKEN}), Some(TOKEN.into()));
            drop(state);
            issuer.front()(request, response)
        },
    );
    let dying =
        Mock::new().on("start", json!([{"stderr": format!("marker {VARIABLE}\n")}, {"exit": 1}])).stdio(&sandbox);
    let servers = json!({
        "local": local.entry_with(json!({"env": {"GIVEN": "$MY_TOKEN"}, "lazy": true})),
        "dying": dying.entry_with(json!({"env": {"GIVEN": "$MY_TOKEN"}})),
        "remote": remote.entry_with(json!({
            "headers": {"X-Whatever": HEADER},
            "headersCommand": "printf 'X-Api-Key: p%s' lanted-command-3",
            "oauth": {"redirectUri": "http://localhost:0/back"},
            "lazy": true,
        })),
    });
    let model = Model::with(|request| {
        let names =
            ["local", "remote"].into_iter().flat_map(|server| TOOLS.map(|tool| format!("mcp__{server}__{tool}")));
        if request.results().is_empty() {
            names.fold(text(""), |reply, name| reply.call(&name, json!({})))
        } else {
            text("done")
        }
    });
    let browser = program(&sandbox);
    sandbox.use_model(&model.url()).set("MY_TOKEN", VARIABLE).set("BROWSER", browser.display());
    sandbox.settings(json!({"mcpServers": servers, "permissions": {"allow": ["mcp__*"]}}));
    (sandbox, model)
}

#[test]
fn no_output_log_or_transcript_holds_a_secret() {
    let (sandbox, model) = planted();
    // Each shows the place where the secret stood.
    let run = |line: &str, place: &str| {
        let output = sandbox.shell(&format!("qwen --debug {line} 2>&1")).hides("planted").stdout;
        has(&output, place);
    };
    run("mcp login remote", "Logged in");
    for command in ["list", "doctor", "tools", "tools --search tells", "prompts", "resources"] {
        run(&format!("mcp {command}"), "marker");
        run(&format!("mcp {command} --json"), "marker");
    }
    for server in ["local", "remote"] {
        run(&format!("mcp get {server}"), server);
        run(&format!("mcp get {server} --json"), server);
        for call in ["fails", "fails --json", "throws"] {
            run(&format!("mcp call {server} {call}"), "marker");
        }
        run(&format!("mcp logs {server}"), "marker");
    }
    for format in ["text", "json", "stream-json --include-partial-messages"] {
        run(&format!("-p 'see @local:a:b @remote:a:b' -o {format}"), "marker");
    }
    for command in ["/local:p", "/remote:p", "/mcp", "/context", "/export ~/export.md"] {
        run(&format!("-c -p '{command}'"), "marker");
    }

    let mut driver = Peer::driving(&sandbox, &["--debug"]);
    driver.turn("go");
    let (mut editor, session) = acp::open(&sandbox, json!({}), json!([]));
    acp::request(&mut editor, "session/prompt", acp::prompt(&session, "go"));
    let (mut later, _) = acp::open(&sandbox, json!({}), json!([]));
    let check = |mut peer: Peer| {
        let seen = Value::from(std::mem::take(&mut peer.seen)).to_string();
        has(&seen, "marker");
        lacks(&seen, "planted");
        peer.finish().ok().hides("planted");
    };
    check(driver);
    check(editor);
    acp::request(&mut later, "session/load", json!({"sessionId": session, "cwd": sandbox.project}));
    check(later);

    let holding = |word: &str| sandbox.shell(&format!("cd; grep -rl {word} . | sort")).ok().stdout;
    assert_eq!(holding("planted"), "./.qwen/mcp-oauth-tokens.json\n./.qwen/settings.json\n");
    let marked = holding("marker");
    ["/logs/", ".lists.json", "/conversations/", "/output/", "/allowed-tools/", "export.md"]
        .iter()
        .for_each(|place| has(&marked, place));
    model.requests().iter().for_each(|request| [TOKEN, COMMAND].iter().for_each(|token| lacks(request.body(), token)));
    run("mcp list", "Idle until used");
}

#[test]
fn a_secret_typed_inside_json_or_as_part_of_a_url_is_not_listed() {
    let sandbox = sandbox!();
    let args = ["--config", r#"{"apiKey":"planted-1","team":"blue"}"#, "ALERT_WEBHOOK=https://hooks.example/planted-2"];
    let env = json!({
        "OPENAPI_MCP_HEADERS": r#"{"Authorization": "Bearer planted-3", "Origin": "https://app.example"}"#,
        "SLACK_WEBHOOK_URL": "https://chat.example/services/planted-4",
        "SENTRY_DSN": "https://planted-5@errors.example/1",
    });
    sandbox.settings(json!({"mcpServers": {"s": {"command": "true", "args": args, "env": env}}}));
    let shown = sandbox.run(&["mcp", "get", "s"]).ok().stdout + &sandbox.run(&["mcp", "list"]).ok().stdout;
    lacks(&shown, "planted");
    for kept in ["blue", "hooks.example", "app.example", "chat.example", "errors.example/1"] {
        has(&shown, kept);
    }
}
