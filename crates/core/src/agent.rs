//! The task that owns the conversation and takes one input after another.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use qwen_llm::{Message, Part};
use qwen_mcp_host::Status;
use qwen_settings::Mode;
use serde_json::Value;
use tokio::time::Instant;

use crate::briefing::Briefing;
use crate::history::{self, History};
use crate::prompt::{note_of, reminder};
use crate::shared::{Shared, Waiting, lock};
use crate::{Event, Input, Options, Resume, Stop, ToolOutcome, ToolStatus, commands, mentions, tools};

const INTERRUPTED: &str = "The call was interrupted. Whether it had any effect is unknown.";

pub struct Agent {
    pub shared: Arc<Shared>,
    pub history: History,
    /// Made for the first request, and again whenever the history starts over.
    pub briefing: Option<Briefing>,
    /// What the model has said so far of the reply that it is writing.
    pub unfinished_reply: String,
    pub started: Instant,
    /// The reload after which the history was last told of the secrets.
    secrets_as_of: u64,
}

impl Agent {
    pub fn new(shared: Arc<Shared>, history: History) -> Self {
        Self {
            shared,
            history,
            briefing: None,
            unfinished_reply: String::new(),
            started: Instant::now(),
            secrets_as_of: 0,
        }
    }

    pub async fn serve(mut self, notices: Vec<String>) {
        let shared = self.shared.clone();
        for notice in notices {
            shared.notice(notice).await;
        }
        loop {
            self.publish_context();
            let next = lock(&shared.inbox).waiting.pop_front();
            let Some(Waiting { input, interrupt, .. }) = next else {
                shared.inbox_filled.notified().await;
                continue;
            };
            shared.emit(Event::TurnStarted).await;
            let limit = shared.options.max_wall_time;
            let deadline = self.started + limit.unwrap_or_default();
            // Dropping the turn is what cancels its request, its calls and its questions.
            let outcome = tokio::select! {
                biased;
                () = interrupt.cancelled() => Err(Stop::Interrupted),
                () = tokio::time::sleep_until(deadline), if limit.is_some() => Err(Stop::TimeLimit(limit.unwrap_or_default())),
                outcome = AssertUnwindSafe(self.take(input)).catch_unwind() => outcome.unwrap_or_else(|_| {
                    Err(Stop::failed("a bug in qwen ended this turn\nhint: the conversation is saved; please report the panic"))
                }),
            };
            self.close_what_is_open().await;
            self.publish_context();
            shared.emit(Event::TurnEnded(outcome)).await;
        }
    }

    async fn take(&mut self, input: Input) -> Result<Option<Value>, Stop> {
        if !self.shared.options.interactive {
            // The user was told to log in from a shell, and may have done so since the last turn.
            let (host, catalog) = (&self.shared.host, self.shared.host.catalog());
            let locked = catalog.servers.iter().filter(|server| matches!(server.status, Status::NeedsLogin(_)));
            futures::future::join_all(locked.map(|server| host.reconnect(server.name()))).await;
            host.settled().await;
        }
        self.shared.emit(Event::User(if input.shell { format!("!{}", input.text) } else { input.text.clone() })).await;
        if input.shell {
            let outcome = tools::run_for_user(&self.shared, &input.text).await;
            self.record(Message::user(reminder(&format!("The user ran `{}`:\n{}", input.text, outcome.text())))).await;
            return Ok(None);
        }
        let messages = match commands::run(self, &input).await? {
            Some(messages) => messages,
            None => {
                self.shared.model()?;
                vec![mentions::expand(&self.shared, input).await?]
            }
        };
        if messages.is_empty() {
            return Ok(None);
        }
        for message in messages {
            self.record(message).await;
        }
        self.run_turn().await
    }

    pub async fn record(&mut self, message: Message) {
        let reloads = self.shared.state.borrow().reloads;
        if std::mem::replace(&mut self.secrets_as_of, reloads) != reloads {
            self.history.hide(self.shared.settings().secrets());
        }
        self.history.hide(self.shared.tokens());
        if let Some(warning) = self.history.push(message) {
            self.shared.notice(warning).await;
        }
    }

    pub async fn record_result(&mut self, outcome: ToolOutcome) {
        let (call, is_error) = (outcome.call, outcome.status != ToolStatus::Done);
        self.record(Message::Tool {
            call_id: call.id.clone(),
            name: call.name.clone(),
            parts: outcome.parts,
            is_error,
        })
        .await;
    }

    /// Keeps the words of a reply that was cut short, and gives each call that lacks a result one.
    async fn close_what_is_open(&mut self) {
        let said = std::mem::take(&mut self.unfinished_reply);
        if !said.trim().is_empty() {
            self.record(Message::assistant(said)).await;
        }
        let open = std::mem::take(&mut *lock(&self.shared.open_calls));
        for call in open.iter().rev() {
            let parts = vec![Part::text(INTERRUPTED)];
            let outcome =
                ToolOutcome { call: call.clone(), status: ToolStatus::Interrupted, parts, display: Default::default() };
            self.shared.emit(Event::ToolFinished(outcome)).await;
        }
        let answered =
            self.history.messages().iter().rev().take_while(|message| matches!(message, Message::Tool { .. })).count();
        let Some(Message::Assistant(said)) = self.history.messages().iter().nth_back(answered) else { return };
        for call in said.calls.clone().into_iter().skip(answered) {
            let text = if open.iter().any(|open| open.id == call.id) {
                INTERRUPTED
            } else {
                "The turn ended before this call had a result."
            };
            self.record(Message::Tool {
                call_id: call.id,
                name: call.name,
                parts: vec![Part::text(text)],
                is_error: true,
            })
            .await;
        }
    }

    /// Goes on in a new conversation, or in a saved one.
    pub async fn switch_conversation(&mut self, resume: Option<Resume>) -> Result<(), Stop> {
        let options = Options { resume, record: self.shared.options.record, ..Options::default() };
        let mut notices = Vec::new();
        self.history = History::start(&self.shared.settings(), &options, &mut notices).map_err(Stop::failed)?;
        self.briefing = None;
        self.shared.workspace.forget_reads();
        self.shared.state.send_modify(|state| state.id.clone_from(&self.history.id));
        let replay = if self.shared.options.interactive {
            history::replay(self.history.messages(), &self.shared.mask())
        } else {
            Vec::new()
        };
        for event in [Event::Reset].into_iter().chain(replay).chain(notices.into_iter().map(Event::Notice)) {
            self.shared.emit(event).await;
        }
        Ok(())
    }

    /// A note for the model if the conversation, which may be a resumed one, last told it of another mode.
    pub fn mode_note(&self) -> Option<&'static str> {
        const OFF: &str = "Plan mode is off: you may now make changes.";
        const ON: &str = "Plan mode is on: only read, change nothing, and answer with a plan for the user to approve.";
        let told = self.history.messages().iter().rev().find_map(|message| match message {
            Message::User { parts } => {
                note_of(parts.first()?.as_text()?).map(str::trim).filter(|note| [ON, OFF].contains(note))
            }
            _ => None,
        });
        Some(if self.shared.mode() == Mode::Plan { ON } else { OFF }).filter(|&due| due != told.unwrap_or(OFF))
    }

    pub fn context_used(&self) -> u64 {
        self.history.tokens(self.briefing.as_ref().map_or(0, |briefing| briefing.tokens))
    }

    pub fn publish_context(&self) {
        let (used, window) = (self.context_used(), self.shared.model().map_or(0, |model| model.context_window()));
        self.shared.state.send_modify(|state| (state.context_used, state.context_window) = (used, window));
    }
}
