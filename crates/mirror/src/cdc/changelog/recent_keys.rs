//! Finds a create of a key that the table already has.
//!
//! PostgreSQL allows that for a moment under a deferrable key. The later delete of the old row then names the same key,
//! and would remove the new row too.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use coldlog_common::error::Result;
use twox_hash::XxHash3_128;

use super::toast::Row;
use crate::cdc::apply::key_encoder::KeyEncoder;

/// About 16 MiB of them.
const MOST_KEYS: usize = 400_000;

/// Whether each key is live, by its digest, for the rows since the key index last caught up.
#[derive(Default)]
pub struct RecentKeys(HashMap<u128, bool>);

impl RecentKeys {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST_KEYS
    }

    /// Takes a batch's rows, and gives the place of the first that creates a live key. `was_live` asks the key index.
    pub fn first_clash(
        &mut self,
        batch: &RecordBatch,
        rows: &[Row],
        key: &KeyEncoder,
        mut was_live: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<Option<usize>> {
        let mut clash = None;
        key.each(batch, |at, key| {
            let recent = self.0.insert(XxHash3_128::oneshot(key), !rows[at].is_delete);
            if rows[at].has_new_key && clash.is_none() && recent.map_or_else(|| was_live(key), Ok)? {
                clash = Some(at);
            }
            Ok(())
        })?;
        Ok(clash)
    }
}
