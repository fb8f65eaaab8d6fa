//! Statements with their parameters.

use std::borrow::Cow;

use moorage_protocol::id::TurnId;
use moorage_protocol::money::Usd;
use serde::Serialize;
use serde_json::Value;
use sqlx::sqlite::SqliteArguments;
use sqlx::{AssertSqlSafe, Sqlite};

use super::error::from_database;
pub use super::row::Row;
use super::{Readers, Result, Store};
use crate::day::Day;
use crate::id::{ConversationId, FileId, KeyId, SessionId, WebhookId};
use crate::name::Name;
use crate::routing::Digest;

/// Makes a [`Sql`] from its text and a parameter for each `?`.
macro_rules! sql {
    ($text:expr $(, $parameter:expr)* $(,)?) => {
        $crate::store::sql::Sql {
            text: $text.into(),
            parameters: vec![$($crate::store::sql::ToParameter::to_parameter(&$parameter)),*],
        }
    };
}
pub(super) use sql;

/// A piece of a statement that differs between SQLite and PostgreSQL. Both texts must have the same parameters. To SQLite
/// the second is a comment, so it runs the statement as it is.
macro_rules! dialects {
    ($sqlite:literal, $postgres:literal) => {
        concat!("/*sqlite*/", $sqlite, " /*postgres ", $postgres, " */")
    };
}
pub(super) use dialects;

/// A statement. Its text is always made of constants; values are parameters.
#[derive(Debug)]
pub struct Sql {
    pub text: Cow<'static, str>,
    pub parameters: Vec<Parameter>,
}

impl Sql {
    pub fn append(&mut self, separator: &str, more: Self) {
        self.text.to_mut().extend([separator, &*more.text]);
        self.parameters.extend(more.parameters);
    }
}

#[derive(Debug)]
pub enum Parameter {
    Null,
    Boolean(bool),
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
    /// Text for the full-text index.
    Words(String),
    /// What to look for in that index, in the syntax of FTS5.
    Phrase(String),
}

pub trait ToParameter {
    fn to_parameter(&self) -> Parameter;
}

/// Stores a value as JSON. A unit variant of an enum is stored as its bare name, and `None` as NULL.
pub struct Json<T>(pub T);

impl<T: Serialize> ToParameter for Json<T> {
    fn to_parameter(&self) -> Parameter {
        match serde_json::json!(self.0) {
            Value::Null => Parameter::Null,
            Value::String(name) => Parameter::Text(name),
            value => Parameter::Text(value.to_string()),
        }
    }
}

impl<T: ToParameter> ToParameter for Option<T> {
    fn to_parameter(&self) -> Parameter {
        self.as_ref().map_or(Parameter::Null, T::to_parameter)
    }
}

impl<T: ToParameter + ?Sized> ToParameter for &T {
    fn to_parameter(&self) -> Parameter {
        T::to_parameter(self)
    }
}

macro_rules! parameters {
    ($($kind:ty),* => |$value:ident| $parameter:expr) => {
        $(impl ToParameter for $kind {
            fn to_parameter(&self) -> Parameter {
                let $value = self;
                $parameter
            }
        })*
    };
}
parameters!(i64 => |number| Parameter::Integer(*number));
parameters!(bool => |flag| Parameter::Boolean(*flag));
parameters!(u32 => |number| Parameter::Integer(i64::from(*number)));
parameters!(str, String, Name, ConversationId, FileId, KeyId, SessionId, TurnId => |text| Parameter::Text(text.to_string()));
parameters!(WebhookId => |id| Parameter::Text(id.to_string()));
parameters!(Usd => |amount| Parameter::Integer(amount.nanos()));
parameters!(Day => |day| Parameter::Integer(day.0.into()));
parameters!(Vec<u8> => |bytes| Parameter::Bytes(bytes.clone()));
parameters!(Digest => |digest| Parameter::Bytes(digest.bytes().to_vec()));

/// One query of all these statements, since each trip to a connection's thread takes longer than a small statement.
pub fn query<'a>(
    statements: impl IntoIterator<Item = &'a Sql> + Clone,
) -> sqlx::query::Query<'static, Sqlite, SqliteArguments> {
    let texts: Vec<&str> = statements.clone().into_iter().map(|statement| &*statement.text).collect();
    let mut query = sqlx::query(AssertSqlSafe(texts.join(";")));
    for parameter in statements.into_iter().flat_map(|statement| &statement.parameters) {
        query = match parameter {
            Parameter::Null => query.bind(None::<i64>),
            Parameter::Boolean(flag) => query.bind(flag),
            Parameter::Integer(number) => query.bind(number),
            Parameter::Text(text) | Parameter::Words(text) | Parameter::Phrase(text) => query.bind(text),
            Parameter::Bytes(bytes) => query.bind(bytes),
        };
    }
    query
}

impl Store {
    pub(super) async fn rows<T>(&self, sql: Sql, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.rows_of_all(&[sql], read).await
    }

    /// The rows of several statements, which have the same columns and are sent together.
    pub(super) async fn rows_of_all<T>(&self, statements: &[Sql], read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        match &self.readers {
            Readers::Sqlite(pool) => {
                let rows = pool.fetch(statements).await.map_err(from_database)?;
                rows.into_iter().map(|row| read(&Row::Sqlite(row))).collect()
            }
            #[cfg(feature = "cluster")]
            Readers::Postgres(postgres) => {
                let rows = Box::pin(postgres.fetch(statements)).await?;
                rows.into_iter().map(|row| read(&Row::Postgres(row))).collect()
            }
        }
    }

    /// For a statement that returns one row at most.
    pub(super) async fn row<T>(&self, sql: Sql, read: impl Fn(&Row) -> Result<T>) -> Result<Option<T>> {
        Ok(self.rows(sql, read).await?.pop())
    }
}
