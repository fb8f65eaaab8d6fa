//! The back ends that tests run on. `scripts/engines` starts the container engines.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::support::cache;

/// An image that each engine has: Debian with git, curl, ripgrep and procps.
pub const BASE_IMAGE: &str = "localhost/moorage-test-base";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Bubblewrap,
    Podman,
    Docker,
}

impl Engine {
    /// The `[sandbox]` table that chooses it.
    pub fn toml(self) -> String {
        match self {
            Self::Bubblewrap => "[sandbox]\nbackend = \"bubblewrap\"\n".into(),
            _ => containers_at(&self.socket()),
        }
    }

    pub fn socket(self) -> PathBuf {
        socket(&format!("{self:?}").to_lowercase())
    }
}

/// The socket of an engine, by its name in `scripts/engines`.
pub fn socket(name: &str) -> PathBuf {
    let link = cache().join(format!("engines/{name}.sock"));
    match link.canonicalize().and_then(|socket| UnixStream::connect(&socket).map(|_| socket)) {
        Ok(socket) => socket,
        Err(error) => panic!("the tests' {name} engine is down ({error}): run `make test`, or `scripts/engines start`"),
    }
}

pub fn containers_at(socket: &std::path::Path) -> String {
    format!("[sandbox]\nbackend = \"docker\"\nsocket = {socket:?}\nbase_image = {BASE_IMAGE:?}\n")
}
