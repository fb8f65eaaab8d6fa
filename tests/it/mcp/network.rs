//! The network policy. Each test runs in a network namespace of its own, with no way out, its own servers, and a
//! hosts file as its only source of names.

use std::future::ready;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;

use axum::Router;
use moorage::config::Network;
use moorage::egress::{Grant, NetworkProxy, Resolver};
use moorage_link::{GatewayClient, RunnerClient};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::rig::{Project, Running, SCRIPTS};
use crate::sandbox::engines::Engine;
use crate::support::{Gateway, Reply, cache, within};

const INSIDE: &str = "MOORAGE_TEST_IN_NAMESPACE";
const ENTER: &str = r#"
    cd "$0" && echo 'hosts: files' >nsswitch.conf && cat >hosts <<END
127.0.0.1 localhost loop.origin.test
11.0.0.1 www.origin.test other.test api.origin.test plain.origin.test pypi.org
10.0.0.1 inner.origin.test
169.254.7.7 link.origin.test
END
    mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf || exit
    ip=$(PATH=$PATH:/usr/sbin:/sbin command -v ip) && $ip link set lo up || exit
    for address in 11.0.0.1 10.0.0.1 169.254.7.7; do $ip address add $address dev lo || exit; done
    exec "$@""#;

/// The servers of `tests/mcp/origin.py`.
pub struct Origin {
    dir: TempDir,
    server: Child,
}

impl Origin {
    /// Outside the namespace, this runs the calling test again inside one and gives none.
    pub async fn start() -> Option<Self> {
        let dir = tempfile::Builder::new().prefix("moorage-").tempdir().unwrap();
        if std::env::var_os(INSIDE).is_none() {
            let mut command = Command::new("unshare");
            command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
            command.args(["--net", "--mount", "sh", "-c", ENTER]).arg(dir.path()).arg(std::env::current_exe().unwrap());
            command.args(["--exact", std::thread::current().name().unwrap()]).env(INSIDE, "1");
            let output = command.output().await.expect("these tests need `unshare` and `ip` (util-linux, iproute2)");
            let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
            return None;
        }
        let mut command = Command::new("python3");
        command.arg(format!("{SCRIPTS}/origin.py")).current_dir(dir.path()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut server = command.spawn().unwrap();
        let mut ready = String::new();
        within("the servers", BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut ready)).await.unwrap();
        assert_eq!(ready, "ready\n");
        Some(Self { dir, server })
    }

    /// Stops the servers, and gives the address, `Host` and path of each request that they got.
    pub async fn requests(mut self) -> Vec<String> {
        self.server.start_kill().unwrap();
        let output = self.server.wait_with_output().await.unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
    }

    /// The file with the authority of the servers' certificate.
    pub fn authority(&self) -> PathBuf {
        self.dir.path().join("cert.pem")
    }

    pub fn mount(&self) -> String {
        format!("{{ source = {:?}, target = '/mnt/cert.pem' }}", self.authority())
    }
}

pub async fn session(gateway: &Gateway, profile: &str) {
    gateway.post("/sessions", json!({"profile": profile, "name": profile})).await.ok();
}

/// Runs a line, and gives all that it printed.
pub async fn sh(gateway: &Gateway, session: &str, line: &str) -> String {
    gateway.exec(session, &format!("exec 2>&1; {line}")).await["stdout"].as_str().unwrap().to_owned()
}

async fn connection(gateway: &Gateway, session: &str, host: &str) -> Value {
    gateway.wait_for_event(session, |event| event.json["type"] == "connection" && event.json["host"] == host).await.json
}

#[tokio::test]
async fn git_curl_npm_pip_and_cargo_work_unchanged() {
    let Some(origin) = Origin::start().await else { return };
    let (python, rust) = (cache().join("clients/python/lib"), Path::new(env!("CARGO")).ancestors().nth(2).unwrap());
    let gateway = Gateway::with(&format!(
        "[profiles.shell]\nnetwork = ['*.origin.test']\n\
         mounts = [{}, {{ source = {python:?}, target = '/mnt/python' }}, {{ source = {rust:?}, target = '/mnt/rust' }}]",
        origin.mount()
    ))
    .await;
    session(&gateway, "shell").await;
    let setup = "u=https://www.origin.test c=/mnt/cert.pem; export PATH=$PATH:/mnt/rust/bin CURL_CA_BUNDLE=$c \
                 GIT_SSL_CAINFO=$c npm_config_cafile=$c PIP_CERT=$c CARGO_HTTP_CAINFO=$c";
    for (line, expected) in [
        ("curl -sS $u/hello http://www.origin.test/hello http://WWW.origin.test./hello", "hellohellohello"),
        ("curl -sS $u/large http://www.origin.test/large | wc -c", "16777216"),
        ("git clone -q $u/tide.git && cat tide/hello", "hello"),
        ("npm install --silent --no-audit --registry $u/npm tide && ls node_modules", "tide"),
        (
            "PYTHONPATH=$(echo /mnt/python/*/site-packages) python3 -m pip install -qq --disable-pip-version-check \
             --index-url $u/pip --target site tide && ls site/tide.py",
            "site/tide.py",
        ),
        (
            "cargo new -q --vcs none app && cd app && echo 'tide = { version = \"1\", registry = \"own\" }' >>Cargo.toml \
             && CARGO_REGISTRIES_OWN_INDEX=sparse+$u/cargo/ cargo fetch -q && ls ~/.cargo/registry/cache/*",
            "tide-1.0.0.crate",
        ),
        // More at once than the link takes, and then more in all.
        (
            "curl -sS --no-progress-meter -Z --parallel-immediate --parallel-max 200 -H 'Connection: close' \
          'http://www.origin.test/hello?[1-600]' | wc -c",
            "3000",
        ),
    ] {
        assert_eq!(sh(&gateway, "shell", &format!("{setup}; {line}")).await.trim(), expected, "{line}");
    }
    let event = connection(&gateway, "shell", "www.origin.test").await;
    assert_eq!((&event["port"], &event["allowed"], &event["address"]), (&json!(443), &json!(true), &json!("11.0.0.1")));
}

#[tokio::test]
async fn a_refusal_says_why_and_is_recorded_and_reaches_no_server() {
    let Some(origin) = Origin::start().await else { return };
    let gateway = Gateway::with(
        "[profiles.audit]\nagent = 'shell'\nnetwork = 'audit'\n\
         [profiles.listed]\nagent = 'shell'\nnetwork = ['*.origin.test:80', '10.0.0.0/24']",
    )
    .await;
    for profile in ["shell", "audit", "listed"] {
        session(&gateway, profile).await;
    }
    for (session, host, why) in [
        ("shell", "www.origin.test", "this session has no network"),
        ("listed", "other.test", "allows only *.origin.test:80, 10.0.0.0/24"),
        ("listed", "11.0.0.1", "allows only"),
        ("listed", "loop.origin.test", "its address is loopback"),
        ("audit", "inner.origin.test", "its address is private"),
        ("audit", "link.origin.test", "its address is link-local"),
        ("audit", "127.0.0.1", "its address is loopback"),
    ] {
        for options in ["", "--proxytunnel --verbose"] {
            let said = sh(&gateway, session, &format!("curl -sS --noproxy '' {options} http://{host}/refused")).await;
            assert!(said.contains(why), "{host}: {said}");
        }
        let event = connection(&gateway, session, host).await;
        assert!(event["allowed"] == false && event["reason"].as_str().unwrap().contains(why), "{event}");
    }
    assert!(sh(&gateway, "listed", "curl -sS https://www.origin.test/refused").await.contains("403"));
    assert!(sh(&gateway, "audit", "curl -sS http://unknown.test/").await.contains("cannot look up unknown.test"));

    assert_eq!(sh(&gateway, "audit", "curl -sS http://other.test/hello").await, "hello");
    assert_eq!(connection(&gateway, "audit", "other.test").await["allowed"], true);
    assert_eq!(sh(&gateway, "listed", "curl -sS -H 'Host: other.test' http://inner.origin.test/hello").await, "hello");
    assert_eq!(origin.requests().await, ["11.0.0.1 other.test /hello", "10.0.0.1 inner.origin.test /hello"]);
}

#[tokio::test]
async fn a_refused_host_shows_once_in_the_reply_with_the_line_that_allows_it() {
    let Some(_origin) = Origin::start().await else { return };
    let mut gateway = Gateway::with("[profiles.shell]\nnetwork = ['www.origin.test']").await;
    let fetch = "curl -ks https://pypi.org/hello https://pypi.org/hello";
    let reasoning = gateway.conversation("shell").say_streamed(fetch).await.reasoning();
    let line = r#"network = ["www.origin.test", "@pypi"]"#;
    let refusals: Vec<_> = reasoning.lines().filter(|line| line.starts_with("Refused")).collect();
    assert_eq!(
        refusals,
        [format!("Refused a connection to pypi.org:443. To allow it, set this in the profile: {line}")]
    );

    gateway.reconfigure(&format!("[profiles.shell]\n{line}"));
    gateway.restart().await;
    let reply = gateway.conversation("shell").say(fetch).await;
    assert_eq!((reply.text().trim(), reply.reasoning().contains("Refused")), ("hellohello", false));
}

#[tokio::test]
async fn the_proxy_is_the_only_way_out_on_every_back_end() {
    let Some(origin) = Origin::start().await else { return };
    for engine in [Engine::Bubblewrap, Engine::Podman, Engine::Docker] {
        let gateway = Gateway::with(&(engine.toml() + "[profiles.shell]\nnetwork = 'audit'")).await;
        let mut chat = gateway.conversation("shell");
        assert_eq!(chat.say("curl -sS http://www.origin.test/hello").await.text().trim(), "hello", "{engine:?}");
        let routes = chat.say("tail -n +2 /proc/net/route | wc -l").await.text();
        assert_eq!(routes.trim(), "0", "{engine:?} has a route");
    }
    assert_eq!(origin.requests().await.len(), 3);
}

#[tokio::test]
async fn claude_code_is_told_the_hosts_and_its_commands_use_the_proxy() {
    let Some(_origin) = Origin::start().await else { return };
    let gateway = Gateway::with("[profiles.claude-code]\nnetwork = ['www.origin.test']").await;
    gateway.model.push([Reply::bash("curl -sS http://www.origin.test/hello http://other.test/"), Reply::says("Done.")]);
    gateway.conversation("claude-code").say("Fetch.").await.ok();
    let calls = gateway.model.calls();
    assert!(calls[0].system().contains("Others get 403: www.origin.test"));
    let result = &calls[1].tool_results()[0].text;
    assert!(result.starts_with("hellomoorage: other.test:80 is refused"), "{result}");
}

#[tokio::test]
async fn a_command_without_a_gateway_keeps_the_policy_and_records_too() {
    let Some(_origin) = Origin::start().await else { return };
    let server = "mcp.probe = ['sh', '-c', 'curl -sS http://www.origin.test/hello http://other.test/ >&2; \
                  exec /mnt/mcp/node /mnt/probe.cjs']\nnetwork = ['www.origin.test']";
    let project = Project::new(&super::rig::config(Engine::Bubblewrap, &[server]));
    let mcp = Running::ready(project.mcp(&[])).await;
    let (gateway, id) = (project.gateway().await, mcp.session());
    let logs = gateway.get(&format!("/sessions/{id}/logs?server=probe")).await.ok();
    assert!(logs["lines"][0].as_str().unwrap().starts_with("hellomoorage: other.test"));
    assert_eq!(connection(&gateway, &id, "www.origin.test").await["allowed"], true);
    assert_eq!(connection(&gateway, &id, "other.test").await["allowed"], false);
}

#[tokio::test]
async fn a_name_is_looked_up_once_for_each_connection() {
    let Some(origin) = Origin::start().await else { return };
    let answers = Mutex::new(["11.0.0.1", "127.0.0.1"].into_iter());
    let changing: Resolver =
        Box::new(move |_| Box::pin(ready(Ok(vec![answers.lock().unwrap().next().unwrap().parse().unwrap()]))));
    let (_, grant) = tokio::sync::watch::channel(Grant { network: Network::Audit, ..Grant::default() });
    let proxy = NetworkProxy::new(grant, changing, Box::new(|_| Box::pin(ready(()))));
    let (a, b) = tokio::io::duplex(4096);
    let (_gateway, runner) = (RunnerClient::new(a, proxy.router()), GatewayClient::new(b, Router::new()));
    for status in ["HTTP/1.1 200", "HTTP/1.1 403"] {
        let (mut stream, mut answer) = (runner.open_proxy().await.unwrap(), String::new());
        stream.write_all(b"GET http://changing.test/hello HTTP/1.1\r\nConnection: close\r\n\r\n").await.unwrap();
        within("the answer", stream.read_to_string(&mut answer)).await.unwrap();
        assert!(answer.starts_with(status), "{answer}");
    }
    assert_eq!(origin.requests().await, ["11.0.0.1 changing.test /hello"]);
}
