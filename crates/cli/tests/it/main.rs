//! Tests that run the real binary and need nothing but Rust.
mod acp;
mod agent;
mod builtin_tools;
mod builtin_tools_shell;
#[cfg(feature = "code-mode")]
mod code_mode;
mod conversations;
mod many_tools;
mod mcp_edit;
mod models;
mod models_media;
mod models_output;
mod peer;
mod permissions;
mod prompts_resources;
mod scene;
mod settings;
mod stream_json;
mod trust;
