//! The mock's behaviour, whatever the transport.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

const MODERN: &str = "2026-07-28";

pub struct Script {
    pub spec: Value,
    path: PathBuf,
    journal: File,
    is_own_process: bool,
    is_stubborn: AtomicBool,
    added_tools: Mutex<Vec<Value>>,
    asked: Mutex<HashMap<String, mpsc::Sender<Value>>>,
    next_id: AtomicU64,
    /// HTTP sessions, each with its SSE stream if it has one.
    pub sessions: Mutex<HashMap<String, Option<crate::http::Response>>>,
}

/// How a script ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Unanswered,
    Answered,
    Silent,
    Crashed,
}

pub type Send<'a> = &'a mut dyn FnMut(&str);

impl Script {
    pub fn load(path: &Path, is_own_process: bool) -> Self {
        Self {
            spec: serde_json::from_slice(&fs::read(path).unwrap()).unwrap(),
            path: path.to_owned(),
            journal: OpenOptions::new().create(true).append(true).open(super::journal(path)).unwrap(),
            is_own_process,
            is_stubborn: AtomicBool::new(false),
            added_tools: Mutex::default(),
            asked: Mutex::default(),
            next_id: AtomicU64::new(0),
            sessions: Mutex::default(),
        }
    }

    pub fn record(&self, entry: &Value) {
        (&self.journal).write_all(format!("{entry}\n").as_bytes()).unwrap();
    }

    pub fn fresh_id(&self) -> String {
        format!("{}-{}", std::process::id(), self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    pub fn is_modern(&self) -> bool {
        self.spec["version"] == MODERN
    }

    pub fn serve_stdio(self: Arc<Self>) {
        let print = |line: &str| drop(std::io::stdout().lock().write_all(format!("{line}\n").as_bytes()));
        self.run(&self.spec["on"]["start"], &json!({ "method": "start" }), &mut { print });
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let (script, message) = (self.clone(), serde_json::from_str::<Value>(&line).unwrap());
            self.record(&message);
            if self.steps(&message).is_null() {
                script.handle(&message, &mut { print });
            } else {
                thread::spawn(move || script.handle(&message, &mut { print }));
            }
        }
        if self.is_stubborn.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_secs(300));
        }
    }

    fn steps(&self, message: &Value) -> &Value {
        let (on, method, params) =
            (&self.spec["on"], message["method"].as_str().unwrap_or_default(), &message["params"]);
        let subject = params["name"].as_str().or(params["uri"].as_str()).unwrap_or_default();
        on.get(format!("{method} {subject}")).unwrap_or(&on[method])
    }

    pub fn handle(&self, message: &Value, send: Send) -> Outcome {
        if message["method"].is_null() {
            let asker = self.asked.lock().unwrap().remove(message["id"].as_str().unwrap_or_default());
            asker.map(|asker| asker.send(message.get("result").unwrap_or(&message["error"]).clone()));
            return Outcome::Answered;
        }
        match self.run(self.steps(message), message, send) {
            Outcome::Unanswered if !message["id"].is_null() => self.step(&self.usual_reply(message), message, send),
            outcome => outcome,
        }
    }

    fn run(&self, script: &Value, message: &Value, send: Send) -> Outcome {
        let mut outcome = Outcome::Unanswered;
        for step in
            script.as_array().map_or(std::slice::from_ref(script), Vec::as_slice).iter().filter(|s| s.is_object())
        {
            for _ in 0..step["times"].as_u64().unwrap_or(1) {
                match self.step(step, message, send) {
                    Outcome::Unanswered => {}
                    Outcome::Crashed => return Outcome::Crashed,
                    ended => outcome = ended,
                }
            }
        }
        outcome
    }

    fn step(&self, step: &Value, message: &Value, send: Send) -> Outcome {
        let (id, params) = (&message["id"], &message["params"]);
        let notification =
            |method: &str, params: &Value| json!({ "jsonrpc": "2.0", "method": method, "params": params });
        let mut reply = |key: &str, json: &str| {
            send(&format!(r#"{{"jsonrpc":"2.0","id":{id},"{key}":{json}}}"#));
            Outcome::Answered
        };
        let (verb, argument) = step.as_object().unwrap().iter().next().unwrap();
        let (text, number) = (argument.as_str().unwrap_or_default(), argument.as_u64().unwrap_or_default());
        match verb.as_str() {
            "text" => return reply("result", &json!({ "content": [{ "type": "text", "text": text }] }).to_string()),
            "large" => {
                return reply(
                    "result",
                    &format!(r#"{{"content":[{{"type":"text","text":"{}"}}]}}"#, "x".repeat(number as usize)),
                );
            }
            "result" if message["method"] == "prompts/get" => {
                let fill = |json: String, (name, value): (&String, &Value)| {
                    let quoted = value.to_string();
                    json.replace(&format!("{{{name}}}"), &quoted[1..quoted.len() - 1])
                };
                return reply(
                    "result",
                    &params["arguments"].as_object().into_iter().flatten().fold(argument.to_string(), fill),
                );
            }
            "result" | "error" => return reply(verb, &argument.to_string()),
            "ask" => {
                let (id, (asker, answer)) = (self.fresh_id(), mpsc::channel());
                self.asked.lock().unwrap().insert(id.clone(), asker);
                send(&json!({ "jsonrpc": "2.0", "id": id, "method": text, "params": step["params"] }).to_string());
                return self.step(&json!({ "text": answer.recv().unwrap().to_string() }), message, send);
            }
            "notify" => send(&notification(text, &step["params"]).to_string()),
            "progress" => {
                let mut progress = argument.clone();
                progress["progressToken"] = params["_meta"]["progressToken"].clone();
                send(&notification("notifications/progress", &progress).to_string());
            }
            "raw" => send(&text.replace("$ID", &id.to_string())),
            "stderr" => eprint!("{text}"),
            "add" => {
                self.added_tools.lock().unwrap().push(argument.clone());
                send(&notification("notifications/tools/list_changed", &json!({})).to_string());
            }
            "waitFor" => crate::eventually(text, || Path::new(text).exists()),
            "sleep" => thread::sleep(Duration::from_millis(number)),
            "silence" => return Outcome::Silent,
            "exit" if self.is_own_process => std::process::exit(number as i32),
            "exit" => return Outcome::Crashed,
            "stubborn" => {
                self.is_stubborn.store(true, Ordering::Relaxed);
                let mut child = Command::new("sh");
                let child = child.args(["-c", "trap '' TERM; exec sleep 300"]).stdin(Stdio::null()).spawn();
                self.record(&json!({ "pid": child.map(|child| child.id()).unwrap() }));
            }
            "nth" => {
                let scripts = argument.as_array().unwrap();
                let what = format!("{}{}", message["method"], params["name"]).replace(['"', '/'], "");
                let is_unused =
                    |turn: &usize| File::create_new(self.path.with_extension(format!("{what}{turn}"))).is_ok();
                return self.run(
                    &scripts[(0..scripts.len()).find(is_unused).unwrap_or(scripts.len() - 1)],
                    message,
                    send,
                );
            }
            other => panic!("there is no step {other}"),
        }
        Outcome::Unanswered
    }

    fn usual_reply(&self, message: &Value) -> Value {
        let (spec, params) = (&self.spec, &message["params"]);
        let error = |code: i64, message: &str| json!({ "error": { "code": code, "message": message } });
        let lists = [
            ("tools", "tools"),
            ("prompts", "prompts"),
            ("resources", "resources"),
            ("resourceTemplates", "resources"),
        ];
        let declared = lists
            .iter()
            .filter(|(list, _)| spec[list].is_array())
            .map(|(_, name)| (*name, json!({ "listChanged": true })));
        let capabilities = spec.get("capabilities").cloned().unwrap_or_else(|| declared.collect());
        let mut greeting =
            json!({ "capabilities": capabilities, "instructions": spec["instructions"].as_str().unwrap_or_default() });
        let list = match message["method"].as_str().unwrap() {
            _ if self.is_modern() && params["_meta"]["io.modelcontextprotocol/protocolVersion"] != MODERN => {
                return json!({ "error": { "code": -32022, "message": "Unsupported protocol version", "data": { "supported": [MODERN] } } });
            }
            "server/discover" if self.is_modern() => {
                greeting["supportedVersions"] = json!([MODERN]);
                return json!({ "result": greeting });
            }
            "subscriptions/listen" if self.is_modern() => return json!({ "silence": true }),
            "initialize" => {
                greeting["protocolVersion"] = spec.get("version").unwrap_or(&params["protocolVersion"]).clone();
                greeting["serverInfo"] = json!({ "name": "mock", "version": "1" });
                return json!({ "result": greeting });
            }
            "tools/call" => return json!({ "text": params["arguments"].to_string() }),
            "prompts/get" => return error(-32602, "no such prompt"),
            "resources/read" => return error(-32002, "no such resource"),
            "tools/list" => "tools",
            "prompts/list" => "prompts",
            "resources/list" => "resources",
            "resources/templates/list" => "resourceTemplates",
            _ => "",
        };
        let Some(mut items) = spec[list].as_array().cloned() else { return error(-32601, "Method not found") };
        items.extend(self.added_tools.lock().unwrap().iter().filter(|_| list == "tools").cloned());
        let start = params["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let end = spec["pageSize"].as_u64().map_or(items.len(), |size| items.len().min(start + size as usize));
        let mut page = json!({ list: items[start..end] });
        if end < items.len() {
            page["nextCursor"] = end.to_string().into();
        }
        json!({ "result": page })
    }
}
