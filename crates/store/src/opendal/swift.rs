//! Finds and deletes the segments of large Swift objects, which are objects of their own that opendal leaves behind.

use std::collections::{BTreeMap, BTreeSet};

use coldlog_common::error::Result;

use super::{opendal_error, store::OpendalStore};
use crate::{Store, UnfinishedUpload, prefixes};

const SEGMENTS: &str = ".segments/";
/// The length of what opendal appends to an object's name to name a segment: a UUID, `/` and 8 digits.
const SEGMENT_SUFFIX_BYTES: usize = 45;

/// How long the segments of an upload are left alone. Swift cannot abort an upload, so one that is still running could
/// complete and be acknowledged while its segments are being deleted.
pub(super) const ABANDONED_AFTER_MS: i64 = 12 * 3600 * 1000;

/// Returns the path of the object that a segment belongs to.
fn object_of(segment: &str) -> Option<&str> {
    segment.get(SEGMENTS.len()..segment.len().checked_sub(SEGMENT_SUFFIX_BYTES)?)
}

impl OpendalStore {
    /// Deletes the segments of every upload to this path.
    pub(super) async fn delete_swift_segments(&self, path: &str) -> Result<()> {
        let mut segments = Vec::new();
        let mut visit = |found: &str, _| segments.extend((object_of(found) == Some(path)).then(|| found.to_owned()));
        self.visit_paths(&format!("{SEGMENTS}{path}"), None, true, &mut visit).await?;
        for segment in segments {
            self.retry_policy.retry(|| async { self.operator.delete(&segment).await.map_err(opendal_error) }).await?;
        }
        Ok(())
    }

    /// Returns the keys that have no object, and only segments from before `before_ms`. If a later upload did create the
    /// object, the segments of the earlier upload are deleted with that object.
    pub(super) async fn list_unfinished_swift_uploads(&self, before_ms: i64) -> Result<Vec<UnfinishedUpload>> {
        let root = self.path("");
        let mut newest_ms = BTreeMap::<String, i64>::new();
        let mut add_segment = |found: &str, modified_ms: Option<i64>| {
            if let Some(key) = object_of(found).and_then(|path| path.strip_prefix(&root)) {
                let newest = newest_ms.entry(key.into()).or_default();
                *newest = modified_ms.unwrap_or(i64::MAX).max(*newest);
            }
        };
        self.visit_paths(&format!("{SEGMENTS}{root}"), None, true, &mut add_segment).await?;
        let mut listed = BTreeSet::new();
        let mut add_object = |found: &str, _| listed.extend(found.strip_prefix(&root).map(String::from));
        for directory in prefixes::LARGE_OBJECTS {
            self.visit_paths(&self.path(directory), None, true, &mut add_object).await?;
        }
        // An archive that is nested in this one's prefix has keys outside those directories.
        newest_ms.retain(|key, newest| *newest < before_ms && prefixes::may_be_large(key) && !listed.contains(key));
        Ok(newest_ms.into_iter().map(|(key, since_ms)| UnfinishedUpload { key, upload_id: None, since_ms }).collect())
    }

    /// Deletes an upload's segments, unless its object exists and the listing only lagged.
    pub(super) async fn discard_swift_upload(&self, key: &str) -> Result<()> {
        match self.status_if_exists(key).await? {
            Some(_) => Ok(()),
            None => self.delete_swift_segments(&self.path(key)).await,
        }
    }
}
