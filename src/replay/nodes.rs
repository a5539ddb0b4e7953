//! Which process leads each partition and coordinates each group. All work it out alike, so they never talk.

use std::{fmt, str::FromStr};

use kafka_protocol::messages::BrokerId;

use crate::error::{Error, Result, bail};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_name = !host.is_empty() && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
        match port.parse() {
            Ok(port) if is_name || bare.is_some() => Ok(Self { host: bare.unwrap_or(host).to_ascii_lowercase(), port }),
            _ => bail!(Config, "it should be HOST:PORT, such as 127.0.0.1:9192 or [::1]:9192"),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for (text, host) in [("Replay-0.x:1", "replay-0.x"), ("[::1]:1", "::1"), (" 10.0.0.1:1", "10.0.0.1")] {
            let parsed: HostPort = text.parse().unwrap();
            assert_eq!((&*parsed.host, parsed.to_string()), (host, text.trim().to_lowercase()));
        }
        for text in ["a", ":1", "a:", "a:65536", "::1:1", "PLAINTEXT://a:1"] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
