//! The stored form of a mirror's report, which `status` and `flush --mirror` read.

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::error::Result;
use coldlog_format::segment::layout::MIRRORS;
use serde::{Deserialize, Serialize};

use super::StatusObject;
use crate::index::Archive;

/// Everything that one mirror reports about itself and its tables.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MirrorReport {
    /// The mirror's name and version, the time of the report, and the state of each table.
    pub status: v1::MirrorStatus,
    /// The age at which this report no longer shows that the mirror is running.
    pub silent_after_ms: i64,
    /// The ids of the pauses that the mirror has applied.
    pub pauses: Vec<String>,
    /// The ids of the flushes that the mirror has completed.
    pub flushed: Vec<String>,
}

impl StatusObject for MirrorReport {
    const PREFIX: &'static str = MIRRORS;
    const IS_COMPRESSED: bool = false;

    fn process_name(&self) -> &str {
        &self.status.name
    }
}

impl MirrorReport {
    /// Reads every mirror's report, by name. A damaged report becomes an empty one, so its mirror shows as silent.
    pub(crate) async fn read_all_or_empty(archive: &Archive) -> Result<BTreeMap<String, Self>> {
        let reports = Self::read_all(archive).await?;
        Ok(reports.into_iter().map(|(name, report)| (name, report.unwrap_or_default())).collect())
    }

    pub(crate) fn is_live(&self, now_ms: i64) -> bool {
        now_ms.saturating_sub(self.status.seen_ms) <= self.silent_after_ms
    }

    pub(crate) fn has_topic(&self, topic: &str) -> bool {
        self.status.tables.iter().flat_map(|table| &table.topics).any(|mirrored| mirrored == topic)
    }
}
