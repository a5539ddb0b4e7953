//! Plans and applies `coldlog trim`, which erases old records at an operator's request.

use std::sync::Arc;

use coldlog_common::error::{Result, bail};
use coldlog_format::{
    kafka::Offset,
    segment::{DeleteReason, Entry, LogStart, LogVersion, Origin},
};

use super::{
    delete::delete_all,
    delete_range::{advance_log_start, keys_to_delete},
};
use crate::index::{Archive, IndexView, Lineage, Partition};

/// The data that an operator erases from one partition. It never includes the plugin's segments.
#[derive(Clone, Copy, Debug)]
pub enum TrimPlan {
    /// The records below this log start.
    Records(LogStart),
    /// Earlier log versions of a compacted topic.
    LogVersions {
        /// Every version with a lower number is erased.
        number: u32,
        /// The segments of version `number` that end at or before this offset are erased too, because the plugin's
        /// copies have replaced them.
        replaced_until: Offset,
    },
}

impl TrimPlan {
    /// Plans the erasure of the records before `offset`. Fails if Kafka still serves some of them, or if some are not
    /// archived yet.
    pub fn before_offset(view: &IndexView, lineage: &Lineage, offset: Offset) -> Result<Self> {
        let end = lineage.offsets().map_or(Offset::ZERO, |all| all.end);
        if offset > end {
            bail!(
                Refused,
                "the archive ends before offset {end}, so a trim to {offset} would erase records before they are \
                 archived. Pass an offset up to {end}, or name other partitions with --partition"
            );
        }
        let kafka_start = lineage.kafka_start.unwrap_or(Offset::ZERO);
        let served = view.plugin_segments().find(|entry| entry.key.end > kafka_start && !view.is_deleted_by_kafka());
        if let Some(served_from) = served.map(|entry| entry.key.start.max(kafka_start)).filter(|from| *from < offset) {
            bail!(
                Refused,
                "Kafka still serves the records from offset {served_from}. Delete them with kafka-delete-records.sh \
                 first, and repeat this command after 75 seconds"
            );
        }
        Ok(Self::Records(LogStart { offset, epoch: view.highest_epoch() }))
    }

    /// Plans the erasure of the log versions before `number`. The plan never includes a segment that readers see.
    pub fn before_log_version(lineage: &Lineage, number: u32) -> Self {
        let current = lineage.version.number;
        let cleaned_log = lineage.cleaned_log;
        let is_replaced = number > current && cleaned_log.hides_older_copies;
        Self::LogVersions {
            number: number.min(current),
            replaced_until: if is_replaced { cleaned_log.plugin_only_until } else { Offset::ZERO },
        }
    }

    /// Returns true if the erasure deletes this segment.
    ///
    /// Erasing log versions deletes only the copies that `tier` made. This differs from the lineage's test for replaced
    /// copies, which retention uses and which also includes copies from the Tiering API.
    pub fn deletes(&self, entry: &Entry) -> bool {
        match self {
            Self::Records(start) => entry.origin != Origin::Plugin && start.covers(&entry.key),
            Self::LogVersions { number, replaced_until } => {
                let version = LogVersion::of(&entry.key).number;
                entry.origin == Origin::Tier
                    && (version < *number || version == *number && entry.key.end <= *replaced_until)
            }
        }
    }

    /// Erases the data. The call can be repeated after a failure.
    pub async fn apply(self, archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
        if let Self::Records(start) = self {
            return advance_log_start(archive, partition, start).await;
        }
        let keys = keys_to_delete(archive, partition, &partition.cached_view(), |copy| self.deletes(copy));
        delete_all(archive, partition, keys, DeleteReason::Trimmed).await
    }
}
