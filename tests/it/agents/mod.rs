//! One suite that every agent must pass.

mod foreign;
mod front;
mod providers;
mod subject;
mod suite;
