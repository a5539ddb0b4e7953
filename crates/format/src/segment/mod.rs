//! Reads and writes the objects of a coldlog archive, and their names. docs/internals/format.md specifies them.
//!
//! A segment is stored as a `.log` object, a `.meta` object and an empty `.live` object whose name is its index entry.

mod buffer;
mod entry;
mod fact;
mod keys;
pub mod layout;
pub mod marker;
mod meta;
mod scan;
mod stored_meta;
mod transactions;
mod transform;

pub use buffer::BlockBuffer;
pub use entry::{Entry, IndexName, Origin, Reason, SegmentKey, StoreId, Tombstone};
pub use fact::{ArchiveFact, LogStart, LogVersion, PartitionFact};
pub use keys::{Keyring, SecretKey};
pub use meta::{Description, IndexFiles, Meta};
pub use scan::{Scan, Scanner};
pub use stored_meta::{Blocks, Envelope};
pub use transactions::{Outcome, Transactions};
pub use transform::Sealer;

/// The size of a block, which is the unit in which a log is checksummed, compressed, encrypted and cached.
pub const BLOCK_BYTES: u64 = 1 << 20;
/// The size of the largest segment that the archive accepts.
pub const MAX_SEGMENT_BYTES: u64 = 64 << 30;

/// The protobuf messages inside a `.meta` object.
mod proto {
    include!(concat!(env!("OUT_DIR"), "/coldlog.archive.v1.rs"));
}
