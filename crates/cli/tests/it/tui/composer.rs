//! Writing, pasting, history and completion.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::text;
use qwen_testkit::pty::{BACKSPACE, DOWN, ENTER, ESC, LEFT, TAB, Terminal, UP, ctrl};
use serde_json::json;

use super::{READY, chat, open, settled};
use crate::scene::{has, lacks, mode, scene};

#[test]
fn chinese_and_emoji_are_edited_whole_with_the_real_cursor_on_the_caret() {
    let gate = qwen_testkit::model::Gate::default();
    let (sandbox, model) = chat([text("一\n").wait(&gate).text("二\n三").hang()]);
    let terminal = Terminal::start(&sandbox, &sandbox.binary, &[], (40, 20));
    terminal
        .see(READY)
        .press("你好👨‍👩‍👧e\u{301}界")
        .press(LEFT)
        .press(BACKSPACE)
        .press(BACKSPACE)
        .press("世")
        .see("> 你好世界");
    terminal.press(ENTER).see("● 一");
    assert_eq!(model.request(0).said("user").last().unwrap().lines().last(), Some("你好世界"));
    terminal.press("请帮我看一下这个项目里所有的配置文件，并且说明").press(LEFT).press("好").see("说好明");
    gate.open();
    let screen = terminal.see("三").screen();
    let row = screen.lines().position(|row| row.contains("说好明")).unwrap();
    let cells = terminal.cells();
    let (cursor_row, column) = cells.cursor_position();
    assert_eq!(
        (cursor_row.into(), cells.cell(cursor_row, column).unwrap().contents(), cells.hide_cursor()),
        (row, "明", false)
    );
    snapshot!("chinese", screen);
}

#[test]
fn a_paste_never_sends_itself() {
    let (sandbox, model) = chat([text("one")]);
    let terminal = open(&sandbox, &[]);
    terminal.paste("a\r\nb\rc\n").see("> a\n  b\n  c\n").paste(&"long\n".repeat(50)).see("[Paste 1: 50 lines]");
    settled(terminal.press(ENTER), "● one");
    has(&model.request(0).prompt(), &format!("a\nb\nc\n{}", "long\n".repeat(50).trim_end()));
    // As a terminal without bracketed paste sends it.
    terminal.press("x\r\ny\rz\r").see("─\n> x\n  y\n  z\n\n─");
    assert_eq!(model.requests().len(), 1);
}

#[test]
fn a_long_unmarked_paste_arrives_whole() {
    let (sandbox, model) = chat([]);
    let terminal = open(&sandbox, &[]);
    let text = "word ".repeat(700) + "end";
    terminal.press(&text).see("[Paste 1: 3503 characters]").press(LEFT).press(ctrl('e')).press(ENTER).see("● done");
    has(&model.request(0).prompt(), &text);
}

#[test]
fn a_folded_paste_is_never_a_shell_command_and_is_deleted_whole() {
    let (sandbox, model) = chat([]);
    let terminal = open(&sandbox, &[]);
    let page = format!("![logo](a.png)\n{}", "touch made\n".repeat(20));
    terminal.paste(&page).see("[Paste 1").press(ctrl('w')).see(READY).paste(&page).press(ENTER).see("● done");
    has(&model.request(0).prompt(), "![logo](a.png)\ntouch made");
    assert!(!sandbox.path("made").exists());
}

#[test]
fn readline_keys_edit_several_lines() {
    let (sandbox, _model) = chat([]);
    let terminal = open(&sandbox, &[]);
    terminal
        .press("one two three")
        .press(ctrl('w'))
        .press(ctrl('a'))
        .press(ctrl('y'))
        .press(" ")
        .see("> three one two\n");
    terminal.press("\x1bf").press(ctrl('k')).see("> three one\n").press(ctrl('_')).see("> three one two\n");
    terminal
        .press(ctrl('e'))
        .press(ctrl('j'))
        .press("2\\\r")
        .see("\n  2\n\n")
        .press("3\x1b[13;2u4")
        .press(UP)
        .press("!")
        .see("  2\n  3!\n  4");
    terminal.press(ESC).see("Esc again").press(ESC).see(READY).press("?").see("Ctrl+R");
}

#[test]
fn history_outlives_the_run_and_holds_no_secret() {
    let (sandbox, _model) = chat([text("one"), text("two")]);
    let terminal = open(&sandbox, &[]);
    settled(terminal.enter("alpha sk-model-key"), "● one");
    settled(terminal.enter("beta"), "● two");
    let file = "~/.qwen/qwen-rs/prompt-history.jsonl";
    lacks(&sandbox.read(file), "sk-model-key");
    assert_eq!(mode(&sandbox.path(file)), 0o600);

    let terminal = open(&sandbox, &[]);
    terminal
        .press("draft")
        .press(UP)
        .see("> beta")
        .press(UP)
        .see("> alpha ‹secret: OPENAI_API_KEY›")
        .press(DOWN)
        .press(DOWN)
        .see("> draft");
    snapshot!("history_search", terminal.press(ctrl('r')).press("ALP").see("ALP\n  alpha").screen());
    terminal.press(ENTER).see("> alpha ‹secret: OPENAI_API_KEY›");
}

#[test]
fn the_editor_gets_the_draft_and_the_keys() {
    let (mut sandbox, _model) = chat([]);
    sandbox.write("editor.sh", "echo editing; read -r more; echo \" $more\" >> \"$1\"");
    let terminal = open(sandbox.set("EDITOR", "sh editor.sh"), &[]);
    terminal
        .press("draft")
        .press(ctrl('x'))
        .see("editing")
        .enter("and more")
        .see("> draft and more")
        .press("!")
        .see("more!");
}

fn library() -> Mock {
    let arguments =
        json!([{"name": "language", "required": true, "description": "Into what"}, {"name": "text", "required": true}]);
    let messages = json!([{"role": "user", "content": {"type": "text", "text": "Put {text} into {language}"}}]);
    Mock::new()
        .prompt(json!({"name": "translate", "description": "Translate a text", "arguments": arguments}), messages)
        .resource(json!({"uri": "doc://spec", "name": "The Contract", "text": "SPEC TEXT"}))
        .resource(json!({"uri": "doc://notes", "name": "Notes", "text": "NOTES"}))
        .template(json!({"uriTemplate": "book://{language}/{page}", "name": "A page"}))
        .on("completion/complete", json!({"result": {"completion": {"values": ["French", "Frisian"]}}}))
}

#[test]
fn prompts_complete_with_their_arguments_and_ask_for_missing_ones() {
    let (sandbox, server, model) = scene(library(), []);
    let terminal = open(&sandbox, &[]);
    snapshot!("command_completion", terminal.press("/tr").see("> /tr\n").screen());
    terminal.press("a").press(TAB).see("--text").press("Fr").see("> /translate Fr\n").see("Frisian");
    qwen_testkit::eventually("the server is asked", || {
        server
            .received("completion/complete")
            .iter()
            .any(|ask| ask["params"]["argument"] == json!({"name": "language", "value": "Fr"}))
    });
    terminal.press(TAB).see("> /translate French").press(ENTER).see("text*");
    snapshot!("prompt_arguments", terminal.press(ENTER).press(ENTER).see("text is required").screen());
    terminal.enter(r#"say "hi" C:\x"#).see("● done");
    has(&model.request(0).prompt(), r#"Put say "hi" C:\x into French"#);
}

#[test]
fn mentions_complete_files_servers_resources_and_templates() {
    let (sandbox, server, model) = scene(library(), []);
    sandbox.write("src/deep/my demo.rs", "FILE TEXT");
    sandbox.write(".gitignore", "demo.log");
    sandbox.write("demo.log", "");
    let terminal = open(&sandbox, &[]);
    snapshot!("mention_completion", terminal.press("@dem").see("my demo.rs").screen());
    snapshot!("resource_completion", terminal.press(TAB).see("doc://notes").screen());
    terminal.press("CONTRACT").see_no("doc://notes").press(ENTER).see("> @demo:doc://spec");
    terminal.press("看@mydem").press(TAB).see(r"看@src/deep/my\ demo.rs").press(ENTER).see("● done");
    has(model.request(0).body(), "SPEC TEXT");
    has(model.request(0).body(), "FILE TEXT");

    terminal.press("@demo:book").press(TAB).see("book://Frisian").press(TAB).see("book://French/French");
    let asked = server.received("completion/complete").pop().unwrap();
    assert_eq!(asked["params"]["argument"]["name"], "page");
    assert_eq!(asked["params"]["context"]["arguments"], json!({"language": "French"}));
}

#[test]
fn resources_are_filtered_by_uri_name_and_title_in_any_case() {
    let resource = |uri, name, title| json!({"uri": uri, "name": name, "title": title, "text": ""});
    let mock = Mock::new()
        .resource(resource("doc://Walnut", "One", "First"))
        .resource(resource("doc://b", "Quince", "Second"))
        .resource(resource("doc://c", "Three", "Papaya"));
    let (sandbox, _server, _model) = scene(mock, []);
    let (terminal, uris) = (open(&sandbox, &[]), ["doc://Walnut", "doc://b", "doc://c"]);
    terminal.press("@demo:");
    for (typed, wanted) in ["wALNUT", "qUINCE", "pAPAYA"].into_iter().zip(uris) {
        terminal.until("every resource", |screen| uris.iter().all(|uri| screen.contains(uri)));
        let is_alone = |screen: &str| uris.iter().all(|&uri| screen.contains(uri) == (uri == wanted));
        terminal.press(typed).until(wanted, |screen| screen.contains(typed) && is_alone(screen));
        terminal.press(qwen_testkit::pty::BACKSPACE.repeat(typed.len()));
    }
}

#[test]
fn suggestions_come_when_their_server_does() {
    let (sandbox, _model) = chat([]);
    let server = library().on("initialize", json!({"waitFor": sandbox.path("go")})).stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry()}}));
    let terminal = Terminal::open(&sandbox, &[]);
    terminal.see("0/1 MCP servers ready").press("/transl").see("> /transl");
    sandbox.write("go", "");
    terminal.see("MCP: demo");
}
