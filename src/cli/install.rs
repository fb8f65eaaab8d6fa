//! `moorage install`: fetches an agent ahead of its first turn.

use std::process::ExitCode;

use super::Places;
use crate::install;

#[derive(clap::Args)]
pub struct Args {
    /// The agent to install [default: all]
    #[arg(ignore_case = true, value_parser = clap::builder::PossibleValuesParser::new(install::agents()))]
    agent: Option<String>,
    /// Print each agent and its path as a line of JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let config = places.config()?;
    let data_dir = places.data_dir()?;
    let wanted = |agent: &&str| args.agent.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(agent));
    for agent in install::agents().filter(wanted) {
        let path = install::ensure(agent, &config.agent(agent), &data_dir).await?.mount.unwrap_or_default();
        let path = path.display().to_string();
        if args.json {
            println!("{}", serde_json::json!({"agent": agent, "path": path}));
        } else {
            println!("{agent} is installed at {path}");
        }
    }
    Ok(ExitCode::SUCCESS)
}
