//! Committed records by offset: from the archive wherever it has them, and otherwise from a broker.
//!
//! The choice is made afresh for each read, so there is no hand-over that could leave a gap or a repeat. Each read
//! first checks that the log still has the records that were read before it.

pub mod cursor;
pub mod divergence;
pub mod records;
mod survey;
pub mod throttle;

use std::{
    ops::{Deref, Range},
    sync::Arc,
};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_core::{
    index::{Archive, Index, Lineage, Partition},
    node::Node,
    policy::Mirroring,
    read::{Batch, FetchQuery, FetchedBatch, Reader},
};
use coldlog_format::kafka::{PartitionId, Topic, epochs::Epochs};
use coldlog_kafka_client::{EpochEnd, EpochRange, Fetched, KafkaClient, LivePartition, ReadEpochs};

pub use self::{
    records::{each_record, record_size},
    survey::{ListingCache, PartitionSurvey},
};
use crate::{iceberg::progress::Position, status::SkipCause};

/// The client id that the mirror sends to brokers.
pub const KAFKA_CLIENT_ID: &str = "coldlog-mirror";

/// The node's index, without access to the rest of the node.
///
/// The mirror must not have an index of its own, because a reload checks the partitions in the node's index before it
/// lets a store be removed.
#[derive(Clone)]
pub struct SharedIndex(Arc<Node>);

impl SharedIndex {
    pub fn of(node: Arc<Node>) -> Self {
        Self(node)
    }
}

impl Deref for SharedIndex {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.0.index
    }
}

pub struct RecordSource {
    archive: Arc<Archive>,
    index: SharedIndex,
    reader: Arc<Reader>,
    brokers: Option<KafkaClient>,
}

/// Where one partition's records are.
#[derive(Clone)]
pub struct PartitionExtent {
    pub id: PartitionId,
    /// False for an earlier topic of the same name, which is followed only by a table that has begun on it.
    pub is_current: bool,
    partition: Arc<Partition>,
    archived: Option<Arc<Lineage>>,
    live: Option<LivePartition>,
    /// Whether the brokers have said what they hold of it, or there are none.
    is_certain: bool,
    /// The leader epochs of what has been read. Each read adds to them.
    pub read_epochs: ReadEpochs,
}

pub enum ReadResult {
    /// With no marker and nothing aborted. The first may begin before the offset that was asked for.
    Batches { batches: Vec<Batch>, next: i64 },
    /// Nothing has the offsets up to this one.
    Missing { until: i64, cause: SkipCause },
    /// The end, or a transaction that is still open.
    Nothing,
}

/// The first record that can be read from some offset on.
#[derive(Clone, Copy)]
pub struct OldestRecord {
    pub offset: i64,
    /// The newest timestamp in its batch, if that is known.
    pub time_ms: Option<i64>,
}

pub const FETCH_BYTES: usize = 1 << 20;

/// The next round finds the same divergence before it reads, and deals with it.
fn diverged(offset: i64) -> Error {
    Error::new(
        Kind::Conflict,
        format!(
            "an unclean leader election replaced the records from offset {offset} on while they were being read. The \
         mirror will check its table against the new log."
        ),
    )
}

impl PartitionExtent {
    /// A copy for a reader that goes on from `position`.
    pub fn resuming_at(&self, position: &Position) -> Self {
        Self { read_epochs: position.epochs.clone(), ..self.clone() }
    }

    pub fn end(&self) -> i64 {
        let archived = self.archived.as_ref().and_then(|lineage| lineage.offsets()).map(|offsets| offsets.end);
        archived.max(self.live.as_ref().map(|live| live.offsets.end)).unwrap_or(0)
    }

    /// The newest timestamp that its archived records can have. None if it has none.
    pub fn newest_archived_ms(&self) -> Option<i64> {
        let times = self.archived.as_ref()?.spans.iter().map(|span| span.entry.max_timestamp);
        times.map(|time_ms| if time_ms < 0 { i64::MAX } else { time_ms }).max()
    }

    pub fn is_certain(&self) -> bool {
        self.is_certain
    }

    /// Whether the brokers' log ends before `offset`, which only an unclean election or a restore can bring about.
    pub fn ends_before(&self, offset: i64) -> bool {
        self.live.as_ref().is_some_and(|live| live.offsets.end < offset) && self.end() < offset
    }

    pub fn check_reaches(&self, offset: i64) -> Result<()> {
        if self.ends_before(offset) {
            let end = self.end();
            bail!(
                Refused,
                "its log ends at offset {end}, but the table has it up to offset {offset}, so the brokers have lost \
                 records. Roll the table back to a snapshot from before offset {end}, or drop it."
            );
        }
        Ok(())
    }

    /// The leader, unless the archive has heard of a later one.
    fn current_leader(&self) -> Option<&LivePartition> {
        let archived_epoch = self.archived.as_ref().and_then(|lineage| lineage.history.last()).map(|last| last.epoch);
        self.live.as_ref().filter(|live| Some(live.leader_epoch) >= archived_epoch)
    }

    fn gaps(&self) -> impl Iterator<Item = Range<i64>> {
        self.archived.iter().flat_map(|lineage| lineage.gaps())
    }
}

impl RecordSource {
    pub fn new(archive: Arc<Archive>, index: SharedIndex, reader: Arc<Reader>, brokers: Option<KafkaClient>) -> Self {
        Self { archive, index, reader, brokers }
    }

    /// Returns true if records can also be read from brokers.
    pub fn has_brokers(&self) -> bool {
        self.brokers.is_some()
    }

    /// Returns the topic's rate limits and backlog thresholds.
    pub fn mirror_policy(&self, topic: &Topic) -> Mirroring {
        self.archive.setup.policy(topic).mirror
    }

    /// Lists the topics of the archive, and those of the brokers if there are any.
    pub async fn list_topics(&self) -> Vec<Result<Vec<Topic>>> {
        let mut listings = vec![self.index.topic_names().await];
        if let Some(brokers) = &self.brokers {
            listings.push(brokers.topic_names().await);
        }
        listings
    }

    pub fn check_plaintext(&self, topic: &Topic, is_allowed: bool) -> Result<()> {
        if !is_allowed && self.archive.setup.policy(topic).encryption_key.is_some() {
            return Err(plaintext_refused(topic));
        }
        Ok(())
    }

    pub async fn read(
        &self,
        extent: &mut PartitionExtent,
        offset: i64,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<ReadResult> {
        match self.read_known(extent, offset, max_bytes, allows_plaintext).await {
            Ok(Some(found)) => return Ok(found),
            Ok(None) if offset >= extent.end() => return Ok(ReadResult::Nothing),
            Ok(None) => {}
            // The log start has moved since the listing.
            Err(error) if matches!(error.kind, Kind::OutOfRange | Kind::NotFound) => {}
            Err(error) => return Err(error),
        }
        // After the brokers' answer, so that a segment cannot slip from them to the archive between the two.
        let view = extent.partition.confirmed_view().await?;
        let lineage =
            extent.archived.insert(self.reader.lineage(&extent.partition, view, &Epochs::default()).await?).clone();
        if let Some(found) = self.read_known(extent, offset, max_bytes, allows_plaintext).await? {
            return Ok(found);
        }
        if !extent.is_certain {
            bail!(
                Unavailable,
                "offset {offset} is not in the archive, and the brokers have not said whether they have it"
            );
        }
        let archived =
            lineage.spans.iter().map(|span| span.offsets.start).chain(lineage.offsets().map(|offsets| offsets.start));
        let starts = archived.chain(extent.live.as_ref().map(|live| live.offsets.start));
        let cause = match offset {
            _ if extent.gaps().any(|gap| gap.contains(&offset)) => SkipCause::Gap,
            0 => SkipCause::Start,
            _ => SkipCause::Retention,
        };
        Ok(starts
            .filter(|start| *start > offset)
            .min()
            .map_or(ReadResult::Nothing, |until| ReadResult::Missing { until, cause }))
    }

    /// The offset from which an unclean election has replaced what was read of the partition, if one has.
    pub async fn divergence(&self, extent: &PartitionExtent) -> Result<Option<i64>> {
        match (self.brokers.as_ref().zip(extent.current_leader()), &extent.archived) {
            (Some((brokers, leader)), _) => brokers.divergence(&extent.id, leader, &extent.read_epochs).await,
            (None, Some(lineage)) => {
                let ask = |range| std::future::ready(Ok(epoch_end_in_archive(lineage, range)));
                extent.read_epochs.divergence(ask).await
            }
            (None, None) => Ok(None),
        }
    }

    /// Takes the log's word for the epoch of a position that has none stored, so that later elections are noticed.
    pub async fn learn_last_epoch(&self, extent: &mut PartitionExtent, position: &Position) -> Result<()> {
        if !position.lacks_last_epoch() {
            return Ok(());
        }
        let last = position.next - 1;
        if let Some(lineage) = extent.archived.clone().filter(|lineage| lineage.run_from(last).next().is_some())
            && last < self.archive_valid_until(extent, &lineage).await?
        {
            extent.read_epochs.record_history(&lineage.history, 0..position.next);
        } else if extent.live.as_ref().is_some_and(|live| live.offsets.contains(&last)) {
            self.read(extent, last, 1, true).await?;
            extent.read_epochs = extent.read_epochs.before(position.next);
        }
        Ok(())
    }

    /// The first offset from this one on that can be read, with about when its record was written.
    pub async fn oldest(&self, extent: &PartitionExtent, mut offset: i64) -> Result<Option<OldestRecord>> {
        const TRIES: usize = 8;
        let mut extent = extent.clone();
        for _ in 0..TRIES {
            match self.read(&mut extent, offset, 1, true).await? {
                ReadResult::Batches { batches, next } => match batches.into_iter().next() {
                    Some(first) => return Ok(Some(OldestRecord { offset, time_ms: newest_time(first).await? })),
                    None => offset = next,
                },
                ReadResult::Missing { until, .. } => offset = until,
                ReadResult::Nothing => return Ok(None),
            }
        }
        Ok(Some(OldestRecord { offset, time_ms: None }))
    }

    async fn read_known(
        &self,
        extent: &mut PartitionExtent,
        offset: i64,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<Option<ReadResult>> {
        if let Some(offset) = self.divergence(extent).await? {
            return Err(diverged(offset));
        }
        let mut archived = None;
        if let Some(lineage) = extent.archived.clone().filter(|lineage| lineage.run_from(offset).next().is_some()) {
            let end = self.archive_valid_until(extent, &lineage).await?;
            archived = Some(match &extent.live {
                _ if offset < end => {
                    self.read_archive(extent, &lineage, offset..end, max_bytes, allows_plaintext).await?
                }
                Some(live) if offset < live.offsets.start => {
                    ReadResult::Missing { until: live.offsets.start, cause: SkipCause::Gap }
                }
                _ => ReadResult::Nothing,
            });
        }
        let live = self.brokers.as_ref().zip(extent.live.as_ref().filter(|live| live.offsets.contains(&offset)));
        match (archived, live) {
            // A broker may know how a transaction ended before the archive does.
            (None | Some(ReadResult::Nothing | ReadResult::Missing { .. }), Some((brokers, live))) => {
                match brokers.read(&extent.id, live, offset, max_bytes, &mut extent.read_epochs).await? {
                    Fetched::Batches { batches, next_offset } => {
                        Ok(Some(ReadResult::Batches { batches, next: next_offset }))
                    }
                    Fetched::Diverged { offset } => Err(diverged(offset)),
                }
            }
            (archived, _) => Ok(archived),
        }
    }

    /// The archive hears of an election later than the brokers, and until then it still has the records that were lost.
    async fn archive_valid_until(&self, extent: &PartitionExtent, lineage: &Lineage) -> Result<i64> {
        let mut end = lineage.history.last().and_then(|last| extent.read_epochs.start_after(last.epoch));
        if let Some(((brokers, leader), offsets)) =
            self.brokers.as_ref().zip(extent.current_leader()).zip(lineage.offsets())
        {
            let mut archived_epochs = ReadEpochs::default();
            archived_epochs.record_history(&lineage.history, offsets);
            end = end.into_iter().chain(brokers.divergence(&extent.id, leader, &archived_epochs).await?).min();
        }
        Ok(end.unwrap_or(i64::MAX))
    }

    async fn read_archive(
        &self,
        extent: &mut PartitionExtent,
        lineage: &Lineage,
        Range { start: offset, end }: Range<i64>,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<ReadResult> {
        // The read follows the history that was checked, even if the archive has heard of an election since.
        let query = FetchQuery { offset, max_bytes, committed: true, history: &lineage.history };
        let reader = &self.reader;
        let fetched = reader.fetch(&extent.partition, &query).await?;
        if fetched.next_offset == offset {
            if fetched.awaits_gap {
                return Ok(ReadResult::Missing {
                    until: reader.batch_end(&extent.partition, offset).await?,
                    cause: SkipCause::Gap,
                });
            }
            return Ok(ReadResult::Nothing);
        }
        // The policy says nothing of what an earlier one encrypted.
        if fetched.is_encrypted && !allows_plaintext {
            return Err(plaintext_refused(&extent.id.topic));
        }
        let next = fetched.next_offset.min(end);
        extent.read_epochs.record_history(&lineage.history, offset..next);
        let is_wanted = |FetchedBatch { batch, is_aborted }: &FetchedBatch| {
            !is_aborted && !batch.header.is_control() && batch.header.base_offset < end
        };
        Ok(ReadResult::Batches {
            batches: fetched.batches.into_iter().filter(is_wanted).map(|item| item.batch).collect(),
            next,
        })
    }
}

async fn newest_time(batch: Batch) -> Result<Option<i64>> {
    let mut time_ms = batch.header.max_timestamp;
    if batch.header.hides_record_times() {
        time_ms = blocking(move || {
            // A malformed batch is reported when its turn comes.
            let _ = each_record(&batch, |record| {
                time_ms = time_ms.max(record.timestamp);
                Ok(())
            });
            Ok(time_ms)
        })
        .await?;
    }
    Ok(Some(time_ms).filter(|time_ms| *time_ms >= 0))
}

/// The archive's answer. It knows less than a broker, so it calls an epoch lost only where it has the evidence.
fn epoch_end_in_archive(lineage: &Lineage, range: EpochRange) -> Option<EpochEnd> {
    let entries = lineage.history.entries();
    // A segment's first epoch is stretched back to its first offset, so epochs below the log start prove nothing.
    let log_start = lineage.offsets().map_or(0, |offsets| offsets.start);
    if range.end <= log_start || entries.last()?.epoch < range.epoch {
        return None;
    }
    let end = entries.iter().find(|entry| entry.epoch > range.epoch).map_or(i64::MAX, |later| later.start);
    let may_have_epoch = lineage.history.range_of(range.epoch).is_some()
        || entries.first()?.epoch > range.epoch
        || range.start < log_start
        || lineage.gaps().any(|gap| gap.start < range.end && range.start < gap.end);
    Some(EpochEnd { has_epoch: may_have_epoch, end: end.max(log_start) })
}

fn plaintext_refused(topic: &Topic) -> Error {
    Error::new(
        Kind::Config,
        format!("{topic} is encrypted, and its table's files would not be; to allow that, give --allow-plaintext"),
    )
}
