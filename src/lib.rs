//! A gateway that lets any OpenAI client talk to real coding agents, each in its own sandbox.
//!
//! `docs/architecture.md` is the map. The modules are public for the binary and the tests; the product's interface is
//! its routes, commands and config keys.

pub mod access;
pub mod api;
pub mod app;
mod authority;
pub mod backup;
pub mod blob;
mod capacity;
mod checkouts;
pub mod checkpoint;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod console;
pub mod day;
pub mod egress;
pub mod files;
mod git;
mod heavy;
mod http_client;
pub mod id;
pub mod install;
mod kept_file;
mod keyed_lock;
pub mod mcp;
pub mod memory;
pub mod metadata;
pub mod metrics;
pub mod name;
pub mod printable;
mod profile_files;
pub mod repo;
pub mod routing;
pub mod sandbox;
pub mod saved_agents;
pub mod session;
pub mod spending;
pub mod storage;
pub mod store;
pub mod telemetry;
pub mod vaults;
pub mod webhook;
