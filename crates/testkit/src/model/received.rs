//! A request to the model, read in the same way whichever API it used.

use std::sync::Arc;

use serde_json::Value;

use crate::http;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Responses,
    Anthropic,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub api: Api,
    pub http: Arc<http::Request>,
    pub json: Arc<Value>,
}

enum Item<'a> {
    Said { role: &'a str, text: String },
    Call { id: &'a str },
    Result { id: &'a str, text: String },
}

impl Received {
    pub(super) fn new(request: http::Request) -> Option<Self> {
        // A request through a proxy has the whole URL.
        let api = match &request.path()[request.path().find("/v1/")?..] {
            "/v1/chat/completions" => Api::Chat,
            "/v1/responses" => Api::Responses,
            "/v1/messages" => Api::Anthropic,
            _ => return None,
        };
        Some(Self { api, json: request.json().into(), http: request.into() })
    }

    /// The body as it was sent.
    pub fn body(&self) -> &str {
        str::from_utf8(&self.http.body).unwrap()
    }

    /// The messages, in the API's own shape.
    pub fn messages(&self) -> &[Value] {
        list(&self.json[if self.api == Api::Responses { "input" } else { "messages" }])
    }

    pub fn system(&self) -> String {
        match self.api {
            Api::Chat => self.said("system").concat(),
            Api::Responses => text_of(&self.json["instructions"]),
            Api::Anthropic => text_of(&self.json["system"]),
        }
    }

    pub fn tool_names(&self) -> Vec<&str> {
        self.tools().map(|tool| word(&tool["name"])).collect()
    }

    /// The schema of a declared tool, as it went on the wire.
    #[track_caller]
    pub fn tool_schema(&self, name: &str) -> &Value {
        let tool = self.tools().find(|tool| tool["name"] == name).expect("no such tool was declared");
        tool.get("parameters").unwrap_or(&tool["input_schema"])
    }

    /// The text of each tool result, oldest first.
    pub fn results(&self) -> Vec<String> {
        let result = |item| if let Item::Result { text, .. } = item { Some(text) } else { None };
        self.items().into_iter().filter_map(result).collect()
    }

    #[track_caller]
    pub fn last_result(&self) -> String {
        self.results().pop().expect("the request holds no tool result")
    }

    /// The text of each message from `role`, which is `user` or `assistant`.
    pub fn said(&self, role: &str) -> Vec<String> {
        let said = |item| match item {
            Item::Said { role: speaker, text } if speaker == role && !text.is_empty() => Some(text),
            _ => None,
        };
        self.items().into_iter().filter_map(said).collect()
    }

    /// The text of the last user message.
    #[track_caller]
    pub fn prompt(&self) -> String {
        self.said("user").pop().expect("the request holds no user message")
    }

    /// Why a real provider would refuse this request.
    pub(super) fn fault(&self) -> Option<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        if let Some(name) = self.tool_names().iter().find(|name| name.len() > 64 || !name.chars().all(is_plain)) {
            return Some(format!("invalid function name {name}"));
        }
        let (mut open, mut answering) = (Vec::new(), false);
        for item in self.items() {
            match item {
                Item::Call { id } if open.contains(&id) => return Some(format!("two calls have the id {id}")),
                Item::Call { id } if !answering => open.push(id),
                Item::Result { id, .. } => {
                    let Some(place) = open.iter().position(|open| *open == id) else {
                        return Some(format!("the result {id} answers no call"));
                    };
                    open.remove(place);
                    answering = !open.is_empty();
                }
                _ if !open.is_empty() => break,
                _ => {}
            }
        }
        open.first().map(|id| format!("the call {id} has no result"))
    }

    fn tools(&self) -> impl Iterator<Item = &Value> {
        list(&self.json["tools"]).iter().map(|tool| tool.get("function").unwrap_or(tool))
    }

    fn items(&self) -> Vec<Item<'_>> {
        let mut items = Vec::new();
        for message in self.messages() {
            let (role, content) = (word(&message["role"]), &message["content"]);
            let blocks = |kind: &'static str| list(content).iter().filter(move |block| block["type"] == kind);
            let result = |id, text| Item::Result { id: word(id), text: text_of(text) };
            match word(&message["type"]) {
                "function_call" => items.push(Item::Call { id: word(&message["call_id"]) }),
                "function_call_output" => items.push(result(&message["call_id"], &message["output"])),
                _ if role == "tool" => items.push(result(&message["tool_call_id"], content)),
                _ => {
                    items.extend(blocks("tool_result").map(|block| result(&block["tool_use_id"], &block["content"])));
                    items.push(Item::Said { role, text: text_of(content) });
                    let calls = blocks("tool_use").chain(list(&message["tool_calls"]));
                    items.extend(calls.map(|call| Item::Call { id: word(&call["id"]) }));
                }
            }
        }
        items
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn text_of(content: &Value) -> String {
    let parts = list(content).iter().filter_map(|part| part["text"].as_str());
    content.as_str().into_iter().chain(parts).collect::<Vec<_>>().join("\n")
}
