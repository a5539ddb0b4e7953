//! Handles OffsetCommit and OffsetFetch requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind, Result},
    runtime::with_timeout,
};
use coldlog_core::{
    index::Partition,
    metrics::Stage,
    throttled_log::{log_data_loss, warn_throttled},
};
use coldlog_format::kafka::{LeaderEpoch, Offset};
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
    topic_cache::TopicInfo,
};

/// A broker's default limit on the metadata of a commit.
const MAX_METADATA_BYTES: usize = 4096;
/// The time limit for comparing a request's commits with the archive. Clients give up after 30 seconds.
const ELECTION_CHECK_TIMEOUT: Duration = Duration::from_secs(20);

impl Coordinator {
    /// Stores the valid offsets of an OffsetCommit request, and responds once they are in the store.
    pub async fn commit_offsets(
        &self,
        permissions: &Permissions,
        request: OffsetCommitRequest,
    ) -> OffsetCommitResponse {
        let deadline = Instant::now() + ELECTION_CHECK_TIMEOUT;
        let allowed = self.check_group(permissions, &request.group_id);
        let queries: Vec<_> =
            request.topics.iter().flat_map(|topic| topic.partitions.iter().map(|query| (&topic.name, query))).collect();
        let check = |position: usize| {
            let (topic, query) = queries[position];
            async move {
                allowed?;
                self.check_commit(permissions, topic, query, deadline).await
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
        deadline: Instant,
    ) -> KafkaResult<CommittedOffset> {
        let partition = self.archive.topics.partition(&permissions.check_topic(topic)?, query.partition_index).await;
        let partition = partition
            .map_err(|error| self.report_store_error(&error))?
            .ok_or(ResponseError::UnknownTopicOrPartition)?;
        let metadata = query.committed_metadata.as_deref().unwrap_or_default();
        if metadata.len() > MAX_METADATA_BYTES {
            return Err(ResponseError::OffsetMetadataTooLarge);
        }
        let offset = Offset(query.committed_offset);
        let claimed = LeaderEpoch(query.committed_leader_epoch);
        let leader_epoch = match claimed >= LeaderEpoch::ZERO {
            true => self.compare_epochs(deadline, self.epoch_of_commit(&partition, offset, claimed)).await?,
            false => None,
        };
        Ok(CommittedOffset { topic_id: partition.id.topic_id.hex(), offset, leader_epoch, metadata: metadata.into() })
    }

    async fn epoch_of_commit(
        &self,
        partition: &Arc<Partition>,
        offset: Offset,
        claimed: LeaderEpoch,
    ) -> Result<Option<LeaderEpoch>> {
        let mut log = self.archive.log(partition, self.archive.watcher.view(partition).await?).await?;
        // The consumer may have read from a node that has seen newer segments.
        if log.as_ref().and_then(|log| log.lineage.offsets()).is_some_and(|archived| offset > archived.end) {
            log = self.archive.log(partition, partition.view_within(Duration::ZERO).await?).await?;
        }
        let Some(log) = log else { return Ok(None) };
        log.epoch_of_commit(offset, claimed).await
    }

    /// Runs a comparison with the archive's leader epochs, and returns an error that clients retry if it is too slow.
    async fn compare_epochs<T>(
        &self,
        deadline: Instant,
        comparison: impl Future<Output = Result<T>>,
    ) -> KafkaResult<T> {
        // A listing continues after its caller has timed out, so the remaining partitions must not each start one. The
        // watcher keeps the listings, so a retry continues where this request ended.
        let time_left =
            deadline.checked_duration_since(Instant::now()).ok_or(ResponseError::CoordinatorLoadInProgress)?;
        with_timeout(time_left, comparison).await.map_err(|error| match self.archive.log_and_map_epoch_error(&error) {
            ResponseError::NotLeaderOrFollower => ResponseError::CoordinatorLoadInProgress,
            _ => ResponseError::UnknownServerError,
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
        let deadline = Instant::now() + ELECTION_CHECK_TIMEOUT;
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
        let look_up = |(name, numbers): (TopicName, BTreeSet<i32>)| async move {
            (self.archive.topic(permissions, &name, Duration::MAX).await, name, numbers)
        };
        let topics: Vec<_> = stream::iter(requested).map(look_up).buffered(CONCURRENT_LOOKUPS).collect().await;
        let queries: Vec<(usize, i32)> = (topics.iter().enumerate())
            .flat_map(|(position, (.., numbers))| numbers.iter().map(move |number| (position, *number)))
            .collect();
        let answer = |(position, number): (usize, i32)| {
            let (info, name, _) = &topics[position];
            let offsets = &offsets;
            async move {
                let commit = self.current_commit(permissions, offsets, info, name, number, deadline).await;
                (position, number, commit)
            }
        };
        let mut answers = stream::iter(queries).map(answer).buffered(CONCURRENT_LOOKUPS);
        let mut responses: Vec<_> =
            topics.iter().map(|(_, name, _)| OffsetFetchResponseTopic::default().with_name(name.clone())).collect();
        let mut response_code = error_code(&offsets);
        while let Some((position, number, commit)) = answers.next().await {
            let code = error_code(&commit);
            // Clients retry only if this error is also in the response's top-level error code.
            if code == ResponseError::CoordinatorLoadInProgress.code() {
                response_code = code;
            }
            let partition = OffsetFetchResponsePartition::default().with_partition_index(number).with_error_code(code);
            responses[position].partitions.push(match commit {
                Ok(Some(commit)) => partition
                    .with_committed_offset(commit.offset.0)
                    .with_committed_leader_epoch(commit.leader_epoch.unwrap_or(LeaderEpoch::NONE).0)
                    .with_metadata(Some(commit.metadata.into())),
                Ok(None) | Err(ResponseError::TopicAuthorizationFailed) if wants_all => continue,
                _ => partition.with_committed_offset(-1),
            });
        }
        OffsetFetchResponse::default().with_error_code(response_code).with_topics(responses)
    }

    /// Returns a partition's commit if it belongs to the current topic. If an unclean election has replaced records
    /// that the group has consumed, the commit's offset is moved back to the first of them.
    async fn current_commit(
        &self,
        permissions: &Permissions,
        offsets: &KafkaResult<Arc<GroupOffsets>>,
        info: &KafkaResult<TopicInfo>,
        topic: &str,
        number: i32,
        deadline: Instant,
    ) -> KafkaResult<Option<CommittedOffset>> {
        let offsets = offsets.as_ref().map_err(|error| *error)?;
        let topic_id = match info {
            Ok(info) => info.id.hex(),
            Err(ResponseError::LeaderNotAvailable) => return Err(ResponseError::CoordinatorLoadInProgress),
            Err(error @ ResponseError::TopicAuthorizationFailed) => return Err(*error),
            Err(_) => return Ok(None),
        };
        let commit = offsets.get(topic).and_then(|commits| commits.get(&number));
        let Some(mut commit) = commit.filter(|commit| commit.topic_id == topic_id).cloned() else { return Ok(None) };
        let Some(last_epoch) = commit.leader_epoch else { return Ok(Some(commit)) };
        let topic = permissions.check_topic(topic)?;
        let find_divergence = async {
            let Some(partition) = self.archive.topics.partition(&topic, number).await? else { return Ok(None) };
            let view = self.archive.watcher.view(&partition).await?;
            let Some(log) = self.archive.log(&partition, view).await? else { return Ok(None) };
            let end = log.end_of_epoch(last_epoch).await?;
            Ok((end < commit.offset).then(|| (end, log.epoch_before(end))))
        };
        if let Some((offset, epoch)) = self.compare_epochs(deadline, find_divergence).await? {
            warn_throttled(format_args!(
                "an unclean election may have replaced the records of {topic}-{number} from offset {offset}, so a group \
                 that committed offset {} continues there",
                commit.offset
            ));
            commit.offset = offset;
            commit.leader_epoch = epoch;
        }
        Ok(Some(commit))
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
