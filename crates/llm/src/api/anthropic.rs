//! Anthropic's Messages API, with prompt caching.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Outgoing, append, list, number, push, text};
use crate::draft::Draft;
use crate::history::{Content, Media, Turn};
use crate::media::Kind;
use crate::wire_name;

/// The API requires a limit. A model with a lower one says so, and is asked again.
const DEFAULT_MAX_TOKENS: u64 = 32_000;

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: Vec<Marked<'a>>,
}

#[derive(Serialize)]
struct Marked<'a> {
    #[serde(flatten)]
    block: Block<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_control: Option<Ephemeral>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "ephemeral")]
struct Ephemeral {}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text {
        text: &'a str,
    },
    Image {
        source: Source<'a>,
    },
    Document {
        source: Source<'a>,
    },
    ToolUse {
        id: Cow<'a, str>,
        name: Cow<'a, str>,
        input: &'a Value,
    },
    ToolResult {
        tool_use_id: Cow<'a, str>,
        content: Vec<Block<'a>>,
        is_error: bool,
    },
    #[serde(untagged)]
    Thinking(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "base64")]
struct Source<'a> {
    media_type: &'a str,
    data: &'a str,
}

pub fn body(outgoing: &Outgoing) -> Vec<u8> {
    let mut messages = Vec::with_capacity(outgoing.turns.len() * 2);
    for turn in outgoing.turns {
        match turn {
            Turn::User(content) => add(&mut messages, "user", blocks(content)),
            Turn::Assistant(said, outcomes) => {
                if messages.is_empty() {
                    add(&mut messages, "user", [Block::Text { text: "(start of the conversation)" }]);
                }
                let thinking = list(outgoing.opaque(said)).iter().filter(is_signed).map(Block::Thinking);
                let text = (!said.text.trim_start().is_empty()).then_some(Block::Text { text: &said.text });
                let calls = said.calls.iter().map(|call| Block::ToolUse {
                    id: plain_id(&call.id),
                    name: wire_name(&call.name),
                    input: &call.arguments,
                });
                add(&mut messages, "assistant", thinking.chain(text).chain(calls));
                let results = outcomes.iter().map(|outcome| Block::ToolResult {
                    tool_use_id: plain_id(&outcome.call.id),
                    content: blocks(&outcome.content).collect(),
                    is_error: outcome.is_error,
                });
                add(&mut messages, "user", results);
            }
        }
    }
    // The last mark writes the cache. The one before finds the last request's entry, however many blocks lie between.
    let cache_control = || (!outgoing.quirks.refused_fields.contains(&"cache_control")).then_some(Ephemeral {});
    for message in messages.iter_mut().rev().filter(|message| message.role == "user").take(2) {
        message.content.last_mut().into_iter().for_each(|last| last.cache_control = cache_control());
    }

    let mut fields = outgoing.fields("max_tokens");
    fields.retain(|name, _| !name.ends_with("_penalty"));
    let (enabled, effort, budget) = outgoing.thinking();
    let limit = fields.get("max_tokens").and_then(Value::as_u64);
    let limit = limit.unwrap_or(DEFAULT_MAX_TOKENS.max(budget.unwrap_or_default().saturating_add(8000)));
    fields.insert("max_tokens".into(), limit.min(outgoing.quirks.max_tokens.unwrap_or(u64::MAX)).into());
    let thinking = match (enabled, budget) {
        (None, _) => Value::Null,
        (Some(false), _) => json!({"type": "disabled"}),
        (_, Some(budget)) => json!({"type": "enabled", "budget_tokens": budget}),
        (_, None) => json!({"type": "adaptive"}),
    };
    fields.insert("thinking".into(), thinking);
    fields.insert("output_config".into(), effort.map(|effort| json!({"effort": effort})).into());
    if !outgoing.system.is_empty() {
        let system = Marked { block: Block::Text { text: outgoing.system }, cache_control: cache_control() };
        fields.insert("system".into(), json!([system]));
    }
    outgoing.write(fields, "messages", &messages)
}

fn add<'a>(messages: &mut Vec<Message<'a>>, role: &'static str, blocks: impl IntoIterator<Item = Block<'a>>) {
    let mut blocks = blocks.into_iter().map(|block| Marked { block, cache_control: None }).peekable();
    match messages.last_mut() {
        Some(last) if last.role == role => last.content.extend(blocks),
        _ if blocks.peek().is_some() => messages.push(Message { role, content: blocks.collect() }),
        _ => {}
    }
}

fn blocks<'a>(content: &'a Content) -> impl Iterator<Item = Block<'a>> {
    let block = |media: &Media<'a>| {
        let source = Source { media_type: media.mime, data: media.base64 };
        if media.kind == Kind::Image { Block::Image { source } } else { Block::Document { source } }
    };
    [Block::Text { text: &content.text }].into_iter().chain(content.media.iter().map(block))
}

/// A block that the output limit cut off has no signature, and would be refused.
fn is_signed(block: &&Value) -> bool {
    block["type"] != "thinking" || block.get("signature").is_some()
}

/// Ids from other providers may hold characters that are refused here.
fn plain_id(id: &str) -> Cow<'_, str> {
    if id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-') {
        id.into()
    } else {
        wire_name(id)
    }
}

pub fn read(event: &Value, draft: &mut Draft) {
    let (block, delta, slot) = (&event["content_block"], &event["delta"], &event["index"]);
    match (text(&event["type"]), text(block.get("type").unwrap_or(&delta["type"]))) {
        ("message_start", _) => read_usage(&event["message"]["usage"], draft),
        ("content_block_start", "text") => draft.text(text(&block["text"])),
        ("content_block_start", "thinking") => push(&mut draft.opaque, json!({"type": "thinking", "thinking": ""})),
        ("content_block_start", "redacted_thinking") => push(&mut draft.opaque, block.clone()),
        ("content_block_start", "tool_use") => {
            let index = draft.start_call(text(&block["id"]), text(&block["name"]), slot.clone());
            if block["input"].as_object().is_some_and(|input| !input.is_empty()) {
                draft.arguments(index, &block["input"].to_string());
            }
        }
        ("content_block_delta", "text_delta") => draft.text(text(&delta["text"])),
        ("content_block_delta", kind @ ("thinking_delta" | "signature_delta")) => {
            let field = kind.trim_end_matches("_delta");
            draft.reasoning(text(&delta["thinking"]));
            if let Some(block) = draft.opaque.as_array_mut().and_then(|blocks| blocks.last_mut()) {
                append(&mut block[field], text(&delta[field]));
            }
        }
        ("content_block_delta", "input_json_delta") => {
            if let Some(index) = draft.find_call(slot) {
                draft.arguments(index, text(&delta["partial_json"]));
            }
        }
        ("message_delta", _) => {
            read_usage(&event["usage"], draft);
            match text(&delta["stop_reason"]) {
                "" => return,
                "max_tokens" | "model_context_window_exceeded" => draft.truncated = true,
                "refusal" => draft.refuse(),
                _ => {}
            }
            draft.complete = true;
        }
        ("message_stop", _) => draft.complete = true,
        _ => {}
    }
}

/// Counts are cumulative, and `input_tokens` leaves out what the cache read or wrote.
fn read_usage(usage: &Value, draft: &mut Draft) {
    let [fresh, written, read] =
        ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"].map(|name| number(&usage[name]));
    draft.usage.input = draft.usage.input.max(fresh.saturating_add(written).saturating_add(read));
    draft.usage.cached = draft.usage.cached.max(read);
    draft.usage.output = draft.usage.output.max(number(&usage["output_tokens"]));
}
