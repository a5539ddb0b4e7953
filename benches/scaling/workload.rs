//! Writes log dirs with many small segments or partitions, for `tier` to archive.

use std::{fs, path::Path};

use coldlog::v1::Partition;

use crate::support::kafka::{
    log::Log,
    log_dir::{segment_file, write_partition},
};

/// The number of records in each segment.
pub const RECORDS_PER_SEGMENT: i64 = 10;

/// Writes a topic whose partitions each have `segments` closed segments of plain records.
pub fn write_topic(log_dir: &Path, topic: &str, partitions: usize, segments: usize) {
    let first = Log::new(topic).partition;
    for number in 0..partitions {
        let log = Log::of(Partition { partition: number as i32, ..first.clone() });
        write_segments(log_dir, log, segments, |log, _| _ = log.append(RECORDS_PER_SEGMENT));
    }
}

/// Writes a topic of one partition, with one committed transaction that spans all of its closed segments.
pub fn write_long_transaction(log_dir: &Path, topic: &str, segments: usize) {
    const PRODUCER_ID: i64 = 7;
    write_segments(log_dir, Log::new(topic), segments, |log, number| {
        log.transact(PRODUCER_ID, RECORDS_PER_SEGMENT);
        if number + 1 == segments {
            log.commit(PRODUCER_ID);
        }
    });
}

/// Writes a partition directory with closed segments, and an empty active one. `fill` appends the records of the
/// segment with the given number.
pub fn write_segments(log_dir: &Path, mut log: Log, segments: usize, fill: impl Fn(&mut Log, usize)) {
    let dir = log_dir.join(format!("{}-{}", log.partition.topic, log.partition.partition));
    fs::create_dir_all(&dir).unwrap();
    for number in 0..segments {
        fill(&mut log, number);
        let segment = log.roll();
        fs::write(segment_file(&dir, segment.offsets.start, "log"), &segment.bytes).unwrap();
    }
    write_partition(log_dir, &log, &[log.end]);
}
