//! Suggestions for `/commands`, their arguments and `@mentions`.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use qwen_core::mcp::{Completing, Prompt, PromptArgumentError, Resource, Server};
use qwen_core::settings::{Mode, Trust};
use qwen_core::{CommandInfo, Session};
use qwen_platform::text::{count, summary};

use super::files::Index;
use crate::commands::find_prompt;

const LIMIT: usize = 100;
/// A server is asked only once the typing pauses.
const SERVER_DELAY: Duration = Duration::from_millis(40);

#[derive(Clone, Default)]
pub struct Suggestion {
    pub label: String,
    pub detail: String,
    /// Replaces the text from [`Completion::start`] to the caret. It ends in a space if it is complete.
    pub insert: String,
    /// Whether Enter also sends the line.
    pub sends: bool,
}

#[derive(Default)]
pub struct Completion {
    pub start: usize,
    pub found: Vec<Suggestion>,
    /// The whole list, where that takes a search or a server.
    pub later: Option<LocalBoxFuture<'static, Vec<Suggestion>>>,
    /// Whether Enter takes the first suggestion though the user has not moved to it.
    pub eager: bool,
    /// Whether it follows the typing, even if nothing is found yet.
    pub is_open: bool,
}

/// What may continue `typed`, which is the text before the caret.
pub fn complete(typed: &str, session: &Session, files: &Index) -> Completion {
    let start = typed.char_indices().rfind(|&(place, c)| c.is_whitespace() && !typed[..place].ends_with('\\'));
    let start = start.map_or(0, |(place, c)| place + c.len_utf8());
    let word = &typed[start..];
    let starts_mention =
        |&place: &usize| !word[..place].ends_with(|c: char| c.is_ascii_alphanumeric() || "_-./\\:@".contains(c));
    if let Some(place) = word.match_indices('@').map(|(place, _)| place).find(starts_mention) {
        return Completion { start: start + place, eager: true, ..mention(&word[place + 1..], session, files) };
    }
    match typed.strip_prefix('/').map(|line| line.split_once(' ').ok_or(line)) {
        Some(Err(name)) => Completion { found: command_names(name, session), eager: true, ..Completion::default() },
        Some(Ok((name, line))) => Completion { start, ..arguments(name, line, word, session).unwrap_or_default() },
        None => Completion::default(),
    }
}

fn command_names(typed: &str, session: &Session) -> Vec<Suggestion> {
    let typed = typed.to_lowercase();
    let rank = |command: &CommandInfo| {
        let name = command.name.to_lowercase();
        let qualified =
            command.prompt.as_ref().map(|(server, prompt)| format!("{server}:{}", prompt.name).to_lowercase());
        [name == typed, name.starts_with(&typed), qualified.unwrap_or(name).contains(&typed)]
            .iter()
            .position(|&fits| fits)
    };
    let mut ranked: Vec<_> =
        session.commands().into_iter().filter_map(|command| Some((rank(&command)?, command))).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    let suggestion = |(_, command): (_, CommandInfo)| {
        let (label, detail) = match &command.prompt {
            Some((server, _)) => (format!("/{} {}", command.name, command.hint), format!("MCP: {server} · ")),
            None => (format!("/{}", command.name), String::new()),
        };
        Suggestion {
            label: label.trim_end().into(),
            detail: (detail + &summary(&command.description, 200)).trim_end_matches([' ', '·']).into(),
            insert: format!("/{} ", command.name),
            sends: command.prompt.is_none() || command.hint.is_empty(),
        }
    };
    ranked.into_iter().take(LIMIT).map(suggestion).collect()
}

fn arguments(name: &str, line: &str, word: &str, session: &Session) -> Option<Completion> {
    let words: Vec<_> = match name {
        "approval-mode" => Mode::ALL.map(|mode| (mode.name().into(), mode.description().into())).into(),
        "model" => session.settings().model_choices().into_iter().map(|choice| (choice.id, choice.label)).collect(),
        _ => {
            let (server, prompt) = find_prompt(name, session)?;
            return prompt_arguments(server, &prompt, line, word, session);
        }
    };
    let fitting = words.into_iter().filter(|(value, _)| value.starts_with(line));
    let found = fitting.map(|(label, detail)| Suggestion { insert: format!("{label} "), label, detail, sends: true });
    Some(Completion { found: found.collect(), ..Completion::default() })
}

/// `value` as one word of a prompt's arguments.
pub fn quoted(value: &str) -> String {
    let is_bare = !value.is_empty() && !value.contains(|c: char| c.is_whitespace() || "\"'“".contains(c));
    // A backslash would escape the closing quote.
    let gap = if value.ends_with('\\') { " " } else { "" };
    if is_bare { value.into() } else { format!("\"{}{gap}\"", value.replace('"', "\\\"")) }
}

fn prompt_arguments(server: String, prompt: &Prompt, line: &str, word: &str, session: &Session) -> Option<Completion> {
    // The parser itself tells which argument the caret is in.
    const CARET: char = '\u{1}';
    let is_naming = word.starts_with('-') && !word.contains('=');
    let line = if is_naming { line.strip_suffix(word)?.into() } else { format!("{line}{CARET}") };
    let (Ok(mut given) | Err(PromptArgumentError::Missing { mut given, .. })) = prompt.arguments_from_line(&line)
    else {
        return None;
    };
    let current = given.extract_if(.., |_, value| value.ends_with(CARET)).next();
    let open = prompt.arguments.iter().filter(|argument| !given.contains_key(&argument.name));
    let names = open.map(|argument| Suggestion {
        label: format!("--{}", argument.name),
        detail: format!("{} {}", if argument.required { "(required)" } else { "(optional)" }, argument.description),
        insert: format!("--{}=", argument.name),
        sends: false,
    });
    let found: Vec<_> = names.filter(|name| name.label.starts_with(word)).collect();
    let later = current.filter(|(_, value)| !value.contains(char::is_whitespace)).map(|(argument, value)| {
        let (host, prompt, names) = (session.host().clone(), prompt.name.clone(), found.clone());
        let lead = word.split_inclusive('=').next().filter(|_| word.starts_with("--")).unwrap_or_default().to_owned();
        async move {
            tokio::time::sleep(SERVER_DELAY).await;
            let typed = value.trim_end_matches(CARET).trim_start_matches('"');
            let values = host.complete(&server, Completing::Prompt(&prompt), &argument, typed, &given).await;
            let values = values.unwrap_or_default().into_iter().take(LIMIT).map(|value| Suggestion {
                insert: format!("{lead}{} ", quoted(&value)),
                label: value,
                detail: argument.clone(),
                sends: false,
            });
            values.chain(names).collect()
        }
        .boxed_local()
    });
    Some(Completion { found, later, ..Completion::default() })
}

fn mention(typed: &str, session: &Session, files: &Index) -> Completion {
    let catalog = session.host().catalog();
    let named = catalog
        .servers
        .iter()
        .filter_map(|server| Some((server, typed.strip_prefix(server.name())?.strip_prefix(':')?)));
    if let Some((server, uri)) = named.max_by_key(|(server, _)| server.name().len()) {
        return resources(server, uri, session);
    }
    let lower = typed.to_lowercase();
    let offering = catalog.servers.iter().filter(|server| server.resources.len() + server.templates.len() > 0);
    let servers = offering.filter(|server| server.name().to_lowercase().contains(&lower)).map(|server| Suggestion {
        label: format!("{}:", server.name()),
        detail: format!("MCP server · {}", count(server.resources.len() + server.templates.len(), "resource")),
        insert: format!("@{}:", server.name()),
        sends: false,
    });
    let found: Vec<_> = servers.collect();
    let (servers, search) = (found.clone(), files.search(typed.replace("\\ ", " "), &session.settings().paths, LIMIT));
    let file = |path: String| Suggestion {
        insert: format!("@{}{}", path.replace(' ', "\\ "), if path.ends_with('/') { "" } else { " " }),
        label: path,
        ..Suggestion::default()
    };
    let later = search.map(move |paths| servers.into_iter().chain(paths.into_iter().map(file)).collect());
    Completion { found, later: Some(later.boxed_local()), ..Completion::default() }
}

/// What goes into the composer for a resource. For a template, that is its text up to the first variable.
pub fn reference(server: &str, resource: &Resource, is_template: bool) -> String {
    match resource.uri.split_once('{').filter(|_| is_template) {
        Some((start, _)) => format!("@{server}:{start}"),
        None => format!("@{server}:{} ", resource.uri),
    }
}

fn resources(server: &Server, typed: &str, session: &Session) -> Completion {
    let lower = typed.to_lowercase();
    let fits = |resource: &&Resource| {
        [&resource.uri, &resource.name]
            .into_iter()
            .chain(&resource.title)
            .any(|text| text.to_lowercase().contains(&lower))
    };
    let suggestion = |resource: &Resource, is_template| Suggestion {
        label: resource.uri.clone(),
        detail: summary(resource.title.as_ref().unwrap_or(&resource.name), 200),
        insert: reference(server.name(), resource, is_template),
        sends: false,
    };
    let exact = server.resources.iter().find(|resource| resource.uri == typed);
    let others = server.resources.iter().filter(|resource| resource.uri != typed).filter(fits);
    let listed = exact.into_iter().chain(others).take(LIMIT).map(|resource| suggestion(resource, false));
    let templates = server.templates.iter().filter(fits).take(LIMIT).map(|template| suggestion(template, true));
    let found: Vec<_> = listed.chain(templates).collect();

    let slots =
        server.templates.iter().filter_map(|template| Some((template.uri.clone(), slot(&template.uri, typed)?)));
    let slot = slots.min_by_key(|(_, slot)| slot.typed.len()).filter(|_| session.settings().trust != Trust::Distrusted);
    let later = slot.filter(|_| exact.is_none()).map(|(template, slot)| {
        let (host, name, listed) = (session.host().clone(), server.name().to_owned(), found.clone());
        let before = typed[..typed.len() - slot.typed.len()].to_owned();
        async move {
            tokio::time::sleep(SERVER_DELAY).await;
            let values =
                host.complete(&name, Completing::Template(&template), &slot.name, &slot.typed, &slot.earlier).await;
            let values = values.unwrap_or_default().into_iter().take(LIMIT).map(|value| Suggestion {
                insert: format!("@{name}:{before}{}{}", value.replace(' ', "%20"), slot.then),
                label: format!("{before}{value}"),
                detail: slot.name.clone(),
                sends: false,
            });
            values.chain(listed).collect()
        }
        .boxed_local()
    });
    Completion { found, later, ..Completion::default() }
}

/// The variable of a URI template that is being typed.
struct Slot {
    name: String,
    typed: String,
    earlier: BTreeMap<String, String>,
    /// The text up to the next variable, or to the end and a space.
    then: String,
}

fn slot(template: &str, typed: &str) -> Option<Slot> {
    let (start, mut template) = template.split_once('{')?;
    let (mut typed, mut earlier) = (typed.strip_prefix(start)?, BTreeMap::new());
    loop {
        let (name, rest) = template.split_once('}')?;
        let name = name.trim_start_matches('+').trim_end_matches('*').to_owned();
        let (then, next) = rest.split_once('{').map_or((rest, None), |(then, next)| (then, Some(next)));
        match (typed.split_once(then).filter(|_| !then.is_empty()), next) {
            (Some((value, more)), Some(next)) => {
                earlier.insert(name, value.to_owned());
                (typed, template) = (more, next);
            }
            (Some(_), None) => return None,
            (None, _) => {
                let then = if next.is_some() { then.into() } else { format!("{then} ") };
                return Some(Slot { name, typed: typed.into(), earlier, then });
            }
        }
    }
}
