//! The runner's part in a save, which has all that a checkpoint leaves out: the files that git ignores, the agent's own
//! records, and each file's [`attributes`].

use std::io::{self, BufWriter};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::routing::{post, put};
use axum::{Json, Router};
use moorage_protocol::checkpoint::{
    CHUNK_BYTES, Checkpoint, Item, Kind, ObjectId, SaveRequest, Sizes, Snapshot, encode_directory, part,
};
use moorage_protocol::files::Tree;
use parking_lot::Mutex;

use super::tree::Directory;
use super::walk::Walk;
use super::{attributes, blocking, objects};
use crate::turns::Turns;
use crate::workspace::{LinkFailure, blocking_body};

/// What a file takes on a disk beside its bytes, on average.
const BYTES_PER_ENTRY: u64 = 2048;
/// The size of a tar archive that has no entry.
const EMPTY_ARCHIVE_BYTES: usize = 1024;

/// What the last save has found.
#[derive(Default)]
struct Cache {
    workspace: Directory,
    home: Directory,
    /// The objects that are no file of the sandbox.
    made: Vec<(ObjectId, Vec<u8>)>,
}

type Shared = State<(Arc<Turns>, Arc<Mutex<Cache>>)>;

pub fn router(turns: Arc<Turns>) -> Router {
    Router::new()
        .route("/save", post(snapshot))
        .route("/save/objects", post(send_objects))
        .route("/save/attributes/{tree}", put(set_attributes))
        .layer(DefaultBodyLimit::disable())
        .with_state((turns, Arc::default()))
}

async fn snapshot(
    State((turns, cache)): Shared,
    Json(request): Json<SaveRequest>,
) -> Result<Json<Snapshot>, LinkFailure> {
    let (with_workspace, is_last) = match request {
        SaveRequest::Files { with_workspace, is_last } => (with_workspace, is_last),
        SaveRequest::Conversation(turn) => {
            let archive = turns.export(&turn).await;
            return blocking("The conversation cannot be saved", move || Ok(Json(cache.lock().hold(archive?)))).await;
        }
    };
    if is_last {
        turns.stop_agent().await;
        crate::init::end_processes_of_session().await;
    }
    blocking("The files cannot be saved", move || cache.lock().walk(with_workspace, is_last).map(Json)).await
}

impl Cache {
    fn hold(&mut self, archive: Vec<u8>) -> Snapshot {
        self.made.clear();
        let mut checkpoint = Checkpoint::empty();
        if archive.len() > EMPTY_ARCHIVE_BYTES {
            let archive = self.add_file(archive);
            checkpoint.home = self.add_directory(&[(part::ARCHIVE, archive)]);
        }
        Snapshot { checkpoint, skipped: Vec::new(), is_large: false, sizes: Sizes::default() }
    }

    fn walk(&mut self, with_workspace: bool, is_last: bool) -> io::Result<Snapshot> {
        self.made.clear();
        let (mut checkpoint, mut sizes, mut skipped) = (Checkpoint::empty(), Sizes::default(), Vec::new());
        (checkpoint.home, sizes.home) = self.walk_tree(Tree::Home, is_last, &mut skipped)?;
        if with_workspace {
            (checkpoint.workspace, sizes.workspace) = self.walk_tree(Tree::Workspace, is_last, &mut skipped)?;
        }
        Ok(Snapshot { checkpoint, skipped, is_large: false, sizes })
    }

    fn walk_tree(&mut self, tree: Tree, is_last: bool, skipped: &mut Vec<String>) -> io::Result<(ObjectId, u64)> {
        let attributes = self.add_file(attributes::read(tree.path(), is_last)?);
        let mut walk = Walk::whole(tree.path());
        let id = walk.run(if tree == Tree::Home { &mut self.home } else { &mut self.workspace })?;
        skipped.append(&mut walk.skipped);
        let files = Item { kind: Kind::Directory, mode: 0o755, id };
        let root = self.add_directory(&[(part::ATTRIBUTES, attributes), (part::FILES, files)]);
        Ok((root, walk.bytes + walk.entries as u64 * BYTES_PER_ENTRY))
    }

    fn add_file(&mut self, content: Vec<u8>) -> Item {
        let id = ObjectId::of_content(&content);
        self.made.push((id, content));
        Item { kind: Kind::File, mode: 0o600, id }
    }

    fn add_directory(&mut self, sorted_entries: &[(&str, Item)]) -> ObjectId {
        let encoded = encode_directory(sorted_entries.iter().map(|(name, item)| (name.as_bytes(), *item)));
        let id = ObjectId::of_directory(&encoded);
        self.made.push((id, encoded));
        id
    }
}

async fn send_objects(State((_, cache)): Shared, Json(ids): Json<Vec<ObjectId>>) -> Body {
    blocking_body(move |writer| {
        let cache = cache.lock();
        let roots = [(Tree::Workspace.path(), &cache.workspace), (Tree::Home.path(), &cache.home)];
        objects::send(&roots, &cache.made, &ids, BufWriter::with_capacity(2 * CHUNK_BYTES, writer))
    })
}

async fn set_attributes(Path(tree): Path<Tree>, encoded: Bytes) -> Result<StatusCode, LinkFailure> {
    blocking("The files cannot be restored", move || attributes::apply(tree.path(), &encoded)).await?;
    Ok(StatusCode::NO_CONTENT)
}
