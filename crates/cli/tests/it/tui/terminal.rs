//! The terminal is given back as it was.

use qwen_testkit::eventually;
use qwen_testkit::mcp::Mock;
use qwen_testkit::model::text;
use qwen_testkit::pty::{Terminal, ctrl};

use super::{READY, chat, open};
use crate::scene::{scene, signal};

#[track_caller]
fn is_restored(terminal: &Terminal) {
    eventually("the modes are reset", || !terminal.cells().bracketed_paste() && !terminal.cells().hide_cursor());
    assert!(!terminal.is_raw());
}

#[test]
fn signals_restore_the_terminal_and_end_the_servers() {
    for (name, code) in [("HUP", 129), ("INT", 130), ("QUIT", 131), ("TERM", 143)] {
        let (sandbox, server, _model) = scene(Mock::new().echo(), [text("Half a line").hang()]);
        let terminal = open(&sandbox, &[]);
        assert!(terminal.enter("go").see("Half a line").is_raw());
        signal(terminal.pid(), name);
        assert_eq!(terminal.exit_code(), code);
        is_restored(&terminal);
        assert!(terminal.screen().ends_with("● Half a line"), "{}", terminal.screen());
        eventually("the server ends", || !qwen_testkit::is_running(server.starts()[0].pid));
    }
}

#[test]
fn ctrl_c_clears_and_then_quits_when_pressed_twice() {
    let (sandbox, _model) = chat([]);
    let terminal = open(&sandbox, &[]);
    terminal.press("draft").see("> draft").press(ctrl('c')).see(READY).press(ctrl('c')).see("again to quit");
    assert_eq!(terminal.press(ctrl('c')).exit_code(), 0);
    is_restored(&terminal);
}

#[test]
fn ctrl_z_returns_to_the_shell_and_fg_brings_the_draft_back() {
    let (mut sandbox, _model) = chat([]);
    let binary = sandbox.binary.display().to_string();
    let terminal = Terminal::start(sandbox.set("PS1", "shell$ "), "bash", &["--norc", "--noediting"], (80, 30));
    terminal
        .see("shell$")
        .enter(&format!("sh -c 'echo $$ > job; exec {binary}'"))
        .see(READY)
        .press("draft")
        .see("> draft")
        .press(ctrl('z'))
        .see("Stopped")
        .see_no("> draft");
    is_restored(&terminal);
    assert!(terminal.enter("fg").see("> draft").press("!").see("> draft!").is_raw());

    // A stop from outside gives no chance to tidy up, and the shell resets the terminal.
    let job = sandbox.read("job").trim().parse().unwrap();
    signal(job, "STOP");
    eventually("the shell has the terminal", || !terminal.is_raw());
    terminal.enter("fg");
    eventually("qwen has it again", || terminal.is_raw());
    terminal.press("?").see("> draft!?");
}

#[test]
fn a_tiny_window_breaks_nothing() {
    let (sandbox, _server, _model) = scene(Mock::new().echo(), [text("| 甲 | 乙 |\n|-|-|\n| 你好 | 世界 |\n\n- 项目")]);
    let terminal = open(&sandbox, &[]);
    terminal.resize(4, 2).enter("你好").see_no(READY).resize(80, 30).see("目").enter("/mcp").see("connected");
    terminal.resize(4, 2).press(ctrl('l')).see_no("connected").resize(80, 30).see("connected");
}

#[test]
fn a_session_that_cannot_start_leaves_only_its_error() {
    let (sandbox, _model) = chat([]);
    let terminal = Terminal::open(&sandbox, &["--resume", "no-such-id"]);
    assert_eq!(terminal.see("no-such-id").exit_code(), 1);
    assert!(terminal.screen().starts_with("error: "), "{}", terminal.screen());
    is_restored(&terminal);
}
