//! What the model proxy needs to know about each provider's protocol.

use std::fmt;
use std::marker::PhantomData;

use axum::http::StatusCode;
use bytes::Bytes;
use moorage_protocol::catalog::Protocol;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{anthropic, google, openai};

/// A document in a tool's result is three or four deep.
const MAX_DEPTH: usize = 6;

pub struct Rules {
    /// The header for the key, and what precedes the key in it.
    pub key_header: (&'static str, &'static str),
    /// The starts of the names of the headers that pass.
    pub request_headers: &'static [&'static str],
    pub response_headers: &'static [&'static str],
    /// For a model route's path and query, what follows the provider's base URL.
    pub route: fn(&str, Option<&str>) -> Option<String>,
    /// What follows the base URL for the list of models.
    pub models_route: &'static str,
    /// Refuses a call that names anything stored at the provider and, unless the second argument allows that, one that
    /// would have the provider reach out for the agent.
    pub check: fn(&[u8], bool) -> Result<(), String>,
    /// Changes a call that has passed `check` before the provider gets it.
    pub rewrite: fn(Bytes) -> Bytes,
    /// An error in the provider's own shape, which is all that an agent understands.
    pub error: fn(StatusCode, &str) -> Value,
}

pub fn of(protocol: Protocol) -> &'static Rules {
    match protocol {
        Protocol::Anthropic => &anthropic::RULES,
        Protocol::Openai => &openai::RULES,
        Protocol::Google => &google::RULES,
    }
}

pub fn reaches_out(what: &str) -> Result<(), String> {
    Err(format!("This sandbox has no network, so the gateway refuses {what}. A profile's `provider_tools` allows it."))
}

/// All sessions call the provider with the same key, so one could read what the provider has stored for another.
pub fn is_stored(what: &str) -> Result<(), String> {
    Err(format!("The gateway refuses {what}: a call must not name anything that is stored at the provider."))
}

pub fn is_unknown(what: &str) -> Result<(), String> {
    Err(format!("The gateway refuses {what}, because it could name something that is stored at the provider."))
}

/// serde refuses a key that comes twice, so the provider cannot read another value than the one that is checked.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| format!("The gateway cannot read this call: {error}"))
}

/// Parses the fields that hold an object or a list of objects.
pub fn inside<'a, T: Deserialize<'a>>(fields: &[Option<&'a RawValue>]) -> Result<Vec<T>, String> {
    let mut nodes = Vec::new();
    for json in fields.iter().copied().flatten().map(|field| field.get().as_bytes()) {
        match json.first() {
            Some(b'[') => nodes.append(&mut parse(json)?),
            Some(b'{') => nodes.push(parse(json)?),
            _ => {}
        }
    }
    Ok(nodes)
}

/// The objects in a field that holds an object, a list of objects or a text. A call of such fields is read in one pass,
/// where [`inside`] would pass over an image once for each level above it.
pub struct Nested<T>(Vec<T>);

/// The objects in these fields. `depth` is that of the object that has the fields.
pub fn nested<T, const N: usize>(
    fields: [&Option<Nested<T>>; N],
    depth: usize,
) -> Result<impl Iterator<Item = &T>, String> {
    if depth > MAX_DEPTH {
        return Err("The call's content is nested too deeply.".into());
    }
    Ok(fields.into_iter().flatten().flat_map(|field| &field.0))
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Nested<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NestedVisitor(PhantomData)).map(Self)
    }
}

struct NestedVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for NestedVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object, a list of objects or a text")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Vec<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(object)).map(|object| vec![object])
    }
}
