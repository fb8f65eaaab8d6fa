//! Sessions on a repository of 50,000 files on a real Gitea, against a plain clone and setup on the host.

use crate::figures::{Times, target};
use crate::gitea::{GITEA, PUBLISH_PACKAGE, Repository};
use crate::support::NOTHING_WARM;

/// Each file has 2 kB that compress as well as source code does.
const FILES: &str =
    "for d in $(seq 500); do mkdir $d; head -c 50000 /dev/urandom | od -An -v -tx1 -w10 | split -l 50 - $d/f; done
    echo greeting > requirements.txt; echo .venv > .gitignore; git config gc.auto 0";

pub async fn second_session() {
    GITEA.sh(tempfile::tempdir().unwrap().path(), PUBLISH_PACKAGE);
    let (repo, server) = (Repository::with(FILES), &GITEA.address);
    let setup = format!("python3 -m venv .venv && .venv/bin/{}", GITEA.pip_install());
    let profile = format!(
        "[profiles.app]\nagent = 'shell'\nrepos = [{{ url = '{}' }}]\nsetup = ['{setup}']\nsetup_network = ['{server}']",
        repo.url
    );
    let gateway = GITEA.setup(&(profile + NOTHING_WARM)).start().await;
    let start =
        async || gateway.conversation("app").say("git count-objects -v | grep -E '^(count|packs)' | xargs").await;
    let [mut first, mut plain, mut later]: [Times; 3] = Default::default();
    first.take(start()).await;
    for round in 1..=3 {
        repo.commit(&format!("echo more >> {round}/faa"));
        repo.sh("sync");
        plain
            .take(async { GITEA.sh(gateway.dir(), &format!("git clone -q {} plain; cd plain; {setup}", repo.url)) })
            .await;
        repo.sh("sync");
        let reply = later.take(start()).await;
        if round == 1 {
            println!("git's objects in the second session, after one commit: {}", reply.text().trim());
        }
        gateway.delete(&format!("/sessions/{}", reply.session())).await.ok();
        GITEA.sh(gateway.dir(), "rm -rf plain");
    }
    plain.show("`git clone` and the setup on the host");
    first.compare("the first session, to its first reply", &plain);
    later.compare("a later session, to its first reply", &plain);
    target("share", later.ratio(&plain), 0.5);
}
