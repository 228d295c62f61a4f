//! One login in the system's keychain.

use std::path::PathBuf;

use qwen_platform::Env;

use super::store::write_private;
use crate::Failure;

pub struct Keychain {
    /// An empty file that says that the keychain holds this login. Without it the keychain is never opened, which
    /// takes time and may ask for a password.
    pub marker: PathBuf,
    is_likely_there: bool,
}

impl Keychain {
    pub fn new(env: &Env, marker: PathBuf) -> Self {
        let has_bus = env.first(&["DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"]).is_some();
        Self { marker, is_likely_there: has_bus || cfg!(any(windows, target_os = "macos")) }
    }

    pub fn get(&self) -> Result<Option<String>, Failure> {
        // Over SSH the keychain is out of reach, and a new login goes to the file.
        if self.marker.exists() && self.is_likely_there { self.access(Access::Get) } else { Ok(None) }
    }

    /// Returns whether the keychain took it.
    pub fn set(&self, secret: &str) -> bool {
        self.is_likely_there && self.access(Access::Set(secret)).and_then(|_| write_private(&self.marker, "")).is_ok()
    }

    /// Returns whether there was one.
    pub fn delete(&self) -> Result<bool, Failure> {
        if !self.marker.exists() {
            return Ok(false);
        }
        // Without its marker the login is never used again, even if the keychain cannot be reached now.
        std::fs::remove_file(&self.marker).ok();
        if self.is_likely_there { self.access(Access::Delete).map(|_| true) } else { Ok(true) }
    }

    #[cfg(feature = "keychain")]
    fn access(&self, access: Access) -> Result<Option<String>, Failure> {
        let account = self.marker.file_name().unwrap_or_default().to_string_lossy();
        let done = keyring::Entry::new("qwen-rs-oauth", &account).and_then(|entry| match access {
            Access::Get => entry.get_secret().map(|bytes| String::from_utf8(bytes).ok()),
            Access::Set(secret) => entry.set_secret(secret.as_bytes()).map(|()| None),
            Access::Delete => entry.delete_credential().map(|()| None),
        });
        match done {
            Err(keyring::Error::NoEntry) => Ok(None),
            done => done.map_err(|error| {
                Failure::new(format!("the keychain cannot be used: {error}")).hint("unlock it, or log out and in again")
            }),
        }
    }

    #[cfg(not(feature = "keychain"))]
    fn access(&self, access: Access) -> Result<Option<String>, Failure> {
        if matches!(access, Access::Set(_)) { Err(Failure::new("this build has no keychain")) } else { Ok(None) }
    }
}

#[cfg_attr(not(feature = "keychain"), allow(dead_code))]
enum Access<'a> {
    Get,
    Set(&'a str),
    Delete,
}
