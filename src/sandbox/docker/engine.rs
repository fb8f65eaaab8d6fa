//! Finding a Docker or Podman engine, and what has to be known about it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bollard::Docker;

use crate::config::Limits;

/// How long an engine may take to start answering a call.
const CALL_SECONDS: u64 = 300;
/// The same for a first call, which may be what starts the engine.
const HELLO_LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Engine {
    pub client: Docker,
    pub socket: PathBuf,
    /// Such as "Podman 4.3.1 at /run/podman/podman.sock".
    pub description: String,
    pub podman: bool,
    pub rootless: bool,
    /// The memory of its machine, in bytes.
    pub memory: Option<u64>,
    pub limits_memory: bool,
    pub limits_cpus: bool,
    pub limits_pids: bool,
}

impl Engine {
    /// Connects to the socket that the settings or `DOCKER_HOST` name, or else to the first usual one that answers.
    pub async fn find(socket: Option<&Path>) -> anyhow::Result<Self> {
        if let Some(socket) = socket {
            return Self::connect(socket).await;
        }
        if let Some(host) = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()) {
            let socket = host.strip_prefix("unix://");
            let socket = socket.context("DOCKER_HOST is not a unix:// address, and a remote engine cannot be used")?;
            return Self::connect(Path::new(socket)).await;
        }
        let mut failures = Vec::new();
        for socket in usual_sockets().iter().filter(|socket| socket.exists()) {
            match Self::connect(socket).await {
                Ok(engine) => return Ok(engine),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        ensure!(!failures.is_empty(), "there is no Docker or Podman socket in the usual places");
        bail!(failures.join("; "))
    }

    async fn connect(socket: &Path) -> anyhow::Result<Self> {
        let socket = socket.to_str().context("the engine's socket has a path that is not UTF-8")?;
        let socket = socket.strip_prefix("unix://").unwrap_or(socket);
        let hello = async {
            // The library's own error would hide a plain cause, such as a lack of permission.
            let owner = tokio::net::UnixStream::connect(socket).await?.peer_cred()?.uid();
            let client = Docker::connect_with_unix(socket, CALL_SECONDS, bollard::API_DEFAULT_VERSION)?;
            let (version, info) = tokio::try_join!(client.version(), client.info())?;
            anyhow::Ok((client, owner, version, info))
        };
        let hello = tokio::time::timeout(HELLO_LIMIT, hello).await.map_err(anyhow::Error::from).flatten();
        let (client, owner, version, info) =
            hello.with_context(|| format!("no container engine answers at {socket}"))?;

        let podman = version.components.iter().flatten().any(|component| component.name.contains("Podman"));
        // Podman 4 does not list it.
        let listed = info.security_options.iter().flatten().any(|option| option.contains("rootless"));
        let rootless = listed || (podman && owner != 0);
        // Podman's answers here are not to be relied on. Without root it has control groups only in their version 2.
        let has_cgroups = !rootless || Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let can = |said: Option<bool>| if podman { has_cgroups } else { said == Some(true) };
        let description = format!(
            "{}{} {} at {socket}",
            if rootless { "rootless " } else { "" },
            if podman { "Podman" } else { "Docker" },
            version.version.unwrap_or_default()
        );
        Ok(Self {
            client,
            socket: socket.into(),
            description,
            podman,
            rootless,
            memory: info.mem_total.and_then(|bytes| u64::try_from(bytes).ok()).filter(|bytes| *bytes > 0),
            limits_memory: can(info.memory_limit),
            limits_cpus: can(info.cpu_cfs_quota),
            limits_pids: can(info.pids_limit),
        })
    }

    /// An engine drops a limit that it cannot enforce, with no more than a warning. The watchdog takes over the others.
    pub fn check(&self, limits: &Limits) -> anyhow::Result<()> {
        ensure!(
            limits.cpus.is_none() || self.limits_cpus,
            "{} cannot enforce `cpus`, for lack of that control group; remove the key, or use cgroups v2",
            self.description
        );
        Ok(())
    }
}

fn usual_sockets() -> Vec<PathBuf> {
    let own = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let own = own.iter().flat_map(|dir| [dir.join("podman/podman.sock"), dir.join("docker.sock")]);
    own.chain(["/var/run/docker.sock".into(), "/run/podman/podman.sock".into()]).collect()
}

/// Turns the engine's "no such thing" into none.
pub fn found<T>(answer: Result<T, bollard::errors::Error>) -> Result<Option<T>, bollard::errors::Error> {
    match answer {
        Err(bollard::errors::Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        answer => answer.map(Some),
    }
}
