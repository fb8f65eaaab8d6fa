//! Short cuts to the session routes.

use serde_json::{Value, json};

use super::{Client, Frame, eventually};

impl Client {
    pub async fn session(&self, id: &str) -> Value {
        self.get(&format!("/sessions/{id}")).await.ok().json
    }

    /// All the sessions that this key sees.
    pub async fn sessions(&self) -> Vec<Value> {
        let mut all: Vec<Value> = Vec::new();
        loop {
            let after = all.last().map(|last| format!("?after={}", last["id"].as_str().unwrap()));
            let page = self.get(&format!("/sessions{}", after.unwrap_or_default())).await;
            all.extend(page.data());
            if page["has_more"] != true {
                return all;
            }
        }
    }

    /// The first page of a session's turns.
    pub async fn turns(&self, id: &str) -> Vec<Value> {
        self.get(&format!("/sessions/{id}/turns")).await.data()
    }

    /// Posts to `stop`, `interrupt` or `fork`.
    pub async fn act(&self, id: &str, action: &str) -> Value {
        self.post(&format!("/sessions/{id}/{action}"), json!({})).await.ok().json
    }

    /// Runs a line of `sh` in the session, and gives `exit_code`, `stdout` and `stderr`.
    pub async fn exec(&self, id: &str, line: &str) -> Value {
        self.post(&format!("/sessions/{id}/exec"), json!({"command": ["sh", "-c", line]})).await.ok().json
    }

    pub async fn wait_for_state(&self, id: &str, state: &str) -> Value {
        let probe = async || Some(self.session(id).await).filter(|session| session["state"] == state);
        eventually(&format!("session {id} to be {state}"), probe).await
    }

    /// The session's first event, past or future, that `wanted` accepts.
    pub async fn wait_for_event(&self, id: &str, wanted: impl Fn(&Frame) -> bool) -> Frame {
        self.get(&format!("/sessions/{id}/events")).header("last-event-id", "0").stream().await.until(wanted).await
    }
}
