//! Helpers that the integration tests and the benchmarks share. They use none of coldlog's own implementation, so that
//! a bug in it cannot also hide in the test that should catch it.

pub mod archive;
pub mod certificates;
pub mod client;
pub mod clouds;
pub mod expect;
pub mod http;
pub mod kafka;
pub mod lookups;
pub mod node;
pub mod pair;
pub mod process;
pub mod proxy;
pub mod replay;
pub mod sidecar;
pub mod stores;
pub mod wait;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
