//! Key filters, which tell a search in which segments a record key or a header value cannot be.
//!
//! A filter keeps the leading bits of each distinct key's hash, in sorted sets that are Rice-coded. Unlike Bloom
//! filters, sorted sets can be merged without the records. They are cut into pages by their leading bits, so a search
//! reads one page however many segments the filter covers. docs/internals/format.md specifies the objects.

mod builder;
mod layout;
mod merge;
mod name;
mod query;
mod rice;
mod stored;
#[cfg(test)]
mod tests;

pub use builder::{BuiltFilter, FilterBuilder};
pub use layout::{FilteredSegment, SegmentDigest};
pub use merge::{MergeStep, Merger};
pub use name::{FilterId, FilterName};
pub use query::{IndexedFields, RecordQuery, Term};
pub use stored::{Filter, FilterEncryption, StoredFilter};
