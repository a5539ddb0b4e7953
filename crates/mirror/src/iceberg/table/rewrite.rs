//! Rewrites manifests, to merge small ones and to remove files from a table.

use coldlog_common::error::Result;
use iceberg::spec::{ManifestContentType, ManifestEntry, ManifestFile, PartitionSpec, SchemaRef};

use super::{Manifest, SnapshotChange, Table};

/// The target size of a merged manifest.
pub const MANIFEST_BYTES: u64 = 2 << 20;

type IsRemoved<'a> = &'a dyn Fn(&str) -> bool;

/// The entries that are collected for one new manifest.
struct MergedManifest {
    schema: SchemaRef,
    spec: PartitionSpec,
    content: ManifestContentType,
    entries: Vec<ManifestEntry>,
    bytes: u64,
}

impl SnapshotChange {
    /// Replaces the manifests with merged ones, in which the files that match `is_removed` are marked as deleted.
    pub fn replace(&mut self, table: &Table, manifests: &[&ManifestFile], is_removed: IsRemoved) -> Result<()> {
        let mut manifests = manifests.to_vec();
        let mut open = None::<MergedManifest>;
        // Data manifests and delete manifests cannot be merged with each other.
        manifests.sort_by_key(|manifest_file| manifest_file.content == ManifestContentType::Deletes);
        for manifest_file in manifests {
            let Manifest { schema, spec, entries } = table.manifest(manifest_file)?;
            let content = manifest_file.content;
            let can_merge = |open: &MergedManifest| {
                open.bytes < MANIFEST_BYTES
                    && (&open.spec, open.content) == (&spec, content)
                    && spec.partition_type(&open.schema).ok() == spec.partition_type(&schema).ok()
            };
            open.take_if(|open| !can_merge(open)).map_or(Ok(()), |full| full.write(table, is_removed, self))?;
            let merged = open.get_or_insert_with(|| MergedManifest {
                schema: schema.clone(),
                spec,
                content,
                entries: Vec::new(),
                bytes: 0,
            });
            if schema.schema_id() > merged.schema.schema_id() {
                merged.schema = schema;
            }
            merged.entries.extend(entries.into_iter().filter(ManifestEntry::is_alive));
            merged.bytes += manifest_file.manifest_length as u64;
            self.replaced.insert(manifest_file.manifest_path.clone());
        }
        open.map_or(Ok(()), |last| last.write(table, is_removed, self))
    }
}

impl MergedManifest {
    /// Writes the manifest. Removed files keep an entry, which other engines use to detect conflicts with their
    /// changes.
    fn write(self, table: &Table, is_removed: IsRemoved, change: &mut SnapshotChange) -> Result<()> {
        if self.entries.is_empty() {
            return Ok(());
        }
        let SnapshotChange { uncommitted, snapshot_id, removed: counts, manifests, .. } = change;
        manifests.push(table.write_manifest(
            uncommitted,
            Some(*snapshot_id),
            (&self.schema, &self.spec, self.content),
            |manifest| {
                self.entries.into_iter().try_for_each(|entry| {
                    let added_by = entry.snapshot_id.unwrap_or_default();
                    let sequence = entry.sequence_number.unwrap_or_default();
                    let file_sequence = entry.file_sequence_number.or(Some(sequence));
                    if !is_removed(entry.file_path()) {
                        return manifest.add_existing_file(entry.data_file, added_by, sequence, file_sequence);
                    }
                    counts.count(&entry.data_file);
                    manifest.add_delete_file(entry.data_file, sequence, file_sequence)
                })
            },
        )?);
        Ok(())
    }
}
