//! Thinking and tool calls that a server failed to parse, and so arrive as text.

use serde_json::{Map, Value};

use crate::Event;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const CALL_OPENERS: &[&str] = &["<tool_call>", "<function=", "<function_calls>", "<invoke "];

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Start,
    Thought,
    /// Between the thinking and the answer.
    Gap,
    Text,
    /// From what may be a call on, nothing is shown until the reply ends.
    Held,
}

/// Splits streamed content into reasoning, text, and a tail that may be calls.
#[derive(Default)]
pub struct Splitter {
    mode: Mode,
    pending: String,
    place: Place,
    /// Whether a `</think>` with no opener may still come.
    may_close_thought: bool,
    assume_thought: bool,
    pub text: String,
    pub reasoning: String,
    pub saw_bare_closer: bool,
}

impl Splitter {
    pub fn new(assume_thought: bool) -> Self {
        Self { assume_thought, may_close_thought: true, ..Self::default() }
    }

    /// Reasoning in a field of its own shows that the server does the splitting.
    pub fn reasoning(&mut self, delta: &str, events: &mut Vec<Event>) {
        (self.assume_thought, self.may_close_thought) = (false, false);
        if !delta.is_empty() {
            self.reasoning.push_str(delta);
            events.push(Event::Reasoning(delta.into()));
        }
    }

    pub fn content(&mut self, delta: &str, events: &mut Vec<Event>) {
        self.pending.push_str(delta);
        if self.mode == Mode::Held {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        let mut rest = pending.as_str();
        loop {
            let mode = self.mode;
            rest = match mode {
                Mode::Start | Mode::Gap => self.opening(rest),
                Mode::Thought => self.thought(rest, events),
                Mode::Text => self.answer(rest, events),
                Mode::Held => rest,
            };
            if self.mode == mode {
                break;
            }
        }
        pending.drain(..pending.len() - rest.len());
        self.pending = pending;
    }

    fn opening<'a>(&mut self, rest: &'a str) -> &'a str {
        let start = rest.trim_start_matches(['\n', '\r']);
        if self.mode == Mode::Start
            && let Some(thought) = start.trim_start().strip_prefix(THINK)
        {
            self.mode = Mode::Thought;
            return thought.trim_start();
        }
        if !THINK.starts_with(start.trim_start()) || start.len() > 64 {
            self.mode = if self.mode == Mode::Start && self.assume_thought { Mode::Thought } else { Mode::Text };
        }
        start
    }

    fn thought<'a>(&mut self, rest: &'a str, events: &mut Vec<Event>) -> &'a str {
        if let Some((thought, after)) = rest.split_once(END_THINK) {
            self.reasoning(thought, events);
            self.mode = Mode::Gap;
            return after;
        }
        let unsure = rest.rfind('<').filter(|&at| END_THINK.starts_with(&rest[at..])).unwrap_or(rest.len());
        self.reasoning(&rest[..unsure], events);
        &rest[unsure..]
    }

    fn answer<'a>(&mut self, rest: &'a str, events: &mut Vec<Event>) -> &'a str {
        let closer = self.may_close_thought.then_some(END_THINK);
        let tags = || CALL_OPENERS.iter().copied().chain(closer);
        let end = self.place.find(rest, |ahead| tags().any(|tag| ahead.starts_with(tag) || tag.starts_with(ahead)));
        let (text, rest) = rest.split_at(end.unwrap_or(rest.len()));
        self.show(text, events);
        if let Some(after) = closer.and_then(|closer| rest.strip_prefix(closer)) {
            self.reasoning = std::mem::take(&mut self.text);
            (self.mode, self.saw_bare_closer, self.may_close_thought) = (Mode::Gap, true, false);
            return after;
        }
        if opens_call(rest) {
            self.mode = Mode::Held;
        }
        rest
    }

    pub fn show(&mut self, text: &str, events: &mut Vec<Event>) {
        if !text.is_empty() {
            self.text.push_str(text);
            events.push(Event::Text(text.into()));
        }
    }

    /// Ends the stream, and returns what was held back as a possible call.
    pub fn finish(&mut self, events: &mut Vec<Event>) -> String {
        let pending = std::mem::take(&mut self.pending);
        match self.mode {
            Mode::Held => return pending,
            Mode::Thought => self.reasoning(&pending, events),
            Mode::Text => self.show(&pending, events),
            Mode::Start | Mode::Gap => self.show(pending.trim(), events),
        }
        String::new()
    }
}

/// Where in Markdown the text has got to, so that quoted markup is left alone.
#[derive(Default)]
struct Place {
    /// The mark and length of the run that opened the code we are in.
    code: Option<(char, usize)>,
    run: Option<(char, usize)>,
    last_on_line: Option<char>,
    in_quote: bool,
}

impl Place {
    /// Advances to the first `<` that `wanted` accepts, outside code and quotes, that starts a line or a sentence.
    fn find(&mut self, text: &str, wanted: impl Fn(&str) -> bool) -> Option<usize> {
        for (at, c) in text.char_indices() {
            if let Some(run @ (mark, length)) = self.run.take_if(|(mark, _)| *mark != c) {
                self.code = match self.code {
                    None if mark == '`' || length >= 3 => Some(run),
                    Some(open) if open == run => None,
                    open => open,
                };
            }
            let is_live = self.code.is_none() && !self.in_quote;
            if c == '<'
                && is_live
                && matches!(self.last_on_line, None | Some('.' | '!' | ':' | '。' | '！' | '：'))
                && wanted(&text[at..])
            {
                return Some(at);
            }
            match c {
                '`' | '~' => self.run.get_or_insert((c, 0)).1 += 1,
                '>' if self.last_on_line.is_none() => self.in_quote = true,
                '\n' => {
                    (self.code, self.last_on_line, self.in_quote) = (self.code.filter(|code| code.1 >= 3), None, false)
                }
                _ => {}
            }
            if !c.is_whitespace() {
                self.last_on_line = Some(c);
            }
        }
        None
    }
}

fn opens_call(text: &str) -> bool {
    CALL_OPENERS.iter().any(|opener| text.starts_with(opener))
}

/// Where the first unquoted call of `text` opens.
pub fn find_call(text: &str) -> Option<usize> {
    Place::default().find(text, opens_call)
}

/// The names and arguments in `markup`, if it holds complete calls and nothing else.
pub fn parse_calls(markup: &str) -> Option<Vec<(String, Value)>> {
    const WRAPPERS: &[&str] = &["<tool_call>", "</tool_call>", "<function_calls>", "</function_calls>"];
    let mut calls = Vec::new();
    let mut rest = markup.trim_start();
    while !rest.is_empty() {
        if let Some(after) = WRAPPERS.iter().find_map(|wrapper| rest.strip_prefix(wrapper)) {
            rest = after.trim_start();
            continue;
        }
        let (call, after) = json_call(rest).or_else(|| xml_call(rest))?;
        calls.push(call);
        rest = after.trim_start();
    }
    (!calls.is_empty()).then_some(calls)
}

fn json_call(text: &str) -> Option<((String, Value), &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Map<String, Value>>();
    let mut call = values.next()?.ok()?;
    let arguments = call.remove("arguments").or_else(|| call.remove("parameters")).unwrap_or_default();
    Some(((call.get("name")?.as_str()?.into(), arguments), &text[values.byte_offset()..]))
}

/// Values stay strings, as this format has no types; they are coerced by the tool's schema later.
fn xml_call(text: &str) -> Option<((String, Value), &str)> {
    fn named<'a>(text: &'a str, openers: [&str; 2]) -> Option<(&'a str, &'a str)> {
        let (name, rest) = openers.iter().find_map(|opener| text.strip_prefix(opener))?.split_once('>')?;
        Some((name.trim().trim_matches(['"', '\'']), rest))
    }
    let (name, mut rest) = named(text, ["<function=", "<invoke name="])?;
    let mut arguments = Map::new();
    while let Some((parameter, after)) = named(rest.trim_start(), ["<parameter=", "<parameter name="]) {
        let (value, after) = after.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').map_or(value, |value| value.strip_suffix('\n').unwrap_or(value));
        arguments.insert(parameter.into(), value.into());
        rest = after;
    }
    let rest = ["</function>", "</invoke>"].iter().find_map(|closer| rest.trim_start().strip_prefix(closer))?;
    Some(((name.into(), arguments.into()), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reasoning, text and held tail must not depend on where the deltas break.
    #[track_caller]
    fn check(content: &str, expected: [&str; 3]) {
        for size in [1, 2, 5, content.len()] {
            let (mut splitter, mut events) = (Splitter::new(false), Vec::new());
            for delta in content.chars().collect::<Vec<_>>().chunks(size) {
                splitter.content(&String::from_iter(delta), &mut events);
            }
            let held = splitter.finish(&mut events);
            assert_eq!([splitter.reasoning.trim(), &splitter.text, &held], expected, "deltas of {size}");
        }
    }

    #[test]
    fn thinking_is_split_off_with_or_without_its_opener() {
        check("<think>\n想 a < b</think>\n\nYes", ["想 a < b", "Yes", ""]);
        check("Hmm.\n</think>\n\nYes", ["Hmm.", "Yes", ""]);
    }

    #[test]
    fn a_call_is_held_back() {
        check("Let me look.\n<tool_call>{", ["", "Let me look.\n", "<tool_call>{"]);
        check("```\nx\n```\n<function=a>", ["", "```\nx\n```\n", "<function=a>"]);
    }

    #[test]
    fn quoted_markup_is_text() {
        for text in [
            "```xml\n<tool_call>\n</think>\n```",
            "Use `<tool_call>` or <think> and </think>",
            "> So. <tool_call>",
            "a\n<b>\n<tool",
        ] {
            check(text, ["", text, ""]);
        }
    }
}
