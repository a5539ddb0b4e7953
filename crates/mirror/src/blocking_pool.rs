//! A few threads for work that blocks and takes much memory, shared in turn by any number of tables.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use coldlog_common::{error::Result, runtime::blocking};
use tokio::sync::Semaphore;

pub struct BlockingPool {
    free: Semaphore,
    waiting: AtomicUsize,
}

impl BlockingPool {
    pub fn new(count: usize) -> Self {
        Self { free: Semaphore::new(count), waiting: AtomicUsize::new(0) }
    }

    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// It must not be dropped before it ends.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.waiting.fetch_add(1, Relaxed);
        let _permit = self.free.acquire().await;
        self.waiting.fetch_sub(1, Relaxed);
        blocking(work).await
    }
}

/// On one of those threads.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(work)
}
