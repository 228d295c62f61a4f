//! OpenAI's Responses API, used without state on the server.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::{Outgoing, list, number, push, text};
use crate::draft::Draft;
use crate::history::{AsString, Media, Turn};
use crate::media::Kind;
use crate::{Usage, wire_name};

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    FunctionCall {
        call_id: &'a str,
        name: Cow<'a, str>,
        arguments: AsString<&'a Value>,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: &'a str,
    },
    #[serde(untagged)]
    Reasoning(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    InputText { text: &'a str },
    OutputText { text: &'a str },
    InputImage { image_url: AsString<Media<'a>> },
    InputFile { filename: &'static str, file_data: AsString<Media<'a>> },
}

pub fn body(outgoing: &Outgoing) -> Vec<u8> {
    let mut items = Vec::with_capacity(outgoing.turns.len() * 2);
    for turn in outgoing.turns {
        match turn {
            Turn::User(content) => items.push(user(&content.text, &content.media)),
            Turn::Assistant(said, outcomes) => {
                items.extend(list(outgoing.opaque(said)).iter().map(Item::Reasoning));
                if !said.text.is_empty() {
                    items.push(Item::Message {
                        role: "assistant",
                        content: vec![Part::OutputText { text: &said.text }],
                    });
                }
                items.extend(said.calls.iter().map(|call| Item::FunctionCall {
                    call_id: &call.id,
                    name: wire_name(&call.name),
                    arguments: AsString(&call.arguments),
                }));
                let results = outcomes.iter();
                items.extend(
                    results.map(|it| Item::FunctionCallOutput { call_id: &it.call.id, output: &it.content.text }),
                );
                // Only OpenAI itself takes attachments in a call's output.
                let media: Vec<_> = outcomes.iter().flat_map(|outcome| &outcome.content.media).copied().collect();
                if !media.is_empty() {
                    items.push(user("Attachments of the tool results above:", &media));
                }
            }
        }
    }
    let mut fields = outgoing.fields("max_output_tokens");
    fields.insert("store".into(), false.into());
    fields.insert("include".into(), json!(["reasoning.encrypted_content"]));
    let reasoning = match outgoing.thinking() {
        (None, ..) => Value::Null,
        (Some(false), ..) => json!({"effort": "none"}),
        (_, effort, _) => json!({"effort": effort.unwrap_or("medium"), "summary": "auto"}),
    };
    fields.insert("reasoning".into(), reasoning);
    if !outgoing.system.is_empty() {
        fields.insert("instructions".into(), outgoing.system.into());
    }
    outgoing.write(fields, "input", &items)
}

fn user<'a>(text: &'a str, media: &[Media<'a>]) -> Item<'a> {
    let part = |&media: &Media<'a>| match media.kind {
        Kind::Image => Part::InputImage { image_url: AsString(media) },
        _ => Part::InputFile { filename: "attachment.pdf", file_data: AsString(media) },
    };
    Item::Message {
        role: "user",
        content: [Part::InputText { text }].into_iter().chain(media.iter().map(part)).collect(),
    }
}

pub fn read(event: &Value, draft: &mut Draft) {
    let (kind, item, delta) = (text(&event["type"]), &event["item"], text(&event["delta"]));
    match kind.strip_prefix("response.").unwrap_or_default() {
        "output_text.delta" | "refusal.delta" => draft.text(delta),
        "reasoning_summary_text.delta" | "reasoning_text.delta" => draft.reasoning(delta),
        "reasoning_summary_part.added" if number(&event["summary_index"]) > 0 => draft.reasoning("\n\n"),
        "function_call_arguments.delta" => {
            if let Some(index) = draft.find_call(&event["item_id"]).or(draft.calls.len().checked_sub(1)) {
                draft.arguments(index, delta);
            }
        }
        "output_item.added" if item["type"] == "function_call" => _ = start_call(item, draft),
        "output_item.done" if item["type"] == "function_call" => {
            let known = draft.calls.iter().rposition(|call| call.given_id == text(&item["call_id"]));
            let index = known.unwrap_or_else(|| start_call(item, draft));
            match (draft.calls[index].arguments.is_empty(), text(&item["arguments"])) {
                (true, whole) => draft.arguments(index, whole),
                (false, "") => {}
                (false, whole) => draft.calls[index].arguments = whole.into(),
            }
        }
        "output_item.done" if item["type"] == "reasoning" && is_self_contained(item) => {
            push(&mut draft.opaque, item.clone())
        }
        "completed" | "incomplete" => {
            let (usage, reason) = (&event["response"]["usage"], &event["response"]["incomplete_details"]["reason"]);
            let cached = number(&usage["input_tokens_details"]["cached_tokens"]);
            draft.usage =
                Usage { input: number(&usage["input_tokens"]), output: number(&usage["output_tokens"]), cached };
            (draft.complete, draft.truncated) = (true, kind == "response.incomplete");
            if reason == "content_filter" {
                draft.refuse();
            }
        }
        _ => {}
    }
}

fn start_call(item: &Value, draft: &mut Draft) -> usize {
    draft.start_call(text(&item["call_id"]), text(&item["name"]), item.get("id").unwrap_or(&item["call_id"]).clone())
}

/// With nothing stored on the server, reasoning can be sent back only if it carries its content.
fn is_self_contained(item: &Value) -> bool {
    !text(&item["encrypted_content"]).is_empty() || !list(&item["content"]).is_empty()
}
