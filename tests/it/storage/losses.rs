//! Sandboxes, directories and a bucket that go away.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{directories, id_of, setup, stdout, turn};
use crate::sessions::processes::{inside, kill_sandbox};
use crate::support::{Bucket, Gateway, NOTHING_WARM, Reply, eventually};

/// Kills the gateway and the session's sandbox, as when their machine fails.
async fn crash(gateway: &mut Gateway, id: &str) {
    gateway.kill();
    assert!(kill_sandbox(gateway.data_dir(), id) > 0);
    eventually("the sandbox to end", async || inside(gateway.data_dir(), id).is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_session_whose_machine_is_lost_goes_on_from_its_last_checkpoint_and_transcript() {
    let bucket = Bucket::new().await;
    let mut gateway = setup(&bucket, "").env("MOORAGE_LOG", "debug").start().await;
    let commands = ["git init -q; echo built > .gitignore; echo 1 | tee f gone > built", "echo 2 > f; rm gone"];
    gateway.model.push(commands.into_iter().flat_map(|line| [Reply::bash(line), Reply::says("Done.")]));
    gateway.model.push([Reply::says("Still here.")]);
    let mut chat = gateway.conversation("claude-code");
    let id = chat.say("one").await.session();
    gateway.act(&id, "stop").await;
    let saves = |gateway: &Gateway| gateway.log().matches("the agent's record is saved").count();
    let before = saves(&gateway);
    chat.say("two").await;
    assert_eq!(gateway.model.last_call().thinking_lost(), 0);
    gateway.get(&format!("/sessions/{id}/diff")).await.ok();
    eventually("the record to be saved", async || (saves(&gateway) > before).then_some(())).await;

    crash(&mut gateway, &id).await;
    std::fs::remove_dir_all(&directories(&gateway)[0]).unwrap();
    gateway.restart().await;
    let mut next = gateway.conversation("claude-code");
    next.messages = chat.messages;
    assert_eq!(next.say("three").await.session(), id);
    let call = gateway.model.last_call();
    assert_eq!((call.user_texts().len(), call.all_tool_results().len(), call.thinking_lost()), (3, 2, 0));
    assert_eq!(stdout(&gateway, &id, "ls; cat f built").await, "built\nf\n2\n1");
    gateway.wait_for_event(&id, |frame| frame.json["subtype"] == "files_restored").await;
}

#[tokio::test]
async fn a_directory_that_outlives_its_sandbox_is_saved_unless_the_session_has_moved_on() {
    let bucket = Bucket::new().await;
    let mut gateway = setup(&bucket, "").start().await;
    turn(&gateway, "echo 1 > f").await;
    let id = id_of(&gateway, "s").await;
    let is_erased = async |gateway: &Gateway| {
        eventually("the directory to go", async || directories(gateway).is_empty().then_some(())).await;
    };
    // No checkpoint has what a command writes.
    stdout(&gateway, "s", "echo 2 >> f").await;
    assert!(kill_sandbox(gateway.data_dir(), &id) > 0);
    is_erased(&gateway).await;
    stdout(&gateway, "s", "echo 3 >> f").await;
    crash(&mut gateway, &id).await;
    gateway.restart().await;
    is_erased(&gateway).await;
    assert_eq!(stdout(&gateway, "s", "xargs < f; echo stale >> f").await, "1 2 3");

    // While the directory is away, the gateway is like one on another machine.
    crash(&mut gateway, &id).await;
    let (directory, aside) = (directories(&gateway).remove(0), gateway.dir().join("aside"));
    std::fs::rename(&directory, &aside).unwrap();
    gateway.restart().await;
    turn(&gateway, "echo 4 >> f").await;
    gateway.act("s", "stop").await;
    std::fs::rename(&aside, &directory).unwrap();
    assert_eq!(turn(&gateway, "xargs < f").await, "1 2 3 4");

    // A power cut soon after a wake leaves files that have not reached the disk.
    crash(&mut gateway, &id).await;
    std::fs::write(directory.join("workspace/f"), "").unwrap();
    assert!(directory.join("unsynced").exists());
    std::fs::write(directory.join("unsynced"), "the id of an earlier boot").unwrap();
    gateway.restart().await;
    assert_eq!(turn(&gateway, "xargs < f").await, "1 2 3 4");
}

#[tokio::test]
async fn files_that_cannot_be_saved_are_kept() {
    let (bucket, is_refusing) = (Bucket::new().await, Arc::new(AtomicBool::new(false)));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = bucket.config_at(&format!("http://{}", listener.local_addr().unwrap()));
    tokio::spawn(proxy(listener, bucket.endpoint().trim_start_matches("http://").to_owned(), is_refusing.clone()));
    let gateway = Gateway::with(&(config + NOTHING_WARM)).await;
    turn(&gateway, "echo 1 > f").await;
    stdout(&gateway, "s", "echo 2 >> f").await;

    is_refusing.store(true, Ordering::SeqCst);
    let stop = gateway.act("s", "stop");
    let recover = async {
        // One gateway stops the sandbox and keeps the directory. With replicas, it keeps the sandbox too.
        let has_failed =
            |log: String| log.contains("cannot save the session's files") || log.contains("storage is away");
        eventually("the save to fail", async || has_failed(gateway.log()).then_some(())).await;
        assert_eq!(directories(&gateway).len(), 1);
        is_refusing.store(false, Ordering::SeqCst);
    };
    tokio::join!(stop, recover);
    assert_eq!(turn(&gateway, "xargs < f").await, "1 2");
    gateway.act("s", "stop").await;
    assert_eq!(directories(&gateway).len(), 0);
}

/// Passes connections on to the S3 server, or answers them with 403.
async fn proxy(listener: TcpListener, server: String, is_refusing: Arc<AtomicBool>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let (mut server, is_refusing) = (TcpStream::connect(&server).await.unwrap(), is_refusing.clone());
        tokio::spawn(async move {
            let (mut requests, mut answers) = ([0; 8192], [0; 8192]);
            loop {
                tokio::select! {
                    read = client.read(&mut requests) => match read? {
                        0 => break,
                        _ if is_refusing.load(Ordering::SeqCst) => {
                            client.write_all(b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").await?;
                            tokio::io::copy(&mut client, &mut tokio::io::sink()).await?;
                        }
                        count => server.write_all(&requests[..count]).await?,
                    },
                    read = server.read(&mut answers) => match read? {
                        0 => break,
                        count => client.write_all(&answers[..count]).await?,
                    },
                }
            }
            std::io::Result::Ok(())
        });
    }
}
