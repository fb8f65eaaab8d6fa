//! A key's environment templates. Their variables and commands are confidential, so they are encrypted too.

use moorage_protocol::failure::{Code, Failure};
use secrecy::ExposeSecret;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Vaults, not_found};
use crate::id::{EnvironmentTemplateId, KeyId};
use crate::store::{EnvironmentTemplateRecord, now};

const MAX_PER_KEY: usize = 1000;
const MAX_BYTES: usize = 256 << 10;

/// `T` is the definition, in the form of the front that has stored it.
pub struct EnvironmentTemplate<T> {
    pub id: EnvironmentTemplateId,
    pub definition: T,
    pub created_at: i64,
    pub updated_at: i64,
}

impl Vaults {
    pub async fn create_template<T: Serialize>(
        &self,
        key: &KeyId,
        definition: T,
    ) -> Result<EnvironmentTemplate<T>, Failure> {
        let _lock = self.lock(key).await?;
        if self.template_ids(key).await?.len() >= MAX_PER_KEY {
            let message = format!("A key may have {MAX_PER_KEY} environment templates. Delete one first.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        let (id, created_at) = (EnvironmentTemplateId::random(), now());
        self.put_template(key, EnvironmentTemplate { id, definition, created_at, updated_at: created_at }).await
    }

    /// Oldest first.
    pub async fn template_ids(&self, key: &KeyId) -> Result<Vec<EnvironmentTemplateId>, Failure> {
        self.store.environment_template_ids(key).await
    }

    pub async fn template<T: DeserializeOwned>(
        &self,
        key: &KeyId,
        id: &str,
    ) -> Result<EnvironmentTemplate<T>, Failure> {
        let EnvironmentTemplateRecord { id, definition, created_at, updated_at } =
            self.template_record(key, id).await?;
        let json = self.cipher.decrypt(id.as_str(), &definition)?;
        // The parser's message could quote a value.
        let definition = serde_json::from_str(json.expose_secret());
        let definition = definition.map_err(|_| Failure::internal(format_args!("the stored {id} is damaged")))?;
        Ok(EnvironmentTemplate { id, definition, created_at, updated_at })
    }

    pub async fn update_template<T: Serialize + DeserializeOwned>(
        &self,
        key: &KeyId,
        id: &str,
        change: impl FnOnce(T) -> Result<T, Failure>,
    ) -> Result<EnvironmentTemplate<T>, Failure> {
        let _lock = self.lock(key).await?;
        let old = self.template(key, id).await?;
        self.put_template(key, EnvironmentTemplate { definition: change(old.definition)?, updated_at: now(), ..old })
            .await
    }

    pub async fn delete_template(&self, key: &KeyId, id: &str) -> Result<EnvironmentTemplateId, Failure> {
        let _lock = self.lock(key).await?;
        let id = self.template_record(key, id).await?.id;
        self.store.delete_environment_template(&id).await.map(|()| id)
    }

    async fn template_record(&self, key: &KeyId, id: &str) -> Result<EnvironmentTemplateRecord, Failure> {
        self.store.environment_template(key, id).await?.ok_or_else(|| not_found("environment template", id))
    }

    async fn put_template<T: Serialize>(
        &self,
        key: &KeyId,
        template: EnvironmentTemplate<T>,
    ) -> Result<EnvironmentTemplate<T>, Failure> {
        let json = serde_json::to_string(&template.definition).map_err(Failure::internal)?;
        if json.len() > MAX_BYTES {
            let message =
                "A template may have 256 KiB of JSON. Upload large files to /v1/files, and name them by `file_id`.";
            return Err(Failure::new(Code::RequestTooLarge, message));
        }
        let record = EnvironmentTemplateRecord {
            id: template.id.clone(),
            definition: self.cipher.encrypt(template.id.as_str(), &json)?,
            created_at: template.created_at,
            updated_at: template.updated_at,
        };
        self.store.put_environment_template(key, &record).await.map(|()| template)
    }
}
