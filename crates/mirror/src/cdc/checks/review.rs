//! Decides whether a database may go on, from what has happened to its tables and from what lies ahead in its topics.

use std::collections::{BTreeMap, HashMap};

use coldlog_common::error::{Context, Error, Kind, Result};

use super::{
    Inspection,
    baseline::{Baseline, Definition, SnapshotNeed},
    catalog::{SourceColumn, SourceTable},
    postgres::{BRIEF, LONG},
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

const LACKS_ROWS: &str = "it has rows that Debezium has not sent, as after a snapshot that was skipped or filtered";
const REPLACED: &str = "another table may have had its name";

pub struct Review<'a> {
    pub inspection: &'a Inspection,
    pub database: &'a Database,
    pub partitions: &'a [PartitionScan],
    pub logs: &'a [LogCheckpoint],
    /// The snapshots of the whole database that have been read.
    pub whole_snapshots: Vec<SourceSnapshot>,
}

#[derive(Default)]
pub struct Verdict {
    /// Why nothing may be committed.
    pub errors: Vec<Error>,
    /// Set if a table is wrong until a snapshot or a message that has been read: the time of the last of those.
    pub wrong_until_us: Option<i64>,
}

/// For each table's place: the arguments of the last `rows_before`, and its count.
#[derive(Default)]
pub struct RowCounts(HashMap<usize, ((i64, Vec<i64>), i64)>);

impl Inspection {
    pub(super) fn has_rows(&self, table: &SourceTable) -> Result<bool> {
        self.postgres
            .value(&format!("SELECT EXISTS (SELECT FROM {})", table.sql_name), &[], BRIEF)
            .context(&table.sql_name)
    }

    fn has_relation(&self, oid: i64) -> Result<bool> {
        self.postgres.value("SELECT EXISTS (SELECT FROM pg_class WHERE oid = $1::bigint::oid)", &[&oid], BRIEF)
    }

    /// Counts the rows that a transaction before this one wrote, unless it is one of `others`. It reads the whole table.
    fn rows_before(&self, table: &SourceTable, xid: i64, others: &[i64]) -> Result<i64> {
        let sql = format!(
            "SELECT count(*) FROM {}, txid_snapshot_xmax(txid_current_snapshot()) next_xid
             WHERE next_xid - ((next_xid - xmin::text::bigint) & 4294967295) < $1 AND xmin::text::bigint <> ALL ($2)",
            table.sql_name
        );
        self.postgres.value(&sql, &[&xid, &others], LONG).context(&table.sql_name)
    }
}

impl Review<'_> {
    /// Updates the baseline of each member's change log.
    pub fn run(&self, pairs: &mut [TablePair]) -> Result<Verdict> {
        let mut verdict = Verdict::default();
        let mut unmet = BTreeMap::<String, Vec<&SourceTable>>::new();
        for (at, pair) in pairs.iter_mut().enumerate() {
            let mut baseline = Baseline::of(&pair.log)?;
            let found = self.inspection.table(&self.database.tables[at].topic);
            match found.filter(|table| table_rules::exclusion(table).is_none()) {
                // Debezium sends its signals whatever its lists say.
                _ if found.is_some_and(|table| self.inspection.is_signal_table(table)) => {}
                Some(table) => {
                    self.update(at, table, &mut baseline)?;
                    // By itself, a table takes no message, and a snapshot that finds it empty sends nothing.
                    let cannot_be_emptied = self.database.meta.is_none() && !self.inspection.has_rows(table)?;
                    if cannot_be_emptied && self.keeps_rows(at, pair)? {
                        let cause = format!("{} is empty, and its copy is not", table.full_name());
                        let remedy = format!("if it stays so, run `TRUNCATE {}`", table.sql_name);
                        verdict.errors.push(Error::new(Kind::Refused, cause).with_advice(&remedy));
                    }
                    for need in baseline.needs.iter().filter(|_| !cannot_be_emptied) {
                        match self.remedy_time(at, need) {
                            Some(time_us) => verdict.wrong_until_us = verdict.wrong_until_us.max(Some(time_us)),
                            None => unmet.entry(need.reason.clone()).or_default().push(table),
                        }
                    }
                }
                None if self.is_empty(at) => baseline = Baseline::default(),
                None => match self.emptied_at(at) {
                    Some(time_us) => verdict.wrong_until_us = verdict.wrong_until_us.max(Some(time_us)),
                    None => verdict.errors.push(self.abandoned(at, found)),
                },
            }
            baseline.store(&mut pair.log)?;
        }
        for (reason, tables) in unmet {
            verdict.errors.push(self.unmet(&reason, &tables)?);
        }
        Ok(verdict)
    }

    fn runs(&self, at: usize) -> impl Iterator<Item = &EventRun> {
        self.partitions
            .iter()
            .filter(move |partition| partition.origin == EventOrigin::Table(at))
            .flat_map(|partition| &partition.runs)
    }

    fn events(&self, at: usize) -> impl Iterator<Item = &EventRun> {
        self.runs(at).filter(|run| matches!(run.kind, RunKind::Changes | RunKind::Rows(_) | RunKind::Incremental))
    }

    /// The table's snapshots that have been read, with those that found it empty.
    fn snapshots(&self, at: usize) -> impl Iterator<Item = SourceSnapshot> {
        let own = self
            .runs(at)
            .filter(|run| matches!(run.kind, RunKind::Rows(_)))
            .map(|run| SourceSnapshot::of(&run.event, false));
        own.chain(self.whole_snapshots.iter().copied())
    }

    /// The messages read so far that empty the table.
    fn drops(&self, at: usize) -> impl Iterator<Item = &EventRun> {
        let runs = self
            .partitions
            .iter()
            .filter(|partition| partition.origin == EventOrigin::Messages)
            .flat_map(|partition| &partition.runs);
        runs.filter(move |run| matches!(run.kind, RunKind::Message(Some(dropped)) if dropped == at))
    }

    fn is_empty(&self, at: usize) -> bool {
        self.logs[at].is_empty() && self.events(at).next().is_none()
    }

    /// Whether the current state has rows, with no change waiting that could remove them.
    fn keeps_rows(&self, at: usize, pair: &TablePair) -> Result<bool> {
        if self.events(at).next().is_some() || pair.unapplied()? > 0 {
            return Ok(false);
        }
        let contents = TableContents::of(&pair.state)?;
        let files: Vec<&StoredFile> = contents.data.iter().map(|(file, _)| file).collect();
        Ok(contents.living(&pair.state, &files)?.iter().any(|living| living.count_set_bits() > 0))
    }

    /// The time of a message or a snapshot that leaves the table empty for good, as far as can be seen.
    fn emptied_at(&self, at: usize) -> Option<i64> {
        let last_us = self.events(at).map(|run| run.event.time_us).max();
        let by_message = self.drops(at).map(|run| run.event.time_us).filter(|time_us| Some(*time_us) >= last_us);
        let by_snapshot = self.whole_snapshots.iter().map(|it| it.time_us).filter(|time_us| Some(*time_us) > last_us);
        by_message.chain(by_snapshot).max()
    }

    /// The transaction of the first event that is to go into an empty table.
    fn first_xid(&self, at: usize) -> Option<i64> {
        let txids = self.events(at).filter(|_| self.logs[at].is_empty()).filter_map(|run| run.event.txid);
        txids.map(|txid| self.inspection.catalog.now.widen(txid)).min()
    }

    /// Adds the needs that have arisen since the last check, and removes those that are met.
    fn update(&self, at: usize, table: &SourceTable, baseline: &mut Baseline) -> Result<()> {
        let log = &self.logs[at];
        let now = self.inspection.catalog.now;
        let earlier = baseline.definition.take();
        let arisen = match &earlier {
            Some(earlier) => {
                // A transaction's id does not show when it committed, so only a snapshot from now on is sure to have these.
                let from_now = |need: SnapshotNeed| SnapshotNeed { xid: None, ..need };
                self.changes_since(earlier, at, table)?.into_iter().map(from_now).collect()
            }
            None => self.changes_before_first_check(at, table)?,
        };
        arisen.into_iter().for_each(|need| baseline.add(need));
        // There is a review only when the settings have no problem.
        for need in baseline.needs.iter_mut().filter(|need| need.is_open) {
            need.noticed = now;
            need.is_open = false;
        }
        let may_be_logged =
            |name: &str| self.events(at).next().is_some() || log.source_schema.columns.iter().any(|own| own == name);
        let rule = &self.database.tables[at].rule;
        baseline.definition = Some(Definition::new(table, rule, earlier.as_ref(), may_be_logged));
        baseline.needs.retain(|need| {
            let is_to_blame = |column: &&SourceColumn| need.column.as_ref() == Some(&column.name);
            let is_left_out = table.columns.iter().find(is_to_blame).is_some_and(|column| !column.is_mirrored(rule));
            let is_loaded = log.snapshot.is_some_and(|loaded| need.is_met_by(loaded.time_us, loaded.txid, now));
            !is_left_out && !is_loaded && log.cleared_at.lsn < need.noticed.lsn
        });
        if !baseline.needs.is_empty() && self.is_empty(at) && !self.inspection.has_rows(table)? {
            baseline.needs.clear();
        }
        Ok(())
    }

    fn changes_since(&self, earlier: &Definition, at: usize, table: &SourceTable) -> Result<Vec<SnapshotNeed>> {
        let catalog = &self.inspection.catalog;
        if earlier.oid != table.oid {
            // A table that was made after the old one's drop was announced has all of its rows in the stream.
            let is_announced = self.are_drops_announced()
                && table.named_xid == table.created_xid
                && !self.inspection.has_relation(earlier.oid)?;
            let need = SnapshotNeed::new(REPLACED, catalog.now, table.named_xid);
            return Ok(Vec::from_iter((!is_announced).then_some(need)));
        }
        let mut needs = earlier.column_changes(table, &self.database.tables[at].rule, catalog.now);
        if !needs.is_empty() && !self.inspection.has_rows(table)? {
            needs.clear();
        }
        needs.extend(earlier.table_changes(table, catalog));
        Ok(needs)
    }

    fn are_drops_announced(&self) -> bool {
        self.inspection.catalog.announces_drops && self.database.meta.is_some()
    }

    fn changes_before_first_check(&self, at: usize, table: &SourceTable) -> Result<Vec<SnapshotNeed>> {
        let log = &self.logs[at];
        let had_key = !log.is_empty() && !log.source_schema.key.is_empty();
        let created = Definition::as_created(table, &self.database.tables[at].rule, had_key);
        let mut needs = self.changes_since(&created, at, table)?;
        if log.is_empty() && !self.are_drops_announced() {
            needs.push(SnapshotNeed::new(REPLACED, self.inspection.catalog.now, table.created_xid));
        }
        // A change matters only if it came after the mirror's rows were read. That time is known from the first event of
        // an empty log, or from the last snapshot of a log that has rows.
        needs.retain(|need| match (need.xid, self.first_xid(at)) {
            (None, _) => true,
            (Some(xid), Some(first_xid)) => xid > first_xid,
            (Some(_), None) => log.snapshot.is_some() && !log.is_empty(),
        });
        Ok(needs)
    }

    /// The time of the first snapshot or message read so far that meets a need.
    fn remedy_time(&self, at: usize, need: &SnapshotNeed) -> Option<i64> {
        let now = self.inspection.catalog.now;
        let snapshots = self.snapshots(at).filter(|it| need.is_met_by(it.time_us, it.txid, now)).map(|it| it.time_us);
        let drops = self.drops(at).filter(|run| run.event.lsn >= need.noticed.lsn).map(|run| run.event.time_us);
        snapshots.chain(drops).min()
    }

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

    /// For a topic with rows, whose table will get no more changes.
    fn abandoned(&self, at: usize, table: Option<&SourceTable>) -> Error {
        let topic = &self.database.tables[at].topic;
        let of_topic = || names::parts(topic).map(|[_, schema, table]| format!("{schema}.{table}")).unwrap_or_default();
        let name = table.map_or_else(of_topic, SourceTable::full_name);
        let cause = table.and_then(table_rules::exclusion).unwrap_or_else(|| "has been dropped or renamed".into());
        let remedy = match self.database.meta {
            Some(_) => format!("empty its copy with a coldlog.drop message: `{}`", drop_message(&name)),
            None => format!("stop mirroring {topic}, and drop its tables"),
        };
        Error::new(Kind::Refused, format!("{name} {cause}")).with_advice(&remedy)
    }

    /// Counts the source's rows that a snapshot in this transaction has to have.
    fn older_rows(&self, at: usize, table: &SourceTable, xid: i64, counts: &mut RowCounts) -> Result<u64> {
        // A transaction that was open then commits later, and its rows come as changes.
        let streamed =
            self.runs(at).filter(|run| matches!(run.kind, RunKind::Changes)).filter_map(|run| run.event.txid);
        let streamed = streamed.filter(|txid| self.inspection.catalog.now.widen(*txid) < xid);
        let arguments = (xid, streamed.map(|txid| txid & 0xffff_ffff).collect::<Vec<_>>());
        let count = match counts.0.get(&at) {
            Some((known, count)) if *known == arguments => *count,
            _ => self.inspection.rows_before(table, xid, &arguments.1)?,
        };
        counts.0.insert(at, (arguments, count));
        Ok(count.unsigned_abs())
    }

    /// Finds the tables that the cut would begin, or begin again, without some of their rows.
    ///
    /// A row that the source still has, and that is older than a snapshot, has to be in that snapshot. With no snapshot,
    /// no row can be older than the table's first event.
    pub fn check_start(&self, cut: &Cut, pairs: &mut [TablePair], counts: &mut RowCounts) -> Result<Verdict> {
        let now = self.inspection.catalog.now;
        let mut verdict = Verdict::default();
        let mut lacking_rows = Vec::new();
        for (at, pair) in pairs.iter_mut().enumerate() {
            let table = self.inspection.table(&self.database.tables[at].topic);
            let Some(table) = table.filter(|table| self.inspection.is_followed(table)) else { continue };
            let loading = cut.reload.as_ref().filter(|reload| reload.tables.contains_key(&at)).map(|it| it.snapshot);
            let has_runs = self
                .partitions
                .iter()
                .zip(&cut.taken)
                .any(|(partition, taken)| partition.origin == EventOrigin::Table(at) && *taken > 0);
            let xid = match loading {
                Some(snapshot) => snapshot.txid.map(|txid| now.widen(txid)),
                None if has_runs => self.first_xid(at),
                None => None,
            };
            let is_whole = match xid {
                Some(xid) => {
                    let is_loaded = |run: &&EventRun| {
                        matches!(run.kind, RunKind::Rows(_)) && loading.is_some_and(|snapshot| snapshot.has(&run.event))
                    };
                    let sent: u64 = self.runs(at).filter(is_loaded).map(EventRun::events).sum();
                    self.older_rows(at, table, xid, counts)? <= sent
                }
                // An incremental snapshot has no transaction by which to count, and may have been filtered.
                None if has_runs && self.logs[at].is_empty() => !self.inspection.has_rows(table)?,
                None => true,
            };
            if is_whole {
                continue;
            }
            let is_later = |later: &SourceSnapshot| {
                loading.is_none_or(|own| later.sent_ms > own.sent_ms && (later.lsn, later.txid) != (own.lsn, own.txid))
            };
            let Some(time_us) = self.snapshots(at).filter(is_later).map(|later| later.time_us).min() else {
                lacking_rows.push(table);
                continue;
            };
            let mut baseline = Baseline::of(&pair.log)?;
            let mut need = SnapshotNeed::new(LACKS_ROWS, now, None);
            need.noticed.time_us = time_us - 1;
            baseline.add(need);
            baseline.store(&mut pair.log)?;
            verdict.wrong_until_us = verdict.wrong_until_us.max(Some(time_us));
        }
        if !lacking_rows.is_empty() {
            verdict.errors.push(self.unmet(LACKS_ROWS, &lacking_rows)?);
        }
        Ok(verdict)
    }
}
