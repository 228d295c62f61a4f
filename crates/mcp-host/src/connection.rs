//! JSON-RPC over one transport.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use reqwest::header::{HeaderMap, HeaderValue};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::context::Context;
use crate::error::{Fault, INTERNAL_ERROR, RpcError};
use crate::inbox::{Inbox, Incoming, Reply};
use crate::transport::{Outgoing, Remote, Wire};
use crate::{Failure, Progress, Transport, decode, lock, mirror, serve};

pub struct Connection {
    pub transport: Transport,
    pub inbox: Arc<Inbox>,
    wire: Wire,
    next_id: AtomicU64,
    dialect: Mutex<Arc<Dialect>>,
}

/// How requests are written.
#[derive(Default)]
pub struct Dialect {
    pub version: Option<String>,
    /// From revision 2026-07-28 on, what each request says of us, in place of a handshake.
    pub meta: Option<Value>,
}

/// What only some requests have.
#[derive(Clone, Copy, Default)]
pub struct Extras<'a> {
    pub progress: Option<&'a mpsc::Sender<Progress>>,
    pub mirrored: &'a [(String, Vec<String>)],
}

/// Closes the connection when dropped.
pub struct Owned(pub Arc<Connection>);

impl Connection {
    pub async fn open(
        context: &Arc<Context>,
        transport: Transport,
        remote: Option<&Arc<Remote>>,
    ) -> Result<Owned, Fault> {
        let (inbox, incoming) = Inbox::new(context.clone());
        let wire = Wire::open(transport, remote, &inbox).await?;
        // A channel outlives its connections, and a late reply must not pass for one to a new request.
        let first_id = if transport == Transport::InProcess { fastrand::u64(..1 << 20) << 20 } else { 1 };
        let connection = Arc::new(Self { transport, inbox, wire, next_id: first_id.into(), dialect: Mutex::default() });
        connection.spawn(connection.clone().answer_requests(incoming));
        Ok(Owned(connection))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.inbox.context
    }

    pub fn is_closed(&self) -> bool {
        self.inbox.closed.is_cancelled()
    }

    pub fn dialect(&self) -> Arc<Dialect> {
        lock(&self.dialect).clone()
    }

    pub fn speak(&self, dialect: Dialect) {
        *lock(&self.dialect) = Arc::new(dialect);
    }

    pub fn is_modern(&self) -> bool {
        self.dialect().meta.is_some()
    }

    pub fn mirrors_headers(&self) -> bool {
        self.transport == Transport::Http && self.is_modern()
    }

    pub fn stderr(&self) -> Vec<String> {
        if let Wire::Stdio(stdio) = &self.wire { stdio.stderr() } else { Vec::new() }
    }

    /// Runs `work` for as long as the connection is open.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.inbox.closed.clone().run_until_cancelled_owned(work));
    }

    /// Opens the stream on which an HTTP server of the older era speaks unasked.
    pub fn listen(&self) {
        if let Wire::Http(http) = &self.wire {
            self.spawn(http.clone().listen(self.headers()));
        }
    }

    fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if matches!(self.wire, Wire::Http(_) | Wire::Sse(_))
            && let Some(version) = self.dialect().version.as_deref().and_then(|text| HeaderValue::from_str(text).ok())
        {
            headers.insert("mcp-protocol-version", version);
        }
        headers
    }

    pub async fn request(self: &Arc<Self>, method: &str, mut params: Value) -> Result<Value, Fault> {
        decode::value(&self.exchange(method, &mut params, Extras::default()).await?).map_err(Fault::BadReply)
    }

    /// One request and its reply. Dropping the future cancels the request.
    pub async fn exchange(self: &Arc<Self>, method: &str, params: &mut Value, extras: Extras<'_>) -> Reply {
        #[derive(Serialize)]
        struct Request<'a> {
            jsonrpc: &'a str,
            id: u64,
            method: &'a str,
            params: &'a Value,
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        if let Some(meta) = &self.dialect().meta {
            params["_meta"] = meta.clone();
        }
        if extras.progress.is_some() {
            params["_meta"]["progressToken"] = id.into();
        }
        let mut headers = self.headers();
        if self.mirrors_headers() {
            headers.extend(mirror::headers(method, params, extras.mirrored));
        }
        let message = Outgoing { json: line(&Request { jsonrpc: "2.0", id, method, params }), id: Some(id), headers };

        let reply = self.inbox.expect(id, extras.progress.cloned())?;
        let _canceller =
            Canceller { connection: self, id, announces: !matches!(method, "initialize" | "server/discover") };
        tokio::select! {
            biased;
            Err(fault) = Box::pin(self.wire.send(message, &self.inbox)) => {
                self.inbox.forget(id);
                Err(fault)
            }
            reply = reply => reply.unwrap_or_else(|_| Err(Fault::lost("the connection was closed"))),
        }
    }

    /// Sends a notification or a reply.
    pub async fn tell(&self, mut message: Value) -> Result<(), Fault> {
        message["jsonrpc"] = "2.0".into();
        Box::pin(self.wire.send(Outgoing { json: line(&message), id: None, headers: self.headers() }, &self.inbox))
            .await
    }

    /// Sends something from a destructor, which cannot wait.
    pub fn part_with(&self, last_words: impl Future<Output = ()> + Send + 'static) {
        if tokio::runtime::Handle::try_current().is_ok() {
            self.context().shared.farewells.spawn(tokio::time::timeout(Duration::from_secs(5), last_words));
        }
    }

    async fn answer_requests(self: Arc<Self>, mut incoming: mpsc::Receiver<Incoming>) {
        const MAX_OPEN: usize = 32;
        let mut open = HashMap::<String, AbortHandle>::new();
        let mut answers = FuturesUnordered::new();
        loop {
            let (id, answer) = tokio::select! {
                Some(message) = incoming.recv() => match message {
                    Incoming::Request { id, .. } if answers.len() >= MAX_OPEN => {
                        (id, Err(RpcError::new(INTERNAL_ERROR, "too many requests at once")))
                    }
                    Incoming::Request { id, method, params } => {
                        let context = self.context();
                        let (answer, handle) = abortable(async move { serve::answer(context, &method, params).await });
                        open.insert(id.to_string(), handle);
                        answers.push(async move { (id, answer.await) });
                        continue;
                    }
                    Incoming::Cancelled { id } => {
                        open.remove(&id.to_string()).inspect(|handle| handle.abort());
                        continue;
                    }
                    Incoming::Abandoned => {
                        open.values().for_each(AbortHandle::abort);
                        continue;
                    }
                },
                Some((id, answer)) = answers.next() => match answer {
                    Ok(answer) => (id, answer),
                    Err(_) if open.contains_key(&id.to_string()) => (id, Err(RpcError::new(INTERNAL_ERROR, "cancelled"))),
                    Err(_) => continue,
                },
                else => return,
            };
            open.remove(&id.to_string());
            let reply = match answer {
                Ok(result) => json!({ "id": id, "result": result }),
                Err(error) => json!({ "id": id, "error": { "code": error.code, "message": error.message } }),
            };
            tokio::time::timeout(Duration::from_secs(30), self.tell(reply)).await.ok();
        }
    }
}

fn line(message: &impl Serialize) -> Bytes {
    let mut json = serde_json::to_vec(message).unwrap_or_default();
    json.push(b'\n');
    json.into()
}

struct Canceller<'a> {
    connection: &'a Arc<Connection>,
    id: u64,
    announces: bool,
}

impl Drop for Canceller<'_> {
    fn drop(&mut self) {
        let connection = self.connection;
        // In the newer era, closing a request's HTTP stream is what cancels it.
        if !connection.inbox.abandon(self.id) || !self.announces || connection.mirrors_headers() {
            return;
        }
        let notice =
            json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": self.id } });
        if !matches!(&connection.wire, Wire::Stdio(stdio) if stdio.try_send(line(&notice))) {
            let sender = connection.clone();
            connection.part_with(async move { drop(sender.tell(notice).await) });
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.0.is_closed() {
            return;
        }
        self.0.inbox.close(Failure::new("it was stopped"));
        if let Wire::Http(http) = &self.0.wire {
            self.0.part_with(http.clone().end_session(self.0.headers()));
        }
    }
}
