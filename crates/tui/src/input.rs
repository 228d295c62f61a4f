//! Keys and pastes, also from terminals that do not mark a paste.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, EventStream, KeyCode, KeyEventKind, KeyModifiers};
use futures::StreamExt;

/// Text that follows an unmarked paste this closely is more of it.
const PASTE_GAP: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Char(char),
    Ctrl(char),
    Alt(char),
    Plain(KeyCode),
    /// With Shift, Ctrl or Alt.
    Modified(KeyCode),
    Paste(String),
}

pub const ENTER: Key = Key::Plain(KeyCode::Enter);
pub const ESC: Key = Key::Plain(KeyCode::Esc);
pub const TAB: Key = Key::Plain(KeyCode::Tab);
pub const BACK_TAB: Key = Key::Plain(KeyCode::BackTab);
pub const UP: Key = Key::Plain(KeyCode::Up);
pub const DOWN: Key = Key::Plain(KeyCode::Down);
pub const LEFT: Key = Key::Plain(KeyCode::Left);
pub const RIGHT: Key = Key::Plain(KeyCode::Right);
pub const BACKSPACE: Key = Key::Plain(KeyCode::Backspace);

#[derive(Default)]
pub struct Keyboard {
    events: Option<EventStream>,
    last_paste: Option<Instant>,
}

impl Keyboard {
    /// Stops reading until the next poll, so that another program gets the keys.
    pub fn release(&mut self) {
        self.events = None;
    }

    /// The keys that are there already.
    pub fn typed_ahead(&mut self) -> Vec<Key> {
        let next = || event::poll(Duration::ZERO).ok().filter(|&has_come| has_come).and_then(|_| event::read().ok());
        self.join_paste(std::iter::from_fn(next).filter_map(key_of).collect())
    }

    /// All the keys that have come, which is none after a resize. `None` if the terminal is gone.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Option<Vec<Key>>> {
        let (mut keys, mut resized) = (Vec::new(), false);
        while let Poll::Ready(event) = self.events.get_or_insert_default().poll_next_unpin(context) {
            match event {
                Some(Ok(Event::Resize(..))) => resized = true,
                Some(Ok(event)) => keys.extend(key_of(event)),
                Some(Err(_)) | None => return Poll::Ready(None),
            }
        }
        if keys.is_empty() && !resized {
            return Poll::Pending;
        }
        Poll::Ready(Some(self.join_paste(keys)))
    }

    fn join_paste(&mut self, keys: Vec<Key>) -> Vec<Key> {
        // Nobody types a line break and more text within one read.
        let continues = self.last_paste.is_some_and(|last| last.elapsed() < PASTE_GAP);
        let is_paste = |text: &String| continues || text.trim_end_matches(['\r', '\n']).contains('\r');
        if let Some(text) = keys.iter().map(as_text).collect::<Option<String>>().filter(is_paste) {
            self.last_paste = Some(Instant::now());
            return vec![paste(&text)];
        }
        keys
    }
}

fn as_text(key: &Key) -> Option<char> {
    match *key {
        Key::Char(c) => Some(c),
        ENTER => Some('\r'),
        Key::Ctrl('j') => Some('\n'),
        TAB => Some('\t'),
        _ => None,
    }
}

fn paste(text: &str) -> Key {
    Key::Paste(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn key_of(event: Event) -> Option<Key> {
    let key = match event {
        Event::Paste(text) => return Some(paste(&text)),
        Event::Key(key) if key.kind != KeyEventKind::Release => key,
        _ => return None,
    };
    let (ctrl, alt) = (key.modifiers.contains(KeyModifiers::CONTROL), key.modifiers.contains(KeyModifiers::ALT));
    Some(match key.code {
        // Windows reports AltGr as both.
        KeyCode::Char(c) if ctrl == alt => Key::Char(c),
        KeyCode::Char('h') if ctrl => BACKSPACE,
        KeyCode::Char('p') if ctrl => UP,
        KeyCode::Char('n') if ctrl => DOWN,
        KeyCode::Char('[') if ctrl => ESC,
        KeyCode::Char(c) if ctrl => Key::Ctrl(c),
        KeyCode::Char(c) => Key::Alt(c),
        KeyCode::Backspace if !ctrl && !alt => BACKSPACE,
        code @ (KeyCode::BackTab | KeyCode::Esc) => Key::Plain(code),
        code if key.modifiers.is_empty() => Key::Plain(code),
        code => Key::Modified(code),
    })
}
