//! `qwen mcp doctor`.

use qwen_mcp_host::{BlockedKind, Host, Server, Status};
use qwen_platform::text::count;
use qwen_settings::Settings;
use serde_json::json;

use super::{emit_json, status};
use crate::output::say;

const OFFERS_NOTHING: &str = "it offers no tools, prompts or resources; see `qwen mcp logs` for what it says";

pub async fn run(host: &Host, settings: &Settings, name: Option<&str>, json: bool) -> anyhow::Result<bool> {
    let servers: Vec<_> = status::connect(host, name).await?.iter().map(|server| examine(server)).collect();
    // A server that someone turned off is in order, unless it is the one in question.
    let is_well = |server: &Server| match &server.status {
        Status::Blocked(blocked) => {
            name.is_none() && matches!(blocked.kind, BlockedKind::Disabled | BlockedKind::Rejected)
        }
        status => *status == Status::Ready && server.warnings.is_empty(),
    };
    let troubled = servers.iter().filter(|server| !is_well(server)).count();
    let is_all_well = troubled == 0 && (name.is_some() || settings.warnings.is_empty());
    if json {
        let report = |server: &Server| {
            let mut report = status::to_json(server);
            report["ok"] = is_well(server).into();
            report["steps"] =
                server.steps.iter().map(|(step, time)| json!({ "name": step, "ms": time.as_millis() })).collect();
            report
        };
        let servers: Vec<_> = servers.iter().map(report).collect();
        emit_json(&json!({ "ok": is_all_well, "warnings": settings.warnings, "servers": servers }))?;
        return Ok(is_all_well);
    }
    for server in &servers {
        say(status::headline(server))?;
        let file =
            server.config.file.as_ref().map(|file| format!("{} ", settings.paths.short(file))).unwrap_or_default();
        say(format_args!("    from {file}({})", server.config.source))?;
        for (step, time) in &server.steps {
            let version = server.protocol_version.as_ref().filter(|_| *step == "handshake");
            let version = version.map(|version| format!(", revision {version}")).unwrap_or_default();
            say(format_args!("    {step}: {} ms{version}", time.as_millis()))?;
        }
        status::show_trouble(server)?;
        say("")?;
    }
    say(match troubled {
        0 if !is_all_well => "The settings need attention; see the warnings above.".into(),
        0 if servers.is_empty() => status::NO_SERVERS.into(),
        0 => "No trouble found.".into(),
        _ => format!("Trouble in {troubled} of {}.", count(servers.len(), "server")),
    })?;
    Ok(is_all_well)
}

fn examine(server: &Server) -> Server {
    let mut server = server.clone();
    let offered = [
        server.tools.len(),
        server.hidden_tools.len(),
        server.prompts.len(),
        server.resources.len(),
        server.templates.len(),
    ];
    if server.status == Status::Ready && offered == [0; 5] {
        server.warnings.push(OFFERS_NOTHING.into());
    }
    server
}
