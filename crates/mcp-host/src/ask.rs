//! Everything that needs a person or a model.

use serde_json::{Map, Value};
use tokio::sync::oneshot;

use crate::{Form, Message};

/// What the front end can serve. Servers are told only of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Abilities {
    pub forms: bool,
    pub urls: bool,
    pub sampling: bool,
    /// A person is present, so a login starts by itself.
    pub login: bool,
}

/// A question on behalf of a server. Dropping it declines. The server's timeouts wait meanwhile.
#[derive(Debug)]
pub struct Ask {
    pub server: String,
    pub question: Question,
    /// Closes when the question is withdrawn: the call was cancelled, or the browser came back.
    pub reply: oneshot::Sender<Answer>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// Takes [`Answer::Form`].
    Form(Form),
    /// Takes [`Answer::Open`], upon which the host opens the http(s) URL in the browser.
    Url { message: String, url: String },
    /// Takes [`Answer::Sampled`]. The front end gets the user's approval first.
    Sample(Sampling),
    /// Show the URL, which the host has already tried to open, and the note. Takes [`Answer::Redirect`].
    /// A front end that takes no paste holds on to the question until it is withdrawn.
    Login { url: String, note: Option<String> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// Values by field name. Defaults fill in the rest.
    Form(Map<String, Value>),
    Open,
    Sampled {
        model: String,
        text: String,
    },
    /// The address that the browser ended on, as pasted.
    Redirect(String),
    /// The person said no, or nobody can be asked.
    Decline,
    /// The person dismissed the question.
    Cancel,
}

/// A server's request for a completion by the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    pub system: Option<String>,
    pub messages: Vec<Message>,
    pub max_tokens: Option<u64>,
    pub temperature: Option<f64>,
    pub stop: Vec<String>,
}
