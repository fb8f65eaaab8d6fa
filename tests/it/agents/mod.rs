//! One suite that every agent must pass.
