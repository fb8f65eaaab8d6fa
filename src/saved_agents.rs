//! The agents that a key has saved. A definition is JSON that only its front reads. It is encrypted at rest, since it
//! can have the variables and setup commands of an environment.

use moorage_protocol::failure::{Code, Failure};
use secrecy::ExposeSecret;
use serde_json::Value;

use crate::access::Caller;
use crate::cluster::Cluster;
use crate::id::{AgentId, KeyId};
use crate::store::{AgentRecord, Store, now};
use crate::vaults::Cipher;

const MAX_AGENTS_PER_KEY: usize = 1000;
const MAX_DEFINITION_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct SavedAgents {
    store: Store,
    cipher: Cipher,
    cluster: Cluster,
}

pub struct SavedAgent {
    pub id: AgentId,
    key_id: KeyId,
    pub definition: Value,
    pub created_at: i64,
    pub updated_at: i64,
}

impl SavedAgents {
    pub fn new(store: Store, cluster: Cluster, cipher: Cipher) -> Self {
        Self { store, cipher, cluster }
    }

    pub async fn create(&self, caller: &Caller, definition: Value) -> Result<SavedAgent, Failure> {
        let _lock = self.cluster.lock(&format!("agents {}", caller.id())).await?;
        if self.ids(caller).await?.len() >= MAX_AGENTS_PER_KEY {
            let message = format!("A key may have {MAX_AGENTS_PER_KEY} saved agents. Delete one first.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        let (id, key_id, now) = (AgentId::random(), caller.id().clone(), now());
        let agent = SavedAgent { id, key_id, definition, created_at: now, updated_at: now };
        self.store.create_agent(&self.record(&agent)?).await.map(|()| agent)
    }

    /// Those of the caller's own key, oldest first.
    pub async fn ids(&self, caller: &Caller) -> Result<Vec<AgentId>, Failure> {
        self.store.agent_ids(caller.id()).await
    }

    /// As with vaults, another key's agent does not exist, not even for the admin.
    async fn owned(&self, caller: &Caller, id: &str) -> Result<AgentRecord, Failure> {
        let missing = || Failure::new(Code::NotFound, format!("This key has no saved agent `{id:.100}`."));
        let found = self.store.agent(&AgentId::parse(id).ok_or_else(missing)?).await?;
        found.filter(|agent| agent.key_id == *caller.id()).ok_or_else(missing)
    }

    pub async fn find(&self, caller: &Caller, id: &str) -> Result<SavedAgent, Failure> {
        let AgentRecord { id, key_id, definition, created_at, updated_at } = self.owned(caller, id).await?;
        let json = self.cipher.decrypt(id.as_str(), &definition)?;
        let definition =
            serde_json::from_str(json.expose_secret()).map_err(|_| Failure::internal("a saved agent is damaged"))?;
        Ok(SavedAgent { id, key_id, definition, created_at, updated_at })
    }

    pub async fn update(&self, agent: SavedAgent) -> Result<SavedAgent, Failure> {
        let agent = SavedAgent { updated_at: now(), ..agent };
        self.store.update_agent(&self.record(&agent)?).await.map(|()| agent)
    }

    /// This works even if the definition can no longer be decrypted.
    pub async fn delete(&self, caller: &Caller, id: &str) -> Result<(), Failure> {
        self.store.delete_agent(&self.owned(caller, id).await?.id).await
    }

    fn record(&self, agent: &SavedAgent) -> Result<AgentRecord, Failure> {
        let json = agent.definition.to_string();
        if json.len() > MAX_DEFINITION_BYTES {
            let message = "A saved agent may have 1 MiB. Give its environment large files by their `file_id`.";
            return Err(Failure::new(Code::RequestTooLarge, message));
        }
        Ok(AgentRecord {
            id: agent.id.clone(),
            key_id: agent.key_id.clone(),
            definition: self.cipher.encrypt(agent.id.as_str(), &json)?,
            created_at: agent.created_at,
            updated_at: agent.updated_at,
        })
    }
}
