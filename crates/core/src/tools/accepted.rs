//! The definitions under which a tool was always allowed, so that a server cannot change one unseen.

use std::io::Write;
use std::path::PathBuf;

use qwen_platform::file;
use qwen_settings::Settings;
use serde_json::{Value, json};

use super::McpTool;

/// A line of another format equals no definition, so its tool asks again.
const FORMAT: u32 = 1;

/// A tool's definition as it is now, and the file that holds those accepted so far, one on each line.
pub struct Definition {
    now: Value,
    path: PathBuf,
}

impl Definition {
    pub fn of(mcp: &McpTool, settings: &Settings) -> Self {
        let origin = mcp.server.config.file.clone().unwrap_or_default();
        let name = qwen_llm::wire_name(&format!("{} in {}", mcp.alias, origin.display())).into_owned();
        let now =
            json!({"format": FORMAT, "description": mcp.tool.description, "inputSchema": mcp.tool.input_schema()});
        let now = serde_json::from_str(&settings.mask().mask(&now.to_string())).unwrap_or(now);
        Self { now, path: settings.paths.state.join("allowed-tools").join(name + ".jsonl") }
    }

    /// How it differs from the one accepted last, unless it is any of them. The first that is used counts as accepted.
    pub fn change(&self) -> Option<String> {
        let text = std::fs::read_to_string(&self.path).unwrap_or_default();
        let accepted: Vec<Value> = text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let Some(last) = accepted.last() else {
            self.accept();
            return None;
        };
        (!accepted.contains(&self.now)).then(|| difference("", Some(last), Some(&self.now)))
    }

    /// A home folder that cannot be written is no reason to fail a call.
    pub fn accept(&self) {
        file::append_private(&self.path).and_then(|mut file| file.write_all(format!("{}\n", self.now).as_bytes())).ok();
    }
}

/// A `-` line for each old value and a `+` line for each new one, each after a line feed.
fn difference(place: &str, old: Option<&Value>, new: Option<&Value>) -> String {
    match (old, new) {
        _ if old == new => String::new(),
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            let keys = old.keys().chain(new.keys().filter(|key| !old.contains_key(*key)));
            let within =
                |key: &String| format!("{place}{}{}", if place.is_empty() { "" } else { "." }, key.escape_debug());
            keys.map(|key| difference(&within(key), old.get(key), new.get(key))).collect()
        }
        _ => [('-', old), ('+', new)]
            .iter()
            .filter_map(|(sign, value)| Some(format!("\n{sign} {place}: {}", (*value)?)))
            .collect(),
    }
}
