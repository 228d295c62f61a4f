//! Discovery, the pill and `/mcp`.

use qwen_testkit::Sandbox;
use qwen_testkit::mcp::{Issuer, Mock, MockServer, follow_redirects, program};
use qwen_testkit::model::{call, text};
use qwen_testkit::pty::{DOWN, ENTER, ESC, Terminal};
use serde_json::json;

use super::{CHOOSING, READY, chat, open, settled};
use crate::scene::{has, lacks, scene, signal};

#[test]
fn a_hung_server_holds_up_nothing_and_a_failed_one_says_why() {
    let (sandbox, model) = chat([]);
    let hung = json!([{"waitFor": sandbox.path("go")}, {"stderr": "Error: no database\n"}, {"exit": 3}]);
    let (good, hung) = (Mock::new().echo().stdio(&sandbox), Mock::new().on("initialize", hung).stdio(&sandbox));
    sandbox.settings(
        json!({"mcpServers": {"good": good.entry(), "hung": hung.entry_with(json!({"discoveryTimeoutMs": 600_000}))}}),
    );
    let terminal = Terminal::open(&sandbox, &[]);
    snapshot!("discovery", terminal.see("1/2 MCP servers ready").press("early").see("> early").screen());
    lacks(&terminal.raw(), "\x1b[6n");
    settled(terminal.press(ENTER), "● done");
    assert!(model.last().tool_names().contains(&"mcp__good__echo"));

    terminal.enter("/mcp").see("◌ starting");
    sandbox.write("go", "");
    snapshot!("servers", terminal.see("✗ failed").screen());
    terminal
        .press(DOWN)
        .press(ENTER)
        .see("Stderr     Error: no database")
        .press("1")
        .see("Log of hung")
        .see("no database");
    terminal.press(ESC.repeat(3)).see("1 MCP server failed · /mcp");
}

#[test]
fn the_legacy_switch_shows_nothing_until_every_server_is_up() {
    let (mut sandbox, _model) = chat([]);
    let slow = Mock::new().echo().on("initialize", json!({"waitFor": sandbox.path("go")})).stdio(&sandbox);
    sandbox.set("QWEN_CODE_LEGACY_MCP_BLOCKING", "1").settings(json!({"mcpServers": {"slow": slow.entry()}}));
    let terminal = Terminal::open(&sandbox, &[]);
    qwen_testkit::eventually("the handshake", || !slow.received("initialize").is_empty());
    assert_eq!(terminal.screen(), "");
    sandbox.write("go", "");
    lacks(&terminal.see(READY).raw(), "servers ready");
}

#[test]
fn a_server_is_browsed_and_managed() {
    let schema = json!({"type": "object", "properties": {"id": {"type": "string"}}});
    let mock = Mock::new()
        .define(json!({"name": "find", "description": "Finds a row", "inputSchema": schema, "annotations": {"readOnlyHint": true}}))
        .prompt(json!({"name": "review", "description": "Review it"}), json!([]))
        .resource(json!({"uri": "doc://spec", "name": "Spec", "description": "The rules", "mimeType": "text/plain", "text": "SPEC TEXT"}));
    let (sandbox, server, _model) = scene(mock, []);
    let terminal = open(&sandbox, &[]);
    snapshot!("server", terminal.enter("/mcp").see("1 resource").press(ENTER).see("View tools").screen());
    snapshot!("tool", terminal.press("1").see("Tools of demo").press(ENTER).see("Input schema").screen());
    terminal.press(ENTER).see("○ off");
    assert_eq!(sandbox.read_json("~/.qwen/settings.json")["mcpServers"]["demo"]["excludeTools"], json!(["find"]));
    terminal.press(ENTER).see("✓ on").press(ESC.repeat(2)).press("2").see("/review  Review it").press(ESC);
    snapshot!("resource", terminal.press("3").see("Resources of demo").press(ENTER).see("Preview").screen());
    terminal.press("2").see("SPEC TEXT").press(ESC.repeat(3)).press("5").see("Connected to demo.");
    assert_eq!(server.starts().len(), 2);
    terminal.see("6. Disable").press("6").see("○ disabled").press("1").see("✓ connected").see("3. View resources");
    terminal.press("3").press(ENTER).see("Insert the reference").press("1").see("> @demo:doc://spec");
}

#[test]
fn a_distrusted_folder_previews_no_resource() {
    let (sandbox, server, _model) =
        scene(Mock::new().resource(json!({"uri": "doc://a", "name": "A", "text": "TEXT"})), []);
    let terminal = open(&sandbox, &[]);
    terminal
        .enter("/trust")
        .see("Do you trust")
        .press("2")
        .see("Distrusted")
        .enter("/mcp")
        .see("✓ connected · 0 tools, 1 resource");
    terminal
        .press(ENTER)
        .see("1. View resources")
        .press("1")
        .press(ENTER)
        .see("Preview")
        .press("2")
        .see("not read in a distrusted folder");
    assert_eq!(server.received("resources/read").len(), 0);
}

#[test]
fn a_restart_and_a_live_reload_are_shown() {
    let (sandbox, _model) = chat([]);
    let second_start = json!({"nth": [[], {"waitFor": sandbox.path("go")}]});
    let server = Mock::new().echo().on("initialize", second_start).stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry()}}));
    let terminal = open(&sandbox, &[]);
    signal(server.starts()[0].pid, "KILL");
    terminal.see("1 MCP server restarting · /mcp");
    sandbox.write("go", "");
    terminal.see("is back");
    sandbox.settings(json!({"mcpServers": {"other": Mock::new().echo().stdio(&sandbox).entry()}}));
    snapshot!("restart_and_reload", terminal.see("\"other\" was added").see_no("servers ready").screen());
    sandbox.run(&["mcp", "disable", "other"]).ok();
    terminal.see("\"other\" was disabled");
    sandbox.run(&["mcp", "enable", "other"]).ok();
    terminal.see("\"other\" was enabled");
}

#[test]
fn login_takes_a_pasted_address_or_the_browser_and_logout_forgets_it() {
    let ((sandbox, _model), issuer) = (chat([]), Issuer::default());
    let _server = behind_login(&sandbox, &issuer);
    let terminal = Terminal::start(&sandbox, &sandbox.binary, &[], (600, 50));
    let address = || {
        let screen = terminal.see("c to copy").screen();
        screen.lines().rfind(|row| row.starts_with("http")).unwrap().to_owned()
    };
    let redirect = follow_redirects(&address(), 1);
    has(&terminal.press("c").see("clipboard").raw(), "\x1b]52;c;aHR0cD");
    terminal
        .enter("http://localhost/?code=x")
        .see("not from this login")
        .see("c to copy")
        .paste(&redirect)
        .press(ENTER);
    terminal.see(READY).enter("/mcp").see("✓ connected · 1 tool").press(ENTER).see("5. Log out");
    has(&sandbox.read("~/.qwen/mcp-oauth-tokens.json"), "hosted");

    terminal.press("5").see("Logged out of hosted.").see("! needs login").see(CHOOSING);
    lacks(&std::fs::read_to_string(sandbox.path("~/.qwen/mcp-oauth-tokens.json")).unwrap_or_default(), "hosted");
    lacks(&terminal.see("1. Log in").screen(), "qwen mcp login");
    terminal.press("1");
    follow_redirects(&address(), 5);
    terminal.see("Logged in to hosted.").see("✓ connected").see_no("c to copy");
    assert_eq!(issuer.grants("authorization_code").len(), 2);
    lacks(&sandbox.read("~/.qwen/qwen-rs/prompt-history.jsonl"), "code=");
}

#[test]
fn a_late_servers_tools_are_in_the_next_request() {
    let (sandbox, model) = chat([text("first answer")]);
    let late = Mock::new().echo().on("initialize", json!({"waitFor": sandbox.path("go")})).stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"late": late.entry_with(json!({"discoveryTimeoutMs": 600_000}))}}));
    let terminal = Terminal::open(&sandbox, &[]);
    settled(terminal.see("0/1 MCP servers ready").enter("one"), "first answer");
    sandbox.write("go", "");
    settled(terminal.see_no("servers ready").enter("two"), "● done");
    lacks(model.request(0).body(), "mcp__late__echo");
    has(model.request(1).body(), "mcp__late__echo");
}

#[test]
fn an_imported_server_starts_at_once() {
    let (sandbox, _model) = chat([]);
    let server = Mock::new().echo().stdio(&sandbox);
    sandbox.write("~/.cursor/mcp.json", json!({"mcpServers": {"theirs": server.entry()}}).to_string());
    let terminal = open(&sandbox, &[]);
    settled(terminal.enter("/import-config cursor"), "Imported theirs");
    terminal.enter("/mcp").see("✓ connected · 1 tool");
    assert_eq!(server.starts().len(), 1);
}

/// The server `hosted`, which needs a login.
fn behind_login(sandbox: &Sandbox, issuer: &Issuer) -> MockServer {
    let server = Mock::new().echo().http_behind(sandbox, issuer.front());
    let more = json!({"oauth": {"redirectUri": "http://localhost:0/oauth/callback"}, "discoveryTimeoutMs": 60_000});
    sandbox.settings(json!({"mcpServers": {"hosted": server.entry_with(more)}}));
    server
}

fn log_in_from_a_shell(sandbox: &Sandbox) {
    sandbox.shell(&format!("BROWSER={:?} qwen mcp login hosted", program(sandbox))).ok();
}

#[test]
fn a_cancelled_login_does_not_start_again_by_itself() {
    let ((sandbox, _model), issuer) = (chat([]), Issuer::default());
    let _server = behind_login(&sandbox, &issuer);
    let first = Terminal::open(&sandbox, &[]);
    first.see("c to copy").press(ESC).see(READY).enter("/mcp").see("it was cancelled");
    let second = open(&sandbox, &[]);
    second.enter("/mcp").see("! needs login").press(ENTER).see("1. Log in");
    assert_eq!(issuer.state().registrations.len(), 1);
    second.press("1").see("c to copy");
}

#[test]
fn a_logout_in_a_shell_reaches_an_open_session_and_the_next() {
    let echo = || call("mcp__hosted__echo", json!({"text": "hi"}));
    let ((sandbox, model), issuer) = (chat([echo(), text("first answer"), echo()]), Issuer::default());
    let server = behind_login(&sandbox, &issuer);
    log_in_from_a_shell(&sandbox);
    let terminal = open(&sandbox, &["-y"]);
    settled(terminal.enter("one"), "first answer");
    sandbox.run(&["mcp", "logout", "hosted"]).ok();
    settled(terminal.enter("two"), "● done");
    has(&model.last().last_result(), "qwen mcp login hosted");
    open(&sandbox, &[]).enter("/mcp").see("! needs login");
    assert_eq!((server.calls().len(), issuer.state().registrations.len()), (1, 1));

    // A login that then lapses starts by itself again.
    log_in_from_a_shell(&sandbox);
    sandbox.shell("rm ~/.qwen/mcp-oauth-tokens.json").ok();
    Terminal::open(&sandbox, &[]).see("c to copy");
}

#[test]
fn a_token_that_is_pasted_or_printed_is_not_saved() {
    let ((sandbox, _model), issuer) = (chat([]), Issuer::default());
    let _server = behind_login(&sandbox, &issuer);
    log_in_from_a_shell(&sandbox);
    // The login is of a server that this session does not have.
    let open_server = Mock::new().echo().http(&sandbox);
    let command = json!({"headersCommand": "printf 'X-Api-Key: s%s' ecret-from-command"});
    sandbox.settings(json!({"mcpServers": {"other": open_server.entry_with(command)}}));
    let terminal = open(&sandbox, &[]);
    settled(terminal.enter("!grep Token ~/.qwen/mcp-oauth-tokens.json"), "refreshToken");
    settled(terminal.enter("try secret-access-1 or secret-from-command"), "● done");
    settled(terminal.enter("/export ~/export.md"), "Saved the conversation");
    let holding = |word: &str| sandbox.shell(&format!("cd; grep -rlE '{word}' . | sort")).ok().stdout;
    assert_eq!(holding("secret-(access|refresh|from)"), "./.qwen/mcp-oauth-tokens.json\n");
    let masked = holding("try ‹secret: an MCP token› or ‹secret");
    ["/conversations/", "prompt-history", "export.md"].iter().for_each(|place| has(&masked, place));
}
