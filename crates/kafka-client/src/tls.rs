//! Builds the client's TLS configuration.

use std::sync::Arc;

use coldlog_common::error::{Error, Kind, Result};
use coldlog_core::auth::Tls;
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider},
};

use crate::settings::BrokerSettings;

/// Loads the certificate authorities in `ca_pem`. If it is `None`, this call blocks to read those of the system.
pub fn root_certificates(ca_pem: Option<&str>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_pem {
        Some(pem) => Tls::certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

/// Creates a TLS connector that presents the client certificate, if the settings have one.
pub(crate) fn connector(settings: &BrokerSettings) -> Result<TlsConnector> {
    let roots = root_certificates(settings.ca.as_deref())?;
    let config_error = |error| Error::new(Kind::Config, format!("[brokers]: {error}"));
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(config_error)?
        .with_root_certificates(roots);
    let config = match &settings.identity {
        Some((chain, key)) => builder
            .with_client_auth_cert(Tls::certificates(chain)?, Tls::private_key(key.text())?)
            .map_err(config_error)?,
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}
