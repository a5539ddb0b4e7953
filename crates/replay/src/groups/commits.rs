//! Handles OffsetCommit and OffsetFetch requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::error::{Error, Kind};
use coldlog_core::{
    metrics::Stage,
    throttled_log::{log_data_loss, warn_throttled},
};
use coldlog_format::kafka::Offset;
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest, OffsetFetchResponse, TopicName,
        offset_commit_request::OffsetCommitRequestPartition,
        offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic},
        offset_fetch_response::{OffsetFetchResponsePartition, OffsetFetchResponseTopic},
    },
};
use tokio::time::Instant;

use super::{
    Coordinator,
    group::{Group, MemberIdentity},
    offset_store::{CommittedOffset, GroupOffsets, OffsetChange},
};
use crate::{
    archive_reader::CONCURRENT_LOOKUPS,
    error_code::{KafkaResult, error_code},
    permissions::Permissions,
};

/// A broker's default limit on the metadata of a commit.
const MAX_METADATA_BYTES: usize = 4096;

impl Coordinator {
    /// Stores the valid offsets of an OffsetCommit request, and responds once they are in the store.
    pub async fn commit_offsets(
        &self,
        permissions: &Permissions,
        request: OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let allowed = self.check_group(permissions, &request.group_id);
        let queries: Vec<_> =
            request.topics.iter().flat_map(|topic| topic.partitions.iter().map(|query| (&topic.name, query))).collect();
        let check = |position: usize| {
            let (topic, query) = queries[position];
            async move {
                allowed?;
                self.check_commit(permissions, topic, query).await
            }
        };
        let commits: Vec<_> = stream::iter(0..queries.len()).map(check).buffered(CONCURRENT_LOOKUPS).collect().await;
        let mut offsets = GroupOffsets::new();
        let mut results = Vec::new();
        for ((topic, query), commit) in queries.into_iter().zip(commits) {
            results.push(commit.map(|commit| {
                offsets.entry(topic.to_string()).or_default().insert(query.partition_index, commit);
            }));
        }
        let stored = async {
            allowed?;
            self.store_commits(&request, offsets).await
        }
        .await;
        let mut results = results.into_iter();
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(results.by_ref()).map(|(query, result)| {
                let partition = OffsetCommitResponsePartition::default().with_partition_index(query.partition_index);
                partition.with_error_code(error_code(&result.and(stored)))
            });
            OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }

    async fn check_commit(
        &self,
        permissions: &Permissions,
        topic: &str,
        query: &OffsetCommitRequestPartition,
    ) -> KafkaResult<CommittedOffset> {
        let partition = self.archive.topics.partition(&permissions.check_topic(topic)?, query.partition_index).await;
        let partition = partition
            .map_err(|error| self.report_store_error(&error))?
            .ok_or(ResponseError::UnknownTopicOrPartition)?;
        let metadata = query.committed_metadata.as_deref().unwrap_or_default();
        if metadata.len() > MAX_METADATA_BYTES {
            return Err(ResponseError::OffsetMetadataTooLarge);
        }
        Ok(CommittedOffset {
            topic_id: partition.id.topic_id.hex(),
            offset: Offset(query.committed_offset),
            metadata: metadata.into(),
        })
    }

    async fn store_commits(&self, request: &OffsetCommitRequest, offsets: GroupOffsets) -> KafkaResult<()> {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id_or_member_epoch;
        let identity = MemberIdentity { member_id: &request.member_id, instance_id, generation };
        // The commit is queued under the lock, so that a later generation's commit cannot overtake it.
        let stored = {
            let mut groups = self.active.lock();
            groups
                .get_mut(request.group_id.as_str())
                .unwrap_or(&mut Group::default())
                .check_commit(identity, Instant::now())?;
            self.offset_store.apply(&request.group_id, OffsetChange::Commit(offsets))
        };
        stored.await.map_err(|error| self.report_store_error(&error))
    }

    /// Returns a group's committed offsets, except those that belong to an earlier topic with the same name.
    pub async fn fetch_offsets(&self, permissions: &Permissions, request: OffsetFetchRequest) -> OffsetFetchResponse {
        let offsets = self.committed_offsets(permissions, &request.group_id).await;
        let wants_all = request.topics.is_none();
        // Partitions are deduplicated. Otherwise a small request could name a partition with large metadata many times,
        // and cause a huge response.
        let mut requested = BTreeMap::<TopicName, BTreeSet<i32>>::new();
        for topic in request.topics.into_iter().flatten() {
            requested.entry(topic.name).or_default().extend(topic.partition_indexes);
        }
        let stored = offsets.iter().flat_map(|offsets| offsets.iter());
        for (name, commits) in stored.filter(|(name, _)| wants_all && permissions.check_topic(name).is_ok()) {
            requested.insert(TopicName(name.clone().into()), commits.keys().copied().collect());
        }
        let mut topics = Vec::new();
        let mut response_code = error_code(&offsets);
        let look_up = |(name, numbers): (TopicName, BTreeSet<i32>)| async move {
            (self.archive.topic(permissions, &name, Duration::MAX).await, name, numbers)
        };
        let mut lookups = stream::iter(requested).map(look_up).buffered(CONCURRENT_LOOKUPS);
        while let Some((info, name, numbers)) = lookups.next().await {
            let current_id = match (&offsets, info) {
                (Err(error), _) => Err(*error),
                (_, Ok(info)) => Ok(Some(info.id.hex())),
                (_, Err(ResponseError::LeaderNotAvailable)) => {
                    // Clients retry only if this error is also in the response's top-level error code.
                    response_code = ResponseError::CoordinatorLoadInProgress.code();
                    Err(ResponseError::CoordinatorLoadInProgress)
                }
                (_, Err(error @ ResponseError::TopicAuthorizationFailed)) => Err(error),
                (_, Err(_)) => Ok(None),
            };
            let commits = offsets.as_ref().ok().and_then(|offsets| offsets.get(name.as_str()));
            let partitions = numbers.into_iter().filter_map(|number| {
                let is_current = |commit: &&CommittedOffset| {
                    current_id.as_ref().is_ok_and(|id| id.as_ref() == Some(&commit.topic_id))
                };
                let commit = commits.and_then(|commits| commits.get(&number)).filter(is_current);
                let partition = OffsetFetchResponsePartition::default()
                    .with_partition_index(number)
                    .with_error_code(error_code(&current_id))
                    .with_committed_offset(commit.map_or(-1, |commit| commit.offset.0))
                    .with_metadata(Some(commit.map(|commit| commit.metadata.clone()).unwrap_or_default().into()));
                (commit.is_some() || !wants_all).then_some(partition)
            });
            topics.push(OffsetFetchResponseTopic::default().with_partitions(partitions.collect()).with_name(name));
        }
        OffsetFetchResponse::default().with_error_code(response_code).with_topics(topics)
    }

    pub(super) async fn committed_offsets(
        &self,
        permissions: &Permissions,
        group: &str,
    ) -> KafkaResult<Arc<GroupOffsets>> {
        self.check_group(permissions, group)?;
        self.offset_store.offsets(group).await.map_err(|error| self.report_store_error(&error))
    }

    /// Logs and counts a failure of the store, and returns its error code.
    pub(super) fn report_store_error(&self, error: &Error) -> ResponseError {
        self.metrics.count_error(Stage::Groups, error);
        let (code, remedy) = match error.kind {
            _ if error.is_transient() => (ResponseError::CoordinatorLoadInProgress, ""),
            Kind::Denied | Kind::Refused => {
                (ResponseError::GroupAuthorizationFailed, "; allow access to that prefix, or pass --group-store")
            }
            Kind::Invalid => (ResponseError::InvalidCommitOffsetSize, ""),
            _ => (ResponseError::UnknownServerError, ""),
        };
        let message = format!("cannot read or store committed offsets: {error}{remedy}");
        if error.kind == Kind::DataLoss {
            log_data_loss(message)
        } else {
            warn_throttled(message)
        }
        code
    }
}
