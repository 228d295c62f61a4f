//! What was sent from the composer in this project. Nothing that is typed into a dialog comes here.

use std::io::{self, Write};
use std::path::PathBuf;

use qwen_core::settings::Settings;
use qwen_platform::file::{self, Visibility};
use qwen_platform::text::{Secrets, decode};
use serde_json::{Value, json};

const VERSION: u64 = 1;
/// A larger file loses its older half.
const MAX_FILE: u64 = 2 << 20;
/// A longer prompt is remembered only until the exit.
const MAX_ENTRY: usize = 32 << 10;

pub struct History {
    path: PathBuf,
    project: String,
    saves: bool,
    /// Oldest first, and read when first needed.
    entries: Option<Vec<String>>,
}

impl History {
    pub fn new(settings: &Settings, saves: bool) -> Self {
        let project = settings.paths.project.to_string_lossy().into();
        Self { path: settings.paths.state.join("prompt-history.jsonl"), project, saves, entries: None }
    }

    pub fn entries(&mut self) -> &mut Vec<String> {
        self.entries.get_or_insert_with(|| {
            let bytes = file::read_bounded(&self.path, 2 * MAX_FILE).unwrap_or_default();
            let text = decode(&bytes);
            let records = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let ours = records.filter(|record| record["version"] == VERSION && record["project"] == self.project);
            let mut entries: Vec<_> = ours.filter_map(|record| record["text"].as_str().map(String::from)).collect();
            entries.dedup();
            entries
        })
    }

    /// With no `secrets` to mask, it is remembered only until the exit.
    pub fn add(&mut self, text: &str, secrets: Option<&Secrets>) {
        // A history that cannot be saved is no reason to hold up the prompt.
        let is_saved =
            self.saves && text.len() <= MAX_ENTRY && secrets.is_some_and(|secrets| self.save(text, secrets).is_ok());
        if (!is_saved || self.entries.is_some()) && self.entries().last().is_none_or(|last| last != text) {
            self.entries().push(text.into());
        }
    }

    fn save(&self, text: &str, secrets: &Secrets) -> io::Result<()> {
        let record = json!({"version": VERSION, "project": self.project, "text": secrets.mask(text)});
        let _lock = file::lock(&self.path.with_extension("lock"))?;
        let mut log = file::append_private(&self.path)?;
        log.write_all(format!("{record}\n").as_bytes())?;
        if log.metadata()?.len() > MAX_FILE {
            let bytes = std::fs::read(&self.path)?;
            let newer = bytes[bytes.len().saturating_sub(MAX_FILE as usize / 2)..].splitn(2, |&byte| byte == b'\n');
            file::write_atomic(&self.path, newer.last().unwrap_or_default(), Visibility::Secret)?;
        }
        Ok(())
    }
}
