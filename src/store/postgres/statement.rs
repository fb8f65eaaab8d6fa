//! A statement as PostgreSQL takes it.

use std::borrow::Cow;

use super::text::escape;
use super::words::{tsquery, tsvector};
use crate::store::sql::{Parameter, Sql};

/// A parameter that is sent apart from the statement's text.
pub enum Value<'a> {
    Integer(i64),
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
}

/// `placeholder` gives the expression that stands for a value. NULL is written into the text, where it needs no type.
pub fn translate<'a>(statement: &'a Sql, mut placeholder: impl FnMut(Value<'a>) -> String) -> String {
    let source = own_dialect(&statement.text);
    let mut pieces = source.split('?');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for (parameter, piece) in statement.parameters.iter().zip(pieces) {
        text += &match parameter {
            Parameter::Null => "NULL".to_owned(),
            Parameter::Boolean(true) => "TRUE".to_owned(),
            Parameter::Boolean(false) => "FALSE".to_owned(),
            Parameter::Integer(number) => placeholder(Value::Integer(*number)),
            Parameter::Text(value) => placeholder(Value::Text(escape(value))),
            Parameter::Bytes(bytes) => placeholder(Value::Bytes(bytes)),
            Parameter::Words(words) => placeholder(Value::Text(tsvector(words).into())) + "::TSVECTOR",
            Parameter::Phrase(phrase) => placeholder(Value::Text(tsquery(phrase).into())) + "::TSQUERY",
        };
        text += piece;
    }
    text
}

/// Keeps the second text of each `dialects!`.
fn own_dialect(text: &str) -> String {
    let mut parts = text.split("/*sqlite*/");
    let mut own = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let postgres = part.split_once("/*postgres").map_or(part, |(_, rest)| rest);
        own += &postgres.replacen("*/", "", 1);
    }
    own
}
