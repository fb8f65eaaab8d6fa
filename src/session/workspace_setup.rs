//! Preparing a new session's workspace: its repositories, and then its profile's `setup`.
//!
//! The workspace starts as a copy of a template if there is one, so that only what is new is fetched. The setup runs
//! only if no template has the same lock files.

use std::sync::Arc;

use moorage_link::RunnerClient;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::Tree;
use moorage_protocol::place;
use moorage_protocol::turn::Event;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::machine::{Input, Preparation, Prepared};
use super::overlay::FileToWrite;
use super::profile::{self, WorkspaceKind};
use super::{Sessions, repos, templates};
use crate::config::{Author, Profile, Repo, RepoUrl};
use crate::egress::Grant;
use crate::repo::Git;
use crate::store::{RepoState, SessionRecord, Template};

const MAX_SUBMODULES: usize = 500;

/// A workspace that has been cloned and set up. A warm sandbox has one before it has a session.
#[derive(Clone, Debug, Default)]
pub struct SetUp {
    /// A hash of the lock files for which the setup has run.
    locks: String,
    state: RepoState,
    /// Whether the setup has run in the present sandbox.
    has_run: bool,
}

pub struct SetupStep {
    /// What events and errors call it.
    pub title: String,
    pub script: String,
}

/// The preparation of one workspace.
pub struct WorkspaceSetup<'a> {
    pub sessions: &'a Sessions,
    pub session: &'a SessionRecord,
    pub profile: Arc<Profile>,
    pub link: &'a RunnerClient,
    pub grant: &'a watch::Sender<Grant>,
}

impl Sessions {
    pub(super) async fn prepare(
        &self,
        preparation: Preparation,
        session: &SessionRecord,
        link: &RunnerClient,
        grant: &watch::Sender<Grant>,
    ) -> Result<Prepared, Failure> {
        let profile = profile::of(&self.config(), session)?;
        let is_too_writable = profile.read_only_workspace && profile::is_being_filled(session, &profile);
        let setup = WorkspaceSetup { sessions: self, session, profile, link, grant };
        let mut prepared = match preparation {
            Preparation::Workspace(warm) => setup.run(warm, &[]).await?,
            Preparation::WithOverlay(files) => setup.run(None, &files).await?,
            Preparation::Fork(plan) => {
                let mut prepared = self.fill_fork(plan, session, &setup.profile, link).await?;
                if !session.spec.repos.is_empty() {
                    let branch = self.choose_branch(session, Git(link)).await?;
                    for repo in &session.spec.repos {
                        Git(link)
                            .rename_branch(repo, prepared.repos.branch.as_deref().unwrap_or_default(), &branch)
                            .await?;
                    }
                    (prepared.repos.branch, prepared.is_stale) = (Some(branch), true);
                    setup.allow(&prepared.repos).await?;
                }
                // These have started before the files that they may need were there.
                prepared.needs_restart |= session.spec.overlay.as_ref().is_some_and(|it| !it.mcp.is_empty());
                prepared
            }
        };
        prepared.needs_restart |= is_too_writable;
        let saved = self.save_files(session, link).await;
        saved.unwrap_or_else(|failure| tracing::warn!("cannot save the session's first files: {failure}"));
        Ok(prepared)
    }
}

impl WorkspaceSetup<'_> {
    /// `warm` is what the pool has done already. Its clone may be days old, and so it is brought up to date.
    async fn run(&self, warm: Option<SetUp>, files: &[FileToWrite]) -> Result<Prepared, Failure> {
        let was_warm = warm.is_some();
        let SetUp { mut state, mut has_run, .. } = match repos::needs_clone_or_setup(&self.session.spec, &self.profile)
        {
            true => self.set_up(warm).await?,
            false => SetUp::default(),
        };
        let git = Git(self.link);
        if !self.repos().is_empty() {
            let branch = self.sessions.choose_branch(self.session, git).await?;
            for (repo, base) in self.repos().iter().zip(&state.bases) {
                git.start_branch(repo, &branch, base).await?;
            }
            state.branch = Some(branch);
        }
        self.allow(&state).await?;
        has_run |= self.set_up_overlay(files).await?;
        // A new sandbox ends what the setup has left running, and starts the MCP servers that it may have installed.
        let needs_restart = has_run || (!was_warm && !self.profile.servers().is_empty());
        Ok(Prepared { repos: state, needs_restart, ..Prepared::default() })
    }

    /// Does all that does not depend on whose session it is.
    pub async fn set_up(&self, warm: Option<SetUp>) -> Result<SetUp, Failure> {
        let Self { sessions, session, profile, link, .. } = self;
        let mut state = warm.as_ref().map(|warm| warm.state.clone()).unwrap_or_default();
        let is_own = profile::workspace_kind(&sessions.config(), session) == WorkspaceKind::Own;
        // Such a session could change a template that others use, or keep them waiting for its lock.
        let is_apart = session.spec.overlay.as_ref().is_some_and(|overlay| overlay.affects_profiles_setup());
        if !is_own || is_apart || self.repos().iter().any(|repo| repo.checkout.is_some()) {
            self.sync(&mut state).await?;
            return Ok(SetUp { has_run: self.run_commands().await?, state, locks: String::new() });
        }
        let mut current = None;
        if let Some(warm) = &warm {
            let (locks, has_kept_changes) = self.sync(&mut state).await?;
            if has_kept_changes && locks == warm.locks {
                return Ok(SetUp { locks, state, has_run: false });
            }
            current = Some((locks, false));
        }

        // Sessions that start together wait here for the first one's template.
        let recipes = templates::recipes(session, profile);
        let (mut held, mut known) = (Vec::new(), Vec::new());
        for recipe in &recipes {
            held.push(sessions.lock_recipe(recipe).await?);
            known.extend(sessions.store().templates(recipe).await?);
        }
        let mut used = known.first().filter(|_| warm.is_none());
        let (locks, mut has_kept_changes) = match current {
            Some(current) => current,
            None => self.start_from(used, &mut state).await?,
        };
        let fitting = known.iter().find(|template| template.locks == locks);
        if let Some(other) = fitting.filter(|fitting| used.is_none_or(|used| used.id != fitting.id)) {
            link.clear_workspace().await?;
            let again = self.start_from(Some(other), &mut state).await?;
            (used, has_kept_changes) = (Some(other), again.0 == locks && again.1);
        }
        if let Some(template) =
            used.filter(|template| template.locks == locks && (has_kept_changes || profile.setup.is_empty()))
        {
            if !profile.setup.is_empty() {
                sessions.copy_from_template(&template.id, Tree::Home, &session.id, link, profile).await?;
                self.report(
                    Event::PREPARING,
                    "The setup has run before for these lock files, and its result is used".into(),
                );
            }
            sessions.store().use_template(&template.id).await?;
            return Ok(SetUp { locks, state, has_run: false });
        }

        held.truncate(1);
        if used.is_some() || warm.is_some() {
            self.clean().await?;
        }
        // The result is shared, so it must not have the name of the person who happens to be first.
        let mut settings = self.grant.borrow().git.settings();
        settings.author =
            Some(profile.author.clone().unwrap_or_else(|| Author::named("moorage"))).map(|it| (it.name, it.email));
        link.set_git(&settings).await?;
        let has_run = self.run_commands().await?;
        let saved = sessions.save_template(&recipes[0], locks.clone(), session, link, profile).await;
        saved.unwrap_or_else(|failure| tracing::warn!("cannot keep a template: {failure}"));
        Ok(SetUp { locks, state, has_run })
    }

    fn repos(&self) -> &[Repo] {
        &self.session.spec.repos
    }

    async fn start_from(&self, template: Option<&Template>, state: &mut RepoState) -> Result<(String, bool), Failure> {
        if let Some(template) = template {
            self.sessions
                .copy_from_template(&template.id, Tree::Workspace, &self.session.id, self.link, &self.profile)
                .await?;
        }
        self.sync(state).await
    }

    /// Brings each repository to its ref. Returns a hash of the lock files, and whether the changes that an earlier
    /// setup has made to tracked files are still there.
    async fn sync(&self, state: &mut RepoState) -> Result<(String, bool), Failure> {
        let (git, mut locks, mut has_kept_changes) = (Git(self.link), blake3::Hasher::new(), true);
        *state = RepoState::default();
        self.allow(state).await?;
        for repo in self.repos() {
            let mut base = crate::repo::Base::default();
            if let Some(id) = &repo.checkout {
                self.link
                    .write_archive(Tree::Workspace, self.sessions.uploads.take(&self.session.key_id, id).await?)
                    .await?;
                git.set_up_lfs(".", false).await?;
                base.branch.clone_from(&repo.reference);
            } else {
                let has_kept;
                (base, has_kept) = git.sync(repo).await?;
                has_kept_changes &= has_kept;
                self.fetch_parts(repo, state).await?;
                let url = repo.url.as_ref().map(ToString::to_string).unwrap_or_default();
                self.report(Event::PREPARING, format!("Checked out {url} at {:.12}", base.commit));
            }
            state.bases.push(base);
            if let Some((outer, path)) =
                self.repos().iter().rev().find_map(|outer| Some((outer, outer.contains(repo)?)))
            {
                git.set_apart(outer, path).await?;
            }
            if !self.profile.setup.is_empty() {
                locks.update(git.lock_state(repo, &self.profile.setup).await?.as_bytes());
            }
        }
        Ok((locks.finalize().to_string(), has_kept_changes))
    }

    /// Fetches a repository's LFS files and submodules, and theirs in turn.
    async fn fetch_parts(&self, repo: &Repo, state: &mut RepoState) -> Result<(), Failure> {
        let git = Git(self.link);
        let mut waiting = vec![repo.directory().to_owned()];
        while let Some(directory) = waiting.pop() {
            git.set_up_lfs(&directory, true).await?;
            let urls = git.submodule_urls(&directory).await?;
            if urls.is_empty() {
                continue;
            }
            state.submodules.extend(urls.into_iter().filter(|url| url.len() <= 1000 && RepoUrl::parse(url).is_ok()));
            if state.submodules.len() + waiting.len() > MAX_SUBMODULES {
                return Err(Failure::new(
                    Code::GitFailed,
                    format!("A session may have {MAX_SUBMODULES} submodules at most."),
                ));
            }
            self.allow(state).await?;
            waiting.extend(git.update_submodules(&directory).await?);
        }
        Ok(())
    }

    /// Lets the sandbox reach the repositories as they are known by now.
    async fn allow(&self, state: &RepoState) -> Result<(), Failure> {
        let owner = self.grant.borrow().owner.clone();
        let git = repos::grant(&self.sessions.config(), self.session, state, &self.profile, owner.as_ref());
        let settings = git.settings();
        self.grant.send_modify(|grant| grant.git = git);
        Ok(self.link.set_git(&settings).await?)
    }

    /// Takes away what a setup for other lock files has left in the repositories.
    async fn clean(&self) -> Result<(), Failure> {
        for repo in self.repos() {
            let top = std::path::Path::new(place::WORKSPACE).join(repo.directory());
            let mounts = self.profile.mounts.iter().filter_map(|mount| mount.target.strip_prefix(&top).ok()?.to_str());
            let kept: Vec<_> =
                mounts.chain(self.repos().iter().filter_map(|inner| repo.contains(inner))).map(str::to_owned).collect();
            Git(self.link).clean(repo, &kept).await?;
        }
        Ok(())
    }

    /// Returns whether there were any.
    async fn run_commands(&self) -> Result<bool, Failure> {
        let step = |command: &String| SetupStep { title: command.clone(), script: command.clone() };
        self.run_steps(self.profile.setup.iter().map(step).collect()).await
    }

    /// Runs them with the profile's `setup_network`, and returns whether there were any.
    pub(super) async fn run_steps(&self, steps: Vec<SetupStep>) -> Result<bool, Failure> {
        if steps.is_empty() {
            return Ok(false);
        }
        let profile = &self.profile;
        let remedy = Arc::new(Mutex::new(None));
        self.grant.send_modify(|grant| {
            grant.network = profile.setup_network.clone().unwrap_or_else(|| profile.network.clone());
            grant.setup_remedy = Some(remedy.clone());
        });
        let ran = async {
            for SetupStep { title, script } in &steps {
                self.report(Event::PREPARING, format!("Setup: {title}"));
                let output = Git(self.link).run_setup(title, script).await?;
                if !output.is_empty() {
                    self.report("setup_output", output);
                }
            }
            Ok(true)
        };
        let ran = ran.await;
        self.grant.send_modify(|grant| (grant.network, grant.setup_remedy) = (profile.network.clone(), None));
        let advice = remedy
            .lock()
            .take()
            .map(|line| format!("\nA host was refused. This line of the profile allows it: {line}"));
        ran.map_err(|failure: Failure| Failure { message: failure.message + &advice.unwrap_or_default(), ..failure })
    }

    fn report(&self, subtype: &str, text: String) {
        self.sessions
            .registry
            .notify(&self.session.id, Input::Observed(Event::System { subtype: subtype.into(), text }));
    }
}
