//! A broker's own log: one record a batch, with transactions and elections.

use std::ops::Range;

use coldlog_format::kafka::{
    epochs::{EpochStart, Epochs},
    fixtures,
    records::Marker,
};

use super::chance::{one_in, within};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Transactional(i64),
    Ends(i64, Marker),
}

#[derive(Clone)]
pub struct Log {
    batches: Vec<(Kind, Vec<u8>)>,
    epochs: Vec<EpochStart>,
}

impl Log {
    pub fn new() -> Self {
        Self { batches: Vec::new(), epochs: vec![EpochStart { epoch: 0, start: 0 }] }
    }

    pub fn end(&self) -> i64 {
        self.batches.len() as i64
    }

    pub fn epoch(&self) -> i32 {
        self.epochs[self.epochs.len() - 1].epoch
    }

    pub fn history(&self) -> Epochs {
        Epochs::new(self.epochs.iter().copied()).unwrap()
    }

    pub fn grow_to(&mut self, end: i64) {
        for offset in self.end()..end {
            let producer = within(0..2);
            let marker = if one_in(2) { Marker::Abort } else { Marker::Commit };
            self.batches.push(match within(0..5) {
                0 | 1 => (Kind::Transactional(producer), fixtures::transactional(offset, producer)),
                2 => (Kind::Ends(producer, marker), fixtures::marker(offset, producer, marker)),
                _ => (Kind::Plain, fixtures::plain(offset, format!("{offset} of epoch {}", self.epoch()).as_bytes())),
            });
        }
    }

    /// The new leader has only the offsets before `end`.
    pub fn elect(&mut self, end: i64) {
        let epoch = self.epoch() + 1;
        self.batches.truncate(end as usize);
        self.epochs.retain(|entry| entry.start < end);
        self.epochs.push(EpochStart { epoch, start: end });
    }

    pub fn bytes(&self, offsets: Range<i64>) -> Vec<u8> {
        self.batches[offsets.start as usize..offsets.end as usize]
            .iter()
            .flat_map(|(_, bytes)| bytes)
            .copied()
            .collect()
    }

    /// None for a transaction that has not ended.
    pub fn is_aborted(&self, offset: i64) -> Option<bool> {
        let Kind::Transactional(producer) = self.batches[offset as usize].0 else { return Some(false) };
        self.batches[offset as usize..].iter().find_map(|(kind, _)| match kind {
            Kind::Ends(ended, marker) if *ended == producer => Some(*marker == Marker::Abort),
            _ => None,
        })
    }
}
