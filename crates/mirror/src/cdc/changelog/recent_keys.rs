//! Detects an insert of a key that the table already has.
//!
//! Under a deferrable key, PostgreSQL lets two rows have the same key within a transaction. The later delete of the old
//! row names only that key, so the mirror would remove the new row too.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use coldlog_common::error::Result;
use twox_hash::XxHash3_128;

use super::toast::RowMetadata;
use crate::cdc::apply::key_encoder::KeyEncoder;

/// The limit on tracked keys, which take about 16 MiB.
const MAX_KEYS: usize = 400_000;

/// The keys written since the key index was last updated. Each key's digest maps to false if the key's last change was
/// a delete, and otherwise to true.
#[derive(Default)]
pub struct RecentKeys(HashMap<u128, bool>);

impl RecentKeys {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_KEYS
    }

    /// Records a batch's keys, and returns the index of the first row that inserts an existing key. `was_live` looks a
    /// key up in the key index.
    pub fn first_duplicate(
        &mut self,
        batch: &RecordBatch,
        rows: &[RowMetadata],
        key: &KeyEncoder,
        mut was_live: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let mut duplicate = None;
        key.each(batch, |at, key| {
            let recent = self.0.insert(XxHash3_128::oneshot(key), !rows[at].is_delete);
            if rows[at].requires_new_key && duplicate.is_none() && recent.map_or_else(|| was_live(key), Ok)? {
                duplicate = Some(at);
            }
            Ok(())
        })?;
        Ok(duplicate)
    }
}
