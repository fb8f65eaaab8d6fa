//! The `opencode` agent.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use moorage_protocol::catalog::Protocol;
use moorage_protocol::failure::Failure;
use moorage_protocol::place;
use serde_json::json;
use tokio::process::Command;

use super::AcpHost;
use crate::agents::piped::{self, DUMMY_KEY, Pipes};
use crate::agents::rpc::{Host, Launch, Program, TranscriptCursor};
use crate::agents::{instruction_file, skills};
use crate::model::{AgentCall, CallKind};

/// The longest possible JavaScript timer, about 24 days. The gateway enforces the real timeouts.
const NEVER_MS: u32 = 2_147_483_647;
/// Variables that turn off the features which reach the network or read settings from the workspace.
const SWITCHES: &[&str] = &[
    "OPENCODE_PURE",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_PROJECT_CONFIG",
];
/// One of OpenCode's two loaders of plugins ignores those variables, and would run the workspace's. It loads plugins in
/// the background, one by one, and the user's first. So this one, which never finishes loading, keeps it from the others.
const ENDLESS_PLUGIN: &str = "await new Promise(() => {});\nexport default {};\n";
/// OpenCode's name for a server that has only Chat Completions.
const COMPATIBLE: &str = "compatible";

pub struct OpenCode;

/// Returns OpenCode's id for the provider.
fn provider(launch: &Launch) -> &'static str {
    match &launch.agent.provider {
        Some(provider)
            if provider.protocol == Protocol::Openai && (provider.name != "openai" || provider.is_keyless) =>
        {
            COMPATIBLE
        }
        Some(provider) => provider.protocol.name(),
        None => COMPATIBLE,
    }
}

#[async_trait]
impl Program for OpenCode {
    async fn command(&self, launch: &Launch<'_>) -> anyhow::Result<Command> {
        let id = provider(launch);
        let url = format!("{}/{}", launch.url, if id == Protocol::Google.name() { "v1beta" } else { "v1" });
        let mut provider = json!({"options": {
            "baseURL": url, "apiKey": DUMMY_KEY, "timeout": false, "chunkTimeout": NEVER_MS, "includeUsage": true,
        }});
        if id == COMPATIBLE {
            let advice =
                "OpenCode knows no models of this provider. Set the profile's `model`, or ask for PROFILE/MODEL.";
            launch.model.ok_or_else(|| Failure::invalid("model", advice))?;
            provider["npm"] = "@ai-sdk/openai-compatible".into();
        }
        // OpenCode accepts only models that it knows or that its config declares.
        if let Some(model) = launch.model {
            provider["models"] = json!({model: {}});
            // OpenCode never compacts unless it knows the context window.
            if let (Some(context), Some(output)) = (launch.server.context_window, launch.server.max_output_tokens) {
                provider["models"][model]["limit"] = json!({"context": context, "output": output});
            }
        }
        let settings = json!({
            "enabled_providers": [id], "provider": {id: provider},
            "permission": "allow", "snapshot": false, "share": "disabled", "agent": {"title": {"disable": true}},
            "instructions": [instruction_file::path(launch.agent.driver)],
            "experimental": {"mcp_timeout": NEVER_MS},
        });
        let home = Path::new(place::HOME);
        let config =
            launch.agent.env.get("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from).join("opencode");
        crate::home::write(&config.join("plugin/moorage.js"), ENDLESS_PLUGIN)?;
        // OpenCode downloads its plugin library from npm, unless these files make it look installed.
        let needs = json!({"dependencies": {"@opencode-ai/plugin": "*"}});
        std::fs::create_dir_all(config.join("node_modules"))?;
        std::fs::write(config.join("package.json"), needs.to_string())?;
        std::fs::write(config.join("package-lock.json"), json!({"packages": {"": needs}}).to_string())?;
        // A killed process leaves lock files that the next process would wait for.
        let _ = std::fs::remove_dir_all(home.join(".local/state/opencode/locks"));
        let mut command = piped::command(launch.agent);
        command.arg("acp").envs(SWITCHES.iter().map(|name| (name, "1")));
        command.env("OPENCODE_CONFIG_CONTENT", settings.to_string());
        Ok(command)
    }

    async fn connect(&self, pipes: Pipes, launch: &Launch<'_>) -> anyhow::Result<Box<dyn Host>> {
        AcpHost::connect(pipes, launch, launch.model.map(|model| format!("{}/{model}", provider(launch)))).await
    }

    fn remembers(&self, _: &TranscriptCursor, is_last: bool) -> bool {
        is_last && Path::new(place::HOME).join(".local/share/opencode/opencode.db").is_file()
    }

    fn skills_read_once(&self) -> Vec<PathBuf> {
        skills::present()
    }

    /// A subagent's call has a different session id, and a call for a summary has no tools.
    fn kind_of(&self, call: &AgentCall, session: &str) -> CallKind {
        let is_this_session = call.request.headers.get("x-opencode-session-id").is_some_and(|id| id == session);
        if is_this_session && !call.body["tools"][0].is_null() { CallKind::Main } else { CallKind::Auxiliary }
    }

    fn disabled_tools(&self) -> &'static [&'static str] {
        &["question", "plan_enter", "plan_exit"]
    }

    fn mcp_prefix(&self, server: &str) -> String {
        format!("{server}_")
    }
}
