//! Stores, merges and consults the key filters of a partition.
//!
//! A filter only ever lets a search skip a segment that the filter names, and a segment that none names is read. A
//! lost, damaged or duplicate filter therefore costs time, but never changes a result.
//!
//! A filter is in the same store, and under the same key, as the segments that it covers. It is written after their
//! index entries, its `.pages` before its `.filter`, and a merged filter before its inputs are deleted. Any number of
//! processes may merge at the same time.

mod build;
mod merge;
mod objects;
mod search;

pub use build::{UnfilteredSegments, build_filter, unfiltered_segments};
pub(crate) use merge::{FilterChange, change_filters, rewrite_filter};
pub use merge::{merge_filters, merge_indexed_topics};
pub(crate) use objects::{FilterListing, ListedFilter, write_filter};
pub use search::{Candidates, find_candidates};
