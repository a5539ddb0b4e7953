//! What one sidecar tells the others and the commands. It is the one object that is written again under its name.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{PartitionId, Topic, Uuid},
    segment::layout::HEARTBEATS,
};
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{index::Archive, metrics::Tally};

const SUFFIX: &str = ".json.zst";
const MAX_JSON_BYTES: u64 = 256 << 20;
const PARALLEL_READS: usize = 16;

/// Fields may be added, so that releases can read each other's.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    pub name: String,
    /// Random for each run.
    pub process: u64,
    /// Whether another process has lately written under this name.
    pub has_namesake: bool,
    pub at_ms: i64,
    pub silent_after_ms: i64,
    pub has_stopped: bool,
    /// What should be the same on every sidecar, or a digest of it.
    pub setup: BTreeMap<String, String>,
    pub config_error: Option<String>,
    /// Why the archive does not admit it as a writer.
    pub write_refusal: Option<String>,
    pub stores: BTreeMap<String, StoreReport>,
    /// Fingerprints, by name.
    pub keys: BTreeMap<String, String>,
    /// How many records it has taken up, and the ids of the pauses among them that are in force.
    pub changes: usize,
    pub pauses: Vec<String>,
    /// The ids of the records that no later one has superseded. None from a release that does not prune them.
    pub changes_in_effect: Option<BTreeSet<String>>,
    pub upload_rate: u64,
    pub download_rate: u64,
    pub running_uploads: u32,
    pub tally: Tally,
    pub topics: BTreeMap<String, TopicReport>,
    /// Whose uploads have just failed, with why.
    pub failing: Vec<(PartitionName, String)>,
    pub has_log_dirs: bool,
    pub log_dir_error: Option<String>,
    /// None if the log dirs have not been read lately.
    pub partitions: Option<Vec<PartitionReport>>,
    pub held: Option<HeldTopics>,
    pub disks: Vec<v1::Disk>,
    pub jobs: BTreeMap<String, Progress>,
    pub samples: Vec<Sample>,
}

/// The topics that a sidecar's broker has a replica of.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldTopics {
    pub cluster: Option<String>,
    pub ids: BTreeSet<String>,
    /// When the sidecar last saw all of them. None if it cannot tell.
    pub complete_at_ms: Option<i64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoreReport {
    pub url: String,
    /// From its marker.
    pub id: Option<u32>,
    pub is_up: Option<bool>,
    pub error: Option<v1::Failure>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicReport {
    pub is_enabled: bool,
    pub store: String,
    pub tally: Tally,
    pub quota: Option<u64>,
    pub quota_used: Option<u64>,
    pub paused_by_quota_since_ms: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PartitionName {
    pub topic: String,
    pub topic_id: String,
    pub number: i32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionReport {
    pub name: PartitionName,
    pub start: i64,
    /// Where the active segment begins.
    pub closed_until: i64,
    pub high_watermark: Option<i64>,
    /// None if the index could not be read, or the topic is switched off.
    pub lag: Option<v1::Lag>,
    /// The first local offset that is not known to be archived, and the size of the segments from there that are not.
    pub unarchived_from: i64,
    pub unarchived_bytes: u64,
}

/// One sidecar's part of a flush.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub since_ms: i64,
    pub left: Vec<Left>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Left {
    pub name: PartitionName,
    pub from: i64,
    pub until: i64,
    pub bytes: u64,
    /// Whether what was not committed at the call has been taken out.
    pub is_settled: bool,
}

/// Totals since the sidecar started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub at_ms: i64,
    pub uploaded: u64,
    pub downloaded: u64,
    pub reads: u64,
    pub writes: u64,
}

/// By name. One that is damaged is an error of its own.
pub type Heartbeats = BTreeMap<String, Result<Heartbeat>>;

pub fn sidecar_name(text: &str) -> Result<String> {
    if text.len() > 200 || Topic::new(text).is_err() {
        bail!(Config, "a sidecar's name has 1 to 200 of `a-z A-Z 0-9 . _ -`");
    }
    Ok(text.into())
}

impl Heartbeat {
    pub fn state(&self, now_ms: i64) -> &'static str {
        match now_ms.saturating_sub(self.at_ms) > self.silent_after_ms {
            _ if self.has_stopped => "stopped",
            true => "silent",
            false => "live",
        }
    }

    pub fn is_live(&self, now_ms: i64) -> bool {
        self.state(now_ms) == "live"
    }

    /// A sidecar of an earlier release lists only the partitions in its log dirs.
    pub fn held_topics(&self) -> HeldTopics {
        self.held.clone().unwrap_or_else(|| HeldTopics {
            cluster: None,
            ids: self.partitions.iter().flatten().map(|found| found.name.topic_id.clone()).collect(),
            complete_at_ms: (self.partitions.is_some() && self.log_dir_error.is_none()).then_some(self.at_ms),
        })
    }

    pub(super) async fn write(self, archive: &Archive) -> Result<()> {
        let key = key(&self.name);
        let encode = move || {
            let json = serde_json::to_vec(&self).map_err(|error| Error::new(Kind::Invalid, error))?;
            Ok(zstd::encode_all(&json[..], 1)?)
        };
        // A place that has lost its marker is not ours to write to.
        let (bytes, _) = tokio::try_join!(blocking(encode), archive.check())?;
        archive.default_store().put(&key, bytes.into()).await
    }

    pub async fn read(archive: &Archive, name: &str) -> Result<Option<Result<Self>>> {
        let store = archive.default_store();
        let key = key(name);
        let bytes = match store.read(&key).await {
            Err(error) if error.kind == Kind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let decode = move || {
            let mut json = Vec::new();
            zstd::Decoder::new(&bytes[..])?.take(MAX_JSON_BYTES).read_to_end(&mut json)?;
            serde_json::from_slice(&json).map_err(|error| Error::new(Kind::DataLoss, error))
        };
        Ok(Some(blocking(decode).await.context(format_args!("cannot read {store}/{key}"))))
    }

    pub async fn read_all(archive: &Archive) -> Result<Heartbeats> {
        let objects = archive.default_store().list(HEARTBEATS, Filter::All).await?;
        let names: Vec<String> =
            objects.iter().filter_map(|object| sidecar_name(object.strip_suffix(SUFFIX)?).ok()).collect();
        let read =
            |name: String| async move { Result::<_>::Ok(Self::read(archive, &name).await?.map(|beat| (name, beat))) };
        let all: Vec<_> = stream::iter(names).map(read).buffered(PARALLEL_READS).try_collect().await?;
        Ok(all.into_iter().flatten().collect())
    }

    pub async fn delete(archive: &Archive, name: &str) -> Result<()> {
        archive.default_store().delete(&key(name)).await
    }
}

fn key(name: &str) -> String {
    format!("{HEARTBEATS}{name}{SUFFIX}")
}

impl From<&PartitionId> for PartitionName {
    fn from(id: &PartitionId) -> Self {
        Self { topic: id.topic.to_string(), topic_id: id.topic_id.to_string(), number: id.number }
    }
}

impl PartitionName {
    pub fn id(&self) -> Option<PartitionId> {
        let topic = Topic::new(&self.topic).ok()?;
        let topic_id = Uuid::parse(&self.topic_id).ok()?;
        (self.number >= 0).then_some(PartitionId { topic, topic_id, number: self.number })
    }
}
