//! Results as the model gets them: converted, free of repeats, and bounded.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use qwen_llm::Part;
use qwen_mcp_host::{Body, Content, ToolResult};
use qwen_platform::text::{Secrets, count, decode, ends};
use serde_json::Value;

use crate::shared::Shared;

const PREVIEW_BYTES: usize = 2000;

pub fn parts_of(content: Vec<Content>) -> Vec<Part> {
    let parts = |block| match block {
        Content::Text(text) | Content::Resource { body: Body::Text(text), .. } => Part::Text(text),
        Content::Image { mime, base64 } | Content::Audio { mime, base64 } => Part::Media { mime, base64 },
        Content::Resource { mime, body: Body::Blob(base64), .. } => {
            let mime = mime.unwrap_or_else(|| "application/octet-stream".into());
            let is_text = mime.starts_with("text/") || mime.ends_with("json") || mime.ends_with("xml");
            match is_text.then(|| BASE64_STANDARD.decode(&base64).ok()).flatten() {
                Some(bytes) => Part::text(decode(&bytes)),
                None => Part::Media { mime, base64 },
            }
        }
        Content::Link(link) => {
            Part::text(format!("Resource link: {} <{}> {}", link.name, link.uri, link.description).trim_end())
        }
        Content::Unknown(block) => Part::Text(block.to_string()),
    };
    content.into_iter().map(parts).collect()
}

fn spells(part: &Part, value: &Value) -> bool {
    part.as_text()
        .is_some_and(|text| value == text || serde_json::from_str::<Value>(text).is_ok_and(|spelt| spelt == *value))
}

fn only_field(structured: &Value) -> Option<(&String, &Value)> {
    structured.as_object().filter(|fields| fields.len() == 1)?.iter().next()
}

/// The Python SDK wraps a plain value as `{"result": value}`. Gives that value if `parts` spell it.
pub fn unwrapped<'a>(structured: &'a Value, parts: &[Part]) -> Option<&'a Value> {
    let (_, value) = only_field(structured).filter(|(key, _)| ["result", "content"].contains(&key.as_str()))?;
    // It sends a list as one block for each item.
    let spell_each = |items: &Vec<Value>| {
        items.len() == parts.len() && parts.iter().zip(items).all(|(part, item)| spells(part, item))
    };
    (parts.iter().any(|part| spells(part, value)) || value.as_array().is_some_and(spell_each)).then_some(value)
}

/// Both `structuredContent` and `content`, with what they share said once.
pub fn parts_of_result(result: ToolResult) -> Vec<Part> {
    let mut parts = parts_of(result.content);
    let Some(mut structured) = result.structured else { return parts };
    if let Some(value) = unwrapped(&structured, &parts) {
        return if parts.is_empty() { vec![Part::Text(value.to_string())] } else { parts };
    }
    // A string reads better as it is than in JSON, so there the structured copy gives way.
    let inner = only_field(&structured).map(|(_, value)| value).filter(|value| !value.is_string());
    parts.retain(|part| !spells(part, &structured) && !inner.is_some_and(|value| spells(part, value)));
    let given = parts.iter().map(|(Part::Text(data) | Part::Media { base64: data, .. })| data.as_str());
    blank_repeats(&mut structured, &given.collect());
    parts.insert(0, Part::Text(structured.to_string()));
    parts
}

fn blank_repeats(value: &mut Value, given: &HashSet<&str>) {
    const WORTH_SAVING: usize = 64;
    match value {
        Value::String(text) if text.len() >= WORTH_SAVING => {
            let in_url = text.strip_prefix("data:").and_then(|url| url.split_once(','));
            if given.contains(in_url.map_or(text.as_str(), |(_, data)| data)) {
                *text = "(given below)".into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| blank_repeats(item, given)),
        Value::Object(fields) => fields.values_mut().for_each(|field| blank_repeats(field, given)),
        _ => {}
    }
}

pub fn text_size(parts: &[Part]) -> usize {
    parts.iter().filter_map(Part::as_text).map(str::len).sum()
}

/// All the text as one, and the attachments.
pub fn split_text(parts: Vec<Part>) -> (String, Vec<Part>) {
    let (mut whole, mut media) = (String::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text(text) if whole.is_empty() => whole = text,
            Part::Text(text) => whole.extend(["\n", &text]),
            other => media.push(other),
        }
    }
    (whole, media)
}

pub fn masked(mut parts: Vec<Part>, secrets: &Secrets) -> Vec<Part> {
    for part in &mut parts {
        if let Part::Text(text) = part
            && let Cow::Owned(masked) = secrets.mask(text)
        {
            *text = masked;
        }
    }
    parts
}

/// `parts` if their text is within `limit` bytes; else a preview, with the whole of it saved in a file.
pub async fn bounded(parts: Vec<Part>, limit: usize, shared: &Shared) -> Vec<Part> {
    if text_size(&parts) <= limit {
        return parts;
    }
    let (secrets, folder) = (shared.mask(), crate::store::scratch_folder(&shared.settings().paths));
    let saving = tokio::task::spawn_blocking(move || {
        let (text, mut parts) = split_text(masked(parts, &secrets));
        let size = format!("{} in {}", count(text.len(), "byte"), count(text.lines().count(), "line"));
        let place = match save(&text, &folder) {
            Ok(path) => format!(
                "It is saved whole in {}; search it with grep_search, or page through it with read_file",
                path.display()
            ),
            Err(error) => format!("It could not be saved ({error}), so ask for less"),
        };
        parts.insert(
            0,
            Part::Text(format!(
                "This result is too long to show: {size}. {place}. Its start and end:\n{}",
                ends(&text, PREVIEW_BYTES)
            )),
        );
        parts
    });
    saving.await.unwrap_or_default()
}

fn save(text: &str, folder: &Path) -> io::Result<PathBuf> {
    let (path, mut file) = qwen_tools::create_output_file(folder, "result")?;
    // A NUL would make the readers take the file for binary.
    file.write_all(text.replace('\0', "␀").as_bytes()).map(|()| path)
}
