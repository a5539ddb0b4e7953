//! Object storage for coldlog: the [`Store`] trait, its back ends, and the retries and monitoring that they share.
//!
//! [`open`] creates a store from its [`StoreSettings`]. The directory back end is always built. The others are behind
//! the Cargo features `s3`, `azure`, `gcs`, `hdfs` and `opendal`. Settings can be parsed in every build, and `open`
//! fails for a back end that was left out. Every back end must pass the checks in [`conformance`].

// Some shared code is used only by back ends that a build may leave out.
#![cfg_attr(
    not(all(feature = "s3", feature = "azure", feature = "gcs", feature = "hdfs", feature = "opendal")),
    allow(dead_code)
)]

#[cfg(feature = "azure")]
mod azure;
mod bucket_rules;
mod buffers;
pub mod config;
pub mod conformance;
mod counting;
mod credentials;
mod directory;
mod failure;
#[cfg(feature = "gcs")]
mod gcs;
#[cfg(feature = "hdfs")]
mod hdfs;
mod logging;
mod monitor;
mod monitored;
mod open;
#[cfg(feature = "opendal")]
mod opendal;
mod parts;
mod prefixes;
mod read_only;
#[cfg(feature = "rest")]
pub mod rest;
mod retry;
#[cfg(feature = "s3")]
mod s3;
mod settings;
mod store;
mod temporary;
mod throttling;

pub use bucket_rules::{BucketReview, BucketRisk};
pub use buffers::{Buffer, BufferPool, UploadBuffers};
pub use counting::{CountingStore, RequestCounters};
pub use credentials::Credentials;
pub use failure::StoreFailure;
pub use logging::{is_safe_to_log, route_library_logs};
pub use open::open;
pub use parts::{put_stream, split_into_parts};
pub use read_only::ReadOnlyStore;
pub use retry::{Backoff, RetryPolicy, rerun_shared_work_if_throttled, wait_out_throttling};
pub use settings::{
    AzureAccount, AzureLocation, HdfsSettings, Location, OpendalLocation, OpendalService, S3Settings,
    ServerSideEncryption, StoreSettings, parse_ca, parse_endpoint,
};
pub use store::{Chunks, Download, Filter, NameVisitor, ObjectStatus, PART_BYTES, Store, UnfinishedUpload};
