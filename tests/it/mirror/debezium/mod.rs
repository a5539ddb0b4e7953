//! Tests `coldlog mirror --format debezium` by comparing its tables with a model of the source database.

mod catalogs;
mod columns;
mod commits;
mod extreme_times;
mod large_rows;
mod rejected_input;
mod restored_topics;
mod snapshot_order;
mod snapshots;
mod source;
mod stream;

use std::collections::BTreeMap;

use self::source::{Dump, Source};
use super::{
    fixture::{MirrorFixture, Table},
    mock_catalog::MockCatalog,
    mock_server::MockServer,
};
use crate::support::node::{Node, Outcome};

const MIRROR: [&str; 6] = ["mirror", "bank.*", "--format", "debezium", "--unchecked-source", "--once"];

/// A mirror fixture with a model of a PostgreSQL database, whose Debezium topics have the prefix `bank`.
struct CdcFixture {
    fixture: MirrorFixture,
    source: Source,
    /// The node that runs the mirror. Its data directory persists between runs.
    node: Node,
    flags: Vec<&'static str>,
}

impl CdcFixture {
    async fn new(partitions: i32, tables: &[&str]) -> Self {
        let fixture = MirrorFixture::new().await;
        Self { node: fixture.node(""), fixture, source: Source::new(partitions, tables), flags: Vec::new() }
    }

    fn configure(&mut self, rule: &str) {
        self.node = self.fixture.node(&format!("[[tables]]\ntopics = 'bank.*'\n{rule}"));
    }

    /// Runs the mirror once, without archiving the pending events first.
    async fn run(&self) -> Outcome {
        self.node.run(&[&MIRROR[..], &self.flags].concat()).await
    }

    /// Archives all pending events, and runs the mirror once without checking its outcome.
    async fn try_mirror(&mut self) -> Outcome {
        self.source.archive_some(&self.fixture, |_, pending| pending).await;
        self.run().await
    }

    /// Archives and mirrors all pending events, and asserts that the tables equal the source's.
    async fn mirror(&mut self) {
        let outcome = self.try_mirror().await.succeeded();
        assert_eq!(self.current_states(None).await, self.source.dump(), "{}", outcome.stderr);
    }

    fn columns(&self, table: &str) -> String {
        self.source.tables[table].columns.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(" ")
    }

    async fn rows(&self, table: &str, columns: &str) -> Vec<String> {
        sorted_rows(&self.fixture.table(table), None, columns).await
    }

    /// Returns these columns of a table's change log, in sequence order.
    async fn changes(&self, table: &str, columns: &str) -> Vec<String> {
        let log = change_log_rows(&self.fixture.table(&format!("{table}_changes")), None, columns).await;
        log.into_iter().map(|row| row.join("|")).collect()
    }

    /// Reads each current-state table at its snapshot in `pins`, or at its current snapshot if `pins` is `None`.
    async fn current_states(&self, pins: Option<&BTreeMap<String, i64>>) -> Dump {
        let mut dump = Dump::new();
        for name in self.source.tables.keys() {
            let table = self.fixture.table_if_any(name);
            let pin = table
                .as_ref()
                .and_then(|table| pins.map_or(table.0.current_snapshot_id(), |pins| pins.get(name).copied()));
            let rows =
                if pin.is_some() { sorted_rows(&table.unwrap(), pin, &self.columns(name)).await } else { Vec::new() };
            dump.insert(name.clone(), rows);
        }
        dump
    }

    /// Computes each table's rows by replaying its change log, as of the snapshots in `pins`.
    async fn replay_change_logs(&self, pins: &BTreeMap<String, i64>) -> Dump {
        let mut dump = Dump::new();
        for (name, relation) in &self.source.tables {
            let changes = format!("{name}_changes");
            let mut rows = BTreeMap::new();
            if let Some(pin) = pins.get(&changes) {
                for row in change_log_rows(
                    &self.fixture.table(&changes),
                    Some(*pin),
                    &format!("cdc_op {}", self.columns(name)),
                )
                .await
                {
                    match (&*row[0], row[1..=relation.key].to_vec()) {
                        ("t", _) => rows.clear(),
                        ("d", key) => drop(rows.remove(&key)),
                        (_, key) => drop(rows.insert(key, row[1..].join("|"))),
                    }
                }
            }
            let mut rows: Vec<String> = rows.into_values().collect();
            rows.sort();
            dump.insert(name.clone(), rows);
        }
        dump
    }

    /// Asserts that, at each entry of the meta log, the tables equal the source's at that entry's LSN. Returns the
    /// number of entries.
    async fn assert_history(&self) -> usize {
        let entries = self.fixture.table("meta_log").cells(None, "batch lsn applied_lsn snapshots").await;
        let mut numbers: Vec<usize> = entries.iter().map(|entry| entry[0].parse().unwrap()).collect();
        numbers.sort();
        assert_eq!(numbers, (1..=entries.len()).collect::<Vec<_>>());
        for entry in &entries {
            let pins = entry[3].trim_matches(['{', '}']).split(", ").filter_map(|pin| pin.split_once(": "));
            let pins = pins.map(|(name, id)| (name.into(), id.parse().unwrap())).collect();
            // An entry has no LSN if the change logs are not all at the same position.
            let logs = (entry[1] != "null").then_some((&entry[1], self.replay_change_logs(&pins).await));
            for (lsn, found) in logs.into_iter().chain([(&entry[2], self.current_states(Some(&pins)).await)]) {
                let expected = lsn.parse().map_or(Dump::new(), |lsn| self.source.history[&lsn].clone());
                let with_rows = |dump: Dump| dump.into_iter().filter(|(_, rows)| !rows.is_empty()).collect::<Dump>();
                assert_eq!(with_rows(found), with_rows(expected), "{entry:?}");
            }
        }
        entries.len()
    }
}

/// Starts a mock REST catalog, and configures the mirror to use it.
async fn use_mock_catalog(cdc: &mut CdcFixture, catalog: MockCatalog) -> MockServer<MockCatalog> {
    let location = format!("file://{}", cdc.fixture.dir.path().display());
    let catalog = MockServer::start(MockCatalog { location, ..catalog }).await;
    cdc.node = cdc.fixture.node("").set("catalog", "url", catalog.url.as_str());
    catalog
}

async fn sorted_rows(table: &Table, snapshot: Option<i64>, columns: &str) -> Vec<String> {
    let mut rows: Vec<String> = table.cells(snapshot, columns).await.into_iter().map(|row| row.join("|")).collect();
    rows.sort();
    rows
}

/// Returns a change log's rows in order, and asserts that their sequence numbers have no gaps.
async fn change_log_rows(table: &Table, snapshot: Option<i64>, columns: &str) -> Vec<Vec<String>> {
    let mut rows = table.cells(snapshot, &format!("cdc_sequence {columns}")).await;
    rows.sort_by_key(|row| row[0].parse::<usize>().unwrap());
    assert!(rows.iter().zip(1..).all(|(row, sequence)| row[0] == format!("{sequence}")), "{rows:?}");
    rows.into_iter().map(|row| row[1..].to_vec()).collect()
}
