//! The sending half of a connection. Each transport hands what it receives to the [`Inbox`].

mod remote;
mod sse;
mod stdio;
mod streamable;

use std::sync::Arc;

use bytes::Bytes;
use reqwest::header::HeaderMap;
use tokio::sync::mpsc;

pub use self::remote::{Remote, read_body};
use crate::error::Fault;
use crate::inbox::Inbox;
use crate::{Failure, InProcess, Transport};

pub struct Outgoing {
    /// One line of JSON, with its line feed.
    pub json: Bytes,
    /// The id of a request.
    pub id: Option<u64>,
    pub headers: HeaderMap,
}

pub enum Wire {
    Stdio(stdio::Stdio),
    Http(Arc<streamable::Streamable>),
    Sse(sse::Sse),
    InProcess(mpsc::Sender<serde_json::Value>),
}

impl Wire {
    pub async fn open(transport: Transport, remote: Option<&Arc<Remote>>, inbox: &Arc<Inbox>) -> Result<Self, Fault> {
        Ok(match (transport, remote, &inbox.context.launch.in_process) {
            (.., Some(channels)) => Self::InProcess(relay(channels.clone(), inbox.clone())),
            (Transport::Stdio, ..) => Self::Stdio(stdio::Stdio::spawn(inbox).map_err(Fault::Unsent)?),
            (Transport::Http, Some(remote), _) => {
                Self::Http(streamable::Streamable::new(remote.clone(), inbox.clone()))
            }
            (Transport::Sse, Some(remote), _) => Self::Sse(sse::Sse::open(remote.clone(), inbox).await?),
            _ => return Err(Fault::unsent("a server of type `sdk` exists only while the SDK's program hosts it")),
        })
    }

    /// Over streamable HTTP, sending a request lasts until its reply has reached the inbox.
    pub async fn send(&self, message: Outgoing, inbox: &Inbox) -> Result<(), Fault> {
        if inbox.context.options().debug {
            inbox.context.log.write("->", &String::from_utf8_lossy(&message.json));
        }
        match self {
            Self::Stdio(stdio) => stdio.send(message.json, inbox).await,
            Self::Http(http) => http.send(message).await,
            Self::Sse(sse) => sse.send(message, inbox).await,
            Self::InProcess(to_server) => {
                let message =
                    serde_json::from_slice(&message.json).map_err(|error| Fault::unsent(error.to_string()))?;
                to_server.send(message).await.map_err(|_| Fault::unsent("its channel is closed"))
            }
        }
    }
}

fn relay(channels: InProcess, inbox: Arc<Inbox>) -> mpsc::Sender<serde_json::Value> {
    let InProcess { to_server, from_server } = channels;
    tokio::spawn(inbox.closed.clone().run_until_cancelled_owned(async move {
        let mut from_server = from_server.lock().await;
        while let Some(message) = from_server.recv().await {
            inbox.receive(&message.to_string());
        }
        inbox.close(Failure::new("its channel is closed"));
    }));
    to_server
}
