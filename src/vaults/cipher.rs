//! Encrypting what must not be readable in the database or its backups.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;
use secrecy::{ExposeSecret, SecretString};

use crate::access::kept_secret;

pub const KEY_FILE: &str = "vault.key";
pub const KEY_VARIABLE: &str = "MOORAGE_VAULT_KEY";
const MIN_KEY_BYTES: usize = 32;

/// ChaCha20-Poly1305 with random nonces. Its key is read, or made, when it is first needed.
#[derive(Clone)]
pub struct Cipher {
    data_dir: PathBuf,
    key: Arc<Mutex<Option<Arc<LessSafeKey>>>>,
}

impl Cipher {
    pub fn new(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned(), key: Arc::default() }
    }

    /// The result decrypts only with the same `owner`, so it is worth nothing in another row.
    pub fn encrypt(&self, owner: &str, text: &str) -> Result<String, Failure> {
        let nonce: [u8; NONCE_LEN] = ring::rand::generate(&SystemRandom::new()).map_err(Failure::internal)?.expose();
        let mut bytes = text.as_bytes().to_vec();
        let sealed =
            self.key()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner), &mut bytes);
        sealed.map_err(Failure::internal)?;
        Ok(BASE64_STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    pub fn decrypt(&self, owner: &str, encrypted: &str) -> Result<SecretString, Failure> {
        let key = self.key()?;
        let open = || {
            let mut bytes = BASE64_STANDARD.decode(encrypted).ok()?;
            let (nonce, rest) = bytes.split_first_chunk_mut()?;
            let text = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), rest).ok()?;
            Some(SecretString::from(str::from_utf8(text).ok()?))
        };
        open().ok_or_else(|| {
            let message = format!(
                "{owner} cannot be decrypted. The gateway's {KEY_FILE} or {KEY_VARIABLE} is not the one that it was \
                 stored with. Restore that key, or store the value again."
            );
            Failure::new(Code::Internal, message)
        })
    }

    fn key(&self) -> Result<Arc<LessSafeKey>, Failure> {
        let mut known = self.key.lock();
        if let Some(key) = &*known {
            return Ok(key.clone());
        }
        let secret = match std::env::var(KEY_VARIABLE).ok().filter(|text| !text.trim().is_empty()) {
            Some(text) => text.into(),
            None => kept_secret(&self.data_dir, KEY_FILE).map_err(Failure::internal)?,
        };
        let secret = secret.expose_secret().trim();
        if secret.len() < MIN_KEY_BYTES {
            let message = format!(
                "The gateway's {KEY_FILE} or {KEY_VARIABLE} must have {MIN_KEY_BYTES} random characters or more."
            );
            return Err(Failure::new(Code::Internal, message));
        }
        let key = UnboundKey::new(&CHACHA20_POLY1305, &blake3::derive_key("moorage vaults", secret.as_bytes()));
        Ok(known.insert(Arc::new(LessSafeKey::new(key.map_err(Failure::internal)?))).clone())
    }
}
