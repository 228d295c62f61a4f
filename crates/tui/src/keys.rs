//! What keys do.

use std::io;
use std::time::Instant;

use qwen_core::Input;
use qwen_core::settings::Mode;
use qwen_platform::terminal as system;
use qwen_platform::text::decode;

use crate::app::App;
use crate::dialogs::pickers;
use crate::input::{BACK_TAB, ESC, Key, UP};

pub const KEYS: &str = "\
Enter           Send; while the model works, steer it
Ctrl+Q          Send after the running turn
Ctrl+J          New line; also Shift+Enter or \\ Enter
Esc             Interrupt; twice, clear the text
Shift+Tab       Change the approval mode
/  @  !         Commands, mentions, your own shell
Tab             Complete
Up, Ctrl+R      Earlier prompts, and search in them
Ctrl+O          Reasoning and tool output in full
Ctrl+X          Write in $EDITOR
Ctrl+Y          After an error, try again
Ctrl+L          Clear the screen
Ctrl+Z          Suspend
Ctrl+C, Ctrl+D  Twice, quit";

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
                    && let Some(text) = self.retry.take() =>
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

    fn submit(&mut self, steers: bool) {
        let text = self.composer.take(Some(&self.session));
        self.typed_at = None;
        self.run_line(text, steers);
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
