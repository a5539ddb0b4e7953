//! Maps Debezium's topics to databases and to the names of their Iceberg tables.

use coldlog_format::kafka::Topic;

use crate::{iceberg::catalog::TableName, settings::TableRule};

/// The prefix of Debezium's heartbeat topics.
pub const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";
/// The last part of the transaction topic's name.
pub const TRANSACTIONS: &str = "transaction";
/// The last part of the name of the topic for logical decoding messages.
pub const MESSAGES: &str = "message";

/// A set of source tables that are committed together.
#[derive(Clone, PartialEq)]
pub struct Database {
    /// Debezium's `topic.prefix`.
    pub prefix: String,
    pub tables: Vec<CapturedTable>,
    /// The name of the meta log. It is `None` with `--per-table`, where `tables` has one entry and commits ignore the
    /// source's transaction boundaries.
    pub meta: Option<TableName>,
}

/// A source table that is mirrored.
#[derive(Clone, PartialEq)]
pub struct CapturedTable {
    pub topic: Topic,
    /// The name of the current-state table.
    pub name: TableName,
    pub rule: TableRule,
}

/// Returns the name of a current-state table's change log.
pub fn log_of(state: &TableName) -> TableName {
    state.with_suffix("changes")
}

/// Returns the name of a current-state table's live view.
pub fn view_of(state: &TableName) -> TableName {
    state.with_suffix("live")
}

/// Splits a table's topic into its prefix, schema name and table name.
pub fn split_topic(topic: &Topic) -> Option<[&str; 3]> {
    let (rest, table) = topic.as_str().rsplit_once('.').filter(|_| !topic.as_str().starts_with(HEARTBEAT_PREFIX))?;
    let (prefix, schema) = rest.rsplit_once('.')?;
    Some([prefix, schema, table]).filter(|parts| !parts.contains(&""))
}

/// Returns an Iceberg table name with the prefix as its namespace. Dots and hyphens become underscores.
pub fn table_name(prefix: &str, table: &str) -> TableName {
    let plain = |text: &str| text.replace(['.', '-'], "_");
    TableName { namespace: vec![plain(prefix)], table: plain(table) }
}

/// Returns the topic `prefix.rest`. Like Debezium, it replaces each UTF-16 unit that is illegal in a topic with `_`.
pub fn topic(prefix: &str, rest: &str) -> Option<Topic> {
    let legal = |unit: u16| u8::try_from(unit).ok().filter(|c| c.is_ascii_alphanumeric() || b"._-".contains(c));
    let rest: String = rest.encode_utf16().map(|unit| legal(unit).map_or('_', char::from)).collect();
    Topic::new(&format!("{prefix}.{rest}")).ok()
}

impl Database {
    pub fn topic(&self, rest: &str) -> Option<Topic> {
        topic(&self.prefix, rest)
    }

    /// Returns the heartbeat topic.
    pub fn heartbeats(&self) -> Option<Topic> {
        Topic::new(&format!("{HEARTBEAT_PREFIX}{}", self.prefix)).ok()
    }

    /// Returns the names of all of the database's Iceberg tables and views.
    pub fn names(&self) -> impl Iterator<Item = TableName> {
        let of_tables =
            self.tables.iter().flat_map(|table| [table.name.clone(), log_of(&table.name), view_of(&table.name)]);
        of_tables.chain(self.meta.clone())
    }
}
