//! One key's rights and its running counts.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::money::Usd;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::quota::Quota;
use crate::config::Config;
use crate::day::Day;
use crate::id::KeyId;
use crate::store::{KeyBudget, KeyLimits, KeyUsage};

const MINUTE: Duration = Duration::from_mins(1);

/// The holder of an API key.
#[derive(Clone, Debug)]
pub struct Caller {
    key: Arc<Key>,
    /// Cancelled when the secret by which it came is replaced.
    rotation: CancellationToken,
}

#[derive(Debug)]
struct Key {
    id: KeyId,
    name: String,
    limits: Mutex<Arc<KeyLimits>>,
    revoked: CancellationToken,
    /// When the requests of the last minute came, if there is a limit on them.
    requests: Mutex<VecDeque<Instant>>,
    quota: Mutex<Quota>,
}

impl Caller {
    pub(crate) fn new(id: KeyId, name: String, limits: KeyLimits) -> Self {
        let (limits, requests, quota) = (Mutex::new(Arc::new(limits)), Mutex::default(), Mutex::default());
        let key = Arc::new(Key { id, name, limits, revoked: CancellationToken::new(), requests, quota });
        Self { key, rotation: CancellationToken::new() }
    }

    /// Ends the present secret, and returns the holder of the next one.
    pub(super) fn rotate(&self) -> Self {
        self.rotation.cancel();
        Self { key: self.key.clone(), rotation: CancellationToken::new() }
    }

    pub fn rotation(&self) -> CancellationToken {
        self.rotation.clone()
    }

    pub(super) fn raise_usage_to(&self, today: Day, stored: KeyUsage) {
        self.key.quota.lock().raise_to(today, stored);
    }

    pub fn id(&self) -> &KeyId {
        &self.key.id
    }

    pub fn name(&self) -> &str {
        &self.key.name
    }

    /// As they are now.
    pub fn limits(&self) -> Arc<KeyLimits> {
        self.key.limits.lock().clone()
    }

    pub fn is_admin(&self) -> bool {
        self.key.id.is_admin()
    }

    pub fn is_revoked(&self) -> bool {
        self.key.revoked.is_cancelled()
    }

    /// Ends when the key is revoked.
    pub fn revoked(&self) -> impl Future<Output = ()> + Send + use<> {
        self.key.revoked.clone().cancelled_owned()
    }

    pub(super) fn revoke(&self) {
        self.key.revoked.cancel();
    }

    /// Whether it may see what `owner` owns.
    pub fn sees(&self, owner: &KeyId) -> bool {
        self.is_admin() || self.id() == owner
    }

    pub fn check_admin(&self) -> Result<(), Failure> {
        self.is_admin().then_some(()).ok_or_else(|| Failure::new(Code::PermissionDenied, "This needs the admin key."))
    }

    pub fn check_profile(&self, profile: &str) -> Result<(), Failure> {
        match &self.limits().profiles {
            Some(allowed) if !allowed.iter().any(|name| name == profile) => {
                let message = format!("This key may not use `{profile}`. It may use: {}.", allowed.join(", "));
                Err(Failure::new(Code::PermissionDenied, message).at("model"))
            }
            _ => Ok(()),
        }
    }

    /// The profile that it gets if it names none: the gateway's default, or else the first that it may use.
    pub fn default_profile(&self, config: &Config) -> String {
        let limits = self.limits();
        let own = limits.profiles.as_ref().filter(|allowed| !allowed.contains(&config.default_profile));
        own.and_then(|allowed| allowed.first()).unwrap_or(&config.default_profile).clone()
    }

    /// Its profile, if it may use only one.
    pub fn only_profile(&self) -> Option<String> {
        match self.limits().profiles.as_deref() {
            Some([only]) => Some(only.clone()),
            _ => None,
        }
    }

    /// Whether it is still granted a workspace that it has named before. The path has no links in it.
    pub fn check_workspace(&self, path: &Path) -> Result<(), Failure> {
        let covers = |root: &String| path.starts_with(Path::new(root).canonicalize().unwrap_or_else(|_| root.into()));
        if self.is_admin() || self.limits().workspace_roots.iter().flatten().any(covers) {
            return Ok(());
        }
        let message = "This session's workspace is no longer within the `workspace_roots` of its key.";
        Err(Failure::new(Code::PermissionDenied, message))
    }

    /// The directories below which it may name a workspace, given the gateway's.
    pub fn workspace_roots(&self, all: &[PathBuf]) -> Vec<PathBuf> {
        if self.is_admin() {
            return all.to_vec();
        }
        let limits = self.limits();
        let granted = limits.workspace_roots.iter().flatten().map(PathBuf::from);
        granted.filter(|root| all.iter().any(|outer| root.starts_with(outer))).collect()
    }

    pub fn has_remote(&self, name: &str) -> bool {
        self.is_admin() || self.limits().remotes.iter().flatten().any(|granted| granted == name)
    }

    /// Counts a request if this gateway has had fewer in the last minute. If not, it returns how long the key must wait.
    pub(super) fn count_request(&self, per_minute: u32) -> Option<Duration> {
        let mut times = self.key.requests.lock();
        while times.pop_front_if(|time| time.elapsed() >= MINUTE).is_some() {}
        // The limit may have been lowered, so there can be more than it allows.
        if let Some(oldest) = times.len().checked_sub(per_minute as usize).and_then(|surplus| times.get(surplus)) {
            return Some(MINUTE.saturating_sub(oldest.elapsed()));
        }
        times.push_back(Instant::now());
        None
    }

    pub fn budget(&self) -> KeyBudget {
        self.key.quota.lock().budget
    }

    pub(super) fn set(&self, limits: KeyLimits, budget: KeyBudget) {
        *self.key.limits.lock() = Arc::new(limits);
        self.key.quota.lock().budget = budget;
    }

    /// Counts a model call against `tokens_per_day` and the budget.
    pub(crate) fn count_call(&self, today: Day, tokens: u64, cost: Usd) {
        self.key.quota.lock().add(today, tokens, cost);
    }

    /// Whether a model may be called for this key, by the counts in memory.
    pub(crate) fn check_tokens(&self) -> Result<(), Failure> {
        if self.is_revoked() {
            return Err(Failure::new(Code::PermissionDenied, "The key that owns this session has been revoked."));
        }
        let tokens_per_day = self.limits().tokens_per_day;
        self.key.quota.lock().check(Day::today(), tokens_per_day)
    }
}
