//! Qwen Code's encrypted token file: `iv:tag:ciphertext` in hex, under AES-256-GCM with a 16-byte IV.

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use aes_gcm::aead::Aead;
use aes_gcm::aead::consts::U16;
use aes_gcm::{AesGcm, KeyInit, aes::Aes256};

use super::random_bytes;
use super::store::write_private;
use crate::{Failure, lock};

type Key = [u8; 32];
const TAG_LENGTH: usize = 16;

pub struct Cipher {
    key_file: PathBuf,
    /// The key that last opened the file, which keeps it.
    opened_with: Mutex<Option<Key>>,
}

/// No secret goes into Qwen Code's key, which is why a file of our own gets a random one.
/// It is slow to derive, and the same for the whole process.
static QWEN_CODE_KEY: LazyLock<Option<Key>> = LazyLock::new(|| {
    let salt = format!("{}-{}-qwen-code", whoami::hostname().ok()?, whoami::username().ok()?);
    let mut key = [0; 32];
    scrypt::scrypt(b"qwen-code-oauth", salt.as_bytes(), &scrypt::Params::new(14, 8, 1).ok()?, &mut key).ok()?;
    Some(key)
});

impl Cipher {
    pub fn new(key_file: PathBuf) -> Self {
        Self { key_file, opened_with: Mutex::default() }
    }

    fn own_key(&self) -> Option<Key> {
        hex::decode(std::fs::read_to_string(&self.key_file).ok()?.trim()).ok()?.try_into().ok()
    }

    pub fn open(&self, text: &str) -> Option<Vec<u8>> {
        let parts: Vec<_> = text.trim().split(':').map(hex::decode).collect::<Result<_, _>>().ok()?;
        let [iv, tag, ciphertext] = <[Vec<u8>; 3]>::try_from(parts).ok()?;
        let (iv, sealed): ([u8; 16], _) = (iv.try_into().ok()?, [ciphertext, tag].concat());
        let open = |key: Option<Key>| {
            let plain = AesGcm::<Aes256, U16>::new(&key?.into()).decrypt(&iv.into(), &*sealed).ok()?;
            *lock(&self.opened_with) = key;
            Some(plain)
        };
        open(self.own_key()).or_else(|| open(*QWEN_CODE_KEY))
    }

    /// A file that held nothing is ours to give a key.
    pub fn seal(&self, plain: &[u8], is_new: bool) -> Result<String, Failure> {
        let key = match lock(&self.opened_with).filter(|_| !is_new).or_else(|| self.own_key()) {
            Some(key) => key,
            None => random_bytes().and_then(|key| write_private(&self.key_file, &hex::encode(key)).map(|()| key))?,
        };
        let iv = random_bytes::<16>()?;
        let sealed = AesGcm::<Aes256, U16>::new(&key.into()).encrypt(&iv.into(), plain);
        let sealed = sealed.map_err(|_| Failure::new("the logins cannot be encrypted"))?;
        let (ciphertext, tag) = sealed.split_at(sealed.len() - TAG_LENGTH);
        Ok([&iv, tag, ciphertext].map(hex::encode).join(":"))
    }
}
