//! A replica that dies, is cut off or is replaced.

use rustix::process::Signal;

use super::rig::Replicas;
use crate::sessions::{HOLD, printed, release, shell};
use crate::support::{Client, Frames, Gate, NOTHING_WARM, Reply, eventually};

/// Waits until a held turn's text is stored, and the stream's replica knows that. Only then can the stream outlive the
/// session's owner.
async fn until_held(stream: &mut Frames, replica: &Client, session: &str) {
    stream.until_text("waiting").await;
    let is_stored = async || replica.turns(session).await.pop()?["output"].as_str()?.contains("waiting").then_some(());
    eventually("the text to be stored", is_stored).await;
    replica.exec(session, "true").await;
}

#[tokio::test]
async fn when_the_owner_is_killed_another_adopts_its_turns_and_clients_get_whole_replies() {
    let mut replicas = Replicas::start(2).await;
    let line = format!("echo ran >> runs; {HOLD}; echo $WORD");
    // This one's client is at the replica that stays.
    let (mut staying, first) = shell(&replicas[0], "WORD=kept").await;
    let mut stream = staying.through(&replicas[1]).ask(line.as_str()).stream().await;
    until_held(&mut stream, &replicas[1], &first).await;

    let gate = Gate::new();
    replicas.model.script({
        let gate = gate.clone();
        move |call| match call.all_tool_results().len() {
            0 => Reply::bash("echo ran >> runs"),
            _ => Reply::new().wait(&gate).text("Whole."),
        }
    });
    let mut agent = replicas[0].conversation("claude-code");
    let lost = tokio::spawn(agent.ask("Go.").try_send());
    gate.reached().await;

    replicas[0].kill();
    assert!(lost.await.unwrap().is_err());
    gate.open();
    let reply = agent.through(&replicas[1]).request().retried().await.ok();
    assert_eq!(reply.text(), "Whole.");
    release(&replicas[1], &first).await;
    assert_eq!(printed(&stream.finish().await), "waiting\nkept");
    for session in [first, reply.session()] {
        assert_eq!(replicas[1].exec(&session, "cat runs").await["stdout"], "ran\n");
    }
}

#[tokio::test]
async fn a_former_owner_that_comes_back_writes_nothing_and_ends() {
    let mut replicas = Replicas::start(3).await;
    let mut turns = Vec::new();
    for owner in 0..2 {
        let (mut chat, session) = shell(&replicas[owner], &format!("WORD=kept # {owner}")).await;
        let mut stream = chat.through(&replicas[2]).ask(format!("{HOLD}; echo $WORD")).stream().await;
        until_held(&mut stream, &replicas[2], &session).await;
        turns.push((chat, session, stream));
    }
    replicas[0].signal(Signal::STOP);
    replicas.set_connected(1, false);
    // These wait in the former owners, which act on them as soon as they can.
    let stops = [0, 1].map(|owner| {
        let path = format!("/sessions/{}/stop", turns[owner].1);
        tokio::spawn(replicas[owner].post(&path, serde_json::json!({})).try_send())
    });

    for (chat, session, stream) in &mut turns {
        release(&replicas[2], session).await;
        let reply = stream.finish().await;
        assert_eq!(printed(&reply), "waiting\nkept");
        chat.keep(&reply);
    }
    replicas[0].signal(Signal::CONT);
    replicas.set_connected(1, true);
    for (owner, (chat, session, _)) in turns.iter_mut().enumerate() {
        assert_eq!(replicas[owner].exited().await.code(), Some(1));
        assert!(replicas[owner].log().contains("the others have taken over"));
        assert_eq!(printed(&chat.say("echo $WORD").await), "kept");
        let stored = replicas[2].turns(session).await;
        assert_eq!(Vec::from_iter(stored.iter().map(|turn| &turn["status"])), ["completed"; 3]);
    }
    stops.iter().for_each(|stop| stop.abort());
}

#[tokio::test]
async fn a_rolling_upgrade_fails_no_turn() {
    let mut replicas = Replicas::with(2, &format!("[sessions]\nshutdown_grace = '1s'{NOTHING_WARM}")).await;
    let (mut chat, session) = shell(&replicas[0], "WORD=kept").await;
    chat.add("user", format!("echo ran >> runs; {HOLD}; echo $WORD"));
    let mut stream = chat.through(&replicas[1]).request().stream().await;
    stream.until_text("waiting").await;
    let (mut idle, _) = shell(&replicas[0], "echo one > file").await;

    replicas[0].terminate();
    assert_eq!(printed(&idle.through(&replicas[1]).say("cat file").await), "one");
    assert!(replicas[0].exited().await.success());
    replicas[0].restart().await;
    replicas[1].terminate();
    assert!(replicas[1].exited().await.success());
    drop(stream);
    replicas[1].restart().await;

    let mut retry = chat.request().retried().stream().await;
    release(&replicas[0], &session).await;
    assert_eq!(printed(&retry.finish().await), "waiting\nkept");
    assert_eq!(replicas[0].exec(&session, "cat runs").await["stdout"], "ran\n");
    assert_eq!(printed(&idle.say("cat file").await), "one");
    assert_eq!(replicas.expulsions(0) + replicas.expulsions(1), 0);
}

#[tokio::test]
async fn a_session_whose_machine_is_lost_goes_on_elsewhere_from_its_last_turn() {
    let mut replicas = Replicas::apart(2, NOTHING_WARM).await;
    let (mut chat, session) = shell(&replicas[0], "echo one > file").await;
    // A turn starts only when the files of the one before it are stored.
    chat.say("true").await;
    replicas[0].kill();
    replicas.wait_for_expulsions(0, 1).await;
    let reply = chat.through(&replicas[1]).say("echo two >> file; cat file").await;
    assert_eq!((printed(&reply), reply.session()), ("one\ntwo".into(), session.clone()));

    // The machine comes back with a sandbox and files that are out of date.
    replicas[0].restart().await;
    let is_gone =
        async || crate::sessions::processes::inside(replicas[0].data_dir(), &session).is_empty().then_some(());
    eventually("the old sandbox to end", is_gone).await;
    replicas[1].act(&session, "stop").await;
    assert_eq!(printed(&chat.through(&replicas[0]).say("cat file").await), "one\ntwo");
}

#[tokio::test]
async fn a_replica_that_is_stopping_saves_its_idle_sessions_while_it_still_has_a_client() {
    let mut replicas = Replicas::apart(2, &format!("[sessions]\nshutdown_grace = '1h'{NOTHING_WARM}")).await;
    let (mut idle, session) = shell(&replicas[0], "git init -q; echo log > .gitignore; echo kept > log").await;
    let (mut busy, held) = shell(&replicas[0], "true").await;
    let mut stream = busy.ask(HOLD).stream().await;
    stream.until_text("waiting").await;

    replicas[0].terminate();
    replicas[1].wait_for_state(&session, "stopped").await;
    assert_eq!(printed(&idle.through(&replicas[1]).say("cat log").await), "kept");
    release(&replicas[1], &held).await;
    assert_eq!(printed(&stream.finish().await), "waiting");
}
