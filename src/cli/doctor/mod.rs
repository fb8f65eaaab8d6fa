//! `moorage doctor`: tries what a gateway needs, and says how to fix what fails.

mod database;
mod providers;
mod sandboxes;

use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;

use super::{Places, output};

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    /// What was found and, if it is not well, what to do.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Worth knowing, but nothing that the config file asks for is broken.
    Note,
    Failed,
}

struct Report {
    checks: Vec<Check>,
    /// Some checks are slow, so a person sees each as it ends.
    prints_each: bool,
}

impl Report {
    fn add(&mut self, name: &str, status: Status, detail: impl Into<String>) {
        let detail: String = detail.into();
        if self.prints_each {
            let word = match status {
                Status::Ok => "ok",
                Status::Note => "note",
                Status::Failed => "FAILED",
            };
            // With nobody left to read, the exit code still counts.
            let _ = output::line(&format!("{word:6}  {name}: {}", detail.replace('\n', "\n        ")));
        }
        self.checks.push(Check { name: name.into(), status, detail });
    }

    fn outcome(&mut self, name: &str, outcome: anyhow::Result<String>) {
        if let Some(detail) = self.passes(name, outcome) {
            self.add(name, Status::Ok, detail);
        }
    }

    /// Records only a failure.
    fn passes<T>(&mut self, name: &str, outcome: anyhow::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(name, Status::Failed, format!("{error:#}"))).ok()
    }
}

/// Exits with 1 if any check fails.
pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let mut report = Report { checks: Vec::new(), prints_each: !args.json };
    let data_dir = places.data_dir()?;
    if let Some(config) = report.passes("config", places.config()) {
        report.add("config", Status::Ok, format!("the default profile is {}", config.default_profile));
        database::check(&mut report, &config, &data_dir).await;
        if let Some(bucket) = &config.storage
            && report.passes("storage", crate::blob::Locations::open(&config, &data_dir).await).is_some()
        {
            report.add("storage", Status::Ok, format!("{bucket} can be listed and written"));
        }
        sandboxes::check(&mut report, &config, &data_dir).await;
        providers::check(&mut report, &config).await;
    }
    let ok = report.checks.iter().all(|check| check.status != Status::Failed);
    if args.json {
        output::json(&json!({"ok": ok, "checks": report.checks}))?;
    }
    Ok(if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
