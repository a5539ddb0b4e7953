//! Builds the filter of one segment from its batches.

use std::sync::Arc;

use bytes::Bytes;
use coldlog_common::error::{Context, Error, Result, bail};

use super::{
    FilterEncryption, FilteredSegment, IndexedFields, SegmentDigest, Term,
    layout::MAX_PAGE_BITS,
    query::HASHED_BYTES,
    rice::{self, REMAINDER_BITS},
    stored::FilterWriter,
};
use crate::{
    kafka::{
        PartitionId,
        batch::Header,
        record_keys::{self, RecordField},
    },
    segment::Entry,
};

/// The most hashes that are held in full, which take 8 MiB. If over half of them are distinct, they become a set.
pub(super) const MAX_BUFFERED_TERMS: usize = 1 << 20;
/// The most sets of one segment, which take about 200 MiB.
const MAX_SETS: usize = 128;

/// Collects the hashes of a segment's keys and headers.
pub struct FilterBuilder {
    fields: Arc<IndexedFields>,
    terms: Vec<Term>,
    /// The encoded sets, each with the number of bits that it keeps of a hash.
    sets: Vec<(u8, Bytes)>,
    failure: Option<Error>,
}

/// The objects of a new filter.
pub struct BuiltFilter {
    /// The `.filter` object.
    pub description: Bytes,
    /// The `.pages` object, which is not stored if it is empty.
    pub pages: Bytes,
}

impl FilterBuilder {
    /// Creates a builder that indexes these fields.
    pub fn new(fields: IndexedFields) -> Self {
        Self { fields: Arc::new(fields), terms: Vec::new(), sets: Vec::new(), failure: None }
    }

    /// Adds a whole batch. A batch that cannot be read must not fail an upload, so only [`Self::finish`] reports it.
    pub(in crate::segment) fn add_batch(&mut self, header: &Header, batch: &[u8]) {
        if self.failure.is_some() || header.is_control() {
            return;
        }
        let fields = self.fields.clone();
        let added =
            record_keys::for_each(header, batch, HASHED_BYTES, !fields.headers.is_empty(), |field| match field {
                RecordField::Key(key) if fields.keys => self.add(Term::key(key)),
                RecordField::Header(name, value) if fields.headers.iter().any(|wanted| wanted.as_bytes() == name) => {
                    self.add(Term::header(name, value))
                }
                _ => Ok(()),
            });
        self.failure = added.context(format_args!("the batch at offset {}", header.base_offset)).err();
    }

    pub(super) fn add(&mut self, term: Term) -> Result<()> {
        if self.terms.len() == MAX_BUFFERED_TERMS {
            self.remove_duplicates();
            if self.terms.len() > MAX_BUFFERED_TERMS / 2 {
                self.close_set()?;
            }
        }
        self.terms.push(term);
        Ok(())
    }

    fn remove_duplicates(&mut self) {
        self.terms.sort_unstable();
        self.terms.dedup();
    }

    fn close_set(&mut self) -> Result<()> {
        if self.sets.len() == MAX_SETS {
            bail!(Invalid, "the segment has too many distinct keys for a filter; lower the topic's segment.bytes");
        }
        let bits = (self.terms.len().next_power_of_two().ilog2() as u8 + REMAINDER_BITS).max(MAX_PAGE_BITS);
        let mut values: Vec<u64> =
            std::mem::take(&mut self.terms).into_iter().map(|it| it.leading_bits(bits)).collect();
        values.dedup();
        self.sets.push((bits, rice::encode(&values)?.into()));
        Ok(())
    }

    /// Returns the filter of the segment that has this index entry.
    pub fn finish(
        mut self,
        partition: &PartitionId,
        entry: &Entry,
        encryption: FilterEncryption,
    ) -> Result<BuiltFilter> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.remove_duplicates();
        self.close_set()?;
        let set_bits = self.sets.iter().map(|(bits, _)| *bits).collect();
        let segment = FilteredSegment { digest: SegmentDigest::of(entry), fields: self.fields, set_bits };
        let mut writer = FilterWriter::new(vec![segment], partition, encryption)?;
        let mut cursors = Vec::new();
        for (_, encoded) in self.sets {
            let mut values = rice::Decoder::new(encoded)?;
            cursors.push((values.next_value()?, values));
        }
        let mut pages = Vec::new();
        while let Some(page) = writer.next_page() {
            let mut positions = Vec::new();
            for (set, (next, values)) in writer.layout.sets.iter().zip(&mut cursors) {
                while let Some((_, position)) = next.map(|value| set.place(value)).filter(|place| place.0 == page) {
                    positions.push(position);
                    *next = values.next_value()?;
                }
            }
            writer.write_page(&positions, &mut pages)?;
        }
        Ok(BuiltFilter { description: writer.finish()?, pages: pages.into() })
    }
}
