//! One client's reading of one turn.

use std::collections::HashMap;

use futures::StreamExt;
use futures::stream::BoxStream;
use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Event, Outcome};
use parking_lot::Mutex;

use super::event_log::{EventReader, Pace};
use super::request::AuthorizedRequest;
use super::{Delivery, Sessions, errors};
use crate::id::SessionId;
use crate::store::{Turn, now};

/// The turns that clients are waiting for or being sent, and how many clients each has.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<TurnId, usize>>);

impl Clients {
    pub fn has_any(&self, turn: &TurnId) -> bool {
        self.0.lock().contains_key(turn)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

/// Counts as a client of a turn until it is dropped.
pub struct Client {
    sessions: Sessions,
    session: SessionId,
    turn: TurnId,
    delivery: Delivery,
    deletes_session: bool,
}

impl Client {
    /// For the request that submits the turn. The session counts that client by itself.
    pub fn first(sessions: &Sessions, session: &SessionId, turn: &TurnId, request: &AuthorizedRequest) -> Self {
        *sessions.clients.0.lock().entry(turn.clone()).or_default() += 1;
        Self {
            sessions: sessions.clone(),
            session: session.clone(),
            turn: turn.clone(),
            delivery: request.turn.delivery,
            deletes_session: request.deletes_session(),
        }
    }

    /// For a retry.
    pub fn joining(sessions: &Sessions, turn: &Turn, request: &AuthorizedRequest) -> Self {
        sessions.count_client(&turn.session_id, &turn.id, true);
        Self::first(sessions, &turn.session_id, &turn.id, request)
    }

    pub fn reader(&self, after: i64) -> EventReader {
        let pace = match self.delivery {
            // The events of a background turn can be read again from any number, so they must be the stored ones.
            Delivery::Background => Pace::Stored,
            // What is stored stays true when another replica takes the session over.
            Delivery::Whole if !self.sessions.cluster().holds_lease(&self.session) => Pace::Stored,
            Delivery::Whole | Delivery::Stream => Pace::Live,
        };
        self.sessions.reader(&self.session, Some(&self.turn), pace, after)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.sessions.count_client(&self.session, &self.turn, false);
        let mut clients = self.sessions.clients.0.lock();
        if let Some(count) = clients.remove(&self.turn).filter(|&count| count > 1) {
            clients.insert(self.turn.clone(), count - 1);
        }
    }
}

/// The events of a turn, as its session's log has them. Dropping this says that the client has gone.
pub struct TurnStream {
    pub session: SessionId,
    pub turn: TurnId,
    /// In Unix seconds.
    pub created_at: i64,
    events: BoxStream<'static, Result<Event, Failure>>,
    client: Option<Client>,
    progress: Progress,
}

#[derive(PartialEq)]
enum Progress {
    Reading,
    /// The turn's own result has been read.
    Whole,
    /// The events have ended early. The turn may yet finish, and a retry must find it.
    Cut,
}

impl TurnStream {
    /// `created_at` is in Unix milliseconds.
    pub(super) fn new(client: Client, created_at: i64, reader: EventReader) -> Self {
        let events = events_of(&client.sessions, reader);
        Self::of(client, created_at, events)
    }

    /// Gives nothing but a turn's end.
    pub(super) fn ended(client: Client, created_at: i64, outcome: Outcome) -> Self {
        Self::of(client, created_at, futures::stream::iter([Ok(Event::Result(outcome))]).boxed())
    }

    /// Gives a turn's stored events to someone who is not its client, and follows them to its end.
    pub(super) fn replay(sessions: &Sessions, turn: &Turn) -> Self {
        Self {
            session: turn.session_id.clone(),
            turn: turn.id.clone(),
            created_at: turn.created_at / 1000,
            events: events_of(sessions, sessions.reader(&turn.session_id, Some(&turn.id), Pace::Stored, 0)),
            client: None,
            progress: Progress::Reading,
        }
    }

    /// Gives events that no session has stored, under ids that name nothing.
    pub(super) fn without_session(events: BoxStream<'static, Result<Event, Failure>>) -> Self {
        let (session, turn, created_at) = (SessionId::random(), TurnId::random(), now() / 1000);
        Self { session, turn, created_at, events, client: None, progress: Progress::Reading }
    }

    fn of(client: Client, created_at: i64, events: BoxStream<'static, Result<Event, Failure>>) -> Self {
        Self {
            session: client.session.clone(),
            turn: client.turn.clone(),
            created_at: created_at / 1000,
            events,
            client: Some(client),
            progress: Progress::Reading,
        }
    }

    /// The next event. The last is always a result. Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        if self.progress != Progress::Reading {
            return None;
        }
        match self.events.next().await.unwrap_or_else(|| Err(errors::shutting_down())) {
            Ok(event) => {
                if matches!(event, Event::Result(_)) {
                    self.progress = Progress::Whole;
                }
                Some(event)
            }
            Err(failure) => {
                self.progress = Progress::Cut;
                Some(Event::Result(Outcome::failed(failure)))
            }
        }
    }

    /// Says that the client has been handed the whole reply or, for a background turn, its id. From then on the same
    /// request is no longer a retry of this turn.
    pub fn mark_delivered(&mut self) {
        let is_whole = self.progress == Progress::Whole;
        let Some(client) = self.client.take_if(|client| is_whole || client.delivery == Delivery::Background) else {
            return;
        };
        client.sessions.services.tasks.clone().spawn(async move {
            let Client { sessions, session, turn, deletes_session, .. } = &client;
            // Either has logged its failure, and a retry would then only be given the reply again.
            let _ = if *deletes_session {
                sessions.delete(session).await
            } else {
                sessions.store().mark_delivered(turn).await
            };
        });
    }
}

fn events_of(sessions: &Sessions, reader: EventReader) -> BoxStream<'static, Result<Event, Failure>> {
    reader.into_stream(sessions.services.abandoned.clone()).map(|record| Ok(record?.event)).boxed()
}
