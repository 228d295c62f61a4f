//! One permission rule, in Qwen Code's syntax: `Tool` or `Tool(specifier)`.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use qwen_platform::file;
use qwen_settings::Paths;
use qwen_tools::{Builtin, ToolKind};
use url::Url;
use wildmatch::WildMatchPattern;

/// Only `*` is special, since `?` is common in commands.
type Wildcard = WildMatchPattern<'*', '\0'>;

pub const SHELL: &str = "run_shell_command";

#[derive(Clone)]
pub struct Rule {
    pub text: String,
    pub name: String,
    pub specifier: Option<Specifier>,
}

#[derive(Clone)]
pub enum Specifier {
    Command(String),
    Path(GlobSet),
    Host(String),
}

impl Rule {
    pub fn parse(text: &str, paths: &Paths) -> Result<Self, String> {
        let invalid = |reason: &str| format!("the permission rule `{text}` is not valid: {reason}");
        let (name, inside) = match text.trim().split_once('(') {
            Some((name, rest)) => {
                (name.trim(), rest.strip_suffix(')').ok_or_else(|| invalid("it lacks a closing `)`"))?.trim())
            }
            None => (text.trim(), ""),
        };
        let name = canonical(name);
        let specifier = match Builtin::find(name).map(|builtin| &builtin.kind) {
            _ if ["", "*", "domain:*"].contains(&inside) => None,
            // `git:*` is how Claude Code writes `git *`.
            Some(ToolKind::Execute) => {
                Some(Specifier::Command(inside.strip_suffix(":*").map_or(inside.into(), |start| format!("{start} *"))))
            }
            Some(ToolKind::Fetch) => {
                let address = inside.split_once("://").map_or(inside.trim_start_matches("domain:"), |(_, rest)| rest);
                let url = Url::parse(&format!("http://{}", address.trim().trim_start_matches("*."))).ok();
                let url = url.filter(|url| url.path() == "/" && url.port().is_none() && !url.as_str().contains('*'));
                let host = url.as_ref().and_then(Url::host_str);
                Some(Specifier::Host(
                    host.ok_or_else(|| invalid("give only a host, as in WebFetch(example.com)"))?.into(),
                ))
            }
            Some(ToolKind::Read | ToolKind::Search | ToolKind::Edit) => {
                Some(Specifier::Path(path_globs(inside, paths).map_err(|error| invalid(&error.kind().to_string()))?))
            }
            _ if name.starts_with("mcp__") => return Err(invalid("a rule for MCP tools takes nothing in brackets")),
            // A rule for one of Qwen Code's tools that we lack.
            _ => None,
        };
        Ok(Self { text: text.trim().into(), name: name.into(), specifier })
    }

    /// For a rule that denies or asks: `Write(path)` would guard nothing if `edit` could still change the file.
    pub fn guarding(mut self) -> Self {
        if self.name == "write_file" && self.specifier.is_some() {
            self.name = "edit".into();
        }
        self
    }

    /// Whether the rule is about this tool of ours. `Read` and `Edit` stand for all tools of their kind.
    pub fn names(&self, tool: &str) -> bool {
        let for_kind = self.specifier.is_some() || self.text.starts_with(char::is_uppercase);
        match self.name.as_str() {
            "read_file" if for_kind => Builtin::is_reader(tool),
            "edit" if for_kind => Builtin::find(tool).is_some_and(|builtin| builtin.kind == ToolKind::Edit),
            name => name == tool || name == "*",
        }
    }

    /// Whether the rule covers an MCP tool, or with no `tool` the whole server. It goes by their real names.
    pub fn covers_mcp(&self, server: &str, tool: Option<&str>) -> bool {
        let whole = format!("mcp__{server}");
        self.name == whole || Wildcard::new(&self.name).matches(&format!("{whole}__{}", tool.unwrap_or_default()))
    }

    /// Whether the rule's name starts with exactly this server's.
    pub fn spells_server(&self, server: &str) -> bool {
        let rest = self.name.strip_prefix("mcp__").and_then(|name| name.strip_prefix(server));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
    }

    pub fn covers_command(&self, words: &[String]) -> bool {
        let Some(Specifier::Command(pattern)) = &self.specifier else { return self.specifier.is_none() };
        // A word with a space in it must not pass for two words of the rule.
        if words.first().is_some_and(|program| program.contains(' ') && !pattern.starts_with(['"', '\'', '*'])) {
            return false;
        }
        let pattern = shlex::split(pattern).map_or_else(|| pattern.clone(), |words| words.join(" "));
        let command = words.join(" ");
        let start = pattern.strip_suffix(" *").unwrap_or(&pattern);
        let open_ended = pattern.ends_with(" *") || !pattern.contains('*');
        Wildcard::new(start).matches(&command) || (open_ended && Wildcard::new(&format!("{start} *")).matches(&command))
    }

    pub fn covers_path(&self, path: &Path) -> bool {
        matches!(&self.specifier, Some(Specifier::Path(globs)) if globs.is_match(path))
    }

    pub fn covers_host(&self, host: &str) -> bool {
        let Some(Specifier::Host(domain)) = &self.specifier else { return self.specifier.is_none() };
        host.trim_end_matches('.').strip_suffix(domain).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

/// Our name for a tool that a rule or flag names in any of Qwen Code's ways.
fn canonical(name: &str) -> &str {
    match name.strip_suffix("Tool").unwrap_or(name) {
        "Bash" | "Shell" | "bash" | "shell" => SHELL,
        "Read" | "ReadFile" => "read_file",
        "Edit" | "replace" => "edit",
        "Write" | "WriteFile" => "write_file",
        "Grep" | "search_file_content" => "grep_search",
        "Glob" | "FindFiles" => "glob",
        "LS" | "ListFiles" => "list_directory",
        "WebFetch" => "web_fetch",
        "TodoWrite" | "TodoList" => "todo_write",
        _ => name,
    }
}

/// The rules in a flag's value, which commas outside brackets separate.
pub fn split_list(values: &[String]) -> impl Iterator<Item = &str> {
    let split = |value| {
        let mut depth = 0;
        str::split(value, move |c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth == 0
        })
    };
    values.iter().map(String::as_str).flat_map(split).map(str::trim).filter(|rule| !rule.is_empty())
}

/// `//absolute`, `~/home`, `/from-the-project` or `from-here`. A folder stands for all that is in it.
fn path_globs(pattern: &str, paths: &Paths) -> Result<GlobSet, globset::Error> {
    let anchors = [("//", Path::new("/")), ("~/", &paths.home), ("/", &paths.project)];
    let anchored = anchors.into_iter().find_map(|(prefix, base)| Some((base, pattern.strip_prefix(prefix)?)));
    let (base, rest) = anchored.unwrap_or((&paths.cwd, pattern));
    let parts: Vec<_> = rest.split('/').filter(|part| !["", "."].contains(part)).collect();
    let (plain, wild) =
        parts.split_at(parts.iter().position(|part| part.contains(['*', '?', '[', '{'])).unwrap_or(parts.len()));
    // Tools give us resolved paths, so the rule's own links are resolved too.
    let start = file::resolve(&base.join(plain.iter().collect::<PathBuf>()));
    let literal = |path: &Path| {
        globset::escape(path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/").trim_end_matches('/'))
    };
    let mut patterns = vec![[literal(&start).as_str()].iter().chain(wild).copied().collect::<Vec<_>>().join("/")];
    // As in `.gitignore`, a bare name matches at any depth.
    if !pattern.trim_end_matches('/').contains('/') && !parts.is_empty() {
        patterns.push(format!("{}/**/{}", literal(base), parts[0]));
    }
    let mut globs = GlobSetBuilder::new();
    for pattern in patterns {
        for pattern in [pattern.trim_end_matches("/**").to_owned(), format!("{pattern}/**")] {
            globs.add(
                GlobBuilder::new(&pattern)
                    .literal_separator(true)
                    .case_insensitive(!cfg!(target_os = "linux"))
                    .build()?,
            );
        }
    }
    globs.build()
}
