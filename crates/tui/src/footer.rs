//! The footer, its pill, and what is said when a server changes.

use qwen_core::State;
use qwen_core::mcp::{BlockedKind, Catalog, Server, Status};
use qwen_core::settings::Mode;
use qwen_platform::text::{count, summary};

use crate::line::{BOLD, CYAN, DIM, GREEN, Line, PLAIN, RED, YELLOW, line};
use crate::transcript::Transcript;

pub fn footer(folder: &str, state: &State, catalog: &Catalog, hint: Option<&str>, width: usize) -> Vec<Line> {
    let mode = match state.mode {
        Mode::Default => DIM,
        Mode::Plan => CYAN | BOLD,
        Mode::AutoEdit => GREEN | BOLD,
        Mode::Yolo => RED | BOLD,
    };
    let mut facts = line(summary(state.model.as_deref().unwrap_or("no model"), 28), DIM)
        .with(" · ", DIM)
        .with(state.mode.name(), mode);
    if let Some(percent) = (state.context_used * 100).checked_div(state.context_window) {
        facts = facts.with(" · ", DIM).with(format!("{percent}% context"), if percent >= 80 { YELLOW } else { DIM });
    }
    let (pill, mut folder) = (pill(catalog), line(folder, DIM));
    let room = width.saturating_sub(facts.width() + 5);
    if folder.width() > room.saturating_sub(pill.width() + 2) {
        folder = line(folder.text().rsplit(['/', '\\']).next().unwrap_or_default(), DIM).cut(room.max(1));
    }
    let left =
        line("  ", PLAIN).join(hint.map_or_else(
            || if room < 4 { facts } else { folder.with(" · ", DIM).join(facts) },
            |hint| line(hint, PLAIN),
        ));
    let start = width.saturating_sub(pill.width());
    match () {
        () if pill.is_empty() => vec![left],
        () if left.width() + 2 <= start => vec![left.pad(start).join(pill)],
        () => vec![left, Line::default().pad(start).join(pill)],
    }
}

fn pill(catalog: &Catalog) -> Line {
    let number = |fits: &dyn Fn(&Status) -> bool| catalog.servers.iter().filter(|server| fits(&server.status)).count();
    if number(&|status| *status == Status::Starting) > 0 {
        let ready = number(&|status| matches!(status, Status::Ready | Status::Idle));
        return line(
            format!("{ready}/{} MCP servers ready", number(&|status| !matches!(status, Status::Blocked(_)))),
            CYAN,
        );
    }
    let mut troubles = catalog.servers.iter().filter_map(|server| trouble(&server.status));
    let Some(first) = troubles.next() else { return Line::default() };
    let (number, word) =
        troubles.fold((1, first), |(number, word), next| (number + 1, if next == word { word } else { "in trouble" }));
    line(format!("{} {word} · /mcp", count(number, "MCP server")), if word == "failed" { RED } else { YELLOW })
}

fn trouble(status: &Status) -> Option<&'static str> {
    match status {
        Status::Failed(_) => Some("failed"),
        Status::Restarting(_) => Some("restarting"),
        Status::NeedsLogin(_) => Some("awaiting login"),
        Status::Blocked(blocked) if blocked.kind == BlockedKind::Invalid => Some("failed"),
        Status::Blocked(blocked) if blocked.kind == BlockedKind::PendingApproval => Some("awaiting approval"),
        Status::Starting | Status::Ready | Status::Idle | Status::Blocked(_) => None,
    }
}

/// Tells of restarts and of changes to the settings. How discovery goes is for the pill.
pub fn announce(old: &Catalog, new: &Catalog, transcript: &mut Transcript) {
    let about = |server: &Server, news: &str| format!("MCP server \"{}\" {news}", server.name());
    for server in old.servers.iter().filter(|server| new.server(server.name()).is_none()) {
        transcript.note(&about(server, "was removed."));
    }
    for server in &new.servers {
        let Some(before) = old.server(server.name()) else {
            transcript.note(&about(server, "was added."));
            continue;
        };
        match (&before.status, &server.status) {
            (Status::Blocked(_), Status::Blocked(_)) => {}
            (_, Status::Blocked(blocked)) if blocked.kind == BlockedKind::Disabled => {
                transcript.note(&about(server, "was disabled."));
            }
            (Status::Blocked(blocked), _) if blocked.kind == BlockedKind::Disabled => {
                transcript.note(&about(server, "was enabled."));
            }
            (Status::Blocked(_), _) | (_, Status::Blocked(_)) => {}
            _ if before.config.entry() != server.config.entry() => transcript.note(&about(server, "has new settings.")),
            (Status::Restarting(_), Status::Restarting(_)) => {}
            (_, Status::Restarting(failure)) => {
                transcript.warn(&about(server, &format!("is restarting: {}", failure.reason)))
            }
            (Status::Restarting(_), Status::Ready) => transcript.note(&about(server, "is back.")),
            (Status::Ready | Status::Restarting(_), Status::Failed(failure)) => {
                transcript.error(&about(server, &format!("has stopped: {}", failure.reason)));
            }
            _ => {}
        }
    }
}
