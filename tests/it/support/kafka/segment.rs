//! A closed segment with its index files, and the requests that describe it.

use std::{ops::Range, os::unix::fs::MetadataExt, path::Path};

use bytes::{BufMut, Bytes};
use coldlog::v1::{
    self, CopyHeader, EpochStart, IndexFiles, LocalFile, LogSource, OffsetRange, Partition, RollHeader, Streamed,
    log_source,
};

use super::log::{Batch, Log, random_id};

/// A closed segment, held in memory.
#[derive(Clone)]
pub struct Segment {
    pub partition: Partition,
    pub id: Bytes,
    pub offsets: Range<i64>,
    /// The partition's leader epochs up to the segment's end.
    pub history: Vec<EpochStart>,
    pub max_timestamp: i64,
    pub bytes: Bytes,
    pub indexes: IndexFiles,
}

impl Segment {
    /// Creates the first segment of a new topic, with `size` bytes or a little less.
    pub fn of_size(topic: &str, size: usize) -> Self {
        Log::new(topic).fill(size).roll()
    }

    /// Creates a segment from batches, and builds its index files.
    pub fn of_batches(partition: Partition, offsets: Range<i64>, epochs: &[EpochStart], batches: &[&Batch]) -> Self {
        let history: Vec<_> = epochs.iter().filter(|epoch| epoch.start_offset < offsets.end).copied().collect();
        let mut bytes = Vec::with_capacity(batches.iter().map(|batch| batch.bytes.len()).sum());
        let mut offset_index = Vec::new();
        let mut time_index = Vec::new();
        let mut transaction_index = Vec::new();
        let mut max_timestamp = -1;
        for batch in batches {
            let last_offset = (batch.offsets.end - 1 - offsets.start) as i32;
            // Like Kafka with index.interval.bytes=1, this indexes every batch except the first.
            if !bytes.is_empty() {
                offset_index.put_i32(last_offset);
                offset_index.put_i32(bytes.len() as i32);
            }
            if batch.max_timestamp > max_timestamp {
                max_timestamp = batch.max_timestamp;
                time_index.put_i64(max_timestamp);
                time_index.put_i32(last_offset);
            }
            if let Some(fields) = batch.abort {
                transaction_index.put_i16(0);
                fields.into_iter().for_each(|field| transaction_index.put_i64(field));
            }
            bytes.put_slice(&batch.bytes);
        }
        let indexes = IndexFiles {
            offset: Some(offset_index.into()),
            time: Some(time_index.into()),
            transaction: (!transaction_index.is_empty()).then(|| transaction_index.into()),
            producer_snapshot: Some(snapshot_of_no_producers()),
            leader_epochs: Some(epoch_checkpoint(&history).into()),
        };
        Self { partition, id: random_id(), offsets, history, max_timestamp, bytes: bytes.into(), indexes }
    }

    /// Returns the message that identifies the segment in the `Segments` service.
    pub fn to_proto(&self) -> v1::Segment {
        let first = self.history.iter().rposition(|epoch| epoch.start_offset <= self.offsets.start).unwrap_or(0);
        let clip =
            |epoch: &EpochStart| EpochStart { start_offset: epoch.start_offset.max(self.offsets.start), ..*epoch };
        v1::Segment {
            partition: Some(self.partition.clone()),
            id: self.id.clone(),
            start_offset: self.offsets.start,
            end_offset: self.offsets.end - 1,
            epochs: self.history[first..].iter().map(clip).collect(),
        }
    }

    /// Returns the segment's id as it appears in the store's keys.
    pub fn hex_id(&self) -> String {
        self.id.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Returns the source description for streaming the segment's bytes.
    pub fn streamed(&self) -> LogSource {
        let from = log_source::From::Streamed(Streamed { crc32c: crc_fast::crc32_iscsi(&self.bytes) });
        LogSource { size: self.bytes.len() as u64, from: Some(from) }
    }

    pub fn copy_header(&self, log: LogSource) -> CopyHeader {
        CopyHeader {
            segment: Some(self.to_proto()),
            log: Some(log),
            indexes: Some(self.indexes.clone()),
            max_timestamp_ms: self.max_timestamp,
            broker_id: 1,
        }
    }

    pub fn roll_header(&self, leader_epoch: i32, log: LogSource) -> RollHeader {
        RollHeader {
            partition: Some(self.partition.clone()),
            leader_epoch,
            offsets: Some(OffsetRange { start: self.offsets.start, end: self.offsets.end }),
            epochs: self.history.clone(),
            log: Some(log),
            indexes: Some(self.indexes.clone()),
            compacted: false,
        }
    }
}

/// Describes the file at `path`, with its current size and inode, for the sidecar to read directly.
pub fn file_source(path: &Path) -> LogSource {
    let metadata = path.metadata().unwrap();
    let file = LocalFile { path: path.to_str().unwrap().into(), inode: Some(metadata.ino()) };
    LogSource { size: metadata.len(), from: Some(log_source::From::File(file)) }
}

/// Returns the text of a `leader-epoch-checkpoint` file.
pub fn epoch_checkpoint(epochs: &[EpochStart]) -> String {
    let lines: String = epochs.iter().map(|epoch| format!("{} {}\n", epoch.epoch, epoch.start_offset)).collect();
    format!("0\n{}\n{lines}", epochs.len())
}

fn snapshot_of_no_producers() -> Bytes {
    let count = [0; 4];
    [&[0, 1][..], &crc_fast::crc32_iscsi(&count).to_be_bytes(), &count].concat().into()
}
