//! Pushing a session's branch, and opening a pull request for it.

use moorage_protocol::failure::{Code, Failure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{RunnerAccess, Sessions, profile, repos};
use crate::config::RepoUrl;
use crate::id::SessionId;
use crate::repo::{Forge, Git, PullRequest, PullRequestText};
use crate::store::SessionRecord;

pub struct Push {
    /// For the commit of what is uncommitted.
    pub message: Option<String>,
    pub pull_request: Option<PullRequestText>,
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PushedRepo {
    #[schema(value_type = String)]
    pub url: RepoUrl,
    pub branch: String,
    pub commit: String,
    /// The first 200 files that were uncommitted, each as `git diff --name-status` shows it.
    pub committed: Vec<String>,
    pub pull_request: Option<PullRequest>,
}

impl Sessions {
    /// Pushes each repository that has changed, or else the first.
    pub async fn push(&self, id: &SessionId, push: Push) -> Result<Vec<PushedRepo>, Failure> {
        let (sessions, id) = (self.clone(), id.clone());
        self.run_to_end(async move {
            sessions.check_can_push(&sessions.get(&id).await?)?;
            let runner = sessions.borrow(&id, RunnerAccess::Push).await?;
            sessions.commit_and_push(&sessions.get(&id).await?, Git(&runner.link), push).await
        })
        .await
    }

    fn check_can_push(&self, session: &SessionRecord) -> Result<(), Failure> {
        let cause = if session.spec.repos.iter().all(|repo| repo.url.is_none()) {
            "This session has no repository with a URL to push to. `moorage apply` brings its changes to a directory."
        } else if profile::of(&self.config(), session)?.read_only_workspace {
            "This session's workspace is read-only, and so it may not push."
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::InvalidRequest, cause))
    }

    async fn commit_and_push(
        &self,
        session: &SessionRecord,
        git: Git<'_>,
        push: Push,
    ) -> Result<Vec<PushedRepo>, Failure> {
        let state = &session.status.files.repos;
        let branch =
            state.branch.as_ref().ok_or_else(|| Failure::internal("a session with repositories has no branch"))?;
        let name = session.name.as_ref().map_or(session.id.as_str(), |name| name.as_str());
        let title = push.pull_request.as_ref().and_then(|text| text.title.clone());
        let message = push.message.or(title).unwrap_or_else(|| format!("Changes from the session {name}"));
        let mut committed = Vec::new();
        for (repo, base) in session.spec.repos.iter().zip(&state.bases) {
            if let Some(url) = &repo.url {
                committed.push((repo, url, base, git.commit(repo, &message).await?));
            }
        }
        committed.retain(|(.., (commit, _))| !commit.is_empty());
        if committed.iter().any(|(_, _, base, (commit, _))| *commit != base.commit) {
            committed.retain(|(_, _, base, (commit, _))| *commit != base.commit);
        } else {
            committed.truncate(1);
        }

        let owner = self.services.keys.holder(&session.key_id).await?;
        let mut pushed = Vec::new();
        for (repo, url, base, (commit, files)) in committed {
            let subject = git.push(repo, &commit, branch, push.force).await?;
            let mut pull_request = None;
            if let Some(text) = &push.pull_request {
                let body = session.spec.issue.as_ref().map(|issue| format!("For {issue}"));
                let defaults =
                    PullRequestText { title: Some(subject), body, base: base.branch.clone().filter(|it| it != branch) };
                let token =
                    repos::remote_of(&self.config(), &session.spec, Some(&owner), url).and_then(|it| it.token.clone());
                let open = async {
                    let token = token.ok_or_else(|| Failure::new(Code::GitFailed, "Its remote has no `token`."))?;
                    Forge::find(url, &token).await?.open_or_update(branch, text, defaults).await
                };
                let explain = |cause: &str| format!("{branch} was pushed to {url}, but has no pull request. {cause}");
                pull_request = Some(open.await.map_err(|it| Failure { message: explain(&it.message), ..it })?);
            }
            pushed.push(PushedRepo {
                url: url.clone(),
                branch: branch.clone(),
                commit,
                committed: files,
                pull_request,
            });
        }
        Ok(pushed)
    }
}
