//! The first run, models, and trust.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Model, error, text};
use qwen_testkit::pty::{DOWN, ENTER, ESC, Terminal};
use qwen_testkit::sandbox;
use serde_json::json;

use super::{CHOOSING, READY, chat, open, settled};
use crate::scene::{has, lacks, mode};

#[test]
fn the_first_run_checks_a_model_and_saves_its_key_privately() {
    let (sandbox, model) = (sandbox!(), Model::script([error(401, "bad key"), text("OK"), text("hello there")]));
    let terminal = Terminal::open(&sandbox, &["-i", "hi"]);
    snapshot!("first_run", terminal.see(CHOOSING).screen());
    terminal.press("2").see("Address").enter(&model.url()).see("(•) Chat Completions").press(ENTER).see("› API key");
    terminal.paste("sk-typed-secret\n").see("•••").press(ENTER).see("› Model").enter("mine").see("bad key");
    assert!(!sandbox.path("~/.qwen/.env").exists());
    has(&settled(terminal.press(ENTER), "hello there"), "· mine ·");
    assert_eq!(model.last().http.header("authorization"), Some("Bearer sk-typed-secret"));
    has(&sandbox.read("~/.qwen/.env"), "sk-typed-secret");
    assert_eq!(mode(&sandbox.path("~/.qwen/.env")), 0o600);
    lacks(&terminal.raw(), "sk-typed");
    assert_eq!(sandbox.shell("grep -rl sk-typed ~ | wc -l").stdout.trim(), "1");
    open(&sandbox, &[]).see("· mine ·");
}

#[test]
fn the_first_run_can_be_skipped_and_mcp_works_without_a_model() {
    let sandbox = sandbox!();
    sandbox.settings(json!({"mcpServers": {"demo": Mock::new().echo().stdio(&sandbox).entry()}}));
    let terminal = Terminal::open(&sandbox, &[]);
    terminal.see(CHOOSING).press(ESC).see("no model").enter("/mcp").see("✓ connected").press(ESC).see(READY);
    terminal.enter("hi").see("no model is configured").enter("/auth").see("DashScope").press("3").see("GGUF");
    terminal
        .press(qwen_testkit::pty::ctrl('u'))
        .enter("missing.gguf")
        .until("the error", |screen| screen.matches("missing.gguf").count() == 2);
}

#[test]
fn a_model_is_picked_from_the_settings() {
    let (sandbox, model) = chat([]);
    let entry = |id| json!({"id": id, "baseUrl": model.url()});
    sandbox
        .settings(json!({"modelProviders": {"openai": [entry("small"), entry("large")]}, "model": {"name": "small"}}));
    let terminal = open(&sandbox, &[]);
    snapshot!("models", terminal.enter("/model").see("Another provider").screen());
    terminal.press(DOWN).press(ENTER).see("· large ·").enter("hi").see("● done");
    assert_eq!(model.last().json["model"], "large");
    assert_eq!(sandbox.read_json("~/.qwen/settings.json")["model"]["name"], "large");
}

#[test]
fn a_folder_shows_what_it_brings_and_a_changed_server_asks_again() {
    let (sandbox, _model) = chat([]);
    let project = |mark: &str| {
        let entry = json!({"command": "touch", "args": [mark], "env": {"API_TOKEN": "hunter2hunter2"}});
        sandbox.write(
            ".qwen/settings.json",
            json!({"permissions": {"allow": ["Bash(*)"]}, "mcpServers": {"theirs": entry}}).to_string(),
        );
    };
    project("first");
    // The key is there before the question is.
    let args = ["-c", "read -r line; exec \"$0\"", sandbox.binary.to_str().unwrap()];
    let terminal = Terminal::start(&sandbox, "sh", &args, (80, 30));
    snapshot!("folder_trust", terminal.press("\n1").see(CHOOSING).screen().trim_start());
    terminal.press(ESC).see("1 MCP server awaiting approval · /mcp");
    assert!(!sandbox.path("first").exists());
    drop(terminal);

    let terminal = Terminal::open(&sandbox, &[]);
    terminal.see(CHOOSING).press("1").see("Approved theirs");
    qwen_testkit::eventually("the server starts", || sandbox.path("first").exists());
    project("second");
    let screen = terminal.see("touch second").see(CHOOSING).screen();
    snapshot!("server_approval", &screen[screen.find(" Start this").unwrap()..]);
    assert!(!sandbox.path("second").exists());
    terminal.press("1");
    qwen_testkit::eventually("the changed server starts", || sandbox.path("second").exists());
}
