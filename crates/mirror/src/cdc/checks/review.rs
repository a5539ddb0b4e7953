//! Decides whether the mirror may commit a database's scanned events, given the changes to its table definitions.
//!
//! In this file, a snapshot is a Debezium snapshot.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::error::{Context, Error, Kind, Result};

use super::{
    Inspection,
    baseline::{Baseline, Definition, SnapshotRequirement},
    catalog::{SourceColumn, SourceTable},
    postgres::{CATALOG_TIMEOUT, TABLE_SCAN_TIMEOUT},
    problem::{drop_message, snapshot_remedy},
    table_rules,
};
use crate::{
    cdc::{
        checkpoint::{LogCheckpoint, SourceSnapshot},
        names,
        names::Database,
        scan::{
            cut::Cut,
            partition_scan::{EventOrigin, EventRun, PartitionScan, RunKind},
        },
        table_pair::TablePair,
    },
    iceberg::table::{StoredFile, TableContents},
};

const REASON_MISSING_ROWS: &str =
    "it has rows that Debezium has not sent, as after a snapshot that was skipped or filtered";
const REASON_REPLACED: &str = "another table may have had its name";
const REASON_UNLOGGED: &str = "ALTER TABLE rewrote it, so it may have been unlogged for a time";

/// The inputs of a review. In its methods, a `table_index` is an index into the database's tables.
pub struct Review<'a> {
    pub inspection: &'a Inspection,
    pub database: &'a Database,
    pub partitions: &'a [PartitionScan],
    pub logs: &'a [LogCheckpoint],
    /// The scanned snapshots that cover the whole database.
    pub database_snapshots: Vec<SourceSnapshot>,
}

/// The result of a review.
#[derive(Default)]
pub struct ReviewOutcome {
    /// The reasons why nothing can be committed.
    pub errors: Vec<Error>,
    /// The time of the last scanned snapshot or drop message that a table needs in order to become correct.
    pub incorrect_until_us: Option<i64>,
}

/// A cache of the last `rows_before` call for each table index: its arguments and its result.
#[derive(Default)]
pub struct RowCounts(HashMap<usize, ((i64, Vec<i64>), i64)>);

impl Inspection {
    pub(super) fn has_rows(&self, table: &SourceTable) -> Result<bool> {
        self.postgres
            .value(&format!("SELECT EXISTS (SELECT FROM {})", table.sql_name), &[], CATALOG_TIMEOUT)
            .context(&table.sql_name)
    }

    fn has_relation(&self, oid: i64) -> Result<bool> {
        self.postgres.value(
            "SELECT EXISTS (SELECT FROM pg_class WHERE oid = $1::bigint::oid)",
            &[&oid],
            CATALOG_TIMEOUT,
        )
    }

    /// Returns the transaction in which ALTER TABLE rewrote the table without changing a column, as SET LOGGED does.
    ///
    /// That command writes the rows and the table's catalog row, and the next one rebuilds an index. VACUUM FULL keeps
    /// the rows' IDs, and rows that follow a TRUNCATE have a later command ID. A row with an `xmax` has lost its own.
    fn rewriting_xid(&self, table: &SourceTable) -> Result<Option<i64>> {
        let sql = format!(
            "SELECT max(sample.xid::text::bigint)
             FROM (SELECT xmin AS xid, cmin::text::bigint AS command FROM {} WHERE xmax = 0 LIMIT 1000) sample
             JOIN pg_class c ON c.xmin = sample.xid AND c.cmin::text::bigint = sample.command + (c.relkind = 'i')::int
             WHERE c.oid = ANY (ARRAY (SELECT indexrelid FROM pg_index WHERE indrelid = $1::bigint::oid) || $1::oid)
               AND c.relfilenode <> c.oid
               AND NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = $1::oid AND a.xmin = sample.xid)",
            table.sql_name
        );
        self.postgres.value(&sql, &[&table.oid], TABLE_SCAN_TIMEOUT).context(&table.sql_name)
    }

    /// Counts the rows written by transactions before `xid`, except by the transactions in `others`. This reads the
    /// whole table.
    fn rows_before(&self, table: &SourceTable, xid: i64, others: &[i64]) -> Result<i64> {
        let sql = format!(
            "SELECT count(*) FROM {}, txid_snapshot_xmax(txid_current_snapshot()) next_xid
             WHERE next_xid - ((next_xid - xmin::text::bigint) & 4294967295) < $1 AND xmin::text::bigint <> ALL ($2)",
            table.sql_name
        );
        self.postgres.value(&sql, &[&xid, &others], TABLE_SCAN_TIMEOUT).context(&table.sql_name)
    }
}

impl Review<'_> {
    /// Updates each change log's baseline, and reports the snapshot requirements that no scanned event meets.
    pub fn run(&self, pairs: &mut [TablePair]) -> Result<ReviewOutcome> {
        let mut outcome = ReviewOutcome::default();
        let mut unmet = BTreeMap::<String, Vec<&SourceTable>>::new();
        for (table_index, pair) in pairs.iter_mut().enumerate() {
            let mut baseline = Baseline::of(&pair.log)?;
            let found = self.inspection.table(&self.database.tables[table_index].topic);
            match found.filter(|table| table_rules::exclusion(table).is_none()) {
                // Debezium sends the signal table's events regardless of its include and exclude lists.
                _ if found.is_some_and(|table| self.inspection.is_signal_table(table)) => {}
                Some(table) => {
                    self.update(table_index, table, &mut baseline)?;
                    // With --per-table, neither remedy works for an empty source table: drop messages are not read, and
                    // a snapshot sends no rows.
                    let cannot_be_emptied = self.database.meta.is_none() && !self.inspection.has_rows(table)?;
                    if cannot_be_emptied && self.has_remaining_rows(table_index, pair)? {
                        let cause = format!("{} is empty, and its copy is not", table.full_name());
                        let remedy = format!("if it stays so, run `TRUNCATE {}`", table.sql_name);
                        outcome.errors.push(Error::new(Kind::Refused, cause).with_advice(&remedy));
                    }
                    for need in baseline.needs.iter().filter(|_| !cannot_be_emptied) {
                        match self.remedy_time(table_index, need) {
                            Some(time_us) => outcome.incorrect_until_us = outcome.incorrect_until_us.max(Some(time_us)),
                            None => unmet.entry(need.reason.clone()).or_default().push(table),
                        }
                    }
                }
                None if self.is_empty(table_index) => baseline = Baseline::default(),
                None => match self.emptied_at(table_index) {
                    Some(time_us) => outcome.incorrect_until_us = outcome.incorrect_until_us.max(Some(time_us)),
                    None => outcome.errors.push(self.abandoned_table_error(table_index, found)),
                },
            }
            baseline.store(&mut pair.log)?;
        }
        for (reason, tables) in unmet {
            outcome.errors.push(self.unmet(&reason, &tables)?);
        }
        Ok(outcome)
    }

    fn runs(&self, table_index: usize) -> impl Iterator<Item = &EventRun> {
        self.partitions
            .iter()
            .filter(move |partition| partition.origin == EventOrigin::Table(table_index))
            .flat_map(|partition| &partition.runs)
    }

    fn events(&self, table_index: usize) -> impl Iterator<Item = &EventRun> {
        self.runs(table_index)
            .filter(|run| matches!(run.kind, RunKind::Changes | RunKind::Rows(_) | RunKind::Incremental))
    }

    /// Returns the table's scanned snapshots, including database snapshots that found it empty.
    fn snapshots(&self, table_index: usize) -> impl Iterator<Item = SourceSnapshot> {
        let table_snapshots = self
            .runs(table_index)
            .filter(|run| matches!(run.kind, RunKind::Rows(_)))
            .map(|run| SourceSnapshot::of(&run.event, false));
        table_snapshots.chain(self.database_snapshots.iter().copied())
    }

    /// Returns the scanned drop messages for the table.
    fn drops(&self, table_index: usize) -> impl Iterator<Item = &EventRun> {
        let runs = self
            .partitions
            .iter()
            .filter(|partition| partition.origin == EventOrigin::Messages)
            .flat_map(|partition| &partition.runs);
        runs.filter(move |run| matches!(run.kind, RunKind::Message(Some(dropped)) if dropped == table_index))
    }

    fn is_empty(&self, table_index: usize) -> bool {
        self.logs[table_index].is_empty() && self.events(table_index).next().is_none()
    }

    /// Returns true if the current-state table has rows and no pending change could remove them.
    fn has_remaining_rows(&self, table_index: usize, pair: &TablePair) -> Result<bool> {
        if self.events(table_index).next().is_some() || pair.unapplied()? > 0 {
            return Ok(false);
        }
        let contents = TableContents::of(&pair.state)?;
        let files: Vec<&StoredFile> = contents.data.iter().map(|(file, _)| file).collect();
        Ok(contents.live_rows(&pair.state, &files)?.iter().any(|living| living.count_set_bits() > 0))
    }

    /// Returns the time of a drop message or snapshot that empties the table and has no scanned event after it.
    fn emptied_at(&self, table_index: usize) -> Option<i64> {
        let last_us = self.events(table_index).map(|run| run.event.time_us).max();
        let by_message =
            self.drops(table_index).map(|run| run.event.time_us).filter(|time_us| Some(*time_us) >= last_us);
        let by_snapshot =
            self.database_snapshots.iter().map(|it| it.time_us).filter(|time_us| Some(*time_us) > last_us);
        by_message.chain(by_snapshot).max()
    }

    /// Returns the earliest transaction among the scanned events, if the change log is empty.
    fn first_xid(&self, table_index: usize) -> Option<i64> {
        let txids =
            self.events(table_index).filter(|_| self.logs[table_index].is_empty()).filter_map(|run| run.event.txid);
        txids.map(|txid| self.inspection.catalog.now.widen(txid)).min()
    }

    /// Adds the snapshot requirements that have arisen since the last check, and removes those that are met.
    fn update(&self, table_index: usize, table: &SourceTable, baseline: &mut Baseline) -> Result<()> {
        let log = &self.logs[table_index];
        let now = self.inspection.catalog.now;
        let earlier = baseline.definition.take();
        let new_needs = match &earlier {
            Some(earlier) => {
                // A transaction ID does not show when the transaction committed. Only a snapshot that is taken after
                // this check is therefore sure to include these changes.
                let from_now = |need: SnapshotRequirement| SnapshotRequirement { xid: None, ..need };
                self.changes_since(earlier, table_index, table)?.into_iter().map(from_now).collect()
            }
            None => self.changes_before_first_check(table_index, table)?,
        };
        new_needs.into_iter().for_each(|need| baseline.add(need));
        // A review runs only when the settings have no problems, so every open problem has been fixed.
        for need in baseline.needs.iter_mut().filter(|need| need.is_open) {
            need.noticed = now;
            need.is_open = false;
        }
        let may_be_logged = |name: &str| {
            self.events(table_index).next().is_some() || log.source_schema.columns.iter().any(|current| current == name)
        };
        let rule = &self.database.tables[table_index].rule;
        baseline.definition = Some(Definition::new(table, rule, earlier.as_ref(), may_be_logged));
        baseline.needs.retain(|need| {
            let is_cause = |column: &&SourceColumn| need.column.as_ref() == Some(&column.name);
            let is_left_out = table.columns.iter().find(is_cause).is_some_and(|column| !column.is_mirrored(rule));
            let is_loaded = log.snapshot.is_some_and(|loaded| need.is_met_by(loaded.time_us, loaded.txid, now));
            !is_left_out && !is_loaded && log.truncated_at.lsn < need.noticed.lsn
        });
        baseline.nested_arrays.retain(|(_, time_us)| log.snapshot.is_none_or(|loaded| loaded.time_us <= *time_us));
        if !baseline.needs.is_empty() && self.is_empty(table_index) && !self.inspection.has_rows(table)? {
            baseline.needs.clear();
        }
        Ok(())
    }

    /// Returns the snapshot requirements that the table's changes since the `earlier` definition create.
    fn changes_since(
        &self,
        earlier: &Definition,
        table_index: usize,
        table: &SourceTable,
    ) -> Result<Vec<SnapshotRequirement>> {
        let catalog = &self.inspection.catalog;
        if earlier.oid != table.oid {
            // If the old table's drop was announced, all rows of the new table are in the stream.
            let is_announced = self.are_drops_announced()
                && table.named_xid == table.created_xid
                && !self.inspection.has_relation(earlier.oid)?;
            let need = SnapshotRequirement::new(REASON_REPLACED, catalog.now, table.named_xid);
            return Ok(Vec::from_iter((!is_announced).then_some(need)));
        }
        let mut needs = earlier.column_changes(table, &self.database.tables[table_index].rule, catalog.now);
        if !needs.is_empty() && !self.inspection.has_rows(table)? {
            needs.clear();
        }
        needs.extend(earlier.table_changes(table, catalog));
        needs.extend(earlier.undone_changes(table, &self.database.tables[table_index].rule, catalog.now));
        if earlier.has_new_file(table)
            && let Some(xid) = self.inspection.rewriting_xid(table)?
        {
            needs.push(SnapshotRequirement::new(REASON_UNLOGGED, catalog.now, Some(xid)));
        }
        Ok(needs)
    }

    fn are_drops_announced(&self) -> bool {
        self.inspection.catalog.announces_drops && self.database.meta.is_some()
    }

    /// Returns the snapshot requirements of a table that has no stored definition yet.
    fn changes_before_first_check(&self, table_index: usize, table: &SourceTable) -> Result<Vec<SnapshotRequirement>> {
        let log = &self.logs[table_index];
        let had_key = !log.is_empty() && !log.source_schema.key.is_empty();
        let created = Definition::as_created(table, &self.database.tables[table_index].rule, had_key);
        let mut needs = self.changes_since(&created, table_index, table)?;
        if log.is_empty() && !self.are_drops_announced() {
            needs.push(SnapshotRequirement::new(REASON_REPLACED, self.inspection.catalog.now, table.created_xid));
        }
        // A change to the definition matters only if it came after Debezium first read the table. For an empty change
        // log, the first scanned event shows when that was. For one with rows, `update` compares the change with the
        // last loaded snapshot.
        needs.retain(|need| match (need.xid, self.first_xid(table_index)) {
            (None, _) => true,
            (Some(xid), Some(first_xid)) => xid > first_xid,
            (Some(_), None) => log.snapshot.is_some() && !log.is_empty(),
        });
        Ok(needs)
    }

    /// Returns the time of the first scanned snapshot or drop message that meets a requirement.
    fn remedy_time(&self, table_index: usize, need: &SnapshotRequirement) -> Option<i64> {
        let now = self.inspection.catalog.now;
        let snapshots =
            self.snapshots(table_index).filter(|it| need.is_met_by(it.time_us, it.txid, now)).map(|it| it.time_us);
        let drops =
            self.drops(table_index).filter(|run| run.event.lsn >= need.noticed.lsn).map(|run| run.event.time_us);
        snapshots.chain(drops).min()
    }

    /// Builds the error for tables with an unmet snapshot requirement.
    fn unmet(&self, reason: &str, tables: &[&SourceTable]) -> Result<Error> {
        let mut with_rows = Vec::new();
        let mut remedies = Vec::new();
        for table in tables {
            if self.inspection.has_rows(table)? {
                with_rows.push(*table);
                continue;
            }
            // A snapshot sends nothing for an empty table.
            let message = drop_message(&table.full_name());
            remedies.push(format!("run `{message} WHERE NOT EXISTS (SELECT FROM {})`", table.sql_name));
        }
        remedies.extend(
            (!with_rows.is_empty())
                .then(|| snapshot_remedy(&self.inspection.connector, &self.inspection.catalog, &with_rows)),
        );
        let names: Vec<String> = tables.iter().map(|table| table.full_name()).collect();
        let error =
            Error::new(Kind::Refused, format!("{} may differ from the source, since {reason}", names.join(", ")));
        Ok(error.with_advice(&remedies.join(", and ")))
    }

    /// Builds the error for a mirrored table that has rows but will receive no more changes.
    fn abandoned_table_error(&self, table_index: usize, table: Option<&SourceTable>) -> Error {
        let topic = &self.database.tables[table_index].topic;
        let of_topic =
            || names::split_topic(topic).map(|[_, schema, table]| format!("{schema}.{table}")).unwrap_or_default();
        let name = table.map_or_else(of_topic, SourceTable::full_name);
        let cause = table.and_then(table_rules::exclusion).unwrap_or_else(|| "has been dropped or renamed".into());
        let remedy = match self.database.meta {
            Some(_) => format!("empty its copy with a coldlog.drop message: `{}`", drop_message(&name)),
            None => format!("stop mirroring {topic}, and drop its tables"),
        };
        Error::new(Kind::Refused, format!("{name} {cause}")).with_advice(&remedy)
    }

    /// Counts the source rows that a snapshot taken in transaction `xid` must contain.
    fn older_rows(&self, table_index: usize, table: &SourceTable, xid: i64, counts: &mut RowCounts) -> Result<u64> {
        // A transaction that was open during the snapshot commits later, and its rows arrive as changes.
        let streamed =
            self.runs(table_index).filter(|run| matches!(run.kind, RunKind::Changes)).filter_map(|run| run.event.txid);
        let streamed = streamed.filter(|txid| self.inspection.catalog.now.widen(*txid) < xid);
        let arguments = (xid, streamed.map(|txid| txid & 0xffff_ffff).collect::<Vec<_>>());
        let count = match counts.0.get(&table_index) {
            Some((known, count)) if *known == arguments => *count,
            _ => self.inspection.rows_before(table, xid, &arguments.1)?,
        };
        counts.0.insert(table_index, (arguments, count));
        Ok(count.unsigned_abs())
    }

    /// Finds the tables for which Debezium has sent too few rows, if the cut would load a snapshot of them or log their
    /// first events.
    ///
    /// A snapshot must contain every row that is older than the snapshot and is still in the source. Without a
    /// snapshot, the source must have no row that is older than the table's first event.
    pub fn check_start(&self, cut: &Cut, pairs: &mut [TablePair], counts: &mut RowCounts) -> Result<ReviewOutcome> {
        let now = self.inspection.catalog.now;
        let mut outcome = ReviewOutcome::default();
        let mut lacking_rows = Vec::new();
        for (table_index, pair) in pairs.iter_mut().enumerate() {
            let table = self.inspection.table(&self.database.tables[table_index].topic);
            let Some(table) = table.filter(|table| self.inspection.is_followed(table)) else { continue };
            let loading =
                cut.reload.as_ref().filter(|reload| reload.tables.contains_key(&table_index)).map(|it| it.snapshot);
            let has_runs = self
                .partitions
                .iter()
                .zip(&cut.taken)
                .any(|(partition, taken)| partition.origin == EventOrigin::Table(table_index) && *taken > 0);
            let xid = match loading {
                Some(snapshot) => snapshot.txid.map(|txid| now.widen(txid)),
                None if has_runs => self.first_xid(table_index),
                None => None,
            };
            let is_complete = match xid {
                Some(xid) => {
                    let is_loaded = |run: &&EventRun| {
                        matches!(run.kind, RunKind::Rows(_))
                            && loading.is_some_and(|snapshot| snapshot.contains(&run.event))
                    };
                    let sent: u64 = self.runs(table_index).filter(is_loaded).map(EventRun::events).sum();
                    self.older_rows(table_index, table, xid, counts)? <= sent
                }
                // An incremental snapshot may have been filtered, and has no transaction ID for counting the older
                // rows. It therefore counts as complete only if the source table is empty.
                None if has_runs && self.logs[table_index].is_empty() => !self.inspection.has_rows(table)?,
                None => true,
            };
            if is_complete {
                continue;
            }
            let is_later = |later: &SourceSnapshot| {
                loading.is_none_or(|current| {
                    later.sent_ms > current.sent_ms && (later.lsn, later.txid) != (current.lsn, current.txid)
                })
            };
            let Some(time_us) = self.snapshots(table_index).filter(is_later).map(|later| later.time_us).min() else {
                lacking_rows.push(table);
                continue;
            };
            let mut baseline = Baseline::of(&pair.log)?;
            let mut need = SnapshotRequirement::new(REASON_MISSING_ROWS, now, None);
            need.noticed.time_us = time_us - 1;
            baseline.add(need);
            baseline.store(&mut pair.log)?;
            outcome.incorrect_until_us = outcome.incorrect_until_us.max(Some(time_us));
        }
        if !lacking_rows.is_empty() {
            outcome.errors.push(self.unmet(REASON_MISSING_ROWS, &lacking_rows)?);
        }
        Ok(outcome)
    }
}
