//! What a pod's status means for its session.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use moorage_protocol::exit::Exit;

use crate::sandbox::last_lines;

/// Reasons to wait that do not pass by themselves, or not soon.
const HOPELESS: &[(&str, &str)] = &[
    ("ErrImageNeverPull", "cannot pull"),
    ("InvalidImageName", "cannot pull"),
    ("CreateContainerConfigError", "cannot run"),
    ("CreateContainerError", "cannot run"),
];
/// The kubelet tries such a pull again. It also gives these reasons for its own rate limit, and for a registry that is down.
const PULL_FAILED: &[&str] = &["ErrImagePull", "ImagePullBackOff"];
/// The words of containerd and CRI-O for a registry that has no such image, or refuses the credentials.
const PULL_REFUSED: &[&str] =
    &[": not found", "manifest unknown", "name unknown", "access denied", "unauthorized", "403 forbidden"];

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// With what it waits for.
    Pending(String),
    Running,
    Ended(Exit),
}

pub fn of(pod: &Pod) -> Phase {
    let none = PodStatus::default();
    let status = pod.status.as_ref().unwrap_or(&none);
    let words = |text: &Option<String>| last_lines(text.as_deref().unwrap_or_default().as_bytes());
    let ended = |reason: String| Phase::Ended(Exit::because(&reason));
    let condition = |kind: &str, holds: &str| {
        status.conditions.iter().flatten().find(|condition| condition.type_ == kind && condition.status == holds)
    };

    if status.reason.as_deref() == Some("Evicted") {
        return ended(format!("its pod was evicted: {}", words(&status.message)));
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return match condition("DisruptionTarget", "True") {
            Some(disruption) => ended(format!("its pod was evicted: {}", words(&disruption.message))),
            None => ended("its pod was deleted".into()),
        };
    }
    let first = status.init_container_statuses.iter().flatten().filter_map(end_of).find(|exit| exit.code != Some(0));
    if let Some(exit) = first.or_else(|| status.container_statuses.iter().flatten().find_map(end_of)) {
        return Phase::Ended(exit);
    }
    match status.phase.as_deref() {
        Some("Running") => Phase::Running,
        Some("Failed" | "Succeeded") => {
            ended(format!("its pod ended: {} {}", words(&status.reason), words(&status.message)))
        }
        _ => Phase::Pending(match condition("PodScheduled", "False") {
            Some(unplaced) => format!("it is unschedulable: {}", words(&unplaced.message)),
            None => {
                let mut all = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
                all.find_map(failed_pull).unwrap_or_else(|| {
                    "its volume or its images are not ready; `kubectl describe pod` on the next one says why".into()
                })
            }
        }),
    }
}

fn failed_pull(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let why = last_lines(waiting.message.as_deref().unwrap_or_default().as_bytes());
    PULL_FAILED
        .contains(&waiting.reason.as_deref()?)
        .then(|| format!("it cannot pull the image {}: {why}", container.image))
}

fn end_of(container: &ContainerStatus) -> Option<Exit> {
    let state = container.state.as_ref()?;
    if let Some(end) = &state.terminated {
        let log = end.message.as_deref().unwrap_or_default();
        let mut exit = crate::sandbox::handle::exit_from_status(end.exit_code, log.as_bytes());
        if end.reason.as_deref() == Some("OOMKilled") && end.exit_code != 0 {
            exit.reason = "out of memory".into();
        }
        return Some(exit);
    }
    let waiting = state.waiting.as_ref()?;
    let (reason, message) = (waiting.reason.as_deref()?, waiting.message.as_deref().unwrap_or_default());
    let is_refused = || PULL_REFUSED.iter().any(|words| message.to_lowercase().contains(words));
    let what = match HOPELESS.iter().find(|(hopeless, _)| *hopeless == reason) {
        Some((_, what)) => *what,
        None if PULL_FAILED.contains(&reason) && is_refused() => "cannot pull",
        None => return None,
    };
    Some(Exit::because(format!("its pod {what} the image {}: {}", container.image, last_lines(message.as_bytes()))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_pull_that_the_registry_has_refused_ends_a_pod() {
        for (reason, message, has_ended) in [
            ("ErrImagePull", "pull QPS exceeded", false),
            ("ErrImagePull", "unexpected status from HEAD request: 429 Too Many Requests", false),
            ("ImagePullBackOff", r#"Back-off pulling image "a:1""#, false),
            ("ErrImagePull", r#"failed to resolve reference "a:1": a:1: not found"#, true),
            ("ImagePullBackOff", "ErrImagePull: unexpected status from HEAD request: 401 Unauthorized", true),
        ] {
            let container = json!({"image": "a:1", "state": {"waiting": {"reason": reason, "message": message}}});
            let pod = json!({"status": {"phase": "Pending", "initContainerStatuses": [container]}});
            let phase = of(&serde_json::from_value(pod).unwrap());
            assert_eq!(matches!(phase, Phase::Ended(_)), has_ended, "{phase:?}");
            assert!(format!("{phase:?}").contains("cannot pull the image a:1"), "{phase:?}");
        }
    }
}
