//! Whether to trust the folder, and whether to start its servers.

use qwen_core::settings::{Approval, Definition, Settings, Trust};

use super::{Dialog, Item, Page};
use crate::app::App;
use crate::line::{BOLD, CYAN, DIM, Line, PLAIN, exact, line, lines, marked};

/// The next thing to ask that has not been asked in this run.
pub fn next(app: &mut App) -> Option<Dialog> {
    let settings = app.session.settings();
    let key = |definition: &Definition| format!("{} {}", definition.name, definition.shown_entry());
    let brings_something = !settings.held.is_empty() || settings.pending_servers().next().is_some();
    if settings.trust == Trust::Undecided && brings_something && app.asked.insert("the folder".into()) {
        app.asked.extend(settings.pending_servers().map(key));
        return Some(folder(app));
    }
    let definition = settings.pending_servers().find(|definition| app.asked.insert(key(definition)))?;
    Some(server(definition, &settings))
}

fn entry(definition: &Definition, settings: &Settings) -> Vec<Line> {
    let file = definition.file.as_ref().map(|file| settings.paths.short(file)).unwrap_or_default();
    let mut rows = vec![line(exact(&definition.target()), CYAN)];
    let shown = definition.shown_entry();
    let others =
        shown.as_object().into_iter().flatten().filter(|(key, _)| !["command", "args"].contains(&key.as_str()));
    rows.extend(others.map(|(key, value)| line(format!("{key} = {value}"), PLAIN)));
    let heading = line("MCP server ", PLAIN).with(&definition.name, BOLD).with(format!(", from {file}"), DIM);
    [vec![heading], marked(line("  ", PLAIN), rows)].concat()
}

pub fn folder(app: &App) -> Dialog {
    // What is approved is what was shown, even if the files change meanwhile.
    let settings = app.session.settings();
    let mut body = match settings.trust {
        Trust::Undecided => lines("A trusted folder's settings apply, and its servers run as you.", PLAIN),
        Trust::Trusted => lines("It is trusted now.", PLAIN),
        Trust::Distrusted => {
            lines("It is distrusted now. Trusting it applies its settings and starts its servers.", PLAIN)
        }
    };
    for held in &settings.held {
        body.extend([Line::default(), line(settings.paths.short(&held.path), BOLD)]);
        body.extend(held.sets.iter().map(|set| line("  ", PLAIN).hang().with(set, PLAIN)));
    }
    let is_shown = |definition: &&Definition| definition.approval.is_none() || settings.trust == Trust::Distrusted;
    for definition in settings.project_servers().filter(is_shown) {
        body.push(Line::default());
        body.extend(entry(definition, &settings));
    }
    let choice = |label, trusts: bool| {
        let settings = settings.clone();
        Item::new(label, move |app| {
            app.close();
            let report = if trusts { settings.trust_folder() } else { settings.paths.distrust_folder() };
            app.changed(report).into_iter().for_each(|report| app.transcript.note(&report));
        })
    };
    let items = vec![choice("Trust it", true), choice("Distrust it", false), Item::new("Decide later", App::close)];
    let title = format!("Do you trust {}?", settings.paths.short(&settings.paths.project));
    Page { escape: Some("decide later"), ..Page::new(title, body, items) }.into()
}

pub fn server(definition: &Definition, settings: &Settings) -> Dialog {
    let choice = |label, approval| {
        let definition = definition.clone();
        Item::new(label, move |app| {
            app.close();
            app.changed(app.session.settings().decide_server(&definition, approval));
        })
    };
    let items = vec![
        choice("Approve it", Approval::Approved),
        choice("Reject it", Approval::Rejected),
        Item::new("Decide later", App::close),
    ];
    Page {
        escape: Some("decide later"),
        ..Page::new("Start this project's MCP server?", entry(definition, settings), items)
    }
    .into()
}
