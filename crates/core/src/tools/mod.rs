//! Every tool, and the one path that all calls take.

mod accepted;
mod call;
#[cfg(feature = "code-mode")]
mod code;
mod deferred;
mod own;
mod results;
#[cfg(feature = "code-mode")]
mod script;
mod toolbox;
mod validate;

use qwen_llm::ToolCall;
use qwen_platform::text::summary;
use qwen_tools::Builtin;
use serde_json::{Value, json};

pub use self::call::{Caller, run_for_user};
pub use self::own::{STRUCTURED_OUTPUT, own_specs, structured_value};
pub use self::results::{masked, parts_of};
pub use self::toolbox::{McpTool, Toolbox, context_cost};
pub use self::validate::check_output_schema;
use crate::{ToolKind, ToolUse};

const TOOL_CALL: &str = "tool_call";

/// The tool that a call is meant for and its arguments, seen through `tool_call`.
pub fn real_call(call: &ToolCall) -> (&str, Value) {
    let Some(name) = call.arguments["name"].as_str().filter(|_| call.name == TOOL_CALL) else {
        return (&call.name, call.arguments.clone());
    };
    let arguments = match &call.arguments["arguments"] {
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into()),
        // Some models put the arguments beside the name.
        Value::Null => call
            .arguments
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !["name", "arguments"].contains(&key.as_str()))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect(),
        arguments => arguments.clone(),
    };
    (name.trim(), arguments)
}

/// The kind of one of our own tools.
fn kind_of(name: &str) -> ToolKind {
    let own = || own::find(name).map(|own| own.kind.clone());
    Builtin::find(name).map(|builtin| builtin.kind.clone()).or_else(own).unwrap_or(ToolKind::Other)
}

impl ToolUse {
    /// How a call is shown, as far as its name and arguments tell.
    pub(crate) fn new(call: &ToolCall, parent: Option<&str>, toolbox: Option<&Toolbox>) -> Self {
        let (name, arguments) = real_call(call);
        let mcp = toolbox.and_then(|toolbox| toolbox.find(name));
        let names = mcp
            .map(|mcp| (mcp.server.name(), mcp.tool.name.as_str()))
            .or_else(|| name.strip_prefix("mcp__")?.split_once("__"));
        let kind = names
            .map_or_else(|| kind_of(name), |(server, tool)| ToolKind::Mcp { server: server.into(), tool: tool.into() });
        let subjects = ["command", "file_path", "pattern", "query", "url", "uri", "path", "code", "server_name"];
        let title = match subjects.iter().find_map(|key| arguments[key].as_str()) {
            Some(subject) if names.is_none() => summary(subject, 200),
            _ if names.is_none() || arguments == json!({}) => String::new(),
            _ => summary(&arguments.to_string(), 200),
        };
        let name = mcp.map_or(name, |mcp| mcp.alias).to_owned();
        Self { id: call.id.clone(), parent: parent.map(Into::into), name, arguments, kind, title, path: None }
    }
}
