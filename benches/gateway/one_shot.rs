//! The baselines of Codex, Gemini CLI and OpenCode: one whole run for one prompt, with no sandbox and no gateway.
//!
//! Each has the switches with which the runner shortens its start, and keeps its home from one run to the next.

use std::fs;
use std::process::Stdio;

use serde_json::json;
use tempfile::TempDir;
use tokio::process::Command;

use crate::subject::installed;
use crate::support::{PROVIDER_KEY, within};

pub struct OneShot {
    command: Command,
    _home: TempDir,
}

impl OneShot {
    /// `front` serves OpenAI's and Google's APIs, and `model` Anthropic's.
    pub fn new(agent: &str, front: &str, model: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let write = |path: &str, content: String| {
            fs::create_dir_all(home.path().join(path).parent().unwrap()).unwrap();
            fs::write(home.path().join(path), content).unwrap();
        };
        let (files, workspace) = (installed(agent), home.path().join("workspace"));
        fs::create_dir(&workspace).unwrap();
        let mut command =
            Command::new(files.join(if agent == "gemini" { "gemini".into() } else { format!("bin/{agent}") }));
        command.env_clear().env("HOME", home.path()).env("PATH", "/usr/bin:/bin").current_dir(workspace);
        match agent {
            "codex" => {
                let settings = format!(
                    "model_provider = 'own'\napproval_policy = 'never'\nsandbox_mode = 'danger-full-access'\n\
                     check_for_update_on_startup = false\nanalytics.enabled = false\nskills.bundled.enabled = false\n\
                     web_search = 'disabled'\n\
                     features = {{apps = false, plugins = false, shell_snapshot = false, memories = false, multi_agent = false, \
                     model_catalog_lookup = false, enable_request_compression = false}}\n\
                     model_providers.own = {{name = 'own', base_url = '{front}/v1', env_key = 'KEY'}}\n"
                );
                write(".codex/config.toml", settings);
                command.args(["exec", "--skip-git-repo-check", "--model=gpt-5.5"]).env("KEY", PROVIDER_KEY);
            }
            "gemini" => {
                let settings = json!({
                    "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": false}},
                    "privacy": {"usageStatisticsEnabled": false},
                    "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
                    "model": {"disableLoopDetection": true, "skipNextSpeakerCheck": true},
                });
                write(".gemini/settings.json", settings.to_string());
                command.args(["--yolo", "--model=pro", "--prompt"]).env("GEMINI_CLI_NO_RELAUNCH", "true");
                command.env("GEMINI_API_KEY", PROVIDER_KEY).env("GOOGLE_GEMINI_BASE_URL", front);
            }
            _ => {
                let needs = json!({"dependencies": {"@opencode-ai/plugin": "*"}});
                write(".config/opencode/package.json", needs.to_string());
                write(".config/opencode/package-lock.json", json!({"packages": {"": needs}}).to_string());
                fs::create_dir(home.path().join(".config/opencode/node_modules")).unwrap();
                let settings = json!({
                    "enabled_providers": ["anthropic"], "snapshot": false, "agent": {"title": {"disable": true}},
                    "provider": {"anthropic": {"options": {"baseURL": format!("{model}/v1"), "apiKey": PROVIDER_KEY}}},
                });
                let switches = ["PURE", "DISABLE_AUTOUPDATE", "DISABLE_DEFAULT_PLUGINS", "DISABLE_MODELS_FETCH"];
                command.envs(switches.map(|name| (format!("OPENCODE_{name}"), "1")));
                command.arg("run").env("OPENCODE_CONFIG_CONTENT", settings.to_string());
            }
        }
        command.arg("hello").stdin(Stdio::null()).kill_on_drop(true);
        Self { command, _home: home }
    }

    pub async fn run(&mut self) {
        let output = within("a one-shot run", self.command.output()).await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("You said"), "{output:?}");
    }
}
