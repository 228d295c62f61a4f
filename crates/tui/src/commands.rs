//! The slash commands that the interface deals with itself. The agent runs the others.

use qwen_core::mcp::{Prompt, PromptArgumentError};
use qwen_core::{CommandInfo, Session};
use qwen_platform::text::summary;

use crate::app::App;
use crate::dialogs::{mcp, model, pickers, trust};
use crate::keys::KEYS;

/// Those that only the interface has. `run_own_command` runs them.
pub const OWN_COMMANDS: &[(&str, &str)] =
    &[("auth", "Set up a model"), ("copy", "Copy the last answer"), ("quit", "Leave"), ("exit", "Leave")];

pub fn find_prompt(name: &str, session: &Session) -> Option<(String, Prompt)> {
    session.commands().into_iter().find_map(|command| {
        command.prompt.filter(|(server, prompt)| command.name == name || format!("{server}:{}", prompt.name) == name)
    })
}

impl App {
    pub fn run_line(&mut self, text: String, steers: bool) {
        if !text.is_empty() && text != "!" && !self.run_own_command(text.trim()) {
            self.send(text, steers);
        }
    }

    /// Returns whether `text` was a command that is dealt with here.
    fn run_own_command(&mut self, text: &str) -> bool {
        let Some(line) = text.strip_prefix('/') else { return false };
        let (name, arguments) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is_offered = self.session.commands().iter().any(|command| command.name == name);
        let dialog = match (name, arguments) {
            _ if let Some((_, prompt)) = find_prompt(name, &self.session) => {
                match prompt.arguments_from_line(arguments) {
                    Err(PromptArgumentError::Missing { given, .. })
                        if !["help", "--help"].contains(&arguments.trim()) =>
                    {
                        pickers::prompt_arguments(name, &prompt, &given)
                    }
                    _ => return false,
                }
            }
            _ if !is_offered => return false,
            ("quit" | "exit", _) => {
                self.exit = Some(0);
                return true;
            }
            ("copy", _) => {
                match self.transcript.last_answer.clone().as_str() {
                    "" => self.transcript.note("There is no answer to copy yet."),
                    answer => self.copy(answer, "the last answer"),
                }
                return true;
            }
            ("help", _) => {
                let row = |command: CommandInfo| {
                    let label = command.prompt.map(|(server, _)| format!(" (MCP: {server})")).unwrap_or_default();
                    format!("/{:<14}  {}{label}\n", command.name, summary(&command.description, 80))
                };
                self.transcript.user(text);
                self.transcript.say(&(self.session.commands().into_iter().map(row).collect::<String>() + "\n" + KEYS));
                return true;
            }
            ("auth", _) => model::setup(self),
            ("mcp", _) => mcp::servers(self),
            ("model", "") => model::choose(self),
            ("resume", "") => pickers::conversations(self, false),
            ("approval-mode", "") => pickers::mode(self),
            ("trust", "") => trust::folder(self),
            _ => return false,
        };
        self.open(dialog);
        true
    }
}
