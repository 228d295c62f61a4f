//! Tests that run the real binary and need nothing but Rust.
mod acp;
mod agent;
mod builtin_tools;
mod builtin_tools_shell;
#[cfg(feature = "code-mode")]
mod code_mode;
mod conversations;
mod many_tools;
mod mcp_chaos;
mod mcp_commands;
mod mcp_edit;
mod mcp_host;
mod mcp_http;
mod mcp_kit;
mod mcp_oauth;
mod mcp_protocol;
mod mcp_stdio;
mod models;
mod models_media;
mod models_output;
mod peer;
mod permissions;
mod prompts_resources;
mod scene;
mod secrets;
mod settings;
mod stream_json;
mod trust;
#[cfg(unix)]
mod tui;
