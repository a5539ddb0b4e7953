//! Counts bad records by their cause.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

/// The number of causes is limited because they contain field names, and bad input can have any number of those.
const MAX_CAUSES: usize = 1000;
const MAX_SHOWN: usize = 5;

/// Counts of bad records by cause. Causes that differ only in digits, which are mostly positions, are counted together.
#[derive(Clone, Default)]
pub struct BadRecordCauses(BTreeMap<String, CauseCount>);

/// The number of bad records that have one cause.
#[derive(Clone, Serialize)]
pub struct CauseCount {
    /// The error message of the first of these records.
    pub cause: String,
    /// The number of records.
    pub records: u64,
}

impl BadRecordCauses {
    pub fn add(&mut self, cause: String, records: u64) {
        let key = cause.replace(|c: char| c.is_ascii_digit(), "");
        if self.0.len() < MAX_CAUSES || self.0.contains_key(&key) {
            self.0.entry(key).or_insert(CauseCount { cause, records: 0 }).records += records;
        }
    }

    pub fn merge(&mut self, more: Self) {
        more.0.into_values().for_each(|count| self.add(count.cause, count.records));
    }

    /// Returns the most frequent causes, in descending order.
    pub fn most_frequent(&self) -> Vec<CauseCount> {
        let mut counts: Vec<&CauseCount> = self.0.values().collect();
        counts.sort_by_key(|count| Reverse(count.records));
        counts.into_iter().take(MAX_SHOWN).cloned().collect()
    }
}
