//! `qwen mcp tools`, `prompts` and `resources`.

use std::sync::Arc;

use qwen_core::Toolbox;
use qwen_mcp_host::{BlockedKind, Catalog, Host, Resource, Server, Status, Tool};
use qwen_platform::text::summary;
use qwen_settings::Settings;
use serde_json::{Value, json};

use super::{Listing, emit_masked_json};
use crate::output::{say, tell, warn};

pub struct Item {
    /// How it is used: a name with its arguments, or a URI.
    usage: String,
    description: String,
    json: Value,
}

pub async fn run(
    host: &Host,
    settings: &Settings,
    listing: &Listing,
    items: fn(&Server) -> Vec<Item>,
) -> anyhow::Result<bool> {
    let servers = servers(host, listing).await?;
    show(
        settings,
        listing,
        &servers,
        servers.iter().flat_map(|server| items(server).into_iter().map(|item| (server.name(), item))).collect(),
    )
}

pub async fn search(host: &Host, settings: &Settings, listing: &Listing, query: &str) -> anyhow::Result<bool> {
    let servers = servers(host, listing).await?;
    let toolbox = Toolbox::of(Catalog { servers: servers.clone() }.into(), settings).map_err(anyhow::Error::msg)?;
    let found = toolbox.search(query).take(Toolbox::USUAL_RESULTS);
    show(settings, listing, &servers, found.map(|mcp| (mcp.server.name(), tool(mcp.tool))).collect())
}

async fn servers(host: &Host, listing: &Listing) -> anyhow::Result<Vec<Arc<Server>>> {
    Ok(match &listing.server {
        Some(name) => vec![host.connect(name).await?],
        None => {
            host.settled().await;
            // Logins that are under way do not count against being settled.
            for server in host.catalog().servers.iter().filter(|server| server.status != Status::Idle && listing.login)
            {
                host.connect(server.name()).await.ok();
            }
            host.catalog().servers.clone()
        }
    })
}

fn show(
    settings: &Settings,
    listing: &Listing,
    servers: &[Arc<Server>],
    all: Vec<(&str, Item)>,
) -> anyhow::Result<bool> {
    let secrets = settings.mask();
    for server in servers {
        let is_off = matches!(&server.status, Status::Blocked(blocked) if blocked.kind == BlockedKind::Disabled);
        for warning in server.status.trouble().filter(|_| !is_off).iter().chain(&server.warnings) {
            warn(format_args!("server \"{}\": {warning}", server.name()));
        }
    }
    if listing.json {
        let with_server = |(server, mut item): (&str, Item)| {
            item.json["server"] = server.into();
            item.json
        };
        emit_masked_json(&all.into_iter().map(with_server).collect(), secrets)?;
    } else if all.is_empty() {
        tell("note", "there are none");
    } else {
        for (server, item) in all {
            let server = if listing.server.is_some() { String::new() } else { format!("{server} ") };
            let (usage, description) =
                (summary(&secrets.mask(&(server + &item.usage)), 2000), summary(&secrets.mask(&item.description), 120));
            say(if description.is_empty() { usage } else { format!("{usage} - {description}") })?;
        }
    }
    Ok(servers.iter().all(|server| server.status.failure().is_none()))
}

pub fn tools(server: &Server) -> Vec<Item> {
    server.tools.iter().map(tool).collect()
}

fn tool(tool: &Tool) -> Item {
    let json = tool.definition();
    Item { usage: signature(&tool.name, &json["inputSchema"]), description: tool.description.clone(), json }
}

/// Such as `search(query, limit?)`.
pub fn signature(name: &str, schema: &Value) -> String {
    let is_required = |key: &str| schema["required"].as_array().is_some_and(|all| all.iter().any(|name| name == key));
    let keys = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
    let keys: Vec<_> = keys.map(|key| if is_required(key) { key.clone() } else { format!("{key}?") }).collect();
    format!("{name}({})", keys.join(", "))
}

pub fn prompts(server: &Server) -> Vec<Item> {
    let item = |prompt: &qwen_mcp_host::Prompt| Item {
        usage: prompt.usage(),
        description: prompt.description.clone(),
        json: json!(prompt),
    };
    server.prompts.iter().map(item).collect()
}

pub fn resources(server: &Server) -> Vec<Item> {
    let item = |resource: &Resource, is_template: bool| {
        let mut json = json!(resource);
        json["template"] = is_template.into();
        let mime = resource.mime.as_ref().map(|mime| format!(" ({mime})")).unwrap_or_default();
        let name = resource.title.as_ref().unwrap_or(&resource.name);
        let description = if resource.description.is_empty() { name } else { &resource.description }.clone();
        Item { usage: format!("{}{mime}", resource.uri), description, json }
    };
    let templates = server.templates.iter().map(|template| item(template, true));
    server.resources.iter().map(|resource| item(resource, false)).chain(templates).collect()
}
