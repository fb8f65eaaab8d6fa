//! `moorage migrate`

use std::path::Path;
use std::process::ExitCode;

use anyhow::ensure;

use super::{Places, output, serve};
use crate::blob::Locations;
use crate::config::{Config, Database};
use crate::store::{DATABASE_FILE, Store};

pub const HELP: &str = "Stop the gateway, set `database`, `storage` or both in its config, and run this as its user, with \
                        its --config and --data-dir. If it is interrupted, run it again. It deletes nothing.";

pub async fn run(places: &Places) -> anyhow::Result<ExitCode> {
    let (config, data_dir) = (places.config_without_providers()?, places.data_dir()?);
    ensure!(
        config.database.is_some() || config.storage.is_some(),
        "set `database`, `storage` or both in the config file, to say where the data is to go"
    );
    let is_on_postgres = Store::is_on_postgres(&data_dir)?;
    ensure!(
        is_on_postgres || data_dir.join(DATABASE_FILE).exists(),
        "{} has no database; pass the gateway's --data-dir",
        data_dir.display()
    );
    let _lock = serve::lock(&data_dir)?;
    crate::backup::check_not_restoring(&data_dir)?;

    let new_database = config.database.as_ref().filter(|_| !is_on_postgres);
    let target = match new_database {
        Some(database) => Box::pin(copy_database(&config, database, &data_dir)).await?,
        None => Store::open_configured(&config, &data_dir).await?,
    };
    let mut saved = None;
    if config.storage.is_some() {
        saved = Box::pin(crate::storage::migrate(&config, &data_dir, &target)).await?;
    } else {
        crate::storage::attach_directory(&target, &data_dir).await?;
    }
    target.close().await;

    let mut unused = Vec::new();
    if let Some(database) = new_database {
        Store::finish_import(&data_dir)?;
        output::note(&format!("Moved the database to {database}."));
        unused.push(DATABASE_FILE);
    }
    if let Some((sessions, bucket)) = saved.zip(config.storage.as_ref()) {
        let plural = if sessions == 1 { "" } else { "s" };
        output::note(&format!("Moved the keys, the stored files and those of {sessions} session{plural} to {bucket}."));
        unused.extend(Locations::DIRECTORIES.into_iter().chain(["sessions"]));
    }
    if unused.is_empty() {
        output::note("There is nothing left to move.");
    } else {
        output::note(&format!("These are no longer needed in {}: {}.", data_dir.display(), unused.join(", ")));
    }
    Ok(ExitCode::SUCCESS)
}

async fn copy_database(config: &Config, database: &Database, data_dir: &Path) -> anyhow::Result<Store> {
    // A wrong bucket is found before anything has changed.
    let storage = Locations::open(config, data_dir).await?;
    let source = Store::open(data_dir).await?;
    crate::mcp::clean_up_after_killed_commands(data_dir, &source).await;
    let copied = async {
        source.check_all_stopped().await?;
        source.import_into(database, data_dir).await
    };
    let copied = copied.await;
    source.close().await;
    Ok(copied?.with_storage(storage))
}
