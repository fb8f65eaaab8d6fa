//! Reading from PostgreSQL.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{AssertSqlSafe, Row as _, TypeInfo, ValueRef};

use super::Postgres;
use super::retry::{Retries, is_transient, unavailable, within};
use super::statement::{Value, translate};
use crate::store::Result;
use crate::store::error::from_database;
use crate::store::sql::Sql;

impl Postgres {
    pub async fn fetch(&self, statements: &[Sql]) -> Result<Vec<PgRow>> {
        if statements.is_empty() {
            return Ok(Vec::new());
        }
        let mut retries = Retries::new();
        loop {
            match self.try_fetch(statements, &retries).await {
                Ok(rows) => return Ok(rows),
                Err(error) if !is_transient(&error) => return Err(from_database(error)),
                Err(error) if retries.has_time() => retries.pause_after(&error).await,
                Err(error) => return Err(unavailable(&error)),
            }
        }
    }

    async fn try_fetch(&self, statements: &[Sql], retries: &Retries) -> sqlx::Result<Vec<PgRow>> {
        let mut connection = self.pool.acquire().await?;
        let rows = within(retries.answer_timeout(), query(statements).fetch_all(&mut *connection)).await;
        if rows.as_ref().is_err_and(is_transient) {
            // The pool would wait for its answer before it opened another.
            drop(connection.detach());
        }
        rows
    }
}

/// Several statements must have the same columns. They become one, which takes one round trip.
fn query(statements: &[Sql]) -> sqlx::query::Query<'static, sqlx::Postgres, PgArguments> {
    let mut values = Vec::new();
    let mut placeholder = |value| {
        values.push(value);
        format!("${}", values.len())
    };
    let texts: Vec<String> = statements.iter().map(|statement| translate(statement, &mut placeholder)).collect();
    let text = if texts.len() > 1 { format!("({})", texts.join(") UNION ALL (")) } else { texts.concat() };
    values.into_iter().fold(sqlx::query(AssertSqlSafe(text)), |query, value| match value {
        Value::Integer(number) => query.bind(number),
        Value::Text(text) => query.bind(&*text),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}

/// SQLite has one type for all of these.
pub fn integer(row: &PgRow, column: &str) -> sqlx::Result<Option<i64>> {
    let value = row.try_get_raw(column)?;
    if value.is_null() {
        return Ok(None);
    }
    let number = match value.type_info().name() {
        "BOOL" => row.try_get::<bool, _>(column)?.into(),
        "INT4" => row.try_get::<i32, _>(column)?.into(),
        _ => row.try_get::<i64, _>(column)?,
    };
    Ok(Some(number))
}
