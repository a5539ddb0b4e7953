//! Handles OffsetForLeaderEpoch requests, with which a consumer asks where the epoch of its last record ends. If that is
//! before its position, an unclean election has replaced records, and the consumer continues at the first of them.

use std::time::Duration;

use coldlog_common::runtime::with_timeout;
use coldlog_format::kafka::{LeaderEpoch, Offset};
use futures::{StreamExt, stream};
use kafka_protocol::{
    ResponseError,
    messages::{
        OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse, TopicName,
        offset_for_leader_epoch_request::OffsetForLeaderPartition,
        offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult},
    },
};
use tokio::time::Instant;

use crate::{
    archive_reader::{ArchiveReader, CONCURRENT_LOOKUPS},
    error_code::{KafkaResult, error_code},
    permissions::Permissions,
};

/// The time limit of a request. Clients give up after 30 seconds.
const TIMEOUT: Duration = Duration::from_secs(20);

pub async fn epoch_end_offsets(
    archive: &ArchiveReader,
    permissions: &Permissions,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let deadline = Instant::now() + TIMEOUT;
    let queries: Vec<(TopicName, OffsetForLeaderPartition)> = (request.topics.iter())
        .flat_map(|topic| topic.partitions.iter().map(|query| (topic.topic.clone(), query.clone())))
        .collect();
    let responses = stream::iter(queries).map(|(topic, query)| async move {
        let result = find_end(archive, permissions, &topic, &query, deadline).await;
        let (epoch, end) = result.unwrap_or((LeaderEpoch::NONE, Offset(-1)));
        let response = EpochEndOffset::default().with_partition(query.partition).with_error_code(error_code(&result));
        response.with_leader_epoch(epoch.0).with_end_offset(end.0)
    });
    let mut responses = responses.buffered(CONCURRENT_LOOKUPS).collect::<Vec<_>>().await.into_iter();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = responses.by_ref().take(topic.partitions.len());
        OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

/// Returns the end of the requested epoch, and the epoch that the archive has there.
async fn find_end(
    archive: &ArchiveReader,
    permissions: &Permissions,
    topic: &str,
    query: &OffsetForLeaderPartition,
    deadline: Instant,
) -> KafkaResult<(LeaderEpoch, Offset)> {
    // A listing continues after its caller has timed out, so the remaining partitions must not each start one.
    let time_left = deadline.checked_duration_since(Instant::now()).ok_or(ResponseError::NotLeaderOrFollower)?;
    let partition = archive.partition(permissions, topic, query.partition).await?;
    let epoch = LeaderEpoch(query.leader_epoch);
    let search = async {
        let Some(log) = archive.log(&partition, archive.watcher.view(&partition).await?).await? else {
            return Ok((epoch, Offset::MAX));
        };
        // An election after this answer must fence the consumer, so the answer's epochs are recorded even if the
        // consumer has not fetched yet.
        archive.epochs.record(&partition.id, &log.lineage);
        let end = log.end_of_epoch(epoch).await?;
        let history = &log.lineage.history;
        let shared = history.before(end).last().or(history.first()).filter(|_| end < Offset::MAX);
        Ok((shared.map_or(epoch, |shared| shared.epoch), end))
    };
    with_timeout(time_left, search).await.map_err(|error| archive.log_and_map_epoch_error(&error))
}
