//! Merges small data files and small manifests, in one snapshot that changes no row.

use std::collections::{HashMap, HashSet};

use coldlog_common::{
    error::{Result, bail},
    memory_budget::OverBudget,
};
use iceberg::spec::{ManifestContentType, ManifestEntry, ManifestFile, Struct};
use tokio_util::sync::CancellationToken;

use crate::iceberg::table::{DataWriter, MANIFEST_BYTES, SnapshotChange, StoredFile, Table, is_own_file};

/// The number of files that makes a merge worthwhile even if the result is below the target size.
pub const MIN_FILES_TO_MERGE: usize = 5;
/// The number of files at which a pass stops choosing more. A short pass wastes little work if its commit fails.
const MAX_FILES_PER_PASS: usize = 1000;
/// A pass stops choosing files once they add up to this multiple of the target file size.
pub const MAX_TARGET_SIZES_PER_PASS: u64 = 4;

/// A cache of the small data files and the delete files in each manifest. Manifests never change, so each is read once.
#[derive(Default)]
pub struct SmallFiles {
    target_bytes: u64,
    manifests: HashMap<String, Vec<SmallFile>>,
    /// The paths of the small files that have large rows. Merging those would take too much memory.
    with_large_rows: HashSet<String>,
}

struct SmallFile {
    path: String,
    bytes: u64,
    rows: u64,
    /// The id of the partition spec, and the partition's values.
    partition: (i32, Struct),
    is_data: bool,
}

/// Returns how many of the smallest files to merge, given their sizes in ascending order.
///
/// Unless the result reaches `target`, the largest merged file is at most half as large as the others together. Each
/// merge thus at least triples a file's size, so no byte is rewritten more than a few times.
pub fn count_to_merge(sizes: impl Iterator<Item = u64>, target: u64) -> usize {
    let mut sum = 0;
    let mut count = 0;
    for (at, size) in sizes.enumerate().take(MAX_FILES_PER_PASS) {
        let is_full = sum + size >= target;
        if at + 1 >= MIN_FILES_TO_MERGE && size <= sum / 2 || at > 0 && is_full {
            count = at + 1;
        }
        if is_full {
            break;
        }
        sum += size;
    }
    count
}

/// Runs one compaction pass. Returns true if it committed a snapshot, or found files that later passes must leave out.
pub fn pass(table: &mut Table, small: &mut SmallFiles, stopping: &CancellationToken) -> Result<bool> {
    let current = table.current_manifests()?;
    let mut change = SnapshotChange::new(table);
    small.refresh(table, &current)?;
    let mut removed = HashSet::new();
    let mut with_large_rows = Vec::new();
    let mut bytes = 0;
    for files in small.groups(table) {
        if stopping.is_cancelled()
            || removed.len() >= MAX_FILES_PER_PASS
            || bytes >= small.target_bytes.saturating_mul(MAX_TARGET_SIZES_PER_PASS)
        {
            break;
        }
        let files = rewrite(table, &files, &mut change, &mut with_large_rows)?;
        bytes += files.iter().map(|file| file.bytes).sum::<u64>();
        removed.extend(files.iter().map(|file| file.path.clone()));
    }
    let has_set_files_aside = !with_large_rows.is_empty();
    small.with_large_rows.extend(with_large_rows);
    let data_manifests = current.iter().filter(|manifest_file| manifest_file.content == ManifestContentType::Data);
    let loses_files = |manifest_file: &&ManifestFile| {
        small
            .manifests
            .get(&manifest_file.manifest_path)
            .into_iter()
            .flatten()
            .any(|file| removed.contains(file.path.as_str()))
    };
    let (mut rewritten, mut others): (Vec<_>, Vec<_>) = data_manifests.partition(loses_files);
    others.retain(|manifest_file| {
        manifest_file.partition_spec_id == table.metadata().default_partition_spec_id()
            && (manifest_file.manifest_length as u64) < MANIFEST_BYTES / 2
    });
    others.sort_by_key(|manifest_file| manifest_file.manifest_length);
    rewritten.extend(
        &others
            [..count_to_merge(others.iter().map(|manifest_file| manifest_file.manifest_length as u64), MANIFEST_BYTES)],
    );
    if rewritten.is_empty() || stopping.is_cancelled() {
        return Ok(has_set_files_aside);
    }
    change.replace(table, &rewritten, &|path| removed.contains(path))?;
    // Without this check, manifests that cannot be merged would be rewritten forever.
    if removed.is_empty() && change.manifests.len() >= rewritten.len() {
        return Ok(has_set_files_aside);
    }
    table.publish(change, None, |_, _| true)
}

impl SmallFiles {
    fn refresh(&mut self, table: &Table, current: &[ManifestFile]) -> Result<()> {
        let target_bytes = table.target_file_bytes();
        let mut old = std::mem::replace(self, Self { target_bytes, ..Self::default() });
        for manifest_file in current {
            let files =
                match old.manifests.remove(&manifest_file.manifest_path).filter(|_| old.target_bytes == target_bytes) {
                    Some(files) => files,
                    None => {
                        let is_data = manifest_file.content == ManifestContentType::Data;
                        let is_small = |entry: &ManifestEntry| {
                            is_own_file(entry.file_path()) && entry.file_size_in_bytes() < target_bytes / 2
                        };
                        let entries = table
                            .manifest(manifest_file)?
                            .entries
                            .into_iter()
                            .filter(|entry| entry.is_alive() && (!is_data || is_small(entry)));
                        let file = |entry: ManifestEntry| SmallFile {
                            path: entry.file_path().into(),
                            bytes: entry.file_size_in_bytes(),
                            rows: entry.record_count(),
                            partition: (manifest_file.partition_spec_id, entry.data_file.partition().clone()),
                            is_data,
                        };
                        entries.map(file).collect()
                    }
                };
            self.with_large_rows.extend(files.iter().filter_map(|file| old.with_large_rows.take(&file.path)));
            self.manifests.insert(manifest_file.manifest_path.clone(), files);
        }
        Ok(())
    }

    /// Returns the groups of files to merge. Partitions with delete files are skipped, since a rewrite would bring
    /// their deleted rows back.
    fn groups(&self, table: &Table) -> Vec<Vec<&SmallFile>> {
        let mut partitions = HashMap::<_, Vec<&SmallFile>>::new();
        let mergeable = self.manifests.values().flatten().filter(|file| !self.with_large_rows.contains(&file.path));
        mergeable.for_each(|file| partitions.entry(&file.partition).or_default().push(file));
        let is_global = |file: &SmallFile| {
            table.metadata().partition_spec_by_id(file.partition.0).is_none_or(|spec| spec.is_unpartitioned())
        };
        // After a column is widened, the same partition value can be an int in one file and a long in another.
        let partition_key =
            |file: &SmallFile| (file.partition.0, format!("{:?}", file.partition.1).replace("Long", "Int"));
        let deletes: Vec<&SmallFile> = self.manifests.values().flatten().filter(|file| !file.is_data).collect();
        if deletes.iter().any(|file| is_global(file)) {
            return Vec::new();
        }
        let with_deletes: HashSet<_> = deletes.into_iter().map(partition_key).collect();
        let group = |mut files: Vec<_>| {
            files.sort_by_key(|file: &&SmallFile| file.bytes);
            files.truncate(count_to_merge(files.iter().map(|file| file.bytes), self.target_bytes / 4 * 3));
            // Paths sort by age, which keeps offsets and times close together.
            files.sort_by_key(|file| &file.path);
            Some(files).filter(|files| {
                files
                    .first()
                    .is_some_and(|first| !with_deletes.contains(&partition_key(first)) && is_writable(table, first))
            })
        };
        partitions.into_values().filter_map(group).collect()
    }
}

/// Returns false if the file's partition column has since been dropped or widened.
fn is_writable(table: &Table, file: &SmallFile) -> bool {
    let metadata = table.metadata();
    let (spec_id, values) = &file.partition;
    let kinds =
        metadata.partition_spec_by_id(*spec_id).and_then(|spec| spec.partition_type(metadata.current_schema()).ok());
    kinds.is_some_and(|kinds| {
        let values = values.iter().map(|value| value.and_then(|value| value.as_primitive_literal()));
        kinds.fields().iter().zip(values).all(|(field, value)| {
            value.is_none_or(|value| field.field_type.as_primitive_type().is_some_and(|kind| kind.compatible(&value)))
        })
    })
}

/// Merges the files, except those with large rows, whose paths it adds to `with_large_rows`. Returns the merged files.
fn rewrite<'f>(
    table: &Table,
    files: &[&'f SmallFile],
    change: &mut SnapshotChange,
    with_large_rows: &mut Vec<String>,
) -> Result<Vec<&'f SmallFile>> {
    let mut merged = Vec::new();
    let Some((spec_id, partition)) = files.first().map(|file| &file.partition) else { return Ok(merged) };
    let Some(spec) = table.metadata().partition_spec_by_id(*spec_id) else {
        bail!(Refused, "partition spec {spec_id} no longer exists")
    };
    let mut writer = DataWriter::new(table, spec)?.without_target();
    let schema = writer.arrow.clone();
    for file in files {
        let stored = StoredFile { path: file.path.clone(), bytes: file.bytes, rows: file.rows };
        match stored.read_unless_large(table, &schema, |_, rows| writer.encode(partition, &rows)) {
            Err(error) if OverBudget::caused(&error) => with_large_rows.push(file.path.clone()),
            outcome => merged.push(outcome.map(|()| *file)?),
        }
    }
    if merged.len() < 2 {
        return Ok(Vec::new());
    }
    change.add(table, writer.finish_rewrite(merged.iter().map(|file| file.rows).sum())?)?;
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_ends_in_files_near_the_target_with_few_rewrites() {
        let target = 10_000;
        let mut files = Vec::new();
        let mut rewritten = 0;
        for _ in 0..50_000 {
            files.push(1);
            files.sort();
            let count = count_to_merge(files.iter().copied().filter(|size| *size < target / 2), target / 4 * 3);
            let merged: u64 = files.drain(..count).sum();
            files.extend((merged > 0).then_some(merged));
            rewritten += merged;
        }
        let (large, small): (Vec<u64>, Vec<u64>) = files.iter().partition(|size| **size >= target / 2);
        assert!(large.iter().all(|size| *size <= target / 4 * 5) && small.len() < 25, "{files:?}");
        assert!(rewritten < 50_000 * 9, "{rewritten}");
    }
}
