//! `qwen mcp list` and `reconnect`.

use std::io;
use std::sync::Arc;

use futures::future::join_all;
use qwen_mcp_host::{BlockedKind, Host, Server, Status};
use qwen_platform::text::{count, summary};
use serde_json::{Value, json};

use super::emit_json;
use crate::output::say;

pub const NO_SERVERS: &str = "No MCP servers are configured. Add one with `qwen mcp add`.";

pub async fn list(host: &Host, json: bool) -> anyhow::Result<bool> {
    host.settled().await;
    let servers = &host.catalog().servers;
    if json {
        emit_json(&servers.iter().map(|server| to_json(server)).collect())?;
    } else {
        show_all(servers)?;
    }
    Ok(true)
}

pub async fn reconnect(host: &Host, name: Option<&str>) -> anyhow::Result<bool> {
    let servers = connect(host, name).await?;
    show_all(&servers)?;
    let is_skipped = |server: &Server| name.is_none() && matches!(server.status, Status::Blocked(_));
    Ok(servers.iter().all(|server| server.status == Status::Ready || is_skipped(server)))
}

/// Tries one server or all of them, lazy ones too. Each one's status says how it went.
pub async fn connect(host: &Host, name: Option<&str>) -> anyhow::Result<Vec<Arc<Server>>> {
    let chosen =
        name.map_or_else(|| Ok(host.catalog().servers.clone()), |name| host.server(name).map(|one| vec![one]))?;
    let attempt =
        async |server: &Arc<Server>| host.connect(server.name()).await.or_else(|_| host.server(server.name()));
    Ok(join_all(chosen.iter().map(attempt)).await.into_iter().collect::<Result<_, _>>()?)
}

fn show_all(servers: &[Arc<Server>]) -> io::Result<()> {
    if servers.is_empty() {
        return say(NO_SERVERS);
    }
    for server in servers {
        say(headline(server))?;
        show_trouble(server)?;
    }
    Ok(())
}

pub fn headline(server: &Server) -> String {
    let (mark, state) = match &server.status {
        Status::Ready => ('✓', format!("Connected, {}", counts(server))),
        Status::Idle => ('○', format!("Idle until used, {}", counts(server))),
        Status::Blocked(blocked) => match blocked.kind {
            BlockedKind::Disabled => ('●', "Disabled".into()),
            BlockedKind::PendingApproval => ('●', "Pending approval".into()),
            BlockedKind::Rejected => ('●', "Rejected".into()),
            BlockedKind::Untrusted => ('●', "Not trusted".into()),
            BlockedKind::Invalid => ('✗', "Disconnected".into()),
        },
        _ => ('✗', "Disconnected".into()),
    };
    let transport = server.transport.map(|transport| format!(" ({transport})")).unwrap_or_default();
    format!("{mark} {}: {}{transport} - {state}", summary(server.name(), 200), summary(&server.config.target, 2000))
}

pub fn counts(server: &Server) -> String {
    let others =
        [(server.prompts.len(), "prompt"), (server.resources.len(), "resource"), (server.templates.len(), "template")];
    let others = others.into_iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(number, noun));
    std::iter::once(count(server.tools.len(), "tool")).chain(others).collect::<Vec<_>>().join(", ")
}

pub fn show_trouble(server: &Server) -> io::Result<()> {
    let line = |label: &str, text: &str| say(format_args!("    {label}{}", summary(text, 2000)));
    if let Status::Blocked(blocked) = &server.status {
        line("", &blocked.reason)?;
    }
    if let Some(failure) = server.status.failure() {
        line("", &failure.reason)?;
        failure.stderr.iter().try_for_each(|text| say(format_args!("    stderr: {text}")))?;
        failure.hint.iter().try_for_each(|hint| line("hint: ", hint))?;
    }
    server.warnings.iter().try_for_each(|warning| line("warning: ", warning))
}

pub fn to_json(server: &Server) -> Value {
    let (status, blocked) = match &server.status {
        Status::Ready => ("connected", None),
        Status::Idle => ("idle", None),
        Status::NeedsLogin(_) => ("needs_login", None),
        Status::Starting | Status::Restarting(_) | Status::Failed(_) => ("disconnected", None),
        Status::Blocked(blocked) => {
            let status = match blocked.kind {
                BlockedKind::Disabled => "disabled",
                BlockedKind::PendingApproval => "pending_approval",
                BlockedKind::Rejected => "rejected",
                BlockedKind::Untrusted => "untrusted",
                BlockedKind::Invalid => "invalid",
            };
            (status, Some(&blocked.reason))
        }
    };
    let (config, failure) = (&server.config, server.status.failure());
    json!({
        "name": config.name,
        "status": status,
        "source": config.source,
        "file": config.file.as_ref().map(|file| file.to_string_lossy()),
        "target": config.target,
        "transport": server.transport,
        "protocolVersion": server.protocol_version,
        "startupMs": server.startup.map(|time| time.as_millis()),
        "tools": server.tools.len(),
        "prompts": server.prompts.len(),
        "resources": server.resources.len(),
        "templates": server.templates.len(),
        "contextTokens": qwen_core::context_cost(server),
        "error": blocked.or(failure.map(|failure| &failure.reason)),
        "hint": failure.and_then(|failure| failure.hint.as_ref()),
        "stderr": failure.map_or(&[][..], |failure| &failure.stderr),
        "warnings": server.warnings,
    })
}
