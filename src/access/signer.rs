//! The tokens of signed links. Each opens one thing in one session, until a time.

use std::path::Path;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::FilePath;
use secrecy::{ExposeSecret, SecretString};

use crate::id::SessionId;
use crate::store::now;

pub const LINK_KEY_FILE: &str = "link.key";

/// What a link opens.
#[derive(Clone, Copy, Debug)]
pub enum Grant<'a> {
    File(&'a FilePath),
    /// A file that a turn has written, by its id.
    Output(&'a str),
    Approval(&'a str),
}

#[derive(Clone)]
pub struct Signer([u8; 32]);

impl Signer {
    /// A new admin key ends all links. It is not the only secret, or a link would let anyone test guesses at it.
    pub fn open(data_dir: &Path, admin_key: &SecretString) -> anyhow::Result<Self> {
        let own = super::kept_secret(data_dir, LINK_KEY_FILE)?;
        let secrets = format!("{}\n{}", own.expose_secret().trim(), admin_key.expose_secret());
        Ok(Self(blake3::derive_key("moorage signed links", secrets.as_bytes())))
    }

    /// `expires_at` is in Unix seconds.
    pub fn sign(&self, session: &SessionId, grant: Grant, expires_at: i64) -> String {
        let (kind, what) = match grant {
            Grant::File(path) => ("file", path.as_str()),
            Grant::Output(id) => ("output", id),
            Grant::Approval(id) => ("approval", id),
        };
        let hash = blake3::keyed_hash(&self.0, format!("{session} {expires_at} {kind} {what}").as_bytes());
        format!("{expires_at}-{}", &hash.to_hex()[..32])
    }

    pub fn check(&self, session: &SessionId, grant: Grant, token: &str) -> Result<(), Failure> {
        // Hashes are compared in constant time.
        let genuine =
            |time: &i64| blake3::hash(self.sign(session, grant, *time).as_bytes()) == blake3::hash(token.as_bytes());
        let fault = match token.split_once('-').and_then(|(time, _)| time.parse().ok()).filter(genuine) {
            Some(expires_at) if expires_at > now() / 1000 => return Ok(()),
            Some(_) => "This link has expired. Ask for a new one.",
            None => "This link is not valid. Check that it was copied whole.",
        };
        Err(Failure::new(Code::PermissionDenied, fault))
    }
}
