//! Several gateways on one real PostgreSQL database and one real bucket.

mod failover;
mod faults;
mod forwarding;
mod keys;
mod limits;
mod relay;
pub mod rig;
mod upkeep;
