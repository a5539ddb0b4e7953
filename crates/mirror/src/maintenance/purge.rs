//! Rewrites the files that have many deleted rows, and merges the delete files, in one snapshot that changes no row.

use std::collections::{BTreeSet, HashSet};

use arrow_array::BooleanArray;
use arrow_select::filter::filter_record_batch;
use coldlog_common::error::{Result, bail};
use iceberg::spec::{ManifestContentType, Struct};
use tokio_util::sync::CancellationToken;

use super::compact::{MAX_TARGET_SIZES_PER_PASS, MIN_FILES_TO_MERGE, count_to_merge};
use crate::{
    iceberg::{
        progress::Progress,
        table::{
            CommitOutcome, DataWriter, DeleteWriter, SnapshotChange, StoredFile, Table, TableCommit, TableContents,
            publish_together,
        },
    },
    library_errors::arrow_error,
};

/// A file is rewritten once at least one in this many of its rows is deleted.
const ROWS_PER_DELETED_ROW: usize = 4;

/// Runs one purge pass on an unpartitioned table. Returns true if it committed a snapshot.
pub fn pass(table: &mut Table, stopping: &CancellationToken) -> Result<bool> {
    let has_deletes = |manifest_file: &iceberg::spec::ManifestFile| {
        manifest_file.content == ManifestContentType::Deletes
            && (manifest_file.has_added_files() || manifest_file.has_existing_files())
    };
    if !table.current_manifests()?.iter().any(has_deletes) {
        return Ok(false);
    }
    let contents = TableContents::of(table)?;
    let files: Vec<&StoredFile> = contents.data.iter().map(|(file, _)| file).collect();
    let living = contents.live_rows(table, &files)?;
    let target = table.target_file_bytes();
    let has_many_deletes =
        |at: &usize| (living[*at].len() - living[*at].count_set_bits()) * ROWS_PER_DELETED_ROW >= living[*at].len();
    let mut small: Vec<usize> = (0..files.len()).filter(|at| files[*at].bytes < target / 2).collect();
    small.sort_by_key(|at| files[*at].bytes);
    small.truncate(count_to_merge(small.iter().map(|at| files[*at].bytes), target / 4 * 3));
    let mut chosen = BTreeSet::new();
    let mut bytes = 0;
    for at in small.into_iter().chain((0..files.len()).filter(has_many_deletes)) {
        if bytes < target.saturating_mul(MAX_TARGET_SIZES_PER_PASS) && chosen.insert(at) {
            bytes += files[at].bytes;
        }
    }
    if chosen.is_empty() && contents.deletes.len() < MIN_FILES_TO_MERGE {
        return Ok(false);
    }
    let mut change = SnapshotChange::new(table);
    let mut deletes = DeleteWriter::new(table)?;
    let mut writer = DataWriter::new(table, table.metadata().default_partition_spec())?;
    let schema = writer.arrow.clone();
    let mut expected = 0;
    for (at, (file, living)) in files.iter().zip(&living).enumerate() {
        if stopping.is_cancelled() {
            return Ok(false);
        }
        if !chosen.contains(&at) {
            deletes.write(&file.path, (!living).set_indices().map(|position| Ok(position as i64)))?;
        } else if living.count_set_bits() > 0 {
            expected += living.count_set_bits() as u64;
            file.read_to_copy(table, &schema, |before, rows| {
                if before as usize + rows.num_rows() > living.len() {
                    bail!(DataLoss, "{} has more rows than its manifest says", file.path);
                }
                let kept = BooleanArray::from(living.slice(before as usize, rows.num_rows()));
                writer.encode(&Struct::empty(), &filter_record_batch(&rows, &kept).map_err(arrow_error)?)
            })?;
        }
    }
    change.add(table, writer.finish_rewrite(expected)?)?;
    deletes.finish(table, &mut change)?;
    let removed: HashSet<&str> =
        chosen.iter().map(|at| files[*at]).chain(&contents.deletes).map(|file| file.path.as_str()).collect();
    let touched: HashSet<usize> = chosen.iter().map(|at| contents.data[*at].1).collect();
    let manifests: Vec<_> = (contents.manifests.iter().enumerate())
        .filter(|(at, manifest_file)| touched.contains(at) || manifest_file.content == ManifestContentType::Deletes)
        .map(|(_, manifest_file)| manifest_file)
        .collect();
    change.replace(table, &manifests, &|path| removed.contains(path))?;
    let progress = Progress::of(table)?;
    Ok(publish_together(vec![TableCommit { table, change, progress }])? != CommitOutcome::LostConflict)
}
