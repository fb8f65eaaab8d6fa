//! An agent's context, rebuilt from the stored turns.

use std::collections::HashMap;

use crate::conversation::solid_len;
use crate::failure::Failure;
use crate::id::TurnId;
use crate::store::Store;
use crate::turn::{Event, Message, Part, ToolCall};

/// All that the agent has heard, said and done up to the end of a turn.
pub async fn up_to(store: &Store, id: &TurnId) -> Result<Vec<Message>, Failure> {
    let mut messages = Vec::new();
    for turn in store.lineage(id).await? {
        messages.extend(store.messages(&turn.id).await?);
        if !turn.is_given() {
            let mut steps = Steps::default();
            store.read_turn(&turn.session_id, &turn.id, |event| steps.add(event)).await?;
            let kept = turn.kept.and_then(|kept| usize::try_from(kept).ok());
            messages.extend(steps.into_messages(kept, turn.open_calls()));
        }
    }
    Ok(messages)
}

/// A turn's events, grouped as the model's messages were: some text, then the calls that it made at once.
#[derive(Default)]
struct Steps {
    steps: Vec<(String, Vec<ToolCall>)>,
    results: HashMap<String, (String, bool)>,
}

impl Steps {
    fn add(&mut self, event: Event) {
        match event {
            Event::Text { text } => self.current().0.push_str(&text),
            Event::ToolCall { id, name, input } => {
                self.current().1.push(ToolCall { id, name, arguments: input.to_string(), own: true });
            }
            Event::ToolResult { id, text, is_error } => drop(self.results.insert(id, (text, is_error))),
            Event::Retract { mut bytes } => {
                for (text, _) in self.steps.iter_mut().rev() {
                    let length = text.len();
                    Event::Retract { bytes }.apply_to(text);
                    bytes = bytes.saturating_sub(length);
                }
            }
            _ => {}
        }
    }

    /// The step that is being written: a new one, once the last has had a result.
    fn current(&mut self) -> &mut (String, Vec<ToolCall>) {
        let answered =
            |(_, calls): &(String, Vec<ToolCall>)| calls.iter().any(|call| self.results.contains_key(&call.id));
        if self.steps.last().is_none_or(answered) {
            self.steps.push(Default::default());
        }
        let last = self.steps.len() - 1;
        &mut self.steps[last]
    }

    /// `kept` cuts the text to what the client has. Tools stay, since they did run.
    fn into_messages(mut self, kept: Option<usize>, open_calls: &[ToolCall]) -> Vec<Message> {
        if !open_calls.is_empty() {
            self.current().1.extend_from_slice(open_calls);
        }
        let mut left = kept.unwrap_or(usize::MAX);
        let mut messages = Vec::new();
        for (text, calls) in self.steps {
            let end =
                text.char_indices().filter(|(_, c)| !c.is_whitespace()).nth(left).map_or(text.len(), |(at, _)| at);
            let text = text[..end].trim().to_owned();
            left -= solid_len(&text);
            let result = |call: &ToolCall| {
                let cut_off = || ("The tool was cut off before it gave a result.".to_owned(), true);
                let (text, is_error) = self.results.remove(&call.id).unwrap_or_else(cut_off);
                Message::Tool { call_id: call.id.clone(), parts: vec![Part::text(text)], is_error }
            };
            let results: Vec<_> = calls.iter().filter(|call| call.own).map(result).collect();
            if !text.is_empty() || !calls.is_empty() {
                messages.push(Message::Assistant { text, calls });
                messages.extend(results);
            }
        }
        messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rebuilt(kept: Option<usize>) -> Vec<String> {
        let text = |text: &str| Event::Text { text: text.into() };
        let call = |id: &str| Event::ToolCall { id: id.into(), name: "Bash".into(), input: serde_json::json!({}) };
        let result = Event::ToolResult { id: "a".into(), text: "out".into(), is_error: false };
        let mut steps = Steps::default();
        for event in [
            text("Lét me"),
            call("a"),
            call("b"),
            result,
            text("\n\nWrong"),
            Event::Retract { bytes: 5 },
            text("It is so"),
        ] {
            steps.add(event);
        }
        steps.into_messages(kept, &[]).iter().map(Message::text).collect()
    }

    #[test]
    fn every_call_gets_a_result_and_retracted_text_is_gone() {
        assert_eq!(rebuilt(None), ["Lét me", "out", "The tool was cut off before it gave a result.", "It is so"]);
    }

    #[test]
    fn the_text_ends_where_the_clients_does() {
        assert_eq!(rebuilt(Some(8)).last().unwrap(), "It i");
        assert_eq!(rebuilt(Some(2))[..2], ["Lé", "out"]);
        assert_eq!(rebuilt(Some(2)).len(), 3);
    }
}
