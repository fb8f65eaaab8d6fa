//! Certificate authorities: the one that a sandbox trusts for the hosts of its secrets, and a replica's own.
//!
//! An authority is a name and a key. A sandbox's has the session's id in its name, so no other sandbox accepts its
//! certificates. Its key is kept in the data directory, so programs go on trusting a gateway that has restarted.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyUsagePurpose,
};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::config::Host;
use crate::id::SessionId;

pub struct Authority {
    issuer: Issuer<'static, Key>,
    /// Its own certificate.
    pub pem: String,
}

impl Authority {
    pub const KEY_FILE: &str = "authority.key";

    /// The content of a new key file.
    pub fn generate_key() -> anyhow::Result<Vec<u8>> {
        Key::generate()
    }

    pub fn open(data_dir: &Path, session: &SessionId) -> anyhow::Result<Self> {
        let path = data_dir.join(Self::KEY_FILE);
        let key = Key::parse(&crate::kept_file::read_or_create(data_dir, Self::KEY_FILE, Key::generate)?);
        let key = key.context("it is damaged; delete it, and stop the sessions that have secrets");
        let key = key.with_context(|| format!("cannot use {}", path.display()))?;
        Self::new(key, &format!("moorage {session}"))
    }

    /// One whose key is kept nowhere.
    pub fn temporary(name: &str) -> anyhow::Result<Self> {
        Self::new(Key::parse(&Key::generate()?)?, name)
    }

    fn new(key: Key, name: &str) -> anyhow::Result<Self> {
        let mut params = key.params(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pem = params.self_signed(&key)?.pem();
        Ok(Self { issuer: Issuer::new(params, key), pem })
    }

    /// The settings of a TLS server that has a new certificate for `host`, and speaks HTTP/1.1.
    pub fn server_config(&self, host: &Host) -> anyhow::Result<Arc<ServerConfig>> {
        let pkcs8 = Key::generate()?;
        let key = Key::parse(&pkcs8)?;
        let mut params = key.params("moorage proxy");
        params.subject_alt_names = vec![match host {
            Host::Name(name) => rcgen::SanType::DnsName(name.as_str().try_into()?),
            Host::Address(address) => rcgen::SanType::IpAddress(*address),
        }];
        // Python 3.13 refuses a certificate that lacks any of these.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let provider = CryptoProvider::get_default().context("no TLS provider is installed")?;
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(pkcs8).into())?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

/// A P-256 key. `rcgen`'s own key type would bring ten more packages into `Cargo.lock`.
struct Key(EcdsaKeyPair);

impl Key {
    /// Gives a new key in PKCS #8.
    fn generate() -> anyhow::Result<Vec<u8>> {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new());
        Ok(pkcs8.ok().context("the system gives no random numbers")?.as_ref().to_vec())
    }

    fn parse(pkcs8: &[u8]) -> anyhow::Result<Self> {
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8, &SystemRandom::new());
        pair.map(Self).map_err(anyhow::Error::msg)
    }

    /// The start of a certificate for this key. By `rcgen`'s default, it does not expire.
    fn params(&self, name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
        let digest = blake3::hash(self.0.public_key().as_ref());
        params.key_identifier_method = KeyIdMethod::PreSpecified(digest.as_bytes()[..20].to_vec());
        params
    }
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let signature = self.0.sign(&SystemRandom::new(), message).map_err(|_| rcgen::Error::RemoteKeyError)?;
        Ok(signature.as_ref().to_vec())
    }
}
