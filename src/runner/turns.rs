//! Taking orders, one turn at a time, each ended by exactly one result.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::agents::{self, Berth, Context, Driver, End};
use super::format::Rules;
use super::lock;
use super::marks::Marks;
use super::reply::{Cut, MAX_TEXT_BYTES, Reply};
use crate::failure::{Code, Failure};
use crate::id::TurnId;
use crate::link::{Agent, Order, Receipt};
use crate::turn::{Event, Message, Outcome, Part, Settings, StopReason};

/// How often a reply that breaks the rules goes back to the agent.
const MAX_CORRECTIONS: usize = 2;
/// A driver that has not ended its turn this long after being halted loses its agent.
const HALT_LIMIT: Duration = Duration::from_millis(1800);
/// How many turns are remembered, to know an order that comes again.
const REMEMBERED_TURNS: usize = 256;

pub struct Turns {
    pub berth: Berth,
    /// Locked while an order is weighed, and for good once the runner stops.
    door: AsyncMutex<()>,
    /// Locked for the length of a turn.
    seat: Arc<AsyncMutex<Seat>>,
    agent: Mutex<Option<Agent>>,
    accepted: Mutex<VecDeque<(TurnId, CancellationToken)>>,
}

struct Seat {
    driver: Option<(Agent, Box<dyn Driver>)>,
    marks: Marks,
}

impl Turns {
    pub fn new(berth: Berth) -> Self {
        let seat = Seat { driver: None, marks: Marks::new(agents::state_dir().join("marks")) };
        let (door, agent, accepted) = Default::default();
        Self { berth, door, seat: Arc::new(AsyncMutex::new(seat)), agent, accepted }
    }

    /// Takes effect with the next order.
    pub fn set_agent(&self, agent: Agent) {
        *lock(&self.agent) = Some(agent);
    }

    pub fn last_turn(&self) -> Option<TurnId> {
        lock(&self.accepted).back().map(|(id, _)| id.clone())
    }

    pub fn interrupt(&self, turn: &TurnId) {
        if let Some((_, halt)) = lock(&self.accepted).iter().rfind(|(id, _)| id == turn) {
            halt.cancel();
        }
    }

    pub async fn order(self: Arc<Self>, mut order: Order) -> Result<Receipt, Failure> {
        let _door = self.door.lock().await;
        if lock(&self.accepted).iter().any(|(id, _)| *id == order.id) {
            return Ok(Receipt::Accepted);
        }
        let agent = lock(&self.agent).clone();
        let agent = agent.ok_or_else(|| Failure::new(Code::Internal, "The runner got a turn before its agent."))?;
        let mut seat = self.take_seat().await;
        if let Some((_, mut replaced)) = seat.driver.take_if(|(running, _)| *running != agent) {
            replaced.stop().await;
        }
        let context = match (order.history.take(), &order.after) {
            (Some(history), _) => Context::History(history),
            (None, None) => Context::History(Vec::new()),
            (None, Some(turn)) => seat.marks.find(turn).map_or(Context::Unmarked, Context::Mark),
        };
        let (_, driver) = seat.driver.get_or_insert_with(|| (agent.clone(), agents::driver(agent, self.berth.clone())));
        if !driver.seek(context).await {
            return Ok(Receipt::NeedsHistory);
        }
        let halt = CancellationToken::new();
        let mut accepted = lock(&self.accepted);
        if accepted.len() == REMEMBERED_TURNS {
            accepted.pop_front();
        }
        accepted.push_back((order.id.clone(), halt.clone()));
        tokio::spawn(self.clone().run(seat, order, halt));
        Ok(Receipt::Accepted)
    }

    /// Waits until the home has all of the turns that are over. A running turn is not waited for.
    pub async fn settle(&self) {
        if let Ok(mut seat) = self.seat.try_lock()
            && let Some((_, driver)) = &mut seat.driver
        {
            driver.settle().await;
        }
    }

    /// Ends the running turn and the agent, and takes no more orders.
    pub async fn close(&self) {
        std::mem::forget(self.door.lock().await);
        if let Some((_, driver)) = &mut self.take_seat().await.driver {
            driver.stop().await;
        }
    }

    async fn take_seat(&self) -> OwnedMutexGuard<Seat> {
        if let Some((_, halt)) = lock(&self.accepted).back() {
            halt.cancel();
        }
        self.seat.clone().lock_owned().await
    }

    async fn run(self: Arc<Self>, mut seat: OwnedMutexGuard<Seat>, order: Order, halt: CancellationToken) {
        let started = Instant::now();
        let Order { id, input, mut settings, .. } = order;
        let journal = &self.berth.journal;
        journal.open_turn(id.clone());
        let rules = Rules::impose(&mut settings);
        let held = rules.as_ref().is_ok_and(Rules::hold_text);
        let mut reply = Reply::new(journal.clone(), halt.clone(), &settings.stop, held);

        let work = async {
            let (_, driver) = seat.driver.as_mut().ok_or_else(|| Failure::internal("the seat has no driver"))?;
            converse(driver.as_mut(), input, Arc::new(settings), &rules?, &mut reply).await
        };
        let overdue = async {
            halt.cancelled().await;
            tokio::time::sleep(HALT_LIMIT).await;
        };
        let ended = tokio::select! {
            ended = AssertUnwindSafe(work).catch_unwind() => ended.map_err(|_| Err(Failure::internal("a driver panicked"))),
            () = overdue => Err(Ok(End::new(StopReason::Interrupted))),
        };
        let ended = ended.unwrap_or_else(|abandoned| {
            seat.driver = None;
            abandoned
        });

        reply.flush().await;
        let outcome = match (ended, reply.cut) {
            (_, Some(Cut::TooLarge)) => {
                let limit = MAX_TEXT_BYTES >> 20;
                let message = format!("The reply grew beyond {limit} MiB. Have long output written to a file.");
                Outcome::failed(Failure::new(Code::OutputTooLarge, message))
            }
            (Err(failure), _) => Outcome::failed(failure),
            (Ok(End { reason, calls, mark }), cut) => {
                if let Some(mark) = mark {
                    seat.marks.record(id, mark);
                }
                match cut {
                    Some(_) if calls.is_empty() => Outcome::new(StopReason::StopSequence),
                    _ => Outcome { calls, ..Outcome::new(reason) },
                }
            }
        };
        let duration_ms = started.elapsed().as_millis() as u64;
        journal.push(Event::Result(Outcome { acted: reply.acted, usage: reply.usage, duration_ms, ..outcome }));
    }
}

/// Runs the agent until its reply keeps the rules.
async fn converse(
    driver: &mut dyn Driver,
    mut input: Vec<Message>,
    settings: Arc<Settings>,
    rules: &Rules,
    reply: &mut Reply,
) -> Result<End, Failure> {
    let mut corrections = 0;
    loop {
        let end = driver.run(input, settings.clone(), reply).await?;
        if !matches!(end.reason, StopReason::EndTurn | StopReason::StopSequence | StopReason::ToolCalls) {
            // What was held is never shown, so the transcript has words that the client has not.
            return Ok(End { mark: end.mark.filter(|_| !rules.hold_text()), ..end });
        }
        if !rules.hold_text() {
            return Ok(end);
        }
        let fault = match rules.check(reply.message(), &end.calls, &settings).map(str::to_owned) {
            Ok(text) => {
                reply.release(&text).await;
                return Ok(End { mark: end.mark.filter(|_| reply.cut.is_none()), ..end });
            }
            Err(fault) => fault,
        };
        if corrections == MAX_CORRECTIONS {
            let message = format!("After {MAX_CORRECTIONS} corrections, {fault}. Try again, or ask for less.");
            return Err(Failure::new(Code::InvalidOutput, message));
        }
        corrections += 1;
        let refusals = end.calls.into_iter().map(|call| Message::Tool {
            call_id: call.id,
            parts: vec![Part::text("This call was not run.")],
            is_error: true,
        });
        input = refusals.chain([Message::user(format!("That was not accepted: {fault}. Answer again."))]).collect();
    }
}
