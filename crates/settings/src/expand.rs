//! `$NAME`, `${NAME}` and `${NAME:-default}` in the strings of a setting.

use std::collections::{BTreeMap, BTreeSet};

use qwen_platform::Env;
use serde_json::Value;

/// What an expansion looked up.
#[derive(Default)]
pub struct Lookups {
    pub found: BTreeMap<String, String>,
    /// Names that stayed as typed.
    pub unset: BTreeSet<String>,
    pub defaulted: BTreeSet<String>,
}

impl Lookups {
    pub fn has(&self, name: &str) -> bool {
        self.found.contains_key(name) || self.unset.contains(name) || self.defaulted.contains(name)
    }

    /// Expands each string in `value`, once: a `$` in what is put in stays as it is.
    pub fn expand(&mut self, value: &mut Value, env: &Env) {
        match value {
            Value::String(text) if text.contains('$') => *text = self.expand_text(text, env),
            Value::Array(items) => items.iter_mut().for_each(|item| self.expand(item, env)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.expand(field, env)),
            _ => {}
        }
    }

    fn expand_text(&mut self, mut text: &str, env: &Env) -> String {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once('$') {
            expanded += before;
            let Some(Reference { name, default, rest }) = reference(after) else {
                expanded.push('$');
                text = after;
                continue;
            };
            match (env.get(name), default) {
                (None | Some(""), Some(default)) => {
                    self.defaulted.insert(name.to_owned());
                    expanded += &self.expand_text(default, env);
                }
                (Some(value), _) => {
                    self.found.insert(name.to_owned(), value.to_owned());
                    expanded += value;
                }
                (None, None) => {
                    self.unset.insert(name.to_owned());
                    expanded += &text[before.len()..text.len() - rest.len()];
                }
            }
            text = rest;
        }
        expanded + text
    }
}

struct Reference<'a> {
    name: &'a str,
    default: Option<&'a str>,
    rest: &'a str,
}

/// Bounds the search for a closing brace, and with it the nesting of defaults.
const MAX_DEFAULT_BYTES: usize = 4096;

/// The reference that `text`, which follows a `$`, starts with.
fn reference(text: &str) -> Option<Reference<'_>> {
    let braced = text.strip_prefix('{');
    let text = braced.unwrap_or(text);
    let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
    if !name.starts_with(|c: char| !c.is_ascii_digit()) {
        return None;
    }
    if let Some(rest) = if braced.is_some() { rest.strip_prefix('}') } else { Some(rest) } {
        return Some(Reference { name, default: None, rest });
    }
    let rest = rest.strip_prefix(":-")?;
    let mut depth = 1;
    let end = rest.bytes().take(MAX_DEFAULT_BYTES).position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })?;
    Some(Reference { name, default: Some(&rest[..end]), rest: &rest[end + 1..] })
}

pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
