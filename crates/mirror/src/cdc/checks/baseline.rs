//! The last known definition of a source table, used to detect statements that change rows without sending events.
//!
//! This baseline is stored in a table property of the change log. It is not part of the progress, because it can change
//! while the mirror commits no rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use coldlog_common::error::{Error, Kind, Result};
use serde::{Deserialize, Serialize};

use super::catalog::{CatalogRow, CatalogRowKind, SourceCatalog, SourceColumn, SourceInstant, SourceTable};
use crate::{
    iceberg::{layout, table::Table},
    settings::TableRule,
};

const PROPERTY: &str = "coldlog.source";
const REASON_REPUBLISHED: &str = "it was taken out of the publication and added again";

/// A source table's definition at the last check, and the reasons why the table still needs a Debezium snapshot.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Baseline {
    /// The definition, or `None` before the first check and after the table is dropped.
    pub definition: Option<Definition>,
    pub needs: Vec<SnapshotRequirement>,
    /// The column and the source time of each event that was found to have a multidimensional array.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub nested_arrays: BTreeSet<(String, i64)>,
}

/// The parts of a table's definition that reveal changes without events.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub oid: i64,
    has_key: bool,
    /// The file node of the table, or of each partition, by OID.
    files: BTreeMap<i64, i64>,
    /// The transaction that attached each partition that began as a standalone table, by OID.
    attached: BTreeMap<i64, i64>,
    /// The OID of the catalog entry that puts the table in the publication.
    membership: Option<i64>,
    /// The transaction ID and the digest of each catalog row, by OID.
    #[serde(default)]
    catalog_rows: BTreeMap<i64, (i64, i64)>,
    /// True if the definition was inferred from the current catalog rather than observed by a check.
    #[serde(skip)]
    is_inferred: bool,
    /// The columns, including dropped ones that the change log may still have.
    columns: BTreeMap<String, ColumnDefinition>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ColumnDefinition {
    number: i32,
    changed_xid: i64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_left_out: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<String, String>,
}

/// A reason why a mirrored table is incorrect until a later snapshot is loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRequirement {
    /// The explanation for the user. It is stored, and also identifies the requirement.
    pub reason: String,
    /// The column that caused the requirement. Leaving it out of the mirror removes the requirement.
    pub column: Option<String>,
    /// When a check detected the cause.
    pub noticed: SourceInstant,
    /// The source transaction that caused the requirement, if that transaction came before the table's first check.
    pub xid: Option<i64>,
    /// True while the underlying problem persists. A snapshot taken during that time does not meet the requirement.
    pub is_open: bool,
}

impl Baseline {
    /// Reads the baseline from a change log's properties.
    pub fn of(log: &Table) -> Result<Self> {
        let unreadable = |error| Error::new(Kind::Refused, format!("cannot read {PROPERTY} of {}: {error}", log.name));
        log.property(PROPERTY).map_or(Ok(Self::default()), |json| serde_json::from_str(json).map_err(unreadable))
    }

    /// Commits the baseline to a change log's properties, if it has changed.
    pub fn store(&self, log: &mut Table) -> Result<()> {
        if Self::of(log)? == *self {
            return Ok(());
        }
        let properties = HashMap::from([(PROPERTY.to_owned(), serde_json::json!(self).to_string())]);
        log.commit(|log| {
            let schema = iceberg::spec::Schema::clone(log.metadata().current_schema());
            layout::proposal(log, &TableRule::default(), schema, properties.clone())
        })
    }

    /// Adds a requirement, or renews the one with the same reason.
    pub fn add(&mut self, need: SnapshotRequirement) {
        match self.needs.iter_mut().find(|known| known.reason == need.reason) {
            Some(known) if known.is_open && need.is_open || known.noticed.time_us == need.noticed.time_us => {}
            Some(known) => *known = need,
            None => self.needs.push(need),
        }
    }
}

impl SnapshotRequirement {
    pub fn new(reason: impl Into<String>, now: SourceInstant, xid: Option<i64>) -> Self {
        Self { reason: reason.into(), column: None, noticed: now, xid: xid.map(|xid| now.widen(xid)), is_open: false }
    }

    fn of_column(column: &SourceColumn, change_description: &str, now: SourceInstant, xid: Option<i64>) -> Self {
        let reason = format!("column {} {change_description}, which changes rows with no event for them", column.name);
        Self { column: Some(column.name.clone()), ..Self::new(reason, now, xid) }
    }

    /// Returns true if a Debezium snapshot that was taken at `time_us`, in transaction `txid`, meets the requirement.
    pub fn is_met_by(&self, time_us: i64, txid: Option<i64>, now: SourceInstant) -> bool {
        time_us > self.noticed.time_us || self.xid.zip(txid).is_some_and(|(cause, txid)| now.widen(txid) >= cause)
    }
}

impl Definition {
    /// Captures the table's current definition. `logged` returns true if the change log may still have a column.
    pub fn new(table: &SourceTable, rule: &TableRule, earlier: Option<&Self>, logged: impl Fn(&str) -> bool) -> Self {
        let earlier = earlier.filter(|earlier| earlier.oid == table.oid).into_iter().flat_map(|it| it.columns.clone());
        let present = table.columns.iter().map(|column| {
            let SourceColumn { number, changed_xid, .. } = *column;
            let is_left_out = !column.is_mirrored(rule);
            (column.name.clone(), ColumnDefinition { number, changed_xid, is_left_out, labels: column.labels.clone() })
        });
        let catalog_rows = table.columns.iter().flat_map(|column| &column.catalog_rows).chain(&table.catalog_rows);
        Self {
            catalog_rows: catalog_rows.map(|row| (row.oid, (row.xid, row.digest))).collect(),
            oid: table.oid,
            has_key: table.has_key(),
            files: table.storage.iter().map(|storage| (storage.oid, storage.file)).collect(),
            attached: table.storage.iter().filter_map(|storage| Some((storage.oid, storage.attached_xid?))).collect(),
            membership: table.membership,
            is_inferred: false,
            columns: earlier.filter(|(name, _)| logged(name)).chain(present).collect(),
        }
    }

    /// Infers the earliest definition that the catalog has traces of, for a table that has never been checked.
    ///
    /// The catalog shows the transaction ID of each later change. The caller can therefore ignore a change that came
    /// before the table's Debezium snapshot.
    pub fn as_created(table: &SourceTable, rule: &TableRule, had_key: bool) -> Self {
        let mut created = Self::new(table, rule, None, |_| false);
        created.has_key |= had_key;
        created.is_inferred = true;
        let native_storage = table.storage.iter().filter(|storage| storage.attached_xid.is_none());
        created.files = native_storage.map(|storage| (storage.oid, storage.oid)).collect();
        created.columns.retain(|_, column| Some(column.changed_xid) == table.created_xid);
        created
    }

    /// Returns the column changes since this definition that need a snapshot. They matter only if the table has rows.
    pub fn column_changes(
        &self,
        table: &SourceTable,
        rule: &TableRule,
        now: SourceInstant,
    ) -> Vec<SnapshotRequirement> {
        let rewrites = table.storage.iter().filter(|it| self.files.get(&it.oid).is_some_and(|file| *file != it.file));
        let rewritten_xid = rewrites.map(|storage| now.widen(storage.changed_xid)).max();
        let change = |column: &SourceColumn| {
            let xid = Some(column.changed_xid);
            // A rewrite from before the column's last change is ignored only for an inferred definition. The order is
            // unreliable, because a later statement such as SET NOT NULL also changes the column's transaction ID.
            let is_rewritten =
                rewritten_xid.is_some_and(|xid| !self.is_inferred || xid >= now.widen(column.changed_xid));
            let earlier = self.columns.values().find(|earlier| earlier.number == column.number);
            let is_name_taken = self.columns.get(&column.name).is_some_and(|named| named.number != column.number);
            let (change_description, xid) = match earlier {
                _ if is_name_taken => ("took the name of another", xid),
                Some(earlier) if earlier.is_left_out => ("is no longer left out", None),
                None if column.has_backfill => ("was added with a default", xid),
                _ if is_rewritten && earlier.is_none_or(|earlier| earlier.changed_xid != column.changed_xid) => {
                    ("was added or altered, and the table was rewritten", xid)
                }
                Some(earlier)
                    if earlier.labels.iter().any(|(oid, old)| column.labels.get(oid).is_some_and(|new| new != old)) =>
                {
                    ("has an enum type whose label was renamed", None)
                }
                _ => return None,
            };
            Some(SnapshotRequirement::of_column(column, change_description, now, xid))
        };
        table.mirrored_columns(rule).filter_map(change).collect()
    }

    /// Returns true if the table is not partitioned, and has been truncated or rewritten since this definition.
    pub fn has_new_file(&self, table: &SourceTable) -> bool {
        table.storage.iter().any(|it| it.oid == table.oid && self.files.get(&it.oid) != Some(&it.file))
    }

    /// Returns the settings that may have been changed and changed back since this definition.
    pub fn undone_changes(
        &self,
        table: &SourceTable,
        rule: &TableRule,
        now: SourceInstant,
    ) -> Vec<SnapshotRequirement> {
        let is_undone = |row: &CatalogRow| match self.catalog_rows.get(&row.oid) {
            _ if self.is_inferred => {
                row.may_be_undone && table.created_xid.is_none_or(|created| now.widen(row.xid) > now.widen(created))
            }
            Some((xid, digest)) => *xid != row.xid && *digest == row.digest,
            None => false,
        };
        let of_table = table.catalog_rows.iter().map(|row| (row, None));
        let of_columns = table
            .mirrored_columns(rule)
            .flat_map(|column| column.catalog_rows.iter().map(move |row| (row, Some(&column.name))));
        let mut undone: Vec<_> = of_table.chain(of_columns).filter(|(row, _)| is_undone(row)).collect();
        // Of the requirements with the same reason, only the first is kept, so that must be the latest.
        undone.sort_by_key(|(row, _)| std::cmp::Reverse(now.widen(row.xid)));
        let need = |(row, column): (&CatalogRow, Option<&String>)| {
            let cause = match row.kind {
                CatalogRowKind::Publication => "the publication was altered, and may have left out changes for a time",
                CatalogRowKind::Membership => REASON_REPUBLISHED,
                CatalogRowKind::Name => "it had another name for a time",
                CatalogRowKind::Identity => "it had another replica identity for a time",
                CatalogRowKind::Label => "an enum label had another name for a time",
            };
            let reason = column.map_or_else(|| cause.into(), |column| format!("{cause}, in column {column}"));
            SnapshotRequirement { column: column.cloned(), ..SnapshotRequirement::new(reason, now, Some(row.xid)) }
        };
        undone.into_iter().map(need).collect()
    }

    /// Returns the changes to the key, publication and partitions since this definition that need a snapshot.
    pub fn table_changes(&self, table: &SourceTable, catalog: &SourceCatalog) -> Vec<SnapshotRequirement> {
        let need = |reason: &str, xid| SnapshotRequirement::new(reason, catalog.now, xid);
        let mut needs = Vec::new();
        if self.has_key && !table.has_key() {
            needs.push(need("its key was dropped, so rows may no longer be told apart", None));
        }
        if self.membership.is_some() && self.membership != table.membership {
            needs.push(need(REASON_REPUBLISHED, None));
        }
        if !table.is_partitioned {
            return needs;
        }
        if self.files.keys().any(|oid| table.storage.iter().all(|storage| storage.oid != *oid)) {
            needs.push(need("a partition was detached or dropped, which sends no event", None));
        }
        let changed = table.storage.iter().filter_map(|storage| match self.files.get(&storage.oid) {
            Some(_) if self.attached.get(&storage.oid) != storage.attached_xid.as_ref() => storage.attached_xid,
            Some(file) => (*file != storage.file).then_some(storage.changed_xid),
            None => storage.attached_xid.or((storage.file != storage.oid).then_some(storage.changed_xid)),
        });
        let latest = changed.max_by_key(|xid| catalog.now.widen(*xid));
        needs.extend(latest.map(|xid| need("a partition was attached, truncated or rewritten", Some(xid))));
        needs
    }
}
