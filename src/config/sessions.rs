//! The settings of sessions' lives.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use axum::http::HeaderName;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Far enough to mean never, and near enough to add to any instant.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// How Open WebUI begins its requests for titles, tags, follow-ups, queries and completions, and that for an emoji.
/// The heading alone would also match prompts that people write, and "am image" is its own spelling.
/// Then how LibreChat begins its request for a title as text, and as structured output.
const TITLE_PROMPTS: [&str; 12] = [
    "### Task:\nGenerate a title",
    "### Task:\nGenerate a concise title",
    "### Task:\nGenerate a concise, 3-5 word title",
    "### Task:\nGenerate 1-3 broad tags",
    "### Task:\nGenerate a detailed prompt for am image",
    "### Task:\nPredict 3-5 useful messages",
    "### Task:\nSuggest 3-5 relevant follow-up",
    "### Task:\nAnalyze the chat history to determine",
    "### Task:\nYou are an autocompletion system",
    "Your task is to reflect the speaker's likely facial expression",
    "Provide a concise, 5-word-or-less title for the conversation",
    "Analyze this conversation and provide:\n1. The detected language",
];

/// `[sessions]`
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sessions {
    /// None leaves it to the memory that there is for sandboxes.
    pub max_running: Option<NonZeroU16>,
    /// How long a request waits while all live sessions are busy.
    #[serde(deserialize_with = "time")]
    pub queue_timeout: Duration,
    /// How many of one coordinator's delegates may work at once.
    pub max_delegates: NonZeroU16,
    /// How many levels of delegates there may be below a session.
    pub max_delegate_depth: u8,
    #[serde(deserialize_with = "time")]
    pub freeze_after: Duration,
    #[serde(deserialize_with = "time")]
    pub idle: Duration,
    #[serde(deserialize_with = "time")]
    pub stale: Duration,
    #[serde(deserialize_with = "time_or_never")]
    pub retain: Option<Duration>,
    /// The same for a session all of whose requests have said `store: false`.
    #[serde(deserialize_with = "time_or_never")]
    pub retain_unstored: Option<Duration>,
    #[serde(deserialize_with = "positive_time")]
    pub turn_timeout: Duration,
    /// How long a turn waits for a provider that is overloaded, rate-limited or down.
    #[serde(deserialize_with = "time")]
    pub provider_patience: Duration,
    #[serde(deserialize_with = "time")]
    pub disconnect_grace: Duration,
    #[serde(deserialize_with = "time")]
    pub shutdown_grace: Duration,
    #[serde(deserialize_with = "positive_time")]
    pub heartbeat: Duration,
    #[serde(deserialize_with = "header_names")]
    pub scope_headers: Vec<String>,
    pub one_shot_prefixes: Vec<String>,
    pub workspace_roots: Vec<PathBuf>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            max_running: None,
            queue_timeout: Duration::from_mins(1),
            max_delegates: NonZeroU16::MIN.saturating_add(5),
            max_delegate_depth: 2,
            freeze_after: Duration::from_mins(15),
            idle: Duration::from_hours(8),
            stale: Duration::from_mins(5),
            retain: None,
            retain_unstored: Some(Duration::from_hours(24)),
            turn_timeout: Duration::from_hours(1),
            provider_patience: Duration::from_mins(10),
            disconnect_grace: Duration::from_secs(2),
            shutdown_grace: Duration::from_secs(30),
            heartbeat: Duration::from_secs(10),
            scope_headers: vec!["X-OpenWebUI-Chat-Id".into(), "X-OpenWebUI-User-Id".into()],
            one_shot_prefixes: TITLE_PROMPTS.map(str::to_owned).into(),
            workspace_roots: Vec::new(),
        }
    }
}

pub(super) fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    Ok(time_or_never(deserializer)?.unwrap_or(LONGEST))
}

pub(super) fn positive_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    Some(time(deserializer)?).filter(|time| !time.is_zero()).ok_or_else(|| Error::custom("this time cannot be 0"))
}

fn time_or_never<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    const FORM: &str = "write a time such as \"90s\", \"15m\", \"7d\" or \"never\"";
    let text = String::deserialize(deserializer).map_err(|_| Error::custom(format!("a time needs a unit; {FORM}")))?;
    match text.trim() {
        never if never.eq_ignore_ascii_case("never") => Ok(None),
        negative if negative.starts_with('-') => Err(Error::custom(format!("a time cannot be negative: {negative}"))),
        time => match humantime::parse_duration(time) {
            Ok(time) => Ok(Some(time.min(LONGEST))),
            Err(_) => Err(Error::custom(format!("{time:?} is not a time; {FORM}"))),
        },
    }
}

fn header_names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(deserializer)?;
    match names.iter().find(|name| HeaderName::try_from(*name).is_err()) {
        Some(bad) => Err(Error::custom(format!("{bad:?} is not the name of a header"))),
        None => Ok(names),
    }
}
