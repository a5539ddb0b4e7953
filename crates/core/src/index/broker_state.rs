//! Records a broker's log start and leader epoch history in the index, if readers of the archive would otherwise see a
//! different log than the broker has.
//!
//! This state can come from the log directories, the plugin's reports, uploads, a leader's calls or `coldlog tier`, and
//! always passes through this module. A cluster that has only clean elections records no epochs, because its segments
//! agree with every later epoch history.

use std::{ops::Range, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, batch::Header, epochs::Epochs},
    segment::{DeleteReason, Entry, LogStart, LogVersion, Origin, PartitionFact},
};

use super::{IndexView, Partition, facts::log_start_under};

/// The state of a partition on one replica.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BrokerState {
    /// The replica's leader epoch history.
    pub history: Epochs,
    /// Kafka's log start, if it is known for certain.
    pub log_start: Option<Offset>,
    /// True if the log cleaner has certainly removed nothing, which means that the history lacks no epoch.
    pub is_uncleaned: bool,
}

impl BrokerState {
    /// Builds the state from the broker's epoch file and its entry in `log-start-offset-checkpoint`.
    ///
    /// The checkpoint entry is keyed by topic name, so it can belong to a deleted topic of the same name. The epoch
    /// file always belongs to the current topic, and Kafka truncates it at the log start. The lower of the entry and
    /// the epoch file's first offset is therefore safe to use.
    pub fn from_checkpoints(history: Epochs, checkpointed_start: Option<Offset>) -> Self {
        let log_start = checkpointed_start.map(|start| history.first().map_or(start, |first| first.start.min(start)));
        Self { log_start, ..Self::from_history(history) }
    }

    /// Builds the state of a replica of which only the epoch history is known.
    pub fn from_history(history: Epochs) -> Self {
        Self { history, ..Self::default() }
    }

    /// Returns the log start that an epoch history proves, given the header of a batch from the same log.
    ///
    /// A history that begins above offset 0 proves nothing by itself, because the older records may have no epochs. But
    /// if a batch of the first epoch lies before that epoch's start, Kafka must have truncated the history at the log
    /// start.
    pub fn log_start_after(history: &Epochs, batch: &Header) -> Option<Offset> {
        let first = history.first()?;
        (batch.leader_epoch == first.epoch && batch.base_offset < first.start).then_some(first.start)
    }

    /// Returns the facts that the view lacks, in the order in which to write them.
    ///
    /// `adding` is the origin of the segment that is about to be uploaded, if there is one.
    pub fn missing_facts(&self, view: &IndexView, adding: Option<Origin>) -> Vec<PartitionFact> {
        if view.is_deleted() || view.since_ms().is_none() && adding.is_none() {
            return Vec::new();
        }
        let mut facts = self.missing_epochs(view);
        let start = self.missing_log_start(view).filter(|_| adding == Some(Origin::Plugin) || is_tiered_by_kafka(view));
        facts.extend(start.map(PartitionFact::KafkaStart));
        facts
    }

    fn missing_log_start(&self, view: &IndexView) -> Option<LogStart> {
        let offset = self.log_start.filter(|offset| (Offset(1)..Offset::MAX).contains(offset))?;
        // No record below the log start has a later epoch than this one, and every replica derives the same one.
        let epoch = self
            .history
            .epoch_at(offset)
            .or(self.history.first().map(|first| first.epoch))
            .unwrap_or(LeaderEpoch::ZERO);
        let start = LogStart { offset, epoch };
        (!view.facts().kafka_starts().iter().any(|recorded| recorded.includes(&start))).then_some(start)
    }

    /// Returns the epoch facts to write if this history is the newest and changes which records readers see.
    fn missing_epochs(&self, view: &IndexView) -> Vec<PartitionFact> {
        let recorded = view.facts().history();
        let Some(last) =
            self.history.last().filter(|last| recorded.last().is_none_or(|newest| newest.epoch < last.epoch))
        else {
            return Vec::new();
        };
        let mut history = self.history.clone();
        history.extend_back(recorded);

        let is_changed = |last_epoch, offsets: Range<Offset>| {
            valid_until(&history, last_epoch, offsets.clone()) != valid_until(recorded, last_epoch, offsets)
        };
        let first_changed_segment = || {
            // Kafka does not tier compacted topics, but a topic can become one after its tiering is switched off.
            let tiered_until = view.plugin_segments().map(|entry| entry.key.end).max();
            let is_uncleaned = |entry: &Entry| self.is_uncleaned || Some(entry.key.end) <= tiered_until;
            view.live()
                .filter(|entry| is_uncleaned(entry) || can_detect_election(&history, view, entry))
                .find(|entry| is_changed(entry.key.last_epoch, entry.key.offsets()))
                .map(|entry| entry.key.start)
        };
        // Every upload gets here, so the segments are examined only if the extent of some epoch has changed.
        let may_change_segments =
            view.epoch_extents().iter().any(|extent| is_changed(extent.last_epoch, extent.offsets.clone()));
        let segment = may_change_segments.then(first_changed_segment).flatten();
        let starts = [view.facts().trims(), view.facts().kafka_starts()].into_iter().flatten().filter_map(|start| {
            let [new, old] = [&history, recorded].map(|history| log_start_under(&[*start], history));
            new.min(old).filter(|_| new != old)
        });
        let Some(from) = starts.chain(segment).min() else { return Vec::new() };
        if view.live().any(|entry| entry.key.last_epoch > last.epoch) {
            return Vec::new();
        }

        let entries = history.entries();
        let first = entries.partition_point(|entry| entry.start <= from).saturating_sub(1);
        let fact = |position: usize| PartitionFact::Epoch {
            epoch: entries[position].epoch,
            start: entries[position].start,
            previous: position.checked_sub(1).map(|before| entries[before].epoch),
        };
        (first..entries.len()).map(fact).collect()
    }
}

/// Returns false if the partition has only ever had copies from `coldlog tier` or the Tiering API. Kafka's log start
/// does not apply to those copies.
fn is_tiered_by_kafka(view: &IndexView) -> bool {
    let facts = view.facts();
    let has_other_copies = !view.copies().is_empty() || !facts.trims().is_empty() || view.version().start.is_some();
    let had_plugin_copies = !facts.kafka_starts().is_empty()
        || facts.kafka_cleaned_until(Offset::MAX).is_some()
        || view.tombstones().iter().any(|tombstone| tombstone.reason == DeleteReason::Kafka);
    !has_other_copies || had_plugin_copies || view.plugin_segments().next().is_some()
}

/// Returns true if a difference between the history and the segment proves an unclean election.
///
/// A replica that copied a cleaned log lacks the epochs whose records were all removed, and starts other epochs late.
/// Its history can therefore differ without any election. For a copy from `coldlog tier`, the only proof is that the
/// copy is uncleaned and that the history has a later epoch at the copy's last offset.
fn can_detect_election(history: &Epochs, view: &IndexView, entry: &Entry) -> bool {
    let key = entry.key;
    let current = view.version();
    let is_uncleaned = LogVersion::of(&key) == current.version && key.end > current.cleaned_until;
    entry.origin != Origin::Tier || is_uncleaned && history.epoch_at(key.end - 1) > Some(key.last_epoch)
}

/// Returns the offset, within `offsets`, from which the history no longer agrees with a segment that has this last
/// epoch.
///
/// Records that the history does not reach count as valid.
fn valid_until(history: &Epochs, last_epoch: LeaderEpoch, Range { start, end }: Range<Offset>) -> Offset {
    match (history.range_of(last_epoch), history.first().zip(history.last())) {
        (Some(range), _) => range.end.clamp(start, end),
        (None, Some((first, _))) if last_epoch < first.epoch => first.start.clamp(start, end),
        (None, Some((_, last))) if last_epoch < last.epoch => start,
        (None, _) => end,
    }
}

impl Partition {
    /// Writes the facts about the replica that the cached view lacks. The caller must have been admitted as a writer.
    pub async fn record_broker_state(self: &Arc<Self>, state: &BrokerState, adding: Option<Origin>) -> Result<()> {
        let facts = state.missing_facts(&*self.view().await?, adding);
        for fact in &facts {
            self.record_fact(*fact).await?;
        }
        if facts.iter().any(|fact| matches!(fact, PartitionFact::Epoch { .. })) {
            tracing::warn!(
                partition = %self.id,
                "an unclean leader election replaced archived records, and readers now follow the new log; \
                 `coldlog ls` names the replaced records"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::{kafka::fixtures::epochs, segment::IndexName};

    use super::*;

    fn archived(origin: Origin) -> IndexView {
        let entries = [0..100, 100..200].map(|offsets| Entry { origin, ..Entry::example(offsets, 1, 1) });
        IndexView::from_names(entries.map(IndexName::Live).into_iter().chain([IndexName::Since(0)]))
    }

    #[test]
    fn only_an_unclean_election_is_recorded_and_only_once() {
        let mut view = archived(Origin::Plugin);
        let elected_at = |offset| BrokerState::from_history(epochs(&[(1, 0), (2, offset)]));
        assert_eq!(elected_at(200).missing_facts(&view, None), []);
        view.add(elected_at(150).missing_facts(&view, None).into_iter().map(IndexName::Fact));
        assert_eq!(*view.facts().history(), elected_at(150).history);
        assert_eq!(elected_at(150).missing_facts(&view, None), []);
    }

    #[test]
    fn a_missing_epoch_proves_an_election_only_where_kafka_tiered_the_offsets() {
        let view = |tiered_until| {
            let entries = [
                Entry { origin: Origin::Plugin, ..Entry::example(0..tiered_until, 0, 0) },
                Entry { origin: Origin::Tier, ..Entry::example(100..200, 1, 1) },
            ];
            IndexView::from_names(entries.map(IndexName::Live).into_iter().chain([IndexName::Since(0)]))
        };
        let state = BrokerState::from_history(epochs(&[(0, 0), (2, 200)]));
        assert_eq!(state.missing_facts(&view(100), None), []);
        assert_ne!(state.missing_facts(&view(200), None), []);
    }

    #[test]
    fn a_checkpoint_entry_of_an_earlier_topic_is_ignored() {
        let view = archived(Origin::Plugin);
        assert_eq!(BrokerState::from_checkpoints(epochs(&[(1, 0)]), Some(Offset(5000))).missing_facts(&view, None), []);
        let moved = BrokerState::from_checkpoints(epochs(&[(1, 55)]), Some(Offset(55)));
        assert_eq!(
            moved.missing_facts(&view, None),
            [PartitionFact::KafkaStart(LogStart { offset: Offset(55), epoch: LeaderEpoch(1) })]
        );
        assert_eq!(moved.missing_facts(&archived(Origin::Tier), None), []);
    }
}
