//! The forms of elicitation, parsed and checked once for every front end.

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub message: String,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    /// The title, or else the name.
    pub label: String,
    /// Empty if there is none.
    pub description: String,
    pub required: bool,
    /// Always valid.
    pub default: Option<Value>,
    pub kind: FieldKind,
    /// Bounds on a number, on the length of a text, or on how many choices are made.
    pub min: Option<f64>,
    pub max: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FieldKind {
    Text {
        format: Option<String>,
    },
    Integer,
    Number,
    Boolean,
    OneOf(Vec<Choice>),
    ManyOf(Vec<Choice>),
    /// Beyond what the protocol allows in a form, so it is typed as JSON.
    Json,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub value: Value,
    pub label: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{field}` {rule}")]
pub struct FieldError {
    pub field: String,
    /// Such as "must be a number".
    pub rule: String,
}

impl Form {
    /// From the `message` and `requestedSchema` of a request.
    pub fn new(message: impl Into<String>, schema: &Value) -> Self {
        let is_required = |name: &str| schema["required"].as_array().is_some_and(|all| all.iter().any(|n| n == name));
        let properties = schema["properties"].as_object().into_iter().flatten();
        let fields = properties.map(|(name, schema)| Field::new(name, schema, is_required(name))).collect();
        Self { message: message.into(), fields }
    }

    /// The form's defaults overlaid by `values`, checked. Values for no field of this form are left out.
    pub fn fill(&self, values: &Map<String, Value>) -> Result<Map<String, Value>, FieldError> {
        let mut filled = Map::new();
        for field in &self.fields {
            let value = values.get(&field.name).filter(|value| !value.is_null());
            filled.extend(field.settle(value.cloned())?.map(|value| (field.name.clone(), value)));
        }
        Ok(filled)
    }
}

impl Field {
    fn new(name: &str, schema: &Value, required: bool) -> Self {
        // Pydantic writes an optional field as `anyOf` its type and null.
        let typed = match schema["anyOf"].as_array().map(Vec::as_slice) {
            Some([typed, null]) if null["type"] == "null" => typed,
            _ => schema,
        };
        let kind = match (typed["type"].as_str(), choices(typed), choices(&typed["items"])) {
            (_, Some(choices), _) => FieldKind::OneOf(choices),
            (Some("array"), _, Some(choices)) => FieldKind::ManyOf(choices),
            (Some("integer"), ..) => FieldKind::Integer,
            (Some("number"), ..) => FieldKind::Number,
            (Some("boolean"), ..) => FieldKind::Boolean,
            (Some("array" | "object"), ..) => FieldKind::Json,
            _ => FieldKind::Text { format: typed["format"].as_str().map(str::to_owned) },
        };
        let bound = |keys: [&str; 3]| keys.iter().find_map(|key| typed[key].as_f64());
        let mut field = Self {
            name: name.to_owned(),
            label: schema["title"].as_str().unwrap_or(name).to_owned(),
            description: schema["description"].as_str().unwrap_or_default().to_owned(),
            required,
            default: None,
            kind,
            min: bound(["minimum", "minLength", "minItems"]),
            max: bound(["maximum", "maxLength", "maxItems"]),
        };
        field.default = schema.get("default").filter(|value| !value.is_null() && field.check(value).is_ok()).cloned();
        field
    }

    /// The value of what a person typed. Nothing typed means the default, if there is one.
    ///
    /// A choice goes by its value or its label, and several are separated by commas.
    pub fn parse(&self, typed: &str) -> Result<Option<Value>, FieldError> {
        let word = typed.trim();
        let choose = |choices: &[Choice], word: &str| {
            let by_value = choices.iter().find(|choice| plain(&choice.value) == word);
            let chosen = by_value.or_else(|| choices.iter().find(|choice| choice.label.eq_ignore_ascii_case(word)));
            chosen.map_or_else(|| word.into(), |choice| choice.value.clone())
        };
        self.settle((!word.is_empty()).then(|| match (&self.kind, word.to_lowercase().as_str()) {
            (FieldKind::Text { .. }, _) => typed.into(),
            (FieldKind::Boolean, "y" | "yes" | "true") => true.into(),
            (FieldKind::Boolean, "n" | "no" | "false") => false.into(),
            (FieldKind::OneOf(choices), _) => choose(choices, word),
            (FieldKind::ManyOf(choices), _) => word.split(',').map(|word| choose(choices, word.trim())).collect(),
            _ => serde_json::from_str(word).unwrap_or_else(|_| word.into()),
        }))
    }

    fn settle(&self, value: Option<Value>) -> Result<Option<Value>, FieldError> {
        match value.or_else(|| self.default.clone()) {
            Some(value) => self.check(&value).map(|()| Some(value)),
            None if self.required => Err(self.broken("is required")),
            None => Ok(None),
        }
    }

    pub fn check(&self, value: &Value) -> Result<(), FieldError> {
        let offered = |choices: &[Choice], value: &Value| choices.iter().any(|choice| choice.value == *value);
        let listed = |choices: &[Choice]| choices.iter().map(|c| plain(&c.value)).collect::<Vec<_>>().join(", ");
        let (size, unit) = match (&self.kind, value) {
            (FieldKind::Text { format }, Value::String(text)) => {
                if let Some(wanted) = format.as_deref().and_then(|format| unmet_format(format, text)) {
                    return Err(self.broken(format!("must be {wanted}")));
                }
                (text.chars().count() as f64, " characters long")
            }
            (FieldKind::Integer, Value::Number(number)) if !number.is_f64() => (value.as_f64().unwrap_or_default(), ""),
            (FieldKind::Number, Value::Number(_)) => (value.as_f64().unwrap_or_default(), ""),
            (FieldKind::ManyOf(choices), Value::Array(chosen)) if chosen.iter().all(|one| offered(choices, one)) => {
                (chosen.len() as f64, " of the choices")
            }
            (FieldKind::OneOf(choices), _) if offered(choices, value) => return Ok(()),
            (FieldKind::Boolean, Value::Bool(_)) | (FieldKind::Json, Value::Array(_) | Value::Object(_)) => {
                return Ok(());
            }
            (FieldKind::Text { .. }, _) => return Err(self.broken("must be text")),
            (FieldKind::Integer, _) => return Err(self.broken("must be a whole number")),
            (FieldKind::Number, _) => return Err(self.broken("must be a number")),
            (FieldKind::Boolean, _) => return Err(self.broken("must be true or false")),
            (FieldKind::Json, _) => return Err(self.broken("must be a JSON list or object")),
            (FieldKind::OneOf(choices), _) => return Err(self.broken(format!("must be one of: {}", listed(choices)))),
            (FieldKind::ManyOf(choices), _) => {
                return Err(self.broken(format!("must be a list of: {}", listed(choices))));
            }
        };
        match (self.min, self.max) {
            (Some(min), _) if size < min => Err(self.broken(format!("must be at least {min}{unit}"))),
            (_, Some(max)) if size > max => Err(self.broken(format!("must be at most {max}{unit}"))),
            _ => Ok(()),
        }
    }

    fn broken(&self, rule: impl Into<String>) -> FieldError {
        FieldError { field: self.name.clone(), rule: rule.into() }
    }
}

fn choices(schema: &Value) -> Option<Vec<Choice>> {
    let choice = |value: &Value, label: &Value| Choice {
        value: value.clone(),
        label: label.as_str().map_or_else(|| plain(value), str::to_owned),
    };
    let choices: Vec<_> = match schema["enum"].as_array() {
        Some(values) => values.iter().enumerate().map(|(i, value)| choice(value, &schema["enumNames"][i])).collect(),
        None => {
            let titled = schema["oneOf"].as_array().or(schema["anyOf"].as_array())?.iter();
            titled.map(|one| Some(choice(one.get("const")?, &one["title"]))).collect::<Option<_>>()?
        }
    };
    Some(choices).filter(|choices| !choices.is_empty())
}

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn unmet_format(format: &str, text: &str) -> Option<&'static str> {
    let is_email = || text.split_once('@').is_some_and(|(user, host)| !user.is_empty() && !host.is_empty());
    match format {
        "email" if !is_email() || text.contains(' ') => Some("an email address"),
        "uri" if url::Url::parse(text).is_err() => Some("a URI, such as https://example.com"),
        "date" if text.len() != 10 || text.parse::<jiff::civil::Date>().is_err() => Some("a date, such as 2026-01-31"),
        "date-time" if text.parse::<jiff::Timestamp>().is_err() => Some("a time, such as 2026-01-31T09:30:00Z"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn typed_text_becomes_a_checked_value() {
        let titled = json!({"oneOf": [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}]});
        for (schema, typed, expected) in [
            (json!({"type": "integer", "default": 3}), " ", Ok(json!(3))),
            (json!({"type": "integer"}), "", Err("is required")),
            (json!({"type": "integer"}), "1.5", Err("must be a whole number")),
            (json!({"type": "number", "maximum": 2}), "2.5", Err("must be at most 2")),
            (json!({"anyOf": [{"type": "boolean"}, {"type": "null"}]}), "Yes", Ok(json!(true))),
            (json!({"type": "string", "format": "date"}), "2026-02-30", Err("must be a date, such as 2026-01-31")),
            (json!({"type": "string", "format": "phone"}), "12", Ok(json!("12"))),
            (json!({"type": "string", "minLength": 3}), "日本", Err("must be at least 3 characters long")),
            (titled.clone(), "blue", Err("must be one of: r, g")),
            (json!({"type": "array", "items": titled}), "red, g", Ok(json!(["r", "g"]))),
        ] {
            let parsed = Field::new("x", &schema, true).parse(typed).map(Option::unwrap).map_err(|error| error.rule);
            assert_eq!(parsed, expected.map_err(str::to_owned), "{schema}");
        }
    }
}
