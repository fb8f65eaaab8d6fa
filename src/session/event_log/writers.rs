//! Who writes a session's log: its task, or a mirror that copies the log of the replica where the task runs.
//!
//! When a writer ends, the events in memory are dropped, since the next ones may be written at another replica.

use std::sync::{Arc, OnceLock, Weak};

use futures::Stream;
use moorage_protocol::turn::Event;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{EventLog, Tail};
use crate::id::SessionId;
use crate::store::EventRecord;

/// A mirror runs for as long as a reader holds this.
pub type Mirror = Arc<OnceLock<AbortOnDropHandle<()>>>;

pub trait StartMirror: Send + Sync {
    fn start(&self, session: &SessionId, log: LogWriter) -> AbortOnDropHandle<()>;
}

#[derive(Default)]
pub struct Writing {
    writer: Writer,
    /// Counts the writers, so that one which has been replaced changes nothing.
    generation: u64,
    /// How often events have been dropped that were not known to be stored, and the last that was at the latest time.
    pub losses: u64,
    pub stored_at_loss: i64,
}

#[derive(Default)]
enum Writer {
    #[default]
    Nobody,
    Task,
    Mirror(Weak<OnceLock<AbortOnDropHandle<()>>>),
}

/// The right to write a log, until it is dropped or another is given out.
pub struct LogWriter {
    log: EventLog,
    generation: u64,
}

/// What has changed in a log.
#[derive(Serialize, Deserialize)]
pub struct LogUpdate {
    /// The events before this one are no longer in memory.
    first: i64,
    /// As for [`EventLog::publish`].
    records: Vec<EventRecord>,
    stored: i64,
    is_closed: bool,
}

impl Tail {
    /// The last events of a deleted session are nowhere else.
    fn clear(&mut self) {
        if self.is_closed {
            return;
        }
        if self.records.back().is_some_and(|last| last.record.number > self.stored) {
            self.writing.losses += 1;
            self.writing.stored_at_loss = self.stored;
        }
        self.records.clear();
    }

    fn replace_writer(&mut self, writer: Writer) -> u64 {
        self.clear();
        self.writing.writer = writer;
        self.writing.generation += 1;
        self.writing.generation
    }

    /// What has come since `sent`, which is the number of the last event that was sent and the length of its text.
    fn update(&self, sent: &mut (i64, usize)) -> LogUpdate {
        let first = self.records.front().map_or(self.stored + 1, |recent| recent.record.number);
        let mut records = Vec::new();
        for recent in self.records.iter().skip((sent.0 - first).max(0) as usize) {
            let record = &recent.record;
            let text = super::text_of(&record.event).unwrap_or_default();
            if record.number > sent.0 {
                records.push(record.clone());
            } else if let Some(more) = text.get(sent.1..).filter(|more| !more.is_empty()).map(str::to_owned) {
                let is_reply = matches!(record.event, Event::Text { .. });
                let event = if is_reply { Event::Text { text: more } } else { Event::Reasoning { text: more } };
                records.push(EventRecord { event, turn_id: record.turn_id.clone(), ..*record });
            }
            *sent = (record.number, text.len());
        }
        LogUpdate { first, records, stored: self.stored, is_closed: self.is_closed }
    }
}

impl EventLog {
    pub fn claim_for_task(&self) -> LogWriter {
        let mut generation = 0;
        self.0.send_modify(|tail| generation = tail.replace_writer(Writer::Task));
        LogWriter { log: self.clone(), generation }
    }

    /// The mirror that is running, if any. What a mirror that is ending has left is dropped.
    pub(super) fn running_mirror(&self) -> Option<Mirror> {
        let mut running = None;
        self.0.send_if_modified(|tail| {
            let Writer::Mirror(mirror) = &tail.writing.writer else { return false };
            running = mirror.upgrade();
            if running.is_none() {
                tail.replace_writer(Writer::Nobody);
            }
            running.is_none()
        });
        running
    }

    /// Starts a mirror unless the log has a writer, and returns the one that runs.
    pub(super) fn mirror(&self, mirrors: &dyn StartMirror, session: &SessionId) -> Option<Mirror> {
        let (mut mirror, mut generation) = (None, None);
        self.0.send_if_modified(|tail| {
            match &tail.writing.writer {
                Writer::Task => return false,
                Writer::Mirror(running) => mirror = running.upgrade(),
                Writer::Nobody => {}
            }
            if mirror.is_none() {
                let new = Arc::downgrade(mirror.insert(Mirror::default()));
                generation = Some(tail.replace_writer(Writer::Mirror(new)));
            }
            generation.is_some()
        });
        if let (Some(mirror), Some(generation)) = (&mirror, generation) {
            mirror.get_or_init(|| mirrors.start(session, LogWriter { log: self.clone(), generation }));
        }
        mirror
    }

    /// The log's changes, for another replica's mirror. They end with the task that writes it now.
    pub fn updates(self) -> impl Stream<Item = LogUpdate> + Send {
        async_stream::stream! {
            let (mut tails, mut sent) = (self.0.subscribe(), (0, 0));
            let generation = tails.borrow().writing.generation;
            loop {
                let (update, goes_on) = {
                    let tail = tails.borrow_and_update();
                    if tail.writing.generation != generation || matches!(tail.writing.writer, Writer::Mirror(_)) {
                        break;
                    }
                    (tail.update(&mut sent), matches!(tail.writing.writer, Writer::Task))
                };
                yield update;
                if !goes_on || tails.changed().await.is_err() {
                    break;
                }
            }
        }
    }
}

impl LogWriter {
    pub fn is_current(&self) -> bool {
        let tail = self.log.0.borrow();
        tail.writing.generation == self.generation && !tail.is_closed
    }

    pub fn apply(&self, update: LogUpdate) {
        self.change(|tail| {
            tail.records.retain(|recent| recent.record.number >= update.first);
            tail.add(update.records);
            tail.stored = tail.stored.max(update.stored);
            tail.is_closed |= update.is_closed;
        });
    }

    /// Makes the readers look in the store.
    pub fn clear(&self) {
        self.change(Tail::clear);
    }

    pub fn close(&self) {
        self.change(|tail| tail.is_closed = true);
    }

    fn change(&self, change: impl FnOnce(&mut Tail)) {
        self.log
            .0
            .send_if_modified(|tail| (tail.writing.generation == self.generation).then(|| change(tail)).is_some());
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.change(|tail| {
            tail.clear();
            tail.writing.writer = Writer::Nobody;
        });
    }
}
