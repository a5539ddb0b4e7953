//! Reads and writes what the coordinators keep: consumer groups' offsets and the states of transactions.

use std::collections::BTreeMap;

use coldlog_common::{
    error::{Context, Result, bail},
    host_port::HostPort,
};
use coldlog_core::backup::{GroupOffset, GroupOffsets};
use coldlog_format::kafka::{Offset, Topic};
use kafka_protocol::{
    ResponseError,
    messages::{
        FindCoordinatorRequest, GroupId, ListGroupsRequest, ListTransactionsRequest, OffsetCommitRequest,
        OffsetFetchRequest,
        offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic},
        offset_fetch_request::OffsetFetchRequestGroup,
    },
};

use crate::client::{KafkaClient, check_error_code, topic_name};

const LIST_GROUPS_VERSION: i16 = 4;
/// The first version that takes several groups.
const OFFSET_FETCH_VERSION: i16 = 8;
const OFFSET_COMMIT_VERSION: i16 = 8;
const FIND_COORDINATOR_VERSION: i16 = 3;

impl KafkaClient {
    /// Lists the groups that a broker coordinates, as far as this user may describe them.
    pub async fn groups(&self, coordinator: &HostPort) -> Result<Vec<String>> {
        let reply = self.call(coordinator, &ListGroupsRequest::default(), LIST_GROUPS_VERSION).await?;
        check_error_code(reply.error_code)?;
        Ok(reply.groups.into_iter().map(|group| group.group_id.to_string()).collect())
    }

    /// Reads the committed offsets of groups that a broker coordinates. Groups without offsets are left out.
    pub async fn group_offsets(&self, coordinator: &HostPort, groups: &[String]) -> Result<GroupOffsets> {
        if groups.is_empty() {
            return Ok(GroupOffsets::new());
        }
        let group = |id: &String| {
            OffsetFetchRequestGroup::default().with_group_id(GroupId(id.clone().into())).with_topics(None)
        };
        let request = OffsetFetchRequest::default().with_groups(groups.iter().map(group).collect());
        let mut all = GroupOffsets::new();
        for group in self.call(coordinator, &request, OFFSET_FETCH_VERSION).await?.groups {
            // A share group has no such offsets.
            if group.error_code != ResponseError::GroupIdNotFound.code() {
                check_error_code(group.error_code).context(format_args!("group {}", group.group_id.as_str()))?;
            }
            let mut offsets = Vec::new();
            for topic in group.topics {
                let Ok(name) = Topic::new(&topic.name) else { continue };
                let committed =
                    topic.partitions.into_iter().filter(|it| it.error_code == 0 && it.committed_offset >= 0);
                offsets.extend(committed.map(|it| GroupOffset {
                    topic: name.clone(),
                    partition: it.partition_index,
                    offset: Offset(it.committed_offset),
                    metadata: it.metadata.as_deref().unwrap_or_default().into(),
                }));
            }
            offsets.sort();
            all.extend((!offsets.is_empty()).then(|| (group.group_id.to_string(), offsets)));
        }
        Ok(all)
    }

    /// Asks any broker for the coordinator of a group.
    pub async fn coordinator(&self, broker: &HostPort, group: &str) -> Result<HostPort> {
        let request = FindCoordinatorRequest::default().with_key(group.to_owned().into());
        let reply = self.call(broker, &request, FIND_COORDINATOR_VERSION).await?;
        check_error_code(reply.error_code)?;
        let Ok(port) = reply.port.try_into() else { bail!(Unavailable, "the group has no coordinator") };
        Ok(HostPort { host: reply.host.to_string(), port })
    }

    /// Commits offsets for a group that has no members. They carry no leader epochs.
    pub async fn commit_offsets(&self, coordinator: &HostPort, group: &str, offsets: &[GroupOffset]) -> Result<()> {
        let partition = |it: &GroupOffset| {
            let partition = OffsetCommitRequestPartition::default().with_partition_index(it.partition);
            partition.with_committed_offset(it.offset.0).with_committed_metadata(Some(it.metadata.clone().into()))
        };
        let topic = |offsets: &[GroupOffset]| {
            let topic = OffsetCommitRequestTopic::default().with_name(topic_name(&offsets[0].topic));
            topic.with_partitions(offsets.iter().map(partition).collect())
        };
        let request = OffsetCommitRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_topics(offsets.chunk_by(|a, b| a.topic == b.topic).map(topic).collect());
        let reply = self.call(coordinator, &request, OFFSET_COMMIT_VERSION).await?;
        for answer in reply.topics.iter().flat_map(|topic| &topic.partitions) {
            if answer.error_code == ResponseError::UnknownMemberId.code() {
                bail!(Conflict, "the group has running consumers; stop them");
            }
            check_error_code(answer.error_code)?;
        }
        Ok(())
    }

    /// Lists the transactional producers that a broker coordinates. Returns for each producer id whether the markers of
    /// a transaction are being written.
    pub async fn transactions(&self, coordinator: &HostPort) -> Result<BTreeMap<i64, bool>> {
        let reply = self.call(coordinator, &ListTransactionsRequest::default(), 0).await?;
        check_error_code(reply.error_code)?;
        let states = reply.transaction_states.into_iter();
        Ok(states.map(|it| (it.producer_id.0, it.transaction_state.starts_with("Prepare"))).collect())
    }
}
