//! The back ends that tests run on. `scripts/engines` starts the container engines.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use bollard::Docker;
use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};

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
    pub fn named(name: &str) -> Self {
        let mut all = [Self::Bubblewrap, Self::Podman, Self::Docker].into_iter();
        all.find(|engine| format!("{engine:?}").eq_ignore_ascii_case(name)).unwrap()
    }

    /// The `[sandbox]` table that chooses it.
    pub fn toml(self) -> String {
        match self {
            Self::Bubblewrap => "[sandbox]\nbackend = \"bubblewrap\"\n".into(),
            _ => containers_at(&self.socket()),
        }
    }

    pub fn client(self) -> Docker {
        Docker::connect_with_unix(self.socket().to_str().unwrap(), 120, bollard::API_DEFAULT_VERSION).unwrap()
    }

    /// The ids of a session's containers, running or not.
    pub async fn containers(self, session: &str) -> Vec<String> {
        if self == Self::Bubblewrap {
            return Vec::new();
        }
        let filters = [("label".to_owned(), vec![format!("moorage.session={session}")])].into();
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        self.client().list_containers(Some(options)).await.unwrap().into_iter().filter_map(|found| found.id).collect()
    }

    pub async fn remove(self, container: &str) {
        let options = RemoveContainerOptions { force: true, ..Default::default() };
        self.client().remove_container(container, Some(options)).await.unwrap();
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
