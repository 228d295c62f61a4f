//! `--output-format json` and `stream-json`, in Qwen Code's shapes.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use qwen_core::{Event, Session, Stop, ToolOutcome, ToolStatus, real_call};
use qwen_llm::{Reply, Usage};
use qwen_mcp_host::{Server, Status};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Stdout;
use super::stats::Stats;

pub struct Messages {
    /// For `json`, which prints one array when the turn ends.
    collected: Option<Vec<Value>>,
    partial: bool,
    stats: Stats,
    turn: Turn,
    /// Whether a reply has had its `message_start`.
    replying: bool,
    /// The kind of the block that deltas are going to.
    open_block: Option<Block>,
    /// The kinds that this reply has sent as messages already.
    sent: Vec<Block>,
    /// The text of the open block.
    streamed: String,
}

#[derive(Default)]
struct Turn {
    started: Option<Instant>,
    announced: bool,
    model_time: Duration,
    requests: u64,
    answer: String,
    denials: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Thinking,
    Text,
}

impl Block {
    fn whole(self, text: &str) -> Value {
        match self {
            Self::Thinking => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Self::Text => json!({"type": "text", "text": text}),
        }
    }

    fn delta(self, text: &str) -> Value {
        match self {
            Self::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Self::Text => json!({"type": "text_delta", "text": text}),
        }
    }
}

struct Sink<'a> {
    session: &'a Session,
    stdout: &'a mut Stdout,
}

impl Messages {
    pub fn new(collect: bool, partial: bool) -> Self {
        Self {
            collected: collect.then(Vec::new),
            partial: partial && !collect,
            stats: Stats::default(),
            turn: Turn::default(),
            replying: false,
            open_block: None,
            sent: Vec::new(),
            streamed: String::new(),
        }
    }

    pub fn print(&mut self, event: &Event, session: &Session, stdout: &mut Stdout) -> io::Result<()> {
        let sink = &mut Sink { session, stdout };
        if self.collected.is_some() {
            self.stats.note(event, session);
        }
        match event {
            Event::TurnStarted => self.turn = Turn { started: Some(Instant::now()), ..Turn::default() },
            Event::User(_) if !std::mem::replace(&mut self.turn.announced, true) => {
                self.send(sink, "system", init(session))?
            }
            Event::Stream(qwen_llm::Event::Text(delta)) => self.delta(sink, Block::Text, delta)?,
            Event::Stream(qwen_llm::Event::Reasoning(delta)) => self.delta(sink, Block::Thinking, delta)?,
            Event::Stream(qwen_llm::Event::Retrying { .. }) => self.end_reply(sink)?,
            Event::Reply(reply, took) => {
                self.turn.requests += 1;
                self.turn.model_time += *took;
                self.turn.answer.clone_from(&reply.message.text);
                self.reply(sink, reply)?;
            }
            Event::Output(text) => {
                self.turn.answer.clone_from(text);
                self.assistant(sink, vec![Block::Text.whole(text)], None, None)?;
            }
            // A program's own calls are in no reply of the model.
            Event::ToolStarted(call) if call.parent.is_some() => {
                self.assistant(
                    sink,
                    vec![tool_use(&call.id, &call.name, call.arguments.clone())],
                    None,
                    call.parent.as_deref(),
                )?;
            }
            Event::ToolFinished(outcome) => self.tool_result(sink, outcome)?,
            Event::TurnEnded(outcome) => self.result(sink, outcome)?,
            _ => {}
        }
        Ok(())
    }

    fn send(&mut self, sink: &mut Sink, kind: &str, fields: Value) -> io::Result<()> {
        let mut message =
            json!({"type": kind, "uuid": Uuid::new_v4().to_string(), "session_id": sink.session.state().id});
        if let (Some(message), Value::Object(fields)) = (message.as_object_mut(), fields) {
            message.extend(fields);
        }
        match &mut self.collected {
            Some(collected) => collected.push(message),
            None => write_line(sink.stdout, &message)?,
        }
        Ok(())
    }

    fn stream_event(&mut self, sink: &mut Sink, event: impl FnOnce() -> Value) -> io::Result<()> {
        if self.partial {
            self.send(sink, "stream_event", json!({"parent_tool_use_id": null, "event": event()}))
        } else {
            Ok(())
        }
    }

    fn start_block(&mut self, sink: &mut Sink, index: usize, block: Value) -> io::Result<()> {
        if !std::mem::replace(&mut self.replying, true) {
            let message = json!({"id": Uuid::new_v4().to_string(), "role": "assistant", "model": sink.session.state().model, "content": []});
            self.stream_event(sink, || json!({"type": "message_start", "message": message}))?;
        }
        self.stream_event(sink, || json!({"type": "content_block_start", "index": index, "content_block": block}))
    }

    fn stop_block(&mut self, sink: &mut Sink, index: usize) -> io::Result<()> {
        self.stream_event(sink, || json!({"type": "content_block_stop", "index": index}))
    }

    fn delta(&mut self, sink: &mut Sink, block: Block, text: &str) -> io::Result<()> {
        if !self.partial {
            return Ok(());
        }
        if self.open_block != Some(block) {
            self.close_block(sink, None)?;
            self.start_block(sink, 0, block.whole(""))?;
            self.open_block = Some(block);
        }
        self.streamed += text;
        self.stream_event(sink, || json!({"type": "content_block_delta", "index": 0, "delta": block.delta(text)}))
    }

    fn close_block(&mut self, sink: &mut Sink, usage: Option<Usage>) -> io::Result<()> {
        let Some(block) = self.open_block.take() else { return Ok(()) };
        self.stop_block(sink, 0)?;
        self.sent.push(block);
        let text = std::mem::take(&mut self.streamed);
        self.assistant(sink, vec![block.whole(&text)], usage, None)
    }

    /// One message for each kind of block. The last one carries the usage.
    fn reply(&mut self, sink: &mut Sink, Reply { message, usage, .. }: &Reply) -> io::Result<()> {
        let last_usage = message.calls.is_empty().then_some(*usage);
        self.close_block(sink, last_usage)?;
        for (block, text) in [(Block::Thinking, &message.reasoning), (Block::Text, &message.text)] {
            if !text.is_empty() && !self.sent.contains(&block) {
                self.assistant(
                    sink,
                    vec![block.whole(text)],
                    last_usage.filter(|_| block == Block::Text || message.text.is_empty()),
                    None,
                )?;
            }
        }
        let mut uses = Vec::new();
        for (index, call) in message.calls.iter().enumerate() {
            let (name, arguments) = real_call(call);
            self.start_block(sink, index, tool_use(&call.id, name, json!({})))?;
            let delta = || json!({"type": "input_json_delta", "partial_json": arguments.to_string()});
            self.stream_event(sink, || json!({"type": "content_block_delta", "index": index, "delta": delta()}))?;
            self.stop_block(sink, index)?;
            uses.push(tool_use(&call.id, name, arguments));
        }
        if !uses.is_empty() {
            self.assistant(sink, uses, Some(*usage), None)?;
        }
        self.end_reply(sink)
    }

    /// Also ends a reply that was cut short or will be sent again, whose open block never becomes a message.
    fn end_reply(&mut self, sink: &mut Sink) -> io::Result<()> {
        self.sent.clear();
        self.streamed.clear();
        if self.open_block.take().is_some() {
            self.stop_block(sink, 0)?;
        }
        if std::mem::take(&mut self.replying) {
            self.stream_event(sink, || json!({"type": "message_stop"}))
        } else {
            Ok(())
        }
    }

    fn assistant(
        &mut self,
        sink: &mut Sink,
        content: Vec<Value>,
        usage: Option<Usage>,
        parent: Option<&str>,
    ) -> io::Result<()> {
        let message = json!({
            "id": Uuid::new_v4().to_string(),
            "type": "message",
            "role": "assistant",
            "model": sink.session.state().model,
            "stop_reason": content.iter().any(|block| block["type"] == "tool_use").then_some("tool_use"),
            "content": content,
            "usage": usage.map_or_else(|| json!({"input_tokens": 0, "output_tokens": 0}), usage_fields),
        });
        self.send(sink, "assistant", json!({"parent_tool_use_id": parent, "message": message}))
    }

    fn tool_result(&mut self, sink: &mut Sink, outcome: &ToolOutcome) -> io::Result<()> {
        let call = &outcome.call;
        if outcome.status == ToolStatus::Denied {
            self.turn
                .denials
                .push(json!({"tool_name": call.name, "tool_use_id": call.id, "tool_input": call.arguments}));
        }
        let block = json!({"type": "tool_result", "tool_use_id": call.id, "is_error": outcome.status != ToolStatus::Done, "content": outcome.text()});
        self.send(
            sink,
            "user",
            json!({"parent_tool_use_id": call.parent, "message": {"role": "user", "content": [block]}}),
        )
    }

    fn result(&mut self, sink: &mut Sink, outcome: &Result<Option<Value>, Stop>) -> io::Result<()> {
        self.end_reply(sink)?;
        let turn = std::mem::take(&mut self.turn);
        let mut result = json!({
            "subtype": if outcome.is_ok() { "success" } else { "error_during_execution" },
            "is_error": outcome.is_err(),
            "duration_ms": turn.started.map_or(0, |started| started.elapsed().as_millis()),
            "duration_api_ms": turn.model_time.as_millis(),
            "num_turns": turn.requests + u64::from(matches!(outcome, Err(Stop::Model(_)))),
            "usage": usage_fields(sink.session.state().usage),
            "permission_denials": turn.denials,
        });
        match outcome {
            // As in Qwen Code, the exit code and stderr alone report a limit.
            Err(Stop::RequestLimit(_) | Stop::CallLimit(_) | Stop::TimeLimit(_)) => return Ok(()),
            Err(stop) => result["error"] = json!({"message": stop.to_string()}),
            Ok(None) => result["result"] = turn.answer.into(),
            Ok(Some(value)) => {
                (result["result"], result["structured_result"]) = (value.to_string().into(), value.clone())
            }
        }
        if outcome.is_ok() && self.collected.is_some() {
            result["stats"] = self.stats.to_json();
        }
        self.send(sink, "result", result)?;
        self.collected.take().map_or(Ok(()), |collected| write_line(sink.stdout, &collected.into()))
    }
}

pub fn write_line(stdout: &mut Stdout, message: &Value) -> io::Result<()> {
    serde_json::to_writer(&mut *stdout, message)?;
    stdout.write_all(b"\n")
}

pub fn connection(server: &Server) -> &'static str {
    if matches!(server.status, Status::Ready | Status::Idle) { "connected" } else { "disconnected" }
}

fn init(session: &Session) -> Value {
    let state = session.state();
    let server = |server: &std::sync::Arc<Server>| {
        let mut entry = json!({"name": server.name(), "status": connection(server)});
        if let Some(trouble) = server.status.trouble() {
            entry["error"] = trouble.into();
        }
        entry
    };
    json!({
        "subtype": "init",
        "cwd": session.settings().paths.cwd.to_string_lossy(),
        "tools": session.tool_names(),
        "mcp_servers": session.host().catalog().servers.iter().map(server).collect::<Vec<_>>(),
        "model": state.model,
        "permission_mode": state.mode.name(),
        "slash_commands": session.commands().into_iter().map(|command| command.name).collect::<Vec<_>>(),
        "qwen_code_version": env!("CARGO_PKG_VERSION"),
        "agents": [],
    })
}

fn tool_use(id: &str, name: &str, input: Value) -> Value {
    json!({"type": "tool_use", "id": id, "name": name, "input": input})
}

fn usage_fields(Usage { input, output, cached }: Usage) -> Value {
    json!({"input_tokens": input, "output_tokens": output, "cache_read_input_tokens": cached, "total_tokens": input.saturating_add(output)})
}
