//! Accepts turns from the gateway. One turn runs at a time, and each ends with exactly one result.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::{MessageId, TurnId};
use moorage_protocol::place;
use moorage_protocol::turn::{Effort, Event, Format, Message, Settings, StopReason};
use moorage_protocol::wire::{Agent, StartTurn, StartTurnResult};
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::agents::{self, Driver, Interface, StartingPoint, instruction_file, skills};
use super::home;
use super::marks::{Mark, Marks};
use super::run_turn::{FinishedTurn, run_turn};
use crate::context::DriverContext;
use crate::dialogue;
use crate::outputs::Outputs;

/// How many turn ids are remembered, to recognise a `StartTurn` request that is sent again.
const REMEMBERED_TURNS: usize = 256;
/// How long an agent gets to end by itself before its files are saved.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Requested,
    Typed,
}

pub struct Turns {
    pub context: DriverContext,
    /// Locked while the runner decides whether to accept a turn, and permanently once the runner shuts down.
    admission: AsyncMutex<Admission>,
    /// Locked while a turn runs, and until its mark has been saved.
    slot: Arc<AsyncMutex<DriverSlot>>,
    agent: Mutex<Option<Agent>>,
    accepted: Mutex<VecDeque<(TurnId, CancellationToken)>>,
    running: watch::Sender<Option<Origin>>,
    closing: CancellationToken,
}

#[derive(Default)]
struct Admission {
    /// The system text and effort of the last turn that was not typed, which typed turns inherit.
    inherited: Option<(String, Option<Effort>)>,
}

struct DriverSlot {
    driver: Option<(Agent, Box<dyn Driver>)>,
    marks: Marks,
}

/// An accepted turn whose driver is ready to run it.
struct Job {
    id: TurnId,
    origin: Origin,
    input: Vec<Message>,
    settings: Settings,
    is_streamed: bool,
    message_id: Option<MessageId>,
}

impl Turns {
    pub fn new(context: DriverContext) -> Self {
        let slot = DriverSlot { driver: None, marks: Marks::new(marks_file()) };
        let (admission, agent, accepted, running, closing) = Default::default();
        Self { context, admission, slot: Arc::new(AsyncMutex::new(slot)), agent, accepted, running, closing }
    }

    /// Takes effect with the next turn.
    pub fn set_agent(&self, agent: Agent) {
        *self.agent.lock() = Some(agent);
    }

    /// Lets the running turn finish, and refuses further turns until there is an agent again.
    pub fn unset_agent(&self) {
        *self.agent.lock() = None;
    }

    /// The latest turns that were accepted, oldest first.
    pub fn recent_turns(&self) -> Vec<TurnId> {
        self.accepted.lock().iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn interface(&self) -> Interface {
        self.agent.lock().as_ref().map_or(Interface::None, Interface::of)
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

    pub async fn start_turn(self: Arc<Self>, request: StartTurn) -> Result<StartTurnResult, Failure> {
        let StartTurn { id, after, unseen, history, input, mut settings, is_streamed, is_typed, message_id } = request;
        let mut admission = self.admission.lock().await;
        if self.accepted.lock().iter().any(|(accepted, _)| *accepted == id) {
            return Ok(StartTurnResult::Accepted);
        }
        self.interrupt_running();
        let mut slot = self.slot.clone().lock_owned().await;
        let mark = after.as_ref().and_then(|turn| slot.marks.find(turn));
        let start = match (after, mark.clone()) {
            (None, _) => StartingPoint::History(history),
            (Some(_), Some(mark)) => StartingPoint::Mark { mark, unseen, since: history },
            (Some(_), None) => StartingPoint::Unmarked,
        };
        let (agent, driver) = self.driver(&mut slot).await?;
        driver.claim(input.last().filter(|_| is_typed).map(Message::text)).await;
        if !seek(agent, driver.as_mut(), start).await {
            return Ok(StartTurnResult::NeedsHistory);
        }
        if !is_typed {
            admission.inherited = Some((settings.system.clone(), settings.effort));
        } else if let Some(inherited) = &admission.inherited {
            (settings.system, settings.effort) = inherited.clone();
        }
        let origin = if is_typed { Origin::Typed } else { Origin::Requested };
        self.begin(slot, mark, Job { id, origin, input, settings, is_streamed, message_id });
        Ok(StartTurnResult::Accepted)
    }

    /// Starts the agent with the context of the last turn, unless a turn is running or a viewer is using the agent.
    pub async fn warm(&self) -> Result<(), Failure> {
        let Some(mut slot) = self.slot_unless_running().await else { return Ok(()) };
        let keyboard = &self.context.keyboard;
        if keyboard.is_open() && keyboard.is_touched() {
            return Ok(());
        }
        let warming = async {
            let start = start_at(slot.marks.head());
            let (agent, driver) = self.driver(&mut slot).await?;
            if !seek(agent, driver.as_mut(), start).await {
                // The next turn will bring the history.
                driver.seek(start_at(None)).await;
            }
            driver.warm(&agent.settings).await
        };
        self.closing.run_until_cancelled(warming).await.unwrap_or(Ok(()))
    }

    /// Gives up if a turn runs or begins, since that holds the slot until its end.
    async fn slot_unless_running(&self) -> Option<tokio::sync::MutexGuard<'_, DriverSlot>> {
        let mut running = self.running();
        tokio::select! {
            biased;
            slot = self.slot.lock() => Some(slot),
            _ = running.wait_for(Option::is_some) => None,
        }
    }

    /// Waits until all finished turns are on disk in the home. It does not wait for a running turn.
    pub async fn settle(&self) {
        let Some(mut slot) = self.slot_unless_running().await else { return };
        if let Some((_, driver)) = &mut slot.driver {
            driver.settle().await;
        }
    }

    /// Returns a tar archive of the files in the home that hold the conversation up to the end of `turn`. The archive
    /// is empty if there are none.
    pub async fn export(&self, turn: &TurnId) -> io::Result<Vec<u8>> {
        self.settle().await;
        let marks = Marks::new(marks_file());
        let Some(mark) = marks.find(turn) else { return tar::Builder::new(Vec::new()).into_inner() };
        let line = Mark::line(Some(turn), Some(&mark));
        let pack = move || {
            let mut archive = tar::Builder::new(Vec::new());
            for (path, content) in agents::conversation_files(&mark)?.into_iter().chain([(marks_file(), line.into())]) {
                let mut header = tar::Header::new_gnu();
                header.set_size(content.len() as u64);
                header.set_mode(0o600);
                header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
                archive.append_data(&mut header, path.strip_prefix(place::HOME).unwrap_or(&path), &*content)?;
            }
            archive.into_inner()
        };
        tokio::task::spawn_blocking(pack).await?
    }

    /// Waits for the running turn, ends the agent, and removes its record of the conversation. Its next turn then needs
    /// the history. A shell keeps no record, and goes on running.
    pub async fn forget(&self) -> Result<(), Failure> {
        let _admission = self.admission.lock().await;
        let mut slot = self.slot.lock().await;
        if self.agent.lock().as_ref().is_none_or(|agent| agent.driver != moorage_protocol::catalog::Driver::Shell) {
            if let Some((_, mut driver)) = slot.driver.take() {
                driver.stop().await;
            }
            slot.marks = Marks::new(marks_file());
            tokio::task::spawn_blocking(home::remove_conversation)
                .await
                .map_err(Failure::internal)?
                .map_err(home::unwritable)?;
        }
        self.context.screen.clear();
        self.context.dialogue.clear();
        Ok(())
    }

    /// Ends the running turn and the agent, so that its files change no more. A later turn starts it again.
    pub async fn stop_agent(&self) {
        self.interrupt_running();
        let stop = async {
            if let Some((_, mut driver)) = self.slot.lock().await.driver.take() {
                driver.stop().await;
            }
        };
        let _ = tokio::time::timeout(STOP_PATIENCE, stop).await;
    }

    /// Ends the running turn and the agent, and takes no more turns.
    pub async fn close(&self) {
        self.closing.cancel();
        std::mem::forget(self.admission.lock().await);
        if let Some((_, driver)) = &mut self.slot.lock().await.driver {
            driver.stop().await;
        }
    }

    /// Returns the driver for the most recently set agent, and replaces the driver if the agent has changed.
    async fn driver<'a>(&self, slot: &'a mut DriverSlot) -> Result<&'a mut (Agent, Box<dyn Driver>), Failure> {
        let agent = self.agent.lock().clone();
        let agent = agent.ok_or_else(|| Failure::new(Code::Internal, "The runner was not told which agent to run."))?;
        if let Some((running, _)) = &mut slot.driver {
            // A change of settings alone does not require a new process.
            running.settings.clone_from(&agent.settings);
        }
        if let Some((_, mut replaced)) = slot.driver.take_if(|(running, _)| *running != agent) {
            replaced.stop().await;
        }
        if agent.driver != moorage_protocol::catalog::Driver::Shell {
            if slot.driver.is_none() {
                skills::unpack(&agent).map_err(home::unwritable)?;
            }
            // A clone, an upload or a rewind may have changed the workspace or the home since the last turn.
            skills::link(&agent).and_then(|()| instruction_file::write(&agent)).map_err(home::unwritable)?;
        }
        Ok(slot.driver.get_or_insert_with(|| (agent.clone(), agents::driver(agent, self.context.clone()))))
    }

    fn begin(self: &Arc<Self>, mut slot: OwnedMutexGuard<DriverSlot>, from: Option<Mark>, job: Job) {
        let halt = self.closing.child_token();
        let mut accepted = self.accepted.lock();
        if accepted.len() == REMEMBERED_TURNS {
            accepted.pop_front();
        }
        accepted.push_back((job.id.clone(), halt.clone()));
        slot.marks.record(None, from);
        let screen = (self.interface() == Interface::None).then(|| self.context.dialogue.clone());
        if let Some(screen) = &screen {
            dialogue::show_input(screen, &job.input);
        }
        self.context.journal.open_turn(job.id.clone(), screen);
        self.context.steering.open_turn(job.id.clone());
        self.running.send_replace(Some(job.origin));
        tokio::spawn(self.clone().run(slot, job, halt));
    }

    async fn run(self: Arc<Self>, mut slot: OwnedMutexGuard<DriverSlot>, job: Job, halt: CancellationToken) {
        let DriverContext { journal, approvals, steering, .. } = &self.context;
        let Some((agent, mut driver)) = slot.driver.take() else { return };
        approvals.open_turn(journal.clone(), halt.clone(), agent.approval_ms.map(Duration::from_millis));
        let (outputs, is_text) = (Outputs::list().await, job.settings.format == Format::Text);
        halt.run_until_cancelled(journal.report_messages(Vec::from_iter(job.message_id))).await;
        let FinishedTurn { mut outcome, mark, abandoned } =
            run_turn(driver.as_mut(), job.input, job.settings, job.is_streamed, journal, &halt).await;
        outcome.acted &= !approvals.close_turn();
        // An agent that has failed may never have got the answer that holds the messages. The gateway's record has them.
        let may_lack_messages = steering.close_turn() && outcome.stop_reason == StopReason::Failed;
        let mark = mark.filter(|_| !may_lack_messages);
        if outcome.acted {
            let may_link = is_text && matches!(outcome.stop_reason, StopReason::EndTurn | StopReason::ToolCalls);
            for (path, size) in outputs.written_since().await {
                journal.push(Event::Output { path, size, may_link });
            }
        }
        crate::watchdog::check_now().await;
        journal.push(Event::Result(outcome));
        self.running.send_replace(None);
        if abandoned {
            return;
        }
        if let Some(mark) = driver.finish(mark).await {
            slot.marks.record(Some(job.id), Some(mark.made_by(&agent)));
        }
        slot.driver = Some((agent, driver));
    }
}

async fn seek(agent: &Agent, driver: &mut dyn Driver, start: StartingPoint) -> bool {
    let is_foreign = matches!(&start, StartingPoint::Mark { mark, .. } if !mark.may_be_of(agent));
    driver.seek(if is_foreign { StartingPoint::Unmarked } else { start }).await
}

fn start_at(mark: Option<Mark>) -> StartingPoint {
    match mark {
        Some(mark) => StartingPoint::Mark { mark, unseen: String::new(), since: Vec::new() },
        None => StartingPoint::History(Vec::new()),
    }
}

fn marks_file() -> PathBuf {
    home::state_dir().join("marks")
}
