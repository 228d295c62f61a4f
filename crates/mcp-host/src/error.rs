//! Errors as callers see them, and faults as the host sees them.

use std::time::Duration;

use qwen_platform::text::summary;
use serde_json::Value;

use crate::Failure;
use crate::auth::Challenge;

/// Why an operation failed. Secrets are masked, but the text may come from the server.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("there is no MCP server named \"{name}\"{}", among(.name, .known))]
    UnknownServer { name: String, known: Vec<String> },
    #[error("server \"{server}\" offers no tool named \"{name}\"{}", among(.name, .known))]
    UnknownTool { server: String, name: String, known: Vec<String> },
    #[error("the tool \"{name}\" is turned off by `includeTools` or `excludeTools` of server \"{server}\"")]
    HiddenTool { server: String, name: String },
    #[error("server \"{server}\" is not started: {reason}")]
    Blocked { server: String, reason: String },
    /// The request did not run.
    #[error("server \"{server}\" is not available: {failure}")]
    Unavailable { server: String, failure: Failure },
    /// The request did not run.
    #[error("server \"{server}\": {failure}")]
    NeedsLogin { server: String, failure: Failure },
    /// Logging in or out did not work.
    #[error("server \"{server}\": {failure}")]
    Login { server: String, failure: Failure },
    /// The server's own refusal.
    #[error("server \"{server}\" answered with error {code}: {message}")]
    Rpc { server: String, code: i64, message: String },
    #[error(
        "server \"{server}\" did not finish within {}, so the call was cancelled and its outcome is unknown; \
         `{setting}` sets this limit", show(*.limit)
    )]
    Timeout { server: String, limit: Duration, setting: &'static str },
    /// The request was sent, and may have run.
    #[error("the outcome is unknown, because server \"{server}\" was lost during the call: {failure}")]
    OutcomeUnknown { server: String, failure: Failure },
    #[error("the answer of server \"{server}\" cannot be used: {reason}")]
    BadReply { server: String, reason: String },
}

/// The names nearest to one that was not found.
fn among(name: &str, known: &[String]) -> String {
    const SHOWN: usize = 8;
    let mut nearest: Vec<_> = known.iter().map(|known| (strsim::jaro_winkler(name, known), known.as_str())).collect();
    nearest.sort_by(|a, b| b.0.total_cmp(&a.0));
    let names = nearest.iter().take(SHOWN).map(|(_, name)| *name).collect::<Vec<_>>().join(", ");
    match known.len() {
        0 => "; there are none".into(),
        1..=SHOWN => format!("; choose from: {names}"),
        _ => format!("; the nearest are: {names}"),
    }
}

pub(crate) fn show(duration: Duration) -> String {
    match duration.as_millis() {
        short @ ..1000 => format!("{short} ms"),
        _ => format!("{} s", duration.as_millis() as f64 / 1000.0),
    }
}

pub(crate) const METHOD_NOT_FOUND: i64 = -32601;
pub(crate) const INVALID_PARAMS: i64 = -32602;
pub(crate) const INTERNAL_ERROR: i64 = -32603;

#[derive(Clone, Debug)]
pub(crate) struct RpcError {
    pub code: i64,
    pub message: String,
    pub data: Value,
}

impl RpcError {
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: Value::Null }
    }

    pub fn decode(mut error: Value) -> Self {
        let code = error["code"].as_i64().unwrap_or(INTERNAL_ERROR);
        let message = error.as_str().or(error["message"].as_str()).map_or_else(|| error.to_string(), str::to_owned);
        Self { code, message, data: crate::decode::take(&mut error, "data") }
    }

    /// The message, and the data, where servers often put the real cause.
    pub fn text(&self) -> String {
        let text = if self.data.is_null() { self.message.clone() } else { format!("{} {}", self.message, self.data) };
        text[..text.floor_char_boundary(16 << 10)].to_owned()
    }
}

/// What became of one message.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// It never reached the server.
    Unsent(Failure),
    /// It may have reached the server, and no reply will come.
    Lost(Failure),
    /// The server has forgotten the session, and so ran nothing.
    SessionExpired,
    Challenge(Box<Challenge>),
    /// An HTTP status other than success, with no JSON-RPC error in its body.
    Http(u16, Failure),
    Rpc(RpcError),
    BadReply(String),
}

impl Fault {
    pub fn unsent(reason: impl Into<String>) -> Self {
        Self::Unsent(Failure::new(reason))
    }

    pub fn lost(reason: impl Into<String>) -> Self {
        Self::Lost(Failure::new(reason))
    }

    pub fn code(&self) -> Option<i64> {
        if let Self::Rpc(error) = self { Some(error.code) } else { None }
    }

    pub fn failure(self) -> Failure {
        match self {
            Self::Unsent(failure) | Self::Lost(failure) | Self::Http(_, failure) => failure,
            Self::SessionExpired => Failure::new("it forgot the session"),
            Self::Challenge(challenge) => challenge.failure,
            Self::Rpc(error) => {
                Failure::new(format!("it answered with error {}: {}", error.code, summary(&error.text(), 500)))
            }
            Self::BadReply(reason) => Failure::new(format!("its answer cannot be used: {reason}")),
        }
    }
}
