//! What the CLI does between the model's last word and the end of its turn.
//!
//! That takes it 10 ms on pipes and 25 ms in a terminal, and as a rule changes nothing. So the client is not kept
//! waiting, unless something could send the model back to work.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::launch::{Process, config_dir};
use super::server::{Report, Signal};
use crate::runner::journal::Journal;
use crate::turn::Event;

/// An order that comes meanwhile waits, and so does the sandbox's end.
const LIMIT: Duration = Duration::from_secs(5);
/// Where an image keeps the settings that no user can override.
const MANAGED: &str = "/etc/claude-code";

#[derive(Default)]
pub struct Epilogue {
    /// Whether this sandbox has shown any sign of a Stop hook. A process keeps one even if its file goes.
    may_go_on: bool,
    /// Whether the CLI is still in a turn whose result has been given.
    pub is_pending: bool,
}

impl Epilogue {
    pub fn note_tool(&mut self, name: &str) {
        self.may_go_on |= name == "Skill";
    }

    /// Whether the CLI can be expected to take the model's last message as the end.
    pub fn is_silent(&mut self) -> bool {
        let settings = fs::read_to_string(config_dir().join("settings.json")).unwrap_or_default();
        self.may_go_on |= Path::new(MANAGED).exists()
            || ["\"hooks\"", "\"enabledPlugins\"", "\"agent\""].iter().any(|key| settings.contains(key));
        !self.may_go_on
    }

    /// Waits for the turn's end and gives its last row. None if the CLI did anything but end it.
    pub async fn await_end(&mut self, process: &mut Process, journal: &Journal) -> Option<String> {
        let row = tokio::time::timeout(LIMIT, last_row(process, journal)).await.ok().flatten();
        self.may_go_on |= row.is_none();
        row
    }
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
            _ => return None,
        });
        journal.room().await;
    }
}
