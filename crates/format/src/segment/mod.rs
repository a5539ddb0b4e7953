//! Reads and writes the objects of a coldlog archive, and their names. docs/internals/format.md specifies them.
//!
//! A segment is stored as a `.log` object, a `.meta` object and an empty `.live` object whose name is its index entry.

mod buffer;
mod bundle;
mod derived_ids;
mod entry;
mod fact;
pub mod filter;
mod keys;
pub mod layout;
pub mod marker;
mod meta;
mod scan;
mod stored_meta;
mod transactions;
mod transform;

pub use buffer::BlockBuffer;
pub use bundle::{Batches, Bundle, BundleId, BundledSegment};
pub use entry::{DeleteReason, Entry, IndexName, Origin, SegmentKey, StoreId, Tombstone};
pub use fact::{ArchiveFact, LogStart, LogVersion, PartitionFact};
pub use keys::{Keyring, SecretKey};
pub use meta::{BrokerMetadata, IndexFiles, SegmentMeta};
pub use scan::{LogScanner, ScanResult};
pub use stored_meta::{BlockTable, StoredMeta};
pub use transactions::{TransactionOutcome, Transactions};
pub use transform::BlockEncoder;

/// The size of a block, which is the unit in which a log is checksummed, compressed, encrypted and cached.
pub const BLOCK_BYTES: u64 = 1 << 20;
/// The size of the largest segment that the archive accepts.
pub const MAX_SEGMENT_BYTES: u64 = 64 << 30;

/// The protobuf messages inside a `.meta` object.
mod proto {
    include!(concat!(env!("OUT_DIR"), "/coldlog.archive.v1.rs"));
}
