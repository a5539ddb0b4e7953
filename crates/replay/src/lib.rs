//! The replay endpoint: a read-only Kafka server for the archive. docs/guides/replay.md is its reference.
//!
//! The endpoint writes nothing except the committed offsets of consumer groups. Like a broker, it handles one request
//! at a time on each connection.
//!
//! A request passes through these layers:
//!
//! 1. `endpoint` builds the other parts and accepts connections.
//! 2. `connection` reads frames, which `requests` and `wire` decode. `login` authenticates the client.
//! 3. `dispatch` calls the handler in `metadata`, `list_offsets`, `epoch_end_offsets`, `fetch`, `groups` or
//!    `read_only`.
//! 4. The handlers read through `archive_reader`, which checks the client's `permissions`. `watcher` decides when a
//!    listing must be repeated.

mod advertised_epochs;
mod archive_reader;
mod cached_listing;
mod connection;
mod dispatch;
mod elections;
mod endpoint;
mod epoch_end_offsets;
mod error_code;
mod fetch;
mod groups;
mod list_offsets;
mod login;
mod metadata;
mod metrics;
mod nodes;
mod permissions;
mod read_only;
mod requests;
mod topic_cache;
mod watcher;
mod wire;

pub use endpoint::{Endpoint, EndpointSettings};
pub use nodes::Nodes;
