//! Sandboxes outlive the gateway, and nothing outlives a stop.

use std::path::Path;
use std::sync::Arc;

use bollard::models::ContainerCreateBody;
use moorage::id::SessionId;
use moorage::sandbox::{Backend, Spec};

use super::engines::{BASE_IMAGE, Engine};
use super::{host, session, sh};
use crate::support::{Gateway, MOORAGE, NOTHING_WARM, Setup, eventually, within};

on!(a_stop_leaves_nothing_but_the_files_and_a_delete_not_those);
async fn a_stop_leaves_nothing_but_the_files_and_a_delete_not_those(engine: Engine) {
    let gateway = Gateway::with(&(engine.toml() + NOTHING_WARM)).await;
    let outside = gateway.dir().join("outside");
    std::fs::create_dir_all(outside.join("kept")).unwrap();
    let id = session(&gateway, "shell").await;
    sh(&gateway, &id, "setsid sleep 999 & (trap '' TERM; exec sleep 998) &").await;
    sh(&gateway, &id, &format!("mkdir -p closed/in && ln -s {outside:?} closed/link && chmod 500 closed")).await;
    let pids = host::processes_of(&id);
    assert!(pids.len() >= 3, "{pids:?}");

    gateway.act(&id, "stop").await;

    assert!(pids.iter().all(|pid| host::field(*pid, "State").is_none()), "of {pids:?} some are left");
    assert_eq!(engine.containers(&id).await, [""; 0]);
    assert_eq!(host::children_of(gateway.pid()), [0; 0]);
    assert_eq!(host::names_in(&gateway.data_dir().join("sandboxes")), [""; 0]);
    eventually("descriptors to close", async || host::descriptors_for(gateway.pid(), &id).is_empty().then_some(()))
        .await;

    assert_eq!(sh(&gateway, &id, "ls closed").await, "in\nlink");
    gateway.delete(&format!("/sessions/{id}")).await.ok();
    assert_eq!(host::names_in(&gateway.data_dir().join("sessions")), [""; 0]);
    assert!(outside.join("kept").exists());
}

on!(the_next_gateway_adopts_a_sandbox_after_kill_9);
async fn the_next_gateway_adopts_a_sandbox_after_kill_9(engine: Engine) {
    let setup = Setup::new().config(&engine.toml());
    let too_long_for_a_socket = setup.dir().join("long ".repeat(30)).join("data");
    let mut gateway = setup.data_dir(too_long_for_a_socket).start().await;
    let mut chat = gateway.conversation("shell");
    let id = chat.say("remembered=yes").await.session();
    let first = host::first_process_of(&id);

    gateway.restart().await;

    assert_eq!(chat.say("echo $remembered").await.text().trim(), "yes");
    assert_eq!(host::first_process_of(&id), first);
    host::kill(first);
    let stopped = gateway.wait_for_state(&id, "stopped").await;
    assert_eq!(stopped["exit"]["signal"], 9, "{stopped}");
    assert_eq!(sh(&gateway, &id, "echo again").await, "again");
}

on!(a_term_from_outside_fails_the_running_turn: bubblewrap, docker);
async fn a_term_from_outside_fails_the_running_turn(engine: Engine) {
    let gateway = Gateway::with(&engine.toml()).await;
    let id = session(&gateway, "shell").await;
    let turn = gateway.conversation("shell").ask("touch begun; sleep 99").session(&id);
    let term = async {
        sh(&gateway, &id, "until test -e begun; do sleep 0.05; done").await;
        let first = rustix::process::Pid::from_raw(host::first_process_of(&id)).unwrap();
        rustix::process::kill_process(first, rustix::process::Signal::TERM).unwrap();
    };
    let (answer, ()) = tokio::join!(turn.send(), term);
    assert_eq!(answer.code(), Some("sandbox_lost"), "{}", answer.body());
}

pub async fn open(engine: Engine, data: &Path, runner: impl AsRef<Path>) -> Arc<dyn Backend> {
    let settings = engine.toml().parse::<toml::Table>().unwrap()["sandbox"].clone().try_into().unwrap();
    moorage::sandbox::open_with_runner(&settings, data, runner.as_ref()).await.unwrap()
}

fn spec() -> Spec {
    let (session, limits) = (SessionId::random(), Default::default());
    Spec {
        session,
        image: None,
        workspace: None,
        read_only_workspace: false,
        is_ephemeral: false,
        cloning: None,
        agent: None,
        mounts: Vec::new(),
        limits,
    }
}

on!(a_runner_that_fails_at_its_start_is_quoted);
async fn a_runner_that_fails_at_its_start_is_quoted(engine: Engine) {
    let data = tempfile::tempdir().unwrap();
    // As `cat runner`, it finds no such file.
    let sandbox = open(engine, data.path(), "/bin/cat").await.start(&spec()).await.unwrap();
    let exit = within("the exit", sandbox.exited()).await;
    sandbox.stop().await.unwrap();
    assert_eq!(exit.code, Some(1));
    assert!(exit.reason.contains("No such file"), "{exit:?}");
}

#[tokio::test]
async fn a_runner_that_does_not_end_on_term_is_killed() {
    let data = tempfile::tempdir().unwrap();
    let (backend, spec) = (open(Engine::Bubblewrap, data.path(), MOORAGE).await, spec());
    let sandbox = backend.start(&spec).await.unwrap();
    within("the runner", sandbox.accept()).await.unwrap();
    let first = rustix::process::Pid::from_raw(host::first_process_of(spec.session.as_str())).unwrap();
    rustix::process::kill_process(first, rustix::process::Signal::STOP).unwrap();
    within("the stop", sandbox.stop()).await.unwrap();
    assert_eq!(sandbox.exited().await.signal, Some(9));
}

#[tokio::test]
async fn a_runner_whose_bwrap_was_killed_is_found_but_a_stranger_with_its_pid_is_not() {
    let data = tempfile::tempdir().unwrap();
    let (backend, spec) = (open(Engine::Bubblewrap, data.path(), MOORAGE).await, spec());
    within("the runner", backend.start(&spec).await.unwrap().accept()).await.unwrap();
    let first = host::first_process_of(spec.session.as_str());
    let bwrap = host::field(first, "PPid").unwrap();
    host::kill(bwrap.parse().unwrap());
    eventually("bwrap to end", async || (host::field(first, "PPid")? != bwrap).then_some(())).await;
    let mut stranger = tokio::process::Command::new("sleep").arg("99").kill_on_drop(true).spawn().unwrap();
    let stale = data.path().join("sandboxes").join(SessionId::random().as_str());
    std::fs::create_dir(&stale).unwrap();
    std::fs::write(stale.join("status"), format!("{{ \"child-pid\": {} }}\n", stranger.id().unwrap())).unwrap();

    for (_, sandbox) in backend.adopt_all().await.unwrap() {
        within("the stop", sandbox.stop()).await.unwrap();
    }

    assert_eq!(host::processes_of(spec.session.as_str()), [0; 0]);
    assert_eq!(stranger.try_wait().unwrap(), None);
    assert_eq!(host::names_in(&data.path().join("sandboxes")), [""; 0]);
}

on!(a_start_replaces_a_cancelled_or_running_one);
async fn a_start_replaces_a_cancelled_or_running_one(engine: Engine) {
    let data = tempfile::tempdir().unwrap();
    let (backend, spec) = (open(engine, data.path(), MOORAGE).await, spec());
    let dirs = || host::names_in(&data.path().join("sandboxes"));
    tokio::select! {
        started = backend.start(&spec) => drop(started.unwrap()),
        () = eventually("the start to begin", async || dirs().pop().map(drop)) => {}
    }
    let old = backend.start(&spec).await.unwrap();
    within("the runner", old.accept()).await.unwrap();
    let new = backend.start(&spec).await.unwrap();
    within("the old one's end", old.stop()).await.unwrap();
    within("the runner", new.accept()).await.unwrap();

    backend.erase(&spec.session).await.unwrap();

    assert_eq!((dirs(), engine.containers(spec.session.as_str()).await), (vec![], vec![]));
    assert_eq!(host::processes_of(spec.session.as_str()), [0; 0]);
}

on!(a_gateway_removes_its_own_half_made_containers_and_no_others: podman, docker);
async fn a_gateway_removes_its_own_half_made_containers_and_no_others(engine: Engine) {
    let mut gateway = Gateway::with(&engine.toml()).await;
    let data = gateway.data_dir().canonicalize().unwrap();
    let [own, with_directory, foreign] = [(); 3].map(|()| SessionId::random().to_string());
    std::fs::create_dir(data.join("sandboxes").join(&with_directory)).unwrap();
    for (session, data) in [(&own, data.clone()), (&with_directory, data.clone()), (&foreign, data.join("other"))] {
        let labels = [("moorage.gateway", data.display().to_string()), ("moorage.session", session.clone())];
        let body = ContainerCreateBody {
            image: Some(BASE_IMAGE.into()),
            cmd: Some(vec!["true".into()]),
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value)).into()),
            ..Default::default()
        };
        engine.client().create_container(None, body).await.unwrap();
    }

    gateway.restart().await;

    for session in [own, with_directory] {
        eventually("the container to go", async || engine.containers(&session).await.is_empty().then_some(())).await;
    }
    engine.remove(&engine.containers(&foreign).await.pop().expect("another gateway's container was removed")).await;
}

#[tokio::test]
async fn an_old_runner_is_kept_while_a_sandbox_runs_it_and_no_longer() {
    let data = tempfile::tempdir().unwrap();
    let builds = || host::names_in(&data.path().join("runtime")).len();
    let sandbox = open(Engine::Bubblewrap, data.path(), MOORAGE).await.start(&spec()).await.unwrap();
    open(Engine::Bubblewrap, data.path(), "/bin/cat").await;
    assert_eq!(builds(), 2);
    sandbox.stop().await.unwrap();
    // A process that another test is just starting holds this one's locks for a moment.
    let dropped = async || {
        open(Engine::Bubblewrap, data.path(), "/bin/cat").await;
        (builds() == 1).then_some(())
    };
    eventually("the old runner to go", dropped).await;
}

#[tokio::test]
async fn a_sandbox_gives_up_its_file_cache_and_keeps_its_processes() {
    let gateway = Gateway::with(&(Engine::Bubblewrap.toml() + NOTHING_WARM)).await;
    let id = session(&gateway, "shell").await;
    sh(&gateway, &id, "head -c 32M /dev/urandom > file; sync file; sleep 999 >/dev/null 2>&1 & echo $! > pid").await;
    let read_from_disk = async || {
        let line = "kill -0 $(cat pid) && sh -c 'cat file >/dev/null; sed -n \"s/^read_bytes: //p\" /proc/$$/io'";
        sh(&gateway, &id, line).await.parse::<u64>().unwrap()
    };
    assert!(read_from_disk().await < 16 << 20);
    open(Engine::Bubblewrap, gateway.data_dir(), MOORAGE).await.reclaim_memory(&SessionId::parse(&id).unwrap()).await;
    assert!(read_from_disk().await > 16 << 20, "this needs root, for cgroups, and a temporary directory on a disk");
}
