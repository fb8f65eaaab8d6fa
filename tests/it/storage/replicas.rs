//! Replicas that share their files through a bucket or a data directory.

use serde_json::json;

use super::{directories, id_of, setup, stdout, turn};
use crate::openai::files::upload;
use crate::sessions::processes::kill_sandbox;
use crate::support::postgres::Database;
use crate::support::{Bucket, NOTHING_WARM, Setup, eventually};

#[tokio::test]
async fn a_session_is_forked_and_rewound_from_another_machine_and_wakes_there() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let replica = || setup(&bucket, &format!("database = '{}'\n", database.url)).start();
    let (mut owner, other) = tokio::join!(replica(), replica());
    // A workspace with ignored files is cloned from its directory, where there is one.
    turn(&owner, "git init -q; echo built > .gitignore; echo 1 | tee f > built").await;
    turn(&owner, "echo 2 > f").await;
    let id = id_of(&owner, "s").await;

    let fork = other.act("s", "fork").await["id"].as_str().unwrap().to_owned();
    assert_eq!(stdout(&other, &fork, "cat f built").await, "2\n1");
    other.post("/sessions/s/rewind", json!({"turn": 1})).await.ok();

    owner.kill();
    assert!(kill_sandbox(owner.data_dir(), &id) > 0);
    // A replica that starts in its place knows at once that it is dead. This one has lost the directory.
    std::fs::remove_dir_all(owner.data_dir().join("sessions").join(&id)).unwrap();
    owner.restart().await;
    assert_eq!(turn(&other, "cat f; echo 3 > built").await, "1");
    owner.act("s", "stop").await;
    assert_eq!(stdout(&owner, "s", "cat built").await, "3");
}

#[tokio::test]
async fn a_replica_that_starts_in_the_same_directory_clears_away_only_what_has_no_owner() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let config = |warm: u8| format!("database = '{}'\nprofiles.shell.warm = {warm}\n", database.url);
    let first = setup(&bucket, &config(1)).start().await;
    first.wait_for_log("a warm session is ready").await;
    let warm = directories(&first).remove(0);
    let left = first.data_dir().join("sessions").join(format!("sess_{}", uuid::Uuid::new_v4().simple()));
    std::fs::create_dir(&left).unwrap();
    std::fs::write(left.join("working-copy"), "of a session that has been deleted").unwrap();

    let _second = setup(&bucket, &config(0)).data_dir(first.data_dir()).start().await;

    eventually("the leftover to go", async || (!left.exists()).then_some(())).await;
    let reply = first.conversation("shell").say("echo kept > f").await;
    assert!(warm.ends_with(reply.session()) && warm.join("workspace/f").exists(), "{}", first.log());
}

#[tokio::test]
async fn without_a_bucket_replicas_must_share_one_data_directory() {
    let (database, data, checkout) = (Database::new(), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let replica = || Setup::new().config(&format!("database = '{}'{NOTHING_WARM}", database.url));
    let (one, other) = tokio::join!(replica().data_dir(data.path()).start(), replica().data_dir(data.path()).start());

    let log = replica().try_start().await.err().expect("it has started with a directory of its own");
    assert!(log.contains("keeps its files in another data directory"), "{log}");

    let file = upload(&one, "a.txt", b"shared", &[]).await.ok()["id"].as_str().unwrap().to_owned();
    assert_eq!(other.get(&format!("/v1/files/{file}/content")).await.bytes, &b"shared"[..]);

    let pack = "git init -q; echo local > f; git add f; git -c user.name=a -c user.email=a@a commit -qm a; tar -c .";
    let archive = std::process::Command::new("sh").args(["-ec", pack]).current_dir(checkout.path()).output().unwrap();
    let id = one.post("/checkouts", json!({})).bytes(archive.stdout).unchecked().await.ok()["id"].clone();
    other.post("/sessions", json!({"profile": "shell", "name": "s", "repos": [{"checkout": id}]})).await.ok();
    assert_eq!(stdout(&one, "s", "cat f").await, "local");
}
