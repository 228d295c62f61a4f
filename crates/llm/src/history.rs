//! A conversation arranged so that any provider accepts it: each call has one result, right behind it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::{Serialize, Serializer};

use crate::media::{Fitted, Kind};
use crate::{Assistant, Message, Part, ToolCall};

const INTERRUPTED: &str = "This call was interrupted. Whether it had any effect is unknown.";

pub enum Turn<'a> {
    User(Content<'a>),
    /// With a result for each call, in the same order.
    Assistant(&'a Assistant, Vec<Outcome<'a>>),
}

pub struct Outcome<'a> {
    pub call: &'a ToolCall,
    pub content: Content<'a>,
    pub is_error: bool,
}

#[derive(Default)]
pub struct Content<'a> {
    /// Never blank, which Anthropic refuses.
    pub text: Cow<'a, str>,
    pub media: Vec<Media<'a>>,
}

#[derive(Clone, Copy)]
pub struct Media<'a> {
    pub kind: Kind,
    pub mime: &'static str,
    pub base64: &'a str,
}

/// A `data:` URL.
impl fmt::Display for Media<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "data:{};base64,{}", self.mime, self.base64)
    }
}

/// Serialises a value as the string that it displays as, with no copy between.
pub struct AsString<T>(pub T);

impl<T: fmt::Display> Serialize for AsString<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'a> Content<'a> {
    fn add_text(&mut self, text: &'a str) {
        if self.text.is_empty() {
            self.text = text.into();
        } else {
            self.text.to_mut().extend(["\n", text]);
        }
    }

    fn new(parts: &'a [Part], attachments: &mut impl Iterator<Item = &'a Fitted>) -> Self {
        let mut content = Self::default();
        for part in parts {
            match part {
                Part::Text(text) => content.add_text(text),
                Part::Media { base64: original, .. } => match attachments.next() {
                    Some(Fitted::Note(note)) => content.add_text(note),
                    Some(Fitted::Media { kind, mime, base64 }) => {
                        content.media.push(Media { kind: *kind, mime, base64: base64.as_deref().unwrap_or(original) });
                    }
                    None => {}
                },
            }
        }
        if content.text.trim_start().is_empty() {
            content.text = if content.media.is_empty() { "(empty)" } else { "(see the attachment)" }.into();
        }
        content
    }
}

/// A result with no call is left out, and a call with no result gets a stand-in.
pub fn arrange<'a>(messages: &'a [Message], attachments: &'a [(u64, Fitted)]) -> Vec<Turn<'a>> {
    let mut attachments = attachments.iter().map(|(_, fitted)| fitted);
    let mut turns = Vec::with_capacity(messages.len());
    let mut unanswered = HashMap::new();
    for message in messages {
        match message {
            Message::User { parts } => turns.push(Turn::User(Content::new(parts, &mut attachments))),
            Message::Assistant(said) if said.calls.is_empty() && said.text.trim_start().is_empty() => {}
            Message::Assistant(said) => {
                let stand_in = |(place, call): (usize, &'a ToolCall)| {
                    unanswered.insert(call.id.as_str(), (turns.len(), place));
                    let text = INTERRUPTED.into();
                    Outcome { call, content: Content { text, media: Vec::new() }, is_error: true }
                };
                let outcomes = said.calls.iter().enumerate().map(stand_in).collect();
                turns.push(Turn::Assistant(said, outcomes));
            }
            Message::Tool { call_id, parts, is_error, .. } => {
                let content = Content::new(parts, &mut attachments);
                if let Some((turn, place)) = unanswered.remove(call_id.as_str())
                    && let Turn::Assistant(_, outcomes) = &mut turns[turn]
                {
                    outcomes[place] = Outcome { call: outcomes[place].call, content, is_error: *is_error };
                }
            }
        }
    }
    // Strict chat templates want the roles to alternate.
    turns.dedup_by(|later, earlier| {
        let (Turn::User(later), Turn::User(earlier)) = (later, earlier) else { return false };
        earlier.text.to_mut().extend(["\n\n", &later.text]);
        earlier.media.append(&mut later.media);
        true
    });
    turns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_gets_one_result_right_behind_it() {
        let call =
            |id: &str| ToolCall { id: id.into(), name: "t".into(), arguments: serde_json::json!({}), problem: None };
        let result = |id: &str, text| Message::Tool {
            call_id: id.into(),
            name: "t".into(),
            parts: vec![Part::text(text)],
            is_error: false,
        };
        let messages = [
            result("gone", "orphan"),
            Message::user("one"),
            Message::Assistant(Assistant { calls: vec![call("a"), call("b"), call("c")], ..Assistant::default() }),
            result("c", "early"),
            Message::user("two"),
            result("a", "late"),
            result("a", "again"),
            Message::assistant(""),
            Message::user("three"),
        ];
        let turns = arrange(&messages, &[]);
        let texts = turns.iter().map(|turn| match turn {
            Turn::User(content) => vec![&*content.text],
            Turn::Assistant(_, outcomes) => outcomes.iter().map(|outcome| &*outcome.content.text).collect(),
        });
        assert_eq!(texts.collect::<Vec<_>>(), [&["one"][..], &["late", INTERRUPTED, "early"], &["two\n\nthree"]]);
    }
}
