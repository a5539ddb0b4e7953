//! Checks the mirror's catalog, warehouse, registry, brokers and sources, if the configuration or a flag names them.

use std::path::Path;

use clap::Args;
use coldlog_common::{
    error::{Error, Kind, Result},
    host_port::HostPort,
    runtime::blocking,
};
use coldlog_mirror::{
    diagnosis,
    diagnosis::{Check, Outcome, System},
};
use coldlog_store::parse_endpoint;
use url::Url;

use super::{Finding, remedy};
use crate::{cli::mirror::CatalogFlags, config::ConfigFile};

#[derive(Args)]
pub struct MirrorFlags {
    #[command(flatten)]
    catalog: CatalogFlags,
    /// URL of a schema registry to check. Overrides the url in [registry]
    #[arg(long, value_name = "URL", value_parser = parse_endpoint)]
    registry: Option<Url>,
    /// Comma-separated Kafka brokers to check. Overrides bootstrap in [brokers]
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',')]
    brokers: Vec<HostPort>,
}

impl MirrorFlags {
    /// Runs the checks of each configured system, and passes the findings to `report`.
    pub async fn check(
        self,
        data_dir: &Path,
        config: &ConfigFile,
        report: &mut impl FnMut(Vec<Finding>) -> Result<()>,
    ) -> Result<()> {
        let settings = &config.mirror;
        let options = self.catalog.options(data_dir);
        let has_catalog = options.catalog.is_some() || settings.catalog.url.is_some();
        let has_warehouse = options.warehouse.is_some() || settings.catalog.warehouse.is_some();
        if has_catalog || has_warehouse || settings.warehouse.is_some() || !settings.tables.is_empty() {
            report(run(config, move |config| diagnosis::catalog_and_warehouse(config, &options)).await?)?;
        }
        if let Some(url) = self.registry.or(settings.registry.url.clone()) {
            report(run(config, move |config| diagnosis::registry(&url, &config.mirror.registry)).await?)?;
        }
        let brokers = if self.brokers.is_empty() { settings.brokers.bootstrap.clone() } else { self.brokers };
        if !brokers.is_empty() {
            report(run(config, move |config| diagnosis::brokers(&brokers, &config.mirror)).await?)?;
        }
        report(run(config, |config| diagnosis::sources(&config.mirror)).await?)
    }
}

async fn run(
    config: &ConfigFile,
    checks: impl FnOnce(&coldlog_mirror::Config) -> Vec<Check> + Send + 'static,
) -> Result<Vec<Finding>> {
    let config = config.mirror_config();
    blocking(move || Ok(checks(&config).into_iter().map(finding).collect())).await
}

fn finding(Check { system, subject, name, outcome }: Check) -> Finding {
    match outcome {
        Outcome::Tried(Ok(detail)) => Finding::ok(&subject, name, detail),
        Outcome::Skipped { why, remedy } => Finding::warning(&subject, name, why, remedy),
        Outcome::Tried(Err(mut error)) => {
            let advice = error.take_advice();
            let remedy = match (system, advice) {
                (_, Some(advice)) => advice,
                (System::Catalog, None) => catalog_advice(&subject, &error).into(),
                (System::Warehouse, None) => {
                    format!("{}; the settings for the tables' store go in [warehouse]", remedy::for_store(name, &error))
                }
                (System::Registry, None) => registry_advice(&error).into(),
                (System::Source, None) => "check the url and the login of each part of [[sources]]".into(),
                (System::Brokers, None) => broker_advice(name, &error).into(),
            };
            Finding::failed(&subject, name, &error, remedy)
        }
    }
}

fn is_about_certificates(error: &Error) -> bool {
    error.to_string().to_lowercase().contains("certificate")
}

fn catalog_advice(subject: &str, error: &Error) -> &'static str {
    match error.kind {
        _ if subject.contains("sqlite:///") => {
            "check that the path names a SQLite catalog, and that the mirror's user may write to it and its directory"
        }
        _ if is_about_certificates(error) => "set ca_file in [catalog] to the catalog's certificate authority",
        Kind::Denied => "check the login in [catalog], and that it may create, load and commit to tables",
        Kind::Config => "correct the settings in [catalog]",
        _ if error.is_transient() => "check the catalog's url, that it is running, and that no firewall blocks it",
        _ => "check the warehouse's name, and that the url is the part before /v1, such as https://HOST/api/catalog",
    }
}

fn registry_advice(error: &Error) -> &'static str {
    match error.kind {
        _ if is_about_certificates(error) => "set ca_file in [registry] to the registry's certificate authority",
        Kind::Denied => "set credentials_file in [registry] to a login that may read schemas",
        _ => "check that the registry is running, and that the url is the root of its Confluent-compatible API",
    }
}

fn broker_advice(check: &str, error: &Error) -> &'static str {
    match (check, error.kind) {
        _ if is_about_certificates(error) => "check ca_file, certificate and private_key in [brokers]",
        ("fetch", Kind::Denied) => "grant this user Describe and Read on the topic",
        ("fetch", _) => "check that the topic's partitions have leaders",
        (_, Kind::Denied) => "check mechanism and credentials_file in [brokers]",
        ("each broker", _) => "make each address in the brokers' advertised.listeners reachable from this machine",
        _ => "check the addresses, that the brokers are running, and that tls and mechanism in [brokers] match them",
    }
}
