//! Tool schemas, rewritten into the part of JSON Schema that providers accept.
//!
//! The result may allow more than the original, never less; arguments are still checked against the original.

use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

/// Far below the depth at which JSON parsers give up.
const MAX_DEPTH: usize = 24;
/// References that share targets can double a schema's size at each level.
const MAX_REFERENCES: usize = 500;
const TYPES: &[&str] = &["string", "number", "integer", "boolean", "array", "object", "null"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Full,
    /// Without the limits on values, which llama.cpp expands into a grammar that it then cannot build.
    Plain,
}

pub fn rewrite(schema: &Value, profile: Profile) -> Value {
    let mut rewriter = Rewriter { root: schema, profile, path: vec!["#"], references_left: MAX_REFERENCES };
    let mut top = rewriter.node(schema, 0);
    // Providers want a plain object at the top, so alternatives become optional properties.
    while let Some(Value::Array(alternatives)) = top.shift_remove("anyOf") {
        for mut alternative in alternatives.into_iter().filter_map(into_object) {
            alternative.retain(|key, _| key == "properties" || key == "anyOf");
            merge(&mut top, alternative, Overlap::Either);
        }
        top.shift_remove("additionalProperties");
    }
    top.retain(|key, _| matches!(key.as_str(), "type" | "properties" | "required" | "additionalProperties"));
    top.insert("type".into(), "object".into());
    top.entry("properties").or_insert_with(|| json!({}));
    drop_undeclared_requirements(&mut top);
    top.into()
}

struct Rewriter<'a> {
    root: &'a Value,
    profile: Profile,
    /// The references being expanded.
    path: Vec<&'a str>,
    references_left: usize,
}

impl<'a> Rewriter<'a> {
    fn node(&mut self, schema: &'a Value, depth: usize) -> Object {
        let mut node = Object::new();
        let Some(schema) = schema.as_object().filter(|_| depth < MAX_DEPTH) else { return node };
        for (key, value) in schema {
            if let Some((key, value)) = self.keyword(key, value, depth + 1) {
                node.insert(key.into(), value);
            }
        }
        if let Some(reference) = schema.get("$ref").and_then(Value::as_str) {
            merge(&mut node, self.reference(reference, depth + 1), Overlap::Both);
        }
        for part in schema.get("allOf").and_then(Value::as_array).into_iter().flatten() {
            merge(&mut node, self.node(part, depth + 1), Overlap::Both);
        }
        simplify(&mut node);
        node
    }

    fn keyword(&mut self, key: &'a str, value: &'a Value, depth: usize) -> Option<(&'a str, Value)> {
        let full = self.profile == Profile::Full;
        let known_type = |name: &Value| Some(name.as_str()?.to_lowercase()).filter(|name| TYPES.contains(&&**name));
        let value = match (key, value) {
            ("type", Value::Array(names)) => names.iter().filter_map(known_type).collect(),
            ("type", name) => known_type(name)?.into(),
            ("properties", Value::Object(properties)) => {
                properties.iter().map(|(name, schema)| (name.clone(), Value::from(self.node(schema, depth)))).collect()
            }
            ("items" | "additionalProperties", Value::Object(_)) => self.node(value, depth).into(),
            ("anyOf" | "oneOf", Value::Array(schemas)) => {
                return Some(("anyOf", schemas.iter().map(|schema| self.node(schema, depth)).collect()));
            }
            ("const", _) => return Some(("enum", json!([value]))),
            ("required", Value::Array(names)) => names.iter().filter(|name| name.is_string()).cloned().collect(),
            ("enum", Value::Array(values)) if !values.is_empty() => value.clone(),
            ("description", Value::String(_)) | ("additionalProperties", Value::Bool(_)) => value.clone(),
            ("default", _) if !value.is_null() => value.clone(),
            ("pattern" | "format", Value::String(_)) if full => value.clone(),
            (
                "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "minLength" | "maxLength"
                | "minItems" | "maxItems",
                Value::Number(_),
            ) if full => value.clone(),
            _ => return None,
        };
        Some((key, value))
    }

    /// What `reference` points at. Where a cycle closes, only its type is left.
    fn reference(&mut self, reference: &'a str, depth: usize) -> Object {
        let Some(target) = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer)) else {
            return Object::new();
        };
        if self.references_left == 0 || self.path.contains(&reference) {
            let kind = self.keyword("type", &target["type"], depth);
            return kind.map(|(key, kind)| (key.into(), kind)).into_iter().collect();
        }
        self.references_left -= 1;
        self.path.push(reference);
        let node = self.node(target, depth);
        self.path.pop();
        node
    }
}

/// Gives `node` one plain `type` where it can, since serving stacks read Qwen's untyped XML arguments by it.
fn simplify(node: &mut Object) {
    if let Some(Value::Array(names)) = node.get_mut("type") {
        let mut names = std::mem::take(names);
        names.retain(|name| name != "null");
        node.shift_remove("type");
        let typed = |name| if name == "array" { json!({"type": name, "items": {}}) } else { json!({"type": name}) };
        match names.len() {
            1 => drop(node.insert("type".into(), names.remove(0))),
            _ => drop(node.entry("anyOf").or_insert_with(|| names.into_iter().map(typed).collect())),
        }
    }
    if let Some(Value::Array(mut alternatives)) = node.shift_remove("anyOf") {
        alternatives.retain(|alternative| alternative["type"] != "null");
        if alternatives.len() > 1 {
            let kind = &alternatives[0]["type"];
            if kind.is_string() && alternatives.iter().all(|alternative| alternative["type"] == *kind) {
                node.entry("type").or_insert(kind.clone());
            }
            node.insert("anyOf".into(), alternatives.into());
        } else if let Some(only) = alternatives.pop().and_then(into_object) {
            merge(node, only, Overlap::Both);
        }
    }
    let values = node.get("enum").and_then(Value::as_array);
    let implied = [
        ("object", node.contains_key("properties")),
        ("array", node.contains_key("items")),
        ("string", values.is_some_and(|values| values.iter().all(Value::is_string))),
        ("number", values.is_some_and(|values| values.iter().all(Value::is_number))),
    ];
    if let Some((kind, _)) = implied.iter().find(|(_, applies)| *applies) {
        node.entry("type").or_insert((*kind).into());
    }
    if node.get("type").is_some_and(|kind| kind == "array") {
        node.entry("items").or_insert_with(|| json!({}));
    }
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        properties.values_mut().filter_map(Value::as_object_mut).for_each(drop_undeclared_requirements);
    }
}

fn drop_undeclared_requirements(node: &mut Object) {
    let Some(Value::Array(names)) = node.get("required") else { return };
    let declared =
        |name: &&Value| node.get("properties").zip(name.as_str()).is_some_and(|(all, name)| all.get(name).is_some());
    let mut seen = std::collections::HashSet::new();
    let names: Vec<_> = names.iter().filter(declared).filter(|name| seen.insert(name.as_str())).cloned().collect();
    if names.is_empty() {
        node.shift_remove("required");
    } else {
        node.insert("required".into(), names.into());
    }
}

/// How a property that two merged schemas declare is to be read.
#[derive(Clone, Copy, PartialEq)]
enum Overlap {
    Both,
    Either,
}

fn merge(into: &mut Object, from: Object, overlap: Overlap) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(Value::Object(known)), Value::Object(properties)) if key == "properties" => {
                for (name, schema) in properties {
                    match (known.get_mut(&name), schema) {
                        (Some(Value::Object(known)), Value::Object(other)) if overlap == Overlap::Both => {
                            merge(known, other, overlap);
                        }
                        (Some(Value::Object(known)), Value::Object(other)) => widen(known, other),
                        (_, schema) => drop(known.insert(name, schema)),
                    }
                }
            }
            (Some(Value::Array(known)), Value::Array(more)) if key == "required" || overlap == Overlap::Either => {
                known.extend(more);
            }
            (Some(_), _) => {}
            (None, value) => drop(into.insert(key, value)),
        }
    }
}

/// Makes `known` allow what `other` does too.
fn widen(known: &mut Object, other: Object) {
    if known.is_empty() || *known == other {
        *known = other;
    } else if let (Some(Value::Array(values)), Some(Value::Array(more))) = (known.get_mut("enum"), other.get("enum")) {
        let new: Vec<_> = more.iter().filter(|value| !values.contains(value)).cloned().collect();
        values.extend(new);
        if known.get("type") != other.get("type") {
            known.shift_remove("type");
        }
    } else if let Some(Value::Array(alternatives)) = known.get_mut("anyOf") {
        alternatives.push(other.into());
        known.shift_remove("type");
        simplify(known);
    } else {
        *known = Object::from_iter([("anyOf".into(), json!([known, other]))]);
        simplify(known);
    }
}

fn into_object(value: Value) -> Option<Object> {
    if let Value::Object(object) = value { Some(object) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(profile: Profile, schema: Value, properties: Value) {
        assert_eq!(rewrite(&schema, profile), json!({"type": "object", "properties": properties}));
    }

    #[test]
    fn anything_becomes_an_object_with_properties() {
        for schema in [json!(null), json!(true), json!({}), json!({"type": "string", "required": ["gone"]})] {
            check(Profile::Full, schema, json!({}));
        }
    }

    #[test]
    fn references_are_inlined_until_they_repeat() {
        let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}});
        check(
            Profile::Full,
            json!({"$defs": {"node": node}, "properties": {"list": {"$ref": "#/$defs/node"}, "lost": {"$ref": "x"}}}),
            json!({"list": {"type": "object", "properties": {"next": {"type": "object"}}}, "lost": {}}),
        );
    }

    #[test]
    fn references_that_double_at_each_level_stay_small() {
        let level = |n: usize| json!({"anyOf": vec![json!({"$ref": format!("#/$defs/{}", n + 1)}); 8]});
        let definitions: Value = (0..40).map(|n| (n.to_string(), level(n))).collect();
        let schema = json!({"$defs": definitions, "properties": {"a": {"$ref": "#/$defs/0"}}});
        assert!(rewrite(&schema, Profile::Full).to_string().len() < 100_000);
    }

    #[test]
    fn alternatives_at_the_top_become_optional_properties() {
        let case =
            |kind: &str| json!({"properties": {"kind": {"const": kind}, kind: {"type": "string"}}, "required": [kind]});
        check(
            Profile::Full,
            json!({"oneOf": [case("id"), case("name")]}),
            json!({"kind": {"type": "string", "enum": ["id", "name"]}, "id": {"type": "string"}, "name": {"type": "string"}}),
        );
    }

    #[test]
    fn nullable_properties_get_a_plain_type() {
        check(
            Profile::Full,
            json!({"properties": {"a": {"anyOf": [{"type": "array"}, {"type": "null"}]}, "b": {"type": ["integer", "null"]}}}),
            json!({"a": {"type": "array", "items": {}}, "b": {"type": "integer"}}),
        );
    }

    #[test]
    fn limits_are_dropped_only_for_grammars() {
        let properties = json!({"pattern": {"type": "string", "pattern": "^\\d+$", "maxLength": 5000}});
        check(Profile::Full, json!({"properties": properties}), properties.clone());
        check(Profile::Plain, json!({"properties": properties}), json!({"pattern": {"type": "string"}}));
    }
}
