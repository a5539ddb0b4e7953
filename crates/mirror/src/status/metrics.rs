//! Exports the tables' status as Prometheus metrics.

use coldlog_core::gauges::{Gauges, labels};

use super::{SkipCause, Stage, StatusRegistry, TableState, TableStatus, age_ms};

impl StatusRegistry {
    /// Adds the mirror's metrics to those of the process.
    pub fn add_metrics(&self, mut gauges: Gauges) -> Gauges {
        let commits = self.commits.lock().clone();
        let tables: Vec<(String, TableStatus)> =
            self.table_statuses().into_iter().map(|(table, table_status)| (table.to_string(), table_status)).collect();
        let each = |value: fn(&TableStatus) -> u64| {
            tables.iter().map(move |(table, table_status)| (labels([("table", table)]), value(table_status)))
        };
        gauges.add_counters("mirror_rows", "Rows committed", each(|table_status| table_status.counts.rows));
        gauges.add_counters(
            "mirror_bytes",
            "Bytes of record keys, values and headers processed",
            each(|table_status| table_status.counts.bytes),
        );
        gauges.add_counters(
            "mirror_filtered_rows",
            "Rows excluded by a filter",
            each(|table_status| table_status.counts.filtered),
        );
        gauges.add_counters(
            "mirror_rescued_rows",
            "Rows with a value in kafka_rescued",
            each(|table_status| table_status.counts.rescued),
        );
        let errors = tables.iter().flat_map(|(table, table_status)| {
            Stage::ALL.map(|stage| {
                let count = table_status.counts.errors.get(&stage).copied().unwrap_or(0);
                (labels([("table", table), ("stage", stage.name())]), count)
            })
        });
        gauges.add_counters("mirror_errors", "Bad records and failures, by stage", errors);
        let skipped = tables.iter().flat_map(|(table, table_status)| {
            SkipCause::ALL.map(|cause| {
                let offsets = table_status.counts.skipped.get(&cause).copied().unwrap_or(0);
                (labels([("table", table), ("cause", cause.name())]), offsets)
            })
        });
        gauges.add_counters("mirror_skipped_offsets", "Offsets that are not in the table, by cause", skipped);
        let as_gauge = |(labels, value)| (labels, value as f64);
        gauges.add(
            "mirror_failing",
            "1 while an error blocks any of the table's partitions",
            each(|table_status| u64::from(table_status.state == TableState::Failing)).map(as_gauge),
        );
        gauges.add(
            "mirror_paused",
            "1 while any of the table's topics is paused",
            each(|table_status| u64::from(table_status.state == TableState::Paused)).map(as_gauge),
        );
        let lags = || {
            tables.iter().flat_map(|(table, table_status)| {
                table_status
                    .lag
                    .iter()
                    .flatten()
                    .map(move |(topic, lag)| (labels([("table", table), ("topic", topic.as_str())]), *lag))
            })
        };
        gauges.add(
            "mirror_lag_offsets",
            "Offsets that are yet to be mirrored",
            lags().map(|(labels, lag)| (labels, lag.offsets as f64)),
        );
        gauges.add(
            "mirror_lag_seconds",
            "Age of the oldest record that is not mirrored yet",
            lags().map(|(labels, lag)| (labels, lag.age_ms() as f64 / 1000.0)),
        );
        gauges.add(
            "mirror_source_silence_seconds",
            "Time since Debezium last sent a change or a heartbeat",
            tables.iter().filter_map(|(table, table_status)| {
                Some((labels([("table", table)]), age_ms(table_status.last_source_event_ms?) as f64 / 1000.0))
            }),
        );
        let commits = || commits.iter().map(|(table, figures)| (labels([("table", &table.to_string())]), *figures));
        gauges.add(
            "mirror_metadata_bytes",
            "The size of the table's metadata",
            commits().map(|(labels, stats)| (labels, stats.metadata_bytes as f64)),
        );
        gauges.add_counters(
            "mirror_commit_conflicts",
            "Commits that lost a conflict with another writer",
            commits().map(|(labels, stats)| (labels, stats.conflicts)),
        );
        gauges.0.register(
            "mirror_commit_seconds",
            "Duration of each commit in the catalog",
            self.commit_seconds.clone(),
        );
        gauges
    }
}
