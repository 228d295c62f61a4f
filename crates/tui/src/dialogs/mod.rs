//! Dialogs take the composer's place, and stack. Each is a [`Menu`] or a [`Form`], whose choices act on the [`App`].

mod form;
pub mod mcp;
mod menu;
pub mod model;
pub mod pickers;
mod questions;
mod stack;
pub mod trust;

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Instant;

use crossterm::event::KeyCode;
use tokio::sync::oneshot;

pub use self::form::{Form, text_field};
pub use self::menu::{Item, Menu, Page};
use crate::app::App;
use crate::input::Key;
use crate::line::{ACCENT, DIM, Line, View, line, wrap_all};
use crate::terminal::Size;

pub type Action = Rc<dyn Fn(&mut App)>;

pub struct Dialog {
    pub kind: Kind,
    /// The dialog closes when this is settled.
    pub question: Option<Rc<dyn Pending>>,
    /// Runs after Esc has closed the dialog.
    pub on_escape: Option<Action>,
    /// A dialog that the user did not open takes no keys until then.
    pub deaf_until: Option<Instant>,
    pub is_unasked: bool,
}

pub enum Kind {
    Menu(Menu),
    Form(Form),
}

impl From<Menu> for Dialog {
    fn from(menu: Menu) -> Self {
        Self::new(Kind::Menu(menu))
    }
}

impl From<Page> for Dialog {
    fn from(page: Page) -> Self {
        Menu::fixed(page).into()
    }
}

impl From<Form> for Dialog {
    fn from(form: Form) -> Self {
        Self::new(Kind::Form(form))
    }
}

impl Dialog {
    fn new(kind: Kind) -> Self {
        Self { kind, question: None, on_escape: None, deaf_until: None, is_unasked: false }
    }

    pub fn answering<T: 'static>(self, reply: &Reply<T>) -> Self {
        Self { question: Some(reply.0.clone()), ..self }
    }

    pub fn on_escape(self, action: impl Fn(&mut App) + 'static) -> Self {
        Self { on_escape: Some(Rc::new(action)), ..self }
    }

    pub fn is_settled(&self, context: &mut Context) -> bool {
        self.question.as_ref().is_some_and(|question| question.poll_settled(context).is_ready())
    }

    pub fn takes_text(&self) -> bool {
        !matches!(&self.kind, Kind::Menu(menu) if !menu.filters())
    }

    pub fn key(&mut self, key: &Key) -> Option<Action> {
        match &mut self.kind {
            Kind::Menu(menu) => menu.key(key),
            Kind::Form(form) => form.key(key),
        }
    }

    pub fn view(&mut self, room: Size) -> View {
        let inner = Size { width: room.width.saturating_sub(1).max(1), height: room.height.saturating_sub(4).max(3) };
        let (content, hint) = match &mut self.kind {
            Kind::Menu(menu) => menu.view(inner),
            Kind::Form(form) => form.view(inner),
        };
        let hint = if self.deaf_until.is_some() { Line::default() } else { line(hint, DIM) };
        let rows = content.rows.into_iter().chain([Line::default(), hint]).map(|row| match row.is_empty() {
            true => row,
            false => line(" ", Default::default()).join(row),
        });
        let rows = [line("─".repeat(room.width), ACCENT)].into_iter().chain(rows).collect();
        View { rows, caret: content.caret.map(|(row, column)| (row + 1, column + 1)) }
    }
}

/// The way back to whoever asked, shared by a dialog's choices. Dropping the last copy declines.
pub struct Reply<T>(Rc<RefCell<Option<oneshot::Sender<T>>>>);

impl<T> Clone for Reply<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Reply<T> {
    pub fn new(sender: oneshot::Sender<T>) -> Self {
        Self(Rc::new(RefCell::new(Some(sender))))
    }

    pub fn send(&self, answer: T) {
        self.0.take().map(|sender| sender.send(answer));
    }

    /// An action that gives this answer.
    pub fn giving(&self, answer: T) -> impl Fn(&mut App) + 'static
    where
        T: Clone + 'static,
    {
        let reply = self.clone();
        move |_| reply.send(answer.clone())
    }
}

pub trait Pending {
    /// Ready once the question is answered or withdrawn.
    fn poll_settled(&self, context: &mut Context) -> Poll<()>;
}

impl<T> Pending for RefCell<Option<oneshot::Sender<T>>> {
    fn poll_settled(&self, context: &mut Context) -> Poll<()> {
        self.borrow_mut().as_mut().map_or(Poll::Ready(()), |sender| sender.poll_closed(context))
    }
}

/// Text of any length in a window that scrolls.
#[derive(Default)]
struct Pane {
    lines: Vec<Line>,
    /// The lines as wrapped to `size`.
    rows: Vec<Line>,
    size: Size,
    top: usize,
}

impl Pane {
    fn set(&mut self, lines: Vec<Line>) {
        (self.lines, self.size.width) = (lines, 0);
    }

    fn key(&mut self, key: &Key) -> bool {
        let page = self.size.height.max(1);
        self.top = match key {
            Key::Plain(KeyCode::PageUp) => self.top.saturating_sub(page),
            Key::Plain(KeyCode::PageDown) => self.top.saturating_add(page),
            Key::Modified(KeyCode::Up) => self.top.saturating_sub(1),
            Key::Modified(KeyCode::Down) => self.top.saturating_add(1),
            _ => return false,
        };
        true
    }

    fn view(&mut self, width: usize, height: usize) -> Vec<Line> {
        if self.size.width != width {
            self.rows = wrap_all(self.lines.iter().cloned(), width);
        }
        let total = self.rows.len();
        let height = if total <= height { total } else { height.saturating_sub(1).max(1) };
        (self.size, self.top) = (Size { width, height }, self.top.min(total - height));
        let mut rows = self.rows[self.top..self.top + height].to_vec();
        if height < total {
            let place = format!("Lines {}-{} of {total} · PgUp/PgDn to scroll", self.top + 1, self.top + height);
            rows.push(line(place, ACCENT));
        }
        rows
    }
}
