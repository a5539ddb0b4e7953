//! Committing a group's offsets, and reading them back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use coldlog_common::error::{Error, Kind};
use coldlog_core::{
    auth::{complain, log_data_loss},
    metrics::Stage,
};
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
    group::{Claim, Group},
    ledger::{Change, Commit, Offsets},
};
use crate::{Answer, Endpoint, code_of, login::Permit};

/// As on a broker.
const MAX_METADATA_BYTES: usize = 4096;

impl Endpoint {
    pub async fn commit_offsets(&self, permit: &Permit, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let allowed = self.check_group(permit, &request.group_id);
        let mut offsets = Offsets::new();
        let mut answers = Vec::new();
        for topic in &request.topics {
            for asked in &topic.partitions {
                let commit = async {
                    allowed?;
                    self.check_commit(permit, &topic.name, asked).await
                }
                .await;
                answers.push(commit.map(|commit| {
                    offsets.entry(topic.name.to_string()).or_default().insert(asked.partition_index, commit);
                }));
            }
        }
        let stored = async {
            allowed?;
            self.store_commits(&request, offsets).await
        }
        .await;
        let mut answers = answers.into_iter();
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(answers.by_ref()).map(|(asked, answer)| {
                let partition = OffsetCommitResponsePartition::default().with_partition_index(asked.partition_index);
                partition.with_error_code(code_of(&answer.and(stored)))
            });
            OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }

    async fn check_commit(&self, permit: &Permit, topic: &str, asked: &OffsetCommitRequestPartition) -> Answer<Commit> {
        let partition = self.topics.partition(&permit.topic(topic)?, asked.partition_index).await;
        let partition =
            partition.map_err(|error| self.group_failure(&error))?.ok_or(ResponseError::UnknownTopicOrPartition)?;
        let metadata = asked.committed_metadata.as_deref().unwrap_or_default();
        if metadata.len() > MAX_METADATA_BYTES {
            return Err(ResponseError::OffsetMetadataTooLarge);
        }
        Ok(Commit { topic_id: partition.id.topic_id.hex(), offset: asked.committed_offset, metadata: metadata.into() })
    }

    async fn store_commits(&self, request: &OffsetCommitRequest, offsets: Offsets) -> Answer<()> {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id_or_member_epoch;
        let claim = Claim { member_id: &request.member_id, instance_id, generation };
        // It is queued under the lock, so that no later generation's commit gets in before it.
        let stored = {
            let mut groups = self.groups.active.lock();
            groups
                .get_mut(request.group_id.as_str())
                .unwrap_or(&mut Group::default())
                .check_commit(claim, Instant::now())?;
            self.groups.ledgers.change(&request.group_id, Change::Commit(offsets))
        };
        stored.await.map_err(|error| self.group_failure(&error))
    }

    pub async fn fetch_offsets(&self, permit: &Permit, request: OffsetFetchRequest) -> OffsetFetchResponse {
        let offsets = self.offsets_of(permit, &request.group_id).await;
        let wants_all = request.topics.is_none();
        // Each once, or a small request could ask for one large commit without end.
        let mut asked = BTreeMap::<TopicName, BTreeSet<i32>>::new();
        for topic in request.topics.into_iter().flatten() {
            asked.entry(topic.name).or_default().extend(topic.partition_indexes);
        }
        let stored = offsets.iter().flat_map(|offsets| offsets.iter());
        for (name, commits) in stored.filter(|(name, _)| wants_all && permit.topic(name).is_ok()) {
            asked.insert(TopicName(name.clone().into()), commits.keys().copied().collect());
        }
        let mut topics = Vec::new();
        let mut error_code = code_of(&offsets);
        for (name, numbers) in asked {
            let current_id = match (&offsets, self.shape(permit, &name, Duration::MAX).await) {
                (Err(error), _) => Err(*error),
                (_, Ok(shape)) => Ok(Some(shape.id.hex())),
                (_, Err(ResponseError::LeaderNotAvailable)) => {
                    // Only as an error of the whole reply do clients try again.
                    error_code = ResponseError::CoordinatorLoadInProgress.code();
                    Err(ResponseError::CoordinatorLoadInProgress)
                }
                (_, Err(error @ ResponseError::TopicAuthorizationFailed)) => Err(error),
                (_, Err(_)) => Ok(None),
            };
            let commits = offsets.as_ref().ok().and_then(|offsets| offsets.get(name.as_str()));
            let partitions = numbers.into_iter().filter_map(|number| {
                let is_current =
                    |commit: &&Commit| current_id.as_ref().is_ok_and(|id| id.as_ref() == Some(&commit.topic_id));
                let commit = commits.and_then(|commits| commits.get(&number)).filter(is_current);
                let partition = OffsetFetchResponsePartition::default()
                    .with_partition_index(number)
                    .with_error_code(code_of(&current_id))
                    .with_committed_offset(commit.map_or(-1, |commit| commit.offset))
                    .with_metadata(Some(commit.map(|commit| commit.metadata.clone()).unwrap_or_default().into()));
                (commit.is_some() || !wants_all).then_some(partition)
            });
            topics.push(OffsetFetchResponseTopic::default().with_partitions(partitions.collect()).with_name(name));
        }
        OffsetFetchResponse::default().with_error_code(error_code).with_topics(topics)
    }

    pub(super) async fn offsets_of(&self, permit: &Permit, group: &str) -> Answer<std::sync::Arc<Offsets>> {
        self.check_group(permit, group)?;
        self.groups.ledgers.offsets(group).await.map_err(|error| self.group_failure(&error))
    }

    pub(super) fn group_failure(&self, error: &Error) -> ResponseError {
        self.node.metrics.note_error(Stage::Groups, None, error);
        let (code, remedy) = match error.kind {
            _ if error.is_transient() => (ResponseError::CoordinatorLoadInProgress, ""),
            Kind::Denied | Kind::Refused => {
                (ResponseError::GroupAuthorizationFailed, "; allow it, or give --group-store")
            }
            Kind::Invalid => (ResponseError::InvalidCommitOffsetSize, ""),
            _ => (ResponseError::UnknownServerError, ""),
        };
        let message = format!("cannot keep groups' offsets: {error}{remedy}");
        if error.kind == Kind::DataLoss {
            log_data_loss(message)
        } else {
            complain(message)
        }
        code
    }
}
