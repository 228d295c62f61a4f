//! What passes between the agent and a front end. All text in here is foreign: make it printable to show it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use qwen_llm::{Part, Reply, Usage};
use qwen_settings::{Mode, Scope};
use qwen_tools::{Display, FileChange, ToolKind};
use serde_json::Value;
use tokio::sync::oneshot;

#[derive(Clone, Debug, Default)]
pub struct Input {
    /// What the user typed. Slash commands and `@` mentions are expanded only here.
    pub text: String,
    /// Goes in front of the text as it is, like piped input.
    pub preface: Option<String>,
    pub attachments: Vec<Part>,
    /// The text is the user's own shell command. It runs unasked, and the model sees it with the next prompt.
    pub shell: bool,
}

impl<T: Into<String>> From<T> for Input {
    fn from(text: T) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

#[derive(Debug)]
pub enum Event {
    /// The agent has taken up an input. Exactly one [`Event::TurnEnded`] follows.
    TurnStarted,
    /// The text of that input, or of one that has joined the running turn. Unless the session is interactive,
    /// discovery has settled by now.
    User(String),
    /// A piece of the reply that the model is writing.
    Stream(qwen_llm::Event),
    /// The whole of that reply, and how long it took. A replayed one has had no pieces.
    Reply(Reply, Duration),
    /// Exactly one [`Event::ToolFinished`] follows, even after an interrupt.
    ToolStarted(Arc<ToolUse>),
    ToolProgress {
        id: String,
        progress: Progress,
    },
    ToolFinished(ToolOutcome),
    Ask(Question),
    /// What a slash command prints, as plain text.
    Output(String),
    /// Something that the user should know.
    Notice(String),
    /// What the agent is busy with, until the next event.
    Activity(String),
    /// The conversation was cleared, or swapped for one whose replay follows.
    Reset,
    /// With the value that `Options::output_schema` asked for.
    TurnEnded(Result<Option<Value>, Stop>),
}

/// Why a turn ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error("interrupted")]
    Interrupted,
    #[error("reached the limit of {0} model requests\nhint: raise --max-session-turns or `model.maxSessionTurns`")]
    RequestLimit(u64),
    #[error("reached the limit of {0} tool calls\nhint: raise --max-tool-calls")]
    CallLimit(u64),
    #[error("reached the time limit of {0:?}\nhint: raise --max-wall-time")]
    TimeLimit(Duration),
    #[error(transparent)]
    Model(#[from] qwen_llm::Error),
    #[error("{0}")]
    Failed(String),
}

impl Stop {
    pub(crate) fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolUse {
    pub id: String,
    /// The call of the program that made this call.
    pub parent: Option<String>,
    /// The real tool's name, also where the model went through `tool_call`.
    pub name: String,
    pub arguments: Value,
    pub kind: ToolKind,
    /// One line that says what it works on.
    pub title: String,
    pub path: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub enum Progress {
    /// More of a command's output.
    Output(String),
    Mcp(qwen_mcp_host::Progress),
}

#[derive(Clone, Debug)]
pub struct ToolOutcome {
    pub call: Arc<ToolUse>,
    pub status: ToolStatus,
    /// What the model is given.
    pub parts: Vec<Part>,
    pub display: Option<Display>,
}

impl ToolOutcome {
    pub fn text(&self) -> String {
        self.parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolStatus {
    Done,
    Failed,
    Denied,
    Interrupted,
}

/// Something that only a person can answer. Dropping it declines, and its `reply` closes if it is withdrawn.
#[derive(Debug)]
pub enum Question {
    Approval(Approval),
    Sampling(Sampling),
    /// A form, a page to visit or a login. Only an interactive session gets these.
    Server(qwen_mcp_host::Ask),
}

#[derive(Debug)]
pub struct Approval {
    pub call: Arc<ToolUse>,
    pub change: Option<FileChange>,
    /// Why this asks, where that is not plain.
    pub reason: Option<String>,
    /// What [`Decision::Always`] would allow. If there are none, do not offer it.
    pub rules: Vec<String>,
    pub reply: oneshot::Sender<Decision>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Once,
    /// Once, with these arguments in place of the model's.
    OnceWith(Value),
    Always(Scope),
    /// With words for the model, which may be empty.
    Deny(String),
}

/// A server wants the user's model to answer these messages.
#[derive(Debug)]
pub struct Sampling {
    pub server: String,
    pub text: String,
    pub reply: oneshot::Sender<bool>,
}

/// What a status line shows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub id: String,
    /// `None` until a model is configured.
    pub model: Option<String>,
    pub mode: Mode,
    pub context_used: u64,
    pub context_window: u64,
    /// The sums for this run.
    pub usage: Usage,
    pub requests: u64,
    pub tool_calls: u64,
    /// Counts the times that the settings were read again.
    pub reloads: u64,
}
