//! The stored form of a backup process's report, which `status` and the other backup processes read.

use coldlog_api::v1;
use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{ClusterId, Offset},
    segment::layout::BACKUPS,
};
use serde::{Deserialize, Serialize};

use super::{PartitionName, StatusObject};
use crate::index::Archive;

/// Everything that one backup process reports about itself and its partitions.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackupReport {
    /// The process's name.
    pub name: String,
    /// The version of coldlog.
    pub version: String,
    /// The time at which the report was built.
    pub at_ms: i64,
    /// The age at which this report no longer shows that the process is running.
    pub silent_after_ms: i64,
    /// True in the last report before a clean shutdown.
    pub has_stopped: bool,
    /// The cluster that the process follows, once a broker has answered.
    pub cluster: Option<ClusterId>,
    /// The last time at which a broker answered.
    pub contact_ms: i64,
    /// The globs of the topics that the process backs up. There are none if it backs up all topics.
    pub patterns: Vec<String>,
    /// The last time at which the newest checkpoint matched the cluster, if this process writes the checkpoints.
    pub checkpoint_ms: Option<i64>,
    /// The partitions that are assigned to the process.
    pub partitions: Vec<BackedUpPartition>,
    /// A sentence for each thing that currently fails.
    pub problems: Vec<String>,
}

/// The state of one partition's backup.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackedUpPartition {
    /// The partition.
    pub name: PartitionName,
    /// The offset up to which the archive has the partition, once that is known.
    pub end: Option<Offset>,
    /// The records that are not archived yet, if the leader has answered recently. Their size is an estimate.
    pub at_risk: Option<v1::AtRisk>,
    /// The number of offsets that Kafka removed before this process could read them.
    pub missed: u64,
    /// The reason why the partition is not being backed up.
    pub error: Option<String>,
}

impl StatusObject for BackupReport {
    const PREFIX: &'static str = BACKUPS;
    const IS_COMPRESSED: bool = true;

    fn process_name(&self) -> &str {
        &self.name
    }
}

impl BackupReport {
    /// Reads every report. A damaged report becomes an empty one, so its process shows as silent.
    pub async fn read_all_or_empty(archive: &Archive) -> Result<Vec<Self>> {
        let reports = Self::read_all(archive).await?.into_iter();
        Ok(reports.map(|(name, report)| Self { name, ..report.unwrap_or_default() }).collect())
    }

    /// Reads the reports of all processes but one, and leaves out the damaged ones.
    pub async fn read_others(archive: &Archive, own_name: &str) -> Result<Vec<Self>> {
        let names = Self::names(archive).await?.into_iter().filter(|name| name != own_name);
        let reads = names.map(|name| async move { Self::read(archive, &name).await });
        Ok(futures::future::try_join_all(reads).await?.into_iter().flatten().flatten().collect())
    }

    /// Returns true if the process has not stopped, and this report is recent.
    pub fn is_live(&self, now_ms: i64) -> bool {
        !self.has_stopped && now_ms.saturating_sub(self.at_ms) <= self.silent_after_ms
    }
}
