//! A session's numbered events. Live streams, replays and `/sessions/{id}/events` all read them here.
//!
//! The newest events are in memory and the rest in the store, and a reader passes from one to the other unnoticed.
//! Text that arrives between two writes is one event, which grows. A live reader gets it in the pieces in which it came.

mod writers;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use futures::Stream;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Event;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::writers::{LogWriter, StartMirror};
use self::writers::{Mirror, Writing};
use crate::id::SessionId;
use crate::store::{EventRecord, Store};

/// How much of what has been stored stays in memory, so that a reader that keeps up never reads the store.
const KEPT_BYTES: usize = 16 << 10;

/// The logs of the sessions that have a task or a reader.
#[derive(Default)]
pub struct EventLogs(Mutex<HashMap<SessionId, Weak<watch::Sender<Tail>>>>);

#[derive(Clone)]
pub struct EventLog(Arc<watch::Sender<Tail>>);

#[derive(Default)]
struct Tail {
    /// Their numbers are consecutive, and all events before them are stored.
    records: VecDeque<RecentEvent>,
    /// The number of the last event that is known to be stored.
    stored: i64,
    is_closed: bool,
    writing: Writing,
}

struct RecentEvent {
    record: EventRecord,
    /// Where each later piece of its text begins.
    piece_starts: Vec<usize>,
}

/// When a reader gets an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// At once.
    Live,
    /// Once it is stored, so that every reading gives the same events under the same numbers.
    Stored,
}

impl EventLogs {
    pub fn of(&self, session: &SessionId) -> EventLog {
        let mut logs = self.0.lock();
        // Unused entries go only when the map would grow, so that each call takes constant time on average.
        if logs.len() == logs.capacity() {
            logs.retain(|_, log| log.strong_count() > 0);
        }
        let entry = logs.entry(session.clone()).or_default();
        let log = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&log);
        EventLog(log)
    }
}

impl EventLog {
    /// Adds events. One that has the number of the event before it is more of that event's text.
    pub fn publish(&self, records: Vec<EventRecord>) {
        self.0.send_modify(|tail| tail.add(records));
    }

    pub fn mark_stored(&self, through: i64) {
        self.0.send_modify(|tail| {
            tail.stored = through;
            let mut bytes = 0;
            let newest_to_drop = tail.records.iter().rposition(|RecentEvent { record, .. }| {
                bytes += if record.number <= through { approximate_size(&record.event) } else { 0 };
                bytes > KEPT_BYTES
            });
            tail.records.drain(..newest_to_drop.map_or(0, |index| index + 1));
        });
    }

    /// Makes readers take stored events from the store, because some of them have changed there.
    pub fn forget_stored(&self) {
        self.0.send_modify(|tail| tail.records.retain(|recent| recent.record.number > tail.stored));
    }

    /// Ends every reading, because the session has been deleted.
    pub fn close(&self) {
        self.0.send_modify(|tail| tail.is_closed = true);
    }
}

impl Tail {
    fn add(&mut self, records: Vec<EventRecord>) {
        for record in records {
            match self.records.back_mut() {
                Some(last) if last.record.number == record.number => {
                    last.piece_starts.extend(text_of(&last.record.event).map(str::len));
                    append_text(&mut last.record.event, &record.event);
                }
                _ => self.records.push_back(RecentEvent { record, piece_starts: Vec::new() }),
            }
        }
    }
}

/// Adds the text of `more` to `event`, if both are reply text or both are reasoning. Returns whether it did.
pub fn append_text(event: &mut Event, more: &Event) -> bool {
    match (event, more) {
        (Event::Text { text }, Event::Text { text: more })
        | (Event::Reasoning { text }, Event::Reasoning { text: more }) => {
            text.push_str(more);
            true
        }
        _ => false,
    }
}

/// The text of an event of a kind that can grow.
fn text_of(event: &Event) -> Option<&str> {
    match event {
        Event::Text { text } | Event::Reasoning { text } => Some(text),
        _ => None,
    }
}

fn approximate_size(event: &Event) -> usize {
    size_of::<EventRecord>()
        + match event {
            Event::User { text, .. }
            | Event::Text { text }
            | Event::Reasoning { text }
            | Event::ToolResult { text, .. }
            | Event::System { text, .. } => text.len(),
            Event::ToolCall { input, .. } => input.to_string().len(),
            Event::Approval(approval) => approval.input.to_string().len(),
            _ => 0,
        }
}

/// Reads the events of a session, or of one of its turns.
pub struct EventReader {
    store: Store,
    session: SessionId,
    turn: Option<TurnId>,
    pace: Pace,
    tail: watch::Receiver<Tail>,
    log: EventLog,
    mirrors: Option<Arc<dyn StartMirror>>,
    mirror: Option<Mirror>,
    /// How many losses the log had had at the last read, and the newest event read before it was stored since then.
    losses: u64,
    newest_unstored: i64,
    /// The number of the first event that has not been read whole, and the bytes of its text that have been read.
    next: i64,
    offset: usize,
    ready: VecDeque<EventRecord>,
}

#[derive(PartialEq)]
enum Progress {
    Behind,
    UpToDate,
    Closed,
}

impl EventReader {
    pub fn new(
        log: EventLog,
        store: Store,
        mirrors: Option<Arc<dyn StartMirror>>,
        session: SessionId,
        turn: Option<TurnId>,
        pace: Pace,
        after: i64,
    ) -> Self {
        let (mirror, tail) = (log.running_mirror(), log.0.subscribe());
        let losses = tail.borrow().writing.losses;
        let (next, ready) = (after + 1, VecDeque::new());
        Self {
            store,
            session,
            turn,
            pace,
            tail,
            log,
            mirrors,
            mirror,
            losses,
            newest_unstored: 0,
            next,
            offset: 0,
            ready,
        }
    }

    /// Loads all that has happened so far, so that the stream can give it without waiting.
    pub async fn catch_up(&mut self) -> Result<(), Failure> {
        while self.read_more().await? == Progress::Behind {}
        Ok(())
    }

    /// The stream ends when the session is deleted, or when `stop` is cancelled.
    pub fn into_stream(mut self, stop: CancellationToken) -> impl Stream<Item = Result<EventRecord, Failure>> + Send {
        async_stream::try_stream! {
            let mut is_stopping = false;
            loop {
                while let Some(record) = self.ready.pop_front() {
                    yield record;
                }
                let progress = self.read_more().await?;
                if progress == Progress::Behind || !self.ready.is_empty() {
                    continue;
                }
                if progress == Progress::Closed || is_stopping {
                    break;
                }
                if let Some(mirrors) = &self.mirrors {
                    self.mirror = self.log.mirror(&**mirrors, &self.session);
                }
                is_stopping = stop.run_until_cancelled(self.tail.changed()).await.is_none();
            }
        }
    }

    async fn read_more(&mut self) -> Result<Progress, Failure> {
        let (first_in_memory, is_closed) = {
            let mut receiver = self.tail.clone();
            self.tail.mark_unchanged();
            let tail = receiver.borrow_and_update();
            self.check_losses(&tail)?;
            let first = tail.records.front().map(|recent| recent.record.number);
            if let Some(first) = first.filter(|&first| first <= self.next) {
                for RecentEvent { record, piece_starts } in tail.records.iter().skip((self.next - first) as usize) {
                    let is_stored = record.number <= tail.stored;
                    match self.pace {
                        Pace::Live => self.take(record, piece_starts, is_stored),
                        Pace::Stored if is_stored => self.take(record, &[], true),
                        Pace::Stored => break,
                    }
                }
                return Ok(if tail.is_closed { Progress::Closed } else { Progress::UpToDate });
            }
            (first, tail.is_closed)
        };
        let page = self.store.events(&self.session, self.turn.as_ref(), self.next - 1).await?;
        let is_behind = first_in_memory.is_some() || is_closed;
        if let Some(turn) = &self.turn
            && (page.iter().any(EventRecord::is_deleted)
                || (page.is_empty() && is_behind && !self.store.has_text(turn).await?))
        {
            return Err(Failure::new(Code::NotFound, "The turn was deleted before all of its reply had been read."));
        }
        for record in &page {
            self.take(record, &[], true);
        }
        match first_in_memory {
            _ if !page.is_empty() => {}
            // The events in between belong to other turns, or to a session that has been deleted.
            Some(first) => (self.next, self.offset) = (first, 0),
            None if is_closed => return Ok(Progress::Closed),
            None => return Ok(Progress::UpToDate),
        }
        Ok(Progress::Behind)
    }

    /// Events that were never stored may come back from a session's next owner in other pieces, or not at all.
    fn check_losses(&mut self, tail: &Tail) -> Result<(), Failure> {
        let sure = match tail.writing.losses - std::mem::replace(&mut self.losses, tail.writing.losses) {
            0 => return Ok(()),
            1 => tail.writing.stored_at_loss,
            _ => 0,
        };
        if std::mem::take(&mut self.newest_unstored) > sure {
            let message = "The replica that was running this turn has gone, and another takes it over. Send the \
                           request again to get the whole reply.";
            return Err(Failure::new(Code::ReplicaUnavailable, message));
        }
        Ok(())
    }

    /// Makes the unread part of an event ready. Its text may still grow unless it `is_stored`.
    fn take(&mut self, record: &EventRecord, piece_starts: &[usize], is_stored: bool) {
        if !is_stored {
            self.newest_unstored = record.number;
        }
        let mut start = if record.number == self.next { self.offset } else { 0 };
        (self.next, self.offset) = match text_of(&record.event) {
            Some(text) if !is_stored => (record.number, text.len()),
            _ => (record.number + 1, 0),
        };
        if self.turn.is_some() && self.turn != record.turn_id {
            return;
        }
        let Some(text) = text_of(&record.event) else { return self.ready.push_back(record.clone()) };
        let later_starts = &piece_starts[piece_starts.partition_point(|&at| at <= start)..];
        for &end in later_starts.iter().chain([&text.len()]) {
            let Some(text) = text.get(start..end).filter(|piece| !piece.is_empty()).map(str::to_owned) else {
                continue;
            };
            let event = if matches!(record.event, Event::Text { .. }) {
                Event::Text { text }
            } else {
                Event::Reasoning { text }
            };
            self.ready.push_back(EventRecord { event, turn_id: record.turn_id.clone(), ..*record });
            start = end;
        }
    }
}
