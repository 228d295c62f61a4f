//! Model APIs behind one event stream. This crate knows nothing of MCP or of running tools.

mod api;
mod config;
mod draft;
mod endpoint;
mod error;
mod failure;
mod family;
mod history;
mod inline;
pub mod local;
mod media;
mod message;
mod model;
mod name;
mod quirks;
mod schema;

pub use config::{Api, GEMINI_BASE_URL, GenerationConfig, Modalities, ModelConfig, Reasoning};
pub use error::Error;
pub use message::{Assistant, Event, Message, Opaque, Part, Reply, Request, ToolCall, ToolSpec, Usage};
pub use model::Model;
pub use name::wire_name;
use qwen_platform::lock;
