//! The credentials of a remote server: fixed headers, headers from a command, and OAuth tokens.

mod callback;
mod challenge;
mod command;
mod discovery;
mod encrypted;
mod keychain;
mod login;
mod store;
mod token;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use url::Url;

pub use self::challenge::Challenge;
pub use self::store::secrets_in_clear;
use self::store::{Record, Revision, Store};
use crate::context::Context;
use crate::error::Fault;
use crate::{Failure, Grant, lock};

pub struct Auth {
    context: Arc<Context>,
    url: Url,
    store: Arc<Store>,
    current: Mutex<Arc<Credentials>>,
    /// That of the store when it was last read.
    revision: Mutex<Revision>,
    /// Held while the credentials are renewed, so that concurrent requests share one renewal.
    renewal: tokio::sync::Mutex<()>,
    last_serial: AtomicU64,
    /// The serial of the credentials that the last login brought.
    login_serial: AtomicU64,
    /// It sends no token, so as to draw the server's challenge.
    is_anonymous: bool,
}

#[derive(Default)]
pub struct Credentials {
    pub headers: HeaderMap,
    /// Tells whether a refusal was of these credentials or of earlier ones.
    pub serial: u64,
    /// The headers of the entry and of its command.
    plain_headers: HeaderMap,
    record: Option<Record>,
    /// In milliseconds since the epoch.
    refresh_at: Option<i64>,
}

impl Credentials {
    pub fn access_token(&self) -> Option<&str> {
        self.record.as_ref().map(|record| record.token.access_token.as_str())
    }

    fn is_due(&self) -> bool {
        self.refresh_at.is_some_and(|at| at <= now())
    }
}

impl Auth {
    pub fn new(context: Arc<Context>, url: Url) -> Self {
        Self {
            store: Arc::new(Store::new(&context, &url)),
            context,
            url,
            current: Mutex::default(),
            revision: Mutex::default(),
            renewal: Default::default(),
            last_serial: AtomicU64::new(0),
            login_serial: AtomicU64::new(0),
            is_anonymous: false,
        }
    }

    pub fn current(&self) -> Arc<Credentials> {
        lock(&self.current).clone()
    }

    fn install(&self, plain_headers: HeaderMap, record: Option<Record>, refresh_at: Option<i64>) -> Arc<Credentials> {
        let mut headers = plain_headers.clone();
        if let Some(record) = &record {
            self.hide(record);
            if let Ok(mut bearer) = HeaderValue::try_from(format!("Bearer {}", record.token.access_token)) {
                bearer.set_sensitive(true);
                headers.insert(AUTHORIZATION, bearer);
            }
        }
        let serial = self.last_serial.fetch_add(1, Ordering::Relaxed) + 1;
        let credentials = Arc::new(Credentials { headers, serial, plain_headers, record, refresh_at });
        *lock(&self.current) = credentials.clone();
        credentials
    }

    fn install_record(&self, record: Option<Record>) -> Arc<Credentials> {
        let refresh_at = record.as_ref().and_then(Record::refresh_at);
        self.install(self.current().plain_headers.clone(), record, refresh_at)
    }

    fn hide(&self, record: &Record) {
        record.secrets().for_each(|secret| self.context.hide_token(secret, "[token]"));
    }

    /// Whether a login may start by itself.
    pub fn may_start_login(&self) -> bool {
        let options = self.context.options();
        options.abilities.login && !(options.heeds_declined_logins && self.store.is_declined())
    }

    /// An `Authorization` header of the user's own takes the place of a login, unless the entry asks for one.
    fn uses_oauth(&self) -> bool {
        let has_header = || self.current().plain_headers.contains_key(AUTHORIZATION);
        self.context.launch.entry.oauth.enabled.unwrap_or_else(|| !has_header())
    }

    async fn plain_headers(&self) -> Result<HeaderMap, Fault> {
        let printed = command::headers(&self.context).await.map_err(Fault::Unsent)?;
        let mut headers = HeaderMap::new();
        for (name, value) in self.context.launch.entry.headers.iter().chain(&printed) {
            let invalid =
                |part| Fault::unsent(format!("the {part} of its header \"{name}\" has characters that HTTP forbids"));
            let name = HeaderName::try_from(name.trim()).map_err(|_| invalid("name"))?;
            let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| invalid("value"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(headers)
    }

    /// Reads the credentials anew, as is due before each connection.
    pub async fn reload(&self) -> Result<(), Fault> {
        let _renewal = self.renewal.lock().await;
        let (plain_headers, held) = (self.plain_headers().await?, self.current());
        self.install(plain_headers, held.record.clone(), None);
        if self.uses_oauth() && !self.is_anonymous {
            *lock(&self.revision) = self.store.revision();
            // The server may need no login at all.
            let stored =
                self.store.run(Store::load).await.inspect_err(|failure| self.context.warn(&failure.to_string()));
            self.install_record(stored.unwrap_or_default());
        }
        Ok(())
    }

    /// Gives up a token that another process has logged out of, or has replaced.
    async fn follow_store(&self) {
        if self.current().record.is_none() || self.store.revision() == *lock(&self.revision) {
            return;
        }
        let _renewal = self.renewal.lock().await;
        let revision = self.store.revision();
        if let Ok(stored) = self.store.run(Store::load).await
            && stored.as_ref().map(|record| record.token.access_token.as_str()) != self.current().access_token()
        {
            self.install_record(stored);
        }
        *lock(&self.revision) = revision;
    }

    /// The credentials for a request, refreshed if they are about to expire.
    pub async fn credentials(self: &Arc<Self>) -> Arc<Credentials> {
        self.follow_store().await;
        let current = self.current();
        if !current.is_due() {
            return current;
        }
        let _paused = self.context.paused.enter();
        let _renewal = self.renewal.lock().await;
        let current = self.current();
        if !current.is_due() {
            return current;
        }
        match self.replace_token(current.access_token(), None).await {
            Ok(record) => self.install_record(record),
            // The token may still be good, and a 401 brings another try.
            Err(failure) => {
                self.context.log.event(&failure.reason);
                self.install(current.plain_headers.clone(), current.record.clone(), None)
            }
        }
    }

    /// Tries to meet a challenge without a person. Returns whether there are new credentials to try.
    pub async fn renew(self: &Arc<Self>, challenge: &Challenge) -> Result<bool, Fault> {
        let _paused = self.context.paused.enter();
        let _renewal = self.renewal.lock().await;
        let refused = self.current();
        if refused.serial != challenge.serial {
            return Ok(true);
        }
        if self.is_anonymous {
            return Ok(false);
        }
        if command::exists(&self.context.launch.entry) {
            self.install(self.plain_headers().await?, refused.record.clone(), refused.refresh_at);
        }
        if self.uses_oauth() {
            let record = self.replace_token(refused.access_token(), Some(challenge)).await;
            self.install_record(record.map_err(Fault::Unsent)?);
        }
        Ok(self.current().headers != refused.headers)
    }

    /// A token other than `stale`, if one can be had: from another process, by a refresh, or by the client's own grant.
    ///
    /// It runs as a task, because a rotated token that is not saved is lost, and under a lock among processes,
    /// because a second use of a rotating refresh token can revoke the login.
    async fn replace_token(
        self: &Arc<Self>,
        stale: Option<&str>,
        challenge: Option<&Challenge>,
    ) -> Result<Option<Record>, Failure> {
        let (auth, stale, challenge) = (self.clone(), stale.map(str::to_owned), challenge.cloned());
        let task = self.context.shared.refreshes.spawn(async move {
            let _lock = auth.store.run(Store::lock_login).await?;
            let stored = auth.store.run(Store::load).await?;
            let is_fresh = |record: &Record| record.refresh_at().is_none_or(|at| at > now());
            let record = match (stored, challenge) {
                (Some(other), _) if Some(&other.token.access_token) != stale.as_ref() && is_fresh(&other) => {
                    return Ok(Some(other));
                }
                (stored, Some(challenge)) if auth.context.launch.entry.oauth.grant_type == Grant::ClientCredentials => {
                    Some(auth.client_credentials(&challenge, stored.as_ref()).await?)
                }
                (stored, Some(challenge)) if challenge.lacks_scope => return Ok(stored),
                (Some(stored), _) if stored.token.refresh_token.is_some() => auth.refresh(stored).await?,
                (stored, _) => return Ok(stored),
            };
            match record.clone() {
                Some(record) => auth.store.run(|store| store.save(record)).await?,
                None => drop(auth.store.run(Store::delete).await?),
            }
            Ok(record)
        });
        task.await.unwrap_or_else(|_| Err(Failure::new("the refresh of the login was interrupted")))
    }

    /// What it means that `challenge` could not be met. `said` is the body that came with it.
    pub fn refusal(&self, mut challenge: Challenge, said: &str) -> Fault {
        let entry = &self.context.launch.entry;
        let (status, said) =
            (if challenge.lacks_scope { 403 } else { 401 }, if said.is_empty() { "" } else { &format!(": {said}") });
        if !self.uses_oauth() || entry.oauth.grant_type == Grant::ClientCredentials {
            let hint = match () {
                _ if command::exists(entry) => "check the credentials that its command prints",
                _ if self.uses_oauth() => "check `oauth.clientId` and `oauth.scopes`",
                _ => "check the credentials in `headers`",
            };
            return Fault::Unsent(Failure::new(format!("it refused the credentials (HTTP {status}{said})")).hint(hint));
        }
        let failure = if challenge.lacks_scope {
            self.context.memory.learn(|facts| facts.wanted_scopes = challenge.scopes.clone());
            Failure::new(format!("the login lacks a scope that it needs ({})", challenge.scopes.join(" ")))
        } else if challenge.metadata_url.is_some() {
            Failure::new("it needs a login")
        } else {
            Failure::new(format!("it needs credentials (HTTP 401{said})")).hint("give it an API key in `headers`")
        };
        challenge.failure = self.context.advise_login(failure);
        Fault::Challenge(challenge.into())
    }

    pub async fn logout(&self) -> Result<bool, Failure> {
        let _lock = self.store.run(Store::lock_login).await?;
        let had_login = self.store.run(Store::delete).await?;
        if had_login {
            self.store.set_declined(true);
        }
        self.install_record(None);
        Ok(had_login)
    }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

fn random_bytes<const N: usize>() -> Result<[u8; N], Failure> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Failure::new("the system gives no random numbers"))?;
    Ok(bytes)
}
