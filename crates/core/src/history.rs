//! The conversation, in memory and on disk.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use qwen_llm::{Message, Part, Reply, Usage};
use qwen_platform::text::Secrets;
use qwen_settings::Settings;

use crate::prompt::is_reminder;
use crate::store::{Log, Record, Saved, StoreError};
use crate::{Event, Options, Resume, ToolOutcome, ToolStatus, ToolUse};

pub struct History {
    pub id: String,
    messages: Vec<Message>,
    log: Option<Log>,
    /// Whether the last write failed.
    unsaved: bool,
    /// The size of `messages`, as guessed from their length.
    estimate: u64,
    /// What the provider counted for the last request and its reply, and the estimate at that time.
    counted: Option<(u64, u64)>,
}

impl History {
    pub fn start(settings: &Settings, options: &Options, notices: &mut Vec<String>) -> Result<Self, StoreError> {
        let paths = &settings.paths;
        let record = options.record.or(settings.values.general.chat_recording).unwrap_or(true);
        let resumed = match &options.resume {
            Some(Resume::Id(id)) => Some(id.clone()),
            Some(Resume::Latest) => Saved::list(paths).into_iter().next().map(|saved| saved.id),
            None => None,
        };
        if options.resume.is_some() && resumed.is_none() {
            notices.push("this folder has no saved conversation, so a new one starts".into());
        }
        let mut messages = Vec::new();
        if let Some(id) = resumed {
            let (log, damaged);
            (log, messages, damaged) = Log::open(paths, &id, settings.secrets(), record && !options.fork)?;
            if damaged > 0 {
                notices.push(format!(
                    "skipped {} of the saved conversation",
                    qwen_platform::text::count(damaged, "damaged line")
                ));
            }
            if !options.fork {
                return Ok(Self::new(id, messages, record.then_some(log)));
            }
        }
        let id = options.session_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let log = record.then(|| Log::create(paths, &id, settings.secrets())).transpose()?;
        let mut history = Self::new(id, Vec::new(), log);
        if !messages.is_empty() {
            notices.extend(history.replace(messages));
        }
        Ok(history)
    }

    fn new(id: String, messages: Vec<Message>, log: Option<Log>) -> Self {
        let estimate = messages.iter().map(Message::estimated_tokens).sum();
        Self { id, messages, log, unsaved: false, estimate, counted: None }
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Returns a warning the first time that it cannot be saved.
    pub fn push(&mut self, message: Message) -> Option<String> {
        let warning = self.save(&Record::Message(Cow::Borrowed(&message)));
        self.estimate += message.estimated_tokens();
        self.messages.push(message);
        warning
    }

    pub fn replace(&mut self, messages: Vec<Message>) -> Option<String> {
        let warning = self.save(&Record::Replace(Cow::Borrowed(&messages)));
        *self = Self { unsaved: self.unsaved, ..Self::new(std::mem::take(&mut self.id), messages, self.log.take()) };
        warning
    }

    fn save(&mut self, record: &Record) -> Option<String> {
        let error = self.log.as_mut()?.append(record).err();
        let was_unsaved = std::mem::replace(&mut self.unsaved, error.is_some());
        let error = error.filter(|_| !was_unsaved)?;
        Some(format!(
            "the conversation is not being saved: {error}\nhint: make room on the disk; it is all saved with the next message"
        ))
    }

    pub fn hide(&mut self, secrets: Vec<(String, String)>) {
        if let Some(log) = &mut self.log {
            log.hide(secrets);
        }
    }

    /// Takes the provider's count for all that is here.
    pub fn note_usage(&mut self, usage: Usage) {
        self.counted = (usage.input > 0).then_some((usage.input.saturating_add(usage.output), self.estimate));
    }

    /// The size of the next request, in which the system prompt and the tools take about `overhead`.
    pub fn tokens(&self, overhead: u64) -> u64 {
        self.counted.map_or(overhead + self.estimate, |(counted, then)| counted.saturating_add(self.estimate - then))
    }
}

/// `messages` as the events that a front end would have seen.
pub fn replay(messages: &[Message], secrets: &Secrets) -> Vec<Event> {
    let mut events = Vec::new();
    let mut calls = HashMap::new();
    for message in messages {
        match message {
            Message::User { parts } => {
                let typed = parts.first().and_then(Part::as_text).filter(|text| !is_reminder(text));
                events.extend(typed.map(|text| Event::User(secrets.mask(text).into())));
            }
            Message::Assistant(said) => {
                calls.extend(said.calls.iter().map(|call| (&call.id, call)));
                events.push(Event::Reply(
                    Reply { message: said.clone(), usage: Usage::default(), truncated: false },
                    Duration::ZERO,
                ));
            }
            Message::Tool { call_id, parts, is_error, .. } => {
                let Some(call) = calls.remove(call_id) else { continue };
                let call = std::sync::Arc::new(ToolUse::new(call, None, None));
                let status = if *is_error { ToolStatus::Failed } else { ToolStatus::Done };
                events.push(Event::ToolStarted(call.clone()));
                events.push(Event::ToolFinished(ToolOutcome {
                    call,
                    status,
                    parts: crate::tools::masked(parts.clone(), secrets),
                    display: Default::default(),
                }));
            }
        }
    }
    events
}
