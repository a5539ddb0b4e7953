//! Which uploads are under way, and which partitions are failing, so that a stall shows.

use std::{
    collections::{BTreeMap, btree_map},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Result, bail},
    runtime,
};
use coldlog_format::kafka::PartitionId;
use parking_lot::Mutex;

use super::clock::Clock;

const MAX_UPLOADS: usize = 512;
const MAX_FAILING: usize = 10_000;

#[derive(Default)]
pub struct Activity(Mutex<State>);

#[derive(Default)]
struct State {
    next_number: u64,
    running: BTreeMap<u64, (PartitionId, i64, Arc<Clock>)>,
    failing: BTreeMap<PartitionId, Failing>,
}

pub struct Running {
    pub partition: PartitionId,
    pub start_offset: i64,
    pub age: Duration,
}

#[derive(Clone)]
pub struct Failing {
    pub last_error: Error,
    pub since_ms: i64,
    pub last_ms: i64,
}

pub struct Ticket<'a> {
    activity: &'a Activity,
    number: u64,
}

impl Activity {
    pub(super) fn begin(&self, partition: &PartitionId, start_offset: i64, clock: Arc<Clock>) -> Result<Ticket<'_>> {
        let mut state = self.0.lock();
        if state.running.len() >= MAX_UPLOADS {
            bail!(Busy, "{MAX_UPLOADS} uploads are already waiting or running");
        }
        state.next_number += 1;
        let number = state.next_number;
        state.running.insert(number, (partition.clone(), start_offset, clock));
        Ok(Ticket { activity: self, number })
    }

    pub(super) fn note(&self, partition: &PartitionId, error: Option<&Error>) {
        let mut state = self.0.lock();
        let now_ms = runtime::now_ms();
        let has_room = state.failing.len() < MAX_FAILING;
        match (state.failing.entry(partition.clone()), error.cloned()) {
            (btree_map::Entry::Occupied(failing), None) => drop(failing.remove()),
            (btree_map::Entry::Occupied(mut failing), Some(last_error)) => {
                *failing.get_mut() = Failing { last_error, last_ms: now_ms, since_ms: failing.get().since_ms };
            }
            (btree_map::Entry::Vacant(place), Some(last_error)) if has_room => {
                place.insert(Failing { last_error, since_ms: now_ms, last_ms: now_ms });
            }
            _ => {}
        }
    }

    /// Oldest first.
    pub fn running(&self) -> Vec<Running> {
        let describe = |(partition, start_offset, clock): &(PartitionId, i64, Arc<Clock>)| Running {
            partition: partition.clone(),
            start_offset: *start_offset,
            age: clock.age(),
        };
        let mut running: Vec<Running> = self.0.lock().running.values().map(describe).collect();
        running.sort_by_key(|upload| std::cmp::Reverse(upload.age));
        running
    }

    pub fn failing(&self) -> BTreeMap<PartitionId, Failing> {
        self.0.lock().failing.clone()
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.activity.0.lock().running.remove(&self.number);
    }
}
