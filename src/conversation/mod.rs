//! Which session a history belongs to. Pure: the store finds candidates by the digests made here.
//!
//! A history is a row of exchanges, each some input and the reply to it. Every stored turn has a [`Trace`], and its
//! [`Scope::point`] is indexed. The turns at which a session can go on also have [`Scope::tips`]. A request looks up a
//! fixed number of digests and takes a bounded number of candidates, however many sessions are stored.
//!
//! Digests are stored, so how they are made is part of the data format.

mod decide;
mod digest;
mod history;
mod scope;

pub use decide::{Amendment, Candidate, Decision, Likeness, MAX_CANDIDATES, Question, Row};
pub use digest::Digest;
pub use history::{Exchange, History, Trace, solid_len};
pub use scope::Scope;
