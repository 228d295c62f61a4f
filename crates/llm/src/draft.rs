//! A reply while it streams in, whichever API it comes from.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::inline::{self, Splitter};
use crate::{Assistant, Event, Message, Part, Reply, Request, ToolCall, Usage, wire_name};

const CUT_OFF: &str = "This call was cut off before its arguments ended, probably by the output limit, and was not \
                       run. Split the work into smaller calls: for a file, write a first part and add the rest with edits.";

#[derive(Default)]
pub struct Call {
    /// As the provider gave it, which may be blank or used before.
    pub given_id: String,
    /// What the stream's later fragments refer to this call by.
    pub slot: Value,
    pub name: String,
    pub arguments: String,
    id: String,
}

pub struct Draft<'a> {
    request: Request<'a>,
    pub content: Splitter,
    pub calls: Vec<Call>,
    /// Not yet passed on.
    pub events: Vec<Event>,
    pub opaque: Value,
    pub usage: Usage,
    pub truncated: bool,
    /// Whether the provider has said that the reply is complete.
    pub complete: bool,
    /// Bytes of content so far.
    pub size: usize,
    /// The first half of a character that the stream has split between two events.
    pub half_character: String,
}

impl<'a> Draft<'a> {
    pub fn new(request: Request<'a>, assume_thought: bool) -> Self {
        Self {
            request,
            content: Splitter::new(assume_thought),
            calls: Vec::new(),
            events: Vec::new(),
            opaque: Value::Null,
            usage: Usage::default(),
            truncated: false,
            complete: false,
            size: 0,
            half_character: String::new(),
        }
    }

    pub fn text(&mut self, delta: &str) {
        self.size += delta.len();
        self.content.content(delta, &mut self.events);
    }

    pub fn reasoning(&mut self, delta: &str) {
        if !delta.is_empty() {
            self.size += delta.len();
            self.content.reasoning(delta, &mut self.events);
        }
    }

    pub fn refuse(&mut self) {
        self.events.push(Event::Notice("The provider's content filter stopped this reply.".into()));
    }

    /// Returns the call's index.
    pub fn start_call(&mut self, given_id: &str, name: &str, slot: Value) -> usize {
        let earlier = self.request.messages.iter().filter_map(|message| match message {
            Message::Assistant(said) => Some(&said.calls),
            _ => None,
        });
        let mut ids = earlier.flatten().map(|call| &call.id).chain(self.calls.iter().map(|call| &call.id));
        let id = if given_id.trim().is_empty() || ids.any(|id| id == given_id) {
            // Nine letters and digits, as Mistral's template insists.
            std::iter::repeat_with(fastrand::alphanumeric).take(9).collect()
        } else {
            given_id.to_owned()
        };
        self.size += 1024 + name.len();
        self.calls.push(Call { given_id: given_id.into(), slot, id, ..Call::default() });
        self.name_call(self.calls.len() - 1, name);
        self.calls.len() - 1
    }

    pub fn name_call(&mut self, index: usize, name: &str) {
        let call = &mut self.calls[index];
        if call.name.is_empty() && !name.is_empty() {
            call.name = declared_name(self.request, name).unwrap_or(name).into();
            self.events.push(Event::CallStarted { index, id: call.id.clone(), name: call.name.clone() });
            if !call.arguments.is_empty() {
                self.events.push(Event::CallArguments { index, delta: call.arguments.clone() });
            }
        }
    }

    pub fn arguments(&mut self, index: usize, delta: &str) {
        let call = &mut self.calls[index];
        self.size += delta.len();
        call.arguments.push_str(delta);
        if !delta.is_empty() && !call.name.is_empty() {
            self.events.push(Event::CallArguments { index, delta: delta.into() });
        }
    }

    pub fn find_call(&self, slot: &Value) -> Option<usize> {
        self.calls.iter().rposition(|call| call.slot == *slot)
    }

    /// The reply, less its opaque data. This may add events.
    pub fn finish(&mut self) -> Reply {
        let held = self.content.finish(&mut self.events);
        if !self.recover(&held) {
            self.content.show(&held, &mut self.events);
        }
        if self.calls.is_empty() && self.content.text.trim().is_empty() {
            self.answer_from_reasoning();
        }
        let last = self.calls.len().saturating_sub(1);
        let calls = std::mem::take(&mut self.calls).into_iter().enumerate().map(|(index, call)| {
            // Some servers close the brackets of a call that was cut off, so valid JSON proves nothing.
            let parsed =
                if self.truncated && index == last { Err(CUT_OFF.into()) } else { parse_arguments(&call.arguments) };
            let problem = parsed.as_ref().err().cloned();
            let name = if call.name.is_empty() { "unnamed".into() } else { call.name };
            ToolCall { id: call.id, name, arguments: parsed.unwrap_or_default().into(), problem }
        });
        let (text, reasoning) = (std::mem::take(&mut self.content.text), std::mem::take(&mut self.content.reasoning));
        let message = Assistant { text, reasoning, calls: calls.collect(), opaque: None };
        Reply { message, usage: self.usage, truncated: self.truncated }
    }

    /// A turn must not end with nothing to show: the call or the answer may be in the reasoning.
    fn answer_from_reasoning(&mut self) {
        let mut reasoning = std::mem::take(&mut self.content.reasoning);
        if let Some(start) = inline::find_call(&reasoning)
            && self.recover(&reasoning[start..])
        {
            reasoning.truncate(start);
        } else if !self.truncated {
            self.content.show(std::mem::take(&mut reasoning).trim(), &mut self.events);
        }
        self.content.reasoning = reasoning;
    }

    /// Turns `markup` into calls, unless it is anything but calls to known tools that the model wrote itself.
    fn recover(&mut self, markup: &str) -> bool {
        let request = self.request;
        let cut_off = || {
            let head = &markup[..markup.floor_char_boundary(120)];
            let mut words = head.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-');
            Some(vec![(words.find(|word| is_callable(request, word))?.to_owned(), Value::Null)])
        };
        let Some(calls) = (if self.truncated { cut_off() } else { inline::parse_calls(markup) }) else { return false };
        let repeats = |message: &Message| match message {
            Message::User { parts } | Message::Tool { parts, .. } => {
                parts.iter().filter_map(Part::as_text).any(|text| text.contains(markup.trim()))
            }
            Message::Assistant(_) => false,
        };
        if calls.iter().any(|(name, _)| !is_callable(request, name)) || request.messages.iter().any(repeats) {
            return false;
        }
        // A server may send a call both parsed and as text.
        let parsed: HashSet<_> = self.calls.iter().map(|call| wire_name(&call.name).into_owned()).collect();
        for (name, arguments) in calls.into_iter().filter(|(name, _)| !parsed.contains(name)) {
            let index = self.start_call("", &name, Value::Null);
            self.arguments(index, &arguments.to_string());
        }
        true
    }
}

fn declared_name<'a>(request: Request<'a>, name: &str) -> Option<&'a str> {
    request.tools.iter().map(|tool| tool.name.as_str()).find(|declared| wire_name(declared) == name)
}

/// Where `tool_call` stands in for deferred tools, a model may also call those by their own names.
fn is_callable(request: Request, name: &str) -> bool {
    let is_declared = |name| declared_name(request, name).is_some();
    is_declared(name) || (name.starts_with("mcp__") && is_declared("tool_call"))
}

/// Repairs single quotes, bare keys, raw line breaks and trailing commas, but never adds an ending.
fn parse_arguments(text: &str) -> Result<Map<String, Value>, String> {
    let text = &qwen_platform::text::without_lone_surrogates(text);
    let options = jsonc_parser::ParseOptions { allow_missing_commas: false, ..Default::default() };
    let parsed = serde_json::from_str(text).or_else(|error| match jsonc_parser::parse_to_serde_value(text, &options) {
        Ok(repaired) => Ok(repaired),
        Err(_) if error.is_eof() || !text.trim_end().ends_with('}') => Err(CUT_OFF.to_owned()),
        Err(_) => Err(format!("The arguments are not valid JSON ({error}), so the call was not run. Send it again.")),
    });
    match parsed? {
        Value::Object(arguments) => Ok(arguments),
        Value::Null => Ok(Map::new()),
        Value::String(inner) if inner.trim_start().starts_with('{') => parse_arguments(&inner),
        _ => Err("The arguments must be a JSON object, so the call was not run. Send it again.".into()),
    }
}
