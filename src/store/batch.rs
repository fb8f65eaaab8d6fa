//! Statements that reach the connection's thread together. Each trip there takes longer than a small statement does.

use sqlx::error::BoxDynError;
use sqlx::sqlite::SqliteArguments;
use sqlx::{Arguments, AssertSqlSafe, Encode, Sqlite, SqlitePool, Type};

/// The connection keeps each text prepared, and short ones recur.
const STATEMENTS_A_TRIP: usize = 16;

#[derive(Default)]
pub struct Batch {
    full: Vec<Trip>,
    last: Trip,
    fault: Option<BoxDynError>,
}

#[derive(Default)]
struct Trip {
    statements: Vec<&'static str>,
    arguments: SqliteArguments,
}

impl Batch {
    /// Adds a statement. Each `?` in it takes the next value that is bound.
    pub fn add(&mut self, sql: &'static str) -> &mut Self {
        if self.last.statements.len() == STATEMENTS_A_TRIP {
            self.full.push(std::mem::take(&mut self.last));
        }
        self.last.statements.push(sql);
        self
    }

    pub fn bind<'t>(&mut self, value: impl Encode<'t, Sqlite> + Type<Sqlite>) -> &mut Self {
        if let Err(fault) = self.last.arguments.add(value) {
            self.fault = Some(fault);
        }
        self
    }

    /// Runs all of it, or none.
    pub async fn commit(self, pool: &SqlitePool) -> sqlx::Result<()> {
        if let Some(fault) = self.fault {
            return Err(sqlx::Error::Encode(fault));
        }
        let mut transaction = pool.begin().await?;
        for Trip { statements, arguments } in self.full.into_iter().chain([self.last]) {
            sqlx::query_with(AssertSqlSafe(statements.join(";")), arguments).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_statement_gets_its_own_values_and_a_failure_undoes_all() {
        let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1).connect(":memory:").await.unwrap();
        sqlx::query("CREATE TABLE t (n INTEGER UNIQUE, square INTEGER)").execute(&pool).await.unwrap();
        let insert = async |numbers: &[i64]| {
            let mut batch = Batch::default();
            for number in numbers {
                batch.add("INSERT INTO t VALUES (?, ?)").bind(number).bind(number * number);
            }
            batch.commit(&pool).await
        };
        insert(&Vec::from_iter(0..40)).await.unwrap();
        insert(&Vec::from_iter((100..120).chain([2, 120]))).await.unwrap_err();
        insert(&Vec::from_iter(40..80)).await.unwrap();
        let squares: Vec<i64> = sqlx::query_scalar("SELECT square FROM t ORDER BY n").fetch_all(&pool).await.unwrap();
        assert_eq!(squares, Vec::from_iter((0..80).map(|number| number * number)));
    }
}
