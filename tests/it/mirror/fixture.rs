//! The fixture that the mirror tests share, with helpers that read and alter its Iceberg tables.

use std::{ops::Range, path::PathBuf};

use arrow_cast::display::{ArrayFormatter, FormatOptions};
use bytes::Bytes;
use futures::TryStreamExt;
use iceberg::{
    TableIdent,
    io::FileIO,
    scan::TableScan,
    spec::{
        MAIN_BRANCH, Operation, Snapshot, SnapshotReference, SnapshotRetention, Summary, TableMetadata,
        TableMetadataBuilder,
    },
    table::StaticTable,
};
use rusqlite::Connection;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{
    archive::{Archive, files_under},
    kafka::{batch::Format, log::Log},
    node::{Node, Outcome},
    process::Running,
    sidecar::Sidecar,
    wait::until,
};

/// An archive with a running sidecar, and a SQLite catalog for the tables that are mirrored from it.
pub struct MirrorFixture {
    pub archive: Archive,
    pub sidecar: Sidecar,
    /// The directory that holds the catalog and the tables.
    pub dir: TempDir,
}

/// A table's metadata at the time it was loaded.
pub struct Table(pub TableMetadata);

/// Appends a batch with these values, and returns its offsets. The value "tombstone" stands for a null value.
pub fn append_values(log: &mut Log, values: impl IntoIterator<Item = impl Into<Bytes>>) -> Range<i64> {
    let start = log.end;
    let values: Vec<Bytes> = values.into_iter().map(Into::into).collect();
    let mut records = log.next_records(values.len() as i64);
    records
        .iter_mut()
        .zip(values)
        .for_each(|(record, value)| record.value = Some(value).filter(|value| value != "tombstone"));
    start..log.push(Format::PLAIN, &records).end
}

impl MirrorFixture {
    pub async fn new() -> Self {
        let archive = Archive::directory().await;
        Self { sidecar: archive.sidecar().await, archive, dir: TempDir::with_prefix("호수 ").unwrap() }
    }

    pub fn catalog_file(&self) -> PathBuf {
        self.dir.path().join("catalog.db")
    }

    /// Returns a node that uses this archive and catalog. `tables` is TOML to add to its configuration.
    pub fn node(&self, tables: &str) -> Node {
        let url = format!("sqlite:///{}", self.catalog_file().display());
        self.archive.node().set("catalog", "url", url).set("control", "interval", "100ms").with(tables)
    }

    /// Appends `count` generated records to the log, and archives them as one segment.
    pub async fn add(&self, log: &mut Log, count: i64) {
        let start = log.end;
        self.sidecar.roll(log.append(count), start..start + count).await.unwrap();
    }

    /// Appends records with these values to the log, and archives them as one segment.
    pub async fn add_values(&self, log: &mut Log, values: impl IntoIterator<Item = impl Into<Bytes>>) {
        let offsets = append_values(log, values);
        self.sidecar.roll(log, offsets).await.unwrap();
    }

    /// Runs `coldlog mirror --once` without checking its outcome.
    pub async fn try_mirror(&self, tables: &str, args: &[&str]) -> Outcome {
        self.node(tables).run(&[&["mirror", "--once", "--json"], args].concat()).await
    }

    /// Runs `coldlog mirror --once`, and returns its JSON totals for the first table. Asserts that the table is
    /// complete, and that the exit code is 1 if there were bad records and 0 otherwise.
    pub async fn mirror(&self, tables: &str, args: &[&str]) -> Value {
        let outcome = self.try_mirror(tables, args).await;
        let has_bad_records = outcome.stderr.contains("most frequent causes");
        let totals = outcome.exited(has_bad_records.into(), &[]).json()["tables"][0].take();
        assert!(totals["complete"] == true && (totals["bad_records"] != 0) == has_bad_records, "{totals}");
        totals
    }

    /// Starts a mirror that keeps running.
    pub async fn start_mirror(&self, tables: &str, args: &[&str]) -> Running {
        start_mirror(self.node(tables), args).await
    }

    fn metadata_file(&self, table: &str) -> Option<String> {
        let query = "SELECT metadata_location FROM iceberg_tables WHERE catalog_name = 'coldlog' AND table_name = ?1";
        Connection::open(self.catalog_file()).unwrap().query_row(query, [table], |row| row.get(0)).ok()
    }

    pub fn table_if_any(&self, table: &str) -> Option<Table> {
        let json = std::fs::read(self.metadata_file(table)?.trim_start_matches("file://")).ok()?;
        Some(Table(serde_json::from_slice(&json).unwrap()))
    }

    pub fn table(&self, table: &str) -> Table {
        self.table_if_any(table).unwrap_or_else(|| panic!("there is no table {table}"))
    }

    pub async fn await_rows(&self, table: &str, count: u64) {
        let has_rows = async || self.table_if_any(table).is_some_and(|table| table.total("records") >= count);
        until(&format!("{count} rows in {table}"), has_rows).await;
    }

    /// Commits a snapshot as another engine would. It has the same files as the snapshot `files_of`.
    pub fn add_foreign_snapshot(&self, table: &str, id: i64, operation: Operation, files_of: i64) {
        self.add_snapshot(table, id, Summary { operation, additional_properties: Default::default() }, files_of);
    }

    pub fn add_snapshot(&self, table: &str, id: i64, summary: Summary, files_of: i64) {
        let metadata = self.table(table).0;
        let list = metadata.snapshot_by_id(files_of).unwrap().manifest_list();
        let copy = format!("{list}-{id}.avro");
        std::fs::copy(list.trim_start_matches("file://"), copy.trim_start_matches("file://")).unwrap();
        let snapshot = Snapshot::builder().with_snapshot_id(id).with_parent_snapshot_id(metadata.current_snapshot_id());
        let snapshot = snapshot
            .with_sequence_number(metadata.next_sequence_number())
            .with_timestamp_ms(metadata.last_updated_ms());
        let snapshot =
            snapshot.with_manifest_list(copy).with_schema_id(metadata.current_schema_id()).with_summary(summary);
        self.alter(table, |table| table.set_branch_snapshot(snapshot.build(), MAIN_BRANCH));
    }

    pub fn roll_back(&self, table: &str, snapshot_id: i64) {
        let reference = SnapshotReference::new(snapshot_id, SnapshotRetention::branch(None, None, None));
        self.alter(table, |table| table.set_ref(MAIN_BRANCH, reference));
    }

    pub fn rename_table(&self, table: &str, name: &str) {
        let update = "UPDATE iceberg_tables SET table_name = ?2 WHERE table_name = ?1";
        assert_eq!(Connection::open(self.catalog_file()).unwrap().execute(update, [table, name]), Ok(1));
    }

    /// Changes a table's metadata as another engine would.
    pub fn alter(
        &self,
        table: &str,
        change: impl FnOnce(TableMetadataBuilder) -> iceberg::Result<TableMetadataBuilder>,
    ) {
        let builder = self.table(table).0.into_builder(self.metadata_file(table));
        let metadata = change(builder).unwrap().build().unwrap().metadata;
        let path = format!("{}/metadata/{:x}.metadata.json", metadata.location(), rand::random::<u64>());
        std::fs::write(path.trim_start_matches("file://"), serde_json::to_vec(&metadata).unwrap()).unwrap();
        let update = "UPDATE iceberg_tables SET metadata_location = ?1 WHERE table_name = ?2";
        assert_eq!(Connection::open(self.catalog_file()).unwrap().execute(update, [&path, table]), Ok(1));
    }
}

/// Starts a mirror on this node, with a short commit interval and a metrics endpoint.
pub async fn start_mirror(node: Node, args: &[&str]) -> Running {
    Running::spawn(node, "mirror", &[&["--interval", "100ms", "--http", "127.0.0.1:0"], args].concat()).await
}

impl Table {
    /// Returns these columns of each row, joined by `|` and ordered by topic, partition and offset. Bytes are in hex.
    pub async fn rows(&self, columns: &str) -> Vec<String> {
        let mut rows = self.cells(None, &format!("kafka_topic kafka_partition kafka_offset {columns}")).await;
        rows.sort_by_key(|row| (row[0].clone(), [&row[1], &row[2]].map(|number| number.parse::<i64>().unwrap())));
        rows.into_iter().map(|row| row[3..].join("|")).collect()
    }

    /// Scans the given snapshot, or the current one by default.
    pub async fn scan(&self, snapshot: Option<i64>) -> TableScan {
        let name = TableIdent::from_strs(["a", "b"]).unwrap();
        let table = StaticTable::from_metadata(self.0.clone(), name, FileIO::new_with_fs()).await.unwrap();
        snapshot.into_iter().fold(table.scan(), |scan, id| scan.snapshot_id(id)).build().unwrap()
    }

    pub async fn cells(&self, snapshot: Option<i64>, columns: &str) -> Vec<Vec<String>> {
        let batches: Vec<_> = self.scan(snapshot).await.to_arrow().await.unwrap().try_collect().await.unwrap();
        let options = FormatOptions::new().with_null("null");
        let mut rows = Vec::new();
        for batch in batches {
            let cell = |name: &str, row| {
                let column =
                    batch.column_by_name(name).unwrap_or_else(|| panic!("no column {name} in {}", self.columns()));
                ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string()
            };
            rows.extend((0..batch.num_rows()).map(|row| columns.split(' ').map(|name| cell(name, row)).collect()));
        }
        rows
    }

    pub async fn offsets(&self) -> Vec<i64> {
        self.rows("kafka_offset").await.iter().map(|offset| offset.parse().unwrap()).collect()
    }

    pub async fn assert_offsets(&self, expected: impl IntoIterator<Item = i64>) {
        assert_eq!(self.offsets().await, expected.into_iter().collect::<Vec<_>>());
    }

    /// Lists the name and type of each leaf field, leaving out the `kafka_` and `cdc_` columns that the mirror adds.
    pub fn columns(&self) -> String {
        let schema = self.0.current_schema();
        let leaves = schema.field_id_to_name_map().iter().filter_map(|(id, name)| {
            let kind = schema.field_by_id(*id)?.field_type.as_primitive_type()?;
            (!name.starts_with("kafka_") && !name.starts_with("cdc_"))
                .then(|| format!("{name}:{}", kind.to_string().replace(' ', "")))
        });
        let mut leaves: Vec<String> = leaves.collect();
        leaves.sort();
        leaves.join(" ")
    }

    pub fn partitioning(&self) -> Vec<String> {
        let column = |id| self.0.current_schema().name_by_field_id(id).unwrap();
        self.0
            .default_partition_spec()
            .fields()
            .iter()
            .map(|field| format!("{}({})", field.transform, column(field.source_id)))
            .collect()
    }

    /// Returns a `total-` counter from the current snapshot's summary, or 0 if there is no snapshot.
    pub fn total(&self, counter: &str) -> u64 {
        let summary = self.0.current_snapshot().map(|snapshot| &snapshot.summary().additional_properties);
        summary.map_or(0, |summary| summary[&format!("total-{counter}")].parse().unwrap())
    }

    pub fn dir(&self) -> PathBuf {
        self.0.location().trim_start_matches("file://").into()
    }

    /// Lists the files in the table's directory that have this ending, whether or not the table references them.
    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        files_under(&self.dir()).into_iter().filter(|path| path.to_str().unwrap().ends_with(ending)).collect()
    }
}

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
