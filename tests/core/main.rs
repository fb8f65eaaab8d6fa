//! The gateway's routes, routing, sessions and store, in this process and with a fake agent. These tests need no root and
//! no installed program, unless `MOORAGE_TEST_DATABASE=postgres` puts their store on PostgreSQL.
//! `tests/it` runs the real binary with real agents and sandboxes.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod agent_change;
mod agents_api;
mod capacity;
mod choices;
mod continuation;
mod deletion;
mod fake_agent;
mod fake_files;
mod finding;
mod forks;
mod gateway;
mod layout;
mod messages;
#[path = "../postgres/mod.rs"]
mod postgres;
mod property;
mod resending;
mod socket;
mod turns;
mod versions;
