//! What a turn looks like.

use qwen_testkit::mcp::Mock;
use qwen_testkit::model::{Gate, call, error, reasoning, text};
use qwen_testkit::pty::{DOWN, ENTER, ESC, SHIFT_TAB, Terminal, ctrl};
use serde_json::json;

use super::{READY, chat, open, settled};
use crate::scene::{has, lacks, scene};

const ANSWER: &str = "# Plan\n\nUse **bold**, `code` and a [link](https://example.com/a). This sentence is long enough \
    to be wrapped on any screen.\n\n- one\n  - inner\n2. two, in __init__.py\n   ```\n   pass\n   ```\n> quoted\n\n```rust\nfn main() { // start\n\n}\n```\n\n\
    | Name | Count |\n|---|--:|\n| 苹果 | 3 |\n| a long name that has to be wrapped in its own cell, as there is no room | 12 |\n\n**注意：**结束";

#[test]
fn markdown_looks_the_same_however_it_is_cut_into_pieces() {
    let by_character = ANSWER.chars().fold(reasoning("Let me think."), |reply, c| reply.text(c));
    for reply in [by_character, reasoning("Let me think.").text(ANSWER)] {
        let (sandbox, _model) = chat([reply]);
        let terminal = Terminal::start(&sandbox, &sandbox.binary, &["-i", "plan it"], (60, 40));
        snapshot!("markdown_at_60_columns", settled(&terminal, "结束"));
        terminal.press(ctrl('o')).see("latest first").press(ENTER).see("Let me think.");
    }
}

#[test]
fn code_has_colours_unless_no_color_is_set() {
    let (mut sandbox, _model) =
        chat([text("```rust\nfn main() {}\n```"), text("Run `it`:\n```rust\nfn main() {}\n```")]);
    let terminal = Terminal::open(&sandbox, &["-i", "code"]);
    terminal.until("a coloured keyword", |screen| screen.contains("fn main"));
    qwen_testkit::eventually("a coloured keyword", || terminal.raw().contains("\x1b[35mfn\x1b[m"));

    let terminal = Terminal::open(sandbox.set("NO_COLOR", "1"), &["-i", "code"]);
    settled(&terminal, "fn main");
    has(&terminal.raw(), "\x1b[4mit\x1b[m");
    for colour in 31..=36 {
        lacks(&terminal.raw(), &format!("{colour}m"));
    }
}

#[test]
fn each_line_of_a_long_answer_is_in_the_scrollback_once_despite_a_resize() {
    let (first, second) = (Gate::default(), Gate::default());
    let rows = |range: std::ops::Range<u32>| range.map(|n| format!("row {n}\n")).collect::<String>();
    let reply = text(rows(0..100)).text("```sh\n").text(rows(100..200)).text("row").wait(&first).text(" 200\n");
    let (sandbox, _model) = chat([reply.text(rows(201..300)).wait(&second).text("```\n").text(rows(300..5000))]);
    let terminal = open(&sandbox, &[]);
    terminal.enter("go").see("row 199\n  row\n").press("draft").see("> draft");
    terminal.resize(50, 12).see(&format!("\n{}\n> draft", "─".repeat(49)));
    first.open();
    terminal.see("row 299").resize(100, 20).see(&"─".repeat(99));
    second.open();
    snapshot!("after_resizes", settled(&terminal, "row 4999"));
    let history = terminal.history();
    let shown: String =
        history.lines().filter_map(|line| Some(format!("row{}\n", line.split_once("row")?.1))).collect();
    let stray = shown.lines().zip(rows(0..5000).lines()).position(|(shown, sent)| shown != sent);
    assert_eq!((stray, shown.lines().count()), (None, 5000));
    assert_eq!(history.matches("draft").count(), 1);
}

#[test]
fn a_running_call_shows_its_progress_and_its_output() {
    let (mut sandbox, _) = chat([]);
    let progress = json!({"progress": {"progress": 3, "total": 4, "message": "indexing"}});
    let server = Mock::new()
        .tool("index", json!([progress, {"waitFor": sandbox.path("a")}, {"text": "1\n2\n3\n4\n5\n6"}]))
        .stdio(&sandbox);
    sandbox.settings(json!({"mcpServers": {"demo": server.entry()}}));
    let command = "echo early; until [ -e b ]; do sleep 0.05; done";
    let calls =
        [call("mcp__demo__index", json!({"deep": true})), call("run_shell_command", json!({"command": command}))];
    let _model = crate::scene::script(&mut sandbox, calls);
    let terminal = open(&sandbox, &["-y"]);
    snapshot!("progress", terminal.enter("go").see("75%").screen());
    sandbox.write("a", "");
    terminal.see("└ early");
    sandbox.write("b", "");
    snapshot!("finished_calls", settled(&terminal, "● done"));
    terminal.press(ctrl('o')).see("latest first").press(DOWN).press(ENTER).see(" 5\n 6\n");
}

#[test]
fn a_json_result_shows_its_values_and_not_only_its_brackets() {
    let rows: Vec<_> = (1..=40).map(|id| json!({"id": id, "item": "tea"})).collect();
    let mock = Mock::new()
        .tool("long", json!({"text": format!("{:#}", json!({"rows": rows}))}))
        .tool("short", json!({"text": json!(rows[..5]).to_string()}));
    let calls = ["mcp__demo__long", "mcp__demo__short"].map(|tool| call(tool, json!({})));
    let (sandbox, _server, _model) = scene(mock, calls);
    snapshot!("json_results", settled(open(&sandbox, &["-y"]).enter("go"), "● done"));
}

#[test]
fn typing_steers_the_turn_and_esc_interrupts_it() {
    let gate = Gate::default();
    let (sandbox, model) =
        chat([text("Looking.\n").wait(&gate).call("list_directory", json!({"path": "."})), text("Partly").hang()]);
    let terminal = open(&sandbox, &[]);
    terminal.enter("go").see("Looking.").enter("use tabs").see("↳ use tabs");
    gate.open();
    has(model.request(1).body(), "use tabs");
    terminal.see("Partly").press("later").press(ctrl('q')).see("↳ later").press(ESC);
    let screen = settled(&terminal, "Interrupted");
    has(&screen, "─\n> later\n─");
    has(&screen, "● Partly");
    assert_eq!(model.requests().len(), 2);
}

#[test]
fn a_retry_counts_down_and_a_failed_turn_can_be_tried_again() {
    let (sandbox, model) = chat([error(400, "no such thing"), error(429, "slow down").header("retry-after", "50")]);
    let terminal = open(&sandbox, &[]);
    terminal
        .enter("try this")
        .see("no such thing")
        .see("Ctrl+Y")
        .press(ctrl('y'))
        .see("slow down")
        .see("Trying again in");
    assert_eq!(model.request(1).said("user").concat().matches("try this").count(), 1);
}

#[test]
fn foreign_text_never_acts_on_the_terminal() {
    let hostile = "\x1b]0;owned\x07\x1b[2J\u{9b}31m";
    let mock =
        Mock::new().tool("t", json!({"text": hostile})).prompt(json!({"name": "p", "description": hostile}), json!([]));
    let answer = text(format!("{hostile}\n&#27;[2J\n```sh\n{hostile}\n```\nend"));
    let (sandbox, _server, _model) = scene(mock, [call("mcp__demo__t", json!({hostile: hostile})), answer]);
    sandbox.write(&format!("file{hostile}"), "");
    let terminal = open(&sandbox, &[]);
    terminal.enter("go").see(super::CHOOSING).see("␛]0;owned").press("1").see("  end");
    terminal.press("/p").see("MCP: demo").press(ctrl('u')).press("@file").see("› file␛");
    terminal.paste(hostile).see("@file␛");
    for sequence in ["\x1b]0", "\x1b[2J", "\x07", "\u{9b}"] {
        lacks(&terminal.raw(), sequence);
    }
}

#[test]
fn the_users_own_command_runs_unasked_and_the_model_hears_of_it() {
    let (sandbox, model) = chat([]);
    let terminal = open(&sandbox, &[]);
    snapshot!(
        "own_command",
        settled(terminal.press("!seq 41 47").see("runs this in your shell").press(ENTER), "47\n\n")
    );
    terminal.enter("and?").see("● done");
    has(model.last().body(), r"46\n47");
}

#[test]
fn modes_change_by_key_and_by_dialog_while_the_model_works() {
    let (sandbox, _model) = chat([text("Busy").hang()]);
    let terminal = open(&sandbox, &[]);
    terminal.enter("go").see("Busy").press(SHIFT_TAB).see("· auto-edit ·").press(SHIFT_TAB).see("· yolo ·");
    snapshot!("approval_mode", terminal.enter("/approval-mode").see("Approval mode").screen());
    terminal.press("1").see("· plan ·");
}

#[test]
fn commands_report_copy_export_clear_and_resume() {
    let (sandbox, model) = chat([text("first answer")]);
    let terminal = Terminal::start(&sandbox, &sandbox.binary, &[], (80, 50));
    snapshot!("help", terminal.see(READY).enter("/help").see("Twice, quit").screen());
    settled(terminal.enter("first question"), "first answer");
    terminal.enter("/copy").see("clipboard");
    has(&terminal.raw(), "\x1b]52;c;Zmlyc3QgYW5zd2Vy");
    for (command, report) in [
        ("/stats", "Model requests"),
        ("/context", "System prompt"),
        ("/tools", "run_shell_command"),
        ("/permissions", "no permission rules"),
        ("/export talk.md", "Saved the conversation"),
        ("/nonsense", "there is no command /nonsense"),
    ] {
        settled(terminal.enter(command), report);
    }
    has(&sandbox.read("talk.md"), "first answer");
    terminal
        .enter("/clear")
        .see_no("nonsense")
        .see(READY)
        .enter("/resume")
        .see("› first question  ")
        .press(ENTER)
        .see("● first answer");
    settled(terminal.enter("second"), "● done");
    assert_eq!(model.last().said("assistant"), ["first answer"]);
    assert_eq!(terminal.enter("/quit").see("To go on: qwen --resume").exit_code(), 0);

    for args in [&["--resume"][..], &["--resume", "--fork-session"]] {
        let terminal = Terminal::open(&sandbox, args);
        terminal.see(super::CHOOSING).press(ENTER).see("● first answer").see("> second").enter("/exit").exit_code();
    }
    assert_eq!(sandbox.run(&["--resume", "-p", "x"]).stderr.matches("first question").count(), 2);
}

#[test]
fn a_saved_conversations_title_takes_the_room_that_its_age_leaves() {
    let (sandbox, _model) = chat([]);
    let title = "why does the nightly export of the orders table fail?";
    sandbox.run(&["-p", title]).ok();
    Terminal::open(&sandbox, &["--resume"]).see(&format!("› {title}  "));
}

#[test]
fn init_prompts_the_model_and_compress_shows_its_work() {
    let gate = Gate::default();
    let (sandbox, model) =
        chat([text("Wrote it. ".repeat(300) + "Finished"), qwen_testkit::model::wait(&gate).text("A summary")]);
    let terminal = open(&sandbox, &[]);
    settled(terminal.enter("/init"), "Finished");
    has(&model.request(0).prompt(), "QWEN.md");
    terminal.enter("/compress").see("Compacting the conversation (");
    gate.open();
    terminal.see_no("Esc to interrupt").enter("next").see("● done");
    has(model.last().body(), "A summary");
}

#[test]
fn an_answer_that_breaks_off_is_marked_void() {
    let (sandbox, _model) = chat([text("Old start\nhalf").cut(), text("New start")]);
    let screen = settled(open(&sandbox, &[]).enter("go"), "● New start");
    has(&screen, "The answer above is void");
    lacks(&screen, "half");
}

#[test]
#[cfg(feature = "code-mode")]
fn a_programs_calls_are_shown_under_it() {
    let program = "for (let n = 1; n <= 10; n++) await tools.mcp__demo__echo({text: 'call ' + n}); return 'all sent'";
    let (sandbox, _server, _model) =
        scene(crate::many_tools::filler(200).echo(), [call("run_code", json!({"code": program}))]);
    snapshot!("program", settled(open(&sandbox, &["-y"]).enter("go"), "● done"));
}
