//! The one policy that says whether a call runs, asks or is refused.

mod rule;
mod shell;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use qwen_platform::file;
use qwen_settings::{Mode, Paths, Settings};
use url::Url;

use self::rule::split_list;
pub use self::rule::{Rule, SHELL};
use self::shell::ShellLine;
use crate::{McpTool, Options};

/// What a call would touch.
#[derive(Clone, Copy)]
pub enum Need<'a> {
    Nothing,
    Read(&'a Path),
    Write(&'a Path),
    Shell { command: &'a str, directory: &'a Path },
    Fetch(&'a Url),
    Mcp { server: &'a str, tool: &'a str, read_only: bool, trusted: bool },
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Allow,
    /// `rules` would allow such calls from now on; there are none if no rule can.
    Ask {
        reason: Option<String>,
        rules: Vec<String>,
    },
    Deny(String),
}

/// Names of files and folders through which an edit could run code or widen what we may do.
const GRANTING_POWER: &[&str] = &[".qwen", ".qwenignore", ".mcp.json", ".env", ".git"];
/// Commands that change the files that they name.
const WRITING_COMMANDS: &[&str] =
    &["chmod", "chown", "cp", "dd", "install", "ln", "mkdir", "mv", "rm", "rmdir", "sed", "tee", "touch", "truncate"];

pub struct Policy {
    pub allow: Vec<Rule>,
    /// Those of `allow` that were given for this run alone.
    allowed_by_flag: Vec<Rule>,
    pub ask: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// If set, the only built-in tools.
    core_tools: Option<Vec<Rule>>,
    pub workspace: Vec<PathBuf>,
    /// Saved results and job output, which the model may always read.
    scratch: PathBuf,
    /// Where keys and tokens are kept.
    private: PathBuf,
    servers: Vec<String>,
    /// The files that define them, such as that of `--mcp-config`.
    server_files: BTreeSet<PathBuf>,
    paths: Paths,
}

impl Policy {
    /// `granted` are the rules that the user allowed during this session.
    pub fn new(settings: &Settings, options: &Options, granted: &[String]) -> Result<Self, String> {
        let (values, paths) = (&settings.values, &settings.paths);
        let parse = |listed: &[&[String]], flag: &[String]| -> Result<Vec<_>, _> {
            let listed = listed.iter().copied().flatten().map(String::as_str);
            listed.chain(split_list(flag)).map(|text| Rule::parse(text, paths)).collect()
        };
        let guards = |listed: &[&[String]], flag: &[String]| {
            parse(listed, flag).map(|rules| rules.into_iter().map(Rule::guarding).collect())
        };
        let mut workspace = vec![paths.project.clone()];
        for folder in options.include_directories.iter().chain(&values.context.include_directories) {
            let path = file::resolve(&paths.cwd.join(file::expand_home(folder.trim(), &paths.home)));
            if !path.is_dir() && options.include_directories.contains(folder) {
                return Err(format!("--include-directories: there is no folder {}", path.display()));
            }
            workspace.push(path);
        }
        Ok(Self {
            allow: parse(&[&values.permissions.allow, &values.tools.allowed, granted], &options.allowed_tools)?,
            allowed_by_flag: parse(&[], &options.allowed_tools)?,
            ask: guards(&[&values.permissions.ask], &[])?,
            deny: guards(
                &[&values.permissions.deny, &values.tools.exclude, &values.tools.disabled],
                &options.exclude_tools,
            )?,
            core_tools: options
                .core_tools
                .as_ref()
                .or(values.tools.core.as_ref().filter(|core| !core.is_empty()))
                .map(|names| parse(&[], names))
                .transpose()?,
            workspace,
            scratch: file::resolve(&crate::store::scratch_folder(paths)),
            private: file::resolve(&paths.qwen),
            servers: settings.definitions.iter().map(|definition| definition.name.clone()).collect(),
            server_files: settings.definitions.iter().filter_map(|definition| definition.file.clone()).collect(),
            paths: paths.clone(),
        })
    }

    /// Whether the model is told of a built-in tool at all.
    pub fn offers_builtin(&self, tool: &str) -> bool {
        self.offers(tool) && self.core_tools.as_ref().is_none_or(|rules| rules.iter().any(|rule| rule.name == tool))
    }

    pub fn offers(&self, tool: &str) -> bool {
        !self.deny.iter().any(|rule| rule.specifier.is_none() && rule.names(tool))
    }

    /// With no `tool`, whether anything of the server may be used.
    pub fn offers_mcp(&self, server: &str, tool: Option<(&str, &str)>) -> bool {
        !self.deny.iter().any(|rule| {
            rule.covers_mcp(server, tool.map(|(name, _)| name)) || tool.is_some_and(|(_, alias)| rule.text == alias)
        })
    }

    /// Whether a search that starts at `root` must pass over `path`.
    pub fn hides(&self, root: &Path, path: &Path) -> bool {
        let guarded = |rule: &Rule| rule.covers_path(path) && !rule.covers_path(root) && rule.names("read_file");
        self.deny.iter().chain(&self.ask).any(guarded)
            || (!root.starts_with(&self.private) && path.starts_with(&self.private))
    }

    pub fn decide(&self, mode: Mode, tool: &str, need: Need) -> Verdict {
        let line =
            if let Need::Shell { command, .. } = need { ShellLine::parse(command) } else { ShellLine::default() };
        if let Some(rule) = self.first_touched(&self.deny, tool, need, &line) {
            return Verdict::Deny(format!("the rule `{}` forbids it", rule.text));
        }
        // `tools.core` may name the shell with the only commands that it is for.
        let core_shell = || self.core_tools.iter().flatten().filter(|rule| tool == SHELL && rule.names(SHELL));
        let is_core = |words: &Vec<String>| core_shell().any(|rule| rule.covers_command(words));
        if core_shell().next().is_some()
            && core_shell().all(|rule| rule.specifier.is_some())
            && (line.opaque || !line.commands.iter().all(is_core))
        {
            return Verdict::Deny("the core tools allow only other commands".into());
        }
        if mode == Mode::Plan
            && matches!(need, Need::Write(_) | Need::Shell { .. } | Need::Mcp { read_only: false, .. })
        {
            return Verdict::Deny("plan mode allows only reading".into());
        }
        if let Some(rule) = self.first_touched(&self.ask, tool, need, &line) {
            return Verdict::Ask { reason: Some(format!("the rule `{}` says to ask", rule.text)), rules: Vec::new() };
        }
        if mode == Mode::Yolo {
            return Verdict::Allow;
        }
        let mut rules = self.allow.iter().filter(|rule| rule.names(tool));
        let inside = |path: &Path| self.workspace.iter().any(|folder| path.starts_with(folder));
        let outside = Some("it is outside the workspace");
        let path_rule = |kind, path: &Path| vec![format!("{kind}(/{})", globset::escape(&path.to_string_lossy()))];
        let (allowed, reason, rules) = match need {
            Need::Nothing => return Verdict::Allow,
            Need::Read(path) if path.starts_with(&self.scratch) => return Verdict::Allow,
            Need::Read(path) if path.starts_with(&self.private) => (
                rules.any(|rule| rule.covers_path(path)),
                Some("your keys and tokens are kept there"),
                path_rule("Read", path),
            ),
            Need::Read(path) => (
                inside(path) || rules.any(|rule| rule.specifier.is_none() || rule.covers_path(path)),
                outside,
                path_rule("Read", path),
            ),
            Need::Write(path) => match self.power_of(path) {
                Some(name) => {
                    let named = rules.any(|rule| rule.covers_path(path) && rule.text.contains(&name));
                    (named, Some("this file controls what runs on your machine"), path_rule("Edit", path))
                }
                None if inside(path) => (
                    mode == Mode::AutoEdit || rules.any(|rule| rule.specifier.is_none() || rule.covers_path(path)),
                    None,
                    vec!["Edit".into()],
                ),
                None => (rules.any(|rule| rule.covers_path(path)), outside, path_rule("Edit", path)),
            },
            Need::Shell { .. } if rules.clone().any(|rule| rule.specifier.is_none()) => return Verdict::Allow,
            Need::Shell { directory, .. } if !inside(directory) => (false, outside, Vec::new()),
            Need::Shell { .. } => {
                let covered = line.commands.iter().all(|words| rules.clone().any(|rule| rule.covers_command(words)));
                let reason =
                    line.opaque.then_some("it holds a substitution or redirection, which no rule for a command covers");
                (covered && !line.opaque, reason, line.rules())
            }
            Need::Fetch(url) => {
                let host = url.host_str().unwrap_or_default();
                (rules.any(|rule| rule.covers_host(host)), None, vec![format!("WebFetch({host})")])
            }
            Need::Mcp { server, tool: name, trusted, .. } => {
                (trusted || self.allows_mcp(&self.allow, server, name, tool), None, vec![tool.into()])
            }
        };
        if allowed { Verdict::Allow } else { Verdict::Ask { reason: reason.map(Into::into), rules } }
    }

    fn allows_mcp(&self, rules: &[Rule], server: &str, tool: &str, alias: &str) -> bool {
        // `mcp__a__b` is the server `a__b` if there is one, and only otherwise a tool of `a`.
        let ours =
            |rule: &Rule| !self.servers.iter().any(|other| other.len() > server.len() && rule.spells_server(other));
        let is_respelt = alias != format!("mcp__{server}__{tool}");
        rules
            .iter()
            .any(|rule| (ours(rule) && rule.covers_mcp(server, Some(tool))) || (is_respelt && rule.names(alias)))
    }

    /// Whether an allowed tool owes that to a standing rule, and not to `trust` or to a flag of this run.
    pub fn is_always_allowed(&self, mode: Mode, McpTool { server, tool, alias }: &McpTool) -> bool {
        mode != Mode::Yolo
            && !server.is_trusted()
            && !self.allows_mcp(&self.allowed_by_flag, server.name(), &tool.name, alias)
    }

    /// The first rule that any part of the call falls under.
    fn first_touched<'a>(&self, rules: &'a [Rule], tool: &str, need: Need, line: &ShellLine) -> Option<&'a Rule> {
        let suspects = match need {
            Need::Shell { command, .. } if !rules.is_empty() => line.suspects(command),
            _ => Vec::new(),
        };
        rules.iter().find(|rule| match need {
            _ if rule.specifier.is_none() && rule.names(tool) => true,
            Need::Nothing => false,
            Need::Read(path) | Need::Write(path) => rule.names(tool) && rule.covers_path(path),
            Need::Fetch(url) => rule.names(tool) && rule.covers_host(url.host_str().unwrap_or_default()),
            Need::Mcp { server, tool, .. } => rule.covers_mcp(server, Some(tool)),
            Need::Shell { .. } if rule.names(SHELL) => suspects.iter().any(|words| rule.covers_command(words)),
            // A path rule also holds for the files that a command names.
            Need::Shell { directory, .. } => {
                let folders = line.folders(directory, &self.paths.home);
                let names_file = |word: &String| {
                    let path = shell::path_of(word, &self.paths.home);
                    folders.iter().any(|folder| rule.covers_path(&file::resolve(&folder.join(&path))))
                };
                let touches =
                    |words: &&Vec<String>| rule.names("read_file") || WRITING_COMMANDS.contains(&words[0].as_str());
                rule.specifier.is_some()
                    && suspects.iter().filter(touches).flatten().chain(&line.written).any(names_file)
            }
        })
    }

    /// The name that makes `path` a file that grants power.
    fn power_of(&self, path: &Path) -> Option<String> {
        let inner = self.workspace.iter().find_map(|folder| path.strip_prefix(folder).ok()).unwrap_or(path);
        let names = inner.iter().map(|name| name.to_string_lossy());
        let by_name = names.into_iter().find(|name| GRANTING_POWER.contains(&name.to_lowercase().as_str()));
        // `path` is resolved, so it may be where one of these links to.
        let linked = GRANTING_POWER
            .iter()
            .chain(&[".qwen/settings.json", ".qwen/.env"])
            .map(|name| self.paths.project.join(name));
        let mut places =
            linked.chain([self.private.clone(), self.paths.user_settings()]).chain(self.server_files.clone());
        let by_place = || {
            places
                .any(|place| path.starts_with(file::resolve(&place)))
                .then(|| path.file_name().unwrap_or_default().to_string_lossy())
        };
        by_name.or_else(by_place).map(Into::into)
    }
}
