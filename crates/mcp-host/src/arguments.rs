//! Arguments of tools and prompts, from text.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Prompt;

/// Turns strings in `arguments` into the numbers, booleans, lists and objects that they spell, but only where
/// `schema` allows no string. What does not fit is left as it is.
pub fn coerce_arguments(schema: &Value, arguments: &mut Value) {
    coerce(schema, &[schema], arguments);
}

/// `schemas` are those of which at least one describes `value`.
fn coerce<'a>(root: &'a Value, schemas: &[&'a Value], value: &mut Value) {
    let mut branches = Vec::new();
    schemas.iter().for_each(|schema| flatten(root, schema, 0, &mut branches));
    let leaves = || branches.iter().filter(|branch| !COMPOSITES.iter().any(|key| branch.get(key).is_some()));
    let allows = |value: &Value| branches.iter().any(|branch| fits(branch, value) == Some(true));
    if let Value::String(text) = &*value
        && !allows(value)
        && (branches.iter().any(|branch| branch.get("allOf").is_some())
            || leaves().all(|leaf| fits(leaf, value).is_some()))
    {
        // Qwen's models sometimes write Python's spelling.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        if let Some(typed) = serde_json::from_str(json).ok().filter(allows) {
            *value = typed;
        }
    }
    let within = |pick: &dyn Fn(&'a Value) -> Option<&'a Value>| -> Vec<_> {
        branches.iter().filter_map(|branch| pick(branch)).filter(|schema| schema.is_object()).collect()
    };
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| {
            coerce(root, &within(&|branch| branch["properties"].get(key).or(branch.get("additionalProperties"))), field)
        }),
        Value::Array(items) => items.iter_mut().enumerate().for_each(|(index, item)| {
            let positional = |branch: &'a Value| branch["prefixItems"].get(index).or(branch["items"].get(index));
            coerce(root, &within(&|branch| positional(branch).or(branch.get("items"))), item)
        }),
        _ => {}
    }
}

const COMPOSITES: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];

/// `schema`, and all that it refers to or is composed of.
fn flatten<'a>(root: &'a Value, schema: &'a Value, depth: usize, branches: &mut Vec<&'a Value>) {
    if depth > 16 || branches.len() >= 256 {
        return;
    }
    branches.push(schema);
    let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    let parts = COMPOSITES.iter().filter_map(|key| schema[key].as_array()).flatten();
    target.into_iter().chain(parts).for_each(|part| flatten(root, part, depth + 1, branches));
}

/// Whether `schema` takes values of this one's type, if it says.
fn fits(schema: &Value, value: &Value) -> Option<bool> {
    let is = |kind: &Value| match (kind.as_str().unwrap_or_default(), value) {
        ("integer", Value::Number(number)) => number.as_f64().is_some_and(|number| number.fract() == 0.0),
        ("number", Value::Number(_)) | ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => true,
        ("array", Value::Array(_)) | ("object", Value::Object(_)) | ("null", Value::Null) => true,
        _ => false,
    };
    let like = |other: &Value| std::mem::discriminant(other) == std::mem::discriminant(value);
    Some(match (&schema["type"], &schema["enum"], schema.get("const")) {
        (Value::Array(kinds), ..) => kinds.iter().any(is),
        (kind @ Value::String(_), ..) => is(kind),
        (_, Value::Array(choices), _) => choices.iter().any(like),
        (.., Some(only)) => like(only),
        _ if schema.get("properties").is_some() => value.is_object(),
        _ => return None,
    })
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PromptArgumentError {
    /// A front end that can ask adds these to `given`.
    #[error("a value is missing for {}; usage: {usage}", .names.join(", "))]
    Missing { names: Vec<String>, given: BTreeMap<String, String>, usage: String },
    #[error("there is no argument --{name}; usage: {usage}")]
    Unknown { name: String, usage: String },
    #[error("there are more values than arguments; usage: {usage}")]
    TooMany { usage: String },
}

/// One word of a line.
struct Word<'a> {
    /// Without its quotes.
    value: String,
    /// As typed, with the space before it.
    typed: &'a str,
    may_be_option: bool,
}

impl Prompt {
    /// Such as `translate <language> [text]`.
    pub fn usage(&self) -> String {
        let arguments = self.arguments.iter().map(|argument| match argument.required {
            true => format!(" <{}>", argument.name),
            false => format!(" [{}]", argument.name),
        });
        std::iter::once(self.name.clone()).chain(arguments).collect()
    }

    /// The arguments in what was typed after the prompt's name: `--name="value"`, `--name value`, and values in
    /// order, where the last argument takes the rest of the line.
    pub fn arguments_from_line(&self, line: &str) -> Result<BTreeMap<String, String>, PromptArgumentError> {
        self.bind(split(line))
    }

    /// As [`Self::arguments_from_line`], for words that a shell has split. `name=value` works too.
    pub fn arguments_from_words(&self, words: &[String]) -> Result<BTreeMap<String, String>, PromptArgumentError> {
        let spaced: Vec<_> = words.iter().map(|word| format!(" {word}")).collect();
        let words = words.iter().zip(&spaced).map(|(word, typed)| {
            let is_named = word.split_once('=').is_some_and(|(name, _)| self.takes(name));
            Word { value: if is_named { format!("--{word}") } else { word.clone() }, typed, may_be_option: true }
        });
        self.bind(words.collect())
    }

    fn takes(&self, name: &str) -> bool {
        self.arguments.iter().any(|argument| argument.name == name)
    }

    fn bind(&self, words: Vec<Word>) -> Result<BTreeMap<String, String>, PromptArgumentError> {
        let usage = self.usage();
        let mut given = BTreeMap::new();
        let mut loose = Vec::new();
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            let option = word.value.strip_prefix("--").filter(|_| word.may_be_option);
            match option.map(|option| (option, option.split_once('='))) {
                Some((_, Some((name, value)))) if self.takes(name) => drop(given.insert(name.into(), value.into())),
                Some((name, None)) if self.takes(name) => {
                    given.extend(words.next().map(|next| (name.into(), next.value)))
                }
                // Later on it is part of a sentence, as in `explain git push --force=yes`.
                Some((_, Some((name, _)))) if loose.is_empty() => {
                    return Err(PromptArgumentError::Unknown { name: name.into(), usage });
                }
                _ => loose.push(word),
            }
        }
        let open: Vec<_> = self.arguments.iter().filter(|argument| !given.contains_key(&argument.name)).collect();
        if open.is_empty() && !loose.is_empty() {
            return Err(PromptArgumentError::TooMany { usage });
        }
        if loose.len() > open.len() {
            let rest: String = loose.drain(open.len() - 1..).map(|word| word.typed).collect();
            loose.push(Word { value: rest.trim_start().into(), typed: "", may_be_option: false });
        }
        // Optional arguments get only the values that the required ones leave over.
        let mut spare = loose.len().saturating_sub(open.iter().filter(|argument| argument.required).count());
        let mut loose = loose.into_iter();
        let mut names = Vec::new();
        for argument in open {
            if !argument.required {
                let Some(left) = spare.checked_sub(1) else { continue };
                spare = left;
            }
            match loose.next() {
                Some(word) => drop(given.insert(argument.name.clone(), word.value)),
                None => names.push(argument.name.clone()),
            }
        }
        if names.is_empty() { Ok(given) } else { Err(PromptArgumentError::Missing { names, given, usage }) }
    }
}

/// A quote counts only around a whole value, so that apostrophes and Windows paths stay as they are.
fn split(mut line: &str) -> Vec<Word<'_>> {
    let mut words = Vec::new();
    loop {
        let word = line.trim_start();
        let bare = word.split(char::is_whitespace).next().unwrap_or_default();
        if bare.is_empty() {
            return words;
        }
        let name = if bare.starts_with("--") { bare.find('=').map_or("", |at| &bare[..=at]) } else { "" };
        let (value, rest) = match unquote(&word[name.len()..]) {
            Some((value, rest)) => (format!("{name}{value}"), rest),
            None => (bare.to_owned(), &word[bare.len()..]),
        };
        words.push(Word { value, typed: &line[..line.len() - rest.len()], may_be_option: bare.starts_with("--") });
        line = rest;
    }
}

/// The quoted value at the start of `text`, and what follows it.
fn unquote(text: &str) -> Option<(String, &str)> {
    let quotes = [('"', '"'), ('\'', '\''), ('“', '”')];
    let (body, close) = quotes.iter().find_map(|&(open, close)| Some((text.strip_prefix(open)?, close)))?;
    let mut ends = body.match_indices(close).map(|(at, quote)| (&body[..at], &body[at + quote.len()..]));
    let (value, rest) = ends
        .find(|(value, rest)| rest.is_empty() || (rest.starts_with(char::is_whitespace) && !value.ends_with('\\')))?;
    Some((value.replace(&format!("\\{close}"), &close.to_string()), rest))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::PromptArgument;

    #[test]
    fn strings_are_typed_only_where_no_string_is_allowed() {
        let schema = json!({
            "$defs": {"ids": {"type": "array", "items": {"type": "integer"}}, "loop": {"$ref": "#/$defs/loop"}},
            "properties": {
                "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
                "either": {"type": ["string", "number"]},
                "any": {"anyOf": [{"type": "number"}, {}]},
                "ids": {"$ref": "#/$defs/ids"},
                "on": {"type": "boolean"},
                "level": {"enum": [1, 2]},
                "wrong": {"type": "integer"},
                "cycle": {"$ref": "#/$defs/loop"},
            },
        });
        let mut arguments = json!({"count": "5", "either": "5", "any": "5", "ids": "[1, \"2\"]", "on": "True",
            "level": "2", "wrong": "1.5", "cycle": "1", "extra": "1"});
        coerce_arguments(&schema, &mut arguments);
        let typed = json!({"count": 5, "either": "5", "any": "5", "ids": [1, 2], "on": true,
            "level": 2, "wrong": "1.5", "cycle": "1", "extra": "1"});
        assert_eq!(arguments, typed);
    }

    #[test]
    fn a_typed_line_fills_the_arguments() {
        let argument = |name: &str, required| PromptArgument { name: name.into(), required, ..Default::default() };
        let arguments = vec![argument("to", false), argument("text", true)];
        let prompt = Prompt { name: "translate".into(), arguments, ..Default::default() };
        for (line, expected) in [
            (r#"--to="de CH" --text='a b'"#, json!({"to": "de CH", "text": "a b"})),
            (r#""de CH" “a b”"#, json!({"to": "de CH", "text": "a b"})),
            (r#"de it's  "very" tall --x=1"#, json!({"to": "de", "text": r#"it's  "very" tall --x=1"#})),
            (r#"--text "say \"hi\" now" de"#, json!({"to": "de", "text": r#"say "hi" now"#})),
            (r"C:\dir\", json!({"text": r"C:\dir\"})),
            ("--to=de", json!("a value is missing for text; usage: translate [to] <text>")),
            ("--too=de x", json!("there is no argument --too; usage: translate [to] <text>")),
            ("--to=a --text=b c", json!("there are more values than arguments; usage: translate [to] <text>")),
        ] {
            let bound =
                prompt.arguments_from_line(line).map_or_else(|error| json!(error.to_string()), |all| json!(all));
            assert_eq!(bound, expected, "{line}");
        }
    }
}
