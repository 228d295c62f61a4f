//! The receiving half of a connection: sorts what a server sends into replies, requests and notifications.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::error::{Fault, RpcError};
use crate::listing::Kind;
use crate::{Failure, Progress, decode, lock};

pub const MAX_MESSAGE: usize = 64 << 20;
const MAX_UNASKED_PER_MINUTE: u32 = 100_000;

pub fn too_large() -> String {
    format!("it sent a message larger than the limit of {} MiB", MAX_MESSAGE >> 20)
}

pub type Reply = Result<Box<RawValue>, Fault>;

pub struct Inbox {
    pub context: Arc<Context>,
    pending: Mutex<HashMap<u64, Pending>>,
    incoming: mpsc::Sender<Incoming>,
    /// When the current minute began, and how many messages in it answered nothing.
    unasked: Mutex<(Instant, u32)>,
    noise_seen: OnceLock<()>,
    end: OnceLock<Fault>,
    pub closed: CancellationToken,
}

struct Pending {
    reply: oneshot::Sender<Reply>,
    progress: Option<mpsc::Sender<Progress>>,
}

pub enum Incoming {
    Request {
        id: Value,
        method: String,
        params: Value,
    },
    Cancelled {
        id: Value,
    },
    /// We gave up our last request, so the server's own have lost their purpose.
    Abandoned,
}

/// Takes replies with no `jsonrpc`, which some servers leave out.
#[derive(Deserialize)]
struct Envelope<'a> {
    jsonrpc: Option<serde::de::IgnoredAny>,
    id: Option<Value>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

fn even_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(from).map(Some)
}

impl Inbox {
    pub fn new(context: Arc<Context>) -> (Arc<Self>, mpsc::Receiver<Incoming>) {
        let (incoming, requests) = mpsc::channel(256);
        let inbox = Self {
            context,
            pending: Mutex::default(),
            incoming,
            unasked: Mutex::new((Instant::now(), 0)),
            noise_seen: OnceLock::new(),
            end: OnceLock::new(),
            closed: CancellationToken::new(),
        };
        (Arc::new(inbox), requests)
    }

    pub fn expect(&self, id: u64, progress: Option<mpsc::Sender<Progress>>) -> Result<oneshot::Receiver<Reply>, Fault> {
        let mut pending = lock(&self.pending);
        if let Some(end) = self.end.get() {
            return Err(Fault::Unsent(end.clone().failure()));
        }
        let (reply, receiver) = oneshot::channel();
        pending.insert(id, Pending { reply, progress });
        Ok(receiver)
    }

    pub fn awaits(&self, id: u64) -> bool {
        lock(&self.pending).contains_key(&id)
    }

    /// Returns whether the reply was still awaited.
    pub fn forget(&self, id: u64) -> bool {
        lock(&self.pending).remove(&id).is_some()
    }

    /// As [`Self::forget`]. The older era does not say which call a server's question belongs to, so questions are
    /// withdrawn only with the last call.
    pub fn abandon(&self, id: u64) -> bool {
        let was_awaited = self.forget(id);
        if was_awaited && lock(&self.pending).is_empty() {
            self.incoming.try_send(Incoming::Abandoned).ok();
        }
        was_awaited
    }

    fn resolve(&self, id: u64, reply: Reply) -> bool {
        lock(&self.pending).remove(&id).map(|pending| pending.reply.send(reply)).is_some()
    }

    /// Takes no more requests, and lets those that have an HTTP stream of their own finish.
    pub fn retire(&self, why: Fault) {
        self.end.set(why).ok();
        self.closed.cancel();
    }

    /// Takes no more requests, and fails those under way.
    pub fn close(&self, why: Failure) {
        self.retire(Fault::Lost(why.clone()));
        for (_, pending) in lock(&self.pending).drain() {
            pending.reply.send(Err(Fault::Lost(why.clone()))).ok();
        }
    }

    /// Waits for the end of the connection, and gives its cause.
    pub async fn ended(&self) -> Fault {
        self.closed.cancelled().await;
        self.end.get().cloned().unwrap_or_else(|| Fault::lost("the connection was closed"))
    }

    /// Takes one line, event or body. Returns whether it was JSON-RPC.
    pub fn receive(&self, text: &str) -> bool {
        let text = &*self.context.log.mask_tokens(text.trim());
        if text.is_empty() {
            return false;
        }
        if self.context.options().debug {
            self.context.log.write("<-", text);
        }
        if self.dispatch(text) {
            return true;
        }
        if let Ok(batch) = serde_json::from_str::<Vec<&RawValue>>(text)
            && batch.iter().filter(|message| self.dispatch(message.get())).count() > 0
        {
            return true;
        }
        // A banner with no line end runs into the first message.
        let (noise, message) = text.split_at(text.find("{\"").unwrap_or(0));
        if !noise.is_empty() && self.dispatch(message) {
            self.note_noise(noise);
            return true;
        }
        self.note_noise(text);
        // A broken reply, such as one with Python's `NaN`, must not leave its caller waiting.
        if let (Some(id), Err(error)) = (likely_id(text), serde_json::from_str::<serde::de::IgnoredAny>(text)) {
            return self.resolve(id, Err(Fault::BadReply(format!("it is not valid JSON ({error})"))));
        }
        false
    }

    fn dispatch(&self, text: &str) -> bool {
        let Some(message) = text.starts_with('{').then(|| serde_json::from_str::<Envelope>(text).ok()).flatten() else {
            return false;
        };
        let parsed = |raw: Option<&RawValue>| raw.and_then(|raw| decode::value(raw).ok()).unwrap_or_default();
        let is_marked = message.jsonrpc.is_some();
        match (message.method, message.id) {
            (Some(method), Some(id)) if is_marked => {
                self.incoming.try_send(Incoming::Request { id, method, params: parsed(message.params) }).ok();
            }
            (Some(method), None) if is_marked || method.starts_with("notifications/") => {
                self.notice(&method, parsed(message.params));
            }
            (None, id) if message.error.is_some() || message.result.is_some() => {
                let reply = match message.result {
                    Some(result) if message.error.is_none() => Ok(result.to_owned()),
                    _ => Err(Fault::Rpc(RpcError::decode(parsed(message.error)))),
                };
                match id.as_ref().and_then(number) {
                    Some(id) if self.resolve(id, reply) => return true,
                    Some(_) => {}
                    None if is_marked => self.context.log.write("server", text),
                    None => return false,
                }
            }
            _ => return false,
        }
        self.count_unasked();
        true
    }

    fn notice(&self, method: &str, mut params: Value) {
        match method.strip_prefix("notifications/").unwrap_or_default() {
            "progress" => {
                let pending = lock(&self.pending);
                if let Some(listener) =
                    number(&params["progressToken"]).and_then(|id| pending.get(&id)?.progress.as_ref())
                {
                    let message = decode::text(&mut params, "message");
                    let (done, total) = (params["progress"].as_f64().unwrap_or_default(), params["total"].as_f64());
                    listener.try_send(Progress { done, total, message }).ok();
                }
            }
            "message" => {
                let data = decode::text(&mut params, "data").unwrap_or_else(|| params["data"].to_string());
                self.context.log.write("log", &format!("{}: {data}", params["level"].as_str().unwrap_or("info")));
            }
            "cancelled" => {
                drop(self.incoming.try_send(Incoming::Cancelled { id: decode::take(&mut params, "requestId") }))
            }
            "tools/list_changed" => self.context.mark_stale(&[Kind::Tools]),
            "prompts/list_changed" => self.context.mark_stale(&[Kind::Prompts]),
            "resources/list_changed" => self.context.mark_stale(&[Kind::Resources, Kind::Templates]),
            _ => {}
        }
    }

    fn note_noise(&self, text: &str) {
        self.count_unasked();
        self.context.log.write("noise", text);
        if !self.context.launch.entry.is_remote() && self.noise_seen.set(()).is_ok() {
            let sample = self.context.log.excerpt(text);
            self.context.warn(&format!("it prints text that is not MCP on stdout ({sample}); logs belong on stderr"));
        }
    }

    fn count_unasked(&self) {
        let mut unasked = lock(&self.unasked);
        if unasked.0.elapsed() > Duration::from_secs(60) {
            *unasked = (Instant::now(), 0);
        }
        unasked.1 += 1;
        if unasked.1 > MAX_UNASKED_PER_MINUTE {
            self.close(Failure::new(format!("it sent more than {MAX_UNASKED_PER_MINUTE} notifications in a minute")));
        }
    }
}

/// Some servers echo our numbers as strings.
fn number(id: &Value) -> Option<u64> {
    id.as_u64().or_else(|| id.as_str()?.parse().ok())
}

/// The id of what was meant as a reply. Servers put it either before or after the result.
fn likely_id(text: &str) -> Option<u64> {
    let head = &text[..text.floor_char_boundary(64)];
    let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(48))..];
    let payload = head.find("\"result\"").or_else(|| head.find("\"error\""))?;
    let (_, after) = head[..payload].split_once("\"id\":").or_else(|| tail.rsplit_once("\"id\":"))?;
    after.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
