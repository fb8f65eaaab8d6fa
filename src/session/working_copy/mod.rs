//! With `storage` in a bucket, a sandbox's directory is only a *working copy* of files that are kept as objects.
//!
//! All files are saved after a preparation and when the sandbox stops. In between, each checkpoint and the agent's
//! record of each turn are noted on top of that save, for the case that the sandbox is lost.

mod directory;
mod lifecycle;
mod upkeep;

pub use lifecycle::{SaveContext, WorkingCopy};
use moorage_link::RunnerClient;
use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::failure::Failure;
use moorage_protocol::files::Tree;

use super::profile::{self, WorkspaceKind};
use super::{Services, Sessions};
use crate::checkpoint::Save;
use crate::cluster::Lock;
use crate::id::SessionId;
use crate::store::SessionRecord;

impl Services {
    /// Whether the files of sessions and templates are kept as objects. A `moorage mcp` command keeps none.
    pub(super) fn has_working_copies(&self) -> bool {
        self.store.storage().is_bucket() && self.holder.is_none()
    }

    /// Deletes the files of a session, a template or a warm sandbox that has no sandbox.
    pub(super) async fn erase_files(&self, id: &SessionId) -> anyhow::Result<()> {
        self.backend.erase(id).await?;
        if self.has_working_copies() {
            self.store.forget_saved_files(id).await?;
        }
        Ok(())
    }
}

impl Sessions {
    /// A runner sends the objects of its latest save, so no other may come in between.
    async fn lock_saves(&self, id: &SessionId) -> Result<Lock, Failure> {
        self.cluster().lock(&format!("save {id}")).await
    }

    /// Saves all files of a session whose sandbox goes on. With local storage it does nothing.
    pub(super) async fn save_files(&self, session: &SessionRecord, link: &RunnerClient) -> Result<(), Failure> {
        let Some(name) = self.services.running_working_copy(&session.id).await? else { return Ok(()) };
        let with_workspace = profile::workspace_kind(&self.config(), session) == WorkspaceKind::Own;
        let save = Save { id: &session.id, with_workspace, working_copy: Some(&name) };
        let _lock = self.lock_saves(&session.id).await?;
        Box::pin(self.objects(session).save(link, save)).await
    }

    /// Says from which files the session goes on if its sandbox is lost. With local storage it does nothing.
    pub(super) async fn note_checkpoint(&self, session: &SessionRecord, checkpoint: Checkpoint) -> Result<(), Failure> {
        let Some(name) = self.services.running_working_copy(&session.id).await? else { return Ok(()) };
        self.store().set_saved_checkpoint(&session.id, &session.key_id, &name, checkpoint).await
    }

    /// Saves the files of `session`, whose runner is at `link`, as those of a template.
    pub(super) async fn save_as_template(
        &self,
        template: &SessionId,
        session: &SessionRecord,
        link: &RunnerClient,
    ) -> Result<(), Failure> {
        // No directory has this name, so none is ever taken for the template's.
        let save = Save { id: template, with_workspace: true, working_copy: Some("template") };
        let _lock = self.lock_saves(&session.id).await?;
        Box::pin(self.objects(session).save(link, save)).await
    }

    pub(super) async fn fill_from_template(
        &self,
        template: &SessionId,
        tree: Tree,
        link: &RunnerClient,
    ) -> Result<(), Failure> {
        let saved = self.store().saved_files(template).await?.and_then(|saved| Some((saved.files?, saved.key_id)));
        let (files, key) =
            saved.ok_or_else(|| Failure::internal(format_args!("the template {template} has no files")))?;
        let is_excluded: fn(&std::path::Path) -> bool =
            if tree == Tree::Home { moorage_runner::is_agent_record } else { |_| false };
        Box::pin(self.checkpoints.of(&key).fill(link, tree, files, is_excluded)).await
    }
}
