//! A gateway on PostgreSQL, and moving one there with `moorage migrate`.

use serde_json::json;

use super::{run, shell, spawn};
use crate::support::postgres::{Database, Server};
use crate::support::{Bucket, Gateway, NOTHING_WARM, Reply, Setup, eventually};

const SERVE: &[&str] = &["serve", "--listen", "127.0.0.1:0"];

async fn assert_says(gateway: &Gateway, args: &[&str], code: i32, words: &str) {
    let said = run(gateway, args, code).await;
    assert!(said.contains(words), "{args:?}: {said}");
}

async fn stop(gateway: &mut Gateway) {
    gateway.terminate();
    gateway.exited().await;
}

#[tokio::test]
async fn a_gateway_outlasts_a_crash_of_its_database_and_the_commands_know_where_its_data_is() {
    let database = Server::start().database();
    let tls = format!("sslmode=verify-full&sslrootcert={}", database.server().certificate());
    let url = database.url.replace("127.0.0.1", "localhost").replace("sslmode=disable", &tls);
    let config = format!("database = '{url}'{NOTHING_WARM}");
    let mut gateway = Setup::sqlite().config(&config).start().await;
    spawn(&gateway, "shell", "s").await;
    shell(&gateway, "s", "echo one > f").await;
    database.server().restart();
    assert_eq!(gateway.conversation("shell").ask("cat f").session("s").await.ok().text().trim(), "one");
    database.run("ALTER TABLE sessions ADD COLUMN of_a_later_version TEXT");
    assert_eq!(shell(&gateway, "s", "cat f").await, "one");
    assert_eq!(gateway.session("s").await["name"], "s");

    let disk = gateway.get("/disk").await.ok();
    assert!(disk["gateway"]["database"].as_u64().unwrap() > 1 << 20, "{}", disk.json);
    let doctor = String::from_utf8(gateway.run(&["doctor"]).await.stdout).unwrap();
    assert!(doctor.contains("with TLS") && !doctor.contains(&database.server().password), "{doctor}");
    assert_says(&gateway, &["backup", "backup.tar"], 1, "pg_dump").await;
    assert_says(&gateway, &["restore", "/dev/null"], 1, "moorage migrate").await;

    stop(&mut gateway).await;
    assert!(!gateway.data_dir().join("moorage.db").exists() && !gateway.log().contains(&database.server().password));
    gateway.reconfigure("");
    assert_says(&gateway, SERVE, 1, "has been used with PostgreSQL").await;
    let other = database.server().database();
    gateway.reconfigure(&format!("database = '{}'", other.url));
    assert_says(&gateway, SERVE, 1, "has been used with another database").await;
    gateway.reconfigure(&format!("database = '{}'", other.url.replace("/test_", "/missing_")));
    assert_says(&gateway, SERVE, 1, "does not exist; `createdb` makes it\n").await;
    gateway.reconfigure(&config);
}

#[tokio::test]
async fn a_conversation_goes_on_after_a_migration_that_was_refused_killed_and_repeated() {
    let (bucket, database) = (Bucket::new().await, Database::new());
    let moved = format!("database = '{}'\n{}{NOTHING_WARM}", database.url, bucket.config());
    let mut gateway = Setup::sqlite().config(NOTHING_WARM).start().await;
    gateway.model.push([Reply::bash("echo kept > f"), Reply::says("Made.")]);
    let mut chat = gateway.conversation("claude-code");
    let session = chat.say("Un café").await.session();
    let team = gateway.new_key("team").await;
    let odd = "a\0b\u{1}\t\\N\r\n\\.\n";
    let vault = team.post("/v1/vaults", json!({"name": odd})).await.ok();
    let turns = gateway.turns(&session).await;

    gateway.reconfigure(&moved);
    assert_says(&gateway, &["migrate"], 1, "another gateway is using").await;
    gateway.kill();
    assert_says(&gateway, &["migrate"], 1, &format!("{session} has not stopped")).await;
    assert_says(&gateway, SERVE, 1, "moorage migrate").await;
    gateway.reconfigure(NOTHING_WARM);
    gateway.restart().await;
    gateway.act(&session, "stop").await;
    stop(&mut gateway).await;

    gateway.reconfigure(&moved);
    let other = Setup::sqlite().config(&format!("database = '{}'{NOTHING_WARM}", database.url)).start().await;
    other.new_key("other").await;
    drop(other);
    assert_says(&gateway, &["migrate"], 1, "it has other data").await;
    assert_eq!(database.run("DELETE FROM keys RETURNING name; DELETE FROM data_directory"), "other");

    // It is killed when the rows are there and a sandbox is about to save the session's files.
    database.run(
        "CREATE FUNCTION hang() RETURNS TRIGGER LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END';
         CREATE TRIGGER hang BEFORE INSERT ON saved_files FOR EACH ROW EXECUTE FUNCTION hang()",
    );
    let hanging = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    let mut first = gateway.command(&["migrate"]).spawn().unwrap();
    eventually("the save", async || (!database.run(&format!("SELECT 1 {hanging}")).is_empty()).then_some(())).await;
    first.kill().await.unwrap();
    // A write that was waiting behind the first one would hang in its turn.
    database.run(&format!(
        "CREATE OR REPLACE FUNCTION hang() RETURNS TRIGGER LANGUAGE plpgsql AS 'BEGIN RETURN new; END';
         SELECT pg_terminate_backend(pid) {hanging}"
    ));
    for config in [NOTHING_WARM, &moved] {
        gateway.reconfigure(config);
        assert_says(&gateway, SERVE, 1, "`moorage migrate` has not finished").await;
    }
    assert_says(&gateway, &["migrate"], 0, "those of 1 session").await;
    assert_says(&gateway, &["migrate"], 0, "nothing left to move").await;
    gateway.reconfigure(&moved.replace("/gateway'", "/other'"));
    assert_says(&gateway, &["migrate"], 1, "another bucket or prefix").await;

    // Another machine has nothing of the data directory.
    gateway.reconfigure(&moved);
    let new = Setup::sqlite().config(&moved).start().await;
    assert_eq!(new.turns(&session).await[0]["output"], turns[0]["output"]);
    assert_eq!(new.get("/sessions?q=cafe").await.data()[0]["id"], session);
    let route = format!("/v1/vaults/{}", vault["id"].as_str().unwrap());
    assert_eq!(new.with_key(&team.key).get(&route).await.ok()["name"], vault["name"]);
    new.model.push([Reply::bash("cat f"), Reply::says("Read.")]);
    let mut later = new.conversation("claude-code");
    later.messages = chat.messages.clone();
    assert_eq!(later.say("Read it.").await.session(), session);
    let call = new.model.last_call();
    assert_eq!(call.user_texts(), ["Un café", "Read it."]);
    assert_eq!(call.all_tool_results()[1].text.trim(), "kept");
}
