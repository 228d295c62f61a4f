//! What the host is told about its surroundings.

use std::path::PathBuf;
use std::time::Duration;

use qwen_platform::Env;
use qwen_platform::http::Http;
use tokio::sync::mpsc;

use crate::{Abilities, Ask};

/// The default keeps nothing on disk and asks nobody.
#[derive(Clone, Default)]
pub struct HostOptions {
    pub http: Http,
    /// For finding the browser and the keychain.
    pub env: Env,
    /// The folders that servers are told of.
    pub roots: Vec<PathBuf>,
    /// Holds logs, the lists of lazy servers, and which protocol each server speaks.
    pub state_dir: Option<PathBuf>,
    pub tokens: Option<TokenStorage>,
    /// Log every message.
    pub debug: bool,
    /// Start no server until it is used, even to list it. For commands that need only one.
    pub on_demand: bool,
    /// A login that the user cancelled or logged out of, in any process, waits for [`Host::login`](crate::Host::login).
    pub heeds_declined_logins: bool,
    /// Cancel a tool call that reports no progress for this long.
    pub tool_idle_timeout: Option<Duration>,
    pub abilities: Abilities,
    /// Where questions go.
    pub delegate: Option<mpsc::Sender<Ask>>,
}

/// Where logins are kept, besides the system's keychain.
#[derive(Clone, Debug)]
pub struct TokenStorage {
    /// The folder of the token files that we share with Qwen Code: `~/.qwen`.
    pub dir: PathBuf,
    /// Holds the key of an encrypted file that we create. It belongs outside `dir`.
    pub key_dir: PathBuf,
    /// Keep nothing in clear.
    pub force_encrypted: bool,
}
