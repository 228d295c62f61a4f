//! The three wire formats: how a request is written, and how an event of the reply is read.

mod anthropic;
mod chat;
mod responses;

use serde::Serialize;
use serde_json::{Map, Value, json};
use url::Url;

use crate::draft::Draft;
use crate::history::Turn;
use crate::quirks::Quirks;
use crate::{Api, Assistant, ModelConfig, Reasoning};

/// All that goes into one request.
pub struct Outgoing<'a> {
    pub config: &'a ModelConfig,
    pub url: &'a Url,
    pub quirks: &'a Quirks,
    pub system: &'a str,
    /// A JSON array, if there are any.
    pub tools: Option<&'a serde_json::value::RawValue>,
    pub turns: &'a [Turn<'a>],
}

impl Api {
    /// The path of the endpoint, given that of the base URL.
    pub(crate) fn path(self, base: &str) -> String {
        let endpoint = match self {
            Self::Chat => "/chat/completions",
            Self::Responses => "/responses",
            Self::Anthropic => "/messages",
        };
        let base = base.trim_end_matches('/');
        let base = base.strip_suffix(endpoint).unwrap_or(base);
        let version = if self == Self::Anthropic && !base.ends_with("/v1") { "/v1" } else { "" };
        format!("{base}{version}{endpoint}")
    }

    pub(crate) fn declare(self, name: &str, description: &str, schema: Value) -> Value {
        match self {
            Self::Chat => {
                json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}})
            }
            // Strict mode, the default here, would make every parameter required.
            Self::Responses => {
                json!({"type": "function", "name": name, "description": description, "parameters": schema, "strict": false})
            }
            Self::Anthropic => json!({"name": name, "description": description, "input_schema": schema}),
        }
    }

    pub(crate) fn body(self, outgoing: &Outgoing) -> Vec<u8> {
        match self {
            Self::Chat => chat::body(outgoing),
            Self::Responses => responses::body(outgoing),
            Self::Anthropic => anthropic::body(outgoing),
        }
    }

    pub(crate) fn read(self, event: &Value, draft: &mut Draft) {
        match self {
            Self::Chat => chat::read(event, draft),
            Self::Responses => responses::read(event, draft),
            Self::Anthropic => anthropic::read(event, draft),
        }
    }
}

impl Outgoing<'_> {
    /// The conversation comes last, so that each body starts with nearly all of the one before.
    fn write(&self, mut fields: Map<String, Value>, key: &str, conversation: &impl Serialize) -> Vec<u8> {
        use serde::ser::{SerializeMap, Serializer};
        fields.retain(|name, _| !self.quirks.refused_fields.contains(&name.as_str()));
        fields.extend(self.config.generation.extra_body.clone());
        fields.retain(|name, value| !value.is_null() && name != key && (name != "tools" || self.tools.is_none()));
        let mut serializer = serde_json::Serializer::new(Vec::with_capacity(16 << 10));
        let written = serializer.serialize_map(None).and_then(|mut body| {
            body.serialize_entry("model", &fields.shift_remove("model").unwrap_or(self.config.model.as_str().into()))?;
            fields.iter().try_for_each(|(name, value)| body.serialize_entry(name, value))?;
            self.tools.iter().try_for_each(|tools| body.serialize_entry("tools", tools))?;
            body.serialize_entry(key, conversation)?;
            body.end()
        });
        written.expect("strings and maps with string keys always serialise");
        serializer.into_inner()
    }

    /// The user's sampling parameters, with the output limit under the name `limit`.
    fn fields(&self, limit: &str) -> Map<String, Value> {
        let named = |(name, value): (&String, &Value)| {
            (if name == "max_tokens" { limit.into() } else { name.clone() }, value.clone())
        };
        let sampling = self.config.generation.sampling_params.iter().map(named);
        [("stream".into(), true.into())].into_iter().chain(sampling).collect()
    }

    fn opaque<'a>(&self, said: &'a Assistant) -> &'a Value {
        let own =
            said.opaque.as_ref().filter(|opaque| opaque.api == self.config.api && opaque.model == self.config.model);
        own.filter(|_| !self.quirks.refuses_signatures).map_or(&Value::Null, |opaque| &opaque.data)
    }

    /// Whether thinking is asked for, and its effort and budget.
    fn thinking(&self) -> (Option<bool>, Option<&str>, Option<u64>) {
        match &self.config.generation.reasoning {
            None => (None, None, None),
            Some(Reasoning::Enabled(enabled)) => (Some(*enabled), None, None),
            Some(Reasoning::Amount { effort, budget_tokens }) => (Some(true), effort.as_deref(), *budget_tokens),
        }
    }

    fn host_has(&self, part: &str) -> bool {
        self.url.host_str().is_some_and(|host| host.contains(part))
    }
}

/// A missing, null or mistyped field reads as empty, so that one odd field voids nothing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

fn append(text: &mut Value, more: &str) {
    match text {
        Value::String(text) => text.push_str(more),
        _ => *text = more.into(),
    }
}
