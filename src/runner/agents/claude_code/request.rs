//! A model call of the CLI, with the turn's system text and tools put in and the transcript's tokens taken out.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::parts;
use crate::runner::agents::asking::valid_name;
use crate::turn::{Settings, ToolChoice};

/// The CLI's name for the tool of [`crate::runner::client_tools`].
pub const CONDUIT: &str = "mcp__client__call";

/// The client's name for each of its tools, by the name that the model sees.
pub type ClientNames = HashMap<String, String>;

/// Only what has to change is parsed: a call has some 100 KB before the conversation starts.
pub struct Request<'a> {
    fields: BTreeMap<String, Cow<'a, RawValue>>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default)]
    name: String,
}

impl<'a> Request<'a> {
    pub fn parse(body: &'a [u8]) -> serde_json::Result<Self> {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body)?;
        Ok(Self { fields: fields.into_iter().map(|(name, value)| (name, Cow::Borrowed(value))).collect() })
    }

    pub fn to_bytes(&self) -> Bytes {
        serde_json::to_vec(&self.fields).unwrap_or_default().into()
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.raw("messages").contains(text)
    }

    pub fn streams(&self) -> bool {
        self.raw("stream") == "true"
    }

    pub fn model(&self) -> Value {
        serde_json::from_str(self.raw("model")).unwrap_or_default()
    }

    pub fn apply(&mut self, settings: &Settings) -> serde_json::Result<ClientNames> {
        if !settings.system.trim().is_empty() {
            let mut system = parts::blocks(serde_json::from_str(self.raw("system"))?);
            system.push(json!({"type": "text", "text": settings.system}));
            self.set("system", &system);
        }

        let (mut tools, mut own, mut has_conduit) = (Vec::new(), HashSet::new(), false);
        for tool in serde_json::from_str::<Option<Vec<&RawValue>>>(self.raw("tools"))?.unwrap_or_default() {
            match serde_json::from_str::<Named>(tool.get())?.name {
                name if name == CONDUIT => has_conduit = true,
                name => {
                    own.insert(name);
                    tools.push(tool.to_owned());
                }
            }
        }
        let mut names = ClientNames::new();
        for tool in settings.tools.iter().filter(|_| settings.tool_choice != ToolChoice::None) {
            let (name, mut schema) =
                (shown_name(&tool.name, &own), tool.parameters.as_object().cloned().unwrap_or_default());
            schema.entry("type").or_insert("object".into());
            tools.push(to_raw_value(&json!({"name": name, "description": tool.description, "input_schema": schema}))?);
            names.insert(name, tool.name.clone());
        }
        if has_conduit {
            self.set("tools", &tools);
        } else if !names.is_empty() {
            return Err(serde::de::Error::custom("it lacks the MCP server for the client's tools; is that denied?"));
        }

        if self.mentions(parts::TOKEN) || self.mentions(CONDUIT) {
            let mut messages = parts::expand(serde_json::from_str(self.raw("messages"))?);
            let blocks = messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten();
            for call in blocks.filter(|block| block["type"] == "tool_use" && block["name"] == CONDUIT) {
                call["name"] = shown_name(call["input"]["name"].as_str().unwrap_or_default(), &own).into();
                call["input"] = call["input"].get("arguments").cloned().unwrap_or_else(|| json!({}));
            }
            self.set("messages", &messages);
        }
        Ok(names)
    }

    /// Makes the model call a tool, if the turn requires that. Not every model can be made to.
    pub fn force(&mut self, settings: &Settings, names: &ClientNames) -> bool {
        let choice = match &settings.tool_choice {
            ToolChoice::Required if !names.is_empty() => json!({"type": "any"}),
            ToolChoice::Named(wanted) => match names.iter().find(|(_, name)| *name == wanted) {
                Some((name, _)) => json!({"type": "tool", "name": name}),
                None => return false,
            },
            _ => return false,
        };
        self.set("tool_choice", &choice);
        // A forced call cannot be combined with thinking, and the CLI's context edits need thinking.
        self.fields.remove("thinking");
        self.fields.remove("context_management");
        true
    }

    fn raw(&self, name: &str) -> &str {
        self.fields.get(name).map_or("null", |value| value.get())
    }

    fn set(&mut self, name: &str, value: &impl Serialize) {
        if let Ok(value) = to_raw_value(value) {
            self.fields.insert(name.to_owned(), Cow::Owned(value));
        }
    }
}

/// A client's tool keeps its name, unless the agent has one of that name or the provider would refuse it.
fn shown_name(name: &str, own: &HashSet<String>) -> String {
    match valid_name(name) {
        name if own.contains(&name) || name == CONDUIT => format!("client__{name}"),
        name => name,
    }
}
