//! Saved conversations: one append-only file of JSON lines each.
//!
//! The first line is a [`Record::Header`]. Each later line adds a message or replaces them all.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use qwen_llm::{Message, Part};
use qwen_platform::file;
use qwen_platform::text::{self, Secrets};
use qwen_settings::{Paths, STAND_IN_START, json_spelling, stand_in};
use serde::{Deserialize, Serialize};

use crate::prompt::note_of;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record<'a> {
    Header {
        format: u32,
    },
    Message(Cow<'a, Message>),
    /// The conversation after a compaction or a fork.
    Replace(Cow<'a, [Message]>),
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("there is no saved conversation `{0}` for this folder\nhint: `qwen --resume` lists them")]
    Unknown(String),
    #[error("`{0}` cannot be a session id\nhint: use a UUID, or up to 128 letters, digits, - and _")]
    BadId(String),
    #[error("the session id `{0}` is taken\nhint: go on with it by --resume {0}")]
    Taken(String),
    #[error("the conversation `{0}` is open in another qwen\nhint: close that one, or add --fork-session")]
    InUse(String),
    #[error("the conversation `{0}` was saved by a newer qwen-rs, in format {1}\nhint: upgrade to open it")]
    Newer(String, u32),
    #[error("{}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

/// A saved conversation, for a list.
#[derive(Clone, Debug)]
pub struct Saved {
    pub id: String,
    pub updated: SystemTime,
    path: PathBuf,
}

impl Saved {
    /// The conversations of the working folder, the latest first.
    pub fn list(paths: &Paths) -> Vec<Self> {
        let entries = fs::read_dir(folder(paths).join("conversations")).into_iter().flatten().flatten();
        let saved = entries.filter_map(|entry| {
            let id = entry.file_name().to_str()?.strip_suffix(".jsonl")?.to_owned();
            Some(Self { id, updated: entry.metadata().ok()?.modified().ok()?, path: entry.path() })
        });
        let mut saved: Vec<_> = saved.collect();
        saved.sort_by_key(|saved| std::cmp::Reverse(saved.updated));
        saved
    }

    /// The start of its first prompt, or else of what it opens with, such as the user's own command.
    pub fn title(&self) -> String {
        const LINES_SEARCHED: usize = 20;
        let lines =
            File::open(&self.path).into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        let messages = lines.take(LINES_SEARCHED).flat_map(|line| match serde_json::from_str(&line) {
            Ok(Record::Message(message)) => vec![message.into_owned()],
            Ok(Record::Replace(messages)) => messages.into_owned(),
            _ => Vec::new(),
        });
        let mut opening = None;
        for message in messages {
            let Message::User { parts } = message else { continue };
            let said = parts.iter().find_map(Part::as_text).unwrap_or_default();
            let Some(note) = note_of(said) else { return text::summary(said, 100) };
            opening.get_or_insert_with(|| text::summary(note, 100));
        }
        opening.unwrap_or_default()
    }
}

/// The working folder's own place among our files.
fn folder(paths: &Paths) -> PathBuf {
    // The hash in this name keeps apart folders whose paths differ only in punctuation or in other scripts.
    paths.state.join("projects").join(&*qwen_llm::wire_name(&format!("in{}", paths.cwd.display())))
}

pub fn scratch_folder(paths: &Paths) -> PathBuf {
    folder(paths).join("output")
}

pub struct Log {
    id: String,
    path: PathBuf,
    /// Opened by the first write, so that a run with no prompt leaves nothing.
    file: Option<File>,
    /// What the disk has not taken yet. It is offered again with each later record.
    unwritten: Vec<u8>,
    /// Each secret and its stand-in, both as they are spelt in JSON.
    secrets: Secrets,
}

impl Log {
    pub fn create(paths: &Paths, id: &str, secrets: Vec<(String, String)>) -> Result<Self, StoreError> {
        let mut log = Self::new(paths, id, secrets)?;
        if log.path.exists() {
            return Err(StoreError::Taken(id.into()));
        }
        log.queue(&Record::Header { format: FORMAT });
        Ok(log)
    }

    /// Reads a conversation, and counts its damaged lines. With `lock`, the log can be appended to.
    pub fn open(
        paths: &Paths,
        id: &str,
        secrets: Vec<(String, String)>,
        lock: bool,
    ) -> Result<(Self, Vec<Message>, usize), StoreError> {
        let mut log = Self::new(paths, id, secrets)?;
        if !log.path.exists() {
            return Err(StoreError::Unknown(id.into()));
        }
        let failed = |cause| StoreError::Io(log.path.clone(), cause);
        if lock {
            let in_use = |cause: io::Error| {
                if cause.kind() == io::ErrorKind::WouldBlock {
                    StoreError::InUse(log.id.clone())
                } else {
                    failed(cause)
                }
            };
            log.file = Some(open_locked(&log.path).map_err(in_use)?);
        }
        let bytes = fs::read(&log.path).map_err(failed)?;
        let content = text::decode(&bytes);
        // Secrets that are still at hand come back, so that the model sees what it saw before.
        let content = log.secrets.unmask(&content);
        let (mut messages, mut damaged) = (Vec::new(), 0);
        for line in content.lines().filter(|line| !line.is_empty()) {
            match serde_json::from_str(line) {
                Ok(Record::Header { format: FORMAT }) => {}
                Ok(Record::Header { format }) => return Err(StoreError::Newer(id.into(), format)),
                Ok(Record::Message(message)) => messages.push(message.into_owned()),
                Ok(Record::Replace(all)) => messages = all.into_owned(),
                // A line that a kill cut short never was a finished message.
                Err(error) if error.is_eof() => {}
                Err(_) => damaged += 1,
            }
        }
        if !content.is_empty() && !content.ends_with('\n') {
            log.unwritten.push(b'\n');
        }
        Ok((log, messages, damaged))
    }

    fn new(paths: &Paths, id: &str, secrets: Vec<(String, String)>) -> Result<Self, StoreError> {
        if !(1..=128).contains(&id.len()) || !id.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(StoreError::BadId(id.into()));
        }
        let path = folder(paths).join(format!("conversations/{id}.jsonl"));
        let mut log = Self { id: id.into(), path, file: None, unwritten: Vec::new(), secrets: Secrets::default() };
        log.hide(secrets);
        Ok(log)
    }

    /// Keeps these secrets, given by name, out of what is written from now on.
    pub fn hide(&mut self, secrets: Vec<(String, String)>) {
        for (name, secret) in secrets {
            self.secrets.add(&json_spelling(&secret), &json_spelling(&stand_in(&name)));
        }
    }

    pub fn append(&mut self, record: &Record) -> Result<(), StoreError> {
        self.queue(record);
        self.flush().map_err(|cause| StoreError::Io(self.path.clone(), cause))
    }

    fn queue(&mut self, record: &Record) {
        // Text that only looks like a stand-in is spelt another way, or resuming would turn it into the secret.
        let line = serde_json::to_string(record).unwrap_or_default().replace(STAND_IN_START, r"\u2039secret: ");
        self.unwritten.extend_from_slice(self.secrets.mask(&line).as_bytes());
        self.unwritten.push(b'\n');
    }

    fn flush(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(open_locked(&self.path)?),
        };
        while !self.unwritten.is_empty() {
            match file.write(&self.unwritten)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => drop(self.unwritten.drain(..written)),
            }
        }
        Ok(())
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if self.file.is_some() {
            self.flush().ok();
        }
    }
}

fn open_locked(path: &Path) -> io::Result<File> {
    let file = file::append_private(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
