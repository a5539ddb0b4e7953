//! Limits how many blocking, memory-heavy jobs run at once across all tables.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use coldlog_common::{error::Result, runtime::blocking};
use tokio::sync::Semaphore;

/// A fixed number of slots for blocking jobs.
pub struct BlockingPool {
    free: Semaphore,
    waiting: AtomicUsize,
}

impl BlockingPool {
    pub fn new(count: usize) -> Self {
        Self { free: Semaphore::new(count), waiting: AtomicUsize::new(0) }
    }

    /// Returns true if a job is waiting for a slot.
    pub fn has_waiters(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Waits for a slot and runs `work` on a blocking thread.
    ///
    /// Do not drop the future before it completes. That would miscount the waiters, or free the slot while `work` runs.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.waiting.fetch_add(1, Relaxed);
        let _permit = self.free.acquire().await;
        self.waiting.fetch_sub(1, Relaxed);
        blocking(work).await
    }
}

/// Runs a future to completion from a blocking thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(work)
}
