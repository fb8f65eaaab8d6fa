//! Handles the time between the model's last message and the end of the CLI's turn.
//!
//! The CLI needs 10 ms on pipes and 25 ms in a terminal to close its turn, and that normally does not change the reply.
//! So the client gets its result first, unless something such as a Stop hook could make the CLI call the model again.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use moorage_protocol::place;
use moorage_protocol::turn::Event;

use super::launch::{Process, config_dir};
use super::server::{Report, Signal};
use crate::home::{self, state_dir};
use crate::journal::Journal;
use crate::model::Delivery;

/// How long the CLI gets to close its turn. The next turn and the sandbox's shutdown both wait for that.
const LIMIT: Duration = Duration::from_secs(5);
/// How long the CLI is held back so that the gateway can store and send the result first. On a machine with few cores,
/// the two would compete for one.
const HEAD_START: Duration = Duration::from_millis(3);
/// The directory of Claude Code's managed settings, which an image can supply and a user cannot override.
const MANAGED: &str = "/etc/claude-code";

#[derive(Default)]
pub struct TurnEnd {
    /// Whether this sandbox has ever shown a sign of a Stop hook. It is never reset, because a process keeps a hook
    /// even after its file is deleted.
    may_continue: bool,
    /// The model's last message, which the CLI gets after the turn's result has been sent.
    pub pending: Option<HeldMessage>,
}

/// A message that is held back from the CLI. It contains None if the CLI has already received it.
pub struct HeldMessage(pub Option<Delivery>);

impl TurnEnd {
    pub fn note_tool(&mut self, name: &str) {
        self.may_continue |= name == "Skill";
    }

    /// Whether the CLI can be expected to end its turn after the model's last message.
    pub fn expects_stop(&mut self) -> bool {
        self.may_continue = self.may_continue || may_have_hooks();
        !self.may_continue
    }

    /// Lets the CLI end its turn, and returns the id of the turn's last record. Returns None if the CLI did anything
    /// else.
    pub async fn complete(&mut self, held: HeldMessage, process: &mut Process, journal: &Journal) -> Option<String> {
        let _ = tokio::time::timeout(HEAD_START, journal.stored()).await;
        if let Some(message) = held.0 {
            message.send();
        }
        let row = tokio::time::timeout(LIMIT, last_row(process, journal)).await.ok().flatten();
        if row.is_none() {
            self.may_continue = true;
            let text = "Claude Code did not end its turn at the model's answer, and was stopped. The next turn starts \
                        from the stored ones.";
            journal.push(Event::System { subtype: "turn_cut".into(), text: text.into() });
        }
        row
    }
}

/// This file exists once the CLI has continued a turn after the model's last message, for whatever reason.
fn went_on_flag() -> PathBuf {
    state_dir().join("went-on")
}

fn may_have_hooks() -> bool {
    let settings = fs::read_to_string(config_dir().join("settings.json")).unwrap_or_default();
    // A plugin in a skills directory is loaded without any setting.
    let skills =
        [config_dir(), Path::new(place::WORKSPACE).join(".claude")].map(|dir| fs::read_dir(dir.join("skills")));
    ["\"hooks\"", "\"enabledPlugins\"", "\"agent\""].iter().any(|key| settings.contains(key))
        || skills.into_iter().flatten().flatten().flatten().any(|skill| skill.path().join(".claude-plugin").exists())
        || Path::new(MANAGED).exists()
        || went_on_flag().exists()
}

async fn last_row(process: &mut Process, journal: &Journal) -> Option<String> {
    loop {
        let signal = tokio::select! {
            biased;
            signal = process.signals.recv() => signal?,
            _ = process.terminal.exited() => return None,
        };
        journal.push(match signal {
            Signal::Report(Report::Complete { row, error: None }) => return row,
            Signal::Report(Report::System(notice)) => notice.into(),
            Signal::Used(usage) => Event::Usage(usage),
            Signal::AuxiliaryCall | Signal::Report(Report::Tools { .. }) => continue,
            Signal::Handoff(_) | Signal::Call(..) => {
                let _ = home::write(&went_on_flag(), "");
                return None;
            }
            _ => return None,
        });
        journal.wait_for_space().await;
    }
}
