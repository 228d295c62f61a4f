//! `--input-format stream-json`: user messages and the SDK's control protocol.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{BoxStream, SelectAll};
use qwen_core::{Approval, Decision, Input, Session};
use qwen_llm::Part;
use qwen_mcp_host::InProcess;
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Stdout;
use super::messages::{connection, write_line};

const HOSTED_BUFFER: usize = 1024;

pub struct Control {
    /// `None` once stdin has closed.
    lines: Option<mpsc::Receiver<Result<String, &'static str>>>,
    /// Prompts wait here, where an interrupt of the running turn leaves them be.
    waiting: VecDeque<Input>,
    busy: bool,
    /// Our own requests, by id.
    open: HashMap<String, Open>,
    /// What the host sends to the servers in the SDK's process, and the ways back.
    to_hosted: SelectAll<BoxStream<'static, (String, Value)>>,
    from_hosted: HashMap<String, mpsc::Sender<Value>>,
}

enum Open {
    Approval(oneshot::Sender<Decision>),
    /// With the JSON-RPC id, which a notification lacks.
    Mcp {
        server: String,
        id: Option<Value>,
    },
}

pub enum Incoming {
    Line(Result<String, &'static str>),
    Closed,
    ForServer(String, Value),
}

impl Control {
    pub fn new() -> Self {
        let lines = Some(crate::lines::of_stdin());
        Self {
            lines,
            waiting: VecDeque::new(),
            busy: false,
            open: HashMap::new(),
            to_hosted: SelectAll::new(),
            from_hosted: HashMap::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        !self.busy
    }

    pub fn is_closed(&self) -> bool {
        self.lines.is_none()
    }

    pub async fn next(&mut self) -> Option<Incoming> {
        tokio::select! {
            line = self.lines.as_mut()?.recv() => Some(line.map_or(Incoming::Closed, Incoming::Line)),
            Some((server, message)) = self.to_hosted.next() => Some(Incoming::ForServer(server, message)),
        }
    }

    pub fn submit(&mut self, input: Input, session: &Session) {
        if std::mem::replace(&mut self.busy, true) { self.waiting.push_back(input) } else { session.prompt(input) }
    }

    pub fn turn_ended(&mut self, session: &Session, stdout: &mut Stdout) -> io::Result<()> {
        for (id, _) in self.open.extract_if(|_, open| matches!(open, Open::Approval(_))) {
            write_line(stdout, &json!({"type": "control_cancel_request", "request_id": id}))?;
        }
        self.busy = self.waiting.pop_front().map(|input| session.prompt(input)).is_some();
        Ok(())
    }

    pub fn handle(&mut self, incoming: Incoming, session: &Session, stdout: &mut Stdout) -> io::Result<()> {
        let line = match incoming {
            Incoming::Line(line) => line,
            Incoming::ForServer(server, message) => {
                let id = message.get("id").filter(|_| message.get("method").is_some()).cloned();
                let request = json!({"subtype": "mcp_message", "server_name": server, "message": message});
                return self.request(request, Open::Mcp { server, id }, stdout);
            }
            // Nobody is left to answer, so questions are declined and hosted servers are gone.
            Incoming::Closed => {
                (self.lines, self.open, self.to_hosted, self.from_hosted) = Default::default();
                return Ok(());
            }
        };
        let parsed = line.map_err(str::to_owned).and_then(|line| {
            serde_json::from_str::<Value>(&line).map_err(|error| format!("the line is not JSON: {error}"))
        });
        let id = parsed.as_ref().map_or(Value::Null, |message| message["request_id"].clone());
        let outcome = parsed.and_then(|message| match message["type"].as_str() {
            Some("user") => {
                input(&message["message"]["content"]).map(|input| self.submit(input, session)).map(|()| None)
            }
            Some("control_request") => self.answer(&message["request"], session).map(Some),
            Some("control_response") => self.settle(&message["response"], session).map(|()| None),
            // We answer each request at once, so there is never one to cancel.
            Some("control_cancel_request") => Ok(None),
            _ => Err("a line needs a `type` of user, control_request or control_response".into()),
        });
        outcome.transpose().map_or(Ok(()), |outcome| respond(stdout, id, outcome))
    }

    fn answer(&mut self, request: &Value, session: &Session) -> Result<Value, String> {
        let text = |key: &str| {
            request[key]
                .as_str()
                .filter(|text| !text.trim().is_empty())
                .ok_or_else(|| format!("the request needs a `{key}`"))
        };
        let subtype = text("subtype")?;
        let mut response = match subtype {
            "initialize" => self.initialize(request, session)?,
            "interrupt" => {
                session.interrupt();
                json!({})
            }
            "set_model" => session.set_model(text("model")?).map(|()| json!({"model": request["model"]}))?,
            "set_permission_mode" => {
                return session
                    .set_mode(text("mode")?.parse()?)
                    .map(|()| json!({"status": "updated", "mode": request["mode"]}));
            }
            "mcp_server_status" => {
                let status: Map<_, _> = session
                    .host()
                    .catalog()
                    .servers
                    .iter()
                    .map(|server| (server.name().into(), connection(server).into()))
                    .collect();
                json!({"status": status})
            }
            "supported_commands" => {
                json!({"commands": session.commands().into_iter().map(|command| command.name).collect::<Vec<_>>()})
            }
            "get_available_models" => {
                let models = session
                    .settings()
                    .model_choices()
                    .into_iter()
                    .map(|choice| json!({"id": choice.id, "label": choice.label}));
                json!({"models": models.collect::<Vec<_>>()})
            }
            _ => return Err(format!("qwen-rs does not have the control request `{subtype}`")),
        };
        response["subtype"] = subtype.into();
        Ok(response)
    }

    fn initialize(&mut self, request: &Value, session: &Session) -> Result<Value, String> {
        if request["hooks"].as_object().is_some_and(|hooks| !hooks.is_empty()) {
            return Err("qwen-rs does not run hooks; use `canUseTool` or permission rules".into());
        }
        if request["agents"].as_array().is_some_and(|agents| !agents.is_empty()) {
            return Err("qwen-rs has no subagents; leave `agents` out".into());
        }
        let mut hosted = Vec::new();
        for name in request["sdkMcpServers"].as_object().into_iter().flat_map(Map::keys) {
            let ((to_server, mut sent), (answers, from_server)) =
                (mpsc::channel(HOSTED_BUFFER), mpsc::channel(HOSTED_BUFFER));
            let server = name.clone();
            self.to_hosted.push(
                futures::stream::poll_fn(move |context| sent.poll_recv(context))
                    .map(move |message| (server.clone(), message))
                    .boxed(),
            );
            self.from_hosted.insert(name.clone(), answers);
            hosted.push((name.clone(), InProcess::new(to_server, from_server)));
        }
        session.add_client_servers(request["mcpServers"].as_object().cloned().unwrap_or_default(), hosted)?;
        Ok(json!({"session_id": session.state().id, "capabilities": {
            "can_handle_can_use_tool": true,
            "can_handle_hook_callback": false,
            "can_handle_mcp_message": true,
            "can_set_permission_mode": true,
            "can_set_model": true,
            "can_set_effort": false,
            "can_get_context_usage": false,
            "can_get_available_models": true,
            "can_get_usage_info": false,
        }}))
    }

    pub fn ask(&mut self, Approval { call, reason, reply, .. }: Approval, stdout: &mut Stdout) -> io::Result<()> {
        let reason = reason.map(|reason| format!("\nThis asks because {reason}")).unwrap_or_default();
        let request = json!({
            "subtype": "can_use_tool",
            "tool_name": call.name,
            "tool_use_id": call.id,
            "input": call.arguments,
            "permission_suggestions": [
                {"type": "allow", "label": "Allow", "description": format!("{} {}{reason}", call.name, call.title)},
                {"type": "deny", "label": "Deny", "description": "Do not run this call"},
            ],
            "blocked_path": call.path.as_ref().map(|path| path.to_string_lossy()),
        });
        self.request(request, Open::Approval(reply), stdout)
    }

    fn request(&mut self, request: Value, open: Open, stdout: &mut Stdout) -> io::Result<()> {
        if self.is_closed() {
            return Ok(());
        }
        let id = uuid::Uuid::new_v4().to_string();
        write_line(stdout, &json!({"type": "control_request", "request_id": id, "request": request}))?;
        self.open.insert(id, open);
        Ok(())
    }

    fn settle(&mut self, envelope: &Value, session: &Session) -> Result<(), String> {
        let (response, id) =
            (&envelope["response"], envelope["request_id"].as_str().ok_or("the response needs a `request_id`")?);
        let error = envelope["error"].as_str().or(envelope["error"]["message"].as_str());
        match self.open.remove(id) {
            Some(Open::Approval(reply)) => {
                let decision = match (response["behavior"].as_str(), &response["updatedInput"]) {
                    (Some("allow"), arguments @ Value::Object(_)) => Decision::OnceWith(arguments.clone()),
                    (Some("allow"), _) => Decision::Once,
                    _ => Decision::Deny(response["message"].as_str().or(error).unwrap_or_default().into()),
                };
                if response["interrupt"] == true {
                    session.interrupt();
                }
                reply.send(decision).ok();
            }
            Some(Open::Mcp { server, id: Some(id) }) => {
                let failure = || json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32603, "message": error.unwrap_or("the SDK sent no answer")}});
                let answer = response.get("mcp_response").cloned().unwrap_or_else(failure);
                self.from_hosted.get(&server).map(|host| host.try_send(answer));
            }
            // The SDK answers notifications too, and a question may have been withdrawn.
            Some(Open::Mcp { id: None, .. }) | None => {}
        }
        Ok(())
    }
}

/// Tells the driver why no session can start, in answer to its first request, since the SDK hides our stderr.
pub async fn refuse(reason: String) -> io::Result<()> {
    let Ok(Some(Ok(line))) = tokio::time::timeout(Duration::from_secs(3), crate::lines::of_stdin().recv()).await else {
        return Ok(());
    };
    let id = serde_json::from_str::<Value>(&line).map_or(Value::Null, |request| request["request_id"].clone());
    respond(&mut Stdout::new(io::stdout().lock()), id, Err(reason))
}

fn respond(stdout: &mut Stdout, id: Value, outcome: Result<Value, String>) -> io::Result<()> {
    let response = match outcome {
        Ok(response) => json!({"subtype": "success", "request_id": id, "response": response}),
        Err(error) => json!({"subtype": "error", "request_id": id, "error": error}),
    };
    write_line(stdout, &json!({"type": "control_response", "response": response}))
}

/// A string, or a list of text and image blocks.
fn input(content: &Value) -> Result<Input, String> {
    let (mut texts, mut attachments) = (Vec::from_iter(content.as_str()), Vec::new());
    for block in content.as_array().into_iter().flatten() {
        match (block["text"].as_str(), block["source"]["media_type"].as_str(), block["source"]["data"].as_str()) {
            (Some(text), ..) => texts.push(text),
            (_, Some(mime), Some(base64)) => attachments.push(Part::Media { mime: mime.into(), base64: base64.into() }),
            _ => attachments.push(Part::Text(block.to_string())),
        }
    }
    if texts.iter().all(|text| text.trim().is_empty()) && attachments.is_empty() {
        return Err("a user message needs `message.content`, as a string or a list of blocks".into());
    }
    Ok(Input { attachments, ..texts.join("\n").into() })
}
