//! Tests that run the real binary and need nothing but Rust.
mod builtin_tools;
mod builtin_tools_shell;
mod models;
mod models_media;
mod models_output;
