//! Bringing servers over from other MCP hosts. Variables are rewritten to our syntax, and never expanded.

use std::fmt::{self, Write as _};
use std::path::{Path, PathBuf};

use qwen_platform::Env;
use serde_json::{Value, json};

use crate::document::{self, Object, Text};
use crate::edit::check_server;
use crate::{Error, Paths, Scope};

pub const HOSTS: [&str; 6] = ["claude-code", "claude-desktop", "cursor", "vscode", "gemini", "codex"];

/// What an import did, or would do.
pub struct Report {
    target: String,
    dry_run: bool,
    scope: Scope,
    searched: Vec<String>,
    imported: Vec<String>,
    skipped: Vec<String>,
    /// Files that could not be read; the others were still imported.
    pub failures: Vec<Error>,
}

/// Copies the servers of `host`, or of all hosts, from their files of `scope` to ours.
pub fn import(paths: &Paths, env: &Env, host: &str, scope: Scope, dry_run: bool) -> Result<Report, Error> {
    if host != "all" && !HOSTS.contains(&host) {
        return Err(Error::refused(format!("cannot import from `{host}`"), format!("use all, {}", HOSTS.join(", "))));
    }
    let target = paths.settings_file(scope)?;
    let (mut searched, mut failures, mut found) = (Vec::new(), Vec::new(), Vec::new());
    // Claude Desktop has no projects, and its keys should not land in one unasked.
    let wanted = |name: &&str| *name == host || (host == "all" && (scope == Scope::User || *name != "claude-desktop"));
    for host in HOSTS.into_iter().filter(wanted) {
        for (path, keys) in sources(paths, env, host, scope) {
            searched.push(paths.short(&path));
            match read(&path) {
                Ok(content) => {
                    let servers =
                        keys.iter().fold(&content, |value, key| &value[key]).as_object().into_iter().flatten();
                    found.extend(servers.map(|(name, entry)| (name.clone(), paths.short(&path), convert(host, entry))));
                }
                Err(error) => failures.push(error),
            }
        }
    }
    let (mut imported, mut skipped) = (Vec::new(), Vec::new());
    let mut choose = |existing: &Value| {
        let mut chosen = Object::new();
        for (name, origin, converted) in &found {
            let checked = converted.clone().and_then(|entry| {
                if existing["mcpServers"].get(name).is_some() || chosen.contains_key(name) {
                    return Err("a server of that name exists".to_owned());
                }
                check_server(name, &entry).map(|_| entry).map_err(|error| error.to_string())
            });
            match checked {
                Ok(entry) => {
                    chosen.insert(name.clone(), entry);
                    imported.push(format!("{name} from {origin}"));
                }
                Err(reason) => skipped.push(format!("{name} from {origin}: {reason}")),
            }
        }
        chosen
    };
    if dry_run {
        choose(&document::read(&target, &mut Vec::new())?.into());
    } else {
        paths.edit(scope, |file| {
            choose(&file.before).into_iter().try_for_each(|(name, entry)| file.set(&["mcpServers"], &name, entry))
        })?;
    }
    Ok(Report { target: paths.short(&target), dry_run, scope, searched, imported, skipped, failures })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        let verb = if self.dry_run { "Would import" } else { "Imported" };
        self.imported.iter().try_for_each(|server| writeln!(text, "{verb} {server} into {}", self.target))?;
        self.skipped.iter().try_for_each(|server| writeln!(text, "Skipped {server}"))?;
        self.failures.iter().try_for_each(|error| writeln!(text, "Skipped a file: {error}"))?;
        if text.is_empty() {
            writeln!(text, "Found no MCP servers in {}", self.searched.join(", "))?;
        } else if self.scope == Scope::Project && !self.imported.is_empty() {
            writeln!(text, "A project's servers start once approved: see `qwen mcp list` and `qwen mcp approve`.")?;
        }
        f.write_str(text.trim_end())
    }
}

/// Each file of a host, with the keys that lead to its servers.
fn sources(paths: &Paths, env: &Env, host: &str, scope: Scope) -> Vec<(PathBuf, Vec<String>)> {
    let named = |name, default: PathBuf| env.first(&[name]).map_or(default, PathBuf::from);
    let applications = if cfg!(target_os = "macos") {
        paths.home.join("Library/Application Support")
    } else {
        named(if cfg!(windows) { "APPDATA" } else { "XDG_CONFIG_HOME" }, paths.home.join(".config"))
    };
    let base = if scope == Scope::User { &paths.home } else { &paths.project };
    let at = |path: PathBuf, keys: &[&str]| (path, keys.iter().map(|key| key.to_string()).collect());
    let usual = |path: PathBuf| at(path, &["mcpServers"]);
    match (host, scope) {
        ("claude-code", Scope::User) => {
            vec![usual(base.join(".claude.json")), usual(base.join(".claude/settings.json"))]
        }
        ("claude-code", Scope::Project) => vec![
            at(paths.home.join(".claude.json"), &["projects", &base.to_string_lossy(), "mcpServers"]),
            usual(base.join(".claude/settings.json")),
        ],
        ("claude-desktop", _) => vec![usual(applications.join("Claude/claude_desktop_config.json"))],
        ("cursor", _) => vec![usual(base.join(".cursor/mcp.json"))],
        ("vscode", Scope::User) => vec![
            at(applications.join("Code/User/mcp.json"), &["servers"]),
            at(applications.join("Code/User/settings.json"), &["mcp", "servers"]),
        ],
        ("vscode", Scope::Project) => vec![at(base.join(".vscode/mcp.json"), &["servers"])],
        ("gemini", _) => vec![usual(base.join(".gemini/settings.json"))],
        (_, Scope::User) => vec![at(named("CODEX_HOME", base.join(".codex")).join("config.toml"), &["mcp_servers"])],
        (_, Scope::Project) => vec![at(base.join(".codex/config.toml"), &["mcp_servers"])],
    }
}

fn read(path: &Path) -> Result<Value, Error> {
    if path.extension().is_none_or(|extension| extension != "toml") {
        return document::read(path, &mut Vec::new()).map(Value::from);
    }
    let text = Text::read(path)?.unwrap_or_default().content;
    toml::from_str(&text).map_err(|error| {
        let place = error.span().map_or(0, |span| span.start);
        document::syntax_error(&path.display().to_string(), &text, place, error.message().into())
    })
}

/// An entry in another host's dialect, as Qwen Code would write it; or why it cannot come over.
pub(crate) fn convert(host: &str, entry: &Value) -> Result<Value, String> {
    let mut entry = entry.as_object().ok_or("its entry is not an object")?.clone();
    if entry.shift_remove("enabled") == Some(false.into()) || entry.shift_remove("disabled") == Some(true.into()) {
        return Err("it is turned off there".into());
    }
    if entry.contains_key("envFile") {
        return Err("it uses `envFile`; put those variables in ~/.qwen/.env and name them in `env`".into());
    }
    if host == "codex" {
        entry = from_codex(entry);
    }
    let kind = entry.get("type").and_then(Value::as_str).map(str::to_ascii_lowercase).unwrap_or_default();
    // Cursor and Codex mean streamable HTTP by a bare `url`.
    let streamable = kind.ends_with("http") || (kind.is_empty() && ["cursor", "codex"].contains(&host));
    if streamable || ["stdio", "sse"].contains(&kind.as_str()) {
        entry.shift_remove("type");
    }
    let renamed =
        entry.into_iter().map(|(key, value)| (if streamable && key == "url" { "httpUrl".into() } else { key }, value));
    let text = Value::Object(renamed.collect()).to_string();
    if text.contains("${input:") {
        return Err("it prompts for an `${input:...}`; add it with a `${NAME}` variable in that place".into());
    }
    let spellings = [
        ("${env:", "${"),
        ("${userHome}", "${HOME}"),
        ("${workspaceFolder}", "."),
        ("${pathSeparator}", "/"),
        ("${/}", "/"),
    ];
    serde_json::from_str(&spellings.iter().fold(text, |text, (theirs, ours)| text.replace(theirs, ours)))
        .map_err(|error| error.to_string())
}

fn from_codex(theirs: Object) -> Object {
    let mut ours = json!({});
    let variable = |name: &Value| format!("${{{}}}", name.as_str().or(name["name"].as_str()).unwrap_or_default());
    for (key, value) in theirs {
        let fields = value.as_object().into_iter().flatten();
        let milliseconds = || json!((value.as_f64().unwrap_or_default() * 1000.0) as u64);
        match key.as_str() {
            "env" => fields.for_each(|(name, value)| ours["env"][name] = value.clone()),
            "env_vars" => {
                for name in value.as_array().into_iter().flatten() {
                    ours["env"][variable(name).trim_matches(['$', '{', '}'])] = variable(name).into();
                }
            }
            "http_headers" => fields.for_each(|(name, value)| ours["headers"][name] = value.clone()),
            "env_http_headers" => fields.for_each(|(name, value)| ours["headers"][name] = variable(value).into()),
            "bearer_token_env_var" => ours["headers"]["Authorization"] = format!("Bearer {}", variable(&value)).into(),
            "startup_timeout_sec" => ours["discoveryTimeoutMs"] = milliseconds(),
            "startup_timeout_ms" => ours["discoveryTimeoutMs"] = value,
            "tool_timeout_sec" => ours["timeout"] = milliseconds(),
            "enabled_tools" => ours["includeTools"] = value,
            "disabled_tools" => ours["excludeTools"] = value,
            "scopes" => ours["oauth"]["scopes"] = value,
            // We add to these, so they must stay objects.
            "headers" | "oauth" => fields.for_each(|(name, value)| ours[&key][name] = value.clone()),
            // The rest is copied, so that the server's status names what we do not know.
            _ => ours[key] = value,
        }
    }
    ours.as_object().cloned().unwrap_or_default()
}

/// The entry in a snippet from a server's README, which may wrap it in its name and in `mcpServers`.
pub fn entry_in_snippet(name: &str, snippet: &str) -> Result<Value, Error> {
    let braced = if snippet.trim_start().starts_with('"') { format!("{{{snippet}\n}}") } else { snippet.to_owned() };
    let mut value = Value::from(document::parse(&braced, "the JSON", &mut Vec::new())?);
    while ["command", "url", "httpUrl"].iter().all(|key| value.get(key).is_none()) {
        let only = value.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
        let inner = ["mcpServers", "mcp", "servers", name].iter().find_map(|key| value.get(key)).or(only);
        let hint = format!("give one entry with `command`, `httpUrl` or `url`, or several with one named \"{name}\"");
        let inner = inner.filter(|inner| inner.is_object());
        value = inner.ok_or_else(|| Error::refused("the JSON does not hold exactly one server", hint))?.clone();
    }
    convert("", &value).map_err(|problem| Error::Invalid { origin: format!("server \"{name}\""), problem })
}
