//! `moorage backup` and `moorage restore`

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;

use super::{run, shell, spawn};
use crate::sandbox::engines::Engine;
use crate::sandbox::on;
use crate::support::{Client, Gate, Gateway, NOTHING_WARM, Reply, Setup, within};

async fn restore(original: &Gateway, backup: &Path, data_dir: &Path, code: i32) -> String {
    run(original, &["restore", backup.to_str().unwrap(), "--data-dir", data_dir.to_str().unwrap()], code).await
}

async fn upload(client: &Client, content: &str) -> String {
    let body = format!(
        "--b\r\nContent-Disposition: form-data; name=\"purpose\"\r\n\r\nuser_data\r\n--b\r\n\
         Content-Disposition: form-data; name=\"file\"; filename=\"a.txt\"\r\n\r\n{content}\r\n--b--\r\n"
    );
    let request = client.post("/v1/files", json!({})).bytes(body);
    request.header("content-type", "multipart/form-data; boundary=b").await.ok()["id"].as_str().unwrap().to_owned()
}

async fn stdout(client: &Client, session: &str, line: &str) -> String {
    client.exec(session, line).await["stdout"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_backup_shows_the_moment_at_which_it_began_whatever_happens_while_it_is_made() {
    let original = Setup::sqlite().config(NOTHING_WARM).start().await;
    let user = original.new_key("user").await;
    // Sessions are copied oldest first, and no buffer holds this one, so the backup waits in it for its reader.
    shell(&user, "large", "mkdir -p ~/.cache; head -c 50000000 /dev/zero > ~/.cache/zeros").await;
    shell(&user, "doomed", "echo shared > f; echo own > g").await;
    shell(&user, "moving", "echo shared > f; echo 1 > count").await;
    user.put("/sessions/moving/files/uploaded", "for the next turn").await.ok();
    shell(&user, "rewound", "echo 1 > count").await;
    shell(&user, "rewound", "echo 2 > count").await;
    user.put("/sessions/rewound/files/uploaded", "too").await.ok();
    let long = format!("Remember {}.", "x".repeat(300_000));
    let mut chat = user.conversation("claude-code");
    let gate = Gate::new();
    original.model.push([Reply::bash("echo one > log"), Reply::says("One.")]);
    let talker = chat.say(long.as_str()).await.session();
    original.model.push([Reply::bash("echo half >> log; touch half"), Reply::new().wait(&gate).text("Two.")]);
    let running = tokio::spawn(chat.clone().ask("second").send());
    gate.reached().await;
    let (kept, deleted) = (upload(&user, "kept").await, upload(&user, "deleted").await);

    user.get("/backup").await.fails(403, "permission_denied");
    let (mut download, mut bytes) = (original.get("/backup").raw().await.unwrap(), Vec::new());
    while memchr::memmem::find(&bytes, b"/home.tar.").is_none() {
        bytes.extend(within("the backup", download.chunk()).await.unwrap().unwrap());
    }
    gate.open();
    assert_eq!(running.await.unwrap().ok().text(), "Two.");
    shell(&user, "moving", "echo 2 > count; rm uploaded; touch later ~/later").await;
    user.post("/sessions/rewound/rewind", json!({"turn": 1, "force": true})).await.ok();
    user.delete("/sessions/doomed").await.ok();
    user.delete(&format!("/v1/files/{deleted}")).await.ok();
    shell(&user, "newer", "touch f").await;
    bytes.extend(within("the rest of the backup", download.bytes()).await.unwrap());
    assert!(!original.data_dir().join("snapshot").exists());

    let (file, data_dir) = (original.dir().join("backup.tar"), original.dir().join("restored"));
    fs::write(&file, bytes).unwrap();
    assert!(restore(&original, &file, &data_dir, 0).await.contains("Restored 4 sessions"));
    assert_eq!(fs::read_dir(data_dir.join("sessions")).unwrap().count(), 4);
    let restored = Setup::sqlite().config(NOTHING_WARM).data_dir(&data_dir).start().await;
    let user = restored.with_key(&user.key);

    assert_eq!(shell(&user, "large", "wc -c < ~/.cache/zeros").await, "50000000");
    let listing = shell(&user, "moving", "cat count uploaded; echo; ls . ~ | grep -c later; true").await;
    assert_eq!(listing, "1\nfor the next turn\n0");
    assert_eq!(user.get("/sessions/moving/files/f?turn=1").await.ok().body(), "shared\n");
    assert_eq!(user.turns("moving").await.len(), 2);
    assert_eq!(shell(&user, "rewound", "cat count uploaded").await, "2\ntoo");
    assert_eq!(user.get(&format!("/v1/files/{kept}/content")).await.ok().body(), "kept");
    user.get(&format!("/v1/files/{deleted}")).await.fails(404, "not_found");

    user.wait_for_state(&talker, "stopped").await;
    assert!(user.turns(&talker).await[1].to_string().contains("restored from a backup"));
    assert_eq!(stdout(&user, &talker, "ls; cat log").await, "log\none\n");
    let mut again = user.conversation("claude-code");
    again.messages = chat.messages;
    assert_eq!(again.say("third").await.session(), talker);
    let call = restored.model.last_call();
    assert!(call.mentions("echo one > log") && call.mentions(&long) && !call.mentions("touch half"));
    assert_eq!(fs::read(data_dir.join("link.key")).unwrap(), fs::read(original.data_dir().join("link.key")).unwrap());
}

on!(a_restored_gateway_has_each_sessions_files_and_leaves_the_originals_sandboxes_alone: bubblewrap, docker);
async fn a_restored_gateway_has_each_sessions_files_and_leaves_the_originals_sandboxes_alone(engine: Engine) {
    let config = engine.toml() + NOTHING_WARM;
    let original = Setup::sqlite().config(&format!("{config}[profiles.gone]\nagent = 'shell'")).start().await;
    let outside = original.dir().join("outside");
    fs::write(&outside, "not for a backup").unwrap();
    let files = format!("git init -q; echo built > .gitignore; echo ignored > built; ln -s {outside:?} link; V=alive");
    shell(&original, "live", &files).await;
    spawn(&original, "gone", "stopped").await;
    original.exec("stopped", "echo closed > ~/f; chmod 400 ~/f").await;
    original.act("stopped", "stop").await;
    original.reload(&config).await;

    let (file, data_dir) = (original.dir().join("backup.tar"), original.dir().join("restored"));
    assert!(run(&original, &["backup", "backup.tar"], 0).await.contains("Backed up 2 sessions"));
    assert!(run(&original, &["backup", "backup.tar"], 1).await.contains("exists"));
    let bytes = fs::read(&file).unwrap();
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    assert!(memchr::memmem::find(&bytes, b"not for a backup").is_none());
    assert_eq!(original.session("stopped").await["state"], "stopped");

    assert!(restore(&original, &file, original.data_dir(), 1).await.contains("another gateway is using"));
    if engine == Engine::Bubblewrap {
        let cut = original.dir().join("cut.tar");
        for size in [4000, bytes.len() - 1] {
            fs::write(&cut, &bytes[..size]).unwrap();
            let refusal = restore(&original, &cut, &data_dir, 1).await;
            assert!(refusal.contains("nothing was restored") && refusal.contains("cut short"), "{refusal}");
            assert!(["sessions", "moorage.db", "restoring"].iter().all(|name| !data_dir.join(name).exists()));
        }
    }
    restore(&original, &file, &data_dir, 0).await;
    assert!(restore(&original, &file, &data_dir, 1).await.contains("never overwrites"));

    let setup = Setup::sqlite().config(&format!("{config}[profiles.gone]\nagent = 'shell'"));
    let restored = setup.data_dir(&data_dir).start().await;
    let seen = shell(&restored, "live", "echo more >> built; cat built; readlink link; echo \"[$V]\"").await;
    assert_eq!(seen, format!("ignored\nmore\n{}\n[]", outside.display()));
    assert_eq!(
        stdout(&restored, "stopped", "cat ~/f; stat -c %a ~/f; test -O ~/f && echo own").await,
        "closed\n400\nown\n"
    );
    restored.delete("/sessions/live").await.ok();
    assert_eq!(shell(&original, "live", "echo $V; cat built").await, "alive\nignored");
}

#[tokio::test]
async fn a_session_that_cannot_be_copied_is_named_and_gets_its_last_checkpoint() {
    let original = Setup::sqlite().config(NOTHING_WARM).start().await;
    shell(&original, "deep", "echo kept > f").await;
    // No path can name the innermost of these directories.
    let nest = "n=$(printf %0200d 0); mkdir in; for i in $(seq 25); do mkdir out; mv in out/$n; mv out in; done";
    original.exec("deep", nest).await;
    let id = original.session("deep").await["id"].as_str().unwrap().to_owned();
    let complaint = format!("{id} has only the files of its last checkpoint");
    assert!(run(&original, &["backup", "backup.tar"], 1).await.contains(&complaint));

    let data_dir = original.dir().join("restored");
    assert!(restore(&original, &original.dir().join("backup.tar"), &data_dir, 1).await.contains(&complaint));
    let restored = Setup::sqlite().config(NOTHING_WARM).data_dir(&data_dir).start().await;
    assert_eq!(shell(&restored, "deep", "ls; cat f").await, "f\nkept");
}
