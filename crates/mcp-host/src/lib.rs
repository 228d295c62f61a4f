//! An MCP host: connects to servers, supervises them and calls them.
#![allow(dead_code)]

mod config;
mod entry;

pub use config::{Blocked, BlockedKind, InProcess, Launch, ServerConfig};
pub use entry::{AuthProvider, EntryError, Grant, Negotiation, OAuthEntry, ServerEntry, Transport};
