//! A model that follows a script, on Chat Completions, Responses and Anthropic Messages alike.
//!
//! `Model::script([call("read_file", json!({"file_path": "a"})), text("done")])`, then `sandbox.use_model(&model.url())`.

mod received;
mod wire;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

pub use received::{Api, Received};
use serde_json::{Value, json};

use crate::{eventually, http};

pub struct Model {
    origin: String,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Model {
    /// Gives these replies in turn, and a 400 once they are used up.
    pub fn script(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies = Mutex::new(replies.into_iter().collect::<VecDeque<_>>());
        Self::with(move |_| replies.lock().unwrap().pop_front().unwrap_or_else(|| error(400, "the script has ended")))
    }

    /// Answers each request with what `answer` makes of it.
    ///
    /// As with real providers, a history whose calls and results are not paired gets a 400 instead.
    pub fn with(answer: impl Fn(&Received) -> Reply + Send + Sync + 'static) -> Self {
        let received = Arc::new(Mutex::new(Vec::new()));
        let (log, count) = (received.clone(), AtomicUsize::new(0));
        let origin = http::serve(move |request, response| {
            let Some(request) = Received::new(request) else { return response.send(404, &[], "") };
            log.lock().unwrap().push(request.clone());
            let reply = request.fault().map_or_else(|| answer(&request), |fault| error(400, &fault));
            wire::play(reply, &request, count.fetch_add(1, Ordering::Relaxed), response);
        });
        Self { origin, received }
    }

    /// The base URL, for any of the three APIs.
    pub fn url(&self) -> String {
        format!("{}/v1", self.origin)
    }

    pub fn requests(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    /// Waits for the request with this index, from 0.
    #[track_caller]
    pub fn request(&self, index: usize) -> Received {
        eventually(&format!("model request {index}"), || self.received.lock().unwrap().len() > index);
        self.received.lock().unwrap()[index].clone()
    }

    #[track_caller]
    pub fn last(&self) -> Received {
        self.received.lock().unwrap().last().expect("the model got no request").clone()
    }
}

/// Steps, played in order. Start with [`text`], [`call`] and the like, and chain more.
#[derive(Clone, Default)]
pub struct Reply {
    steps: Vec<Step>,
    usage: Option<(u64, u64)>,
    truncated: bool,
    status: Option<(u16, String)>,
    headers: Vec<(String, String)>,
    raw: bool,
}

#[derive(Clone)]
enum Step {
    Text(String),
    Reasoning(String),
    Call { name: String, arguments: String },
    Raw(String),
    Wait(Gate),
    Hang,
    Cut,
}

pub fn text(text: impl Into<String>) -> Reply {
    Reply::default().text(text)
}

pub fn reasoning(text: impl Into<String>) -> Reply {
    Reply::default().then(Step::Reasoning(text.into()))
}

pub fn call(name: &str, arguments: Value) -> Reply {
    Reply::default().call(name, arguments)
}

/// An HTTP error with `message` in the usual JSON envelope.
pub fn error(code: u16, message: &str) -> Reply {
    status(code, json!({"error": {"message": message}}).to_string())
}

/// A plain HTTP response.
pub fn status(code: u16, body: impl Into<String>) -> Reply {
    Reply { status: Some((code, body.into())), ..Reply::default() }
}

/// A stream of exactly these events, with nothing added.
pub fn events(events: impl IntoIterator<Item = Value>) -> Reply {
    let steps = events.into_iter().map(|event| Step::Raw(format!("data: {event}\n\n"))).collect();
    Reply { steps, raw: true, ..Reply::default() }
}

/// Opens the stream, then stays silent until the client leaves.
pub fn hang() -> Reply {
    Reply::default().hang()
}

pub fn wait(gate: &Gate) -> Reply {
    Reply::default().wait(gate)
}

impl Reply {
    /// One more delta of text.
    pub fn text(self, text: impl Into<String>) -> Self {
        self.then(Step::Text(text.into()))
    }

    pub fn call(self, name: &str, arguments: Value) -> Self {
        self.raw_call(name, &arguments.to_string())
    }

    /// A call whose arguments need not be JSON.
    pub fn raw_call(self, name: &str, arguments: &str) -> Self {
        self.then(Step::Call { name: name.into(), arguments: arguments.into() })
    }

    /// Bytes to put in the stream as they are.
    pub fn raw(self, chunk: impl Into<String>) -> Self {
        self.then(Step::Raw(chunk.into()))
    }

    /// Pauses the stream until the test opens `gate`.
    pub fn wait(self, gate: &Gate) -> Self {
        self.then(Step::Wait(gate.clone()))
    }

    pub fn hang(self) -> Self {
        self.then(Step::Hang)
    }

    /// Drops the connection.
    pub fn cut(self) -> Self {
        self.then(Step::Cut)
    }

    /// Ends as if at the output limit.
    pub fn truncated(self) -> Self {
        Self { truncated: true, ..self }
    }

    /// By default, input is a token for four bytes of the request, and output is 10.
    pub fn usage(self, input: u64, output: u64) -> Self {
        Self { usage: Some((input, output)), ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

/// A signal from the test to a reply that waits.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    fn pass(&self) {
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |open| !*open));
    }
}
