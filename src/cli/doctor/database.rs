//! The check of a PostgreSQL database.

use super::Report;
use crate::config::{Config, Database};

pub async fn check(report: &mut Report, config: &Config) {
    if let Some(database) = &config.database {
        report.outcome("database", describe(database).await);
    }
}

#[cfg(feature = "cluster")]
async fn describe(database: &Database) -> anyhow::Result<String> {
    let (version, is_encrypted) = crate::store::Store::try_postgres(database).await?;
    Ok(format!("{database} is PostgreSQL {version}, {} TLS", if is_encrypted { "with" } else { "without" }))
}

#[cfg(not(feature = "cluster"))]
async fn describe(_: &Database) -> anyhow::Result<String> {
    anyhow::bail!(Database::NOT_BUILT)
}
