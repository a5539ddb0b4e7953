//! Chooses the brokers of each restored partition.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_kafka_client::{BrokerLayout, ClusterLayout};

/// Spreads leaders and replicas over the brokers, with consecutive replicas in different racks.
pub struct Placement {
    brokers: Vec<i32>,
    next: usize,
}

impl Placement {
    pub fn new(target: &ClusterLayout) -> Self {
        let mut counts = BTreeMap::new();
        let rank_in_rack = |(id, broker): (&i32, &BrokerLayout)| {
            (*counts.entry(broker.rack.clone()).and_modify(|count| *count += 1).or_insert(0), broker.rack.clone(), *id)
        };
        let ranked: BTreeSet<_> = target.brokers.iter().map(rank_in_rack).collect();
        Self { brokers: ranked.into_iter().map(|(.., id)| id).collect(), next: 0 }
    }

    pub fn replicas(&mut self, count: usize) -> Vec<i32> {
        self.next += 1;
        self.brokers.iter().copied().cycle().skip((self.next - 1) % self.brokers.len().max(1)).take(count).collect()
    }
}
