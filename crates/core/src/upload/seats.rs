//! Keeps uploads that are under a limit from taking every slot, and every one of the broker's copier threads.
//!
//! One that finds no seat is turned away, and its broker comes back later. Kafka's thread goes on to a partition's next
//! segment at once, so a partition that has had a long turn while others were turned away is turned away once itself.

use std::{collections::BTreeMap, time::Duration};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::PartitionId;
use parking_lot::Mutex;
use tokio::time::Instant;

const TURN: Duration = Duration::from_secs(120);
/// A partition that comes back later than this has let go of its thread.
const BREAK: Duration = Duration::from_secs(10);

pub struct Seats {
    slots: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    taken: Vec<PartitionId>,
    /// When each began, and when its partition last left a seat.
    turns: BTreeMap<PartitionId, (Instant, Instant)>,
    last_full: Option<Instant>,
}

pub struct Seat<'a>(&'a Seats, PartitionId);

impl Seats {
    pub fn new(slots: usize) -> Self {
        Self { slots, state: Mutex::default() }
    }

    pub fn take(&self, partition: &PartitionId) -> Result<Seat<'_>> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.turns.retain(|id, (_, left)| now - *left < BREAK || state.taken.contains(id));
        // One slot is kept for topics with no limit, and one more for a topic that has no seat yet.
        let kept = if state.taken.iter().any(|seated| seated.topic == partition.topic) { 2 } else { 1 };
        if state.taken.len() >= self.slots.saturating_sub(kept).max(1) {
            state.last_full = Some(now);
            bail!(
                Deferred,
                "a limit is holding back {} uploads already, so this one has to wait its turn",
                state.taken.len()
            );
        }
        let (began, _) = *state.turns.entry(partition.clone()).or_insert((now, now));
        if now - began > TURN && state.last_full.is_some_and(|full| full > began) {
            state.turns.remove(partition);
            bail!(Deferred, "a limit is holding back other partitions too, and it is their turn");
        }
        state.taken.push(partition.clone());
        Ok(Seat(self, partition.clone()))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if let Some(at) = state.taken.iter().position(|seated| *seated == self.1) {
            state.taken.swap_remove(at);
        }
        state.turns.entry(self.1.clone()).and_modify(|(_, left)| *left = Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::{Topic, Uuid};

    use super::*;

    fn id(topic: &str, number: i32) -> PartitionId {
        PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid::ZERO, number }
    }

    #[tokio::test]
    async fn one_topic_leaves_a_seat_for_another_and_all_leave_a_slot() {
        let seats = Seats::new(10);
        let busy: Vec<_> = (0..20).filter_map(|number| seats.take(&id("busy", number)).ok()).collect();
        let others: Vec<_> = ["a", "b"].iter().filter_map(|topic| seats.take(&id(topic, 0)).ok()).collect();
        assert_eq!((busy.len(), others.len()), (8, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_turn_ends_only_if_another_was_turned_away() {
        let seats = Seats::new(1);
        let seat = seats.take(&id("a", 0)).unwrap();
        tokio::time::sleep(TURN * 2).await;
        drop(seat);
        let seat = seats.take(&id("a", 0)).unwrap();
        assert!(seats.take(&id("a", 1)).is_err());
        drop(seat);
        assert!(seats.take(&id("a", 0)).is_err());
        drop(seats.take(&id("a", 1)).unwrap());
        assert!(seats.take(&id("a", 0)).is_ok());
    }
}
