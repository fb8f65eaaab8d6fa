//! What works above the back end works on a cluster too.

use serde_json::json;

use super::{kubectl, objects, on_cluster, pod, setup};
use crate::repos::gitea::{GITEA, Repository};
use crate::sandbox::{refused, session, sh};
use crate::support::{Gate, NOTHING_WARM, PROVIDER_KEY, Reply, eventually};

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_conversation_survives_a_killed_gateway_and_hibernation_and_is_deleted_whole() {
    let mut gateway = setup(NOTHING_WARM).start().await;
    let mut chat = gateway.conversation("claude-code");
    gateway.model.push([Reply::bash("echo kept-$((6 * 7)) > note.txt"), Reply::says("Written.")]);
    let id = chat.say_streamed("Write the note.").await.session();
    let uid = objects("pods", &id).await[0]["metadata"]["uid"].clone();

    let gate = Gate::new();
    let line = "echo once >> runs; while ! test -e go; do sleep 0.1; done";
    gateway.model.push([Reply::bash(line), Reply::new().wait(&gate).text("Finished.")]);
    let lost = tokio::spawn(chat.ask("Run it.").try_send());
    eventually("the tool", async || (gateway.exec(&id, "test -e runs").await["exit_code"] == 0).then_some(())).await;
    gateway.restart().await;
    lost.await.unwrap().err().unwrap();
    sh(&gateway, &id, "touch go").await;
    gate.open();
    let retried = chat.request().retried().await.ok();
    chat.keep(&retried);
    assert_eq!(retried.text(), "Finished.");
    assert_eq!(objects("pods", &id).await[0]["metadata"]["uid"], uid);
    assert_eq!(sh(&gateway, &id, "cat runs; pgrep -cf 'runner rela[y]'").await, "once\n1");

    gateway.act(&id, "stop").await;
    assert_eq!((objects("pods", &id).await.len(), objects("pvc", &id).await.len()), (0, 1));
    gateway.model.push([Reply::bash("cat note.txt; cat /proc/[0-9]*/environ; true"), Reply::says("Read.")]);
    assert_eq!(chat.say("Read it.").await.session(), id);
    let call = gateway.model.last_call();
    assert!(
        call.tool_results()[0].text.contains("kept-42") && call.mentions("> note.txt") && !call.mentions(PROVIDER_KEY)
    );

    gateway.delete(&format!("/sessions/{id}")).await.ok();
    assert!(objects("pods", &id).await.is_empty());
    eventually("the claim to go", async || objects("pvc", &id).await.is_empty().then_some(())).await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_fork_gets_a_copy_and_files_pass_both_ways() {
    let gateway = setup(NOTHING_WARM).start().await;
    let id = gateway.conversation("shell").say("echo parent > who").await.session();
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(5 << 20).collect();
    gateway.put(&format!("/sessions/{id}/files/bulk"), bytes.clone()).await.ok();

    let fork = gateway.act(&id, "fork").await["id"].as_str().unwrap().to_owned();

    assert_eq!(sh(&gateway, &fork, "cat who; echo fork > who").await, "parent");
    assert_eq!(sh(&gateway, &id, "cat who").await, "parent");
    assert!(gateway.get(&format!("/sessions/{fork}/files/bulk")).await.ok().bytes == bytes);
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_pod_is_confined_and_placed_as_the_settings_say_and_its_link_is_opened_again() {
    let more = "node_selector.'kubernetes.io/os' = 'linux'
        tolerations = [{ key = 'agents', operator = 'Exists' }]
        pull_secrets = ['registry']
        storage = '1Gi'
        [profiles.reader]
        agent = 'shell'
        read_only_workspace = true
        memory = '128MiB'
        cpus = 0.5";
    let gateway = setup(more).start().await;
    let id = session(&gateway, "reader").await;

    let status = "id -un; grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2; touch ~/a /tmp/a";
    assert_eq!(sh(&gateway, &id, status).await, "agent\n0000000000000000\n1\n2");
    sh(&gateway, &id, "test ! -e /var/run/secrets").await;
    refused(&gateway, &id, "touch new", "Read-only").await;
    refused(&gateway, &id, "touch /opt/moorage/new", "Read-only").await;
    let spec = &objects("pods", &id).await[0]["spec"];
    assert_eq!(spec["containers"][0]["resources"]["limits"], json!({"cpu": "500m", "memory": "134217728"}));
    assert_eq!(spec["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert_eq!(
        (&spec["tolerations"][0]["key"], &spec["imagePullSecrets"][0]["name"]),
        (&json!("agents"), &json!("registry"))
    );
    assert_eq!(objects("pvc", &id).await[0]["spec"]["resources"]["requests"]["storage"], "1Gi");

    kubectl(&["exec", &pod(&id), "--container=session", "--", "pkill", "-f", "runner relay"]).await;
    let works = async || gateway.post(&format!("/sessions/{id}/exec"), json!({"command": ["true"]})).await.is_ok();
    eventually("a new link", async || works().await.then_some(())).await;
    sh(&gateway, &id, "test -e /tmp/a").await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_relay_ends_when_its_gateway_does() {
    let mut gateway = setup(NOTHING_WARM).start().await;
    let id = session(&gateway, "shell").await;
    let count = ["exec", &pod(&id), "--container=session", "--", "sh", "-c", "pgrep -cf 'runner rela[y]'; true"];
    assert_eq!(kubectl(&count).await, "1\n");
    gateway.kill();
    eventually("the relay to end", async || (kubectl(&count).await == "0\n").then_some(())).await;
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_setup_is_kept_as_a_template_and_a_fork_has_the_files_of_its_turn() {
    let gateway = setup("[profiles.app]\nagent = 'shell'\nsetup = ['date +%N | tee mark > ~/mark']").start().await;
    let mut chat = gateway.conversation("app");
    let mark = chat.say("echo 1 > f; cat mark ~/mark").await.text();
    chat.clone().say("echo 2 >> f").await;
    assert_eq!(chat.say("echo 3 >> f; xargs < f").await.text().trim(), "1 3");
    assert_eq!(gateway.conversation("app").say("cat mark ~/mark; ls | grep -x f || true").await.text(), mark);
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_repository_is_cloned_changed_rewound_and_pushed() {
    let repo = Repository::with("echo broken > f");
    let gateway = on_cluster(GITEA.trusting(), "", &(GITEA.remote() + NOTHING_WARM)).start().await;
    gateway.post("/sessions", json!({"profile": "shell", "name": "s", "repos": [{"url": repo.url}]})).await.ok();
    for line in ["echo fixed > f", "rm f; touch stray"] {
        gateway.conversation("shell").ask(line).session("s").await.ok();
    }
    gateway.act("s", "stop").await;
    assert!(gateway.get("/sessions/s/diff?from=0&to=1").await.ok().body().contains("-broken\n+fixed"));

    gateway.post("/sessions/s/rewind", json!({"turn": 1})).await.ok();
    assert_eq!(sh(&gateway, "s", "ls; cat f").await, "f\nfixed");
    gateway.post("/sessions/s/push", json!({})).await.ok();
    assert_eq!(repo.sh("git fetch -q; git show origin/moorage/s:f"), "fixed");
}

#[tokio::test]
#[ignore = "needs `make test-kubernetes`"]
async fn a_session_runs_on_gvisor_and_an_unknown_runtime_class_is_named() {
    let gateway = setup(&format!("runtime_class = 'gvisor'{NOTHING_WARM}")).start().await;
    let mut chat = gateway.conversation("shell");
    let reply = chat.say("echo one > f; dmesg").await;
    assert!(reply.text().contains("Starting gVisor"), "{}", reply.text());
    let id = reply.session();
    chat.say("echo two >> f").await;
    gateway.act(&id, "stop").await;
    assert_eq!(gateway.get(&format!("/sessions/{id}/files/f")).await.ok().body(), "one\ntwo\n");
    gateway.post(&format!("/sessions/{id}/rewind"), json!({"turn": 1})).await.ok();
    assert_eq!(sh(&gateway, &id, "cat f").await, "one");

    let gateway = setup(&format!("runtime_class = 'kata'{NOTHING_WARM}")).start().await;
    let answer = gateway.post("/sessions", json!({"profile": "shell"})).await;
    assert!(answer.fails(503, "sandbox_unavailable").contains(r#"RuntimeClass "kata" not found"#), "{}", answer.body());
}
