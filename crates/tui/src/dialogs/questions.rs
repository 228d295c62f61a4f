//! What the agent and the servers ask.

use qwen_core::mcp::{self, Answer};
use qwen_core::settings::Scope;
use qwen_core::{Approval, Decision, Question, Sampling, ToolKind};
use serde_json::Value;

use super::{Dialog, Form, Item, Page, Reply, text_field};
use crate::app::App;
use crate::line::{CYAN, DIM, GREEN, Line, PLAIN, RED, YELLOW, exact, line, lines, marked};
use crate::transcript::calls::diff;

pub fn dialog(question: Question, app: &mut App) -> Option<Dialog> {
    match question {
        Question::Approval(question) => Some(approval(question, app)),
        Question::Sampling(question) => Some(sampling(question)),
        Question::Server(ask) => server(ask, app),
    }
}

fn approval(Approval { call, change, reason, rules, reply }: Approval, app: &App) -> Dialog {
    let (reply, paths) = (Reply::new(reply), &app.session.settings().paths);
    let (title, mut body) = match (&call.kind, &change, call.arguments["command"].as_str()) {
        (ToolKind::Mcp { server, tool }, ..) => {
            (format!("Call {tool} on the MCP server {server}?"), arguments(&call.arguments, ""))
        }
        (_, Some(change), _) => {
            let verb = if change.before.is_some() { "Change" } else { "Create" };
            (format!("{verb} {}?", paths.short(&change.path)), diff(change))
        }
        (ToolKind::Execute, _, Some(command)) => {
            let command = marked(line("$ ", DIM), lines(&exact(command), CYAN));
            ("Run this command?".into(), [command, arguments(&call.arguments, "command")].concat())
        }
        _ => (format!("Allow {}?", call.name), arguments(&call.arguments, "")),
    };
    if body.is_empty() {
        body.push(line("It has no arguments.", DIM));
    }
    if let Some(reason) = reason {
        // It may end in the difference between a tool's old and new definitions.
        let row = |text: &str| match text.split_at_checked(2) {
            Some(("- ", old)) => line("- ", RED).hang().with(old, RED),
            Some(("+ ", new)) => line("+ ", GREEN).hang().with(new, GREEN),
            _ => line(text, PLAIN),
        };
        let reason = marked(line("! ", YELLOW), reason.lines().map(row).collect());
        body.splice(0..0, reason.into_iter().chain([Line::default()]));
    }
    let mut note = Line::default();
    let mut items = vec![Item::new("Yes, once", reply.giving(Decision::Once))];
    if !rules.is_empty() {
        note = line(format!("\"Always\" allows {}", exact(&rules.join(", "))), DIM);
        let in_project = Item::new("Yes, always in this project", reply.giving(Decision::Always(Scope::Project)));
        items.extend(paths.project_settings().map(|_| in_project));
        items.push(Item::new("Yes, always for me", reply.giving(Decision::Always(Scope::User))));
    }
    let refuse = {
        let reply = reply.clone();
        move |app: &mut App, words: &str| {
            if words.trim().is_empty() {
                app.interrupt();
            }
            reply.send(Decision::Deny(words.into()));
        }
    };
    let (explain, asked) = (refuse.clone(), reply.clone());
    items.push(Item::new("No, and say what to do instead", move |app| {
        let (refuse, field) = (explain.clone(), text_field("Message", "Leave it empty to stop the turn.", false));
        let form = Form::new("What should the model do instead?", Vec::new(), vec![field], move |app, values| {
            refuse(app, values.get("Message").and_then(Value::as_str).unwrap_or_default());
        });
        app.open(Dialog::from(form).answering(&asked));
    }));
    let page = Page { escape: Some("refuse and stop"), note, ..Page::new(title, body, items) };
    Dialog::from(page).answering(&reply).on_escape(move |app| refuse(app, ""))
}

/// Every argument but `shown`, whole. Text is shown as text, with its own line breaks.
fn arguments(arguments: &Value, shown: &str) -> Vec<Line> {
    let Some(fields) = arguments.as_object() else { return lines(&format!("{arguments:#}"), PLAIN) };
    let field = |(name, value): (&String, &Value)| {
        let text = match value {
            Value::String(text) if !text.trim().is_empty() => exact(text),
            _ if value.to_string().len() <= 50 => value.to_string(),
            _ => format!("{value:#}"),
        };
        marked(line(format!("{}: ", exact(name)), CYAN), lines(&text, PLAIN))
    };
    fields.iter().filter(|(name, _)| shown.is_empty() || *name != shown).flat_map(field).collect()
}

fn sampling(Sampling { server, text, reply }: Sampling) -> Dialog {
    let reply = Reply::new(reply);
    let items =
        vec![Item::new("Yes, and give it the answer", reply.giving(true)), Item::new("No", reply.giving(false))];
    let page =
        Page::new(format!("Let the MCP server {server} ask your model this?"), lines(&exact(&text), PLAIN), items);
    Dialog::from(Page { escape: Some("refuse"), ..page }).answering(&reply)
}

fn server(mcp::Ask { server, question, reply }: mcp::Ask, app: &mut App) -> Option<Dialog> {
    let reply = Reply::new(reply);
    let answer = reply.clone();
    let dialog: Dialog = match question {
        mcp::Question::Form(form) => {
            let title = format!("The MCP server {server} asks");
            let submit = move |_: &mut App, values: &serde_json::Map<_, _>| answer.send(Answer::Form(values.clone()));
            Form::new(&title, lines(&form.message, PLAIN), form.fields, submit)
                .or_decline(reply.giving(Answer::Decline))
                .into()
        }
        mcp::Question::Url { message, url } => {
            let body = [lines(&message, PLAIN), vec![Line::default(), line(&url, CYAN)]].concat();
            let copied = url.clone();
            let open = move |app: &mut App| {
                show_address(app, "If no browser opens, visit:", &url);
                answer.send(Answer::Open);
            };
            let items = vec![
                Item::new("Open it in the browser", open),
                Item::new("Copy the address", move |app| app.copy(&copied, "the address")),
                Item::new("Decline", reply.giving(Answer::Decline)),
            ];
            Page {
                escape: Some("cancel"),
                ..Page::new(format!("The MCP server {server} asks you to visit a page"), body, items)
            }
            .into()
        }
        mcp::Question::Login { url, note } => {
            if app.asked.insert(url.clone()) {
                show_address(app, &format!("To log in to {server}, open this address:"), &url);
            }
            let mut body =
                lines("Finish in the browser. If it is on another machine, paste the address that it ends on.", PLAIN);
            body.extend(note.map(|note| line(note, YELLOW)));
            let submit = move |_: &mut App, values: &serde_json::Map<_, Value>| {
                answer.send(Answer::Redirect(values["Address"].as_str().unwrap_or_default().into()));
            };
            Form::new(&format!("Log in to {server}"), body, vec![text_field("Address", "", true)], submit)
                .copying(url)
                .into()
        }
        // The agent turns these into its own question.
        mcp::Question::Sample(_) => return None,
    };
    Some(dialog.answering(&reply).on_escape(reply.giving(Answer::Cancel)))
}

/// The terminal wraps the address, so that it can be clicked or selected whole.
fn show_address(app: &mut App, words: &str, url: &str) {
    app.transcript.say(words);
    app.transcript.write([line(url, CYAN)]);
}
