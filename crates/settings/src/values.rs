//! The keys of `settings.json` that we act on. Their comments become the published JSON Schema.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use qwen_llm::GenerationConfig;
use qwen_mcp_host::ServerEntry;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

macro_rules! sections {
    ($($(#[$meta:meta])* pub struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, Deserialize, JsonSchema)]
        #[serde(default, rename_all = "camelCase", expecting = "an object")]
        pub struct $name $fields
    )*};
}

sections! {
    /// Settings for qwen-rs. Keys that only Qwen Code knows are left alone.
    pub struct Values {
        /// MCP servers by name.
        #[schemars(with = "BTreeMap<String, ServerEntry>")]
        pub(crate) mcp_servers: Map<String, Value>,
        pub mcp: Mcp,
        pub model: Model,
        /// Models by the API that serves them, or by an id from `providerProtocol`.
        #[schemars(with = "BTreeMap<String, Vec<Provider>>")]
        pub(crate) model_providers: Map<String, Value>,
        /// The API behind each custom key of `modelProviders`.
        pub(crate) provider_protocol: BTreeMap<String, String>,
        pub(crate) security: Security,
        /// Variables, below those of the real environment and of `.env` files.
        #[schemars(with = "BTreeMap<String, String>")]
        pub(crate) env: Map<String, Value>,
        pub permissions: Permissions,
        pub tools: Tools,
        pub context: Context,
        pub general: General,
        pub slash_commands: SlashCommands,
        /// A proxy for all traffic but loopback's, above the proxy variables.
        pub(crate) proxy: Option<String>,
        /// A PEM file with certificate authorities to trust besides the system's.
        pub(crate) extra_ca_certs: Option<String>,
    }

    pub struct Mcp {
        /// If set, only servers whose names match start. `*` and `?` are wildcards.
        pub allowed: Option<Vec<String>>,
        /// Servers that never start. It wins over `allowed`.
        pub excluded: Vec<String>,
        /// Starts each server on first use, unless its entry says otherwise.
        pub lazy: bool,
        /// The command line of one more stdio server, named `mcp`.
        pub server_command: Option<String>,
        /// Ends a call that reports no progress for this many milliseconds.
        pub tool_idle_timeout_ms: Option<u64>,
    }

    pub struct Model {
        pub name: Option<String>,
        /// Applies to a model that has no entry in `modelProviders`.
        pub(crate) generation_config: GenerationConfig,
        /// The most model requests in one session. Below 1 there is no limit.
        pub max_session_turns: Option<i64>,
    }

    pub struct Provider {
        /// The model's name in requests, and for `--model`.
        pub id: String,
        /// The name to show.
        pub name: Option<String>,
        /// The variable that holds the key.
        pub env_key: Option<String>,
        pub base_url: Option<String>,
        /// `chat-completions` or `responses`.
        pub wire_api: Option<String>,
        pub generation_config: GenerationConfig,
    }

    pub struct Security {
        pub auth: Auth,
        pub folder_trust: FolderTrust,
    }

    pub struct Auth {
        /// `openai`, `openai-responses`, `anthropic` or `gemini`.
        pub selected_type: Option<String>,
        pub api_key: Option<String>,
        pub base_url: Option<String>,
    }

    pub struct FolderTrust {
        /// `true` distrusts undecided folders and `false` trusts them. A project cannot set it.
        pub enabled: Option<bool>,
    }

    /// Rules such as `mcp__server__tool`, `Bash(git *)` or `Edit(src/**)`. Deny beats ask, and ask beats allow.
    pub struct Permissions {
        pub allow: Vec<String>,
        pub ask: Vec<String>,
        pub deny: Vec<String>,
    }

    pub struct Tools {
        pub approval_mode: Option<Mode>,
        /// More rules for `permissions.allow`.
        pub allowed: Vec<String>,
        /// More rules for `permissions.deny`.
        pub exclude: Vec<String>,
        /// Tools to take away.
        pub disabled: Vec<String>,
        /// If set, the only built-in tools to offer.
        pub core: Option<Vec<String>>,
        /// MCP tools that are declared even while the others are deferred.
        pub visible: Vec<String>,
        pub tool_search: ToolSearch,
    }

    pub struct ToolSearch {
        /// `false` declares every MCP tool, however many there are.
        pub enabled: Option<bool>,
        /// The percentage of the model's window that MCP definitions may fill before they are deferred.
        pub threshold: Option<f64>,
    }

    pub struct Context {
        /// The name or names of context files, in place of `QWEN.md` and `AGENTS.md`.
        pub file_name: Option<Names>,
        /// More folders that belong to the workspace.
        pub include_directories: Vec<String>,
    }

    pub struct General {
        /// `false` saves no conversation.
        pub chat_recording: Option<bool>,
    }

    pub struct SlashCommands {
        /// Commands to take away.
        pub disabled: Vec<String>,
    }
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a name or a list of names")]
pub enum Names {
    One(String),
    Many(Vec<String>),
}

impl Names {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
        }
    }
}

impl Values {
    pub fn json_schema() -> Value {
        schemars::schema_for!(Self).into()
    }
}

/// What may run without asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Only reading; nothing is changed.
    Plan,
    /// Reading inside the workspace; all else asks.
    #[default]
    #[serde(alias = "auto")]
    Default,
    /// Edits inside the workspace too.
    #[serde(alias = "auto_edit", alias = "autoedit")]
    AutoEdit,
    /// All that no rule forbids.
    Yolo,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Plan, Self::Default, Self::AutoEdit, Self::Yolo];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Default => "default",
            Self::AutoEdit => "auto-edit",
            Self::Yolo => "yolo",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Plan => "Read and plan; change nothing",
            Self::Default => "Ask before edits, commands and MCP calls",
            Self::AutoEdit => "Edit files in the workspace without asking",
            Self::Yolo => "Run everything without asking",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::deserialize(Value::from(name))
            .map_err(|_| format!("there is no approval mode `{name}`; use plan, default, auto-edit or yolo"))
    }
}
