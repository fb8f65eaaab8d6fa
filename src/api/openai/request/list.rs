//! Lists in a request: null is empty, and one that is too long is refused before it is all in memory.
//!
//! An untagged enum would copy each list first and lose the place of a fault in it.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};
use utoipa::PartialSchema;
use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder, OneOfBuilder, Schema, Type};

pub fn only<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MAX: usize>(from: D) -> Result<Vec<T>, D::Error> {
    from.deserialize_any(List { max: MAX, from_text: None })
}

/// A string stands for a list of one.
pub fn or_text<'de, D, T, const MAX: usize>(from: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + From<String>,
{
    from.deserialize_any(List { max: MAX, from_text: Some(T::from) })
}

pub fn or_text_schema<T: PartialSchema>() -> Schema {
    OneOfBuilder::new()
        .item(String::schema())
        .item(ArrayBuilder::new().items(T::schema()))
        .item(ObjectBuilder::new().schema_type(Type::Null))
        .into()
}

struct List<T> {
    max: usize,
    from_text: Option<fn(String) -> T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.from_text.is_some() { "a string or a list" } else { "a list" })
    }

    fn visit_unit<E: Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        let from_text = self.from_text.ok_or_else(|| E::invalid_type(Unexpected::Other("string"), &self))?;
        Ok(vec![from_text(text.to_owned())])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            if list.len() == self.max {
                return Err(A::Error::custom(format_args!("the list may have at most {} entries", self.max)));
            }
            list.push(item);
        }
        Ok(list)
    }
}
