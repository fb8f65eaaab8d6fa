//! The client's side of the Agent Client Protocol, on an agent's pipes.

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    AgentCapabilities, CancelNotification, CloseSessionRequest, ContentBlock, Implementation, InitializeRequest,
    LoadSessionRequest, McpServer, McpServerHttp, NewSessionRequest, PermissionOptionKind, PromptRequest,
    PromptResponse, RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
    ResumeSessionRequest, SelectedPermissionOutcome, SessionConfigKind, SessionConfigOption,
    SessionConfigOptionCategory, SessionNotification, SessionUpdate, SetSessionConfigOptionRequest, ToolCallUpdate,
};
use agent_client_protocol::{Agent, Client, Lines, UntypedMessage, on_receive_notification, on_receive_request};
use anyhow::{Context, anyhow, ensure};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::link::{VERSION, place};
use crate::mcp::AGENT_SERVER;
use crate::runner::agents::piped::Pipes;

/// What an agent says unasked, in order.
pub enum Notice {
    Update(Box<SessionUpdate>),
    /// It asks whether a tool may run. No answer cancels the call.
    Permission(Box<ToolCallUpdate>, oneshot::Sender<bool>),
}

pub struct Connection {
    pub abilities: AgentCapabilities,
    agent: ConnectionTo<Agent>,
    servers: Vec<McpServer>,
    /// The open session, and its choice of a model if it has one.
    current: Option<(String, Option<SessionConfigOption>)>,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    /// With nobody to hear the notices, every tool is allowed.
    pub async fn greet(pipes: Pipes, mcp: Option<&str>, notices: Option<mpsc::Sender<Notice>>) -> anyhow::Result<Self> {
        let (connected, agent) = oneshot::channel();
        let updates = notices.clone();
        let client = Client
            .v1()
            .on_receive_notification(
                async move |notification: SessionNotification, _| {
                    if let Some(updates) = &updates {
                        let _ = updates.send(Notice::Update(Box::new(notification.update))).await;
                    }
                    Ok(())
                },
                on_receive_notification!(),
            )
            .on_receive_request(
                async move |request: RequestPermissionRequest, responder, _| {
                    responder.respond(RequestPermissionResponse::new(permit(request, notices.as_ref()).await))
                },
                on_receive_request!(),
            )
            .connect_with(Lines::new(pipes.input, pipes.output), async move |agent: ConnectionTo<Agent>| {
                let _ = connected.send(agent);
                std::future::pending::<Result<(), agent_client_protocol::Error>>().await
            });
        let task = AbortOnDropHandle::new(tokio::spawn(async move { drop(client.await) }));
        let agent = agent.await.context("it closed its output")?;
        let hello = InitializeRequest::new(ProtocolVersion::V1).client_info(Implementation::new("moorage", VERSION));
        let abilities = agent.send_request(hello).block_task().await.map_err(said)?.agent_capabilities;
        let servers = Vec::from_iter(mcp.map(|url| McpServer::Http(McpServerHttp::new(AGENT_SERVER, url))));
        ensure!(
            servers.is_empty() || abilities.mcp_capabilities.http,
            "it cannot use MCP servers over HTTP, so its profile and image must have none"
        );
        Ok(Self { abilities, agent, servers, current: None, _task: task })
    }

    pub fn can_resume(&self) -> bool {
        self.abilities.load_session || self.abilities.session_capabilities.resume.is_some()
    }

    /// Opens a stored session or a new one, and closes the one before.
    pub async fn open(&mut self, stored: Option<&str>) -> anyhow::Result<()> {
        let (agent, servers, can) = (&self.agent, self.servers.clone(), &self.abilities.session_capabilities);
        if let Some((left, _)) = self.current.take().filter(|_| can.close.is_some()) {
            let _ = agent.send_request(CloseSessionRequest::new(left)).block_task().await;
        }
        let (id, options) = match stored.map(str::to_owned) {
            None => {
                let request = NewSessionRequest::new(place::WORKSPACE).mcp_servers(servers);
                let new = agent.send_request(request).block_task().await.map_err(said)?;
                (new.session_id.to_string(), new.config_options)
            }
            Some(id) if can.resume.is_some() => {
                let request = ResumeSessionRequest::new(id.clone(), place::WORKSPACE).mcp_servers(servers);
                (id, agent.send_request(request).block_task().await.map_err(said)?.config_options)
            }
            Some(id) => {
                let request = LoadSessionRequest::new(id.clone(), place::WORKSPACE).mcp_servers(servers);
                (id, agent.send_request(request).block_task().await.map_err(said)?.config_options)
            }
        };
        let is_model = |option: &SessionConfigOption| option.category == Some(SessionConfigOptionCategory::Model);
        self.current = Some((id, options.into_iter().flatten().find(is_model)));
        Ok(())
    }

    pub fn session(&self) -> anyhow::Result<String> {
        Ok(self.current.as_ref().context("it has no session")?.0.clone())
    }

    /// The model that the session had when it was opened.
    pub fn first_model(&self) -> Option<String> {
        match &self.current.as_ref()?.1.as_ref()?.kind {
            SessionConfigKind::Select(select) => Some(select.current_value.to_string()),
            _ => None,
        }
    }

    pub async fn choose_model(&self, model: &str) -> anyhow::Result<()> {
        let (session, option) = self.current.as_ref().context("it has no session")?;
        let chosen = match option {
            Some(option) => {
                let request = SetSessionConfigOptionRequest::new(session.clone(), option.id.clone(), model);
                self.agent.send_request(request).block_task().await.map(drop)
            }
            // The protocol's older way.
            None => {
                let params = json!({"sessionId": session, "modelId": model});
                let request = UntypedMessage { method: "session/set_model".into(), params };
                self.agent.send_request(request).block_task().await.map(drop)
            }
        };
        chosen.map_err(said).with_context(|| format!("it does not take the model {model}"))
    }

    pub async fn prompt(
        &self,
        session: &str,
        blocks: Vec<ContentBlock>,
        cancel: &CancellationToken,
    ) -> anyhow::Result<PromptResponse> {
        let request = PromptRequest::new(session.to_owned(), blocks);
        let mut response = std::pin::pin!(self.agent.send_request(request).block_task());
        if let Some(response) = cancel.run_until_cancelled(&mut response).await {
            return response.map_err(said);
        }
        self.agent.send_notification(CancelNotification::new(session.to_owned())).map_err(said)?;
        response.await.map_err(said)
    }
}

/// Chooses the option for this one call, where there is one.
async fn permit(request: RequestPermissionRequest, notices: Option<&mpsc::Sender<Notice>>) -> RequestPermissionOutcome {
    let (answer, answered) = oneshot::channel();
    match notices {
        Some(notices) => drop(notices.send(Notice::Permission(Box::new(request.tool_call), answer)).await),
        None => drop(answer.send(true)),
    }
    let kinds = match answered.await {
        Ok(true) => [PermissionOptionKind::AllowOnce, PermissionOptionKind::AllowAlways],
        Ok(false) => [PermissionOptionKind::RejectOnce, PermissionOptionKind::RejectAlways],
        Err(_) => return RequestPermissionOutcome::Cancelled,
    };
    match kinds.iter().find_map(|kind| request.options.iter().find(|option| option.kind == *kind)) {
        Some(option) => RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id.clone())),
        None => RequestPermissionOutcome::Cancelled,
    }
}

fn said(error: agent_client_protocol::Error) -> anyhow::Error {
    anyhow!("{}{}", error.message, error.data.map(|data| format!(" {data}")).unwrap_or_default())
}
