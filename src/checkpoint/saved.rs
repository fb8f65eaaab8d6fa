//! Saving all of a sandbox's files, so that its directory can go, and filling a new sandbox with them.
//!
//! A save is made of the same objects as a checkpoint, so only what the key lacks is sent.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use axum::body::Body;
use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::{Checkpoint, ObjectId, SaveRequest, part};
use moorage_protocol::failure::Failure;
use moorage_protocol::files::Tree;
use moorage_protocol::id::TurnId;

use super::Objects;
use super::ingest::Purpose;
use crate::id::SessionId;
use crate::store::SavedFiles;

/// Only one save of an id may be under way.
#[derive(Clone, Copy)]
pub struct Save<'a> {
    /// That of a session, a template or a warm sandbox.
    pub id: &'a SessionId,
    /// False for a directory of the host.
    pub with_workspace: bool,
    /// Names the files in the sandbox, if it goes on. `None` ends its processes first, so that nothing changes later.
    pub working_copy: Option<&'a str>,
}

impl Objects {
    /// When this returns, the files are durable.
    pub async fn save(&self, link: &RunnerClient, save: Save<'_>) -> Result<(), Failure> {
        let Save { id, with_workspace, working_copy } = save;
        let store = &self.all.store;
        let request = SaveRequest::Files { with_workspace, is_last: working_copy.is_none() };
        store.begin_saved_files(id, &self.key, working_copy).await?;
        let snapshot = self.ingest(link, Purpose::Save(id, &request)).await?;
        if !snapshot.skipped.is_empty() && working_copy.is_none() {
            tracing::warn!(skipped = ?snapshot.skipped, "some files of {id} are not saved");
        }
        let (mut files, mut sizes) = (snapshot.checkpoint, snapshot.sizes);
        // The profile may give the session its own workspace back.
        if !with_workspace && let Some(old) = store.saved_files(id).await?.filter(|old| old.key_id == self.key) {
            files.workspace = old.files.unwrap_or_else(Checkpoint::empty).workspace;
            sizes.workspace = old.workspace_bytes;
        }
        let saved = SavedFiles {
            key_id: self.key.clone(),
            files: Some(files),
            checkpoint: None,
            conversation: None,
            working_copy: working_copy.map(str::to_owned),
            workspace_bytes: sizes.workspace.min(1 << 50),
            home_bytes: sizes.home.min(1 << 50),
        };
        store.set_saved_files(id, &saved).await?;
        self.all.collect_garbage_soon();
        Ok(())
    }

    /// Saves the agent's own record up to the end of a turn. No other save of the id may be under way.
    pub async fn save_conversation(
        &self,
        link: &RunnerClient,
        id: &SessionId,
        turn: TurnId,
        working_copy: &str,
    ) -> Result<(), Failure> {
        let store = &self.all.store;
        let saved = store.saved_files(id).await?;
        match &saved {
            None => store.begin_saved_files(id, &self.key, Some(working_copy)).await?,
            Some(saved) if saved.working_copy.as_deref() != Some(working_copy) => return Ok(()),
            Some(_) => {}
        }
        let root = self.ingest(link, Purpose::Save(id, &SaveRequest::Conversation(turn))).await?.checkpoint.home;
        if root != ObjectId::empty_directory() {
            store.set_saved_conversation(id, saved.and_then(|saved| saved.files), root).await?;
            tracing::debug!("the agent's record is saved");
            self.all.collect_garbage_soon();
        }
        Ok(())
    }

    /// Writes one tree of a save into a sandbox, without the paths that are `excluded` and all below them.
    pub async fn fill(
        &self,
        link: &RunnerClient,
        tree: Tree,
        saved: Checkpoint,
        is_excluded: fn(&Path) -> bool,
    ) -> Result<(), Failure> {
        let root = if tree == Tree::Home { saved.home } else { saved.workspace };
        let Some(files) = self.find(root, part::FILES).await? else { return Ok(()) };
        let mut differences = self.compare(ObjectId::empty_directory(), files.id).await?;
        differences.retain(|it| !Path::new(OsStr::from_bytes(&it.path)).ancestors().any(is_excluded));
        if differences.is_empty() {
            return Ok(());
        }
        self.apply(link, tree, differences).await?;
        if let Some(attributes) = self.read_part(root, part::ATTRIBUTES).await? {
            link.set_attributes(tree, attributes).await?;
        }
        Ok(())
    }

    /// Replaces the agent's record in a sandbox whose agent has not started.
    pub async fn fill_conversation(&self, link: &RunnerClient, root: ObjectId) -> Result<(), Failure> {
        if let Some(archive) = self.read_part(root, part::ARCHIVE).await? {
            link.forget_conversation().await?;
            link.write_archive(Tree::Home, archive).await?;
        }
        Ok(())
    }

    async fn read_part(&self, root: ObjectId, name: &str) -> Result<Option<Body>, Failure> {
        let Some(item) = self.find(root, name).await? else { return Ok(None) };
        Ok(Some(Body::from_stream(self.read(item.id).await?.1)))
    }
}
