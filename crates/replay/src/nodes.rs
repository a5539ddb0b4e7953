//! Assigns each partition and each group to a replay process.
//!
//! Every process computes the same assignment from the same list of addresses, so the processes never communicate.

use coldlog_common::{
    error::{Result, bail},
    host_port::HostPort,
};
use kafka_protocol::messages::BrokerId;

/// The replay processes that share partitions and groups. Clients see them as the brokers of one cluster.
pub struct Nodes {
    /// The addresses, sorted so that the order of `--nodes` does not matter. A node's broker id is its index here.
    addresses: Vec<HostPort>,
    local_index: usize,
}

/// One replay process, as clients see it.
#[derive(PartialEq)]
pub(crate) struct Broker<'a> {
    pub id: BrokerId,
    pub address: &'a HostPort,
}

impl Nodes {
    /// Checks the advertised addresses of all processes, which must include `local`. An empty list means `local` alone.
    pub fn new(mut addresses: Vec<HostPort>, local: &HostPort) -> Result<Self> {
        if addresses.is_empty() {
            addresses.push(local.clone());
        }
        addresses.sort();
        addresses.dedup();
        if let Some(unreachable) = addresses.iter().find(|address| address.port == 0) {
            bail!(Config, "clients cannot connect to {unreachable}; give the real port");
        }
        match addresses.iter().position(|address| address == local) {
            Some(local_index) => Ok(Self { addresses, local_index }),
            None => bail!(
                Config,
                "--nodes does not include this process, {local}; add it, or set --advertise to its address in that list"
            ),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Broker<'_>> {
        (0..self.addresses.len()).map(|index| self.broker(index))
    }

    /// Returns this process.
    pub(crate) fn local(&self) -> Broker<'_> {
        self.broker(self.local_index)
    }

    /// Returns a partition's leader. Any node can serve any partition; leaders only spread the load and the caching.
    pub(crate) fn leader(&self, topic: &str, partition: i32) -> BrokerId {
        self.for_hash(u64::from(crc32fast::hash(topic.as_bytes())) + partition as u64).id
    }

    /// Returns the node that is responsible for a hash.
    pub(crate) fn for_hash(&self, hash: u64) -> Broker<'_> {
        self.broker((hash % self.addresses.len() as u64) as usize)
    }

    fn broker(&self, index: usize) -> Broker<'_> {
        Broker { id: BrokerId(index as i32), address: &self.addresses[index] }
    }
}
