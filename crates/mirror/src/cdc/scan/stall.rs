//! Explains why a database's cut cannot advance.

use coldlog_common::error::{Error, Kind};

use super::{
    cut::{Cut, CutPlanner},
    partition_scan::{EventOrigin, EventRun, RunKind},
};
use crate::cdc::{names, names::Database};

impl CutPlanner<'_> {
    /// Returns the errors that waiting will not resolve.
    pub fn stall_errors(&self, cut: &Cut, database: &Database) -> Vec<Error> {
        let blocked = self
            .partitions
            .iter()
            .filter_map(|partition| Some(partition.first_error()?.1.clone().context(&partition.extent.id)));
        let errors: Vec<Error> = blocked.collect();
        if !errors.is_empty() {
            return errors;
        }
        let has_ends = self.partitions_of(EventOrigin::Transactions).next().is_some();
        if self.follows_transactions
            && cut.waiting.is_none()
            && self.next_changes().any(|run| run.event.order.is_none() || !has_ends)
        {
            return vec![Error::new(
                Kind::Refused,
                format!(
                    "{}.{} is missing, or has no metadata for the next changes; set Debezium's \
                 provide.transaction.metadata = true, or run the mirror with --per-table",
                    database.prefix,
                    names::TRANSACTIONS
                ),
            )];
        }
        let overdue = self.wait_reason(cut, database).filter(|(_, since_ms)| self.is_overdue(*since_ms));
        overdue.into_iter().map(|(message, _)| Error::new(Kind::Refused, message)).collect()
    }

    fn next_changes(&self) -> impl Iterator<Item = &EventRun> {
        self.partitions
            .iter()
            .filter_map(|partition| partition.runs.front())
            .filter(|run| matches!(run.kind, RunKind::Changes))
    }

    /// Describes the events that the cut is waiting for, and returns the time at which the wait began.
    pub fn wait_reason(&self, cut: &Cut, database: &Database) -> Option<(String, i64)> {
        let topic = |origin: &EventOrigin| match origin {
            EventOrigin::Table(at) => database.tables[*at].topic.to_string(),
            EventOrigin::Undiscovered(topic) => topic.to_string(),
            EventOrigin::Transactions => format!("{}.{}", database.prefix, names::TRANSACTIONS),
            EventOrigin::Messages => format!("{}.{}", database.prefix, names::MESSAGES),
        };
        // Only the brokers can show that a partition has no further events.
        let hint = if self.is_live { "" } else { "pass --brokers to read the records that are not archived yet; " };
        if let Some((end, origin)) = cut.waiting.as_ref().and_then(|(end, lacking)| Some((end, lacking.first()?))) {
            let message = format!(
                "the mirror waits for records of {} before LSN {}; {hint}if they are lost, take a blocking snapshot or \
                 pass --skip-gaps",
                topic(origin),
                end.lsn
            );
            return Some((message, end.sent_ms));
        }
        if let Some(snapshot) = self.snapshots().last() {
            let remedy = match self.is_live {
                true => "it continues once Debezium has sent it; if Debezium has abandoned it, take a new snapshot",
                false => "if the snapshot found a table empty, you can pass --skip-gaps instead",
            };
            return Some((
                format!("the mirror waits for the rest of the snapshot at LSN {}; {hint}{remedy}", snapshot.loaded.lsn),
                snapshot.last_sent_ms,
            ));
        }
        let txid = self.next_changes().min_by_key(|run| run.event.position())?.event.txid?;
        let since_ms =
            self.next_changes().filter(|run| run.event.txid == Some(txid)).map(|run| run.last_sent_ms).max()?;
        Some((format!("the mirror waits for the rest of transaction {txid}"), since_ms))
    }
}
