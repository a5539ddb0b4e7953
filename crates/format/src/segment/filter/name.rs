//! Formats and parses the names of a filter's objects.

use std::fmt;

use crate::{
    kafka::PartitionId,
    segment::{ArchiveFact, layout},
};

/// The identity of a filter, with which the names of both its objects begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilterId {
    /// The time at which its write began, in milliseconds.
    pub at_ms: i64,
    /// A random number.
    pub random: u64,
}

/// The name of a `.filter` object. It has what a merge needs to choose its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterName {
    /// The filter's identity.
    pub id: FilterId,
    /// The size of both objects together.
    pub bytes: u64,
    /// The result of [`Self::digest_of_key`] for the key that encrypts the filter.
    pub key_digest: u64,
}

impl FilterId {
    fn from_fields(at_ms: &str, random: &str) -> Option<Self> {
        Some(Self { at_ms: at_ms.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? })
    }

    /// Parses the name of a `.pages` object.
    pub fn of_pages(name: &str) -> Option<Self> {
        let (at_ms, random) = name.strip_suffix(".pages")?.split_once('-')?;
        Self::from_fields(at_ms, random).filter(|id| format!("{id}.pages") == name)
    }

    /// Returns the key of the filter's `.pages` object.
    pub fn pages_key(self, partition: &PartitionId) -> String {
        format!("{}{self}.pages", layout::filters(partition))
    }
}

impl FilterName {
    /// Returns a digest of a key's name, or 0 for a filter that is not encrypted.
    pub fn digest_of_key(name: Option<&str>) -> u64 {
        name.map_or(0, ArchiveFact::key_name_digest)
    }

    /// Parses a name. It accepts only the exact spelling that `Display` produces.
    pub fn parse(name: &str) -> Option<Self> {
        let [at_ms, random, bytes, key] = name.strip_suffix(".filter")?.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let id = FilterId::from_fields(at_ms, random)?;
        let parsed = Self { id, bytes: bytes.parse().ok()?, key_digest: u64::from_str_radix(key, 16).ok()? };
        (parsed.to_string() == name).then_some(parsed)
    }

    /// Returns the object's full key.
    pub fn key(&self, partition: &PartitionId) -> String {
        format!("{}{self}", layout::filters(partition))
    }
}

impl fmt::Display for FilterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:013}-{:016x}", self.at_ms, self.random)
    }
}

impl fmt::Display for FilterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:012}-{:016x}.filter", self.id, self.bytes, self.key_digest)
    }
}
