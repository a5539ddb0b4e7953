//! Where a partition begins and ends, and the offset for a time.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Result, bail},
    runtime::within,
};
use coldlog_core::index::{Lineage, Partition};
use coldlog_format::kafka::{batch::NO_TIMESTAMP, epochs::Epochs};
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        ListOffsetsRequest, ListOffsetsResponse, TopicName,
        list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse},
    },
};

use super::{Answer, Endpoint, code_of, login::Permit, metadata::PARALLEL_LISTINGS, topics::FRESH};

pub const READ_COMMITTED: i8 = 1;
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// Clients give up after 30.
const ANSWER_WITHIN: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
struct Found {
    offset: i64,
    timestamp: i64,
    is_from_encrypted_record: bool,
}

const NONE: Found = Found { offset: -1, timestamp: NO_TIMESTAMP, is_from_encrypted_record: false };

impl Endpoint {
    pub async fn list_offsets(&self, permit: &Permit, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let committed = request.isolation_level == READ_COMMITTED;
        let asked_at = tokio::time::Instant::now();
        let asked: Vec<(TopicName, i32, i64)> = (request.topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|it| (topic.name.clone(), it.partition_index, it.timestamp)))
            .collect();
        let answer = |(name, number, time): (TopicName, i32, i64)| async move {
            let found = async {
                let partition = self.partition(permit, &name, number).await?;
                let found =
                    within(ANSWER_WITHIN.saturating_sub(asked_at.elapsed()), self.find(&partition, time, committed));
                let found = found.await.map_err(|error| self.read_failure(&error))?;
                self.check_decryption(permit, &partition.id.topic, found.is_from_encrypted_record)?;
                Ok(found)
            };
            let found = found.await;
            let Found { offset, timestamp, .. } = found.unwrap_or(NONE);
            let response = ListOffsetsPartitionResponse::default().with_partition_index(number);
            response.with_error_code(code_of(&found)).with_offset(offset).with_timestamp(timestamp)
        };
        let answers: Vec<_> = stream::iter(asked).map(answer).buffered(PARALLEL_LISTINGS).collect().await;
        let mut answers = answers.into_iter();
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = answers.by_ref().take(topic.partitions.len());
            ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions.collect())
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    pub(super) async fn partition(&self, permit: &Permit, name: &str, number: i32) -> Answer<Arc<Partition>> {
        let partition = self.topics.partition(&self.permitted_topic(permit, name)?, number).await;
        partition.map_err(|error| self.read_failure(&error))?.ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// None for a partition that was deleted, which is served as an empty one.
    pub(super) async fn lineage(&self, partition: &Arc<Partition>, age: Duration) -> Result<Option<Arc<Lineage>>> {
        match partition.view_within(age).await? {
            view if view.is_deleted() => Ok(None),
            view => self.node.reader.lineage(partition, view, &Epochs::default()).await.map(Some),
        }
    }

    async fn find(&self, partition: &Arc<Partition>, time: i64, committed: bool) -> Result<Found> {
        let reader = &self.node.reader;
        // Spark asks for both ends after every poll.
        let lineage = self.lineage(partition, FRESH).await?;
        let Some((archived, lineage)) = lineage.and_then(|lineage| Some((lineage.offsets()?, lineage))) else {
            return Ok(if time < 0 { Found { offset: 0, ..NONE } } else { NONE });
        };
        let end = async || if committed { reader.stable_end(partition, &lineage).await } else { Ok(archived.end) };
        match time {
            EARLIEST => Ok(Found { offset: archived.start, ..NONE }),
            LATEST => Ok(Found { offset: end().await?, ..NONE }),
            ..0 => bail!(Invalid, "ListOffsets has the timestamp {time}, which its version does not allow"),
            _ => Ok(match reader.offset_for_time(partition, &Epochs::default(), time).await? {
                Some(found) if committed && found.offset >= end().await? => NONE,
                // The answer may lie in the gap, so the consumer is to meet it.
                Some(found) => Found {
                    offset: found.after_gap.map_or(found.offset, |gap| gap.start),
                    timestamp: found.timestamp,
                    is_from_encrypted_record: found.is_encrypted,
                },
                None => NONE,
            }),
        }
    }
}
