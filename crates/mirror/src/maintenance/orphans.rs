//! Finds the files under a table's location that no snapshot uses. It fails if it cannot be sure which files are in
//! use.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Context, Result, bail},
    runtime,
};
use coldlog_store::Filter;
use serde::Serialize;

use crate::{
    blocking_pool::block_on,
    dead_letter,
    iceberg::{
        catalog::{TableName, version_hint},
        lakehouse::Lakehouse,
        layout::FORMAT,
        progress::Progress,
        table::Table,
    },
};

const METADATA: &str = ".metadata.json";
/// Files with other extensions do not belong to Iceberg, and are never deleted.
const EXTENSIONS: [&str; 6] = [".parquet", ".avro", ".orc", ".puffin", ".stats", METADATA];
const DELETE_TIMEOUT: Duration = Duration::from_secs(120);

/// A file under a table's location that the table does not use.
#[derive(Serialize)]
pub struct Orphan {
    /// The file's full path.
    pub path: String,
    /// The file's size.
    pub bytes: u64,
    /// The time of the last modification, in milliseconds since the Unix epoch.
    pub modified_ms: i64,
}

/// Returns the table's orphan files that are older than `grace`. With `apply`, it also deletes them.
pub fn orphans(lakehouse: &Arc<Lakehouse>, name: &TableName, grace: Duration, apply: bool) -> Result<Vec<Orphan>> {
    let Some(mut table) = Table::load(lakehouse, name)? else { bail!(NotFound, "the catalog has no table {name}") };
    if table.version.is_in_nessie() {
        bail!(
            Refused,
            "{name} is in Nessie, whose other commits and branches may use any of its files; use `nessie-gc`"
        );
    }
    if table.files().is_in_table_bucket() {
        bail!(Refused, "{name} is in S3 Tables, which removes unused files itself; see the table bucket's maintenance");
    }
    if table.property(FORMAT).is_none() || table.property("gc.enabled") == Some("false") {
        bail!(Refused, "{name} is not a mirror's table, or has gc.enabled = false");
    }
    let files = table.files().clone();
    let mut keys = BTreeSet::new();
    let mut directories = vec![String::new()];
    while let Some(directory) = directories.pop() {
        for key in
            block_on(files.store()?.list(&directory, Filter::All))?.into_iter().map(|name| format!("{directory}{name}"))
        {
            if key.ends_with('/') {
                directories.push(key);
            } else if EXTENSIONS.iter().any(|extension| key.ends_with(extension)) {
                keys.insert(key);
            }
        }
    }
    // List staged files before the reload, so that dead-letter rows are seen either as staged or as committed.
    let staged = staged(&table)?;
    table.reload()?;
    for path in live(&table)?.into_iter().chain(staged) {
        keys.remove(files.key(&path).context("cannot tell which files are in use")?);
    }
    let mut orphans = Vec::new();
    let newest_ms = runtime::now_ms().saturating_sub_unsigned(grace.as_millis() as u64);
    for key in keys {
        let path = files.path(&key);
        let Some(status) = block_on(files.store()?.status_if_exists(&key))? else { continue };
        if key.ends_with(METADATA) {
            let owner =
                serde_json::from_slice::<serde_json::Value>(&files.read(&path)?).unwrap_or_default()["table-uuid"]
                    .take();
            if owner.as_str().is_some_and(|uuid| uuid != table.metadata().uuid().to_string()) {
                bail!(
                    Refused,
                    "{path} belongs to another table, which may have more files here; if that table is gone, delete \
                     its metadata"
                );
            }
        }
        orphans.extend(status.modified_ms.filter(|ms| *ms <= newest_ms).map(|modified_ms| Orphan {
            path,
            bytes: status.size,
            modified_ms,
        }));
    }
    if apply {
        // After another engine's commits, the version hint may point to a metadata file that is about to be deleted.
        version_hint::repair(&*lakehouse.catalog, name, &table.version)?;
    }
    let paths: Vec<String> = orphans.iter().filter(|_| apply).map(|orphan| orphan.path.clone()).collect();
    paths.chunks(500).try_for_each(|chunk| files.delete(chunk, DELETE_TIMEOUT)).map(|()| orphans)
}

/// Returns the paths of all files that the table uses, including delete files.
fn live(table: &Table) -> Result<HashSet<String>> {
    let Some(current) = table.version.metadata_file.clone() else {
        bail!(Refused, "the catalog does not name the table's metadata file")
    };
    let metadata = table.metadata();
    let mut live = HashSet::from([current]);
    live.extend(metadata.metadata_log().iter().map(|old| old.metadata_file.clone()));
    live.extend(metadata.statistics_iter().map(|file| file.statistics_path.clone()));
    live.extend(metadata.partition_statistics_iter().map(|file| file.statistics_path.clone()));
    for snapshot in metadata.snapshots() {
        live.insert(snapshot.manifest_list().into());
        for manifest_file in table.manifests_of(snapshot)? {
            if live.insert(manifest_file.manifest_path.clone()) {
                live.extend(
                    table
                        .manifest(&manifest_file)?
                        .entries
                        .iter()
                        .filter(|entry| entry.is_alive())
                        .map(|entry| entry.file_path().into()),
                );
            }
        }
    }
    Ok(live)
}

/// Returns the files that the main table's commits have staged for this dead-letter table.
fn staged(table: &Table) -> Result<Vec<String>> {
    let Some(main) = dead_letter::main_table(table)? else { return Ok(Vec::new()) };
    let mut paths = Vec::new();
    for path in Progress::of(&main)?.staged_dead_letters.into_values() {
        if let Ok(key) = table.files().key(&path)
            && block_on(table.files().store()?.status_if_exists(key))?.is_some()
        {
            paths.extend(table.manifest_at(&path)?.entries.iter().map(|entry| entry.file_path().to_owned()));
            paths.push(path);
        }
    }
    Ok(paths)
}
