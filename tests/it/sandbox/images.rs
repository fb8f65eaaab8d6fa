//! Images that are named or built.

use std::fs;
use std::path::Path;

use bollard::query_parameters::RemoveImageOptions;
use serde_json::json;

use super::engines::{BASE_IMAGE, Engine};
use super::{session, sh};
use crate::support::{Gateway, Setup};

const PROFILE: &str = "[profiles.own]\nagent = 'shell'\nimage = 'own'\n";

fn write(dir: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), content).unwrap();
    }
}

/// The tags that the gateway has set out to build.
fn builds(gateway: &Gateway) -> Vec<String> {
    let log = gateway.log();
    let tags = log.lines().filter_map(|line| line.split_once("Dockerfile as ")?.1.split_whitespace().next());
    tags.map(str::to_owned).collect()
}

on!(an_image_is_built_once_for_its_content: podman, docker);
async fn an_image_is_built_once_for_its_content(engine: Engine) {
    let word = uuid::Uuid::new_v4().to_string();
    let image = format!("[images.own]\ndockerfile = 'Dockerfile'\ncontext = 'app'\nbuild_args.WORD = '{word}'\n");
    let setup = Setup::new().config(&(engine.toml() + PROFILE + &image));
    let dockerfile = format!(
        "FROM {BASE_IMAGE}\nARG WORD\nCOPY . /app\nENV WORD=$WORD PATH=/app:$PATH\nUSER nobody\nENTRYPOINT [\"false\"]"
    );
    let ignored = [("app/.dockerignore", "secret\n**/*.log\n"), ("app/secret/key", ""), ("app/src/a.log", "")];
    write(setup.dir(), &ignored);
    write(setup.dir(), &[("Dockerfile", &dockerfile), ("app/src/a", "one")]);
    let mut gateway = setup.start().await;
    let look = async |gateway: &Gateway| {
        let line = "echo $WORD ${PATH%%:*} $(cat /app/src/a) $(ls /app /app/src) $(id -un) $(id -u daemon)";
        sh(gateway, &session(gateway, "own").await, line).await
    };

    let seen = tokio::join!(look(&gateway), look(&gateway));
    let expected = format!("{word} /app one /app: src /app/src: a agent 1");
    assert_eq!(seen, (expected.clone(), expected.clone()));
    assert!(gateway.log().contains("COPY . /app"), "no progress was shown");

    write(gateway.dir(), &[("app/secret/key", "changed"), ("app/src/a", "one")]);
    gateway.restart().await;
    assert_eq!((look(&gateway).await, builds(&gateway).len()), (expected, 1));

    write(gateway.dir(), &[("app/src/a", "two")]);
    assert!(look(&gateway).await.contains(" two "));
    let tags = builds(&gateway);
    assert_eq!(tags.len(), 2);

    drop(gateway);
    for tag in tags {
        engine.client().remove_image(&tag, None::<RemoveImageOptions>, None).await.unwrap();
    }
}

on!(a_build_that_fails_gives_the_end_of_its_log: podman, docker);
async fn a_build_that_fails_gives_the_end_of_its_log(engine: Engine) {
    let setup = Setup::new().config(&(engine.toml() + PROFILE + "[images.own]\ncontext = 'app'"));
    write(setup.dir(), &[("app/Dockerfile", &format!("FROM {BASE_IMAGE}\nRUN seq 500; echo cause-$((6*7)); exit 3"))]);
    let gateway = setup.start().await;
    let answer = gateway.conversation("own").ask("true").await;
    let message = answer.fails(503, "sandbox_unavailable");
    assert!(message.contains("500\ncause-42") && !message.contains("\n400\n"), "{message}");
}

on!(the_runner_needs_nothing_of_its_image: podman, docker);
async fn the_runner_needs_nothing_of_its_image(engine: Engine) {
    let setup = Setup::new().config(&(engine.toml() + PROFILE + "[images.own]\ncontext = 'app'"));
    write(setup.dir(), &[("app/Dockerfile", "FROM scratch\nCOPY Dockerfile /")]);
    let gateway = setup.start().await;
    assert_eq!(gateway.exec(&session(&gateway, "own").await, "true").await["exit_code"], 127);
}

on!(a_named_image_is_used_as_it_is: podman, docker);
async fn a_named_image_is_used_as_it_is(engine: Engine) {
    let gateway = Gateway::with(&format!("{}{PROFILE}[images.own]\nname = '{BASE_IMAGE}'", engine.toml())).await;
    assert_eq!(sh(&gateway, &session(&gateway, "own").await, "id -un").await, "agent");
    assert!(!gateway.log().contains("building") && !gateway.log().contains("pulling"));
}

/// The tests' Docker has a network of its own, in which there is no registry.
#[tokio::test]
async fn a_missing_image_is_asked_of_its_registry_and_named_if_that_fails() {
    let registry = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let name = format!("{}/missing", registry.local_addr().unwrap());
    let gateway = Gateway::with(&format!("{}{PROFILE}[images.own]\nname = '{name}'", Engine::Podman.toml())).await;
    let (asked, mut was_asked) = tokio::sync::mpsc::channel(1);
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = registry.accept().await {
            let _ = asked.try_send(());
            let _ = tokio::io::AsyncWriteExt::write_all(&mut stream, b"not a registry\n").await;
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
    });
    let answer = gateway.chat(json!({"model": "own", "messages": [{"role": "user", "content": "true"}]})).await;
    assert!(answer.fails(503, "sandbox_unavailable").contains(&format!("lacks the image {name}")));
    was_asked.try_recv().unwrap();
}
