//! Which of Debezium's topics make up a database, and what their tables are called.

use coldlog_format::kafka::Topic;

use crate::{iceberg::catalog::TableName, settings::TableRule};

pub const HEARTBEAT_PREFIX: &str = "__debezium-heartbeat.";
pub const TRANSACTIONS: &str = "transaction";
pub const MESSAGES: &str = "message";

/// Tables that advance together.
#[derive(Clone, PartialEq)]
pub struct Database {
    /// Debezium's `topic.prefix`.
    pub prefix: String,
    pub tables: Vec<CapturedTable>,
    /// With none there is one table, and transactions are not followed.
    pub meta: Option<TableName>,
}

#[derive(Clone, PartialEq)]
pub struct CapturedTable {
    pub topic: Topic,
    /// Of its current state.
    pub name: TableName,
    pub rule: TableRule,
}

pub fn log_of(state: &TableName) -> TableName {
    state.with_suffix("changes")
}

pub fn view_of(state: &TableName) -> TableName {
    state.with_suffix("live")
}

/// The prefix, the schema and the table.
pub fn parts(topic: &Topic) -> Option<[&str; 3]> {
    let (rest, table) = topic.as_str().rsplit_once('.').filter(|_| !topic.as_str().starts_with(HEARTBEAT_PREFIX))?;
    let (prefix, schema) = rest.rsplit_once('.')?;
    Some([prefix, schema, table]).filter(|parts| !parts.contains(&""))
}

pub fn table_name(prefix: &str, table: &str) -> TableName {
    let plain = |text: &str| text.replace(['.', '-'], "_");
    TableName { namespace: vec![plain(prefix)], table: plain(table) }
}

/// Debezium replaces each UTF-16 unit that a topic's name cannot have.
pub fn topic(prefix: &str, rest: &str) -> Option<Topic> {
    let legal = |unit: u16| u8::try_from(unit).ok().filter(|c| c.is_ascii_alphanumeric() || b"._-".contains(c));
    let rest: String = rest.encode_utf16().map(|unit| legal(unit).map_or('_', char::from)).collect();
    Topic::new(&format!("{prefix}.{rest}")).ok()
}

impl Database {
    pub fn topic(&self, rest: &str) -> Option<Topic> {
        topic(&self.prefix, rest)
    }

    pub fn heartbeats(&self) -> Option<Topic> {
        Topic::new(&format!("{HEARTBEAT_PREFIX}{}", self.prefix)).ok()
    }

    pub fn names(&self) -> impl Iterator<Item = TableName> {
        let of_tables =
            self.tables.iter().flat_map(|table| [table.name.clone(), log_of(&table.name), view_of(&table.name)]);
        of_tables.chain(self.meta.clone())
    }
}
