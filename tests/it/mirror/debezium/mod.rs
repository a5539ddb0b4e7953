//! `coldlog mirror --format debezium`, against a model of the source.

mod catalogs;
mod columns;
mod commits;
mod refusals;
mod restored;
mod snapshots;
mod source;
mod stream;

use std::collections::BTreeMap;

use self::source::{Dump, Source};
use super::lake::{Lake, Table};
use crate::support::node::{Node, Outcome};

const MIRROR: [&str; 6] = ["mirror", "bank.*", "--format", "debezium", "--unchecked-source", "--once"];

struct Bank {
    lake: Lake,
    source: Source,
    /// Its data dir lasts from one run to the next.
    node: Node,
    flags: Vec<&'static str>,
}

impl Bank {
    async fn new(partitions: i32, tables: &[&str]) -> Self {
        let lake = Lake::new().await;
        Self { node: lake.node(""), lake, source: Source::new(partitions, tables), flags: Vec::new() }
    }

    fn configure(&mut self, rule: &str) {
        self.node = self.lake.node(&format!("[[tables]]\ntopics = 'bank.*'\n{rule}"));
    }

    async fn run(&self) -> Outcome {
        self.node.run(&[&MIRROR[..], &self.flags].concat()).await
    }

    async fn try_mirror(&mut self) -> Outcome {
        self.source.archive_some(&self.lake, |_, waiting| waiting).await;
        self.run().await
    }

    /// And sees that the tables equal the source's.
    async fn mirror(&mut self) {
        let outcome = self.try_mirror().await.succeeded();
        assert_eq!(self.states(None).await, self.source.dump(), "{}", outcome.stderr);
    }

    fn columns(&self, table: &str) -> String {
        self.source.tables[table].columns.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(" ")
    }

    async fn rows(&self, table: &str, columns: &str) -> Vec<String> {
        sorted(&self.lake.table(table), None, columns).await
    }

    /// In order.
    async fn changes(&self, table: &str, columns: &str) -> Vec<String> {
        let log = log(&self.lake.table(&format!("{table}_changes")), None, columns).await;
        log.into_iter().map(|row| row.join("|")).collect()
    }

    async fn states(&self, pins: Option<&BTreeMap<String, i64>>) -> Dump {
        let mut dump = Dump::new();
        for name in self.source.tables.keys() {
            let table = self.lake.table_if_any(name);
            let pin = table
                .as_ref()
                .and_then(|table| pins.map_or(table.0.current_snapshot_id(), |pins| pins.get(name).copied()));
            let rows = if pin.is_some() { sorted(&table.unwrap(), pin, &self.columns(name)).await } else { Vec::new() };
            dump.insert(name.clone(), rows);
        }
        dump
    }

    /// What the change logs add up to.
    async fn replayed(&self, pins: &BTreeMap<String, i64>) -> Dump {
        let mut dump = Dump::new();
        for (name, relation) in &self.source.tables {
            let changes = format!("{name}_changes");
            let mut rows = BTreeMap::new();
            if let Some(pin) = pins.get(&changes) {
                for row in log(&self.lake.table(&changes), Some(*pin), &format!("cdc_op {}", self.columns(name))).await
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

    /// At each entry of the meta log, the tables are the source's as of its position. Gives how many there are.
    async fn check_history(&self) -> usize {
        let entries = self.lake.table("meta_log").cells(None, "batch lsn applied_lsn snapshots").await;
        let mut numbers: Vec<usize> = entries.iter().map(|entry| entry[0].parse().unwrap()).collect();
        numbers.sort();
        assert_eq!(numbers, (1..=entries.len()).collect::<Vec<_>>());
        for entry in &entries {
            let pins = entry[3].trim_matches(['{', '}']).split(", ").filter_map(|pin| pin.split_once(": "));
            let pins = pins.map(|(name, id)| (name.into(), id.parse().unwrap())).collect();
            // With no position, an entry says that the logs are uneven.
            let logs = (entry[1] != "null").then_some((&entry[1], self.replayed(&pins).await));
            for (lsn, found) in logs.into_iter().chain([(&entry[2], self.states(Some(&pins)).await)]) {
                let then = lsn.parse().map_or(Dump::new(), |lsn| self.source.history[&lsn].clone());
                let with_rows = |dump: Dump| dump.into_iter().filter(|(_, rows)| !rows.is_empty()).collect::<Dump>();
                assert_eq!(with_rows(found), with_rows(then), "{entry:?}");
            }
        }
        entries.len()
    }
}

async fn sorted(table: &Table, snapshot: Option<i64>, columns: &str) -> Vec<String> {
    let mut rows: Vec<String> = table.cells(snapshot, columns).await.into_iter().map(|row| row.join("|")).collect();
    rows.sort();
    rows
}

async fn log(table: &Table, snapshot: Option<i64>, columns: &str) -> Vec<Vec<String>> {
    let mut rows = table.cells(snapshot, &format!("cdc_sequence {columns}")).await;
    rows.sort_by_key(|row| row[0].parse::<usize>().unwrap());
    assert!(rows.iter().zip(1..).all(|(row, sequence)| row[0] == format!("{sequence}")), "{rows:?}");
    rows.into_iter().map(|row| row[1..].to_vec()).collect()
}
