//! Model providers and their keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::Url;
use secrecy::SecretString;
use serde::Deserialize;

use super::Env;
use crate::failure::{Code, Failure};

/// Where an agent's model calls go.
#[derive(Clone, Debug)]
pub struct Provider {
    pub name: String,
    /// Without the API's version or a last slash.
    pub base_url: String,
    pub api_key: Option<SecretString>,
    /// The variable that supplies the key when the file does not.
    pub key_variable: Option<&'static str>,
}

/// `[providers.X]`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Written {
    base_url: Option<String>,
    api_key: Option<String>,
}

impl Provider {
    /// The key, or how to supply one.
    pub fn key(&self) -> Result<&SecretString, Failure> {
        self.api_key.as_ref().ok_or_else(|| {
            let variable = self.key_variable.map(|name| format!("{name}, or ")).unwrap_or_default();
            let name = &self.name;
            let message = format!(
                "The gateway has no key for the provider `{name}`. Set {variable}api_key under [providers.{name}], and \
                 start it again. The model `shell` needs no key."
            );
            Failure::new(Code::ProviderAuth, message)
        })
    }
}

impl Written {
    pub(super) fn settle(self, name: &str, built_in: Option<&Arc<Provider>>) -> Result<Provider, String> {
        let base_url = match (self.base_url, built_in) {
            (Some(url), _) => base_url(&url)?,
            (None, Some(built_in)) => built_in.base_url.clone(),
            (None, None) => return Err(format!("the provider `{name}` needs a `base_url`")),
        };
        let api_key = match self.api_key {
            Some(key) => secret(&key)?,
            None => built_in.and_then(|built_in| built_in.api_key.clone()),
        };
        let key_variable = built_in.and_then(|built_in| built_in.key_variable);
        Ok(Provider { name: name.to_owned(), base_url, api_key, key_variable })
    }
}

pub(super) fn built_in(env: Env) -> Result<BTreeMap<String, Arc<Provider>>, String> {
    let known = [("anthropic", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com")];
    let provider = |(name, key, url, usual): (&str, &'static str, &str, &str)| {
        let given = env(url).filter(|url| !url.trim().is_empty());
        let provider = Provider {
            name: name.to_owned(),
            base_url: base_url(given.as_deref().unwrap_or(usual)).map_err(|cause| format!("{url}: {cause}"))?,
            api_key: secret(&env(key).unwrap_or_default()).map_err(|cause| format!("{key}: {cause}"))?,
            key_variable: Some(key),
        };
        Ok((name.to_owned(), Arc::new(provider)))
    };
    known.into_iter().map(provider).collect()
}

fn secret(key: &str) -> Result<Option<SecretString>, String> {
    match key.trim() {
        "" => Ok(None),
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(key.into())),
        _ => Err("the API key has a space or a character that is not ASCII in it".into()),
    }
}

fn base_url(text: &str) -> Result<String, String> {
    let url = http_url(text)?;
    let base = url.as_str().trim_end_matches('/');
    Ok(base.strip_suffix("/v1").unwrap_or(base).to_owned())
}

pub(super) fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("{text:?} is not a URL that starts with http:// or https://"))
}
