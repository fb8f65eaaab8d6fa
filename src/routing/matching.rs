//! The rules by which a request's history can match a stored turn.

use std::ops::Range;

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Message, Part};

use super::history::{attachments, normalized, system_digest, visible_len};
use super::{Digest, Exchange, History, HistoryHash, Scope};
use crate::id::SessionId;

/// The most candidates that one lookup gives, newest first.
pub const MAX_CANDIDATES: usize = 32;

/// If the scope names no user or chat, a trimmed history that is shorter than this could be anybody's.
const MIN_TRIMMED_EXCHANGES: usize = 3;

/// The ways in which a history can match a turn, the closest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatchRule {
    /// The history is all that a session has said and heard.
    Whole,
    /// It is an earlier point of a session.
    Earlier,
    /// It ends where a session does, but is trimmed, lacks injected context, has only part of the last reply,
    /// or has that reply and its continuation as one.
    Loose,
    /// It is trimmed, and ends at an earlier point.
    EarlierTail,
}

impl MatchRule {
    pub const ALL: [Self; 4] = [Self::Whole, Self::Earlier, Self::Loose, Self::EarlierTail];

    /// Whether a candidate that its keys have found must still be compared by its [`MatchDetails`].
    pub fn is_loose(self) -> bool {
        matches!(self, Self::Loose | Self::EarlierTail)
    }
}

/// A stored turn that a lookup has found.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub session: SessionId,
    /// The session that its session was forked from.
    pub parent: Option<SessionId>,
    /// The same for a session and for all the forks that its owner has made of it.
    pub root: SessionId,
    pub turn: TurnId,
    pub hash: HistoryHash,
    pub is_busy: bool,
    /// Whether the session holds something that its history does not show, such as an upload or a failed turn.
    pub has_hidden_state: bool,
    pub files_changed: bool,
    /// Whether the client may have had only part of the reply.
    pub may_be_cut: bool,
    /// Needed for the loose rules only.
    pub details: Option<MatchDetails>,
}

/// What a loose comparison needs to know of a turn.
#[derive(Clone, Debug)]
pub struct MatchDetails {
    /// The exchanges up to and including the turn's own: all, or at least as many as the history has.
    pub exchanges: Vec<Exchange>,
    /// Needed only if its digest differs from that of the history's last input.
    pub input: Vec<Message>,
    /// Needed only if the reply may be cut.
    pub reply: String,
}

/// How the client's record of a turn differs from the stored one. From then on, the client's record counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ClientCorrection {
    pub exchange: Exchange,
    /// The [`visible_len`] of the part of the reply that the client has, if it lacks the rest.
    pub kept: Option<usize>,
}

/// A match between a history and a turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fit {
    pub correction: Option<ClientCorrection>,
}

/// A request's history, ready to be compared with stored turns.
#[derive(Debug)]
pub struct HistoryQuery<'a> {
    pub history: &'a History<'a>,
    pub(super) scope: Scope,
    pub(super) system: Digest,
    hash: HistoryHash,
    /// The chain after each exchange.
    chains: Vec<Digest>,
}

impl<'a> HistoryQuery<'a> {
    /// Returns `None` if there is no history.
    pub fn new(history: &'a History<'a>, scope: Scope, system: &str) -> Option<Self> {
        let hashes: Vec<HistoryHash> = history.hashes(HistoryHash::default()).collect();
        let chains = hashes.iter().map(HistoryHash::chain).collect();
        Some(Self { history, scope, system: system_digest(system), hash: *hashes.last()?, chains })
    }

    pub fn in_scope(&self, scope: Scope) -> Self {
        Self { scope, chains: self.chains.clone(), ..*self }
    }

    pub fn point(&self) -> Digest {
        self.scope.point(&self.hash)
    }

    /// The keys to look up for a rule.
    pub fn keys(&self, rule: MatchRule) -> Vec<Digest> {
        match rule {
            MatchRule::Whole | MatchRule::Earlier => vec![self.point()],
            MatchRule::Loose => self.scope.loose(&self.hash),
            MatchRule::EarlierTail => vec![self.scope.tail(&self.hash)],
        }
    }

    /// Whether the history ends exactly at this turn.
    pub fn ends_at(&self, turn: &HistoryHash) -> bool {
        turn.chain() == self.hash.chain()
    }

    /// Of the turns of a session that the client has named, the one that covers the longest start of the history.
    /// Returns its index, and the messages of the history that come after it.
    pub fn longest_prefix(&self, turns: impl Iterator<Item = HistoryHash>) -> (Option<usize>, Range<usize>) {
        let is_prefix = |turn: &HistoryHash| turn.depth > 0 && self.chains.get(turn.depth - 1) == Some(&turn.chain());
        match turns.enumerate().filter(|(_, turn)| is_prefix(turn)).max_by_key(|(_, turn)| turn.depth) {
            Some((index, turn)) => (Some(index), self.history.ends[turn.depth - 1]..self.history.len()),
            None => (None, 0..self.history.len()),
        }
    }

    /// A quick test that spares loading the details of most candidates that do not fit.
    pub fn may_fit_loosely(&self, candidate: &Candidate) -> bool {
        candidate.may_be_cut || candidate.hash.continues.is_some() || candidate.hash.last.reply == self.hash.last.reply
    }

    /// Whether the history is a loose form of the conversation up to `candidate`. With `is_named`, the request has said
    /// which session it means, so a history of any length will do.
    pub fn loose_fit(&self, candidate: &Candidate, is_named: bool) -> Option<Fit> {
        let stored = candidate.details.as_ref()?;
        let shown = &self.history.exchanges;
        let tail = stored.exchanges.get(stored.exchanges.len().checked_sub(shown.len())?..)?;
        let lacks_first_input = self.history.starts_with_reply();
        let is_trimmed = shown.len() < candidate.hash.depth || (lacks_first_input && shown[0].input != tail[0].input);
        let is_identified = is_named || self.scope.personal;
        if is_trimmed && shown.len() < MIN_TRIMMED_EXCHANGES && !is_identified {
            return None;
        }
        let same_input = |at: usize| shown[at].input == tail[at].input || (at == 0 && lacks_first_input);
        let same_reply = |at: usize| shown[at].reply == tail[at].reply;
        let last = shown.len() - 1;
        if !(0..last).all(|at| same_input(at) && same_reply(at)) {
            return None;
        }
        let (input, reply, calls) = self.history.last();
        let corrected = |kept| Fit { correction: Some(ClientCorrection { exchange: shown[last], kept }) };
        if same_input(last) && same_reply(last) {
            Some(Fit::default())
        } else if same_reply(last) {
            was_wrapped(input, &stored.input, is_identified || last > 0).then(|| corrected(None))
        } else if shown[last].input != tail[last].input {
            None
        } else {
            let own = candidate.hash.continues.map_or(Some(reply.clone()), |start| start.rest_of(&reply))?;
            if candidate.hash.continues.is_some() && tail[last].with_reply(&own, &calls) == tail[last] {
                return Some(corrected(None));
            }
            let part = normalized(&own);
            let is_cut = candidate.may_be_cut && calls.is_empty() && normalized(&stored.reply).starts_with(&part);
            is_cut.then(|| corrected(Some(visible_len(&part))))
        }
    }
}

/// Whether `sent` is `shown` with context put around it, as chat apps do with the newest message only.
/// A few words within a sentence could be a stranger's, so they count only if the match `has_other_evidence`.
fn was_wrapped(shown: &[Message], sent: &[Message], has_other_evidence: bool) -> bool {
    let sent_text = sent.iter().map(Message::text).collect::<Vec<_>>().join("\n");
    let sent_files: Vec<_> = sent.iter().flat_map(attachments).collect();
    let within = |message: &Message| {
        let text = message.text();
        let stands_apart = |(at, text): (usize, &str)| {
            let before = sent_text[..at].trim_end_matches(' ').chars().next_back();
            let after = sent_text[at + text.len()..].trim_start_matches([' ', '\r']).chars().next();
            let is_edge = |next: Option<char>, marks: &str| next.is_none_or(|next| marks.contains(next));
            has_other_evidence || text.len() >= 64 || (is_edge(before, "\n>:\"") && is_edge(after, "\n<\""))
        };
        let is_in_sent = |text: &str| sent_text.match_indices(text.trim()).take(64).any(stands_apart);
        // Open WebUI puts the context before each part.
        let has_each_part = || match message {
            Message::User { parts } if parts.len() <= 16 => parts.iter().filter_map(Part::as_text).all(is_in_sent),
            _ => false,
        };
        !text.trim().is_empty()
            && (is_in_sent(&text) || has_each_part())
            && attachments(message).all(|file| sent_files.contains(&file))
    };
    // The bound keeps the cost linear in the request.
    (1..=16).contains(&shown.len()) && sent_files.len() <= 64 && shown.iter().all(within)
}
