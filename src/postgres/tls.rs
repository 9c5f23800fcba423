//! TLS with libpq's meaning for each `sslmode`.

use std::{fmt::Display, path::Path, sync::Arc};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject,
};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::{Decode, oid::db::rfc5912};

use super::settings::{Settings, SslMode};
use crate::error::{Code, Error, Result};

fn unusable(file: &Path, why: impl Display) -> Error {
    Error::failed(Code::BadTlsFile, format!("{} cannot be used for TLS", file.display()))
        .detail(why.to_string())
        .hint("sslrootcert, sslcert, sslkey and sslcrl must name readable, unencrypted PEM files")
}

fn read_all<T: PemObject>(file: &Path) -> Result<Vec<T>> {
    crate::files::read_pem(file).map_err(|why| unusable(file, why))
}

/// The certificate's hash as SCRAM channel binding defines it: by the digest of its signature, at least SHA-256.
pub fn end_point_hash(cert: &[u8]) -> Option<Vec<u8>> {
    Some(match x509_cert::Certificate::from_der(cert).ok()?.signature_algorithm.oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION | rfc5912::SHA_256_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_256 => {
            Sha256::digest(cert).to_vec()
        }
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => Sha384::digest(cert).to_vec(),
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => Sha512::digest(cert).to_vec(),
        _ => return None,
    })
}

pub fn crypto_provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the post-quantum provider needs more than a C compiler to build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn config(settings: &Settings) -> Result<ClientConfig> {
    let provider = crypto_provider();
    let verifier = Verifier::new(settings, provider.clone())?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match &settings.client_cert {
        Some((cert, key)) if settings.ssl_mode != SslMode::Disable => {
            let private = read_all::<PrivateKeyDer>(key)?.remove(0);
            builder.with_client_auth_cert(read_all(cert)?, private).map_err(|why| unusable(cert, why))?
        }
        _ => builder.with_no_client_auth(),
    })
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    /// Absent when the mode asks only for encryption.
    chain: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    check_name: bool,
}

impl Verifier {
    fn new(settings: &Settings, provider: Arc<CryptoProvider>) -> Result<Self> {
        let check_name = settings.ssl_mode == SslMode::VerifyFull;
        let file = match (&settings.root_cert, settings.ssl_mode) {
            (None, SslMode::VerifyCa | SslMode::VerifyFull) => {
                return Err(Error::failed(Code::BadTlsFile, "there is no root certificate to verify the server with")
                    .hint("name one with sslrootcert=FILE, or use the system's with sslrootcert=system"));
            }
            (None, _) | (_, SslMode::Disable) => return Ok(Self { provider, chain: None, roots: vec![], check_name }),
            (Some(file), _) => file,
        };
        let roots =
            if file == Path::new("system") { rustls_native_certs::load_native_certs().certs } else { read_all(file)? };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let revoked: Option<Vec<CertificateRevocationListDer>> =
            settings.revocations.as_deref().map(read_all).transpose()?;
        let chain = WebPkiServerVerifier::builder_with_provider(Arc::new(store), provider.clone())
            .with_crls(revoked.unwrap_or_default())
            .build()
            .map_err(|why| unusable(file, why))?;
        Ok(Self { provider, chain: Some(chain), roots, check_name })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        cert: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext, Other};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(cert, intermediates, name, ocsp, now) {
            // The name is checked last, so the chain was good.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.check_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            // A self-signed certificate that is its own root is common for PostgreSQL, and the web's rules reject it.
            Err(rustls::Error::InvalidCertificate(Other(_))) if self.roots.contains(cert) => {
                if self.check_name {
                    rustls::client::verify_server_name(&rustls::server::ParsedCertificate::try_from(cert)?, name)?;
                }
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
