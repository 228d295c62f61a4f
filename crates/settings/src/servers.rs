//! From entries in files to what the MCP host is told.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use qwen_mcp_host::{Blocked, BlockedKind, HostOptions, Launch, ServerConfig, ServerEntry, TokenStorage};
use qwen_platform::file::expand_home;
use qwen_platform::text::{Secrets, looks_secret};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use crate::expand::{Lookups, is_name_char};
use crate::layers::Layer;
use crate::redact::redact;
use crate::trust::Approvals;
use crate::{Approval, Settings, Trust};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    System,
    User,
    McpJson,
    Project,
    /// `--mcp-config`.
    Flag,
    /// An editor or a program on the SDK.
    Client,
}

impl Source {
    pub fn needs_approval(self) -> bool {
        matches!(self, Self::McpJson | Self::Project)
    }

    /// The others hold only servers.
    pub(crate) fn has_settings(self) -> bool {
        matches!(self, Self::System | Self::User | Self::Project)
    }

    pub(crate) fn is_editable(self) -> bool {
        self == Self::User || self.needs_approval()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::System => "system",
            Self::User => "user",
            Self::McpJson => ".mcp.json",
            Self::Project => "project",
            Self::Flag => "--mcp-config",
            Self::Client => "client",
        })
    }
}

/// A server's entry as it was typed.
#[derive(Clone)]
pub struct Definition {
    pub name: String,
    pub source: Source,
    pub file: Option<PathBuf>,
    pub(crate) entry: Value,
    /// `None` while a project's entry is pending.
    pub approval: Option<Approval>,
    /// A project's entry of the same name, which takes over once it is approved.
    pub(crate) waiting: Option<Box<Definition>>,
}

impl Definition {
    /// The entry with no variable expanded and no secret shown.
    pub fn shown_entry(&self) -> Value {
        redact(&self.entry).0
    }

    /// The command line or URL of [`Self::shown_entry`].
    pub fn target(&self) -> String {
        ServerEntry::parse(&self.shown_entry()).map(|(entry, _)| entry.target()).unwrap_or_default()
    }
}

pub(crate) fn define(
    layers: &[Layer],
    approvals: &Approvals,
    trust: Trust,
    approve_all: bool,
    warnings: &mut Vec<String>,
) -> Vec<Definition> {
    let mut definitions = indexmap::IndexMap::<String, Definition>::new();
    for layer in layers {
        for (name, entry) in entries(layer, warnings) {
            let approval = if !layer.source.needs_approval() {
                Some(Approval::Approved)
            } else if trust == Trust::Distrusted {
                Some(Approval::Rejected)
            } else {
                approvals.of(&name, &entry).or(approve_all.then_some(Approval::Approved))
            };
            let new =
                Definition { name, source: layer.source, file: layer.file.clone(), entry, approval, waiting: None };
            match definitions.get_mut(&new.name) {
                Some(old) if approval != Some(Approval::Approved) && !old.source.needs_approval() => {
                    old.waiting = Some(Box::new(new))
                }
                _ => drop(definitions.insert(new.name.clone(), new)),
            }
        }
    }
    definitions.into_values().collect()
}

fn entries(layer: &Layer, warnings: &mut Vec<String>) -> Vec<(String, Value)> {
    let content = &layer.content;
    let origin = || layer.file.as_ref().map_or_else(|| layer.source.to_string(), |path| path.display().to_string());
    let named = |servers: &serde_json::Map<_, _>| servers.clone().into_iter().collect::<Vec<_>>();
    let mut entries = match content.get("mcpServers") {
        Some(Value::Object(servers)) => named(servers),
        None if !layer.source.has_settings() => {
            named(content.get("servers").and_then(Value::as_object).unwrap_or(content))
        }
        None | Some(Value::Null) => Vec::new(),
        Some(_) => {
            warnings.push(format!("{}: `mcpServers` must be an object from names to entries", origin()));
            Vec::new()
        }
    };
    let is_misspelt =
        |key: &&String| *key != "mcpServers" && strsim::levenshtein(&key.to_lowercase(), "mcpservers") <= 3;
    if let Some(key) = content.keys().find(is_misspelt).filter(|_| layer.source.has_settings()) {
        warnings.push(format!("{}: the key `{key}` is ignored; did you mean `mcpServers`?", origin()));
    }
    if let Some(line) =
        content.get("mcp").and_then(|mcp| mcp["serverCommand"].as_str()).filter(|_| layer.source.has_settings())
    {
        let words = shlex::split(line).unwrap_or_default();
        entries.push(("mcp".into(), json!({"command": words.first(), "args": words.get(1..)})));
    }
    entries
}

impl Settings {
    /// Every server, with those that may not start marked as blocked.
    pub fn servers(&self) -> Vec<ServerConfig> {
        let model_keys = self.model_keys();
        let config = |definition: &Definition| ServerConfig {
            name: definition.name.clone(),
            source: definition.source.to_string(),
            file: definition.file.clone(),
            target: definition.target(),
            launch: self.check(definition).and_then(|()| self.launch(definition, &model_keys)),
        };
        self.definitions.iter().map(config).collect()
    }

    /// Options for a host whose front end can serve nothing; the caller adds what it can.
    pub fn host_options(&self) -> HostOptions {
        let data = self.invocation.env.first(&["XDG_DATA_HOME", "LOCALAPPDATA"]).map(PathBuf::from);
        let tokens = TokenStorage {
            dir: self.paths.qwen.clone(),
            key_dir: data.unwrap_or_else(|| self.paths.home.join(".local/share")).join("qwen-rs"),
            force_encrypted: self.env.get("QWEN_CODE_FORCE_ENCRYPTED_FILE_STORAGE") == Some("true"),
        };
        HostOptions {
            http: self.http.clone(),
            env: self.shell_env(),
            roots: vec![self.paths.project.clone()],
            state_dir: Some(self.paths.state.clone()),
            tokens: Some(tokens),
            debug: self.invocation.debug,
            tool_idle_timeout: self.values.mcp.tool_idle_timeout_ms.filter(|&ms| ms > 0).map(Duration::from_millis),
            ..HostOptions::default()
        }
    }

    /// Why the allow and exclude lists keep a server from starting.
    pub(crate) fn bar(&self, name: &str) -> Option<String> {
        let matching =
            |patterns: &[String]| patterns.iter().find(|pattern| WildMatch::new(pattern).matches(name)).cloned();
        if let Some(allowed) = &self.invocation.allowed_servers {
            return matching(allowed).is_none().then(|| "it is not in --allowed-mcp-server-names".into());
        }
        let mcp = &self.values.mcp;
        match matching(&mcp.excluded) {
            Some(pattern) if pattern == name => {
                Some(format!("it is in `mcp.excluded`; run `qwen mcp enable {}`", quoted(name)))
            }
            Some(pattern) => Some(format!("it matches \"{pattern}\" in `mcp.excluded`")),
            None => mcp
                .allowed
                .as_deref()
                .filter(|allowed| matching(allowed).is_none())
                .map(|_| "it is not in `mcp.allowed`".into()),
        }
    }

    fn check(&self, definition: &Definition) -> Result<(), Blocked> {
        let approve = || format!("`qwen mcp approve {}`", quoted(&definition.name));
        let (kind, reason) = match (self.bar(&definition.name), definition.approval) {
            (Some(reason), _) => (BlockedKind::Disabled, reason),
            (None, Some(Approval::Approved)) => return Ok(()),
            _ if self.trust == Trust::Distrusted => {
                (BlockedKind::Untrusted, "this folder is distrusted; run `qwen trust` to change that".into())
            }
            (None, Some(Approval::Rejected)) => {
                (BlockedKind::Rejected, format!("you rejected it; run {} to change that", approve()))
            }
            (None, None) => (
                BlockedKind::PendingApproval,
                format!("it comes from this project and awaits approval; run {}, or pass --trust-folder", approve()),
            ),
        };
        Err(Blocked { kind, reason })
    }

    fn launch(&self, definition: &Definition, model_keys: &crate::model::Keys) -> Result<Launch, Blocked> {
        let (paths, distrusted) = (&self.paths, self.trust == Trust::Distrusted);
        let mut expanded = definition.entry.clone();
        let mut lookups = Lookups::default();
        lookups.expand(&mut expanded, &self.env);
        let (mut entry, mut notes) = ServerEntry::parse(&expanded).map_err(|error| {
            let place =
                definition.file.as_ref().map_or_else(|| definition.source.to_string(), |path| paths.short(path));
            Blocked { kind: BlockedKind::Invalid, reason: format!("{error}; correct its entry in {place}") }
        })?;
        if entry.disabled {
            return Err(Blocked { kind: BlockedKind::Disabled, reason: "its entry says `\"disabled\": true`".into() });
        }
        for text in entry
            .command
            .iter_mut()
            .chain(&mut entry.args)
            .chain(&mut entry.cwd)
            .chain(&mut entry.oauth.private_key_file)
        {
            *text = expand_home(text, &paths.home).to_string_lossy().into_owned();
        }
        entry.trust &= !distrusted;
        entry.lazy = entry.lazy.or(self.values.mcp.lazy.then_some(true));
        notes.extend(lookups.unset.iter().map(|name| format!("the variable {name} is not set, so it stays as typed")));
        if definition.waiting.as_ref().is_some_and(|waiting| waiting.approval.is_none()) {
            notes.push(format!(
                "this project has an entry of the same name, which awaits `qwen mcp approve {}`",
                quoted(&definition.name)
            ));
        }

        let mut secrets = Secrets::default();
        lookups.found.iter().for_each(|(name, value)| hide(&mut secrets, value, &format!("${{{name}}}")));
        redact(&definition.entry).1.iter().for_each(|secret| hide(&mut secrets, secret, "***"));

        let mentions =
            json!([definition.entry["args"], definition.entry["env"], definition.entry["headersCommand"]]).to_string();
        let named: BTreeSet<_> = mentions.split(|c| !is_name_char(c)).collect();
        let (mut env, mut withheld) = (self.env.clone(), Vec::new());
        env.retain(|name, value| {
            let is_secret = looks_secret(name) || model_keys.cover(name, value);
            if is_secret && !named.contains(name) {
                withheld.push(name.to_owned());
                return false;
            }
            if is_secret {
                hide(&mut secrets, value, &format!("${{{name}}}"));
            }
            true
        });

        // In a distrusted folder, `npx` or `python -m` would pick up the folder's code.
        let base = if distrusted { &paths.home } else { &paths.project };
        let cwd = match &entry.cwd {
            Some(cwd) => base.join(cwd),
            None if distrusted || definition.source.needs_approval() => base.clone(),
            None => paths.cwd.clone(),
        };
        Ok(Launch { secrets, notes, withheld, ..Launch::new(entry, env, cwd) })
    }

    /// Each secret that we know of, by a name that says where it is from, to keep out of saved conversations.
    pub fn secrets(&self) -> Vec<(String, String)> {
        let keys = self.model_keys();
        let mut variables = self.env.clone();
        variables.retain(|name, value| looks_secret(name) || keys.cover(name, value));
        let mut secrets: Vec<_> = variables
            .iter()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
            .collect();
        secrets.extend(keys.literal.into_iter().enumerate().map(|(place, key)| (format!("model key {place}"), key)));
        for definition in &self.definitions {
            let mut expanded = definition.entry.clone();
            Lookups::default().expand(&mut expanded, &self.env);
            let found = redact(&expanded).1.into_iter().enumerate();
            secrets.extend(found.map(|(place, secret)| (format!("{} {place}", definition.name), secret)));
        }
        // Masking anything shorter would garble ordinary words, and those of our own formats.
        secrets.retain(|(_, secret)| secret.len() >= 10);
        let escaped = secrets.iter().map(|(name, secret)| (format!("{name} in JSON"), json_spelling(secret)));
        secrets.extend(escaped.filter(|(_, spelling)| spelling.contains('\\')).collect::<Vec<_>>());
        secrets
    }

    /// [`Self::secrets`], to be masked in text that is shown or left in a file.
    pub fn mask(&self) -> &Secrets {
        self.mask.get_or_init(|| {
            let mut mask = Secrets::default();
            self.secrets().iter().for_each(|(name, secret)| mask.add(secret, &stand_in(name)));
            mask
        })
    }
}

pub const STAND_IN_START: &str = "‹secret: ";

/// What is shown or saved in place of the secret of this name.
pub fn stand_in(name: &str) -> String {
    format!("{STAND_IN_START}{name}›")
}

/// `text` as it stands between the quotes of a JSON string.
pub fn json_spelling(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn hide(secrets: &mut Secrets, secret: &str, stand_in: &str) {
    [secret, &json_spelling(secret)].iter().for_each(|spelling| secrets.add(spelling, stand_in));
}

/// `name` as one word of a command that we suggest.
fn quoted(name: &str) -> String {
    shlex::try_quote(name).map_or_else(|_| name.into(), Into::into)
}
