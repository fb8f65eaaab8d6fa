//! The real `moorage serve`, with a directory and a scripted model of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::sync::{Mutex, OnceLock};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::watch;
use toml::Table;

use super::process::Process;
use super::{Bucket, Client, MOORAGE, Model, PROVIDER_KEY, claude, postgres, within};

pub const ADMIN_KEY: &str = "test-admin-key-0123456789abcdef";

/// A gateway that has not been started.
pub struct Setup {
    pub model: Model,
    dir: TempDir,
    data: PathBuf,
    env: Vec<(String, String)>,
    has_provider: bool,
    is_on_postgres: bool,
    binary: PathBuf,
    /// For a run on PostgreSQL, if the config names no database.
    database: OnceLock<postgres::Database>,
    bucket: OnceLock<Bucket>,
}

/// Derefs to a `Client` with the admin key. Dropping it stops its sessions, and prints its log if the test failed.
pub struct Gateway {
    pub model: Model,
    /// `127.0.0.1:PORT`, the same after a restart.
    pub address: String,
    client: Client,
    setup: Setup,
    process: Process,
    log: watch::Sender<String>,
    keys: Mutex<Vec<String>>,
}

impl Setup {
    /// On the database that `MOORAGE_TEST_DATABASE` chooses.
    pub fn new() -> Self {
        Self::on(postgres::is_default())
    }

    pub fn sqlite() -> Self {
        Self::on(false)
    }

    pub fn postgres() -> Self {
        Self::on(true)
    }

    fn on(is_on_postgres: bool) -> Self {
        let dir = tempfile::Builder::new().prefix("moorage-").tempdir().unwrap();
        let (data, binary) = (dir.path().join("data"), MOORAGE.into());
        Self {
            model: Model::start(),
            data,
            dir,
            env: Vec::new(),
            has_provider: true,
            is_on_postgres,
            binary,
            database: OnceLock::new(),
            bucket: OnceLock::new(),
        }
        .config("")
    }

    /// Lays `toml` over the defaults, key by key: the scripted provider, the cached Claude Code and bubblewrap.
    pub fn config(self, toml: &str) -> Self {
        self.write_config(toml);
        self
    }

    /// Leaves the scripted provider out of the config file. It must come before `config`.
    pub fn without_provider(mut self) -> Self {
        self.has_provider = false;
        self.config("")
    }

    /// Uses a model that other gateways use too. It must come before `config`.
    pub fn model(mut self, model: Model) -> Self {
        self.model = model;
        self.config("")
    }

    /// The PostgreSQL database that it has been given, if it has one.
    pub fn database(&self) -> Option<&postgres::Database> {
        self.database.get()
    }

    /// `moorage ARGS`, with this gateway's config and data directory.
    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::from(self.program());
        command.args(args).stdin(Stdio::null()).kill_on_drop(true);
        command.env("MOORAGE_CONFIG", self.config_file()).env("MOORAGE_DATA_DIR", &self.data);
        command
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs another build of `moorage`.
    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.binary = path.into();
        self
    }

    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.data = path.into();
        self
    }

    /// The gateway's HOME, which holds its config file and by default `data`. Tests may put their own files there.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub async fn start(self) -> Gateway {
        self.try_start().await.unwrap_or_else(|log| panic!("the gateway did not start:\n{log}"))
    }

    /// The error is what the gateway printed before it gave up.
    pub async fn try_start(self) -> Result<Gateway, String> {
        let log = watch::Sender::default();
        let (process, address) = Process::start(self.serve("127.0.0.1:0"), log.clone()).await;
        let address = address.ok_or_else(|| log.borrow().clone())?;
        let client = Client::new(&format!("http://{address}"), ADMIN_KEY);
        Ok(Gateway { model: self.model.clone(), address, client, setup: self, process, log, keys: Mutex::default() })
    }

    fn write_config(&self, toml: &str) {
        let (url, claude) = (self.model.url(), claude().display().to_string());
        let mut config = toml::toml! {
            [sandbox]
            backend = "bubblewrap"
            [providers.anthropic]
            base_url = url
            api_key = PROVIDER_KEY
            [agents.claude-code]
            path = claude
        };
        if !self.has_provider {
            config.remove("providers");
        }
        overlay(&mut config, toml.parse().unwrap());
        if self.is_on_postgres && !config.contains_key("database") {
            config.insert("database".into(), self.database.get_or_init(postgres::Database::new).url.clone().into());
        }
        if Bucket::is_default() && !config.contains_key("storage") {
            overlay(&mut config, self.bucket.get_or_init(Bucket::create).config().parse().unwrap());
        }
        std::fs::write(self.config_file(), config.to_string()).unwrap();
    }

    fn config_file(&self) -> PathBuf {
        self.dir().join("config.toml")
    }

    fn program(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env_clear().current_dir(self.dir()).env("HOME", self.dir()).env("MOORAGE_API_KEY", ADMIN_KEY);
        command.env("PATH", std::env::var_os("PATH").unwrap()).envs(self.env.iter().cloned());
        command
    }

    fn serve(&self, address: &str) -> Command {
        let mut command = self.program();
        command.args(["serve", "--listen", address, "--config"]).arg(self.config_file());
        command.arg("--data-dir").arg(&self.data);
        command
    }
}

fn overlay(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(top)) => overlay(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

impl Gateway {
    pub async fn start() -> Self {
        Setup::new().start().await
    }

    /// See `Setup::config`.
    pub async fn with(toml: &str) -> Self {
        Setup::new().config(toml).start().await
    }

    /// See `Setup::dir`.
    pub fn dir(&self) -> &Path {
        self.setup.dir()
    }

    pub fn data_dir(&self) -> &Path {
        &self.setup.data
    }

    /// See `Setup::database`.
    pub fn database(&self) -> Option<&postgres::Database> {
        self.setup.database()
    }

    /// Runs statements on its database behind its back.
    pub async fn sql(&self, script: &str) {
        if let Some(database) = self.database() {
            database.run(script);
            return;
        }
        let options = sqlx::sqlite::SqliteConnectOptions::new().filename(self.data_dir().join("moorage.db"));
        let mut connection = sqlx::ConnectOptions::connect(&options).await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(script)).execute(&mut connection).await.unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// What all its runs have printed.
    pub fn log(&self) -> String {
        self.log.borrow().clone()
    }

    pub async fn wait_for_log(&self, text: &str) {
        let mut log = self.log.subscribe();
        within(&format!("{text:?} in the log"), log.wait_for(|log| log.contains(text))).await.unwrap();
    }

    /// A client with a new API key.
    pub async fn new_key(&self, name: &str) -> Client {
        let key = self.post("/keys", json!({"name": name})).await.ok()["key"].as_str().unwrap().to_owned();
        self.keys.lock().unwrap().push(key.clone());
        self.with_key(&key)
    }

    /// `moorage ARGS`, pointed at this gateway.
    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = self.setup.command(args);
        command.env("MOORAGE_URL", &self.url);
        command
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        within(&format!("moorage {args:?}"), self.command(args).output()).await.unwrap()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Sends SIGTERM and does not wait.
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    pub async fn exited(&mut self) -> ExitStatus {
        self.process.exited().await
    }

    /// Takes effect at the next `restart`.
    pub fn reconfigure(&self, toml: &str) {
        self.setup.write_config(toml);
    }

    /// Sends SIGHUP with this config, and gives what the gateway has logged until it says how that went.
    pub async fn reload(&self, toml: &str) -> String {
        let (mut log, start) = (self.log.subscribe(), self.log.borrow().len());
        self.reconfigure(toml);
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), Signal::HUP).unwrap();
        let ended = log.wait_for(|log| ["is reloaded", "is not reloaded"].iter().any(|it| log[start..].contains(it)));
        within("the reload", ended).await.unwrap()[start..].to_owned()
    }

    /// Kills it if it runs, and starts it on the same directory and port.
    pub async fn restart(&mut self) {
        self.restart_on(&self.address.clone()).await;
    }

    async fn restart_on(&mut self, address: &str) {
        self.kill();
        let (process, address) = Process::start(self.setup.serve(address), self.log.clone()).await;
        self.process = process;
        self.address = address.expect("the gateway did not start again");
        self.client = Client::new(&format!("http://{}", self.address), ADMIN_KEY);
    }

    async fn shut_down(&mut self) {
        // The old client's connections belong to the test's runtime, which is blocked.
        self.client = Client::new(&self.url, ADMIN_KEY);
        if !self.get("/sessions").unchecked().try_send().await.is_ok_and(|answer| answer.is_ok()) {
            self.restart_on("127.0.0.1:0").await;
        }
        let keys = self.keys.lock().unwrap().clone();
        for client in keys.iter().map(|key| self.with_key(key)).chain([self.client.clone()]) {
            if client.get("/sessions").unchecked().await.is_ok() {
                let stops = client.sessions().await.into_iter().map(|session| {
                    let path = format!("/sessions/{}/stop", session["id"].as_str().unwrap());
                    client.post(&path, json!({})).unchecked().send()
                });
                futures::future::join_all(stops).await;
            }
        }
        self.terminate();
        // A stream that the test still holds may keep it from ending.
        let _ = tokio::time::timeout(std::time::Duration::from_secs(10), self.exited()).await;
    }
}

impl std::ops::Deref for Gateway {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let failed = std::thread::panicking();
        if failed {
            eprintln!("---- the gateway's log ----\n{}", self.log());
            self.model.rejections().iter().for_each(|why| eprintln!("the model refused a call: {why}"));
        }
        // Sandboxes outlive the gateway. A thread of its own may block, and may panic while the test does.
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let outcome = std::thread::scope(|scope| scope.spawn(|| runtime().block_on(self.shut_down())).join());
        assert!(outcome.is_ok() || failed, "the gateway's sessions could not be stopped:\n{}", self.log());
        assert!(failed || self.model.rejections().is_empty(), "the model refused calls: {:?}", self.model.rejections());
    }
}
