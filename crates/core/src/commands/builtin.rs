//! The commands that every front end has.

use qwen_platform::file::{self, Visibility};
use qwen_settings::{Mode, Scope, import};

use super::reports;
use crate::agent::Agent;
use crate::permission::Rule;
use crate::{Resume, compact};

pub struct Command {
    pub name: &'static str,
    pub hint: &'static str,
    pub description: &'static str,
    pub run: fn(&mut Agent, &str) -> Result<Action, String>,
}

pub enum Action {
    Say(String),
    /// Sends this to the model.
    Prompt(&'static str),
    Compact,
    Reconnect(String),
    Switch(Option<Resume>),
}

const INIT_PROMPT: &str = "Look through this project and write a QWEN.md for coding agents, or improve the one that \
    exists. Say what the project is, how to build and test it, how it is laid out, and which conventions a newcomer would \
    miss. Keep it under a page, and write only what you have checked.";

pub const COMMANDS: &[Command] = &[
    Command {
        name: "help",
        hint: "",
        description: "List the commands",
        run: |agent, _| Ok(Action::Say(reports::help(&agent.shared))),
    },
    Command {
        name: "mcp",
        hint: "",
        description: "Show the MCP servers",
        run: |agent, words| match words.split_once(' ') {
            Some(("reconnect", name)) => Ok(Action::Reconnect(name.trim().into())),
            _ if words.is_empty() => Ok(Action::Say(reports::servers(&agent.shared))),
            _ => Err("use /mcp, or /mcp reconnect NAME".into()),
        },
    },
    Command {
        name: "tools",
        hint: "",
        description: "List the tools that the model has",
        run: |agent, _| Ok(Action::Say(reports::tools(&agent.shared))),
    },
    Command {
        name: "context",
        hint: "",
        description: "Show what fills the model's window",
        run: |agent, _| Ok(Action::Say(reports::context(agent))),
    },
    Command {
        name: "stats",
        hint: "",
        description: "Show this session's requests and tokens",
        run: |agent, _| Ok(Action::Say(reports::stats(agent))),
    },
    Command { name: "clear", hint: "", description: "Start a new conversation", run: |_, _| Ok(Action::Switch(None)) },
    Command {
        name: "compress",
        hint: "[what to keep]",
        description: "Replace the conversation with a summary",
        run: |_, _| Ok(Action::Compact),
    },
    Command {
        name: "resume",
        hint: "[id]",
        description: "Go on with a saved conversation",
        run: |agent, id| match id {
            "" => Ok(Action::Say(reports::saved(&agent.shared))),
            _ if id == agent.history.id => Ok(Action::Say("That is this conversation.".into())),
            _ => Ok(Action::Switch(Some(Resume::Id(id.into())))),
        },
    },
    Command { name: "model", hint: "[name]", description: "Show or change the model", run: model },
    Command {
        name: "approval-mode",
        hint: "[plan|default|auto-edit|yolo]",
        description: "Show or change what runs without asking",
        run: approval_mode,
    },
    Command {
        name: "permissions",
        hint: "[allow|ask|deny|remove RULE]",
        description: "Show or change the permission rules",
        run: permissions,
    },
    Command {
        name: "trust",
        hint: "[yes|no]",
        description: "Show or change whether this folder is trusted",
        run: trust,
    },
    Command {
        name: "import-config",
        hint: "[host] [--scope user|project] [--dry-run]",
        description: "Copy MCP servers from other hosts",
        run: import_config,
    },
    Command {
        name: "init",
        hint: "",
        description: "Have the model write a QWEN.md for this project",
        run: |_, _| Ok(Action::Prompt(INIT_PROMPT)),
    },
    Command { name: "export", hint: "[file]", description: "Save the conversation as Markdown", run: export },
];

fn model(agent: &mut Agent, name: &str) -> Result<Action, String> {
    let shared = &agent.shared;
    if !name.is_empty() {
        shared.set_model(name)?;
        // A script's choice is for its own run.
        if shared.options.interactive {
            shared.settings().save_model_name(name).map_err(|error| error.to_string())?;
        }
    }
    let current = shared.model().map_err(|error| error.to_string())?.config().model.clone();
    let others = shared.settings().model_choices().into_iter().filter(|choice| name.is_empty() && choice.id != current);
    Ok(Action::Say(
        others.fold(format!("The model is {current}."), |text, choice| format!("{text}\nAlso: /model {}", choice.id)),
    ))
}

fn approval_mode(agent: &mut Agent, name: &str) -> Result<Action, String> {
    if !name.is_empty() {
        agent.shared.set_mode(name.parse::<Mode>()?)?;
    }
    let mode = agent.shared.mode();
    Ok(Action::Say(format!("The approval mode is {mode}. {}.", mode.description())))
}

fn permissions(agent: &mut Agent, arguments: &str) -> Result<Action, String> {
    const LISTS: [&str; 3] = ["allow", "ask", "deny"];
    let (shared, settings) = (&agent.shared, agent.shared.settings());
    let set = |scope, list, rule, present| {
        settings.paths.set_rule(scope, list, rule, present).map_err(|error| error.to_string())
    };
    match arguments.split_once(' ').map(|(verb, rule)| (verb, rule.trim())) {
        None if arguments.is_empty() => {}
        Some((list, rule)) if LISTS.contains(&list) => {
            Rule::parse(rule, &settings.paths)?;
            set(Scope::User, list, rule, true)?;
        }
        Some(("remove", rule)) => {
            settings
                .paths
                .scopes()
                .try_for_each(|scope| LISTS.iter().try_for_each(|list| set(scope, list, rule, false)))?;
            crate::shared::lock(&shared.config).granted.retain(|granted| granted != rule);
        }
        _ => {
            return Err(
                "usage: /permissions allow|ask|deny|remove RULE, such as /permissions allow Bash(git status)".into()
            );
        }
    }
    shared.reload()?;
    Ok(Action::Say(reports::permissions(shared)))
}

fn trust(agent: &mut Agent, answer: &str) -> Result<Action, String> {
    let settings = agent.shared.settings();
    let report = match answer {
        "" => Ok(format!(
            "{} is {:?}. Change that with /trust yes or /trust no.",
            settings.paths.project.display(),
            settings.trust
        )),
        "yes" => settings.trust_folder(),
        "no" => settings.paths.distrust_folder(),
        _ => return Err("usage: /trust yes, or /trust no".into()),
    };
    let report = report.map_err(|error| error.to_string())?;
    agent.shared.reload()?;
    Ok(Action::Say(report))
}

fn import_config(agent: &mut Agent, arguments: &str) -> Result<Action, String> {
    let (mut host, mut scope, mut dry_run) = ("all", Scope::User, false);
    let mut words = arguments.split([' ', '=']).filter(|word| !word.is_empty());
    while let Some(word) = words.next() {
        match word {
            "--scope" | "-s" => scope = words.next().unwrap_or_default().parse()?,
            "--dry-run" => dry_run = true,
            _ => host = word,
        }
    }
    let settings = agent.shared.settings();
    let report =
        import::import(&settings.paths, &settings.env, host, scope, dry_run).map_err(|error| error.to_string())?;
    if agent.shared.options.long_lived {
        agent.shared.reload()?;
    }
    Ok(Action::Say(report.to_string()))
}

fn export(agent: &mut Agent, name: &str) -> Result<Action, String> {
    let settings = agent.shared.settings();
    // In Qwen Code, this word picks the format.
    let name = if ["", "md"].contains(&name) {
        format!("qwen-{}.md", jiff::Zoned::now().strftime("%Y%m%d-%H%M%S"))
    } else {
        name.into()
    };
    let path = settings.paths.cwd.join(file::expand_home(&name, &settings.paths.home));
    if path.exists() {
        return Err(format!("{name} exists\nhint: give another name"));
    }
    let text = compact::transcript(agent.history.messages(), usize::MAX);
    let written = file::write_atomic(&path, agent.shared.mask().mask(&text).as_bytes(), Visibility::Owner);
    written.map_err(|error| format!("cannot write {name}: {error}"))?;
    Ok(Action::Say(format!("Saved the conversation in {name}")))
}
