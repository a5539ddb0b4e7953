//! Decides, once for each directory, which log version its segments join and where each of them begins.
//!
//! The archive keeps a compacted topic's whole history for as long as `tier` reaches each record before the log cleaner
//! does. Once the cleaner has removed a record that the archive lacks, that record may have been a tombstone or an abort
//! marker, and the older copies would tell a wrong story. The directory then becomes a new log version as a whole.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{Uuid, epochs::Epochs},
    segment::{Entry, LogVersion, Origin, PartitionFact, SegmentKey},
};

use super::{Dir, Tier, survey};
use crate::{
    index::{BrokerState, Lineage, Partition, View, WriteRefusal},
    log_dir::PartitionDir,
    upload::derived_key,
};

/// The archive as it was before this run, and what the directory adds to it.
pub struct Target {
    pub view: Arc<View>,
    /// What readers are shown.
    pub shown: Arc<Lineage>,
    /// What the directory can count on.
    pub lasting: Arc<Lineage>,
    pub version: LogVersion,
    /// The broker's log start, or the archive's if a trim has moved that further.
    pub log_start: i64,
    /// The offset from which another replica's segments can join this log version.
    cleaned_until: i64,
    /// By base offset: where a segment is to begin, because the archive has the offsets before with more records.
    /// An error means that it is unknown whether the segment continues the archived copies.
    starts: BTreeMap<i64, Result<i64>>,
}

impl Target {
    pub fn is_new_version(&self) -> bool {
        self.version != self.shown.version
    }

    /// True if no run has finished this log version yet.
    pub fn is_partial(&self) -> bool {
        self.is_new_version() || self.view.version().is_partial
    }

    /// True if readers stay with the earlier version until this one is whole.
    pub fn replaces_copies(&self) -> bool {
        self.is_new_version() && !self.shown.spans.is_empty()
    }

    /// The first offset to archive of the segment with this base offset.
    pub fn start_of(&self, base_offset: i64) -> Result<i64> {
        Ok(self.starts.get(&base_offset).cloned().unwrap_or(Ok(base_offset))?.max(self.log_start))
    }

    pub fn key(&self, dir: &PartitionDir, offsets: Range<i64>, last_epoch: i32) -> SegmentKey {
        match self.version {
            LogVersion::FIRST => derived_key(&dir.id, offsets, last_epoch),
            version => version.key(offsets, last_epoch),
        }
    }

    /// Makes readers follow the version, and tells them where it begins so that a late first segment shows as a gap.
    /// `is_whole` is true once all of the directory's segments are stored.
    pub async fn record_version(&self, partition: &Arc<Partition>, is_whole: bool) -> Result<()> {
        let recorded = self.view.version().start.filter(|_| !self.is_new_version());
        let first = self.lasting.offsets().map(|all| all.start).filter(|_| !self.is_new_version());
        let begins_earlier = recorded.into_iter().chain(first).all(|known| known > self.log_start);
        if begins_earlier || is_whole && self.is_partial() {
            let Self { version, cleaned_until, .. } = *self;
            let start = recorded.filter(|_| !begins_earlier).unwrap_or(self.log_start);
            let is_partial = !is_whole && self.is_partial();
            partition.record_fact(PartitionFact::Version { version, start, cleaned_until, is_partial }).await?;
        }
        Ok(())
    }
}

impl Tier<'_> {
    pub(super) async fn target(&self, dir: &Arc<Dir>, partition: &Arc<Partition>) -> Result<Target> {
        let found = &dir.found;
        self.index.archive.admit_writer(found.cluster.as_ref()).await?;
        let mut state = BrokerState::of(found.history.clone());
        let if_uncleaned = BrokerState { is_uncleaned: true, ..state.clone() };
        // Finding out reads every batch's header, so it is done only where it matters.
        if self.new_log_version || !if_uncleaned.missing_facts(&*partition.view().await?, None).is_empty() {
            let dir = dir.clone();
            state.is_uncleaned = blocking(move || Ok(survey::is_uncleaned(&dir.found))).await?;
        }
        if found.id.topic_id != Uuid::ZERO {
            partition.record_broker_state(&state, None).await?;
        }
        let view = partition.view().await?;
        let shown = self.reader.lineage(partition, view.clone(), &Epochs::default()).await?;
        let lasting = self.reader.lineage(partition, view.clone().lasting(), &found.history).await?;
        let dir = dir.clone();
        let version = shown.version;
        let is_uncleaned = state.is_uncleaned && view.facts().kafka_cleaned_until(i64::MAX).is_none();
        let may_continue = !self.new_log_version || is_uncleaned && version == LogVersion::FIRST;
        let cleaned_until = view.version().cleaned_until;
        let mut target = Target { view, shown, lasting, version, log_start: 0, cleaned_until, starts: BTreeMap::new() };
        blocking(move || {
            // Without its own epochs, a directory cannot tell whether a trim was made under its history.
            let trimmed_until = target.lasting.trimmed_until.filter(|_| dir.found.history.first().is_some());
            target.log_start = survey::log_start(&dir.found).max(trimmed_until.unwrap_or(0));
            match continuation(&dir, &target).filter(|_| may_continue) {
                Some(starts) => target.starts = starts,
                None => {
                    target.cleaned_until = survey::cleaned_until(&dir.found, dir.planned)?;
                    target.version = next_version(&dir, &target)?;
                }
            }
            Ok(target)
        })
        .await
    }
}

/// Where the segments begin if they can continue the archived copies. None if the cleaner has been there first.
fn continuation(dir: &Dir, target: &Target) -> Option<BTreeMap<i64, Result<i64>>> {
    let found = &dir.found;
    let mut starts = BTreeMap::new();
    let archived_end = target.shown.spans.last().map(|span| span.offsets.end);
    let follows_gap = found.compacted && archived_end.is_some_and(|end| end < target.log_start);
    for (index, segment) in found.segments.iter().enumerate().take(dir.planned) {
        let start = segment.base_offset.max(target.log_start);
        let needed_from = target.lasting.complete_until(start);
        if found.segments.get(index + 1).is_some_and(|next| next.base_offset <= needed_from) {
            continue;
        }
        // A segment that cannot be read fails by itself, and leaves a gap.
        let complete_from = survey::survey(found, index)
            .and_then(|survey| (survey.end_offset > needed_from).then(|| survey.complete_from(found)).transpose());
        let complete_from = complete_from.unwrap_or_else(|error| {
            starts.insert(segment.base_offset, Err(error));
            None
        });
        let Some(complete_from) = complete_from else { continue };
        // What fills a gap in a cleaned log could be older than what follows it.
        if complete_from.max(target.cleaned_until) > needed_from || follows_gap {
            return None;
        }
        if complete_from > start {
            starts.insert(segment.base_offset, Ok(needed_from));
        }
    }
    Some(starts)
}

fn next_version(dir: &Dir, target: &Target) -> Result<LogVersion> {
    let found = &dir.found;
    if target.view.live().any(|entry| entry.origin == Origin::Api) {
        bail!(
            Conflict,
            "the log cleaner has removed records of {} that the archive lacks, and the copies that its broker rolled \
             cannot be replaced. Tier this directory into another archive",
            found.id
        );
    }
    // Kafka's log can start before the directory's first segment, and then only the plugin has the records between.
    let kafka_start = found.log_start.or(found.history.first().map(|first| first.start)).unwrap_or(target.log_start);
    let only_tiered = kafka_start..target.log_start;
    let is_only_tiered = |entry: &Entry| entry.key.start.max(only_tiered.start) < entry.key.end.min(only_tiered.end);
    let tiered = || target.view.kafkas().filter(|_| !target.view.is_deleted_by_kafka());
    // Readers can take the plugin's copies only once those cover all of the cleaned offsets.
    if tiered().any(is_only_tiered) && tiered().all(|entry| entry.key.end < target.cleaned_until) {
        bail!(
            Conflict,
            "a new log version of {} would hide the records before offset {}, which Kafka has tiered and still serves. \
             Run `tier` again once Kafka has tiered the records before offset {}, or tier into another archive",
            found.id,
            target.log_start,
            target.cleaned_until
        );
    }
    if let Some(last) = target.shown.spans.last() {
        // An unclean election has replaced what the archive has beyond the start of a later epoch.
        let later = found.history.entries().iter().find(|own| own.epoch > last.entry.key.last_epoch);
        let archived_end = later.map_or(last.offsets.end, |later| later.start.min(last.offsets.end));
        let end = survey::end_of_first(found, dir.planned)?;
        if end < archived_end {
            let message = format!(
                "a new log version of {} would end before offset {end}, and so hide the archived records up to offset \
                 {}. Add --include-active, or tier a replica that is in sync. Tier an old copy into another archive",
                found.id,
                archived_end - 1
            );
            return Err(Error::new(Kind::Conflict, message).with_source(WriteRefusal::EndsBeforeArchive));
        }
    }
    // A run that is repeated on the same files takes the same version, and so goes on where the last one stopped.
    let source = survey::digest(found, target.log_start, target.cleaned_until)?;
    let current = target.shown.version;
    let is_repeated = current != LogVersion::FIRST && current.source == source;
    Ok(if is_repeated { current } else { LogVersion { number: current.number.saturating_add(1), source } })
}
