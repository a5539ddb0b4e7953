//! Extracts two things from hdfs-native's log lines, because its API does not expose them. One is the locations of a
//! file's blocks. The other is whether the NameNode closed a connection because it is overloaded.
//!
//! This depends on the wording of those log lines, so Cargo.toml pins the library and `tests::clusters` checks both.

use std::{
    cell::{Cell, OnceCell},
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering},
    },
};

use coldlog_common::error::Result;
use hdfs_native::Client;
use log::{Level, LevelFilter, Log, Metadata, Record};
use tracing_log::{AsLog, LogTracer};

use super::error::{CALL_QUEUE_FULL, hdfs_error};

const RPC_TARGET: &str = "hdfs_native::hdfs::protocol";
const CONNECTION_TARGET: &str = "hdfs_native::hdfs::connection";

const _: () = assert!(
    log::STATIC_MAX_LEVEL as usize >= LevelFilter::Debug as usize,
    "a dependency has compiled out the debug lines that HDFS writes depend on"
);

tokio::task_local! {
    /// The logged `getBlockLocations` reply, which the logger stores here while `block_locations` runs.
    static BLOCK_LOCATIONS: Cell<Option<String>>;
}

thread_local! {
    /// The counter of the client whose runtime owns this thread.
    static BUSY_REPLIES: OnceCell<BusyReplies> = const { OnceCell::new() };
}

/// Forwards the records of the `log` crate to `tracing`. Call it after the `tracing` subscriber is set, if there is
/// one.
pub fn route_library_logs() {
    static ROUTED: Once = Once::new();
    ROUTED.call_once(|| {
        if log::set_boxed_logger(Box::new(Logger(LogTracer::new()))).is_ok() {
            log::set_max_level(tracing::level_filters::LevelFilter::current().as_log().max(LevelFilter::Debug));
        }
    });
}

/// Returns the `Debug` form of the NameNode's reply to `getBlockLocations`. It contains access tokens and must not be
/// logged.
pub async fn block_locations(client: &Client, path: &str) -> Result<Option<String>> {
    let open = async {
        client.read(path).await.map_err(hdfs_error)?;
        Ok(BLOCK_LOCATIONS.with(Cell::take))
    };
    BLOCK_LOCATIONS.scope(Cell::new(None), open).await
}

/// Counts the times that a NameNode has asked one client to back off.
#[derive(Clone, Default)]
pub struct BusyReplies(Arc<AtomicU64>);

impl BusyReplies {
    /// Counts the replies that are logged on the current thread. Call this on each thread of the client's runtime.
    pub fn count_on_this_thread(&self) {
        BUSY_REPLIES.with(|replies| _ = replies.set(self.clone()));
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Inspects hdfs-native's records, and forwards every record to `tracing`.
struct Logger(LogTracer);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == RPC_TARGET || self.0.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        match record.target() {
            RPC_TARGET => {
                let _outside_block_locations = BLOCK_LOCATIONS.try_with(|reply| {
                    let line = record.args().to_string();
                    if line.starts_with("getBlockLocations response") {
                        reply.set(Some(line));
                    }
                });
            }
            CONNECTION_TARGET
                if record.level() == Level::Warn && record.args().to_string().contains(CALL_QUEUE_FULL) =>
            {
                BUSY_REPLIES.with(|replies| replies.get().map(|replies| replies.0.fetch_add(1, Ordering::Relaxed)));
            }
            _ => {}
        }
        self.0.log(record);
    }

    fn flush(&self) {}
}
