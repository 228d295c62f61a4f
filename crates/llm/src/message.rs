//! A conversation, in a form that belongs to no provider. Saved conversations hold these shapes.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Api;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    User {
        parts: Vec<Part>,
    },
    Assistant(Assistant),
    Tool {
        call_id: String,
        name: String,
        parts: Vec<Part>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_error: bool,
    },
}

impl Message {
    pub fn user(text: impl Into<String>) -> Self {
        Self::User { parts: vec![Part::text(text)] }
    }

    pub fn assistant(text: impl Into<String>) -> Self {
        Self::Assistant(Assistant { text: text.into(), ..Assistant::default() })
    }

    /// A rough size, for when the provider has not counted yet.
    pub fn estimated_tokens(&self) -> u64 {
        const PER_ATTACHMENT: usize = 1500 * 4;
        let bytes: usize = match self {
            Self::User { parts } | Self::Tool { parts, .. } => {
                parts.iter().map(|part| part.as_text().map_or(PER_ATTACHMENT, str::len)).sum()
            }
            Self::Assistant(Assistant { text, reasoning, calls, .. }) => {
                let calls: usize = calls.iter().map(|call| call.name.len() + json_size(&call.arguments)).sum();
                text.len() + reasoning.len() + calls
            }
        };
        4 + bytes as u64 / 4
    }
}

fn json_size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 3,
        Value::Array(items) => items.iter().map(json_size).sum(),
        Value::Object(fields) => fields.iter().map(|(name, value)| name.len() + 3 + json_size(value)).sum(),
        _ => 4,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Text(String),
    /// Anything may be put here. It is checked, shrunk or replaced by a note when a request is built.
    Media {
        mime: String,
        base64: String,
    },
}

impl Part {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Media { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assistant {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opaque: Option<Box<Opaque>>,
}

/// Signatures and the like, which go back untouched, and only to the model that made them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opaque {
    pub api: Api,
    pub model: String,
    pub data: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Never empty, and unique in its conversation.
    pub id: String,
    pub name: String,
    /// Always an object.
    pub arguments: Value,
    /// Set if the call was cut off or malformed. It must not run, and this text is its error result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    /// As its author wrote it. It is rewritten for the provider when a request is built.
    pub schema: Value,
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub system: &'a str,
    pub tools: &'a [ToolSpec],
    pub messages: &'a [Message],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// What the events added up to. Where the two differ, this is right.
    pub message: Assistant,
    pub usage: Usage,
    /// Whether the output limit ended the reply.
    pub truncated: bool,
}

/// Tokens as the provider counted them; zero if it did not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, with its cached share.
    pub input: u64,
    pub output: u64,
    pub cached: u64,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input = self.input.saturating_add(other.input);
        self.output = self.output.saturating_add(other.output);
        self.cached = self.cached.saturating_add(other.cached);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Text(String),
    Reasoning(String),
    /// `index` is the call's place in the reply.
    CallStarted {
        index: usize,
        id: String,
        name: String,
    },
    CallArguments {
        index: usize,
        delta: String,
    },
    /// Whatever was streamed before this is void.
    Retrying {
        delay: std::time::Duration,
        reason: String,
    },
    /// Something that the user should know, as a sentence.
    Notice(String),
}
