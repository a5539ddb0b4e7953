//! The limit on connections. At the limit a newcomer takes the seat of the oldest stranger, which is a connection
//! that has made no permitted call, so connections that stall or idle cannot keep a client out.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

#[derive(Clone)]
pub struct Connections(Arc<Mutex<Seats>>);

#[derive(Default)]
struct Seats {
    most: usize,
    issued: u64,
    strangers: BTreeMap<u64, CancellationToken>,
    kept: usize,
}

/// Given back when dropped.
pub struct Seat {
    connections: Connections,
    number: u64,
    lost: CancellationToken,
}

impl Connections {
    pub fn new(most: usize) -> Self {
        Self(Arc::new(Mutex::new(Seats { most, ..Seats::default() })))
    }

    pub fn count(&self) -> usize {
        let seats = self.0.lock();
        seats.strangers.len() + seats.kept
    }

    /// `None` if every seat is kept.
    pub fn admit(&self) -> Option<Seat> {
        let mut seats = self.0.lock();
        if seats.strangers.len() + seats.kept >= seats.most {
            seats.strangers.pop_first()?.1.cancel();
        }
        seats.issued += 1;
        let number = seats.issued;
        let lost = CancellationToken::new();
        seats.strangers.insert(number, lost.clone());
        Some(Seat { connections: self.clone(), number, lost })
    }
}

impl Seat {
    /// No newcomer takes it from now on.
    pub fn keep(&self) {
        let mut seats = self.connections.0.lock();
        if seats.strangers.remove(&self.number).is_some() {
            seats.kept += 1;
        }
    }

    /// The connection has to close then.
    pub fn lost(&self) -> WaitForCancellationFutureOwned {
        self.lost.clone().cancelled_owned()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.connections.0.lock();
        if seats.strangers.remove(&self.number).is_none() && !self.lost.is_cancelled() {
            seats.kept -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_strangers_make_room_and_the_oldest_first() {
        let connections = Connections::new(4);
        let mut seats: Vec<_> = (0..4).map(|_| connections.admit().unwrap()).collect();
        seats[0].keep();
        seats.push(connections.admit().unwrap());
        let lost: Vec<_> = (0..seats.len()).filter(|at| seats[*at].lost.is_cancelled()).collect();
        assert_eq!(lost, [1]);

        seats.iter().for_each(Seat::keep);
        seats.remove(1);
        assert!(connections.admit().is_none());
        seats.pop();
        assert!(connections.admit().is_some());
    }
}
