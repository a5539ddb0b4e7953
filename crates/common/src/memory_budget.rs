//! A limit on the bytes that concurrent requests hold in memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Kind};

/// A fixed number of bytes that tasks reserve before they allocate. Waiting tasks are served in order of arrival.
pub struct MemoryBudget {
    capacity: usize,
    available: Arc<Semaphore>,
    waiters: AtomicUsize,
}

/// Bytes reserved from a [`MemoryBudget`], which are released on drop. The default value holds none.
#[derive(Default)]
pub struct Reservation(Option<OwnedSemaphorePermit>);

impl Reservation {
    /// Returns the number of bytes that are reserved.
    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits)
    }

    /// Releases all but `bytes` of the reservation.
    pub fn shrink_to(&mut self, bytes: usize) {
        let excess = self.bytes().saturating_sub(bytes);
        drop(self.0.as_mut().and_then(|permit| permit.split(excess)));
    }
}

/// The cause of an error for input that needs more memory than the caller has allowed. More memory would help.
#[derive(Debug)]
pub struct OverBudget;

impl std::fmt::Display for OverBudget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the input needs more memory than is allowed")
    }
}

impl std::error::Error for OverBudget {}

impl OverBudget {
    /// Creates an error of the kind `Invalid`, which says that `subject` needs too much memory.
    pub fn error(subject: &str) -> Error {
        Error::new(Kind::Invalid, format!("{subject} needs more memory than is allowed")).with_source(Self)
    }

    /// Returns true if the error has this cause.
    pub fn caused(error: &Error) -> bool {
        error.source_as::<Self>().is_some()
    }
}

/// Decrements the count of waiters when a wait ends or is cancelled.
struct WaiterGuard<'a>(&'a AtomicUsize);

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl MemoryBudget {
    /// Creates a budget of `bytes`, all of them available.
    pub fn new(bytes: u64) -> Self {
        let capacity = bytes.min(Semaphore::MAX_PERMITS as u64) as usize;
        Self { capacity, available: Arc::new(Semaphore::new(capacity)), waiters: AtomicUsize::new(0) }
    }

    /// Waits until `bytes` are available, and reserves them. A request for more than the budget reserves all of it.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let _waiter = WaiterGuard(&self.waiters);
        Reservation(self.available.clone().acquire_many_owned(self.permits_for(bytes)).await.ok())
    }

    /// Adds `bytes` to a reservation if they are available now. Returns whether it did.
    pub fn try_grow(&self, reservation: &mut Reservation, bytes: usize) -> bool {
        let Ok(permit) = self.available.clone().try_acquire_many_owned(self.permits_for(bytes)) else { return false };
        match &mut reservation.0 {
            Some(held) => held.merge(permit),
            None => reservation.0 = Some(permit),
        }
        true
    }

    /// Returns the size of the budget in bytes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Returns true if a task is waiting in [`reserve`](Self::reserve).
    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Returns the number of bytes that are reserved.
    pub fn reserved_bytes(&self) -> usize {
        self.capacity - self.available.available_permits()
    }

    fn permits_for(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.capacity)).unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Waker},
    };

    use super::*;

    #[tokio::test]
    async fn a_waiter_is_served_before_a_reservation_can_grow() {
        let budget = MemoryBudget::new(100);
        let mut first = budget.reserve(50).await;
        assert!(budget.try_grow(&mut first, 10));
        assert_eq!(budget.reserved_bytes(), 60);
        first.shrink_to(55);
        assert_eq!((first.bytes(), budget.reserved_bytes()), (55, 55));

        let mut oversized = pin!(budget.reserve(1000));
        assert!(oversized.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert!(budget.has_waiters() && !budget.try_grow(&mut first, 10));

        drop(first);
        let second = oversized.await;
        assert_eq!((budget.reserved_bytes(), budget.has_waiters()), (100, false));
        drop(second);
        assert_eq!(budget.reserved_bytes(), 0);
    }
}
