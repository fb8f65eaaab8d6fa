//! A real PostgreSQL server for tests, and fresh databases on it.

#![allow(dead_code, reason = "several test programs share this file, and none uses all of it")]

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};

/// It ends when this value and its databases have been dropped, or with the process.
#[derive(Clone)]
pub struct Server {
    pub port: u16,
    pub password: String,
    script: Arc<Mutex<Script>>,
}

/// An empty database, which is dropped with this value.
pub struct Database {
    pub url: String,
    name: String,
    server: Server,
}

struct Script(Child);

/// Whether the tests that name no database are to run on PostgreSQL.
pub fn is_default() -> bool {
    match std::env::var("MOORAGE_TEST_DATABASE").as_deref() {
        Ok("postgres") => true,
        Ok("sqlite" | "") | Err(_) => false,
        Ok(other) => panic!("MOORAGE_TEST_DATABASE is `sqlite` or `postgres`, and not `{other}`"),
    }
}

impl Server {
    pub fn start() -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/postgres/serve"));
        // In a group of its own it outlives an interrupted test, and so can clean up.
        command.arg(port.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let (mut child, password) = (command.spawn().unwrap(), uuid::Uuid::new_v4().simple().to_string());
        let _ = writeln!(child.stdin.as_mut().unwrap(), "{password}");
        let server = Self { port, password, script: Arc::new(Mutex::new(Script(child))) };
        server.resume();
        server
    }

    pub fn database(&self) -> Database {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        self.ask(&format!("create {name}"));
        let url = format!("postgres://moorage:{}@127.0.0.1:{}/{name}?sslmode=disable", self.password, self.port);
        Database { url, name, server: self.clone() }
    }

    /// Ends the server as a crash does.
    pub fn stop(&self) {
        self.ask("crash");
    }

    /// Returns when it takes connections.
    pub fn resume(&self) {
        self.ask("start");
    }

    pub fn restart(&self) {
        self.stop();
        self.resume();
    }

    /// The path of its certificate, which is for `localhost` and signed by itself.
    pub fn certificate(&self) -> String {
        self.ask("certificate")
    }

    fn ask(&self, command: &str) -> String {
        self.try_ask(command).unwrap_or_else(|| panic!("PostgreSQL has failed at `{command}`; see above"))
    }

    fn try_ask(&self, command: &str) -> Option<String> {
        let Script(child) = &mut *self.script.lock().ok()?;
        writeln!(child.stdin.as_mut()?, "{command}").ok()?;
        BufReader::new(child.stdout.as_mut()?).lines().next()?.ok()
    }
}

impl Database {
    /// On the one server that this process's tests share.
    #[allow(clippy::new_without_default, reason = "it starts a server")]
    pub fn new() -> Self {
        static SHARED: LazyLock<Server> = LazyLock::new(Server::start);
        SHARED.database()
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Runs a script as `psql` does, and gives the rows, one to a line.
    pub fn run(&self, script: &str) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(script.as_bytes()).unwrap();
        self.client("psql", &["-qXAt", "--set=ON_ERROR_STOP=1", "--file", file.path().to_str().unwrap()])
    }

    /// A script that makes the tables and their rows.
    pub fn dump(&self) -> String {
        self.client("pg_dump", &["--no-owner", "--no-privileges"])
    }

    fn client(&self, program: &str, arguments: &[&str]) -> String {
        let output = Command::new(program).args(arguments).args(["--dbname", &self.url]).output().unwrap();
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.server.try_ask(&format!("drop {}", self.name));
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}
