//! The tools, variables and settings with which the CLI is started. The benchmarks give their baseline the same.

use serde_json::{Value, json};

/// These tools are disabled because they wait for a person, wake the agent between turns, or move its transcript.
pub const DISABLED_TOOLS: &str =
    "AskUserQuestion,EnterPlanMode,ExitPlanMode,EnterWorktree,ExitWorktree,Monitor,ScheduleWakeup,Workflow";
/// The CLI's own mods that only decorate its screen.
const COSMETIC_PLUGINS: &[&str] =
    &["diff", "example-prompts", "promos", "terminal-progress", "tips", "title-mark", "verbs"];
/// The longest possible JavaScript timer, about 24 days.
const NEVER_MS: &str = "2147483647";

pub const VARIABLES: &[(&str, &str)] = &[
    ("TERM", "xterm-256color"),
    ("IS_SANDBOX", "1"),
    ("DISABLE_AUTOUPDATER", "1"),
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ("CLAUDE_CODE_DISABLE_TERMINAL_TITLE", "1"),
    ("CLAUDE_CODE_DISABLE_FEEDBACK_SURVEY", "1"),
    ("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION", "0"),
    ("CLAUDE_CODE_ENABLE_AWAY_SUMMARY", "0"),
    ("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1"),
    // Its sessions would run without the mod.
    ("CLAUDE_CODE_DISABLE_AGENT_VIEW", "1"),
    ("CLAUDE_CODE_DISABLE_CRON", "1"),
    ("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1"),
    ("DISABLE_INSTALLATION_CHECKS", "1"),
    // File checkpoints are used only by the CLI's own /rewind.
    ("CLAUDE_CODE_DISABLE_FILE_CHECKPOINTING", "1"),
    // Running the mod on its own thread would slow down start-up and every hook call.
    ("CLAUDE_CODE_HOOKS_SAME_THREAD", "1"),
    ("CLAUDE_CODE_PLUGIN_DIR_WATCH", "0"),
    // The workspace's settings are ignored, because they could disable the mod. That also hides the workspace's
    // CLAUDE.md, which this variable restores.
    ("CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD", "1"),
    // This adds a header to each model call that says whether it belongs to the main conversation.
    ("CLAUDE_CODE_GATEWAY_HINT_HEADERS", "1"),
    // The runner retries calls and the gateway enforces timeouts, so the CLI's own are disabled. A call must be able to
    // wait for as long as the gateway is down.
    ("CLAUDE_CODE_MAX_RETRIES", "1"),
    ("CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK", "1"),
    ("API_TIMEOUT_MS", NEVER_MS),
    ("CLAUDE_ENABLE_STREAM_WATCHDOG", "0"),
    ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", NEVER_MS),
    ("CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", NEVER_MS),
    // The gateway's `turn_timeout` is the only limit on a call of an MCP server.
    ("ENABLE_TOOL_SEARCH", "false"),
    ("MCP_TOOL_TIMEOUT", NEVER_MS),
    ("CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS", "0"),
    ("CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT", "0"),
];

pub fn settings() -> Value {
    let disabled = COSMETIC_PLUGINS.iter().map(|name| (format!("cc-plugin-{name}@builtin"), false));
    json!({
        "skipDangerousModePermissionPrompt": true,
        "disableAllHooks": false,
        "disableDeepLinkRegistration": "disable",
        "spinnerTipsEnabled": false,
        // The warm-up turn would leave this line on the screen.
        "showTurnDuration": false,
        "prefersReducedMotion": true,
        "enabledPlugins": Value::from_iter(disabled),
    })
}
