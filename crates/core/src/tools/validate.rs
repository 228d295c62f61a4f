//! Checking a call's arguments against its tool's schema.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use jsonschema::Validator;
use qwen_platform::text::summary;
use serde_json::Value;

use crate::shared::lock;

const ERRORS_SHOWN: usize = 5;

/// Each tool's schema, compiled on its first call. One that does not compile only goes unchecked.
#[derive(Default)]
pub struct Validators(Mutex<HashMap<String, Arc<Compiled>>>);

type Compiled = (Value, Option<Validator>);

impl Validators {
    /// Returns the arguments typed as the schema wants them, or what is wrong along with the schema.
    pub fn check(&self, tool: &str, schema: impl FnOnce() -> Value, mut arguments: Value) -> Result<Value, String> {
        let compile = || {
            let schema = schema();
            let validator = compile(&schema).ok();
            Arc::new((schema, validator))
        };
        let compiled = lock(&self.0).entry(tool.into()).or_insert_with(compile).clone();
        let (schema, validator) = &*compiled;
        let refuse = |problems: String| {
            Err(format!("The arguments for {tool} are not valid: {problems}.\nIts schema is: {schema}"))
        };
        if !arguments.is_object() {
            return refuse("they must be a JSON object".into());
        }
        qwen_mcp_host::coerce_arguments(schema, &mut arguments);
        let Some(validator) = validator.as_ref().filter(|validator| !validator.is_valid(&arguments)) else {
            return Ok(arguments);
        };
        // Many models send null for what they mean to leave out.
        let is_required = |name: &str| {
            schema["required"].as_array().is_some_and(|names| names.iter().any(|required| required == name))
        };
        if let Some(fields) = arguments.as_object_mut() {
            fields.retain(|name, value| !value.is_null() || is_required(name));
        }
        let describe = |error: jsonschema::ValidationError| match error.instance_path().as_str() {
            "" => summary(&error.to_string(), 300),
            place => format!("at {place}, {}", summary(&error.to_string(), 300)),
        };
        let problems: Vec<_> = validator.iter_errors(&arguments).take(ERRORS_SHOWN).map(describe).collect();
        if problems.is_empty() { Ok(arguments) } else { refuse(problems.join("; ")) }
    }
}

fn compile(schema: &Value) -> Result<Validator, String> {
    // Servers are lax about formats, and know best what they take.
    jsonschema::options().should_validate_formats(false).build(schema).map_err(|error| error.to_string())
}

pub fn check_output_schema(schema: &Value) -> Result<(), String> {
    compile(schema).map(drop).map_err(|error| format!("--json-schema is not a valid JSON Schema: {error}"))
}
