//! Parses the `[registry]` and `[[sources]]` tables of the configuration file.

use std::path::Path;

use coldlog_common::{
    config::{Mistake, Section, Setting},
    error::Result,
    units,
};
use coldlog_store::{parse_ca, parse_endpoint};
use serde::Deserialize;

use crate::settings::{ConnectSettings, DatabaseAddress, DatabaseSettings, Login, RegistrySettings, SourceSettings};

/// A table that names an HTTP server: `[registry]` or `[sources.connect]`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerSection {
    url: Setting,
    credentials_file: Setting,
    ca_file: Setting,
}

/// A `[[sources]]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceSection {
    prefix: Setting,
    database: Option<Section<DatabaseSection>>,
    connect: Option<Section<ServerSection>>,
}

/// A `[sources.database]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct DatabaseSection {
    url: Setting,
    credentials_file: Setting,
    tls: Setting,
    ca_file: Setting,
}

/// Converts the `[registry]` table, and reads the files that it names relative to `directory`.
pub fn registry(table: &Section<ServerSection>, directory: &Path) -> Result<RegistrySettings, Mistake> {
    let section = table.get_ref();
    Ok(RegistrySettings {
        url: section.url.parse(parse_endpoint)?,
        login: section.credentials_file.parse_file(directory, Login::parse)?,
        ca: section.ca_file.parse_file(directory, parse_ca)?,
    })
}

/// Converts the `[[sources]]` tables, and reads the files that they name relative to `directory`.
pub fn sources(tables: &[Section<SourceSection>], directory: &Path) -> Result<Vec<SourceSettings>, Mistake> {
    let mut sources: Vec<SourceSettings> = Vec::new();
    for table in tables {
        let section = table.get_ref();
        let missing = |what: &str| Mistake::at(table, format_args!("the table needs {what}"));
        let prefix = section.prefix.text()?.ok_or_else(|| missing("a prefix, which is Debezium's topic.prefix"))?;
        if sources.iter().any(|earlier| earlier.prefix == prefix) {
            return Err(Mistake::at(table, "an earlier [[sources]] table has the same prefix; keep one"));
        }
        let database = section.database.as_ref().ok_or_else(|| missing("a [sources.database] table with a url"))?;
        let database = source_database(database, directory)?;
        let connect = section.connect.as_ref().ok_or_else(|| missing("a [sources.connect] table with a url"))?;
        sources.push(SourceSettings { prefix, database, connect: source_connect(connect, directory)? });
    }
    Ok(sources)
}

fn source_database(table: &Section<DatabaseSection>, directory: &Path) -> Result<DatabaseSettings, Mistake> {
    let section = table.get_ref();
    let address = section.url.parse(DatabaseAddress::parse)?;
    let login = section.credentials_file.parse_file(directory, Login::parse)?;
    let tls = section.tls.parse(units::boolean)?;
    let ca = section.ca_file.parse_file(directory, parse_ca)?;
    if ca.is_some() && tls == Some(false) {
        return Err(Mistake::at(table, "ca_file has no effect while tls = false"));
    }
    Ok(DatabaseSettings {
        address: address
            .ok_or_else(|| Mistake::at(table, "the table needs a url, such as \"postgresql://db.example/bank\""))?,
        login: login
            .ok_or_else(|| Mistake::at(table, "the table needs a credentials_file, which holds NAME:SECRET"))?,
        tls: tls.unwrap_or(ca.is_some()),
        ca,
    })
}

fn source_connect(table: &Section<ServerSection>, directory: &Path) -> Result<ConnectSettings, Mistake> {
    let section = table.get_ref();
    let url = section.url.parse(parse_endpoint)?;
    let login = section.credentials_file.parse_file(directory, Login::parse)?;
    let ca = section.ca_file.parse_file(directory, parse_ca)?;
    let url = url.ok_or_else(|| Mistake::at(table, "the table needs the url of Kafka Connect's REST API"))?;
    Ok(ConnectSettings { url, login, ca })
}
