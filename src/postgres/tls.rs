//! TLS with libpq's meaning for each `sslmode`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt::Display, path::Path, sync::Arc};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime,
    pem::PemObject,
};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::{Decode, Encode, oid::db::rfc5912};

use super::security::{Security, SslMode, TlsVersion};
use crate::error::{Code, Error, Result};

fn unusable(file: &Path, why: impl Display) -> Error {
    Error::failed(Code::BadTlsFile, format!("{} cannot be used for TLS", file.display()))
        .detail(why.to_string())
        .hint("sslrootcert, sslcert, sslkey and sslcrl must name readable PEM files; an encrypted key must be PKCS #8, with sslpassword")
}

fn read_all<T: PemObject>(file: &Path) -> Result<Vec<T>> {
    crate::files::read_pem(file).map_err(|why| unusable(file, why))
}

/// The certificate's hash as SCRAM channel binding defines it: by the digest of its signature, at least SHA-256.
pub fn end_point_hash(cert: &[u8]) -> Option<Vec<u8>> {
    Some(match x509_cert::Certificate::from_der(cert).ok()?.signature_algorithm().oid {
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

/// For one connection.
pub struct Client {
    pub config: ClientConfig,
    pub certificate: Arc<ClientCertificate>,
}

impl Client {
    pub fn new(security: &Security) -> Result<Self> {
        let provider = crypto_provider();
        let verifier = Verifier::new(security, provider.clone())?;
        let certificate = Arc::new(ClientCertificate::read(security, &provider)?);
        let known = [(TlsVersion::V1_2, &rustls::version::TLS12), (TlsVersion::V1_3, &rustls::version::TLS13)];
        let versions = known.into_iter().filter(|(version, _)| security.versions.contains(version));
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions.map(|(_, version)| version).collect::<Vec<_>>())
            .expect("the settings allow one of them")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(certificate.clone());
        config.enable_sni = security.sends_name;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { config, certificate })
    }
}

#[derive(Debug, Default)]
pub struct ClientCertificate {
    key: Option<Arc<CertifiedKey>>,
    was_asked_for: AtomicBool,
}

fn read_key(file: &Path, password: Option<&str>) -> Result<PrivateKeyDer<'static>> {
    let text = crate::files::read_text(file).map_err(|why| unusable(file, why))?;
    let (Some(start), Some(password)) = (text.find("-----BEGIN ENCRYPTED PRIVATE KEY"), password) else {
        return Ok(read_all(file)?.remove(0));
    };
    let (_, encrypted) =
        pkcs8::SecretDocument::from_pem(text[start..].trim_end()).map_err(|why| unusable(file, why))?;
    let plain = pkcs8::EncryptedPrivateKeyInfoRef::try_from(encrypted.as_bytes()).and_then(|key| key.decrypt(password));
    let plain = plain.map_err(|_| unusable(file, "sslpassword does not open it"))?;
    Ok(PrivatePkcs8KeyDer::from(plain.as_bytes().to_vec()).into())
}

impl ClientCertificate {
    fn read(security: &Security, provider: &CryptoProvider) -> Result<Self> {
        let Some((cert, key)) = &security.client_cert else { return Ok(Self::default()) };
        let private = provider.key_provider.load_private_key(read_key(key, security.key_password.as_deref())?);
        let pair = CertifiedKey::new(read_all(cert)?, private.map_err(|why| unusable(key, why))?);
        // Any other failure is over a certificate of version 1, which the server takes.
        if let Err(why @ rustls::Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch)) = pair.keys_match() {
            return Err(unusable(cert, why));
        }
        Ok(Self { key: Some(Arc::new(pair)), ..Self::default() })
    }

    pub fn was_shown(&self) -> bool {
        self.key.is_some() && self.was_asked_for.load(Relaxed)
    }
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Relaxed);
        self.key.clone()
    }

    fn has_certs(&self) -> bool {
        self.key.is_some()
    }
}

/// Those of `sslcrl`, and of the files in `sslcrldir` that are named as `openssl rehash` does it.
fn revocation_lists(security: &Security) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let mut files: Vec<_> = security.revocations.iter().cloned().collect();
    if let Some(dir) = &security.revocation_dir {
        for entry in fs_err::read_dir(dir).map_err(|why| unusable(dir, why))? {
            let path = entry?.path();
            let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                files.push(path);
            }
        }
        if files.is_empty() {
            return Err(unusable(dir, "it has no revocation list; run `openssl rehash` on it"));
        }
    }
    Ok(files.iter().map(|file| read_all(file)).collect::<Result<Vec<_>>>()?.concat())
}

/// The web's rules take only version 3, and PostgreSQL's manual makes certificates of version 1.
fn of_any_version(cert: &CertificateDer<'_>) -> Result<x509_cert::TbsCertificate, rustls::Error> {
    Ok(x509_cert::Certificate::from_der(cert).map_err(|_| CertificateError::BadEncoding)?.tbs_certificate().clone())
}

#[derive(Debug)]
struct Verifier {
    provider: Arc<CryptoProvider>,
    /// Absent when the mode asks only for encryption.
    chain: Option<Arc<WebPkiServerVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    check_name: bool,
    check_revocation: bool,
}

impl Verifier {
    fn new(settings: &Security, provider: Arc<CryptoProvider>) -> Result<Self> {
        let check_name = settings.ssl_mode == SslMode::VerifyFull;
        let file = match (&settings.root_cert, settings.ssl_mode) {
            (None, SslMode::VerifyCa | SslMode::VerifyFull) => {
                return Err(Error::failed(Code::BadTlsFile, "there is no root certificate to verify the server with")
                    .hint("name one with sslrootcert=FILE, or use the system's with sslrootcert=system"));
            }
            (None, _) => return Ok(Self { provider, chain: None, roots: vec![], check_name, check_revocation: false }),
            (Some(file), _) => file,
        };
        let roots =
            if file == Path::new("system") { rustls_native_certs::load_native_certs().certs } else { read_all(file)? };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let revoked = revocation_lists(settings)?;
        let check_revocation = !revoked.is_empty();
        let chain = WebPkiServerVerifier::builder_with_provider(Arc::new(store), provider.clone())
            .with_crls(revoked)
            .enforce_revocation_expiration()
            .build()
            .map_err(|why| unusable(file, why))?;
        Ok(Self { provider, chain: Some(chain), roots, check_name, check_revocation })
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
            Err(rustls::Error::InvalidCertificate(Other(_))) if self.roots.contains(cert) && !self.check_revocation => {
                let validity = *of_any_version(cert)?.validity();
                let [from, until] =
                    [validity.not_before, validity.not_after].map(|time| time.to_unix_duration().as_secs());
                if !(from..=until).contains(&now.as_secs()) {
                    return Err(CertificateError::Expired.into());
                }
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
        let key = of_any_version(cert)?.subject_public_key_info().clone();
        let kind = key.algorithm.to_der().map_err(|_| CertificateError::BadEncoding)?;
        let schemes = self.provider.signature_verification_algorithms.mapping.iter();
        let mut algorithms = schemes.filter(|(scheme, _)| *scheme == signature.scheme).flat_map(|(_, all)| *all);
        let algorithm = algorithms.find(|algorithm| kind.get(2..) == Some(&algorithm.public_key_alg_id()));
        let verified = algorithm.and_then(|own| {
            own.verify_signature(key.subject_public_key.raw_bytes(), message, signature.signature()).ok()
        });
        verified.map(|()| HandshakeSignatureValid::assertion()).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key =
            of_any_version(cert)?.subject_public_key_info().to_der().map_err(|_| CertificateError::BadEncoding)?;
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
