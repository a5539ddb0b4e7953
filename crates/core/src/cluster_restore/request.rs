//! The stored form of a request to restore a cluster, and of the brokers' progress with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use bytes::Bytes;
use coldlog_common::error::{Kind, Result};
use coldlog_format::{
    kafka::{ClusterId, Offset, Topic, Uuid, epochs::Epochs},
    segment::{
        StoreId,
        layout::{CONTROL_COMMANDS, RESTORES},
    },
};
use coldlog_store::Filter;
use serde::{Deserialize, Serialize};

use crate::{
    backup::{Acl, GroupOffsets, Quota},
    compressed_json,
    index::{Archive, Attachment},
};

/// The prefix of the empty object that marks a request as open. It lies among the control commands, which every sidecar
/// lists anyway, and which earlier releases tell from it by its name.
const MARKER_PREFIX: &str = "restore-";

/// Everything that a restore does.
#[derive(Clone, Serialize, Deserialize)]
pub struct RestoreRequest {
    /// A random id.
    pub id: Uuid,
    /// The cluster to restore into.
    pub cluster: ClusterId,
    /// The arguments that selected what is restored. A command with other arguments does not resume this request.
    pub arguments: Vec<String>,
    /// The URL of the archive to restore from, if that is another archive.
    pub from: Option<String>,
    /// The time of the restored state, if a checkpoint gives one.
    pub point_ms: Option<i64>,
    /// The topics.
    pub topics: Vec<TopicRestore>,
    /// The producers whose last transactions are aborted, each with an index into every partition's `abort_from`.
    pub rolled_back_producers: BTreeMap<i64, usize>,
    /// The consumer groups' offsets.
    pub groups: GroupOffsets,
    /// The access control entries.
    pub acls: Vec<Acl>,
    /// The client quotas.
    pub quotas: Vec<Quota>,
    /// A sentence for each thing that the restore does not bring back.
    pub losses: Vec<String>,
}

/// One topic to restore.
#[derive(Clone, Serialize, Deserialize)]
pub struct TopicRestore {
    /// The topic's name.
    pub name: Topic,
    /// The id of the archived topic.
    pub source_id: Uuid,
    /// The settings with which the topic is created.
    pub settings: BTreeMap<String, String>,
    /// The retention settings that are left off, because they would delete restored records at once.
    pub postponed_settings: BTreeMap<String, String>,
    /// The partitions, in order.
    pub partitions: Vec<PartitionRestore>,
}

/// One partition to restore.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartitionRestore {
    /// The brokers that get a replica, starting with the preferred leader.
    pub replicas: Vec<i32>,
    /// The restored offsets. Abort markers for the open transactions follow them.
    pub offsets: Range<Offset>,
    /// The leader epochs of the archived log.
    pub history: Epochs,
    /// The first part of the offsets, if it is served from the archive instead of being downloaded.
    pub attachment: Option<Attachment>,
    /// An estimate of the bytes that each replica downloads.
    pub bytes: u64,
    /// The offsets from which the commit markers of [`RestoreRequest::rolled_back_producers`] become abort markers.
    pub abort_from: Vec<Offset>,
}

impl PartitionRestore {
    /// Returns the offsets that are written to the brokers' disks.
    pub fn downloaded(&self) -> Range<Offset> {
        self.attachment.as_ref().map_or(self.offsets.start, |attachment| attachment.offsets.end)..self.offsets.end
    }
}

/// One broker's progress with a request.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BrokerProgress {
    /// The partitions whose directories are complete.
    pub written: BTreeSet<(Topic, i32)>,
    /// The bytes that the broker has written since it started.
    pub bytes: u64,
    /// The reason why the latest attempt at some partition failed.
    pub error: Option<String>,
}

/// Returns the id of the request that an object among the control commands marks as open.
pub(crate) fn marked_id(name: &str) -> Option<Uuid> {
    Uuid::from_hex(name.strip_prefix(MARKER_PREFIX)?)
}

fn marker(id: Uuid) -> String {
    format!("{CONTROL_COMMANDS}{MARKER_PREFIX}{}", id.hex())
}

fn key(id: Uuid, name: &str) -> String {
    format!("{RESTORES}{}/{name}", id.hex())
}

fn created_key(id: Uuid, topic_id: Uuid) -> String {
    key(id, &format!("created-{}", topic_id.hex()))
}

/// The restore requests of an archive.
#[derive(Clone, Copy)]
pub struct Restores<'a>(pub &'a Archive);

impl Restores<'_> {
    /// Stores a request, and marks it as open.
    pub async fn open(self, request: &RestoreRequest) -> Result<()> {
        let store = self.0.stores.get_checked(StoreId::DEFAULT).await?;
        compressed_json::write(&*store, &key(request.id, "request.json.zst"), request.clone()).await?;
        store.put(&marker(request.id), Bytes::new()).await
    }

    /// Returns the request that is open for this cluster, if there is one.
    pub async fn open_for(self, cluster: &ClusterId) -> Result<Option<RestoreRequest>> {
        let names = self.0.stores.default_store().list(CONTROL_COMMANDS, Filter::StartingWith(MARKER_PREFIX)).await?;
        for id in names.iter().filter_map(|name| marked_id(name)) {
            if let Some(request) = self.read(id).await?.filter(|request| request.cluster == *cluster) {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    /// Reads a request. Returns `None` if it has been closed.
    pub async fn read(self, id: Uuid) -> Result<Option<RestoreRequest>> {
        match compressed_json::read(&*self.0.stores.default_store(), &key(id, "request.json.zst")).await {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            request => request.map(Some),
        }
    }

    /// Deletes a request and the brokers' progress with it.
    pub async fn close(self, id: Uuid) -> Result<()> {
        let store = self.0.stores.get_checked(StoreId::DEFAULT).await?;
        store.delete(&marker(id)).await?;
        for name in store.list(&key(id, ""), Filter::All).await? {
            store.delete(&key(id, &name)).await?;
        }
        Ok(())
    }

    /// Records that the restore has created the topic that has this id.
    pub async fn mark_created(self, id: Uuid, topic_id: Uuid) -> Result<()> {
        self.0.stores.default_store().put(&created_key(id, topic_id), Bytes::new()).await
    }

    /// Returns true if [`Self::mark_created`] was called for this topic id.
    pub async fn has_created(self, id: Uuid, topic_id: Uuid) -> Result<bool> {
        match self.0.stores.default_store().read(&created_key(id, topic_id)).await {
            Err(error) if error.kind == Kind::NotFound => Ok(false),
            read => read.map(|_| true),
        }
    }

    /// Replaces a broker's progress.
    pub async fn write_progress(self, id: Uuid, broker: i32, progress: BrokerProgress) -> Result<()> {
        compressed_json::write(
            &*self.0.stores.default_store(),
            &key(id, &format!("broker-{broker}.json.zst")),
            progress,
        )
        .await
    }

    /// Reads a broker's progress. Returns `None` if the broker has not reported any.
    pub async fn read_progress(self, id: Uuid, broker: i32) -> Result<Option<BrokerProgress>> {
        match compressed_json::read(&*self.0.stores.default_store(), &key(id, &format!("broker-{broker}.json.zst")))
            .await
        {
            Err(error) if error.kind == Kind::NotFound => Ok(None),
            progress => progress.map(Some),
        }
    }
}
