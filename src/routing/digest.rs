//! Hashes that stand for pieces of a conversation.

use serde::{Deserialize, Serialize};

/// 128 bits of BLAKE3.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

impl Digest {
    /// Hashes `pieces` with their lengths, so that no two lists give the same input.
    pub fn of<P: AsRef<[u8]>>(kind: &str, pieces: impl IntoIterator<Item = P>) -> Self {
        let mut hasher = blake3::Hasher::new();
        let mut add = |piece: &[u8]| {
            hasher.update(&(piece.len() as u64).to_le_bytes()).update(piece);
        };
        add(kind.as_bytes());
        pieces.into_iter().for_each(|piece| add(piece.as_ref()));
        let mut bytes = [0; 16];
        hasher.finalize_xof().fill(&mut bytes);
        Self(u128::from_be_bytes(bytes))
    }

    pub fn join(kind: &str, digests: impl IntoIterator<Item = Self>) -> Self {
        Self::of(kind, digests.into_iter().map(Self::bytes))
    }

    /// The name of the lock that orders the requests which have this history, or may be retries of one another.
    pub fn lock_name(self) -> String {
        format!("routing {:032x}", self.0)
    }

    pub fn bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        format!("{:032x}", digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}
