//! Which model to reach, and how.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Chat,
    Responses,
    Anthropic,
}

impl Api {
    pub fn default_base_url(self) -> &'static str {
        match self {
            Self::Chat | Self::Responses => "https://api.openai.com/v1",
            Self::Anthropic => "https://api.anthropic.com",
        }
    }
}

/// Gemini is reached as [`Api::Chat`] at this address.
pub const GEMINI_BASE_URL: &str = "https://generativelanguage.googleapis.com/v1beta/openai";

#[derive(Clone, PartialEq)]
pub struct ModelConfig {
    pub api: Api,
    /// As the user typed it. A bad one is reported by the first request.
    pub base_url: String,
    pub api_key: Option<String>,
    pub model: String,
    pub generation: GenerationConfig,
}

/// Leaves out the key, and the address and headers, which may hold one.
impl fmt::Debug for ModelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelConfig").field("api", &self.api).field("model", &self.model).finish_non_exhaustive()
    }
}

/// How requests to a model are made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GenerationConfig {
    /// Sent with each request: `temperature`, `top_p`, `max_tokens` and so on.
    pub sampling_params: Map<String, Value>,
    /// Milliseconds to wait for the first token. By default 5 minutes, or 30 for a local server.
    pub timeout: Option<u64>,
    /// Milliseconds of silence to allow after the first token. By default 5 minutes, or 15 for a local server.
    pub stream_idle_timeout_ms: Option<u64>,
    /// How often a failed request is repeated. By default 7 times for a rate limit and 3 for other passing faults.
    pub max_retries: Option<u32>,
    /// The model's context window, in tokens.
    pub context_window_size: Option<u64>,
    /// HTTP headers for each request.
    pub custom_headers: BTreeMap<String, String>,
    /// Fields to add to each request's body. A `null` removes a field.
    #[serde(rename = "extra_body")]
    pub extra_body: Map<String, Value>,
    /// What the model takes besides text. What is left out is guessed from its name.
    pub modalities: Modalities,
    /// `false` turns thinking off; an object says how much to think.
    pub reasoning: Option<Reasoning>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Modalities {
    pub image: Option<bool>,
    pub pdf: Option<bool>,
    pub audio: Option<bool>,
    pub video: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected false, or an object with `effort` or `budget_tokens`")]
pub enum Reasoning {
    Enabled(bool),
    Amount {
        /// Such as `low`, `medium` or `high`.
        effort: Option<String>,
        budget_tokens: Option<u64>,
    },
}
