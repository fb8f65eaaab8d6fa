//! A session as clients see it.

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use moorage_protocol::money::Usd;
use moorage_protocol::turn::Usage;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::AppState;
use crate::config::Repo;
use crate::id::SessionId;
use crate::name::Name;
use crate::store::{Budget, Delegate, LastTurn, Overview, SessionRecord, State, millis, now};

/// Times are Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Session)]
pub struct SessionView {
    pub id: SessionId,
    /// Always `session`.
    pub object: String,
    pub name: Option<Name>,
    /// The one that it was given, or else the start of its first message.
    pub title: Option<String>,
    pub profile: String,
    /// The model of its latest turn; null leaves the choice to the agent.
    pub model: Option<String>,
    /// The session that it was forked from.
    pub parent_id: Option<SessionId>,
    /// For a fork, the number of its parent's turn at which it starts.
    pub fork_turn: Option<i64>,
    /// How many sessions have been forked from it.
    #[serde(default)]
    pub forks: i64,
    /// For a delegate, the session that has started it.
    #[serde(default)]
    pub coordinator_id: Option<SessionId>,
    /// The delegates that it has started, oldest first.
    #[serde(default)]
    pub subagents: Vec<Subagent>,
    /// The name of the key that owns it.
    pub key: String,
    pub state: State,
    /// Whether its sandbox's processes are frozen. The state is then `idle` or `waiting`, and any use wakes them.
    #[serde(default)]
    pub frozen: bool,
    /// Whether a tool call waits for a person. The state `waiting` also covers waiting for a client's tools.
    #[serde(default)]
    pub needs_approval: bool,
    pub health: Health,
    pub exit: Option<Exit>,
    /// The name of the key that stopped it.
    pub stopped_by: Option<String>,
    pub created_at: i64,
    /// When its present sandbox started.
    pub started_at: Option<i64>,
    pub last_used_at: i64,
    pub turns: i64,
    pub last_turn: Option<LastTurn>,
    /// The turn that the next one goes on from.
    pub head_turn_id: Option<TurnId>,
    /// How many messages wait for its running turn or its next one.
    #[serde(default)]
    pub waiting_messages: i64,
    /// The number of its last event.
    pub events: i64,
    pub usage: Usage,
    /// What its own model calls have cost.
    #[serde(default)]
    pub cost: Usd,
    #[serde(default)]
    pub budget: Budget,
    /// The session whose budget it shares, if that is another. It may have been deleted.
    pub budget_holder: Option<SessionId>,
    /// The host's directory, if one was named.
    pub workspace: Option<String>,
    #[serde(default)]
    pub repos: Vec<Repo>,
    /// The branch that it may push to its repositories.
    pub branch: Option<String>,
    pub issue: Option<String>,
    pub metadata: Option<Value>,
}

/// A session that a coordinator has started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SessionSubagent)]
pub struct Subagent {
    pub id: SessionId,
    pub name: Option<Name>,
    pub profile: String,
    pub state: State,
    /// When it was stopped by its coordinator or with it, unless it has been started since.
    pub closed_at: Option<i64>,
    pub usage: Usage,
}

/// `stale` is busy but silent. `exited` has died or been stopped, as `exit` says; hibernating is neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Healthy,
    Stale,
    Exited,
}

impl SessionView {
    fn new(state: &AppState, session: SessionRecord, overview: Overview) -> Self {
        let needs_approval = session.needs_approval();
        let status = session.status;
        let silent = now() - status.used_at >= millis(state.config().sessions.stale);
        let health = match status.state {
            _ if status.exit.is_some() => Health::Exited,
            State::Busy if silent => Health::Stale,
            _ => Health::Healthy,
        };
        Self {
            id: session.id,
            object: "session".into(),
            name: session.name,
            title: overview.title,
            profile: session.profile,
            model: status.model,
            parent_id: session.parent_id,
            fork_turn: overview.fork_turn,
            forks: overview.forks,
            coordinator_id: session.spec.delegation.map(|delegation| delegation.coordinator().clone()),
            subagents: Vec::new(),
            key: state
                .keys
                .known_holder(&session.key_id)
                .map_or_else(|| session.key_id.to_string(), |key| key.name().into()),
            state: status.state,
            frozen: status.is_frozen && status.state != State::Stopped,
            needs_approval,
            health,
            exit: status.exit,
            stopped_by: status.stopped_by,
            created_at: session.created_at / 1000,
            started_at: status.started_at.filter(|_| status.state != State::Stopped).map(|time| time / 1000),
            last_used_at: status.used_at / 1000,
            turns: status.turns,
            last_turn: overview.last_turn,
            head_turn_id: status.unfinished.or(status.head),
            waiting_messages: status.waiting_messages,
            events: status.events,
            usage: status.usage,
            cost: session.cost,
            budget: session.budget,
            budget_holder: session.spec.budget_holder,
            workspace: session
                .spec
                .workspace
                .map(|workspace| workspace.root.join(workspace.path).display().to_string()),
            repos: session.spec.repos,
            branch: status.files.repos.branch,
            issue: session.spec.issue,
            metadata: session.metadata,
        }
    }

    pub(super) async fn of_all(state: &AppState, sessions: Vec<SessionRecord>) -> Result<Vec<Self>, Failure> {
        let ids = Vec::from_iter(sessions.iter().map(|session| session.id.clone()));
        let mut overviews = state.sessions.overviews(&ids).await?;
        let mut views = Vec::from_iter(sessions.into_iter().map(|session| {
            let overview = overviews.remove(&session.id).unwrap_or_default();
            Self::new(state, session, overview)
        }));
        for Delegate { session, delegation, closed_at, .. } in state.sessions.delegates_of(&ids).await? {
            let Some(view) = views.iter_mut().find(|view| view.id == *delegation.coordinator()) else { continue };
            view.subagents.push(Subagent {
                id: session.id,
                name: session.name,
                profile: session.profile,
                state: session.status.state,
                closed_at: closed_at.map(|time| time / 1000),
                usage: session.status.usage,
            });
        }
        Ok(views)
    }

    pub(super) async fn of(state: &AppState, session: SessionRecord) -> Result<Self, Failure> {
        Ok(Self::of_all(state, vec![session]).await?.remove(0))
    }

    /// The session as it is now.
    pub(super) async fn load(state: &AppState, id: &SessionId) -> Result<Self, Failure> {
        Self::of(state, state.sessions.get(id).await?).await
    }
}
