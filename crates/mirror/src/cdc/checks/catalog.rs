//! What PostgreSQL's catalog says of the tables that a connector reads.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::Topic;
use serde::{Deserialize, Serialize};

use super::{
    connector::Connector,
    postgres::{BRIEF, Postgres},
};
use crate::{
    cdc::{lsn::Lsn, names, source_schema},
    settings::TableRule,
};

/// The connector's settings that hold regular expressions, in the order of the query's parameters.
pub const LISTS: [&str; 6] = [
    "schema.include.list",
    "schema.exclude.list",
    "table.include.list",
    "table.exclude.list",
    "column.include.list",
    "column.exclude.list",
];
/// A transaction that is still running can have an id above those that have ended.
const XIDS_AHEAD: i64 = 1 << 24;

#[derive(Deserialize)]
pub struct SourceCatalog {
    pub now: Moment,
    pub has_slot: bool,
    /// Whether an event trigger sends a `coldlog.drop` message for each dropped table.
    pub announces_drops: bool,
    pub publication: Option<Publication>,
    pub tables: Vec<SourceTable>,
}

/// A point in the database's history, by its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub time_us: i64,
    pub lsn: Lsn,
    /// The next transaction id, in 64 bits.
    pub xid: i64,
}

#[derive(Deserialize)]
pub struct Publication {
    pub puballtables: bool,
    pub pubinsert: bool,
    pub pubupdate: bool,
    pub pubdelete: bool,
    pub pubtruncate: bool,
    /// From PostgreSQL 18. It is `s` if stored generated columns are published.
    pub pubgencols: Option<String>,
}

/// Transaction ids have 32 bits here, as the catalog stores them.
#[derive(Deserialize)]
pub struct SourceTable {
    pub oid: i64,
    pub schema: String,
    pub name: String,
    pub sql_name: String,
    pub is_partitioned: bool,
    pub is_unlogged: bool,
    /// Whether other tables inherit from it.
    pub has_children: bool,
    /// For a partition: the table at the top, as SQL names it.
    pub root: Option<String>,
    /// Whether the connector's include and exclude lists take it.
    pub is_captured: bool,
    /// Its entry of `message.key.columns`.
    pub custom_key: Option<usize>,
    pub published: Option<PublishedTable>,
    /// The oid of its entry in the publication or of its root's, or of the publication if it has none.
    pub membership: Option<i64>,
    pub has_column_list: bool,
    pub created_xid: Option<i64>,
    /// The transaction that created, renamed or moved it, or that changed its owner.
    pub named_xid: Option<i64>,
    /// Whether it and all of its partitions have `REPLICA IDENTITY FULL`.
    pub logs_whole_rows: bool,
    /// The table itself, or its partitions.
    pub storage: Vec<Storage>,
    pub keys: Vec<UniqueKey>,
    pub columns: Vec<SourceColumn>,
}

/// Both are from PostgreSQL 15.
#[derive(Deserialize)]
pub struct PublishedTable {
    pub attnames: Option<Vec<String>>,
    pub rowfilter: Option<String>,
}

#[derive(Deserialize)]
pub struct Storage {
    pub oid: i64,
    /// It begins equal to `oid`, and changes with each truncation or rewrite.
    pub file: i64,
    pub changed_xid: i64,
    /// For a partition that was a table of its own first.
    pub attached_xid: Option<i64>,
}

#[derive(Deserialize)]
pub struct UniqueKey {
    pub is_primary: bool,
    /// Whether PostgreSQL logs these columns of a deleted row.
    pub is_identity: bool,
    pub is_deferrable: bool,
    pub columns: Vec<String>,
}

#[derive(Deserialize)]
pub struct SourceColumn {
    pub number: i32,
    pub name: String,
    pub changed_xid: i64,
    pub is_captured: bool,
    /// Of the type beneath any domains and arrays.
    pub type_name: String,
    pub is_enum: bool,
    pub is_array: bool,
    /// As declared. PostgreSQL does not hold an array's values to it.
    pub dimensions: i32,
    /// Such as a timestamp's precision, or -1.
    pub modifier: i32,
    /// An enum's labels, by their oids.
    pub labels: BTreeMap<String, String>,
    pub is_toastable: bool,
    /// `s` for stored, `v` for virtual, or empty.
    pub generated: String,
    pub has_nullable_default: bool,
    /// Whether rows that are older than the column take a default from the catalog.
    pub has_backfill: bool,
}

impl SourceCatalog {
    /// Reads the tables whose topics these may be, or all tables.
    pub fn read(postgres: &Postgres, connector: &Connector, topics: Option<&[Topic]>) -> Result<Self> {
        let signals = || connector.signal_tables().filter_map(|name| names::topic("prefix", name));
        let names =
            |topics: &[Topic]| topics.iter().cloned().chain(signals()).filter_map(|it| loose_name(&it)).collect();
        let tables: Option<Vec<String>> = topics.map(names);
        let lists = LISTS.map(|name| connector.pattern(name));
        let keyed: Vec<String> = connector.custom_keys().into_iter().map(|(tables, _)| tables).collect();
        let publication = connector.publication();
        let slot = connector.slot();
        let mut parameters: Vec<&(dyn tokio_postgres::types::ToSql + Sync)> = vec![&publication, &slot, &tables];
        lists.iter().for_each(|list| parameters.push(list));
        parameters.push(&keyed);
        let document: String = postgres.value(include_str!("catalog.sql"), &parameters, BRIEF)?;
        serde_json::from_str(&document)
            .map_err(|error| Error::new(Kind::Refused, format!("unexpected catalog: {error}")))
    }

    /// Each table's place, by its topic. Two names can give one topic, and the connector may then leave one out.
    pub fn places(&self, prefix: &str) -> HashMap<Topic, usize> {
        let mut tables: Vec<_> = self.tables.iter().enumerate().collect();
        tables.sort_by_key(|(_, table)| table.is_captured);
        tables.into_iter().filter_map(|(at, table)| Some((table.topic(prefix)?, at))).collect()
    }
}

/// Debezium replaces the characters that a topic cannot have, so the query matches names without them.
fn loose_name(topic: &Topic) -> Option<String> {
    let [_, schema, table] = names::parts(topic)?;
    let mut characters: Vec<char> = format!("{schema}.{table}").chars().collect();
    characters.dedup_by(|later, earlier| *later == '_' && *earlier == '_');
    Some(characters.into_iter().collect())
}

impl Moment {
    /// Gives the latest 64-bit transaction id that has these low 32 bits.
    pub fn widen(&self, xid: i64) -> i64 {
        let ceiling = self.xid.saturating_add(XIDS_AHEAD);
        ceiling - (ceiling.wrapping_sub(xid) & 0xffff_ffff)
    }
}

impl SourceTable {
    /// As Debezium's settings and signals name it.
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn topic(&self, prefix: &str) -> Option<Topic> {
        names::topic(prefix, &self.full_name())
    }

    /// The columns that neither the connector nor the table's rule leaves out.
    pub fn mirrored_columns(&self, rule: &TableRule) -> impl Iterator<Item = &SourceColumn> {
        self.columns.iter().filter(|column| column.is_mirrored(rule))
    }

    pub fn has_key(&self) -> bool {
        !self.keys.is_empty() || self.custom_key.is_some()
    }
}

impl SourceColumn {
    pub fn is_mirrored(&self, rule: &TableRule) -> bool {
        self.is_captured && !source_schema::is_dropped(rule, &self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_id_is_widened_across_a_wraparound() {
        let now = Moment { time_us: 0, lsn: Lsn(0), xid: (3 << 32) + 5 };
        assert_eq!([4, 9, 0xffff_fffe].map(|xid| now.widen(xid) - now.xid), [-1, 4, -7]);
        assert_eq!(now.widen(now.xid), now.xid);
    }
}
