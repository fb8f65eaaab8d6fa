//! One model call, tried until it has given a whole message.
//!
//! The reply's tokens go to the journal as they come, but the CLI gets a message only when it is whole. So it never
//! runs a tool of a message that then breaks, and what it remembers can be made exactly what the client was sent.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use eventsource_stream::Eventsource;
use futures::StreamExt;
use serde_json::Value;
use tokio::sync::oneshot;

use super::message::{Answer, Delta, usage_of};
use super::request::Request;
use crate::runner::agents::asking::{MAX_MESSAGE_BYTES, Tries};
use crate::runner::agents::refused::Refused;
use crate::runner::reply::Reply;
use crate::runner::uplink::{ModelCall, Uplink};
use crate::turn::Usage;

const PING_EVERY: Duration = Duration::from_secs(10);
const PING: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

/// The CLI's side of a model call.
pub struct Caller {
    head: Option<oneshot::Sender<Response>>,
    events: Option<oneshot::Sender<String>>,
}

impl Caller {
    pub fn new() -> (Self, oneshot::Receiver<Response>) {
        let (head, response) = oneshot::channel();
        (Self { head: Some(head), events: None }, response)
    }

    pub fn has_begun(&self) -> bool {
        self.head.is_none()
    }

    pub fn respond(&mut self, response: Response) {
        if let Some(head) = self.head.take() {
            let _ = head.send(response);
        }
    }

    /// Sends the head of a stream, and pings until its events are there.
    fn begin(&mut self, mut headers: HeaderMap) {
        if self.has_begun() {
            return;
        }
        let (sender, mut events) = oneshot::channel();
        let body = async_stream::stream! {
            loop {
                match tokio::time::timeout(PING_EVERY, &mut events).await {
                    Ok(events) => break yield events.unwrap_or_default(),
                    Err(_) => yield PING.to_owned(),
                }
            }
        };
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::TRANSFER_ENCODING);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        self.events = Some(sender);
        self.respond((headers, Body::from_stream(body.map(Ok::<_, Infallible>))).into_response());
    }

    pub fn finish(mut self, events: String) {
        self.begin(HeaderMap::new());
        if let Some(sender) = self.events {
            let _ = sender.send(events);
        }
    }

    /// Ends when the CLI has hung up.
    async fn left(&mut self) {
        match (&mut self.head, &mut self.events) {
            (Some(head), _) => head.closed().await,
            (None, Some(events)) => events.closed().await,
            (None, None) => {}
        }
    }
}

/// Fills `answer`, in as many [`Tries`] as that takes.
pub async fn ask(
    uplink: &Uplink,
    call: &ModelCall,
    preferred: Option<&ModelCall>,
    caller: &mut Caller,
    answer: &mut Answer,
    mut reply: Option<&mut Reply>,
) -> Result<(), Refused> {
    let mut tries = Tries::new(uplink, call, preferred);
    while let Err(refused) = attempt(uplink, tries.begin(), caller, answer, reply.as_deref_mut()).await {
        let used = std::mem::take(answer).usage();
        tries.failed(refused, used, reply.as_deref_mut()).await?;
    }
    Ok(())
}

async fn attempt(
    uplink: &Uplink,
    call: &ModelCall,
    caller: &mut Caller,
    answer: &mut Answer,
    mut reply: Option<&mut Reply>,
) -> Result<(), Refused> {
    let hung_up = || Refused::new(StatusCode::GONE, "Claude Code hung up");
    let response = tokio::select! {
        response = uplink.call_model(call) => response.map_err(Refused::broken)?,
        () = caller.left() => return Err(hung_up()),
    };
    if !response.status().is_success() {
        return Err(Refused::read(response).await);
    }
    let (head, body) = response.into_parts();
    caller.begin(head.headers);
    let mut events = Body::new(http_body_util::Limited::new(body, MAX_MESSAGE_BYTES)).into_data_stream().eventsource();
    loop {
        let event = tokio::select! {
            event = events.next() => event.ok_or_else(|| Refused::broken("it ended early"))?,
            () = caller.left() => return Err(hung_up()),
        };
        let event = serde_json::from_str(&event.map_err(Refused::broken)?.data).map_err(Refused::broken)?;
        match (answer.take_in(event)?, &mut reply) {
            (Delta::Done, _) => return Ok(()),
            (Delta::Text { text, first }, Some(reply)) => {
                if first {
                    reply.next_block();
                }
                reply.text(&text).await;
                // The caller ends a halted call, and must get the chance before more of it is taken in.
                if reply.cut.is_some() {
                    std::future::pending::<()>().await;
                }
            }
            (Delta::Thinking(text), Some(reply)) => reply.reasoning(&text).await,
            _ => {}
        }
    }
}

/// Makes a call that is not the main conversation's, and gives what it used.
pub async fn aside(uplink: &Uplink, mut call: ModelCall, mut caller: Caller) -> Option<Usage> {
    let body = call.body.clone();
    let mut streams = false;
    if let Ok(mut request) = Request::parse(&body)
        && request.apply(&Default::default()).is_ok()
    {
        (call.body, streams) = (request.to_bytes(), request.streams());
    }
    if !streams {
        let (head, body) = uplink.call_model(&call).await.ok()?.into_parts();
        let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await.ok()?;
        let usage = serde_json::from_slice::<Value>(&body).ok().map(|message| usage_of(&message["usage"]));
        caller.respond(Response::from_parts(head, body.into()));
        return usage;
    }
    let mut answer = Answer::default();
    match ask(uplink, &call, None, &mut caller, &mut answer, None).await {
        Ok(()) => caller.finish(answer.to_events()),
        Err(refused) => caller.respond(refused.into_response()),
    }
    Some(answer.usage())
}
