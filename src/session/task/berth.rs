//! A session's hold on its sandbox: waking, lending, hibernating, and losing it.

use std::sync::Arc;
use std::time::Duration;

use axum::http::Method;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Answer, Task};
use crate::failure::{Code, Failure};
use crate::link::{self, Hello, Link, Logs};
use crate::sandbox::{Exit, Sandbox};
use crate::session::shutting_down;
use crate::session::slots::Slot;
use crate::session::tether::{Signal, Tether};
use crate::store::{State, now};
use crate::turn::Outcome;

/// The most that is stored of what one sandbox reports between turns.
const MAX_ASIDE_BYTES: usize = 16 << 20;

/// What an event of the gateway's own counts for against that.
const NOTE_BYTES: usize = 128;

/// Why someone wants a session's runner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    /// Only if it is up already.
    Peek,
    /// To read files. A stopped session stays stopped.
    Read,
    /// To change files. A stopped session stays stopped.
    Write,
    /// To have it live.
    Wake,
    /// To run something in it, which may change files and go on in the background.
    Run,
}

/// The link to a runner. The session does not hibernate while this is held.
pub struct Lease {
    pub link: Link,
    _held: watch::Receiver<()>,
}

pub struct Berth {
    pub sender: mpsc::Sender<Signal>,
    pub was_up: bool,
    signals: mpsc::Receiver<Signal>,
    link: Option<Link>,
    stop: CancellationToken,
    tether: AbortOnDropHandle<()>,
    /// None while it is up only for an errand.
    slot: Option<Slot>,
    visit: Option<OwnedSemaphorePermit>,
    leases: watch::Sender<()>,
    lent: bool,
    borrowers: Vec<Answer<Option<Lease>>>,
    outdated: bool,
    trimmed: i64,
    aside_bytes: usize,
}

impl Berth {
    /// The next signal, or none when the last lease has come back.
    pub async fn next(berth: &mut Option<Self>) -> Option<Signal> {
        let Some(berth) = berth else { return std::future::pending().await };
        tokio::select! {
            signal = berth.signals.recv() => signal,
            () = berth.leases.closed(), if berth.lent => {
                berth.lent = false;
                None
            }
        }
    }

    pub fn link(&self) -> Option<&Link> {
        self.link.as_ref().filter(|link| !link.is_closed())
    }

    pub fn is_awake(&self) -> bool {
        self.slot.is_some()
    }

    pub fn is_lent(&self) -> bool {
        self.lent || !self.borrowers.is_empty()
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.is_awake() && !self.outdated
    }

    pub fn admit_aside(&mut self, bytes: usize) -> bool {
        self.aside_bytes += bytes;
        self.aside_bytes <= MAX_ASIDE_BYTES
    }

    /// Lets the runner forget what is stored.
    pub fn trim(&mut self, stored: i64) {
        if let Some(link) = self.link().filter(|_| stored > self.trimmed).cloned() {
            self.trimmed = stored;
            tokio::spawn(
                async move { link.call::<()>(Method::DELETE, &format!("/journal?through={stored}"), &()).await },
            );
        }
    }

    fn serve_borrowers(&mut self) {
        let Some(link) = self.link().cloned() else { return };
        for borrower in self.borrowers.drain(..) {
            self.lent = true;
            drop(borrower.send(Ok(Some(Lease { link: link.clone(), _held: self.leases.subscribe() }))));
        }
    }

    /// Stops the sandbox, and gives back the slot only then.
    async fn close(self, why: Failure) -> Option<Slot> {
        self.borrowers.into_iter().for_each(|borrower| drop(borrower.send(Err(why.clone()))));
        self.stop.cancel();
        if let Err(error) = self.tether.await {
            tracing::error!("the sandbox's task failed: {error}");
        }
        self.slot
    }
}

impl Task {
    /// Starts a sandbox, or takes hold of one that is there.
    fn moor(&mut self, adopted: Option<Arc<dyn Sandbox>>) -> Result<&mut Berth, Failure> {
        let profile = self.profile()?;
        if adopted.is_none() {
            self.ledger.session.status.journal = 0;
        }
        let ((sender, signals), stop) = (mpsc::channel(32), CancellationToken::new());
        let tether = Tether {
            sessions: self.sessions.clone(),
            session: self.ledger.session.clone(),
            profile,
            owner: Arc::new(self.owner.clone().into()),
            signals: sender.clone(),
            stop: stop.clone(),
        };
        Ok(self.berth.insert(Berth {
            sender,
            was_up: adopted.is_some(),
            signals,
            link: None,
            stop,
            tether: AbortOnDropHandle::new(tokio::spawn(tether.run(adopted).in_current_span())),
            slot: None,
            visit: None,
            leases: watch::Sender::default(),
            lent: false,
            borrowers: Vec::new(),
            outdated: false,
            trimmed: 0,
            aside_bytes: 0,
        }))
    }

    /// Squares the stored state with the sandbox that an earlier gateway left, or did not leave.
    pub(super) async fn take_over(&mut self, adopted: Option<Arc<dyn Sandbox>>) {
        let was_live = self.ledger.session.status.state != State::Stopped;
        if let Some(sandbox) = adopted {
            let slot = self.sessions.slots.force(&self.owner);
            if was_live && let Ok(berth) = self.moor(Some(sandbox.clone())) {
                berth.slot = Some(slot);
                return;
            }
            sandbox.stop().await.unwrap_or_else(|error| tracing::error!("cannot stop a sandbox: {error:#}"));
        }
        if was_live || self.running.is_some() {
            let reason = "it was gone when the gateway started".to_owned();
            self.lose(Exit { code: None, signal: None, reason }).await;
        }
    }

    /// Makes the session live. The sandbox may still be starting when this returns.
    pub(super) async fn wake(&mut self, slot: Option<Slot>, asked_at: Instant) -> Result<(), Failure> {
        if self.berth.as_ref().is_some_and(Berth::is_awake) {
            return Ok(());
        }
        let slot = match slot {
            Some(slot) => slot,
            None => self.sessions.slot(&self.owner, asked_at).await?,
        };
        let berth = match &mut self.berth {
            Some(berth) => berth,
            None => self.moor(None)?,
        };
        (berth.slot, berth.visit) = (Some(slot), None);
        let status = &mut self.ledger.session.status;
        (status.started_at, status.exit, status.stopped_by) = (Some(now()), None, None);
        Ok(())
    }

    pub(super) async fn lend(&mut self, errand: Errand, slot: Option<Slot>, answer: Answer<Option<Lease>>) {
        if errand == Errand::Peek && self.berth.as_ref().and_then(Berth::link).is_none() {
            return drop(answer.send(Ok(None)));
        }
        match self.prepare(errand, slot).await.map(|()| &mut self.berth) {
            // Looking on is no use of the session, and does not keep it awake.
            Ok(Some(berth)) if errand == Errand::Peek => {
                let lease = berth.link().map(|link| Lease { link: link.clone(), _held: watch::channel(()).1 });
                drop(answer.send(Ok(lease)));
            }
            Ok(Some(berth)) => {
                berth.borrowers.push(answer);
                berth.serve_borrowers();
            }
            other => drop(answer.send(other.map(|_| None))),
        }
    }

    async fn prepare(&mut self, errand: Errand, slot: Option<Slot>) -> Result<(), Failure> {
        if self.sessions.closing.is_cancelled() && errand != Errand::Peek {
            return Err(shutting_down());
        }
        if matches!(errand, Errand::Wake | Errand::Run) {
            self.wake(slot, Instant::now()).await?;
        } else if self.berth.is_none() {
            let visit =
                tokio::time::timeout(Duration::from_secs(10), self.sessions.slots.visits.clone().acquire_owned());
            let message = "Too many stopped sessions are having their files read or written.";
            let visit = visit.await.map_err(|_| Failure::new(Code::TooManySessions, message).retry_after(2))?;
            self.moor(None)?.visit = visit.ok();
        }
        if matches!(errand, Errand::Write | Errand::Run) {
            let status = &mut self.ledger.session.status;
            (status.touched, status.marked, status.used_at) = (true, true, now());
            self.flush().await?;
        }
        Ok(())
    }

    pub(super) async fn hear(&mut self, signal: Option<Signal>) {
        match signal {
            Some(Signal::Up(link, hello)) => self.linked(link, hello).await,
            Some(Signal::Entry(entry, bytes)) => self.read(entry, bytes).await,
            Some(Signal::Refused(turn, failure))
                if self.running.as_ref().is_some_and(|running| *running.turn.mark() == turn) =>
            {
                self.end(Outcome::failed(failure)).await;
            }
            Some(Signal::Note(event)) => {
                let turn = self.running.as_ref().map(|running| running.turn.id.clone());
                self.note(turn.as_ref(), event, NOTE_BYTES);
            }
            Some(Signal::Gone(exit)) => self.lose(exit).await,
            Some(Signal::Refused(..)) | None => {}
        }
    }

    async fn linked(&mut self, link: Link, hello: Hello) {
        let Some(berth) = &mut self.berth else { return };
        (berth.link, berth.was_up, berth.trimmed) = (Some(link), true, 0);
        berth.outdated = hello.version != link::VERSION;
        berth.serve_borrowers();
        self.ledger.touch();
        match &self.running {
            Some(running)
                if running.dispatch.is_none()
                    && running.turn.copy_of.is_none()
                    && hello.last_turn.as_ref() != Some(&running.turn.id) =>
            {
                let message = "The gateway stopped before this turn reached the agent. Nothing ran; send it again.";
                self.end(Outcome::failed(Failure::new(Code::ShuttingDown, message))).await;
            }
            _ => self.dispatch(),
        }
    }

    /// The sandbox has ended by itself.
    async fn lose(&mut self, exit: Exit) {
        tracing::warn!(reason = ?exit.reason, "the sandbox is gone");
        let was_up = self.berth.as_ref().is_none_or(|berth| berth.was_up);
        let failure = if was_up {
            let message = format!("The session's sandbox ended: {}. Its next turn starts a new one.", exit.reason);
            Failure::new(Code::SandboxLost, message)
        } else {
            Failure::new(Code::SandboxUnavailable, format!("The sandbox could not start: {}", exit.reason))
        };
        let slot = match self.berth.take() {
            Some(berth) => berth.close(failure.clone()).await,
            None => None,
        };
        // A turn that came just as the sandbox died has not been harmed.
        let unharmed = was_up && slot.is_some() && self.running.as_ref().is_some_and(|running| !running.sent);
        if !(unharmed && self.wake(slot, Instant::now()).await.is_ok() && self.flush().await.is_ok()) {
            self.ledger.session.status.exit = Some(exit);
            self.cut_short(Outcome::failed(failure)).await;
        }
    }

    /// Stops the sandbox, whatever it is doing.
    pub(super) async fn release(&mut self) {
        let Some(berth) = self.berth.take() else { return };
        self.note_idleness();
        berth.close(Failure::new(Code::SandboxLost, "The session was stopped.")).await;
    }

    /// Stops the sandbox of a session with no turn, and keeps the last lines of its terminal.
    pub(super) async fn hibernate(&mut self) {
        let link = self.berth.as_ref().filter(|berth| berth.is_awake()).and_then(Berth::link);
        if let Some(link) = link.filter(|_| !self.ledger.session.one_shot) {
            let logs =
                tokio::time::timeout(Duration::from_secs(1), link.call::<Logs>(Method::GET, "/logs?tail=200", &()));
            if let Ok(Ok(logs)) = logs.await
                && !logs.lines.is_empty()
            {
                let _ = self.sessions.store.save_logs(&self.ledger.session.id, &logs.lines).await;
            }
        }
        self.release().await;
    }

    pub(super) async fn stop(&mut self, by: String) -> Result<bool, Failure> {
        let was_live = self.state() != State::Stopped;
        let was_alive = was_live && self.ledger.session.status.exit.is_none();
        self.interrupt(None).await;
        self.hibernate().await;
        if was_live {
            let status = &mut self.ledger.session.status;
            status.exit.get_or_insert(Exit { code: None, signal: None, reason: "stopped".into() });
            status.stopped_by = Some(by);
        }
        self.flush().await?;
        Ok(was_alive)
    }
}
