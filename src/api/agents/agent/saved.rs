//! `/v1/agents`: the definitions that a key has saved.

use std::collections::BTreeMap;

use axum::extract::State;
use moorage_protocol::failure::{Code, Failure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{AgentView, Definition};
use crate::access::Caller;
use crate::api::agents::vaults::Deleted;
use crate::api::openai::page::{ItemList, Paging};
use crate::api::{ApiError, AppState, ErrorBody, Json, Path, Query};
use crate::saved_agents::SavedAgent;

#[derive(Serialize, ToSchema)]
pub struct Agent {
    object: &'static str,
    #[serde(flatten)]
    agent: AgentView,
    /// Without its variables and setup commands.
    default_environment: Option<Value>,
    metadata: BTreeMap<String, String>,
    created_at: i64,
    updated_at: i64,
}

impl Agent {
    fn new(state: &AppState, saved: &SavedAgent) -> Result<Self, Failure> {
        let definition = Definition::of_saved(saved)?;
        Ok(Self {
            object: "agent",
            agent: definition.view(saved.id.to_string(), &state.config(), true),
            default_environment: definition.default_environment.map(|environment| environment.render_default()),
            metadata: definition.metadata.unwrap_or_default(),
            created_at: saved.created_at / 1000,
            updated_at: saved.updated_at / 1000,
        })
    }
}

impl Definition {
    pub fn of_saved(saved: &SavedAgent) -> Result<Self, Failure> {
        // The parser's message could quote a secret.
        let damaged = |_| Failure::internal(format_args!("the saved agent {} is damaged", saved.id));
        Self::deserialize(&saved.definition).map_err(damaged)
    }

    async fn into_saved(self, state: &AppState, caller: &Caller) -> Result<Value, Failure> {
        self.resolve(&state.config(), caller).await?;
        self.mcp_tools().try_for_each(|tool| tool.check_saved())?;
        self.default_environment.iter().try_for_each(|environment| environment.check())?;
        Ok(json!(self))
    }
}

/// Save an agent
#[utoipa::path(post, path = "/v1/agents", tag = "Agents", request_body = Definition,
    responses((status = 200, body = Agent), (status = "default", body = ErrorBody)))]
pub async fn create_agent(
    State(state): State<AppState>,
    caller: Caller,
    Json(definition): Json<Definition>,
) -> Result<Json<Agent>, ApiError> {
    let saved = state.saved_agents.create(&caller, definition.into_saved(&state, &caller).await?).await?;
    Ok(Json(Agent::new(&state, &saved)?))
}

/// List the agents that this key has saved
#[utoipa::path(get, path = "/v1/agents", tag = "Agents", params(Paging),
    responses((status = 200, body = ItemList<Agent>), (status = "default", body = ErrorBody)))]
pub async fn list_agents(
    State(state): State<AppState>,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<ItemList<Agent>>, ApiError> {
    let mut page = Vec::new();
    for id in paging.select(state.saved_agents.ids(&caller).await?, |id| id.as_str())? {
        match state.saved_agents.find(&caller, id.as_str()).await {
            Err(deleted) if deleted.code == Code::NotFound => {}
            saved => page.push(Agent::new(&state, &saved?)?),
        }
    }
    Ok(Json(ItemList::new(page, paging.limit()?, |agent| &agent.agent.id)))
}

/// Get a saved agent
#[utoipa::path(get, path = "/v1/agents/{id}", tag = "Agents", params(("id" = String, Path)),
    responses((status = 200, body = Agent), (status = "default", body = ErrorBody)))]
pub async fn get_agent(
    State(state): State<AppState>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Agent>, ApiError> {
    Ok(Json(Agent::new(&state, &state.saved_agents.find(&caller, &id).await?)?))
}

/// Change a saved agent
///
/// A field that is left out stays, and a null clears it. The agent's sessions keep what they have.
#[utoipa::path(post, path = "/v1/agents/{id}", tag = "Agents", params(("id" = String, Path)), request_body = Definition,
    responses((status = 200, body = Agent), (status = "default", body = ErrorBody)))]
pub async fn update_agent(
    State(state): State<AppState>,
    caller: Caller,
    Path(id): Path<String>,
    Json(changes): Json<Map<String, Value>>,
) -> Result<Json<Agent>, ApiError> {
    let _lock = state.lock_for_update(id.as_str()).await?;
    let mut saved = state.saved_agents.find(&caller, &id).await?;
    saved.definition = Definition::of_saved(&saved)?.changed(changes)?.into_saved(&state, &caller).await?;
    Ok(Json(Agent::new(&state, &state.saved_agents.update(saved).await?)?))
}

/// Delete a saved agent
///
/// Its sessions go on.
#[utoipa::path(delete, path = "/v1/agents/{id}", tag = "Agents", params(("id" = String, Path)),
    responses((status = 200, body = Deleted), (status = "default", body = ErrorBody)))]
pub async fn delete_agent(
    State(state): State<AppState>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Deleted>, ApiError> {
    state.saved_agents.delete(&caller, &id).await?;
    Ok(Json(Deleted::new(&id, "agent.deleted")))
}
