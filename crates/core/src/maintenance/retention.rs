//! Applies a policy's retention limits, which decide how much of a partition stays in the archive and on the broker.

use std::sync::Arc;

use coldlog_common::{error::Result, runtime};
use coldlog_format::{
    kafka::{LeaderEpoch, Offset, epochs::Epochs},
    segment::{Entry, LogStart, Origin},
};

use super::delete_range::advance_log_start;
use crate::{
    index::{Archive, IndexView, Partition, PartitionFacts, Span},
    policy::RetentionLimits,
    read::Reader,
};

/// Advances the partition's log start past the segments that exceed the policy's retention, and deletes them.
pub(super) async fn enforce(
    archive: &Archive,
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    view: Arc<IndexView>,
) -> Result<()> {
    let retention = archive.setup.policy(&partition.id.topic).retention;
    enforce_limits(archive, reader, partition, view, retention, |entry| entry.origin == Origin::Plugin).await
}

/// Applies retention limits, up to the first segment that `is_exempt` from them.
pub(crate) async fn enforce_limits(
    archive: &Archive,
    reader: &Arc<Reader>,
    partition: &Arc<Partition>,
    view: Arc<IndexView>,
    retention: RetentionLimits,
    is_exempt: fn(&Entry) -> bool,
) -> Result<()> {
    if view.is_deleted() || !retention.is_set() || view.copies().iter().all(is_exempt) || view.has_lost_entries() {
        return Ok(());
    }
    // The log start applies to every reader, so it must stay below segments whose retention is someone else's.
    let exempt_start = view.live().find(|entry| is_exempt(entry)).map_or(Offset::MAX, |entry| entry.key.start);
    let lineage = reader.lineage(partition, view.clone(), &Epochs::default()).await?;
    // Retention also applies to the copies that are hidden because the plugin's copies replace them. Kafka may delete
    // the plugin's copies long before the hidden ones expire.
    let replaced = view.live().filter(|entry| lineage.is_replaced(entry));
    let mut spans: Vec<Span> = replaced.map(|entry| Span { offsets: entry.key.offsets(), entry: *entry }).collect();
    spans.extend_from_slice(&lineage.spans);
    let offset = first_retained_offset(&spans, view.facts(), retention, runtime::now_ms()).min(exempt_start);
    // The log start is limited to the epoch of the last expired record. Records of later epochs are newer than those
    // that expired, whatever their offsets.
    let epoch = lineage.history.epoch_at(offset - 1).unwrap_or(LeaderEpoch::ZERO);
    advance_log_start(archive, partition, LogStart { offset, epoch }).await
}

/// Returns the first offset that the limits retain, or 0 if nothing expires.
///
/// As in Kafka, whole segments expire from the oldest onwards. A segment expires by size only if the remaining segments
/// still reach the limit.
pub(super) fn first_retained_offset(
    spans: &[Span],
    facts: &PartitionFacts,
    limits: RetentionLimits,
    now_ms: i64,
) -> Offset {
    let mut remaining: u64 = spans.iter().map(|span| span.entry.size).sum();
    let is_expired = |Span { entry, .. }: &&Span| {
        let newest = if entry.max_timestamp < 0 { entry.stored_at_ms } else { entry.max_timestamp };
        let newest = newest.max(facts.corrected_time(&entry.key).unwrap_or(0));
        remaining -= entry.size;
        limits.age.is_some_and(|age| now_ms.saturating_sub(newest) > age.as_millis() as i64)
            || limits.bytes.is_some_and(|bytes| remaining >= bytes)
    };
    spans.iter().take_while(is_expired).last().map_or(Offset::ZERO, |span| span.offsets.end)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Returns the first retained offset at time 100, for segments of 100 offsets and 1000 bytes each.
    fn retained_from(timestamps: &[i64], age_ms: Option<u64>, bytes: Option<u64>) -> i64 {
        let span = |(position, &max_timestamp): (i64, &i64)| {
            let example = Entry::example(position * 100..position * 100 + 100, 0, 0);
            Span { entry: Entry { max_timestamp, stored_at_ms: 90, ..example }, offsets: example.key.offsets() }
        };
        let spans: Vec<Span> = (0..).zip(timestamps).map(span).collect();
        first_retained_offset(
            &spans,
            &PartitionFacts::default(),
            RetentionLimits { age: age_ms.map(Duration::from_millis), bytes },
            100,
        )
        .0
    }

    #[test]
    fn age_stops_at_the_first_segment_that_is_young() {
        assert_eq!(retained_from(&[10, 49, 50, 10], Some(50), None), 200);
        assert_eq!(retained_from(&[10, 20], Some(50), None), 200);
        assert_eq!(retained_from(&[10, 20], None, None), 0);
    }

    #[test]
    fn records_with_no_timestamp_are_as_old_as_their_upload() {
        assert_eq!((retained_from(&[-1], Some(50), None), retained_from(&[-1], Some(5), None)), (0, 100));
    }

    #[test]
    fn size_never_leaves_less_than_the_limit() {
        assert_eq!([1, 1000, 1001, 9000].map(|bytes| retained_from(&[99; 3], None, Some(bytes))), [200, 200, 100, 0]);
    }
}
