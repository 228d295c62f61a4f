//! Scratch homes, a scripted model and misbehaving servers for tests. It knows none of our other crates.

pub mod http;
pub mod mcp;
pub mod model;
pub mod picture;
pub mod pty;
mod sandbox;

pub use sandbox::{Output, Sandbox, eventually, is_running};
