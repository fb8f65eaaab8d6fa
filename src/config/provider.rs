//! Model providers and their keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::Url;
use secrecy::SecretString;
use serde::Deserialize;

use super::Env;
use crate::catalog::Protocol;
use crate::failure::{Code, Failure};

/// Where an agent's model calls go.
#[derive(Clone, Debug)]
pub struct Provider {
    pub name: String,
    pub protocol: Protocol,
    /// Without a last slash. Only OpenAI's has the API's version in it, as its SDKs have it.
    pub base_url: String,
    pub api_key: Option<SecretString>,
    /// The variable that supplies the key when the file does not.
    pub key_variable: Option<&'static str>,
}

/// `[providers.X]`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Written {
    protocol: Option<Protocol>,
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
        let protocol = match (built_in, self.protocol) {
            (Some(built_in), Some(other)) if other != built_in.protocol => {
                return Err(format!("the provider `{name}` has its own protocol; give yours another name"));
            }
            (Some(built_in), _) => built_in.protocol,
            (None, Some(protocol)) => protocol,
            (None, None) => {
                return Err(format!(
                    "the provider `{name}` needs a `base_url` and a `protocol`: anthropic, openai or google"
                ));
            }
        };
        let base_url = match (self.base_url, built_in) {
            (Some(url), _) => base_url(&url, protocol)?,
            (None, Some(built_in)) => built_in.base_url.clone(),
            (None, None) => return Err(format!("the provider `{name}` needs a `base_url`")),
        };
        let api_key = match (self.api_key, built_in) {
            (Some(key), _) => secret(&key)?,
            (None, Some(built_in)) => built_in.api_key.clone(),
            // A local server takes any.
            (None, None) => Some("no-key-was-set".into()),
        };
        let key_variable = built_in.and_then(|built_in| built_in.key_variable);
        Ok(Provider { name: name.to_owned(), protocol, base_url, api_key, key_variable })
    }
}

pub(super) fn built_in(env: Env, listen: &str) -> Result<BTreeMap<String, Arc<Provider>>, String> {
    let known = [
        (Protocol::Anthropic, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
        (Protocol::Openai, "OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com"),
        (Protocol::Google, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"),
    ];
    let provider = |(protocol, key, url, usual): (Protocol, &'static str, &str, &str)| {
        let name = protocol.name();
        // A shell in which clients were pointed at this gateway has its admin key as OPENAI_API_KEY.
        let is_own = env(url).is_some_and(|url| leads_to(&url, listen));
        let env = |name: &str| env(name).filter(|_| !is_own);
        let given = env(url).filter(|url| !url.trim().is_empty());
        let provider = Provider {
            name: name.to_owned(),
            protocol,
            base_url: base_url(given.as_deref().unwrap_or(usual), protocol)
                .map_err(|cause| format!("{url}: {cause}"))?,
            api_key: secret(&env(key).unwrap_or_default()).map_err(|cause| format!("{key}: {cause}"))?,
            key_variable: Some(key),
        };
        Ok((name.to_owned(), Arc::new(provider)))
    };
    known.into_iter().map(provider).collect()
}

fn leads_to(url: &str, listen: &str) -> bool {
    let (Ok(url), Some((host, port))) = (http_url(url), listen.rsplit_once(':')) else { return false };
    let hosts = [host, "localhost", "127.0.0.1", "[::1]"];
    url.port_or_known_default() == port.parse().ok() && url.host_str().is_some_and(|it| hosts.contains(&it))
}

fn secret(key: &str) -> Result<Option<SecretString>, String> {
    match key.trim() {
        "" => Ok(None),
        key if key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Some(key.into())),
        _ => Err("the API key has a space or a character that is not ASCII in it".into()),
    }
}

fn base_url(text: &str, protocol: Protocol) -> Result<String, String> {
    let url = http_url(text)?;
    let base = url.as_str().trim_end_matches('/');
    Ok(match protocol {
        Protocol::Openai if url.path() == "/" => format!("{base}/v1"),
        Protocol::Openai => base.to_owned(),
        Protocol::Anthropic | Protocol::Google => {
            base.strip_suffix("/v1").or(base.strip_suffix("/v1beta")).unwrap_or(base).to_owned()
        }
    })
}

pub(super) fn http_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("{text:?} is not a URL that starts with http:// or https://"))
}
