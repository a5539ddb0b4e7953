//! Prevents readers from mixing two kinds of copies of a compacted log: the plugin's copies, and the other copies,
//! which `coldlog tier` or the Tiering API made.
//!
//! In offsets that the log cleaner has compacted, one kind of copy may contain a record whose delete marker the other
//! kind lacks. Readers therefore take those offsets from one kind only. They use the plugin's copies if no other copy
//! has any of those offsets, or if only the plugin's copies reach the end of those offsets. Otherwise they use the
//! other copies.

use coldlog_format::{kafka::Offset, segment::Origin};

use super::{IndexView, Span, Visibility};

/// The choice of copies for the offsets that the log cleaner has compacted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CleanedLog {
    /// The offset below which readers take only the plugin's copies, or 0 if there is no such offset.
    pub plugin_only_until: Offset,
    /// True if that choice hides copies of other origins.
    pub hides_older_copies: bool,
}

impl CleanedLog {
    /// Chooses the kind of copy, and removes the offsets that must not be read from `candidates`, which stay sorted by
    /// start. `deleted_until` is the offset below which Kafka has deleted the plugin's copies.
    pub(super) fn choose(
        candidates: &mut Vec<Span>,
        view: &IndexView,
        deleted_until: Option<Offset>,
        visibility: Visibility,
    ) -> Self {
        let is_from_plugin = |span: &Span| span.entry.origin == Origin::Plugin;
        // Offsets that Kafka has deleted still count as covered by the plugin's copies, so that Kafka's retention
        // cannot undo the choice.
        let plugin_end = candidates.iter().filter(|span| is_from_plugin(span)).map(|span| span.offsets.end).max();
        let Some(plugin_end) = plugin_end.max(deleted_until) else { return Self::default() };
        let cleaned_by_kafka = view.facts().kafka_cleaned_until(plugin_end);
        let cleaned_until = cleaned_by_kafka.unwrap_or(Offset::ZERO).max(view.version().cleaned_until);
        let cleaned = &candidates[..candidates.partition_point(|span| span.offsets.start < cleaned_until)];
        if cleaned_by_kafka.is_none() && !cleaned.iter().any(is_from_plugin) {
            return Self::default();
        }

        let others = || cleaned.iter().filter(|span| !is_from_plugin(span)).map(|span| &span.offsets);
        let first = cleaned.first().map_or(Offset::ZERO, |span| span.offsets.start);
        let others_end = others().fold(first, |end, next| if next.start <= end { end.max(next.end) } else { end });
        let has_others = others().next().is_some();
        let reads_plugin_copies = !has_others || others_end < cleaned_until && plugin_end >= cleaned_until;
        let asks_for_others = visibility.log_version == Some(view.version().version.number);
        if reads_plugin_copies && has_others && asks_for_others {
            candidates.retain(|span| !is_from_plugin(span));
            return Self::default();
        }
        for span in candidates.iter_mut().filter(|span| is_from_plugin(span) != reads_plugin_copies) {
            span.offsets.start = span.offsets.start.max(cleaned_until);
        }
        candidates.retain(|span| !span.offsets.is_empty());
        candidates.sort_by_key(|span| span.offsets.start);
        match reads_plugin_copies {
            true => Self { plugin_only_until: cleaned_until, hides_older_copies: has_others },
            false => Self::default(),
        }
    }
}
