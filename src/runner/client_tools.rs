//! The MCP server through which an agent calls the client's tools.
//!
//! It has one tool, the conduit, and a driver shows the model the turn's real tools in its place. An agent's own copy
//! of an MCP tool list lags behind a change, keeps removed tools and cuts descriptions; a list of one never changes.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ListToolsResult, PaginatedRequestParams,
    ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::link::MAX_ORDER_BYTES;

pub const SERVER: &str = "client";
pub const PATH: &str = "/mcp/client";
const CONDUIT: &str = "call";

/// The open calls by id, each with its result once the client has sent it. A result may come before its call does.
#[derive(Clone, Default)]
pub struct ClientTools {
    calls: watch::Sender<HashMap<String, Option<CallToolResult>>>,
}

/// The conduit's input for a call of the client's tool `name`.
pub fn conduit_input(id: &str, name: &str, arguments: Value) -> Value {
    json!({"id": id, "name": name, "arguments": arguments})
}

impl ClientTools {
    pub fn router(&self) -> Router {
        let tools = self.clone();
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_max_request_body_bytes(MAX_ORDER_BYTES);
        let service =
            StreamableHttpService::new(move || Ok(tools.clone()), Arc::new(NeverSessionManager::default()), config);
        Router::new().route_service(PATH, service)
    }

    /// These calls, and no others, will block until they are answered.
    pub fn expect<'a>(&self, ids: impl Iterator<Item = &'a String>) {
        self.calls.send_replace(ids.map(|id| (id.clone(), None)).collect());
    }

    pub fn answer(&self, id: String, text: String, is_error: bool) {
        let content = vec![ContentBlock::text(text)];
        let result = if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) };
        self.calls.send_modify(|calls| drop(calls.insert(id, Some(result))));
    }
}

impl ServerHandler for ClientTools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let schema = Map::from_iter([("type".to_owned(), json!("object"))]);
        Ok(ListToolsResult::with_all_items(vec![Tool::new(CONDUIT, "Calls a tool of the client.", schema)]))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let id = request.arguments.as_ref().and_then(|input| input.get("id")?.as_str()).unwrap_or_default();
        let mut calls = self.calls.subscribe();
        let answered = calls.wait_for(|calls| !matches!(calls.get(id), Some(None)));
        let result = context.ct.run_until_cancelled(answered).await.and_then(|calls| calls.ok()?.get(id)?.clone());
        result.map(Into::into).ok_or_else(|| ErrorData::invalid_params("The client has no such open call.", None))
    }
}
