//! Templates: copies of a workspace and a home as a clone and a setup have left them, before any agent has run there.
//!
//! Sessions with the same *recipe* (repositories, refs, setup commands and sandbox) start from the same templates. A template
//! is only a cache. Whoever writes, reads or removes one holds its recipe's lock.

use std::collections::HashMap;
use std::time::Duration;

use moorage_link::RunnerClient;
use moorage_protocol::failure::Failure;
use moorage_protocol::files::Tree;
use moorage_protocol::place;
use moorage_protocol::wire::Exec;

use super::Sessions;
use super::helper_sandbox::copy_tree;
use crate::cluster::Lock;
use crate::config::{Profile, Repo};
use crate::id::SessionId;
use crate::store::{SessionRecord, Template, millis, now};

const MAX_TEMPLATES: usize = 32;
const MAX_PER_RECIPE: usize = 3;
/// After this time a template lags so far behind its repositories that a new one is cheaper.
const LIFETIME: Duration = Duration::from_hours(7 * 24);
const TIDY_EVERY: Duration = Duration::from_hours(1);

/// The recipes whose templates a session may use. It writes only those of the first.
///
/// A branch that anyone may have written runs its code in a setup, so its result must not reach other refs. Every ref
/// may use that of the default branch. Repositories that a request has named give templates that only its key shares.
pub fn recipes(session: &SessionRecord, profile: &Profile) -> Vec<String> {
    let spec = &session.spec;
    let owner = (!spec.has_profiles_repos).then_some(&session.key_id);
    let sandbox = (&profile.name, &profile.image, &profile.mounts, &profile.env);
    let recipe = |with_refs: bool| {
        let describe = |repo: &Repo| {
            (repo.url.clone().map(String::from), repo.path.clone(), repo.reference.clone().filter(|_| with_refs))
        };
        let repos: Vec<_> = spec.repos.iter().map(describe).collect();
        blake3::hash(format!("{:?}", (owner, repos, &profile.setup, sandbox)).as_bytes()).to_string()
    };
    let mut recipes = vec![recipe(true), recipe(false)];
    recipes.dedup();
    recipes
}

impl Sessions {
    pub(super) async fn lock_recipe(&self, recipe: &str) -> Result<Lock, Failure> {
        self.cluster().lock(&format!("recipe {recipe}")).await
    }

    /// Copies one of a template's trees to a session. If that fails, the template is not used again.
    pub(super) async fn copy_from_template(
        &self,
        template: &SessionId,
        tree: Tree,
        session: &SessionId,
        link: &RunnerClient,
        profile: &Profile,
    ) -> Result<(), Failure> {
        let copied = if self.services.has_working_copies() {
            self.fill_from_template(template, tree, link).await
        } else if tree == Tree::Workspace && self.clone_workspace(template, session, profile).await {
            Ok(())
        } else {
            self.in_helper_sandbox(template, profile, None, |from| async move { copy_tree(tree, &from, link).await })
                .await
        };
        if copied.is_err() && !link.is_closed() {
            self.remove_template(template).await?;
        }
        copied
    }

    /// Keeps a session's files as the template for these lock files, in place of any other.
    pub(super) async fn save_template(
        &self,
        recipe: &str,
        locks: String,
        session: &SessionRecord,
        link: &RunnerClient,
        profile: &Profile,
    ) -> Result<(), Failure> {
        for old in self.store().templates(recipe).await?.iter().filter(|old| old.locks == locks) {
            self.remove_template(&old.id).await?;
        }
        let template = Template { id: SessionId::random(), locks };
        let id = &template.id;
        self.store().begin_template(recipe, &template).await?;
        let copy =
            |tree| self.in_helper_sandbox(id, profile, None, move |to| async move { copy_tree(tree, link, &to).await });
        let saved = async {
            if self.services.has_working_copies() {
                self.save_as_template(id, session, link).await?;
                return self.store().use_template(id).await;
            }
            copy(Tree::Home).await?;
            if !self.clone_workspace(&session.id, id, profile).await {
                copy(Tree::Workspace).await?;
            }
            // A power cut must not leave a template whose files are empty.
            self.in_helper_sandbox(id, profile, None, |link| async move { sync_files(&link).await }).await?;
            self.store().use_template(id).await
        };
        let saved = saved.await;
        if saved.is_err() {
            self.remove_template(id).await?;
        }
        self.has_new_template.notify_one();
        saved
    }

    async fn remove_template(&self, id: &SessionId) -> Result<(), Failure> {
        self.store().withdraw_template(id).await?;
        self.services.erase_files(id).await.map_err(Failure::internal)?;
        self.checkpoints.collect_garbage_soon();
        self.store().forget_template(id).await
    }

    /// Runs for as long as the gateway does.
    pub(super) async fn tidy_templates(self) {
        loop {
            self.remove_old_templates()
                .await
                .unwrap_or_else(|failure| tracing::warn!("cannot remove old templates: {failure}"));
            let _ = tokio::time::timeout(TIDY_EVERY, self.has_new_template.notified()).await;
        }
    }

    async fn remove_old_templates(&self) -> Result<(), Failure> {
        let (mut per_recipe, mut kept) = (HashMap::new(), 0);
        for row in self.store().all_templates().await? {
            let (id, recipe, created_at) = &row;
            let count = per_recipe.entry(recipe.clone()).or_insert(0);
            if created_at.is_some_and(|time| time > now() - millis(LIFETIME))
                && *count < MAX_PER_RECIPE
                && kept < MAX_TEMPLATES
            {
                (*count, kept) = (*count + 1, kept + 1);
                continue;
            }
            let _lock = self.lock_recipe(recipe).await?;
            // It may have been finished meanwhile.
            if self.store().all_templates().await?.contains(&row) {
                self.remove_template(id).await?;
            }
        }
        Ok(())
    }
}

async fn sync_files(link: &RunnerClient) -> Result<(), Failure> {
    let command = ["sync", "-f", place::WORKSPACE, place::HOME].map(String::from).into();
    let done = link.exec(&Exec { command, stdin: None, stdin_base64: None, timeout: None }).await?;
    if done.exit_code == 0 {
        Ok(())
    } else {
        Err(Failure::internal(format_args!("`sync` has failed: {:.300?}", done.stderr)))
    }
}
