//! Which model to use, from flags, `modelProviders`, settings and variables.

use qwen_llm::{Api, GEMINI_BASE_URL, ModelConfig};
use qwen_platform::Env;
use serde_json::{Value, json};

use crate::expand::is_name_char;
use crate::layers::typed;
use crate::values::Provider;
use crate::{Error, Scope, Settings, Values};

#[derive(Clone, Default)]
pub struct ModelFlags {
    pub auth_type: Option<String>,
    pub model: Option<String>,
    pub api_key: Option<String>,
    pub base_url: Option<String>,
}

/// An entry of `modelProviders`, for a menu.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelChoice {
    pub id: String,
    pub label: String,
}

/// What Qwen Code calls an auth type.
struct Protocol {
    name: &'static str,
    api: Api,
    /// The stem of its `_API_KEY`, `_BASE_URL` and `_MODEL` variables.
    stem: &'static str,
    base_url: Option<&'static str>,
}

const PROTOCOLS: [Protocol; 4] = [
    Protocol { name: "openai", api: Api::Chat, stem: "OPENAI", base_url: None },
    Protocol { name: "openai-responses", api: Api::Responses, stem: "OPENAI", base_url: None },
    Protocol { name: "anthropic", api: Api::Anthropic, stem: "ANTHROPIC", base_url: None },
    Protocol { name: "gemini", api: Api::Chat, stem: "GEMINI", base_url: Some(GEMINI_BASE_URL) },
];

const HOW_TO_SET_UP: &str = "set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL, or run `qwen` to be guided, \
    or `qwen --local` for a model on this machine";

fn protocol(name: &str) -> Option<&'static Protocol> {
    PROTOCOLS.iter().find(|protocol| protocol.name == name)
}

fn provider_entries(values: &Values) -> impl Iterator<Item = (&str, &Value)> {
    values.model_providers.iter().flat_map(|(key, entries)| {
        let protocol = values.provider_protocol.get(key).unwrap_or(key);
        entries.as_array().into_iter().flatten().map(move |entry| (protocol.as_str(), entry))
    })
}

/// The variables that may hold a model's key.
pub(crate) fn key_names(values: &Values) -> Vec<String> {
    let usual = PROTOCOLS.iter().map(|protocol| format!("{}_API_KEY", protocol.stem));
    let named = provider_entries(values).filter_map(|(_, entry)| entry["envKey"].as_str().map(str::to_owned));
    usual.chain(["DASHSCOPE_API_KEY".into(), "ANTHROPIC_AUTH_TOKEN".into()]).chain(named).collect()
}

pub(crate) struct Keys {
    names: Vec<String>,
    values: Vec<String>,
    /// Keys given by a flag or a setting.
    pub literal: Vec<String>,
}

impl Keys {
    /// Whether a variable is a model's key, or a copy of one under another name.
    pub fn cover(&self, name: &str, value: &str) -> bool {
        self.names.iter().any(|known| known == name) || self.values.iter().any(|known| known == value)
    }
}

impl Settings {
    /// The model named `name`, or else the configured one.
    pub fn model(&self, name: Option<&str>) -> Result<ModelConfig, Error> {
        let (flags, values, auth) = (&self.invocation.model, &self.values, &self.values.security.auth);
        let variable = |protocol: &Protocol, suffix: &str| self.env.first(&[&format!("{}_{suffix}", protocol.stem)]);
        let asked = flags.auth_type.as_deref().or(auth.selected_type.as_deref());
        let selected = asked.and_then(protocol);
        let inferred = || match flags.base_url {
            Some(_) => PROTOCOLS.first(),
            None => ["MODEL", "BASE_URL", "API_KEY"]
                .iter()
                .find_map(|suffix| PROTOCOLS.iter().find(|protocol| variable(protocol, suffix).is_some())),
        };
        // Qwen Code leaves `qwen-oauth` behind in the settings of people who have since moved to a key.
        let usual = selected.or_else(|| inferred().filter(|_| asked.is_none_or(|name| name == "qwen-oauth")));
        let name = name.or(flags.model.as_deref()).or(values.model.name.as_deref().filter(|name| !name.is_empty()));
        let name = name.or_else(|| variable(usual?, "MODEL")).or_else(|| self.env.first(&["QWEN_MODEL"]));

        let listed = provider_entries(values).filter(|(_, entry)| name.is_none_or(|name| entry["id"] == name));
        let listed = listed.filter(|(key, _)| flags.auth_type.as_deref().is_none_or(|wanted| wanted == *key));
        let (protocol, provider) = match listed.min_by_key(|(key, _)| Some(*key) != asked) {
            Some((key, entry)) => (protocol(key).ok_or_else(|| unsupported(key))?, parse_provider(entry)?),
            None => {
                let missing =
                    || asked.map_or_else(|| Error::refused("no model is configured", HOW_TO_SET_UP), unsupported);
                let protocol = usual.ok_or_else(missing)?;
                let unnamed =
                    || Error::refused("no model is named", format!("set {}_MODEL, or pass --model", protocol.stem));
                let id = name.ok_or_else(unnamed)?.to_owned();
                (
                    protocol,
                    Provider { id, generation_config: values.model.generation_config.clone(), ..Provider::default() },
                )
            }
        };

        let base_url =
            flags.base_url.as_deref().or(provider.base_url.as_deref()).or_else(|| variable(protocol, "BASE_URL"));
        let base_url = match base_url.or(auth.base_url.as_deref()).or(protocol.base_url) {
            Some(base_url) => base_url,
            // The `OPENAI_` variables serve many providers, and a key must not go to one that we guessed.
            None if protocol.stem == "OPENAI" && selected.is_none() => {
                return Err(Error::refused("the model has no address", HOW_TO_SET_UP));
            }
            None => protocol.api.default_base_url(),
        };
        let api_key = flags.api_key.as_deref().or_else(|| match &provider.env_key {
            Some(name) => self.env.first(&[name]),
            None => variable(protocol, "API_KEY").or(auth.api_key.as_deref()),
        });
        let is_local = base_url.parse().is_ok_and(|url| qwen_platform::http::is_loopback(&url));
        if let (None, Some(name), false) = (api_key, &provider.env_key, is_local) {
            // People paste the key itself here.
            let is_name = name.chars().all(is_name_char) && !name.contains(char::is_lowercase);
            let name = if is_name { name } else { "that its `envKey` names" };
            let problem = format!("the model {} has no key: the variable {name} is not set", provider.id);
            return Err(Error::refused(problem, "set it in your shell or in ~/.qwen/.env"));
        }
        Ok(ModelConfig {
            api: if provider.wire_api.as_deref() == Some("responses") { Api::Responses } else { protocol.api },
            base_url: base_url.trim().to_owned(),
            api_key: api_key.map(|key| key.trim().to_owned()),
            model: provider.id.clone(),
            generation: provider.generation_config.clone(),
        })
    }

    pub fn model_choices(&self) -> Vec<ModelChoice> {
        let choice = |(_, entry): (_, &Value)| {
            let id = entry["id"].as_str()?;
            Some(ModelChoice { id: id.into(), label: entry["name"].as_str().unwrap_or(id).into() })
        };
        provider_entries(&self.values).filter_map(choice).collect()
    }

    /// Makes `name` the user's model for later runs.
    pub fn save_model_name(&self, name: &str) -> Result<(), Error> {
        self.paths.edit(Scope::User, |file| file.set(&["model"], "name", name.into()))
    }

    /// Adds a model to the user's `modelProviders` and selects it. Its key goes to `~/.qwen/.env`, mode 0600.
    pub fn save_model(&self, config: &ModelConfig) -> Result<(), Error> {
        let protocol = PROTOCOLS.iter().find(|protocol| protocol.api == config.api).unwrap_or(&PROTOCOLS[0]).name;
        // A variable for each address keeps one provider's key from another, even when this one needs none.
        let address = config.base_url.split('/').nth(2).unwrap_or_default().rsplit('@').next().unwrap_or_default();
        let env_key = format!("QWEN_KEY_{}", address.to_ascii_uppercase().replace(|c| !is_name_char(c), "_"));
        self.paths.edit(Scope::User, |file| {
            crate::dotenv::store(&self.paths, &env_key, config.api_key.as_deref().unwrap_or("none"))?;
            let entry = json!({"id": config.model, "baseUrl": config.base_url, "envKey": env_key});
            file.replace_where(&["modelProviders"], protocol, |old| old["id"] == config.model, Some(entry))?;
            file.set(&["security", "auth"], "selectedType", protocol.into())?;
            file.set(&["model"], "name", config.model.as_str().into())
        })
    }

    /// The environment for the model's shell commands: the user's, less every model key.
    pub fn shell_env(&self) -> Env {
        let (mut env, keys) = (self.env.clone(), self.model_keys());
        env.retain(|name, value| !keys.cover(name, value));
        env
    }

    pub(crate) fn model_keys(&self) -> Keys {
        /// Local servers take placeholders such as `x` or `1`, which other variables equal by chance.
        const SHORTEST_REAL_KEY: usize = 12;
        let names = key_names(&self.values);
        let literal: Vec<_> =
            self.invocation.model.api_key.iter().chain(&self.values.security.auth.api_key).cloned().collect();
        let named = names.iter().filter_map(|name| self.env.get(name).map(str::to_owned));
        let values = named.chain(literal.clone()).filter(|key| key.len() >= SHORTEST_REAL_KEY).collect();
        Keys { names, values, literal }
    }
}

fn parse_provider(entry: &Value) -> Result<Provider, Error> {
    typed(entry, format_args!("the entry {} of `modelProviders`", entry["id"]))
}

fn unsupported(auth_type: &str) -> Error {
    let known: Vec<_> = PROTOCOLS.iter().map(|protocol| protocol.name).collect();
    let hint =
        format!("use one of {} in `security.auth.selectedType`, `providerProtocol` or --auth-type", known.join(", "));
    Error::refused(format!("the auth type `{auth_type}` is not supported"), hint)
}
