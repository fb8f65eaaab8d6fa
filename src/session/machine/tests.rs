//! The machine alone: each test gives it inputs and times, and looks at its effects.

use std::path::Path;

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Event, Message, Outcome, StopReason};
use moorage_protocol::wire::{Hello, JournalEntry};
use tokio::sync::oneshot;

use super::*;
use crate::access::Caller;
use crate::capacity::{Limit, Standing};
use crate::id::KeyId;
use crate::session::request::AuthorizedRequest;
use crate::session::{Delivery, RunnerAccess, Target, TurnRequest};
use crate::store::{Durability, KeyLimits, SessionRecord, SessionSpec, TurnState};

struct Rig {
    machine: Machine,
    now: Now,
    /// The effects that the test has not looked at.
    effects: Vec<Effect>,
    /// How a request for a slot is answered.
    standing: Standing,
    /// Whether writes are answered at once.
    is_disk_quick: bool,
    are_checkpoints_quick: bool,
    entries: u64,
}

fn config() -> Arc<Config> {
    Arc::new(Config::parse("", Path::new("/"), &|_| None).unwrap())
}

impl Rig {
    fn stored(origin: Origin) -> Self {
        let mut session = SessionRecord::new(KeyId::admin(), "shell", SessionSpec::default());
        session.status.lacks_files = matches!(origin, Origin::Unprepared(_));
        Self::of(SessionState::stored(session, None, None, None), None, origin)
    }

    fn of(state: SessionState, turn: Option<ActiveTurn>, origin: Origin) -> Self {
        let now = Now { instant: Instant::now(), unix_ms: 1 };
        let machine = Machine::new(config(), state, turn, origin, now);
        Self {
            machine,
            now,
            effects: Vec::new(),
            standing: Standing::Granted,
            is_disk_quick: true,
            are_checkpoints_quick: true,
            entries: 0,
        }
    }

    /// A session with a turn that the runner has been sent.
    fn running() -> (Self, TurnId) {
        let mut rig = Self::stored(Origin::Stopped);
        let (turn, _) = rig.submit(Delivery::Stream);
        rig.connect(Vec::new());
        assert!(rig.take(|effect| matches!(effect, Effect::Dispatch { .. })));
        rig.effects.clear();
        (rig, turn)
    }

    fn step(&mut self, input: Input) {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for effect in self.machine.step(input, self.now) {
                match &effect {
                    Effect::RequestSlot(kind) => inputs.push_back(Input::Slot(kind.class(), self.standing)),
                    Effect::Write(..) if self.is_disk_quick => inputs.push_back(Input::Written(Ok(()))),
                    Effect::RunFileJob(_) if self.are_checkpoints_quick => inputs.push_back(checkpoint_taken()),
                    _ => {}
                }
                self.effects.push(effect);
            }
        }
        let deadline = self.machine.next_deadline();
        assert!(deadline.is_none_or(|deadline| deadline > self.now.instant), "the task would spin");
    }

    fn wait(&mut self, seconds: u64) {
        self.now.instant += Duration::from_secs(seconds);
        self.now.unix_ms += 1000 * seconds as i64;
        assert!(self.machine.next_deadline().is_some_and(|deadline| deadline <= self.now.instant));
        self.step(Input::Tick);
    }

    fn submit(&mut self, delivery: Delivery) -> (TurnId, oneshot::Receiver<Result<Accepted, SubmitError>>) {
        let caller = Caller::new(KeyId::admin(), "admin".into(), KeyLimits::default());
        let request = TurnRequest::new("shell", Target::ByHistory, vec![Message::user("hi")], delivery);
        let request = Arc::new(AuthorizedRequest::new(&caller, config().resolve("shell").unwrap(), request));
        let (id, (responder, answer)) = (TurnId::random(), oneshot::channel());
        self.step(Input::Submit(Box::new(Submission {
            id: id.clone(),
            request,
            start: Start::Latest,
            given: 0..0,
            responder,
        })));
        (id, answer)
    }

    fn connect(&mut self, earlier_turns: Vec<TurnId>) {
        let last_turn = (!earlier_turns.is_empty()).then(TurnId::random);
        self.step(Input::Connected(Hello { version: moorage_protocol::VERSION.into(), last_turn, earlier_turns }));
    }

    fn report(&mut self, turn: &TurnId, event: Event) {
        self.entries += 1;
        self.step(Input::Entry(JournalEntry { number: self.entries, turn: Some(turn.clone()), event }, 10));
    }

    /// Whether there is such an effect. It is removed.
    fn take(&mut self, is_wanted: impl Fn(&Effect) -> bool) -> bool {
        self.effects.iter().position(is_wanted).map(|index| self.effects.remove(index)).is_some()
    }

    /// The end of a turn that live readers have been shown.
    fn published_end(&self) -> Option<Outcome> {
        let mut events =
            self.effects.iter().flat_map(|effect| if let Effect::Publish(events) = effect { &events[..] } else { &[] });
        events.find_map(|record| if let Event::Result(outcome) = &record.event { Some(outcome.clone()) } else { None })
    }

    fn failure(&self) -> (Code, bool) {
        let outcome = self.published_end().unwrap();
        (outcome.error.unwrap().code, outcome.acted)
    }
}

fn checkpoint_taken() -> Input {
    let checkpoint = moorage_protocol::checkpoint::Checkpoint::empty();
    Input::FileJobDone(Some(Ok(Box::new(FileJobDone { checkpoint, changes: None, replaced: None }))))
}

fn is_synced_write(effect: &Effect) -> bool {
    matches!(effect, Effect::Write(_, change) if change.durability == Durability::Synced)
}

fn is_dispatch(effect: &Effect) -> bool {
    matches!(effect, Effect::Dispatch { .. })
}

fn is_stop(effect: &Effect) -> bool {
    matches!(effect, Effect::StopSandbox { .. })
}

fn finished() -> Event {
    Event::Result(Outcome::new(StopReason::EndTurn))
}

#[test]
fn a_turn_is_on_disk_before_the_agent_sees_it_and_its_end_before_the_client_does() {
    let (mut rig, first) = Rig::running();
    rig.is_disk_quick = false;
    rig.report(&first, Event::Text { text: "a".into() });
    assert!(matches!(rig.effects[..], [Effect::Publish(_)]), "text does not wait for the disk");
    rig.report(&first, finished());
    assert!(rig.take(is_synced_write) && rig.published_end().is_none());
    rig.step(Input::Written(Ok(())));
    assert!(rig.published_end().is_some());

    let (_, mut answer) = rig.submit(Delivery::Whole);
    assert!(rig.take(is_synced_write) && !rig.take(is_dispatch) && answer.try_recv().is_err());
    rig.step(Input::Written(Ok(())));
    assert!(rig.take(is_dispatch) && answer.try_recv().unwrap().is_ok());
}

#[test]
fn a_commit_that_fails_has_no_effect_and_a_result_that_is_not_stored_is_not_shown() {
    let full = || Input::Written(Err(Failure::new(Code::StorageFull, "full")));
    let (mut rig, turn) = Rig::running();
    rig.is_disk_quick = false;
    rig.report(&turn, finished());
    rig.step(full());
    assert_eq!(rig.failure().0, Code::StorageFull);

    let (_, mut answer) = rig.submit(Delivery::Whole);
    rig.step(full());
    assert!(matches!(answer.try_recv(), Ok(Err(SubmitError::Failed(_)))) && !rig.take(is_dispatch));
    assert_eq!(rig.machine.state().session.status.turns, 1);
    rig.is_disk_quick = true;
    rig.wait(1);
    assert!(rig.machine.is_stored());
}

#[test]
fn a_turn_without_a_slot_is_accepted_as_queued_and_gives_up_after_the_queue_timeout() {
    let mut rig = Rig::stored(Origin::Stopped);
    rig.standing = Standing::Waiting(Limit::Gateway(1));
    assert!(rig.submit(Delivery::Stream).1.try_recv().unwrap().is_ok());
    assert_eq!(rig.machine.state().last.as_ref().unwrap().state, TurnState::Queued);
    rig.wait(59);
    assert!(rig.published_end().is_none());
    rig.wait(1);
    assert_eq!(rig.failure(), (Code::TooManySessions, false));
    assert!(rig.machine.is_at_rest() && !rig.machine.state().session.status.has_hidden_state);
}

#[test]
fn a_background_turn_says_why_it_waits_and_runs_when_it_gets_its_slot() {
    let mut rig = Rig::stored(Origin::Stopped);
    rig.standing = Standing::Waiting(Limit::Gateway(1));
    rig.submit(Delivery::Background);
    rig.wait(5);
    assert!(rig.take(|it| matches!(it, Effect::Publish(events) if matches!(events[0].event, Event::System { .. }))));
    rig.effects.clear();
    rig.step(Input::Slot(SlotClass::Live, Standing::Granted));
    assert!(rig.take(is_synced_write));
    rig.connect(Vec::new());
    assert!(rig.take(is_dispatch));
}

#[test]
fn a_fork_whose_copy_has_failed_runs_nothing() {
    let preparation = Preparation::Workspace(None);
    let mut rig = Rig::stored(Origin::Unprepared(preparation));
    rig.submit(Delivery::Background);
    rig.connect(Vec::new());
    assert_eq!(rig.machine.phase(), Phase::Preparing);
    rig.step(Input::Prepared(Err(Failure::new(Code::SandboxUnavailable, "cut"))));
    assert_eq!(rig.failure(), (Code::SandboxUnavailable, false));
    assert!(matches!(rig.submit(Delivery::Whole).1.try_recv(), Ok(Err(_))) && !rig.take(is_dispatch));
}

#[test]
fn commands_are_answered_while_a_runner_ignores_an_interrupt_and_then_it_loses_its_sandbox() {
    let (mut rig, _) = Rig::running();
    let ((interrupt, mut interrupted), (list, mut approvals)) = (oneshot::channel(), oneshot::channel());
    rig.step(Input::Interrupt(None, interrupt));
    rig.step(Input::Approvals(list));
    assert!(rig.take(|effect| matches!(effect, Effect::Interrupt)) && approvals.try_recv().is_ok());
    rig.wait(8);
    assert!(rig.take(is_stop) && interrupted.try_recv().is_err());
    rig.step(Input::Stopped(LastOutput::default()));
    assert_eq!(interrupted.try_recv(), Ok(Ok(true)));
    assert!(rig.published_end().unwrap().acted);
}

#[test]
fn a_turn_whose_client_has_gone_gives_way_to_the_next_and_any_other_does_not() {
    let (mut rig, first) = Rig::running();
    assert!(matches!(rig.submit(Delivery::Stream).1.try_recv(), Ok(Err(SubmitError::Failed(_)))));
    rig.step(Input::ClientLeft(first.clone()));
    let (_, mut answer) = rig.submit(Delivery::Stream);
    assert!(rig.take(|effect| matches!(effect, Effect::Interrupt)));
    rig.report(&first, Event::Result(Outcome::new(StopReason::Interrupted)));
    assert!(answer.try_recv().unwrap().is_ok() && rig.take(is_dispatch));
}

#[test]
fn a_sandbox_that_dies_fails_a_turn_that_was_sent_and_is_replaced_for_one_that_was_not() {
    let (mut rig, _) = Rig::running();
    rig.step(Input::Exited(Exit::because("killed")));
    rig.step(Input::Stopped(LastOutput::default()));
    assert_eq!(rig.failure(), (Code::SandboxLost, true));

    let (mut rig, first) = Rig::running();
    rig.report(&first, finished());
    rig.effects.clear();
    rig.machine.note_link_down();
    rig.submit(Delivery::Stream);
    rig.step(Input::Exited(Exit::because("killed")));
    rig.step(Input::Stopped(LastOutput::default()));
    assert!(rig.take(|effect| matches!(effect, Effect::StartSandbox { .. })) && rig.published_end().is_none());
    rig.connect(Vec::new());
    assert!(rig.take(|effect| matches!(effect, Effect::Dispatch { .. })));
}

#[test]
fn after_a_crash_a_turn_is_said_not_to_have_run_only_if_the_runner_never_had_it() {
    for has_reached_runner in [true, false] {
        let (before, turn) = Rig::running();
        let state = before.machine.state().clone();
        let active =
            ActiveTurn::new(state.last.clone().unwrap(), Delivery::Background, None, &config(), before.now.instant);
        let mut rig = Rig::of(state, Some(active), Origin::Adopted);
        // A turn that was typed since is the runner's last.
        rig.connect(vec![if has_reached_runner { turn } else { TurnId::random() }]);
        assert_eq!(rig.published_end().is_none(), has_reached_runner);
    }
}

#[test]
fn an_adopted_runner_of_another_build_is_replaced_once_it_is_idle() {
    for is_same_build in [true, false] {
        let (mut before, turn) = Rig::running();
        before.report(&turn, finished());
        let mut state = before.machine.state().clone();
        state.session.status.runner_build = state.session.status.runner_build.filter(|_| is_same_build);
        let mut rig = Rig::of(state, None, Origin::Adopted);
        rig.connect(Vec::new());
        assert_eq!(rig.take(is_stop), !is_same_build);
    }
}

#[test]
fn a_session_hibernates_when_it_is_idle_but_not_while_it_is_borrowed() {
    let mut rig = Rig::stored(Origin::Stopped);
    let (responder, _answer) = oneshot::channel();
    rig.step(Input::Borrow(RunnerAccess::Wake, responder));
    rig.connect(Vec::new());
    assert!(rig.take(|effect| matches!(effect, Effect::Lend { .. })) && rig.machine.next_deadline().is_none());
    rig.step(Input::GuardReleased(GuardId { generation: 0, access: RunnerAccess::Wake }));
    rig.wait(8 * 3600);
    assert!(rig.take(is_stop));
    rig.step(Input::Stopped(LastOutput::default()));
    assert!(rig.machine.is_at_rest());
}

/// A session whose sandbox has just been frozen.
fn frozen() -> Rig {
    let (mut rig, turn) = Rig::running();
    rig.report(&turn, finished());
    rig.wait(14 * 60);
    assert!(rig.take(|it| matches!(it, Effect::Freeze(freeze) if freeze.quiet_ms == 60_000)));
    assert!(!rig.machine.state().session.status.is_frozen);
    rig.step(Input::Freezer(FreezerState::Frozen));
    assert!(rig.machine.state().session.status.is_frozen);
    rig.effects.clear();
    rig
}

#[test]
fn every_use_and_every_end_thaws_a_sandbox_and_a_look_at_its_logs_does_not() {
    let uses: [fn(&mut Rig); 9] = [
        |rig| drop(rig.submit(Delivery::Stream)),
        |rig| borrow(rig, RunnerAccess::Run),
        |rig| borrow(rig, RunnerAccess::Read),
        |rig| borrow(rig, RunnerAccess::Wake),
        |rig| rig.step(Input::Stop { by: "admin".into(), responder: oneshot::channel().0 }),
        |rig| rig.step(Input::Delete { unused_since: None, responder: oneshot::channel().0 }),
        |rig| rig.step(Input::Slot(SlotClass::Live, Standing::Evicted)),
        |rig| rig.step(Input::Exited(Exit::because("killed"))),
        |rig| rig.wait(8 * 3600),
    ];
    fn borrow(rig: &mut Rig, access: RunnerAccess) {
        let (responder, _answer) = oneshot::channel();
        rig.step(Input::Borrow(access, responder));
        assert!(rig.take(|effect| matches!(effect, Effect::Lend { .. })));
    }
    for use_it in uses {
        let mut rig = frozen();
        borrow(&mut rig, RunnerAccess::Peek);
        assert!(rig.effects.is_empty());
        use_it(&mut rig);
        assert!(rig.take(|it| matches!(it, Effect::Thaw)) && !rig.machine.state().session.status.is_frozen);
    }
}

#[test]
fn a_runner_that_lets_go_is_asked_again_only_over_a_new_link() {
    let is_freeze = |effect: &Effect| matches!(effect, Effect::Freeze(_));
    let mut rig = frozen();
    rig.step(Input::Freezer(FreezerState::Failed));
    assert!(!rig.take(is_freeze) && !rig.machine.state().session.status.is_frozen);
    rig.connect(Vec::new());
    assert!(rig.take(is_freeze));
}

#[test]
fn a_download_does_not_keep_a_live_slot_from_a_session_that_needs_one() {
    for transfer_slot in [Standing::Granted, Standing::Waiting(Limit::Key(8))] {
        let (mut rig, turn) = Rig::running();
        rig.report(&turn, finished());
        let (responder, _answer) = oneshot::channel();
        rig.step(Input::Borrow(RunnerAccess::Read, responder));
        rig.standing = transfer_slot;
        rig.step(Input::Slot(SlotClass::Live, Standing::Evicted));
        let goes_on = rig.take(|effect| matches!(effect, Effect::ReleaseSlot(SlotClass::Live)));
        assert_eq!((goes_on, rig.take(is_stop)), (transfer_slot == Standing::Granted, !goes_on));
    }
}

#[test]
fn a_backup_does_not_put_hibernation_off() {
    let mut rig = frozen();
    let hibernates_at = rig.machine.idle_deadline();
    rig.now.instant += Duration::from_hours(1);
    let (responder, _answer) = oneshot::channel();
    rig.step(Input::Borrow(RunnerAccess::Maintain, responder));
    let guard = rig.effects.iter().find_map(|effect| if let Effect::Lend { id, .. } = effect { *id } else { None });
    assert_eq!(rig.machine.idle_deadline(), None);
    rig.step(Input::GuardReleased(guard.unwrap()));
    assert_eq!(rig.machine.idle_deadline(), hibernates_at);
}

#[test]
fn a_stop_that_does_not_end_holds_up_neither_the_queue_nor_an_interrupt_for_ever() {
    let mut rig = Rig::stored(Origin::Stopped);
    rig.standing = Standing::Promised;
    rig.submit(Delivery::Stream);
    rig.wait(119);
    assert!(rig.published_end().is_none());
    rig.wait(1);
    assert_eq!(rig.failure(), (Code::TooManySessions, false));

    let mut rig = frozen();
    rig.wait(8 * 3600);
    rig.submit(Delivery::Background);
    rig.wait(3600);
    rig.wait(60);
    assert_eq!((rig.failure(), rig.machine.phase()), ((Code::TurnTimeout, false), Phase::Stopping));
}

#[test]
fn a_session_whose_sandbox_was_killed_does_not_wake_in_a_warm_one() {
    let mut rig = frozen();
    rig.step(Input::Exited(Exit::because("over its disk limit")));
    rig.step(Input::Stopped(LastOutput::default()));
    rig.submit(Delivery::Stream);
    assert!(rig.take(|effect| matches!(effect, Effect::StartSandbox { may_be_warm: false, .. })));
}

#[test]
fn the_time_in_the_queue_does_not_count_against_the_turn_timeout() {
    let mut rig = Rig::stored(Origin::Stopped);
    rig.standing = Standing::Waiting(Limit::Gateway(1));
    rig.submit(Delivery::Background);
    rig.wait(59 * 60);
    rig.step(Input::Slot(SlotClass::Live, Standing::Granted));
    rig.connect(Vec::new());
    assert_eq!(rig.machine.next_deadline(), Some(rig.now.instant + Duration::from_hours(1)));
}

#[test]
fn a_reply_does_not_wait_for_its_checkpoint_but_the_next_turn_and_an_upload_do() {
    let (mut rig, turn) = Rig::running();
    rig.are_checkpoints_quick = false;
    rig.report(&turn, Event::Result(Outcome { acted: true, ..Outcome::new(StopReason::EndTurn) }));
    assert!(
        rig.published_end().is_some() && rig.take(|effect| matches!(effect, Effect::RunFileJob(FileJob::EndOf(_))))
    );
    let (responder, _answer) = oneshot::channel();
    rig.step(Input::Borrow(RunnerAccess::Write, responder));
    rig.submit(Delivery::Stream);
    let is_lend = |effect: &Effect| matches!(effect, Effect::Lend { .. });
    assert!(!rig.take(is_dispatch) && !rig.take(is_lend));
    rig.step(checkpoint_taken());
    assert!(rig.take(is_dispatch) && rig.take(is_lend));
}

#[test]
fn a_checkpoint_that_a_dying_sandbox_cuts_off_is_taken_before_the_next_turn() {
    let (mut rig, turn) = Rig::running();
    rig.step(Input::Exited(Exit::because("killed")));
    rig.step(Input::Stopped(LastOutput::default()));
    rig.are_checkpoints_quick = false;
    rig.submit(Delivery::Stream);
    rig.connect(Vec::new());
    assert!(
        rig.take(|it| matches!(it, Effect::RunFileJob(FileJob::EndOf(due)) if *due == turn)) && !rig.take(is_dispatch)
    );
}

#[test]
fn a_message_starts_another_turn_if_its_sandbox_dies_before_the_runner_has_it() {
    let mut rig = Rig::stored(Origin::Stopped);
    let record = crate::store::MessageRecord {
        id: moorage_protocol::id::MessageId::random(),
        session_id: rig.machine.state.session.id.clone(),
        state: crate::store::MessageState::Waiting,
        turn_id: None,
        created_at: 1,
        content: [Message::user("ls")].into(),
    };
    let (responder, mut answer) = oneshot::channel();
    rig.step(Input::Message(Box::new(NewMessage { record, request: None, trace: Default::default(), responder })));
    assert!(answer.try_recv().unwrap().is_ok());
    let lose_sandbox = |rig: &mut Rig| {
        rig.effects.clear();
        rig.step(Input::Exited(Exit::because("killed")));
        rig.step(Input::Stopped(LastOutput::default()));
    };
    rig.connect(Vec::new());
    assert!(rig.take(is_dispatch));
    lose_sandbox(&mut rig);
    assert_eq!(rig.failure(), (Code::SandboxLost, false));
    let second = rig.machine.turn.as_ref().unwrap().row.clone();
    assert_eq!((second.number, &second.parent_id), (2, &None));

    rig.connect(Vec::new());
    rig.effects.clear();
    rig.report(&second.id, Event::Text { text: "a".into() });
    assert!(rig.take(is_synced_write));
    lose_sandbox(&mut rig);
    assert_eq!(rig.failure(), (Code::SandboxLost, true));
    assert!(rig.machine.turn.is_none() && rig.machine.state.messages.is_empty());
}
