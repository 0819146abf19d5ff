//! Writes a list of certificate authorities in the formats that programs read.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::authority::Authority;

/// The password of every JDK's own trust store. It protects nothing.
const JAVA_PASSWORD: &str = "changeit";

/// The authorities that a sandbox trusts.
pub struct TrustStore(Vec<CertificateDer<'static>>);

impl TrustStore {
    /// Has `authority`, and those in the PEM text `bundle` or else the host's. A service with an
    /// `address` shows the app its real certificate, so these must stay trusted.
    pub fn new(authority: &Authority, bundle: Option<&[u8]>) -> TrustStore {
        let mut all = match bundle {
            Some(text) => CertificateDer::pem_slice_iter(text).flatten().collect(),
            None => rustls_native_certs::load_native_certs().certs,
        };
        all.push(authority.certificate.clone());
        TrustStore(all)
    }

    pub fn to_pem(&self) -> Vec<u8> {
        let mut text = Vec::new();
        for certificate in &self.0 {
            text.extend(b"-----BEGIN CERTIFICATE-----\n");
            for line in certificate.chunks(48) {
                text.extend(STANDARD.encode(line).bytes().chain([b'\n']));
            }
            text.extend(b"-----END CERTIFICATE-----\n");
        }
        text
    }

    /// Encodes a Java KeyStore (JKS, version 2), which every JDK reads.
    pub fn to_jks(&self) -> Vec<u8> {
        const MAGIC: u32 = 0xfeed_feed;
        const TRUSTED_CERTIFICATE: u32 = 2;
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let mut store = [MAGIC, 2, self.0.len() as u32].map(u32::to_be_bytes).concat();
        for (alias, certificate) in self.0.iter().enumerate() {
            let created = 0u64;
            store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
            store.extend(text(&alias.to_string()));
            store.extend(created.to_be_bytes());
            store.extend(text("X.509"));
            store.extend((certificate.len() as u32).to_be_bytes());
            store.extend(certificate.iter());
        }
        // The format prescribes this phrase in its checksum.
        let password: Vec<u8> = JAVA_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let checksum = digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[&password, &b"Mighty Aphrodite"[..], &store].concat(),
        );
        store.extend(checksum.as_ref());
        store
    }
}
