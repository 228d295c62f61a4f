//! Model APIs behind one event stream. This crate knows nothing of MCP or of running tools.

mod config;
mod error;
mod message;
mod model;
mod name;

pub use config::{Api, GEMINI_BASE_URL, GenerationConfig, Modalities, ModelConfig, Reasoning};
pub use error::Error;
pub use message::{Assistant, Event, Message, Opaque, Part, Reply, Request, ToolCall, ToolSpec, Usage};
pub use model::Model;
pub use name::wire_name;
