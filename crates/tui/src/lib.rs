//! The terminal interface. It shows what a [`qwen_core::Session`] does, and decides nothing for it.
//!
//! Finished output goes once into the terminal's own scrollback. Only a small live area below it is redrawn.

mod app;
mod commands;
mod composer;
mod dialogs;
mod footer;
mod input;
mod keys;
mod line;
mod terminal;
mod transcript;

pub use app::{Opening, run};
pub use commands::OWN_COMMANDS;
