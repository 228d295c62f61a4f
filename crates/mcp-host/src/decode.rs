//! Lenient reading of what servers send.

use qwen_platform::text::without_lone_surrogates;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Prompt, PromptArgument, Resource, Tool, mirror};

/// Fails only on nesting deeper than 128 levels, or on a number out of range.
pub fn value(raw: &RawValue) -> Result<Value, String> {
    let parsed = serde_json::from_str(raw.get()).or_else(|_| serde_json::from_str(&without_lone_surrogates(raw.get())));
    parsed.map_err(|error| match error.to_string() {
        message if message.contains("recursion") => "it is nested more than 128 levels deep".into(),
        message => message,
    })
}

pub fn take(object: &mut Value, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

/// Moves a string out, and leaves anything else in place.
pub fn text(object: &mut Value, key: &str) -> Option<String> {
    match object.get_mut(key)? {
        Value::String(text) => Some(std::mem::take(text)),
        _ => None,
    }
}

/// The items of a list, where a lone item counts as a list of one.
pub fn items(object: &mut Value, key: &str) -> impl Iterator<Item = Value> + use<> {
    match take(object, key) {
        Value::Array(items) => items.into_iter(),
        Value::Null => Vec::new().into_iter(),
        item => vec![item].into_iter(),
    }
}

pub fn flag(value: &Value) -> bool {
    value == true || value == "true"
}

fn name(item: &mut Value, key: &str) -> Result<String, String> {
    text(item, key).filter(|name| !name.is_empty()).ok_or_else(|| format!("it has no `{key}`"))
}

impl Tool {
    pub(crate) fn decode(raw: &RawValue, position: usize, mirrors_headers: bool) -> Result<Self, String> {
        let mut tool = value(raw)?;
        let name = name(&mut tool, "name")?;
        let mirrored = if mirrors_headers && raw.get().contains(mirror::KEYWORD) {
            mirror::declared(&tool["inputSchema"]).map_err(|reason| format!("in \"{name}\", {reason}"))?
        } else {
            Vec::new()
        };
        let mut annotations = take(&mut tool, "annotations");
        Ok(Self {
            name,
            title: text(&mut tool, "title").or_else(|| text(&mut annotations, "title")),
            description: text(&mut tool, "description").unwrap_or_default(),
            read_only: flag(&annotations["readOnlyHint"]),
            idempotent: flag(&annotations["idempotentHint"]),
            raw: raw.to_owned(),
            position,
            needs_task: tool["execution"]["taskSupport"] == "required",
            mirrored,
        })
    }
}

impl Prompt {
    pub(crate) fn decode(mut prompt: Value) -> Result<Self, String> {
        let argument = |mut argument: Value| {
            Some(PromptArgument {
                name: text(&mut argument, "name")?,
                description: text(&mut argument, "description").unwrap_or_default(),
                required: flag(&argument["required"]),
            })
        };
        Ok(Self {
            name: name(&mut prompt, "name")?,
            title: text(&mut prompt, "title"),
            description: text(&mut prompt, "description").unwrap_or_default(),
            arguments: items(&mut prompt, "arguments").filter_map(argument).collect(),
        })
    }
}

impl Resource {
    pub(crate) fn decode(mut resource: Value, uri_key: &str) -> Result<Self, String> {
        let uri = name(&mut resource, uri_key)?;
        Ok(Self {
            name: text(&mut resource, "name").unwrap_or_else(|| uri.clone()),
            uri,
            title: text(&mut resource, "title"),
            description: text(&mut resource, "description").unwrap_or_default(),
            mime: text(&mut resource, "mimeType"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_an_emoji_costs_one_character() {
        let raw = RawValue::from_string(r#""\ud83d\ude00 \\ud83d \ud83d""#.into()).unwrap();
        assert_eq!(value(&raw).unwrap(), "😀 \\ud83d \u{fffd}");
    }
}
