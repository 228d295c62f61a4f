//! What the tools of one conversation share: its folder, what it has read, and its background jobs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use ignore::gitignore::Gitignore;
use qwen_llm::Part;
use qwen_platform::http::Http;
use qwen_platform::{Env, file, lock};
use tokio::task::JoinSet;

use crate::{Context, blocking, read, search};

pub const IGNORE_FILE: &str = ".qwenignore";
const MAX_FILE_BYTES: u64 = 256 << 20;
const KEEP_OUTPUT: Duration = Duration::from_hours(7 * 24);

/// Makes a file in `folder` for a large result or a job's log, and removes those that have grown old.
pub fn create_output_file(folder: &Path, kind: &str) -> io::Result<(PathBuf, File)> {
    let path = folder.join(format!("{kind}-{:012x}.txt", fastrand::u64(..1 << 48)));
    let created = file::append_private(&path)?;
    // The folders of other projects stand beside this one, and those may never be opened again.
    let projects = folder.ancestors().nth(2).map(fs::read_dir).into_iter().flatten().flatten().flatten();
    let folders = projects.filter_map(|project| fs::read_dir(project.path().join(folder.file_name()?)).ok());
    let age = |entry: &fs::DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for old in folders.flatten().flatten().filter(|entry| age(entry) > Some(KEEP_OUTPUT)) {
        fs::remove_file(old.path()).ok();
    }
    Ok((path, created))
}

/// An editor's view of text files, with its unsaved changes. `None` leaves the job to the disk.
pub trait EditorFiles: Send + Sync {
    fn read<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, Option<String>>;
    fn write<'a>(&'a self, path: &'a Path, text: &'a str) -> BoxFuture<'a, Option<Result<(), String>>>;
}

/// Dropping it ends its background jobs.
pub struct Workspace {
    pub(crate) cwd: PathBuf,
    pub(crate) env: Env,
    pub(crate) http: Http,
    pub(crate) jobs_folder: PathBuf,
    pub(crate) jobs: tokio::sync::Mutex<JoinSet<()>>,
    /// Held from reading a file to replacing it, so that two edits at once lose neither.
    pub(crate) writing: tokio::sync::Mutex<()>,
    pub(crate) editor: OnceLock<Arc<dyn EditorFiles>>,
    stamps: Mutex<HashMap<PathBuf, Stamp>>,
}

impl Workspace {
    /// Commands get `shell_env`, so it must hold no model key. `jobs_folder` is made when a job first needs it.
    pub fn new(cwd: PathBuf, mut shell_env: Env, http: Http, jobs_folder: PathBuf) -> Self {
        // Scripts written for Qwen Code look for this.
        shell_env.set("QWEN_CODE", "1");
        Self {
            cwd: file::resolve(&cwd),
            env: shell_env,
            http,
            jobs_folder: file::resolve(&jobs_folder),
            jobs: Default::default(),
            writing: Default::default(),
            editor: OnceLock::new(),
            stamps: Mutex::default(),
        }
    }

    /// From now on, text is read from and written to `editor`. Only the first call counts.
    pub fn use_editor(&self, editor: Arc<dyn EditorFiles>) {
        self.editor.get_or_init(|| editor);
    }

    /// For a new conversation, which has read nothing.
    pub fn forget_reads(&self) {
        lock(&self.stamps).clear();
    }

    /// A file's content or a folder's listing, for a path that the user named. What is shown counts as read.
    pub async fn read_for_mention(self: &Arc<Self>, path: &Path) -> Result<Vec<Part>, String> {
        let path = file::resolve(&self.cwd.join(path));
        if path.is_dir() {
            return Ok(search::list(self.clone(), path, Default::default(), Context::default()).await?.parts);
        }
        read::read(self, &path, &read::Range::default(), 200_000).await
    }

    /// Where a path from the model leads.
    pub(crate) fn resolve(&self, path: &str) -> PathBuf {
        let home = self.env.first(&["HOME", "USERPROFILE"]);
        file::resolve(&self.cwd.join(home.map_or_else(|| path.into(), |home| file::expand_home(path, home.as_ref()))))
    }

    /// `path` as the model should see it: relative if it is in the workspace.
    pub(crate) fn show(&self, path: &Path) -> String {
        let shown = path.strip_prefix(&self.cwd).unwrap_or(path).to_string_lossy();
        if shown.is_empty() { ".".into() } else { shown.into() }
    }

    /// Refuses a resolved path that `.qwenignore` names, or that a link has redirected since permission was given.
    pub(crate) fn admit(&self, path: &Path) -> Result<(), String> {
        if file::resolve(path) != path {
            return Err(format!("{} now leads somewhere else. Call the tool again.", self.show(path)));
        }
        let folders = path.ancestors().skip(1).filter(|_| !path.starts_with(&self.jobs_folder));
        let rules = folders.map(|folder| folder.join(IGNORE_FILE)).filter(|rules| rules.is_file());
        let mut verdicts =
            rules.map(|rules| Gitignore::new(rules).0.matched_path_or_any_parents(path, path.is_dir()).map(drop));
        if verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore()) {
            return Err(format!("{} is excluded by {IGNORE_FILE}.", self.show(path)));
        }
        Ok(())
    }

    /// The bytes of a file, as the editor has them if it is text; `None` if there is no such file.
    pub(crate) async fn load(self: &Arc<Self>, path: &Path) -> Result<Option<Vec<u8>>, String> {
        let (workspace, owned) = (self.clone(), path.to_owned());
        let on_disk = blocking(move || {
            workspace.admit(&owned)?;
            let shown = workspace.show(&owned);
            match file::read_bounded(&owned, MAX_FILE_BYTES) {
                Ok(bytes) => Ok(Some(bytes)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(_) if owned.is_dir() => Err(format!("{shown} is a folder. Use list_directory.")),
                Err(error) => Err(format!("Cannot read {shown}: {error}.")),
            }
        });
        let on_disk = on_disk.await?;
        match self.editor.get() {
            Some(editor) if on_disk.as_deref().is_some_and(|bytes| str::from_utf8(bytes).is_ok()) => {
                Ok(editor.read(path).await.map(String::into_bytes).or(on_disk))
            }
            _ => Ok(on_disk),
        }
    }

    /// Notes that the file holds `bytes`, and that the model knows this part of them. `usize::MAX` is their end.
    pub(crate) fn stamp(&self, path: &Path, bytes: &[u8], seen: Range<usize>) {
        let (digest, mut stamps) = (digest(bytes), lock(&self.stamps));
        let stamp = stamps.entry(path.to_owned()).or_default();
        if std::mem::replace(&mut stamp.digest, digest) != digest {
            stamp.seen.clear();
        }
        stamp.seen.insert(stamp.seen.partition_point(|earlier| earlier.start < seen.start), seen);
    }

    /// What the model knows of a file that now holds `bytes`.
    pub(crate) fn knowledge(&self, path: &Path, bytes: &[u8]) -> Knowledge {
        let reach = |end: usize, part: &Range<usize>| if part.start <= end { end.max(part.end) } else { end };
        let digest = digest(bytes);
        match lock(&self.stamps).get(path) {
            None => Knowledge::None,
            Some(stamp) if stamp.digest != digest => Knowledge::Stale,
            Some(stamp) if stamp.seen.iter().fold(0, reach) == usize::MAX => Knowledge::Whole,
            Some(_) => Knowledge::Part,
        }
    }
}

#[derive(Default)]
struct Stamp {
    digest: u64,
    /// In the order of their starts.
    seen: Vec<Range<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Knowledge {
    None,
    Stale,
    Part,
    Whole,
}

fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}
