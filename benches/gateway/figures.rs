//! Taking and printing measurements.

use std::fmt;
use std::time::{Duration, Instant};

/// What the command lines of a runner and of its init have.
pub const RUNNER: &str = "\0runner\0";

/// Times, in milliseconds.
#[derive(Default)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn add(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64() * 1000.0);
    }

    pub async fn take<T>(&mut self, work: impl IntoFuture<Output = T>) -> T {
        let started = Instant::now();
        let result = work.await;
        self.add(started.elapsed());
        result
    }

    pub fn quantile(&self, fraction: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// How much longer its median is.
    pub fn over(&self, baseline: &Self) -> f64 {
        self.median() - baseline.median()
    }

    pub fn ratio(&self, baseline: &Self) -> f64 {
        self.median() / baseline.median()
    }

    pub fn show(&self, what: &str) {
        println!("{what:<44} {self}");
    }

    pub fn compare(&self, what: &str, baseline: &Self) {
        println!("{what:<44} {self}  {:+8.2} ms  x{:.2}", self.over(baseline), self.ratio(baseline));
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "median {:8.2} ms  p99 {:8.2} ms  n={:<4}", self.median(), self.quantile(0.99), self.0.len())
    }
}

/// Says whether a figure keeps to its limit. A miss is no failure: the machine may be busy.
pub fn target(what: &str, figure: f64, limit: f64) {
    let verdict = if figure <= limit { "holds" } else { "MISSED" };
    println!("  target: {what} at most {limit}: {figure:.2}, {verdict}");
}

/// The same for a figure that should be high.
pub fn target_at_least(what: &str, figure: f64, limit: f64) {
    let verdict = if figure >= limit { "holds" } else { "MISSED" };
    println!("  target: {what} at least {limit}: {figure:.2}, {verdict}");
}

/// A size from `/proc/PID/status`, in MB.
pub fn memory(pid: impl fmt::Display, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Makes `VmHWM` count from now.
pub fn reset_peak(pid: u32) {
    std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
}

/// The time that a process's present threads have spent on a core.
pub fn cpu(pid: impl fmt::Display) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanoseconds = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum())
}

/// Whether a process's command line has this part, in which a NUL separates arguments.
pub fn has_argument(pid: i32, part: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(part))
}

/// The time that the machine's cores have spent in programs and the kernel.
pub fn busy_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: u64 = stat.split_whitespace().skip(1).take(3).map(|ticks| ticks.parse::<u64>().unwrap()).sum();
    Duration::from_millis(ticks * 10)
}

/// Lets what the last step left running end, so that it is not counted against the next.
pub async fn rest(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}
