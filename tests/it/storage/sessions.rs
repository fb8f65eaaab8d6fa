//! A stopped session is only rows and objects.

use serde_json::json;

use super::{LIST_FILES, MAKE_FILES, directories, objects, setup, stdout, turn};
use crate::openai::files::upload;
use crate::repos::gitea::{GITEA, Repository};
use crate::sandbox::engines::Engine;
use crate::support::{BUCKET_SECRET, Bucket, NOTHING_WARM, eventually};

async fn a_stopped_session_has_no_directory_and_wakes_with_every_file_as_it_was(engine: Engine) {
    let bucket = Bucket::new().await;
    let gateway = setup(&bucket, &engine.toml()).start().await;
    turn(&gateway, MAKE_FILES).await;
    let before = stdout(&gateway, "s", LIST_FILES).await;
    assert!(before.contains("./built/twin 288894 2") && before.contains("./closed/unreadable f 0 "), "{before}");
    gateway.act("s", "stop").await;
    assert_eq!(directories(&gateway).len(), 0, "{}", gateway.log());
    assert_eq!(stdout(&gateway, "s", LIST_FILES).await, before);
    assert_eq!(stdout(&gateway, "s", "chmod 400 closed/unreadable; cat closed/unreadable").await, "hidden");

    // What a process writes as it is ended is saved too.
    let last_words = "sh -c 'trap \"echo bye > last; exit\" TERM; touch ready; while sleep 1; do :; done; sleep 9' \
                      >/dev/null 2>&1 & until [ -e ready ]; do sleep 0.01; done";
    turn(&gateway, last_words).await;
    gateway.act("s", "stop").await;
    assert_eq!(gateway.get("/sessions/s/files/last").await.ok().body(), "bye\n");
}

crate::sandbox::on!(a_stopped_session_has_no_directory_and_wakes_with_every_file_as_it_was: bubblewrap, docker);

#[tokio::test]
async fn a_stopped_session_is_written_forked_rewound_measured_and_deleted() {
    let bucket = Bucket::new().await;
    let gateway = setup(&bucket, "").env("AWS_SESSION_TOKEN", BUCKET_SECRET).env("MOORAGE_LOG", "debug").start().await;
    turn(&gateway, "git init -q; echo built > .gitignore; head -c 7000000 /dev/urandom > built; echo 1 > f").await;
    assert!(!turn(&gateway, "echo 2 > f; env; cat /proc/*/environ /proc/*/cmdline").await.contains(BUCKET_SECRET));
    let sum = stdout(&gateway, "s", "cksum built").await;
    gateway.act("s", "stop").await;
    let large = async || objects(&bucket, "checkpoints/").await.iter().map(|(_, size)| size / 7_000_000).sum::<u64>();
    assert!(large().await >= 1);
    let disk = gateway.get("/disk").await.ok();
    assert!(disk["sessions"][0]["workspace"].as_u64().unwrap() > 7_000_000, "{}", disk.json);
    assert!(disk["keys"][0]["checkpoints"].as_u64().unwrap() > 7_000_000, "{}", disk.json);

    gateway.put("/sessions/s/files/upload", "sent").await.ok();
    eventually("the directory to go", async || directories(&gateway).is_empty().then_some(())).await;
    assert_eq!(gateway.get("/sessions/s/files/upload").await.ok().body(), "sent");
    let fork = gateway.post("/sessions/s/fork", json!({"turn": 1})).await.ok()["id"].as_str().unwrap().to_owned();
    gateway.act(&fork, "stop").await;
    assert_eq!(stdout(&gateway, &fork, "cat f; cksum built").await, format!("1\n{sum}"));
    gateway.post("/sessions/s/rewind", json!({"turn": 1})).await.ok();
    gateway.act("s", "stop").await;
    assert_eq!(stdout(&gateway, "s", "cat f; cksum built").await, format!("1\n{sum}"));
    eventually("the large file to be stored once", async || (large().await == 1).then_some(())).await;

    for session in ["s", &fork] {
        gateway.delete(&format!("/sessions/{session}")).await.ok();
    }
    eventually("the packs to go", async || objects(&bucket, "checkpoints/").await.is_empty().then_some(())).await;
    assert_eq!(directories(&gateway).len(), 0);
    assert!(!gateway.log().contains(BUCKET_SECRET) && !gateway.log().contains("ERROR"), "{}", gateway.log());
}

#[tokio::test]
async fn uploaded_files_and_large_messages_are_in_the_bucket_and_a_backup_is_refused() {
    let bucket = Bucket::new().await;
    let gateway = setup(&bucket, "").start().await;
    // It goes up in several parts.
    let content = b"0123456789\xff".repeat(1 << 20);
    let file = upload(&gateway, "big.bin", &content, &[]).await.ok()["id"].as_str().unwrap().to_owned();
    assert!(gateway.get(&format!("/v1/files/{file}/content")).await.bytes == content);
    assert_eq!(objects(&bucket, "files/").await[0].1, content.len() as u64);
    gateway.delete(&format!("/v1/files/{file}")).await.ok();
    assert_eq!(objects(&bucket, "files/").await, []);

    let long = "x".repeat(300_000);
    let mut chat = gateway.conversation("shell");
    chat.add("user", long.as_str()).add("assistant", "?");
    let session = chat.say("true").await.session();
    assert!(!objects(&bucket, "values/").await.is_empty());
    gateway.delete(&format!("/sessions/{session}")).await.ok();
    assert_eq!(objects(&bucket, "values/").await, []);

    let backup = gateway.run(&["backup", "backup.tar"]).await;
    let advice = if gateway.database().is_some() { "pg_dump" } else { "own tools" };
    assert!(!backup.status.success() && String::from_utf8_lossy(&backup.stderr).contains(advice), "{backup:?}");
}

#[tokio::test]
async fn a_template_a_read_only_workspace_and_a_checkout_need_no_directory() {
    let (bucket, repo) = (Bucket::new().await, Repository::with("echo 1 > f; echo built > .gitignore"));
    let config = format!(
        "{}{}[profiles.app]\nagent = 'shell'\nread_only_workspace = true\nrepos = [{{ url = '{}' }}]\n\
         setup = ['date +%N | tee built > ~/mark']{NOTHING_WARM}",
        bucket.config(),
        GITEA.remote(),
        repo.url
    );
    let gateway = GITEA.setup("").config(&config).start().await;
    let state = "cmp built ~/mark && cat built f; touch new 2>/dev/null || echo read-only";
    let first = gateway.conversation("app").say(state).await;
    assert!(first.text().trim().ends_with("\n1\nread-only"), "{}", first.text());
    gateway.act(&first.session(), "stop").await;
    assert_eq!(directories(&gateway).len(), 0);
    assert_eq!(stdout(&gateway, &first.session(), state).await, first.text().trim());
    // The mark shows that the setup has not run again.
    assert_eq!(gateway.new_key("other").await.conversation("app").say(state).await.text(), first.text());

    repo.sh("echo local > f");
    let mut spawn = gateway.command(&["spawn", "s", "-p", "shell", "--repo", "."]);
    let spawned = spawn.current_dir(repo.directory()).output().await.unwrap();
    assert!(spawned.status.success(), "{spawned:?}");
    assert_eq!(stdout(&gateway, "s", "cat f").await, "local");
    assert_eq!(objects(&bucket, "checkouts/").await, []);
}

#[tokio::test]
async fn saved_files_are_never_written_into_a_mount() {
    let (bucket, host) = (Bucket::new().await, tempfile::tempdir().unwrap());
    let mut gateway = setup(&bucket, "").start().await;
    turn(&gateway, "mkdir data; echo own > data/f; echo kept > other").await;
    gateway.act("s", "stop").await;
    std::fs::write(host.path().join("f"), "host").unwrap();
    let mount = format!("{{ source = {:?}, target = '/workspace/data', writable = true }}", host.path());
    gateway.reconfigure(&format!("{}profiles.shell.mounts = [{mount}]{NOTHING_WARM}", bucket.config()));
    gateway.restart().await;
    assert_eq!(stdout(&gateway, "s", "cat other").await, "kept");
    assert_eq!(std::fs::read_to_string(host.path().join("f")).unwrap(), "host");
}
