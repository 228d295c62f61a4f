//! The agent loop: ask the model, run its calls, and repeat until it has none.

use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use qwen_llm::{Assistant, Error, Message, Reply, Request, ToolCall};
use serde_json::Value;

use crate::agent::Agent;
use crate::briefing::Briefing;
use crate::prompt::reminder;
use crate::shared::lock;
use crate::tools::{self, Caller, STRUCTURED_OUTPUT};
use crate::{Event, Stop, ToolStatus, ToolUse, mentions};

pub const PARALLEL_CALLS: usize = 8;
/// A model that repeats the same failing calls this often will not get out of it.
const MAX_REPEATED_FAILURES: usize = 10;
const MAX_OUTPUT_REMINDERS: usize = 2;
const MAX_COMPACTIONS_PER_REQUEST: usize = 3;

impl Agent {
    pub async fn run_turn(&mut self) -> Result<Option<Value>, Stop> {
        let (mut failed_calls, mut repeats, mut reminders) = (Vec::new(), 0, 0);
        loop {
            let calls = self.ask_model().await?;
            let succeeded = self.run_calls(&calls).await?;
            if let Some(answer) = succeeded.iter().find(|call| call.name == STRUCTURED_OUTPUT) {
                return Ok(Some(tools::structured_value(&self.shared.options, answer)));
            }

            let failed: Vec<_> = calls
                .iter()
                .filter(|_| succeeded.is_empty())
                .map(|call| (call.name.clone(), call.arguments.clone()))
                .collect();
            repeats = if !failed.is_empty() && failed == failed_calls { repeats + 1 } else { 1 };
            failed_calls = failed;
            if repeats == MAX_REPEATED_FAILURES {
                return Err(Stop::Failed(format!(
                    "the model made the same failing call to {} {repeats} times, so the turn was stopped",
                    calls[0].name
                )));
            }

            if self.take_steering().await || !calls.is_empty() {
                continue;
            }
            if self.shared.options.output_schema.is_none() {
                return Ok(None);
            }
            if reminders == MAX_OUTPUT_REMINDERS {
                return Err(Stop::failed("the model gave no answer that fits --json-schema"));
            }
            reminders += 1;
            self.record(Message::user(reminder(&format!("Give your answer by calling {STRUCTURED_OUTPUT}.")))).await;
        }
    }

    /// Adds what the user typed meanwhile, and returns whether there was any.
    async fn take_steering(&mut self) -> bool {
        let mut any = false;
        loop {
            let Some(waiting) = lock(&self.shared.inbox).waiting.pop_front_if(|waiting| waiting.steers) else {
                return any;
            };
            self.shared.emit(Event::User(waiting.input.text.clone())).await;
            match mentions::expand(&self.shared, waiting.input).await {
                Ok(message) => {
                    self.record(message).await;
                    any = true;
                }
                Err(error) => self.shared.notice(format!("that message was not sent: {error}")).await,
            }
        }
    }

    /// Gets one reply into the history, compacting if need be, and returns its calls.
    async fn ask_model(&mut self) -> Result<Vec<ToolCall>, Stop> {
        let shared = self.shared.clone();
        let limit =
            shared.options.max_requests.or(shared.settings().values.model.max_session_turns).filter(|&limit| limit > 0);
        if let Some(limit) = limit.map(i64::unsigned_abs).filter(|&limit| shared.state.borrow().requests >= limit) {
            return Err(Stop::RequestLimit(limit));
        }
        shared.host.refreshed().await;
        self.brief().await;
        if self.is_nearly_full() {
            match self.compact("", false).await {
                // The request may fit all the same.
                Err(error) => shared.notice(format!("the conversation could not be compacted: {error}")).await,
                Ok(_) => self.brief().await,
            }
        }
        let started = Instant::now();
        let mut compactions = 0;
        let reply = loop {
            match self.stream_reply().await {
                Err(Stop::Model(overflow @ Error::ContextOverflow { .. }))
                    if compactions < MAX_COMPACTIONS_PER_REQUEST =>
                {
                    compactions += 1;
                    // The real window may be known now, and deferring the tools may be all that it takes.
                    let overhead = self.briefing.take().map_or(0, |briefing| briefing.tokens);
                    self.brief().await;
                    let shrank = self.briefing.as_ref().is_some_and(|briefing| briefing.tokens < overhead);
                    if !shrank && !self.compact("", true).await? {
                        return Err(overflow.into());
                    }
                    self.brief().await;
                }
                other => break other?,
            }
        };

        let Assistant { text, reasoning, calls, .. } = &reply.message;
        let (calls, is_blank) = (calls.clone(), calls.is_empty() && text.trim().is_empty() && reasoning.is_empty());
        self.unfinished_reply.clear();
        self.record(Message::Assistant(reply.message.clone())).await;
        self.history.note_usage(reply.usage);
        shared.state.send_modify(|state| {
            state.requests += 1;
            state.usage += reply.usage;
        });
        self.publish_context();
        let truncated = reply.truncated && calls.is_empty();
        shared.emit(Event::Reply(reply, started.elapsed())).await;
        if truncated {
            shared.notice("the model's output limit cut this answer short; raise `max_tokens` in `generationConfig.samplingParams`").await;
        } else if is_blank {
            shared.notice("the model sent an empty answer").await;
        }
        Ok(calls)
    }

    /// Brings the model up to date on its tools and its mode.
    pub async fn brief(&mut self) {
        let news = match &mut self.briefing {
            Some(briefing) => briefing.update(&self.shared),
            None => {
                let briefing = self.briefing.insert(Briefing::new(&self.shared));
                for warning in std::mem::take(&mut briefing.prompt.warnings) {
                    self.shared.notice(warning).await;
                }
                None
            }
        };
        for note in [news.as_deref(), self.mode_note()].into_iter().flatten() {
            self.record(Message::user(reminder(note))).await;
        }
    }

    async fn stream_reply(&mut self) -> Result<Reply, Stop> {
        let (shared, said) = (&self.shared, &mut self.unfinished_reply);
        let briefing = self.briefing.get_or_insert_with(|| Briefing::new(shared));
        let request =
            Request { system: &briefing.prompt.text, tools: &briefing.tools, messages: self.history.messages() };
        let on_event = |event| {
            match &event {
                qwen_llm::Event::Text(text) => said.push_str(text),
                qwen_llm::Event::Retrying { .. } => said.clear(),
                _ => {}
            }
            shared.emit(match event {
                qwen_llm::Event::Notice(notice) => Event::Notice(notice),
                event => Event::Stream(event),
            })
        };
        Ok(shared.model()?.complete(request, on_event).await?)
    }

    /// Runs neighbouring read-only calls together and the others alone. Returns those that succeeded.
    async fn run_calls(&mut self, calls: &[ToolCall]) -> Result<Vec<Arc<ToolUse>>, Stop> {
        let shared = self.shared.clone();
        let caller = Caller {
            shared: &shared,
            toolbox: shared.toolbox(),
            withheld: self.briefing.as_ref().map(|briefing| briefing.withheld.clone()).unwrap_or_default(),
            calls: calls.len(),
        };
        let mut succeeded = Vec::new();
        for batch in calls.chunk_by(|a, b| caller.only_reads(a) && caller.only_reads(b)) {
            let running: Vec<_> = batch.iter().map(|call| caller.call(call)).collect();
            let mut outcomes = futures::stream::iter(running).buffered(PARALLEL_CALLS);
            while let Some(outcome) = outcomes.next().await {
                let outcome = outcome?;
                succeeded.extend((outcome.status == ToolStatus::Done).then(|| outcome.call.clone()));
                self.record_result(outcome).await;
            }
        }
        Ok(succeeded)
    }
}
