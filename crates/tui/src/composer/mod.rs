//! Where the user writes: an editor with history, search and suggestions.

pub mod complete;
pub mod editor;
mod files;
mod history;

use std::task::{Context, Poll, ready};

use crossterm::event::KeyCode;
use futures::FutureExt;
use qwen_core::Session;
use qwen_platform::text::{count, printable};

use self::complete::{Completion, complete};
use self::editor::Editor;
pub use self::history::History;
use crate::input::{BACKSPACE, DOWN, ENTER, ESC, Key, TAB, UP};
use crate::line::{ACCENT, BOLD, DIM, Line, PLAIN, RED, View, line, pointer};
use crate::terminal::Size;

const SUGGESTION_ROWS: usize = 8;
/// A paste with more lines or bytes is shown as a label.
const FOLDED_PASTE: (usize, usize) = (12, 2000);

pub struct Composer {
    editor: Editor,
    history: History,
    /// The history entry that is shown, and the draft that it replaced.
    recalled: Option<(usize, String)>,
    search: Option<Search>,
    /// Each label with the text that it stands for.
    pastes: Vec<(String, String)>,
    completion: Completion,
    /// Set once the user has moved in the list.
    selected: Option<usize>,
    /// Whether the list is still that of earlier text, and whether Tab waits for the new one.
    stale: bool,
    tab_waits: bool,
    files: files::Index,
}

#[derive(Default)]
struct Search {
    query: String,
    skipped: usize,
    found: Option<String>,
}

impl Composer {
    pub fn new(history: History) -> Self {
        Self {
            editor: Editor::default(),
            history,
            recalled: None,
            search: None,
            pastes: Vec::new(),
            completion: Completion::default(),
            selected: None,
            stale: false,
            tab_waits: false,
            files: files::Index::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.editor.text().is_empty() && self.search.is_none()
    }

    /// Whether Esc has something to close here.
    pub fn has_popup(&self) -> bool {
        self.search.is_some() || !self.completion.found.is_empty()
    }

    /// The text, with pastes in place of their labels.
    pub fn text(&self) -> String {
        let shown = self.editor.text().to_owned();
        let text = self.pastes.iter().rev().fold(shown, |text, (label, paste)| text.replace(label, paste));
        // A `!` that nobody can see must not hand the paste to the shell.
        if text.starts_with('!') && !self.is_shell() { format!(" {text}") } else { text }
    }

    pub fn is_shell(&self) -> bool {
        self.editor.text().starts_with('!')
    }

    pub fn set(&mut self, text: &str) {
        let text = if text.len() > 10 * FOLDED_PASTE.1 { self.fold(text) } else { text.into() };
        self.editor.set(&text);
        (self.completion, self.selected, self.search) = Default::default();
    }

    pub fn insert(&mut self, text: &str, session: &Session) {
        if self.editor.before_caret().ends_with(|c: char| !c.is_whitespace()) {
            self.editor.insert(" ");
        }
        self.editor.insert(text);
        self.suggest(session);
    }

    /// Empties the composer into the history. Text that goes to no session is not saved.
    pub fn take(&mut self, session: Option<&Session>) -> String {
        let text = self.text().trim_end().to_owned();
        if !text.is_empty() {
            self.history.add(&text, session.map(Session::mask).as_ref());
        }
        (self.editor, self.recalled, self.pastes) = Default::default();
        self.set("");
        self.forget_files();
        text
    }

    pub fn forget_files(&mut self) {
        self.files = files::Index::default();
    }

    fn fold(&mut self, text: &str) -> String {
        let size = match text.lines().count() {
            1 => count(text.chars().count(), "character"),
            lines => count(lines, "line"),
        };
        let label = format!("[Paste {}: {size}]", self.pastes.len() + 1);
        self.pastes.push((label.clone(), printable(text).into()));
        label
    }

    /// Returns whether the key sends the text.
    pub fn key(&mut self, key: &Key, session: &Session) -> bool {
        if self.search.is_some() {
            self.search_key(key);
            return false;
        }
        let (listed, before) = (self.completion.found.len(), self.editor.before_caret().to_owned());
        match *key {
            UP if listed > 0 => self.selected = Some((self.selected.unwrap_or(0) + listed - 1) % listed),
            DOWN if listed > 0 => self.selected = Some(self.highlighted().map_or(0, |place| (place + 1) % listed)),
            ESC => self.completion = Completion::default(),
            TAB if self.completion.later.is_some() && (self.stale || listed == 0) => self.tab_waits = true,
            TAB if listed > 0 => drop(self.accept()),
            TAB => self.suggest(session),
            UP | DOWN => {
                let by = if *key == UP { -1 } else { 1 };
                if !self.editor.move_rows(by) {
                    self.recall(by);
                }
                return false;
            }
            ENTER if before.ends_with('\\') => self.editor.replace(before.len() - 1..before.len(), "\n"),
            ENTER => {
                let chosen =
                    self.highlighted().filter(|_| !self.stale).and_then(|place| self.completion.found.get(place));
                let adds = chosen.is_some_and(|chosen| chosen.insert.trim_end() != &before[self.completion.start..]);
                if !adds || self.accept() {
                    return true;
                }
            }
            Key::Ctrl('j') | Key::Modified(KeyCode::Enter) => self.editor.insert("\n"),
            Key::Ctrl('r') => (self.search, self.completion) = (Some(Search::default()), Completion::default()),
            Key::Paste(ref text) if text.lines().count() > FOLDED_PASTE.0 || text.len() > FOLDED_PASTE.1 => {
                let label = self.fold(text);
                self.editor.insert(&label);
            }
            // Half a label would stand for nothing.
            BACKSPACE | Key::Ctrl('w') | Key::Modified(KeyCode::Backspace)
                if let Some((label, _)) = self.pastes.iter().find(|(label, _)| before.ends_with(label)) =>
            {
                self.editor.replace(before.len() - label.len()..before.len(), "");
            }
            _ => self.editor.key(key),
        }
        if self.editor.before_caret() != before {
            self.suggest(session);
        }
        false
    }

    fn highlighted(&self) -> Option<usize> {
        self.selected.or(self.completion.eager.then_some(0))
    }

    /// Puts the chosen suggestion in, and returns whether it is one to send.
    fn accept(&mut self) -> bool {
        let Some(chosen) = self.completion.found.get(self.selected.unwrap_or(0)) else { return false };
        self.editor.replace(self.completion.start..self.editor.before_caret().len(), &chosen.insert);
        chosen.sends
    }

    /// Suggests again after the servers have changed, unless the user has closed the list or moved in it.
    pub fn refresh(&mut self, session: &Session) {
        if self.completion.is_open && self.selected.is_none() && !self.tab_waits {
            self.suggest(session);
        }
    }

    fn suggest(&mut self, session: &Session) {
        let fresh = match self.is_shell() {
            true => Completion::default(),
            false => complete(self.editor.before_caret(), session, &self.files),
        };
        let old = std::mem::replace(&mut self.completion, Completion { is_open: true, ..fresh });
        // Keeping the old list until the new one comes spares a flicker on each key.
        self.stale =
            self.completion.later.is_some() && old.start == self.completion.start && self.completion.found.is_empty();
        if self.stale {
            self.completion.found = old.found;
        }
        (self.selected, self.tab_waits) = (None, false);
    }

    /// Ready when suggestions have come.
    pub fn poll(&mut self, context: &mut Context, session: &Session) -> Poll<()> {
        let Some(later) = &mut self.completion.later else { return Poll::Pending };
        let found = ready!(later.poll_unpin(context));
        let chosen = self.selected.and_then(|place| self.completion.found.get(place));
        self.selected = chosen.and_then(|chosen| found.iter().position(|other| other.insert == chosen.insert));
        (self.completion.found, self.completion.later, self.stale) = (found, None, false);
        if std::mem::take(&mut self.tab_waits) && !self.completion.found.is_empty() {
            self.accept();
            self.suggest(session);
        }
        Poll::Ready(())
    }

    fn recall(&mut self, by: isize) {
        let total = self.history.entries().len();
        let (place, draft) = self.recalled.take().unwrap_or_else(|| (total, self.editor.text().into()));
        let place = place.saturating_add_signed(by);
        match self.history.entries().get(place).cloned() {
            Some(entry) => {
                self.set(&entry);
                self.recalled = Some((place, draft));
            }
            None => self.set(&draft),
        }
    }

    fn search_key(&mut self, key: &Key) {
        let Some(mut search) = self.search.take() else { return };
        match *key {
            Key::Char(c) => search = Search { query: format!("{}{c}", search.query), ..Search::default() },
            Key::Paste(ref text) => search = Search { query: search.query + text, ..Search::default() },
            BACKSPACE => drop(search.query.pop()),
            Key::Ctrl('r') | UP => search.skipped += 1,
            DOWN => search.skipped = search.skipped.saturating_sub(1),
            ESC | Key::Ctrl('g') => return,
            _ => return search.found.iter().for_each(|found| self.set(found)),
        }
        let query = search.query.to_lowercase();
        let fitting = self.history.entries().iter().rev().filter(|entry| entry.to_lowercase().contains(&query));
        let found = fitting.take(search.skipped + 1).enumerate().last();
        (search.skipped, search.found) = found.map_or((0, None), |(place, entry)| (place, Some(entry.clone())));
        self.search = Some(search);
    }

    pub fn view(&mut self, room: Size) -> View {
        let rule = line("─".repeat(room.width), if self.is_shell() { ACCENT } else { DIM });
        let mut view = View { rows: vec![rule.clone()], caret: None };
        if let Some(search) = &self.search {
            let row = line("Search history: ", ACCENT).with(&search.query, PLAIN);
            view.caret = Some((1, row.width().min(room.width)));
            let found = match &search.found {
                Some(found) => line("  ", PLAIN).with(qwen_platform::text::summary(found, room.width), PLAIN),
                None if search.query.is_empty() => line("  Type part of an earlier prompt", DIM),
                None => line("  No match", RED),
            };
            view.rows.extend([row, found]);
        } else {
            view.append(self.editor.view(line("> ", ACCENT | BOLD), room.width, (room.height / 3).max(1)));
            if self.editor.text().is_empty() {
                view.rows[1].push("Ask anything · / commands · @ mentions · ? keys", DIM);
            }
        }
        view.rows.push(rule);
        view
    }

    pub fn suggestions(&self, room: Size) -> Vec<Line> {
        let (found, height) = (&self.completion.found, SUGGESTION_ROWS.min(room.height / 3).max(1));
        let first = (self.selected.unwrap_or(0) + 1).saturating_sub(height);
        let shown = || found.iter().enumerate().skip(first).take(height);
        let widest = shown().map(|(_, one)| line(&one.label, PLAIN).width()).max().unwrap_or(0);
        let column = widest.min(room.width * 3 / 5);
        let row = |(place, one): (usize, &complete::Suggestion)| {
            let (mark, style) = pointer(self.highlighted() == Some(place));
            let label = line(&one.label, style);
            let label = if one.detail.is_empty() {
                label.shorten(room.width.saturating_sub(2))
            } else {
                label.shorten(column).pad(column + 2)
            };
            mark.join(label).with(&one.detail, DIM)
        };
        let more = found.len().saturating_sub(first + height);
        shown().map(row).chain((more > 0).then(|| line("  ↓ more", DIM))).collect()
    }
}
