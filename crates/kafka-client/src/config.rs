//! Parses the `[brokers]` table of the configuration file.

use std::path::Path;

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::Result,
    host_port::HostPort,
    units,
};
use coldlog_core::auth::Tls;
use coldlog_store::parse_ca;
use serde::Deserialize;

use crate::{BrokerSettings, Login, Mechanism, Secret};

/// The `[brokers]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BrokerSection {
    bootstrap: Setting,
    tls: Setting,
    ca_file: Setting,
    certificate: Setting,
    private_key: Setting,
    mechanism: Setting,
    credentials_file: Setting,
}

/// Converts the `[brokers]` table, and reads the files that it names relative to `directory`.
pub fn brokers(table: &Section<BrokerSection>, directory: &Path) -> Result<BrokerSettings, Mistake> {
    let section = table.get_ref();
    let addresses =
        |text: &str| text.split(',').map(|address| address.trim().parse()).collect::<Result<Vec<HostPort>>>();
    let bootstrap = section.bootstrap.parse_list(addresses)?.unwrap_or_default().concat();
    let tls = section.tls.parse(units::boolean)?;
    let ca = section.ca_file.parse_file(directory, parse_ca)?;
    let chain = section.certificate.parse_file(directory, |pem| Tls::certificates(pem).map(|_| pem.to_owned()))?;
    let key = section.private_key.parse_file(directory, |pem| Tls::private_key(pem).map(|_| Secret::new(pem)))?;
    let mechanism = section.mechanism.parse(Mechanism::parse)?;
    let login = section.credentials_file.parse_file(directory, Login::parse)?;
    if chain.is_some() != key.is_some() {
        return Err(Mistake::at(table, "certificate and private_key must be set together"));
    }
    if mechanism.is_some() != login.is_some() {
        return Err(Mistake::at(table, "mechanism and credentials_file must be set together"));
    }
    let has_files = ca.is_some() || chain.is_some();
    if has_files && tls == Some(false) {
        return Err(Mistake::at(table, "ca_file and certificate have no effect while tls = false"));
    }
    Ok(BrokerSettings {
        bootstrap,
        tls: tls.unwrap_or(has_files),
        ca,
        identity: chain.zip(key),
        sasl: mechanism.zip(login),
    })
}
