//! Fetching a checkpoint from a runner. All that it sends is untrusted.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::TryStreamExt;
use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::{
    Checkpoint, Entry, Frame, Item, Kind, MAX_BYTES, MAX_ENTRIES, MAX_SAVED_BYTES, MAX_SKIPPED, ObjectId, SaveRequest,
    Snapshot, decode_directory, encode_directory,
};
use moorage_protocol::failure::{Code, Failure};

use super::Objects;
use super::pack::PackWriter;
use crate::id::SessionId;
use crate::store::NewDirectory;

const CHECKPOINT_TIME_LIMIT: Duration = Duration::from_mins(10);
const SAVE_TIME_LIMIT: Duration = Duration::from_mins(30);
/// How often a checkpoint is fetched if objects that it shares with another session are deleted meanwhile.
const ATTEMPTS: usize = 3;
/// The most ids in one request or one lookup.
const BATCH: usize = 20_000;
/// The most bytes of all new directories together, which are held in memory.
const MAX_DIRECTORY_BYTES: usize = 128 << 20;

/// What is fetched, and whose it becomes.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Checkpoint { session: &'a SessionId, with_workspace: bool, last: Option<Checkpoint> },
    Save(&'a SessionId, &'a SaveRequest),
}

struct Ingest<'a> {
    purpose: Purpose<'a>,
    objects: &'a Objects,
    link: &'a RunnerClient,
    name: String,
    /// The directories that the key lacks, and the order in which they were found.
    directories: HashMap<ObjectId, Vec<Entry>>,
    /// The contents that have changed since they were hashed, each with its new id, or `None` if it is gone.
    replaced: HashMap<ObjectId, Option<ObjectId>>,
    /// All that may have been added.
    added: Vec<ObjectId>,
    is_begun: bool,
    skipped: Vec<String>,
}

impl Objects {
    /// Stores the state of a sandbox's files, and makes it one of `session`'s checkpoints.
    pub async fn take(
        &self,
        link: &RunnerClient,
        session: &SessionId,
        with_workspace: bool,
    ) -> Result<Snapshot, Failure> {
        self.take_after(None, link, session, with_workspace).await
    }

    /// The same. `last` is one of `session`'s checkpoints, so if the files are still in that state, nothing is stored.
    pub async fn take_after(
        &self,
        last: Option<Checkpoint>,
        link: &RunnerClient,
        session: &SessionId,
        with_workspace: bool,
    ) -> Result<Snapshot, Failure> {
        self.ingest(link, Purpose::Checkpoint { session, with_workspace, last }).await
    }

    pub(super) async fn ingest(&self, link: &RunnerClient, purpose: Purpose<'_>) -> Result<Snapshot, Failure> {
        let limit = if purpose.is_save() { SAVE_TIME_LIMIT } else { CHECKPOINT_TIME_LIMIT };
        let mut attempt = 1;
        loop {
            let mut ingest = Ingest {
                purpose,
                objects: self,
                link,
                name: super::garbage::new_name(),
                directories: HashMap::new(),
                replaced: HashMap::new(),
                added: Vec::new(),
                is_begun: false,
                skipped: Vec::new(),
            };
            let taken = tokio::time::timeout(limit, ingest.run()).await;
            let taken =
                taken.unwrap_or_else(|_| Err(failed(&format!("it took over {} minutes", limit.as_secs() / 60))));
            if ingest.is_begun {
                let has_waste = taken.is_err() || !ingest.replaced.is_empty();
                self.all.store.end_ingest(&ingest.name, &self.key, if has_waste { &ingest.added } else { &[] }).await?;
                self.all.collect_garbage_soon();
            }
            match taken {
                Err(failure) if failure.code == Code::SessionNotFound && attempt < ATTEMPTS => attempt += 1,
                taken => return taken,
            }
        }
    }

    /// Makes a checkpoint that the key has already one of `session`'s too.
    pub async fn share(&self, checkpoint: Checkpoint, session: &SessionId) -> Result<(), Failure> {
        self.all.store.add_checkpoint(&self.key, session, &[], &roots(checkpoint)).await
    }

    /// Takes all other checkpoints from a session, such as those of its parent that a new fork has worked with.
    pub async fn keep_only(&self, checkpoint: Checkpoint, session: &SessionId) -> Result<(), Failure> {
        self.all.store.remove_other_roots(session, &roots(checkpoint)).await?;
        self.all.collect_garbage_soon();
        Ok(())
    }
}

/// The empty directory is never stored.
fn roots(checkpoint: Checkpoint) -> Vec<ObjectId> {
    [checkpoint.workspace, checkpoint.home].into_iter().filter(|id| *id != ObjectId::empty_directory()).collect()
}

impl Purpose<'_> {
    fn is_save(self) -> bool {
        matches!(self, Self::Save(..))
    }
}

impl Ingest<'_> {
    async fn run(&mut self) -> Result<Snapshot, Failure> {
        let (mut snapshot, last) = match self.purpose {
            Purpose::Checkpoint { with_workspace, last, .. } => (self.link.snapshot(with_workspace).await?, last),
            Purpose::Save(_, request) => (self.link.save(request).await?, None),
        };
        if last != Some(snapshot.checkpoint) {
            Box::pin(self.store(&mut snapshot.checkpoint)).await?;
        }
        snapshot.skipped.truncate(2 * MAX_SKIPPED + 2);
        snapshot.skipped.iter_mut().for_each(|line| line.truncate(line.floor_char_boundary(1500)));
        snapshot.skipped.append(&mut self.skipped);
        Ok(snapshot)
    }

    /// Stores the objects that the key lacks. If files have changed meanwhile, so does `checkpoint`.
    async fn store(&mut self, checkpoint: &mut Checkpoint) -> Result<(), Failure> {
        let contents = self.fetch_directories(roots(*checkpoint)).await?;
        if !self.directories.is_empty() {
            self.objects.all.store.begin_ingest(&self.name).await?;
            self.is_begun = true;
            self.fetch_contents(&contents).await?;
        }
        let mut new = Vec::new();
        let mut final_ids = HashMap::new();
        for root in [&mut checkpoint.workspace, &mut checkpoint.home] {
            *root = self.finish_directory(*root, 0, &mut final_ids, &mut new)?;
        }
        self.added.extend(new.iter().map(|directory| directory.id));
        let (store, key, roots) = (&self.objects.all.store, &self.objects.key, roots(*checkpoint));
        match self.purpose {
            Purpose::Checkpoint { session, .. } => store.add_checkpoint(key, session, &new, &roots).await?,
            Purpose::Save(..) if roots.is_empty() => {}
            Purpose::Save(id, _) => {
                store.add_checkpoint(key, id, &new, &[]).await?;
                store.add_saved_roots(id, key, &roots).await?;
            }
        }
        Ok(())
    }

    async fn missing(&self, ids: &[ObjectId]) -> Result<Vec<ObjectId>, Failure> {
        let mut missing = Vec::new();
        for batch in ids.chunks(BATCH) {
            missing.extend(self.objects.all.store.missing_objects(&self.objects.key, batch).await?);
        }
        Ok(missing)
    }

    /// Fetches the new directories level by level, and returns the contents in them that the key lacks.
    async fn fetch_directories(&mut self, mut level: Vec<ObjectId>) -> Result<Vec<ObjectId>, Failure> {
        level.dedup();
        let mut seen: HashSet<ObjectId> = level.iter().copied().chain([ObjectId::empty_directory()]).collect();
        let mut contents = Vec::new();
        let (mut entry_count, mut bytes) = (0, 0);
        while !level.is_empty() {
            let missing = self.missing(&std::mem::take(&mut level)).await?;
            for batch in missing.chunks(BATCH) {
                let mut frames = self.link.objects(batch, self.purpose.is_save()).await?;
                for &id in batch {
                    let mut encoded = Vec::new();
                    while let Some(Frame::Data(data)) = Frame::parse(&frames.try_next().await?.unwrap_or_default()) {
                        bytes += data.len();
                        if bytes > MAX_DIRECTORY_BYTES {
                            return Err(failed("its directories are too large"));
                        }
                        encoded.extend_from_slice(data);
                    }
                    let entries = decode_directory(&encoded).filter(|_| ObjectId::of_directory(&encoded) == id);
                    let entries = entries.ok_or_else(|| failed("the sandbox sent a wrong directory"))?;
                    entry_count += entries.len();
                    if entry_count > 2 * MAX_ENTRIES {
                        return Err(failed("it has too many files"));
                    }
                    for item in entries.iter().map(|entry| entry.item).filter(|item| seen.insert(item.id)) {
                        if item.kind == Kind::Directory { level.push(item.id) } else { contents.push(item.id) }
                    }
                    self.directories.insert(id, entries);
                }
            }
        }
        self.missing(&contents).await
    }

    async fn fetch_contents(&mut self, ids: &[ObjectId]) -> Result<(), Failure> {
        let mut open_pack = None;
        let (mut bytes, max_bytes) = (0, 2 * if self.purpose.is_save() { MAX_SAVED_BYTES } else { MAX_BYTES });
        for batch in ids.chunks(BATCH) {
            let mut frames = self.link.objects(batch, self.purpose.is_save()).await?;
            for &id in batch {
                let mut pack = match open_pack.take() {
                    Some(pack) => pack,
                    None => {
                        self.objects
                            .all
                            .begin_pack(format!("{}/{}-{}", self.objects.key, self.name, self.added.len()))
                            .await?
                    }
                };
                let received = loop {
                    let frame = frames.try_next().await?.unwrap_or_default();
                    bytes += frame.len() as u64;
                    match Frame::parse(&frame) {
                        _ if bytes > max_bytes => return Err(failed("its files are too large")),
                        Some(Frame::Data(data)) => pack.write(frame.slice_ref(data)).await?,
                        Some(Frame::End) => break Some(pack.end_content()),
                        Some(Frame::Gone) => break None,
                        _ => return Err(failed("the sandbox sent a wrong file")),
                    }
                };
                pack.drop_content();
                if received != Some(id) {
                    self.replaced.insert(id, received);
                }
                self.added.push(received.unwrap_or(id));
                if pack.is_full() { self.store_pack(pack).await? } else { open_pack = Some(pack) }
            }
        }
        match open_pack {
            Some(pack) => self.store_pack(pack).await,
            None => Ok(()),
        }
    }

    async fn store_pack(&self, mut pack: PackWriter) -> Result<(), Failure> {
        pack.finish().await?;
        self.objects.all.store.add_pack(&self.objects.key, &pack.name, &pack.contents, pack.has_gaps).await
    }

    /// Puts the contents that were really received into a new directory and those below it, and returns its id then.
    fn finish_directory(
        &mut self,
        id: ObjectId,
        depth: usize,
        final_ids: &mut HashMap<ObjectId, ObjectId>,
        new: &mut Vec<NewDirectory>,
    ) -> Result<ObjectId, Failure> {
        let Some(entries) = self.directories.remove(&id) else { return Ok(final_ids.get(&id).copied().unwrap_or(id)) };
        if depth > 256 {
            return Err(failed("its directories are too deep"));
        }
        let mut kept: Vec<(&[u8], Item)> = Vec::new();
        for Entry { name, item } in &entries {
            let id = match self.replaced.get(&item.id) {
                _ if item.kind == Kind::Directory => self.finish_directory(item.id, depth + 1, final_ids, new)?,
                None => item.id,
                Some(Some(received)) => *received,
                Some(None) => {
                    if self.skipped.len() < MAX_SKIPPED {
                        self.skipped
                            .push(format!("{}: it changed or went while it was read", String::from_utf8_lossy(name)));
                    }
                    kept.push((name, Item::left_out()));
                    continue;
                }
            };
            kept.push((name, Item { id, ..*item }));
        }
        let children = kept.iter().map(|(_, item)| item.id).filter(|id| *id != ObjectId::empty_directory()).collect();
        let encoded = encode_directory(kept);
        let final_id = ObjectId::of_directory(&encoded);
        final_ids.insert(id, final_id);
        if !encoded.is_empty() {
            new.push(NewDirectory { id: final_id, encoded, children });
        }
        Ok(final_id)
    }
}

fn failed(cause: &str) -> Failure {
    Failure::new(Code::CheckpointFailed, format!("The files cannot be checkpointed: {cause}."))
}
