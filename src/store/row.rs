//! The rows that a statement returns, from either database.

use std::borrow::Cow;

use moorage_protocol::failure::Failure;
use moorage_protocol::money::Usd;
use serde::de::DeserializeOwned;
use sqlx::Row as _;

use super::Result;
use super::error::from_database;
#[cfg(feature = "cluster")]
use super::postgres;

pub enum Row {
    Sqlite(sqlx::sqlite::SqliteRow),
    #[cfg(feature = "cluster")]
    Postgres(sqlx::postgres::PgRow),
}

/// What a column can be read as. NULL gives the default of a type that is not an `Option`.
pub trait FromColumn: Sized {
    fn from_column(row: &Row, column: &str) -> sqlx::Result<Self>;
}

macro_rules! columns {
    ($($kind:ty),* => |$row:ident, $column:ident| $read:expr) => {
        $(impl FromColumn for Option<$kind> {
            fn from_column($row: &Row, $column: &str) -> sqlx::Result<Self> {
                $read
            }
        }

        impl FromColumn for $kind {
            fn from_column(row: &Row, column: &str) -> sqlx::Result<Self> {
                Option::<$kind>::from_column(row, column).map(Option::unwrap_or_default)
            }
        })*
    };
}
columns!(i64 => |row, column| row.integer(column));
columns!(u32, u64 => |row, column| row.integer(column)?.map(narrow).transpose());
columns!(bool => |row, column| Ok(row.integer(column)?.map(|number| number != 0)));
columns!(String => |row, column| Ok(row.text(column)?.map(Cow::into_owned)));
columns!(Vec<u8> => |row, column| row.bytes(column));

fn narrow<T: TryFrom<i64, Error = std::num::TryFromIntError>>(number: i64) -> sqlx::Result<T> {
    T::try_from(number).map_err(|error| sqlx::Error::Decode(error.into()))
}

impl Row {
    pub fn get<T: FromColumn>(&self, column: &str) -> Result<T> {
        T::from_column(self, column).map_err(from_database)
    }

    /// Reads an id, a name or a unit variant of an enum from its text.
    pub fn parsed<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        let text: Option<String> = self.get(column)?;
        serde_json::from_value(text.into()).map_err(|error| damaged(column, &error))
    }

    pub fn money(&self, column: &str) -> Result<Usd> {
        self.get(column).map(Usd::from_nanos)
    }

    pub fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        let text = self.text(column).map_err(from_database)?;
        serde_json::from_str(text.as_deref().unwrap_or("null")).map_err(|error| damaged(column, &error))
    }

    fn integer(&self, column: &str) -> sqlx::Result<Option<i64>> {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            #[cfg(feature = "cluster")]
            Self::Postgres(row) => postgres::integer(row, column),
        }
    }

    fn text(&self, column: &str) -> sqlx::Result<Option<Cow<'_, str>>> {
        match self {
            Self::Sqlite(row) => Ok(row.try_get::<Option<&str>, _>(column)?.map(Cow::Borrowed)),
            #[cfg(feature = "cluster")]
            Self::Postgres(row) => Ok(row.try_get::<Option<&str>, _>(column)?.map(postgres::unescape)),
        }
    }

    fn bytes(&self, column: &str) -> sqlx::Result<Option<Vec<u8>>> {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            #[cfg(feature = "cluster")]
            Self::Postgres(row) => row.try_get(column),
        }
    }
}

/// The parser's message is left out, since it can quote the text of a conversation.
pub fn damaged(what: &str, error: &serde_json::Error) -> Failure {
    Failure::internal(format_args!("a stored `{what}` is damaged at character {}", error.column()))
}
