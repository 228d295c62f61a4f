//! The MCP tools of one catalog, under the names that the model knows them by.

use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use qwen_llm::{ToolSpec, wire_name};
use qwen_mcp_host::{Catalog, Server, Tool};
use qwen_platform::text::ends;
use qwen_settings::Settings;
use serde_json::Value;

use super::validate::Validators;
use crate::Options;
use crate::permission::Policy;
use crate::search::Index;

const MAX_DESCRIPTION_BYTES: usize = 4096;

pub struct Toolbox {
    pub catalog: Arc<Catalog>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) validators: Validators,
    /// From each alias to the places of its server and its tool.
    places: IndexMap<String, (usize, usize)>,
    index: OnceLock<Index>,
}

#[derive(Clone, Copy)]
pub struct McpTool<'a> {
    pub alias: &'a str,
    pub server: &'a Server,
    pub tool: &'a Tool,
}

impl McpTool<'_> {
    pub(crate) fn spec(&self) -> ToolSpec {
        let description = Some(&self.tool.description).filter(|text| !text.is_empty()).or(self.tool.title.as_ref());
        let description = ends(description.map_or("", String::as_str), MAX_DESCRIPTION_BYTES).into_owned();
        ToolSpec { name: self.alias.into(), description, schema: self.tool.input_schema() }
    }

    /// The definition as text, for a message.
    pub(crate) fn definition(&self) -> String {
        let ToolSpec { name, description, mut schema } = self.spec();
        schema.as_object_mut().map(|schema| schema.shift_remove("$schema"));
        serde_json::json!({"name": name, "description": description, "parameters": schema}).to_string()
    }
}

/// About how many tokens a server's tools and instructions take when they are declared.
pub fn context_cost(server: &Server) -> u64 {
    let tools: usize =
        server.tools.iter().map(|tool| McpTool { alias: &tool.name, server, tool }.definition().len()).sum();
    (tools + server.instructions.as_deref().map_or(0, str::len)) as u64 / 4
}

impl Toolbox {
    /// How many matches a search gives, unless it asks for more.
    pub const USUAL_RESULTS: usize = 5;

    pub(crate) fn new(catalog: Arc<Catalog>, policy: Arc<Policy>) -> Self {
        let mut places = IndexMap::new();
        for (server_place, server) in catalog.servers.iter().enumerate() {
            for (tool_place, tool) in server.tools.iter().enumerate() {
                let mut name = format!("mcp__{}__{}", server.name(), tool.name);
                // Server `a` with tool `b__c` and server `a__b` with tool `c` spell alike. The later gets a hash.
                while places.contains_key(&*wire_name(&name)) {
                    name.push('.');
                }
                let alias = wire_name(&name).into_owned();
                if policy.offers_mcp(server.name(), Some((&tool.name, &alias))) {
                    places.insert(alias, (server_place, tool_place));
                }
            }
        }
        Self { catalog, policy, validators: Validators::default(), places, index: OnceLock::new() }
    }

    /// The tools that a session with these settings would have.
    pub fn of(catalog: Arc<Catalog>, settings: &Settings) -> Result<Self, String> {
        Ok(Self::new(catalog, Arc::new(Policy::new(settings, &Options::default(), &[])?)))
    }

    pub(crate) fn is_of(&self, catalog: &Arc<Catalog>, policy: &Arc<Policy>) -> bool {
        Arc::ptr_eq(&self.catalog, catalog) && Arc::ptr_eq(&self.policy, policy)
    }

    pub fn tools(&self) -> impl Iterator<Item = McpTool<'_>> + Clone {
        (0..self.places.len()).filter_map(|place| self.at(place))
    }

    fn at(&self, place: usize) -> Option<McpTool<'_>> {
        let (alias, &(server, tool)) = self.places.get_index(place)?;
        let server = &self.catalog.servers[server];
        Some(McpTool { alias, server, tool: &server.tools[tool] })
    }

    /// By its alias, or by the full name that the alias stands for.
    pub fn find(&self, name: &str) -> Option<McpTool<'_>> {
        self.at(self.places.get_index_of(&*wire_name(name))?)
    }

    /// The tools that match some words, the best first.
    pub fn search(&self, query: &str) -> impl Iterator<Item = McpTool<'_>> {
        let index = self.index.get_or_init(|| {
            let fields = |McpTool { server, tool, .. }| {
                let mut parameters = String::new();
                describe_parameters(&tool.input_schema(), &mut parameters);
                let server = format!("{} {}", server.name(), server.description().unwrap_or_default());
                [
                    server,
                    tool.name.clone(),
                    format!("{} {}", tool.title.as_deref().unwrap_or_default(), tool.description),
                    parameters,
                ]
            };
            Index::new(self.tools().map(fields))
        });
        index.search(query).into_iter().filter_map(|place| self.at(place))
    }
}

fn describe_parameters(schema: &Value, text: &mut String) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let choices = property["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        text.extend(
            [name.as_str()]
                .into_iter()
                .chain(property["description"].as_str())
                .chain(choices)
                .flat_map(|word| [word, " "]),
        );
        describe_parameters(property, text);
    }
}
