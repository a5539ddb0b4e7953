//! Writes segments into a broker's log dir.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coldlog::v1::{EpochStart, Partition};

use super::{
    log::Log,
    segment::{Segment, epoch_checkpoint},
};

/// Returns the topic id in the base64 form that Kafka prints.
pub fn topic_id_text(partition: &Partition) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(&partition.topic_id)
}

fn partition_dir(log_dir: &Path, partition: &Partition) -> PathBuf {
    let dir = log_dir.join(format!("{}-{}", partition.topic, partition.partition));
    fs::create_dir_all(&dir).unwrap();
    dir
}

/// Returns the path of one of a segment's files.
pub fn segment_file(dir: &Path, base_offset: i64, extension: &str) -> PathBuf {
    dir.join(format!("{base_offset:020}.{extension}"))
}

/// Writes a segment's files and returns the path of its `.log`.
pub fn write_segment(log_dir: &Path, segment: &Segment) -> PathBuf {
    let dir = partition_dir(log_dir, &segment.partition);
    let start = segment.offsets.start;
    let end = segment.offsets.end;
    let indexes = &segment.indexes;
    for (offset, extension, bytes) in [
        (start, "log", Some(&segment.bytes)),
        (start, "index", indexes.offset.as_ref()),
        (start, "timeindex", indexes.time.as_ref()),
        (start, "txnindex", indexes.transaction.as_ref()),
        (end, "snapshot", indexes.producer_snapshot.as_ref()),
    ] {
        if let Some(bytes) = bytes {
            fs::write(segment_file(&dir, offset, extension), bytes).unwrap();
        }
    }
    segment_file(&dir, start, "log")
}

/// Writes a whole partition directory with a segment at each base offset. The last is the active one.
pub fn write_partition(log_dir: &Path, log: &Log, base_offsets: &[i64]) -> PathBuf {
    let dir = partition_dir(log_dir, &log.partition);
    // The topic id is written first, and atomically, because a sidecar may be scanning the directory.
    fs::write(dir.join("draft"), format!("version: 0\ntopic_id: {}", topic_id_text(&log.partition))).unwrap();
    fs::rename(dir.join("draft"), dir.join("partition.metadata")).unwrap();
    let ends = base_offsets[1..].iter().chain([&log.end]);
    for (&start, &end) in base_offsets.iter().zip(ends) {
        write_segment(log_dir, &log.segment(start..end));
    }
    replace(&dir.join("leader-epoch-checkpoint"), &epoch_checkpoint(&log.epochs));
    dir
}

/// Writes the partition's high watermark checkpoint.
pub fn write_high_watermark(log_dir: &Path, partition: &Partition, offset: i64) {
    write_checkpoint(log_dir, "replication-offset-checkpoint", partition, offset);
}

/// Writes one of the log dir's checkpoint files, such as `log-start-offset-checkpoint`, with a single entry.
pub fn write_checkpoint(log_dir: &Path, name: &str, partition: &Partition, offset: i64) {
    replace(&log_dir.join(name), &format!("0\n1\n{} {} {offset}\n", partition.topic, partition.partition));
}

/// Changes the checkpoint files as `kafka-delete-records` would. The log must have only one leader epoch.
pub fn write_log_start(log_dir: &Path, log: &Log, start_offset: i64) {
    let epochs = epoch_checkpoint(&[EpochStart { epoch: log.epoch(), start_offset }]);
    replace(&partition_dir(log_dir, &log.partition).join("leader-epoch-checkpoint"), &epochs);
    write_checkpoint(log_dir, "log-start-offset-checkpoint", &log.partition, start_offset);
}

/// Writes the broker's `meta.properties`.
pub fn write_cluster_id(log_dir: &Path, id: &str) {
    replace(&log_dir.join("meta.properties"), &format!("#\n#Written by a broker\ncluster.id={id}\nversion=1\n"));
}

/// Replaces a file atomically, because a sidecar may be reading it.
fn replace(path: &Path, text: &str) {
    fs::write(path.with_extension("tmp"), text).unwrap();
    fs::rename(path.with_extension("tmp"), path).unwrap();
}
