//! Reading every layer and merging those that may apply.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use qwen_platform::http::Http;
use qwen_platform::text::Secrets;
use qwen_platform::{Env, file};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::document::{self, Object};
use crate::dotenv::{self, Variables};
use crate::expand::Lookups;
use crate::servers::{self, Definition, Source};
use crate::trust::Approvals;
use crate::{Error, Mode, ModelFlags, Paths, Trust, Values, model};

/// What `main` knows before any file is read.
#[derive(Clone, Default)]
pub struct Invocation {
    pub env: Env,
    pub cwd: PathBuf,
    /// Trusts the folder and approves its servers, for this run only.
    pub trust_folder: bool,
    /// Each is JSON, or the path of a JSON file.
    pub mcp_config: Vec<String>,
    /// Stands above `mcp.allowed` and `mcp.excluded`.
    pub allowed_servers: Option<Vec<String>>,
    /// Entries from the program that drives us.
    pub client_servers: Object,
    pub model: ModelFlags,
    pub proxy: Option<String>,
    pub debug: bool,
}

/// A file of an undecided folder that would change what we do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    pub path: PathBuf,
    /// The settings or variables that it sets.
    pub sets: Vec<String>,
}

#[derive(Clone)]
pub struct Settings {
    pub invocation: Invocation,
    pub paths: Paths,
    pub values: Values,
    /// The real environment, above `.env` files and the `env` setting.
    pub env: Env,
    pub http: Http,
    pub trust: Trust,
    pub held: Vec<Held>,
    /// Every server, in the order of its first mention.
    pub definitions: Vec<Definition>,
    /// What the user should hear once in each run.
    pub warnings: Vec<String>,
    wants_sandbox: bool,
    pub(crate) mask: OnceLock<Secrets>,
}

pub(crate) struct Layer {
    pub source: Source,
    pub file: Option<PathBuf>,
    pub content: Object,
}

/// Lists that add up across layers, so that a higher one cannot drop a guard.
const ACCUMULATING: &[&str] =
    &["allow", "ask", "deny", "allowed", "excluded", "exclude", "disabled", "includeDirectories"];

impl Settings {
    pub fn load(invocation: Invocation) -> Result<Self, Error> {
        let paths = Paths::new(&invocation.env, &invocation.cwd)?;
        let mut warnings = Vec::new();
        let mut read = |source, path: &Path| {
            let content = document::read(path, &mut warnings)?;
            Ok::<_, Error>(Layer { source, file: Some(path.to_owned()), content })
        };
        let mut layers =
            vec![read(Source::System, &paths.system_defaults)?, read(Source::User, &paths.user_settings())?];
        let system = read(Source::System, &paths.system)?;
        let trust = decide_trust(&invocation, &paths, &merge(layers.iter().chain([&system])))?;
        for (source, path) in [(Source::McpJson, Some(paths.mcp_json())), (Source::Project, paths.project_settings())] {
            match path.map(|path| read(source, &path)) {
                Some(Err(_)) if trust == Trust::Distrusted => {}
                layer => layers.extend(layer.transpose()?),
            }
        }
        if trust == Trust::Undecided {
            let own = layers.last_mut().map(|project| take_own_rules(project, &paths)).transpose()?.flatten();
            layers.extend(own);
        }
        layers.push(system);
        for config in &invocation.mcp_config {
            layers.push(flag_layer(config, &paths, &mut warnings)?);
        }
        layers.push(Layer { source: Source::Client, file: None, content: invocation.client_servers.clone() });

        let applies = |layer: &&Layer| {
            layer.source.has_settings() && (layer.source != Source::Project || trust == Trust::Trusted)
        };
        let mut merged = merge(layers.iter().filter(applies));
        let mut lookups = Lookups::default();
        let project_env = dotenv::of_project(&paths).filter(|_| trust != Trust::Distrusted);
        let env =
            environment(&invocation.env, &paths, project_env.as_deref().filter(|_| trust == Trust::Trusted), &merged)?;
        for layer in layers.iter().filter(applies) {
            // Checked alone, so that the error can name the file.
            let mut content = merge([layer]);
            lookups.expand(&mut content, &env);
            typed::<Values>(&content, layer.file.as_deref().unwrap_or(&paths.project).display())?;
        }
        lookups.expand(&mut merged, &env);
        let wants_sandbox = lacking_guards(&merged, &env, &mut warnings);
        let values: Values = typed(&merged, paths.user_settings().display())?;

        let approvals = if layers.iter().any(|layer| layer.source.needs_approval() && !layer.content.is_empty()) {
            Approvals::stored(&paths)?
        } else {
            Approvals::default()
        };
        let definitions = servers::define(&layers, &approvals, trust, invocation.trust_folder, &mut warnings);
        let held = match trust {
            Trust::Undecided => held(&layers, project_env, &invocation.env, &values, lookups),
            Trust::Trusted | Trust::Distrusted => Vec::new(),
        };
        let extra_ca =
            values.extra_ca_certs.as_ref().map(|path| paths.project.join(file::expand_home(path, &paths.home)));
        let http = Http::new(&env, invocation.proxy.as_deref().or(values.proxy.as_deref()), extra_ca);
        let mask = OnceLock::new();
        Ok(Self { invocation, paths, values, env, http, trust, held, definitions, warnings, wants_sandbox, mask })
    }

    /// The files as they are now.
    pub fn reload(&self) -> Result<Self, Error> {
        Self::load(self.invocation.clone())
    }

    /// Whether a file that we took servers from is empty now, as it is for a moment while some editors save.
    pub fn is_being_saved(&self) -> bool {
        let mut files = self.definitions.iter().filter_map(|definition| definition.file.as_ref());
        files.any(|path| path.metadata().is_ok_and(|metadata| metadata.len() == 0))
    }

    /// For front ends that cannot ask whether to trust the folder.
    pub fn held_notice(&self) -> Option<String> {
        let files: Vec<_> = self.held.iter().map(|held| self.paths.short(&held.path)).collect();
        (!files.is_empty()).then(|| {
            format!(
                "not applying {}, because this folder is not trusted yet; run `qwen trust`, or pass --trust-folder",
                files.join(" and ")
            )
        })
    }

    pub fn check_resource_reads(&self) -> Result<(), String> {
        match self.trust {
            Trust::Distrusted => Err("resources are not read in a distrusted folder; `qwen trust` changes that".into()),
            Trust::Trusted | Trust::Undecided => Ok(()),
        }
    }

    /// Refuses a mode that would run things unasked where the user has said that they want protection.
    pub fn check_mode(&self, mode: Mode) -> Result<(), String> {
        match mode {
            Mode::AutoEdit | Mode::Yolo if self.trust == Trust::Distrusted => {
                Err(format!("{mode} mode is off in a distrusted folder; run `qwen trust` to allow it"))
            }
            Mode::Yolo if self.wants_sandbox => Err(
                "yolo mode is off, because the settings ask for a sandbox and qwen-rs has none; set QWEN_SANDBOX=false to allow it"
                    .into(),
            ),
            _ => Ok(()),
        }
    }
}

fn decide_trust(invocation: &Invocation, paths: &Paths, outside: &Value) -> Result<Trust, Error> {
    if invocation.trust_folder {
        return Ok(Trust::Trusted);
    }
    Ok(match (Trust::stored(paths)?, outside["security"]["folderTrust"]["enabled"].as_bool()) {
        (Trust::Undecided, Some(true)) => Trust::Distrusted,
        (Trust::Undecided, Some(false)) => Trust::Trusted,
        (stored, _) => stored,
    })
}

/// Moves the rules that the user added through us out of a project's layer, so that they are not held.
fn take_own_rules(project: &mut Layer, paths: &Paths) -> Result<Option<Layer>, Error> {
    let allow = project.content.get_mut("permissions").and_then(|rules| rules.get_mut("allow")?.as_array_mut());
    let Some(allow) = allow.filter(|_| project.source == Source::Project) else { return Ok(None) };
    let added = paths.own_rules()?;
    let own: Vec<_> = allow.extract_if(.., |rule| added.contains(rule)).collect();
    let content = Object::from_iter([("permissions".into(), serde_json::json!({"allow": own}))]);
    Ok(Some(Layer { source: Source::User, file: project.file.clone(), content }))
}

fn flag_layer(config: &str, paths: &Paths, warnings: &mut Vec<String>) -> Result<Layer, Error> {
    if config.trim_start().starts_with('{') {
        return Ok(Layer {
            source: Source::Flag,
            file: None,
            content: document::parse(config, "--mcp-config", warnings)?,
        });
    }
    let path = paths.cwd.join(file::expand_home(config, &paths.home));
    if !path.exists() {
        let problem = format!("--mcp-config: there is no file {}", path.display());
        return Err(Error::refused(problem, r#"pass the path of a JSON file, or JSON such as {"mcpServers": {...}}"#));
    }
    Ok(Layer { source: Source::Flag, content: document::read(&path, warnings)?, file: Some(path) })
}

fn merge<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> Value {
    fn overlay(base: &mut Object, top: &Object) {
        for (key, value) in top.iter().filter(|(_, value)| !value.is_null()) {
            match (base.entry(key).or_insert(Value::Null), value) {
                // Entries are checked and expanded one by one, so that a bad one spoils no other.
                (slot, Value::Object(_)) if key == "mcpServers" => *slot = Object::new().into(),
                (Value::Object(base), Value::Object(top)) => overlay(base, top),
                (slot, Value::Object(top)) => {
                    let mut fresh = Object::new();
                    overlay(&mut fresh, top);
                    *slot = fresh.into();
                }
                (Value::Array(base), Value::Array(top)) if ACCUMULATING.contains(&key.as_str()) => {
                    base.extend_from_slice(top)
                }
                (slot, _) => *slot = value.clone(),
            }
        }
    }
    let mut merged = Object::new();
    layers.into_iter().for_each(|layer| overlay(&mut merged, &layer.content));
    merged.into()
}

pub(crate) fn typed<T: DeserializeOwned>(content: &Value, origin: impl Display) -> Result<T, Error> {
    serde_path_to_error::deserialize(content).map_err(|error| {
        // Serde quotes a misplaced string, which may be a key.
        let message = error.inner().to_string();
        let cause =
            message.rsplit_once(", expected ").map_or(message.clone(), |(_, wanted)| format!("expected {wanted}"));
        Error::Invalid { origin: origin.to_string(), problem: format!("`{}` is not valid: {cause}", error.path()) }
    })
}

fn environment(real: &Env, paths: &Paths, project_file: Option<&Path>, merged: &Value) -> Result<Env, Error> {
    let mut env = real.clone();
    let fill = |env: &mut Env, variables: Variables| {
        for (name, value) in variables {
            if env.get(&name).is_none() {
                env.set(name, value);
            }
        }
    };
    if let Some(path) = project_file {
        fill(&mut env, dotenv::read(path)?.into_iter().filter(|(name, _)| !dotenv::is_reserved(name)).collect());
    }
    for path in dotenv::of_user(paths) {
        fill(&mut env, dotenv::read(&path)?);
    }
    let mut listed = merged["env"].clone();
    Lookups::default().expand(&mut listed, &env);
    let listed = listed.as_object().into_iter().flatten();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    fill(&mut env, listed.map(|(name, value)| (name.clone(), text(value))).collect());
    Ok(env)
}

/// Warns of Qwen Code's guards that we lack, and returns whether a sandbox is among them.
fn lacking_guards(merged: &Value, env: &Env, warnings: &mut Vec<String>) -> bool {
    let is_on = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !["", "0", "false"].contains(&text.as_str()),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    if is_on(&merged["hooks"]) && merged["disableAllHooks"] != true {
        warnings.push(
            "qwen-rs does not run `hooks`; move any that guard you to `permissions.deny` or `permissions.ask`".into(),
        );
    }
    let sandbox =
        env.first(&["QWEN_SANDBOX"]).map_or_else(|| is_on(&merged["tools"]["sandbox"]), |text| is_on(&text.into()));
    if sandbox {
        warnings.push(
            "a sandbox is configured, but qwen-rs has none: commands that you allow run directly on this machine"
                .into(),
        );
    }
    sandbox
}

fn held(
    layers: &[Layer],
    project_env: Option<PathBuf>,
    real: &Env,
    values: &Values,
    mut lookups: Lookups,
) -> Vec<Held> {
    const ACTED_ON: &[&str] = &[
        "mcp",
        "model",
        "modelProviders",
        "providerProtocol",
        "security",
        "env",
        "permissions",
        "tools",
        "context",
        "slashCommands",
        "proxy",
        "extraCaCerts",
        "hooks",
    ];
    let mut held = Vec::new();
    for layer in layers {
        let mut content = Value::from(layer.content.clone());
        if let (Source::Project, Some(path)) = (layer.source, &layer.file) {
            let mut sets = Vec::new();
            ACTED_ON.iter().for_each(|key| describe(key, &content[key], &mut sets));
            describe("general.chatRecording", &content["general"]["chatRecording"], &mut sets);
            held.push(Held { path: path.clone(), sets });
        }
        lookups.expand(&mut content, real);
    }
    if let Some(path) = project_env {
        let keys = model::key_names(values);
        let matters = |name: &String| {
            let ours = ["OPENAI_", "ANTHROPIC_", "GEMINI_", "QWEN_"].iter().any(|prefix| name.starts_with(prefix));
            let network = name.to_ascii_uppercase().ends_with("_PROXY") || name == "NODE_EXTRA_CA_CERTS";
            real.get(name).is_none()
                && !dotenv::is_reserved(name)
                && (ours || network || keys.contains(name) || lookups.has(name))
        };
        // A file that cannot be read changes nothing until the folder is trusted, and is reported then.
        let variables = dotenv::read(&path).unwrap_or_default();
        let mut sets = Vec::new();
        for (name, value) in variables.into_iter().rev().filter(|(name, _)| matters(name)) {
            describe(&name, &value.into(), &mut sets);
        }
        held.push(Held { path, sets });
    }
    held.retain(|held| !held.sets.is_empty());
    held
}

/// A `key = value` line for each leaf of `value`, with secrets hidden.
fn describe(key: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::Array(items) if items.is_empty() && key.starts_with("permissions") => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| describe(&format!("{key}.{name}"), field, lines))
        }
        _ => lines.push(format!("{key} = {}", crate::redact::redact(&serde_json::json!({ key: value })).0[key])),
    }
}
