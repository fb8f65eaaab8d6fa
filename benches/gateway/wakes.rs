//! A short turn of a session that has no sandbox, against one whole run of `claude --continue -p`.

use std::time::Instant;

use crate::agent::{PIPES, turn};
use crate::bare;
use crate::figures::{Times, rest, target};
use crate::starts::{ONE_WARM, pool_is_full};
use crate::support::{Conversation, Gateway};

const ROUNDS: usize = 5;

#[derive(Default)]
struct Samples {
    whole: Times,
    until_call: Times,
}

impl Samples {
    /// Returns the turn's session.
    async fn take(&mut self, gateway: &Gateway, chat: &mut Conversation, text: &str) -> String {
        let started = Instant::now();
        let session = turn(chat, &mut self.whole, text).await;
        self.until_call.add(gateway.model.last_call().arrived - started);
        session
    }

    fn compare(&self, what: &str, bare: &Times, limit: f64) {
        self.whole.compare(what, bare);
        println!("    to the model's call {:.1}", self.until_call.median());
        target("share", self.whole.ratio(bare), limit);
    }
}

pub async fn stopped_and_forked() {
    in_a_terminal().await;
    on_pipes().await;
}

/// Each of a round's four turns takes the pool's sandbox.
async fn in_a_terminal() {
    let gateway = crate::gateway(&format!("[profiles.warm]\n{ONE_WARM}")).await;
    let (mut bare, [mut woken, mut forked, mut in_repository]) = (Times::default(), <[Samples; 3]>::default());
    let mut made = 0;
    let mut pool_is_refilled = async || {
        made += 1;
        pool_is_full(&gateway, made).await;
    };
    for round in 0..ROUNDS {
        pool_is_refilled().await;
        let mut chat = gateway.conversation("warm");
        let session = chat.say(format!("hello {round}")).await.session();
        let mut edited = chat.clone();
        gateway.act(&session, "stop").await;
        let stored = bare::Stored::new(&gateway.model).await;

        pool_is_refilled().await;
        bare.take(stored.go_on()).await;
        rest(200).await;
        assert_eq!(woken.take(&gateway, &mut chat, "again").await, session);

        pool_is_refilled().await;
        let fork = forked.take(&gateway, &mut edited, "otherwise").await;
        assert_ne!(fork, session);
        gateway.act(&fork, "stop").await;
        gateway.exec(&session, "git init").await;
        gateway.act(&session, "stop").await;

        pool_is_refilled().await;
        in_repository.take(&gateway, &mut chat, "again").await;
        gateway.act(&session, "stop").await;
    }
    bare.show("one bare `claude --continue -p`");
    woken.compare("a turn after a stop", &bare, 0.4);
    in_repository.compare("the same in a git repository", &bare, 0.4);
    forked.compare("a turn on a fork", &bare, 0.5);
}

/// On pipes the CLI cannot load a conversation, so these turns wait for a new process.
async fn on_pipes() {
    let gateway = crate::gateway(PIPES).await;
    let (mut bare, [mut woken, mut forked]) = (Times::default(), <[Samples; 2]>::default());
    for round in 0..ROUNDS {
        let (stored, mut chat) = (bare::Stored::new(&gateway.model).await, gateway.conversation("pipes"));
        let session = chat.say(format!("hello {round}")).await.session();
        let mut edited = chat.clone();
        gateway.act(&session, "stop").await;
        bare.take(stored.go_on()).await;
        rest(200).await;
        woken.take(&gateway, &mut chat, "again").await;
        rest(200).await;
        let fork = forked.take(&gateway, &mut edited, "otherwise").await;
        gateway.act(&fork, "stop").await;
        gateway.act(&session, "stop").await;
    }
    bare.show("one bare `claude --continue -p`");
    woken.compare("a turn after a stop, on pipes", &bare, 0.4);
    forked.compare("a turn on a fork, on pipes", &bare, 0.5);
}
