//! Between messages and checked types. Each complaint names its field.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::within,
};
use coldlog_core::{
    index::Partition,
    upload::{Source, Upload},
};
use coldlog_format::{
    kafka::{
        ClusterId, PartitionId, Topic, Uuid,
        epochs::{EpochStart, Epochs},
    },
    segment::IndexFiles,
};
use futures::{StreamExt, stream};
use tonic::{Code, Request, Status, Streaming};

use super::Api;

/// A caller that stalls would otherwise hold an upload slot until the whole copy times out.
const WAIT_FOR_MESSAGE: Duration = Duration::from_secs(60);

/// A message of an upload: a header, or else a chunk.
pub trait UploadMessage: Send + 'static {
    type Header;

    fn into_part(self) -> Option<Result<Self::Header, Bytes>>;
}

pub fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(Kind::Invalid, format!("{field} is missing")))
}

pub fn not_negative<T: Default + PartialOrd + std::fmt::Display>(field: &str, value: T) -> Result<T> {
    if value < T::default() {
        bail!(Invalid, "{field} is {value}, and must not be negative");
    }
    Ok(value)
}

/// The cluster that the caller says it belongs to.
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
        number: not_negative("partition.partition", partition.partition)?,
    })
}

pub fn epochs(entries: &[v1::EpochStart]) -> Result<Epochs> {
    Epochs::new(entries.iter().map(|entry| EpochStart { epoch: entry.epoch, start: entry.start_offset }))
        .context("epochs")
}

pub fn indexes(files: Option<v1::IndexFiles>) -> IndexFiles {
    let v1::IndexFiles { offset, time, transaction, producer_snapshot, leader_epochs } = files.unwrap_or_default();
    IndexFiles { offset, time, transaction, producer_snapshot, leader_epochs }
}

pub fn offset_range(offsets: Range<i64>) -> v1::OffsetRange {
    v1::OffsetRange { start: offsets.start, end: offsets.end }
}

pub fn partition_message(id: &PartitionId) -> v1::Partition {
    v1::Partition { topic: id.topic.to_string(), topic_id: id.topic_id.0.to_vec().into(), partition: id.number }
}

pub async fn header<M: UploadMessage>(messages: &mut Streaming<M>) -> Result<M::Header> {
    let first = next_message(messages).await?;
    required("the header, which must be the first message,", first.and_then(M::into_part).and_then(Result::ok))
}

async fn next_message<M>(messages: &mut Streaming<M>) -> Result<Option<M>> {
    within(WAIT_FOR_MESSAGE, async { messages.message().await.map_err(broken_request) }).await
}

fn broken_request(status: Status) -> Error {
    let is_too_large = matches!(status.code(), Code::OutOfRange | Code::ResourceExhausted);
    let kind = if is_too_large { Kind::Invalid } else { Kind::Unavailable };
    Error::new(kind, format!("the request broke off: {}", status.message()))
}

impl Api {
    pub(super) fn partition(&self, partition: Option<v1::Partition>) -> Result<Arc<Partition>> {
        Ok(self.node.index.partition(&partition_id(partition)?))
    }

    /// The file is opened first, since the broker may rename it. A pause comes before any fault of the file.
    pub(super) async fn admitted_source<M: UploadMessage>(
        &self,
        upload: &Upload,
        log: Option<v1::LogSource>,
        rest: Streaming<M>,
    ) -> Result<Source> {
        let source = self.source(log, rest).await;
        self.watch.admit_upload(&upload.partition.id.topic).await.and(source)
    }

    async fn source<M: UploadMessage>(&self, log: Option<v1::LogSource>, rest: Streaming<M>) -> Result<Source> {
        let log = required("log", log)?;
        match required("log.file or log.streamed", log.from)? {
            v1::log_source::From::File(file) => self.log_dirs.open(file.path.into(), log.size, file.inode).await,
            v1::log_source::From::Streamed(streamed) => {
                let chunks = stream::try_unfold(rest, |mut rest| async move {
                    match next_message(&mut rest).await?.map(M::into_part) {
                        None => Ok(None),
                        Some(Some(Err(chunk))) => Ok(Some((chunk, rest))),
                        Some(_) => bail!(Invalid, "only chunks may follow the header"),
                    }
                });
                Source::stream(chunks.boxed(), log.size, streamed.crc32c)
            }
        }
    }
}
