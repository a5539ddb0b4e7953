//! Limits how many blocking, memory-heavy jobs run at once across all tables.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use coldlog_common::{error::Result, runtime::blocking};
use tokio::sync::Semaphore;

/// A fixed number of slots for blocking jobs.
pub struct BlockingPool {
    count: u32,
    free: Semaphore,
    waiting: AtomicUsize,
}

impl BlockingPool {
    pub fn new(count: u32) -> Self {
        Self { count, free: Semaphore::new(count as usize), waiting: AtomicUsize::new(0) }
    }

    /// Returns true if a job is waiting for a slot.
    pub fn has_waiters(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Waits for a slot and runs `work` on a blocking thread.
    ///
    /// Do not drop the future before it completes. That would miscount the waiters, or free the slot while `work` runs.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.run_in_slots(1, work).await
    }

    /// Runs `work` like `run`, once every slot of this pool and of `other` is free, and keeps all of them meanwhile.
    pub async fn run_alone<T: Send + 'static>(
        &self,
        other: &Self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _permits = other.free.acquire_many(other.count).await;
        self.run_in_slots(self.count, work).await
    }

    async fn run_in_slots<T: Send + 'static>(
        &self,
        slots: u32,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.waiting.fetch_add(1, Relaxed);
        let _permits = self.free.acquire_many(slots).await;
        self.waiting.fetch_sub(1, Relaxed);
        blocking(work).await
    }
}

/// Runs a future to completion from a blocking thread.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Handle::current().block_on(work)
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::mpsc};

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn a_job_that_runs_alone_waits_for_both_pools_and_holds_back_later_jobs() {
        let cycles = BlockingPool::new(2);
        let maintenance = BlockingPool::new(1);
        let (finish, finished) = mpsc::channel::<()>();
        let mut first = pin!(cycles.run(move || Ok(finished.recv().is_ok())));
        let mut alone = pin!(cycles.run_alone(&maintenance, || Ok(())));
        let mut later = pin!(cycles.run(|| Ok(())));
        assert!(poll!(&mut first).is_pending() && poll!(&mut alone).is_pending() && poll!(&mut later).is_pending());
        assert_eq!((cycles.waiting.load(Relaxed), maintenance.free.available_permits()), (2, 0));

        finish.send(()).unwrap();
        assert!(first.await.unwrap());
        assert!(poll!(&mut later).is_pending() && cycles.waiting.load(Relaxed) == 2);
        alone.await.unwrap();
        later.await.unwrap();
    }
}
