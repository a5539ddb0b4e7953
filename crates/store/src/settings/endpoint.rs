//! Validates the URL of an HTTP server, and the certificates to trust when connecting to it.

use coldlog_common::error::{Result, bail};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use url::Url;

/// Parses an `http://` or `https://` URL with no query or user. No error quotes the URL, because it may be a signed
/// one.
pub fn parse_endpoint(text: &str) -> Result<Url> {
    match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        Some(url) if url.query().is_none() && url.fragment().is_none() && !text.contains('@') => Ok(url),
        Some(_) => bail!(Config, "the URL must have no query or credentials; set credentials_file"),
        None => bail!(Config, "the URL must begin with http:// or https://"),
    }
}

/// Checks that `pem` has one or more valid certificates and no private key, and returns it. The S3 SDK would panic on
/// an invalid certificate.
pub fn parse_ca(pem: &str) -> Result<String> {
    let is_trust_anchor = |certificate: &CertificateDer| webpki::anchor_from_trusted_cert(certificate).is_ok();
    let is_valid = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .is_ok_and(|certificates| !certificates.is_empty() && certificates.iter().all(is_trust_anchor));
    if !is_valid || pem.contains("PRIVATE KEY") {
        bail!(Config, "the file must hold only certificates in PEM, each beginning with -----BEGIN CERTIFICATE-----");
    }
    Ok(pem.into())
}
