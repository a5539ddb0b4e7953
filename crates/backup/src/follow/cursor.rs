//! Follows one partition: where to fetch next, and what was fetched but is not stored yet.

use std::sync::Arc;

use coldlog_api::v1;
use coldlog_common::{
    error::{Result, bail},
    runtime::{self, now_ms},
};
use coldlog_core::{
    backup::{Position, TopicSettings, check_policy, keeps_longer_than_kafka},
    index::Index,
};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{Batches, LogVersion, PartitionFact},
};
use coldlog_kafka_client::{ClusterLayout, OffsetKind, RawFetched};

use super::REQUEST_TIMEOUT;
use crate::context::{Context, REPORTED_AFTER_MS};

/// The size that is assumed for a record until one has been fetched.
const ASSUMED_RECORD_BYTES: u64 = 1024;

pub struct Cursor {
    pub id: PartitionId,
    /// A random number that tells this cursor from earlier ones of the same partition.
    pub token: u64,
    pub position: Position,
    pub settings: Arc<TopicSettings>,
    /// The batches that are in no bundle yet.
    pending: Vec<Batches>,
    /// How far the partition has been fetched.
    fetched: Progress,
    /// How far the partition is in the archive.
    pub stored: Progress,
    /// The high watermark, and the time of the fetch that returned it.
    end: Option<(Offset, i64)>,
    /// The offset below which compaction is known to have removed records. It is `None` until the first fetch of a log
    /// that is copied from its start.
    cleaned_until: Option<Offset>,
    /// The fact that switches readers to this cursor's log version, until it is recorded.
    pub unfinished_version: Option<PartitionFact>,
    /// The last time at which readers were known to follow no later log version.
    pub version_checked_ms: i64,
    record_bytes: u64,
    /// What must happen before the next fetch.
    pub need: Option<Need>,
}

/// The offset up to which a partition has been read, and the last time at which that was all of it.
#[derive(Clone, Copy, PartialEq)]
pub struct Progress {
    pub end: Offset,
    pub caught_up_ms: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The leader does not have the position, so its offsets must be looked up.
    Reset,
    /// Compaction may have removed tombstones that the archive lacks, so the log must be copied again.
    NewVersion,
}

/// What one partition contributes to a bundle.
pub struct Sealed {
    pub id: PartitionId,
    pub token: u64,
    pub progress: Progress,
    pub batches: Vec<Batches>,
}

impl Cursor {
    /// Creates a cursor at the end of what the archive has of the partition, or at the start of a new log version.
    pub async fn open(
        context: &Context,
        layout: &ClusterLayout,
        id: PartitionId,
        settings: Arc<TopicSettings>,
        needs_new_version: bool,
    ) -> Result<Self> {
        let node = &context.node;
        // A topic that cannot be stored must get no cursor, because it would make the bundles of the others fail.
        check_policy(&node.archive, &id.topic).await?;
        // This index is dropped afterward, because a view that has the bundled segments is large.
        let partition = Index::with_bundles(node.archive.clone()).partition(&id);
        let policy = node.archive.setup.policy(&id.topic).retention;
        let relies_on_tiering = !keeps_longer_than_kafka(policy, settings.retention_of_copies());
        let resumed = Position::resume(&node.reader, &partition, relies_on_tiering).await?;
        partition.ensure_marker().await?;
        let view = partition.cached_view();
        let current = view.version();
        let last_number = view.facts().last_version_number();
        let can_continue = !current.is_partial
            && last_number == current.version.number
            && (current.version == LogVersion::FIRST || current.version.is_from_backup());
        let mut unfinished_version = None;
        let (position, caught_up_ms, cleaned_until) = match resumed {
            _ if settings.is_compacted() && (needs_new_version || !can_continue) => {
                let lookup = |kind| context.client.offsets(layout, [&id], kind, REQUEST_TIMEOUT);
                let (mut starts, mut ends) = tokio::join!(lookup(OffsetKind::Start), lookup(OffsetKind::End));
                let Some((start, cleaned_until)) = starts.remove(&id).zip(ends.remove(&id)) else {
                    bail!(Unavailable, "the partition's leader does not answer");
                };
                let version = LogVersion::for_backup(last_number.saturating_add(1), runtime::random());
                let fact = |is_partial| PartitionFact::Version { version, start, cleaned_until, is_partial };
                partition.record_fact(fact(true)).await?;
                unfinished_version = Some(fact(false));
                tracing::warn!(
                    partition = %id,
                    "compaction may have removed tombstones that the archive lacks, so the partition is copied again \
                     as log version {}",
                    version.number
                );
                (Position::at(start, version), now_ms(), Some(cleaned_until))
            }
            Some((position, stored_at_ms)) => (position, stored_at_ms, Some(Offset::ZERO)),
            None => (Position::at(Offset::ZERO, current.version), now_ms(), None),
        };
        let progress = Progress { end: position.next, caught_up_ms };
        Ok(Self {
            id,
            token: runtime::random(),
            position,
            settings,
            pending: Vec::new(),
            fetched: progress,
            stored: progress,
            end: None,
            cleaned_until,
            // Another process may have begun a version at the same time.
            version_checked_ms: if unfinished_version.is_some() { 0 } else { now_ms() },
            unfinished_version,
            record_bytes: ASSUMED_RECORD_BYTES,
            need: None,
        })
    }

    /// Applies the result of a fetch that began at `began_ms`. Returns the number of bytes that it added.
    pub fn apply(&mut self, fetched: RawFetched, began_ms: i64) -> Result<u64> {
        let (bytes, end) = match fetched {
            RawFetched::Batches { bytes, end } => (bytes, end),
            RawFetched::Diverged { epoch, end } => {
                self.position.rewind(epoch, end);
                self.fetched.end = self.position.next;
                let offset = self.position.next;
                tracing::warn!(partition = %self.id, %offset, "an unclean leader election replaced records");
                return Ok(0);
            }
            RawFetched::OutOfRange => {
                self.need = Some(Need::Reset);
                return Ok(0);
            }
        };
        let previous_fetch_ms = self.end.replace((end, began_ms)).map_or(began_ms, |(_, at_ms)| at_ms);
        let mut position = self.position.clone();
        let accepted = position.accept(bytes)?;
        let lasts_too_long =
            |since_ms: i64| (began_ms - since_ms).max(0) as u128 >= self.settings.delete_retention().as_millis();
        // A copy from the start expects the cleaner's gaps, but after a long interruption any of them may be new.
        if began_ms - previous_fetch_ms > REPORTED_AFTER_MS && lasts_too_long(previous_fetch_ms) {
            self.cleaned_until = self.cleaned_until.and(Some(Offset::ZERO));
        }
        let is_newly_cleaned = accepted.cleaned_until > Some(*self.cleaned_until.get_or_insert(end));
        if self.settings.is_compacted() && is_newly_cleaned && lasts_too_long(self.fetched.caught_up_ms) {
            self.need = Some(Need::NewVersion);
            return Ok(0);
        }
        let offsets = self.position.next..position.next;
        let size = accepted.chunks.iter().map(|chunk| chunk.len() as u64).sum();
        if !offsets.is_empty() {
            self.record_bytes = size / offsets.end.abs_diff(offsets.start);
            let Position { history, version, .. } = position.clone();
            // After a rewind, a batch can begin where the pending ones end, and still belong to another log.
            let continues = |last: &&mut Batches| {
                last.offsets.end == offsets.start
                    && last.history == self.position.history
                    && offsets.end - last.offsets.start <= i32::MAX.into()
            };
            match self.pending.last_mut().filter(continues) {
                Some(last) => {
                    last.offsets.end = offsets.end;
                    last.history = history;
                    last.chunks.extend(accepted.chunks);
                }
                None => self.pending.push(Batches {
                    partition: self.id.clone(),
                    version,
                    offsets,
                    history,
                    chunks: accepted.chunks,
                }),
            }
        }
        self.position = position;
        self.fetched.end = self.position.next;
        if self.position.next >= end {
            self.fetched.caught_up_ms = began_ms;
        }
        Ok(size)
    }

    /// Moves the position into the leader's offsets, and forgets the epochs before it. Returns how many offsets were
    /// missed.
    pub fn reset(&mut self, start: Offset, end: Offset) -> u64 {
        let next = self.position.next.clamp(start, end.max(start));
        let has_begun = self.cleaned_until.is_some();
        let missed = if has_begun { (next - self.position.next).max(0).unsigned_abs() } else { 0 };
        self.position = Position::at(next, self.position.version);
        self.fetched.end = next;
        self.need = None;
        missed
    }

    /// Hands the pending batches over to be stored.
    pub fn seal(&mut self) -> Sealed {
        Sealed {
            id: self.id.clone(),
            token: self.token,
            progress: self.fetched,
            batches: std::mem::take(&mut self.pending),
        }
    }

    /// Returns the records that are not stored yet, unless the leader has not answered for a while.
    pub fn at_risk(&self) -> Option<v1::AtRisk> {
        let now_ms = now_ms();
        let (end, _) = self.end.filter(|(_, at_ms)| now_ms - at_ms < REPORTED_AFTER_MS)?;
        let offsets = (end - self.stored.end).max(0).unsigned_abs();
        let age_ms = if offsets == 0 { 0 } else { (now_ms - self.stored.caught_up_ms).max(0).unsigned_abs() };
        Some(v1::AtRisk { offsets, bytes: offsets.saturating_mul(self.record_bytes.max(1)), age_ms: Some(age_ms) })
    }
}
