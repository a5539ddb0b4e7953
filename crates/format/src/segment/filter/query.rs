//! The fields of a record that can be indexed, their hashes, and the queries on them.

use std::collections::BTreeSet;

use bytes::Bytes;
use twox_hash::XxHash3_128;

use crate::kafka::records::Record;

/// Only this many bytes of a key or a header's value are hashed, so that an upload need not hold a longer one.
pub(super) const HASHED_BYTES: usize = 4096;

/// The parts of a record that a filter covers.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexedFields {
    /// True if the records' keys are indexed.
    pub keys: bool,
    /// The names of the headers whose values are indexed.
    pub headers: BTreeSet<String>,
}

impl IndexedFields {
    /// Returns true if no field is indexed.
    pub fn is_empty(&self) -> bool {
        !self.keys && self.headers.is_empty()
    }

    /// Returns true if every field of `other` is among these.
    pub fn includes(&self, other: &Self) -> bool {
        (self.keys || !other.keys) && self.headers.is_superset(&other.headers)
    }
}

/// The hash of a key, or of a header's name and value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub(super) u64);

impl Term {
    /// Hashes a record's key.
    pub fn key(key: &[u8]) -> Self {
        Self::seeded(0, key)
    }

    /// Hashes a header.
    pub fn header(name: &[u8], value: &[u8]) -> Self {
        Self::seeded(XxHash3_128::oneshot(name) as u64, value)
    }

    fn seeded(seed: u64, bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot_with_seed(seed, &bytes[..bytes.len().min(HASHED_BYTES)]) as u64)
    }

    pub(super) fn leading_bits(self, bits: u8) -> u64 {
        self.0.unbounded_shr(64 - u32::from(bits))
    }
}

/// Selects the records that have one of some keys, and all of some headers.
#[derive(Clone, Debug, Default)]
pub struct RecordQuery {
    /// The keys to find. If there are none, every key matches.
    pub keys: Vec<Bytes>,
    /// The names and values of the headers that a record must have.
    pub headers: Vec<(String, Bytes)>,
}

impl RecordQuery {
    /// Returns true if every record matches.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.headers.is_empty()
    }

    /// Returns true if the record matches.
    pub fn matches(&self, record: &Record) -> bool {
        let has_header = |(name, value): &(String, Bytes)| {
            record.headers.clone().any(|header| header.0 == name.as_bytes() && header.1.as_ref() == Some(value))
        };
        (self.keys.is_empty() || record.key.as_ref().is_some_and(|key| self.keys.contains(key)))
            && self.headers.iter().all(has_header)
    }

    /// Returns the query's conditions on these fields. A matching record has one term of each condition.
    pub fn conditions_on(&self, fields: &IndexedFields) -> Vec<Vec<Term>> {
        let keys = (fields.keys && !self.keys.is_empty()).then(|| self.keys.iter().map(|key| Term::key(key)).collect());
        let headers = self.headers.iter().filter(|(name, _)| fields.headers.contains(name));
        headers.map(|(name, value)| vec![Term::header(name.as_bytes(), value)]).chain(keys).collect()
    }
}
