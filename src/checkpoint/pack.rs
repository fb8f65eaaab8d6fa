//! Packs: files that hold many contents one after the other, so that 50,000 small files are not 50,000 blobs.

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use moorage_protocol::checkpoint::ObjectId;
use moorage_protocol::failure::{Code, Failure};

use super::Checkpoints;
use crate::blob::{self, BlobWriter};
use crate::store::{StoredContent, from_blob};

/// A pack ends with the content that takes it past this size. That bounds the cost of rewriting one.
const PACK_BYTES: u64 = 16 << 20;
/// The most bytes that are read from a pack at once, and the most unwanted bytes between two contents among them.
const RUN_BYTES: u64 = 4 << 20;
const GAP_BYTES: u64 = 256 << 10;
const RUNS_AT_ONCE: usize = 6;
/// Git takes a file for binary if there is a NUL among this many first bytes.
const SNIFFED_BYTES: u64 = 8000;

pub struct PackWriter {
    pub name: String,
    pub contents: Vec<(ObjectId, StoredContent)>,
    /// Whether it holds bytes that belong to no content.
    pub has_gaps: bool,
    packs: blob::Blobs,
    writer: BlobWriter,
    size: u64,
    current: Current,
}

/// The content that is being written.
#[derive(Default)]
struct Current {
    hasher: blake3::Hasher,
    size: u64,
    newlines: u64,
    ends_in_line: bool,
    is_binary: bool,
}

impl Checkpoints {
    pub(super) async fn begin_pack(&self, name: String) -> Result<PackWriter, Failure> {
        self.store.begin_pack(&name).await?;
        let (packs, writer) = (self.packs.clone(), self.packs.writer(&name));
        Ok(PackWriter {
            name,
            contents: Vec::new(),
            has_gaps: false,
            packs,
            writer,
            size: 0,
            current: Current::default(),
        })
    }

    pub(super) async fn read(
        &self,
        content: &StoredContent,
    ) -> blob::Result<BoxStream<'static, Result<Bytes, Failure>>> {
        let bytes = self.packs.read(&content.pack, content.position..content.position + content.size).await?;
        Ok(bytes.map_err(from_blob).boxed())
    }

    /// Reads contents that are sorted by pack and position, with one request for all that lie close together. It gives
    /// `None` for one that must be read by itself, because it is large or its pack has been rewritten.
    pub(super) fn read_many(&self, contents: Vec<StoredContent>) -> impl Stream<Item = Option<Bytes>> + Send + use<> {
        let mut runs: Vec<Vec<StoredContent>> = Vec::new();
        for content in contents {
            let fits = |run: &&mut Vec<StoredContent>| {
                run.first().zip(run.last()).is_some_and(|(first, last)| {
                    first.pack == content.pack
                        && first.size <= RUN_BYTES
                        && content.position <= last.position + last.size + GAP_BYTES
                        && content.position + content.size <= first.position + RUN_BYTES
                })
            };
            match runs.last_mut().filter(fits) {
                Some(run) => run.push(content),
                None => runs.push(vec![content]),
            }
        }
        let packs = self.packs.clone();
        let reads = futures::stream::iter(runs).map(move |run| read_run(packs.clone(), run));
        reads.buffered(RUNS_AT_ONCE).flat_map(futures::stream::iter)
    }
}

async fn read_run(packs: blob::Blobs, run: Vec<StoredContent>) -> Vec<Option<Bytes>> {
    let Some(first) = run.first() else { return Vec::new() };
    let (start, end) = (first.position, run.iter().map(|it| it.position + it.size).max().unwrap_or_default());
    let mut bytes = None;
    if end - start <= RUN_BYTES {
        bytes = packs.get_range(&first.pack, start..end).await.ok().filter(|bytes| bytes.len() as u64 == end - start);
    }
    let range = |it: &StoredContent| (it.position - start) as usize..(it.position + it.size - start) as usize;
    run.iter().map(|content| Some(bytes.as_ref()?.slice(range(content)))).collect()
}

impl PackWriter {
    pub fn is_full(&self) -> bool {
        self.size >= PACK_BYTES
    }

    /// Adds to the content that is being written.
    pub async fn write(&mut self, data: Bytes) -> Result<(), Failure> {
        let current = &mut self.current;
        let sniffed = SNIFFED_BYTES.saturating_sub(current.size).min(data.len() as u64);
        current.is_binary |= data[..sniffed as usize].contains(&0);
        if !current.is_binary {
            current.newlines += memchr::memchr_iter(b'\n', &data).count() as u64;
            current.ends_in_line = data.last().map_or(current.ends_in_line, |&last| last != b'\n');
        }
        current.hasher.update(&data);
        current.size += data.len() as u64;
        let size = self.size + data.len() as u64;
        let is_due_for_check = self.size == 0 || size / PACK_BYTES > self.size / PACK_BYTES;
        if is_due_for_check && self.packs.is_almost_full() {
            return Err(Failure::new(Code::StorageFull, "The gateway's disk is too full to store a checkpoint."));
        }
        self.size = size;
        self.writer.put(data).await.map_err(from_blob)
    }

    /// Ends the content, and returns its id.
    pub fn end_content(&mut self) -> ObjectId {
        let Current { hasher, size, newlines, ends_in_line, is_binary } = std::mem::take(&mut self.current);
        let lines = (!is_binary).then_some(newlines + u64::from(ends_in_line));
        let id = hasher.finalize().into();
        self.contents.push((id, StoredContent { pack: self.name.clone(), position: self.size - size, size, lines }));
        id
    }

    pub fn drop_content(&mut self) {
        self.has_gaps |= std::mem::take(&mut self.current).size > 0;
    }

    /// When this returns, the pack is on disk.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        self.writer.finish().await.map_err(from_blob)
    }
}
