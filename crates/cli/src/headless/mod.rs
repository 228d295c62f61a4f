//! Runs with no interface: one prompt, or a program that drives us over stream-json.

mod control;
mod input;
mod messages;
mod stats;
mod text;

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use qwen_core::{Approval, Decision, Event, Options, Question, Session, Stop};
use qwen_mcp_host::{BlockedKind, Catalog, Status};
use qwen_settings::Settings;
use tokio::sync::mpsc::Receiver;

use self::control::Control;
pub use self::control::refuse;
use self::messages::Messages;
use self::text::Text;
use crate::args::{AgentArgs, InputFormat, OutputFormat};
use crate::output::warn;

/// How long an interrupted run may take to cancel its calls, if its reader has stalled.
const SIGNAL_GRACE: Duration = Duration::from_secs(2);

type Stdout = BufWriter<io::StdoutLock<'static>>;

enum Printer {
    Text(Text),
    Messages(Box<Messages>),
}

pub async fn run(
    args: &AgentArgs,
    prompt: Option<String>,
    settings: Settings,
    options: Options,
) -> anyhow::Result<ExitCode> {
    settings.held_notice().iter().for_each(warn);
    let driven = args.input_format == InputFormat::StreamJson;
    let input = if driven { prompt.map(Into::into) } else { Some(input::read_prompt(prompt).await?) };
    // Commands such as /import-config need no model; all else fails before any server starts.
    if options.model.is_none() && input.as_ref().is_none_or(|input: &qwen_core::Input| !input.text.starts_with('/')) {
        settings.model(None)?;
    }
    let printer = match args.output_format {
        OutputFormat::Text => Printer::Text(Text::new(options.output_schema.is_some())),
        format => {
            Printer::Messages(Box::new(Messages::new(format == OutputFormat::Json, args.include_partial_messages)))
        }
    };
    let (session, events) = Session::start(settings, options)?;
    let session = Arc::new(session);
    let mut control = driven.then(Control::new);
    match (&mut control, input) {
        (Some(control), Some(input)) => control.submit(input, &session),
        (None, Some(input)) => session.prompt(input),
        (_, None) => {}
    }
    let outcome = serve(&session, events, printer, control).await;
    session.close().await;
    outcome
}

async fn serve(
    session: &Arc<Session>,
    mut events: Receiver<Event>,
    mut printer: Printer,
    mut control: Option<Control>,
) -> anyhow::Result<ExitCode> {
    let mut stdout = BufWriter::with_capacity(32 << 10, io::stdout().lock());
    let (signalled, mut signal) = tokio::sync::watch::channel(None);
    let ending = qwen_platform::signal::ending()?;
    let watched = Arc::downgrade(session);
    // A task of its own, since this one blocks while stdout is full.
    tokio::spawn(async move {
        let code = ending.await;
        signalled.send_replace(Some(code));
        watched.upgrade().inspect(|session| session.interrupt());
        tokio::time::sleep(SIGNAL_GRACE).await;
        std::process::exit(code.into());
    });
    let mut said = HashSet::new();
    loop {
        if events.is_empty() {
            stdout.flush()?;
        }
        if control
            .as_ref()
            .is_some_and(|control| control.is_idle() && (control.is_closed() || signal.borrow().is_some()))
        {
            // SIGTERM is how the SDK closes an idle session.
            return Ok(ExitCode::SUCCESS);
        }
        let event = tokio::select! {
            Some(incoming) = async { control.as_mut()?.next().await } => {
                control.as_mut().map(|control| control.handle(incoming, session, &mut stdout)).transpose()?;
                continue;
            }
            Ok(()) = signal.changed() => continue,
            Some(event) = events.recv() => event,
        };
        match &mut printer {
            Printer::Text(text) => text.print(&event, &mut stdout)?,
            Printer::Messages(messages) => messages.print(&event, session, &mut stdout)?,
        }
        let mut warn_once = |line: String| {
            if said.insert(line.clone()) {
                warn(line)
            }
        };
        match event {
            Event::User(_) => server_troubles(&session.host().catalog()).into_iter().for_each(warn_once),
            Event::Notice(notice) => warn(notice),
            Event::Stream(qwen_llm::Event::Retrying { delay, reason, .. }) => {
                warn(format_args!("{reason}; trying again in {:.1} s", delay.as_secs_f32()))
            }
            Event::Ask(Question::Approval(approval)) => match &mut control {
                Some(control) => control.ask(approval, &mut stdout)?,
                None => {
                    warn_once(denial(&approval));
                    approval
                        .reply
                        .send(Decision::Deny("it needs approval, and nobody can be asked in this run".into()))
                        .ok();
                }
            },
            Event::TurnEnded(outcome) => {
                stdout.flush()?;
                match (&mut control, outcome) {
                    (_, _) if let Some(code) = *signal.borrow() => return Ok(code.into()),
                    (_, Err(limit @ (Stop::RequestLimit(_) | Stop::CallLimit(_) | Stop::TimeLimit(_))))
                    | (None, Err(limit)) => return Err(limit.into()),
                    (Some(control), _) => control.turn_ended(session, &mut stdout)?,
                    (None, Ok(_)) => return Ok(ExitCode::SUCCESS),
                }
            }
            _ => {}
        }
    }
}

/// A line for each server that is missing against the user's wishes, or whose entry has a flaw.
pub fn server_troubles(catalog: &Catalog) -> Vec<String> {
    let mut lines = Vec::new();
    for server in &catalog.servers {
        let is_wanted = !matches!(&server.status, Status::Blocked(blocked) if matches!(blocked.kind, BlockedKind::Disabled | BlockedKind::Rejected));
        let trouble = server.status.trouble().filter(|_| is_wanted);
        lines.extend(trouble.map(|trouble| format!("MCP server \"{}\" is not available: {trouble}", server.name())));
        let notes = server.config.launch.iter().flat_map(|launch| &launch.notes);
        lines.extend(notes.map(|note| format!("MCP server \"{}\": {note}", server.name())));
    }
    lines
}

fn denial(Approval { call, reason, rules, .. }: &Approval) -> String {
    let reason = reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let rules = if rules.is_empty() { call.name.clone() } else { rules.join(",") };
    let hint = if reason.ends_with("says to ask)") {
        "take that rule out of `permissions.ask` to allow it".into()
    } else {
        format!(
            "pass --allowed-tools {} to allow it, or -y to allow everything",
            shlex::try_quote(&rules).unwrap_or_default()
        )
    };
    format!("denied {}, which needs approval{reason}; {hint}", call.name)
}
