//! What the informing commands print.

use qwen_mcp_host::{Prompt, Status};
use qwen_platform::text::{count, summary};

use crate::agent::Agent;
use crate::briefing::{Briefing, spec_bytes};
use crate::shared::Shared;
use crate::{Saved, context_cost, tools};

/// Two columns, the first as wide as its widest short entry.
fn table(rows: impl IntoIterator<Item = (String, String)>) -> String {
    const WIDEST: usize = 32;
    let rows: Vec<_> = rows.into_iter().collect();
    let width = rows.iter().map(|(left, _)| left.chars().count()).filter(|&width| width <= WIDEST).max().unwrap_or(0);
    rows.iter()
        .map(|(left, right)| format!("{left:width$}  {right}").trim_end().to_owned())
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn help(shared: &Shared) -> String {
    table(super::list(shared).into_iter().map(|command| {
        let label = command.prompt.map(|(server, _)| format!(" (MCP: {server})")).unwrap_or_default();
        (format!("/{}", command.name), summary(&command.description, 80) + &label)
    }))
}

pub fn prompt_help(command: &str, server: &str, prompt: &Prompt) -> String {
    let heading = format!("/{command}{} (MCP: {server})\n{}", &prompt.usage()[prompt.name.len()..], prompt.description);
    let arguments = table(prompt.arguments.iter().map(|argument| {
        (
            format!("  --{}", argument.name),
            format!("{} {}", if argument.required { "(required)" } else { "(optional)" }, argument.description),
        )
    }));
    format!("{}\n{}", heading.trim_end(), if arguments.is_empty() { "It takes no arguments." } else { &arguments })
}

pub fn servers(shared: &Shared) -> String {
    let catalog = shared.host.catalog();
    if catalog.servers.is_empty() {
        return "No MCP server is configured. Add one with `qwen mcp add`.".into();
    }
    table(catalog.servers.iter().map(|server| {
        let counts =
            [(server.tools.len(), "tool"), (server.prompts.len(), "prompt"), (server.resources.len(), "resource")];
        let state = match server.status {
            Status::Starting => "starting".into(),
            _ => server.status.trouble().unwrap_or_else(|| counts.map(|(number, noun)| count(number, noun)).join(", ")),
        };
        (server.name().into(), state)
    }))
}

pub fn tools(shared: &Shared) -> String {
    let toolbox = shared.toolbox();
    let own = tools::own_specs(&toolbox, &shared.options, false).into_iter().map(|spec| (spec.name, spec.description));
    let mcp = toolbox.tools().map(|mcp| (mcp.alias.to_owned(), mcp.tool.description.clone()));
    table(
        own.chain(mcp)
            .map(|(name, description)| (name, summary(description.split(". ").next().unwrap_or_default(), 60))),
    )
}

pub fn context(agent: &mut Agent) -> String {
    let shared = &agent.shared;
    // Before the first request nothing is fixed yet, and this must not fix it.
    let fresh = agent.briefing.is_none().then(|| Briefing::new(shared));
    let Some(briefing) = agent.briefing.as_ref().or(fresh.as_ref()) else { return String::new() };
    let (used, window) = (agent.history.tokens(briefing.tokens), shared.state.borrow().context_window);
    let tokens = |bytes: usize| format!("{:>7}", bytes / 4);
    let mut rows = vec![("System prompt".to_owned(), tokens(briefing.prompt.text.len()))];
    rows.extend(
        briefing
            .prompt
            .files
            .iter()
            .map(|(path, size)| (format!("  {}", shared.settings().paths.short(path)), tokens(*size))),
    );
    rows.push((count(briefing.tools.len(), "declared tool"), tokens(briefing.tools.iter().map(spec_bytes).sum())));
    rows.push(("Messages".into(), format!("{:>7}", used.saturating_sub(briefing.tokens))));
    for server in shared.host.catalog().servers.iter().filter(|server| !server.tools.is_empty()) {
        let state = if briefing.deferred && !server.always_loads_tools() {
            "deferred, so not counted"
        } else {
            "counted above"
        };
        rows.push((
            format!("MCP: {}", server.name()),
            format!("{:>7}  {}, {state}", context_cost(server), count(server.tools.len(), "tool")),
        ));
    }
    format!("About {used} of {window} tokens are used.\n{}", table(rows))
}

pub fn stats(agent: &mut Agent) -> String {
    let state = agent.shared.state.borrow().clone();
    let rows = [
        ("Session", state.id),
        ("Time", format!("{:#}", jiff::SignedDuration::from_secs(agent.started.elapsed().as_secs().cast_signed()))),
        ("Model requests", state.requests.to_string()),
        ("Tool calls", state.tool_calls.to_string()),
        ("Input tokens", format!("{} ({} cached)", state.usage.input, state.usage.cached)),
        ("Output tokens", state.usage.output.to_string()),
    ];
    table(rows.map(|(name, value)| (name.into(), value)))
}

pub fn permissions(shared: &Shared) -> String {
    let policy = shared.policy();
    let lists = [("deny", &policy.deny), ("ask", &policy.ask), ("allow", &policy.allow)];
    let rules =
        table(lists.iter().flat_map(|(list, rules)| rules.iter().map(|rule| (list.to_string(), rule.text.clone()))));
    let rules = if rules.is_empty() { "There are no permission rules." } else { &rules };
    format!("{rules}\nChange them with /permissions allow|ask|deny|remove RULE.")
}

pub fn saved(shared: &Shared) -> String {
    const SHOWN: usize = 20;
    let listed = table(
        Saved::list(&shared.settings().paths).into_iter().take(SHOWN).map(|saved| (saved.id.clone(), saved.title())),
    );
    if listed.is_empty() { "This folder has no saved conversation.".into() } else { listed }
}
