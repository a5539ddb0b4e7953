//! Limits the number of connections.
//!
//! At the limit, a new connection evicts the oldest one that has not yet made an authorized request. Connections that
//! stall or idle therefore cannot lock out a real client.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// The connection slots of one listener. Clones share the slots.
#[derive(Clone)]
pub struct ConnectionLimiter(Arc<Mutex<SlotTable>>);

#[derive(Default)]
struct SlotTable {
    limit: usize,
    last_number: u64,
    /// The connections that have made no authorized request, oldest first.
    evictable: BTreeMap<u64, CancellationToken>,
    /// The number of connections that can no longer be evicted.
    protected: usize,
}

/// One connection's slot, which is released when it is dropped.
pub struct ConnectionSlot {
    connections: ConnectionLimiter,
    number: u64,
    evicted: CancellationToken,
}

impl ConnectionLimiter {
    /// Creates a limiter with this many slots.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(SlotTable { limit, ..SlotTable::default() })))
    }

    /// Returns the number of slots in use.
    pub fn count(&self) -> usize {
        let slots = self.0.lock();
        slots.evictable.len() + slots.protected
    }

    /// Returns a slot for a new connection, evicting another if necessary. Returns `None` if all slots are protected.
    pub fn admit(&self) -> Option<ConnectionSlot> {
        let mut slots = self.0.lock();
        if slots.evictable.len() + slots.protected >= slots.limit {
            slots.evictable.pop_first()?.1.cancel();
        }
        slots.last_number += 1;
        let number = slots.last_number;
        let evicted = CancellationToken::new();
        slots.evictable.insert(number, evicted.clone());
        Some(ConnectionSlot { connections: self.clone(), number, evicted })
    }
}

impl ConnectionSlot {
    /// Protects the connection from eviction. Call it after an authorized request.
    pub fn protect(&self) {
        let mut slots = self.connections.0.lock();
        if slots.evictable.remove(&self.number).is_some() {
            slots.protected += 1;
        }
    }

    /// Returns a future that completes when the connection is evicted. The caller must then close the connection.
    pub fn evicted(&self) -> WaitForCancellationFutureOwned {
        self.evicted.clone().cancelled_owned()
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut slots = self.connections.0.lock();
        if slots.evictable.remove(&self.number).is_none() && !self.evicted.is_cancelled() {
            slots.protected -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unprotected_connections_are_evicted_and_the_oldest_first() {
        let connections = ConnectionLimiter::new(4);
        let mut slots: Vec<_> = (0..4).map(|_| connections.admit().unwrap()).collect();
        slots[0].protect();
        slots.push(connections.admit().unwrap());
        let evicted: Vec<_> = (0..slots.len()).filter(|at| slots[*at].evicted.is_cancelled()).collect();
        assert_eq!(evicted, [1]);

        slots.iter().for_each(ConnectionSlot::protect);
        slots.remove(1);
        assert!(connections.admit().is_none());
        slots.pop();
        assert!(connections.admit().is_some());
    }
}
