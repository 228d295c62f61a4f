//! Lines for people. Data goes to stdout and the rest to stderr; neither can carry a control sequence.

use std::fmt::Display;
use std::io::{self, Write};

use qwen_platform::text::printable;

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
