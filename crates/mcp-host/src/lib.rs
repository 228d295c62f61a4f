//! An MCP host: connects to servers, supervises them and calls them.
//!
//! It speaks every revision from 2024-11-05 to 2026-07-28 over stdio, streamable HTTP and SSE, and logs in with
//! OAuth. It knows nothing of models, terminals or where settings live, and never prints.
//!
//! [`Host::start`] takes a [`ServerConfig`] for each server and returns at once. What the servers offer appears in
//! the [`Catalog`]. Whatever needs a person or a model goes out as an [`Ask`].
//!
//! ```no_run
//! use qwen_mcp_host::{Env, Host, HostOptions, Launch, ServerConfig, ServerEntry};
//! use serde_json::json;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let (entry, _warnings) = ServerEntry::parse(&json!({ "command": "mcp-server-everything" }))?;
//! let launch = Launch::new(entry, Env::of_process(), std::env::current_dir()?);
//! let host = Host::start(vec![ServerConfig::new("demo", "example", launch)], HostOptions::default());
//! let result = host.call_tool("demo", "echo", json!({ "message": "hello" }), |_progress| {}).await?;
//! println!("{:?}", result.content);
//! host.shutdown().await;
//! # Ok(())
//! # }
//! ```

mod arguments;
mod ask;
mod auth;
mod busy;
mod call;
mod catalog;
mod config;
mod connection;
mod content;
mod context;
mod decode;
mod entry;
mod error;
mod form;
mod handshake;
mod host;
mod inbox;
mod listing;
mod log;
mod memory;
mod mirror;
mod options;
mod serve;
mod session;
mod supervisor;
mod transport;

pub use arguments::{PromptArgumentError, coerce_arguments};
pub use ask::{Abilities, Answer, Ask, Question, Sampling};
pub use catalog::{Catalog, Failure, Prompt, PromptArgument, Resource, Server, Status, Tool};
pub use config::{Blocked, BlockedKind, InProcess, Launch, ServerConfig};
pub use content::{Body, Content, Message, Progress, Role, ToolResult};
pub use entry::{AuthProvider, EntryError, Grant, Negotiation, OAuthEntry, ServerEntry, Transport};
pub use error::Error;
pub use form::{Choice, Field, FieldError, FieldKind, Form};
pub use host::{Completing, Host};
pub use options::{HostOptions, TokenStorage};
pub use qwen_platform::Env;
use qwen_platform::lock;
use sha2::{Digest, Sha256};

fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}

/// A safe file name that people can recognize, and that differs for each server and `place`.
fn file_name(server: &str, place: impl AsRef<str>) -> String {
    let readable: String = server.chars().filter(|&c| c.is_ascii_alphanumeric() || c == '-').take(40).collect();
    format!("{readable}_{}", short_hash([server, place.as_ref()].join("\0")))
}
