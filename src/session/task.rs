//! The task that runs one session's state machine: it carries out the effects, and feeds their results back.
//!
//! It lives while the session has a sandbox, a turn, or something to store.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::attachments::Attachments;
use super::dispatch::{Offer, TurnDispatcher};
use super::event_log::{EventLog, LogWriter};
use super::machine::{
    ActiveTurn, Effect, Input, LastOutput, Machine, Now, Origin, Phase, Preparation, SessionState, SlotClass, SlotKind,
};
use super::registry::Mailbox;
use super::supervisor::LiveSandbox;
use super::trace::SessionTrace;
use super::working_copy::SaveContext;
use super::{Delivery, RunnerGuard, Sessions, errors, profile};
use crate::access::Caller;
use crate::capacity::{Slot, Standing};
use crate::cluster::Lease;
use crate::id::SessionId;
use crate::sandbox::Sandbox;
use crate::store::{SessionRecord, State, Turn, now};
use crate::{heavy, mcp, metrics};

/// A session that has no row yet. Its first command stores it.
pub struct UnstoredSession {
    pub record: SessionRecord,
    /// For a fork, the turn at which it starts.
    pub point: Option<Turn>,
    pub preparation: Option<Preparation>,
    pub warm: Option<LiveSandbox>,
}

impl UnstoredSession {
    pub fn new(record: SessionRecord) -> Self {
        Self { record, point: None, preparation: None, warm: None }
    }
}

impl Sessions {
    /// Sends a session an input. If it has no task, one starts, and takes over `adopted`.
    pub(super) fn send(&self, id: &SessionId, input: Input, adopted: Option<Arc<dyn Sandbox>>) {
        let Some(mailbox) = self.registry.send(id, input) else { return };
        let (sessions, session) = (self.clone(), id.clone());
        self.spawn_task(id, async move {
            match sessions.open_task(&session, mailbox, adopted).await {
                Ok(Some(task)) => task.run().await,
                Ok(None) => {}
                Err(failure) => tracing::error!("cannot load the session: {failure}"),
            }
        });
    }

    /// If another replica owns the session, that gets what is in the mailbox.
    async fn open_task(
        &self,
        id: &SessionId,
        mailbox: Mailbox,
        mut adopted: Option<Arc<dyn Sandbox>>,
    ) -> Result<Option<Task>, Failure> {
        let Some(lease) = self.cluster().try_lease(id).await? else {
            mailbox.into_inputs().into_iter().for_each(|input| self.forward(id, input));
            return Ok(None);
        };
        if lease.is_inherited() {
            adopted = Box::pin(self.inherit(id, &lease)).await.map_err(Failure::internal)?;
        }
        let task = Task::load(self.clone(), id, mailbox, lease.clone(), adopted).await?;
        lease.settle().await.map(|()| task)
    }

    /// Starts the task of a new session. No other input can reach it before `first`.
    pub(super) fn launch(&self, session: UnstoredSession, owner: Caller, first: Input) {
        let (sessions, id) = (self.clone(), session.record.id.clone());
        let Some(mailbox) = self.registry.send(&id, first) else { return };
        self.spawn_task(&id, async move {
            match sessions.cluster().lease(&session.record.id).await {
                Ok(lease) => Task::for_new_session(sessions, session, owner, mailbox, lease).run().await,
                Err(failure) => tracing::error!("cannot start the session: {failure}"),
            }
        });
    }

    fn spawn_task(&self, id: &SessionId, task: impl Future<Output = ()> + Send + 'static) {
        self.services.tasks.spawn(Box::pin(task).instrument(tracing::info_span!(parent: None, "session", %id)));
    }

    /// Sends a session a command, and waits for its answer.
    pub(super) async fn call<T>(
        &self,
        id: &SessionId,
        command: impl FnOnce(oneshot::Sender<Result<T, Failure>>) -> Input,
    ) -> Result<T, Failure> {
        let (responder, answer) = oneshot::channel();
        self.send(id, command(responder), None);
        self.answer(id, answer).await?
    }

    /// Waits for a task's answer, and finds the reason if there is none.
    pub(super) async fn answer<T>(&self, id: &SessionId, answer: oneshot::Receiver<T>) -> Result<T, Failure> {
        if let Ok(answer) = answer.await {
            return Ok(answer);
        }
        if self.services.closing.is_cancelled() {
            return Err(errors::shutting_down());
        }
        Err(match self.store().session(id).await? {
            Some(session) if session.holder != self.services.holder => {
                // If that command was killed, the next try succeeds.
                Box::pin(mcp::clean_up_after_killed_commands(&self.services.data_dir, self.store())).await;
                errors::held_by_command()
            }
            Some(_) => Failure::internal(format_args!("the task of {id} ended without an answer")),
            None => errors::no_session(id.as_str()),
        })
    }
}

struct Task {
    sessions: Sessions,
    owner: Caller,
    machine: Machine,
    mailbox: Mailbox,
    log: EventLog,
    trace: Option<Box<SessionTrace>>,
    sandbox: Option<LiveSandbox>,
    /// That of the sandbox that is stopping, whose save a deletion does not wait for.
    last_save: Option<watch::Sender<SaveContext>>,
    /// Dropping it thaws the sandbox.
    freezer: Option<BoxStream<'static, Input>>,
    live_slot: Option<Slot>,
    temporary_slot: Option<Slot>,
    write: Option<BoxFuture<'static, Input>>,
    /// The other effects that are under way.
    work: FuturesUnordered<BoxFuture<'static, Option<Input>>>,
    /// Ends the preparation or the dispatch that is under way.
    cancel_link_work: CancellationToken,
    /// Stops waiting for the file job. The job itself goes on until its link drops, and then cleans up.
    cancel_file_job: CancellationToken,
    /// Tells the dispatcher to interrupt its turn.
    interrupt: CancellationToken,
    /// Hands the dispatcher messages for its turn. The inbox's limit bounds it.
    offers: Option<mpsc::UnboundedSender<Offer>>,
    _log_writer: LogWriter,
    _lease: Lease,
}

fn current_time() -> Now {
    Now { instant: Instant::now(), unix_ms: now() }
}

impl Task {
    fn new(sessions: Sessions, owner: Caller, machine: Machine, mailbox: Mailbox, lease: Lease) -> Self {
        let log = sessions.logs.of(&machine.state().session.id);
        Self {
            trace: SessionTrace::new_if_enabled(),
            _log_writer: log.claim_for_task(),
            _lease: lease,
            log,
            sessions,
            owner,
            machine,
            mailbox,
            sandbox: None,
            last_save: None,
            freezer: None,
            live_slot: None,
            temporary_slot: None,
            write: None,
            work: FuturesUnordered::new(),
            cancel_link_work: CancellationToken::new(),
            cancel_file_job: CancellationToken::new(),
            interrupt: CancellationToken::new(),
            offers: None,
        }
    }

    fn for_new_session(
        sessions: Sessions,
        session: UnstoredSession,
        owner: Caller,
        mailbox: Mailbox,
        lease: Lease,
    ) -> Self {
        let UnstoredSession { record, point, preparation, warm } = session;
        let origin = match (&warm, preparation) {
            (Some(_), preparation) => Origin::Warm(preparation),
            (None, Some(preparation)) => Origin::Unprepared(preparation),
            (None, None) => Origin::Stopped,
        };
        let state = SessionState::new(record, point.as_ref());
        let machine = Machine::new(sessions.services.config.get(), state, None, origin, current_time());
        Self { sandbox: warm, ..Self::new(sessions, owner, machine, mailbox, lease) }
    }

    /// Returns `None` if the session does not exist, or is another process's to run.
    async fn load(
        sessions: Sessions,
        id: &SessionId,
        mailbox: Mailbox,
        lease: Lease,
        adopted: Option<Arc<dyn Sandbox>>,
    ) -> Result<Option<Self>, Failure> {
        let (services, config) = (sessions.services.clone(), sessions.config());
        let store = &services.store;
        let Some(session) = store.session(id).await?.filter(|it| it.holder == services.holder) else { return Ok(None) };
        let load_turn = async |id: &Option<TurnId>| match id {
            Some(id) => store.turn(id).await,
            None => Ok(None),
        };
        let status = &session.status;
        let head = load_turn(&status.head).await?;
        let last = load_turn(&status.last).await?;
        let unfinished = load_turn(&status.unfinished).await?;
        let mut active = None;
        if let Some(row) = last.as_ref().filter(|turn| turn.outcome.is_none()) {
            // Its client may never come back, so it runs to its end.
            let turn = ActiveTurn::new(row.clone(), Delivery::Background, None, &config, Instant::now());
            let turn = active.insert(turn);
            store.read_turn(id, &row.id, |event| turn.apply(&event, Instant::now())).await?;
        }
        let mut messages = Vec::new();
        if status.waiting_messages > 0 || active.is_some() {
            messages = store.undelivered_messages(id).await?;
        }
        let owner = services.keys.holder(&session.key_id).await?;
        let profile = profile::of(&config, &session).ok().filter(|_| status.state != State::Stopped);
        let mut sandbox = None;
        match (adopted, profile) {
            (Some(adopted), Some(profile)) => {
                sandbox = Some(LiveSandbox::spawn(
                    &sessions,
                    config.clone(),
                    &session,
                    profile,
                    Some(owner.clone()),
                    Some(adopted),
                    None,
                ));
            }
            (Some(unwanted), None) => Box::pin(sessions.stop_adopted(&session, unwanted)).await,
            (None, _) => {}
        }
        let (capacity, key_limit) = sessions.limits.of(SlotKind::Live, &owner);
        let live_slot = sandbox.is_some().then(|| capacity.force(owner.id(), key_limit));
        let origin = if sandbox.is_some() { Origin::Adopted } else { Origin::Stopped };
        let state = SessionState { messages, ..SessionState::stored(session, head, last, unfinished) };
        let machine = Machine::new(config, state, active, origin, current_time());
        Ok(Some(Self { sandbox, live_slot, ..Self::new(sessions, owner, machine, mailbox, lease) }))
    }

    async fn run(mut self) {
        let services = self.sessions.services.clone();
        let mut is_closing = false;
        // A task is started by an input, which a new session must get before any other.
        let mut input = self.mailbox.inputs.recv().await.unwrap_or(Input::Tick);
        loop {
            self.step(input).await;
            if self.machine.phase() == Phase::Deleted {
                self.sessions.changes.announce(&self.machine.state().session);
                return self.log.close();
            }
            if self.machine.is_at_rest() && self.mailbox.close_if_empty() {
                return;
            }
            let takes_input = !self.machine.is_committing();
            input = tokio::select! {
                biased;
                () = services.abandoned.cancelled() => return self.wind_down().await,
                () = services.closing.cancelled(), if takes_input && !is_closing => {
                    is_closing = true;
                    Input::Closing
                }
                input = self.next_input() => input,
            };
        }
    }

    async fn next_input(&mut self) -> Input {
        let takes_input = !self.machine.is_committing();
        let reads_journal = takes_input && !self.machine.is_behind_with_writes();
        let deadline = self.machine.next_deadline();
        tokio::select! {
            biased;
            Some(written) = maybe(self.write.as_mut()) => {
                self.write = None;
                written
            }
            Some(standing) = maybe(self.live_slot.as_mut().map(Slot::changed)) => Input::Slot(SlotClass::Live, standing),
            Some(standing) = maybe(self.temporary_slot.as_mut().map(Slot::changed)) => {
                Input::Slot(SlotClass::Temporary, standing)
            }
            Some(input) = self.mailbox.inputs.recv(), if takes_input => input,
            Some(result) = self.work.next(), if takes_input => result.unwrap_or(Input::Tick),
            Some(Some(news)) = maybe(self.sandbox.as_mut().map(LiveSandbox::next)), if reads_journal => news,
            Some(Some(news)) = maybe(self.freezer.as_mut().map(StreamExt::next)), if takes_input => news,
            Some(()) = maybe(deadline.map(tokio::time::sleep_until)) => Input::Tick,
            else => std::future::pending().await,
        }
    }

    /// Stores what the session holds and finishes stopping its sandbox, if it was. The next gateway does the rest.
    async fn wind_down(mut self) {
        let (responder, mut flushed) = oneshot::channel();
        let mut flush = Some(Input::Flush(responder));
        self.mailbox.inputs.close();
        let mut is_flushed = false;
        while !is_flushed || matches!(self.machine.phase(), Phase::Stopping | Phase::Erasing) || self.write.is_some() {
            let input = match flush.take_if(|_| !self.machine.is_committing()) {
                Some(flush) => flush,
                None => self.next_input().await,
            };
            self.step(input).await;
            is_flushed |= flushed.try_recv().is_ok() || self.machine.phase() == Phase::Deleted;
            if is_flushed {
                // Dropping the handle leaves the sandbox running.
                self.sandbox = None;
            }
        }
    }

    async fn step(&mut self, input: Input) {
        self.follow_config();
        let mut inputs = VecDeque::from([super::grants::screen(input, &self.owner, &self.machine.state().session)]);
        // Nothing may count as sent over a link that has dropped already.
        if self.sandbox.as_ref().is_some_and(|sandbox| !sandbox.is_connected()) {
            self.machine.note_link_down();
        }
        while let Some(input) = inputs.pop_front() {
            self.trace.iter_mut().for_each(|trace| trace.on_input(&self.machine.state().session.id, &input));
            let submitted = if let Input::Submit(submission) = &input { submission.request.size() } else { 0 };
            let bytes = submitted + self.machine.waiting_request_bytes();
            for effect in heavy::sized(bytes, async { self.machine.step(input, current_time()) }).await {
                self.trace.iter_mut().for_each(|trace| trace.on_effect(&effect));
                inputs.extend(self.carry_out(effect));
            }
            self.trace.iter_mut().for_each(|trace| trace.follow(&self.machine));
        }
        if let Some(save) = self.last_save.take_if(|_| !self.machine.needs_files()) {
            save.send_modify(SaveContext::give_up_files);
        }
    }

    /// Passes a reloaded config on to the machine and the sandbox.
    fn follow_config(&mut self) {
        let config = self.sessions.config();
        self.machine.offer_config(&config);
        // A preparation changes the grant as it goes, so the sandbox's turn comes after that.
        if let Some(sandbox) = self.sandbox.as_mut().filter(|_| self.machine.is_prepared())
            && sandbox.reload(&config, &self.machine.state().session, &self.owner)
        {
            self.machine.note_old_profile();
        }
    }

    /// Returns the effect's result, if that is known at once.
    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        let services = &self.sessions.services;
        let session = &self.machine.state().session;
        match effect {
            Effect::RequestSlot(kind) => return Some(Input::Slot(kind.class(), self.request_slot(kind))),
            Effect::ReleaseSlot(SlotClass::Live) => self.live_slot = None,
            Effect::ReleaseSlot(SlotClass::Temporary) => self.temporary_slot = None,
            Effect::UseSlot(used) => self.live_slot.iter().for_each(|slot| slot.set_use(used)),
            Effect::StartSandbox { profile, may_be_warm } => {
                let (config, owner) = (self.machine.config().clone(), Some(self.owner.clone()));
                let warm = may_be_warm.then(|| self.sessions.take_warm_to_wake(session, &profile)).flatten();
                self.sandbox = Some(LiveSandbox::spawn(&self.sessions, config, session, profile, owner, None, warm));
            }
            Effect::StopSandbox { keep_logs } => self.stop_sandbox(keep_logs),
            Effect::Freeze(freeze) => {
                let link = self.sandbox.as_ref()?.last_link()?.clone();
                self.freezer = Some(self.sessions.freeze(session.id.clone(), link, freeze));
            }
            Effect::Thaw => self.freezer = None,
            Effect::Prepare(preparation) => {
                let sandbox = self.sandbox.as_ref()?;
                let (sessions, session, link, grant) =
                    (self.sessions.clone(), session.clone(), sandbox.last_link()?.clone(), sandbox.grant());
                let prepare = async move { sessions.prepare(preparation, &session, &link, &grant).await.map(Box::new) };
                let prepared = services.tasks.spawn(prepare.in_current_span());
                self.start_link_work(async move {
                    Some(Input::Prepared(prepared.await.map_err(Failure::internal).flatten()))
                });
            }
            Effect::RunFileJob(job) => {
                let (sessions, session, link) =
                    (self.sessions.clone(), session.clone(), self.sandbox.as_ref()?.last_link()?.clone());
                let done = tokio::spawn(
                    async move {
                        let result = sessions.run_file_job(job, &session, &link).await;
                        Input::FileJobDone((result.is_ok() || !link.is_closed()).then(|| result.map(Box::new)))
                    }
                    .in_current_span(),
                );
                let done = done
                    .map(|done| done.unwrap_or_else(|error| Input::FileJobDone(Some(Err(Failure::internal(error))))));
                self.cancel_file_job = CancellationToken::new();
                self.work.push(self.cancel_file_job.clone().run_until_cancelled_owned(done).boxed());
            }
            Effect::Lend { id, responder } => {
                let link = self.sandbox.as_ref()?.last_link()?.clone();
                let release = id.map(|id| (self.mailbox.sender.clone(), id));
                let _ = responder.send(Ok(Some(RunnerGuard { link, release })));
            }
            Effect::Dispatch { turn, start } => {
                self.interrupt = CancellationToken::new();
                let link = self.sandbox.as_ref()?.last_link()?.clone();
                let (sender, offers) = mpsc::unbounded_channel();
                self.offers = Some(sender);
                let dispatcher = TurnDispatcher {
                    attachments: Attachments::new(&self.sessions, session, self.owner.clone(), link.clone()),
                    store: services.store.clone(),
                    rebuilds: self.sessions.limits.rebuilds.clone(),
                    owner: session.key_id.clone(),
                    link,
                    turn: turn.clone(),
                    interrupt: self.interrupt.clone(),
                    offers,
                };
                self.start_link_work(
                    async move { Some(Input::DispatchFailed(turn, dispatcher.run(start).await.err()?)) },
                );
            }
            Effect::Steer(id, messages) => _ = self.offers.as_ref()?.send((id, messages)),
            Effect::Interrupt => self.interrupt.cancel(),
            Effect::Write(status, change) => {
                let (store, id) = (services.store.clone(), session.id.clone());
                let write =
                    heavy::sized(change.input_bytes(), async move { store.commit(&id, &status, &change).await });
                self.write = Some(write.map(Input::Written).boxed());
            }
            Effect::Publish(events) => self.log.publish(events),
            Effect::Stored { events, journal } => {
                self.log.mark_stored(events);
                self.sessions.changes.announce(session);
                self.sandbox.iter_mut().for_each(|sandbox| sandbox.trim_journal(journal));
            }
            Effect::TurnEnded(turn) => {
                // The session's files are still wanted, whatever has become of its first turn.
                if self.machine.phase() != Phase::Preparing {
                    self.cancel_link_work.cancel();
                }
                self.sandbox.iter().filter(|_| !session.one_shot).for_each(|it| it.note_turn(turn.runner_id()));
                self.sessions.interrupt_delegates_after(&turn);
                report_end(&turn);
            }
            Effect::Erase => self.erase(),
        }
        None
    }

    fn request_slot(&mut self, kind: SlotKind) -> Standing {
        let (capacity, key_limit) = self.sessions.limits.of(kind, &self.owner);
        let place = if kind.class() == SlotClass::Live { &mut self.live_slot } else { &mut self.temporary_slot };
        place.insert(capacity.request(self.owner.id(), key_limit)).standing()
    }

    fn start_link_work(&mut self, work: impl Future<Output = Option<Input>> + Send + 'static) {
        let cancel = CancellationToken::new();
        std::mem::replace(&mut self.cancel_link_work, cancel.clone()).cancel();
        self.work.push(cancel.run_until_cancelled_owned(work).map(Option::flatten).boxed());
    }

    fn stop_sandbox(&mut self, keep_logs: bool) {
        self.cancel_link_work.cancel();
        self.cancel_file_job.cancel();
        let sandbox = self.sandbox.take();
        self.last_save = sandbox.as_ref().map(LiveSandbox::save_context);
        self.work.push(Box::pin(async move {
            Some(Input::Stopped(match sandbox {
                Some(sandbox) => sandbox.stop(keep_logs).await,
                None => LastOutput::default(),
            }))
        }));
    }

    fn erase(&mut self) {
        let sessions = self.sessions.clone();
        let state = self.machine.state();
        let (id, has_row) = (state.session.id.clone(), !state.is_new());
        let erase = async move {
            sessions.delete_delegates(&id).await?;
            sessions.cluster().in_touch().await;
            // The files go first. If the gateway dies in between, the session is still there to be deleted again.
            sessions.services.erase_files(&id).await.map_err(Failure::internal)?;
            if has_row && let Some(ancestor) = sessions.store().delete_session(&id).await? {
                // This fork may have been the last to need a turn that was deleted there. A failure has been logged.
                let _ = sessions.erase_deleted_turns(&ancestor).await;
            }
            sessions.checkpoints.collect_garbage_soon();
            Ok(())
        };
        self.work.push(erase.map(|result| Some(Input::Erased(result))).boxed());
    }
}

fn report_end(turn: &Turn) {
    let Some(outcome) = &turn.outcome else { return };
    let code = outcome.error.as_ref().map(|error| tracing::field::debug(error.code));
    tracing::info!(turn = turn.number, end = ?outcome.stop_reason, code, ms = outcome.duration_ms, "turn ended");
    metrics::turn_ended(outcome);
}

/// Awaits a future if there is one.
async fn maybe<F: Future>(future: Option<F>) -> Option<F::Output> {
    Some(future?.await)
}
