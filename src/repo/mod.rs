//! A session's repositories: bringing them into its workspace, setting them up, and pushing its branch.
//!
//! Git and the setup commands run in the sandbox, and reach servers through [`crate::egress`]. The host never runs git
//! on files that an agent could have written.

mod forge;
mod git;

pub use forge::{Forge, PullRequest, PullRequestText};
pub use git::{Base, Git};
