//! Changing a sandbox's files from one checkpoint to another. Only what differs is written.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use axum::body::Body;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::{CHUNK_BYTES, Checkpoint, Frame, Item, Kind, ObjectId};
use moorage_protocol::failure::Failure;
use moorage_protocol::files::Tree;

use super::{Difference, LeftOut, Objects, deleted};
use crate::store::StoredContent;

/// What the owner needs of a directory in order to change what is in it.
const OPEN: u16 = 0o700;
/// The most ids in one lookup.
const BATCH: usize = 5000;

impl Objects {
    /// Brings files that are at `current` to `target`.
    pub async fn restore(
        &self,
        link: &RunnerClient,
        current: Checkpoint,
        target: Checkpoint,
        left_out: LeftOut,
    ) -> Result<(), Failure> {
        self.apply(link, Tree::Workspace, self.compare_with(current.workspace, target.workspace, left_out).await?)
            .await?;
        self.apply(link, Tree::Home, self.compare_with(current.home, target.home, left_out).await?).await
    }

    /// Gives each path its new state.
    pub async fn apply(&self, link: &RunnerClient, tree: Tree, differences: Vec<Difference>) -> Result<(), Failure> {
        self.apply_with(link, tree, differences, HashMap::new()).await
    }

    /// The same with some `contents` that are not stored.
    pub async fn apply_with(
        &self,
        link: &RunnerClient,
        tree: Tree,
        differences: Vec<Difference>,
        contents: HashMap<ObjectId, Bytes>,
    ) -> Result<(), Failure> {
        if differences.is_empty() {
            return Ok(());
        }
        // The link only knows that the body has broken off.
        let cause = Arc::new(OnceLock::new());
        let frames = self.clone().frames(differences, contents).inspect_err({
            let cause = cause.clone();
            move |failure| _ = cause.set(failure.clone())
        });
        let changed = link.change_files(tree, Body::from_stream(frames)).await;
        changed.map_err(|error| cause.get().cloned().unwrap_or_else(|| error.into()))
    }

    /// The files and links to write, with their places if they are stored. They are in the order of those places, after
    /// the ones that are not.
    async fn in_reading_order<'a>(
        &self,
        differences: &'a [Difference],
        unstored: &HashMap<ObjectId, Bytes>,
    ) -> Result<Vec<(&'a [u8], Item, Option<StoredContent>)>, Failure> {
        let files: Vec<_> = differences.iter().filter_map(|it| Some((&it.path[..], it.files().1?))).collect();
        let mut placed = Vec::with_capacity(files.len());
        for batch in files.chunks(BATCH) {
            let ids: Vec<_> = batch.iter().map(|(_, item)| item.id).collect();
            let places = self.all.store.contents(&self.key, &ids).await?;
            for &(path, item) in batch {
                let place = match unstored.contains_key(&item.id) {
                    true => None,
                    false => Some(places.get(&item.id).cloned().ok_or_else(deleted)?),
                };
                placed.push((path, item, place));
            }
        }
        fn order(place: &Option<StoredContent>) -> Option<(&str, u64)> {
            place.as_ref().map(|it| (it.pack.as_str(), it.position))
        }
        placed.sort_by(|a, b| order(&a.2).cmp(&order(&b.2)));
        Ok(placed)
    }

    fn frames(
        self,
        differences: Vec<Difference>,
        contents: HashMap<ObjectId, Bytes>,
    ) -> impl Stream<Item = Result<Bytes, Failure>> + Send {
        let closed_mode =
            |item: Option<Item>| Some(item.filter(|it| it.kind == Kind::Directory && it.mode & OPEN != OPEN)?.mode);
        async_stream::try_stream! {
            let mut out = Vec::new();
            for Difference { path, old, .. } in &differences {
                if let Some(mode) = closed_mode(*old) {
                    push(&mut out, Frame::Directory(mode | OPEN, path));
                }
            }
            for Difference { path, old, new } in differences.iter().rev() {
                if old.is_some_and(|old| new.is_none_or(|new| new.kind != old.kind)) {
                    push(&mut out, Frame::Remove(path));
                }
            }
            for Difference { path, new, .. } in &differences {
                if let Some(item) = new.filter(|item| item.kind == Kind::Directory) {
                    push(&mut out, Frame::Directory(item.mode | OPEN, path));
                }
            }
            let files = self.in_reading_order(&differences, &contents).await?;
            let places = files.iter().filter_map(|file| file.2.clone()).collect();
            let mut small = self.all.read_many(places).boxed();
            for (path, item, _) in files {
                push(&mut out, if item.kind == Kind::File { Frame::File(item.mode, path) } else { Frame::Symlink(path) });
                let at_hand = match contents.get(&item.id) {
                    Some(content) => Some(content.clone()),
                    None => small.next().await.flatten(),
                };
                let mut chunks = match at_hand {
                    Some(content) => futures::stream::iter([Ok(content)]).boxed(),
                    None => self.read(item.id).await?.1,
                };
                while let Some(chunk) = chunks.try_next().await? {
                    chunk.chunks(CHUNK_BYTES).for_each(|data| push(&mut out, Frame::Data(data)));
                    if out.len() >= CHUNK_BYTES {
                        yield Bytes::from(std::mem::take(&mut out));
                    }
                }
                push(&mut out, Frame::End);
            }
            for Difference { path, new, .. } in differences.iter().rev() {
                if let Some(mode) = closed_mode(*new) {
                    push(&mut out, Frame::Directory(mode, path));
                }
            }
            yield Bytes::from(out);
        }
    }
}

fn push(out: &mut Vec<u8>, frame: Frame) {
    // Writing to memory cannot fail.
    let _ = frame.write(out);
}
