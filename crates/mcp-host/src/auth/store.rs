//! Where one server's login is kept: the keychain, or the token files that we share with Qwen Code.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use qwen_platform::file::{self, Visibility};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use super::encrypted::Cipher;
use super::keychain::Keychain;
use crate::context::Context;
use crate::{Failure, TokenStorage, lock};

const MAX_FILE: u64 = 16 << 20;
const PLAIN_FILE: &str = "mcp-oauth-tokens.json";

/// Qwen Code's record, and after `updated_at` what we add to it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub server_name: String,
    pub token: Token,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_url: Option<String>,
    pub mcp_server_url: String,
    pub updated_at: i64,
    /// Binds the record to a URL that cannot be written down, because it holds a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp_server_url_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    /// Only of a client that we registered. A configured secret stays in the settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_secret: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_method: Option<String>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Token {
    pub access_token: String,
    pub token_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<i64>,
}

/// The secrets of all logins in the plain file, which any command can print.
pub fn secrets_in_clear(storage: &TokenStorage) -> Vec<String> {
    let bytes = file::read_bounded(&storage.dir.join(PLAIN_FILE), MAX_FILE).unwrap_or_default();
    let records: Vec<Value> = serde_json::from_slice(&bytes).unwrap_or_default();
    let records = records.into_iter().filter_map(|record| serde_json::from_value::<Record>(record).ok());
    records.flat_map(|record| record.secrets().cloned().collect::<Vec<_>>()).collect()
}

impl Record {
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        [&self.token.access_token].into_iter().chain(&self.token.refresh_token).chain(&self.client_secret)
    }

    /// A minute before it expires, or half way through a short life. Never, if it cannot be refreshed.
    pub fn refresh_at(&self) -> Option<i64> {
        let expires_at = self.token.refresh_token.as_ref().and(self.token.expires_at)?;
        Some(expires_at.saturating_sub((expires_at.saturating_sub(self.updated_at) / 2).clamp(0, 60_000)))
    }
}

/// Its methods that read or change a login block, so call them through [`Store::run`].
pub struct Store {
    name: String,
    url: Url,
    shown_url: String,
    disk: Option<Disk>,
    /// For a host that keeps nothing on disk.
    held: Mutex<Option<Record>>,
}

struct Disk {
    storage: TokenStorage,
    cipher: Cipher,
    keychain: Keychain,
    login_lock: PathBuf,
    /// An empty file that says that the user logged out, or cancelled the login.
    declined: PathBuf,
}

/// It changes when any process saves or deletes a login.
pub type Revision = [Option<(SystemTime, u64)>; 2];

#[derive(Clone, Copy, PartialEq)]
enum Format {
    /// An array of records.
    Plain,
    /// An object of records by server name.
    Encrypted,
}

/// The records of a file, each with its key if the file has keys. Others' records are never parsed.
type Records = Vec<(String, Value)>;

impl Store {
    pub fn new(context: &Context, url: &Url) -> Self {
        let options = context.options();
        let id = crate::file_name(&context.name, url.as_str());
        let disk = options.tokens.clone().map(|storage| Disk {
            cipher: Cipher::new(storage.key_dir.join("mcp-token.key")),
            keychain: Keychain::new(&options.env, storage.dir.join("qwen-rs/keychain").join(&id)),
            declined: storage.dir.join("qwen-rs/declined-logins").join(&id),
            login_lock: storage.dir.join("qwen-rs/locks").join(id),
            storage,
        });
        let shown_url = context.log.mask(context.launch.entry.address().unwrap_or_default());
        Self { name: context.name.clone(), url: url.clone(), shown_url, disk, held: Mutex::default() }
    }

    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let store = self.clone();
        // A keychain may wait for a password that nobody is there to type.
        let done = tokio::time::timeout(Duration::from_secs(120), tokio::task::spawn_blocking(move || work(&store)));
        let stuck = || Failure::new("the store of logins did not answer").hint("unlock the keychain, if there is one");
        done.await.ok().and_then(Result::ok).unwrap_or_else(|| Err(stuck()))
    }

    /// Keeps other processes from changing this login until the result is dropped.
    pub fn lock_login(&self) -> Result<Option<File>, Failure> {
        self.disk.as_ref().map(|disk| take_lock(&disk.login_lock)).transpose()
    }

    pub fn revision(&self) -> Revision {
        let of = |path: &Path| path.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
        self.disk.as_ref().map_or([None; 2], |disk| [of(&disk.path(disk.format())), of(&disk.keychain.marker)])
    }

    pub fn is_declined(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.declined.exists())
    }

    /// If this cannot be noted, the user is only asked once more.
    pub fn set_declined(&self, is_declined: bool) {
        match &self.disk {
            Some(disk) if is_declined => drop(write_private(&disk.declined, "")),
            Some(disk) => drop(std::fs::remove_file(&disk.declined)),
            None => {}
        }
    }

    /// A record is ours only if it is bound to our URL, so a token never follows a name to another address.
    fn owns(&self, record: &Value) -> bool {
        let is_bound = match record["mcpServerUrlHash"].as_str() {
            Some(hash) => hash == crate::short_hash(self.url.as_str()),
            None => record["mcpServerUrl"].as_str().is_some_and(|url| Url::parse(url).is_ok_and(|url| url == self.url)),
        };
        record["serverName"] == self.name && is_bound
    }

    pub fn load(&self) -> Result<Option<Record>, Failure> {
        let Some(disk) = &self.disk else { return Ok(lock(&self.held).clone()) };
        let stored = match disk.read(disk.format())?.into_iter().find(|(_, record)| self.owns(record)) {
            Some((_, record)) => serde_json::from_value(record).ok(),
            None => disk.keychain.get()?.and_then(|text| serde_json::from_str(&text).ok()),
        };
        Ok(stored.filter(|record: &Record| !record.token.access_token.is_empty()))
    }

    pub fn save(&self, mut record: Record) -> Result<(), Failure> {
        if record.mcp_server_url.is_empty() {
            (record.server_name, record.mcp_server_url) = (self.name.clone(), self.shown_url.clone());
            let is_masked = Url::parse(&self.shown_url).ok().as_ref() != Some(&self.url);
            record.mcp_server_url_hash = is_masked.then(|| crate::short_hash(self.url.as_str()));
        }
        let Some(disk) = &self.disk else {
            *lock(&self.held) = Some(record);
            return Ok(());
        };
        let record = serde_json::to_value(record).unwrap_or_default();
        disk.edit(disk.format(), |records| match records.iter().position(|(_, known)| self.owns(known)) {
            Some(index) => records[index].1 = record,
            None if disk.keychain.set(&record.to_string()) => {}
            None => {
                // Qwen Code goes by name alone and takes the last, so a namesake keeps its key and its place.
                let is_taken = records.iter().any(|(key, _)| *key == self.name);
                let key = if is_taken { crate::file_name(&self.name, self.url.as_str()) } else { self.name.clone() };
                records.insert(0, (key, record));
            }
        })?;
        if disk.format() == Format::Encrypted {
            self.remove(disk, Format::Plain).ok();
        }
        Ok(())
    }

    fn remove(&self, disk: &Disk, format: Format) -> Result<bool, Failure> {
        disk.edit(format, |records| records.extract_if(.., |(_, record)| self.owns(record)).count() > 0)
    }

    /// Returns whether there was a login.
    pub fn delete(&self) -> Result<bool, Failure> {
        let Some(disk) = &self.disk else { return Ok(lock(&self.held).take().is_some()) };
        // The file that is not in use may be one that cannot be opened here.
        let unused = if disk.format() == Format::Plain { Format::Encrypted } else { Format::Plain };
        Ok(self.remove(disk, disk.format())? | self.remove(disk, unused).unwrap_or(false) | disk.keychain.delete()?)
    }
}

impl Disk {
    fn format(&self) -> Format {
        if self.storage.force_encrypted { Format::Encrypted } else { Format::Plain }
    }

    fn path(&self, format: Format) -> PathBuf {
        self.storage.dir.join(if format == Format::Plain { PLAIN_FILE } else { "mcp-oauth-tokens-v2.json" })
    }

    fn read(&self, format: Format) -> Result<Records, Failure> {
        let path = self.path(format);
        let unusable = |why: String| {
            Failure::new(format!("the logins in {} cannot be read: {why}", path.display()))
                .hint("mend the file, or delete it and log in again")
        };
        let bytes = match file::read_bounded(&path, MAX_FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.map_err(|error| unusable(error.to_string()))?,
        };
        let text = qwen_platform::text::decode(&bytes);
        let json = match format {
            _ if text.trim().is_empty() => return Ok(Vec::new()),
            Format::Plain => text.as_bytes().to_vec(),
            Format::Encrypted => {
                self.cipher.open(&text).ok_or_else(|| unusable("no key of this user and machine opens it".into()))?
            }
        };
        match serde_json::from_slice(&json).map_err(|error| unusable(error.to_string()))? {
            Value::Array(records) if format == Format::Plain => {
                Ok(records.into_iter().map(|record| (String::new(), record)).collect())
            }
            Value::Object(records) if format == Format::Encrypted => Ok(records.into_iter().collect()),
            _ => Err(unusable("it has an unknown shape".into())),
        }
    }

    /// Writes the file only if `change` changes it.
    fn edit<T>(&self, format: Format, change: impl FnOnce(&mut Records) -> T) -> Result<T, Failure> {
        let _lock = take_lock(&self.storage.dir.join("qwen-rs/locks/tokens"))?;
        let before = self.read(format)?;
        let mut records = before.clone();
        let outcome = change(&mut records);
        if records != before {
            let text = match format {
                Format::Plain => format!("{:#}", records.into_iter().map(|(_, record)| record).collect::<Value>()),
                Format::Encrypted => {
                    self.cipher.seal(Value::from_iter(records).to_string().as_bytes(), before.is_empty())?
                }
            };
            write_private(&self.path(format), &text)?;
        }
        Ok(outcome)
    }
}

fn take_lock(path: &Path) -> Result<File, Failure> {
    file::lock(path).map_err(|error| Failure::new(format!("cannot lock {}: {error}", path.display())))
}

pub fn write_private(path: &Path, text: &str) -> Result<(), Failure> {
    let written = file::write_atomic(path, text.as_bytes(), Visibility::Owner);
    written.map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))
}
