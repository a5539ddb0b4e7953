//! Reads committed records by offset, from the archive if it has them and otherwise from a broker.
//!
//! The source is chosen again for each read, so there is no switchover that could skip or repeat a record. Each read
//! first checks that no unclean election has replaced the records before it.

pub mod cursor;
pub mod divergence;
pub mod records;
mod survey;
pub mod throttle;
mod unpack;

use std::{ops::Range, path::PathBuf, sync::Arc};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::OverBudget,
    runtime::blocking,
};
use coldlog_core::{
    index::{Archive, Index, Lineage, Partition},
    policy::MirrorLimits,
    read::{Batch, FetchQuery, FetchedBatch, Reader},
};
use coldlog_format::kafka::{Offset, PartitionId, Topic, epochs::Epochs};
use coldlog_kafka_client::{EpochEnd, EpochRange, FetchSize, Fetched, KafkaClient, LivePartition, ReadEpochs};

pub use self::{
    records::record_size,
    survey::{ListingCache, PartitionSurvey},
    unpack::{ReadLimits, Unpacker},
};
use crate::{iceberg::progress::Position, status::SkipCause};

/// The client id that the mirror sends to brokers.
pub const KAFKA_CLIENT_ID: &str = "coldlog-mirror";

/// A reader of committed records that uses the archive and, optionally, the brokers.
pub struct RecordSource {
    archive: Arc<Archive>,
    index: Arc<Index>,
    reader: Arc<Reader>,
    brokers: Option<KafkaClient>,
    /// The directory in which large batches are decompressed.
    data_dir: PathBuf,
}

/// The offsets that one partition has in the archive and on the brokers.
#[derive(Clone)]
pub struct PartitionExtent {
    pub id: PartitionId,
    /// False for an older topic of the same name. A table reads such a topic only if it has already started on it.
    pub is_current: bool,
    partition: Arc<Partition>,
    archived: Option<Arc<Lineage>>,
    live: Option<LivePartition>,
    /// True if the brokers have reported their offsets for the partition, or if no brokers are configured.
    is_certain: bool,
    /// The leader epochs of the records that have been read. Each read adds to them.
    pub read_epochs: ReadEpochs,
}

/// The result of one read from a partition.
pub enum ReadResult {
    /// Batches without transaction markers or aborted records. The first may start before the requested offset.
    Batches { batches: Vec<Batch>, next: Offset },
    /// Neither the archive nor the brokers have the offsets before `until`.
    Missing { until: Offset, cause: SkipCause },
    /// The read has reached the end of the log or an open transaction.
    Nothing,
}

/// The first readable record at or after a given offset.
#[derive(Clone, Copy)]
pub struct OldestRecord {
    pub offset: Offset,
    /// The newest timestamp in its batch, if that is known.
    pub time_ms: Option<i64>,
}

/// Returns the size of an ordinary fetch.
pub fn fetch_size(limits: ReadLimits) -> FetchSize {
    FetchSize { max_bytes: 1 << 20, max_batch_bytes: limits.max_batch_bytes() }
}

/// Returns the error for a divergence during a read. The next commit cycle detects and handles it before it reads.
fn diverged(offset: Offset) -> Error {
    Error::new(
        Kind::Conflict,
        format!(
            "an unclean leader election replaced the records from offset {offset} on while they were being read. The \
         mirror will check its table against the new log."
        ),
    )
}

impl PartitionExtent {
    /// Returns a copy of the extent with the leader epochs of `position`, to continue reading from that position.
    pub fn resuming_at(&self, position: &Position) -> Self {
        Self { read_epochs: position.epochs.clone(), ..self.clone() }
    }

    /// Returns the end offset of the archive or of the brokers, whichever is higher.
    pub fn end(&self) -> Offset {
        let archived = self.archived.as_ref().and_then(|lineage| lineage.offsets()).map(|offsets| offsets.end);
        archived.max(self.live.as_ref().map(|live| live.offsets.end)).unwrap_or(Offset::ZERO)
    }

    /// Returns an upper bound on the timestamps of the archived records, or None if nothing is archived.
    pub fn newest_archived_ms(&self) -> Option<i64> {
        let times = self.archived.as_ref()?.spans.iter().map(|span| span.entry.max_timestamp);
        times.map(|time_ms| if time_ms < 0 { i64::MAX } else { time_ms }).max()
    }

    /// Returns false if the brokers may have offsets that they have not reported.
    pub fn is_certain(&self) -> bool {
        self.is_certain
    }

    /// Returns true if the brokers have reported their offsets, and both their log and the archive end before `offset`.
    /// Only an unclean leader election or a restore causes that.
    pub fn ends_before(&self, offset: Offset) -> bool {
        self.live.as_ref().is_some_and(|live| live.offsets.end < offset) && self.end() < offset
    }

    /// Fails if the log ends before `offset`, the position of the table.
    pub fn check_reaches(&self, offset: Offset) -> Result<()> {
        if self.ends_before(offset) {
            let end = self.end();
            bail!(
                Refused,
                "the partition's log ends at offset {end}, but the table's next offset is {offset}, so the brokers have \
                 lost records. The table may be their only copy. To erase them and continue, \
                 roll the table back to a snapshot from before offset {end}, or drop it."
            );
        }
        Ok(())
    }

    /// Returns the leader, unless the archive has a later leader epoch.
    fn current_leader(&self) -> Option<&LivePartition> {
        let archived_epoch = self.archived.as_ref().and_then(|lineage| lineage.history.last()).map(|last| last.epoch);
        self.live.as_ref().filter(|live| Some(live.leader_epoch) >= archived_epoch)
    }

    fn gaps(&self) -> impl Iterator<Item = Range<Offset>> {
        self.archived.iter().flat_map(|lineage| lineage.gaps())
    }
}

impl RecordSource {
    pub fn new(
        archive: Arc<Archive>,
        index: Arc<Index>,
        reader: Arc<Reader>,
        brokers: Option<KafkaClient>,
        data_dir: PathBuf,
    ) -> Self {
        Self { archive, index, reader, brokers, data_dir }
    }

    /// Returns a reader of the batch's records.
    pub fn unpack(&self, batch: Batch, limits: ReadLimits) -> Unpacker<'_> {
        Unpacker::new(batch, limits, &self.data_dir)
    }

    /// Returns true if records can also be read from brokers.
    pub fn has_brokers(&self) -> bool {
        self.brokers.is_some()
    }

    /// Returns the topic's rate limits and backlog thresholds.
    pub fn mirror_policy(&self, topic: &Topic) -> MirrorLimits {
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

    /// Fails if the topic is encrypted and plaintext tables are not allowed.
    pub fn check_plaintext(&self, topic: &Topic, is_allowed: bool) -> Result<()> {
        if !is_allowed && self.archive.setup.policy(topic).encryption_key.is_some() {
            return Err(plaintext_refused(topic));
        }
        Ok(())
    }

    /// Reads batches from `offset`. Refreshes the extent from the archive if it does not cover the offset.
    pub async fn read(
        &self,
        extent: &mut PartitionExtent,
        offset: Offset,
        size: FetchSize,
        allows_plaintext: bool,
    ) -> Result<ReadResult> {
        match self.read_from_extent(extent, offset, size, allows_plaintext).await {
            Ok(Some(found)) => return Ok(found),
            Ok(None) if offset >= extent.end() => return Ok(ReadResult::Nothing),
            Ok(None) => {}
            // The log start has moved since the listing.
            Err(error) if matches!(error.kind, Kind::OutOfRange | Kind::NotFound) => {}
            Err(error) => return Err(error),
        }
        // The archive is refreshed after the brokers reply, so a segment that moves between them is not missed.
        let view = extent.partition.confirmed_view().await?;
        let lineage =
            extent.archived.insert(self.reader.lineage(&extent.partition, view, &Epochs::default()).await?).clone();
        if let Some(found) = self.read_from_extent(extent, offset, size, allows_plaintext).await? {
            return Ok(found);
        }
        if !extent.is_certain {
            bail!(
                Unavailable,
                "offset {offset} is not in the archive, and the brokers have not reported whether they have it"
            );
        }
        let archived =
            lineage.spans.iter().map(|span| span.offsets.start).chain(lineage.offsets().map(|offsets| offsets.start));
        let starts = archived.chain(extent.live.as_ref().map(|live| live.offsets.start));
        let cause = match offset {
            _ if extent.gaps().any(|gap| gap.contains(&offset)) => SkipCause::Gap,
            Offset::ZERO => SkipCause::Start,
            _ => SkipCause::Retention,
        };
        Ok(starts
            .filter(|start| *start > offset)
            .min()
            .map_or(ReadResult::Nothing, |until| ReadResult::Missing { until, cause }))
    }

    /// Returns the offset from which an unclean leader election has replaced records that were already read, if any.
    pub async fn divergence(&self, extent: &PartitionExtent) -> Result<Option<Offset>> {
        match (self.brokers.as_ref().zip(extent.current_leader()), &extent.archived) {
            (Some((brokers, leader)), _) => brokers.divergence(&extent.id, leader, &extent.read_epochs).await,
            (None, Some(lineage)) => {
                let epoch_end = |range| std::future::ready(Ok(epoch_end_in_archive(lineage, range)));
                extent.read_epochs.divergence(epoch_end).await
            }
            (None, None) => Ok(None),
        }
    }

    /// If the position has no stored leader epoch for its last record, reads that epoch from the log into `extent`.
    /// Later unclean elections can then be detected.
    pub async fn learn_last_epoch(
        &self,
        extent: &mut PartitionExtent,
        position: &Position,
        limits: ReadLimits,
    ) -> Result<()> {
        if !position.lacks_last_epoch() {
            return Ok(());
        }
        let last = position.next - 1;
        if let Some(lineage) = extent.archived.clone().filter(|lineage| lineage.contiguous_from(last).next().is_some())
            && last < self.archive_valid_until(extent, &lineage).await?
        {
            extent.read_epochs.record_history(&lineage.history, Offset::ZERO..position.next);
        } else if extent.live.as_ref().is_some_and(|live| live.offsets.contains(&last)) {
            self.read(extent, last, FetchSize { max_bytes: 1, ..fetch_size(limits) }, true).await?;
            extent.read_epochs = extent.read_epochs.before(position.next);
        }
        Ok(())
    }

    /// Returns the first readable offset at or after `offset`, with the approximate time of its record.
    pub async fn oldest(
        &self,
        extent: &PartitionExtent,
        mut offset: Offset,
        limits: ReadLimits,
    ) -> Result<Option<OldestRecord>> {
        const TRIES: usize = 8;
        let mut extent = extent.clone();
        for _ in 0..TRIES {
            match self.read(&mut extent, offset, FetchSize { max_bytes: 1, ..fetch_size(limits) }, true).await? {
                ReadResult::Batches { batches, next } => match batches.into_iter().next() {
                    Some(first) => {
                        return Ok(Some(OldestRecord {
                            offset,
                            time_ms: newest_time(first, limits, self.data_dir.clone()).await?,
                        }));
                    }
                    None => offset = next,
                },
                ReadResult::Missing { until, .. } => offset = until,
                ReadResult::Nothing => return Ok(None),
            }
        }
        Ok(Some(OldestRecord { offset, time_ms: None }))
    }

    /// Reads from the source that has the offset according to the extent. Returns None if neither has it.
    async fn read_from_extent(
        &self,
        extent: &mut PartitionExtent,
        offset: Offset,
        size: FetchSize,
        allows_plaintext: bool,
    ) -> Result<Option<ReadResult>> {
        if let Some(offset) = self.divergence(extent).await? {
            return Err(diverged(offset));
        }
        let mut archived = None;
        if let Some(lineage) =
            extent.archived.clone().filter(|lineage| lineage.contiguous_from(offset).next().is_some())
        {
            let end = self.archive_valid_until(extent, &lineage).await?;
            archived = Some(match &extent.live {
                _ if offset < end => self.read_archive(extent, &lineage, offset..end, size, allows_plaintext).await?,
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
                match brokers.read(&extent.id, live, offset, size, &mut extent.read_epochs).await? {
                    Fetched::Batches { batches, next_offset } => {
                        Ok(Some(ReadResult::Batches { batches, next: next_offset }))
                    }
                    Fetched::Diverged { offset } => Err(diverged(offset)),
                }
            }
            (archived, _) => Ok(archived),
        }
    }

    /// Returns the offset up to which the archive agrees with the current leader. The archive records an election later
    /// than the brokers do, and until then it still has the lost records.
    async fn archive_valid_until(&self, extent: &PartitionExtent, lineage: &Lineage) -> Result<Offset> {
        let mut end = lineage.history.last().and_then(|last| extent.read_epochs.start_after(last.epoch));
        if let Some(((brokers, leader), offsets)) =
            self.brokers.as_ref().zip(extent.current_leader()).zip(lineage.offsets())
        {
            let mut archived_epochs = ReadEpochs::default();
            archived_epochs.record_history(&lineage.history, offsets);
            end = end.into_iter().chain(brokers.divergence(&extent.id, leader, &archived_epochs).await?).min();
        }
        Ok(end.unwrap_or(Offset::MAX))
    }

    async fn read_archive(
        &self,
        extent: &mut PartitionExtent,
        lineage: &Lineage,
        Range { start: offset, end }: Range<Offset>,
        size: FetchSize,
        allows_plaintext: bool,
    ) -> Result<ReadResult> {
        // Use the epoch history that was checked for divergence, even if the archive has recorded an election since.
        let query = FetchQuery { offset, max_bytes: size.max_bytes, committed: true, history: &lineage.history };
        let reader = &self.reader;
        let fetched = reader.fetch_within(&extent.partition, &query, size.max_batch_bytes).await?;
        if fetched.oversized_batch.is_some() {
            return Err(OverBudget::error("a batch"));
        }
        if fetched.next_offset == offset {
            if fetched.is_outcome_behind_gap {
                return Ok(ReadResult::Missing {
                    until: reader.batch_end(&extent.partition, offset).await?,
                    cause: SkipCause::Gap,
                });
            }
            return Ok(ReadResult::Nothing);
        }
        // An earlier policy may have encrypted the segment, even if the current one does not.
        if fetched.is_encrypted && !allows_plaintext {
            return Err(plaintext_refused(&extent.id.topic));
        }
        let next = fetched.next_offset.min(end);
        extent.read_epochs.record_history(&lineage.history, offset..next);
        let is_wanted = |FetchedBatch { batch, is_aborted, .. }: &FetchedBatch| {
            !is_aborted && !batch.header.is_control() && batch.header.base_offset < end
        };
        Ok(ReadResult::Batches {
            batches: fetched.batches.into_iter().filter(is_wanted).map(|item| item.batch).collect(),
            next,
        })
    }
}

/// Returns the newest timestamp of the batch's records, or None if they have no timestamps.
async fn newest_time(batch: Batch, limits: ReadLimits, data_dir: PathBuf) -> Result<Option<i64>> {
    let mut time_ms = batch.header.max_timestamp;
    if batch.header.hides_record_times() {
        time_ms = blocking(move || {
            // A malformed batch is reported later, when it is mirrored.
            let visited = Unpacker::new(batch, limits, &data_dir).visit_all(|record, _| {
                time_ms = time_ms.max(record.timestamp);
                Ok(())
            });
            match visited {
                Err(error) if OverBudget::caused(&error) && !limits.allows_large_batches => Err(error),
                _ => Ok(time_ms),
            }
        })
        .await?;
    }
    Ok(Some(time_ms).filter(|time_ms| *time_ms >= 0))
}

/// Returns where an epoch ends according to the archive. The archive has less information than a broker, so an epoch is
/// reported as lost only if there is proof.
fn epoch_end_in_archive(lineage: &Lineage, range: EpochRange) -> Option<EpochEnd> {
    let entries = lineage.history.entries();
    // The archive treats a segment's first epoch as starting at the segment's first offset, so it does not know
    // the epochs below the log start.
    let log_start = lineage.offsets().map_or(Offset::ZERO, |offsets| offsets.start);
    if range.end <= log_start || entries.last()?.epoch < range.epoch {
        return None;
    }
    let end = entries.iter().find(|entry| entry.epoch > range.epoch).map_or(Offset::MAX, |later| later.start);
    let may_have_epoch = lineage.history.range_of(range.epoch).is_some()
        || entries.first()?.epoch > range.epoch
        || range.start < log_start
        || lineage.gaps().any(|gap| gap.start < range.end && range.start < gap.end);
    Some(EpochEnd { has_epoch: may_have_epoch, end: end.max(log_start) })
}

fn plaintext_refused(topic: &Topic) -> Error {
    Error::new(
        Kind::Config,
        format!("{topic} is encrypted, but its table's files would not be. To allow that, pass --allow-plaintext."),
    )
}
