//! Certificates for TLS and mutual TLS.

use super::environment::{NamedPath, variable};
use super::{Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use std::sync::Arc;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

#[derive(Clone, Debug, Default)]
pub struct Tls {
    ca_file: Option<NamedPath>,
    ca_folder: Option<NamedPath>,
    /// The client's certificate and key.
    identity: Option<(NamedPath, NamedPath)>,
    pub server_name: Option<String>,
    verify: bool,
}

impl Tls {
    /// `prefix` is `NOMAD` or `CONSUL`.
    pub fn of(prefix: &str, verify: bool) -> Result<Self> {
        let path = |name: &str| NamedPath::of(&format!("{prefix}_{name}"));
        let identity = match (path("CLIENT_CERT"), path("CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(Error::Setup(format!("set both {prefix}_CLIENT_CERT and {prefix}_CLIENT_KEY"))),
        };
        let server_name = variable(&format!("{prefix}_TLS_SERVER_NAME"));
        Ok(Self { ca_file: path("CACERT"), ca_folder: path("CAPATH"), identity, server_name, verify })
    }

    pub fn load(&self) -> Result<TlsConfig> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far smaller than AWS-LC")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let identity = self.identity.as_ref().map(|(chain, key)| identity(chain, key, &provider));
        Ok(TlsConfig::builder()
            .client_cert(identity.transpose()?)
            .root_certs(RootCerts::new_with_certs(&for_ureq(&self.roots()?)))
            .disable_verification(!self.verify)
            .unversioned_rustls_crypto_provider(provider)
            .build())
    }

    fn roots(&self) -> Result<Vec<CertificateDer<'static>>> {
        match (&self.ca_file, &self.ca_folder) {
            (Some(file), _) => certificates(file),
            (None, Some(folder)) => {
                let entries = folder.path.read_dir().map_err(|error| folder.wrong(error))?.flatten();
                let files = entries.map(|entry| entry.path()).filter(|path| path.is_file());
                let found: Vec<_> =
                    files.flat_map(|path| certificates(&folder.beside(&path))).flatten().collect();
                if found.is_empty() { Err(folder.wrong("holds no PEM certificate")) } else { Ok(found) }
            }
            (None, None) => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }
}

fn certificates(file: &NamedPath) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&file.read()?).collect::<std::result::Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(file.wrong("is no PEM certificate")),
    }
}

fn for_ureq(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect()
}

fn identity(chain: &NamedPath, key: &NamedPath, provider: &CryptoProvider) -> Result<ClientCert> {
    let (certificates, pem) = (certificates(chain)?, key.read()?);
    let (Ok(parsed), Ok(private)) = (PrivateKeyDer::from_pem_slice(&pem), PrivateKey::from_pem(&pem)) else {
        return Err(key.wrong("is no unencrypted PEM private key"));
    };
    let identity = ClientCert::new_with_certs(&for_ureq(&certificates), private);
    // ureq panics if the key does not fit the certificate, as may happen in the middle of a rotation.
    CertifiedKey::from_der(certificates, parsed, provider)
        .map_err(|error| key.wrong(format!("does not fit the certificate {:?}: {error}", chain.path)))?;
    Ok(identity)
}
