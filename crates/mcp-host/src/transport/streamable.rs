//! Streamable HTTP: a POST for each message, and before revision 2026-07-28 also sessions and resumable streams.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use reqwest::{Method, Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::Outgoing;
use super::remote::{self, Events, Remote};
use crate::error::Fault;
use crate::inbox::{Inbox, MAX_MESSAGE};
use crate::{Failure, Transport};

const SESSION: &str = "mcp-session-id";
/// How often in a row a stream may be reopened and bring nothing new.
const MAX_BARREN_RESUMES: u32 = 4;

pub struct Streamable {
    remote: Arc<Remote>,
    inbox: Arc<Inbox>,
    session: OnceLock<HeaderValue>,
}

/// Where a stream left off.
#[derive(Default)]
struct Place {
    last_event: Option<HeaderValue>,
    retry: Option<Duration>,
    barren: u32,
}

impl Place {
    /// How long to wait before opening the stream again, unless it is time to give up.
    fn next_delay(&mut self) -> Option<Duration> {
        self.barren += 1;
        let backoff = Duration::from_millis(50 << self.barren);
        (self.barren <= MAX_BARREN_RESUMES).then(|| self.retry.unwrap_or(backoff))
    }
}

impl Streamable {
    pub fn new(remote: Arc<Remote>, inbox: Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self { remote, inbox, session: OnceLock::new() })
    }

    async fn request(
        &self,
        method: Method,
        mut headers: HeaderMap,
        body: Option<bytes::Bytes>,
    ) -> Result<Response, Fault> {
        let accepted = if method == Method::GET { "text/event-stream" } else { "application/json, text/event-stream" };
        headers.insert(ACCEPT, HeaderValue::from_static(accepted));
        if let Some(session) = self.session.get() {
            headers.insert(SESSION, session.clone());
        }
        self.remote.send(Transport::Http, (method, &self.remote.url), headers, body).await
    }

    pub async fn send(&self, message: Outgoing) -> Result<(), Fault> {
        let fault = match self.request(Method::POST, message.headers.clone(), Some(message.json.clone())).await {
            Ok(response) if response.status().is_success() => return self.accept(&message, response).await,
            Ok(response) if self.session.get().is_some() => self.remote.session_rejection(response).await,
            Ok(response) => self.remote.rejection(response).await,
            Err(fault) => fault,
        };
        if matches!(fault, Fault::SessionExpired | Fault::Unsent(_)) {
            self.inbox.retire(fault.clone());
        }
        Err(fault)
    }

    async fn accept(&self, message: &Outgoing, response: Response) -> Result<(), Fault> {
        // Whatever follows a notification means nothing.
        let Some(id) = message.id else { return Ok(()) };
        // Only `initialize`, the one request that names no version, begins a session.
        if let (Some(session), None) = (response.headers().get(SESSION), message.headers.get("mcp-protocol-version")) {
            self.session.set(session.clone()).ok();
        }
        if remote::has_type(&response, "text/event-stream") {
            return self.follow(id, remote::events(response), &message.headers).await;
        }
        let (status, is_page) = (response.status(), remote::has_type(&response, "text/html"));
        let body = remote::read_body(response, MAX_MESSAGE).await?;
        let body = qwen_platform::text::decode(&body);
        if is_page && !body.starts_with('{') {
            let failure = Failure::new("it answered with a web page").hint("check the URL's path, which is often /mcp");
            return Err(Fault::Http(status.as_u16(), failure));
        }
        self.inbox.receive(&body);
        if !self.inbox.awaits(id) {
            return Ok(());
        }
        // The reply may still come on the session's own stream.
        if status == StatusCode::ACCEPTED && self.session.get().is_some() {
            return Err(Fault::Lost(self.inbox.ended().await.failure()));
        }
        match serde_json::from_str::<serde_json::Value>(&body).unwrap_or_default().get("error") {
            Some(error) => Err(Fault::Rpc(crate::error::RpcError::decode(error.clone()))),
            None => Err(Fault::BadReply(format!("it is no JSON-RPC reply: {}", self.inbox.context.log.excerpt(&body)))),
        }
    }

    /// Reads the stream of request `id` up to its reply, and resumes it if it breaks.
    async fn follow(&self, id: u64, mut events: Events, headers: &HeaderMap) -> Result<(), Fault> {
        let mut place = Place::default();
        loop {
            let fault = match self.pump(&mut events, &mut place, Some(id)).await {
                Ok(()) => {
                    // Only a stream that was read to its end leaves its connection fit for the next request.
                    tokio::spawn(timeout(Duration::from_secs(1), events.take(16).count()));
                    return Ok(());
                }
                Err(fault @ Fault::Lost(_)) if place.last_event.is_some() && !headers.contains_key("mcp-method") => {
                    fault
                }
                Err(fault) => return Err(fault),
            };
            events = loop {
                sleep(place.next_delay().ok_or_else(|| fault.clone())?).await;
                match self.open_stream(&place, headers).await {
                    Ok(Some(events)) => break events,
                    Ok(None) => return Err(fault),
                    Err(_) => {}
                }
            };
        }
    }

    /// Delivers events until the reply to `awaited` has come.
    async fn pump(&self, events: &mut Events, place: &mut Place, awaited: Option<u64>) -> Result<(), Fault> {
        let opened = Instant::now();
        let end = loop {
            let event = match events.next().await {
                Some(Ok(event)) => event,
                Some(Err(fault)) => break fault,
                None => break Fault::lost("its stream ended before the reply"),
            };
            if event.event.as_deref() == Some("endpoint") {
                return Err(Fault::BadReply("it speaks the older HTTP+SSE transport".into()));
            }
            let id = event.id.as_deref().filter(|id| !id.is_empty()).and_then(|id| HeaderValue::from_str(id).ok());
            let retry = event.retry.map(|millis| Duration::from_millis(millis.clamp(50, 60_000)));
            // A server that makes us poll sends only ids, but then it also sets the pace.
            let is_poll = retry.is_some() && id.is_some() && id != place.last_event;
            (place.last_event, place.retry) = (id.or(place.last_event.take()), retry.or(place.retry));
            if remote::deliver(&event, &self.inbox).await || is_poll {
                place.barren = 0;
            }
            if awaited.is_some_and(|id| !self.inbox.awaits(id)) {
                return Ok(());
            }
        };
        // Proxies cut streams that are healthy but quiet.
        if opened.elapsed() > Duration::from_secs(10) {
            place.barren = 0;
        }
        Err(end)
    }

    /// `None` if the server refuses, which is final.
    async fn open_stream(&self, place: &Place, headers: &HeaderMap) -> Result<Option<Events>, Fault> {
        let mut headers = headers.clone();
        if let Some(id) = &place.last_event {
            headers.insert("last-event-id", id.clone());
        }
        let response = match self.request(Method::GET, headers, None).await {
            Err(Fault::Challenge(_)) => return Ok(None),
            response => response?,
        };
        if response.status().is_server_error() {
            return Err(self.remote.rejection(response).await);
        }
        let is_stream = response.status().is_success() && remote::has_type(&response, "text/event-stream");
        Ok(is_stream.then(|| remote::events(response)))
    }

    /// Keeps the session's own stream open, if the server has one. Only a POST can tell that the session is gone.
    pub async fn listen(self: Arc<Self>, headers: HeaderMap) {
        let mut place = Place::default();
        loop {
            match self.open_stream(&place, &headers).await {
                Ok(Some(mut events)) => drop(self.pump(&mut events, &mut place, None).await),
                Ok(None) => return,
                Err(_) => {}
            }
            let Some(delay) = place.next_delay() else {
                return self.inbox.context.log.event("gave up its stream of notifications, which keeps closing");
            };
            sleep(delay.max(Duration::from_millis(500 << place.barren))).await;
        }
    }

    pub async fn end_session(self: Arc<Self>, headers: HeaderMap) {
        if self.session.get().is_some() {
            timeout(Duration::from_secs(2), self.request(Method::DELETE, headers, None)).await.ok();
        }
    }
}
