//! Messages that are kept in the home, and the tokens that stand for them in an agent's transcript.

use std::collections::HashSet;
use std::path::PathBuf;
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::runner::agents::asking::valid_name;
use crate::runner::agents::{piped, state_dir};
use crate::turn::{Message, Part};

/// Every token is this, a name and `]]`.
pub const TOKEN: &str = "[[moorage:";
/// Stands for nothing. It fills a message that the agent needs and the model must not see.
pub const VOID: &str = "[[moorage:void]]";
/// Providers refuse a message that is empty or blank.
pub const NO_CONTENT: &str = "(no content)";

/// The tokens of one prompt.
pub struct Prompt {
    pub earlier: Option<String>,
    /// The user's last words.
    pub said: String,
}

pub fn prompt(messages: Vec<Message>) -> io::Result<Prompt> {
    let messages = mend(messages);
    let at = messages.iter().rposition(|message| !matches!(message, Message::User { .. })).map_or(0, |last| last + 1);
    let (earlier, said) = messages.split_at(at);
    Ok(Prompt { earlier: (!earlier.is_empty()).then(|| keep(earlier)).transpose()?, said: keep(said)? })
}

pub fn keep(messages: &[Message]) -> io::Result<String> {
    if messages.is_empty() {
        return Ok(VOID.into());
    }
    let json = serde_json::to_vec(messages)?;
    let name = &blake3::hash(&json).to_hex()[..32];
    piped::write(&file(name), json)?;
    Ok(format!("{TOKEN}{name}]]"))
}

pub fn find(token: &str) -> Option<Vec<Message>> {
    match token.strip_prefix(TOKEN)?.strip_suffix("]]")? {
        "void" => Some(Vec::new()),
        name => serde_json::from_slice(&fs::read(file(name)).ok()?).ok(),
    }
}

fn file(name: &str) -> PathBuf {
    state_dir().join("messages").join(name)
}

/// The text before the first token, what that stands for, and the text after it.
pub fn split(text: &str) -> Option<(&str, Vec<Message>, &str)> {
    text.match_indices(TOKEN).find_map(|(at, _)| {
        let name = text[at + TOKEN.len()..].bytes().take_while(u8::is_ascii_alphanumeric).count();
        let end = at + TOKEN.len() + name + "]]".len();
        Some((&text[..at], find(text.get(at..end)?)?, &text[end..]))
    })
}

/// Puts messages of any source into the order that providers demand: each call has an id of its own, and one result
/// right after it. A result is then one text, and the only files are PDFs.
pub fn mend(messages: Vec<Message>) -> Vec<Message> {
    let (mut mended, mut said, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
    // The last calls that have no result yet: the id as given, and where the result goes.
    let mut open: Vec<(String, usize)> = Vec::new();
    for message in messages {
        match message {
            Message::User { parts } => said.push(user(parts)),
            Message::Assistant { text, calls } if text.trim().is_empty() && calls.is_empty() => {}
            Message::Assistant { text, mut calls } => {
                mended.append(&mut said);
                open = calls.iter().map(|call| call.id.clone()).zip(mended.len() + 1..).collect();
                for call in &mut calls {
                    call.id = valid_name(&call.id);
                    if !ids.insert(call.id.clone()) {
                        call.id = format!("call_{}", uuid::Uuid::new_v4().simple());
                    }
                }
                let results = calls.iter().map(|call| result(&call.id, "The call got no result.", true));
                let results: Vec<_> = results.collect();
                mended.push(Message::Assistant { text, calls });
                mended.extend(results);
            }
            Message::Tool { call_id, parts, is_error } => {
                let place = open.iter().position(|(id, _)| *id == call_id).map(|at| open.remove(at).1);
                let (texts, others): (Vec<_>, Vec<_>) = match place {
                    Some(_) => parts.into_iter().map(plain).partition(|part| part.as_text().is_some()),
                    None => (Vec::new(), parts),
                };
                if !others.is_empty() {
                    let origin = Part::text(format!("The result of the tool call {call_id}:"));
                    said.push(user([origin].into_iter().chain(others).collect()));
                }
                if let Some(Message::Tool { parts, is_error: failed, .. }) = place.and_then(|at| mended.get_mut(at)) {
                    (*parts, *failed) = (vec![Part::text(Message::User { parts: texts }.text())], is_error);
                }
            }
        }
    }
    mended.append(&mut said);
    mended
}

pub fn result(call_id: &str, text: &str, is_error: bool) -> Message {
    Message::Tool { call_id: call_id.to_owned(), parts: vec![Part::text(text)], is_error }
}

fn user(parts: Vec<Part>) -> Message {
    let has_content = |part: &Part| part.as_text().is_none_or(|text| !text.trim().is_empty());
    let parts: Vec<_> = parts.into_iter().map(plain).filter(has_content).collect();
    if parts.is_empty() { Message::user(NO_CONTENT) } else { Message::User { parts } }
}

/// A text file as text.
pub fn plain(part: Part) -> Part {
    match part {
        Part::File { name, media_type, data } if media_type != "application/pdf" => {
            let bytes = BASE64_STANDARD.decode(data).unwrap_or_default();
            Part::text(format!("<file name={}>\n{}\n</file>", serde_json::json!(name), String::from_utf8_lossy(&bytes)))
        }
        part => part,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::turn::ToolCall;

    fn calls(ids: &[&str]) -> Message {
        let call = |id: &&str| ToolCall { id: id.to_string(), name: "f".into(), arguments: "{}".into(), own: false };
        Message::Assistant { text: String::new(), calls: ids.iter().map(call).collect() }
    }

    #[test]
    fn each_call_gets_one_result_right_after_it() {
        let given = vec![calls(&["a", "b"]), Message::user("wait"), result("b", "2", false), result("c", "3", false)];
        let texts: Vec<_> = mend(given).iter().map(Message::text).collect();
        assert_eq!(texts, ["", "The call got no result.", "2", "wait", "The result of the tool call c:\n3"]);
    }

    #[test]
    fn an_id_that_comes_again_is_replaced() {
        let mended = mend(vec![calls(&["a"]), result("a", "1", false), calls(&["a"]), result("a", "2", false)]);
        let Message::Assistant { calls, .. } = &mended[2] else { panic!("{mended:?}") };
        assert_ne!(calls[0].id, "a");
        assert_eq!(mended[3], result(&calls[0].id, "2", false));
    }
}
