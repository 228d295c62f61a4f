//! What the servers offer, as one immutable value.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::{Blocked, ServerConfig, ServerEntry, Transport};

/// Every configured server, in the order of the configuration.
///
/// A server or list that has not changed is the same `Arc` in the next catalog.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    pub servers: Vec<Arc<Server>>,
}

impl Catalog {
    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }
}

/// A server as it is now. Its lists stay while it restarts or is idle, and a call brings it back.
#[derive(Clone, Debug)]
pub struct Server {
    pub config: Arc<ServerConfig>,
    pub status: Status,
    /// The one in use, or else the one that the entry names. A blocked server has none.
    pub transport: Option<Transport>,
    pub protocol_version: Option<String>,
    /// How long it took until the tools were listed.
    pub startup: Option<Duration>,
    /// The steps of the last start that succeeded, and how long each took.
    pub steps: Vec<(&'static str, Duration)>,
    pub instructions: Option<Arc<str>>,
    /// What is amiss without being fatal, starting with the notes of its launch.
    pub warnings: Vec<String>,
    pub tools: Arc<[Tool]>,
    /// The tools that `includeTools` or `excludeTools` keep out.
    pub hidden_tools: Arc<[Tool]>,
    pub prompts: Arc<[Prompt]>,
    pub resources: Arc<[Resource]>,
    /// Their `uri` is an RFC 6570 template.
    pub templates: Arc<[Resource]>,
}

impl Server {
    pub(crate) fn new(config: Arc<ServerConfig>, status: Status) -> Self {
        Self {
            status,
            transport: config.entry().map(ServerEntry::transport),
            protocol_version: None,
            startup: None,
            steps: Vec::new(),
            instructions: None,
            warnings: config.launch.as_ref().map(|launch| launch.notes.clone()).unwrap_or_default(),
            tools: Arc::default(),
            hidden_tools: Arc::default(),
            prompts: Arc::default(),
            resources: Arc::default(),
            templates: Arc::default(),
            config,
        }
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn is_trusted(&self) -> bool {
        self.config.entry().is_some_and(|entry| entry.trust)
    }

    pub fn always_loads_tools(&self) -> bool {
        self.config.entry().is_some_and(|entry| entry.always_load_tools)
    }

    pub fn description(&self) -> Option<&str> {
        self.config.entry()?.description.as_deref()
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    pub fn prompt(&self, name: &str) -> Option<&Prompt> {
        self.prompts.iter().find(|prompt| prompt.name == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    Starting,
    Ready,
    /// Not running until it is used.
    Idle,
    /// It went away, for this reason, and is being brought back.
    Restarting(Failure),
    NeedsLogin(Failure),
    Failed(Failure),
    Blocked(Blocked),
}

impl Status {
    /// Why the server cannot be used and what to do about it, on one line.
    pub fn trouble(&self) -> Option<String> {
        match self {
            Self::Blocked(blocked) => Some(blocked.reason.clone()),
            other => other.failure().map(Failure::to_string),
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Restarting(failure) | Self::NeedsLogin(failure) | Self::Failed(failure) => Some(failure),
            Self::Starting | Self::Ready | Self::Idle | Self::Blocked(_) => None,
        }
    }
}

/// What went wrong. Secrets are masked, but the text may come from the server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Failure {
    pub reason: String,
    /// What to do about it.
    pub hint: Option<String>,
    /// The last lines that the server wrote to stderr.
    pub stderr: Vec<String>,
}

impl Failure {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }

    pub(crate) fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

/// One line: the reason, the most telling line of stderr, and the hint.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        // Node.js ends a crash with its stack and version, so the last line alone often says nothing.
        let names_error = |line: &&String| !line.starts_with(' ') && line.to_lowercase().contains("error");
        if let Some(line) = self.stderr.iter().rfind(names_error).or(self.stderr.last()) {
            write!(f, " (stderr: {})", qwen_platform::text::summary(line, 300))?;
        }
        self.hint.iter().try_for_each(|hint| write!(f, "; {hint}"))
    }
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    pub title: Option<String>,
    /// Empty if there is none.
    pub description: String,
    /// The server's own claim, as is `idempotent`.
    pub read_only: bool,
    pub idempotent: bool,
    /// The definition as the server sent it.
    pub raw: Box<RawValue>,
    /// Its place in the server's list.
    pub(crate) position: usize,
    /// Whether it runs only as a task of revision 2025-11-25.
    pub(crate) needs_task: bool,
    /// Arguments that travel as headers too: the header's name, and the path to the argument.
    pub(crate) mirrored: Vec<(String, Vec<String>)>,
}

impl Tool {
    /// The definition, parsed anew on each call, because thousands of parsed ones would fill memory.
    pub fn definition(&self) -> Value {
        crate::decode::value(&self.raw).unwrap_or_default()
    }

    /// The schema of the arguments. A tool that has none takes an object.
    pub fn input_schema(&self) -> Value {
        match self.definition()["inputSchema"].take() {
            schema @ Value::Object(_) => schema,
            _ => json!({ "type": "object" }),
        }
    }
}

impl PartialEq for Tool {
    fn eq(&self, other: &Self) -> bool {
        self.raw.get() == other.raw.get()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Prompt {
    pub name: String,
    pub title: Option<String>,
    /// Empty if there is none.
    pub description: String,
    pub arguments: Vec<PromptArgument>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PromptArgument {
    pub name: String,
    /// Empty if there is none.
    pub description: String,
    pub required: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Resource {
    pub uri: String,
    pub name: String,
    pub title: Option<String>,
    /// Empty if there is none.
    pub description: String,
    #[serde(rename = "mimeType")]
    pub mime: Option<String>,
}
