//! Choosing among the turns that a history matches.
//!
//! A history that matches several conversations, under whichever rules, is a tie: the request could come from the owner
//! of any of them. A tie never leads to a session that holds more than the history shows.

use moorage_protocol::id::TurnId;

use super::{Candidate, Fit, HistoryQuery, MAX_CANDIDATES, MatchRule};
use crate::id::SessionId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Start a new session, and give it the history.
    Start,
    Continue {
        session: SessionId,
        turn: TurnId,
        fit: Fit,
    },
    /// Fork the caller's own session at this turn.
    Fork(TurnId),
    /// Fork a session that may be a stranger's, provided that it still holds nothing but the history.
    ForkShared(TurnId),
}

/// The matches of one history, in the order of the rules.
#[derive(Default)]
pub struct Found {
    matches: Vec<Match>,
    /// Whether a lookup has given as many candidates as it may, so that there can be more matches than these.
    is_incomplete: bool,
    /// The roots of sessions that have had this history, but are deleted or have had it with another agent.
    pub other_roots: Vec<SessionId>,
}

struct Match {
    rule: MatchRule,
    candidate: Candidate,
    fit: Fit,
}

impl Found {
    fn contains(&self, candidate: &Candidate) -> bool {
        self.matches.iter().any(|found| found.candidate.turn == candidate.turn)
    }

    /// Whether a loose match with this candidate could change the decision. It cannot if its root has an exact one.
    pub fn may_need(&self, candidate: &Candidate) -> bool {
        let is_exact_for_root = |found: &Match| !found.rule.is_loose() && found.candidate.root == candidate.root;
        !self.contains(candidate) && !self.matches.iter().any(is_exact_for_root)
    }

    /// The roots of the sessions that match.
    pub fn roots(&self) -> impl Iterator<Item = &SessionId> {
        self.matches.iter().map(|found| &found.candidate.root)
    }

    /// Adds what one of a rule's keys has found. The rules must come in their order.
    pub fn add(&mut self, query: &HistoryQuery, rule: MatchRule, candidates: Vec<Candidate>) {
        // A loose key finds every chat that has opened with the same word. That casts no doubt on an exact match.
        let has_exact_match = self.matches.iter().any(|found| !found.rule.is_loose());
        self.is_incomplete |= candidates.len() >= MAX_CANDIDATES && !(rule.is_loose() && has_exact_match);
        for candidate in candidates {
            let fit = if rule.is_loose() { query.loose_fit(&candidate, false) } else { Some(Fit::default()) };
            if let Some(fit) = fit.filter(|_| !self.contains(&candidate)) {
                self.matches.push(Match { rule, candidate, fit });
            }
        }
    }

    pub fn decide(&self, query: &HistoryQuery) -> Decision {
        let Some(closest) = self.matches.first() else { return Decision::Start };
        let whole: Vec<&Match> = self.matches.iter().filter(|found| found.rule == MatchRule::Whole).collect();
        let is_unambiguous = if query.scope.personal {
            // All of these are one person's, so nothing can leak, and only the closest matches compete.
            let rivals: Vec<_> =
                self.matches.iter().filter(|it| it.rule == closest.rule).map(|it| &it.candidate).collect();
            let are_alike = !whole.is_empty()
                && rivals.iter().all(|it| !it.has_hidden_state && it.hash.system == rivals[0].hash.system);
            are_alike || (!self.is_incomplete && are_forks_of_one(&rivals))
        } else {
            let mut roots = self.roots().chain(&self.other_roots);
            !self.is_incomplete && roots.all(|root| *root == closest.candidate.root)
        };
        match closest.rule {
            _ if !is_unambiguous => break_tie(query, &whole),
            MatchRule::Whole => newest_free(&whole).unwrap_or(closest).resume(),
            MatchRule::Loose => closest.resume(),
            MatchRule::Earlier | MatchRule::EarlierTail => Decision::Fork(closest.candidate.turn.clone()),
        }
    }
}

fn are_forks_of_one(candidates: &[&Candidate]) -> bool {
    let origin = |start: &Candidate| {
        let mut oldest = start;
        while let Some(parent) = candidates.iter().find(|other| Some(&other.session) == oldest.parent.as_ref()) {
            oldest = parent;
        }
        oldest.parent.clone().unwrap_or_else(|| oldest.session.clone())
    };
    candidates.iter().all(|it| it.root == candidates[0].root || origin(it) == origin(candidates[0]))
}

/// Only a session that has had exactly this history and nothing else is safe to show to anybody. It is copied and not
/// taken, since its owner knows its id and may yet upload a file to it.
fn break_tie(query: &HistoryQuery, whole: &[&Match]) -> Decision {
    let is_plain = |found: &&Match| !found.candidate.has_hidden_state && found.candidate.hash.system == query.system;
    let plain: Vec<&Match> = whole.iter().copied().filter(is_plain).collect();
    match newest_free(&plain) {
        Some(found) if found.candidate.files_changed => Decision::ForkShared(found.candidate.turn.clone()),
        _ => Decision::Start,
    }
}

/// Of equal choices of one request the first counts, since that is the one that most clients keep.
fn newest_free<'a>(matches: &[&'a Match]) -> Option<&'a Match> {
    matches
        .iter()
        .copied()
        .filter(|found| !found.candidate.is_busy)
        .min_by_key(|found| found.candidate.hash.choice.unwrap_or(0))
}

impl Match {
    fn resume(&self) -> Decision {
        Decision::Continue { session: self.candidate.session.clone(), turn: self.candidate.turn.clone(), fit: self.fit }
    }
}
