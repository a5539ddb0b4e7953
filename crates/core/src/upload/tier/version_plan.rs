//! Decides, once for each directory, which log version its segments belong to and at which offset each segment starts.
//!
//! The archive keeps every record of a compacted topic as long as `tier` uploads each record before the log cleaner
//! removes it. If the cleaner removes a record that the archive lacks, that record may have been a key's delete marker
//! or a transaction's abort marker. The older copies would then show deleted keys or aborted records as valid. The
//! whole directory is therefore uploaded as a new log version whenever the cleaner has removed such a record.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, Uuid, epochs::Epochs},
    segment::{Entry, LogVersion, Origin, PartitionFact, SegmentKey},
};

use super::{DirectoryState, Tier, inspect};
use crate::{
    index::{BrokerState, IndexView, Lineage, Partition, WriteRefusal},
    log_dir::PartitionDir,
    upload::derived_key,
};

/// The state of the archived partition before this run, and how the directory's segments are added to it.
pub struct VersionPlan {
    /// The partition's index before this run.
    pub view: Arc<IndexView>,
    /// The lineage that readers currently see.
    pub visible: Arc<Lineage>,
    /// The lineage under the directory's epoch history, without the segments that Kafka may delete at any time.
    pub lasting: Arc<Lineage>,
    /// The log version that the directory's segments belong to.
    pub version: LogVersion,
    /// The broker's log start, or the archive's if a trim has moved that further.
    pub log_start: Offset,
    /// The offset below which this log version's records come from one replica's cleaned log. Another replica's
    /// segments can join the version only from this offset on.
    cleaned_until: Offset,
    /// The first offset to upload, by base offset, for each segment whose earlier offsets the archive already has in a
    /// more complete copy. An error means that the segment could not be inspected.
    starts: BTreeMap<Offset, Result<Offset>>,
}

impl VersionPlan {
    /// Returns true if the segments belong to a different log version than the one that readers see.
    pub fn is_new_version(&self) -> bool {
        self.version != self.visible.version
    }

    /// Returns true if no run has finished this log version yet.
    pub fn is_partial(&self) -> bool {
        self.is_new_version() || self.view.version().is_partial
    }

    /// Returns true if readers keep seeing the earlier version until this one is complete.
    pub fn replaces_copies(&self) -> bool {
        self.is_new_version() && !self.visible.spans.is_empty()
    }

    /// Returns the first offset to upload from the segment with this base offset.
    pub fn start_of(&self, base_offset: Offset) -> Result<Offset> {
        Ok(self.starts.get(&base_offset).cloned().unwrap_or(Ok(base_offset))?.max(self.log_start))
    }

    /// Returns the key of a segment in this log version.
    pub fn key(&self, dir: &PartitionDir, offsets: Range<Offset>, last_epoch: LeaderEpoch) -> SegmentKey {
        match self.version {
            LogVersion::FIRST => derived_key(&dir.id, offsets, last_epoch),
            version => version.key(offsets, last_epoch),
        }
    }

    /// Switches readers to this log version and records where it starts, so that a first segment that is still missing
    /// appears as a gap. `is_complete` is true once all of the directory's segments are stored.
    pub async fn record_version(&self, partition: &Arc<Partition>, is_complete: bool) -> Result<()> {
        let recorded = self.view.version().start.filter(|_| !self.is_new_version());
        let first = self.lasting.offsets().map(|all| all.start).filter(|_| !self.is_new_version());
        let begins_earlier = recorded.into_iter().chain(first).all(|known| known > self.log_start);
        if begins_earlier || is_complete && self.is_partial() {
            let Self { version, cleaned_until, .. } = *self;
            let start = recorded.filter(|_| !begins_earlier).unwrap_or(self.log_start);
            let is_partial = !is_complete && self.is_partial();
            partition.record_fact(PartitionFact::Version { version, start, cleaned_until, is_partial }).await?;
        }
        Ok(())
    }
}

impl Tier<'_> {
    /// Records the directory's epoch history, and chooses the log version for its segments.
    pub(super) async fn plan_version(
        &self,
        dir: &Arc<DirectoryState>,
        partition: &Arc<Partition>,
    ) -> Result<VersionPlan> {
        let listing = &dir.listing;
        self.index.archive.admission.admit_writer(listing.cluster.as_ref()).await?;
        let mut state = BrokerState::from_history(listing.history.clone());
        let if_uncleaned = BrokerState { is_uncleaned: true, ..state.clone() };
        // This check reads every batch header, so it runs only if its result can change anything.
        if self.new_log_version || !if_uncleaned.missing_facts(&*partition.view().await?, None).is_empty() {
            let dir = dir.clone();
            state.is_uncleaned = blocking(move || Ok(inspect::is_uncleaned(&dir.listing))).await?;
        }
        if listing.id.topic_id != Uuid::ZERO {
            partition.record_broker_state(&state, None).await?;
        }
        let view = partition.view().await?;
        let visible = self.reader.lineage(partition, view.clone(), &Epochs::default()).await?;
        let lasting = self.reader.lineage(partition, view.clone().without_plugin_segments(), &listing.history).await?;
        let dir = dir.clone();
        let version = visible.version;
        let is_uncleaned = state.is_uncleaned && view.facts().kafka_cleaned_until(Offset::MAX).is_none();
        let may_continue = !self.new_log_version || is_uncleaned && version == LogVersion::FIRST;
        let cleaned_until = view.version().cleaned_until;
        let mut version_plan = VersionPlan {
            view,
            visible,
            lasting,
            version,
            log_start: Offset::ZERO,
            cleaned_until,
            starts: BTreeMap::new(),
        };
        blocking(move || {
            // A directory without leader epochs cannot show that a trim applies to its history.
            let trimmed_until = version_plan.lasting.trimmed_until.filter(|_| dir.listing.history.first().is_some());
            version_plan.log_start = inspect::log_start(&dir.listing).max(trimmed_until.unwrap_or(Offset::ZERO));
            match continuation_starts(&dir, &version_plan).filter(|_| may_continue) {
                Some(starts) => version_plan.starts = starts,
                None => {
                    version_plan.cleaned_until = inspect::cleaned_until(&dir.listing, dir.planned)?;
                    version_plan.version = next_version(&dir, &version_plan)?;
                }
            }
            Ok(version_plan)
        })
        .await
    }
}

/// Returns the segments' start offsets if they can continue the archived copies. Returns `None` if the log cleaner has
/// removed records that the archive lacks.
fn continuation_starts(dir: &DirectoryState, version_plan: &VersionPlan) -> Option<BTreeMap<Offset, Result<Offset>>> {
    let listing = &dir.listing;
    let mut starts = BTreeMap::new();
    let archived_end = version_plan.visible.spans.last().map(|span| span.offsets.end);
    let follows_gap = listing.compacted && archived_end.is_some_and(|end| end < version_plan.log_start);
    for (index, segment) in listing.segments.iter().enumerate().take(dir.planned) {
        let start = segment.base_offset.max(version_plan.log_start);
        let needed_from = version_plan.lasting.complete_until(start);
        if listing.segments.get(index + 1).is_some_and(|next| next.base_offset <= needed_from) {
            continue;
        }
        // A segment that cannot be read fails alone, and leaves a gap.
        let complete_from = inspect::inspect_segment(listing, index).and_then(|segment_info| {
            (segment_info.end_offset > needed_from).then(|| segment_info.complete_from(listing)).transpose()
        });
        let complete_from = complete_from.unwrap_or_else(|error| {
            starts.insert(segment.base_offset, Err(error));
            None
        });
        let Some(complete_from) = complete_from else { continue };
        // Records that fill a gap in a cleaned log could be from an older state of the log than the records after them.
        if complete_from.max(version_plan.cleaned_until) > needed_from || follows_gap {
            return None;
        }
        if complete_from > start {
            starts.insert(segment.base_offset, Ok(needed_from));
        }
    }
    Some(starts)
}

/// Returns the log version for a directory that cannot continue the archived copies. Fails if that version would hide
/// records that it does not replace.
fn next_version(dir: &DirectoryState, version_plan: &VersionPlan) -> Result<LogVersion> {
    let listing = &dir.listing;
    if version_plan.view.live().any(|entry| entry.origin == Origin::Api) {
        bail!(
            Conflict,
            "the log cleaner has removed records of {} that the archive lacks, and the copies that were uploaded \
             through the Tiering API cannot be replaced. Tier this directory into another archive",
            listing.id
        );
    }
    // Kafka's log can start before the directory's first segment. The records in between then exist only in the
    // plugin's copies.
    let kafka_start =
        listing.log_start.or(listing.history.first().map(|first| first.start)).unwrap_or(version_plan.log_start);
    let remote_only = kafka_start..version_plan.log_start;
    let is_remote_only = |entry: &Entry| entry.key.start.max(remote_only.start) < entry.key.end.min(remote_only.end);
    let plugin_copies = || version_plan.view.plugin_segments().filter(|_| !version_plan.view.is_deleted_by_kafka());
    // Readers can use the plugin's copies only once those copies cover all of the cleaned offsets.
    if plugin_copies().any(is_remote_only) && plugin_copies().all(|entry| entry.key.end < version_plan.cleaned_until) {
        bail!(
            Conflict,
            "a new log version of {} would hide the records before offset {}, which Kafka has tiered and still serves. \
             Run `tier` again once Kafka has tiered the records before offset {}, or tier into another archive",
            listing.id,
            version_plan.log_start,
            version_plan.cleaned_until
        );
    }
    if let Some(last) = version_plan.visible.spans.last() {
        // Archived records after the start of a later epoch were replaced by an unclean election, and do not count.
        let later = listing.history.entries().iter().find(|entry| entry.epoch > last.entry.key.last_epoch);
        let archived_end = later.map_or(last.offsets.end, |later| later.start.min(last.offsets.end));
        let end = inspect::end_offset_of_first_segments(listing, dir.planned)?;
        if end < archived_end {
            let message = format!(
                "a new log version of {} would end before offset {end}, and so hide the archived records up to offset \
                 {}. Add --include-active, or tier a replica that is in sync. Tier an old backup into another archive",
                listing.id,
                archived_end - 1
            );
            return Err(Error::new(Kind::Conflict, message).with_source(WriteRefusal::EndsBeforeArchive));
        }
    }
    // A repeated run on the same files gets the same version, and therefore resumes where the last run stopped.
    let source = inspect::digest(listing, version_plan.log_start, version_plan.cleaned_until)?;
    let current = version_plan.visible.version;
    let is_repeated = current != LogVersion::FIRST && current.source == source;
    Ok(if is_repeated { current } else { LogVersion { number: current.number.saturating_add(1), source } })
}
