//! Taking a request to its session. The rules are in [`crate::routing`]; this file looks up what they need.

use std::ops::Range;
use std::sync::Arc;

use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::id::TurnId;
use tokio::sync::oneshot;

use super::fork::ForkOrigin;
use super::machine::{Input, Start, Submission, SubmitError};
use super::request::AuthorizedRequest;
use super::retry::Recognition;
use super::task::UnstoredSession;
use super::turn_stream::Client;
use super::{Sessions, Target, TurnRequest, TurnStream, agent_change, continuation, errors, repos};
use crate::access::Caller;
use crate::heavy;
use crate::id::{ConversationId, SessionId};
use crate::name::Name;
use crate::routing::{
    Candidate, Decision, Found, History, HistoryQuery, MAX_CANDIDATES, MatchDetails, MatchRule, check_tool_results,
};
use crate::store::{Retention, SessionRecord, SessionSpec, Turn};

/// How often a request is routed again because its session has moved on or gone away meanwhile.
const MAX_ATTEMPTS: usize = 8;

type Routed = Result<TurnStream, SubmitError>;

impl Sessions {
    /// Accepts the turn that a client asks for, or joins the one that it has asked for before.
    pub async fn start_turn(&self, caller: &Caller, request: TurnRequest) -> Result<TurnStream, Failure> {
        self.start(self.authorize(caller, request)?).await
    }

    pub(super) fn authorize(&self, caller: &Caller, request: TurnRequest) -> Result<AuthorizedRequest, Failure> {
        let choice = self.config().resolve(&request.model)?;
        caller.check_profile(&choice.profile.name)?;
        let request = AuthorizedRequest::new(caller, choice, request);
        continuation::check(&request).map(|()| request)
    }

    pub(super) async fn start(&self, request: AuthorizedRequest) -> Result<TurnStream, Failure> {
        let (sessions, request) = (self.clone(), Arc::new(request));
        if request.turn.target == Target::Title && request.choice.profile.provider.is_some() {
            return Ok(self.answer_title(request));
        }
        self.run_to_end(async move { heavy::sized(request.size(), sessions.route(&request)).await }).await
    }

    async fn route(&self, request: &Arc<AuthorizedRequest>) -> Result<TurnStream, Failure> {
        if request.input().is_empty() {
            return Err(Failure::invalid("messages", "The last message must be the user's, or a tool's result."));
        }
        let _lock = match self.recognize(request).await? {
            Recognition::Retry(stream) => return Ok(*stream),
            Recognition::New(lock) => lock,
        };
        if self.services.closing.is_cancelled() {
            return Err(errors::shutting_down());
        }
        if request.choice.profile.provider.is_some() {
            request.choice.profile.check_key()?;
            self.services.keys.check_quota(&request.caller).await?;
        }
        let history = History::of(&request.turn.messages);
        if !history.is_empty() {
            check_tool_results(request.input(), &history.last().2)?;
        }
        for _ in 0..MAX_ATTEMPTS {
            let routed = match &request.turn.target {
                Target::ByHistory => self.route_by_history(request, &history).await,
                Target::Named(name) => self.route_by_name(request, &history, name).await,
                Target::After(turn) => self.route_after(request, turn).await,
                target @ (Target::OneShot | Target::Title) => {
                    let session = self.new_session(request, *target == Target::OneShot)?;
                    self.submit_to_new(request, SessionRecord { one_shot: true, ..session }).await
                }
            };
            match routed {
                Ok(stream) => return Ok(stream),
                Err(SubmitError::Failed(failure)) => return Err(failure),
                Err(SubmitError::Moved) => {}
            }
        }
        Err(Failure::new(Code::SessionBusy, "Other requests keep changing this conversation. Try again."))
    }

    async fn route_by_history(&self, request: &Arc<AuthorizedRequest>, history: &History<'_>) -> Routed {
        let query = HistoryQuery::new(history, request.scope, &request.turn.settings.system);
        let Some(query) = query.filter(|_| request.family().is_none_or(|family| !family.is_new)) else {
            return self.submit_unknown(request).await;
        };
        // Requests with the same history choose one after the other, so that each gets a session of its own.
        let _lock = self.cluster().lock(&query.point().lock_name()).await?;
        let (point, origin) = match self.decide_among_agents(request, &query).await? {
            Decision::Continue { session, turn, fit } => {
                let record = self.store().session(&session).await?.ok_or(SubmitError::Moved)?;
                if self.check_fits(request, &record).await.is_err() {
                    return self.submit_to_new(request, self.new_session(request, true)?).await;
                }
                match self.submit_or_fork(&session, request, Start::Tip(turn.clone(), fit.correction), 0..0).await {
                    // A chat app that compares agents sends each of them the same history at once.
                    Err(SubmitError::Failed(failure))
                        if failure.code == Code::SessionBusy
                            && fit.correction.is_none()
                            && self.runs_another_agent(request, &session).await? =>
                    {
                        (turn, ForkOrigin::Own)
                    }
                    submitted => return submitted,
                }
            }
            Decision::Start => return self.submit_unknown(request).await,
            Decision::Fork(turn) => (turn, ForkOrigin::Own),
            Decision::ForkShared(turn) => (turn, ForkOrigin::Shared),
        };
        let point = self.store().turn(&point).await?.ok_or(SubmitError::Moved)?;
        let parent = self.store().session(&point.session_id).await?.ok_or(SubmitError::Moved)?;
        let (fits, parent) = (self.check_fits(request, &parent).await.is_ok(), parent.spec);
        // A stranger's session may have a repository or an author that this request does not show.
        let is_shown =
            |own: SessionSpec| own.repos == parent.repos && own.author == parent.author && parent.workspace.is_none();
        if !fits || (origin == ForkOrigin::Shared && !is_shown(self.new_session(request, true)?.spec)) {
            return self.submit_to_new(request, self.new_session(request, true)?).await;
        }
        self.submit_to_fork(request, point, origin, Start::Latest, 0..0).await
    }

    /// Runs a request whose history no session has had.
    async fn submit_unknown(&self, request: &Arc<AuthorizedRequest>) -> Routed {
        match self.submit_compacted(request).await? {
            Some(stream) => Ok(stream),
            None => self.submit_to_new(request, self.new_session(request, true)?).await,
        }
    }

    async fn runs_another_agent(&self, request: &AuthorizedRequest, session: &SessionId) -> Result<bool, Failure> {
        let session = self.store().session(session).await?;
        Ok(session.is_some_and(|it| {
            matches!(agent_change::is_needed(&self.config(), &it, &request.choice.profile), Ok(true))
        }))
    }

    async fn has_repos_of(&self, request: &AuthorizedRequest, session: &SessionId) -> Result<bool, Failure> {
        Ok(request.turn.repo.is_none()
            || self.store().session(session).await?.is_some_and(|it| request.fits_repos(&it.spec)))
    }

    pub(super) async fn find_matches(
        &self,
        request: &AuthorizedRequest,
        query: &HistoryQuery<'_>,
    ) -> Result<Found, Failure> {
        let keys = MatchRule::ALL.into_iter().flat_map(|rule| query.keys(rule).into_iter().map(move |key| (rule, key)));
        let (mut lookups, deleted_roots) =
            tokio::try_join!(self.store().candidates(keys.collect()), self.store().deleted_roots(query.point()))?;
        // Choices may have the same text and other files, and then only their links tell them apart.
        if let Some(linked) = query.history.linked_turn()
            && lookups.iter().flat_map(|(_, candidates)| candidates).any(|it| it.turn == linked)
        {
            lookups.iter_mut().for_each(|(_, candidates)| candidates.retain(|it| it.turn == linked));
        }
        let mut found = Found::default();
        found.other_roots = deleted_roots;
        for (rule, mut candidates) in lookups {
            // A list that is full must stay so, since that tells that there may be more.
            if request.turn.repo.is_some() && candidates.len() < MAX_CANDIDATES {
                for candidate in std::mem::take(&mut candidates) {
                    if self.has_repos_of(request, &candidate.session).await? {
                        candidates.push(candidate);
                    }
                }
            }
            for candidate in candidates.iter_mut().filter(|it| rule.is_loose() && found.may_need(it)) {
                self.add_details(candidate, query).await?;
            }
            found.add(query, rule, candidates);
        }
        Ok(found)
    }

    async fn add_details(&self, candidate: &mut Candidate, query: &HistoryQuery<'_>) -> Result<(), Failure> {
        if !query.may_fit_loosely(candidate) {
            return Ok(());
        }
        if candidate.is_busy {
            // The client has text that is not stored yet. If the session has gone, so has the turn.
            let _ = self.call(&candidate.session, Input::Flush).await;
        }
        let shown = &query.history.exchanges;
        let is_same_input = shown.last().is_some_and(|last| last.input == candidate.hash.last.input);
        let (store, turn) = (self.store(), &candidate.turn);
        candidate.details = Some(MatchDetails {
            exchanges: store.exchanges(turn, shown.len()).await?,
            input: if is_same_input { Vec::new() } else { store.messages(turn).await? },
            reply: if candidate.may_be_cut { store.reply(&candidate.session, turn).await? } else { String::new() },
        });
        Ok(())
    }

    async fn route_by_name(&self, request: &Arc<AuthorizedRequest>, history: &History<'_>, name: &str) -> Routed {
        let session = if SessionId::parse(name).is_some() {
            self.find(&request.caller, name).await?
        } else {
            let name = Name::parse(name).map_err(|failure| failure.at("X-Session-Id"))?;
            match self.store().sessions_named(name.as_str(), Some(request.caller.id())).await?.pop() {
                Some(session) => session,
                None => {
                    let mut session = self.new_session(request, true)?;
                    if !request.runs_apart() {
                        session.set_name(name);
                    }
                    return self.submit_to_new(request, session).await;
                }
            }
        };
        self.check_fits(request, &session).await?;
        let (start, given) = match HistoryQuery::new(history, request.scope, "") {
            Some(query) => self.start_in(&session, &query).await?,
            None if request.turn.compacted.is_some() => (Start::Point(None), 0..0),
            None => (Start::Latest, 0..0),
        };
        self.submit_or_fork(&session.id, request, start, given).await
    }

    /// Where a history leads in a session that the client has named, and the messages that the session lacks.
    async fn start_in(
        &self,
        session: &SessionRecord,
        query: &HistoryQuery<'_>,
    ) -> Result<(Start, Range<usize>), Failure> {
        let mut tips = Vec::new();
        for id in [&session.status.head, &session.status.last].into_iter().flatten() {
            match self.store().turn(id).await? {
                Some(tip) if query.ends_at(&tip.hash) => return Ok((Start::Point(Some(Box::new(tip))), 0..0)),
                tip => tips.extend(tip),
            }
        }
        let mut turns = self.store().all_turns(&session.id).await?;
        let (index, lacking) = query.longest_prefix(turns.iter().map(|turn| turn.hash));
        // A conversation's items differ from its session only where its client has deleted one, which must be gone.
        let is_conversation = session.name.as_ref().is_some_and(|name| ConversationId::parse(name.as_str()).is_some());
        if !lacking.is_empty() && !is_conversation {
            for tip in tips.iter().rev() {
                let mut candidate = tip.as_candidate();
                self.add_details(&mut candidate, query).await?;
                if let Some(fit) = query.loose_fit(&candidate, true) {
                    return Ok((Start::Tip(candidate.turn, fit.correction), 0..0));
                }
            }
        }
        Ok((Start::Point(index.map(|index| Box::new(turns.swap_remove(index)))), lacking))
    }

    async fn route_after(&self, request: &Arc<AuthorizedRequest>, id: &TurnId) -> Routed {
        let found = self.find_previous(&request.caller, id).await;
        let (session, turn) = found.map_err(|failure| failure.at("previous_response_id"))?;
        self.check_fits(request, &session).await?;
        if turn.outcome.is_none() {
            return Err(Failure::new(Code::SessionBusy, "The previous response has not finished.").into());
        }
        // If the session is busy or has gone on, this request is another branch from the same response.
        if [&session.status.head, &session.status.last].into_iter().flatten().any(|tip| tip == id) {
            match self.submit_or_fork(&session.id, request, Start::Tip(id.clone(), None), request.history()).await {
                Err(SubmitError::Failed(failure)) if failure.code == Code::SessionBusy => {}
                submitted => return submitted,
            }
        }
        self.submit_to_fork(request, turn, ForkOrigin::Own, Start::Latest, request.history()).await
    }

    /// Whether the request may run in the session, with its present agent or with the one that the request names.
    pub(super) async fn check_fits(&self, request: &AuthorizedRequest, session: &SessionRecord) -> Result<(), Failure> {
        let changes_agent = agent_change::is_needed(&self.config(), session, &request.choice.profile)?;
        let profile = if changes_agent { &request.choice.profile.name } else { &session.profile };
        // The admin may use another key's session, which then goes on under that key.
        super::grants::check(&self.services.keys.holder(&session.key_id).await?, session, profile)?;
        if !request.fits_repos(&session.spec) {
            return Err(Failure::invalid(
                "metadata.repo",
                "This session was made without that repository and ref. Use a new one.",
            ));
        }
        Ok(())
    }

    /// Runs the request in a stored session or, if it is a further choice, in a fork of it.
    async fn submit_or_fork(
        &self,
        session: &SessionId,
        request: &Arc<AuthorizedRequest>,
        start: Start,
        given: Range<usize>,
    ) -> Routed {
        if !request.runs_apart() {
            return self.submit(session, request, start, given).await;
        }
        let parent = self.store().session(session).await?.ok_or(SubmitError::Moved)?;
        let point = self.fork_point(&parent, start).await?;
        let fork = self.plan_fork(&parent, parent.status.files_changed, point, ForkOrigin::Own)?;
        self.launch_fork(request, fork, Start::Latest, given).await
    }

    /// Runs the request in a stored session.
    pub(super) async fn submit(
        &self,
        session: &SessionId,
        request: &Arc<AuthorizedRequest>,
        start: Start,
        given: Range<usize>,
    ) -> Routed {
        self.submit_by(session, request, start, given, |input| self.send(session, input, None)).await
    }

    /// Runs the request in a new session, which is given the request's history.
    async fn submit_to_new(&self, request: &Arc<AuthorizedRequest>, mut record: SessionRecord) -> Routed {
        // This would be refused anyway, and must not cost a warm sandbox.
        if request.history().is_empty() {
            check_tool_results(request.input(), &[])?;
        }
        self.join_family(&mut record, request)?;
        let session = self.plan_session(record, &request.caller)?;
        let id = session.record.id.clone();
        let launch = |input| self.launch(session, request.caller.clone(), input);
        self.submit_by(&id, request, Start::Point(None), request.history(), launch).await
    }

    pub(super) async fn submit_to_fork(
        &self,
        request: &Arc<AuthorizedRequest>,
        point: Turn,
        origin: ForkOrigin,
        start: Start,
        given: Range<usize>,
    ) -> Routed {
        let parent = self.store().session(&point.session_id).await?.ok_or(SubmitError::Moved)?;
        let fork = self.plan_fork(&parent, point.files_changed, Some(point), origin)?;
        self.launch_fork(request, fork, start, given).await
    }

    async fn launch_fork(
        &self,
        request: &Arc<AuthorizedRequest>,
        mut fork: UnstoredSession,
        start: Start,
        given: Range<usize>,
    ) -> Routed {
        self.join_family(&mut fork.record, request)?;
        set_retention(&mut fork.record, request);
        let (id, owner) = (fork.record.id.clone(), self.services.keys.holder(&fork.record.key_id).await?);
        self.submit_by(&id, request, start, given, |input| self.launch(fork, owner, input)).await
    }

    async fn submit_by(
        &self,
        session: &SessionId,
        request: &Arc<AuthorizedRequest>,
        start: Start,
        given: Range<usize>,
        send: impl FnOnce(Input),
    ) -> Routed {
        let id = TurnId::random();
        // These come first, so that the turn never looks lost and none of its events can be missed.
        let client = Client::first(self, session, &id, request);
        let _log = self.logs.of(session);
        let (responder, answer) = oneshot::channel();
        send(Input::Submit(Box::new(Submission { id, request: request.clone(), start, given, responder })));
        let accepted = match self.answer(session, answer).await {
            Err(failure) if failure.code == Code::SessionNotFound => return Err(SubmitError::Moved),
            answer => answer??,
        };
        let reader = client.reader(accepted.input_end);
        Ok(TurnStream::new(client, accepted.created_at, reader))
    }

    fn new_session(&self, request: &AuthorizedRequest, own_tools: bool) -> Result<SessionRecord, Failure> {
        let (caller, profile) = (&request.caller, &request.choice.profile);
        let mut spec = SessionSpec { own_tools, author: request.turn.author.clone(), ..SessionSpec::default() };
        let named = request.turn.repo.iter().filter(|_| own_tools).cloned().collect();
        repos::choose(&self.config(), caller, profile, named, &mut spec)
            .map_err(|failure| failure.at("metadata.repo"))?;
        let mut session = SessionRecord::new(caller.id().clone(), &profile.name, spec);
        set_retention(&mut session, request);
        Ok(session)
    }
}

fn set_retention(session: &mut SessionRecord, request: &AuthorizedRequest) {
    if request.turn.is_unstored && session.status.retention == Retention::Usual {
        session.status.retention = Retention::Short;
    }
}
