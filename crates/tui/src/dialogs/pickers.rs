//! The small dialogs: approval mode, saved conversations, folded output and a prompt's arguments.

use std::collections::BTreeMap;

use qwen_core::Saved;
use qwen_core::mcp::{Field, Prompt};
use qwen_core::settings::Mode;

use super::{Dialog, Form, Item, Page, text_field};
use crate::app::App;
use crate::composer::complete::quoted;
use crate::line::{DIM, PLAIN, lines};
use crate::transcript::Detail;

const LISTED_CONVERSATIONS: usize = 200;

pub fn mode(app: &App) -> Dialog {
    let item = |mode: Mode| {
        let pick = move |app: &mut App| {
            app.close();
            app.session.set_mode(mode).unwrap_or_else(|error| app.fail(error));
        };
        Item::new(mode.name(), pick).detail(mode.description())
    };
    let selected = Mode::ALL.iter().position(|&mode| mode == app.session.state().mode).unwrap_or(0);
    Page { selected, ..Page::new("Approval mode", Vec::new(), Mode::ALL.map(item).into()) }.into()
}

/// At start-up, flags such as `--fork-session` apply to the choice.
pub fn conversations(app: &App, at_start: bool) -> Dialog {
    let (current, saved) = (app.session.state().id, Saved::list(&app.session.settings().paths));
    let item = |saved: Saved| {
        let age = match saved.updated.elapsed().unwrap_or_default().as_secs() / 60 {
            0 => "just now".into(),
            minutes @ ..60 => format!("{minutes} min ago"),
            minutes @ ..2880 => format!("{} h ago", minutes / 60),
            minutes => format!("{} days ago", minutes / 1440),
        };
        let title = saved.title();
        let pick = move |app: &mut App| {
            app.close();
            if at_start && app.options.fork {
                app.restart(Some(saved.id.clone()));
            } else {
                app.send(format!("/resume {}", saved.id), false);
            }
        };
        Item::new(title, pick).detail(age)
    };
    let items = saved.into_iter().filter(|saved| saved.id != current).take(LISTED_CONVERSATIONS).map(item);
    Page::list("Resume a conversation", items.collect()).into()
}

pub fn details(app: &App) -> Dialog {
    let items = app.transcript.details.iter().cloned().map(|(title, detail)| {
        let label = title.text();
        Item::new(label, move |app| {
            let body = match &detail {
                Detail::Text(text) => lines(text, PLAIN),
                Detail::Lines(rows) => rows.clone(),
            };
            app.open(Page { title: title.clone(), body, ..Page::default() });
        })
    });
    Page::list("Reasoning and tool calls in full, latest first", items.collect()).into()
}

pub fn prompt_arguments(command: &str, prompt: &Prompt, given: &BTreeMap<String, String>) -> Dialog {
    let fields = prompt.arguments.iter().map(|argument| Field {
        default: given.get(&argument.name).map(|value| value.as_str().into()),
        ..text_field(&argument.name, &argument.description, argument.required)
    });
    let title = format!("/{command}");
    let form = Form::new(&title.clone(), lines(&prompt.description, DIM), fields.collect(), move |app, values| {
        let options =
            values.iter().map(|(name, value)| format!(" --{name}={}", quoted(value.as_str().unwrap_or_default())));
        app.close();
        app.send(format!("{title}{}", options.collect::<String>()), false);
    });
    form.into()
}
