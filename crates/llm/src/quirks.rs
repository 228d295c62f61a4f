//! What a server has shown, by refusing a request, that it needs done differently.

use std::sync::Arc;

use serde_json::value::{RawValue, to_raw_value};

use crate::failure::Refusal;
use crate::schema::{self, Profile};
use crate::{Api, ToolSpec, wire_name};

/// Fields that we add unasked, or for `reasoning`, and can do without.
const OPTIONAL_FIELDS: &[&str] =
    &["stream_options", "cache_control", "chat_template_kwargs", "reasoning_effort", "include", "store"];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReasoningEcho {
    #[default]
    IfAny,
    Always,
    Never,
}

#[derive(Clone, Default, PartialEq)]
pub struct Quirks {
    pub plain_schemas: bool,
    pub set_aside: Vec<ToolSpec>,
    pub refused_fields: Vec<&'static str>,
    pub refuses_signatures: bool,
    pub reasoning_echo: ReasoningEcho,
    pub renames_limit: bool,
    pub max_tokens: Option<u64>,
}

impl Quirks {
    /// Changes whatever `refusal` complains of, if anything. The caller compares to learn whether to try again.
    pub fn adapt(&mut self, refusal: &Refusal, tools: &[ToolSpec]) {
        let names_field = |field: &&&str| {
            field.contains('_') && refusal.says(&[field])
                || refusal.says(&[&format!("'{field}'"), &format!("\"{field}\"")])
        };
        if let Some(field) =
            OPTIONAL_FIELDS.iter().filter(names_field).find(|field| !self.refused_fields.contains(field))
        {
            self.refused_fields.push(field);
        } else if refusal.says(&["reasoning_content", "'reasoning'"]) && self.reasoning_echo == ReasoningEcho::IfAny {
            let wanted = refusal.says(&["missing", "must be passed", "required"]);
            self.reasoning_echo = if wanted { ReasoningEcho::Always } else { ReasoningEcho::Never };
        } else if refusal.says(&["signature", "encrypted content", "encrypted_content"]) && !self.refuses_signatures {
            self.refuses_signatures = true;
        } else if refusal.says(&["max_completion_tokens"]) && refusal.says(&["instead"]) {
            self.renames_limit = true;
        } else if let Some(limit) = output_limit(refusal) {
            self.max_tokens = Some(limit);
        } else if refusal.says(&["schema", "grammar", "parameters", "tools[", "tools.", "function_declarations"])
            && !tools.is_empty()
        {
            if !self.plain_schemas {
                self.plain_schemas = true;
            } else if let Some(tool) = self.blamed(refusal, tools) {
                self.set_aside.push(tool.clone());
            }
        }
    }

    /// The tool that `refusal` points at, by its place or its name.
    fn blamed<'a>(&self, refusal: &Refusal, tools: &'a [ToolSpec]) -> Option<&'a ToolSpec> {
        let mut sent = tools.iter().filter(|tool| !self.set_aside.contains(tool));
        if let Some(place) =
            ["function_declarations", "tools.", "tools"].iter().find_map(|lead| refusal.number_after(lead))
        {
            return sent.nth(place.try_into().ok()?);
        }
        let words: Vec<_> = refusal.message.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').collect();
        sent.filter(|tool| words.contains(&&*wire_name(&tool.name))).max_by_key(|tool| tool.name.len())
    }
}

/// The model's own limit, in the words of Anthropic and of DashScope.
fn output_limit(refusal: &Refusal) -> Option<u64> {
    let limit = refusal.number_after("max_tokens should be [1,");
    limit.or_else(|| refusal.number_after("max_tokens").and(refusal.number_after(" >")))
}

/// The tools as they go on the wire, kept from one request to the next.
#[derive(Default)]
pub struct Declarations {
    made_from: (Vec<ToolSpec>, bool, usize),
    json: Option<Arc<RawValue>>,
}

impl Declarations {
    pub fn get(&mut self, api: Api, tools: &[ToolSpec], quirks: &Quirks) -> Option<Arc<RawValue>> {
        let (known, plain, aside) = &self.made_from;
        if known != tools || (*plain, *aside) != (quirks.plain_schemas, quirks.set_aside.len()) {
            let profile = if quirks.plain_schemas { Profile::Plain } else { Profile::Full };
            let declare = |tool: &ToolSpec| {
                api.declare(&wire_name(&tool.name), &tool.description, schema::rewrite(&tool.schema, profile))
            };
            let declared: Vec<_> = tools.iter().filter(|tool| !quirks.set_aside.contains(tool)).map(declare).collect();
            self.json = to_raw_value(&declared).ok().filter(|_| !declared.is_empty()).map(Arc::from);
            self.made_from = (tools.to_vec(), quirks.plain_schemas, quirks.set_aside.len());
        }
        self.json.clone()
    }
}
