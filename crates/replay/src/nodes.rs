//! Which process leads each partition and coordinates each group. All work it out alike, so they never talk.

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
};
use kafka_protocol::messages::BrokerId;

pub struct Nodes {
    /// Sorted, so the order in which they were given does not matter. A node's id is its place.
    all: Vec<HostPort>,
    own: usize,
}

impl Nodes {
    pub fn new(mut all: Vec<HostPort>, own: &HostPort) -> Result<Self> {
        if all.is_empty() {
            all.push(own.clone());
        }
        all.sort();
        all.dedup();
        if let Some(unreachable) = all.iter().find(|node| node.port == 0) {
            bail!(Config, "clients cannot connect to {unreachable}; give the real port");
        }
        match all.iter().position(|node| node == own) {
            Some(own) => Ok(Self { all, own }),
            None => bail!(Config, "--nodes lacks this process, {own}; add it, or give its name there to --advertise"),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (BrokerId, &HostPort)> {
        (0..self.all.len() as u64).map(|place| self.at(place))
    }

    pub fn own(&self) -> (BrokerId, &HostPort) {
        self.at(self.own as u64)
    }

    /// Any node serves any partition that it is asked for. This only spreads the load, and the caches.
    pub fn leader(&self, topic: &str, partition: i32) -> BrokerId {
        self.at(u64::from(crc32fast::hash(topic.as_bytes())) + partition as u64).0
    }

    pub fn at(&self, hash: u64) -> (BrokerId, &HostPort) {
        let place = (hash % self.all.len() as u64) as usize;
        (BrokerId(place as i32), &self.all[place])
    }
}
