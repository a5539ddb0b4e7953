//! Produces the files of a restored replica's directory. The broker builds the indexes when it adopts the directory.
//!
//! Every replica gets the same batches, and the log ends with no open transaction.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::kafka::{
    LeaderEpoch, Offset, PartitionId, Topic,
    batch::Header,
    checkpoint,
    epochs::Epochs,
    records::{self, TransactionMarker},
    rewrite,
};
use futures::{Stream, TryStreamExt, stream};

use super::{PartitionRestore, pending::OpenRestore};
use crate::{
    node::Node,
    read::{Batch, FetchQuery, FetchedBatch},
};

const FETCH_BYTES: usize = 1 << 20;
/// The size at which a segment is closed. Kafka's retention and tiering work in steps of this size.
const SEGMENT_BYTES: u64 = 128 << 20;

/// Bytes to append to one file of the directory.
pub struct LogChunk {
    /// The file's name. All chunks of a file are consecutive.
    pub file_name: String,
    /// At most about 1 MiB, which may be empty.
    pub data: Bytes,
}

/// Rewrites batches for the new cluster, and assigns them to segment files.
struct LogBuilder {
    /// The offset from which a producer's commit markers become abort markers.
    abort_from: BTreeMap<i64, Offset>,
    /// The last batch of each open transaction, by restored producer id.
    open: BTreeMap<i64, Header>,
    base_offset: Offset,
    segment_bytes: u64,
    next: Offset,
}

/// Streams the files of one partition of an open request.
pub async fn restored_log(
    node: Arc<Node>,
    open: Arc<OpenRestore>,
    topic: &Topic,
    number: i32,
) -> Result<impl Stream<Item = Result<LogChunk>> + Send + use<>> {
    let restored = open.request.topics.iter().find(|restored| restored.name == *topic);
    let Some((restored, plan)) = restored.and_then(|it| Some((it, it.partitions.get(usize::try_from(number).ok()?)?)))
    else {
        bail!(NotFound, "the restore has no partition {topic}-{number}");
    };
    let id = PartitionId { topic: topic.clone(), topic_id: restored.source_id, number };
    let partition = open.source(&node).await?.partition(&id);
    let epochs = checkpoint::encode_leader_epochs(&Epochs::single(LeaderEpoch::ZERO, plan.offsets.start));
    let first = LogChunk { file_name: "leader-epoch-checkpoint".into(), data: epochs.into() };
    let builder = LogBuilder::new(plan, &open.request.rolled_back_producers);
    let plan = Arc::new(plan.clone());
    let step = move |builder: Option<LogBuilder>| {
        let reader = node.reader.clone();
        let partition = partition.clone();
        let plan = plan.clone();
        async move {
            let Some(mut builder) = builder else { return Ok::<_, Error>(None) };
            let offset = builder.next;
            let end = plan.offsets.end;
            if offset >= end {
                return Ok(Some((builder.finish()?, None)));
            }
            let query = FetchQuery { offset, max_bytes: FETCH_BYTES, committed: false, history: &plan.history };
            let fetched = reader.fetch(&partition, &query).await.context(&partition.id)?;
            if fetched.next_offset == offset {
                bail!(NotFound, "offset {offset} of {} is no longer in the archive", partition.id);
            }
            let append = move || {
                let chunks = builder.append(fetched.batches, end)?;
                builder.next = fetched.next_offset.min(end).max(builder.next);
                Ok(Some((chunks, Some(builder))))
            };
            blocking(append).await
        }
    };
    let chunks = stream::try_unfold(Some(builder), step).map_ok(|chunks| stream::iter(chunks.into_iter().map(Ok)));
    Ok(futures::StreamExt::chain(stream::iter([Ok(first)]), chunks.try_flatten()))
}

impl LogBuilder {
    fn new(plan: &PartitionRestore, rolled_back: &BTreeMap<i64, usize>) -> Self {
        let start = plan.downloaded().start;
        let abort_from =
            rolled_back.iter().filter_map(|(id, index)| Some((*id, *plan.abort_from.get(*index)?))).collect();
        Self { abort_from, open: BTreeMap::new(), base_offset: start, segment_bytes: 0, next: start }
    }

    /// Appends the batches that begin before `end`.
    fn append(&mut self, batches: Vec<FetchedBatch>, end: Offset) -> Result<Vec<LogChunk>> {
        let mut output = Vec::new();
        for FetchedBatch { batch: Batch { mut header, mut bytes }, .. } in batches {
            if header.base_offset >= end {
                break;
            }
            // A broker serves every record of its first segment, so records below the log start must be removed.
            if self.segment_bytes == 0 && records::first_offset(&header, &bytes)? < self.base_offset {
                bytes = rewrite::from_offset(&header, &bytes, self.base_offset)?.into();
                header = Header::parse(&bytes)?;
            }
            let is_rolled_back =
                self.abort_from.get(&header.producer_id).is_some_and(|from| header.base_offset >= *from);
            if is_rolled_back
                && header.is_control()
                && records::marker(&header, &bytes)? == Some(TransactionMarker::Commit)
            {
                bytes = rewrite::marker_after(&header, header.base_offset, TransactionMarker::Abort).into();
                header = Header::parse(&bytes)?;
            }
            let (header, bytes) = rewrite::for_new_cluster(header, bytes)?;
            if header.is_control() {
                self.open.remove(&header.producer_id);
            } else if header.is_transactional() {
                self.open.insert(header.producer_id, header);
            }
            self.write(&header, &bytes, &mut output);
        }
        Ok(chunks(output))
    }

    fn write(&mut self, header: &Header, batch: &[u8], output: &mut Vec<(Offset, Vec<u8>)>) {
        let is_full = self.segment_bytes >= SEGMENT_BYTES || header.last_offset - self.base_offset > i32::MAX.into();
        if is_full {
            // The first segment's name is the log start, so that file must exist even if it stays empty.
            output.push((self.base_offset, Vec::new()));
            self.base_offset = if header.magic == 2 { header.base_offset } else { self.next };
            self.segment_bytes = 0;
        }
        match output.last_mut().filter(|(base_offset, _)| *base_offset == self.base_offset) {
            Some((_, data)) => data.extend_from_slice(batch),
            None => output.push((self.base_offset, batch.to_vec())),
        }
        self.segment_bytes += batch.len() as u64;
        self.next = header.last_offset + 1;
    }

    /// Aborts the open transactions, and ends the log with an empty segment. Its name keeps the end offset even if
    /// compaction removed the last records, and the broker can then tier or compact everything before it.
    fn finish(mut self) -> Result<Vec<LogChunk>> {
        let mut output = vec![(self.base_offset, Vec::new())];
        for last in std::mem::take(&mut self.open).into_values() {
            let marker = rewrite::marker_after(&last, self.next, TransactionMarker::Abort);
            self.write(&Header::parse(&marker).map_err(|error| error.with_kind(Kind::DataLoss))?, &marker, &mut output);
        }
        output.push((self.next, Vec::new()));
        Ok(chunks(output))
    }
}

fn chunks(output: Vec<(Offset, Vec<u8>)>) -> Vec<LogChunk> {
    let split = |(base_offset, data): (Offset, Vec<u8>)| {
        let data = Bytes::from(data);
        (0..data.len().max(1)).step_by(FETCH_BYTES).map(move |at| LogChunk {
            file_name: format!("{base_offset:020}.log"),
            data: data.slice(at..data.len().min(at + FETCH_BYTES)),
        })
    };
    output.into_iter().flat_map(split).collect()
}

#[cfg(test)]
mod tests {
    use coldlog_format::{
        kafka::{fixtures, rewrite::restored_producer},
        segment::{LogScanner, TransactionOutcome},
    };

    use super::*;

    #[test]
    fn a_rolled_back_commit_and_an_open_transaction_are_both_aborted() {
        let commit = |offset, producer| fixtures::marker(offset, producer, TransactionMarker::Commit);
        let data = fixtures::transactional;
        let log = [
            data(10, 1),
            commit(11, 1),
            data(12, 1),
            data(13, 2),
            commit(14, 1),
            commit(15, 2),
            data(16, 2),
            commit(17, 2),
        ];
        let fetched = |bytes: Vec<u8>| FetchedBatch {
            batch: Batch { header: Header::parse(&bytes).unwrap(), bytes: bytes.into() },
            is_aborted: false,
            is_undecided: false,
        };
        let plan = PartitionRestore {
            replicas: Vec::new(),
            offsets: Offset(10)..Offset(17),
            history: Epochs::default(),
            attachment: None,
            bytes: 0,
            abort_from: vec![Offset(13)],
        };
        let mut builder = LogBuilder::new(&plan, &[(1, 0)].into());
        let mut chunks = builder.append(log.map(fetched).into(), plan.offsets.end).unwrap();
        chunks.extend(builder.finish().unwrap());

        let last = chunks.pop().unwrap();
        assert_eq!((&*last.file_name, last.data.len()), ("00000000000000000018.log", 0));
        let mut scanner = LogScanner::new(Offset(10)..Offset(18));
        for chunk in &chunks {
            scanner.feed(&chunk.data).unwrap();
        }
        let transactions = scanner.finish().unwrap().transactions;
        let is_committed = |(offset, producer)| {
            transactions.outcome(restored_producer(producer), Offset(offset)).unwrap() == TransactionOutcome::Committed
        };
        assert_eq!([(10, 1), (12, 1), (13, 2), (16, 2)].map(is_committed), [true, false, true, false]);
    }
}
