//! What goes into a session's state machine, and what comes out.

use std::ops::Range;
use std::sync::Arc;

use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::exit::Exit;
use moorage_protocol::failure::Failure;
use moorage_protocol::id::{MessageId, TurnId};
use moorage_protocol::mcp::McpStatus;
use moorage_protocol::turn::{Approval, Event, Message, Settings};
use moorage_protocol::wire::{Freeze, Hello, JournalEntry};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::FreezerState;
use crate::capacity::{SlotUse, Standing};
use crate::config::{Choice, Profile};
use crate::id::SessionId;
use crate::routing::{ClientCorrection, Digest};
use crate::session::guard::{RunnerAccess, RunnerGuard};
use crate::session::overlay::FileToWrite;
use crate::session::request::AuthorizedRequest;
use crate::session::workspace_setup::SetUp;
use crate::store::{Change, Changes, EventRecord, MessageRecord, RepoState, Status, Turn};
use crate::telemetry::TraceContext;

pub type Responder<T> = oneshot::Sender<Result<T, Failure>>;

pub enum Input {
    // Commands, from the rest of the gateway.
    /// Stores a new session that has no turn yet, and then borrows its runner if that is asked for.
    Create(Option<RunnerAccess>, Responder<Option<RunnerGuard>>),
    Submit(Box<Submission>),
    Message(Box<NewMessage>),
    /// Ends the turn, cancels the messages and gives up the open calls. The answer says whether there was any.
    CancelAll(Responder<bool>),
    /// Gives up the open calls, unless a turn is active. The answer comes once that is stored.
    GiveUpCalls(Responder<()>),
    /// The answer comes once the change is stored.
    Reconfigure(Reconfiguration, Responder<()>),
    /// A retry has begun to read this turn. The client that submitted it counts from the start.
    ClientJoined(TurnId),
    ClientLeft(TurnId),
    /// Ends this turn, or whichever is active. The answer comes after its end, and says whether there was one.
    Interrupt(Option<TurnId>, Responder<bool>),
    /// Lists the approvals that are waiting.
    Approvals(Responder<Vec<Approval>>),
    /// Answers once all that has happened so far is stored.
    Flush(Responder<()>),
    /// The answer is `None` only to [`RunnerAccess::Peek`].
    Borrow(RunnerAccess, Responder<Option<RunnerGuard>>),
    /// Never starts a sandbox. The answer is `None` if there is none, or if it is being stopped.
    BorrowIfRunning(RunnerAccess, Responder<Option<RunnerGuard>>),
    GuardReleased(GuardId),
    /// Removes the text of deleted turns. The answer is false if a turn has begun since they were chosen.
    EraseTurns(Box<Erasure>, Responder<bool>),
    /// Answers once no checkpoint is being taken.
    AwaitFiles(Responder<()>),
    /// The active turn is about to save attachments in the sandbox. The answer comes once that is stored.
    SavingAttachments(Responder<()>),
    /// Records what the holder of [`RunnerAccess::Rewind`] has done. The answer comes once that is stored.
    Rewound(Box<Rewound>, Responder<()>),
    /// Ends the turn and the sandbox in a key's name. The answer says whether the agent was alive.
    Stop {
        by: String,
        responder: Responder<bool>,
    },
    /// With `unused_since`, the session is deleted only if it has not been used after that time.
    Delete {
        unused_since: Option<i64>,
        responder: Responder<()>,
    },

    // News of the sandbox.
    Connected(Hello),
    /// An entry of the runner's journal, and its size in bytes.
    Entry(JournalEntry, usize),
    /// Something that the gateway itself has seen the sandbox do.
    Observed(Event),
    /// The sandbox has ended by itself, or could not start.
    Exited(Exit),

    // The results of effects.
    Slot(SlotClass, Standing),
    Freezer(FreezerState),
    DispatchFailed(TurnId, Failure),
    Prepared(Result<Box<Prepared>, Failure>),
    /// `None` if the link has dropped.
    FileJobDone(Option<Result<Box<FileJobDone>, Failure>>),
    Stopped(LastOutput),
    Written(Result<(), Failure>),
    Erased(Result<(), Failure>),

    /// The gateway is shutting down. No turn starts, and an idle session hibernates.
    Closing,
    /// A deadline has passed.
    Tick,
}

pub enum Effect {
    /// Answered by `Input::Slot` before any other input, and again whenever the standing changes.
    RequestSlot(SlotKind),
    ReleaseSlot(SlotClass),
    /// Says what the live slot is used for.
    UseSlot(SlotUse),
    StartSandbox {
        profile: Arc<Profile>,
        may_be_warm: bool,
    },
    /// Answered by `Input::Stopped`. It also ends a preparation or a dispatch that is under way.
    StopSandbox {
        keep_logs: bool,
    },
    /// Answered by `Input::Freezer` at each change, until `Thaw`.
    Freeze(Freeze),
    Thaw,
    /// Answered by `Input::Prepared`.
    Prepare(Preparation),
    /// Answered by `Input::FileJobDone`.
    RunFileJob(FileJob),
    /// Hands the runner's link out. With an id, the guard reports its release.
    Lend {
        id: Option<GuardId>,
        responder: Responder<Option<RunnerGuard>>,
    },
    /// Takes charge of a turn on the present link, and sends it to the runner if there is a `start`.
    Dispatch {
        turn: TurnId,
        start: Option<Arc<TurnStart>>,
    },
    /// Offers a message to the turn that was last dispatched.
    Steer(MessageId, Arc<[Message]>),
    /// Tells the runner to end the turn that was last dispatched.
    Interrupt,
    /// Answered by `Input::Written`. Only one is under way at a time.
    Write(Box<Status>, Arc<Change>),
    /// Shows events to live readers.
    Publish(Vec<EventRecord>),
    /// Says which events and which entries of the journal are stored.
    Stored {
        events: i64,
        journal: i64,
    },
    /// Counts and logs a turn's end.
    TurnEnded(Box<Turn>),
    /// Deletes the session's files and rows. Answered by `Input::Erased`.
    Erase,
}

/// Says which sandbox a guard is for, and why it is held.
#[derive(Clone, Copy, Debug)]
pub struct GuardId {
    pub generation: u64,
    pub access: RunnerAccess,
}

/// A request, and where in the session it is to run.
pub struct Submission {
    pub id: TurnId,
    pub request: Arc<AuthorizedRequest>,
    pub start: Start,
    /// The request's messages that come between `start` and the new ones.
    pub given: Range<usize>,
    pub responder: oneshot::Sender<Result<Accepted, SubmitError>>,
}

/// A message for the running turn or the next one. The answer comes once it is stored.
pub struct NewMessage {
    pub record: MessageRecord,
    /// What a retry looks up, and the digest of the content.
    pub request: Option<(Digest, Digest)>,
    /// The parent of the span of a turn that it starts.
    pub trace: TraceContext,
    pub responder: Responder<()>,
}

pub enum Reconfiguration {
    /// Those of the turns that messages start.
    Settings(Box<Settings>),
    Profile(Choice),
}

/// The point from which a turn goes on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Start {
    /// Wherever the session stands.
    Latest,
    /// This turn, provided that the session has not gone on from it.
    Tip(TurnId, Option<ClientCorrection>),
    /// This turn or the beginning, whatever has come after it.
    Point(Option<Box<Turn>>),
    /// With an empty context, provided that this turn is still its last.
    Anew(TurnId),
    /// Where this turn began, provided that it is still the last.
    Again(TurnId),
}

/// Deleted turns that are in no other turn's context.
#[derive(Clone, Serialize, Deserialize)]
pub struct Erasure {
    pub turns: Vec<TurnId>,
    /// The session's number of turns when they were chosen.
    pub turn_count: i64,
    /// The newest turn in the head's context that stays.
    pub head: Option<Turn>,
}

/// A turn that has been stored.
#[derive(Debug, Serialize, Deserialize)]
pub struct Accepted {
    /// In Unix milliseconds.
    pub created_at: i64,
    /// The number of the last event of its input.
    pub input_end: i64,
}

#[derive(Debug)]
pub enum SubmitError {
    /// The session is no longer where routing found it, so the request must be routed again.
    Moved,
    Failed(Failure),
}

impl From<Failure> for SubmitError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// What the runner needs to start a turn.
pub struct TurnStart {
    /// `None` for a turn that has had to queue: its messages are read from the store again.
    pub input: Option<Arc<[Message]>>,
    pub settings: Settings,
    pub is_streamed: bool,
    pub is_typed: bool,
    /// The turn at whose end the agent's context must stand.
    pub parent: Option<Turn>,
    /// The first of the waiting messages that are its input, if they are.
    pub message_id: Option<MessageId>,
}

/// What a new session needs before anyone may use it.
#[derive(Clone, Debug)]
pub enum Preparation {
    Fork(ForkPlan),
    /// Its repositories and its setup, with what the warm pool has done of that.
    Workspace(Option<SetUp>),
    /// The same, and then its overlay's setup, with these files.
    WithOverlay(Arc<[FileToWrite]>),
}

/// What a fork gets from the session that it is a fork of.
#[derive(Clone, Debug)]
pub struct ForkPlan {
    pub source: SessionId,
    /// The turn at which it starts.
    pub point: Option<Box<Turn>>,
    /// If it gets the files of a turn's end, without what was uploaded for the next turn, that turn's number.
    pub files_of_turn: Option<i64>,
    /// If not, only the agent's own record of the conversation is copied.
    pub has_files: bool,
    /// Whether the source may be a stranger's, so that it must not have changed since the point.
    pub is_shared: bool,
}

/// The files that a new session has been given.
#[derive(Debug, Default)]
pub struct Prepared {
    pub checkpoint: Option<Checkpoint>,
    /// Why a fork's are not those of its point.
    pub warning: Option<String>,
    /// Whether they have changed since `checkpoint`.
    pub is_stale: bool,
    /// For a fork, the files with which the conversation has begun.
    pub origin: Option<Checkpoint>,
    pub repos: RepoState,
    /// Whether its first turn must have a new sandbox.
    pub needs_restart: bool,
}

#[derive(Clone, Debug)]
pub enum FileJob {
    /// Takes the checkpoint that a turn starts from.
    StartOf(TurnId),
    /// Takes the checkpoint of a turn that has ended, and counts its changes.
    EndOf(TurnId),
    /// Takes a checkpoint, and then brings the files back to `point`, from which `turn` goes on in place of `head`.
    RewindFor { turn: TurnId, point: TurnId, head: Option<TurnId> },
}

#[derive(Debug)]
pub struct FileJobDone {
    /// The files as they are now.
    pub checkpoint: Checkpoint,
    pub changes: Option<Changes>,
    /// The files as they were before a rewind.
    pub replaced: Option<Checkpoint>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rewound {
    /// The files before and after, if they were rewound.
    pub files: Option<(Checkpoint, Checkpoint)>,
    pub conversation: Option<NewHead>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NewHead {
    /// `None` is the empty conversation.
    pub turn: Option<Turn>,
}

/// What is kept of a sandbox that has stopped.
#[derive(Debug, Default)]
pub struct LastOutput {
    pub logs: Option<Vec<String>>,
    pub servers: Option<McpStatus>,
}

/// Why a session has a sandbox. Each reason has a limit of its own, so that none can starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    /// The session is live, which counts against `max_running`.
    Live,
    /// A stopped session's files are being read or written.
    Transfer,
    ForkSource,
    ForkTarget,
}

/// A session holds or awaits at most one slot of each class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotClass {
    Live,
    Temporary,
}

impl SlotKind {
    pub fn class(self) -> SlotClass {
        if self == Self::Live { SlotClass::Live } else { SlotClass::Temporary }
    }
}
