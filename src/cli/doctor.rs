//! `moorage doctor`

use std::process::ExitCode;

use super::Places;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args, places: &Places) -> anyhow::Result<ExitCode> {
    println!("{}", crate::sandbox::open(&places.config()?.sandbox, &places.data_dir()?).await?.describe());
    Ok(ExitCode::SUCCESS)
}
