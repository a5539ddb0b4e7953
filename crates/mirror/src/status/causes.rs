//! Counts bad records by their cause.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

/// Field names are part of a cause, and junk can have any number of them.
const MOST_KEPT: usize = 1000;
const MOST_SHOWN: usize = 5;

/// By the cause without its digits, which are mostly positions.
#[derive(Clone, Default)]
pub struct BadRecordCauses(BTreeMap<String, CauseCount>);

#[derive(Clone, Serialize)]
pub struct CauseCount {
    /// As it was for the first of these records.
    pub cause: String,
    pub records: u64,
}

impl BadRecordCauses {
    pub fn add(&mut self, cause: String, records: u64) {
        let key = cause.replace(|c: char| c.is_ascii_digit(), "");
        if self.0.len() < MOST_KEPT || self.0.contains_key(&key) {
            self.0.entry(key).or_insert(CauseCount { cause, records: 0 }).records += records;
        }
    }

    pub fn merge(&mut self, more: Self) {
        more.0.into_values().for_each(|count| self.add(count.cause, count.records));
    }

    pub fn commonest(&self) -> Vec<CauseCount> {
        let mut counts: Vec<&CauseCount> = self.0.values().collect();
        counts.sort_by_key(|count| Reverse(count.records));
        counts.into_iter().take(MOST_SHOWN).cloned().collect()
    }
}
