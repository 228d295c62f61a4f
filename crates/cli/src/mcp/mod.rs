//! `qwen mcp`: servers from the shell, with no model.

mod browse;
mod doctor;
pub mod edit;
mod invoke;
mod logs;
mod person;
mod status;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, Subcommand};
use qwen_mcp_host::{Abilities, Host, HostOptions};
use qwen_platform::text::{Secrets, printable};
use qwen_settings::{Invocation, Settings};
use serde_json::{Map, Value};

use self::person::Person;
use crate::output::say;

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Edit(edit::Command),
    #[command(flatten)]
    Use(Use),
}

/// The commands that need the host.
#[derive(Subcommand)]
pub enum Use {
    /// Show each server and whether it connects
    List {
        #[arg(long)]
        json: bool,
    },
    /// Connect afresh, and fail if that fails
    Reconnect {
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        name: Option<String>,
        /// Every server that may start
        #[arg(short, long)]
        all: bool,
    },
    /// Find out what is wrong with a server, and how to fix it
    Doctor {
        name: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Show a server's stderr, log messages and events
    Logs {
        name: String,
        /// Keep showing new lines
        #[arg(short, long)]
        follow: bool,
    },
    /// Log in to a remote server
    Login { name: String },
    /// Forget the login of a remote server
    Logout { name: String },
    /// List tools
    Tools {
        #[command(flatten)]
        listing: Listing,
        /// Only the best matches for these words, as the model's tool_search finds them
        #[arg(long, value_name = "QUERY")]
        search: Option<String>,
    },
    /// List prompts
    Prompts(Listing),
    /// List resources and resource templates
    Resources(Listing),
    /// Print a resource
    Read {
        server: String,
        uri: String,
        #[command(flatten)]
        request: Request,
    },
    /// Print a prompt's messages
    Prompt {
        server: String,
        name: String,
        /// Values in order, NAME=VALUE or --NAME=VALUE
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
        #[command(flatten)]
        request: Request,
    },
    /// Call a tool
    Call {
        server: String,
        tool: String,
        /// A JSON object, `-` to read one from stdin, or pairs that are typed by the tool's schema
        #[arg(value_name = "JSON|KEY=VALUE")]
        args: Vec<String>,
        #[command(flatten)]
        request: Request,
    },
}

#[derive(Args)]
pub struct Listing {
    /// By default, all of them
    server: Option<String>,
    #[arg(long)]
    json: bool,
    /// Log in if need be, even with no terminal
    #[arg(long)]
    login: bool,
}

#[derive(Args)]
pub struct Request {
    #[arg(long)]
    json: bool,
    /// Log in if need be, even with no terminal
    #[arg(long)]
    login: bool,
    /// Accept each form that the server shows, with this object laid over its defaults
    #[arg(long, value_name = "JSON", value_parser = object)]
    answer: Option<Map<String, Value>>,
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("it must be a JSON object ({error})"))
}

pub fn run(command: Command, invocation: Invocation) -> anyhow::Result<ExitCode> {
    match command {
        Command::Edit(command) => edit::run(command, invocation),
        Command::Use(command) => crate::block_on(serve(command, invocation)),
    }
}

async fn serve(mut command: Use, invocation: Invocation) -> anyhow::Result<ExitCode> {
    if let Use::Prompt { args, request, .. } = &mut command {
        // All that follows a prompt's first value is taken for more values.
        request.json |= args.pop_if(|last| last == "--json").is_some();
    }
    let settings = crate::load_settings(invocation)?;
    let is_present = io::stdin().is_terminal() && io::stderr().is_terminal();
    let (abilities, answer) = match &command {
        Use::Read { request, .. } | Use::Prompt { request, .. } | Use::Call { request, .. } => {
            let (forms, login) = (is_present || request.answer.is_some(), is_present || request.login);
            (Abilities { forms, urls: is_present, login, sampling: false }, request.answer.clone())
        }
        Use::Tools { listing, .. } | Use::Prompts(listing) | Use::Resources(listing) => (
            Abilities { login: listing.login || (is_present && listing.server.is_some()), ..Abilities::default() },
            None,
        ),
        _ => (Abilities::default(), None),
    };
    let starts_all = match &command {
        Use::Tools { listing, .. } | Use::Prompts(listing) | Use::Resources(listing) => listing.server.is_none(),
        other => matches!(other, Use::List { .. }),
    };
    let (delegate, asks) = tokio::sync::mpsc::channel(16);
    let options =
        HostOptions { abilities, delegate: Some(delegate), on_demand: !starts_all, ..settings.host_options() };
    let ending = qwen_platform::signal::ending()?;
    let host = Host::start(settings.servers(), options);
    let outcome = tokio::select! {
        biased;
        code = ending => Ok(code.into()),
        error = Person::new(answer).attend(asks) => Err(error),
        outcome = dispatch(command, &host, &settings) => outcome,
    };
    host.shutdown().await;
    outcome
}

async fn dispatch(command: Use, host: &Host, settings: &Settings) -> anyhow::Result<ExitCode> {
    let succeeded = match command {
        Use::List { json } => status::list(host, json).await?,
        Use::Reconnect { name, .. } => status::reconnect(host, name.as_deref()).await?,
        Use::Doctor { name, json } => doctor::run(host, settings, name.as_deref(), json).await?,
        Use::Logs { name, follow } => logs::run(host, &name, follow).await?,
        Use::Login { name } => {
            let server = host.login(&name).await?;
            say(format_args!("Logged in to {name}: {}", status::counts(&server))).is_ok()
        }
        Use::Logout { name } => {
            let outcome = if host.logout(&name).await? { "Logged out of" } else { "There was no login for" };
            say(format_args!("{outcome} {name}")).is_ok()
        }
        Use::Tools { listing, search: None } => browse::run(host, settings, &listing, browse::tools).await?,
        Use::Tools { listing, search: Some(query) } => browse::search(host, settings, &listing, &query).await?,
        Use::Prompts(listing) => browse::run(host, settings, &listing, browse::prompts).await?,
        Use::Resources(listing) => browse::run(host, settings, &listing, browse::resources).await?,
        Use::Read { server, uri, request } => {
            settings.check_resource_reads().map_err(anyhow::Error::msg)?;
            invoke::read(host, &server, &uri, request.json).await?
        }
        Use::Prompt { server, name, args, request } => {
            invoke::prompt(host, &server, &name, &args, request.json).await?
        }
        Use::Call { server, tool, args, request } => {
            invoke::call(host, settings.mask(), &server, &tool, &args, request.json).await?
        }
    };
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Writes what a server gave: made safe for a terminal, and unchanged for a program.
fn emit(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { printable(text) } else { text.into() };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

fn emit_json(value: &Value) -> anyhow::Result<()> {
    emit_masked_json(value, &Secrets::default())
}

fn emit_masked_json(value: &Value, secrets: &Secrets) -> anyhow::Result<()> {
    let text = serde_json::to_string_pretty(value).context("cannot write JSON")?;
    Ok(emit(&secrets.mask(&(text + "\n")))?)
}
