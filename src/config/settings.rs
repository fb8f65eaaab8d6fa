//! What each setting takes, in words, with a right example. Errors in the config file are explained from this list.

use Secrecy::{Plain, Secret, Url};

/// Whether an error may show the value that was written.
#[derive(Clone, Copy, PartialEq)]
pub enum Secrecy {
    Plain,
    /// Only without a user or a query, either of which may hold a key.
    Url,
    Secret,
}

pub struct Setting {
    /// `*` stands for a name that the user chooses.
    pub path: &'static str,
    /// It completes "must be".
    pub takes: &'static str,
    /// A value, or the lines of a table.
    example: &'static str,
    pub is_table: bool,
    pub secrecy: Secrecy,
}

const fn value(path: &'static str, takes: &'static str, example: &'static str, secrecy: Secrecy) -> Setting {
    Setting { path, takes, example, is_table: false, secrecy }
}

const fn table(path: &'static str, example: &'static str) -> Setting {
    Setting { path, takes: "a table", example, is_table: true, secrecy: Secret }
}

const TEXT: &str = "text in quotes";
const NAME: &str = "a name in quotes";
const PATH: &str = "a path in quotes";
const URL: &str = "a URL in quotes";
const TIME: &str = "a time with a unit, in quotes";
const SIZE: &str = "a size with a unit, in quotes";
const FLAG: &str = "true or false, without quotes";
const BYTE: &str = "a whole number from 0 to 255, without quotes";
const COUNT: &str = "a whole number from 1 to 65535, without quotes";
const POSITIVE: &str = "a whole number above 0, without quotes";
const NAMES: &str = "a list of names, each in quotes";
const TEXTS: &str = "a list of texts, each in quotes";
const PAIRS: &str = "a table whose values are all in quotes";
const NETWORK: &str = r#""none", "audit" or a list of hosts"#;
const SERVERS: &str = "a table of servers, each a list of words or a table with a `command` or a `url`";
const A_SERVER: &str = r#"{ files = ["mcp-server-filesystem", "/workspace"] }"#;

#[rustfmt::skip]
pub const SETTINGS: &[Setting] = &[
    value("listen", "an address with a port, in quotes", r#""127.0.0.1:8420""#, Plain),
    value("public_url", URL, r#""https://agents.example.com""#, Url),
    value("cors_origins", "a list of origins, each in quotes", r#"["https://app.example.com"]"#, Url),
    value("default_profile", NAME, r#""claude-code""#, Plain),
    value("database", URL, r#""postgres://moorage@db.example.com/moorage""#, Secret),

    table("sessions", "max_running = 8"),
    value("sessions.max_running", COUNT, "8", Plain),
    value("sessions.max_delegates", COUNT, "6", Plain),
    value("sessions.max_delegate_depth", BYTE, "2", Plain),
    value("sessions.queue_timeout", TIME, r#""1m""#, Plain),
    value("sessions.freeze_after", TIME, r#""15m""#, Plain),
    value("sessions.idle", TIME, r#""15m""#, Plain),
    value("sessions.stale", TIME, r#""5m""#, Plain),
    value("sessions.retain", TIME, r#""30d""#, Plain),
    value("sessions.retain_unstored", TIME, r#""24h""#, Plain),
    value("sessions.turn_timeout", TIME, r#""1h""#, Plain),
    value("sessions.provider_patience", TIME, r#""10m""#, Plain),
    value("sessions.disconnect_grace", TIME, r#""2s""#, Plain),
    value("sessions.shutdown_grace", TIME, r#""30s""#, Plain),
    value("sessions.heartbeat", TIME, r#""10s""#, Plain),
    value("sessions.scope_headers", NAMES, r#"["X-User-Id"]"#, Plain),
    value("sessions.one_shot_prefixes", TEXTS, r#"["Write a title for this conversation"]"#, Plain),
    value("sessions.workspace_roots", "a list of paths, each in quotes", r#"["~/src"]"#, Plain),

    table("sandbox", r#"backend = "docker""#),
    value("sandbox.backend", r#""auto", "docker", "podman", "bubblewrap" or "kubernetes""#, r#""docker""#, Plain),
    value("sandbox.socket", PATH, r#""/run/podman/podman.sock""#, Plain),
    value("sandbox.default_image", "the name of an [images.NAME], in quotes", r#""rust""#, Plain),
    value("sandbox.base_image", NAME, r#""debian:bookworm-slim""#, Plain),
    value("sandbox.data_volume", NAME, r#""moorage-data""#, Plain),
    table("sandbox.kubernetes", r#"namespace = "moorage-sessions""#),
    value("sandbox.kubernetes.namespace", NAME, r#""moorage-sessions""#, Plain),
    value("sandbox.kubernetes.runner_image", NAME, r#""registry.example.com/moorage:latest""#, Plain),
    value("sandbox.kubernetes.storage_class", NAME, r#""standard""#, Plain),
    value("sandbox.kubernetes.storage", SIZE, r#""10Gi""#, Plain),
    value("sandbox.kubernetes.node_selector", PAIRS, r#"{ pool = "agents" }"#, Plain),
    value("sandbox.kubernetes.tolerations", "a list of tables, as in a pod", r#"[{ key = "agents", operator = "Exists" }]"#, Plain),
    value("sandbox.kubernetes.runtime_class", NAME, r#""gvisor""#, Plain),
    value("sandbox.kubernetes.pull_secrets", NAMES, r#"["registry"]"#, Plain),
    value("sandbox.kubernetes.start_timeout", TIME, r#""5m""#, Plain),
    value("sandbox.kubernetes.allow_open_network", FLAG, "false", Plain),
    value("sandbox.kubernetes.gateway_address", "an IP address in quotes", r#""10.0.0.5""#, Plain),

    value("storage", URL, r#""s3://my-bucket/moorage""#, Url),
    table("s3", r#"region = "eu-west-1""#),
    value("s3.endpoint", URL, r#""https://s3.example.com""#, Url),
    value("s3.region", NAME, r#""eu-west-1""#, Plain),
    value("s3.access_key_id", TEXT, r#""${MY_KEY_ID}""#, Secret),
    value("s3.secret_access_key", TEXT, r#""${MY_SECRET_KEY}""#, Secret),

    table("replica", r#"listen = "0.0.0.0:8421""#),
    value("replica.listen", "an IP address with a port, in quotes", r#""0.0.0.0:8421""#, Plain),
    value("replica.address", "a host with a port, in quotes", r#""10.0.0.5:8421""#, Plain),

    table("webhooks", r#"network = ["hooks.example.com"]"#),
    value("webhooks.network", NETWORK, r#"["hooks.example.com"]"#, Plain),

    table("providers.*", "protocol = \"openai\"\nbase_url = \"http://localhost:11434/v1\""),
    value("providers.*.protocol", r#""anthropic", "openai" or "google""#, r#""openai""#, Plain),
    value("providers.*.base_url", URL, r#""https://llm.example.com/v1""#, Url),
    value("providers.*.api_key", TEXT, r#""${MY_API_KEY}""#, Secret),
    value("providers.*.bearer_token", TEXT, r#""${MY_TOKEN}""#, Secret),
    value("providers.*.headers", PAIRS, r#"{ X-Team = "platform" }"#, Secret),
    value("providers.*.context_window", POSITIVE, "131072", Plain),
    value("providers.*.max_output_tokens", POSITIVE, "8192", Plain),
    value("providers.*.small_model", NAME, r#""qwen3:4b""#, Plain),
    value("providers.*.idle_timeout", TIME, r#""5m""#, Plain),
    value("providers.*.prices", "a table of models, each with numbers of dollars for a million tokens", r#"{ "my-model" = { input = 0.5, output = 2 } }"#, Plain),

    table("remotes.*", "url = \"https://github.com/acme\"\ntoken = \"${GITHUB_TOKEN}\""),
    value("remotes.*.url", URL, r#""https://github.com/acme""#, Url),
    value("remotes.*.token", TEXT, r#""${GITHUB_TOKEN}""#, Secret),
    value("remotes.*.username", NAME, r#""oauth2""#, Plain),

    table("secrets.*", "value = \"${GITHUB_TOKEN}\"\nhosts = [\"api.github.com\"]"),
    value("secrets.*.value", TEXT, r#""${GITHUB_TOKEN}""#, Secret),
    value("secrets.*.hosts", "a list of hosts, each in quotes", r#"["api.github.com"]"#, Plain),

    table("agents.*", "protocol = \"acp\"\ncommand = [\"my-agent\", \"--acp\"]"),
    value("agents.*.path", PATH, r#""~/bin/agent""#, Plain),
    value("agents.*.version", "a version in quotes", r#""2.1.0""#, Plain),
    value("agents.*.protocol", r#""acp""#, r#""acp""#, Plain),
    value("agents.*.command", "a list of words, each in quotes", r#"["my-agent", "--acp"]"#, Secret),
    value("agents.*.provider", NAME, r#""anthropic""#, Plain),

    table("images.*", r#"name = "rust:1""#),
    value("images.*.name", NAME, r#""rust:1""#, Plain),
    value("images.*.dockerfile", PATH, r#""images/Dockerfile""#, Plain),
    value("images.*.context", PATH, r#""images""#, Plain),
    value("images.*.build_args", PAIRS, r#"{ VERSION = "22" }"#, Secret),
    value("images.*.mcp", SERVERS, A_SERVER, Secret),

    table("profiles.*", "agent = \"claude-code\"\nmodel = \"sonnet\""),
    value("profiles.*.agent", NAME, r#""claude-code""#, Plain),
    value("profiles.*.provider", NAME, r#""anthropic""#, Plain),
    value("profiles.*.provider_tools", FLAG, "true", Plain),
    value("profiles.*.model", NAME, r#""sonnet""#, Plain),
    value("profiles.*.prompt", TEXT, r#""Keep the build green.""#, Secret),
    value("profiles.*.instructions", PATH, r#""~/agents/AGENTS.md""#, Plain),
    value("profiles.*.skills", PATH, r#""~/agents/skills""#, Plain),
    value("profiles.*.allow_tools", NAMES, r#"["Bash"]"#, Plain),
    value("profiles.*.deny_tools", NAMES, r#"["Bash"]"#, Plain),
    value("profiles.*.approvals", r#""none" or "ask""#, r#""ask""#, Plain),
    value("profiles.*.approval_timeout", TIME, r#""10m""#, Plain),
    value("profiles.*.transport", r#""pty" or "pipes""#, r#""pty""#, Plain),
    value("profiles.*.warm", BYTE, "1", Plain),
    value("profiles.*.max_warm", BYTE, "4", Plain),
    value("profiles.*.image", "the name of an [images.NAME], in quotes", r#""rust""#, Plain),
    value("profiles.*.workspace", PATH, r#""~/src/app""#, Plain),
    value("profiles.*.read_only_workspace", FLAG, "true", Plain),
    value("profiles.*.repos", "a list of tables, each with a `url` in quotes", r#"[{ url = "https://github.com/acme/app", ref = "main" }]"#, Url),
    value("profiles.*.author", "a name and an address, in quotes", r#""Ada Lovelace <ada@example.com>""#, Plain),
    value("profiles.*.setup", "a list of commands, each in quotes", r#"["npm ci"]"#, Secret),
    value("profiles.*.setup_network", NETWORK, r#"["@npm"]"#, Plain),
    value("profiles.*.mounts", "a list of tables, each with the paths `source` and `target`, and perhaps `writable = true`", r#"[{ source = "~/docs", target = "/docs" }]"#, Plain),
    value("profiles.*.env", PAIRS, r#"{ CI = "1" }"#, Secret),
    value("profiles.*.secrets", NAMES, r#"["GITHUB_TOKEN"]"#, Secret),
    value("profiles.*.memory", SIZE, r#""2GiB""#, Plain),
    value("profiles.*.cpus", "a number, without quotes", "1.5", Plain),
    value("profiles.*.pids", "a whole number from 1 to 4294967295, without quotes", "512", Plain),
    value("profiles.*.disk", SIZE, r#""10GiB""#, Plain),
    value("profiles.*.mcp", SERVERS, A_SERVER, Secret),
    value("profiles.*.network", NETWORK, r#"["example.com", "*.example.com"]"#, Plain),
    value("profiles.*.delegates", NAMES, r#"["coder", "reviewer"]"#, Plain),
    value("profiles.*.names", NAMES, r#"["ada", "bo"]"#, Plain),
    value("profiles.*.aliases", NAMES, r#"["gpt-4o"]"#, Plain),
];

impl Setting {
    /// The innermost setting that a path is, or is inside. A table of names, such as `profiles`, counts as one of them.
    pub fn at(path: &[String]) -> Option<&'static Self> {
        let covers = |setting: &&Self| {
            let mut own = path.iter();
            let is_prefix = setting.parts().all(|part| own.next().is_some_and(|own| part == "*" || part == own));
            is_prefix || matches!(path, [only] if setting.path.strip_suffix(".*") == Some(only.as_str()))
        };
        SETTINGS.iter().filter(covers).max_by_key(|setting| setting.parts().count())
    }

    pub fn parts(&self) -> impl DoubleEndedIterator<Item = &'static str> + use<> {
        self.path.split('.')
    }

    pub fn name(&self) -> &'static str {
        self.parts().next_back().unwrap_or_default()
    }

    /// Lines of TOML, with the name that `path` has for its table.
    pub fn example(&self, path: &[String]) -> String {
        let own = |at: usize| path.get(at).map_or("NAME", String::as_str);
        let mut parts: Vec<_> =
            self.parts().enumerate().map(|(at, part)| if part == "*" { own(at) } else { part }).collect();
        let key = if self.is_table { None } else { parts.pop() };
        let header = if parts.is_empty() { String::new() } else { format!("[{}]\n", dotted(&parts)) };
        format!("{header}{}{}", key.map(|key| format!("{key} = ")).unwrap_or_default(), self.example)
    }
}

/// A path as TOML spells it.
pub fn dotted(parts: &[impl AsRef<str>]) -> String {
    let is_bare = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let spell = |part: &str| if is_bare(part) { part.to_owned() } else { format!("{part:?}") };
    parts.iter().map(|part| spell(part.as_ref())).collect::<Vec<_>>().join(".")
}
