//! What servers answer, decoded block by block so that an odd one costs only itself.

use serde_json::{Value, json};

use crate::Resource;
use crate::decode::{flag, items, take, text};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolResult {
    pub content: Vec<Content>,
    pub structured: Option<Value>,
    pub is_error: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    Image { mime: String, base64: String },
    Audio { mime: String, base64: String },
    Resource { uri: String, mime: Option<String>, body: Body },
    Link(Resource),
    Unknown(Value),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    Text(String),
    /// Base64.
    Blob(String),
}

/// A message of a prompt, or of a server's request for sampling.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Content>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    User,
    Assistant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub done: f64,
    pub total: Option<f64>,
    pub message: Option<String>,
}

impl ToolResult {
    pub(crate) fn decode(mut result: Value) -> Self {
        let is_result = ["content", "structuredContent"].iter().any(|key| result.get(key).is_some());
        let is_error = flag(&result["isError"]);
        if !is_result {
            // Drafts of the first revision answered with `toolResult`, and some servers answer with bare data.
            if let Some(keys) = result.as_object_mut() {
                keys.retain(|key, _| !["_meta", "resultType", "isError"].contains(&key.as_str()));
            }
            let data = Some(result).filter(|data| !data.is_null() && *data != json!({}));
            return Self { content: data.into_iter().map(Content::decode).collect(), structured: None, is_error };
        }
        let structured = Some(take(&mut result, "structuredContent")).filter(|value| !value.is_null());
        Self { content: items(&mut result, "content").map(Content::decode).collect(), structured, is_error }
    }

    /// The result in the protocol's own shape.
    pub fn into_json(self) -> Value {
        let mut result = json!({});
        result["content"] = self.content.into_iter().map(Content::into_json).collect();
        if let Some(structured) = self.structured {
            result["structuredContent"] = structured;
        }
        result["isError"] = self.is_error.into();
        result
    }
}

impl Content {
    pub(crate) fn decode(mut block: Value) -> Self {
        if let Value::String(text) = block {
            return Self::Text(text);
        }
        let has = |key: &str| block[key].is_string();
        let media = |block: &mut Value| {
            let mime = text(block, "mimeType").unwrap_or_else(|| "application/octet-stream".into());
            (mime, text(block, "data").unwrap_or_default())
        };
        match block["type"].as_str() {
            Some("text") | None if has("text") => Self::Text(text(&mut block, "text").unwrap_or_default()),
            Some("image") if has("data") => {
                let (mime, base64) = media(&mut block);
                Self::Image { mime, base64 }
            }
            Some("audio") if has("data") => {
                let (mime, base64) = media(&mut block);
                Self::Audio { mime, base64 }
            }
            Some("resource") if block["resource"].is_object() => Self::decode_resource(take(&mut block, "resource")),
            Some("resource_link") if has("uri") => Self::Link(Resource::decode(block, "uri").unwrap_or_default()),
            _ => Self::Unknown(block),
        }
    }

    pub(crate) fn decode_resource(mut contents: Value) -> Self {
        let blob = |contents: &mut Value| text(contents, "blob").map(Body::Blob);
        match text(&mut contents, "text").map(Body::Text).or_else(|| blob(&mut contents)) {
            Some(body) => {
                let uri = text(&mut contents, "uri").unwrap_or_default();
                Self::Resource { uri, mime: text(&mut contents, "mimeType"), body }
            }
            None => Self::Unknown(contents),
        }
    }

    /// The block in the protocol's own shape.
    pub fn into_json(self) -> Value {
        let object = |fields: Vec<(&str, Value)>| fields.into_iter().filter(|(_, value)| !value.is_null()).collect();
        match self {
            Self::Text(text) => object(vec![("type", "text".into()), ("text", text.into())]),
            Self::Image { mime, base64 } => {
                object(vec![("type", "image".into()), ("mimeType", mime.into()), ("data", base64.into())])
            }
            Self::Audio { mime, base64 } => {
                object(vec![("type", "audio".into()), ("mimeType", mime.into()), ("data", base64.into())])
            }
            Self::Resource { uri, mime, body } => {
                let body = match body {
                    Body::Text(text) => ("text", text.into()),
                    Body::Blob(base64) => ("blob", base64.into()),
                };
                let resource: Value = object(vec![("uri", uri.into()), ("mimeType", mime.into()), body]);
                object(vec![("type", "resource".into()), ("resource", resource)])
            }
            Self::Link(Resource { uri, name, title, description, mime }) => object(vec![
                ("type", "resource_link".into()),
                ("uri", uri.into()),
                ("name", name.into()),
                ("title", title.into()),
                ("description", Some(description).filter(|text| !text.is_empty()).into()),
                ("mimeType", mime.into()),
            ]),
            Self::Unknown(block) => block,
        }
    }
}

impl Message {
    /// The `messages` of a result or request.
    pub(crate) fn decode_all(holder: &mut Value) -> Vec<Self> {
        let decode = |mut message: Value| Self {
            role: if message["role"] == "assistant" { Role::Assistant } else { Role::User },
            content: items(&mut message, "content").map(Content::decode).collect(),
        };
        items(holder, "messages").map(decode).collect()
    }
}
