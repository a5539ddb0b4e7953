//! Handles ListOffsets requests, which ask for a partition's earliest offset, latest offset, or offset at a time.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Result, bail},
    runtime::with_timeout,
};
use coldlog_core::index::Partition;
use coldlog_format::kafka::{Offset, batch::NO_TIMESTAMP, epochs::Epochs};
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        ListOffsetsRequest, ListOffsetsResponse, TopicName,
        list_offsets_request::ListOffsetsPartition,
        list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse},
    },
};
use tokio::time::Instant;

use crate::{
    archive_reader::{ArchiveReader, CONCURRENT_LOOKUPS},
    error_code::error_code,
    permissions::Permissions,
    requests::READ_COMMITTED,
    topic_cache::METADATA_MAX_AGE,
};

/// The timestamp that asks for the end of a partition.
const LATEST: i64 = -1;
/// The timestamp that asks for the start of a partition.
const EARLIEST: i64 = -2;
/// The time limit of a request. Clients give up after 30 seconds.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
struct FoundOffset {
    offset: Offset,
    timestamp: i64,
    is_from_encrypted_record: bool,
}

const NO_OFFSET: FoundOffset =
    FoundOffset { offset: Offset(-1), timestamp: NO_TIMESTAMP, is_from_encrypted_record: false };

pub async fn list_offsets(
    archive: &ArchiveReader,
    permissions: &Permissions,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let read_committed = request.isolation_level == READ_COMMITTED;
    let started = Instant::now();
    let look_up = async |topic: &TopicName, query: &ListOffsetsPartition| {
        let result = async {
            // A listing continues after its caller has timed out, so the remaining partitions must not each start one.
            if started.elapsed() >= TIMEOUT {
                return Err(ResponseError::NotLeaderOrFollower);
            }
            let partition = archive.partition(permissions, topic, query.partition_index).await?;
            let search = find_offset(archive, &partition, query.timestamp, read_committed);
            let found = with_timeout(TIMEOUT.saturating_sub(started.elapsed()), search).await;
            let found = found.map_err(|error| archive.log_and_map_error(&error))?;
            archive.check_decryption(permissions, &partition.id.topic, found.is_from_encrypted_record)?;
            Ok(found)
        };
        let result = result.await;
        let FoundOffset { offset, timestamp, .. } = result.unwrap_or(NO_OFFSET);
        let response = ListOffsetsPartitionResponse::default().with_partition_index(query.partition_index);
        response.with_error_code(error_code(&result)).with_offset(offset.0).with_timestamp(timestamp)
    };
    let queries: Vec<(TopicName, ListOffsetsPartition)> = (request.topics.iter())
        .flat_map(|topic| topic.partitions.iter().map(|query| (topic.name.clone(), query.clone())))
        .collect();
    let responses = stream::iter(queries).map(|(topic, query)| async move { look_up(&topic, &query).await });
    let mut responses = responses.buffered(CONCURRENT_LOOKUPS).collect::<Vec<_>>().await.into_iter();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = responses.by_ref().take(topic.partitions.len());
        ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

async fn find_offset(
    archive: &ArchiveReader,
    partition: &Arc<Partition>,
    timestamp: i64,
    read_committed: bool,
) -> Result<FoundOffset> {
    let reader = &archive.reader;
    // A listing up to `METADATA_MAX_AGE` old is accepted, because Spark asks for the earliest and latest offsets after
    // every poll.
    let lineage = archive.lineage(partition, partition.view_within(METADATA_MAX_AGE).await?).await?;
    let Some((archived, lineage)) = lineage.and_then(|lineage| Some((lineage.offsets()?, lineage))) else {
        return Ok(if timestamp < 0 { FoundOffset { offset: Offset::ZERO, ..NO_OFFSET } } else { NO_OFFSET });
    };
    let end =
        async || if read_committed { reader.last_stable_offset(partition, &lineage).await } else { Ok(archived.end) };
    match timestamp {
        EARLIEST => Ok(FoundOffset { offset: archived.start, ..NO_OFFSET }),
        LATEST => Ok(FoundOffset { offset: end().await?, ..NO_OFFSET }),
        ..0 => bail!(Invalid, "ListOffsets has the timestamp {timestamp}, which its version does not allow"),
        _ => Ok(match reader.offset_for_time(partition, &Epochs::default(), timestamp).await? {
            Some(found) if read_committed && found.offset >= end().await? => NO_OFFSET,
            // If a gap precedes the record, the true answer may be inside the gap. The gap's first offset is returned,
            // so that the consumer does not skip the gap silently.
            Some(found) => FoundOffset {
                offset: found.after_gap.map_or(found.offset, |gap| gap.start),
                timestamp: found.timestamp,
                is_from_encrypted_record: found.is_encrypted,
            },
            None => NO_OFFSET,
        }),
    }
}
