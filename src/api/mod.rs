//! The HTTP API.

pub mod openai;
