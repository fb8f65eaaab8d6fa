//! Which stopped sessions and forks go on in a warm sandbox, and so do not wait for their agent to start.
//!
//! The sandbox must be the one that the session would get anyway. What depends on the session's files is for the runner
//! to judge, which starts a new agent if it has to.

use std::sync::Arc;

use moorage_protocol::catalog::Driver;
use moorage_protocol::place;
use moorage_protocol::wire::Transport;

use super::pool::WarmSandbox;
use super::{Sessions, profile, repos};
use crate::config::{Mount, Profile};
use crate::store::SessionRecord;

impl Sessions {
    pub(super) fn take_warm_to_wake(&self, session: &SessionRecord, profile: &Arc<Profile>) -> Option<WarmSandbox> {
        let has_local_files = self.services.backend.has_local_directories() && !self.services.has_working_copies();
        (has_local_files && can_change_files(profile) && fits(session, profile))
            .then(|| self.pool.take_plain(profile))?
    }
}

fn can_change_files(profile: &Profile) -> bool {
    // No other agent can switch to a stored conversation, and Claude Code refuses to on pipes.
    let can_load = profile.driver == Driver::ClaudeCode && profile.transport == Transport::Pty;
    let is_among_files = |mount: &Mount| [place::HOME, place::WORKSPACE].iter().any(|it| mount.target.starts_with(it));
    // A session's secrets come with a certificate authority of its own.
    let is_alike_for_all = profile.secrets.is_empty() && profile.delegates.is_empty();
    can_load && is_alike_for_all && profile.workspace.is_none() && !profile.mounts.iter().any(is_among_files)
}

fn fits(session: &SessionRecord, profile: &Profile) -> bool {
    let SessionRecord { spec, status, .. } = session;
    let model = status.model.as_ref().or(spec.model.as_ref());
    status.head.is_some()
        && model.is_none_or(|model| Some(model) == profile.model.as_ref())
        && spec.own_tools
        && spec.workspace.is_none()
        && spec.environment_id.is_none()
        && repos::variables(spec).is_none()
        && !(profile.read_only_workspace && profile::is_being_filled(session, profile))
}
