//! The check of a PostgreSQL database.

use std::path::Path;

use super::Report;
use crate::config::{Config, Database};

pub async fn check(report: &mut Report, config: &Config, data_dir: &Path) {
    if let Some(database) = &config.database {
        report.outcome("database", describe(database, data_dir).await);
    }
}

#[cfg(feature = "cluster")]
async fn describe(database: &Database, data_dir: &Path) -> anyhow::Result<String> {
    let (version, is_encrypted) = crate::store::Store::try_postgres(database, data_dir).await?;
    Ok(format!("{database} is PostgreSQL {version}, {} TLS", if is_encrypted { "with" } else { "without" }))
}

#[cfg(not(feature = "cluster"))]
async fn describe(_: &Database, _: &Path) -> anyhow::Result<String> {
    anyhow::bail!(Database::NOT_BUILT)
}
