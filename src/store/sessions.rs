//! The rows of sessions.

use std::sync::Arc;

use moorage_protocol::exit::Exit;
use moorage_protocol::id::TurnId;
use moorage_protocol::mcp::McpStatus;
use moorage_protocol::money::Usd;
use moorage_protocol::turn::{Settings, Usage};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::sql::{Json, Row, dialects, sql};
use super::{Budget, Delegation, Durability, FileState, Result, Store, TurnStatus, now};
use crate::config::{Author, Environment, Overlay, Repo};
use crate::id::{EnvironmentId, KeyId, SessionId};
use crate::name::Name;
use crate::sandbox::Workspace;

/// What a session is doing. A stopped one has no sandbox, keeps its files, and resumes at its next turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    Idle,
    Busy,
    Waiting,
    #[default]
    Stopped,
}

#[derive(Clone, Debug)]
pub struct SessionRecord {
    pub id: SessionId,
    pub key_id: KeyId,
    pub name: Option<Name>,
    pub profile: String,
    pub spec: SessionSpec,
    /// The session that it was forked from.
    pub parent_id: Option<SessionId>,
    pub metadata: Option<Value>,
    /// Set while a `moorage mcp` command runs the session, and not the gateway: the number of that command's directory.
    pub holder: Option<u32>,
    /// Whether it is deleted once its reply has been delivered.
    pub one_shot: bool,
    pub created_at: i64,
    /// What its own model calls have cost. This and `budget` are written by the meter, so a session's task has old values.
    pub cost: Usd,
    pub budget: Budget,
    /// How its last turn has ended. The store derives this, so a session's task has an old value here too.
    pub last_status: Option<TurnStatus>,
    pub status: Status,
}

/// What a session adds to its profile. Its sandbox, its agent and its grant are made from the two.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionSpec {
    /// The model of turns that name none.
    pub model: Option<String>,
    /// The settings of the turns that messages start.
    pub settings: Settings,
    /// The model that the latest request has named. Messages go on with it, unless `settings` has one.
    pub requested_model: Option<String>,
    /// A directory of the host that the user named.
    pub workspace: Option<Workspace>,
    /// What a session with no agent is made of, in place of what its profile says.
    pub environment: Option<Environment>,
    /// Its own variables, files, setup, network, vaults and MCP servers.
    pub overlay: Option<Arc<Overlay>>,
    /// The prewarmed environment that it has taken over.
    pub environment_id: Option<EnvironmentId>,
    pub issue: Option<String>,
    pub repos: Vec<Repo>,
    /// Whether `repos` came from its profile, so that its key needs no grant for their remotes.
    pub has_profiles_repos: bool,
    /// The author of its commits, if its request has named one.
    pub author: Option<Author>,
    /// For a fork that its parent's owner has made, the session with which that person's conversation began.
    pub root: Option<SessionId>,
    /// Set if a coordinator has started it.
    pub delegation: Option<Delegation>,
    /// How many of its delegates may work at once, if that is fewer than the config allows.
    pub max_delegates: Option<u32>,
    /// The session whose budget it shares, as [`SessionRecord::share_budget_of`] sets it. That one may have been deleted.
    pub budget_holder: Option<SessionId>,
    /// Whether the agent has its own tools and the MCP servers.
    pub own_tools: bool,
    /// Whether a `moorage mcp` command has asked for it, so that it stops when that command has gone.
    pub ends_with_command: bool,
    /// Whether it runs in a sandbox that someone else has started.
    pub is_attached: bool,
}

/// How long a session is kept after its last use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    /// For `retain_unstored`: all its requests have said `store: false`.
    Short,
    /// For `retain`.
    #[default]
    Usual,
    /// Until someone deletes it: it has a name, or a workspace that was named.
    Forever,
}

/// The part of a session that changes. Only the session's task writes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub state: State,
    /// The model of the latest turn.
    pub model: Option<String>,
    pub exit: Option<Exit>,
    pub stopped_by: Option<String>,
    pub started_at: Option<i64>,
    pub used_at: i64,
    /// The turn at which the client's history ends.
    pub head: Option<TurnId>,
    /// The newest turn, however it ended.
    pub last: Option<TurnId>,
    /// A turn after the head that ran a tool but gave its client no reply.
    pub unfinished: Option<TurnId>,
    pub turns: i64,
    pub events: i64,
    /// The number of messages that no turn has.
    pub waiting_messages: i64,
    /// A turn for the results of whose open calls the session no longer waits.
    pub calls_given_up: Option<TurnId>,
    /// The number of the last entry that is stored from the present runner's journal.
    pub journal: i64,
    /// Identifies the build of the gateway that started the present sandbox.
    pub runner_build: Option<String>,
    /// Whether that sandbox's processes are frozen.
    pub is_frozen: bool,
    /// Whether a tool, an upload or `exec` may have changed the workspace.
    pub files_changed: bool,
    /// Whether it holds something that its history does not show, such as an upload or a failed turn.
    pub has_hidden_state: bool,
    /// Whether it has yet to get all of its parent's files, or its repositories and setup.
    pub lacks_files: bool,
    pub files: FileState,
    pub retention: Retention,
    pub usage: Usage,
}

impl Default for SessionSpec {
    fn default() -> Self {
        Self {
            model: None,
            settings: Settings::default(),
            requested_model: None,
            workspace: None,
            environment: None,
            overlay: None,
            environment_id: None,
            issue: None,
            repos: Vec::new(),
            has_profiles_repos: false,
            author: None,
            root: None,
            delegation: None,
            max_delegates: None,
            budget_holder: None,
            own_tools: true,
            ends_with_command: false,
            is_attached: false,
        }
    }
}

impl SessionSpec {
    /// Whether the session may have only one sandbox. A command that gives it a directory of the host or another's
    /// container does so only for as long as that command runs.
    pub fn is_single_use(&self) -> bool {
        self.is_attached || (self.environment.is_some() && self.workspace.is_some())
    }
}

impl SessionRecord {
    pub fn new(key_id: KeyId, profile: &str, spec: SessionSpec) -> Self {
        let created_at = now();
        let has_named_workspace = spec.workspace.is_some() && spec.environment.is_none();
        let retention = if has_named_workspace { Retention::Forever } else { Retention::Usual };
        Self {
            id: SessionId::random(),
            key_id,
            name: None,
            profile: profile.to_owned(),
            spec,
            parent_id: None,
            metadata: None,
            holder: None,
            one_shot: false,
            created_at,
            cost: Usd::default(),
            budget: Budget::default(),
            last_status: None,
            status: Status { used_at: created_at, retention, ..Status::default() },
        }
    }

    /// None if its agent has no tools of its own, and so no use for a sandbox.
    pub fn environment_id(&self) -> Option<EnvironmentId> {
        let has_tools = self.spec.overlay.as_ref().is_none_or(|overlay| !overlay.has_no_tools);
        has_tools.then(|| self.spec.environment_id.clone().unwrap_or_else(|| EnvironmentId::of(&self.id)))
    }

    /// A session that waits between turns does so for a client's tools, and not for a person.
    pub fn needs_approval(&self) -> bool {
        self.status.state == State::Waiting && self.last_status == Some(TurnStatus::Running)
    }

    /// Whoever knows the name can go on with the session in ways that no history shows.
    pub fn set_name(&mut self, name: Name) {
        self.name = Some(name);
        self.status.has_hidden_state = true;
        self.status.retention = Retention::Forever;
    }

    /// One agent's name for a model means nothing to another.
    pub fn set_profile(&mut self, name: &str, model: Option<String>) {
        name.clone_into(&mut self.profile);
        self.spec.model = model;
        self.spec.settings.model = None;
        self.spec.requested_model = None;
        self.status.model = None;
    }

    pub(super) fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            key_id: row.parsed("key_id")?,
            name: row.parsed("name")?,
            profile: row.get("profile")?,
            spec: row.json("spec")?,
            parent_id: row.parsed("parent_id")?,
            metadata: row.json("metadata")?,
            holder: row.get("holder")?,
            one_shot: row.get("one_shot")?,
            created_at: row.get("created_at")?,
            cost: row.money("cost")?,
            budget: Budget::read(row)?,
            last_status: row.parsed("last_status")?,
            status: Status {
                state: row.parsed("state")?,
                model: row.get("model")?,
                exit: row.json("exit")?,
                stopped_by: row.get("stopped_by")?,
                started_at: row.get("started_at")?,
                used_at: row.get("used_at")?,
                head: row.parsed("head")?,
                last: row.parsed("last")?,
                unfinished: row.parsed("unfinished")?,
                turns: row.get("turns")?,
                events: row.get("events")?,
                waiting_messages: row.get("waiting_messages")?,
                calls_given_up: row.parsed("calls_given_up")?,
                journal: row.get("journal")?,
                runner_build: row.get("runner_build")?,
                is_frozen: row.get("is_frozen")?,
                files_changed: row.get("files_changed")?,
                has_hidden_state: row.get("has_hidden_state")?,
                lacks_files: row.get("lacks_files")?,
                files: row.json("files")?,
                retention: row.parsed("retention")?,
                usage: row.json("usage")?,
            },
        })
    }
}

impl Store {
    pub async fn session(&self, id: &SessionId) -> Result<Option<SessionRecord>> {
        self.row(sql!("SELECT * FROM sessions WHERE id = ? AND NOT is_deleted", id), SessionRecord::read).await
    }

    /// The session with this name that belongs to `key`. With no key, up to two that belong to anybody.
    pub async fn sessions_named(&self, name: &str, key: Option<&KeyId>) -> Result<Vec<SessionRecord>> {
        let select =
            sql!("SELECT * FROM sessions WHERE name = ? AND (? IS NULL OR key_id = ?) LIMIT 2", name, key, key);
        self.rows(select, SessionRecord::read).await
    }

    pub async fn set_metadata(&self, id: &SessionId, metadata: Option<&Value>) -> Result<()> {
        let update = sql!("UPDATE sessions SET metadata = ? WHERE id = ? AND NOT is_deleted", Json(metadata), id);
        self.writer.write(vec![update], Durability::Synced).await
    }

    /// The sessions that an earlier gateway left with a sandbox, a turn, a message, or a deletion to come.
    pub async fn sessions_to_recover(&self) -> Result<Vec<SessionId>> {
        let select = concat!(
            "SELECT id FROM sessions ",
            dialects!("INDEXED BY sessions_live", ""),
            " WHERE state <> 'stopped' AND holder IS NULL UNION SELECT id FROM sessions ",
            dialects!("INDEXED BY sessions_with_messages", ""),
            " WHERE waiting_messages > 0 UNION SELECT id FROM sessions ",
            dialects!("INDEXED BY sessions_one_shot", ""),
            " WHERE one_shot"
        );
        self.rows(sql!(select), |row| row.parsed("id")).await
    }

    /// The sessions whose copy, clone or setup was cut short, unless a client has been given the id of a turn in them.
    pub async fn unprepared_sessions(&self) -> Result<Vec<SessionId>> {
        let select = "SELECT id FROM sessions s
                      WHERE lacks_files AND NOT EXISTS (SELECT 1 FROM turns WHERE session_id = s.id AND delivered)";
        self.rows(sql!(select), |row| row.parsed("id")).await
    }

    /// The sessions with this retention that have been unused for longest, with the times of their last use.
    pub async fn least_used_sessions(&self, retention: Retention, limit: u32) -> Result<Vec<(SessionId, i64)>> {
        let select = "SELECT id, used_at FROM sessions WHERE retention = ? AND holder IS NULL ORDER BY used_at LIMIT ?";
        self.rows(sql!(select, Json(retention), limit), |row| Ok((row.parsed("id")?, row.get("used_at")?))).await
    }

    /// Hands a session that a `moorage mcp` command has run over to the gateway, stopped.
    pub async fn release_session(&self, id: &SessionId, exit: &Exit, servers: Option<&McpStatus>) -> Result<()> {
        let update = "UPDATE sessions SET holder = NULL, state = 'stopped', journal = 0, exit = ?, used_at = ?,
                          servers = coalesce(servers, ?)
                      WHERE id = ? AND holder IS NOT NULL";
        self.writer.write(vec![sql!(update, Json(exit), now(), Json(servers), id)], Durability::Synced).await
    }

    /// The MCP servers as they were when the session's last sandbox stopped.
    pub async fn servers(&self, id: &SessionId) -> Result<McpStatus> {
        let select = sql!("SELECT servers FROM sessions WHERE id = ? AND servers IS NOT NULL", id);
        let status = self.row(select, |row| row.json("servers")).await?;
        Ok(McpStatus { running: false, ..status.unwrap_or_default() })
    }

    /// The terminal's last lines when the session's last sandbox stopped.
    pub async fn logs(&self, id: &SessionId) -> Result<Vec<String>> {
        let select = sql!("SELECT logs FROM sessions WHERE id = ? AND logs IS NOT NULL", id);
        Ok(self.row(select, |row| row.json("logs")).await?.unwrap_or_default())
    }
}
