//! What the host is told about a server.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use qwen_platform::Env;
use qwen_platform::text::Secrets;
use serde_json::Value;
use tokio::sync::{Mutex, mpsc};

use crate::ServerEntry;

/// One server, whether or not it may start. A server restarts when its config stops being equal.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerConfig {
    pub name: String,
    /// The scope that the entry came from, such as `user`.
    pub source: String,
    pub file: Option<PathBuf>,
    /// The command line or URL as typed, with no variable expanded.
    pub target: String,
    pub launch: Result<Launch, Blocked>,
}

impl ServerConfig {
    /// A server that the program itself supplies, with no settings file behind it.
    pub fn new(name: impl Into<String>, source: impl Into<String>, launch: Launch) -> Self {
        let target = launch.entry.target();
        Self { name: name.into(), source: source.into(), file: None, target, launch: Ok(launch) }
    }

    /// The entry of a server that may start.
    pub fn entry(&self) -> Option<&ServerEntry> {
        self.launch.as_ref().ok().map(|launch| &launch.entry)
    }
}

/// All that it takes to start a server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    pub entry: ServerEntry,
    /// What the server and its helper commands inherit. The entry's own `env` goes on top.
    pub env: Env,
    /// The folder to start in, with the entry's `cwd` already applied.
    pub cwd: PathBuf,
    /// Values to mask in logs and errors. The host adds header values and tokens.
    pub secrets: Secrets,
    /// Always shown in the server's status: unset variables, misspelt keys.
    pub notes: Vec<String>,
    /// Names left out of `env`, shown when the server fails.
    pub withheld: Vec<String>,
    /// Stands in for the entry's command or URL.
    pub in_process: Option<InProcess>,
}

impl Launch {
    pub fn new(entry: ServerEntry, env: Env, cwd: PathBuf) -> Self {
        Self { entry, env, cwd, ..Self::default() }
    }

    pub(crate) fn full_env(&self) -> Env {
        let mut env = self.env.clone();
        self.entry.env.iter().for_each(|(name, value)| env.set(name, value));
        env
    }

    /// [`Self::secrets`], and the secrets that the entry spells out.
    pub(crate) fn all_secrets(&self) -> Secrets {
        let mut secrets = self.secrets.clone();
        let named = self.entry.env.iter().filter(|(name, _)| qwen_platform::text::looks_secret(name));
        named.for_each(|(name, value)| secrets.add(value, &format!("${{{name}}}")));
        header_secrets(&self.entry.headers).for_each(|(secret, stand_in)| secrets.add(secret, &stand_in));
        if let Some(secret) = &self.entry.oauth.client_secret {
            secrets.add(secret, "[client secret]");
        }
        secrets
    }
}

/// Each header's secret, and its stand-in.
pub(crate) fn header_secrets(headers: &BTreeMap<String, String>) -> impl Iterator<Item = (&str, String)> {
    const PLAIN: [&str; 3] = ["accept", "content-type", "user-agent"];
    let secret = headers.iter().filter(|(name, _)| !PLAIN.contains(&&*name.to_ascii_lowercase()));
    // A server that echoes `Bearer abc` often leaves the scheme out.
    secret.map(|(name, value)| (value.split_once(' ').map_or(value.as_str(), |(_, rest)| rest), format!("[{name}]")))
}

/// Why a server is listed but never started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocked {
    pub kind: BlockedKind,
    /// The cause and the next step, in one line.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockedKind {
    Disabled,
    PendingApproval,
    Rejected,
    Untrusted,
    Invalid,
}

/// A server inside this program, or relayed by it, reached through two channels of JSON-RPC messages.
#[derive(Clone)]
pub struct InProcess {
    pub(crate) to_server: mpsc::Sender<Value>,
    pub(crate) from_server: Arc<Mutex<mpsc::Receiver<Value>>>,
}

impl InProcess {
    pub fn new(to_server: mpsc::Sender<Value>, from_server: mpsc::Receiver<Value>) -> Self {
        Self { to_server, from_server: Arc::new(Mutex::new(from_server)) }
    }
}

impl From<InProcess> for Launch {
    fn from(channels: InProcess) -> Self {
        let entry = ServerEntry { kind: Some(crate::Transport::InProcess), ..ServerEntry::default() };
        Self { entry, in_process: Some(channels), ..Self::default() }
    }
}

impl PartialEq for InProcess {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.from_server, &other.from_server)
    }
}

impl fmt::Debug for InProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("InProcess")
    }
}
