//! `glob`, `grep_search` and `list_directory`: one parallel walk, with results in the order of their paths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use globset::{GlobBuilder, GlobMatcher};
use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkMatch};
use ignore::{DirEntry, WalkBuilder, WalkState};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::workspace::IGNORE_FILE;
use crate::{Access, Builtin, Context, Output, Prepared, ToolKind, Workspace, blocking, field, object, parse};

const MAX_RESULTS: usize = 1000;
const DEFAULT_MATCHES: usize = 200;
/// Of a longer line, only this many bytes around each match are shown.
const SNIPPET_BYTES: usize = 400;
const MAX_LINE_BYTES: usize = 256 << 20;

pub const GLOB: Builtin = Builtin {
    name: "glob",
    kind: ToolKind::Search,
    description: "Find files by name. Skips what .gitignore names.",
    schema: || {
        let properties = json!({"pattern": field("string", "Such as src/**/*.{ts,js}"), "path": field("string", "Folder to search")});
        object(&["pattern"], properties)
    },
    prepare: prepare_glob,
};

pub const GREP: Builtin = Builtin {
    name: "grep_search",
    kind: ToolKind::Search,
    description: "Search the text of files, giving path:line:text. Skips what .gitignore names. Use this, not grep in a shell.",
    schema: || {
        let properties = json!({
            "pattern": field("string", "Regular expression; ignores case unless it starts with (?-i)"),
            "path": field("string", "File or folder to search"),
            "glob": field("string", "Only files that match, such as *.rs"),
            "limit": field("integer", "Most matches to show"),
        });
        object(&["pattern"], properties)
    },
    prepare: prepare_grep,
};

pub const LIST: Builtin = Builtin {
    name: "list_directory",
    kind: ToolKind::Read,
    description: "List a folder. Names of folders end in /.",
    schema: || {
        let properties = json!({
            "path": field("string", ""),
            "ignore": {"type": "array", "items": {"type": "string"}, "description": "Globs to leave out"},
            "file_filtering_options": {"type": "object", "properties": {"respect_git_ignore": field("boolean", "")}},
        });
        object(&["path"], properties)
    },
    prepare: |workspace, arguments| {
        let listing: Listing = parse(arguments)?;
        let (workspace, root) = (workspace.clone(), workspace.resolve(&listing.path));
        Ok(Prepared::new(Access::Read(root.clone()), &workspace.show(&root), |context| {
            list(workspace, root, listing, context)
        }))
    },
};

#[derive(Deserialize)]
struct Query {
    pattern: String,
    path: Option<String>,
    glob: Option<String>,
    limit: Option<usize>,
}

#[derive(Default, Deserialize)]
pub struct Listing {
    path: String,
    ignore: Option<Vec<String>>,
    #[serde(default)]
    file_filtering_options: Value,
}

fn prepare_glob(workspace: &Arc<Workspace>, arguments: Value) -> Result<Prepared, String> {
    let Query { pattern: whole, path, .. } = parse(arguments)?;
    let mut root = workspace.resolve(&path.unwrap_or_default());
    let mut pattern = whole.trim_start_matches("./");
    let literal = &pattern[..pattern.find(['*', '?', '[', '{']).unwrap_or(pattern.len())];
    let (folder, rest) = pattern.split_at(literal.rfind(std::path::is_separator).map_or(0, |at| at + 1));
    let named = workspace.resolve(&if folder.starts_with("~/") {
        folder.into()
    } else {
        root.join(folder).to_string_lossy().into_owned()
    });
    // The search starts in the folder that the pattern names, so that permission is asked for where it really looks,
    // and so that one that is ignored or linked can be searched.
    if named.is_dir() || !named.starts_with(&root) {
        (root, pattern) = (named, rest);
    }
    // A name may hold what looks like a pattern, as `[id].tsx` does.
    let (glob, exact) = (compile(pattern)?, PathBuf::from(pattern));
    let depth = (!pattern.contains("**")).then(|| pattern.matches('/').count() + 1);
    let walk = Walk { depth, ..Walk::new(workspace, root, MAX_RESULTS) };
    Ok(Prepared::new(Access::Read(walk.root.clone()), &whole, |context| {
        walk.run(context, "No files match, apart from any ignored ones.", move |found| {
            let is_match = !found.is_dir() && (glob.is_match(found.relative) || found.relative == exact);
            if is_match { vec![found.shown()] } else { Vec::new() }
        })
    }))
}

fn prepare_grep(workspace: &Arc<Workspace>, arguments: Value) -> Result<Prepared, String> {
    let Query { pattern, path, glob, limit } = parse(arguments)?;
    let matcher = RegexMatcherBuilder::new()
        .case_insensitive(true)
        .multi_line(true)
        .crlf(true)
        .line_terminator(Some(b'\n'))
        .build(&pattern);
    let matcher = matcher
        .map_err(|error| format!("The pattern is not valid: {error}\nEscape literal characters such as ( with \\."))?;
    let filter = glob.filter(|glob| !glob.is_empty()).map(|glob| {
        let (negated, glob) = glob.strip_prefix('!').map_or((false, &*glob), |glob| (true, glob));
        let glob = workspace.show(Path::new(glob.trim_start_matches("./")));
        // In braces, a list such as `*.ts,*.js` works too.
        let list =
            if glob.contains(',') && !glob.contains('{') { format!("{{{}}}", glob.replace(", ", ",")) } else { glob };
        compile(&format!("**/{}", list.trim_start_matches('/'))).map(|glob| (glob, negated))
    });
    let filter = filter.transpose()?;
    let limit = limit.filter(|&limit| limit > 0).unwrap_or(DEFAULT_MATCHES).min(MAX_RESULTS);
    let walk = Walk::new(workspace, workspace.resolve(&path.unwrap_or_default()), limit);
    Ok(Prepared::new(Access::Read(walk.root.clone()), &pattern, move |context| {
        let mut searcher = SearcherBuilder::new();
        let mut searcher = searcher.heap_limit(Some(MAX_LINE_BYTES)).build();
        walk.run(context, "No matches.", move |found| {
            let is_file = found.entry.file_type().is_some_and(|kind| kind.is_file());
            let path = found.entry.path();
            let in_workspace = || path.strip_prefix(&found.workspace.cwd).unwrap_or(found.relative);
            if !is_file || filter.as_ref().is_some_and(|(glob, negated)| glob.is_match(in_workspace()) == *negated) {
                return Vec::new();
            }
            // A file that is named outright is searched even if it holds a NUL, as the log of a crash may.
            let is_named = found.entry.depth() == 0;
            searcher.set_binary_detection(if is_named { BinaryDetection::none() } else { BinaryDetection::quit(0) });
            let mut matches = Matches { matcher: &matcher, found, limit, lines: Vec::new() };
            if let Err(error) = searcher.search_path(&matcher, path, &mut matches) {
                matches.lines.push(format!("{}: [not searched: {error}]", found.shown()));
            }
            matches.lines.iter().map(|line| line.replace('\0', "␀")).collect()
        })
    }))
}

pub async fn list(
    workspace: Arc<Workspace>,
    root: PathBuf,
    listing: Listing,
    context: Context,
) -> Result<Output, String> {
    let ignored = listing.ignore.iter().flatten().map(|glob| compile(glob)).collect::<Result<Vec<_>, _>>()?;
    let use_gitignore = listing.file_filtering_options["respect_git_ignore"] != false;
    let walk = Walk { depth: Some(1), use_gitignore, ..Walk::new(&workspace, root, MAX_RESULTS) };
    let entry = move |found: &Found| {
        let name = || format!("{}{}", found.relative.display(), if found.entry.path().is_dir() { "/" } else { "" });
        Vec::from_iter((!ignored.iter().any(|glob| glob.is_match(found.relative))).then(name))
    };
    walk.run(context, "The folder is empty, apart from any ignored files.", entry).await
}

fn compile(pattern: &str) -> Result<GlobMatcher, String> {
    let glob = GlobBuilder::new(pattern).literal_separator(true).case_insensitive(true).empty_alternates(true).build();
    Ok(glob.map_err(|error| format!("The glob is not valid: {error}."))?.compile_matcher())
}

struct Walk {
    workspace: Arc<Workspace>,
    root: PathBuf,
    limit: usize,
    depth: Option<usize>,
    use_gitignore: bool,
}

struct Found<'a> {
    workspace: &'a Workspace,
    entry: &'a DirEntry,
    /// From the root of the walk.
    relative: &'a Path,
}

impl Found<'_> {
    fn is_dir(&self) -> bool {
        self.entry.file_type().is_some_and(|kind| kind.is_dir())
    }

    fn shown(&self) -> String {
        self.workspace.show(self.entry.path())
    }
}

/// The lines of the first paths, until there are just more than the limit.
#[derive(Default)]
struct Results {
    by_path: BTreeMap<Vec<u8>, Vec<String>>,
    lines: usize,
}

impl Results {
    fn has_room_for(&self, path: &[u8], limit: usize) -> bool {
        self.lines <= limit || self.by_path.last_key_value().is_none_or(|(last, _)| path < last.as_slice())
    }

    fn add(&mut self, path: &[u8], lines: Vec<String>, limit: usize) {
        self.lines += lines.len();
        self.by_path.insert(path.into(), lines);
        while let Some(last) = self.by_path.last_entry().filter(|last| self.lines - last.get().len() > limit) {
            self.lines -= last.remove().len();
        }
    }
}

impl Walk {
    fn new(workspace: &Arc<Workspace>, root: PathBuf, limit: usize) -> Self {
        Self { workspace: workspace.clone(), root, limit, depth: None, use_gitignore: true }
    }

    /// Each thread gets a clone of `visit`, which returns the lines to show for an entry.
    async fn run(
        self,
        context: Context,
        if_none: &'static str,
        visit: impl FnMut(&Found) -> Vec<String> + Clone + Send + 'static,
    ) -> Result<Output, String> {
        let cancelled = CancellationToken::new();
        let _on_drop = cancelled.clone().drop_guard();
        blocking(move || {
            let Self { workspace, root, limit, .. } = &self;
            workspace.admit(root)?;
            let readable = if root.is_dir() { root.read_dir().map(drop) } else { root.metadata().map(drop) };
            readable.map_err(|error| format!("Cannot read {}: {error}.", workspace.show(root)))?;
            let results = Mutex::new(Results::default());
            let lock = || qwen_platform::lock(&results);
            self.builder().build_parallel().run(|| {
                let (mut visit, cancelled, hidden) = (visit.clone(), cancelled.child_token(), &context.hidden);
                Box::new(move |entry| {
                    if cancelled.is_cancelled() {
                        return WalkState::Quit;
                    }
                    let Ok(entry) = entry else { return WalkState::Continue };
                    let (path, key) = (entry.path(), entry.path().as_os_str().as_encoded_bytes());
                    let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
                    if !lock().has_room_for(key, *limit) || (is_dir && hidden(path)) {
                        return WalkState::Skip;
                    }
                    let relative = path.strip_prefix(root).ok().filter(|_| entry.depth() > 0);
                    let found =
                        Found { workspace, entry: &entry, relative: relative.unwrap_or(entry.file_name().as_ref()) };
                    let lines = if entry.depth() == 0 && is_dir { Vec::new() } else { visit(&found) };
                    if !lines.is_empty() && !hidden(path) {
                        lock().add(key, lines, *limit);
                    }
                    WalkState::Continue
                })
            });
            let results = lock();
            let (mut text, mut shown) = (String::new(), 0);
            for line in results.by_path.values().flatten().take(*limit) {
                if text.len() + line.len() > context.page_bytes {
                    break;
                }
                text.extend([line, "\n"]);
                shown += 1;
            }
            if shown < results.lines {
                text += &format!("[These are the first {shown}; there are more. Narrow the search.]");
            }
            Ok(Output::text(if text.is_empty() { if_none } else { text.trim_end_matches('\n') }))
        })
        .await
    }

    fn builder(&self) -> WalkBuilder {
        let mut builder = WalkBuilder::new(&self.root);
        // Inside a repository, a .gitignore above it does not count. Outside one, each does.
        let in_repository = self.root.ancestors().any(|folder| folder.join(".git").exists());
        builder.standard_filters(self.use_gitignore).hidden(false).parents(true).require_git(in_repository);
        builder.current_dir(&self.workspace.cwd).add_custom_ignore_filename(IGNORE_FILE).max_depth(self.depth);
        builder.filter_entry(|entry| entry.file_name() != ".git");
        builder
    }
}

struct Matches<'a> {
    matcher: &'a RegexMatcher,
    found: &'a Found<'a>,
    limit: usize,
    lines: Vec<String>,
}

impl Sink for Matches<'_> {
    type Error = std::io::Error;

    fn matched(&mut self, _: &Searcher, matched: &SinkMatch) -> std::io::Result<bool> {
        let line = matched.bytes().trim_ascii_end();
        let place = format!("{}:{}:", self.found.shown(), matched.line_number().unwrap_or_default());
        if line.len() <= SNIPPET_BYTES {
            self.lines.push(place + &String::from_utf8_lossy(line));
            return Ok(self.lines.len() <= self.limit);
        }
        let boundary =
            |at: usize| (at..line.len()).take(4).find(|&at| line[at] & 0xc0 != 0x80).unwrap_or(at).min(line.len());
        let mut from = 0;
        while self.lines.len() <= self.limit
            && from < line.len()
            && let Ok(Some(hit)) = self.matcher.find_at(matched.bytes(), from)
        {
            let start = boundary(hit.start().saturating_sub(SNIPPET_BYTES / 3));
            let end = boundary(start + SNIPPET_BYTES);
            let byte = matched.absolute_byte_offset() + start as u64;
            self.lines.push(format!("{place}[byte_offset={byte}] {}…", String::from_utf8_lossy(&line[start..end])));
            // A match that the snippet cuts in two is shown again whole.
            from = if end == line.len() { end } else { hit.end().max(end - SNIPPET_BYTES / 8) };
        }
        Ok(self.lines.len() <= self.limit)
    }
}
