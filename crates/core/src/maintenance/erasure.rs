//! Plans and applies `coldlog trim`, which erases old records at an operator's request.

use std::sync::Arc;

use coldlog_common::error::{Result, bail};
use coldlog_format::segment::{Entry, LogStart, LogVersion, Origin, Reason};

use super::{
    delete::delete_all,
    log_start::{expire, keys_to_delete},
};
use crate::index::{Archive, Lineage, Partition, View};

/// What an operator erases from the copies that `tier` and `Tiering` made of one partition.
#[derive(Clone, Copy, Debug)]
pub enum Erasure {
    Records(LogStart),
    /// The log versions with a lower number than this, and that version's own segments up to `replaced_until`.
    LogVersions {
        number: u32,
        replaced_until: i64,
    },
}

impl Erasure {
    /// Refuses an offset that would hide records that Kafka still serves, or that are not archived yet.
    pub fn before_offset(view: &View, lineage: &Lineage, offset: i64) -> Result<Self> {
        let end = lineage.offsets().map_or(0, |all| all.end);
        if offset > end {
            bail!(
                Refused,
                "the archive ends before offset {end}, so a trim to {offset} would erase records before they are \
                 archived. Give an offset up to {end}, or name other partitions with --partition"
            );
        }
        let kafka_start = lineage.kafka_start.unwrap_or(0);
        let served = view.kafkas().find(|entry| entry.key.end > kafka_start && !view.is_deleted_by_kafka());
        if let Some(served_from) = served.map(|entry| entry.key.start.max(kafka_start)).filter(|from| *from < offset) {
            bail!(
                Refused,
                "Kafka still serves the records from offset {served_from}. Delete them with kafka-delete-records.sh \
                 first, and repeat this command after 75 seconds"
            );
        }
        Ok(Self::Records(LogStart { offset, epoch: view.highest_epoch() }))
    }

    /// Never includes a segment that readers see.
    pub fn before_log_version(lineage: &Lineage, number: u32) -> Self {
        let current = lineage.version.number;
        let cleaned_log = lineage.cleaned_log;
        let is_replaced = number > current && cleaned_log.hides_older_copies;
        Self::LogVersions {
            number: number.min(current),
            replaced_until: if is_replaced { cleaned_log.kafkas_until } else { 0 },
        }
    }

    /// True if the erasure deletes this segment.
    pub fn deletes(&self, entry: &Entry) -> bool {
        match self {
            Self::Records(start) => entry.origin != Origin::Plugin && start.covers(&entry.key),
            Self::LogVersions { number, replaced_until } => {
                let own = LogVersion::of(&entry.key).number;
                entry.origin == Origin::Tier && (own < *number || own == *number && entry.key.end <= *replaced_until)
            }
        }
    }

    pub async fn apply(self, archive: &Archive, partition: &Arc<Partition>) -> Result<()> {
        if let Self::Records(start) = self {
            return expire(archive, partition, start).await;
        }
        let keys = keys_to_delete(archive, partition, &partition.known(), |copy| self.deletes(copy));
        delete_all(archive, partition, keys, Reason::Trimmed).await
    }
}
