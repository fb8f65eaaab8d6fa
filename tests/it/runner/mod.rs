//! The runner and its agents, seen from the gateway's end of the link.

mod client_tools;
mod context;
mod failures;
mod input;
mod lifetime;
mod replies;
mod rig;
mod shell;
