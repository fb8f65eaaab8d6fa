//! Responses over a WebSocket, one after the other.

use std::io;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use futures::StreamExt;
use futures::stream::BoxStream;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use super::draft::Draft;
use super::events::Frame;
use super::held::{Continuation, Held};
use super::params::ResponseParams;
use super::start::{Started, start};
use super::stored::{Lineage, Previous, Stored};
use crate::access::Caller;
use crate::api::message_socket::{self, MessageSocket};
use crate::api::openai::request::{DeclaredTools, RequestBody, quote};
use crate::api::{ApiError, AppState, ErrorBody, Linker, Payload, auth, parse_json};
use crate::session::{Delivery, Target, TurnRequest};
use crate::{heavy, store};

/// Open Responses sets this limit. A response that is running then is finished first.
const LIFETIME: Duration = Duration::from_hours(1);
const MAX_STREAM_ID_BYTES: usize = 256;

/// Create responses over a WebSocket
///
/// Each message is a request's body with `"type": "response.create"`, and is answered with the events of a stream.
#[utoipa::path(get, path = "/v1/responses", tag = "OpenAI",
    responses((status = 101, description = "The WebSocket is open."), (status = "default", body = ErrorBody)))]
pub async fn open_socket(
    State(state): State<AppState>,
    caller: Caller,
    linker: Linker,
    request: Request,
) -> Result<Response, ApiError> {
    auth::check_origin(&state.config(), request.headers())?;
    let mut headers = request.headers().clone();
    // These describe one request, and would make each message a retry of the first.
    headers.remove("idempotency-key");
    headers.remove("x-stainless-retry-count");
    let connection = Connection { state, linker, headers, held: Held::default() };
    Ok(message_socket::accept(request, caller.id(), |socket| connection.serve(socket))?)
}

struct Connection {
    state: AppState,
    linker: Linker,
    /// Those of the upgrade, which apply to every message.
    headers: HeaderMap,
    held: Held,
}

/// The fields of a message that say what to do with the rest.
#[derive(Default, Deserialize)]
#[serde(expecting = "an object with `\"type\": \"response.create\"`")]
struct Envelope {
    r#type: Option<String>,
    previous_response_id: Option<String>,
    /// Each event of the answer repeats it.
    stream_id: Option<String>,
    /// If false, the message is a warm-up: its input waits for the response that follows it.
    generate: Option<bool>,
}

/// A response that has begun.
struct Answer {
    id: String,
    frames: BoxStream<'static, Frame>,
    /// What HTTP would say in headers.
    headers: Map<String, Value>,
    /// What the connection keeps of it.
    continuation: Option<Continuation>,
}

impl Connection {
    async fn serve(mut self, mut socket: MessageSocket) -> io::Result<CloseCode> {
        let end = Instant::now() + LIFETIME;
        loop {
            let message = tokio::select! {
                biased;
                () = self.state.closing.cancelled() => return Ok(CloseCode::Away),
                () = sleep_until(end) => {
                    let message = "A connection may last 60 minutes. Open a new one.";
                    let mut error = error_event(&Failure::new(Code::InvalidRequest, message).into());
                    error["error"]["code"] = "websocket_connection_limit_reached".into();
                    return socket.send(&error.to_string()).await.map(|()| CloseCode::Normal);
                }
                message = timeout(self.state.config().sessions.heartbeat, socket.next()) => message,
            };
            match message {
                Err(_) => socket.ping().await?,
                Ok(None) => return Ok(CloseCode::Normal),
                Ok(Some(Err(failure))) => {
                    let code = if failure.code == Code::RequestTooLarge { CloseCode::Size } else { CloseCode::Policy };
                    return socket.send(&error_event(&failure.into()).to_string()).await.map(|()| code);
                }
                Ok(Some(Ok(message))) => {
                    if let Some(code) = self.answer(message, &socket).await? {
                        return Ok(code);
                    }
                }
            }
        }
    }

    /// Sends one message's events or its error. It returns a code if the connection must close.
    async fn answer(&mut self, message: Payload, socket: &MessageSocket) -> io::Result<Option<CloseCode>> {
        // The key may have been revoked since the upgrade, and each message counts as a request.
        let caller = auth::admit(&self.state, &self.headers).await;
        let is_revoked = caller.as_ref().is_err_and(|failure| failure.code == Code::InvalidApiKey);
        let mut envelope = Envelope::default();
        let begun = heavy::sized(message.0.len(), async {
            let read = Envelope::read(&message).map(|read| envelope = read);
            let caller = caller?;
            read?;
            self.begin(&caller, &envelope, message).await
        });
        let begun = begun.await;
        let mut fields = Map::from_iter(envelope.stream_id.map(|id| ("stream_id".to_owned(), id.into())));
        let has_succeeded = match begun {
            Ok(answer) => self.send(answer, fields, socket).await?,
            Err(error) => {
                fields.extend(error_event(&error).as_object().cloned().unwrap_or_default());
                socket.send(&Value::from(fields).to_string()).await?;
                false
            }
        };
        if let Some(id) = envelope.previous_response_id.filter(|_| !has_succeeded) {
            self.held.remove(&id);
        }
        Ok(is_revoked.then_some(CloseCode::Policy))
    }

    async fn begin(&self, caller: &Caller, envelope: &Envelope, message: Payload) -> Result<Answer, ApiError> {
        let mut request: RequestBody = parse_json(&message.0)?;
        if request.background == Some(true) {
            return Err(Failure::invalid("background", "Create a background response with POST /v1/responses.").into());
        }
        request.others.retain(|name, _| !matches!(name.as_str(), "type" | "stream_id" | "generate"));
        request.stream = Some(true);
        let mut from = self.continuation(caller, envelope.previous_response_id.as_deref()).await?;
        from.input.append(&mut request.input);
        if envelope.generate == Some(false) {
            from.bytes += message.0.len();
            return Ok(self.warm_up(caller, &request, from)?);
        }
        request.input = from.input;
        request.lineage = from.previous.map_or(Lineage::First, Lineage::After);

        let Started { draft, mut renderer, reply_headers, is_one_shot } =
            Box::pin(start(&self.state, caller, &self.linker, &self.headers, request, message)).await?;
        let heartbeat = self.state.config().sessions.heartbeat;
        renderer.ready(heartbeat).await;
        let renderer = renderer.or_status()?;
        let continuation = (!draft.response.params.store && !is_one_shot).then(|| continuing(draft.as_previous()));
        let (id, headers) = (draft.response.id.clone(), reply_headers.also_ignored(renderer.ignored()).fields());
        Ok(Answer { id, frames: draft.frames(renderer, 0, heartbeat).boxed(), headers, continuation })
    }

    async fn continuation(&self, caller: &Caller, id: Option<&str>) -> Result<Continuation, Failure> {
        let Some(id) = id.filter(|id| !id.is_empty()) else { return Ok(Continuation::default()) };
        if let Some(held) = self.held.get(id) {
            return Ok(held);
        }
        let stored = Stored::find(&self.state, caller, id).await.map_err(|failure| match failure.code {
            Code::NotFound => failure.at("previous_response_id"),
            _ => failure,
        })?;
        Ok(continuing(stored.draft.as_previous()))
    }

    fn warm_up(&self, caller: &Caller, request: &RequestBody, from: Continuation) -> Result<Answer, Failure> {
        let model = request.model.as_deref().unwrap_or_default();
        caller.check_profile(&self.state.config().resolve(model)?.profile.name)?;
        let turn = TurnRequest::new(model, Target::ByHistory, Vec::new(), Delivery::Stream);
        let params = ResponseParams::new(request, &turn, DeclaredTools::default(), Vec::new(), false);
        let draft = Draft::new(&TurnId::random(), store::now() / 1000, params);
        let id = draft.response.id.clone();
        let frames = futures::stream::iter(draft.without_output()).boxed();
        Ok(Answer { id, frames, headers: Map::new(), continuation: Some(from) })
    }

    /// Returns whether the response has ended without a failure.
    async fn send(
        &mut self,
        mut answer: Answer,
        fields: Map<String, Value>,
        socket: &MessageSocket,
    ) -> io::Result<bool> {
        let mut first_fields = fields.clone();
        first_fields.insert("headers".into(), answer.headers.into());
        let mut has_failed = false;
        while let Some(frame) = answer.frames.next().await {
            let Frame::Event { kind, json } = frame else { continue };
            match kind {
                // `response.failed` has ended the answer, and a client would take this for that of its next message.
                "error" => has_failed = true,
                "response.created" => socket.send(&with_fields(json, &first_fields)).await?,
                _ => socket.send(&with_fields(json, &fields)).await?,
            }
        }
        if let Some(continuation) = answer.continuation.filter(|_| !has_failed) {
            self.held.insert(answer.id, continuation);
        }
        Ok(!has_failed)
    }
}

impl Envelope {
    fn read(message: &Payload) -> Result<Self, Failure> {
        let envelope: Self = parse_json(&message.0)?;
        let kind = envelope.r#type.as_deref().unwrap_or_default();
        if kind != "response.create" {
            let message = format!("A message's `type` must be `response.create`, not {}.", quote(kind));
            return Err(Failure::invalid("type", message));
        }
        if envelope.stream_id.as_ref().is_some_and(|id| id.len() > MAX_STREAM_ID_BYTES) {
            return Err(Failure::invalid("stream_id", format!("`stream_id` may have {MAX_STREAM_ID_BYTES} bytes.")));
        }
        Ok(envelope)
    }
}

fn continuing(previous: Previous) -> Continuation {
    Continuation { bytes: previous.system.iter().map(String::len).sum(), previous: Some(previous), input: Vec::new() }
}

/// An error in the form of Open Responses, with the status and the headers that HTTP would have.
fn error_event(error: &ApiError) -> Value {
    let ErrorBody { error: detail } = error.body();
    let mut event = json!({"type": "error", "status": error.status().as_u16(), "error": detail});
    if detail.code == Code::NotFound && detail.param.as_deref() == Some("previous_response_id") {
        event["status"] = 400.into();
        event["error"]["code"] = "previous_response_not_found".into();
    }
    let headers = error.headers().into_iter().map(|(name, value)| (name.to_owned(), Value::from(value)));
    event["error"]["headers"] = Map::from_iter(headers).into();
    event
}

/// Adds fields to the text of a JSON object, which may be too large to parse again.
fn with_fields(mut json: String, fields: &Map<String, Value>) -> String {
    for (name, value) in fields {
        json.insert_str(json.len() - 1, &format!(",\"{name}\":{value}"));
    }
    json
}
