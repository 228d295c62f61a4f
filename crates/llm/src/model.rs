//! A request from start to end: built, sent, repeated or adapted if it fails, and learnt from.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use qwen_platform::http::Http;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use crate::api::Outgoing;
use crate::draft::Draft;
use crate::endpoint::{Endpoint, Server, Sink};
use crate::failure::{Cause, Failure, Refusal};
use crate::media::{self, Attachments, Fitted};
use crate::quirks::{Declarations, Quirks};
use crate::{Error, Event, Message, ModelConfig, Opaque, Reply, Request, family, history, lock};

/// A server that asks for a longer wait than this gets no retry.
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);
const MAX_ADAPTATIONS: usize = 16;

/// A model, and what has been learnt about its server. Clones share that.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    config: ModelConfig,
    http: Http,
    endpoint: OnceCell<Endpoint>,
    attachments: Attachments,
    declarations: Mutex<Declarations>,
    learnt: Mutex<Learnt>,
}

#[derive(Default)]
struct Learnt {
    quirks: Quirks,
    window: Option<u64>,
    window_query: JoinSet<()>,
    starts_in_thought: bool,
    warned_of_cut: bool,
    /// Attachments that the server has taken before, and so are not to blame for a refusal.
    accepted: HashSet<u64>,
}

impl Model {
    pub fn new(config: ModelConfig, http: Http) -> Self {
        let url = url::Url::parse(config.base_url.trim());
        let quirks = Quirks { plain_schemas: url.is_ok_and(|url| family::is_local(&url)), ..Quirks::default() };
        let starts_in_thought = family::starts_in_thought(&config.model.to_lowercase());
        Self(Arc::new(Shared {
            attachments: Attachments::new(&config),
            config,
            http,
            endpoint: OnceCell::new(),
            declarations: Mutex::default(),
            learnt: Mutex::new(Learnt { quirks, starts_in_thought, ..Learnt::default() }),
        }))
    }

    pub fn config(&self) -> &ModelConfig {
        &self.0.config
    }

    /// The window in tokens: the smaller of the setting and what the server has said, else a guess from the name.
    pub fn context_window(&self) -> u64 {
        let known = self.config().generation.context_window_size.into_iter().chain(lock(&self.0.learnt).window).min();
        known.unwrap_or_else(|| family::context_window(&self.config().model.to_lowercase()))
    }

    /// Streams one reply, and waits for `on_event` each time. Dropping the future cancels the request.
    pub async fn complete<F: Future<Output = ()> + Send>(
        &self,
        request: Request<'_>,
        mut on_event: impl FnMut(Event) -> F + Send,
    ) -> Result<Reply, Error> {
        self.run(request, &mut move |event| on_event(event).boxed()).await
    }

    async fn run(&self, request: Request<'_>, sink: Sink<'_, '_>) -> Result<Reply, Error> {
        let Shared { config, http, learnt, .. } = &*self.0;
        let endpoint = self.0.endpoint.get_or_try_init(|| Endpoint::new(config, http)).await?;
        let mut attachments = self.0.attachments.fit(request.messages).await;
        // Adaptations are kept only if they lead to a reply, since the refusal may have had another cause.
        let mut quirks = lock(learnt).quirks.clone();
        let mut dropped = Vec::new();
        let (mut retries, mut adaptations) = (0, 0);
        loop {
            let tools = lock(&self.0.declarations).get(config.api, request.tools, &quirks);
            let turns = history::arrange(request.messages, &attachments);
            let (url, system) = (&endpoint.url, request.system);
            let body = config.api.body(&Outgoing {
                config,
                url,
                quirks: &quirks,
                system,
                tools: tools.as_deref(),
                turns: &turns,
            });
            let mut draft = Draft::new(request, lock(learnt).starts_in_thought);
            let failure = match endpoint.stream(body, &mut draft, sink).await {
                Ok(server) => {
                    dropped.into_iter().for_each(|key| self.0.attachments.reject(key));
                    let reply = self.finish(&mut draft, request, quirks, &attachments);
                    self.ask_window(endpoint, server);
                    for event in draft.events {
                        sink(event).await;
                    }
                    return Ok(reply);
                }
                Err(failure) => failure,
            };

            if let Failure::Refused(refusal) = &failure
                && (refusal.cause() == Cause::BadRequest
                    || (refusal.status == Some(500) && refusal.cause() == Cause::Passing))
                && draft.size == 0
                && adaptations < MAX_ADAPTATIONS
            {
                let before = quirks.clone();
                quirks.adapt(refusal, request.tools);
                let mut lost =
                    quirks.set_aside.get(before.set_aside.len()).map(|tool| format!("the tool {}", tool.name));
                if quirks == before && self.drop_attachments(refusal, &mut attachments, &mut dropped) {
                    lost = Some("attachments".into());
                }
                if let Some(lost) = &lost {
                    sink(Event::Notice(format!("Trying without {lost}, since {}.", endpoint.describe(&failure)))).await;
                }
                if lost.is_some() || quirks != before {
                    adaptations += 1;
                    continue;
                }
            }
            let Some(delay) = retry_delay(&failure, retries, config.generation.max_retries) else {
                let error = endpoint.error(&failure);
                if let Error::ContextOverflow { window: Some(window), .. } = error {
                    lock(learnt).window = Some(window);
                }
                return Err(error);
            };
            retries += 1;
            sink(Event::Retrying { delay, reason: endpoint.describe(&failure) }).await;
            tokio::time::sleep(delay).await;
        }
    }

    /// Replaces the attachments that may have caused `refusal`: first those never sent before, then all.
    fn drop_attachments(&self, refusal: &Refusal, attachments: &mut [(u64, Fitted)], dropped: &mut Vec<u64>) -> bool {
        let blamed = refusal.status == Some(413)
            || refusal.says(&["image", "audio", "video", "pdf", "modal", "vision", "media"]);
        let learnt = lock(&self.0.learnt);
        let sent = attachments.iter_mut().filter(|(_, fitted)| matches!(fitted, Fitted::Media { .. }));
        let (old, new): (Vec<_>, Vec<_>) = sent.partition(|(key, _)| learnt.accepted.contains(key));
        // Text-only servers often complain only of the message's shape.
        let suspects = match (new.is_empty(), blamed) {
            (false, _) if blamed || matches!(refusal.status, Some(400 | 415 | 422)) => new,
            (true, true) => old,
            _ => return false,
        };
        let any = !suspects.is_empty();
        for (key, fitted) in suspects {
            dropped.push(*key);
            *fitted = media::refused();
        }
        any
    }

    fn finish(&self, draft: &mut Draft, request: Request, quirks: Quirks, attachments: &[(u64, Fitted)]) -> Reply {
        // On the Responses API, llama.cpp calls a reply complete even if the limit cut it.
        let limit = self.config().generation.sampling_params.get("max_tokens");
        draft.truncated |= draft.usage.output > 0 && limit.is_some_and(|limit| *limit == draft.usage.output);
        let mut reply = draft.finish();
        let (api, model) = (self.config().api, self.config().model.clone());
        reply.message.opaque =
            (!draft.opaque.is_null()).then(|| Box::new(Opaque { api, model, data: draft.opaque.take() }));

        let mut learnt = lock(&self.0.learnt);
        learnt.quirks = quirks;
        learnt.accepted.extend(attachments.iter().map(|(key, _)| key));
        learnt.starts_in_thought |= draft.content.saw_bare_closer;
        let counted = reply.usage.input;
        if let Some(sent) = (!learnt.warned_of_cut).then(|| cut_from(request, counted)).flatten() {
            learnt.warned_of_cut = true;
            draft.events.push(Event::Notice(format!(
                "The server read only {counted} of about {sent} tokens, so it seems to cut the prompt. Give it a larger \
                 context window (for Ollama, OLLAMA_CONTEXT_LENGTH=32768), or set `generationConfig.contextWindowSize`."
            )));
        }
        reply
    }

    /// Asks once, in the background, and only a server that has shown that it will answer.
    fn ask_window(&self, endpoint: &Endpoint, server: Option<Server>) {
        let mut learnt = lock(&self.0.learnt);
        if let Some(server) = server.filter(|_| learnt.window_query.is_empty()) {
            let (endpoint, name, shared) = (endpoint.clone(), self.config().model.clone(), Arc::downgrade(&self.0));
            learnt.window_query.spawn(async move {
                if let (Some(window), Some(shared)) = (endpoint.ask_window(server, &name).await, shared.upgrade()) {
                    lock(&shared.learnt).window = Some(window);
                }
            });
        }
    }
}

/// The size of the prompt, if the server counted so much less that it must have cut it.
fn cut_from(request: Request, counted: u64) -> Option<u64> {
    /// Below the smallest window in use, a low count is a server that reports only what it had not cached.
    const PLAUSIBLE: std::ops::RangeInclusive<u64> = 1024..=32_768;
    // Attachments and earlier reasoning may rightly count for nothing.
    let text_bytes = |message: &Message| match message {
        Message::User { parts } | Message::Tool { parts, .. } => {
            parts.iter().filter_map(crate::Part::as_text).map(str::len).sum()
        }
        Message::Assistant(said) => said.text.len(),
    };
    let sent = || (request.system.len() + request.messages.iter().map(text_bytes).sum::<usize>()) as u64 / 4;
    PLAUSIBLE.contains(&counted).then(sent).filter(|sent| counted < sent / 2)
}

fn retry_delay(failure: &Failure, retries: u32, max_retries: Option<u32>) -> Option<Duration> {
    let (by_default, asked) = match failure {
        // Seven waits outlast a limit that is counted by the minute.
        Failure::Refused(refusal) if refusal.cause() == Cause::RateLimit => (7, refusal.retry_after),
        Failure::Refused(refusal) if refusal.cause() == Cause::Passing => (3, refusal.retry_after),
        Failure::Broken(_) => (3, None),
        Failure::Unreachable(_) | Failure::Silent { started: true, .. } => (1, None),
        Failure::Refused(_) | Failure::Silent { .. } | Failure::Nonsense(_) => return None,
    };
    let backoff = Duration::from_millis((500 << retries.min(6)).min(30_000)).mul_f64(1.0 + fastrand::f64() / 4.0);
    Some(asked.unwrap_or(backoff))
        .filter(|&delay| retries < max_retries.unwrap_or(by_default) && delay <= MAX_RETRY_AFTER)
}
