//! Many stored sessions against a few, on each database, with the `shell` agent.

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection};

use crate::agent::turn;
use crate::figures::{Times, target};
use crate::support::{Conversation, Gateway, NOTHING_WARM, Setup};

const FEW: u32 = 100;
const ROUNDS: u32 = 100;
const DATABASES: [(&str, NewSetup); 2] = [("SQLite", Setup::sqlite), ("PostgreSQL", Setup::postgres)];

type NewSetup = fn() -> Setup;

/// A gateway with stored sessions, and one conversation that goes on.
struct Subject {
    gateway: Gateway,
    chat: Conversation,
    start: Times,
    turns: Times,
    lists: Vec<Times>,
}

pub async fn routing_and_listing() {
    let names = ["a page of the list", "the recent sessions", "the live sessions"];
    let queries = ["after=SESSION", "order=recent", "live=true"];
    for (database, setup) in DATABASES {
        println!("{database}");
        let [few, many] = measure(setup, 1_000_000, &queries).await;
        let show = |what: &str, few: &Times, many: &Times| {
            few.show(&format!("{what}, 100 stored"));
            many.compare(&format!("{what}, 1,000,000 stored"), few);
        };
        show("start", &few.start, &many.start);
        target("ms", many.start.median(), 1000.0);
        let lists = names.into_iter().zip(few.lists.iter().zip(&many.lists));
        for (what, (few, many)) in [("a routed turn", (&few.turns, &many.turns))].into_iter().chain(lists) {
            show(what, few, many);
            target("ratio", many.ratio(few), 2.0);
        }
    }
}

pub async fn search() {
    for (database, setup) in DATABASES {
        println!("{database}");
        let [few, many] = measure(setup, 100_000, &["order=recent&q=first", "order=recent&q=comm"]).await;
        for (at, what) in ["a rare word", "a common word"].into_iter().enumerate() {
            few.lists[at].show(&format!("{what}, 100 stored"));
            many.lists[at].compare(&format!("{what}, 100,000 stored"), &few.lists[at]);
            target("ms", many.lists[at].median(), 250.0);
        }
    }
}

/// A gateway with few sessions and one with `count` take turns.
async fn measure(setup: NewSetup, count: u32, queries: &[&str]) -> [Subject; 2] {
    let has_words = queries.iter().any(|query| query.contains("q="));
    let mut subjects = [Subject::new(setup(), FEW, has_words).await, Subject::new(setup(), count, has_words).await];
    for round in 0..ROUNDS {
        for Subject { gateway, chat, turns, lists, .. } in &mut subjects {
            let session = turn(chat, turns, &format!("echo {round}")).await;
            lists.resize_with(queries.len(), Times::default);
            for (times, query) in lists.iter_mut().zip(queries) {
                let path = format!("/sessions?limit=50&{}", query.replace("SESSION", &session));
                assert!(!times.take(gateway.get(&path).unchecked()).await.data().is_empty(), "{path}");
            }
        }
    }
    for subject in &mut subjects {
        subject.empty().await;
    }
    subjects
}

impl Subject {
    async fn new(setup: Setup, count: u32, has_words: bool) -> Self {
        let mut gateway = setup.config(NOTHING_WARM).start().await;
        let mut chat = gateway.conversation("shell");
        chat.say("echo first").await;
        gateway.terminate();
        gateway.exited().await;
        fill(&gateway, count - 1, has_words).await;
        let mut start = Times::default();
        start.take(gateway.restart()).await;
        Self { gateway, chat, start, turns: Times::default(), lists: Vec::new() }
    }

    /// Dropping a gateway stops each session that it lists, so the made-up ones must go first.
    async fn empty(&mut self) {
        self.gateway.terminate();
        self.gateway.exited().await;
        if let Some(database) = self.gateway.database() {
            database.run("TRUNCATE sessions CASCADE");
        }
        for file in ["moorage.db", "moorage.db-wal", "moorage.db-shm"] {
            let _ = std::fs::remove_file(self.gateway.data_dir().join(file));
        }
    }
}

/// Stores `count` more sessions that are like the first, each with a turn and a resume key under other digests.
async fn fill(gateway: &Gateway, count: u32, has_words: bool) {
    let script = |digits: &str, digest: &str, words: &str| {
        format!(
            "CREATE TEMP TABLE made AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
                 SELECT i, 'sess_' || {digits} AS session, 'turn_' || {digits} AS turn FROM n;
             INSERT INTO sessions (id, key_id, profile, one_shot, created_at, state, used_at, head, last, turns, events,
                     journal, files_changed, has_hidden_state, usage, last_status, budget_holder)
                 SELECT session, key_id, profile, FALSE, created_at, 'stopped', used_at - i, turn, turn, 1, 0,
                     0, FALSE, FALSE, usage, last_status, session
                 FROM (SELECT * FROM sessions ORDER BY seq LIMIT 1) original CROSS JOIN made;
             INSERT INTO turns (id, session_id, number, created_at, scope, history_hash, point, request, files_changed,
                     outcome, opening, indexed_parts)
                 SELECT turn, session, 1, created_at, scope, history_hash, {digest}, {digest}, FALSE, outcome, opening, 2
                 FROM (SELECT * FROM turns ORDER BY seq DESC LIMIT 1) original CROSS JOIN made;
             INSERT INTO resume_keys (digest, session_id, turn_id) SELECT {digest}, session, turn FROM made;
             INSERT INTO search (rowid, text) SELECT (s.seq << 32) + 2 * t.seq, {words}
                 FROM made JOIN sessions s ON s.id = session JOIN turns t ON t.id = turn WHERE {has_words} ORDER BY 1;"
        )
    };
    if let Some(database) = gateway.database() {
        let words = "to_tsvector('simple', 'echo common ' || md5(session))";
        let script = script("lpad(to_hex(i), 32, '0')", "uuid_send(gen_random_uuid())", words);
        database.run(&format!("{WITHOUT_INDEXES}{script}{WITH_INDEXES}"));
    } else {
        let script = script("printf('%032x', i)", "randomblob(16)", "'echo common ' || hex(randomblob(8))");
        let options = SqliteConnectOptions::new().filename(gateway.data_dir().join("moorage.db"));
        let options = options.journal_mode(SqliteJournalMode::Off).foreign_keys(false).pragma("cache_size", "-400000");
        let mut connection = options.connect().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(script + "PRAGMA journal_mode = WAL")).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    }
    // No measurement is to wait for the disk to take all that.
    rustix::fs::sync();
}

/// PostgreSQL builds an index faster than it fills one. A replica's role checks no foreign keys.
const WITHOUT_INDEXES: &str = r"
    SET session_replication_role = replica;
    CREATE TEMP TABLE dropped AS SELECT indexname, indexdef FROM pg_indexes
        WHERE tablename IN ('sessions', 'turns', 'resume_keys', 'search') AND indexname LIKE '%\_by\_%';
    SELECT 'DROP INDEX ' || indexname FROM dropped \gexec
";

/// The server would soon vacuum and analyse the tables by itself.
const WITH_INDEXES: &str = r"
    SELECT indexdef FROM dropped \gexec
    VACUUM ANALYZE;
    CHECKPOINT;
";
