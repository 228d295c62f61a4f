//! The HTTP+SSE transport of revision 2024-11-05: one stream down, and a POST for each message up.

use std::sync::Arc;

use futures::StreamExt;
use reqwest::Method;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use url::Url;

use super::Outgoing;
use super::remote::{self, Remote};
use crate::error::Fault;
use crate::inbox::{Inbox, MAX_MESSAGE};
use crate::{Failure, Transport};

pub struct Sse {
    remote: Arc<Remote>,
    endpoint: Url,
}

impl Sse {
    pub async fn open(remote: Arc<Remote>, inbox: &Arc<Inbox>) -> Result<Self, Fault> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("text/event-stream"))]);
        let response = remote.send(Transport::Sse, (Method::GET, &remote.url), headers, None).await?;
        if !response.status().is_success() {
            return Err(remote.rejection(response).await);
        }
        if !remote::has_type(&response, "text/event-stream") {
            return Err(Fault::BadReply("it is no event stream".into()));
        }
        let base = response.url().clone();
        let mut events = remote::events(response);
        let endpoint = loop {
            let event =
                events.next().await.ok_or_else(|| Fault::lost("its stream ended before it named an endpoint"))??;
            if event.event.as_deref() == Some("endpoint") {
                break base.join(event.data.unwrap_or_default().trim());
            }
        };
        // Credentials go with every POST, so they would follow the endpoint anywhere.
        let endpoint = endpoint.ok().filter(|endpoint| endpoint.origin() == remote.url.origin()).ok_or_else(|| {
            let failure = Failure::new("it named an endpoint on another host, which is not followed");
            Fault::Unsent(failure.hint("put the address that the server goes by in the entry"))
        })?;
        let inbox = inbox.clone();
        tokio::spawn(async move {
            let end = loop {
                match inbox.closed.run_until_cancelled(events.next()).await {
                    Some(Some(Ok(event))) => remote::deliver(&event, &inbox).await,
                    Some(Some(Err(fault))) => break fault.failure(),
                    Some(None) => break Failure::new("it closed its event stream"),
                    None => break inbox.ended().await.failure(),
                };
            };
            inbox.close(end);
        });
        Ok(Self { remote, endpoint })
    }

    pub async fn send(&self, message: Outgoing, inbox: &Inbox) -> Result<(), Fault> {
        let post = (Method::POST, &self.endpoint);
        let response = self.remote.send(Transport::Sse, post, message.headers, Some(message.json)).await;
        let fault = match response {
            Ok(response) if response.status().is_success() => {
                // The body is mostly "Accepted", but a few servers put the reply there.
                let is_json = remote::has_type(&response, "application/json");
                let body = remote::read_body(response, MAX_MESSAGE).await.unwrap_or_default();
                if is_json && message.id.is_some_and(|id| inbox.awaits(id)) {
                    inbox.receive(&qwen_platform::text::decode(&body));
                }
                return Ok(());
            }
            Ok(response) => self.remote.session_rejection(response).await,
            Err(fault) => fault,
        };
        if matches!(fault, Fault::SessionExpired | Fault::Unsent(_)) {
            inbox.retire(fault.clone());
        }
        Err(fault)
    }
}
