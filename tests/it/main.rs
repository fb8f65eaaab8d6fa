//! These tests drive the real `moorage`, real agents and real engines; only the model is scripted.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod agents;
mod checkpoints;
mod console;
mod delegates;
mod environments;
mod fleet;
mod mcp;
mod openai;
mod operations;
mod providers;
mod real_model;
#[cfg(feature = "cluster")]
mod replicas;
mod repos;
mod runner;
mod sandbox;
mod sessions;
mod storage;
mod support;
