//! Kafka's settings for tiering each topic, as the plugin reports them.

use std::collections::BTreeMap;

use coldlog_format::kafka::Topic;

/// The settings that decide whether and when Kafka uploads a topic's segments.
#[derive(Clone, Copy)]
pub struct TopicTiering {
    /// True if Kafka uploads the topic's new segments.
    pub is_tiered: bool,
    /// The effective `remote.copy.lag.ms`.
    pub copy_lag_ms: i64,
    /// The effective `remote.copy.lag.bytes`.
    pub copy_lag_bytes: i64,
}

/// The plugin's latest report of the settings.
#[derive(Default)]
pub(super) struct TieringReport {
    pub at_ms: i64,
    pub topics: BTreeMap<Topic, TopicTiering>,
}

impl TopicTiering {
    /// Returns true if Kafka does not upload a closed segment yet, given its age and the size of the segments after it.
    /// A limit of 0 turns the delay off, and a negative one is never reached. Kafka does not wait for a timestamp
    /// in the future.
    pub(super) fn holds_back(&self, age_ms: i64, newer_bytes: u64) -> bool {
        let is_reached = |limit: i64, value: i64| limit == 0 || (1..=value).contains(&limit);
        let is_old_enough = is_reached(self.copy_lag_ms, if age_ms < 0 { i64::MAX } else { age_ms });
        self.is_tiered && !is_old_enough && !is_reached(self.copy_lag_bytes, newer_bytes as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_is_held_back_until_either_limit_is_reached() {
        for (copy_lag_ms, copy_lag_bytes, expected) in [
            (0, -1, false),
            (11, 0, false),
            (11, -1, true),
            (10, -1, false),
            (11, 20, false),
            (-1, 21, true),
            (-1, -1, true),
        ] {
            let tiering = TopicTiering { is_tiered: true, copy_lag_ms, copy_lag_bytes };
            assert_eq!(tiering.holds_back(10, 20), expected, "{copy_lag_ms} {copy_lag_bytes}");
        }
    }
}
