//! Gives the request handlers access to the archive. It checks permissions, and turns failures into Kafka error codes.
//!
//! Encrypted data requires a login. A topic's policy says whether new segments are encrypted, and each segment records
//! whether it was. The endpoint checks both, since a policy can change.

use std::{sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_core::{
    index::{IndexView, Lineage, Partition},
    metrics::Stage,
    read::Reader,
    throttled_log::{log_data_loss, warn_throttled},
};
use coldlog_format::kafka::{Topic, epochs::Epochs};
use kafka_protocol::ResponseError;

use crate::{
    advertised_epochs::AdvertisedEpochs,
    elections::ArchivedLog,
    error_code::KafkaResult,
    metrics::{RefusalCause, ReplayMetrics},
    permissions::Permissions,
    topic_cache::{TopicCache, TopicInfo},
    watcher::Watcher,
};

/// The number of topics or partitions that one request looks up concurrently.
pub const CONCURRENT_LOOKUPS: usize = 64;

/// The archive's topics, partitions and records, as clients may see them.
pub struct ArchiveReader {
    pub topics: TopicCache,
    pub watcher: Arc<Watcher>,
    pub reader: Arc<Reader>,
    pub epochs: AdvertisedEpochs,
    /// Whether a fetch skips offsets that are missing from the archive, instead of failing.
    pub skip_gaps: bool,
    metrics: Arc<ReplayMetrics>,
}

impl ArchiveReader {
    pub fn new(
        topics: TopicCache,
        watcher: Arc<Watcher>,
        reader: Arc<Reader>,
        epochs: AdvertisedEpochs,
        skip_gaps: bool,
        metrics: Arc<ReplayMetrics>,
    ) -> Self {
        Self { topics, watcher, reader, epochs, skip_gaps, metrics }
    }

    /// Looks up a topic that the client may read, and lists it again if its cached listing is older than `max_age`.
    pub async fn topic(&self, permissions: &Permissions, name: &str, max_age: Duration) -> KafkaResult<TopicInfo> {
        match self.topics.info(&self.check_topic(permissions, name)?, max_age).await {
            Ok(info) => info.ok_or(ResponseError::UnknownTopicOrPartition),
            Err(error) => {
                self.log_and_map_error(&error);
                Err(ResponseError::LeaderNotAvailable)
            }
        }
    }

    /// Looks up a partition that the client may read.
    pub async fn partition(&self, permissions: &Permissions, topic: &str, number: i32) -> KafkaResult<Arc<Partition>> {
        let partition = self.topics.partition(&self.check_topic(permissions, topic)?, number).await;
        partition.map_err(|error| self.log_and_map_error(&error))?.ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// Returns a partition's lineage, which is the sequence of segments that a read uses. Returns `None` if the
    /// partition was deleted. A deleted partition is served as empty.
    pub async fn lineage(&self, partition: &Arc<Partition>, view: Arc<IndexView>) -> Result<Option<Arc<Lineage>>> {
        if view.is_deleted() {
            return Ok(None);
        }
        self.reader.lineage(partition, view, &Epochs::default()).await.map(Some)
    }

    /// Returns a partition's log for comparing leader epochs, or `None` if the partition was deleted.
    pub async fn log<'a>(
        &'a self,
        partition: &'a Arc<Partition>,
        view: Arc<IndexView>,
    ) -> Result<Option<ArchivedLog<'a>>> {
        let lineage = self.lineage(partition, view).await?;
        Ok(lineage.map(|lineage| ArchivedLog { reader: &self.reader, partition, lineage }))
    }

    /// Refuses a result that came from an encrypted segment, unless the client may read encrypted data.
    pub fn check_decryption(&self, permissions: &Permissions, topic: &Topic, is_encrypted: bool) -> KafkaResult<()> {
        if is_encrypted && !permissions.may_decrypt() { Err(self.refuse_anonymous(topic.as_str())) } else { Ok(()) }
    }

    /// Returns the Kafka error code for a failed read. Logs and counts every failure except an out-of-range offset.
    pub fn log_and_map_error(&self, error: &Error) -> ResponseError {
        let code = match error.kind {
            Kind::OutOfRange => return ResponseError::OffsetOutOfRange,
            // A consumer reports CORRUPT_MESSAGE to its application. After OFFSET_OUT_OF_RANGE it would reset its
            // position instead, and silently skip or repeat records.
            Kind::NotFound | Kind::DataLoss => ResponseError::CorruptMessage,
            // Every version of every client retries after NOT_LEADER_OR_FOLLOWER.
            _ if error.is_transient() => ResponseError::NotLeaderOrFollower,
            _ => ResponseError::UnknownServerError,
        };
        self.metrics.count_error(Stage::Lookup, error);
        match error.kind {
            Kind::NotFound => {
                self.metrics.count_refusal(RefusalCause::Gap);
                log_data_loss(format_args!("{error}; seek past it, or use --skip-gaps"));
            }
            // A lost index and a missing encryption key both have the kind `Refused`.
            Kind::DataLoss | Kind::Refused => log_data_loss(format_args!("a client's read failed: {error}")),
            _ if error.is_transient() => {
                warn_throttled(format_args!("a client's read failed, and can be retried: {error}"))
            }
            _ => warn_throttled(format_args!("a client's read failed: {error}")),
        }
        code
    }

    /// Works like `log_and_map_error` for a comparison of leader epochs. A segment that is not found has just been
    /// deleted or moved, so a retry can succeed.
    pub fn log_and_map_epoch_error(&self, error: &Error) -> ResponseError {
        if error.kind != Kind::NotFound {
            return self.log_and_map_error(error);
        }
        warn_throttled(format_args!(
            "cannot compare a consumer's leader epoch with the archive, so it retries: {error}"
        ));
        ResponseError::NotLeaderOrFollower
    }

    /// Calls [`Permissions::check_topic`]. If the topic is encrypted and the configuration has no clients that could
    /// log in, this also logs how to fix the configuration.
    fn check_topic(&self, permissions: &Permissions, name: &str) -> KafkaResult<Topic> {
        match permissions.check_topic(name) {
            Err(ResponseError::TopicAuthorizationFailed) if !permissions.may_decrypt() => {
                Err(self.refuse_anonymous(name))
            }
            result => result,
        }
    }

    fn refuse_anonymous(&self, topic: &str) -> ResponseError {
        self.metrics.refuse(
            RefusalCause::Login,
            format_args!(
                "refused to serve the encrypted topic {topic} without a login. Add a [clients.NAME] table to the \
                 configuration, or pass --allow-anonymous to serve it to anyone who can connect."
            ),
        );
        ResponseError::TopicAuthorizationFailed
    }
}
