//! Changing a session.

use std::collections::BTreeMap;

use axum::extract::State;
use moorage_protocol::failure::Failure;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::AgentSession;
use super::options::{self, SpendControl, in_agent};
use crate::access::Caller;
use crate::api::agents::agent::{Definition, Resolved};
use crate::api::agents::environments;
use crate::api::openai::request::{labels, unsupported};
use crate::api::sessions::{InPath, Session};
use crate::api::{ApiError, AppState, ErrorBody, Json};
use crate::id::SessionId;
use crate::store::{SessionAgent, SessionRecord};

const CHANGEABLE_IN_AGENT: [&str; 4] = ["model", "reasoning", "service_tier", "tools"];

/// A field that is left out stays, and a null clears it. Any other field is refused.
#[derive(Deserialize, ToSchema)]
pub struct UpdateAgentSession {
    /// Its `model`, `reasoning`, `service_tier` and `tools`, for the turns to come.
    #[schema(value_type = Option<Object>)]
    agent: Option<Map<String, Value>>,
    #[serde(default)]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    metadata: Field<BTreeMap<String, String>>,
    #[serde(default)]
    #[schema(value_type = Option<SpendControl>)]
    spend_control: Field<SpendControl>,
    /// Only those that it has.
    #[serde(default)]
    #[schema(value_type = Option<Vec<String>>)]
    vault_ids: Field<Vec<String>>,
    #[serde(flatten)]
    #[schema(ignore)]
    others: Map<String, Value>,
}

#[derive(Default)]
enum Field<T> {
    #[default]
    Kept,
    Set(Option<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Field<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Option::deserialize(from).map(Self::Set)
    }
}

impl<T> Field<T> {
    fn try_map<U>(self, read: impl FnOnce(Option<T>) -> Result<Option<U>, Failure>) -> Result<Field<U>, Failure> {
        match self {
            Self::Kept => Ok(Field::Kept),
            Self::Set(value) => read(value).map(Field::Set),
        }
    }
}

impl UpdateAgentSession {
    /// The agent is changed first, since nothing else can be refused once it has been read.
    async fn apply(self, state: AppState, caller: Caller, id: SessionId) -> Result<(), Failure> {
        options::refuse_others(&self.others)?;
        let metadata = self.metadata.try_map(|metadata| labels(metadata.as_ref()))?;
        let cap = self.spend_control.try_map(options::cap)?;
        let _lock = state.lock_for_update(id.as_str()).await?;
        let session = state.sessions.get(&id).await?;
        if let Field::Set(ids) = self.vault_ids
            && ids.unwrap_or_default() != environments::vault_ids(&session)
        {
            return Err(unsupported("vault_ids", "A session keeps the vaults that it was made with. Make a new one."));
        }
        if let Some(changes) = self.agent.filter(|changes| !changes.is_empty()) {
            change_agent(&state, &caller, &session, changes).await.map_err(in_agent)?;
        }
        if let Field::Set(cap) = cap {
            state.sessions.set_budget(&id, cap).await?;
        }
        if let Field::Set(metadata) = metadata {
            state.sessions.set_metadata(&id, metadata.as_ref()).await?;
        }
        Ok(())
    }
}

async fn change_agent(
    state: &AppState,
    caller: &Caller,
    session: &SessionRecord,
    mut changes: Map<String, Value>,
) -> Result<(), Failure> {
    if let Some(name) = changes.keys().find(|name| !CHANGEABLE_IN_AGENT.contains(&name.as_str())) {
        let message = "Only the agent's `model`, `reasoning`, `service_tier` and `tools` can change in a session.";
        return Err(unsupported(format!("{name:.100}"), message));
    }
    // Without `effort`, the session keeps its own.
    changes.retain(|name, value| name != "reasoning" || value.as_object().is_none_or(|fields| !fields.is_empty()));
    let SessionAgent { id, front_data } = state.sessions.session_agent(&session.id).await?;
    let before = Definition::of_session(&state.config(), session, front_data)?;
    let after = before.changed(changes)?;
    let servers = |definition: &Definition| Vec::from_iter(definition.mcp_tools().map(|tool| tool.render(false)));
    if servers(&before) != servers(&after) {
        let message = "A session keeps the MCP servers that it was made with, so `tools` must list the same ones.";
        return Err(unsupported("tools", message));
    }
    let Resolved { choice, settings, .. } = after.resolve(&state.config(), caller).await?;
    let drops_pinned_model = session.spec.model.is_some() && choice.model.is_none();
    if choice.profile.name != session.profile || drops_pinned_model {
        state.sessions.change_profile(caller, session, &choice.profile.name).await.map_err(|it| it.at("model"))?;
    }
    state.sessions.set_settings(&session.id, settings).await?;
    state.sessions.set_session_agent(&session.id, &SessionAgent { id, front_data: Some(after.front_data()) }).await
}

/// Change a session's agent, spending limit or metadata
#[utoipa::path(post, path = "/v1/agents/sessions/{id}", tag = "Agents", params(InPath), request_body = UpdateAgentSession,
    responses((status = 200, body = AgentSession), (status = "default", body = ErrorBody)))]
pub async fn update_agent_session(
    State(state): State<AppState>,
    caller: Caller,
    Session(session): Session,
    Json(body): Json<UpdateAgentSession>,
) -> Result<Json<AgentSession>, ApiError> {
    state.sessions.run_to_end(body.apply(state.clone(), caller, session.id.clone())).await?;
    Ok(Json(AgentSession::load(&state, &session.id).await?))
}
