//! Writing messages of any source into a transcript, so that the CLI resumes with them as its own turns.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::parts::{self, NO_RESULT, VOID, text_block};
use super::request::CONDUIT;
use super::transcript::Transcript;
use crate::runner::agents::asking::valid_name;
use crate::runner::client_tools::conduit_input;
use crate::turn::{Message, ToolCall};

/// The context that a new process is to have: a transcript's records, then messages. Either may be missing.
#[derive(Default)]
pub struct Start {
    pub transcript: Transcript,
    /// The transcript's last record, and its calls that have no result.
    pub last: Option<String>,
    pub open: Vec<String>,
    pub messages: Vec<Message>,
}

/// Messages in the order that the provider demands: the roles alternate, and each call has its result right after it.
#[derive(Default)]
struct Turns {
    turns: Vec<(&'static str, Vec<Value>)>,
    /// The last assistant message's calls: the id as given, the id as written, and the result once it has come.
    open: Vec<(String, String, Option<Value>)>,
    /// What the user has said since then.
    said: Vec<Value>,
    ids: HashSet<String>,
}

impl Start {
    /// Writes the transcript, with the tool results in `input`. Gives the rest of `input`, which is the prompt.
    pub fn write(self, input: Vec<Message>) -> io::Result<(Transcript, Vec<Message>)> {
        let open = self.open.into_iter().map(|id| (id.clone(), id, None)).collect();
        let mut turns = Turns { open, ..Turns::default() };
        let (results, prompt): (Vec<_>, _) = input.into_iter().partition(|it| matches!(it, Message::Tool { .. }));
        for message in self.messages.into_iter().chain(results) {
            turns.add(message)?;
        }
        turns.end_user_turn();
        match turns.turns.last() {
            None => return Ok((self.transcript, prompt)),
            // The CLI would fill the gap with words of its own.
            Some(("user", _)) => turns.turns.push(("assistant", vec![text_block(VOID)])),
            Some(_) => {}
        }
        let mut file = BufWriter::new(self.transcript.append()?);
        let mut parent = self.last;
        for (role, content) in turns.turns {
            let uuid = uuid::Uuid::new_v4().to_string();
            let mut message = json!({"role": role, "content": content});
            if role == "assistant" {
                // Messages without ids of their own are taken for the pieces of one.
                message["id"] = format!("msg_{uuid}").into();
            }
            let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let record = json!({
                "type": role, "uuid": uuid, "parentUuid": parent, "sessionId": self.transcript.session,
                "timestamp": timestamp, "message": message,
            });
            writeln!(file, "{record}")?;
            parent = Some(uuid);
        }
        file.flush()?;
        Ok((self.transcript, prompt))
    }
}

impl Turns {
    fn add(&mut self, message: Message) -> io::Result<()> {
        if let Message::Tool { call_id, parts, is_error } = &message
            && let Some((_, id, result)) = self.open.iter_mut().find(|call| call.0 == *call_id && call.2.is_none())
        {
            *result = Some(result_block(id, &parts::result_text(parts)?, *is_error));
        } else if let Message::Assistant { text, calls } = message {
            self.end_user_turn();
            let mut content = Vec::from_iter((!text.trim().is_empty()).then(|| text_block(&text)));
            content.extend(calls.into_iter().map(|call| self.open_call(call)));
            self.push("assistant", content);
        } else {
            // Between two texts the CLI would put a line break.
            if let Some(Value::String(before)) = self.said.last_mut().map(|block| &mut block["text"]) {
                *before += VOID;
                *before += &parts::user_text(&parts::as_user(message))?;
            } else {
                self.said.push(text_block(&parts::user_text(&parts::as_user(message))?));
            }
        }
        Ok(())
    }

    fn open_call(&mut self, call: ToolCall) -> Value {
        let mut id = valid_name(&call.id);
        if !self.ids.insert(id.clone()) {
            id = format!("call_{}", uuid::Uuid::new_v4().simple());
        }
        let arguments = match serde_json::from_str(&call.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if call.arguments.trim().is_empty() => json!({}),
            _ => json!({"arguments": call.arguments}),
        };
        let (name, input) = match call.own {
            true => (valid_name(&call.name), arguments),
            false => (CONDUIT.to_owned(), conduit_input(&id, &call.name, arguments)),
        };
        self.open.push((call.id, id.clone(), None));
        json!({"type": "tool_use", "id": id, "name": name, "input": input})
    }

    fn end_user_turn(&mut self) {
        let results = self.open.drain(..).map(|(_, id, result)| result.unwrap_or(result_block(&id, NO_RESULT, true)));
        let content = results.chain(self.said.drain(..)).collect();
        self.push("user", content);
    }

    fn push(&mut self, role: &'static str, content: Vec<Value>) {
        match self.turns.last_mut() {
            _ if content.is_empty() => {}
            Some((last, blocks)) if *last == role => blocks.extend(content),
            None if role == "assistant" => self.turns.extend([("user", vec![text_block(VOID)]), (role, content)]),
            _ => self.turns.push((role, content)),
        }
    }
}

fn result_block(id: &str, text: &str, is_error: bool) -> Value {
    json!({"type": "tool_result", "tool_use_id": id, "content": text, "is_error": is_error})
}
