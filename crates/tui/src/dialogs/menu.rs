//! A title, text that scrolls, and choices.

use std::rc::Rc;

use crossterm::event::KeyCode;
use qwen_core::Session;
use unicode_width::UnicodeWidthStr;

use super::{Action, Pane};
use crate::app::App;
use crate::input::{BACK_TAB, BACKSPACE, DOWN, ENTER, Key, TAB, UP};
use crate::line::{BOLD, DIM, Line, PLAIN, View, line, pointer};
use crate::terminal::Size;

const MAX_CHOICE_ROWS: usize = 14;

#[derive(Default)]
pub struct Page {
    pub title: Line,
    pub body: Vec<Line>,
    /// Stays in sight while the body scrolls.
    pub note: Line,
    pub items: Vec<Item>,
    /// Whether typing filters the items. Otherwise they have numbers.
    pub filters: bool,
    pub selected: usize,
    pub starts_at_end: bool,
    /// What Esc does, if it does not just go back.
    pub escape: Option<&'static str>,
}

impl Page {
    pub fn new(title: impl AsRef<str>, body: Vec<Line>, items: Vec<Item>) -> Self {
        Self { title: line(title, BOLD), body, items, ..Self::default() }
    }

    pub fn list(title: impl AsRef<str>, items: Vec<Item>) -> Self {
        Self { filters: true, ..Self::new(title, Vec::new(), items) }
    }
}

pub struct Item {
    pub label: Line,
    pub detail: Line,
    /// A heading has none.
    pub action: Option<Action>,
}

impl Item {
    pub fn new(label: impl AsRef<str>, action: impl Fn(&mut App) + 'static) -> Self {
        Self { label: line(label, PLAIN), detail: Line::default(), action: Some(Rc::new(action)) }
    }

    pub fn heading(label: Line) -> Self {
        Self { label, detail: Line::default(), action: None }
    }

    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        Self { detail: line(qwen_platform::text::summary(detail.as_ref(), 200), DIM), ..self }
    }
}

type Build = Box<dyn Fn(&Session) -> Page>;

#[derive(Default)]
pub struct Menu {
    /// Whether it is built again on each tick, to show progress.
    pub ticks: bool,
    build: Option<Build>,
    page: Page,
    pane: Pane,
    filter: String,
    /// The items that pass the filter, and the place of the chosen one among them.
    shown: Vec<usize>,
    selected: usize,
}

impl Menu {
    pub fn fixed(page: Page) -> Self {
        let mut menu = Self { selected: page.selected, ..Self::default() };
        menu.pane.top = if page.starts_at_end { usize::MAX } else { 0 };
        menu.show(page);
        menu
    }

    /// A menu that is built again whenever the servers or the settings change.
    pub fn live(session: &Session, build: impl Fn(&Session) -> Page + 'static) -> Self {
        let menu = Self::fixed(build(session));
        Self { build: Some(Box::new(build)), ..menu }
    }

    pub fn refresh(&mut self, session: &Session) {
        let Some(page) = self.build.as_ref().map(|build| build(session)) else { return };
        // The cursor stays with its item, so that Enter never meets another one.
        let chosen = self.shown.get(self.selected).map(|&place| self.page.items[place].label.clone());
        self.show(page);
        let same = self.shown.iter().position(|&place| Some(&self.page.items[place].label) == chosen.as_ref());
        self.selected = same.unwrap_or(self.selected);
    }

    pub fn filters(&self) -> bool {
        self.page.filters
    }

    fn show(&mut self, mut page: Page) {
        self.pane.set(std::mem::take(&mut page.body));
        self.page = page;
        self.apply_filter();
    }

    fn apply_filter(&mut self) {
        let filter = self.filter.to_lowercase();
        let fits =
            |item: &Item| [&item.label, &item.detail].iter().any(|text| text.text().to_lowercase().contains(&filter));
        let items = self.page.items.iter().enumerate();
        let shown = items.filter(|(_, item)| filter.is_empty() || (item.action.is_some() && fits(item)));
        self.shown = shown.map(|(place, _)| place).collect();
        self.selected = self.selected.min(self.shown.len().saturating_sub(1));
        if self.action(self.selected).is_none() {
            self.step(1);
        }
    }

    fn action(&self, place: usize) -> Option<Action> {
        self.page.items[*self.shown.get(place)?].action.clone()
    }

    fn step(&mut self, by: isize) {
        let total = self.shown.len().cast_signed();
        let mut places =
            (1..=total).map(|steps| (self.selected.cast_signed() + steps * by).rem_euclid(total).cast_unsigned());
        self.selected = places.find(|&place| self.action(place).is_some()).unwrap_or(0);
    }

    pub fn key(&mut self, key: &Key) -> Option<Action> {
        match *key {
            ENTER if self.page.items.is_empty() => return Some(Rc::new(App::close)),
            ENTER => return self.action(self.selected),
            UP if self.page.items.len() <= 1 => drop(self.pane.key(&Key::Modified(KeyCode::Up))),
            DOWN if self.page.items.len() <= 1 => drop(self.pane.key(&Key::Modified(KeyCode::Down))),
            UP | BACK_TAB => self.step(-1),
            DOWN | TAB => self.step(1),
            Key::Plain(KeyCode::Home) => self.pane.top = 0,
            Key::Plain(KeyCode::End) => self.pane.top = usize::MAX,
            Key::Plain(KeyCode::PageUp) if self.page.filters => (0..self.selected.min(10)).for_each(|_| self.step(-1)),
            Key::Plain(KeyCode::PageDown) if self.page.filters => {
                (self.selected + 1..self.shown.len()).take(10).for_each(|_| self.step(1));
            }
            Key::Char(_) | Key::Paste(_) | BACKSPACE if self.page.filters => {
                match key {
                    Key::Char(c) => self.filter.push(*c),
                    Key::Paste(text) => self.filter.push_str(text.trim()),
                    _ => drop(self.filter.pop()),
                }
                self.selected = 0;
                self.apply_filter();
            }
            Key::Char(digit @ '1'..='9') => return self.action(digit as usize - '1' as usize),
            _ => drop(self.pane.key(key)),
        }
        None
    }

    pub fn view(&mut self, room: Size) -> (View, String) {
        let mut view = View { rows: self.page.title.clone().wrap(room.width), caret: None };
        view.rows.truncate(3);
        let choices = self.choices(room.width, MAX_CHOICE_ROWS.min(room.height.saturating_sub(4)).max(1));
        if !self.filter.is_empty() {
            let row = line("Filter: ", DIM).with(&self.filter, PLAIN);
            view.caret = Some((view.rows.len(), row.width().min(room.width)));
            view.rows.push(row);
        }
        let note = if self.page.note.is_empty() { Vec::new() } else { self.page.note.clone().wrap(room.width) };
        let spare = room.height.saturating_sub(view.rows.len() + note.len() + choices.len() + 2 + note.len().min(1));
        for part in [self.pane.view(room.width, spare), note, choices] {
            view.rows.extend((!part.is_empty()).then(Line::default));
            view.rows.extend(part);
        }
        let escape = self.page.escape.unwrap_or("go back");
        let hint = match self.page.items.len() {
            0 => format!("Esc to {escape}"),
            _ if self.page.filters => format!("Enter to select · type to filter · Esc to {escape}"),
            _ => format!("Enter to select · Esc to {escape}"),
        };
        (view, hint)
    }

    fn choices(&self, width: usize, height: usize) -> Vec<Line> {
        if self.shown.is_empty() && self.page.filters {
            return vec![line("  Nothing here", DIM)];
        }
        let first = (self.selected + 1).saturating_sub(height);
        let window = || self.shown.iter().map(|&place| &self.page.items[place]).enumerate().skip(first).take(height);
        let widest = window().filter(|(_, item)| !item.detail.is_empty()).map(|(_, item)| item.label.width()).max();
        let beside = window().map(|(_, item)| item.detail.width() + "› 1.   ".width()).max().unwrap_or(0);
        let column = widest.unwrap_or(0).min(width.saturating_sub(beside).max(width * 3 / 5));
        let row = |(place, item): (usize, &Item)| {
            if item.action.is_none() {
                return item.label.clone();
            }
            let (mark, style) = pointer(place == self.selected);
            let number = if self.page.filters { String::new() } else { format!("{}. ", place + 1) };
            let label = item.label.clone().styled(style);
            let label = if item.detail.is_empty() { label } else { label.shorten(column).pad(column + 2) };
            mark.with(number, DIM).join(label).join(item.detail.clone())
        };
        let place =
            (self.shown.len() > height).then(|| line(format!("  {} of {}", self.selected + 1, self.shown.len()), DIM));
        window().map(row).chain(place).collect()
    }
}
