//! The built-in tools. They decide nothing about permission: each call says what it would touch, and runs if asked to.

mod edit;
mod read;
mod search;
mod shell;
mod todo;
mod web;
mod workspace;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use qwen_llm::{Part, ToolSpec};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
pub use todo::{Todo, TodoStatus};
use url::Url;
pub use workspace::{EditorFiles, Workspace, create_output_file};

pub const BUILTINS: &[Builtin] = &[
    read::READ,
    edit::WRITE,
    edit::EDIT,
    search::GLOB,
    search::GREP,
    search::LIST,
    shell::RUN,
    web::FETCH,
    todo::WRITE,
];

/// What reading and searching return at most, in bytes, so that paging a saved result never saves another.
pub const PAGE_BYTES: usize = 25_000;

pub struct Builtin {
    pub name: &'static str,
    pub kind: ToolKind,
    pub description: &'static str,
    pub schema: fn() -> Value,
    /// Has no side effect, and reveals no file's content.
    pub prepare: fn(&Arc<Workspace>, Value) -> Result<Prepared, String>,
}

impl Builtin {
    pub fn find(name: &str) -> Option<&'static Self> {
        BUILTINS.iter().find(|builtin| builtin.name == name)
    }

    /// Whether `name` is a tool that reads or searches files. Those page their own output.
    pub fn is_reader(name: &str) -> bool {
        Self::find(name).is_some_and(|builtin| matches!(builtin.kind, ToolKind::Read | ToolKind::Search))
    }

    pub fn spec(&self) -> ToolSpec {
        ToolSpec { name: self.name.into(), description: self.description.into(), schema: (self.schema)() }
    }
}

/// What sort of tool a call is to. It settles how the call is shown, which rules name it, and whether it runs alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToolKind {
    Read,
    Search,
    Edit,
    Execute,
    Fetch,
    Mcp { server: String, tool: String },
    Other,
}

/// What a call would touch. Paths are absolute, with symlinks resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    None,
    /// A file, or a folder and what is under it.
    Read(PathBuf),
    Write(PathBuf),
    Shell {
        command: String,
        directory: PathBuf,
    },
    Fetch(Url),
}

/// A call that awaits permission.
pub struct Prepared {
    pub access: Access,
    /// One line that says what the call is about: a path, a pattern, a command. It is not yet safe to print.
    pub title: String,
    change: Option<Arc<edit::Change>>,
    run: Box<dyn FnOnce(Context) -> BoxFuture<'static, Result<Output, String>> + Send + Sync>,
}

impl Prepared {
    fn new<F>(access: Access, title: &str, run: impl FnOnce(Context) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Output, String>> + Send + 'static,
    {
        let title = qwen_platform::text::summary(title, 200);
        Self { access, title, change: None, run: Box::new(|context| run(context).boxed()) }
    }

    /// The change that a write would make, to show to the person who is asked.
    ///
    /// An error is what the call would fail with. It tells of the file's content, so the model may have it only if
    /// the file may be read.
    pub async fn preview(&self) -> Result<Option<FileChange>, String> {
        match &self.change {
            Some(change) => change.preview().await.map(Some),
            None => Ok(None),
        }
    }

    /// Dropping the future cancels the call, and ends a command's whole process group.
    pub async fn run(self, context: Context) -> Output {
        (self.run)(context).await.unwrap_or_else(|error| Output { is_error: true, ..Output::text(error) })
    }
}

#[derive(Clone)]
pub struct Context {
    /// Gets a command's output as it comes, not yet safe to print.
    pub on_output: Arc<dyn Fn(&str) + Send + Sync>,
    /// Whether searches and listings must leave out the file at this absolute path.
    pub hidden: Arc<dyn Fn(&Path) -> bool + Send + Sync>,
    /// [`PAGE_BYTES`], or less in a small window.
    pub page_bytes: usize,
}

impl Default for Context {
    fn default() -> Self {
        Self { on_output: Arc::new(|_| {}), hidden: Arc::new(|_| false), page_bytes: PAGE_BYTES }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub parts: Vec<Part>,
    pub is_error: bool,
    pub display: Option<Display>,
}

impl Output {
    fn text(text: impl Into<String>) -> Self {
        Self::parts(vec![Part::text(text)])
    }

    fn parts(parts: Vec<Part>) -> Self {
        Self { parts, is_error: false, display: None }
    }
}

/// What a front end can show better than the result's text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Display {
    FileChange(FileChange),
    Todos(Vec<Todo>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileChange {
    pub path: PathBuf,
    /// `None` for a new file.
    pub before: Option<String>,
    pub after: String,
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, String> {
    serde_json::from_value(arguments).map_err(|error| format!("The arguments are not valid: {error}."))
}

/// The schema of a tool's arguments.
pub fn object(required: &[&str], properties: Value) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

fn field(kind: &str, description: &str) -> Value {
    if description.is_empty() { json!({"type": kind}) } else { json!({"type": kind, "description": description}) }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, String> + Send + 'static) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| format!("The tool failed: {error}."))?
}
