//! Reads the definitions of a connector's tables from PostgreSQL's catalog.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::kafka::Topic;
use serde::{Deserialize, Serialize};

use super::{
    connector::Connector,
    postgres::{CATALOG_TIMEOUT, Postgres},
};
use crate::{
    cdc::{lsn::Lsn, names, source_schema},
    settings::TableRule,
};

/// The connector's settings that hold regular expressions, in the order of the query's parameters.
pub const FILTER_LISTS: [&str; 6] = [
    "schema.include.list",
    "schema.exclude.list",
    "table.include.list",
    "table.exclude.list",
    "column.include.list",
    "column.exclude.list",
];
/// How far above the next transaction ID `widen` lets an ID be. The IDs of running transactions can exceed those of all
/// finished transactions.
const XIDS_AHEAD: i64 = 1 << 24;

/// The result of `catalog.sql`.
#[derive(Deserialize)]
pub struct SourceCatalog {
    pub now: SourceInstant,
    pub has_slot: bool,
    /// Whether an event trigger sends a `coldlog.drop` message for each dropped table.
    pub announces_drops: bool,
    pub publication: Option<Publication>,
    pub tables: Vec<SourceTable>,
}

/// A point in the database's history, by its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceInstant {
    pub time_us: i64,
    pub lsn: Lsn,
    /// The next transaction id, in 64 bits.
    pub xid: i64,
}

/// A row of `pg_publication`.
#[derive(Deserialize)]
pub struct Publication {
    pub puballtables: bool,
    pub pubinsert: bool,
    pub pubupdate: bool,
    pub pubdelete: bool,
    pub pubtruncate: bool,
    /// Set from PostgreSQL 18. The value is `s` if stored generated columns are published.
    pub pubgencols: Option<String>,
}

/// A table in the source database. Its transaction IDs have 32 bits, as in the catalog.
#[derive(Deserialize)]
pub struct SourceTable {
    pub oid: i64,
    pub schema: String,
    pub name: String,
    /// The qualified name, quoted for SQL.
    pub sql_name: String,
    pub is_partitioned: bool,
    pub is_unlogged: bool,
    /// Whether other tables inherit from it.
    pub has_children: bool,
    /// The SQL name of the root table, if this table is a partition.
    pub root: Option<String>,
    /// Whether the connector's include and exclude lists select the table.
    pub is_captured: bool,
    /// The index of the table's entry in `message.key.columns`.
    pub custom_key: Option<usize>,
    pub published: Option<PublishedTable>,
    /// The OID of the publication's entry for the table or its root, or of the publication if there is no entry.
    pub membership: Option<i64>,
    pub has_column_list: bool,
    pub created_xid: Option<i64>,
    /// The last transaction that created, renamed or moved the table, or changed its owner.
    pub named_xid: Option<i64>,
    /// Whether the table and all of its partitions have `REPLICA IDENTITY FULL`.
    pub logs_whole_rows: bool,
    /// The table itself, or its partitions.
    pub storage: Vec<Storage>,
    pub keys: Vec<UniqueKey>,
    pub columns: Vec<SourceColumn>,
    pub catalog_rows: Vec<CatalogRow>,
}

/// A row of the system catalog that affects a table's events. Its transaction ID reveals a change that was undone.
#[derive(Deserialize)]
pub struct CatalogRow {
    pub kind: CatalogRowKind,
    pub oid: i64,
    /// The transaction that last wrote the row.
    pub xid: i64,
    /// A hash of the row's contents.
    pub digest: i64,
    /// False if the catalog shows a harmless cause for that write. Only a table's first check relies on this.
    pub may_be_undone: bool,
}

/// The setting that a catalog row holds.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CatalogRowKind {
    /// The publication's options.
    Publication,
    /// The publication's entry for the table or its schema.
    Membership,
    /// The table's name and schema.
    Name,
    /// Whether a unique index other than the primary key is the replica identity.
    Identity,
    /// An enum's label.
    Label,
}

/// A row of `pg_publication_tables`. Both fields exist from PostgreSQL 15.
#[derive(Deserialize)]
pub struct PublishedTable {
    pub attnames: Option<Vec<String>>,
    pub rowfilter: Option<String>,
}

/// The physical storage of a table or partition.
#[derive(Deserialize)]
pub struct Storage {
    pub oid: i64,
    /// The file node. It starts equal to `oid`, and changes with each truncation or rewrite.
    pub file: i64,
    pub changed_xid: i64,
    /// The transaction that attached the partition, if it began as a standalone table.
    pub attached_xid: Option<i64>,
}

/// A primary key or unique index.
#[derive(Deserialize)]
pub struct UniqueKey {
    pub is_primary: bool,
    /// Whether PostgreSQL logs these columns of a deleted row.
    pub is_identity: bool,
    pub is_deferrable: bool,
    pub columns: Vec<String>,
}

/// A column of a source table.
#[derive(Deserialize)]
pub struct SourceColumn {
    pub number: i32,
    pub name: String,
    pub changed_xid: i64,
    pub is_captured: bool,
    /// The name of the base type, beneath any domains and arrays.
    pub type_name: String,
    pub is_enum: bool,
    pub is_array: bool,
    /// The declared number of array dimensions, which PostgreSQL does not enforce.
    pub dimensions: i32,
    /// The type modifier, such as a timestamp's precision, or -1.
    pub modifier: i32,
    /// An enum's labels, by their oids.
    pub labels: BTreeMap<String, String>,
    /// The catalog rows of those labels.
    pub catalog_rows: Vec<CatalogRow>,
    pub is_toastable: bool,
    /// `s` for stored, `v` for virtual, or empty.
    pub generated: String,
    pub has_nullable_default: bool,
    /// Whether the column was added with a default, which PostgreSQL supplies for the older rows without rewriting
    /// them.
    pub has_backfill: bool,
}

impl SourceCatalog {
    /// Reads the tables that may belong to these topics, or all tables if `topics` is `None`.
    pub fn read(postgres: &Postgres, connector: &Connector, topics: Option<&[Topic]>) -> Result<Self> {
        let signals = || connector.signal_tables().filter_map(|name| names::topic("prefix", name));
        let names =
            |topics: &[Topic]| topics.iter().cloned().chain(signals()).filter_map(|it| loose_name(&it)).collect();
        let tables: Option<Vec<String>> = topics.map(names);
        let lists = FILTER_LISTS.map(|name| connector.pattern(name));
        let keyed: Vec<String> = connector.custom_keys().into_iter().map(|(tables, _)| tables).collect();
        let publication = connector.publication();
        let slot = connector.slot();
        let mut parameters: Vec<&(dyn tokio_postgres::types::ToSql + Sync)> = vec![&publication, &slot, &tables];
        lists.iter().for_each(|list| parameters.push(list));
        parameters.push(&keyed);
        let document: String = postgres.value(include_str!("catalog.sql"), &parameters, CATALOG_TIMEOUT)?;
        serde_json::from_str(&document).map_err(|error| {
            Error::new(Kind::Refused, format!("cannot parse the result of the PostgreSQL catalog query: {error}"))
        })
    }

    /// Maps each topic to its table's index. If two tables map to one topic, the captured table wins.
    pub fn indexes_by_topic(&self, prefix: &str) -> HashMap<Topic, usize> {
        let mut tables: Vec<_> = self.tables.iter().enumerate().collect();
        tables.sort_by_key(|(_, table)| table.is_captured);
        tables.into_iter().filter_map(|(at, table)| Some((table.topic(prefix)?, at))).collect()
    }
}

/// Returns the name by which the query matches a topic's table. Debezium replaces illegal characters with underscores,
/// so each run of underscores is collapsed to one.
fn loose_name(topic: &Topic) -> Option<String> {
    let [_, schema, table] = names::split_topic(topic)?;
    let mut characters: Vec<char> = format!("{schema}.{table}").chars().collect();
    characters.dedup_by(|later, earlier| *later == '_' && *earlier == '_');
    Some(characters.into_iter().collect())
}

impl SourceInstant {
    /// Extends a 32-bit transaction ID to 64 bits. The result is the highest ID with these low 32 bits that is at most
    /// `XIDS_AHEAD` above `self.xid`.
    pub fn widen(&self, xid: i64) -> i64 {
        let ceiling = self.xid.saturating_add(XIDS_AHEAD);
        ceiling - (ceiling.wrapping_sub(xid) & 0xffff_ffff)
    }
}

impl SourceTable {
    /// Returns `SCHEMA.TABLE`, as Debezium's settings and signals write it.
    pub fn full_name(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn topic(&self, prefix: &str) -> Option<Topic> {
        names::topic(prefix, &self.full_name())
    }

    /// Returns the columns that neither the connector nor the table's rule leaves out.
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
        let now = SourceInstant { time_us: 0, lsn: Lsn(0), xid: (3 << 32) + 5 };
        assert_eq!([4, 9, 0xffff_fffe].map(|xid| now.widen(xid) - now.xid), [-1, 4, -7]);
        assert_eq!(now.widen(now.xid), now.xid);
    }
}
