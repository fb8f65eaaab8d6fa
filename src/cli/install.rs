//! `moorage install`

use std::process::ExitCode;

use super::Places;
use crate::install;

#[derive(clap::Args)]
pub struct Args {
    /// The agent
    #[arg(default_value = "claude-code")]
    agent: String,
}

pub async fn run(args: Args, places: &Places) -> anyhow::Result<ExitCode> {
    let installed = install::ensure(&args.agent, &places.config()?.agent(&args.agent), &places.data_dir()?).await?;
    println!("{}", installed.mount.display());
    Ok(ExitCode::SUCCESS)
}
