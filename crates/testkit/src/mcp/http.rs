//! The mock over streamable HTTP at `/mcp`, and over HTTP+SSE at `/sse`.

use std::sync::Arc;

use serde_json::json;

use super::script::{Outcome, Script};
use crate::http::{Request, Response};

pub fn handle(script: &Arc<Script>, request: &Request, response: &mut Response) {
    match (request.method.as_str(), request.path()) {
        ("POST", "/mcp") => post(script, request, response),
        ("DELETE", "/mcp") => {
            script.record(&json!({ "method": "DELETE", "headers": request.headers }));
            response.send(200, &[], "");
        }
        ("GET", "/sse") => {
            let session = script.fresh_id();
            script.sessions.lock().unwrap().insert(session.clone(), Some(Response(response.0.try_clone().unwrap())));
            response.begin_events(&[]);
            response.chunk(&format!("event: endpoint\ndata: /messages/{session}\n\n"));
            response.hang();
            script.sessions.lock().unwrap().remove(&session);
        }
        ("POST", path) if path.starts_with("/messages/") => post_for_stream(script, request, response),
        (_, "/mcp" | "/sse") => response.send(405, &[], ""),
        _ => response.send(404, &[], ""),
    }
}

fn receive(script: &Script, request: &Request) -> serde_json::Value {
    let mut message = request.json();
    (message["headers"], message["target"]) = (json!(request.headers), json!(request.target));
    script.record(&message);
    message
}

fn crash(script: &Script) {
    script.sessions.lock().unwrap().drain().filter_map(|(_, stream)| stream).for_each(|mut stream| stream.cut());
}

fn post(script: &Script, request: &Request, response: &mut Response) {
    let accepted = request.header("accept").unwrap_or_default();
    if !accepted.contains("application/json") || !accepted.contains("text/event-stream") {
        return response.send(406, &[], "accept both types");
    }
    let session = match request.header("mcp-session-id") {
        Some(session) if script.sessions.lock().unwrap().contains_key(session) => session.to_owned(),
        Some(_) => return response.send(404, &[], ""),
        None if script.is_modern() => String::new(),
        None if request.json()["method"] == "initialize" => script.fresh_id(),
        None => {
            receive(script, request);
            return response.send(400, &[], "no session");
        }
    };
    script.sessions.lock().unwrap().insert(session.clone(), None);
    let message = receive(script, request);
    let headers = [("mcp-session-id", session.as_str()), ("content-type", "application/json")];
    let is_stream = script.spec["json"] != true;
    let outcome = if message["id"].is_null() || message["method"].is_null() {
        response.send(202, &[], "");
        script.handle(&message, &mut |_| {});
        return;
    } else if is_stream {
        response.begin_events(&headers[..usize::from(!script.is_modern())]);
        script.handle(&message, &mut |line| _ = response.chunk(&format!("data: {line}\n\n")))
    } else {
        script.handle(&message, &mut |line| response.send(200, &headers[usize::from(script.is_modern())..], line))
    };
    match outcome {
        Outcome::Silent => {
            response.hang();
            script.record(&json!({ "method": "hung up", "on": message["method"] }));
        }
        Outcome::Crashed => {
            crash(script);
            response.cut();
        }
        _ if is_stream => response.end(),
        _ => {}
    }
}

fn post_for_stream(script: &Arc<Script>, request: &Request, response: &mut Response) {
    let session = request.path().trim_start_matches("/messages/").to_owned();
    if !script.sessions.lock().unwrap().contains_key(&session) {
        return response.send(404, &[], "");
    }
    let (message, script) = (receive(script, request), script.clone());
    response.send(202, &[], "Accepted");
    std::thread::spawn(move || {
        let mut send = |line: &str| {
            if let Some(Some(stream)) = script.sessions.lock().unwrap().get_mut(&session) {
                stream.chunk(&format!("event: message\ndata: {line}\n\n"));
            }
        };
        if script.handle(&message, &mut send) == Outcome::Crashed {
            crash(&script);
        }
    });
}
