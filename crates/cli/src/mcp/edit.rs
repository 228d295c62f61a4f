//! The `qwen mcp` commands that read or change files, and start no server.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use qwen_settings::{Approval, Invocation, Paths, Scope, Settings, Trust, import};
use serde_json::{Map, Value, json};

use crate::output::{say, tell, warn};

#[derive(Subcommand)]
pub enum Command {
    /// Add a server
    #[command(override_usage = "qwen mcp add [OPTIONS] <NAME> <COMMAND|URL> [ARGS]...")]
    Add(Box<Add>),
    /// Add a server from a JSON snippet, as READMEs give it
    AddJson {
        name: String,
        json: String,
        #[arg(short, long, default_value = "user", value_name = "user|project")]
        scope: Scope,
    },
    /// Copy servers from other MCP hosts
    Import {
        #[arg(default_value = "all", value_parser = ["all"].into_iter().chain(import::HOSTS).collect::<Vec<_>>())]
        host: String,
        #[arg(short, long, default_value = "user", value_name = "user|project")]
        scope: Scope,
        /// Only say what would be copied
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove a server
    Remove {
        name: String,
        /// Needed only if both scopes have the name
        #[arg(short, long, value_name = "user|project")]
        scope: Option<Scope>,
    },
    /// Show a server's entry and where it comes from
    Get {
        name: String,
        #[arg(long)]
        json: bool,
    },
    /// Let a disabled server start again
    Enable { name: String },
    /// Keep a server from starting
    Disable { name: String },
    /// Let a project's server start
    Approve(Decision),
    /// Keep a project's server from starting, and stop asking
    Reject(Decision),
}

#[derive(Args)]
#[group(required = true)]
pub struct Decision {
    #[arg(conflicts_with = "all")]
    name: Option<String>,
    /// Every server of this project
    #[arg(short, long)]
    all: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Transport {
    Stdio,
    Sse,
    Http,
}

#[derive(Args)]
pub struct Add {
    name: String,
    /// The server's URL, or its command. All that follows a command is passed to it unchanged
    #[arg(value_name = "COMMAND|URL", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<String>,
    #[arg(short, long, default_value = "user", value_name = "user|project")]
    scope: Scope,
    /// By default http for a URL, else stdio
    #[arg(short, long)]
    transport: Option<Transport>,
    /// A variable for the command; a bare NAME passes yours on
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// A header for each request
    #[arg(short = 'H', long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Milliseconds that each call may take
    #[arg(long, value_name = "MS")]
    timeout: Option<u64>,
    /// Run its tools without asking
    #[arg(long)]
    trust: bool,
    /// A note for people
    #[arg(long)]
    description: Option<String>,
    /// The only tools to offer
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    include_tools: Vec<String>,
    /// Tools never to offer
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    exclude_tools: Vec<String>,
    #[arg(long, value_name = "ID", help_heading = "OAuth")]
    oauth_client_id: Option<String>,
    #[arg(long, value_name = "SECRET", help_heading = "OAuth", allow_hyphen_values = true)]
    oauth_client_secret: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    oauth_client_metadata_url: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    oauth_redirect_uri: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    oauth_authorization_url: Option<String>,
    #[arg(long, value_name = "URL", help_heading = "OAuth")]
    oauth_token_url: Option<String>,
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "OAuth")]
    oauth_scopes: Vec<String>,
}

pub fn run(command: Command, invocation: Invocation) -> anyhow::Result<ExitCode> {
    let paths = Paths::new(&invocation.env, &invocation.cwd)?;
    match command {
        Command::Add(add) => store(&paths, add.scope, &add.name, add.entry()?)?,
        Command::AddJson { name, json, scope } => store(&paths, scope, &name, import::entry_in_snippet(&name, &json)?)?,
        Command::Import { host, scope, dry_run } => {
            let report = import::import(&paths, &invocation.env, &host, scope, dry_run)?;
            say(&report)?;
            return Ok(ExitCode::from(u8::from(!report.failures.is_empty())));
        }
        Command::Remove { name, scope } => {
            let file = paths.remove_server(scope, &name)?;
            say(format_args!("Removed MCP server \"{name}\" from {}", paths.short(&file)))?;
        }
        Command::Get { name, json } => show(&crate::load_settings(invocation)?, &name, json)?,
        Command::Enable { name } => {
            Settings::load(invocation)?.enable_server(&name, true)?;
            say(format_args!("Enabled MCP server \"{name}\""))?;
        }
        Command::Disable { name } => {
            Settings::load(invocation)?.enable_server(&name, false)?;
            say(format_args!("Disabled MCP server \"{name}\""))?;
        }
        Command::Approve(which) => decide(&Settings::load(invocation)?, which, Approval::Approved)?,
        Command::Reject(which) => decide(&Settings::load(invocation)?, which, Approval::Rejected)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn store(paths: &Paths, scope: Scope, name: &str, entry: Value) -> anyhow::Result<()> {
    let (parsed, warnings) = qwen_settings::check_server(name, &entry)?;
    let verb = if paths.add_server(scope, name, entry)? { "Replaced" } else { "Added" };
    warnings.iter().for_each(warn);
    let file = paths.short(&paths.settings_file(scope)?);
    Ok(say(format_args!("{verb} MCP server \"{name}\" ({}) in the {scope} settings, {file}", parsed.transport()))?)
}

fn show(settings: &Settings, name: &str, as_json: bool) -> anyhow::Result<()> {
    let definition = settings.definition(name)?;
    let config = settings.servers().into_iter().find(|config| config.name == name).context("the server is gone")?;
    let (blocked, notes) =
        config.launch.map_or_else(|blocked| (Some(blocked.reason), Vec::new()), |launch| (None, launch.notes));
    let (source, entry) = (config.source, definition.shown_entry());
    if as_json {
        let file = config.file.map(|file| file.display().to_string());
        let fields =
            json!({"name": name, "source": source, "file": file, "blocked": blocked, "notes": notes, "entry": entry});
        return Ok(say(format_args!("{fields:#}"))?);
    }
    let file = config.file.map(|file| format!(" ({})", settings.paths.short(&file))).unwrap_or_default();
    say(format_args!("{name}\nSource: {source}{file}"))?;
    blocked.iter().try_for_each(|reason| say(format_args!("Not started: {reason}")))?;
    notes.iter().try_for_each(|note| say(format_args!("Note: {note}")))?;
    Ok(say(format_args!("{entry:#}"))?)
}

fn decide(settings: &Settings, which: Decision, approval: Approval) -> anyhow::Result<()> {
    let chosen: Vec<_> =
        settings.project_servers().filter(|server| which.all || Some(&server.name) == which.name.as_ref()).collect();
    if let (Some(name), []) = (&which.name, chosen.as_slice()) {
        let source = settings.definition(name)?.source;
        bail!(
            "\"{name}\" comes from the {source} settings and needs no approval\nhint: `qwen mcp disable` turns it off"
        );
    }
    ensure!(
        settings.trust != Trust::Distrusted || approval == Approval::Rejected,
        "this folder is distrusted, so its servers never start\nhint: run `qwen trust` first"
    );
    if chosen.is_empty() {
        say("This project has no MCP servers")?;
    }
    for server in chosen {
        settings.decide_server(server, approval)?;
        say(format_args!("{approval:?} {}: {}", server.name, server.target()))?;
    }
    Ok(())
}

impl Add {
    fn transport(&self) -> Transport {
        self.transport.unwrap_or(if is_url(&self.words[0]) { Transport::Http } else { Transport::Stdio })
    }

    /// Sorts out what follows the command or URL, given all the words of the command line.
    ///
    /// After a URL stand our own options, so this returns a line with those in front, to be parsed again.
    pub fn settle_trailing_words(&mut self, mut line: Vec<OsString>) -> Option<Vec<OsString>> {
        let start = line.len() - self.words.len();
        if self.transport() != Transport::Stdio && self.words.len() > 1 {
            line[start..].rotate_left(1);
            return Some(line);
        }
        if self.words.get(1).is_some_and(|word| word == "--") && line[start - 1] != "--" {
            self.words.remove(1);
        }
        None
    }

    fn entry(&self) -> anyhow::Result<Value> {
        let (target, args) = (&self.words[0], &self.words[1..]);
        ensure!(
            !target.starts_with('-'),
            "`{target}` is not an option of `qwen mcp add`\nhint: see `qwen mcp add --help`"
        );
        let mut oauth = present(json!({
            "clientId": self.oauth_client_id,
            "clientSecret": self.oauth_client_secret,
            "clientMetadataUrl": self.oauth_client_metadata_url,
            "redirectUri": self.oauth_redirect_uri,
            "authorizationUrl": self.oauth_authorization_url,
            "tokenUrl": self.oauth_token_url,
            "scopes": trimmed(&self.oauth_scopes),
        }));
        let mut entry = Map::new();
        if self.transport() == Transport::Stdio {
            ensure!(
                oauth.is_empty(),
                "the --oauth-* options do not apply to a stdio server\nhint: pass its key with -e"
            );
            ensure!(!is_url(target), "a stdio server needs a command, not a URL\nhint: use --transport http or sse");
            entry.extend([("command".into(), json!(target)), ("args".into(), json!(args))]);
            entry.extend(present(json!({"env": pairs(&self.env, variable)?})));
            self.hint_at_misplaced_option(args);
            if !self.header.is_empty() {
                warn("--header is left out, because a stdio server has no headers");
            }
        } else {
            ensure!(
                args.is_empty(),
                "a remote server takes one URL and no arguments\nhint: separate the items of a list with commas"
            );
            let valid = (is_url(target) && url::Url::parse(target).is_ok()) || target.contains('$');
            ensure!(
                valid,
                "the server's address is not a URL\nhint: write it in full, such as https://example.com/mcp"
            );
            entry.insert(if self.transport() == Transport::Http { "httpUrl" } else { "url" }.into(), json!(target));
            entry.extend(present(json!({"headers": pairs(&self.header, header)?})));
            if !self.env.is_empty() {
                warn("--env is left out, because a remote server has no environment; use --header");
            }
        }
        if !oauth.is_empty() {
            oauth.shift_insert(0, "enabled".into(), true.into());
        }
        entry.extend(present(json!({
            "timeout": self.timeout,
            "trust": self.trust.then_some(true),
            "description": self.description,
            "includeTools": trimmed(&self.include_tools),
            "excludeTools": trimmed(&self.exclude_tools),
            "oauth": oauth,
        })));
        Ok(entry.into())
    }

    fn hint_at_misplaced_option(&self, args: &[String]) {
        let ours = Self::augment_args(clap::Command::new(""));
        let names = args.iter().filter_map(|word| word.strip_prefix("--")?.split('=').next());
        if let Some(name) =
            names.into_iter().find(|name| ours.get_arguments().any(|option| option.get_long() == Some(name)))
        {
            tell(
                "hint",
                format_args!(
                    "--{name} follows the command, so it goes to the server; if it is meant for qwen, put it before the command"
                ),
            );
        }
    }
}

fn is_url(word: &str) -> bool {
    word.split_once("://").is_some_and(|(scheme, _)| ["http", "https"].contains(&scheme.to_ascii_lowercase().as_str()))
}

/// The fields of `object` that say something.
fn present(object: Value) -> Map<String, Value> {
    let Value::Object(mut fields) = object else { return Map::new() };
    fields.retain(|_, value| !value.is_null() && *value != json!([]) && *value != json!({}));
    fields
}

fn trimmed(items: &[String]) -> Vec<&str> {
    items.iter().map(|item| item.trim()).filter(|item| !item.is_empty()).collect()
}

fn pairs(items: &[String], split: fn(&str) -> anyhow::Result<(&str, String)>) -> anyhow::Result<Map<String, Value>> {
    items.iter().map(|item| split(item).map(|(name, value)| (name.to_owned(), value.into()))).collect()
}

fn variable(text: &str) -> anyhow::Result<(&str, String)> {
    let (name, value) =
        text.split_once('=').map_or_else(|| (text, format!("${{{text}}}")), |(name, value)| (name, value.into()));
    let valid = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    ensure!(valid, "a value of --env does not start with a variable's name\nhint: write -e NAME=VALUE");
    if value.is_empty() {
        warn(format_args!(
            "{name} is stored empty; to have a variable read at each start, quote it: -e '{name}=$VARIABLE'"
        ));
    }
    Ok((name, value))
}

fn header(text: &str) -> anyhow::Result<(&str, String)> {
    let valid = |(name, _): &(&str, &str)| {
        !name.trim().is_empty() && !name.trim().contains([' ', '=']) && !text.contains(['\r', '\n'])
    };
    let pair = text.split_once(':').filter(valid);
    let (name, value) =
        pair.context("a value of --header is not a header\nhint: write -H \"Name: value\", in quotes")?;
    Ok((name.trim(), value.trim().into()))
}
