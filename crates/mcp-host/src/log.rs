//! A server's log: its stderr, its log messages and what befell it. Bounded, and with secrets masked.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use qwen_platform::file;
use qwen_platform::text::{self, Secrets};

use crate::{Failure, ServerConfig, lock};

/// A full file becomes the previous one, so a server's log holds at most twice this.
const MAX_FILE: u64 = 1 << 20;
const MAX_LINE: usize = 4 << 10;
/// A shorter one may be a word, as on a test server, and results must keep their words.
pub const SHORTEST_TOKEN: usize = 12;

pub struct Log {
    path: Option<PathBuf>,
    secrets: Mutex<Secrets>,
    /// Those that the host itself obtained, which no result may repeat.
    tokens: Mutex<Secrets>,
}

/// Every process that runs this entry writes to the same file.
pub fn path(state_dir: &Path, config: &ServerConfig) -> PathBuf {
    let name = crate::file_name(&config.name, config.file.as_deref().unwrap_or(Path::new("")).to_string_lossy());
    state_dir.join("logs").join(name + ".log")
}

pub fn read(path: &Path) -> String {
    let bytes = [previous(path), path.to_owned()].map(|path| fs::read(path).unwrap_or_default()).concat();
    text::decode(&bytes).into_owned()
}

fn previous(path: &Path) -> PathBuf {
    path.with_extension("log.1")
}

impl Log {
    pub fn new(path: Option<PathBuf>, secrets: Secrets) -> Self {
        Self { path, secrets: Mutex::new(secrets), tokens: Mutex::default() }
    }

    pub fn hide(&self, add: impl FnOnce(&mut Secrets)) {
        add(&mut lock(&self.secrets));
    }

    /// Hides `token` in all that the server says, so that a result that repeats it reaches no model or file.
    pub fn hide_token(&self, token: &str, stand_in: &str) {
        lock(&self.secrets).add(token, stand_in);
        if token.len() >= SHORTEST_TOKEN {
            lock(&self.tokens).add(token, stand_in);
        }
    }

    pub fn mask_tokens<'a>(&self, text: &'a str) -> std::borrow::Cow<'a, str> {
        lock(&self.tokens).mask(text)
    }

    pub fn mask(&self, text: &str) -> String {
        lock(&self.secrets).mask(text).into_owned()
    }

    /// The start of foreign text, on one line. Masking comes first, or a secret could be cut in two and missed.
    pub fn excerpt(&self, text: &str) -> String {
        text::summary(&self.mask(&text[..text.floor_char_boundary(4 * MAX_LINE)]), 200)
    }

    pub fn mask_failure(&self, failure: Failure) -> Failure {
        Failure { reason: self.mask(&failure.reason), hint: failure.hint.map(|hint| self.mask(&hint)), ..failure }
    }

    pub fn event(&self, text: &str) {
        self.write("event", text);
    }

    /// A log that cannot be written is no reason to fail a call, so errors are ignored.
    pub fn write(&self, kind: &str, text: &str) {
        let Some(path) = &self.path else { return };
        let now = jiff::Timestamp::now();
        let lead = format!("{now:.3} {kind:<6} ");
        let mut lines = String::new();
        for line in self.mask(&text[..text.floor_char_boundary(128 << 10)]).lines().filter(|line| !line.is_empty()) {
            let shown = &line[..line.floor_char_boundary(MAX_LINE)];
            lines.extend([lead.as_str(), shown, if shown.len() < line.len() { "…\n" } else { "\n" }]);
        }
        let open = || fs::OpenOptions::new().append(true).open(path).or_else(|_| file::append_private(path));
        if let Ok(mut file) = open()
            && file.write_all(lines.as_bytes()).is_ok()
            && file.metadata().is_ok_and(|metadata| metadata.len() > MAX_FILE)
        {
            fs::rename(path, previous(path)).ok();
        }
    }
}
