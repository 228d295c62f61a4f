//! A program that talks to `qwen` in lines of JSON.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use qwen_testkit::{Output, Sandbox};
use serde_json::{Value, json};

pub struct Peer {
    pub child: Child,
    stdin: ChildStdin,
    lines: Receiver<Value>,
    /// All that has been read so far.
    pub seen: Vec<Value>,
}

impl Peer {
    pub fn start(sandbox: &Sandbox, args: &[&str]) -> Self {
        let mut child = sandbox.command(args).stdin(Stdio::piped()).spawn().unwrap();
        let (stdin, stdout) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            stdout
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(serde_json::from_str(&line).unwrap_or(json!({"not json": line}))))
        });
        Self { child, stdin, lines, seen: Vec::new() }
    }

    /// With stream-json both ways.
    pub fn driving(sandbox: &Sandbox, more: &[&str]) -> Self {
        Self::start(sandbox, &[&["--input-format", "stream-json", "-o", "stream-json"], more].concat())
    }

    pub fn send(&mut self, line: impl std::fmt::Display) {
        self.stdin.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Reads up to the next message that is `wanted`.
    #[track_caller]
    pub fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let Ok(message) = self.lines.recv_timeout(Duration::from_secs(60)) else {
                panic!("nothing more came after {:#?}", self.seen)
            };
            assert!(message.get("not json").is_none(), "{message}");
            self.seen.push(message.clone());
            if wanted(&message) {
                return message;
            }
        }
    }

    #[track_caller]
    pub fn next(&mut self, kind: &str) -> Value {
        self.until(|message| message["type"] == kind)
    }

    pub fn say(&mut self, text: &str) {
        self.send(json!({"type": "user", "message": {"role": "user", "content": text}}));
    }

    /// Sends a prompt, and returns its result.
    #[track_caller]
    pub fn turn(&mut self, text: &str) -> Value {
        self.say(text);
        self.next("result")
    }

    #[track_caller]
    pub fn control(&mut self, request: Value) -> Value {
        self.send(json!({"type": "control_request", "request_id": "r", "request": request}));
        self.next("control_response")["response"].take()
    }

    pub fn answer(&mut self, request: &Value, response: Value) {
        self.send(json!({"type": "control_response", "response": {"subtype": "success", "request_id": request["request_id"], "response": response}}));
    }

    pub fn finish(self) -> Output {
        drop(self.stdin);
        Output::of(self.child)
    }
}
