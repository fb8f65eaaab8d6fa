//! Has a warm CLI load a stored conversation, in place of starting a process with `--resume`.
//!
//! The gateway has by then put the session's files in the place of those that the process began with. The CLI reads its
//! instructions, memory and skills again when it loads a conversation. It reads its settings, subagents and plugins only
//! when it starts, so a session that has any of those gets a new process.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use moorage_protocol::place;
use moorage_protocol::turn::Settings;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{oneshot, watch};

use super::launch::{self, Process, Stage, config_dir};
use super::transcript::Transcript;
use crate::home::{self, state_dir};

/// What the CLI reads only when it starts, in the home's `.claude` or the workspace's.
const READ_AT_START: [&str; 8] =
    ["agents", "commands", "keybindings.json", "output-styles", "plugins", "routines", "settings.json", "workflows"];
const LIMIT: Duration = Duration::from_secs(20);

/// Passes a conversation to the mod, which waits for one from the warm-up turn on. Clones share one process's state.
#[derive(Clone)]
pub struct Loader {
    /// The CLI's id of the conversation that the process has.
    session: Arc<Mutex<String>>,
    wanted: watch::Sender<Option<Load>>,
    result: Arc<Mutex<Option<oneshot::Sender<String>>>>,
}

#[derive(Clone, Serialize)]
pub struct Load {
    id: String,
    /// The CLI remembers that its workspace was no repository, until it is cleared.
    is_repository: bool,
}

impl Loader {
    pub fn new(session: &str) -> Self {
        Self { session: Arc::new(Mutex::new(session.into())), wanted: watch::Sender::new(None), result: Arc::default() }
    }

    pub fn is_session(&self, id: &str) -> bool {
        *self.session.lock() == id
    }

    pub async fn wanted(&self) -> Option<Load> {
        self.wanted.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Takes the id of the conversation that the CLI now has, or its reason for refusing.
    pub fn report(&self, answer: String) {
        if let Some(result) = self.result.lock().take() {
            let _ = result.send(answer);
        }
    }

    async fn load(&self, load: Load) -> anyhow::Result<()> {
        let ((result, answer), id) = (oneshot::channel(), load.id.clone());
        *self.result.lock() = Some(result);
        self.wanted.send_replace(Some(load));
        let answer = tokio::time::timeout(LIMIT, answer).await.context("it did not answer")??;
        ensure!(answer == id, "{answer:.300}");
        *self.session.lock() = id;
        Ok(())
    }
}

impl Process {
    /// Whether it can load a conversation, and would then send the model what a new process would.
    pub fn can_load(&self, settings: &Settings) -> bool {
        self.stage == Stage::WarmUp
            && self.is_in_terminal()
            && !self.terminal.has_exited()
            && self.model == settings.model
            && !has_startup_files()
    }

    /// Switches to `transcript`, and leaves the process's earlier one in its place.
    pub async fn load(&mut self, transcript: &mut Transcript) -> anyhow::Result<()> {
        launch::write_state()?;
        let is_repository = Path::new(place::WORKSPACE).join(".git").symlink_metadata().is_ok();
        tokio::select! {
            loaded = self.loader.load(Load { id: transcript.session.clone(), is_repository }) => loaded?,
            exit = self.terminal.exited() => anyhow::bail!("it has ended: {}", exit.reason),
        }
        std::mem::swap(&mut self.transcript, transcript);
        self.stage = Stage::Started;
        Ok(())
    }

    /// Leaves a sign in the home for [`Self::has_own_home`].
    pub fn mark_home(&self) -> std::io::Result<()> {
        home::write(&home_mark(), &self.transcript.session)
    }

    /// Whether the home is still the one in which it had its warm-up turn.
    pub fn has_own_home(&self) -> bool {
        fs::read_to_string(home_mark()).is_ok_and(|session| session == self.transcript.session)
    }
}

fn home_mark() -> PathBuf {
    state_dir().join("warm")
}

fn has_startup_files() -> bool {
    [config_dir(), Path::new(place::WORKSPACE).join(".claude")].iter().any(|dir| {
        let mut skills = fs::read_dir(dir.join("skills")).into_iter().flatten().flatten();
        READ_AT_START.iter().any(|name| dir.join(name).exists())
            || skills.any(|skill| skill.path().join(".claude-plugin").exists())
    })
}
