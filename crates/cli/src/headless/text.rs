//! `--output-format text`: the model's words on stdout, and failed calls on stderr.

use std::collections::HashSet;
use std::io::{self, Write};

use qwen_core::{Event, ToolStatus};
use qwen_platform::text::{printable, summary};

use super::Stdout;
use crate::output::warn;

pub struct Text {
    /// With `--json-schema`, stdout holds only the value.
    only_value: bool,
    mid_line: bool,
    /// Blank text that is printed only if words follow it.
    leading_space: Option<String>,
    /// Calls whose denial has been explained already.
    asked: HashSet<String>,
}

impl Text {
    pub fn new(only_value: bool) -> Self {
        Self { only_value, mid_line: false, leading_space: Some(String::new()), asked: HashSet::new() }
    }

    pub fn print(&mut self, event: &Event, stdout: &mut Stdout) -> io::Result<()> {
        match event {
            Event::Stream(qwen_llm::Event::Text(delta)) if !self.only_value => match &mut self.leading_space {
                Some(space) if delta.trim().is_empty() => space.push_str(delta),
                space => {
                    let text = space.take().map(|space| space + delta);
                    let text = text.as_deref().map_or(delta.as_str(), |text| text.trim_start_matches('\n'));
                    self.mid_line = text.chars().next_back().map_or(self.mid_line, |last| last != '\n');
                    stdout.write_all(printable(text).as_bytes())?;
                }
            },
            Event::Stream(qwen_llm::Event::Retrying { .. })
            | Event::Reply(..)
            | Event::TurnEnded(Ok(None) | Err(_)) => {
                self.leading_space = Some(String::new());
                if std::mem::take(&mut self.mid_line) {
                    writeln!(stdout)?;
                }
                stdout.flush()?;
            }
            Event::TurnEnded(Ok(Some(value))) => writeln!(stdout, "{value}")?,
            Event::Output(text) => writeln!(stdout, "{}", printable(text))?,
            Event::Ask(qwen_core::Question::Approval(approval)) => drop(self.asked.insert(approval.call.id.clone())),
            Event::ToolFinished(outcome) => match outcome.status {
                ToolStatus::Failed => {
                    warn(format_args!("{} failed: {}", outcome.call.name, summary(&outcome.text(), 300)))
                }
                ToolStatus::Denied if !self.asked.remove(&outcome.call.id) => {
                    warn(format_args!("{}: {}", outcome.call.name, outcome.text()))
                }
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }
}
