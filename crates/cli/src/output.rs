//! Lines for people. Data goes to stdout and the rest to stderr; neither can carry a control sequence.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use qwen_platform::text::{printable, summary};

/// A closed pipe comes back as an error, on which `main` exits quietly.
pub fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(&line.to_string()))
}

pub fn tell(label: &str, line: impl Display) {
    io::stderr().write_all(format!("{label}: {}\n", printable(&line.to_string())).as_bytes()).ok();
}

pub fn warn(line: impl Display) {
    tell("warning", line);
}

/// Progress on stderr: one line that is rewritten on a terminal, and a line every few seconds elsewhere.
#[derive(Default)]
pub struct StatusLine(Option<Instant>);

impl StatusLine {
    pub fn show(&mut self, line: &str) {
        let mut stderr = io::stderr();
        if stderr.is_terminal() {
            write!(stderr, "\r\x1b[K{}", summary(&printable(line), 78)).ok();
        } else if self.0.is_none_or(|shown| shown.elapsed().as_secs() >= 5) {
            writeln!(stderr, "{}", printable(line)).ok();
        } else {
            return;
        }
        self.0 = Some(Instant::now());
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if self.0.is_some() && io::stderr().is_terminal() {
            write!(io::stderr(), "\r\x1b[K").ok();
        }
    }
}
