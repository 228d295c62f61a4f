//! What the model is told of its tools and servers.
//!
//! The system prompt is written once, and so is the list of tools once they are deferred. All later news goes into
//! messages, so that each request extends the last one and prompt caches hold.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use qwen_llm::ToolSpec;
use qwen_mcp_host::Server;
use qwen_platform::text::{count, ends, summary};
use qwen_settings::Settings;

use crate::prompt::SystemPrompt;
use crate::shared::Shared;
use crate::tools::{McpTool, Toolbox, own_specs};

/// MCP definitions are declared while they fill no more than this share of the window, and this many bytes.
const DIRECT_PERCENT: f64 = 10.0;
const MAX_DIRECT_BYTES: f64 = 32_000.0;
/// While tools are deferred, all servers share these.
const INDEX_BYTES: usize = 2500;
const DEFERRED_INSTRUCTIONS_BYTES: usize = 3000;
const MAX_INSTRUCTIONS_BYTES: usize = 8000;

const DEFERRAL: &str = "The tools of these MCP servers are not declared. Find them and their schemas with tool_search, \
    then use tool_call. Each server is listed with some of its tools.";

pub struct Briefing {
    pub prompt: SystemPrompt,
    pub tools: Vec<ToolSpec>,
    pub deferred: bool,
    /// About how large the prompt and the tools are.
    pub tokens: u64,
    /// Servers whose instructions did not fit, and come with search results instead.
    pub withheld: Arc<HashSet<String>>,
    /// What the model was last told of.
    toolbox: Option<Arc<Toolbox>>,
}

impl Briefing {
    pub fn new(shared: &Shared) -> Self {
        let prompt = SystemPrompt::build(&shared.settings(), &shared.options, &shared.policy());
        let mut briefing =
            Self { prompt, tools: Vec::new(), deferred: false, tokens: 0, withheld: Arc::default(), toolbox: None };
        if let Some(servers) = briefing.update(shared) {
            briefing.prompt.text += &format!("\n\n{servers}");
        }
        briefing.measure();
        briefing
    }

    /// Catches up with the servers, and returns what the model must be told.
    pub fn update(&mut self, shared: &Shared) -> Option<String> {
        let (toolbox, settings) = (shared.toolbox(), shared.settings());
        let mut before = self.toolbox.replace(toolbox.clone());
        if before.as_ref().is_some_and(|before| Arc::ptr_eq(before, &toolbox)) {
            return None;
        }
        let is_pinned = |mcp: &McpTool| {
            mcp.server.always_loads_tools() || settings.values.tools.visible.iter().any(|name| name == mcp.alias)
        };
        let mut news = Vec::new();
        let told_instructions = before.as_ref().map(|before| before.catalog.clone());
        if !self.deferred {
            let window = shared.model().map_or(0, |model| model.context_window());
            let deferred = !fits(&toolbox, toolbox.tools().filter(|mcp| !is_pinned(mcp)), &settings, window);
            self.tools = own_specs(&toolbox, &shared.options, deferred);
            self.tools.extend(toolbox.tools().filter(|mcp| !deferred || is_pinned(mcp)).map(|mcp| mcp.spec()));
            self.deferred = deferred;
            self.measure();
            before = None;
        }
        if self.deferred {
            news.extend(index(&toolbox, before.as_deref()));
            // Too late to be declared.
            let is_new = |mcp: &McpTool| {
                before.as_ref().is_some_and(|before| before.find(mcp.alias).is_none_or(|old| old.tool != mcp.tool))
            };
            news.extend(toolbox.tools().filter(is_pinned).filter(is_new).map(|mcp| mcp.definition()));
        }

        let mut room = if self.deferred { DEFERRED_INSTRUCTIONS_BYTES } else { usize::MAX };
        for server in toolbox.catalog.servers.iter().filter(|server| toolbox.policy.offers_mcp(server.name(), None)) {
            let told =
                told_instructions.as_ref().and_then(|catalog| catalog.server(server.name())?.instructions.as_ref());
            match instructions_of(server).filter(|_| told != server.instructions.as_ref()) {
                Some(text) if text.len() <= room || server.always_loads_tools() || server.tools.is_empty() => {
                    room = room.saturating_sub(text.len());
                    news.push(text);
                }
                Some(_) => drop(Arc::make_mut(&mut self.withheld).insert(server.name().into())),
                None => {}
            }
        }
        (!news.is_empty()).then(|| news.join("\n\n"))
    }

    fn measure(&mut self) {
        self.tokens = (self.prompt.text.len() + self.tools.iter().map(spec_bytes).sum::<usize>()) as u64 / 4;
    }
}

pub fn spec_bytes(spec: &ToolSpec) -> usize {
    spec.name.len() + spec.description.len() + spec.schema.to_string().len()
}

pub fn instructions_of(server: &Server) -> Option<String> {
    let text = server.instructions.as_deref().map(str::trim).filter(|text| !text.is_empty())?;
    Some(format!(
        "The MCP server \"{}\" says this about its own use:\n{}",
        server.name(),
        ends(text, MAX_INSTRUCTIONS_BYTES)
    ))
}

fn fits<'a>(toolbox: &Toolbox, tools: impl Iterator<Item = McpTool<'a>>, settings: &Settings, window: u64) -> bool {
    let search = &settings.values.tools.tool_search;
    if search.enabled == Some(false) || !toolbox.policy.offers("tool_search") {
        return true;
    }
    let bytes = |percent: f64| window as f64 * 4.0 * percent / 100.0;
    let budget = search.threshold.map_or_else(|| bytes(DIRECT_PERCENT).min(MAX_DIRECT_BYTES), bytes) as usize;
    let mut size = 0;
    tools.into_iter().all(|mcp| {
        size += spec_bytes(&mcp.spec());
        size <= budget
    })
}

/// A line for each server, or for each whose tools differ from those of `before`.
fn index(toolbox: &Toolbox, before: Option<&Toolbox>) -> Option<String> {
    fn by_server<'a>(tools: impl Iterator<Item = McpTool<'a>>) -> HashMap<&'a str, Vec<&'a str>> {
        let mut names = HashMap::<_, Vec<_>>::new();
        tools.for_each(|mcp| names.entry(mcp.server.name()).or_default().push(mcp.tool.name.as_str()));
        names
    }
    let changed = by_server(
        toolbox
            .tools()
            .filter(|mcp| before.and_then(|before| before.find(mcp.alias)).is_none_or(|old| old.tool != mcp.tool)),
    );
    let gone = by_server(before.into_iter().flat_map(Toolbox::tools).filter(|old| toolbox.find(old.alias).is_none()));
    let share = INDEX_BYTES / (changed.len() + gone.len()).max(1);
    let line = |server: &Server, names: &[&str], state: &str| {
        let mut line = format!("- {} ({}{state})", server.name(), count(names.len(), "tool"));
        let description = server.description().map(|text| summary(text, 80) + ";");
        for (place, word) in description.iter().map(String::as_str).chain(names.iter().copied()).enumerate() {
            if line.len() + word.len() > share && place > 0 {
                break;
            }
            line.extend([" ", &summary(word, 81)]);
        }
        line
    };
    let new_state = if before.is_some() { " new or changed" } else { "" };
    let new =
        toolbox.catalog.servers.iter().filter_map(|server| Some(line(server, changed.get(server.name())?, new_state)));
    let old_servers = before.into_iter().flat_map(|before| &before.catalog.servers);
    let lines: Vec<_> =
        new.chain(old_servers.filter_map(|server| Some(line(server, gone.get(server.name())?, " gone")))).collect();
    let heading = if before.is_some() { "The MCP tools that tool_search finds have changed." } else { DEFERRAL };
    (!lines.is_empty()).then(|| format!("{heading}\n{}", lines.join("\n")))
}
