//! `qwen mcp call`, `read` and `prompt`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use qwen_mcp_host::{Body, Content, Host, Progress, Role, Tool, coerce_arguments};
use qwen_platform::text::{Secrets, decode, summary};
use serde_json::{Map, Value, json};
use tokio::io::AsyncReadExt;

use super::browse::signature;
use super::{emit, emit_json, emit_masked_json};
use crate::output::StatusLine;

const MAX_INPUT: u64 = 64 << 20;

/// A result is the data that was asked for, and stays as it is. A failure and progress have `secrets` masked.
pub async fn call(
    host: &Host,
    secrets: &Secrets,
    server: &str,
    tool: &str,
    words: &[String],
    json: bool,
) -> anyhow::Result<bool> {
    let given = match words {
        [dash] if dash == "-" => Some(read_stdin().await?),
        [text] if text.trim_start().starts_with(['{', '[']) => Some(text.clone()),
        _ => None,
    };
    let given = given
        .map(|text| serde_json::from_str::<Map<_, _>>(&text).context("the arguments must be a JSON object"))
        .transpose()?;
    let offered = host.connect(server).await?;
    let definition = offered.tool(tool).ok_or_else(|| offered.unknown_tool(tool.to_owned()))?;
    let arguments = given.map_or_else(|| typed_pairs(definition, words), |object| Ok(object.into()))?;

    let mut result = host.call_tool(server, tool, arguments, progress_printer(secrets)).await?;
    let succeeded = !result.is_error;
    if json {
        let result = result.into_json();
        if succeeded { emit_json(&result) } else { emit_masked_json(&result, secrets) }?;
        return Ok(succeeded);
    }
    let structured = result.structured.take().filter(|data| !result.content.iter().any(|block| repeats(block, data)));
    let mut parts = result.content.into_iter().map(render).chain(structured.map(|data| format!("{data:#}")));
    if !succeeded {
        bail!("{tool} failed: {}", secrets.mask(&parts.collect::<Vec<_>>().join("\n")));
    }
    parts.try_for_each(|part| emit_line(&part))?;
    Ok(true)
}

async fn read_stdin() -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    tokio::io::stdin().take(MAX_INPUT + 1).read_to_end(&mut bytes).await.context("cannot read the arguments")?;
    ensure!(bytes.len() as u64 <= MAX_INPUT, "the arguments are larger than the limit of {} MiB", MAX_INPUT >> 20);
    Ok(decode(&bytes).into_owned())
}

fn typed_pairs(tool: &Tool, words: &[String]) -> anyhow::Result<Value> {
    let schema = tool.input_schema();
    let usage = || signature(&tool.name, &schema);
    // Most servers ignore a key that they do not know, which would hide a typing mistake.
    let known = schema["properties"].as_object().filter(|known| !known.is_empty());
    let known = known.filter(|_| matches!(schema["additionalProperties"], Value::Null | Value::Bool(false)));
    let mut pairs = Map::new();
    for word in words {
        let (key, value) =
            word.split_once('=').with_context(|| format!("write `{word}` as key=value; usage: {}", usage()))?;
        ensure!(known.is_none_or(|known| known.contains_key(key)), "there is no argument `{key}`; usage: {}", usage());
        ensure!(
            pairs.insert(key.into(), value.into()).is_none(),
            "`{key}` is given twice; write a list as {key}='[1, 2]'"
        );
    }
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let missing: Vec<_> = required.filter(|key| !pairs.contains_key(*key)).collect();
    ensure!(missing.is_empty(), "a value is missing for {}; usage: {}", missing.join(", "), usage());
    let mut arguments = pairs.into();
    coerce_arguments(&schema, &mut arguments);
    Ok(arguments)
}

fn progress_printer(secrets: &Secrets) -> impl FnMut(Progress) + Send {
    let mut line = StatusLine::default();
    move |Progress { done, total, message }| {
        let total = total.map(|total| format!("/{total}")).unwrap_or_default();
        line.show(&summary(&format!("progress: {done}{total} {}", secrets.mask(&message.unwrap_or_default())), 200));
    }
}

/// Whether a text block says what `data` says. Python's SDK wraps a plain value as `{"result": ...}`.
fn repeats(block: &Content, data: &Value) -> bool {
    let Content::Text(text) = block else { return false };
    let unwrapped = data.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
    let parsed = serde_json::from_str::<Value>(text).ok();
    [Some(data), unwrapped].into_iter().flatten().any(|data| data == text || parsed.as_ref() == Some(data))
}

fn render(block: Content) -> String {
    let marker = |what: &str, base64: &str| {
        format!("[{what}, {} bytes; --json gives the data]", base64.trim_end_matches('=').len() * 3 / 4)
    };
    match block {
        Content::Text(text) | Content::Resource { body: Body::Text(text), .. } => text,
        Content::Image { mime, base64 } | Content::Audio { mime, base64 } => marker(&mime, &base64),
        Content::Resource { uri, body: Body::Blob(base64), .. } => marker(&uri, &base64),
        Content::Link(resource) => format!("[{}: {}]", resource.name, resource.uri),
        Content::Unknown(block) => block.to_string(),
    }
}

fn emit_line(text: &str) -> io::Result<()> {
    emit(text)?;
    if text.ends_with('\n') { Ok(()) } else { emit("\n") }
}

pub async fn read(host: &Host, server: &str, uri: &str, json: bool) -> anyhow::Result<bool> {
    let contents = host.read_resource(server, uri).await?;
    if json {
        let bare = |block: Content| match block.into_json() {
            mut block if block["type"] == "resource" => block["resource"].take(),
            other => other,
        };
        emit_json(&json!({ "contents": contents.into_iter().map(bare).collect::<Value>() }))?;
        return Ok(true);
    }
    // One resource that goes to a file or a program arrives byte for byte.
    match &contents[..] {
        [Content::Resource { body, .. }] if !io::stdout().is_terminal() => match body {
            Body::Text(text) => emit(text)?,
            Body::Blob(base64) => {
                let bare = base64.replace(|c: char| c == '=' || c.is_ascii_whitespace(), "");
                io::stdout()
                    .write_all(&BASE64_STANDARD_NO_PAD.decode(bare).context("the resource is not valid base64")?)?;
            }
        },
        _ => contents.into_iter().try_for_each(|block| emit_line(&render(block)))?,
    }
    Ok(true)
}

pub async fn prompt(host: &Host, server: &str, name: &str, words: &[String], json: bool) -> anyhow::Result<bool> {
    let offered = host.connect(server).await?;
    let unknown = || format!("server \"{server}\" has no prompt named \"{name}\"; `qwen mcp prompts` lists them");
    let arguments = offered.prompt(name).with_context(unknown)?.arguments_from_words(words)?;
    let messages = host.get_prompt(server, name, &arguments).await?;
    let blocks =
        messages.into_iter().flat_map(|message| message.content.into_iter().map(move |block| (message.role, block)));
    if json {
        let messages: Value =
            blocks.map(|(role, block)| json!({ "role": role, "content": block.into_json() })).collect();
        emit_json(&json!({ "messages": messages }))?;
        return Ok(true);
    }
    for (role, block) in blocks {
        emit_line(&format!("{}: {}", if role == Role::User { "user" } else { "assistant" }, render(block)))?;
    }
    Ok(true)
}
