//! Places the values of a filter's hash sets in its pages.
//!
//! A value's leading bits select its page. Within a page, each set has a range of positions, one for each combination
//! of the remaining bits. A page is thus a single list of ascending positions, with no overhead for each segment.

use std::sync::Arc;

use twox_hash::XxHash3_128;

use super::{IndexedFields, Term, rice::REMAINDER_BITS};
use crate::segment::Entry;

/// The most bits that select a page, and so the fewest that a set keeps of each hash.
pub(super) const MAX_PAGE_BITS: u8 = 16;
/// The most bits that a set keeps of each hash.
pub(super) const MAX_SET_BITS: u8 = 32;
/// The most values that a page is meant to hold. They take about 52 KiB.
const VALUES_PER_PAGE: u64 = 1 << 15;

/// Identifies the records of a segment. A move or a rekey keeps it, and another upload of the same offsets does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentDigest(pub(super) [u8; 16]);

impl SegmentDigest {
    /// Returns the digest of a stored segment.
    pub fn of(entry: &Entry) -> Self {
        let text = format!("{}/{}/{}", entry.key.prefix(), entry.size, entry.stored_at_ms);
        Self(XxHash3_128::oneshot(text.as_bytes()).to_be_bytes())
    }
}

/// A segment that a filter covers.
#[derive(Clone, Debug)]
pub struct FilteredSegment {
    /// The segment's identity.
    pub digest: SegmentDigest,
    /// The fields that are indexed.
    pub fields: Arc<IndexedFields>,
    /// The bits that each of the segment's sets keeps of a hash. Only a segment with a million keys has several sets.
    pub(super) set_bits: Vec<u8>,
}

/// The place of one hash set in each page.
#[derive(Clone, Copy)]
pub(super) struct SetRange {
    /// The position of the set's segment in the filter.
    pub segment: usize,
    first_position: u64,
    /// The bits of a value that remain after those that select its page.
    low_bits: u8,
}

impl SetRange {
    /// Returns the page of a value, and its position there.
    pub fn place(self, value: u64) -> (u32, u64) {
        ((value >> self.low_bits) as u32, self.first_position + value % (1 << self.low_bits))
    }

    /// Returns the value at a place, or `None` if the position belongs to a later set.
    pub fn value_at(self, page: u32, position: u64) -> Option<u64> {
        let low = position - self.first_position;
        (low >> self.low_bits == 0).then_some(u64::from(page) << self.low_bits | low)
    }
}

/// The segments of a filter, and the places of their sets.
pub(super) struct Layout {
    pub segments: Vec<FilteredSegment>,
    pub sets: Vec<SetRange>,
    pub page_bits: u8,
}

impl Layout {
    /// Lays out the segments in as many pages as their sets need.
    pub fn fitting(segments: Vec<FilteredSegment>) -> Self {
        let page_bits = max_values(&segments).div_ceil(VALUES_PER_PAGE).next_power_of_two().ilog2();
        Self::new(segments, (page_bits as u8).min(MAX_PAGE_BITS))
    }

    pub fn new(segments: Vec<FilteredSegment>, page_bits: u8) -> Self {
        let mut sets = Vec::new();
        let mut first_position = 0;
        for (segment, FilteredSegment { set_bits, .. }) in segments.iter().enumerate() {
            for low_bits in set_bits.iter().map(|bits| bits - page_bits) {
                sets.push(SetRange { segment, first_position, low_bits });
                first_position += 1 << low_bits;
            }
        }
        Self { segments, sets, page_bits }
    }

    pub fn pages(&self) -> u32 {
        1 << self.page_bits
    }

    /// Returns the value that a set keeps of a term.
    pub fn value_of(&self, set: SetRange, term: Term) -> u64 {
        term.leading_bits(self.page_bits + set.low_bits)
    }

    /// Returns an upper bound on the size of all pages.
    pub fn max_bytes(&self) -> u64 {
        2 * max_values(&self.segments) + 32 * u64::from(self.pages())
    }
}

fn max_values(segments: &[FilteredSegment]) -> u64 {
    segments.iter().flat_map(|segment| &segment.set_bits).map(|bits| 1 << (bits - REMAINDER_BITS)).sum()
}
