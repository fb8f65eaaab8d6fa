//! Taking turns, ordered or typed: one at a time, each ended by exactly one result.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::agents::{self, Berth, Context, Driver};
use super::conduct::{Conducted, conduct};
use super::marks::{Mark, Marks};
use crate::failure::{Code, Failure};
use crate::id::TurnId;
use crate::link::{Agent, Order, Receipt};
use crate::lock::Lock;
use crate::turn::{Event, Message, Settings};

/// How many turns are remembered, to know an order that comes again.
const REMEMBERED_TURNS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Ordered,
    Typed,
}

pub struct Turns {
    pub berth: Berth,
    /// Locked while a turn is weighed, and for good once the runner stops.
    door: AsyncMutex<Door>,
    /// Locked for the length of a turn, and until its mark is kept.
    seat: Arc<AsyncMutex<Seat>>,
    agent: Lock<Option<Agent>>,
    accepted: Lock<VecDeque<(TurnId, CancellationToken)>>,
    running: watch::Sender<Option<Origin>>,
    closing: CancellationToken,
}

#[derive(Default)]
struct Door {
    /// The number of the last typed turn's first entry.
    typed_at: u64,
    /// What typed turns take over from the last order.
    settings: Option<Settings>,
}

struct Seat {
    driver: Option<(Agent, Box<dyn Driver>)>,
    marks: Marks,
}

/// A turn for which the driver stands ready.
struct Job {
    id: TurnId,
    origin: Origin,
    /// Whether the agent's context is all that the gateway has on record, so that the turn's end may be marked.
    is_whole: bool,
    input: Vec<Message>,
    settings: Settings,
}

impl Turns {
    pub fn new(berth: Berth) -> Self {
        let seat = Seat { driver: None, marks: Marks::new(agents::state_dir().join("marks")) };
        let (door, agent, accepted, running, closing) = Default::default();
        Self { berth, door, seat: Arc::new(AsyncMutex::new(seat)), agent, accepted, running, closing }
    }

    /// Takes effect with the next turn.
    pub fn set_agent(&self, agent: Agent) {
        *self.agent.lock() = Some(agent);
    }

    pub fn last_turn(&self) -> Option<TurnId> {
        self.accepted.lock().back().map(|(id, _)| id.clone())
    }

    pub fn running(&self) -> watch::Receiver<Option<Origin>> {
        self.running.subscribe()
    }

    pub fn interrupt(&self, turn: &TurnId) {
        if let Some((_, halt)) = self.accepted.lock().iter().rfind(|(id, _)| id == turn) {
            halt.cancel();
        }
    }

    pub fn interrupt_running(&self) {
        if let Some((_, halt)) = self.accepted.lock().back() {
            halt.cancel();
        }
    }

    pub async fn order(self: Arc<Self>, order: Order) -> Result<Receipt, Failure> {
        let Order { id, after, history, input, settings, seen } = order;
        let mut door = self.door.lock().await;
        if self.accepted.lock().iter().any(|(accepted, _)| *accepted == id) {
            return Ok(Receipt::Accepted);
        }
        if door.typed_at > seen || *self.running.borrow() == Some(Origin::Typed) {
            return Ok(Receipt::Busy);
        }
        self.interrupt_running();
        let mut seat = self.seat.clone().lock_owned().await;
        let mark = after.as_ref().filter(|_| history.is_none()).and_then(|turn| seat.marks.find(turn));
        let context = match (history, after) {
            (None, Some(_)) => mark.clone().map_or(Context::Unmarked, Context::Mark),
            (history, _) => Context::History(history.unwrap_or_default()),
        };
        if !self.driver(&mut seat).await?.1.seek(context).await {
            return Ok(Receipt::NeedsHistory);
        }
        let Settings { system, model, effort, .. } = &settings;
        door.settings =
            Some(Settings { system: system.clone(), model: model.clone(), effort: *effort, ..Settings::default() });
        self.begin(seat, mark, Job { id, origin: Origin::Ordered, is_whole: true, input, settings });
        Ok(Receipt::Accepted)
    }

    /// Runs a line from the terminal as a turn, once no other is running.
    pub async fn type_in(self: &Arc<Self>, text: String) {
        let mut door = loop {
            let _ = self.running().wait_for(Option::is_none).await;
            let door = self.door.lock().await;
            if self.running.borrow().is_none() {
                break door;
            }
        };
        let mut seat = self.seat.clone().lock_owned().await;
        let (mut mark, mut is_whole) = seat.marks.head();
        let Ok((agent, driver)) = self.driver(&mut seat).await else { return };
        if !driver.seek(context_at(mark.clone())).await {
            // Only the gateway has the history. It gives it to the next order, since this turn gets no mark.
            (mark, is_whole) = (None, false);
            driver.seek(context_at(None)).await;
        }
        let settings = door.settings.clone().unwrap_or_else(|| agent.settings.clone());
        let input = vec![Message::user(&text)];
        self.begin(seat, mark, Job { id: TurnId::random(), origin: Origin::Typed, is_whole, input, settings });
        door.typed_at = self.berth.journal.push(Event::User { text });
    }

    /// Starts the agent where the last turn left it, unless a turn is running.
    pub async fn warm(&self) -> Result<(), Failure> {
        if self.running.borrow().is_some() {
            return Ok(());
        }
        let mut seat = self.seat.lock().await;
        let warming = async {
            let context = context_at(seat.marks.head().0);
            let (agent, driver) = self.driver(&mut seat).await?;
            if driver.seek(context).await { driver.warm(&agent.settings).await } else { Ok(()) }
        };
        self.closing.run_until_cancelled(warming).await.unwrap_or(Ok(()))
    }

    /// Waits until the home has all of the turns that are over. A running turn is not waited for.
    pub async fn settle(&self) {
        let mut running = self.running();
        let mut seat = tokio::select! {
            seat = self.seat.lock() => seat,
            _ = running.wait_for(Option::is_some) => return,
        };
        if let Some((_, driver)) = &mut seat.driver {
            driver.settle().await;
        }
    }

    /// Ends the running turn and the agent, and takes no more turns.
    pub async fn close(&self) {
        self.closing.cancel();
        std::mem::forget(self.door.lock().await);
        if let Some((_, driver)) = &mut self.seat.lock().await.driver {
            driver.stop().await;
        }
    }

    /// The driver of the agent that was last set.
    async fn driver<'a>(&self, seat: &'a mut Seat) -> Result<&'a mut (Agent, Box<dyn Driver>), Failure> {
        let agent = self.agent.lock().clone();
        let agent = agent.ok_or_else(|| Failure::new(Code::Internal, "The runner was not told which agent to run."))?;
        if let Some((running, _)) = &mut seat.driver {
            // Settings need no new process.
            running.settings.clone_from(&agent.settings);
        }
        if let Some((_, mut replaced)) = seat.driver.take_if(|(running, _)| *running != agent) {
            replaced.stop().await;
        }
        Ok(seat.driver.get_or_insert_with(|| (agent.clone(), agents::driver(agent, self.berth.clone()))))
    }

    fn begin(self: &Arc<Self>, mut seat: OwnedMutexGuard<Seat>, from: Option<Mark>, job: Job) {
        let halt = self.closing.child_token();
        let mut accepted = self.accepted.lock();
        if accepted.len() == REMEMBERED_TURNS {
            accepted.pop_front();
        }
        accepted.push_back((job.id.clone(), halt.clone()));
        seat.marks.record(None, from);
        self.berth.journal.open_turn(job.id.clone());
        self.running.send_replace(Some(job.origin));
        tokio::spawn(self.clone().run(seat, job, halt));
    }

    async fn run(self: Arc<Self>, mut seat: OwnedMutexGuard<Seat>, job: Job, halt: CancellationToken) {
        let Berth { journal, approvals, .. } = &self.berth;
        let Some((agent, mut driver)) = seat.driver.take() else { return };
        approvals.open_turn(journal.clone(), halt.clone(), agent.approval_ms.map(Duration::from_millis));
        let Conducted { mut outcome, mark, abandoned } =
            conduct(driver.as_mut(), job.input, job.settings, journal, &halt).await;
        outcome.acted &= !approvals.close_turn();
        journal.push(Event::Result(outcome));
        self.running.send_replace(None);
        if abandoned {
            return;
        }
        if let Some(mark) = driver.finish(mark).await {
            seat.marks.record(job.is_whole.then_some(job.id), Some(mark));
        }
        seat.driver = Some((agent, driver));
    }
}

fn context_at(mark: Option<Mark>) -> Context {
    mark.map_or(Context::History(Vec::new()), Context::Mark)
}
