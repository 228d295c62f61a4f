//! Fields to fill in, checked by the same rules as in every other front end.

use std::rc::Rc;

use qwen_core::mcp::{Choice, Field, FieldError, FieldKind};
use serde_json::{Map, Value};

use super::{Action, Pane};
use crate::app::App;
use crate::composer::editor::Editor;
use crate::input::{BACK_TAB, DOWN, ENTER, Key, LEFT, RIGHT, TAB, UP};
use crate::line::{ACCENT, BOLD, DIM, Line, PLAIN, RED, UNDERLINE, View, line, marked, pointer};
use crate::terminal::Size;

pub type Values = Map<String, Value>;
type Submit = Rc<dyn Fn(&mut App, &Values)>;

pub struct Form {
    title: Line,
    pane: Pane,
    entries: Vec<Entry>,
    /// An entry, or one of the buttons after them.
    focus: usize,
    error: Option<String>,
    submit: Submit,
    /// With this, the form ends in two buttons. Without it, Enter in the last field submits.
    decline: Option<Action>,
    /// What `c` copies while the field is empty.
    copies: Option<String>,
}

struct Entry {
    field: Field,
    editor: Editor,
    /// Each with whether it is chosen.
    choices: Vec<(Choice, bool)>,
    cursor: usize,
}

pub fn text_field(name: &str, description: &str, required: bool) -> Field {
    let (label, description, kind) = (name.into(), description.into(), FieldKind::Text { format: None });
    Field { name: name.into(), label, description, required, default: None, kind, min: None, max: None }
}

impl Entry {
    fn new(mut field: Field) -> Self {
        let yes_or_no =
            [("Yes", true), ("No", false)].map(|(label, value)| Choice { value: value.into(), label: label.into() });
        let choices = match &field.kind {
            FieldKind::OneOf(choices) | FieldKind::ManyOf(choices) => choices.clone(),
            FieldKind::Boolean => yes_or_no.into(),
            _ => Vec::new(),
        };
        let (default, mut editor) = (field.default.clone().unwrap_or_default(), Editor::default());
        if choices.is_empty() && !default.is_null() {
            editor.set(&default.as_str().map_or_else(|| default.to_string(), String::from));
        }
        let is_default = |value: &Value| default == *value || default.as_array().is_some_and(|all| all.contains(value));
        let choices: Vec<_> = choices.into_iter().map(|choice| (choice.clone(), is_default(&choice.value))).collect();
        field.description = qwen_platform::text::summary(&field.description, 400);
        Self { cursor: choices.iter().position(|(_, chosen)| *chosen).unwrap_or(0), field, editor, choices }
    }

    fn takes_many(&self) -> bool {
        matches!(self.field.kind, FieldKind::ManyOf(_))
    }

    fn is_secret(&self) -> bool {
        matches!(&self.field.kind, FieldKind::Text { format: Some(format) } if format == "password")
    }

    fn value(&self) -> Result<Option<Value>, FieldError> {
        let mut chosen = self.choices.iter().filter(|(_, chosen)| *chosen).map(|(choice, _)| choice.value.clone());
        let value = match self.takes_many() {
            true if chosen.clone().count() > 0 || self.field.default.is_some() => Some(chosen.collect()),
            _ => chosen.next(),
        };
        match value {
            Some(value) => self.field.check(&value).map(|()| Some(value)),
            None => self.field.parse(self.editor.text()),
        }
    }

    fn key(&mut self, key: &Key) {
        let (total, many) = (self.choices.len(), self.takes_many());
        if total == 0 {
            return match key {
                Key::Paste(text) => self.editor.insert(text.trim_end_matches('\n')),
                key => self.editor.key(key),
            };
        }
        let is_unset = !many && self.choices.iter().all(|(_, chosen)| !chosen);
        match *key {
            Key::Char(' ') => self.choices[self.cursor].1 ^= true,
            LEFT | RIGHT => {
                let by = if *key == LEFT { total - 1 } else { usize::from(!is_unset) };
                self.cursor = (self.cursor + by) % total;
                if !many {
                    self.choices.iter_mut().enumerate().for_each(|(place, (_, chosen))| *chosen = place == self.cursor);
                }
            }
            _ => {}
        }
    }

    fn view(&mut self, lead: Line, has_focus: bool, width: usize) -> View {
        let indent = lead.width();
        if self.is_secret() {
            let row =
                lead.with("•".repeat(self.editor.text().chars().count().min(width.saturating_sub(indent + 1))), PLAIN);
            return View { caret: has_focus.then(|| (0, row.width())), rows: vec![row] };
        }
        if self.choices.is_empty() {
            let view = self.editor.view(lead, width, 4);
            return View { caret: view.caret.filter(|_| has_focus), ..view };
        }
        if !has_focus {
            let chosen = self.choices.iter().filter(|(_, chosen)| *chosen).map(|(choice, _)| choice.label.as_str());
            return View { rows: vec![lead.with(chosen.collect::<Vec<_>>().join(", "), PLAIN)], caret: None };
        }
        let (mut rows, mut caret) = (vec![Line::default()], None);
        for (place, (choice, chosen)) in self.choices.iter().enumerate() {
            let mark = [["( )", "(•)"], ["[ ]", "[x]"]][usize::from(self.takes_many())][usize::from(*chosen)];
            let option = line(format!("{mark} "), PLAIN)
                .with(&choice.label, if place == self.cursor { UNDERLINE } else { PLAIN });
            let last = rows
                .pop_if(|last| last.is_empty() || indent + last.width() + option.width() <= width)
                .unwrap_or_default();
            caret = caret.or((place == self.cursor).then(|| (rows.len(), indent + last.width() + 1)));
            rows.push(last.join(option).with("  ", PLAIN));
        }
        View { rows: marked(lead, rows), caret }
    }
}

impl Form {
    pub fn new(title: &str, body: Vec<Line>, fields: Vec<Field>, submit: impl Fn(&mut App, &Values) + 'static) -> Self {
        Self {
            title: line(title, BOLD),
            pane: Pane { lines: body, ..Pane::default() },
            entries: fields.into_iter().map(Entry::new).collect(),
            focus: 0,
            error: None,
            submit: Rc::new(submit),
            decline: None,
            copies: None,
        }
    }

    pub fn or_decline(self, decline: impl Fn(&mut App) + 'static) -> Self {
        Self { decline: Some(Rc::new(decline)), ..self }
    }

    pub fn copying(self, text: String) -> Self {
        Self { copies: Some(text), ..self }
    }

    pub fn fail(&mut self, error: String) {
        self.error = Some(error);
    }

    pub fn key(&mut self, key: &Key) -> Option<Action> {
        let fields = self.entries.len();
        let stops = (fields + 2 * usize::from(self.decline.is_some())).max(1);
        let is_blank = self.entries.iter().all(|entry| entry.editor.text().is_empty());
        self.error = None;
        match *key {
            Key::Char('c') if is_blank && let Some(text) = self.copies.clone() => {
                return Some(Rc::new(move |app| app.copy(&text, "the address")));
            }
            UP | BACK_TAB => self.focus = (self.focus + stops - 1) % stops,
            DOWN | TAB => self.focus = (self.focus + 1) % stops,
            ENTER if self.focus > fields => return self.decline.clone(),
            ENTER if self.focus == fields || self.focus + 1 == stops => return self.finish(),
            ENTER => match self.entries[self.focus].value() {
                Ok(_) => self.focus += 1,
                Err(error) => self.error = Some(format!("{} {}.", self.entries[self.focus].field.label, error.rule)),
            },
            LEFT | RIGHT if self.focus >= fields => self.focus = 2 * fields + 1 - self.focus,
            _ if self.pane.key(key) => {}
            _ => self.entries.get_mut(self.focus)?.key(key),
        }
        None
    }

    fn finish(&mut self) -> Option<Action> {
        let mut values = Map::new();
        for (place, entry) in self.entries.iter().enumerate() {
            match entry.value() {
                Ok(value) => values.extend(value.map(|value| (entry.field.name.clone(), value))),
                Err(error) => {
                    (self.focus, self.error) = (place, Some(format!("{} {}.", entry.field.label, error.rule)));
                    return None;
                }
            }
        }
        let submit = self.submit.clone();
        Some(Rc::new(move |app| submit(app, &values)))
    }

    pub fn view(&mut self, room: Size) -> (View, String) {
        let label = |entry: &Entry| {
            line(&entry.field.label, PLAIN)
                .cut(room.width * 4 / 9)
                .with(if entry.field.required { "*" } else { "" }, ACCENT)
        };
        let column = self.entries.iter().map(|entry| label(entry).width()).max().unwrap_or(0) + 2;
        let (mut fields, mut focus_row) = (View::default(), usize::MAX - 1);
        for (place, entry) in self.entries.iter_mut().enumerate() {
            let has_focus = place == self.focus;
            let (mark, style) = pointer(has_focus);
            let lead = mark.join(label(entry).styled(style).pad(column));
            fields.append(entry.view(lead, has_focus, room.width));
            focus_row = fields.caret.map_or(focus_row, |(row, _)| row);
        }
        let mut below = Vec::new();
        if self.decline.is_some() {
            let button = |place: usize, label: &str| {
                let (mark, style) = pointer(self.focus == self.entries.len() + place);
                mark.with(format!("{label}   "), style)
            };
            below.extend([Line::default(), button(0, "Submit").join(button(1, "Decline"))]);
        }
        let entry = self.entries.get(self.focus);
        let about =
            entry.map(|entry| &entry.field).map(|field| match line(&field.label, PLAIN).width() > room.width * 4 / 9 {
                true => format!("{}: {}", field.label, field.description),
                false => field.description.clone(),
            });
        let note = self.error.as_ref().map_or_else(|| line(about.unwrap_or_default(), DIM), |error| line(error, RED));
        if !note.is_empty() {
            below.extend([Line::default()].into_iter().chain(note.wrap(room.width).into_iter().take(5)));
        }

        let mut view = View { rows: vec![self.title.clone(), Line::default()], caret: None };
        let spare = room.height.saturating_sub(3 + below.len());
        view.rows.extend(self.pane.view(room.width, spare - fields.rows.len().min(spare * 2 / 3)));
        view.rows.extend((view.rows.len() > 2).then(Line::default));
        let spare = room.height.saturating_sub(view.rows.len() + below.len()).max(1);
        let is_cut = fields.rows.len() > spare;
        view.append(fields.window(focus_row, spare));
        view.rows.extend(below);
        let keys = match entry {
            _ if self.copies.is_some() => "c to copy the address · Enter to go on",
            Some(entry) if entry.takes_many() => "←→ and Space to choose · Enter for next",
            Some(entry) if !entry.choices.is_empty() => "←→ to choose · Enter for next",
            Some(_) if self.decline.is_some() || self.focus + 1 < self.entries.len() => "Enter for next · ↑↓ to move",
            _ => "Enter to confirm",
        };
        let place = entry.filter(|_| is_cut).map(|_| format!("{}/{} · ", self.focus + 1, self.entries.len()));
        (view, format!("{}{keys} · Esc to cancel", place.unwrap_or_default()))
    }
}
