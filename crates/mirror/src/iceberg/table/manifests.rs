//! Reads and writes a table's manifests and manifest lists.

use std::sync::Arc;

use coldlog_common::error::{Error, Kind, Result};
use iceberg::{
    io::FileIO,
    spec,
    spec::{
        DataFile, FormatVersion, ManifestContentType, ManifestEntry, ManifestFile, ManifestList, ManifestListWriter,
        ManifestStatus, ManifestWriter, ManifestWriterBuilder, PartitionSpec, SchemaRef, Snapshot,
    },
};
use uuid::Uuid;

use super::Table;
use crate::{blocking_pool::block_on, iceberg::catalog::files::UncommittedFiles, library_errors::iceberg_error};

/// The contents of a manifest file.
pub struct Manifest {
    pub schema: SchemaRef,
    pub spec: PartitionSpec,
    pub entries: Vec<ManifestEntry>,
}

fn damaged(path: &str) -> impl Fn(iceberg::Error) -> Error {
    move |error| Error::new(Kind::DataLoss, format!("{path} is damaged: {error}; restore it, or roll the table back"))
}

impl Table {
    /// Reads a snapshot's manifest list.
    pub fn manifests_of(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        let path = snapshot.manifest_list();
        let list =
            ManifestList::parse_with_version(&self.files().read(path)?, FormatVersion::V2).map_err(damaged(path))?;
        Ok(list.consume_entries().into_iter().collect())
    }

    pub fn current_manifests(&self) -> Result<Vec<ManifestFile>> {
        self.metadata().current_snapshot().map_or(Ok(Vec::new()), |snapshot| self.manifests_of(snapshot))
    }

    /// Reads a manifest as it is stored, without the values that its entries inherit from the manifest list.
    pub fn manifest_at(&self, path: &str) -> Result<Manifest> {
        let (entries, metadata) =
            spec::Manifest::parse_avro(&self.files().read(path)?).map_err(damaged(path))?.into_parts();
        Ok(Manifest {
            schema: metadata.schema,
            spec: metadata.partition_spec,
            entries: entries.into_iter().map(Arc::unwrap_or_clone).collect(),
        })
    }

    /// Reads a manifest, and fills in the snapshot ids and sequence numbers that its entries inherit.
    pub fn manifest(&self, manifest_file: &ManifestFile) -> Result<Manifest> {
        let mut manifest = self.manifest_at(&manifest_file.manifest_path)?;
        for entry in &mut manifest.entries {
            entry.snapshot_id.get_or_insert(manifest_file.added_snapshot_id);
            if entry.status == ManifestStatus::Added || manifest_file.sequence_number == 0 {
                entry.sequence_number.get_or_insert(manifest_file.sequence_number);
                entry.file_sequence_number.get_or_insert(manifest_file.sequence_number);
            }
        }
        Ok(manifest)
    }

    /// Returns the files that a manifest adds or keeps.
    pub fn live_files(&self, manifest_file: &ManifestFile) -> Result<Vec<DataFile>> {
        let entries = self.manifest(manifest_file)?.entries.into_iter();
        Ok(entries.filter(ManifestEntry::is_alive).map(|entry| entry.data_file).collect())
    }

    /// Writes a manifest with the entries that `fill` adds.
    pub fn write_manifest(
        &self,
        uncommitted: &mut UncommittedFiles,
        snapshot_id: Option<i64>,
        (schema, spec, content): (&SchemaRef, &PartitionSpec, ManifestContentType),
        fill: impl FnOnce(&mut ManifestWriter) -> iceberg::Result<()>,
    ) -> Result<ManifestFile> {
        // The iceberg crate writes only through its own `FileIO`, so the manifest is built in memory.
        let memory = FileIO::new_with_memory();
        let path = uncommitted.add(&format!("metadata/{}-m0.avro", Uuid::now_v7()));
        let builder = ManifestWriterBuilder::new(
            memory.new_output(&path).map_err(iceberg_error)?,
            snapshot_id,
            schema.clone(),
            spec.clone(),
        );
        let mut writer = match content {
            ManifestContentType::Data => builder.build_v2_data(),
            ManifestContentType::Deletes => builder.build_v2_deletes(),
        };
        fill(&mut writer).map_err(iceberg_error)?;
        let manifest_file = block_on(writer.write_manifest_file()).map_err(iceberg_error)?;
        self.files()
            .put(&path, block_on(memory.new_input(&path).map_err(iceberg_error)?.read()).map_err(iceberg_error)?)?;
        Ok(manifest_file)
    }

    /// Writes the manifest list of the next snapshot, and returns its path.
    pub(super) fn write_manifest_list(
        &self,
        uncommitted: &mut UncommittedFiles,
        snapshot_id: i64,
        manifests: impl Iterator<Item = ManifestFile>,
    ) -> Result<String> {
        let path = uncommitted.add(&format!("metadata/snap-{snapshot_id}-1-{}.avro", Uuid::now_v7()));
        let memory = FileIO::new_with_memory();
        let metadata = self.metadata();
        let output = block_on(memory.new_output(&path).map_err(iceberg_error)?.writer()).map_err(iceberg_error)?;
        let mut writer = ManifestListWriter::v2(
            output,
            snapshot_id,
            metadata.current_snapshot_id(),
            metadata.next_sequence_number(),
        );
        writer.add_manifests(manifests).map_err(iceberg_error)?;
        block_on(writer.close()).map_err(iceberg_error)?;
        self.files()
            .put(&path, block_on(memory.new_input(&path).map_err(iceberg_error)?.read()).map_err(iceberg_error)?)
            .map(|()| path)
    }
}
