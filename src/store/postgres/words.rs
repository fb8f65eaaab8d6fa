//! Text and phrases for PostgreSQL's full-text index, divided into words as SQLite's tokenizer divides them. The server's
//! own parser would take a path or an address for one word, and depends on its locale.

use unicode_normalization::UnicodeNormalization;
use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

/// The index refuses a word above 2 KiB. A longer word is found by its start.
const MAX_WORD_CHARS: usize = 256;

pub fn tsvector(text: &str) -> String {
    words(text).zip(1..).map(|(word, position): (_, u32)| format!("'{word}':{position} ")).collect()
}

/// `phrase` is in the syntax of FTS5, in which a `*` at the end lets the last word be longer.
pub fn tsquery(phrase: &str) -> String {
    let words: Vec<String> = words(phrase).map(|word| format!("'{word}'")).collect();
    let prefix = if phrase.ends_with('*') && !words.is_empty() { ":*" } else { "" };
    words.join(" <-> ") + prefix
}

/// No word has a quote or a backslash.
fn words(text: &str) -> impl Iterator<Item = String> {
    use GeneralCategoryGroup::{Letter, Mark, Number};
    let is_separator = |c: char| !matches!(c.general_category_group(), Letter | Mark | Number);
    let folded = |word: &str| -> String {
        word.chars().flat_map(char::to_lowercase).filter_map(plain).take(MAX_WORD_CHARS).collect()
    };
    text.split(is_separator).map(folded).filter(|word| !word.is_empty())
}

/// Takes the accents off a Latin letter.
fn plain(c: char) -> Option<char> {
    match c {
        '\u{300}'..='\u{36F}' => None,
        'ς' => Some('σ'),
        _ => std::iter::once(c).nfd().next().filter(char::is_ascii_alphabetic).or(Some(c)),
    }
}
