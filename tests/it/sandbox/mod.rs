//! Sandboxes, on bubblewrap, Podman and Docker.

#[allow(dead_code)]
pub mod engines;
