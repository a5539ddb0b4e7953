//! A model of a broker's local log, with one record in each batch, transactions and leader elections.

use std::ops::Range;

use coldlog_format::kafka::{
    LeaderEpoch, Offset,
    epochs::{EpochStart, Epochs},
    fixtures,
    records::TransactionMarker,
};

use super::random::{one_in, within};

/// The bytes of a batch that a leader fills in. The checksum does not cover them.
const LEADER_EPOCH_FIELD: Range<usize> = 12..16;

/// The role of a batch. The number is the producer id.
#[derive(Clone, Copy, PartialEq)]
enum BatchKind {
    Plain,
    Transactional(i64),
    EndMarker(i64, TransactionMarker),
}

#[derive(Clone)]
struct LogBatch {
    kind: BatchKind,
    bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Log {
    batches: Vec<LogBatch>,
    epochs: Vec<EpochStart>,
}

impl Log {
    pub fn new() -> Self {
        Self { batches: Vec::new(), epochs: vec![EpochStart { epoch: LeaderEpoch::ZERO, start: Offset::ZERO }] }
    }

    pub fn end(&self) -> Offset {
        Offset(self.batches.len() as i64)
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.epochs[self.epochs.len() - 1].epoch
    }

    pub fn history(&self) -> Epochs {
        Epochs::new(self.epochs.iter().copied()).unwrap()
    }

    /// Appends random batches until the log ends at `end`.
    pub fn grow_to(&mut self, end: Offset) {
        for offset in self.end().0..end.0 {
            let producer = within(0..2);
            let marker = if one_in(2) { TransactionMarker::Abort } else { TransactionMarker::Commit };
            let (kind, mut bytes) = match within(0..5) {
                0 | 1 => (BatchKind::Transactional(producer), fixtures::transactional(offset, producer)),
                2 => (BatchKind::EndMarker(producer, marker), fixtures::marker(offset, producer, marker)),
                _ => (
                    BatchKind::Plain,
                    fixtures::plain(offset, format!("{offset} of epoch {}", self.epoch()).as_bytes()),
                ),
            };
            bytes[LEADER_EPOCH_FIELD].copy_from_slice(&self.epoch().0.to_be_bytes());
            self.batches.push(LogBatch { kind, bytes });
        }
    }

    /// Elects a new leader that has only the offsets before `end`.
    pub fn elect(&mut self, end: Offset) {
        let epoch = LeaderEpoch(self.epoch().0 + 1);
        self.batches.truncate(end.0 as usize);
        self.epochs.retain(|entry| entry.start < end);
        self.epochs.push(EpochStart { epoch, start: end });
    }

    /// Returns the first offset at which the two logs differ.
    pub fn shared_until(&self, other: &Self) -> Offset {
        Offset(self.batches.iter().zip(&other.batches).take_while(|(a, b)| a.bytes == b.bytes).count() as i64)
    }

    /// Answers a fetch as a leader does. If the fetcher's log has diverged, returns the newest epoch that is not later
    /// than the fetcher's, and the offset at which it ends.
    pub fn divergence(&self, last_epoch: LeaderEpoch, offset: Offset) -> Option<(LeaderEpoch, Offset)> {
        let (earlier, later) = self.epochs.split_at(self.epochs.partition_point(|entry| entry.epoch <= last_epoch));
        let epoch = earlier.last().map_or(last_epoch, |entry| entry.epoch);
        let end = later.first().map_or(self.end(), |entry| entry.start);
        (epoch < last_epoch || end < offset).then_some((epoch, end))
    }

    pub fn bytes(&self, offsets: Range<Offset>) -> Vec<u8> {
        self.batches[offsets.start.0 as usize..offsets.end.0 as usize]
            .iter()
            .flat_map(|batch| &batch.bytes)
            .copied()
            .collect()
    }

    /// Returns whether the record at this offset was aborted, or `None` if its transaction has not ended.
    pub fn is_aborted(&self, offset: Offset) -> Option<bool> {
        let BatchKind::Transactional(producer) = self.batches[offset.0 as usize].kind else { return Some(false) };
        self.batches[offset.0 as usize..].iter().find_map(|batch| match &batch.kind {
            BatchKind::EndMarker(ended, marker) if *ended == producer => Some(*marker == TransactionMarker::Abort),
            _ => None,
        })
    }
}
