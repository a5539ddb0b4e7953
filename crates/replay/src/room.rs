//! A limit on buffered bytes. Those who wait for room get it in order.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const UNIT: u64 = 1024;

pub struct Room {
    units: u32,
    free: Arc<Semaphore>,
    waiting: AtomicUsize,
}

/// Given back when dropped.
#[derive(Default)]
pub struct Space(Vec<OwnedSemaphorePermit>);

struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Room {
    pub fn new(bytes: u64) -> Self {
        let units = u32::try_from(bytes / UNIT).unwrap_or(u32::MAX);
        Self { units, free: Arc::new(Semaphore::new(units as usize)), waiting: AtomicUsize::new(0) }
    }

    /// More than there is takes it all.
    pub async fn take(&self, bytes: usize) -> Space {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        Space(self.free.clone().acquire_many_owned(self.units_for(bytes)).await.into_iter().collect())
    }

    /// Adds to `space`, if nobody has to wait for that.
    pub fn extend(&self, space: &mut Space, bytes: usize) -> bool {
        self.free.clone().try_acquire_many_owned(self.units_for(bytes)).map(|more| space.0.push(more)).is_ok()
    }

    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    pub fn taken(&self) -> u64 {
        (u64::from(self.units) - self.free.available_permits() as u64) * UNIT
    }

    fn units_for(&self, bytes: usize) -> u32 {
        (bytes as u64).div_ceil(UNIT).min(self.units.into()) as u32
    }
}
