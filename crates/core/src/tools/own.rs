//! The tools that work on the session itself: resources, deferred tools, code and structured output.

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use qwen_llm::ToolSpec;
use qwen_platform::text::summary;
use qwen_tools::{BUILTINS, object};
use serde_json::{Value, json};

use super::call::{Product, Refusal};
use super::{Caller, TOOL_CALL, Toolbox, deferred};
use crate::{Options, ToolKind, ToolUse};

pub const STRUCTURED_OUTPUT: &str = "structured_output";

pub struct Own {
    name: &'static str,
    pub kind: ToolKind,
    description: &'static str,
    pub schema: fn(&Options) -> Value,
    when: When,
    pub run: for<'a> fn(&'a Caller<'a>, &'a ToolUse) -> BoxFuture<'a, Result<Product, Refusal>>,
}

/// When a tool is declared.
enum When {
    Resources,
    Deferred,
    /// While tools are deferred, unless `--core-tools` leaves it out.
    #[cfg(feature = "code-mode")]
    DeferredExtra,
    OutputSchema,
}

const OWN: &[Own] = &[
    Own {
        name: "list_mcp_resources",
        kind: ToolKind::Read,
        description: "List the resources and URI templates of MCP servers.",
        schema: |_| object(&[], json!({"server_name": {"type": "string"}})),
        when: When::Resources,
        run: |caller, call| {
            ready(Ok(list_resources(&caller.toolbox, call.arguments["server_name"].as_str()).into())).boxed()
        },
    },
    Own {
        name: "read_mcp_resource",
        kind: ToolKind::Read,
        description: "Read any URI from an MCP server: a listed one, a filled-in template or a link in a result.",
        schema: |_| {
            object(&["server_name", "uri"], json!({"server_name": {"type": "string"}, "uri": {"type": "string"}}))
        },
        when: When::Resources,
        run: |caller, call| {
            let [server, uri] = ["server_name", "uri"].map(|key| call.arguments[key].as_str().unwrap_or_default());
            caller.read_resource(server, uri).map(|parts| Ok(Product { parts: parts?, ..Product::default() })).boxed()
        },
    },
    Own {
        name: "tool_search",
        kind: ToolKind::Search,
        description: "Find MCP tools and get their schemas. The query is a few keywords, `select:NAME,NAME` for exact \
            tools, or `server:NAME` to list one server's tools.",
        schema: |_| object(&["query"], json!({"query": {"type": "string"}, "max_results": {"type": "integer"}})),
        when: When::Deferred,
        run: |caller, call| {
            ready(deferred::search(caller, &call.arguments).map(Product::from).map_err(Refusal::from)).boxed()
        },
    },
    Own {
        name: TOOL_CALL,
        kind: ToolKind::Other,
        description: "Call an MCP tool that tool_search has shown you, with arguments that fit its schema.",
        schema: |_| {
            let arguments = json!({"type": "object", "additionalProperties": true});
            object(&["name", "arguments"], json!({"name": {"type": "string"}, "arguments": arguments}))
        },
        when: When::Deferred,
        // A proper call is unwrapped before it gets here.
        run: |_, _| {
            ready(Err(Refusal::Failed("`name` must be the tool to call, not tool_call itself.".into()))).boxed()
        },
    },
    #[cfg(feature = "code-mode")]
    Own {
        name: "run_code",
        kind: ToolKind::Execute,
        description: "Run JavaScript that chains, loops over or filters MCP calls, so that their data stays out of your \
            context. `await tools[\"mcp__server__tool\"](args)` gives the result (parsed if it is JSON) or throws. You \
            see only what the code returns or logs. It has no files, network or timers.",
        schema: |_| {
            object(&["code"], json!({"code": {"type": "string", "description": "The body of an async function"}}))
        },
        when: When::DeferredExtra,
        run: |caller, call| super::code::run(caller, call).boxed(),
    },
    Own {
        name: STRUCTURED_OUTPUT,
        kind: ToolKind::Other,
        description: "Give your final answer. This is the only way to finish, and it ends your turn.",
        schema: |options| match options.output_schema.clone().unwrap_or_default() {
            schema if is_object_schema(&schema) => schema,
            schema => object(&["value"], json!({"value": schema})),
        },
        when: When::OutputSchema,
        run: |_, _| ready(Ok("The answer is accepted.".into())).boxed(),
    },
];

pub fn find(name: &str) -> Option<&'static Own> {
    OWN.iter().find(|own| own.name == name)
}

impl Own {
    /// A tool that is not declared just now may still stand in a resumed conversation, and does no harm.
    pub fn is_callable(&self, toolbox: &Toolbox, options: &Options) -> bool {
        match self.when {
            When::Deferred => toolbox.policy.offers(self.name),
            When::OutputSchema => options.output_schema.is_some(),
            _ => toolbox.policy.offers_builtin(self.name),
        }
    }

    fn is_declared(&self, toolbox: &Toolbox, deferred: bool) -> bool {
        match self.when {
            // The list of tools stays as it is once they are deferred, and a server with resources may come later.
            When::Resources => {
                deferred
                    || toolbox.catalog.servers.iter().any(|server| server.resources.len() + server.templates.len() > 0)
            }
            When::OutputSchema => true,
            _ => deferred,
        }
    }
}

/// Every tool but those of MCP servers.
pub fn own_specs(toolbox: &Toolbox, options: &Options, deferred: bool) -> Vec<ToolSpec> {
    let builtins =
        BUILTINS.iter().filter(|builtin| toolbox.policy.offers_builtin(builtin.name)).map(|builtin| builtin.spec());
    let own = OWN.iter().filter(|own| own.is_callable(toolbox, options) && own.is_declared(toolbox, deferred));
    builtins
        .chain(own.map(|own| ToolSpec {
            name: own.name.into(),
            description: own.description.into(),
            schema: (own.schema)(options),
        }))
        .collect()
}

/// The value in an accepted call of [`STRUCTURED_OUTPUT`].
pub fn structured_value(options: &Options, call: &ToolUse) -> Value {
    let is_wrapped = options.output_schema.as_ref().is_some_and(|schema| !is_object_schema(schema));
    if is_wrapped { call.arguments["value"].clone() } else { call.arguments.clone() }
}

fn is_object_schema(schema: &Value) -> bool {
    schema.get("type").is_none_or(|kind| kind == "object")
}

fn list_resources(toolbox: &Toolbox, only: Option<&str>) -> String {
    let wanted =
        |name: &str| only.is_none_or(|only| only.is_empty() || only == name) && toolbox.policy.offers_mcp(name, None);
    let mut lines = Vec::new();
    for server in toolbox.catalog.servers.iter().filter(|server| wanted(server.name())) {
        for (kind, resources) in [("Resources", &server.resources), ("URI templates", &server.templates)] {
            lines.extend((!resources.is_empty()).then(|| format!("{kind} of \"{}\":", server.name())));
            lines.extend(resources.iter().map(|resource| {
                format!("{} {}", resource.uri, summary(&format!("({}) {}", resource.name, resource.description), 200))
            }));
        }
    }
    if lines.is_empty() { "No resources are listed.".into() } else { lines.join("\n") }
}
