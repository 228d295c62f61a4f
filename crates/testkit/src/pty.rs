//! A program in a pseudo-terminal, and the screen that a person would see.
//!
//! `Terminal::open(&sandbox, &[]).see("Ask anything").enter("hello").see("done")`

use std::io::{Read, Write};
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::{Sandbox, eventually};

pub const ENTER: &str = "\r";
pub const TAB: &str = "\t";
pub const BACKSPACE: &str = "\x7f";
/// As the kitty protocol spells it. A bare escape byte would turn a key that follows closely into Alt and that key.
pub const ESC: &str = "\x1b[27u";
pub const UP: &str = "\x1b[A";
pub const DOWN: &str = "\x1b[B";
pub const RIGHT: &str = "\x1b[C";
pub const LEFT: &str = "\x1b[D";
pub const SHIFT_TAB: &str = "\x1b[Z";
pub const PAGE_DOWN: &str = "\x1b[6~";

const SCROLLBACK: usize = 20_000;
const FRAME_START: &[u8] = b"\x1b[?2026h";
const FRAME_END: &[u8] = b"\x1b[?2026l";
/// What programs ask of a terminal, and the answers that need no screen.
const QUERIES: [(&[u8], &str); 3] = [
    (b"\x1b[c", "\x1b[?62;22c"),
    (b"\x1b]10;?", "\x1b]10;rgb:ffff/ffff/ffff\x1b\\"),
    (b"\x1b]11;?", "\x1b]11;rgb:0000/0000/0000\x1b\\"),
];

pub fn ctrl(letter: char) -> String {
    char::from(letter as u8 & 0x1f).into()
}

pub struct Terminal {
    /// Just before the program was started.
    pub started: Instant,
    master: Box<dyn MasterPty + Send>,
    child: Mutex<Box<dyn Child + Send + Sync>>,
    input: Arc<Mutex<Box<dyn Write + Send>>>,
    output: Arc<(Mutex<Output>, Condvar)>,
}

struct Output {
    parser: vt100::Parser,
    bytes: Vec<u8>,
    /// How many of the bytes are on the screen. A synchronised frame gets there only when it is whole.
    shown: usize,
}

fn cells(number: u16) -> NonZeroU16 {
    NonZeroU16::new(number).unwrap()
}

fn last(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).rposition(|window| window == part)
}

impl Output {
    /// Returns the answers to the queries in what has become visible.
    fn take(&mut self, more: &[u8]) -> String {
        self.bytes.extend_from_slice(more);
        let fresh = &self.bytes[self.shown..];
        let open_frame = last(fresh, FRAME_START).filter(|&start| last(fresh, FRAME_END) < Some(start));
        let fresh = &fresh[..open_frame.unwrap_or(fresh.len())];
        self.parser.process(fresh);
        self.shown += fresh.len();
        let (row, column) = self.parser.screen().cursor_position();
        let position = last(fresh, b"\x1b[6n").map(|_| format!("\x1b[{};{}R", row + 1, column + 1));
        let asked = QUERIES.iter().rev().filter(|(query, _)| last(fresh, query).is_some());
        position.into_iter().chain(asked.map(|(_, answer)| (*answer).to_owned())).collect()
    }

    fn rows(&self) -> Vec<String> {
        let screen = self.parser.screen();
        screen.rows(0, screen.size().1.get()).map(|row| row.trim_end().to_owned()).collect()
    }

    fn screen(&self) -> String {
        self.rows().join("\n").trim_end().to_owned()
    }
}

impl Terminal {
    /// Starts `qwen` on 80 columns and 30 rows.
    pub fn open(sandbox: &Sandbox, args: &[&str]) -> Self {
        Self::start(sandbox, &sandbox.binary, args, (80, 30))
    }

    pub fn start(sandbox: &Sandbox, program: impl AsRef<Path>, args: &[&str], (cols, rows): (u16, u16)) -> Self {
        let pair = native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::new(program.as_ref());
        command.env_clear();
        command.env("TERM", "xterm-256color");
        // Like xterm, this screen cuts its rows when it narrows, and does not wrap them again.
        command.env("XTERM_VERSION", "vt100");
        sandbox.env.iter().for_each(|(name, value)| command.env(name, value));
        command.cwd(&sandbox.project);
        command.args(args);
        let parser = vt100::Parser::new(cells(rows), cells(cols), SCROLLBACK);
        let output = Arc::new((Mutex::new(Output { parser, bytes: Vec::new(), shown: 0 }), Condvar::new()));
        let input = Arc::new(Mutex::new(pair.master.take_writer().unwrap()));
        let (mut reader, shared, answers) = (pair.master.try_clone_reader().unwrap(), output.clone(), input.clone());
        let started = Instant::now();
        let child = Mutex::new(pair.slave.spawn_command(command).unwrap());
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let Ok(answer) = shared.0.lock().map(|mut output| output.take(&buffer[..length])) else { break };
                shared.1.notify_all();
                if !answer.is_empty() {
                    answers.lock().unwrap().write_all(answer.as_bytes()).ok();
                }
            }
        });
        Self { started, master: pair.master, child, input, output }
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.output.0.lock().unwrap()
    }

    /// Sends text or keys as they are.
    pub fn press(&self, keys: impl AsRef<str>) -> &Self {
        self.input.lock().unwrap().write_all(keys.as_ref().as_bytes()).unwrap();
        self
    }

    /// Types a line and presses Enter. Wait for its effect before more is typed, or both look like one paste.
    pub fn enter(&self, line: &str) -> &Self {
        self.press(format!("{line}{ENTER}"))
    }

    pub fn paste(&self, text: &str) -> &Self {
        self.press(format!("\x1b[200~{text}\x1b[201~"))
    }

    pub fn resize(&self, cols: u16, rows: u16) -> &Self {
        let mut output = self.output();
        output.parser.set_size(cells(rows), cells(cols));
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        self
    }

    /// Returns the screen as soon as it fits `condition`. The deadline only turns a hang into a failure.
    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&str) -> bool) -> String {
        let waiting = |output: &mut Output| !condition(&output.screen());
        let (output, wait) = self.output.1.wait_timeout_while(self.output(), Duration::from_secs(60), waiting).unwrap();
        let screen = output.screen();
        drop(output);
        assert!(!wait.timed_out(), "never saw {what}; the screen is:\n{screen}");
        screen
    }

    #[track_caller]
    pub fn see(&self, text: &str) -> &Self {
        self.until(&format!("{text:?}"), |screen| screen.contains(text));
        self
    }

    #[track_caller]
    pub fn see_no(&self, text: &str) -> &Self {
        self.until(&format!("{text:?} go"), |screen| !screen.contains(text));
        self
    }

    pub fn screen(&self) -> String {
        self.output().screen()
    }

    /// The scrollback and then the screen.
    pub fn history(&self) -> String {
        let (mut output, mut rows) = (self.output(), Vec::new());
        let mut above = output.parser.screen().scrollback_len();
        while above > 0 {
            output.parser.screen_mut().set_scrollback(above);
            let page: Vec<_> = output.rows().into_iter().take(above).collect();
            above -= page.len();
            rows.extend(page);
        }
        output.parser.screen_mut().set_scrollback(0);
        rows.push(output.screen());
        rows.join("\n")
    }

    /// All that the program has written, with its control sequences.
    pub fn raw(&self) -> String {
        String::from_utf8_lossy(&self.output().bytes).into()
    }

    /// For the cursor, the colours and the modes.
    pub fn cells(&self) -> vt100::Screen {
        self.output().parser.screen().clone()
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().process_id().unwrap()
    }

    /// Whether the terminal passes keys on one by one, and does not echo them.
    #[cfg(unix)]
    pub fn is_raw(&self) -> bool {
        self.master.get_termios().unwrap().local_flags.bits() & rustix::termios::LocalModes::ICANON.bits() == 0
    }

    #[track_caller]
    pub fn exit_code(&self) -> u32 {
        let mut child = self.child.lock().unwrap();
        eventually("the program ends", || child.try_wait().unwrap().is_some());
        child.wait().unwrap().exit_code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut()
            && matches!(child.try_wait(), Ok(None))
        {
            child.kill().ok();
            child.wait().ok();
        }
    }
}
