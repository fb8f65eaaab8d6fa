//! Sessions as pods. `make test-kubernetes` runs these tests in the network of a real cluster, where the gateway has
//! the role and the Pod Security level of `deploy/kubernetes`.

mod agents;
mod failures;
mod helm;
mod replicas;
mod sessions;
mod start;

use serde_json::Value;

use crate::support::{Setup, cache, within};

/// The service account's kubeconfig, which `scripts/cluster` writes.
const KUBECONFIG: &str = "/var/tmp/moorage-cluster/gateway.conf";

/// The deployment's own settings for the tests' images, with `more` under `[sandbox.kubernetes]`.
fn config(more: &str) -> String {
    let deployed =
        include_str!("../../../../deploy/kubernetes/gateway.toml").replace("registry.example.com", "localhost");
    let (head, tail) = deployed.split_once("# allow_open_network = true").unwrap();
    format!("{head}{more}\n{tail}")
}

fn setup(more: &str) -> Setup {
    on_cluster(Setup::new(), "", more)
}

/// `top` has settings that belong to no table.
fn on_cluster(setup: Setup, top: &str, more: &str) -> Setup {
    assert!(std::path::Path::new(KUBECONFIG).exists(), "there is no cluster: run `make test-kubernetes`");
    let setup = setup.env("KUBECONFIG", KUBECONFIG);
    // The gateway has the agent in its data directory, as the runner's image has.
    let (installed, data) = (cache().join("data"), setup.dir().join("data"));
    std::fs::create_dir(&data).unwrap();
    std::os::unix::fs::symlink(installed.join("agents"), data.join("agents")).unwrap();
    let setup = setup.config(&format!("{top}\n{}", config(&format!("allow_open_network = true\n{more}"))));
    let file = setup.dir().join("config.toml");
    let mut written: toml::Table = std::fs::read_to_string(&file).unwrap().parse().unwrap();
    written.remove("agents");
    std::fs::write(file, written.to_string()).unwrap();
    setup
}

/// Runs `scripts/cluster`, and gives its output or its error.
async fn try_script(arguments: &[&str]) -> Result<String, String> {
    let mut command = tokio::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster"));
    let output = within(arguments[0], command.args(arguments).kill_on_drop(true).output()).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

async fn script(arguments: &[&str]) -> String {
    try_script(arguments).await.unwrap_or_else(|error| panic!("{arguments:?}: {error}"))
}

/// As the cluster's administrator, in the sessions' namespace unless the arguments name another.
async fn kubectl(arguments: &[&str]) -> String {
    script(&[&["kubectl", "--namespace=moorage-sessions"], arguments].concat()).await
}

/// A session's objects of one kind.
async fn objects(kind: &str, session: &str) -> Vec<Value> {
    let listed = kubectl(&["get", kind, "--output=json", &format!("--selector=moorage.session={session}")]).await;
    serde_json::from_str::<Value>(&listed).unwrap()["items"].as_array().unwrap().clone()
}

fn pod(session: &str) -> String {
    session.replace("sess_", "moorage-")
}
