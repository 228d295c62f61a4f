//! The terminal: raw mode, and a live area that is found by relative moves, so that nothing is asked of it.

use std::io::{self, Write};

use crossterm::clipboard::CopyToClipboard;
use crossterm::event::{DisableBracketedPaste, EnableBracketedPaste};
use crossterm::{execute, terminal};
use qwen_platform::Env;
use tokio::sync::mpsc;

use crate::line::{Line, View};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

pub struct Terminal {
    shown: Vec<Line>,
    /// Where the cursor is in `shown`.
    cursor: (usize, usize),
    size: Size,
    pub colours: bool,
    /// Whether the terminal wraps its rows again when it gets narrower, as nearly all do.
    reflows: bool,
}

impl Terminal {
    pub fn open(env: &Env) -> io::Result<Self> {
        enter()?;
        Ok(Self {
            shown: Vec::new(),
            cursor: (0, 0),
            size: measure(),
            colours: env.first(&["NO_COLOR"]).is_none(),
            reflows: env.get("XTERM_VERSION").is_none() && env.get("TERM") != Some("linux"),
        })
    }

    /// The room for the live area. The last column stays free, since terminals differ on what filling it does.
    pub fn room(&self) -> Size {
        let size = measure();
        Size { width: size.width - 1, height: size.height }
    }

    /// Writes `finished` for good and puts `live` below it, in one synchronised frame.
    pub fn draw(&mut self, finished: &[Line], live: View) -> io::Result<()> {
        let size = measure();
        let focus = live.caret.map_or(live.rows.len(), |(row, _)| row);
        let live = live.window(focus, size.height);
        let mut rows: Vec<_> = live.rows.into_iter().map(|row| row.cut(size.width - 1)).collect();
        rows.resize(rows.len().max(1), Line::default());
        let cursor = live.caret.unwrap_or((rows.len() - 1, 0));
        let afresh = std::mem::replace(&mut self.size, size) != size || !finished.is_empty();
        if !afresh && rows == self.shown && cursor == self.cursor {
            return Ok(());
        }

        let mut out = String::from("\x1b[?2026h\x1b[?25l\r");
        step(&mut out, self.rows_above_cursor(), 'A');
        if afresh {
            // From the second column, or tmux would take this for a cleared screen and save it in its history.
            out += "\x1b[C\x1b[J\r\x1b[K";
            self.shown.clear();
        }
        for line in finished {
            line.write(&mut out, self.colours);
            out += "\r\n";
        }
        // With wrapping off, a character that the terminal measures otherwise cannot add a row.
        out += "\x1b[?7l";
        for (place, row) in rows.iter().enumerate() {
            out += if place == 0 { "" } else { "\r\n" };
            if self.shown.get(place) != Some(row) {
                out += "\x1b[K";
                row.write(&mut out, self.colours);
            }
        }
        if rows.len() < self.shown.len() {
            out += "\r\n\x1b[J\x1b[A";
        }
        out += "\x1b[?7h\r";
        step(&mut out, rows.len() - 1 - cursor.0, 'A');
        step(&mut out, cursor.1, 'C');
        out += if live.caret.is_some() { "\x1b[?25h\x1b[?2026l" } else { "\x1b[?2026l" };
        (self.shown, self.cursor) = (rows, cursor);
        send(&out)
    }

    fn rows_above_cursor(&self) -> usize {
        let (row, column) = self.cursor;
        if !self.reflows {
            return row;
        }
        let above = self.shown.iter().take(row).map(|row| row.width().div_ceil(self.size.width).max(1));
        above.sum::<usize>() + column / self.size.width
    }

    pub fn clear(&mut self) -> io::Result<()> {
        (self.shown, self.cursor) = Default::default();
        send("\x1b[H\x1b[2J")
    }

    /// Gives the terminal back as it was while `work` runs.
    pub fn lend<T>(&mut self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.draw(&[], View::default())?;
        leave();
        let outcome = work();
        self.shown.clear();
        enter().map(|()| outcome)
    }

    /// Sets the modes and draws afresh, after a shell has had the terminal without our lending it.
    pub fn reclaim(&mut self) -> io::Result<()> {
        leave();
        self.size = Size::default();
        enter()
    }

    /// Asks the terminal to set the clipboard, which works over SSH too.
    pub fn copy(&self, text: &str) {
        execute!(io::stdout(), CopyToClipboard::to_clipboard_from(text)).ok();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.draw(&[], View::default()).ok();
        }
        leave();
    }
}

/// A panic on this thread is printed on a restored terminal. Those of other threads come out of the channel.
pub fn catch_panics() -> mpsc::Receiver<String> {
    let (usual, ours, (sender, panics)) = (std::panic::take_hook(), std::thread::current().id(), mpsc::channel(8));
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().id() == ours || sender.try_send(panic.to_string()).is_err() {
            leave();
            send("\n\x1b[J").ok();
            usual(panic);
        }
    }));
    panics
}

fn enter() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnableBracketedPaste)?;
    // Terminals with the kitty keyboard protocol then tell Shift+Enter from Enter; the others ignore this.
    send("\x1b[>1u")
}

fn leave() {
    if terminal::is_raw_mode_enabled().unwrap_or(true) {
        send("\x1b[<u\x1b[?7h\x1b[?25h\x1b[?2026l").ok();
        execute!(io::stdout(), DisableBracketedPaste).ok();
        terminal::disable_raw_mode().ok();
    }
}

fn measure() -> Size {
    let (width, height) = terminal::size().ok().filter(|&(width, height)| width > 0 && height > 0).unwrap_or((80, 24));
    Size { width: usize::from(width).max(2), height: height.into() }
}

fn step(out: &mut String, cells: usize, direction: char) {
    if cells > 0 {
        *out += &format!("\x1b[{cells}{direction}");
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}
