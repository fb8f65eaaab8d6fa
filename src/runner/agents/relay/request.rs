//! An agent's model call, with the turn's messages, system text and tools put in.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::dialect::{Dialect, qualified};
use super::stash::{self, TOKEN};
use super::tools::Policy;
use crate::runner::agents::asking::valid_name;
use crate::turn::{Message, Settings, ToolChoice};

/// The client's name for each of its tools, by the name that the model sees.
pub type ClientNames = HashMap<String, String>;

pub fn apply(dialect: &dyn Dialect, body: &mut Value, policy: &Policy, settings: &Settings) -> ClientNames {
    if !settings.system.trim().is_empty() {
        dialect.add_system(body, &settings.system);
    }
    let (mut tools, mut own) = (dialect.take_tools(body), HashSet::new());
    tools.retain_mut(|tool| match (name_of(tool).to_owned(), tool.get_mut("tools").and_then(Value::as_array_mut)) {
        (space, Some(inner)) => {
            inner.retain(|tool| policy.permits(&qualified(&space, name_of(tool))));
            !inner.is_empty()
        }
        (name, None) => policy.permits(&name) && own.insert(name),
    });
    let mut names = ClientNames::new();
    for tool in settings.tools.iter().filter(|_| settings.tool_choice != ToolChoice::None) {
        let (name, mut schema) =
            (shown_name(&tool.name, &own), tool.parameters.as_object().cloned().unwrap_or_default());
        schema.entry("type").or_insert("object".into());
        tools.push(dialect.declare(&name, &tool.description, schema.into()));
        names.insert(name, tool.name.clone());
    }
    match body.as_object_mut() {
        Some(body) if tools.is_empty() => {
            body.retain(|field, _| !["tools", "tool_choice", "toolConfig", "parallel_tool_calls"].contains(&&**field));
        }
        _ => dialect.set_tools(body, tools),
    }
    if let Some(messages) = body.get_mut(dialect.messages_field()).and_then(Value::as_array_mut) {
        let mut expanded = Vec::with_capacity(messages.len());
        messages.drain(..).for_each(|message| expand(dialect, message, &own, &mut expanded));
        *messages = dialect.join(expanded);
    }
    names
}

/// Adds what not every model takes: the turn's effort, and the call that it requires. False if there is nothing to add.
pub fn insist(dialect: &dyn Dialect, body: &mut Value, settings: &Settings, names: &ClientNames) -> bool {
    let forced = match &settings.tool_choice {
        ToolChoice::Required if !names.is_empty() => Some(None),
        ToolChoice::Named(wanted) => names.iter().find(|(_, name)| *name == wanted).map(|(shown, _)| Some(&**shown)),
        _ => None,
    };
    settings.effort.into_iter().for_each(|effort| dialect.set_effort(body, effort));
    forced.into_iter().for_each(|name| dialect.force(body, name));
    forced.is_some() || settings.effort.is_some()
}

/// A tool of the provider's has only a type.
fn name_of(tool: &Value) -> &str {
    [&tool["name"], &tool["function"]["name"], &tool["type"]].into_iter().find_map(Value::as_str).unwrap_or_default()
}

/// A client's tool keeps its name, unless the agent has one of that name or a provider would refuse it.
fn shown_name(name: &str, own: &HashSet<String>) -> String {
    match own.contains(name) || !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        true => valid_name(&format!("client__{name}")),
        false => valid_name(name),
    }
}

fn text_of(block: &Value) -> Option<&str> {
    block.as_str().or(block["text"].as_str())
}

/// Divides a message at its tokens, and puts in what they stand for. Tools' results are not looked at.
fn expand(dialect: &dyn Dialect, mut message: Value, own: &HashSet<String>, expanded: &mut Vec<Value>) {
    let field = dialect.content_field();
    let blocks = message[field].as_array().map_or(std::slice::from_ref(&message[field]), Vec::as_slice);
    if message["role"] == "tool" || !blocks.iter().filter_map(text_of).any(|text| text.contains(TOKEN)) {
        return expanded.push(message);
    }
    let blocks = match message[field].take() {
        Value::Array(blocks) => blocks,
        text => vec![text],
    };
    let content = |mut blocks: Vec<Value>| match blocks.first() {
        Some(Value::String(_)) => blocks.swap_remove(0),
        _ => blocks.into(),
    };
    let mut held = Vec::new();
    for block in blocks {
        let Some(mut rest) = text_of(&block).filter(|text| text.contains(TOKEN)) else {
            held.push(block);
            continue;
        };
        let piece = |text: &str| {
            let mut piece = block.clone();
            *(if piece.is_object() { &mut piece["text"] } else { &mut piece }) = text.into();
            piece.as_object_mut().map(|piece| piece.shift_remove("cache_control"));
            (!text.trim().is_empty()).then_some(piece)
        };
        while let Some((before, messages, after)) = stash::split(rest) {
            held.extend(piece(before));
            if !held.is_empty() {
                expanded.push(json!({"role": message["role"], field: content(std::mem::take(&mut held))}));
            }
            expanded.extend(messages.into_iter().flat_map(|message| dialect.render(as_shown(message, own))));
            rest = after;
        }
        held.extend(piece(rest));
        // Anthropic caches up to the block that has this mark.
        let last =
            held.last_mut().or(expanded.last_mut().and_then(|last| last.get_mut(field)?.as_array_mut()?.last_mut()));
        if let (Some(Value::Object(last)), Some(cache)) = (last, block.get("cache_control")) {
            last.insert("cache_control".into(), cache.clone());
        }
    }
    if !held.is_empty() {
        message[field] = content(held);
        expanded.push(message);
    } else if message.get("tool_calls").is_some() {
        expanded.push(message);
    }
}

fn as_shown(mut message: Message, own: &HashSet<String>) -> Message {
    if let Message::Assistant { calls, .. } = &mut message {
        for call in calls {
            call.name = if call.own { valid_name(&call.name) } else { shown_name(&call.name, own) };
        }
    }
    message
}
