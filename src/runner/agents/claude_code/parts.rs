//! Messages as plain text for the CLI, and back.
//!
//! The CLI takes a prompt only as text, and cuts large tool results. So an image, a file or a large result is kept in
//! the home, the CLI gets a token for it, and each model call has its tokens replaced on the way out.

use std::path::PathBuf;
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::runner::agents::state_dir;
use crate::turn::{Message, Part};

/// Every token is this, a name and `]]`.
pub const TOKEN: &str = "[[moorage:";
/// Stands for nothing. It parts two texts, or fills a message that the CLI needs and the model must not see.
pub const VOID: &str = "[[moorage:void]]";
/// In a tool result: what follows is the user's, and goes after the results.
const USER: &str = "[[moorage:user]]";
/// The provider refuses a message that is empty or blank.
const NO_CONTENT: &str = "(no content)";
pub const NO_RESULT: &str = "The call got no result.";
const MAX_INLINE_RESULT_BYTES: usize = 2 << 10;

/// The text for a prompt. With no message, the model goes on from what it has.
pub fn prompt(input: Vec<Message>) -> io::Result<String> {
    if input.is_empty() { Ok(VOID.into()) } else { user_text(&input.into_iter().flat_map(as_user).collect::<Vec<_>>()) }
}

/// An id, a text and whether it is an error, for each of the `open` calls. The rest of `input` rides with the last.
pub fn results(open: &[String], input: Vec<Message>) -> io::Result<Vec<(String, String, bool)>> {
    let (mut answers, mut rest) = (vec![None; open.len()], Vec::new());
    for message in input {
        if let Message::Tool { call_id, parts, is_error } = &message
            && let Some(at) = (0..open.len()).find(|&at| open[at] == *call_id && answers[at].is_none())
        {
            answers[at] = Some((result_text(parts)?, *is_error));
        } else {
            rest.extend(as_user(message));
        }
    }
    let answers = answers.into_iter().map(|answer| answer.unwrap_or((NO_RESULT.to_owned(), true)));
    let mut results: Vec<_> = open.iter().zip(answers).map(|(id, (text, failed))| (id.clone(), text, failed)).collect();
    if let Some((_, text, _)) = results.last_mut().filter(|_| !rest.is_empty()) {
        *text = format!("{text}{USER}{}", flatten(&rest, 0)?);
    }
    Ok(results)
}

/// A message's parts as the user would say them. That is how a result with no call is given.
pub fn as_user(message: Message) -> Vec<Part> {
    match message {
        Message::User { parts } => parts,
        Message::Assistant { text, .. } => vec![Part::text(text)],
        Message::Tool { call_id, parts, .. } => {
            [Part::text(format!("The result of the tool call {call_id}:"))].into_iter().chain(parts).collect()
        }
    }
}

pub fn user_text(parts: &[Part]) -> io::Result<String> {
    flatten(parts, usize::MAX).map(|text| if text.is_empty() { NO_CONTENT.into() } else { text })
}

pub fn result_text(parts: &[Part]) -> io::Result<String> {
    flatten(parts, MAX_INLINE_RESULT_BYTES / parts.len().max(1))
        .map(|text| if text.is_empty() { VOID.into() } else { text })
}

fn flatten(parts: &[Part], max_inline: usize) -> io::Result<String> {
    let source = |media_type, data| json!({"type": "base64", "media_type": media_type, "data": data});
    let pieces = parts.iter().filter(|part| part.as_text().is_none_or(|text| !text.trim().is_empty())).map(|part| {
        keep(&match part {
            // Text that looks like a token is kept too, so that it stays text.
            Part::Text { text } if text.len() <= max_inline && !text.contains(TOKEN) => return Ok(text.clone()),
            Part::Text { text } => text_block(text),
            Part::Image { media_type, data } => json!({"type": "image", "source": source(media_type, data)}),
            Part::File { name, media_type, data } if media_type == "application/pdf" => {
                let title = if name.is_empty() { "document" } else { name };
                json!({"type": "document", "title": title, "source": source(media_type, data)})
            }
            Part::File { name, data, .. } => {
                let bytes = BASE64_STANDARD.decode(data).map_err(io::Error::other)?;
                text_block(&format!("<file name={}>\n{}\n</file>", json!(name), String::from_utf8_lossy(&bytes)))
            }
        })
    });
    Ok(pieces.collect::<io::Result<Vec<_>>>()?.join(VOID))
}

fn keep(block: &Value) -> io::Result<String> {
    let json = block.to_string();
    let hash = blake3::hash(json.as_bytes());
    fs::create_dir_all(directory())?;
    fs::write(directory().join(hash.to_string()), json)?;
    Ok(format!("{TOKEN}{hash}]]"))
}

pub fn directory() -> PathBuf {
    state_dir().join("parts")
}

/// The messages of a model call, with what their tokens stand for.
pub fn expand(messages: Vec<Value>) -> Vec<Value> {
    let mut expanded: Vec<Value> = Vec::with_capacity(messages.len());
    for mut message in messages {
        let (mut content, cache) = expand_content(message["content"].take());
        // Where a message has vanished, its neighbours are joined. A system message may be followed only by the
        // assistant, so the user's further words go before it.
        let passes_system = message["role"] == "user" && expanded.last().is_some_and(|last| last["role"] == "system");
        let neighbour = expanded.len().checked_sub(1 + usize::from(passes_system));
        let at = match neighbour.filter(|&at| expanded[at]["role"] == message["role"]) {
            None if content.is_empty() && message["role"] != "system" => match expanded.len().checked_sub(1) {
                Some(last) if cache.is_some() => {
                    content = blocks(expanded[last]["content"].take());
                    last
                }
                _ => continue,
            },
            None => {
                expanded.push(message);
                expanded.len() - 1
            }
            Some(at) => {
                content.splice(..0, blocks(expanded[at]["content"].take()));
                let fields = message.as_object().cloned().unwrap_or_default();
                expanded[at].as_object_mut().into_iter().for_each(|joined| joined.extend(fields.clone()));
                at
            }
        };
        if let (Some(block), Some(cache)) = (content.last_mut().and_then(Value::as_object_mut), cache) {
            block.insert("cache_control".into(), cache);
        }
        expanded[at]["content"] = content.into();
    }
    if expanded.first().is_some_and(|first| first["role"] == "assistant") {
        expanded.insert(0, json!({"role": "user", "content": NO_CONTENT}));
    }
    expanded
}

/// A message's blocks, and the mark up to which the provider is to cache.
fn expand_content(content: Value) -> (Vec<Value>, Option<Value>) {
    let (mut expanded, mut after, mut cache) = (Vec::new(), Vec::new(), None);
    for mut block in blocks(content) {
        cache = block.as_object_mut().and_then(|block| block.shift_remove("cache_control")).or(cache);
        if block["type"] == "tool_result" && !block["content"].is_null() {
            let mut inner: Vec<_> = blocks(block["content"].take()).into_iter().flat_map(expand_block).collect();
            after.extend(inner.drain(inner.iter().position(Value::is_null).unwrap_or(inner.len())..));
            block["content"] = inner.into();
        }
        expanded.extend(expand_block(block));
    }
    (expanded.into_iter().chain(after).filter(|block| !block.is_null()).collect(), cache)
}

/// Divides a text block at its tokens. Null stands where [`USER`] did.
fn expand_block(block: Value) -> Vec<Value> {
    let Some(text) = block["text"].as_str().filter(|text| text.contains(TOKEN)) else { return vec![block] };
    let (mut blocks, mut from) = (Vec::new(), 0);
    let visible = |text: &str| (!text.trim().is_empty()).then(|| text_block(text));
    for (at, _) in text.match_indices(TOKEN) {
        let rest = &text[at + TOKEN.len()..];
        let (name, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_alphanumeric).count());
        let meaning = match name {
            _ if !rest.starts_with("]]") => continue,
            "void" => None,
            "user" => Some(Value::Null),
            hash => match fs::read(directory().join(hash)).ok().and_then(|json| serde_json::from_slice(&json).ok()) {
                Some(block) => Some(block),
                None => continue,
            },
        };
        blocks.extend(visible(&text[from..at]).into_iter().chain(meaning));
        from = text.len() - rest.len() + "]]".len();
    }
    blocks.extend(visible(&text[from..]));
    blocks
}

/// Content is a list of blocks, or a string that stands for one.
pub fn blocks(content: Value) -> Vec<Value> {
    match content {
        Value::Array(blocks) => blocks,
        Value::String(text) if !text.is_empty() => vec![text_block(&text)],
        _ => Vec::new(),
    }
}

pub fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}
