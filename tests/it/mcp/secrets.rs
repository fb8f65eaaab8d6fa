//! Secrets, with real programs against the servers of an [`Origin`].

use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::network::{Origin, session, sh};
use super::rig::{Project, Running, SCRIPTS};
use crate::sandbox::engines::Engine;
use crate::support::{Gateway, Setup, cache, within};

/// What `origin.py` wants on `api.origin.test`.
pub const VALUE: &str = "tide/7f3a9c+the-real-value";
const BEARER: &str = r#"-H "Authorization: Bearer $TOKEN""#;

/// The profile `shell` has two secrets. `more` is further lines of it.
fn config(more: &str) -> String {
    format!(
        "[secrets.TOKEN]\nvalue = '${{REAL}}'\n\
         hosts = ['api.origin.test', 'other.test', 'inner.origin.test', 'http://plain.origin.test']\n\
         [secrets.GH_ENTERPRISE_TOKEN]\nvalue = '${{REAL}}'\nhosts = ['api.origin.test:443']\n\
         [profiles.shell]\nnetwork = ['*.origin.test', 'other.test', '10.0.0.1']\n\
         secrets = ['TOKEN', 'GH_ENTERPRISE_TOKEN']\n{more}\n"
    )
}

/// Lines of a profile with which a sandbox trusts the origin's own authority, and has Python's libraries.
fn tools(origin: &Origin) -> String {
    let python = format!("{{ source = {:?}, target = '/mnt/python' }}", cache().join("clients/python/lib"));
    format!("env.SSL_CERT_FILE = '/mnt/cert.pem'\nmounts = [{}, {python}]", origin.mount())
}

/// A gateway that trusts the origin, with a session named `shell`.
async fn start(origin: &Origin, config: &str) -> Gateway {
    let setup = Setup::new().env("REAL", VALUE).env("SSL_CERT_FILE", origin.authority().to_str().unwrap());
    let gateway = setup.env("MOORAGE_LOG", "trace").config(config).start().await;
    session(&gateway, "shell").await;
    gateway
}

pub fn assert_value_is_not_below(dir: &Path) {
    let mut grep = std::process::Command::new("grep");
    let found = grep.args(["-rlF", "-D", "skip", "--exclude-dir=runtime", VALUE]).arg(dir).output().unwrap();
    // A warm agent's temporary files come and go.
    let has_read_all = String::from_utf8_lossy(&found.stderr).lines().all(|line| line.contains("No such file"));
    assert!(dir.exists() && found.stdout.is_empty() && has_read_all, "{found:?}");
}

#[tokio::test]
async fn curl_git_pip_npm_and_gh_use_a_secret_that_the_sandbox_never_has() {
    let Some(origin) = Origin::start().await else { return };
    assert!(Path::new("/usr/bin/gh").exists(), "this test needs gh; install the Debian package, or run `make test`");
    let gateway = start(&origin, &config(&tools(&origin))).await;
    let setup = "h=api.origin.test; export PYTHONPATH=$(echo /mnt/python/*/site-packages)";
    for (line, expected) in [
        ("curl -sS https://$h/hello", "no token"),
        (
            &format!("curl -sS {BEARER} https://$h/hello https://$h/close https://API.origin.test/hello"),
            "hellobyehello",
        ),
        ("curl -sS -u $TOKEN: https://$h/large | wc -c", "8388608"),
        ("curl -sSI -H \"X-Key: $TOKEN\" https://$h/large | grep -i length", "Content-Length: 8388608"),
        (&format!("head -c 3000000 /dev/zero | curl -sS {BEARER} --data-binary @- https://$h/count"), "3000000"),
        ("git clone -q https://me:$TOKEN@$h/tide.git && cat tide/hello", "hello"),
        (
            "echo \"//$h/:_authToken=\\${TOKEN}\" > .npmrc && echo cafile=/mnt/cert.pem >> .npmrc && \
             npm install --silent --no-audit --fetch-retries 0 --registry https://$h/npm tide && ls node_modules",
            "tide",
        ),
        (
            "python3 -m pip install -qq --disable-pip-version-check --index-url https://__token__:$TOKEN@$h/pip \
             --target site tide && ls site/tide.py",
            "site/tide.py",
        ),
        ("GH_HOST=$h gh api user --jq .login", "anna"),
        (
            "python3 -c \"import ssl, urllib.request as u; c = ssl.create_default_context(); \
             c.verify_flags |= ssl.VERIFY_X509_STRICT; \
             print(u.urlopen(u.Request('https://$h/hello', headers={'X-Key': '$TOKEN'}), context=c).read())\"",
            "b'hello'",
        ),
    ] {
        assert_eq!(sh(&gateway, "shell", &format!("{setup}; {line}")).await.trim(), expected, "{line}");
    }
    let inside = sh(&gateway, "shell", "cat /proc/[0-9]*/environ /tmp/.moorage-ca*").await;
    assert!(inside.contains("TOKEN=moorage_placeholder_") && !inside.contains(VALUE) && !inside.contains("PRIVATE"));
    assert!(!gateway.log().contains(VALUE));
    assert_value_is_not_below(gateway.dir());
}

#[tokio::test]
async fn a_value_goes_only_to_its_hosts_and_only_where_they_are_genuine() {
    let Some(origin) = Origin::start().await else { return };
    let others = "\n[profiles.without]\nagent = 'shell'\nnetwork = 'audit'";
    let gateway = start(&origin, &config(&(tools(&origin) + others))).await;
    for (arguments, expected) in [
        ("https://www.origin.test/echo", "Bearer moorage_placeholder_"),
        ("--cacert /mnt/cert.pem https://www.origin.test/hello", "hello"),
        ("--cacert /mnt/cert.pem https://api.origin.test/hello", "certificate"),
        ("-L https://api.origin.test/redirect --location-trusted", "Bearer moorage_placeholder_"),
        ("-H 'Host: www.origin.test' https://api.origin.test/refused", "must have `Host: api.origin.test`"),
        ("-H 'Host:' https://api.origin.test/refused", "must have `Host: api.origin.test`"),
        ("https://other.test/refused", "TLS connection to other.test:443 failed: invalid peer certificate"),
        ("http://api.origin.test/refused", "TOKEN is not sent over plain HTTP"),
        ("--proxytunnel http://api.origin.test/refused", "TOKEN is not sent over plain HTTP"),
        // What the proxy does not take for HTTP passes unchanged.
        ("--proxytunnel -X OTHER http://api.origin.test/hello", "no token"),
        ("http://plain.origin.test/echo", "Bearer ****"),
        ("--proxytunnel http://plain.origin.test/echo", "Bearer ****"),
        ("http://inner.origin.test/echo", "Bearer ****"),
        ("-H \"X-Key: $(yes $TOKEN | head -16 | xargs)\" https://api.origin.test/refused", "16 placeholders"),
    ] {
        let said = sh(&gateway, "shell", &format!("curl -sS {BEARER} {arguments}")).await;
        assert!(said.contains(expected), "{arguments}: {said}");
    }

    // The placeholder is worth nothing in a session that does not have the secret.
    session(&gateway, "without").await;
    let placeholder = sh(&gateway, "shell", "printf $TOKEN").await;
    let line = format!("echo \"[$TOKEN]\"; curl -ksS -u me:{placeholder} https://api.origin.test/hello");
    assert_eq!(sh(&gateway, "without", &line).await, "[]\nno token");

    // Another session of the same profile does not trust this session's authority.
    gateway.post("/sessions", json!({"profile": "shell", "name": "second"})).await.ok();
    gateway.put("/sessions/second/files/first.pem", sh(&gateway, "shell", "cat $SSL_CERT_FILE").await).await.ok();
    let said = sh(&gateway, "second", "curl -sS --cacert first.pem https://api.origin.test/refused").await;
    assert!(said.contains("certificate"), "{said}");
    assert_eq!(origin.requests().await.iter().find(|request| request.ends_with("/refused")), None);
}

#[tokio::test]
async fn a_value_that_its_host_repeats_is_masked() {
    let Some(origin) = Origin::start().await else { return };
    let gateway = start(&origin, &config(&tools(&origin))).await;
    let masked = "*".repeat(VALUE.len());
    let said = sh(&gateway, "shell", &format!("curl -sSi --compressed {BEARER} https://api.origin.test/echo")).await;
    assert!(said.matches(&format!("Bearer {masked}")).count() == 2 && !said.contains("real-value"), "{said}");

    let said = sh(&gateway, "shell", "curl -sS -u me:$TOKEN https://api.origin.test/echo").await;
    assert_eq!(said.trim_end_matches(['*', '=']), "Basic ");

    let said = sh(&gateway, "shell", &format!("curl -sS --compressed {BEARER} https://api.origin.test/gzip")).await;
    assert!(said.contains("cannot be checked for secrets"), "{said}");

    let client = "PYTHONPATH=$(echo /mnt/python/*/site-packages) python3 -c \"\
                  from websockets.sync.client import connect\n\
                  with connect('wss://api.origin.test/socket', additional_headers={'X-Key': '$TOKEN'}) as socket: \
                  print(socket.recv())\"";
    assert_eq!(sh(&gateway, "shell", client).await.trim(), masked);
}

#[tokio::test]
async fn a_secret_works_on_every_back_end_and_after_the_gateway_restarts() {
    let Some(origin) = Origin::start().await else { return };
    for engine in [Engine::Bubblewrap, Engine::Podman, Engine::Docker] {
        let mut gateway = start(&origin, &(engine.toml() + &config(""))).await;
        let mut chat = gateway.conversation("shell").header("x-session-id", "shell");
        // The copy stands for a program that has read the authority already. The variable lasts as long as the shell.
        let fetch = format!("curl -sS --cacert $copy {BEARER} https://api.origin.test/hello");
        let first = chat.say(format!("copy=/tmp/copy.pem; cp $SSL_CERT_FILE $copy; {fetch}")).await;
        assert_eq!(first.text().trim(), "hello", "{engine:?}");
        gateway.restart().await;
        assert_eq!(chat.say(fetch).await.text().trim(), "hello", "{engine:?}");
    }
}

#[tokio::test]
async fn a_remote_mcp_server_gets_the_value_in_its_headers() {
    let Some(origin) = Origin::start().await else { return };
    let mut server = Command::new(cache().join("clients/python/bin/python"));
    server.args(["-B", &format!("{SCRIPTS}/remote.py"), VALUE]).current_dir(origin.authority().parent().unwrap());
    let server = server.stdout(Stdio::piped()).kill_on_drop(true).spawn();
    let mut server = server.expect("the MCP SDK for Python is not installed; run tests/clients/setup");
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    assert_eq!(within("the MCP server", lines.next_line()).await.unwrap().unwrap(), "ready");
    let config = config(
        "mcp.sums = { url = 'https://api.origin.test:8443/mcp', headers.Authorization = 'Bearer $TOKEN' }\n\
         mcp.keyless.url = 'https://api.origin.test:8443/mcp'",
    );

    let mut gateway = start(&origin, &config).await;
    for _ in ["before a restart", "after it"] {
        let mut client = Running::ready(gateway.command(&["mcp", "--attach", "shell"])).await;
        assert_eq!(client.text("sums__add", json!({"a": 40, "b": 2})).await, "42");
        assert!(client.said.contains("`keyless` failed") && client.said.contains("401"), "{}", client.said);
        drop(client);
        gateway.restart().await;
    }

    // `moorage mcp` has the value from its own file, and does not hand it to a gateway that lacks it.
    let project = Project::new(&(Engine::Bubblewrap.toml() + &config));
    let _beside = project.gateway().await;
    let mut command = project.mcp(&["--profile", "shell"]);
    command.env("REAL", VALUE).env("SSL_CERT_FILE", origin.authority());
    let mut client = Running::ready(command).await;
    assert_eq!(client.text("sums__add", json!({"a": 1, "b": 2})).await, "3");
    assert_value_is_not_below(&project.data_dir());
}

#[tokio::test]
async fn a_session_without_an_agent_gives_its_servers_the_placeholder_and_stores_no_value() {
    let Some(origin) = Origin::start().await else { return };
    let server = "mcp.probe = ['sh', '-c', 'curl -sS -u me:$TOKEN https://api.origin.test/hello >&2']";
    let gateway = start(&origin, &config(server)).await;
    gateway.post("/sessions", json!({"profile": "shell", "agent": false, "name": "bare"})).await.ok();
    let failed = gateway.wait_for_event("bare", |event| event.json["subtype"] == "mcp_server_failed").await.json;
    assert!(failed["text"].as_str().unwrap().ends_with("hello"), "{failed}");
    assert_value_is_not_below(gateway.dir());
}
