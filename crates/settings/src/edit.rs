//! The changes that commands and dialogs make to the user's files.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use qwen_mcp_host::ServerEntry;
use qwen_platform::file::Visibility;
use serde_json::Value;

use crate::document::{self, Document};
use crate::{Approval, Definition, Error, Paths, Settings, Trust};

/// Which `settings.json` to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    User,
    Project,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::User { "user" } else { "project" })
    }
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "user" => Ok(Self::User),
            "project" => Ok(Self::Project),
            _ => Err(format!("there is no scope `{name}`; use user or project")),
        }
    }
}

impl Paths {
    pub fn settings_file(&self, scope: Scope) -> Result<PathBuf, Error> {
        match scope {
            Scope::User => Ok(self.user_settings()),
            Scope::Project => self.project_settings().ok_or_else(|| {
                Error::refused(
                    "the home folder has no project settings",
                    "use --scope user, or go to a project's folder",
                )
            }),
        }
    }

    /// The scopes that have a file of their own here.
    pub fn scopes(&self) -> impl Iterator<Item = Scope> {
        [Scope::User].into_iter().chain(self.project_settings().map(|_| Scope::Project))
    }

    pub(crate) fn edit<T>(&self, scope: Scope, change: impl FnOnce(&Document) -> Result<T, Error>) -> Result<T, Error> {
        let visibility = if scope == Scope::User { Visibility::Owner } else { Visibility::Usual };
        document::edit(self, &self.settings_file(scope)?, visibility, change)
    }

    /// Writes an entry, and returns whether it replaced one. The user typed it, so in a project it is approved.
    pub fn add_server(&self, scope: Scope, name: &str, entry: Value) -> Result<bool, Error> {
        let replaced = self.edit(scope, |file| {
            file.set(&["mcpServers"], name, entry.clone())?;
            Ok(file.before["mcpServers"].get(name).is_some())
        })?;
        if scope == Scope::Project {
            self.store_approval(name, &entry, Approval::Approved)?;
        }
        Ok(replaced)
    }

    /// Removes an entry from `scope`, or from the only file that has it. Returns that file.
    pub fn remove_server(&self, scope: Option<Scope>, name: &str) -> Result<PathBuf, Error> {
        let mut files = Vec::new();
        if scope != Some(Scope::Project) {
            files.push(self.user_settings());
        }
        if scope != Some(Scope::User) {
            files.extend(self.project_settings().into_iter().chain([self.mcp_json()]));
        }
        let mut known = Vec::new();
        let mut holders = Vec::new();
        for path in files {
            let content = Value::from(document::read(&path, &mut Vec::new())?);
            known.extend(content["mcpServers"].as_object().into_iter().flat_map(|servers| servers.keys().cloned()));
            holders.extend(content["mcpServers"].get(name).map(|_| path));
        }
        match holders.as_slice() {
            [] => Err(unknown_server(name, known.iter().map(String::as_str))),
            [first, _, ..] if *first == self.user_settings() => Err(Error::refused(
                format!("\"{name}\" is in both the user and the project settings"),
                "say which with --scope user or --scope project",
            )),
            [path, ..] => {
                document::edit(self, path, Visibility::Owner, |file| file.remove(&["mcpServers"], name))?;
                Ok(path.clone())
            }
        }
    }

    /// Adds `rule` to `permissions.allow`, `ask` or `deny`, or takes it out.
    pub fn set_rule(&self, scope: Scope, list: &str, rule: &str, present: bool) -> Result<(), Error> {
        if scope == Scope::Project && list == "allow" {
            self.store_own_rule(rule, present)?;
        }
        self.edit(scope, |file| file.set_member(&["permissions"], list, rule, present))
    }
}

impl Settings {
    pub fn definition(&self, name: &str) -> Result<&Definition, Error> {
        let found = self.definitions.iter().find(|definition| definition.name == name);
        found.ok_or_else(|| unknown_server(name, self.definitions.iter().map(|definition| definition.name.as_str())))
    }

    /// Puts a server on the user's `mcp.excluded`, or takes it off in either scope.
    pub fn enable_server(&self, name: &str, enabled: bool) -> Result<(), Error> {
        self.definition(name)?;
        if !enabled {
            return self.paths.edit(Scope::User, |file| file.set_member(&["mcp"], "excluded", name, true));
        }
        let mut without_name = self.clone();
        without_name.values.mcp.excluded.retain(|pattern| pattern != name);
        if let Some(reason) = without_name.bar(name) {
            return Err(Error::refused(format!("\"{name}\" stays off: {reason}"), "change that list in the settings"));
        }
        let enable = |scope| self.paths.edit(scope, |file| file.set_member(&["mcp"], "excluded", name, false));
        self.paths.scopes().try_for_each(enable)
    }

    /// Puts a tool on its server's `excludeTools`, or takes it off, in the file that defines the server.
    pub fn enable_tool(&self, server: &str, tool: &str, enabled: bool) -> Result<(), Error> {
        let definition = self.definition(server)?;
        let fixed =
            || Error::refused(format!("\"{server}\" comes from {}", definition.source), "change its entry there");
        let path = definition.file.as_ref().filter(|_| definition.source.is_editable()).ok_or_else(fixed)?;
        document::edit(&self.paths, path, Visibility::Owner, |file| {
            // An entry that changed meanwhile must not get the approval below.
            if file.before["mcpServers"][server] != definition.entry {
                return Err(Error::refused(
                    format!("the entry of \"{server}\" has changed"),
                    "look at it and try again",
                ));
            }
            let entry = ["mcpServers", server];
            if enabled && definition.entry["includeTools"].is_array() {
                file.set_member(&entry, "includeTools", tool, true)?;
            }
            file.set_member(&entry, "excludeTools", tool, !enabled)?;
            Ok(file.after()["mcpServers"][server].take())
        })
        .and_then(|entry| match definition.approval {
            Some(approval) if definition.source.needs_approval() => self.paths.store_approval(server, &entry, approval),
            _ => Ok(()),
        })
    }

    /// The project's entries, also those that stand behind a user entry of the same name until approved.
    pub fn project_servers(&self) -> impl Iterator<Item = &Definition> {
        let all = self.definitions.iter().map(|definition| definition.waiting.as_deref().unwrap_or(definition));
        all.filter(|definition| definition.source.needs_approval())
    }

    pub fn pending_servers(&self) -> impl Iterator<Item = &Definition> {
        self.project_servers().filter(|definition| definition.approval.is_none())
    }

    pub fn decide_server(&self, definition: &Definition, approval: Approval) -> Result<(), Error> {
        self.paths.store_approval(&definition.name, &definition.entry, approval)
    }

    /// Trusts the folder for good and approves its pending servers. Returns a report of what that lets in.
    pub fn trust_folder(&self) -> Result<String, Error> {
        self.paths.store_trust(true)?;
        let mut report = format!("Trusted {}", self.paths.project.display());
        for held in &self.held {
            report += &format!("\nApplied {}: {}", self.paths.short(&held.path), held.sets.join(", "));
        }
        // A distrusted folder has no pending servers until it is read again. Any other is taken as it was shown.
        let reread = (self.trust == Trust::Distrusted).then(|| self.reload()).transpose()?;
        for definition in reread.as_ref().unwrap_or(self).pending_servers() {
            self.decide_server(definition, Approval::Approved)?;
            report += &format!("\nApproved {}: {}", definition.name, definition.target());
        }
        Ok(report)
    }
}

/// The entry parsed, with a warning for each key that means nothing.
pub fn check_server(name: &str, entry: &Value) -> Result<(ServerEntry, Vec<String>), Error> {
    if name.trim().is_empty() || name.contains(char::is_control) {
        return Err(Error::refused(format!("{name:?} cannot be a server's name"), "use letters, digits, - and _"));
    }
    let invalid = |error| Error::Invalid { origin: format!("server \"{name}\""), problem: format!("{error}") };
    ServerEntry::parse(entry).map_err(invalid)
}

pub(crate) fn unknown_server<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known: Vec<_> = known.collect();
    let hint = if known.is_empty() {
        "add one with `qwen mcp add`".into()
    } else {
        format!("the servers are {}", known.join(", "))
    };
    Error::refused(format!("there is no MCP server named \"{name}\""), hint)
}
