//! Keys and pastes, also from terminals that do not mark a paste.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use crossterm::event::{self, Event, EventStream, KeyCode, KeyEventKind, KeyModifiers};
use futures::StreamExt;

/// Keys this close together came in one read. With no wait at all, crossterm may not look at what it has read.
const KEY_GAP: Duration = Duration::from_micros(200);
/// A longer burst is a paste even with no line break in it.
const LONGEST_TYPED: usize = 500;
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
}

impl Keyboard {
    /// Stops reading until the next poll, so that another program gets the keys.
    pub fn release(&mut self) {
        self.events = None;
    }

    /// All the keys that have come, which is none after a resize. `None` if the terminal is gone.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Option<Vec<Key>>> {
        let event = ready!(self.events.get_or_insert_default().poll_next_unpin(context));
        Poll::Ready(event.and_then(Result::ok).map(|event| burst(key_of(event))))
    }
}

/// The keys that are there already.
pub fn typed_ahead() -> Vec<Key> {
    burst(None)
}

/// `first` and the keys that came with it, as one paste if nobody could have typed them.
fn burst(first: Option<Key>) -> Vec<Key> {
    let within = |gap| {
        let next = move || event::poll(gap).ok().filter(|&has_come| has_come).and_then(|_| event::read().ok());
        std::iter::from_fn(next).filter_map(key_of)
    };
    let mut keys: Vec<_> = first.into_iter().chain(within(KEY_GAP)).collect();
    let is_paste = |text: &String| text.len() > LONGEST_TYPED || text.trim_end_matches(['\r', '\n']).contains('\r');
    let Some(mut text) = keys.iter().map(as_text).collect::<Option<String>>().filter(is_paste) else { return keys };
    keys.clear();
    for key in within(PASTE_GAP) {
        match as_text(&key) {
            Some(c) => text.push(c),
            None => keys.push(key),
        }
    }
    keys.insert(0, paste(&text));
    keys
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
