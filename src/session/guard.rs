//! Using a session's runner from outside its task.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use moorage_link::RunnerClient;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::machine::{GuardId, Input, SlotKind};
use super::registry::MailboxSender;

/// A transfer keeps its sandbox up, so one that makes no progress for this long is ended.
pub const TRANSFER_STALL: Duration = Duration::from_mins(2);

/// Why someone wants a session's runner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
pub enum RunnerAccess {
    /// To look at it, if it is running already.
    Peek,
    /// To read files. A stopped session stays stopped, and gets a sandbox only for that long.
    Read,
    /// To change files, likewise.
    Write,
    /// For the gateway's own work on its files, such as copying them to a fork, likewise.
    Maintain,
    /// To wait until a fork has its files, likewise.
    ForkTarget,
    /// To rewind it, likewise. No turn starts meanwhile.
    Rewind,
    /// To commit and push, likewise. No turn starts meanwhile.
    Push,
    /// To make the session live.
    Wake,
    /// To run something in it, which may change files and go on in the background.
    Run,
}

impl RunnerAccess {
    /// The slot that a session with no sandbox needs for it.
    pub(super) fn slot(self) -> Option<SlotKind> {
        match self {
            Self::Peek => None,
            Self::Read | Self::Write => Some(SlotKind::Transfer),
            Self::Maintain | Self::Rewind | Self::Push => Some(SlotKind::ForkSource),
            Self::ForkTarget => Some(SlotKind::ForkTarget),
            Self::Wake | Self::Run => Some(SlotKind::Live),
        }
    }

    pub(super) fn may_change_files(self) -> bool {
        matches!(self, Self::Write | Self::Run | Self::Push)
    }

    /// Whether nobody else may change files while it is held.
    pub(super) fn is_exclusive(self) -> bool {
        matches!(self, Self::Rewind | Self::Push)
    }
}

/// The link to a runner. The session does not hibernate while this is held.
pub struct RunnerGuard {
    pub link: RunnerClient,
    /// Where to report the release. A guard from another replica has none, and is released when its link closes.
    pub(super) release: Option<(MailboxSender, GuardId)>,
}

impl RunnerGuard {
    /// Passes a body of the runner's on. A task holds the guard, since the stream of a client that has stopped reading
    /// is never polled.
    pub fn relay(self, body: Body) -> impl Stream<Item = Result<Bytes, axum::Error>> + Send + use<> {
        let (sender, mut chunks) = mpsc::channel(2);
        tokio::spawn(async move {
            let mut body = body.into_data_stream();
            while let Ok(Some(chunk)) = timeout(TRANSFER_STALL, body.next()).await
                && sender.send_timeout(chunk, TRANSFER_STALL).await.is_ok()
            {}
            drop(self);
        });
        futures::stream::poll_fn(move |cx| chunks.poll_recv(cx))
    }
}

impl Drop for RunnerGuard {
    fn drop(&mut self) {
        if let Some((mailbox, id)) = self.release.take() {
            let _ = mailbox.send(Input::GuardReleased(id));
        }
    }
}
