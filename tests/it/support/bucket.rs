//! Buckets on a real S3 server. One SeaweedFS serves all tests of a process, and ends with it.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{PATIENCE, cache};

pub const BUCKET_KEY_ID: &str = "moorage-test-key";
pub const BUCKET_SECRET: &str = "moorage-test-secret-0123456789";

/// It waits for the end of its input, which comes when the tests end, even if they are killed.
const GUARD: &str = r#"
    directory=$1 sockets=$2
    shift 2
    "$@" >"$directory/log" 2>&1 &
    read -r _
    kill -9 $!
    wait
    rm -rf "$directory" $sockets
"#;

static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

struct Server {
    endpoint: String,
    directory: PathBuf,
    _guard: Child,
}

impl Server {
    fn start() -> Self {
        let weed = cache().join("s3/bin/weed");
        assert!(weed.exists(), "SeaweedFS is not at {}; `tests/s3/setup` installs it", weed.display());
        let directory = tempfile::Builder::new().prefix("moorage-s3-").tempdir().unwrap().keep();
        let key = json!({"accessKey": BUCKET_KEY_ID, "secretKey": BUCKET_SECRET});
        let identity = json!({"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]});
        std::fs::write(directory.join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();

        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let (mut flags, mut sockets) = (Vec::new(), Vec::new());
        for (part, ports) in ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2)) {
            flags.extend([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
            // No flag moves these.
            sockets.push(format!("/tmp/seaweedfs-{part}-grpc-{}.sock", ports[1]));
        }
        let mut guard = Command::new("sh");
        guard.env_clear().env("HOME", &directory).env("PATH", "/usr/bin:/bin").current_dir(&directory);
        guard.args(["-c", GUARD, "sh"]).arg(&directory).arg(sockets.join(" ")).arg(weed).arg("server").args(flags);
        guard.args(["-dir=.", "-ip=127.0.0.1", "-master.peers=none", "-master.telemetry=false"]);
        guard.args(["-master.volumeSizeLimitMB=1024", "-volume.max=10000", "-volume.minFreeSpace=0"]);
        guard.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        guard.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        let guard = guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { endpoint: format!("http://127.0.0.1:{}", ports[0]), directory, _guard: guard }
    }

    /// Gives the answer if it is a success.
    fn request(&self, path: &str, options: &[&str]) -> Option<String> {
        let mut curl = Command::new("curl");
        curl.args(["-q", "--silent", "--fail", "--max-time", "60", "--noproxy", "*"]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3"]).args(options);
        curl.args(["--user", &format!("{BUCKET_KEY_ID}:{BUCKET_SECRET}"), &format!("{}/{path}", self.endpoint)]);
        let output = curl.output().expect("the tests need curl");
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    }
}

/// An empty bucket.
pub struct Bucket {
    pub name: String,
}

impl Bucket {
    pub async fn new() -> Self {
        tokio::task::spawn_blocking(Self::create).await.unwrap()
    }

    /// Whether `MOORAGE_TEST_STORAGE=s3` asks that every gateway has a bucket.
    pub(super) fn is_default() -> bool {
        std::env::var("MOORAGE_TEST_STORAGE").is_ok_and(|storage| storage == "s3")
    }

    pub(super) fn create() -> Self {
        let (name, began) = (format!("test-{}", uuid::Uuid::new_v4().simple()), Instant::now());
        while SERVER.request(&name, &["-XPUT"]).is_none() {
            let log = || std::fs::read_to_string(SERVER.directory.join("log")).unwrap_or_default();
            assert!(began.elapsed() < PATIENCE, "SeaweedFS does not answer:\n{}", log());
            std::thread::sleep(Duration::from_millis(200));
        }
        Self { name }
    }

    pub fn endpoint(&self) -> &str {
        &SERVER.endpoint
    }

    /// Lines for the top of a config file, before any table.
    pub fn config(&self) -> String {
        self.config_at(self.endpoint())
    }

    /// The same through a proxy.
    pub fn config_at(&self, endpoint: &str) -> String {
        format!(
            "storage = 's3://{}/gateway'\ns3.endpoint = '{endpoint}'\n\
             s3.access_key_id = '{BUCKET_KEY_ID}'\ns3.secret_access_key = '{BUCKET_SECRET}'\n",
            self.name
        )
    }

    /// The first 1,000 objects, each with its name below the prefix and its size.
    pub async fn objects(&self) -> Vec<(String, u64)> {
        let path = format!("{}?list-type=2", self.name);
        let listing = tokio::task::spawn_blocking(move || SERVER.request(&path, &[])).await.unwrap().unwrap();
        let field = |entry: &str, tag: &str| entry.split_once(tag).unwrap().1.split('<').next().unwrap().to_owned();
        let read = |entry| (field(entry, "<Key>gateway/"), field(entry, "<Size>").parse().unwrap());
        listing.split("<Contents>").skip(1).map(read).filter(|(key, _)| !key.ends_with('/')).collect()
    }

    pub async fn keys(&self) -> Vec<String> {
        self.objects().await.into_iter().map(|(key, _)| key).collect()
    }

    pub fn download(&self, key: &str, file: &Path) {
        let options = ["--create-dirs", "--output", file.to_str().unwrap()];
        SERVER.request(&format!("{}/gateway/{key}", self.name), &options).unwrap();
    }

    pub fn upload(&self, key: &str, file: &Path) {
        let options = ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--upload-file", file.to_str().unwrap()];
        SERVER.request(&format!("{}/gateway/{key}", self.name), &options).unwrap();
    }
}
