//! Going on with another agent in the same files.
//!
//! A request changes the agent by its `model` alone only if that gives the session nothing that its profile withholds.
//! Any other change must be asked for as such. The new agent gets the history as any agent does that lacks a turn.

use std::sync::Arc;

use moorage_protocol::catalog::Driver;
use moorage_protocol::failure::Failure;

use super::machine::{Input, Reconfiguration};
use super::request::AuthorizedRequest;
use super::{Sessions, profile};
use crate::access::Caller;
use crate::config::{Config, Network, Profile};
use crate::routing::{Decision, HistoryQuery, Scope};
use crate::store::SessionRecord;

/// Whether a request for the profile `asked` changes the session's agent. An agent's own name stands for any of its
/// profiles. A profile that cannot take over is an error, since passing over it in silence could drop its restrictions.
pub fn is_needed(config: &Config, session: &SessionRecord, asked: &Profile) -> Result<bool, Failure> {
    let own = config.profiles.get(&session.profile).filter(|own| own.name != asked.name && own.agent != asked.name);
    let Some(own) = own else { return Ok(false) };
    let Some(obstacle) = obstacle(own, asked).or(session.spec.environment.as_ref().map(|_| "It has no agent.".into()))
    else {
        return profile::check_overlay(&session.spec, asked).map(|()| true);
    };
    Err(Failure::invalid("model", format!("This session runs `{}`, not `{}`. {obstacle}", own.name, asked.name)))
}

/// Why a session of `own` does not become one of `other` by a request's `model`.
fn obstacle(own: &Profile, other: &Profile) -> Option<String> {
    if let Some(obstacle) = lasting_obstacle(own, other) {
        return Some(obstacle.into());
    }
    let has_secret = |name: &str| own.secrets.iter().any(|secret| secret.name == name);
    let differences = [
        ("image", own.image != other.image),
        ("repos", own.repos != other.repos),
        ("setup", own.setup != other.setup),
        ("mounts", own.mounts != other.mounts),
        ("mcp", own.mcp != other.mcp),
        ("network", own.network != other.network && other.network != Network::None),
        ("secrets", !other.secrets.iter().all(|secret| has_secret(&secret.name))),
        ("read_only_workspace", own.read_only_workspace && !other.read_only_workspace),
        ("approvals", own.approval_timeout.is_some() && other.approval_timeout.is_none()),
        ("allow_tools", own.allow_tools.is_some() && own.allow_tools != other.allow_tools),
        ("deny_tools", !own.deny_tools.iter().all(|tool| other.deny_tools.contains(tool))),
        ("delegates", !other.delegates.iter().all(|name| own.delegates.contains(name))),
        ("provider_tools", !own.provider_tools && other.provider_tools),
    ];
    let cause = match differences.into_iter().find(|(_, differs)| *differs) {
        _ if own.agent == other.agent => "Both have the same agent".into(),
        Some((setting, _)) => format!("They differ in `{setting}`"),
        None => return None,
    };
    Some(format!("{cause}, so `model` does not change the profile. `POST /sessions/{{id}}/profile` does."))
}

/// Why it never does.
fn lasting_obstacle(own: &Profile, other: &Profile) -> Option<&'static str> {
    if (own.driver == Driver::Shell) != (other.driver == Driver::Shell) {
        Some("A shell and an agent never take each other's place, since a message would run as a command. Fork it.")
    } else if own.workspace != other.workspace {
        Some("The two profiles have different values of `workspace`, so the files cannot stay.")
    } else {
        None
    }
}

impl Sessions {
    /// Gives an idle session another profile, written as `PROFILE` or `PROFILE/MODEL`. Its sandbox stops.
    pub async fn change_profile(&self, caller: &Caller, session: &SessionRecord, name: &str) -> Result<(), Failure> {
        let choice = self.choice(caller, Some(name), None)?;
        self.services.keys.holder(&session.key_id).await?.check_profile(&choice.profile.name)?;
        if session.one_shot || session.spec.environment.is_some() {
            return Err(Failure::invalid("profile", "This session has no agent, or was made for a single request."));
        }
        if let Some(obstacle) = lasting_obstacle(&*profile::of(&self.config(), session)?, &choice.profile) {
            return Err(Failure::invalid("profile", obstacle));
        }
        profile::check_overlay(&session.spec, &choice.profile)?;
        self.call(&session.id, |responder| Input::Reconfigure(Reconfiguration::Profile(choice), responder)).await
    }

    /// Where a history leads, among the sessions of the request's profile and of those that it can take over from.
    ///
    /// A turn is indexed under the profile that its request has named. A stranger may have had the same history with
    /// another agent, and the request could come from either, so a match under each of those profiles makes a tie.
    pub(super) async fn decide_among_agents(
        &self,
        request: &AuthorizedRequest,
        query: &HistoryQuery<'_>,
    ) -> Result<Decision, Failure> {
        let (caller, asked) = (&request.caller, &request.choice.profile);
        let can_hand_over =
            |it: &&Arc<Profile>| caller.check_profile(&it.name).is_ok() && obstacle(it, asked).is_none();
        let others: Vec<HistoryQuery> = (self.config().profiles.values().filter(can_hand_over))
            .map(|other| query.in_scope(Scope::new(caller.id().as_str(), &other.name, &request.turn.scope)))
            .collect();
        let points = others.iter().map(HistoryQuery::point).collect();
        let (own, mut roots) = tokio::try_join!(self.find_matches(request, query), self.store().roots_at(points))?;
        let has_own_match = own.roots().next().is_some();
        let mut all = vec![(own, query)];
        for other in others.iter().filter(|_| !has_own_match) {
            all.push((self.find_matches(request, other).await?, other));
        }
        roots.extend(all.iter().flat_map(|(found, _)| found.roots().chain(&found.other_roots)).cloned());
        let decisions = all.into_iter().map(|(mut found, query)| {
            found.other_roots.clone_from(&roots);
            found.decide(query)
        });
        let distance = |decision: &Decision| match decision {
            Decision::Continue { .. } => 0,
            Decision::Fork(_) => 1,
            Decision::ForkShared(_) => 2,
            Decision::Start => 3,
        };
        Ok(decisions.min_by_key(distance).unwrap_or(Decision::Start))
    }
}
