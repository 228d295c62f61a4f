//! What keys and the interface's own commands do.

use std::io;
use std::time::Instant;

use qwen_core::mcp::PromptArgumentError;
use qwen_core::settings::Mode;
use qwen_core::{CommandInfo, Input, Session};
use qwen_platform::terminal as system;
use qwen_platform::text::decode;

use crate::app::{App, DEAF_TIME, TYPING_PAUSE};
use crate::composer::complete::find_prompt;
use crate::dialogs::{mcp, model, pickers, trust};
use crate::input::{BACK_TAB, ESC, Key, UP};

const OWN_COMMANDS: [(&str, &str); 4] =
    [("auth", "Set up a model"), ("copy", "Copy the last answer"), ("quit", "Leave"), ("exit", "Leave")];

pub const KEYS: &str = "\
Enter           Send; while the model works, steer it
Ctrl+Q          Send after the running turn
Ctrl+J          New line; also Shift+Enter, or \\ then Enter
Esc             Interrupt; twice, clear the text
Shift+Tab       Change the approval mode
/  @  !         Commands, mentions, your own shell command
Tab             Complete
Up, Ctrl+R      Earlier prompts, and search in them
Ctrl+O          Reasoning and tool output in full
Ctrl+X          Write in $EDITOR
Ctrl+Y          After an error, try again
Ctrl+L          Clear the screen
Ctrl+Z          Suspend
Ctrl+C, Ctrl+D  Twice, quit";

/// The agent's commands, ours, and then the servers' prompts.
pub fn commands(session: &Session) -> Vec<CommandInfo> {
    let own = OWN_COMMANDS.map(|(name, description)| CommandInfo {
        name: name.into(),
        description: description.into(),
        hint: String::new(),
        prompt: None,
    });
    let mut commands = session.commands();
    let place = commands.partition_point(|command| command.prompt.is_none());
    commands.splice(place..place, own);
    commands
}

impl App {
    pub fn key(&mut self, key: Key) -> io::Result<()> {
        let is_repeated = self.hint.take().is_some_and(|(_, earlier)| earlier.as_ref() == Some(&key));
        match key {
            Key::Ctrl('z') => self.terminal.lend(system::suspend)?,
            Key::Ctrl('l') => self.terminal.clear()?,
            _ if !self.dialogs.is_empty() => self.dialog_key(&key),
            ESC | Key::Ctrl('c') if self.composer.has_popup() => drop(self.composer.key(&ESC, &self.session)),
            ESC | Key::Ctrl('c') if self.is_busy() => self.interrupt(),
            ESC | Key::Ctrl('c') if !self.composer.is_empty() => match key == ESC && !is_repeated {
                true => self.hint = Some(("Press Esc again to clear".into(), Some(key))),
                false => drop(self.composer.take(None)),
            },
            Key::Ctrl('c' | 'd') if self.composer.is_empty() && is_repeated => self.exit = Some(0),
            Key::Ctrl(letter @ ('c' | 'd')) if self.composer.is_empty() => {
                self.hint = Some((format!("Press Ctrl+{} again to quit", letter.to_ascii_uppercase()), Some(key)));
            }
            BACK_TAB => {
                let current = self.session.state().mode;
                let mut later = Mode::ALL.into_iter().cycle().skip_while(|&mode| mode != current).skip(1);
                later.find(|&mode| self.session.set_mode(mode).is_ok());
            }
            Key::Char('?') if self.composer.is_empty() && !self.shows_keys => {
                self.shows_keys = true;
                return Ok(());
            }
            UP if self.composer.is_empty() && !self.waiting.is_empty() => self.take_back(),
            Key::Ctrl('o') => self.open(pickers::details(self)),
            Key::Ctrl('x') => self.edit_outside()?,
            Key::Ctrl('q') => self.submit(false),
            Key::Ctrl('y')
                if self.composer.is_empty()
                    && let Some(text) = self.failed.take() =>
            {
                self.send(text, false)
            }
            _ => {
                self.typed_at = Some(Instant::now());
                if self.composer.key(&key, &self.session) {
                    self.submit(true);
                }
            }
        }
        self.shows_keys = false;
        Ok(())
    }

    fn dialog_key(&mut self, key: &Key) {
        let (Some(dialog), now) = (self.dialogs.last_mut(), Instant::now()) else { return };
        // Whoever writes a sentence has not seen the question, so neither its digits nor its Enter are an answer.
        let is_writing = dialog.deaf_until.is_some() && self.typed_at.is_some_and(|typed| now < typed + TYPING_PAUSE);
        let is_text = matches!(key, Key::Paste(_)) || matches!(key, Key::Char(c) if is_writing || !c.is_ascii_digit());
        if dialog.is_unasked && is_text && !dialog.takes_text() {
            (dialog.deaf_until, self.typed_at) = (Some(now + TYPING_PAUSE), Some(now));
            self.composer.key(key, &self.session);
            return;
        }
        if let Some(until) = &mut dialog.deaf_until {
            *until = (now + DEAF_TIME).max(*until);
            return;
        }
        self.typed_at = (!dialog.is_unasked && dialog.question.is_none()).then_some(now);
        let action = match *key {
            ESC | Key::Ctrl('c') => {
                let action = dialog.on_escape.clone();
                self.close();
                action
            }
            _ => dialog.key(key),
        };
        action.inspect(|action| action(self));
    }

    fn submit(&mut self, steers: bool) {
        let text = self.composer.take(Some(&self.session));
        self.typed_at = None;
        self.run_line(text, steers);
    }

    pub fn run_line(&mut self, text: String, steers: bool) {
        if !text.is_empty() && text != "!" && !self.run_own_command(text.trim()) {
            self.send(text, steers);
        }
    }

    /// Returns whether `text` was a command that is dealt with here.
    fn run_own_command(&mut self, text: &str) -> bool {
        let Some(line) = text.strip_prefix('/') else { return false };
        let (name, arguments) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is_offered = commands(&self.session).iter().any(|command| command.name == name);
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
                    format!(
                        "/{:<14}  {}{label}\n",
                        command.name,
                        qwen_platform::text::summary(&command.description, 80)
                    )
                };
                self.transcript.user(text);
                self.transcript.say(&(commands(&self.session).into_iter().map(row).collect::<String>() + "\n" + KEYS));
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

    pub fn send(&mut self, text: String, steers: bool) {
        let input = match text.strip_prefix('!') {
            Some(command) => Input { shell: true, ..command.into() },
            None => text.as_str().into(),
        };
        self.waiting.push(text);
        if steers { self.session.steer(input) } else { self.session.prompt(input) }
    }

    pub fn interrupt(&mut self) {
        self.take_back();
        self.session.interrupt();
    }

    /// Puts what the agent has not taken up back into the composer.
    fn take_back(&mut self) {
        let typed = |input: Input| if input.shell { format!("!{}", input.text) } else { input.text };
        let mut texts: Vec<_> =
            self.first_prompt.take().into_iter().chain(self.session.take_waiting().into_iter().map(typed)).collect();
        self.waiting.clear();
        if !texts.is_empty() {
            texts.push(self.composer.text());
            self.composer.set(texts.join("\n").trim_end());
        }
    }

    pub fn copy(&mut self, text: &str, what: &str) {
        self.terminal.copy(text);
        system::copy(text.into(), &self.session.settings().invocation.env);
        self.transcript.note(&format!("Sent {what} to the clipboard."));
    }

    fn edit_outside(&mut self) -> io::Result<()> {
        let (invocation, draft) = (&self.session.settings().invocation, self.composer.text());
        self.keyboard.release();
        let edited = self.terminal.lend(|| {
            let file = tempfile::Builder::new().prefix("qwen-").suffix(".md").tempfile()?.into_temp_path();
            std::fs::write(&file, draft)?;
            system::edit(&file, &invocation.env, &invocation.cwd)?;
            std::fs::read(&file)
        })?;
        // A Ctrl+C in the editor was meant for the editor.
        self.ending = Box::pin(system::ending()?);
        match edited {
            Ok(bytes) => self.composer.set(decode(&bytes).trim_end()),
            Err(error) => self.transcript.error(&format!(
                "cannot run the editor: {error}\nhint: set EDITOR, such as to `nano` or `code --wait`"
            )),
        }
        Ok(())
    }
}
