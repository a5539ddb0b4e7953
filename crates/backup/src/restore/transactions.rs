//! Decides for each probe of a checkpoint which producers' transactions it would split.
//!
//! A probe reads the high watermarks, then the producers' states, then the high watermarks again. Suppose that a
//! producer has no marker between the two readings. Every transaction of it with a marker before the first reading then
//! has all of its records before the second, because a coordinator writes no marker until all records are committed. It
//! remains to show that none of those transactions is still open on another partition:
//!
//! - If the producer has no open records at the second reading, that is so.
//! - If its coordinator was writing no markers in between, that is so too. Its open records then belong to a later
//!   transaction, which has no marker anywhere, and which the restore aborts on every partition.
//!
//! Neither clocks nor producer epochs take part, so this holds for every version of the transaction protocol.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use coldlog_common::error::{Context, Result};
use coldlog_core::{
    backup::Probe,
    read::{Cursor, Reader, Selection},
};
use coldlog_format::kafka::Offset;

use super::source::SourcePartition;

/// A batch of a transaction, or its marker.
#[derive(Clone, Copy)]
pub struct TransactionalBatch {
    pub offset: Offset,
    pub producer_id: i64,
    pub is_marker: bool,
}

/// Reads the transactional batches among these offsets.
pub async fn read_batches(
    reader: &Arc<Reader>,
    source: &SourcePartition,
    offsets: Range<Offset>,
) -> Result<Vec<TransactionalBatch>> {
    let selection = Selection { partition: source.partition.clone(), lineage: source.lineage.clone(), offsets };
    let mut cursor = Cursor::new(reader, &selection, false);
    let mut found = Vec::new();
    while let Some(range) = cursor.next().await.context(&source.partition.id)? {
        let headers =
            range.batches.iter().map(|fetched| fetched.batch.header).filter(|header| header.is_transactional());
        found.extend(headers.map(|it| TransactionalBatch {
            offset: it.base_offset,
            producer_id: it.producer_id,
            is_marker: it.is_control(),
        }));
    }
    Ok(found)
}

/// Returns the producers for which one partition keeps a probe from proving that no transaction is split.
///
/// `batches` begin at the last stable offset, and `window` spans the two readings of the high watermark.
pub fn unproven_producers(batches: &[TransactionalBatch], window: Range<Offset>, probe: &Probe) -> BTreeSet<i64> {
    let mut unproven = BTreeSet::new();
    let mut open = BTreeSet::new();
    for batch in batches.iter().take_while(|batch| batch.offset < window.end) {
        if !batch.is_marker {
            open.insert(batch.producer_id);
            continue;
        }
        open.remove(&batch.producer_id);
        unproven.extend(window.contains(&batch.offset).then_some(batch.producer_id));
    }
    unproven.extend(open.difference(&probe.steady_producers));
    unproven
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTITIONS: usize = 3;

    /// One producer, whose transactions each write one record to some partitions, and then their markers one by one.
    #[derive(Default)]
    struct Model {
        random: u64,
        /// Each partition's batches, with the number of their transaction.
        logs: [Vec<(TransactionalBatch, usize)>; PARTITIONS],
        /// The partitions of each transaction.
        transactions: Vec<Vec<usize>>,
        /// The writes that the last transaction has yet to make, last first.
        remaining: Vec<(usize, bool)>,
    }

    impl Model {
        fn below(&mut self, limit: usize) -> usize {
            self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.random >> 33) as usize % limit
        }

        /// Lets the producer make a few writes, or none.
        fn run(&mut self) {
            for _ in 0..self.below(8).saturating_sub(5) {
                if self.remaining.is_empty() {
                    let first = self.below(PARTITIONS);
                    let partitions: Vec<usize> =
                        (0..=self.below(PARTITIONS)).map(|at| (first + at) % PARTITIONS).collect();
                    self.remaining = [true, false]
                        .iter()
                        .flat_map(|is_marker| partitions.iter().map(|at| (*at, *is_marker)))
                        .collect();
                    self.transactions.push(partitions);
                }
                let (partition, is_marker) = self.remaining.pop().unwrap();
                let offset = Offset(self.logs[partition].len() as i64);
                self.logs[partition]
                    .push((TransactionalBatch { offset, producer_id: 1, is_marker }, self.transactions.len() - 1));
            }
        }

        /// Reads the high watermarks one after another, while the producer goes on.
        fn ends(&mut self) -> [Offset; PARTITIONS] {
            std::array::from_fn(|partition| {
                self.run();
                Offset(self.logs[partition].len() as i64)
            })
        }
    }

    #[test]
    fn a_probe_that_proves_a_producer_never_splits_one_of_its_transactions() {
        let mut model = Model::default();
        let mut outcomes = [0; 2];
        for _ in 0..2000 {
            let before = model.ends();
            model.run();
            let is_ending = model.remaining.last().is_some_and(|(_, is_marker)| *is_marker);
            let probe = Probe { steady_producers: (!is_ending).then_some(1).into_iter().collect(), ..Probe::default() };
            let after = model.ends();
            let recent = |at: usize| &model.logs[at][(before[at].0 as usize).saturating_sub(8)..after[at].0 as usize];
            let is_proven = (0..PARTITIONS).all(|at| {
                let batches: Vec<_> = recent(at).iter().map(|(batch, _)| *batch).collect();
                unproven_producers(&batches, before[at]..after[at], &probe).is_empty()
            });
            let has_marker = |at: usize, number| {
                model.logs[at][..after[at].0 as usize].iter().rev().any(|(it, of)| it.is_marker && *of == number)
            };
            let mut last = model.transactions.iter().enumerate().rev().take(4);
            let is_split =
                last.any(|(number, all)| all.iter().any(|at| has_marker(*at, number) != has_marker(all[0], number)));
            assert!(!(is_proven && is_split));
            outcomes[0] += usize::from(is_proven);
            outcomes[1] += usize::from(is_split);
        }
        assert!(outcomes.iter().all(|count| *count > 200), "{outcomes:?}");
    }
}
