//! The tokens that a provider reports in its answer, which both ends read.

use serde_json::{Map, Value};

use crate::catalog::Protocol;
use crate::turn::Usage;

/// The counts that a message has reported so far. A later report replaces an earlier one.
#[derive(Default)]
pub struct Counts(Map<String, Value>);

impl Counts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes in a whole message, or one event of a stream.
    pub fn read(&mut self, json: &[u8]) {
        self.take_in(&serde_json::from_slice(json).unwrap_or_default());
    }

    pub fn take_in(&mut self, event: &Value) {
        // Gemini answers a stream that is not SSE with a list of its events.
        let event = event.as_array().and_then(|events| events.last()).unwrap_or(event);
        let places =
            [&event["usage"], &event["message"]["usage"], &event["response"]["usage"], &event["usageMetadata"]];
        let counts = places.into_iter().filter_map(Value::as_object).flatten();
        self.0.extend(counts.filter(|(_, count)| !count.is_null()).map(|(name, count)| (name.clone(), count.clone())));
    }

    pub fn usage(&self, protocol: Protocol) -> Usage {
        let count = |path: &str| match path.split_once('.') {
            Some((outer, inner)) => self.0.get(outer)?[inner].as_u64(),
            None => self.0.get(path)?.as_u64(),
        };
        let sum = |paths: &[&str]| paths.iter().filter_map(|path| count(path)).fold(0, u64::saturating_add);
        match protocol {
            Protocol::Anthropic => Usage {
                input_tokens: sum(&["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]),
                cached_tokens: sum(&["cache_read_input_tokens"]),
                cache_write_tokens: sum(&["cache_creation_input_tokens"]),
                output_tokens: sum(&["output_tokens"]),
                reasoning_tokens: 0,
            },
            Protocol::Openai if self.0.contains_key("prompt_tokens") => Usage {
                input_tokens: sum(&["prompt_tokens"]),
                cached_tokens: sum(&["prompt_tokens_details.cached_tokens"]),
                cache_write_tokens: sum(&["prompt_tokens_details.cache_write_tokens"]),
                output_tokens: sum(&["completion_tokens"]),
                reasoning_tokens: sum(&["completion_tokens_details.reasoning_tokens"]),
            },
            Protocol::Openai => Usage {
                input_tokens: sum(&["input_tokens"]),
                cached_tokens: sum(&["input_tokens_details.cached_tokens"]),
                cache_write_tokens: sum(&["input_tokens_details.cache_write_tokens"]),
                output_tokens: sum(&["output_tokens"]),
                reasoning_tokens: sum(&["output_tokens_details.reasoning_tokens"]),
            },
            Protocol::Google => Usage {
                input_tokens: sum(&["promptTokenCount", "toolUsePromptTokenCount"]),
                cached_tokens: sum(&["cachedContentTokenCount"]),
                cache_write_tokens: 0,
                output_tokens: sum(&["candidatesTokenCount", "thoughtsTokenCount"]),
                reasoning_tokens: sum(&["thoughtsTokenCount"]),
            },
        }
    }
}
