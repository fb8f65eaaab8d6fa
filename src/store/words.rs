//! Text as the full-text index takes it, and a person's query as its patterns.

use moorage_protocol::failure::Failure;

use super::sql::{Parameter, ToParameter};

const MAX_QUERY_BYTES: usize = 1024;
const MAX_QUERY_WORDS: usize = 16;

/// A query. A session matches if each word occurs somewhere in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Search(Vec<Phrase>);

/// One word of a query, as an FTS5 phrase.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Phrase(String);

/// A text that is to be indexed.
pub(super) struct Words<'a>(pub &'a str);

impl ToParameter for Phrase {
    fn to_parameter(&self) -> Parameter {
        Parameter::Phrase(self.0.clone())
    }
}

impl ToParameter for Words<'_> {
    fn to_parameter(&self) -> Parameter {
        Parameter::Words(separated(self.0))
    }
}

impl Search {
    /// No character of `query` is an operator. A blank one gives `None`.
    pub fn parse(query: &str) -> Result<Option<Self>, Failure> {
        if query.len() > MAX_QUERY_BYTES || query.split_whitespace().count() > MAX_QUERY_WORDS {
            return Err(Failure::invalid("q", "`q` may have 16 words and 1,024 bytes at most."));
        }
        let words = query.split_whitespace().filter(|word| word.chars().any(char::is_alphanumeric));
        Ok((!query.trim().is_empty()).then(|| Self(words.map(pattern).collect())))
    }

    /// There is none if the query was all punctuation.
    pub(super) fn patterns(&self) -> &[Phrase] {
        &self.0
    }
}

fn pattern(word: &str) -> Phrase {
    // A single letter starts so many words that FTS5 would read much of the index.
    let prefix = if word.chars().filter(|c| c.is_alphanumeric()).count() > 1 { "*" } else { "" };
    Phrase(format!("\"{}\"{prefix}", separated(word).replace('"', " ")))
}

/// SQLite finds words by the spaces between them. Where a script has none, each character is made a word, so that a
/// phrase finds any run of them.
fn separated(text: &str) -> String {
    let mut words = String::with_capacity(text.len());
    for c in text.chars() {
        match u32::from(c) {
            // Thai and Lao, Myanmar, Khmer, kana and Han.
            0xE00..=0xEFF
            | 0x1000..=0x109F
            | 0x1780..=0x17FF
            | 0x3005..=0x30FF
            | 0x3400..=0x9FFF
            | 0xF900..=0xFAFF
            | 0xFF66..=0xFF9F
            | 0x20000..=0x323AF => words.extend([' ', c, ' ']),
            // NUL would end the text. SQLite takes variation selectors and recent emoji for letters.
            0 | 0xFE00..=0xFE0F | 0x1F000..=0x1FAFF => words.push(' '),
            _ => words.push(c),
        }
    }
    words
}
