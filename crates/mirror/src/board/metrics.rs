//! The board as a page of metrics.

use coldlog_core::{
    gauges::{Gauges, labels},
    node::Node,
};

use super::{Board, CAUSES, STAGES, Standing, State, age_ms};

impl Board {
    pub fn gauges(&self, node: &Node, name: &str) -> Gauges {
        let (mut gauges, commits) = (Gauges::of_node(node, name), self.commits.lock().clone());
        let tables: Vec<(String, Standing)> =
            self.standings().into_iter().map(|(table, standing)| (table.to_string(), standing)).collect();
        let each = |value: fn(&Standing) -> u64| {
            tables.iter().map(move |(table, standing)| (labels([("table", table)]), value(standing)))
        };
        gauges.add_counters("mirror_rows", "Rows committed", each(|standing| standing.counts.rows));
        gauges.add_counters(
            "mirror_bytes",
            "Bytes of the keys, values and headers taken",
            each(|standing| standing.counts.bytes),
        );
        gauges.add_counters(
            "mirror_filtered_rows",
            "Rows that a filter left out",
            each(|standing| standing.counts.filtered),
        );
        gauges.add_counters(
            "mirror_rescued_rows",
            "Rows with a value in the rescue column",
            each(|standing| standing.counts.rescued),
        );
        let errors = tables.iter().flat_map(|(table, standing)| {
            STAGES.map(|stage| labels([("table", table), ("stage", stage)])).into_iter().zip(standing.counts.errors)
        });
        gauges.add_counters("mirror_errors", "Bad records and failures, by stage", errors);
        let skipped = tables.iter().flat_map(|(table, standing)| {
            CAUSES
                .map(|(cause, _)| labels([("table", table), ("cause", cause)]))
                .into_iter()
                .zip(standing.counts.skipped)
        });
        gauges.add_counters("mirror_skipped_offsets", "Offsets that are not in the table, by cause", skipped);
        let as_gauge = |(labels, value)| (labels, value as f64);
        gauges.add(
            "mirror_failing",
            "1 while some partition cannot go on",
            each(|standing| u64::from(standing.state == State::Failing)).map(as_gauge),
        );
        gauges.add(
            "mirror_paused",
            "1 while some topic is paused",
            each(|standing| u64::from(standing.state == State::Paused)).map(as_gauge),
        );
        let lags = || {
            tables.iter().flat_map(|(table, standing)| {
                standing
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
            "The age of the oldest of them",
            lags().map(|(labels, lag)| (labels, lag.age_ms() as f64 / 1000.0)),
        );
        gauges.add(
            "mirror_source_silence_seconds",
            "Since Debezium last sent a change or a heartbeat",
            tables.iter().filter_map(|(table, standing)| {
                Some((labels([("table", table)]), age_ms(standing.heard_ms?) as f64 / 1000.0))
            }),
        );
        let commits = || commits.iter().map(|(table, figures)| (labels([("table", &table.to_string())]), *figures));
        gauges.add(
            "mirror_metadata_bytes",
            "The size of the table's metadata",
            commits().map(|(labels, (bytes, _))| (labels, bytes as f64)),
        );
        gauges.add_counters(
            "mirror_commit_conflicts",
            "Commits that another writer beat",
            commits().map(|(labels, (_, conflicts))| (labels, conflicts)),
        );
        gauges.0.register(
            "mirror_commit_seconds",
            "How long the catalog took over each commit",
            self.commit_seconds.clone(),
        );
        gauges
    }
}
