//! Builds one replica's log of a partition in memory. Tests cut segments from the log afterwards, so that replicas can
//! roll at different offsets.

use std::{ops::Range, sync::LazyLock};

use bytes::Bytes;
use coldlog::v1::{EpochStart, Partition};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{
    batch::{CONTROL, Format, Record, TRANSACTIONAL, max_timestamp},
    segment::Segment,
};
use crate::support::KIB;

const MAX_VALUE_BYTES: usize = 50 * KIB;

/// Returns the timestamp of the record at `offset`. Records are one second apart, starting at 2023-11-14T22:13:20Z.
pub fn time_of(offset: i64) -> i64 {
    1_700_000_000_000 + offset * 1000
}

/// An encoded batch in a log.
#[derive(Clone)]
pub struct Batch {
    pub offsets: Range<i64>,
    pub max_timestamp: i64,
    pub bytes: Bytes,
    /// The batch's entry in the `.txnindex` file, if it is an abort marker.
    pub abort: Option<[i64; 4]>,
}

/// One replica's log of a partition.
#[derive(Clone)]
pub struct Log {
    pub partition: Partition,
    pub epochs: Vec<EpochStart>,
    pub end: i64,
    batches: Vec<Batch>,
    /// The producer id and first offset of each open transaction, oldest first.
    open: Vec<(i64, i64)>,
}

impl Log {
    /// Returns the log as it is after Kafka has advanced its log start offset, which also moves the first epoch's
    /// start.
    pub fn starting_at(&self, offset: i64) -> Self {
        let mut moved = self.clone();
        moved.epochs[0].start_offset = offset;
        moved
    }

    /// Creates an empty log for partition 0 of a topic with a random id, under leader epoch 0.
    pub fn new(topic: &str) -> Self {
        let partition = Partition { topic: topic.into(), topic_id: random_id(), partition: 0 };
        Self::of(partition)
    }

    /// Creates an empty log for the given partition.
    pub fn of(partition: Partition) -> Self {
        Self { partition, epochs: vec![EpochStart::default()], end: 0, batches: Vec::new(), open: Vec::new() }
    }

    /// Creates a log of `count` records in batches of ten.
    pub fn with_records(topic: &str, count: i64) -> Self {
        let mut log = Self::new(topic);
        log.append(count);
        log
    }

    /// Returns the current leader epoch.
    pub fn epoch(&self) -> i32 {
        self.epochs[self.epochs.len() - 1].epoch
    }

    /// Starts the next leader epoch.
    pub fn elect(&mut self) -> &mut Self {
        self.epochs.push(EpochStart { epoch: self.epoch() + 1, start_offset: self.end });
        self
    }

    /// Returns the next `count` records without appending them. Each value contains its epoch and offset, so that
    /// diverged replicas have different bytes.
    pub fn next_records(&self, count: i64) -> Vec<Record> {
        let record = |offset| Record {
            offset,
            timestamp: time_of(offset),
            key: Some(format!("key {offset}").into()),
            value: Some(format!("record {offset} of epoch {}", self.epoch()).into()),
            headers: Vec::new(),
        };
        (self.end..self.end + count).map(record).collect()
    }

    /// Appends plain records in batches of ten.
    pub fn append(&mut self, count: i64) -> &mut Self {
        let end = self.end + count;
        while self.end < end {
            self.push(Format::PLAIN, &self.next_records((end - self.end).min(10)));
        }
        self
    }

    /// Appends `size` bytes or a little less, in batches that do not compress.
    pub fn fill(&mut self, size: usize) -> &mut Self {
        static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
            let mut noise = vec![0; 2 * MAX_VALUE_BYTES];
            StdRng::seed_from_u64(1).fill_bytes(&mut noise);
            noise.into()
        });
        self.fill_with(size, |offset, length| {
            let from = offset as usize * 7919 % MAX_VALUE_BYTES;
            NOISE.slice(from..from + length)
        })
    }

    /// Appends `size` bytes or a little less, in one-record batches that cross block boundaries. `value` makes each
    /// record's value from its offset and length.
    pub fn fill_with(&mut self, size: usize, value: impl Fn(i64, usize) -> Bytes) -> &mut Self {
        const OVERHEAD: usize = 100;
        let mut left = size;
        while left > OVERHEAD {
            let mut records = self.next_records(1);
            records[0].value = Some(value(self.end, MAX_VALUE_BYTES.min(left - OVERHEAD)));
            self.push(Format::PLAIN, &records);
            left -= self.batches[self.batches.len() - 1].bytes.len();
        }
        self
    }

    /// Appends `records` as one batch.
    pub fn push(&mut self, format: Format, records: &[Record]) -> &mut Self {
        let end = records[records.len() - 1].offset + 1;
        self.batches.push(Batch {
            offsets: records[0].offset..end,
            max_timestamp: if format.magic == 0 { -1 } else { max_timestamp(records) },
            bytes: format.encode(self.epoch(), records).into(),
            abort: None,
        });
        self.end = end;
        self
    }

    /// Appends one batch to the producer's transaction, and opens a transaction if the producer has none.
    pub fn transact(&mut self, producer_id: i64, count: i64) -> &mut Self {
        if !self.open.iter().any(|&(open, _)| open == producer_id) {
            self.open.push((producer_id, self.end));
        }
        self.push(Format { flags: TRANSACTIONAL, producer_id, ..Format::PLAIN }, &self.next_records(count))
    }

    /// Appends the producer's commit marker.
    pub fn commit(&mut self, producer_id: i64) -> &mut Self {
        self.end_transaction(producer_id, 1);
        self
    }

    /// Appends the producer's abort marker.
    pub fn abort(&mut self, producer_id: i64) -> &mut Self {
        let first_offset = self.end_transaction(producer_id, 0);
        let last_stable_offset = self.open.first().map_or(self.end, |&(_, offset)| offset);
        self.batches.last_mut().unwrap().abort = Some([producer_id, first_offset, self.end - 1, last_stable_offset]);
        self
    }

    /// Writes the marker and returns the transaction's first offset.
    fn end_transaction(&mut self, producer_id: i64, marker_type: u8) -> i64 {
        let mut marker = self.next_records(1);
        marker[0].key = Some(vec![0, 0, 0, marker_type].into());
        marker[0].value = Some(vec![0; 6].into());
        self.push(Format { flags: TRANSACTIONAL | CONTROL, producer_id, ..Format::PLAIN }, &marker);
        let position = self.open.iter().position(|&(open, _)| open == producer_id).expect("an open transaction");
        self.open.remove(position).1
    }

    /// Returns the batches that begin within `offsets`, as a segment with a new id.
    pub fn segment(&self, offsets: Range<i64>) -> Segment {
        let batches: Vec<_> = self.batches.iter().filter(|batch| offsets.contains(&batch.offsets.start)).collect();
        Segment::of_batches(self.partition.clone(), offsets, &self.epochs, &batches)
    }

    /// Returns the bytes of the batches that begin within `offsets`.
    pub fn bytes(&self, offsets: Range<i64>) -> Bytes {
        self.segment(offsets).bytes
    }

    /// Returns the log as the log cleaner would leave it after removing the batches that begin at `offsets`.
    pub fn without(&self, offsets: &[i64]) -> Self {
        let mut cleaned = self.clone();
        cleaned.batches.retain(|batch| !offsets.contains(&batch.offsets.start));
        cleaned
    }

    /// Removes all batches since the last roll from the log, and returns them as a segment.
    pub fn roll(&mut self) -> Segment {
        let segment = self.segment(self.batches[0].offsets.start..self.end);
        self.batches.clear();
        segment
    }
}

pub fn random_id() -> Bytes {
    rand::random::<[u8; 16]>().to_vec().into()
}
