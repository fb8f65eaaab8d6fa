//! What an agent has in its sandbox, and what it has not.

use super::engines::Engine;
use super::{refused, session, sh};
use crate::support::{ADMIN_KEY, Gateway, PROVIDER_KEY, Reply, Setup};

on!(claude_code_writes_a_file_and_reads_it_back_in_a_second_turn);
async fn claude_code_writes_a_file_and_reads_it_back_in_a_second_turn(engine: Engine) {
    let gateway = Gateway::with(&engine.toml()).await;
    let mut chat = gateway.conversation("claude-code");
    gateway.model.push([Reply::bash("echo kept-$((6 * 7)) > note.txt"), Reply::says("Written.")]);
    let first = chat.say_streamed("Write the note.").await;
    gateway.model.push([Reply::bash("cat note.txt; cat /proc/[0-9]*/environ; true"), Reply::says("Read.")]);
    let second = chat.say("Read it.").await;

    assert_eq!((first.text(), second.text()), ("Written.".into(), "Read.".into()));
    assert_eq!(first.session(), second.session());
    let seen = &gateway.model.last_call().tool_results()[0].text;
    assert!(seen.contains("kept-42") && seen.contains("ANTHROPIC_BASE_URL") && !seen.contains(PROVIDER_KEY), "{seen}");
    let note = gateway.data_dir().join(format!("sessions/{}/workspace/note.txt", first.session()));
    assert_eq!(std::fs::read_to_string(note).unwrap(), "kept-42\n");
}

on!(a_sandbox_has_nothing_of_the_host_or_of_another_session);
async fn a_sandbox_has_nothing_of_the_host_or_of_another_session(engine: Engine) {
    let setup = Setup::new().config(&engine.toml()).env("PRIVATE", "of-the-gateway");
    std::fs::write(setup.dir().join("private-file"), "").unwrap();
    let gateway = setup.start().await;
    let (id, other) = (session(&gateway, "shell").await, session(&gateway, "shell").await);
    sh(&gateway, &other, "touch private-file ~/private-file /tmp/private-file; sleep 987 >/dev/null 2>&1 &").await;
    let sh = async |line: &str| sh(&gateway, &id, line).await;

    // A kernel with tunnel modules gives each namespace devices for them, which are down.
    assert_eq!(sh("tail -n +2 /proc/net/route; grep -v ' lo$' /proc/net/if_inet6; true").await, "");
    assert_eq!(sh("grep -cE '^ *(eth|en|wl|tap|veth)' /proc/net/dev; true").await, "0");
    let own_model = format!("curl --noproxy '*' -sS {}", gateway.model.url());
    refused(&gateway, &id, &own_model, "connect").await;

    let environments = sh("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true").await;
    for secret in [PROVIDER_KEY, ADMIN_KEY, "of-the-gateway", "sleep\x00987"] {
        assert!(!environments.contains(secret), "{secret} is in {environments}");
    }
    let search = "find / \\( -path /proc -o -path /sys -o -path /usr \\) -prune -o -name private-file -print; true";
    assert_eq!(sh(search).await, "");
    sh(&format!("test ! -e {:?} && test ! -e {:?}", gateway.dir(), gateway.data_dir())).await;

    let status = sh("grep -E '^(CapEff|CapBnd|NoNewPrivs)' /proc/self/status | cut -f2").await;
    assert_eq!(status, "0000000000000000\n0000000000000000\n1");
    assert_eq!(sh("id -un; echo $HOME; pwd; test $(id -u) != 0").await, "agent\n/home/agent\n/workspace");
    assert_eq!(sh("cut -d' ' -f7 /proc/1/stat").await, "0", "there is a controlling terminal");
    assert_eq!(sh("df -k --output=size /tmp | tail -n 1 | tr -d ' '").await, "1048576");
    for place in ["/run/moorage/new", "/opt/moorage/runtime/new"] {
        refused(&gateway, &id, &format!("touch {place}"), "Read-only").await;
    }
    refused(&gateway, &id, "touch /usr/new", "/usr/new").await;
}
