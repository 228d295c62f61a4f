//! What outlives a server's connections.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use crate::busy::Busy;
use crate::listing::Kind;
use crate::log::{self, Log};
use crate::memory::Memory;
use crate::{Answer, Ask, Failure, HostOptions, Launch, Question, ServerConfig, lock};

/// What all servers of a host have in common.
pub struct Shared {
    pub options: HostOptions,
    /// Logins take turns, since there is one person and one callback port.
    pub login_turn: tokio::sync::Mutex<()>,
    /// Cancellations and other last words that are still being sent.
    pub farewells: Busy,
    /// Token refreshes, which lose the login if they are cut short.
    pub refreshes: Busy,
    /// Each token that the host has obtained, also for servers that are gone.
    pub tokens: Mutex<BTreeSet<String>>,
}

pub struct Context {
    pub name: String,
    pub launch: Launch,
    pub shared: Arc<Shared>,
    pub log: Log,
    pub memory: Memory,
    /// Stops the server's timeouts while we wait for a person, a model or credentials.
    pub paused: Busy,
    /// Processes of this server that have not ended yet.
    pub processes: Busy,
    pub changes: watch::Sender<Changes>,
    /// When the server was first told the roots, since it last started.
    pub roots_given: Mutex<Option<Instant>>,
    warnings: Mutex<Vec<String>>,
}

/// Announcements that a list has changed.
#[derive(Default)]
pub struct Changes {
    pub stale: Vec<Kind>,
    pub announced: u64,
    /// How many of the announcements the catalog reflects.
    pub applied: u64,
}

impl Context {
    pub fn new(config: &ServerConfig, launch: Launch, shared: Arc<Shared>, processes: Busy) -> Self {
        let state_dir = shared.options.state_dir.as_deref();
        Self {
            name: config.name.clone(),
            log: Log::new(state_dir.map(|dir| log::path(dir, config)), launch.all_secrets()),
            memory: Memory::new(state_dir.filter(|_| launch.in_process.is_none()), &config.name, &launch),
            launch,
            shared,
            paused: Busy::default(),
            processes,
            changes: watch::Sender::default(),
            roots_given: Mutex::default(),
            warnings: Mutex::default(),
        }
    }

    pub fn options(&self) -> &HostOptions {
        &self.shared.options
    }

    pub fn hide_token(&self, token: &str, stand_in: &str) {
        self.log.hide_token(token, stand_in);
        lock(&self.shared.tokens).insert(token.into());
    }

    pub fn warn(&self, warning: &str) {
        const MAX_WARNINGS: usize = 20;
        let warning = self.log.mask(warning);
        let mut warnings = lock(&self.warnings);
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
            self.log.event(&warning);
            warnings.push(warning);
        }
    }

    pub fn warnings(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        lock(&self.warnings)
    }

    pub fn mark_stale(&self, kinds: &[Kind]) {
        self.changes.send_modify(|changes| {
            changes.stale.retain(|kind| !kinds.contains(kind));
            changes.stale.extend(kinds);
            changes.announced += 1;
        });
    }

    /// Releases those who wait for changes to be applied, when the connection is gone.
    pub fn drop_changes(&self) {
        self.changes.send_modify(|changes| (changes.stale, changes.applied) = (Vec::new(), changes.announced));
    }

    pub async fn ask(&self, question: Question) -> Answer {
        let Some(delegate) = &self.options().delegate else { return Answer::Decline };
        let _paused = self.paused.enter();
        let (reply, answer) = oneshot::channel();
        delegate.send(Ask { server: self.name.clone(), question, reply }).await.ok();
        answer.await.unwrap_or(Answer::Decline)
    }

    /// `failure` with the advice to log in.
    pub fn advise_login(&self, failure: Failure) -> Failure {
        let name = shlex::try_quote(&self.name).unwrap_or_default();
        let otherwise = failure.hint.as_ref().map(|hint| format!(", or {hint}")).unwrap_or_default();
        failure.hint(format!("run `qwen mcp login {name}`{otherwise}"))
    }
}
