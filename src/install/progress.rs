//! The progress of a download: a bar on a terminal, and otherwise a log line now and then.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const BETWEEN_LINES: Duration = Duration::from_secs(3);

pub struct Progress {
    label: String,
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    pub fn start(label: String, total: Option<u64>) -> Self {
        tracing::info!("downloading {label}");
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_finish(ProgressFinish::AndClear);
        if let Ok(style) = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left") {
            bar.set_style(style);
        }
        Self { label, bar, logged: Instant::now() }
    }

    /// Returns the bytes so far.
    pub fn add(&mut self, bytes: usize) -> u64 {
        self.bar.inc(bytes as u64);
        let done = self.bar.position();
        if self.bar.is_hidden() && self.logged.elapsed() >= BETWEEN_LINES {
            self.logged = Instant::now();
            let total = self.bar.length().map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
            tracing::info!("downloading {}: {}{total}", self.label, HumanBytes(done));
        }
        done
    }
}
