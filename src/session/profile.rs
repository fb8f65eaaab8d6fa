//! What a session runs with: its profile, and the settings that follow from that.

use std::sync::Arc;

use crate::config::{Config, Profile};
use crate::failure::{Code, Failure};
use crate::store::SessionRecord;
use crate::turn::Settings;

pub fn of(config: &Config, session: &SessionRecord) -> Result<Arc<Profile>, Failure> {
    let name = &session.profile;
    config.profiles.get(name).cloned().ok_or_else(|| {
        Failure::new(Code::ModelNotFound, format!("This session's profile `{name}` is no longer in the config file."))
    })
}

/// A client's settings, with the model and the system text that the session adds.
pub fn settings(session: &SessionRecord, profile: &Profile, model: Option<&String>, asked: &Settings) -> Settings {
    let issue = session.issue.as_ref().map(|issue| format!("You are working on this issue: {issue}"));
    let system = [&profile.prompt, issue.as_deref().unwrap_or_default(), &asked.system];
    Settings {
        system: system.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n"),
        model: model.or(session.pinned_model.as_ref()).or(profile.model.as_ref()).cloned(),
        ..asked.clone()
    }
}
