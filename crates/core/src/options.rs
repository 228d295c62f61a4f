//! What a run asks of the agent, above the settings.

use std::sync::Arc;
use std::time::Duration;

use qwen_llm::ModelConfig;
use qwen_settings::Mode;
use serde_json::Value;

#[derive(Clone, Default)]
pub struct Options {
    /// Whether a person is there to fill in forms, log in and approve sampling.
    pub interactive: bool,
    /// Whether the session outlives one prompt, and so follows changes to the settings.
    pub long_lived: bool,
    /// The name and description of each command that the interface runs itself. In any front end, no prompt takes these.
    pub interface_commands: &'static [(&'static str, &'static str)],
    /// Stands above the configured model, as for `--local`.
    pub model: Option<ModelConfig>,
    pub system_prompt: Option<String>,
    pub append_system_prompt: Option<String>,

    pub mode: Option<Mode>,
    /// Rules, several to an item if commas separate them.
    pub allowed_tools: Vec<String>,
    pub exclude_tools: Vec<String>,
    pub core_tools: Option<Vec<String>>,
    pub include_directories: Vec<String>,
    pub disabled_commands: Vec<String>,
    /// Reads and writes text files in place of the disk.
    pub editor_files: Option<Arc<dyn qwen_tools::EditorFiles>>,

    pub resume: Option<Resume>,
    /// Goes on in a copy of the resumed conversation.
    pub fork: bool,
    /// The id of a new conversation or of a copy.
    pub session_id: Option<String>,
    pub record: Option<bool>,

    /// Limits for the whole session. One below zero is none.
    pub max_requests: Option<i64>,
    pub max_tool_calls: Option<i64>,
    pub max_wall_time: Option<Duration>,
    /// Each turn must end in a value that fits this JSON Schema.
    pub output_schema: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resume {
    /// The folder's latest conversation, or a new one if it has none.
    Latest,
    Id(String),
}
