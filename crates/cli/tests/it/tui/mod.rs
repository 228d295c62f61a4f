//! The interface, driven in a pseudo-terminal.

/// Compares a screen with its snapshot, less what differs from run to run.
macro_rules! snapshot {
    ($name:literal, $screen:expr) => {
        insta::with_settings!({filters => crate::tui::VOLATILE.to_vec(), prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!($name, $screen)
        })
    };
}

mod approvals;
mod composer;
mod conversation;
mod servers;
mod setup;
mod terminal;

use qwen_testkit::model::{Model, Reply};
use qwen_testkit::pty::Terminal;
use qwen_testkit::{Sandbox, sandbox};

const VOLATILE: &[(&str, &str)] = &[
    (r"qwen-rs \d\S+", "qwen-rs"),
    (r"[⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏]", "*"),
    (r"(?m)  \d+s$", ""),
    (r"\b\d+s\b", "Ns"),
    (r"\d+ ms", "N ms"),
    (r"\d+% context", "N% context"),
    (r"(?m)^  \S*project · ", "  project · "),
    (r"context\s+(\d\S* MCP)", "context  $1"),
    (r"(?s)Command    .*?\n Transport", "Command    mock\n Transport"),
    (r"trust /\S+\?", "trust project?"),
];

const READY: &str = "Ask anything";
/// A dialog that opens by itself shows its keys once it takes them.
const CHOOSING: &str = "Enter to select";

fn chat(replies: impl IntoIterator<Item = Reply>) -> (Sandbox, Model) {
    let mut sandbox = sandbox!();
    let model = crate::scene::script(&mut sandbox, replies);
    (sandbox, model)
}

/// The interface, once discovery is over.
fn open(sandbox: &Sandbox, args: &[&str]) -> Terminal {
    let terminal = Terminal::open(sandbox, args);
    terminal.see("% context").see_no("servers ready");
    terminal
}

/// The screen once it shows `text` and the turn is over.
#[track_caller]
fn settled(terminal: &Terminal, text: &str) -> String {
    terminal.until(text, |screen| screen.contains(text) && !screen.contains("Esc to interrupt"))
}
