//! `read_file`.

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use qwen_llm::Part;
use qwen_platform::text::{count, decode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Access, Builtin, Output, Prepared, ToolKind, Workspace, field, object, parse};

const MAX_MEDIA_BYTES: usize = 32 << 20;

pub const READ: Builtin = Builtin {
    name: "read_file",
    kind: ToolKind::Read,
    description: "Read a text file, image or PDF. Long text comes in pages; each says how to get the next.",
    schema: || {
        let properties = json!({
            "file_path": field("string", "Absolute, or relative to the workspace"),
            "offset": field("integer", "Lines to skip"),
            "limit": field("integer", "Lines to read"),
            "byte_offset": field("integer", "Start at this byte instead; for very long lines"),
        });
        object(&["file_path"], properties)
    },
    prepare,
};

#[derive(Deserialize)]
struct Arguments {
    file_path: String,
    #[serde(flatten)]
    range: Range,
}

#[derive(Default, Deserialize)]
pub struct Range {
    offset: Option<usize>,
    limit: Option<usize>,
    byte_offset: Option<usize>,
}

fn prepare(workspace: &Arc<Workspace>, arguments: Value) -> Result<Prepared, String> {
    let Arguments { file_path, range } = parse(arguments)?;
    let (workspace, path) = (workspace.clone(), workspace.resolve(&file_path));
    Ok(Prepared::new(Access::Read(path.clone()), &workspace.show(&path), async move |context| {
        read(&workspace, &path, &range, context.page_bytes).await.map(Output::parts)
    }))
}

pub async fn read(workspace: &Arc<Workspace>, path: &Path, range: &Range, budget: usize) -> Result<Vec<Part>, String> {
    let shown = workspace.show(path);
    let bytes =
        workspace.load(path).await?.ok_or_else(|| format!("There is no file at {shown}. Use glob to find it."))?;
    let claimed = || mime_guess::from_path(path).first_raw().unwrap_or_default();
    if is_binary(&bytes) || bytes.starts_with(b"%PDF-") {
        return attachment(&shown, claimed(), &bytes).inspect(|_| workspace.stamp(path, &bytes, 0..usize::MAX));
    }
    let text = decode(&bytes);
    let (mut page, seen) = page(&text, range, budget)?;
    workspace.stamp(path, &bytes, seen.start..if seen.end == text.len() { usize::MAX } else { seen.end });
    if page.contains(char::REPLACEMENT_CHARACTER) && str::from_utf8(&bytes).is_err() {
        page += "\n[The file is not UTF-8, so some characters are wrong. Convert it with iconv to read or edit it.]";
    }
    Ok(vec![Part::Text(page)])
}

pub fn is_binary(bytes: &[u8]) -> bool {
    decode(&bytes[..bytes.len().min(8192)]).contains('\0')
}

pub fn attachment(name: &str, mime: &str, bytes: &[u8]) -> Result<Vec<Part>, String> {
    let size = count(bytes.len(), "byte");
    if !["image/", "audio/", "video/", "application/pdf"].iter().any(|kind| mime.starts_with(kind)) {
        return Err(format!("{name} is binary ({size}). Inspect it with a shell command."));
    }
    if bytes.len() > MAX_MEDIA_BYTES {
        return Err(format!("{name} ({size}) is larger than the limit of 32 MiB. Make a smaller copy."));
    }
    let media = Part::Media { mime: mime.into(), base64: BASE64_STANDARD.encode(bytes) };
    Ok(vec![Part::Text(format!("{name} ({mime}, {size})")), media])
}

/// The page, and which bytes of `text` it shows.
fn page(text: &str, range: &Range, budget: usize) -> Result<(String, std::ops::Range<usize>), String> {
    if text.is_empty() {
        return Ok(("[The file is empty.]".into(), 0..0));
    }
    let breaks = |text: &str| memchr::memchr_iter(b'\n', text.as_bytes()).count();
    let after_lines = |text: &str, lines: usize| match lines.checked_sub(1) {
        Some(last) => memchr::memchr_iter(b'\n', text.as_bytes()).nth(last).map_or(text.len(), |at| at + 1),
        None => 0,
    };
    let total = breaks(text) + usize::from(!text.ends_with('\n'));
    // Models that fill in every parameter send 0 for those they do not mean.
    let start = match range.byte_offset {
        Some(byte @ 1..) => text.floor_char_boundary(byte),
        _ => after_lines(text, range.offset.unwrap_or(0)),
    };
    let rest = &text[start..];
    if rest.is_empty() {
        return Err(format!(
            "The file ends before that: it has {} and {}.",
            count(total, "line"),
            count(text.len(), "byte")
        ));
    }
    let mut page = &rest[..after_lines(rest, range.limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX))];
    if page.len() > budget {
        page = &page[..page.floor_char_boundary(budget)];
        page = page.rfind('\n').map_or(page, |at| &page[..=at]);
    }
    let body = page.replace("\r\n", "\n");
    if page.len() == text.len() {
        return Ok((body, 0..text.len()));
    }
    let (end, first) = (start + page.len(), breaks(&text[..start]) + 1);
    let last = first + breaks(page) - usize::from(page.ends_with('\n'));
    let next = match (end == text.len(), page.ends_with('\n')) {
        (true, _) => String::new(),
        (_, true) => format!(" Continue with offset={last}."),
        (_, false) => format!(" The line is cut at byte {end} of {}. Continue with byte_offset={end}.", text.len()),
    };
    Ok((format!("[Lines {first}-{last} of {total}.{next}]\n{body}"), start..end))
}
