//! A model that costs nothing: it parses no request, and notes when each came.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use qwen_testkit::http;
use serde_json::{Value, json};

pub const ANSWER: &str = "all-done";

#[derive(Clone)]
pub enum Turn {
    /// With the namespace that Codex wants, if any.
    Call { namespace: Option<&'static str>, name: String, arguments: Value },
    /// [`ANSWER`], after this many other deltas.
    Answer(usize),
}

impl Turn {
    pub fn call(name: &str, arguments: Value) -> Self {
        Self::Call { namespace: None, name: name.into(), arguments }
    }
}

#[derive(Default)]
pub struct Seen {
    pub arrivals: Vec<Instant>,
    pub sizes: Vec<usize>,
    pub last_body: String,
    pub answered: Option<Instant>,
}

/// Serves `turns`, and then answers. `before_answer` runs while the program is at its largest.
pub fn serve(turns: Vec<Turn>, before_answer: impl Fn() + Send + Sync + 'static) -> (String, Arc<Mutex<Seen>>) {
    let seen = Arc::new(Mutex::new(Seen::default()));
    let log = seen.clone();
    let origin = http::serve(move |request, response| {
        let (arrived, is_responses) = (Instant::now(), request.path().ends_with("/responses"));
        if request.method != "POST" {
            return response.send(404, &[], "");
        }
        let body = String::from_utf8(request.body).unwrap();
        let mut log = log.lock().unwrap();
        // A request with no tools is a side request, such as for a title or a summary.
        let (number, is_main) = (log.arrivals.len(), body.contains("\"tools\":[{"));
        let turn = turns.get(number).filter(|_| is_main).unwrap_or(&Turn::Answer(0));
        let events = if is_responses { responses(turn, number) } else { chat(turn, number) };
        if is_main {
            log.arrivals.push(arrived);
            log.sizes.push(body.len());
            log.last_body = body;
            if matches!(turn, Turn::Answer(_)) {
                before_answer();
                log.answered = Some(Instant::now());
            }
        }
        drop(log);
        response.send(200, &[("content-type", "text/event-stream")], events);
    });
    (origin + "/v1", seen)
}

fn chat(turn: &Turn, number: usize) -> String {
    let chunk = |delta: Value, finish: Option<&str>| {
        format!(
            "data: {}\n\n",
            json!({"id": "r", "object": "chat.completion.chunk", "model": "bench", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
        )
    };
    let events = match turn {
        Turn::Call { name, arguments, .. } => {
            let call = json!({"index": 0, "id": format!("call_{number}"), "type": "function", "function": {"name": name, "arguments": arguments.to_string()}});
            chunk(json!({"role": "assistant", "tool_calls": [call]}), Some("tool_calls"))
        }
        Turn::Answer(deltas) => {
            chunk(json!({"content": "word "}), None).repeat(*deltas)
                + &chunk(json!({"role": "assistant", "content": ANSWER}), Some("stop"))
        }
    };
    events + "data: [DONE]\n\n"
}

fn responses(turn: &Turn, number: usize) -> String {
    let item = match turn {
        Turn::Call { namespace, name, arguments } => {
            json!({"type": "function_call", "call_id": format!("call_{number}"), "namespace": namespace, "name": name, "arguments": arguments.to_string()})
        }
        Turn::Answer(_) => {
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]})
        }
    };
    let response = json!({"id": format!("r{number}")});
    let events = [
        json!({"type": "response.created", "response": response}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": response}),
    ];
    events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).concat()
}
