//! The stored form, as docs/format.md describes it. Free of I/O.

mod buffer;
mod entry;
mod envelope;
mod fact;
mod keys;
pub mod layout;
pub mod marker;
mod meta;
mod scan;
mod transactions;
mod transform;

pub use buffer::BlockBuffer;
pub use entry::{Entry, IndexName, Origin, Reason, SegmentKey, StoreId, Tombstone};
pub use envelope::{Blocks, Envelope};
pub use fact::{ArchiveFact, LogStart, LogVersion, PartitionFact};
pub use keys::{Keyring, SecretKey};
pub use meta::{Description, IndexFiles, Meta};
pub use scan::{Scan, Scanner};
pub use transactions::{Outcome, Transactions};
pub use transform::Sealer;

pub const BLOCK_BYTES: u64 = 1 << 20;
pub const MAX_SEGMENT_BYTES: u64 = 64 << 30;

mod stored {
    include!(concat!(env!("OUT_DIR"), "/coldlog.archive.v1.rs"));
}
