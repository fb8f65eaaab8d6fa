//! The settings that a running gateway cannot change.

use super::{Config, Sandbox};

impl Config {
    /// Takes those settings from the config that is running, and names each that this one had set otherwise.
    pub fn keep_fixed_settings(&mut self, running: &Self) -> Vec<&'static str> {
        // `default_image` has become a part of each profile.
        let Sandbox { backend, socket, base_image, data_volume, kubernetes, default_image: _ } = &mut self.sandbox;
        let changes = [
            ("listen", keep(&mut self.listen, &running.listen)),
            ("cors_origins", keep(&mut self.cors_origins, &running.cors_origins)),
            ("database", keep(&mut self.database, &running.database)),
            ("storage", keep(&mut self.storage, &running.storage)),
            ("replica", keep(&mut self.replica, &running.replica)),
            ("sandbox.backend", keep(backend, &running.sandbox.backend)),
            ("sandbox.socket", keep(socket, &running.sandbox.socket)),
            ("sandbox.base_image", keep(base_image, &running.sandbox.base_image)),
            ("sandbox.data_volume", keep(data_volume, &running.sandbox.data_volume)),
            ("sandbox.kubernetes", keep(kubernetes, &running.sandbox.kubernetes)),
        ];
        changes.into_iter().filter_map(|(name, has_changed)| has_changed.then_some(name)).collect()
    }
}

/// Returns whether the two differed.
fn keep<T: Clone + PartialEq>(new: &mut T, running: &T) -> bool {
    std::mem::replace(new, running.clone()) != *running
}
