//! The config file as people write it.

use std::time::Duration;

use moorage_protocol::failure::Code;

use super::*;

fn parse(text: &str) -> anyhow::Result<Config> {
    let env = |name: &str| match name {
        "HOME" => Some("/home/u".to_owned()),
        "KEY" => Some("sk-1\n".to_owned()),
        _ => None,
    };
    Config::parse(text, Path::new("/etc/m/config.toml"), &env)
}

#[test]
fn each_mistake_is_named_with_its_file_and_line() {
    for (text, cause) in [
        ("[sessions]\nidel = '1m'", "no setting `idel`"),
        ("[sessions]\nidle = '-1m'", "cannot be negative"),
        ("[sessions]\nidle = 60", "needs a unit"),
        ("[sessions]\nheartbeat = '0s'", "cannot be 0"),
        ("[sessions]\nmax_running = 0", "from 1 to 65535"),
        ("[providers.anthropic]\napi_key = '${NOPE}'", "NOPE is not set"),
        ("\n[providers.other]", "needs a `base_url`"),
        ("\n[providers.other]\nbase_url = 'http://localhost:1'", "a `protocol`"),
        ("\n[agents.mine]\ncommand = ['x']", "needs `protocol"),
        ("\n[agents.mine]\nprotocol = 'acp'", "needs a `command`"),
        ("[profiles.codex]\nprovider = 'google'", "with the protocol `openai`"),
        ("[profiles.codex]\ndeny_tools = ['Bash(rm *)']", "has no tool `Bash(rm *)`"),
        ("agents.a = { protocol = 'acp', command = ['x'] }\nprofiles.scout.agent = 'a'", "no tools to allow or deny"),
        ("[profiles.p]\ndeny_tools = ['bash', 'Wirte']", "has no tool `Wirte`"),
        ("[profiles.p]\ndeny_tools = ['Bsh(rm *)']", "has no tool `Bsh`"),
        ("[profiles.p]\ndeny_tools = ['Wbe*']", "has no tool `Wbe*`"),
        ("[profiles.p]\nallow_tools = ['Bash(git *)']", "has no tool `Bash(git *)`"),
        ("profiles.p.mcp.fs = ['x']\nprofiles.p.deny_tools = ['mcp__fs__write']", "mcp__tools__SERVER__TOOL"),
        ("profiles.codex.mcp.fs = ['x']\nprofiles.codex.deny_tools = ['mcp__tools__sf__write']", "only these: [fs]"),
        ("[profiles.p]\ndelegates = ['nope']", "in `delegates`, there is no profile `nope`"),
        ("[profiles.coordinator]\nmcp.delegates = ['x']", "rename the other one"),
        ("[profiles.p]\nworkspace = ''", "`workspace` is empty"),
        ("[profiles.p]\nnetwork = ['audit']", "without the list"),
        ("[profiles.p]\nnetwork = ['localhost:5432']", "allows nothing"),
        ("[profiles.p]\nnetwork = ['example.com:0']", "is not a host"),
        ("[profiles.p]\nagent = 'nope'", "no agent `nope`"),
        ("[profiles.p]\nimage = 'nope'", "add [images.nope]"),
        ("[profiles.p]\nmemory = 'lots'", "write a size"),
        ("\ndefault_profile = 'nope'", "there are: claude-code"),
        ("\ncors_origins = ['example.com']", "not a URL"),
        ("\nlisten = ", "string"),
        ("\nstorage = '/var/lib/files'", "must start with s3://"),
        ("\nstorage = 's3://bucket/../other'", "s3://BUCKET/PREFIX"),
        ("storage = 's3://bucket'\n[s3]\naccess_key_id = 'a'", "or neither"),
        ("[s3]\nendpoint = 'https://me:secret@s3.test'", "no user or query"),
        ("[profiles.p]\nnetwork = 'crates.io'", "a list such as [\"crates.io\"]"),
        ("[profiles.p]\nnetwork = true", "or a list of hosts"),
        ("[profiles.p]\nmcp.a__b = ['x']", "could clash"),
        ("[profiles.p]\nmcp.a_ = ['x']", "could clash"),
        ("[profiles.p]\nmcp.a = []", "needs a command"),
        ("[profiles.p]\nmcp.a = 'x --y'", "a list of words"),
        ("[profiles.p]\nmcp.a = { command = 'x', arg = [] }", "no setting `arg`"),
        ("images.i = { name = 'i', mcp.a = ['x'] }\nprofiles.p = { image = 'i', mcp.a = ['y'] }", "both have"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.starts_with("/etc/m/config.toml, line 2: ") && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_file_from_windows_with_variables_and_loose_urls_reads_clean() {
    let config = parse(
        "\u{feff}cors_origins = ['https://App.example/']\r\n[sessions]\r\nretain = 'Never'\r\nidle = ' 90s'\r\n\
         workspace_roots = ['~/src', 'here']\r\n[sandbox]\r\nsocket = 'unix:///run/p.sock'\r\n\
         [providers.anthropic]\r\napi_key = '${KEY}'\r\nbase_url = 'http://localhost:1/v1/'\r\n\
         [profiles.p]\r\nprompt = 'costs $5 in $${SHELL}'\r\n",
    )
    .unwrap();
    let provider = config.profiles["p"].provider.as_ref().unwrap();
    assert_eq!(provider.secrets()[0], "sk-1");
    assert_eq!(provider.url_of("/v1/messages").as_str(), "http://localhost:1/v1/messages");
    assert_eq!(config.profiles["p"].prompt, "costs $5 in ${SHELL}");
    assert_eq!(config.cors_origins, ["https://app.example"]);
    assert_eq!((config.sessions.retain, config.sessions.idle), (None, Duration::from_secs(90)));
    assert_eq!(config.sessions.workspace_roots, [Path::new("/home/u/src"), Path::new("/etc/m/here")]);
    assert_eq!(config.sandbox.socket.unwrap(), Path::new("/run/p.sock"));
}

#[test]
fn an_environment_has_the_servers_of_its_image_and_profile_in_either_spelling() {
    let text = "images.i = { name = 'i', mcp.a = ['x', '-y'] }\nprofiles.p.mcp.b = { command = 'x', args = ['-y'] }";
    let config = parse(text).unwrap();
    let stored = serde_json::to_string(&config.environment(Some("p"), Some("i")).unwrap()).unwrap();
    let servers = serde_json::from_str::<Environment>(&stored).unwrap().into_profile(&config).unwrap().servers();
    let [(a, first), (b, second)] = servers.iter().collect::<Vec<_>>()[..] else { panic!("{servers:?}") };
    assert_eq!((a.as_str(), b.as_str(), first), ("a", "b", second));
    assert!(config.environment(None, None).unwrap().image.is_some(), "the only image is meant");
}

#[test]
fn a_role_can_be_adjusted_but_keeps_its_denials() {
    let text = "[profiles.reviewer]\nprompt = 'Mind the tests.'\nmodel = 'opus'\nnames = ['one']\n\
                deny_tools = ['Bash']\nread_only_workspace = false";
    let reviewer = &parse(text).unwrap().profiles["reviewer"];
    assert!(reviewer.prompt.starts_with("You are a reviewer") && reviewer.prompt.ends_with("\n\nMind the tests."));
    assert_eq!((reviewer.model.as_deref(), &reviewer.names[..]), (Some("opus"), &["one".to_owned()][..]));
    assert_eq!(reviewer.deny_tools, ["Write", "Edit", "NotebookEdit", "Bash"]);
    assert!(reviewer.read_only_workspace);
}

#[test]
fn tools_are_given_the_agents_spelling() {
    let text = "[profiles.p]\nmcp.Fs = ['x']\nallow_tools = ['READ']\n\
                deny_tools = ['write', ' Write', 'bash(rm *)', 'web*', 'MCP__tools__fs__Save', 'mcp__tools__fs']\n\
                [profiles.codex]\ndeny_tools = ['bash', 'Apply_Patch']";
    let profiles = parse(text).unwrap().profiles;
    assert_eq!(profiles["p"].allow_tools, Some(vec!["Read".to_owned()]));
    assert_eq!(profiles["p"].deny_tools, ["Write", "Bash(rm *)", "Web*", "mcp__tools__Fs__Save", "mcp__tools__Fs__*"]);
    assert_eq!(profiles["codex"].deny_tools, ["Bash", "apply_patch"]);
}

#[test]
fn model_names_choose_a_profile_and_a_model() {
    let config = parse("[profiles.plain]\naliases = ['gpt-4o', 'openai/gpt-5']").unwrap();
    for (name, profile, model) in [
        ("claude-code", "claude-code", None),
        ("Shell/", "shell", None),
        ("coder/org/model:7b", "coder", Some("org/model:7b")),
        ("Sonnet", "claude-code", Some("sonnet")),
        ("claude-opus-4-1", "claude-code", Some("claude-opus-4-1")),
        ("gpt-4o", "plain", None),
        ("openai/gpt-5", "plain", None),
    ] {
        let choice = config.resolve(name).unwrap();
        assert_eq!((choice.profile.name.as_str(), choice.model.as_deref()), (profile, model));
    }
    assert_eq!(config.resolve("gpt-3").unwrap_err().code, Code::ModelNotFound);
    assert_eq!(config.resolve("coder/--help").unwrap_err().code, Code::InvalidRequest);
    assert_eq!(config.models(), ["shell"], "the others have no key");
    assert!(parse("[profiles.p]\naliases = ['shell']").unwrap_err().to_string().contains("names both"));
}
