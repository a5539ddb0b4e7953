//! Coordinates consumer groups with Kafka's classic group protocol.
//!
//! Committed offsets are kept in the store. Membership is kept in memory only, so members rejoin after a restart.

mod admin;
mod commits;
mod coordinator;
mod group;
mod membership;
mod offset_store;
mod topic_changes;

pub use coordinator::Coordinator;
pub use group::ClientInfo;
pub use offset_store::OffsetStore;
