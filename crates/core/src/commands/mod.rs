//! Slash commands: our own, and the prompts of MCP servers.

mod builtin;
mod reports;

use std::collections::HashMap;
use std::sync::Arc;

use qwen_llm::Message;
use qwen_mcp_host::{Catalog, Prompt, Server};

use self::builtin::{Action, COMMANDS, Command};
use crate::agent::Agent;
use crate::delegate::message_of;
use crate::shared::Shared;
use crate::tools::Caller;
use crate::{Event, Input, Stop};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandInfo {
    /// Without the slash.
    pub name: String,
    pub description: String,
    /// Its arguments, such as `<language> [text]`.
    pub hint: String,
    /// For a prompt, its server's name and the prompt.
    pub prompt: Option<(String, Prompt)>,
}

fn enabled(shared: &Shared) -> impl Iterator<Item = &'static Command> {
    let settings = shared.settings();
    COMMANDS.iter().filter(move |command| {
        let mut disabled = shared.options.disabled_commands.iter().chain(&settings.values.slash_commands.disabled);
        !disabled.any(|name| name.trim().trim_start_matches('/').eq_ignore_ascii_case(command.name))
    })
}

fn interface_names(shared: &Shared) -> impl Iterator<Item = &'static str> {
    shared.options.interface_commands.iter().map(|(name, _)| *name)
}

pub fn list(shared: &Shared) -> Vec<CommandInfo> {
    let of_interface = shared.options.interface_commands.iter().filter(|_| shared.options.interactive);
    let own = enabled(shared).map(|command| (command.name, command.description, command.hint));
    let own = own.chain(of_interface.map(|&(name, description)| (name, description, "")));
    let own = own.map(|(name, description, hint)| CommandInfo {
        name: name.into(),
        description: description.into(),
        hint: hint.into(),
        prompt: None,
    });
    let (catalog, settings) = (shared.host.catalog(), shared.settings());
    let prompts = prompts(shared, &catalog).into_iter().map(|(name, server, prompt)| CommandInfo {
        name,
        description: settings.mask().mask(&prompt.description).into(),
        hint: prompt.usage()[prompt.name.len()..].trim().into(),
        prompt: Some((server.name().into(), prompt.clone())),
    });
    own.chain(prompts).collect()
}

/// Each prompt with its command: its own name if nothing else has that, else `server:name`.
fn prompts<'a>(shared: &Shared, catalog: &'a Catalog) -> Vec<(String, &'a Arc<Server>, &'a Prompt)> {
    let all = || catalog.servers.iter().flat_map(|server| server.prompts.iter().map(move |prompt| (server, prompt)));
    let mut uses = HashMap::<String, usize>::new();
    let taken = COMMANDS.iter().map(|command| command.name).chain(interface_names(shared)).map(str::to_owned);
    let names = all().flat_map(|(server, prompt)| [word(&prompt.name), qualified(server, prompt)]);
    taken.chain(names).for_each(|name| *uses.entry(name).or_default() += 1);
    let name = |server, prompt: &Prompt| {
        Some(word(&prompt.name)).filter(|name| uses[name] == 1).unwrap_or_else(|| qualified(server, prompt))
    };
    all().map(|(server, prompt)| (name(server, prompt), server, prompt)).collect()
}

fn qualified(server: &Server, prompt: &Prompt) -> String {
    word(&format!("{}:{}", server.name(), prompt.name))
}

/// A command's name ends at the first space.
fn word(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("-")
}

/// Runs `input` if it is a command, and returns what it has for the model.
pub async fn run(agent: &mut Agent, input: &Input) -> Result<Option<Vec<Message>>, Stop> {
    let shared = agent.shared.clone();
    let Some(line) = input.text.trim().strip_prefix('/') else { return Ok(None) };
    let (name, arguments) = line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
    let mut messages = if let Some(command) = enabled(&shared).find(|command| command.name == name) {
        match (command.run)(agent, arguments).map_err(Stop::Failed)? {
            Action::Say(text) => {
                shared.emit(Event::Output(text)).await;
                Vec::new()
            }
            Action::Prompt(text) => vec![Message::user(text)],
            Action::Switch(resume) => agent.switch_conversation(resume).await.map(|()| Vec::new())?,
            Action::Reconnect(server) => {
                shared.host.reconnect(&server).await.map_err(Stop::failed)?;
                shared.emit(Event::Output(reports::servers(&shared))).await;
                Vec::new()
            }
            Action::Compact => {
                if !agent.compact(arguments, true).await? {
                    shared.emit(Event::Output("There is nothing to compress yet.".into())).await;
                }
                Vec::new()
            }
        }
    } else if let Some(messages) = run_prompt(&shared, name, arguments).await? {
        messages
    } else if name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-_:".contains(c))
        || std::path::Path::new("/").join(name).exists()
    {
        // A message that starts with a path or a comment.
        return Ok(None);
    } else {
        return Err(unknown(&shared, name));
    };
    let extras: Vec<_> = input.preface.iter().map(qwen_llm::Part::text).chain(input.attachments.clone()).collect();
    if !messages.is_empty() && !extras.is_empty() {
        messages.insert(0, Message::User { parts: extras });
    }
    Ok(Some(messages))
}

async fn run_prompt(shared: &Shared, name: &str, arguments: &str) -> Result<Option<Vec<Message>>, Stop> {
    let catalog = shared.host.catalog();
    let mut prompts = prompts(shared, &catalog).into_iter();
    let Some((name, server, prompt)) =
        prompts.find(|(short, server, prompt)| short == name || qualified(server, prompt) == name)
    else {
        return Ok(None);
    };
    if arguments == "help" || arguments == "--help" {
        shared.emit(Event::Output(reports::prompt_help(&name, server.name(), prompt))).await;
        return Ok(Some(Vec::new()));
    }
    let values = prompt.arguments_from_line(arguments).map_err(|error| Stop::Failed(format!("/{name}: {error}")))?;
    shared.model()?;
    let got = shared.host.get_prompt(server.name(), &prompt.name, &values).await.map_err(Stop::failed)?;
    if got.is_empty() {
        return Err(Stop::Failed(format!("/{name}: the server \"{}\" gave no messages", server.name())));
    }
    let mut messages = Vec::new();
    for message in got.into_iter().map(message_of) {
        messages.push(match message {
            Message::User { parts } => Message::User { parts: Caller::new(shared).bound_for_user(parts).await },
            other => other,
        });
    }
    // Many providers refuse a conversation that ends in the assistant's words.
    if !matches!(messages.last(), Some(Message::User { .. })) {
        messages.push(Message::user(crate::prompt::reminder("Go on from here.")));
    }
    Ok(Some(messages))
}

fn unknown(shared: &Shared, name: &str) -> Stop {
    let known = list(shared).into_iter().map(|command| command.name);
    let (sharing, others): (Vec<_>, Vec<_>) = known.partition(|known| known.ends_with(&format!(":{name}")));
    let nearest =
        others.into_iter().map(|known| (strsim::jaro_winkler(&known, name), known)).max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = match nearest {
        _ if !sharing.is_empty() => format!("say whose prompt you mean: /{}", sharing.join(" or /")),
        _ if COMMANDS.iter().any(|command| command.name == name) => {
            "it is disabled in the settings or by a flag".into()
        }
        _ if interface_names(shared).any(|known| known == name) => "it works only in the interface".into(),
        Some((0.85.., nearest)) => format!("did you mean /{nearest}?"),
        _ => "/help lists them".into(),
    };
    Stop::Failed(format!("there is no command /{name}\nhint: {hint}"))
}
