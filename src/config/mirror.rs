//! The mirror's tables: `[catalog]`, `[warehouse]`, `[registry]`, `[brokers]`, `[[sources]]` and `[[tables]]`.

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
    units,
};
use coldlog_core::{auth::Tls, policy::Pattern};
use coldlog_mirror::{Declared, Filter, Partitioning, TableName, settings::*};
use coldlog_store::{parse_ca, parse_endpoint};

use super::{catalog, stores, table::Table};

pub fn settings(root: &mut Table) -> Result<Settings> {
    let mut settings = Settings {
        catalog: catalog::settings(root.table("catalog")?)?,
        warehouse: Some(root.table("warehouse")?).filter(|table| !table.is_empty()).map(stores::store).transpose()?,
        registry: registry(root.table("registry")?)?,
        brokers: brokers(root.table("brokers")?)?,
        sources: Vec::new(),
        tables: Vec::new(),
    };
    for mut table in root.tables("sources")? {
        let source = source(&mut table)?;
        if settings.sources.iter().any(|earlier| earlier.prefix == source.prefix) {
            return Err(table.error("an earlier one has this prefix"));
        }
        settings.sources.push(source);
    }
    for mut table in root.tables("tables")? {
        let rule = rule(&mut table)?;
        if rule.name.is_some() && settings.tables.iter().any(|earlier| earlier.name == rule.name) {
            return Err(table.error("an earlier one has this name; give one table all of its topics"));
        }
        settings.tables.push(rule);
    }
    Ok(settings)
}

fn registry(mut table: Table) -> Result<RegistrySettings> {
    let settings = RegistrySettings {
        url: table.value("url", parse_endpoint)?,
        login: table.file("credentials_file", Login::parse)?,
        ca: table.file("ca_file", parse_ca)?,
    };
    table.finish().map(|()| settings)
}

fn source(table: &mut Table) -> Result<SourceSettings> {
    let prefix = table.text("prefix")?;
    let database = table.table("database")?;
    let connect = table.table("connect")?;
    table.finish()?;
    Ok(SourceSettings {
        prefix: prefix.ok_or_else(|| table.error("it needs a prefix, which is Debezium's topic.prefix"))?,
        database: source_database(database)?,
        connect: source_connect(connect)?,
    })
}

fn source_database(mut table: Table) -> Result<DatabaseSettings> {
    let address = table.value("url", DatabaseAddress::parse)?;
    let login = table.file("credentials_file", Login::parse)?;
    let tls = table.value("tls", units::boolean)?;
    let ca = table.file("ca_file", parse_ca)?;
    table.finish()?;
    if ca.is_some() && tls == Some(false) {
        return Err(table.error("ca_file has no effect while tls = false"));
    }
    Ok(DatabaseSettings {
        address: address.ok_or_else(|| table.error("it needs a url, such as \"postgresql://db.example/bank\""))?,
        login: login.ok_or_else(|| table.error("it needs a credentials_file, which holds NAME:SECRET"))?,
        tls: tls.unwrap_or(ca.is_some()),
        ca,
    })
}

fn source_connect(mut table: Table) -> Result<ConnectSettings> {
    let url = table.value("url", parse_endpoint)?;
    let login = table.file("credentials_file", Login::parse)?;
    let ca = table.file("ca_file", parse_ca)?;
    table.finish()?;
    let url = url.ok_or_else(|| table.error("it needs the url of Kafka Connect's REST API"))?;
    Ok(ConnectSettings { url, login, ca })
}

fn brokers(mut table: Table) -> Result<BrokerSettings> {
    let addresses =
        |text: &str| text.split(',').map(|address| address.trim().parse()).collect::<Result<Vec<HostPort>>>();
    let bootstrap = table.list("bootstrap", addresses)?.unwrap_or_default().concat();
    let tls = table.value("tls", units::boolean)?;
    let ca = table.file("ca_file", parse_ca)?;
    let chain = table.file("certificate", |pem| Tls::certificates(pem).map(|_| pem.to_owned()))?;
    let key = table.file("private_key", |pem| Tls::private_key(pem).map(|_| Secret::new(pem)))?;
    let mechanism = table.value("mechanism", Mechanism::parse)?;
    let login = table.file("credentials_file", Login::parse)?;
    table.finish()?;
    if chain.is_some() != key.is_some() {
        return Err(table.error("certificate and private_key go together"));
    }
    if mechanism.is_some() != login.is_some() {
        return Err(table.error("mechanism and credentials_file go together"));
    }
    let has_files = ca.is_some() || chain.is_some();
    if has_files && tls == Some(false) {
        return Err(table.error("ca_file and certificate have no effect while tls = false"));
    }
    Ok(BrokerSettings {
        bootstrap,
        tls: tls.unwrap_or(has_files),
        ca,
        identity: chain.zip(key),
        sasl: mechanism.zip(login),
    })
}

fn rule(table: &mut Table) -> Result<TableRule> {
    let mut rule = TableRule {
        topics: table.list("topics", Pattern::new)?.unwrap_or_default(),
        name: table.value("name", TableName::parse)?,
        format: table.value("format", Format::parse)?.unwrap_or_default(),
        declared: table.pairs("schema", Declared::parse)?,
        renames: table.pairs("rename", rename)?,
        drops: table.list("drop", droppable)?.unwrap_or_default(),
        filter: table.value("filter", Filter::parse)?,
        event_time: table.text("event_time")?,
        event_time_unit: table.value("event_time_unit", TimeUnit::parse)?,
        partition_by: table.list("partition_by", Partitioning::parse)?,
        on_error: table.value("on_error", OnError::parse)?.unwrap_or_default(),
        allows_plaintext: table.value("allow_plaintext", units::boolean)?.unwrap_or_default(),
        properties: table.pairs("properties", property)?.into_iter().collect(),
    };
    table.finish()?;
    if rule.topics.is_empty() {
        return Err(table.error("it needs topics, such as [\"orders\", \"refunds.*\"]"));
    }
    let is_new_name = |path: &str| rule.renames.iter().any(|rename| rename.new_path().eq_ignore_ascii_case(path));
    if let Some(rename) = rule.renames.iter().find(|rename| is_new_name(&rename.path)) {
        return Err(table.error(format_args!("rename has `{}` both as an old name and as a new one", rename.path)));
    }
    // Inner fields first, so that each path is the record's own.
    rule.renames.sort_by_key(|rename| std::cmp::Reverse(rename.path.len()));
    Ok(rule)
}

fn rename(path: &str, name: &str) -> Result<Rename> {
    if name.is_empty() || name.contains('.') || name.starts_with("kafka_") {
        bail!(Config, "a new name has no dot, and does not begin with kafka_");
    }
    Ok(Rename { path: path.into(), name: name.into() })
}

fn droppable(path: &str) -> Result<String> {
    if ["kafka_topic", "kafka_partition", "kafka_offset", "kafka_timestamp"].contains(&path.to_lowercase().as_str()) {
        bail!(Config, "{path} says which record a row is, so it stays");
    }
    if path.eq_ignore_ascii_case("kafka_rescued") {
        bail!(Config, "{path} keeps the values that fit no other column, so it stays; drop those fields by name");
    }
    Ok(path.into())
}

fn property(name: &str, value: &str) -> Result<(String, String)> {
    if name == "format-version" || name.starts_with("coldlog.") && name != HISTORY_BYTES {
        bail!(Config, "the mirror keeps this property itself");
    }
    if NUMERIC_PROPERTIES.contains(&name) && value.parse::<u64>().is_err() {
        bail!(Config, "{value:?} should be a whole number, with no unit");
    }
    Ok((name.into(), value.into()))
}
