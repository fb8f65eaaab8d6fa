//! One model call, tried until it has given a whole message.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use eventsource_stream::Eventsource;
use futures::StreamExt;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::dialect::{self, Answer, Delta, Dialect};
use super::request;
use super::tools::Policy;
use crate::runner::agents::asking::{MAX_MESSAGE_BYTES, Tries};
use crate::runner::agents::refused::Refused;
use crate::runner::reply::Reply;
use crate::runner::uplink::{ModelCall, Uplink};
use crate::turn::{Settings, Usage};

/// An agent gives up on a call that is silent for a minute.
const PING_EVERY: Duration = Duration::from_secs(20);

/// A call of the agent's, which waits for the events of a stream or for any other response.
pub struct Incoming {
    pub call: ModelCall,
    pub caller: oneshot::Sender<Result<String, Response>>,
}

pub fn router() -> (Router, mpsc::Receiver<Incoming>) {
    let (sender, calls) = mpsc::channel(16);
    (Router::new().fallback(receive).with_state(sender), calls)
}

async fn receive(
    State(calls): State<mpsc::Sender<Incoming>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if method != Method::POST {
        return StatusCode::NOT_FOUND.into_response();
    }
    let (caller, mut answered) = oneshot::channel();
    let streams = dialect::streams(&uri, &body);
    let _ = calls.send(Incoming { call: ModelCall { method, uri, headers, body }, caller }).await;
    let events = match timeout(if streams { PING_EVERY } else { Duration::MAX }, &mut answered).await {
        Ok(Ok(Ok(events))) => Body::from(events),
        Ok(Ok(Err(response))) => return response,
        Ok(Err(_)) => return Refused::new(StatusCode::BAD_REQUEST, "The turn is over.").into_response(),
        // A blank line is the only ping that Google's SDK can read.
        Err(_) => Body::from_stream(async_stream::stream! {
            loop {
                yield Ok::<_, Infallible>("\n".to_owned());
                if let Ok(events) = timeout(PING_EVERY, &mut answered).await {
                    break yield Ok(events.ok().and_then(Result::ok).unwrap_or_default());
                }
            }
        }),
    };
    ([(header::CONTENT_TYPE, "text/event-stream")], events).into_response()
}

/// Fills `answer`, in as many [`Tries`] as that takes.
pub async fn ask(
    uplink: &Uplink,
    dialect: &dyn Dialect,
    call: &ModelCall,
    preferred: Option<&ModelCall>,
    answer: &mut Answer,
    mut reply: Option<&mut Reply>,
) -> Result<(), Refused> {
    let mut tries = Tries::new(uplink, call, preferred);
    while let Err(refused) = attempt(uplink, dialect, tries.begin(), answer, reply.as_deref_mut()).await {
        let used = std::mem::take(answer).counts.usage(dialect.protocol());
        tries.failed(refused, used, reply.as_deref_mut()).await?;
    }
    Ok(())
}

async fn attempt(
    uplink: &Uplink,
    dialect: &dyn Dialect,
    call: &ModelCall,
    answer: &mut Answer,
    mut reply: Option<&mut Reply>,
) -> Result<(), Refused> {
    let response = uplink.call_model(call).await.map_err(Refused::broken)?;
    if !response.status().is_success() {
        return Err(Refused::read(response).await);
    }
    let body = http_body_util::Limited::new(response.into_body(), MAX_MESSAGE_BYTES);
    let mut events = Body::new(body).into_data_stream().eventsource();
    while !answer.is_over
        && let Some(event) = events.next().await
    {
        let event = event.map_err(Refused::broken)?;
        answer.events += &dialect::frame(&event.event, &event.data);
        if event.data == "[DONE]" {
            break;
        }
        let event = serde_json::from_str::<serde_json::Map<_, _>>(&event.data).map_err(Refused::broken)?.into();
        answer.counts.take_in(&event);
        dialect.read(event, answer)?;
        for delta in std::mem::take(&mut answer.deltas) {
            match (delta, &mut reply) {
                (Delta::Block, Some(reply)) => reply.next_block(),
                (Delta::Text(text), Some(reply)) => reply.text(&text).await,
                (Delta::Thinking(text), Some(reply)) => reply.reasoning(&text).await,
                (_, None) => {}
            }
        }
        // The caller ends a halted call, and must get the chance before more of it is taken in.
        if reply.as_ref().is_some_and(|reply| reply.cut.is_some()) {
            std::future::pending::<()>().await;
        }
    }
    answer.stop.map(drop).ok_or_else(|| Refused::broken("it ended early"))
}

/// Makes a call that is not the main conversation's, and gives what it used.
pub async fn aside(uplink: Uplink, policy: Arc<Policy>, mut body: Value, incoming: Incoming) -> Usage {
    let Incoming { mut call, caller } = incoming;
    let known = dialect::of(call.uri.path()).filter(|_| body.is_object());
    if let Some(dialect) = known {
        request::apply(dialect, &mut body, &policy, &Settings::default());
        call.body = body.to_string().into();
    }
    let mut answer = Answer::default();
    let answered = match known.filter(|_| dialect::streams(&call.uri, &call.body)) {
        Some(dialect) => ask(&uplink, dialect, &call, None, &mut answer, None).await.map(|()| {
            match answer.calls.iter().find(|call| policy.asks || !policy.permits(&call.name)) {
                Some(call) => {
                    let text = format!("I cannot go on: the tool {} may not be used here.", call.name);
                    Ok(dialect.says(&text, &[], answer.counts.usage(dialect.protocol())))
                }
                None => Ok(std::mem::take(&mut answer.events)),
            }
        }),
        None => whole(&uplink, &call, &mut answer).await.map(Err),
    };
    let _ = caller.send(answered.unwrap_or_else(|refused| Err(refused.into_response())));
    known.map(|dialect| answer.counts.usage(dialect.protocol())).unwrap_or_default()
}

async fn whole(uplink: &Uplink, call: &ModelCall, answer: &mut Answer) -> Result<Response, Refused> {
    let (head, body) = uplink.call_model(call).await.map_err(Refused::broken)?.into_parts();
    let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await.map_err(Refused::broken)?;
    answer.counts.read(&body);
    Ok(Response::from_parts(head, body.into()))
}
