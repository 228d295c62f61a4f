//! The agent that every front end drives. It knows nothing of terminals or of wire formats.
//!
//! A front end starts a [`Session`], gives it [`Input`], and shows the [`Event`]s that come back.

mod agent;
mod briefing;
mod commands;
mod compact;
mod delegate;
mod event;
mod history;
mod mentions;
mod options;
mod permission;
mod prompt;
mod search;
mod session;
mod shared;
mod store;
mod tools;
mod turn;

pub use qwen_llm as llm;
pub use qwen_mcp_host as mcp;
pub use qwen_settings as settings;
pub use qwen_tools as builtin;

pub use commands::CommandInfo;
pub use event::{
    Approval, Decision, Event, Input, Progress, Question, Sampling, State, Stop, ToolOutcome, ToolStatus, ToolUse,
};
pub use options::{Options, Resume};
pub use qwen_tools::ToolKind;
pub use session::{Session, StartError};
pub use store::Saved;
pub use tools::{McpTool, Toolbox, context_cost, real_call};
