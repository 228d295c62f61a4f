//! OpenAI's Chat Completions, as DashScope, Gemini, vLLM, llama.cpp, Ollama and gateways really speak it.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Outgoing, append, list, number, push, text};
use crate::draft::Draft;
use crate::history::{AsString, Media, Turn};
use crate::media::Kind;
use crate::quirks::ReasoningEcho;
use crate::{Assistant, Usage, family, wire_name};

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Message<'a> {
    System {
        content: &'a str,
    },
    User {
        content: Content<'a>,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reasoning_content: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reasoning: Option<&'a str>,
        #[serde(skip_serializing_if = "Value::is_null")]
        reasoning_details: &'a Value,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call<'a>>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(&'a str),
    Parts(Vec<Part<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    ImageUrl { image_url: Link<'a> },
    VideoUrl { video_url: Link<'a> },
    InputAudio { input_audio: Value },
    File { file: Value },
}

#[derive(Serialize)]
struct Link<'a> {
    url: AsString<Media<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: &'a str,
    function: Function<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_content: Option<Cow<'a, Value>>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: Cow<'a, str>,
    arguments: AsString<&'a Value>,
}

pub fn body(outgoing: &Outgoing) -> Vec<u8> {
    let mut messages = Vec::with_capacity(outgoing.turns.len() * 2 + 1);
    if !outgoing.system.is_empty() {
        messages.push(Message::System { content: outgoing.system });
    }
    let is_gemini = outgoing.host_has("googleapis.com");
    for turn in outgoing.turns {
        match turn {
            Turn::User(content) => messages.push(user(outgoing, &content.text, &content.media)),
            Turn::Assistant(said, outcomes) => {
                messages.push(assistant(outgoing, said, is_gemini));
                let results = outcomes.iter();
                messages
                    .extend(results.map(|it| Message::Tool { tool_call_id: &it.call.id, content: &it.content.text }));
                // A tool message holds only text.
                let media: Vec<_> = outcomes.iter().flat_map(|outcome| &outcome.content.media).copied().collect();
                if !media.is_empty() {
                    messages.push(user(outgoing, "Attachments of the tool results above:", &media));
                }
            }
        }
    }
    let mut fields =
        outgoing.fields(if outgoing.quirks.renames_limit { "max_completion_tokens" } else { "max_tokens" });
    fields.insert("stream_options".into(), json!({"include_usage": true}));
    let (enabled, effort, budget) = outgoing.thinking();
    if outgoing.host_has("aliyuncs.com") {
        fields.extend([("enable_thinking".into(), enabled.into()), ("thinking_budget".into(), budget.into())]);
    } else {
        let effort = effort.or((enabled == Some(false)).then_some("none"));
        fields.entry("reasoning_effort").or_insert(effort.into());
        if let Some(enabled) = enabled.filter(|_| family::is_local(outgoing.url)) {
            fields.insert("chat_template_kwargs".into(), json!({"enable_thinking": enabled}));
        }
    }
    outgoing.write(fields, "messages", &messages)
}

fn user<'a>(outgoing: &Outgoing, text: &'a str, media: &[Media<'a>]) -> Message<'a> {
    if media.is_empty() {
        return Message::User { content: Content::Text(text) };
    }
    let part = |&media: &Media<'a>| match media.kind {
        Kind::Image => Part::ImageUrl { image_url: Link { url: AsString(media) } },
        Kind::Video => Part::VideoUrl { video_url: Link { url: AsString(media) } },
        Kind::Pdf => Part::File { file: json!({"filename": "attachment.pdf", "file_data": AsString(media)}) },
        Kind::Audio => {
            // DashScope takes only a URL here.
            let data = if outgoing.host_has("aliyuncs.com") { media.to_string() } else { media.base64.into() };
            Part::InputAudio { input_audio: json!({"data": data, "format": media.mime.trim_start_matches("audio/")}) }
        }
    };
    Message::User { content: Content::Parts([Part::Text { text }].into_iter().chain(media.iter().map(part)).collect()) }
}

fn assistant<'a>(outgoing: &Outgoing, said: &'a Assistant, is_gemini: bool) -> Message<'a> {
    let opaque = outgoing.opaque(said);
    let echoed = match outgoing.quirks.reasoning_echo {
        ReasoningEcho::IfAny => !said.reasoning.is_empty(),
        ReasoningEcho::Always => true,
        ReasoningEcho::Never => false,
    };
    let reasoning = echoed.then_some(said.reasoning.as_str());
    let short_name = opaque["field"] == "reasoning";
    let calls = said.calls.iter().enumerate().map(|(index, call)| {
        let signature = opaque.get("calls").and_then(|calls| calls.get(index.to_string())).map(Cow::Borrowed);
        // Gemini refuses a first call with no signature; Google names this value for calls that it did not make.
        let unsigned = || Cow::Owned(json!({"google": {"thought_signature": "skip_thought_signature_validator"}}));
        Call {
            id: &call.id,
            function: Function { name: wire_name(&call.name), arguments: AsString(&call.arguments) },
            extra_content: signature.or_else(|| (is_gemini && index == 0).then(unsigned)),
        }
    });
    Message::Assistant {
        content: (!said.text.is_empty()).then_some(&said.text),
        reasoning_content: reasoning.filter(|_| !short_name),
        reasoning: reasoning.filter(|_| short_name),
        reasoning_details: &opaque["details"],
        tool_calls: calls.collect(),
    }
}

pub fn read(event: &Value, draft: &mut Draft) {
    let usage = &event["usage"];
    if usage["prompt_tokens"].is_u64() {
        let cached =
            number(&usage["prompt_tokens_details"]["cached_tokens"]).max(number(&usage["prompt_cache_hit_tokens"]));
        draft.usage =
            Usage { input: number(&usage["prompt_tokens"]), output: number(&usage["completion_tokens"]), cached };
    }
    let choice = &event["choices"][0];
    // A gateway that does not stream sends the whole `message`.
    let delta = choice.get("delta").unwrap_or(&choice["message"]);
    match (text(&delta["reasoning_content"]), text(&delta["reasoning"])) {
        ("", "") => {}
        ("", reasoning) => {
            draft.opaque["field"] = "reasoning".into();
            draft.reasoning(reasoning);
        }
        (reasoning, _) => draft.reasoning(reasoning),
    }
    for detail in list(&delta["reasoning_details"]).iter().filter(|detail| detail.is_object()) {
        keep_detail(&mut draft.opaque["details"], detail);
    }
    draft.text(text(&delta["content"]));
    draft.text(text(&delta["refusal"]));
    for part in list(&delta["content"]) {
        draft.text(text(&part["text"]));
    }
    for fragment in list(&delta["tool_calls"]) {
        read_call(fragment, draft);
    }
    match text(&choice["finish_reason"]) {
        "" | "null" => return,
        "length" => draft.truncated = true,
        "content_filter" => draft.refuse(),
        _ => {}
    }
    draft.complete = true;
}

/// OpenRouter streams each signed block in fragments, and wants it back whole.
fn keep_detail(details: &mut Value, fragment: &Value) {
    let last = details.as_array_mut().and_then(|details| details.last_mut());
    let continues = |last: &&mut Value| last["type"] == fragment["type"] && last["index"] == fragment["index"];
    match last.filter(continues).filter(|_| fragment.get("data").is_none()) {
        Some(last) => {
            for field in ["text", "summary", "signature"].into_iter().filter(|field| fragment[field].is_string()) {
                append(&mut last[field], text(&fragment[field]));
            }
        }
        None => push(details, fragment.clone()),
    }
}

/// Neither `id` nor `index` can be relied on: DashScope blanks the id of later fragments, some gateways change it
/// with each, and Ollama gives every call index 0 and no id.
fn read_call(fragment: &Value, draft: &mut Draft) {
    let (id, slot) = (text(&fragment["id"]).trim(), &fragment["index"]);
    let name = text(&fragment["function"]["name"]).trim();
    let arguments = match &fragment["function"]["arguments"] {
        Value::Null => "".into(),
        Value::String(arguments) => Cow::from(arguments),
        parsed => parsed.to_string().into(),
    };
    let same_id = draft.calls.iter().rposition(|call| {
        !id.is_empty() && call.given_id == id && (call.slot == *slot || slot.is_null() || name.is_empty())
    });
    let latest = draft.calls.len().checked_sub(1);
    let by_slot = if slot.is_null() { latest } else { draft.find_call(slot) };
    let continued = match same_id.or(by_slot) {
        found if name.is_empty() && id.is_empty() => found.or(latest),
        found if name.is_empty() => found,
        found => found.filter(|&index| {
            let call = &draft.calls[index];
            let same_call = call.name == name && (same_id.is_some() || id.is_empty());
            let starts_anew = || {
                let is_complete = serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok();
                (same_id.is_none() || !arguments.is_empty()) && is_complete
            };
            call.name.is_empty() || (same_call && !(call.arguments.trim_end().ends_with('}') && starts_anew()))
        }),
    };
    if continued.is_none() && name.is_empty() && id.is_empty() && arguments.is_empty() {
        return;
    }
    let index = continued.unwrap_or_else(|| draft.start_call(id, name, slot.clone()));
    draft.name_call(index, name);
    draft.arguments(index, &arguments);
    if fragment["extra_content"].is_object() {
        draft.opaque["calls"][index.to_string()] = fragment["extra_content"].clone();
    }
}
