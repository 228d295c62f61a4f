//! The command line.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand, ValueEnum};
use qwen_platform::Env;
use qwen_settings::{Invocation, Mode, ModelFlags};

use crate::{mcp, output};

/// A terminal coding agent and MCP host.
///
/// With no prompt it opens the interface. With one, or with piped input, it answers and exits.
#[derive(Parser)]
#[command(name = "qwen", version, disable_version_flag = true, args_override_self = true, max_term_width = 110)]
#[command(disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub agent: AgentArgs,
    #[command(flatten)]
    pub common: CommonArgs,
    /// Print the version
    #[arg(short, long, short_alias = 'V', action = ArgAction::Version)]
    version: (),
}

#[derive(Subcommand)]
pub enum Command {
    /// Add, inspect and call MCP servers
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// Trust this folder: apply its settings and approve its servers
    Trust {
        /// Distrust it instead
        #[arg(long)]
        revoke: bool,
    },
    /// Print shell completions, the man page or the settings schema
    Generate { what: Generated },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Generated {
    Bash,
    Zsh,
    Fish,
    Powershell,
    Man,
    Schema,
}

#[derive(Args)]
#[command(next_help_heading = "Settings")]
pub struct CommonArgs {
    /// Trust this folder and approve its servers, for this run only
    #[arg(long, global = true)]
    trust_folder: bool,
    /// More MCP servers, as JSON or a JSON file
    #[arg(long, global = true, value_name = "JSON|FILE")]
    mcp_config: Vec<String>,
    /// Start only these MCP servers
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',', num_args = 1..)]
    allowed_mcp_server_names: Option<Vec<String>>,
    /// A proxy for all traffic but loopback's
    #[arg(long, global = true, value_name = "URL")]
    proxy: Option<String>,
    /// Add MCP wire traffic to the servers' logs
    #[arg(short, long, global = true)]
    debug: bool,
}

#[derive(Args)]
pub struct AgentArgs {
    /// The prompt
    #[arg(value_name = "PROMPT", conflicts_with_all = ["prompt", "prompt_interactive"])]
    pub words: Vec<String>,
    /// The prompt; piped input goes in front of it
    #[arg(short, long, allow_hyphen_values = true, conflicts_with = "prompt_interactive")]
    pub prompt: Option<String>,
    /// Open the interface and send this prompt
    #[arg(short = 'i', long, value_name = "PROMPT", allow_hyphen_values = true)]
    pub prompt_interactive: Option<String>,

    /// The model's name
    #[arg(short, long, help_heading = "Model")]
    model: Option<String>,
    /// The model's API
    #[arg(long, help_heading = "Model", value_name = "openai|openai-responses|anthropic|gemini")]
    auth_type: Option<String>,
    /// The model's key
    #[arg(long, help_heading = "Model", value_name = "KEY")]
    openai_api_key: Option<String>,
    /// The model's address
    #[arg(long, help_heading = "Model", value_name = "URL")]
    openai_base_url: Option<String>,
    /// Run a model on this machine with llama-server
    #[arg(long, help_heading = "Model", value_name = "GGUF|HUB NAME", conflicts_with_all = ["model", "openai_base_url"])]
    pub local: Option<Option<String>>,
    /// Replace the system prompt
    #[arg(long, help_heading = "Model", value_name = "TEXT", allow_hyphen_values = true)]
    pub system_prompt: Option<String>,
    /// Add to the system prompt
    #[arg(long, help_heading = "Model", value_name = "TEXT", allow_hyphen_values = true)]
    pub append_system_prompt: Option<String>,

    /// What may run without asking
    #[arg(long, help_heading = "Permissions", value_name = "plan|default|auto-edit|yolo")]
    pub approval_mode: Option<Mode>,
    /// Run everything without asking
    #[arg(short, long, help_heading = "Permissions", conflicts_with = "approval_mode")]
    pub yolo: bool,
    /// Rules for what runs without asking, such as mcp__server or "Bash(git *)"
    #[arg(long, help_heading = "Permissions", value_name = "RULES", num_args = 1..)]
    pub allowed_tools: Vec<String>,
    /// Rules for what never runs
    #[arg(long, help_heading = "Permissions", value_name = "RULES", num_args = 1..)]
    pub exclude_tools: Vec<String>,
    /// The only built-in tools to offer
    #[arg(long, help_heading = "Permissions", value_name = "TOOLS", num_args = 1..)]
    pub core_tools: Option<Vec<String>>,
    /// More folders that belong to the workspace
    #[arg(long, alias = "add-dir", help_heading = "Permissions", value_name = "FOLDERS", value_delimiter = ',')]
    #[arg(num_args = 1..)]
    pub include_directories: Vec<String>,
    /// Slash commands to take away
    #[arg(long, help_heading = "Permissions", value_name = "NAMES", value_delimiter = ',', num_args = 1..)]
    pub disabled_slash_commands: Vec<String>,

    /// Go on with this folder's latest conversation
    #[arg(short = 'c', long = "continue", help_heading = "Conversations", conflicts_with = "resume")]
    pub continue_latest: bool,
    /// Go on with a saved conversation; with no id, choose one
    #[arg(short, long, help_heading = "Conversations", value_name = "ID")]
    pub resume: Option<Option<String>>,
    /// The id for a new conversation
    #[arg(long, help_heading = "Conversations", value_name = "ID")]
    pub session_id: Option<String>,
    /// Go on in a copy, and leave the saved conversation as it is
    #[arg(long, help_heading = "Conversations")]
    pub fork_session: bool,
    /// Whether to save the conversation
    #[arg(long, help_heading = "Conversations", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub chat_recording: Option<bool>,

    /// How to print the run
    #[arg(short, long, help_heading = "Scripts and editors", value_name = "FORMAT", default_value = "text")]
    pub output_format: OutputFormat,
    /// How to read stdin
    #[arg(long, help_heading = "Scripts and editors", value_name = "FORMAT", default_value = "text")]
    pub input_format: InputFormat,
    /// Add each delta to stream-json
    #[arg(long, help_heading = "Scripts and editors")]
    pub include_partial_messages: bool,
    /// Make the answer JSON that fits this schema
    #[arg(long, help_heading = "Scripts and editors", value_name = "JSON|@FILE")]
    pub json_schema: Option<String>,
    /// Stop with exit code 53 after this many model requests
    #[arg(long, help_heading = "Scripts and editors", value_name = "N", allow_negative_numbers = true)]
    pub max_session_turns: Option<i64>,
    /// Stop with exit code 55 after this many tool calls
    #[arg(long, help_heading = "Scripts and editors", value_name = "N", allow_negative_numbers = true)]
    pub max_tool_calls: Option<i64>,
    /// Stop with exit code 55 after this long, such as 90, 30s, 5m or 1.5h
    #[arg(long, help_heading = "Scripts and editors", value_name = "TIME", value_parser = duration)]
    pub max_wall_time: Option<Duration>,
    /// Serve an editor over the Agent Client Protocol
    #[arg(long, alias = "experimental-acp", help_heading = "Scripts and editors")]
    pub acp: bool,

    /// The SDK names itself with this.
    #[arg(long, hide = true)]
    channel: Option<String>,
    #[command(flatten)]
    lacking: Lacking,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    Text,
    Json,
    StreamJson,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum InputFormat {
    Text,
    StreamJson,
}

/// Qwen Code's flags that we lack, as its usage spells them, each with a hint. Those with none are only passed over.
const LACKING: &[(&str, Option<&str>)] = &[
    ("-s --sandbox VALUE", Some("run qwen inside a container instead")),
    ("-e --extensions VALUE", Some("add an extension's servers with `qwen mcp add`")),
    ("-l --list-extensions", Some("`qwen mcp list` lists the servers")),
    ("--fallback-model VALUE", Some("leave it out; failed requests are retried on the same model")),
    ("--max-subagent-depth VALUE", Some("leave it out; there are no subagents")),
    ("--insecure", Some("name the server's certificate authority in NODE_EXTRA_CA_CERTS")),
    ("--safe-mode", Some("point QWEN_HOME at an empty folder to run with no settings")),
    ("--bare", Some("point QWEN_HOME at an empty folder to run with no settings")),
    ("--worktree VALUE", Some("run `git worktree add`, and start qwen there")),
    ("--json-fd VALUE", Some("use --output-format stream-json")),
    ("--json-file VALUE", Some("use --output-format stream-json")),
    ("--input-file VALUE", Some("use --input-format stream-json")),
    ("--experimental-lsp", None),
    ("--no-sandbox", None),
    ("--no-telemetry", None),
    ("--openai-logging", None),
    ("--openai-logging-dir VALUE", None),
    ("--output-style VALUE", None),
    ("--restore-ask-user-question", None),
    ("--sandbox-image VALUE", None),
    ("--screen-reader", None),
    ("--telemetry", None),
    ("--telemetry-log-prompts", None),
    ("--telemetry-otlp-endpoint VALUE", None),
    ("--telemetry-otlp-protocol VALUE", None),
    ("--telemetry-outfile VALUE", None),
    ("--telemetry-target VALUE", None),
];

/// Qwen Code's commands that we lack, which must not pass for prompts.
const LACKING_COMMANDS: &[&str] =
    &["auth", "board", "channel", "extensions", "hooks", "review", "sandbox", "serve", "sessions", "update"];

/// Those of [`LACKING`] that were turned on.
struct Lacking(Vec<(&'static str, Option<&'static str>)>);

fn long_name(usage: &str) -> &str {
    usage.split(' ').find_map(|word| word.strip_prefix("--")).unwrap_or(usage)
}

impl Args for Lacking {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(LACKING.iter().map(|(usage, _)| {
            let flag = Arg::new(long_name(usage)).long(long_name(usage)).hide(true).action(ArgAction::Append);
            let flag = flag.short(usage.chars().nth(1).filter(|&letter| letter != '-'));
            flag.num_args(0..=1).require_equals(!usage.ends_with("VALUE")).default_missing_value("true")
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Lacking {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_on =
            |name| matches.get_many::<String>(name).into_iter().flatten().any(|on| on != "false" && on != "none");
        Ok(Self(
            LACKING.iter().map(|&(usage, hint)| (long_name(usage), hint)).filter(|&(name, _)| is_on(name)).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl AgentArgs {
    pub fn refuse_what_we_lack(&self) -> anyhow::Result<()> {
        if let Some(word) = self.words.first().filter(|word| LACKING_COMMANDS.contains(&word.as_str())) {
            anyhow::bail!("qwen-rs does not have the command `{word}`\nhint: if this is a prompt, pass it with -p");
        }
        for (name, hint) in &self.lacking.0 {
            match hint {
                Some(hint) => anyhow::bail!("qwen-rs does not have --{name}\nhint: {hint}"),
                None => output::warn(format!("--{name} has no effect in qwen-rs")),
            }
        }
        Ok(())
    }
}

impl Cli {
    pub fn from_words(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let mut cli = Self::try_parse_from(&words)?;
        if let Some(Command::Mcp(mcp::Command::Edit(mcp::edit::Command::Add(add)))) = &mut cli.command
            && let Some(reordered) = add.settle_trailing_words(words)
        {
            let again = Self::try_parse_from(reordered)?;
            // Other words than options leave the line as it was, to be refused.
            if matches!(&again.command, Some(Command::Mcp(mcp::Command::Edit(mcp::edit::Command::Add(add)))) if add.words.len() == 1)
            {
                return Ok(again);
            }
        }
        Ok(cli)
    }

    pub fn invocation(&self, env: Env, cwd: std::path::PathBuf) -> Invocation {
        let Self { common, agent, .. } = self;
        Invocation {
            env,
            cwd,
            trust_folder: common.trust_folder,
            mcp_config: common.mcp_config.clone(),
            allowed_servers: common.allowed_mcp_server_names.clone(),
            client_servers: Default::default(),
            model: ModelFlags {
                auth_type: agent.auth_type.clone(),
                model: agent.model.clone(),
                api_key: agent.openai_api_key.clone(),
                base_url: agent.openai_base_url.clone(),
            },
            proxy: common.proxy.clone(),
            debug: common.debug,
        }
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale =
        [("ms", 0.001), ("", 1.0), ("s", 1.0), ("m", 60.0), ("h", 3600.0)].into_iter().find(|(name, _)| *name == unit);
    let seconds = number.trim().parse::<f64>().ok().zip(scale).map(|(number, (_, scale))| number * scale);
    let seconds = seconds.filter(|seconds| (0.001..1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a time above zero, such as 90, 30s, 5m or 1.5h".into())
}
