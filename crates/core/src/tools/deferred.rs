//! `tool_search`: how the model finds the tools that are not declared.

use indexmap::IndexSet;
use qwen_platform::text::{count, summary};
use serde_json::Value;

use super::{Caller, McpTool, Toolbox};
use crate::briefing::instructions_of;

const MAX_RESULTS: u64 = 20;
const MAX_LISTED: usize = 150;

pub fn search(caller: &Caller, arguments: &Value) -> Result<String, String> {
    let (toolbox, query) = (&*caller.toolbox, arguments["query"].as_str().unwrap_or_default().trim());
    let limit =
        arguments["max_results"].as_u64().map_or(Toolbox::USUAL_RESULTS, |asked| asked.clamp(1, MAX_RESULTS) as usize);
    let mut notes = Vec::new();
    let found: Vec<_> = if let Some(names) = query.strip_prefix("select:") {
        let names = names.split(',').map(str::trim).filter(|name| !name.is_empty()).take(MAX_RESULTS as usize);
        names
            .flat_map(|name| {
                select(toolbox, name).unwrap_or_else(|note| {
                    notes.push(note);
                    Vec::new()
                })
            })
            .collect()
    } else if let Some(rest) = query.strip_prefix("server:").map(str::trim) {
        let is_named =
            |name: &&str| rest.strip_prefix(name).is_some_and(|words| words.is_empty() || words.starts_with(' '));
        let names = || toolbox.catalog.servers.iter().map(|server| server.name());
        let unknown =
            || format!("There is no server named {rest}. The servers are: {}.", names().collect::<Vec<_>>().join(", "));
        let server = names().filter(is_named).max_by_key(|name| name.len()).ok_or_else(unknown)?;
        let of_server = |mcp: &McpTool| mcp.server.name() == server;
        let trouble = toolbox.catalog.server(server).and_then(|server| server.status.trouble());
        if let Some(trouble) = trouble.filter(|_| !toolbox.tools().any(|mcp| of_server(&mcp))) {
            return Err(format!("The server \"{server}\" is not available: {trouble}"));
        }
        match rest[server.len()..].trim() {
            "" => return Ok(list(server, toolbox.tools().filter(of_server).collect())),
            words => toolbox.search(words).filter(of_server).take(limit).collect(),
        }
    } else {
        toolbox.find(query).map_or_else(|| toolbox.search(query).take(limit).collect(), |exact| vec![exact])
    };
    if found.is_empty() && notes.is_empty() {
        return Ok("No tool matches. Try other words, in the language of the tools, or `server:NAME` to list a server's tools.".into());
    }
    let servers: IndexSet<_> =
        found.iter().map(|mcp| mcp.server.name()).filter(|name| caller.withheld.contains(*name)).collect();
    let instructions = servers.into_iter().filter_map(|name| instructions_of(toolbox.catalog.server(name)?));
    notes.extend(instructions);
    Ok(within(caller.result_limit(), &found, notes))
}

/// As many definitions as fit in `limit` bytes, and at least one; then a line for each other tool, and `notes`.
fn within(limit: usize, found: &[McpTool], notes: Vec<String>) -> String {
    let definitions: Vec<_> = found.iter().map(McpTool::definition).collect();
    let mut whole = found.len();
    loop {
        let more = (whole < found.len()).then(|| "These match too. Get a schema with `select:NAME`.".to_owned());
        let lines = definitions[..whole].iter().cloned().chain(more).chain(found[whole..].iter().map(one_line));
        let answer = lines.chain(notes.iter().cloned()).collect::<Vec<_>>().join("\n");
        if answer.len() <= limit || whole <= 1 {
            return answer;
        }
        whole -= 1;
    }
}

fn one_line(mcp: &McpTool) -> String {
    format!("{}: {}", mcp.alias, summary(&mcp.tool.description, 80))
}

/// By its full name, or else by the name that its server gave it.
fn select<'a>(toolbox: &'a Toolbox, name: &str) -> Result<Vec<McpTool<'a>>, String> {
    let by_own_name = || toolbox.tools().filter(|mcp| mcp.tool.name == name).take(Toolbox::USUAL_RESULTS).collect();
    let found = toolbox.find(name).map_or_else(by_own_name, |exact| vec![exact]);
    if found.is_empty() {
        let nearest: Vec<_> = toolbox.search(name.trim_start_matches("mcp__")).take(3).map(|mcp| mcp.alias).collect();
        let hint = if nearest.is_empty() {
            "Search with words".into()
        } else {
            format!("The nearest names are: {}", nearest.join(", "))
        };
        return Err(format!("No tool is named {name}. {hint}."));
    }
    Ok(found)
}

fn list(server: &str, tools: Vec<McpTool>) -> String {
    let heading = format!("\"{server}\" has {}. Get a schema with `select:NAME`.", count(tools.len(), "tool"));
    let lines = tools.iter().take(MAX_LISTED).map(one_line);
    let rest = (tools.len() > MAX_LISTED).then(|| format!("To find the others, search for `server:{server} WORDS`."));
    [heading].into_iter().chain(lines).chain(rest).collect::<Vec<_>>().join("\n")
}
