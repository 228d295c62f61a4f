//! Parts of a request that revision 2026-07-28 repeats in HTTP headers.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

pub const KEYWORD: &str = "x-mcp-header";

/// Each header that a tool's schema asks for, with the path to its argument. An error voids the tool.
pub fn declared(schema: &Value) -> Result<Vec<(String, Vec<String>)>, String> {
    let mut found = Vec::new();
    collect(schema, Some(&[]), &mut found).map_err(|rule| format!("`{KEYWORD}` {rule}"))?;
    Ok(found)
}

/// `path` is `None` once the way here led through anything but `properties`.
fn collect(
    schema: &Value,
    path: Option<&[String]>,
    found: &mut Vec<(String, Vec<String>)>,
) -> Result<(), &'static str> {
    if let Value::Array(items) = schema {
        return items.iter().try_for_each(|item| collect(item, None, found));
    }
    for (key, value) in schema.as_object().into_iter().flatten() {
        match key.as_str() {
            KEYWORD => {
                let name = value.as_str().filter(|name| HeaderName::try_from(*name).is_ok());
                let name = format!("mcp-param-{}", name.ok_or("is no valid header name")?.to_ascii_lowercase());
                let path = path.filter(|path| !path.is_empty()).ok_or("is not on a plain property")?;
                let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
                let is_plain = |kind: &Value| matches!(kind.as_str(), Some("string" | "integer" | "boolean"));
                if !types.iter().any(is_plain) || !types.iter().all(|kind| is_plain(kind) || kind == "null") {
                    return Err("is on a property that is no string, integer or boolean");
                }
                if found.iter().any(|(known, _)| *known == name) {
                    return Err("names one header twice");
                }
                found.push((name, path.to_vec()));
            }
            "properties" => {
                for (name, property) in value.as_object().into_iter().flatten() {
                    let path = path.map(|path| [path, std::slice::from_ref(name)].concat());
                    collect(property, path.as_deref(), found)?;
                }
            }
            "default" | "const" | "enum" | "examples" => {}
            _ => collect(value, None, found)?,
        }
    }
    Ok(())
}

pub fn headers(method: &str, params: &Value, declared: &[(String, Vec<String>)]) -> HeaderMap {
    let subject = ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str());
    let arguments = declared.iter().filter_map(|(name, path)| {
        match path.iter().fold(&params["arguments"], |value, key| &value[key]) {
            Value::Null => None,
            Value::String(text) => Some((name.as_str(), encode(text))),
            other => Some((name.as_str(), encode(&other.to_string()))),
        }
    });
    let standard = [Some(("mcp-method", encode(method))), subject.map(|subject| ("mcp-name", encode(subject)))];
    let header = |(name, value): (&str, String)| Some((name.parse().ok()?, HeaderValue::try_from(value).ok()?));
    standard
        .into_iter()
        .flatten()
        .chain(arguments)
        .filter_map(header)
        .collect::<Vec<(HeaderName, _)>>()
        .into_iter()
        .collect()
}

fn encode(value: &str) -> String {
    let is_plain = value.bytes().all(|byte| matches!(byte, b' '..=b'~')) && value.trim() == value;
    let looks_encoded = value.starts_with("=?base64?") && value.ends_with("?=");
    if is_plain && !looks_encoded { value.into() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(value)) }
}
