//! Records where each turn ended in the agent's own transcript. That position is called the turn's *mark*. The marks
//! are kept in a file in the home, so a fork gets them with its copy of the home.
//!
//! Each line has a turn's id and its mark. The last line is the *head*, at which the agent is started ahead of a
//! turn. A line with the id `-` only moves the head.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use moorage_protocol::id::TurnId;
use moorage_protocol::wire::Agent;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// When the file exceeds this size, its older half is dropped. Those turns are then restored from the stored history.
const MAX_FILE_BYTES: u64 = 2 << 20;
const NO_TURN: &str = "-";
const AGENT_FIELD: &str = "agent";

/// A position in an agent's transcript, with any state needed to continue from it. Only the driver that created it can
/// interpret it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark(pub serde_json::Value);

impl Mark {
    pub fn of(mark: &impl Serialize) -> Self {
        Self(serde_json::json!(mark))
    }

    /// Returns None if the mark belongs to another driver.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.0).ok()
    }

    /// Notes which agent's transcript it is in. A session can change its agent, and some agents share a driver's code.
    pub fn made_by(mut self, agent: &Agent) -> Self {
        if let Some(fields) = self.0.as_object_mut() {
            fields.insert(AGENT_FIELD.into(), identity(agent));
        }
        self
    }

    pub fn may_be_of(&self, agent: &Agent) -> bool {
        self.0.get(AGENT_FIELD).is_none_or(|maker| *maker == identity(agent))
    }

    /// Formats a line of the marks file.
    pub fn line(turn: Option<&TurnId>, mark: Option<&Self>) -> String {
        format!("{} {}\n", turn.map_or(NO_TURN, TurnId::as_str), serde_json::json!(mark))
    }
}

/// A built-in agent stays the same when its program moves to another version's path.
fn identity(agent: &Agent) -> serde_json::Value {
    match agent.driver {
        moorage_protocol::catalog::Driver::Acp => serde_json::json!([agent.program, agent.arguments]),
        driver => serde_json::json!(driver),
    }
}

pub struct Marks {
    file: PathBuf,
    last: Option<(TurnId, Mark)>,
    /// The head as this process has last written it.
    written_head: Option<serde_json::Value>,
}

impl Marks {
    pub fn new(file: PathBuf) -> Self {
        Self { file, last: None, written_head: None }
    }

    pub fn find(&self, turn: &TurnId) -> Option<Mark> {
        if let Some((_, mark)) = self.last.as_ref().filter(|(last, _)| last == turn) {
            return Some(mark.clone());
        }
        let lines = fs::read_to_string(&self.file).ok()?;
        let mark = lines.lines().rev().find_map(|line| line.strip_prefix(turn.as_str()))?;
        serde_json::from_str(mark).ok()
    }

    /// Returns the last mark, or None if there is no context yet.
    pub fn head(&self) -> Option<Mark> {
        let lines = fs::read_to_string(&self.file).ok()?;
        serde_json::from_str(lines.lines().last()?.split_once(' ')?.1).ok()?
    }

    /// Appends a mark. If `turn` is none, this only moves the head.
    pub fn record(&mut self, turn: Option<TurnId>, mark: Option<Mark>) {
        let head = serde_json::json!(mark);
        if turn.is_none() && self.written_head.as_ref() == Some(&head) {
            return;
        }
        let appended = self.append(&Mark::line(turn.as_ref(), mark.as_ref()));
        if let Err(error) = &appended {
            tracing::warn!("cannot write {}: {error}", self.file.display());
        }
        self.written_head = appended.is_ok().then_some(head);
        self.last = turn.zip(mark).or(self.last.take());
    }

    fn append(&self, line: &str) -> io::Result<()> {
        self.file.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = fs::File::options().create(true).append(true).open(&self.file)?;
        file.write_all(line.as_bytes())?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            let lines = fs::read(&self.file)?;
            fs::write(&self.file, &lines[lines.len() / 2..])?;
        }
        Ok(())
    }
}
