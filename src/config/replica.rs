//! `[replica]`

use std::net::SocketAddr;

use serde::Deserialize;

use super::Env;

/// How the other gateways of a PostgreSQL database reach this one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Replica {
    pub listen: Option<SocketAddr>,
    /// `HOST:PORT`, if the others must use another than the one that it listens on.
    pub address: Option<String>,
}

impl Replica {
    /// The variables win over the file, which replicas usually share.
    pub(super) fn settle(&mut self, env: Env) -> Result<(), String> {
        let variable = |name| env(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        if let Some(listen) = variable("MOORAGE_REPLICA_LISTEN") {
            let advice = "MOORAGE_REPLICA_LISTEN must be an IP address and a port, such as 0.0.0.0:8421";
            self.listen = Some(listen.parse().map_err(|_| advice)?);
        }
        self.address = variable("MOORAGE_REPLICA_ADDRESS").or(self.address.take());
        let Some(address) = &mut self.address else { return Ok(()) };
        *address = address.rsplit("://").next().unwrap_or_default().trim().trim_end_matches('/').to_ascii_lowercase();
        let parsed = address.parse::<axum::http::uri::Authority>().ok();
        if parsed.is_none_or(|parsed| parsed.host().is_empty() || parsed.port_u16().is_none()) || address.contains('@')
        {
            return Err("a replica's `address` must be a host and a port, such as 10.0.0.5:8421".to_owned());
        }
        if self.listen.is_none_or(|listen| listen.port() == 0) {
            return Err("a replica that has an `address` needs a `listen` with a port, such as 0.0.0.0:8421".to_owned());
        }
        Ok(())
    }
}
