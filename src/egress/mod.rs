//! The only ways out of a sandbox.

mod anthropic;
mod google;
mod meter;
mod model;
mod network;
mod openai;
mod rules;

pub use model::ModelProxy;
pub use network::{NetworkProxy, Recorder, Resolver, system_resolver};

/// The client for calls to providers. It follows no redirect, which would carry the key elsewhere.
pub fn client() -> anyhow::Result<reqwest::Client> {
    let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    Ok(builder.connect_timeout(std::time::Duration::from_secs(15)).build()?)
}
