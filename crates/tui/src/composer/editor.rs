//! Text with a caret, edited by grapheme with the keys of readline.

use std::ops::Range;

use crossterm::event::KeyCode;
use qwen_platform::text::printable;
use unicode_segmentation::UnicodeSegmentation;

use crate::input::{BACKSPACE, Key, LEFT, RIGHT};
use crate::line::{Line, PLAIN, View, line, marked, row_length};

const UNDO_STEPS: usize = 100;

#[derive(Default)]
pub struct Editor {
    text: String,
    caret: usize,
    killed: String,
    undo: Vec<(String, usize)>,
    /// As last drawn, for moving between rows.
    width: usize,
}

impl Editor {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn before_caret(&self) -> &str {
        &self.text[..self.caret]
    }

    pub fn set(&mut self, text: &str) {
        self.replace(0..self.text.len(), text);
    }

    pub fn insert(&mut self, text: &str) {
        self.replace(self.caret..self.caret, text);
    }

    pub fn replace(&mut self, range: Range<usize>, text: &str) {
        let continues_word = range.is_empty() && text.chars().count() == 1 && text != " " && !self.text.is_empty();
        if !continues_word {
            self.undo.drain(..self.undo.len().saturating_sub(UNDO_STEPS));
            self.undo.push((self.text.clone(), self.caret));
        }
        let text = printable(text);
        self.caret = range.start + text.len();
        self.text.replace_range(range, &text);
    }

    fn kill(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.killed = self.text[range.clone()].into();
            self.replace(range, "");
        }
    }

    pub fn key(&mut self, key: &Key) {
        let caret = self.caret;
        let (before, after) = self.text.split_at(caret);
        let previous = caret - before.graphemes(true).next_back().map_or(0, str::len);
        let next = caret + after.graphemes(true).next().map_or(0, str::len);
        let start = before.rfind('\n').map_or(0, |place| place + 1);
        let end = caret + after.find('\n').unwrap_or(after.len());
        let word_start = || before.unicode_word_indices().next_back().map_or(0, |(place, _)| place);
        let word_end = || caret + after.unicode_word_indices().next().map_or(after.len(), |(at, word)| at + word.len());
        match *key {
            Key::Char(c) => self.insert(c.encode_utf8(&mut [0; 4])),
            Key::Paste(ref text) => self.insert(text),
            LEFT | Key::Ctrl('b') => self.caret = previous,
            RIGHT | Key::Ctrl('f') => self.caret = next,
            Key::Plain(KeyCode::Home) | Key::Ctrl('a') => self.caret = start,
            Key::Plain(KeyCode::End) | Key::Ctrl('e') => self.caret = end,
            Key::Modified(KeyCode::Left) | Key::Alt('b') => self.caret = word_start(),
            Key::Modified(KeyCode::Right) | Key::Alt('f') => self.caret = word_end(),
            BACKSPACE => self.replace(previous..caret, ""),
            Key::Plain(KeyCode::Delete) | Key::Ctrl('d') => self.replace(caret..next, ""),
            Key::Ctrl('u') => self.kill(start.min(previous)..caret),
            Key::Ctrl('k') => self.kill(caret..end.max(next)),
            Key::Ctrl('w') => self.kill(before.trim_end().trim_end_matches(|c: char| !c.is_whitespace()).len()..caret),
            Key::Modified(KeyCode::Backspace) => self.kill(word_start()..caret),
            Key::Modified(KeyCode::Delete) | Key::Alt('d') => self.kill(caret..word_end()),
            Key::Ctrl('y') => self.insert(&self.killed.clone()),
            // Ctrl+_ comes as Ctrl+7 from most terminals.
            Key::Ctrl('_' | '7' | '-' | '/') => {
                if let Some(earlier) = self.undo.pop() {
                    (self.text, self.caret) = earlier;
                }
            }
            _ => {}
        }
    }

    fn rows(&self) -> Vec<Range<usize>> {
        let (mut rows, mut start) = (Vec::new(), 0);
        for mut rest in self.text.split('\n') {
            loop {
                let count = row_length(rest.graphemes(true), self.width.max(2));
                let bytes: usize = rest.graphemes(true).take(count).map(str::len).sum();
                rows.push(start..start + bytes);
                (rest, start) = (&rest[bytes..], start + bytes);
                if rest.is_empty() {
                    break;
                }
            }
            start += 1;
        }
        rows
    }

    fn place(&self, rows: &[Range<usize>]) -> (usize, usize) {
        let row = rows.iter().rposition(|row| row.start <= self.caret).unwrap_or(0);
        (row, line(&self.text[rows[row].start..self.caret], PLAIN).width())
    }

    /// Moves the caret up or down, and returns whether there was a row to go to.
    pub fn move_rows(&mut self, by: isize) -> bool {
        let rows = self.rows();
        let (row, column) = self.place(&rows);
        let Some(target) = row.checked_add_signed(by).and_then(|row| rows.get(row)) else { return false };
        let mut used = 0;
        let beyond = self.text[target.clone()].grapheme_indices(true).find(|(_, grapheme)| {
            used += line(grapheme, PLAIN).width();
            used > column
        });
        let is_wrapped = !self.text[target.end..].is_empty() && !self.text[target.end..].starts_with('\n');
        let last = self.text[target.clone()].grapheme_indices(true).next_back().filter(|_| is_wrapped);
        self.caret = beyond.or(last).map_or(target.end, |(place, _)| target.start + place);
        true
    }

    pub fn view(&mut self, mark: Line, width: usize, height: usize) -> View {
        let indent = mark.width();
        self.width = width.saturating_sub(indent + 1);
        let rows = self.rows();
        let (row, column) = self.place(&rows);
        let rows = marked(mark, rows.into_iter().map(|row| line(&self.text[row], PLAIN)).collect());
        View { rows, caret: Some((row, indent + column)) }.window(row, height)
    }
}
