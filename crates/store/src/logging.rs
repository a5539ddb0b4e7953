//! Controls what the back ends' libraries write to coldlog's log.

use tracing::{Level, Metadata};

#[cfg(feature = "hdfs")]
pub use crate::hdfs::route_library_logs;

/// Forwards the records of the `log` crate to `tracing`. Call it after the `tracing` subscriber is set.
#[cfg(not(feature = "hdfs"))]
pub fn route_library_logs() {
    use tracing_log::{AsLog, LogTracer};
    let level = tracing::level_filters::LevelFilter::current().as_log();
    let _already_set = LogTracer::builder().with_max_level(level).init();
}

/// Returns false for an event that may contain a secret, and must be dropped whatever `RUST_LOG` says.
///
/// At levels more verbose than `WARN`, the back ends' libraries log whole requests and replies, including tokens.
pub fn is_safe_to_log(event: &Metadata) -> bool {
    const LIBRARIES: [&str; 7] = ["aws_", "hdfs_native", "object_store", "opendal", "reqsign", "reqwest", "hyper"];
    *event.level() <= Level::WARN || !LIBRARIES.iter().any(|library| event.target().starts_with(library))
}
