//! A scripted reply as each API streams it.

use serde_json::{Value, json};

use super::{Api, Received, Reply, Step};
use crate::http::Response;

pub fn play(reply: Reply, request: &Received, number: usize, response: &mut Response) {
    let headers: Vec<_> = reply.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    if let Some((status, body)) = &reply.status {
        return response.send(*status, &headers, body);
    }
    let (input, output) = reply.usage.unwrap_or((request.http.body.len() as u64 / 4, 10));
    let mut stream = Stream { api: request.api, pending: String::new(), number, calls: 0, blocks: 0, block: None };
    response.begin_events(&headers);
    if !reply.raw {
        stream.begin(input);
    }
    for step in &reply.steps {
        let pauses = matches!(step, Step::Wait(_) | Step::Hang | Step::Cut);
        if (pauses || stream.pending.len() > 16 << 10) && !stream.flush(response) {
            return;
        }
        match step {
            Step::Text(text) => stream.text(text),
            Step::Reasoning(text) => stream.reasoning(text),
            Step::Call { name, arguments } => stream.call(name, arguments),
            Step::Raw(chunk) => stream.pending.push_str(chunk),
            Step::Wait(gate) => gate.pass(),
            Step::Hang => return response.hang(),
            Step::Cut => return response.cut(),
        }
    }
    if !reply.raw {
        stream.end(reply.truncated, input, output);
    }
    stream.flush(response);
    response.end();
}

struct Stream {
    api: Api,
    pending: String,
    number: usize,
    calls: usize,
    blocks: usize,
    /// The type of Anthropic's open content block.
    block: Option<Value>,
}

impl Stream {
    fn flush(&mut self, response: &mut Response) -> bool {
        self.pending.is_empty() || response.chunk(&std::mem::take(&mut self.pending))
    }

    fn event(&mut self, event: Value) {
        if let Some(name) = event["type"].as_str() {
            self.pending += &format!("event: {name}\n");
        }
        self.pending += &format!("data: {event}\n\n");
    }

    fn chat(&mut self, delta: Value, finish: Option<&str>) {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish});
        self.event(json!({"id": "chat", "object": "chat.completion.chunk", "model": "scripted", "choices": [choice]}));
    }

    fn block_delta(&mut self, block: Value, delta: Value) {
        if self.block.as_ref() != Some(&block) {
            self.close_block();
            self.event(json!({"type": "content_block_start", "index": self.blocks, "content_block": block}));
            self.block = Some(block);
        }
        self.event(json!({"type": "content_block_delta", "index": self.blocks, "delta": delta}));
    }

    fn close_block(&mut self) {
        if self.block.take().is_some() {
            self.event(json!({"type": "content_block_stop", "index": self.blocks}));
            self.blocks += 1;
        }
    }

    fn begin(&mut self, input: u64) {
        match self.api {
            Api::Chat => self.chat(json!({"role": "assistant"}), None),
            Api::Responses => self.event(json!({"type": "response.created", "response": {"id": "response"}})),
            Api::Anthropic => {
                self.event(json!({"type": "message_start", "message": {"usage": {"input_tokens": input}}}))
            }
        }
    }

    fn text(&mut self, text: &str) {
        match self.api {
            Api::Chat => self.chat(json!({"content": text}), None),
            Api::Responses => self.event(json!({"type": "response.output_text.delta", "delta": text})),
            Api::Anthropic => {
                self.block_delta(json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}));
            }
        }
    }

    /// Where the API signs reasoning, the signature is `signed`.
    fn reasoning(&mut self, text: &str) {
        match self.api {
            Api::Chat => self.chat(json!({"reasoning_content": text}), None),
            Api::Responses => {
                self.event(json!({"type": "response.reasoning_summary_text.delta", "delta": text}));
                let summary = [json!({"type": "summary_text", "text": text})];
                let item = json!({"type": "reasoning", "id": "rs", "summary": summary, "encrypted_content": "signed"});
                self.event(json!({"type": "response.output_item.done", "item": item}));
            }
            Api::Anthropic => {
                let block = json!({"type": "thinking", "thinking": ""});
                self.block_delta(block.clone(), json!({"type": "thinking_delta", "thinking": text}));
                self.block_delta(block, json!({"type": "signature_delta", "signature": "signed"}));
            }
        }
    }

    fn call(&mut self, name: &str, arguments: &str) {
        let (index, id) = (self.calls, format!("call_{}_{}", self.number, self.calls));
        self.calls += 1;
        let halves = <[&str; 2]>::from(arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2)));
        match self.api {
            Api::Chat => {
                let function = json!({"name": name, "arguments": halves[0]});
                self.chat(
                    json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}),
                    None,
                );
                self.chat(json!({"tool_calls": [{"index": index, "function": {"arguments": halves[1]}}]}), None);
            }
            Api::Responses => {
                let item_id = format!("fc_{id}");
                let item = |arguments| json!({"type": "function_call", "id": item_id, "call_id": id, "name": name, "arguments": arguments});
                self.event(json!({"type": "response.output_item.added", "output_index": index, "item": item("")}));
                for half in halves {
                    self.event(
                        json!({"type": "response.function_call_arguments.delta", "item_id": item_id, "delta": half}),
                    );
                }
                self.event(
                    json!({"type": "response.output_item.done", "output_index": index, "item": item(arguments)}),
                );
            }
            Api::Anthropic => {
                for half in halves {
                    let block = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
                    self.block_delta(block, json!({"type": "input_json_delta", "partial_json": half}));
                }
            }
        }
    }

    fn end(&mut self, truncated: bool, input: u64, output: u64) {
        let reason = |[cut, called, done]: [&'static str; 3], calls| match (truncated, calls) {
            (true, _) => cut,
            (_, 1..) => called,
            _ => done,
        };
        let total = input + output;
        match self.api {
            Api::Chat => {
                self.chat(json!({}), Some(reason(["length", "tool_calls", "stop"], self.calls)));
                let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total});
                self.event(json!({"id": "chat", "object": "chat.completion.chunk", "choices": [], "usage": usage}));
                self.pending += "data: [DONE]\n\n";
            }
            Api::Responses => {
                let usage = json!({"input_tokens": input, "output_tokens": output, "total_tokens": total});
                let details = truncated.then(|| json!({"reason": "max_output_tokens"}));
                let kind = if truncated { "response.incomplete" } else { "response.completed" };
                self.event(json!({"type": kind, "response": {"id": "response", "usage": usage, "incomplete_details": details}}));
            }
            Api::Anthropic => {
                self.close_block();
                let delta = json!({"stop_reason": reason(["max_tokens", "tool_use", "end_turn"], self.calls)});
                self.event(json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": output}}));
                self.event(json!({"type": "message_stop"}));
            }
        }
    }
}
