//! The only ways out of a sandbox.

mod anthropic;
mod billed_model;
mod capped;
mod completion;
mod fetch;
mod git;
mod google;
mod grant;
mod meter;
mod model;
mod model_choice;
mod network;
mod openai;
mod provider;
mod rules;
mod secrets;
mod token_count;

pub use completion::{Api, Completion, ModelCall};
pub use fetch::fetch;
pub use git::{GitGrant, GitProxy, GrantedRepo};
pub use grant::Grant;
pub use model::ModelProxy;
pub use network::{NetworkProxy, Recorder, Resolver, SecretSource, public_addresses, system_resolver};
pub use provider::ProviderClients;
