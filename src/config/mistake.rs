//! Mistakes in the config file, each reported with its line, its cause in plain words, and a right example.

use std::ops::Range;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::excerpt::Excerpt;
use super::settings::{SETTINGS, Setting, dotted};

/// How serde and toml begin to say that a value has the wrong form. They go on to name Rust's types, and to quote the
/// value, which may be a key.
const WRONG_FORM: &[&str] = &[
    "invalid type",
    "invalid value",
    "invalid length",
    "invalid IP",
    "unknown variant",
    "wanted ",
    "expected table",
    "expected empty",
    "integer number",
    "floating-point number",
];

/// What is wrong in one table of the file.
#[derive(Debug)]
pub struct Fault {
    /// The setting at fault, unless it is the table as a whole.
    key: Option<&'static str>,
    pub cause: String,
}

pub enum Mistake {
    /// The file is not TOML.
    Syntax(toml::de::Error),
    /// A value cannot be read as its setting.
    Value(toml::de::Error),
    At(Range<usize>, String),
    /// The setting with this path does not fit the others.
    In(Vec<String>, String),
    /// It is in an environment variable, and not in the file.
    Outside(String),
}

/// A setting, or an item of a list, and where it is written.
struct Entry {
    path: Vec<String>,
    key: Range<usize>,
    value: Range<usize>,
}

impl Fault {
    pub fn new(key: &'static str, cause: impl Into<String>) -> Self {
        Self { key: Some(key), cause: cause.into() }
    }

    /// For `map_err`.
    pub fn of(key: &'static str) -> impl FnOnce(String) -> Self {
        move |cause| Self::new(key, cause)
    }

    pub fn within(self, table: &[&str]) -> Mistake {
        Mistake::In(table.iter().copied().chain(self.key).map(str::to_owned).collect(), self.cause)
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { key: None, cause }
    }
}

impl Mistake {
    /// `text` is the content of `file`.
    pub fn report(self, text: &str, file: &Path) -> anyhow::Error {
        let mut entries = Vec::new();
        if let Ok(table) = DeTable::parse(text) {
            list_table(table.get_ref(), &[], &mut entries);
        }
        let (offset, path, cause) = match self {
            Self::Outside(cause) => return anyhow::anyhow!(cause),
            Self::Syntax(error) => {
                let offset = error.span().unwrap_or_default().start;
                let cause = odd_character(text, offset).unwrap_or_else(|| error.message().to_owned());
                let cause = format!("this is not valid TOML: {cause}");
                (offset, Excerpt::at(text, offset).path, cause)
            }
            Self::Value(error) => {
                let span = error.span().unwrap_or_default();
                let (path, cause) = reword(error.message(), path_at(&entries, &span));
                (span.start, path, cause)
            }
            Self::At(span, cause) => (span.start, path_at(&entries, &span), cause),
            Self::In(path, cause) => {
                // A setting that is missing has no line, but its table has.
                let written = entries.iter().rev().filter(|entry| path.starts_with(&entry.path));
                (written.max_by_key(|entry| entry.path.len()).map_or(0, |entry| entry.key.start), path, cause)
            }
        };
        let Excerpt { number, text: line, .. } = Excerpt::at(text, offset);
        let setting = Setting::at(&path).or_else(|| Setting::at(&["sessions".into()]));
        let example = setting.map(|setting| setting.example(&path)).unwrap_or_default().replace('\n', "\n    ");
        anyhow::anyhow!(
            "{}, line {number}: {cause}\n    {number} | {line}\nFor example:\n    {example}",
            file.display()
        )
    }
}

/// Text from a web page or a word processor has spaces and quotes that look like the right ones.
fn odd_character(text: &str, offset: usize) -> Option<String> {
    let odd = text.get(offset..)?.chars().next().filter(|c| !c.is_ascii() && !c.is_alphanumeric())?;
    Some(format!("it has the character `{odd}` (U+{:04X}); type a plain space or quote there", u32::from(odd)))
}

fn list_table(table: &DeTable, path: &[String], entries: &mut Vec<Entry>) {
    for (key, value) in table.iter() {
        let path = [path, &[key.get_ref().to_string()]].concat();
        entries.push(Entry { path: path.clone(), key: key.span(), value: value.span() });
        list_value(value.get_ref(), &path, entries);
    }
}

fn list_value(value: &DeValue, path: &[String], entries: &mut Vec<Entry>) {
    match value {
        DeValue::Table(table) => list_table(table, path, entries),
        DeValue::Array(items) => {
            for item in items.iter() {
                entries.push(Entry { path: path.to_vec(), key: item.span(), value: item.span() });
                list_value(item.get_ref(), path, entries);
            }
        }
        _ => {}
    }
}

/// toml places an error at a whole key or a whole value.
fn path_at(entries: &[Entry], span: &Range<usize>) -> Vec<String> {
    let found = entries.iter().find(|entry| entry.key == *span || entry.value == *span);
    found.map(|entry| entry.path.clone()).unwrap_or_default()
}

/// Puts a message of serde's in plain words. The path that it returns is that of the setting to give an example of.
fn reword(message: &str, mut path: Vec<String>) -> (Vec<String>, String) {
    if message.starts_with("unknown field") {
        let choices = message.rsplit_once("`, expected").map_or("", |(_, choices)| choices);
        return unknown(path, &choices.split('`').skip(1).step_by(2).collect::<Vec<_>>());
    }
    if let Some(name) = message.strip_prefix("missing field ") {
        let cause = format!("`{}` needs {name}", dotted(&path));
        path.push(name.trim_matches('`').to_owned());
        return (path, cause);
    }
    let cause = match Setting::at(&path).filter(|_| WRONG_FORM.iter().any(|start| message.starts_with(start))) {
        Some(setting) if path.len() < setting.parts().count() => {
            format!("`{0}` must be made of tables with names, each headed [{0}.NAME]", dotted(&path))
        }
        Some(setting) if setting.is_table => {
            let table = dotted(&path[..setting.parts().count()]);
            format!("`{table}` must be a table, headed [{table}]")
        }
        Some(setting) => format!("`{}` must be {}", setting.name(), setting.takes),
        None => message.to_owned(),
    };
    (path, cause)
}

/// The last part of `path` is no setting, and `choices` are those of its table.
fn unknown(mut path: Vec<String>, choices: &[&str]) -> (Vec<String>, String) {
    let name = path.pop().unwrap_or_default();
    let place = if path.is_empty() { String::new() } else { format!(" in [{}]", dotted(&path)) };
    let start = format!("there is no setting `{name:.32}`{place}");
    if let Some(close) = similar::get_close_matches(name.to_lowercase().as_str(), choices, 1, 0.75).first() {
        path.push((*close).to_owned());
        return (path, format!("{start}; did you mean `{close}`?"));
    }
    let is_in_a_value = Setting::at(&path).is_some_and(|setting| !setting.is_table);
    // The usual slip is to add a setting of the top level at the end of the file.
    let elsewhere = SETTINGS.iter().filter(|it| it.name() == name).max_by_key(|it| it.path == name && !it.is_table);
    if let Some(elsewhere) = elsewhere.filter(|_| !is_in_a_value) {
        let own: Vec<_> = elsewhere.parts().map(|part| part.replace('*', "NAME")).collect();
        let place = match own.split_last() {
            _ if elsewhere.is_table => format!("in a table of its own, [{}]", dotted(&own)),
            Some((_, table)) if !table.is_empty() => format!("under [{}]", dotted(table)),
            _ => "at the top of the file, above every table".to_owned(),
        };
        return (own, format!("{start}; it belongs {place}"));
    }
    (path, format!("{start}; there are: {}", choices.join(", ")))
}
