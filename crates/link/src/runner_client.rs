//! The gateway's end of the link. Everything that a runner answers is untrusted.

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{Method, Request, Response, Uri, header};
use futures::{Stream, StreamExt, TryStreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use moorage_protocol::checkpoint::{Frame, ObjectId, SaveRequest, Snapshot};
use moorage_protocol::files::{EXECUTABLE_HEADER, FileEntry, FilePath, Tree, Upload};
use moorage_protocol::git::GitSettings;
use moorage_protocol::id::TurnId;
use moorage_protocol::mcp;
use moorage_protocol::turn::Decision;
use moorage_protocol::wire::{
    Agent, Exec, Executed, Freeze, Hello, JournalEntry, Logs, MAX_ENTRY_BYTES, StartTurn, StartTurnResult, Steer,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;
use yamux::Mode;

use crate::mux::{Error, Link, garbled, read_json};
use crate::websocket::{self, WebSocket};

/// Calls a runner's routes. The link closes when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct RunnerClient(Link);

/// What is at a path of the workspace.
pub enum FileContent {
    File { size: u64, executable: bool, bytes: Body },
    Directory(Vec<FileEntry>),
}

/// A connection to a server in the sandbox.
pub struct PortConnection {
    pub stream: TokioIo<Upgraded>,
    /// Counts against [`MAX_PORT_CONNECTIONS`](crate::MAX_PORT_CONNECTIONS) until it is dropped.
    pub permit: OwnedSemaphorePermit,
}

impl RunnerClient {
    /// Serves the gateway's `routes` to the runner at the other end of `stream`.
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, routes: Router) -> Self {
        Self(Link::new(stream, Mode::Server, routes))
    }

    /// Waits until the stream has ended.
    pub async fn closed(&self) {
        self.0.closed().await;
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Lets a client at the other end of `stream` call the runner through this link, until either closes.
    pub async fn lend(&self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        crate::lend::lend(&self.0, stream).await;
    }

    pub async fn hello(&self) -> Result<Hello, Error> {
        self.0.call(Method::GET, "/hello", &()).await
    }

    /// Tells the runner which agent to run. The agent starts with the first turn. This may be called again.
    pub async fn set_agent(&self, agent: &Agent) -> Result<(), Error> {
        self.0.call(Method::PUT, "/agent", agent).await
    }

    /// Starts the agent and waits until it is warmed up for its next turn. The provider is not called.
    pub async fn warm(&self) -> Result<(), Error> {
        self.0.call(Method::POST, "/agent/warm", &()).await
    }

    pub async fn start_turn(&self, turn: &StartTurn) -> Result<StartTurnResult, Error> {
        self.0.call(Method::POST, "/turns", turn).await
    }

    /// Offers a turn a message. Only the journal tells whether the turn takes it. An offer may be repeated.
    pub async fn steer(&self, turn: &TurnId, message: &Steer) -> Result<(), Error> {
        self.0.call(Method::POST, &format!("/turns/{turn}/messages"), message).await
    }

    /// Interrupts a turn, which still ends with a result. This also succeeds if the turn is already over.
    pub async fn interrupt(&self, turn: &TurnId) -> Result<(), Error> {
        self.0.call(Method::POST, &format!("/turns/{turn}/interrupt"), &()).await
    }

    /// Returns a tar archive for a fork's home. It contains only the agent's conversation up to the end of `turn`.
    pub async fn export_conversation(&self, turn: &TurnId) -> Result<Body, Error> {
        self.download(&format!("/turns/{turn}/conversation")).await
    }

    /// Removes the agent's own record of the conversation and the terminal's output, once no turn is running.
    pub async fn forget_conversation(&self) -> Result<(), Error> {
        self.0.call(Method::DELETE, "/conversation", &()).await
    }

    /// Answers an approval. It fails with `not_found` if none with that id is waiting.
    pub async fn decide(&self, decision: &Decision) -> Result<(), Error> {
        self.0.call(Method::POST, "/approvals", decision).await
    }

    /// Streams the journal entries that follow number `after`, each with its size in bytes, until the link closes.
    pub async fn journal(
        &self,
        after: u64,
    ) -> Result<impl Stream<Item = Result<(JournalEntry, usize), Error>> + Send + Unpin + use<>, Error> {
        let body = self.download(&format!("/journal?after={after}")).await?;
        let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let lines = FramedRead::with_capacity(bytes, LinesCodec::new_with_max_length(MAX_ENTRY_BYTES), 1024);
        Ok(lines.map(|line| match line {
            // The parser's error could quote the line, and the text of a conversation must stay out of the log.
            Ok(line) => Ok((serde_json::from_str(&line).map_err(|_| garbled("a broken entry"))?, line.len())),
            Err(LinesCodecError::MaxLineLengthExceeded) => Err(garbled("an entry is too long")),
            Err(LinesCodecError::Io(_)) => Err(Error::Down),
        }))
    }

    /// Lets the runner forget the entries up to this number, which the gateway has stored.
    pub async fn trim_journal(&self, through: u64) -> Result<(), Error> {
        self.0.call(Method::DELETE, &format!("/journal?through={through}"), &()).await
    }

    /// The last lines of the agent's terminal.
    pub async fn logs(&self, tail: usize) -> Result<Logs, Error> {
        self.0.call(Method::GET, &format!("/logs?tail={tail}"), &()).await
    }

    /// Opens the agent's terminal. [`moorage_protocol::terminal`] has the messages.
    pub async fn terminal(&self) -> Result<WebSocket, Error> {
        self.open_socket("/screen").await
    }

    /// Opens a terminal for another program, which the first message names.
    pub async fn tty(&self) -> Result<WebSocket, Error> {
        self.open_socket("/tty").await
    }

    async fn open_socket(&self, route: &'static str) -> Result<WebSocket, Error> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static(route);
        *request.headers_mut() = websocket::request_headers();
        Ok(websocket::client(self.0.upgrade(request).await?).await)
    }

    /// Connects to a port on the sandbox's loopback interface. If too many such connections are open, this waits.
    pub async fn connect_port(&self, port: u16) -> Result<PortConnection, Error> {
        let permit = self.0.port_connections.clone().acquire_owned().await.map_err(|_| Error::Down)?;
        let mut request = crate::upgrade_request("tcp", "/");
        *request.uri_mut() = format!("/ports/{port}").parse().map_err(garbled)?;
        Ok(PortConnection { stream: self.0.upgrade(request).await?, permit })
    }

    /// Freezes the sandbox until the connection is dropped or the link is. One byte comes when it is frozen.
    pub async fn freeze(&self, Freeze { quiet_ms, patience_ms }: Freeze) -> Result<TokioIo<Upgraded>, Error> {
        let mut request = crate::upgrade_request("freeze", "/");
        *request.uri_mut() =
            format!("/freeze?quiet_ms={quiet_ms}&patience_ms={patience_ms}").parse().map_err(garbled)?;
        self.0.upgrade(request).await
    }

    /// Reads a file, or lists the first `limit` names of a directory that sort after `after`.
    pub async fn read_file(&self, path: &FilePath, limit: usize, after: &str) -> Result<FileContent, Error> {
        let route = format!("{}?limit={limit}&after={}", path.route(), utf8_percent_encode(after, NON_ALPHANUMERIC));
        let response = self.0.request(Method::GET, &route, Body::empty()).await?;
        let headers = response.headers().clone();
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        if header(header::CONTENT_TYPE.as_str()) == Some("application/json") {
            return read_json(response).await.map(FileContent::Directory);
        }
        let size = header(header::CONTENT_LENGTH.as_str()).and_then(|size| size.parse().ok());
        let size = size.ok_or_else(|| garbled("a file of no size"))?;
        let executable = header(EXECUTABLE_HEADER) == Some("true");
        Ok(FileContent::File { size, executable, bytes: response.into_body() })
    }

    /// Writes a file and creates its parent directories. If `bytes` ends with an error, the file is left unchanged.
    pub async fn write_file(&self, path: &FilePath, upload: Upload, bytes: Body) -> Result<FileEntry, Error> {
        self.upload(path, upload, true, bytes).await
    }

    /// The same, but unless `replace` is set, it fails with `file_exists` if anything has that name.
    pub async fn upload(
        &self,
        path: &FilePath,
        upload: Upload,
        replace: bool,
        bytes: Body,
    ) -> Result<FileEntry, Error> {
        let directory = upload.directory.unwrap_or_default();
        let mut route = format!("{}?directory={directory}&replace={replace}", path.route());
        route.extend(upload.executable.map(|executable| format!("&executable={executable}")));
        route.extend(upload.symlink.map(|symlink| format!("&symlink={symlink}")));
        read_json(self.0.request(Method::PUT, &route, bytes).await?).await
    }

    /// Saves a file that a client has attached, under a safe name like this one. Returns its path in the sandbox.
    pub async fn save_attachment(&self, name: &str, bytes: Body) -> Result<String, Error> {
        let route = format!("/uploads?name={}", utf8_percent_encode(name, NON_ALPHANUMERIC));
        read_json(self.0.request(Method::POST, &route, bytes).await?).await
    }

    pub async fn exec(&self, exec: &Exec) -> Result<Executed, Error> {
        self.0.call(Method::POST, "/exec", exec).await
    }

    /// The same, but the terminal shows the output, and the answer has its end in place of its start.
    pub async fn exec_on_screen(&self, exec: &Exec) -> Result<Executed, Error> {
        self.0.call(Method::POST, "/exec/shown", exec).await
    }

    /// Tells git in the sandbox its author, its branch and its repositories.
    pub async fn set_git(&self, settings: &GitSettings) -> Result<(), Error> {
        self.0.call(Method::PUT, "/git", settings).await
    }

    /// Removes all that is in the workspace, but for what is mounted there.
    pub async fn clear_workspace(&self) -> Result<(), Error> {
        self.0.call(Method::POST, "/clear", &()).await
    }

    /// A tar archive of the workspace, or of the home without the agent's record of the conversation.
    pub async fn read_archive(&self, tree: Tree) -> Result<Body, Error> {
        self.download(&format!("/archive/{tree}")).await
    }

    /// The same for the home, with its `.cache`.
    pub async fn read_home_with_cache(&self) -> Result<Body, Error> {
        self.download(&format!("/archive/{}?cache=true", Tree::Home)).await
    }

    /// The same for a directory of the host, with its git directories, which are mounts of their own there.
    pub async fn read_named_workspace(&self) -> Result<Body, Error> {
        self.download(&format!("/archive/{}?git_mounts=true", Tree::Workspace)).await
    }

    /// Unpacks a tar archive into the home or the workspace.
    pub async fn write_archive(&self, tree: Tree, archive: Body) -> Result<(), Error> {
        self.0.request(Method::PUT, &format!("/archive/{tree}"), archive).await.map(drop)
    }

    /// Hashes the files that have changed since the last call.
    pub async fn snapshot(&self, with_workspace: bool) -> Result<Snapshot, Error> {
        self.0.call(Method::POST, "/checkpoint", &with_workspace).await
    }

    /// The same for all that it takes to go on in another sandbox.
    pub async fn save(&self, request: &SaveRequest) -> Result<Snapshot, Error> {
        self.0.call(Method::POST, "/save", request).await
    }

    /// Gives files that have been written from a save their times, modes and hard links.
    pub async fn set_attributes(&self, tree: Tree, attributes: Body) -> Result<(), Error> {
        self.0.request(Method::PUT, &format!("/save/attributes/{tree}"), attributes).await.map(drop)
    }

    /// The objects of the last snapshot or save that have these ids, in their order, as [`Frame`]s without their lengths.
    pub async fn objects(
        &self,
        ids: &[ObjectId],
        is_save: bool,
    ) -> Result<impl Stream<Item = Result<Bytes, Error>> + Send + Unpin + use<>, Error> {
        let ids = Body::from(serde_json::to_vec(ids).map_err(garbled)?);
        let route = if is_save { "/save/objects" } else { "/checkpoint/objects" };
        let body = self.0.request(Method::POST, route, ids).await?.into_body();
        let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let codec = LengthDelimitedCodec::builder().max_frame_length(Frame::MAX_BYTES).new_codec();
        Ok(FramedRead::with_capacity(bytes, codec, 2 * Frame::MAX_BYTES)
            .map_ok(|frame| frame.freeze())
            .map_err(|_| Error::Down))
    }

    /// Changes the home or the workspace by a stream of [`Frame`]s.
    pub async fn change_files(&self, tree: Tree, changes: Body) -> Result<(), Error> {
        self.0.request(Method::POST, &format!("/checkpoint/changes/{tree}"), changes).await.map(drop)
    }

    /// Copies [`CLONE_SOURCE`](moorage_protocol::place::CLONE_SOURCE) into the workspace.
    pub async fn clone_workspace(&self) -> Result<(), Error> {
        self.0.call(Method::POST, "/clone", &()).await
    }

    /// Forwards a Streamable HTTP request to the session's combined MCP server, and returns the response whatever its
    /// status. With `Upgrade: mcp`, the exchange becomes a stream with one message per line.
    pub async fn mcp(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        *request.uri_mut() = Uri::from_static("/mcp");
        self.0.send(request).await
    }

    pub async fn mcp_status(&self, query: mcp::StatusQuery) -> Result<mcp::McpStatus, Error> {
        self.0.call(Method::GET, &query.path(), &()).await
    }

    async fn download(&self, route: &str) -> Result<Body, Error> {
        Ok(self.0.request(Method::GET, route, Body::empty()).await?.into_body())
    }
}
