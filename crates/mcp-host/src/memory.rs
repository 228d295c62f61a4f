//! What is remembered of a server from one run to the next. Losing it costs only time.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};

use qwen_platform::file::{self, Visibility};
use qwen_platform::text::Secrets;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Launch, Prompt, Resource, ServerEntry, Transport, lock};

const VERSION: u32 = 1;

pub struct Memory {
    /// Without its extension.
    path: Option<PathBuf>,
    /// Tells what was learnt of this entry from what was learnt of an earlier one.
    entry_hash: String,
    facts: OnceLock<Mutex<Facts>>,
    /// A server may repeat these in its lists. They are masked in the file, and put back as it is read.
    secrets: Secrets,
}

/// Only what differs from the first guess, so that most servers need no file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub is_modern: Option<bool>,
    pub transport: Option<Transport>,
    /// Scopes that a call lacked when nobody was there to log in.
    pub wanted_scopes: Vec<String>,
}

/// The lists of a lazy server.
#[derive(Serialize, Deserialize)]
pub struct Lists {
    pub instructions: Option<String>,
    pub tools: Vec<Box<RawValue>>,
    pub prompts: Vec<Prompt>,
    pub resources: Vec<Resource>,
    pub templates: Vec<Resource>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    entry: String,
    value: T,
}

/// `entry` without what can change while its server keeps running.
pub fn essence(entry: &ServerEntry) -> ServerEntry {
    ServerEntry {
        timeout: None,
        trust: false,
        description: None,
        include_tools: None,
        exclude_tools: Vec::new(),
        always_load_tools: false,
        ..entry.clone()
    }
}

impl Memory {
    pub fn new(state_dir: Option<&Path>, name: &str, launch: &Launch) -> Self {
        let entry = &launch.entry;
        let place = entry.address().map_or(launch.cwd.to_string_lossy(), Into::into);
        Self {
            path: state_dir.map(|dir| dir.join("servers").join(crate::file_name(name, place))),
            entry_hash: crate::short_hash(serde_json::to_vec(&essence(entry)).unwrap_or_default()),
            facts: OnceLock::new(),
            secrets: launch.all_secrets(),
        }
    }

    pub fn facts(&self) -> MutexGuard<'_, Facts> {
        lock(self.facts.get_or_init(|| Mutex::new(self.load("json").unwrap_or_default())))
    }

    pub fn learn(&self, change: impl FnOnce(&mut Facts)) {
        let mut facts = self.facts();
        let before = facts.clone();
        change(&mut facts);
        if *facts != before {
            self.save("json", &*facts);
        }
    }

    pub fn lists(&self) -> Option<Lists> {
        self.load("lists.json")
    }

    pub fn save_lists(&self, lists: &Lists) {
        self.save("lists.json", lists);
    }

    fn load<T: serde::de::DeserializeOwned>(&self, extension: &str) -> Option<T> {
        let bytes = file::read_bounded(&self.path.as_ref()?.with_extension(extension), 256 << 20).ok()?;
        let stored: Stored<T> = serde_json::from_str(&self.secrets.unmask(str::from_utf8(&bytes).ok()?)).ok()?;
        (stored.version == VERSION && stored.entry == self.entry_hash).then_some(stored.value)
    }

    fn save(&self, extension: &str, value: &impl Serialize) {
        let stored = Stored { version: VERSION, entry: self.entry_hash.clone(), value };
        if let (Some(path), Ok(text)) = (&self.path, serde_json::to_string(&stored))
            && let masked = self.secrets.mask(&text)
            && self.secrets.unmask(&masked) == text
        {
            file::write_atomic(&path.with_extension(extension), masked.as_bytes(), Visibility::Owner).ok();
        }
    }
}
