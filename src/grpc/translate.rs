//! Converts between protobuf messages and validated types. Each validation error names its field.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::with_timeout,
};
use coldlog_core::{
    index::Partition,
    upload::{LogSource, UploadRequest},
};
use coldlog_format::{
    kafka::{
        ClusterId, LeaderEpoch, Offset, PartitionId, Topic, Uuid,
        epochs::{EpochStart, Epochs},
    },
    segment::IndexFiles,
};
use futures::{StreamExt, stream};
use tonic::{Code, Request, Status, Streaming};

use super::Services;

/// The time limit for each message of an upload. Without it, a stalled caller would hold an upload slot until the whole
/// copy timed out.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// A message in the request stream of an upload, which is one header followed by chunks of the log.
pub trait UploadMessage: Send + 'static {
    type Header;

    /// Returns the message's content, or `None` if it has none.
    fn into_part(self) -> Option<UploadPart<Self::Header>>;
}

pub enum UploadPart<H> {
    Header(H),
    Chunk(Bytes),
}

pub fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(Kind::Invalid, format!("{field} is missing")))
}

pub fn non_negative<T: Default + PartialOrd + std::fmt::Display>(field: &str, value: T) -> Result<T> {
    if value < T::default() {
        bail!(Invalid, "{field} is {value}, and must not be negative");
    }
    Ok(value)
}

/// Returns the cluster id in a request's metadata, if there is one.
pub fn cluster<T>(request: &Request<T>) -> Result<Option<ClusterId>> {
    const HEADER: &str = "coldlog-cluster-id";
    let header = request.metadata().get(HEADER);
    header.map(|id| ClusterId::new(&String::from_utf8_lossy(id.as_bytes())).context(HEADER)).transpose()
}

pub fn partition_id(partition: Option<v1::Partition>) -> Result<PartitionId> {
    let partition = required("partition", partition)?;
    Ok(PartitionId {
        topic: Topic::new(&partition.topic).context("partition.topic")?,
        topic_id: Uuid::from_bytes(&partition.topic_id).context("partition.topic_id")?,
        number: non_negative("partition.partition", partition.partition)?,
    })
}

pub fn epochs(entries: &[v1::EpochStart]) -> Result<Epochs> {
    Epochs::new(
        entries.iter().map(|entry| EpochStart { epoch: LeaderEpoch(entry.epoch), start: Offset(entry.start_offset) }),
    )
    .context("epochs")
}

pub fn indexes(files: Option<v1::IndexFiles>) -> IndexFiles {
    let v1::IndexFiles { offset, time, transaction, producer_snapshot, leader_epochs } = files.unwrap_or_default();
    IndexFiles { offset, time, transaction, producer_snapshot, leader_epochs }
}

pub fn offset_range(offsets: Range<Offset>) -> v1::OffsetRange {
    v1::OffsetRange { start: offsets.start.0, end: offsets.end.0 }
}

pub fn partition_message(id: &PartitionId) -> v1::Partition {
    v1::Partition { topic: id.topic.to_string(), topic_id: id.topic_id.0.to_vec().into(), partition: id.number }
}

/// Reads the first message of an upload.
pub async fn header<M: UploadMessage>(messages: &mut Streaming<M>) -> Result<M::Header> {
    match next_message(messages).await?.and_then(M::into_part) {
        Some(UploadPart::Header(header)) => Ok(header),
        _ => bail!(Invalid, "the header, which must be the first message, is missing"),
    }
}

async fn next_message<M>(messages: &mut Streaming<M>) -> Result<Option<M>> {
    with_timeout(MESSAGE_TIMEOUT, async { messages.message().await.map_err(stream_error) }).await
}

fn stream_error(status: Status) -> Error {
    let is_too_large = matches!(status.code(), Code::OutOfRange | Code::ResourceExhausted);
    let kind = if is_too_large { Kind::Invalid } else { Kind::Unavailable };
    Error::new(kind, format!("the request stream was interrupted: {}", status.message()))
}

impl Services {
    pub(super) fn partition(&self, partition: Option<v1::Partition>) -> Result<Arc<Partition>> {
        Ok(self.node.index.partition(&partition_id(partition)?))
    }

    /// Opens an upload's log, and then checks that the upload may start.
    ///
    /// The file is opened first, because the broker may rename it while the check runs. If both steps fail, the check's
    /// error (a pause, for example) is returned.
    pub(super) async fn admitted_source<M: UploadMessage>(
        &self,
        upload: &UploadRequest,
        log: Option<v1::LogSource>,
        rest: Streaming<M>,
    ) -> Result<LogSource> {
        let source = self.source(log, rest).await;
        self.monitor.admit_upload(&upload.partition.id.topic).await.and(source)
    }

    async fn source<M: UploadMessage>(&self, log: Option<v1::LogSource>, rest: Streaming<M>) -> Result<LogSource> {
        let log = required("log", log)?;
        match required("log.file or log.streamed", log.from)? {
            v1::log_source::From::File(file) => self.log_dirs.open(file.path.into(), log.size, file.inode).await,
            v1::log_source::From::Streamed(streamed) => {
                let chunks = stream::try_unfold(rest, |mut rest| async move {
                    match next_message(&mut rest).await?.map(M::into_part) {
                        None => Ok(None),
                        Some(Some(UploadPart::Chunk(chunk))) => Ok(Some((chunk, rest))),
                        Some(_) => bail!(Invalid, "only chunks may follow the header"),
                    }
                });
                LogSource::stream(chunks.boxed(), log.size, streamed.crc32c)
            }
        }
    }
}
