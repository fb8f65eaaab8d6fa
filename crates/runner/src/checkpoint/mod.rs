//! The runner's part in checkpoints: finding the state of the files, sending what the gateway lacks, and changing files
//! as the gateway says.

mod apply;
mod attributes;
mod clone;
mod ignored;
mod mounts;
mod objects;
mod parallel;
pub mod save;
mod tree;
mod walk;

use std::io::{self, BufWriter};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use moorage_protocol::checkpoint::{CHUNK_BYTES, Checkpoint, ObjectId, Sizes, Snapshot};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;
use moorage_protocol::place;
use parking_lot::Mutex;

use self::tree::{Directory, file_time_now};
use self::walk::Walk;
use crate::workspace::{LinkFailure, blocking_body, blocking_reader};

/// Above either of these, a fork's workspace is worth a sandbox of its own that clones it.
const MANY_ENTRIES: usize = 1000;
const MANY_BYTES: u64 = 32 << 20;
/// Looking at this many entries takes less time than handing the work to another thread.
const FEW_ENTRIES: usize = 64;

/// What the last walk has found. The next one hashes only what has changed since.
#[derive(Default)]
struct Cache {
    workspace: Directory,
    home: Directory,
    /// The last snapshot, if it has the workspace and only a few entries.
    small: Option<Snapshot>,
}

impl Cache {
    /// The last snapshot, if it is quick to tell that it still holds.
    fn unchanged_snapshot(&self) -> Option<Snapshot> {
        let now = file_time_now();
        let is_unchanged = |tree: Tree, cached: &Directory| {
            cached.is_unchanged(rustix::fs::CWD, tree.path().as_os_str().as_bytes(), now)
        };
        self.small
            .clone()
            .filter(|_| is_unchanged(Tree::Workspace, &self.workspace) && is_unchanged(Tree::Home, &self.home))
    }
}

type Shared = State<Arc<Mutex<Cache>>>;

pub fn router() -> Router {
    Router::new()
        .route("/checkpoint", post(snapshot))
        .route("/checkpoint/objects", post(send_objects))
        .route("/checkpoint/changes/{tree}", post(apply_changes))
        .route("/clone", post(clone_workspace))
        .route("/clear", post(clear_workspace))
        .layer(DefaultBodyLimit::max(64 << 20))
        .with_state(Arc::default())
}

async fn snapshot(State(cache): Shared, Json(with_workspace): Json<bool>) -> Result<Json<Snapshot>, LinkFailure> {
    if with_workspace && let Some(same) = cache.try_lock().and_then(|cache| cache.unchanged_snapshot()) {
        return Ok(Json(same));
    }
    blocking("The files cannot be checkpointed", move || {
        let cache = &mut *cache.lock();
        cache.small = None;
        let mut walk = Walk::new(Tree::Workspace.path(), |_| false);
        let workspace = if with_workspace { walk.run(&mut cache.workspace)? } else { ObjectId::empty_directory() };
        let is_large = walk.entries > MANY_ENTRIES || walk.bytes > MANY_BYTES || walk.has_ignored;
        let mut of_home = Walk::new(Tree::Home.path(), crate::home::is_agent_record);
        let home = of_home.run(&mut cache.home)?;
        let is_small = with_workspace && walk.entries + of_home.entries <= FEW_ENTRIES;
        let skipped = [walk.skipped, of_home.skipped].concat();
        let snapshot =
            Snapshot { checkpoint: Checkpoint { workspace, home }, skipped, is_large, sizes: Sizes::default() };
        cache.small = is_small.then(|| snapshot.clone());
        Ok(Json(snapshot))
    })
    .await
}

async fn send_objects(State(cache): Shared, Json(ids): Json<Vec<ObjectId>>) -> Body {
    blocking_body(move |writer| {
        let cache = cache.lock();
        let roots = [(Tree::Workspace.path(), &cache.workspace), (Tree::Home.path(), &cache.home)];
        objects::send(&roots, &[], &ids, BufWriter::with_capacity(2 * CHUNK_BYTES, writer))
    })
}

async fn apply_changes(
    axum::extract::Path(tree): axum::extract::Path<Tree>,
    body: Body,
) -> Result<StatusCode, LinkFailure> {
    let changes = blocking_reader(body);
    blocking("The files cannot be restored", move || apply::apply(tree.path(), changes)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn clone_workspace() -> Result<StatusCode, LinkFailure> {
    blocking("The workspace cannot be cloned", || clone::clone(Path::new(place::CLONE_SOURCE), Tree::Workspace.path()))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn clear_workspace() -> Result<StatusCode, LinkFailure> {
    blocking("The workspace cannot be cleared", || apply::clear(Tree::Workspace.path())).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn blocking<T: Send + 'static>(
    what_failed: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, LinkFailure> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let code = if is_full { Code::StorageFull } else { Code::CheckpointFailed };
        LinkFailure(Failure::new(code, format!("{what_failed}: {error}.")))
    })
}

/// Says which path an error is about.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
