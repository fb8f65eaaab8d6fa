//! Checking a config, and putting it in the place of the one that is running.
//!
//! A sandbox's grant changes at once. All else that it was made with stays, so a sandbox whose profile has changed in
//! such a way is replaced between two turns.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::machine::Input;
use super::{Limits, Sessions, profile};
use crate::config::{Config, Profile};
use crate::install::Installed;
use crate::sandbox::{self, Backend};
use crate::store::SessionSpec;

/// How long a reload waits to see that the live sessions have the new config. One that is slower gets it all the same.
const PATIENCE: Duration = Duration::from_secs(10);

/// Refuses a config that has a profile which could not run.
pub fn check_config(config: &Config, backend: &dyn Backend, data_dir: &Path) -> anyhow::Result<()> {
    for profile in config.profiles.values() {
        let checked = sandbox::check_profile(backend, profile, data_dir);
        checked.with_context(|| format!("the profile `{}` cannot run on {}", profile.name, backend.describe()))?;
        crate::profile_files::read(config, profile)?;
    }
    sandbox::check_workspace_roots(backend, &config.sessions.workspace_roots, data_dir)?;
    if let Some(Err(failure)) = config.profiles.get(&config.default_profile).map(|profile| profile.check_key()) {
        tracing::warn!("{failure}");
    }
    Ok(())
}

impl Sessions {
    /// Returns the changed settings that need a restart. If it fails, nothing has changed.
    pub async fn reload(&self, mut config: Config) -> anyhow::Result<Vec<&'static str>> {
        let fixed = config.keep_fixed_settings(&self.config());
        let (config, services) = (Arc::new(config), self.services.clone());
        let checked = config.clone();
        tokio::task::spawn_blocking(move || check_config(&checked, &*services.backend, &services.data_dir)).await??;

        self.limits.live.set_limit(Limits::max_running(&config, &*self.services.backend));
        self.services.config.replace(config);
        self.pool.renew(self);
        let answers = self.registry.ids().into_iter().map(|id| {
            let (responder, answer) = tokio::sync::oneshot::channel();
            self.registry.notify(&id, Input::Flush(responder));
            answer
        });
        let _ = tokio::time::timeout(PATIENCE, futures::future::join_all(answers)).await;
        Ok(fixed)
    }
}

/// Whether a sandbox that was made for one profile cannot serve the other.
pub fn needs_new_sandbox(config: &Config, spec: &SessionSpec, old: &Profile, new: &Profile) -> bool {
    let agent = |profile| {
        let mut agent = profile::agent(config, spec, profile, Installed { mount: None, program: None });
        // A time limit is not worth the end of a session's background processes.
        agent.provider.iter_mut().for_each(|provider| provider.idle_timeout_ms = 0);
        agent
    };
    let secrets = |profile: &Profile| profile.secrets.iter().map(|secret| secret.name.clone()).collect::<Vec<_>>();
    (&old.image, &old.mounts, &old.limits, &old.workspace, old.read_only_workspace)
        != (&new.image, &new.mounts, &new.limits, &new.workspace, new.read_only_workspace)
        || (&old.agent, &old.instructions, &old.skills) != (&new.agent, &new.instructions, &new.skills)
        || agent(old) != agent(new)
        || secrets(old) != secrets(new)
}
