//! The replicas, their leases, locks and notices in PostgreSQL.
//!
//! Each call is one statement on connections of its own, so none waits behind the store's reads and writes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use sqlx::postgres::{PgArguments, PgListener, PgPoolOptions, PgRow};
use sqlx::query::Query;
use sqlx::{PgPool, Postgres as Driver, Row, query};
use tokio::net::{UdpSocket, lookup_host};

use super::Postgres;
use super::retry::within;
use crate::id::SessionId;
use crate::store::sql::sql;
use crate::store::{Coordination, LeaseRecord, ReplicaRecord};

const TIME_LIMIT: Duration = Duration::from_secs(3);
const CONNECTIONS: u32 = 4;
const CHANNEL: &str = "moorage";

pub struct Coordinator {
    store: Postgres,
    pool: PgPool,
    /// A replica that is busy must not look dead.
    heartbeats: PgPool,
}

impl Coordinator {
    pub fn new(store: &Postgres) -> Self {
        Self { store: store.clone(), pool: pool(store, CONNECTIONS), heartbeats: pool(store, 1) }
    }

    async fn run(&self, statement: Query<'_, Driver, PgArguments>) -> Result<()> {
        fetch(&self.pool, statement).await.map(drop)
    }
}

fn pool(store: &Postgres, connections: u32) -> PgPool {
    let options = PgPoolOptions::new().max_connections(connections).max_lifetime(None).idle_timeout(None);
    options
        .test_before_acquire(false)
        .acquire_timeout(TIME_LIMIT)
        .connect_lazy_with((*store.pool.connect_options()).clone())
}

async fn fetch(pool: &PgPool, statement: Query<'_, Driver, PgArguments>) -> Result<Vec<PgRow>> {
    let mut connection = pool.acquire().await?;
    let rows = within(TIME_LIMIT, statement.fetch_all(&mut *connection)).await;
    if matches!(rows, Err(sqlx::Error::Io(_))) {
        // The pool would wait for its answer before it made another.
        drop(connection.detach());
    }
    Ok(rows?)
}

/// The first column of each row.
fn texts(rows: &[PgRow]) -> Result<Vec<String>> {
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

#[async_trait]
impl Coordination for Coordinator {
    async fn local_address(&self) -> Result<IpAddr> {
        let options = self.pool.connect_options();
        if options.get_socket().is_some() || options.get_host().starts_with('/') {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        let mut servers =
            Vec::from_iter(lookup_host((options.get_host().trim_matches(['[', ']']), options.get_port())).await?);
        servers.sort_by_key(|server| server.is_ipv6());
        let server = servers.first().context("the database's host has no address")?;
        let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // This chooses a route and sends nothing.
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(server).await?;
        Ok(socket.local_addr()?.ip())
    }

    async fn join(&self, replica: &ReplicaRecord, life: Duration) -> Result<()> {
        let ReplicaRecord { id, address, certificate, token } = replica;
        let insert = query(
            "INSERT INTO replicas (id, address, certificate, token, expires_at) VALUES ($1, $2, $3, $4, now() + $5)",
        );
        self.run(insert.bind(id).bind(address).bind(certificate).bind(token).bind(life)).await?;
        // The row's lock makes an expulsion wait for a write that has begun.
        let guard = sql!("SELECT 1 FROM replicas WHERE id = ? FOR KEY SHARE", id.as_str());
        *self.store.guard.lock() = Some(guard.into());
        Ok(())
    }

    async fn renew(&self, replica: &str, life: Duration) -> Result<bool> {
        let update = query("UPDATE replicas SET expires_at = now() + $2 WHERE id = $1 RETURNING id");
        Ok(!fetch(&self.heartbeats, update.bind(replica).bind(life)).await?.is_empty())
    }

    async fn replicas(&self) -> Result<Vec<ReplicaRecord>> {
        let rows =
            fetch(&self.pool, query("SELECT id, address, certificate, token FROM replicas ORDER BY seq")).await?;
        let read = |row: &PgRow| {
            let (id, address, certificate, token) = sqlx::FromRow::from_row(row)?;
            Ok(ReplicaRecord { id, address, certificate, token })
        };
        rows.iter().map(read).collect()
    }

    async fn remove(&self, replica: &str) -> Result<()> {
        self.run(query("DELETE FROM replicas WHERE id = $1").bind(replica)).await
    }

    async fn remove_expired(&self) -> Result<Vec<String>> {
        texts(&fetch(&self.pool, query("DELETE FROM replicas WHERE expires_at < now() RETURNING address")).await?)
    }

    async fn try_lock(&self, replica: &str, number: i64, name: &str, is_exclusive: bool) -> Result<bool> {
        let select = query("SELECT 1 WHERE try_lock($1, $2, $3, $4)").bind(replica).bind(number).bind(name);
        Ok(!fetch(&self.pool, select.bind(is_exclusive)).await?.is_empty())
    }

    async fn downgrade(&self, replica: &str, number: i64) -> Result<()> {
        let update = query("UPDATE locks SET is_exclusive = FALSE WHERE replica_id = $1 AND number = $2");
        self.run(update.bind(replica).bind(number)).await
    }

    async fn unlock(&self, replica: &str, number: i64) -> Result<()> {
        self.run(query("DELETE FROM locks WHERE replica_id = $1 AND number = $2").bind(replica).bind(number)).await
    }

    async fn unlock_others(&self, replica: &str, held: &[i64], below: i64) -> Result<()> {
        let delete = query("DELETE FROM locks WHERE replica_id = $1 AND number < $2 AND number <> ALL ($3)");
        self.run(delete.bind(replica).bind(below).bind(held)).await
    }

    async fn owner(&self, session: &SessionId) -> Result<Option<String>> {
        let select = query("SELECT replica_id FROM leases WHERE session_id = $1 AND replica_id IS NOT NULL");
        Ok(texts(&fetch(&self.pool, select.bind(session.to_string())).await?)?.pop())
    }

    async fn owners_site(&self, session: &SessionId) -> Result<Option<String>> {
        let select =
            query("SELECT site FROM leases WHERE session_id = $1 AND replica_id IS NOT NULL AND NOT is_inherited");
        Ok(texts(&fetch(&self.pool, select.bind(session.to_string())).await?)?.pop())
    }

    async fn take_lease(&self, session: &SessionId, replica: &str, site: &str) -> Result<Option<LeaseRecord>> {
        let upsert = query(
            "INSERT INTO leases (session_id, replica_id, site) VALUES ($1, $2, $3)
             ON CONFLICT (session_id) DO UPDATE
             SET replica_id = $2, fence = nextval('fences'), is_inherited = leases.is_inherited OR leases.replica_id IS NULL
             WHERE leases.replica_id IS NULL OR leases.replica_id = $2
             RETURNING fence, is_inherited, site",
        );
        let rows = fetch(&self.pool, upsert.bind(session.to_string()).bind(replica).bind(site)).await?;
        let taken = rows.first().map(sqlx::FromRow::from_row).transpose()?;
        Ok(taken.map(|(fence, is_inherited, site)| LeaseRecord { fence, is_inherited, site }))
    }

    async fn settle_lease(&self, session: &SessionId, fence: i64, site: &str) -> Result<()> {
        let update = query("UPDATE leases SET is_inherited = FALSE, site = $3 WHERE session_id = $1 AND fence = $2");
        self.run(update.bind(session.to_string()).bind(fence).bind(site)).await
    }

    async fn release_lease(&self, session: &SessionId, fence: i64) -> Result<()> {
        // One that was left behind when its replica was expelled is no longer that replica's to give back.
        let delete = query(
            "DELETE FROM leases WHERE session_id = $1 AND fence = $2 AND replica_id IS NOT NULL AND NOT is_inherited",
        );
        self.run(delete.bind(session.to_string()).bind(fence)).await
    }

    async fn sessions_to_adopt(&self, replica: &str) -> Result<Vec<SessionId>> {
        let select =
            query("SELECT session_id FROM leases WHERE replica_id IS NULL OR (replica_id = $1 AND is_inherited)");
        Ok(texts(&fetch(&self.pool, select.bind(replica)).await?)?
            .iter()
            .filter_map(|id| SessionId::parse(id))
            .collect())
    }

    async fn notify(&self, payloads: &[String]) -> Result<()> {
        self.run(query("SELECT pg_notify($1, payload) FROM unnest($2) AS payload").bind(CHANNEL).bind(payloads)).await
    }

    async fn listen(&self) -> Result<BoxStream<'static, String>> {
        let mut listener = PgListener::connect_with(&pool(&self.store, 1)).await?;
        listener.eager_reconnect(false);
        within(TIME_LIMIT, listener.listen(CHANNEL)).await?;
        let next = async |mut listener: PgListener| {
            let notification = listener.try_recv().await.ok()??;
            Some((notification.payload().to_owned(), listener))
        };
        Ok(futures::stream::unfold(listener, next).boxed())
    }
}
