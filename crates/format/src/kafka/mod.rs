//! Kafka's identifiers, and the formats of the files in a broker's log directory.

pub mod batch;
pub mod checkpoint;
pub mod codec;
pub mod epochs;
#[cfg(any(test, feature = "test-support"))]
pub mod fixtures;
pub mod indexes;
mod leader_epoch;
mod names;
mod offset;
pub mod record_keys;
mod record_stream;
pub mod record_times;
pub mod records;
pub mod rewrite;
pub mod snapshot;

pub use leader_epoch::LeaderEpoch;
pub use names::{ClusterId, PartitionId, Topic, Uuid};
pub use offset::Offset;
