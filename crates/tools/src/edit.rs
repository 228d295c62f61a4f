//! `write_file` and `edit`.

use std::path::PathBuf;
use std::sync::Arc;

use qwen_platform::file::{Visibility, write_atomic};
use qwen_platform::text::count;
use serde::Deserialize;
use serde_json::json;

use crate::workspace::Knowledge;
use crate::{
    Access, Builtin, Display, FileChange, Output, Prepared, ToolKind, Workspace, blocking, field, object, parse, read,
};

const BOM: char = '\u{feff}';
const MAX_RESULT_BYTES: usize = 256 << 20;

pub const WRITE: Builtin = Builtin {
    name: "write_file",
    kind: ToolKind::Edit,
    description: "Create a file, with its folders, or replace one that you have read. For part of a file, use edit.",
    schema: || {
        object(&["file_path", "content"], json!({"file_path": field("string", ""), "content": field("string", "")}))
    },
    prepare: |workspace, arguments| {
        #[derive(Deserialize)]
        struct Arguments {
            file_path: String,
            content: String,
        }
        let Arguments { file_path, content } = parse(arguments)?;
        Ok(prepare(workspace, &file_path, Kind::Whole(content)))
    },
};

pub const EDIT: Builtin = Builtin {
    name: "edit",
    kind: ToolKind::Edit,
    description: "Replace text in a file. old_string must match exactly, indentation included, and only once.",
    schema: || {
        let properties = json!({
            "file_path": field("string", ""),
            "old_string": field("string", ""),
            "new_string": field("string", ""),
            "replace_all": field("boolean", "Replace every match"),
        });
        object(&["file_path", "old_string", "new_string"], properties)
    },
    prepare: |workspace, arguments| {
        #[derive(Deserialize)]
        struct Arguments {
            file_path: String,
            old_string: String,
            new_string: String,
            replace_all: Option<bool>,
        }
        let Arguments { file_path, old_string: old, new_string: new, replace_all } = parse(arguments)?;
        if old == new {
            return Err("old_string and new_string are the same, so there is nothing to change.".into());
        }
        Ok(prepare(workspace, &file_path, Kind::Replace { old, new, all: replace_all.unwrap_or(false) }))
    },
};

pub struct Change {
    workspace: Arc<Workspace>,
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    Whole(String),
    Replace { old: String, new: String, all: bool },
}

fn prepare(workspace: &Arc<Workspace>, path: &str, kind: Kind) -> Prepared {
    let path = workspace.resolve(path);
    let change = Arc::new(Change { workspace: workspace.clone(), path: path.clone(), kind });
    let title = workspace.show(&path);
    Prepared { change: Some(change.clone()), ..Prepared::new(Access::Write(path), &title, |_| change.apply()) }
}

impl Change {
    pub async fn preview(&self) -> Result<FileChange, String> {
        Ok(self.plan().await?.0)
    }

    /// The change, and a word on it for the model.
    async fn plan(&self) -> Result<(FileChange, String), String> {
        let (path, shown) = (self.path.clone(), self.workspace.show(&self.path));
        let Some(bytes) = self.workspace.load(&path).await? else {
            let after = match &self.kind {
                Kind::Whole(content) => content.clone(),
                Kind::Replace { old, new, .. } if old.is_empty() => new.clone(),
                Kind::Replace { .. } => {
                    return Err(format!("There is no file at {shown}. To create it, use write_file."));
                }
            };
            return Ok((FileChange { path, before: None, after }, format!("Created {shown}.")));
        };
        if path.metadata().is_ok_and(|metadata| metadata.permissions().readonly()) {
            return Err(format!("{shown} is read-only, and was not changed."));
        }
        let before =
            String::from_utf8(bytes).ok().filter(|text| !read::is_binary(text.as_bytes())).ok_or_else(|| {
                format!(
                    "{shown} is not UTF-8 text, and writing would damage it. Convert it first, or use a shell command."
                )
            })?;
        let (after, summary) = match (&self.kind, self.workspace.knowledge(&path, before.as_bytes())) {
            (_, Knowledge::Stale) => {
                return Err(format!("{shown} has changed since you read it. Read it again first."));
            }
            (Kind::Whole(_), Knowledge::None) if !before.is_empty() => {
                return Err(format!("{shown} exists and you have not read it. Read it before you replace it."));
            }
            (Kind::Whole(_), Knowledge::Part) if !before.is_empty() => {
                return Err(format!(
                    "You have read only part of {shown}, and the rest would be lost. Use edit, or read all of it first."
                ));
            }
            (Kind::Whole(content), _) => {
                let mark = if before.starts_with(BOM) && !content.starts_with(BOM) { "\u{feff}" } else { "" };
                (format!("{mark}{}", with_line_ends_of(&before, content)), format!("Wrote {shown}."))
            }
            (Kind::Replace { old, new, all }, _) => {
                let (after, places) =
                    replace(&before, old, new, *all).map_err(|cause| format!("{shown} was not changed: {cause}"))?;
                (after, format!("Edited {shown} in {}.", count(places, "place")))
            }
        };
        Ok((FileChange { path, before: Some(before), after }, summary))
    }

    async fn apply(self: Arc<Self>) -> Result<Output, String> {
        let _writing = self.workspace.writing.lock().await;
        let (change, summary) = self.plan().await?;
        let workspace = self.workspace.clone();
        // An edit to a file that was not read whole must not clear the way for replacing all of it.
        let before = change.before.as_ref().filter(|before| !before.is_empty());
        let known = before.map_or(Knowledge::Whole, |before| workspace.knowledge(&change.path, before.as_bytes()));
        let by_editor = match workspace.editor.get() {
            Some(editor) => editor.write(&change.path, &change.after).await,
            None => None,
        };
        blocking(move || {
            let FileChange { path, after, .. } = &change;
            let to_disk = || write_atomic(path, after.as_bytes(), Visibility::Usual).map_err(|error| error.to_string());
            by_editor
                .unwrap_or_else(to_disk)
                .map_err(|error| format!("Cannot write {}: {error}.", workspace.show(path)))?;
            if known != Knowledge::None {
                workspace.stamp(path, after.as_bytes(), 0..if known == Knowledge::Whole { usize::MAX } else { 0 });
            }
            Ok(Output { display: Some(Display::FileChange(change)), ..Output::text(summary) })
        })
        .await
    }
}

/// `text` with CRLF if most lines of `file` end so.
fn with_line_ends_of(file: &str, text: &str) -> String {
    let is_crlf = file.matches("\r\n").count() * 2 > file.matches('\n').count();
    if is_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text.into() }
}

/// Matches whatever the line ends, and leaves those outside the matches as they are.
fn replace(file: &str, old: &str, new: &str, all: bool) -> Result<(String, usize), String> {
    if old.is_empty() && !file.is_empty() {
        return Err("old_string is empty, which only creates a file. Give the text to replace.".into());
    }
    let (plain, old) = (file.replace("\r\n", "\n"), old.replace("\r\n", "\n"));
    let starts: Vec<_> = plain.match_indices(&old).map(|(start, _)| start).collect();
    let overlaps = |start: usize| plain[plain.ceil_char_boundary(start + 1)..].contains(&old) && !old.is_empty();
    match starts[..] {
        [] => return Err(not_found(&plain, &old)),
        [first, ..] if !all && overlaps(first) => {
            let times = starts.len().max(2);
            return Err(format!("old_string matches {times} times. Add lines around it, or set replace_all."));
        }
        _ if starts.len().saturating_mul(new.len()) > MAX_RESULT_BYTES => {
            return Err("the result would be larger than the limit of 256 MiB.".into());
        }
        _ => {}
    }
    let returns: Vec<_> = file.match_indices("\r\n").enumerate().map(|(earlier, (at, _))| at - earlier).collect();
    let in_file = |at: usize| at + returns.partition_point(|&dropped| dropped < at);
    let (new, mut after, mut copied) = (with_line_ends_of(file, new), String::with_capacity(file.len()), 0);
    for &start in &starts {
        after.extend([&file[copied..in_file(start)], &new]);
        copied = in_file(start + old.len());
    }
    Ok((after + &file[copied..], starts.len()))
}

fn not_found(file: &str, old: &str) -> String {
    let first = old.lines().map(str::trim).find(|line| !line.is_empty());
    let hint = match file.lines().position(|line| Some(line.trim()) == first) {
        Some(index) => format!(" Its first line is at line {}, but spacing or a later line differs.", index + 1),
        None => String::new(),
    };
    format!("old_string was not found.{hint} Read the file and copy the text exactly.")
}
