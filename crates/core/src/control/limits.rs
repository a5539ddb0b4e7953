//! Works out which rate limits apply to a transfer, from the configuration, the overrides and the running flushes.

use std::collections::BTreeMap;

use coldlog_format::kafka::{Offset, PartitionId, Topic};

use super::Control;
use crate::{policy::TransferRates, rate_limit::RateLimits};

impl Control {
    /// Returns the rate limits of the whole process, with any overrides for this server applied.
    pub fn process_rates(&self) -> TransferRates {
        let rates = self.settings().rates;
        self.server_name.as_ref().map_or(rates, |name| self.cached_state().sidecar_overrides.apply(name, rates))
    }

    /// Returns the limits on a topic's transfers. `direction` selects the upload or the download rate.
    pub fn topic_limits(&self, topic: &Topic, direction: fn(TransferRates) -> u64) -> RateLimits {
        let policy = self.archive.setup.policy(topic);
        RateLimits {
            sidecar: direction(self.process_rates()),
            topic: direction(policy.rates),
            partition: direction(policy.partition_rates),
        }
    }

    /// Returns the limits on uploading the segment that starts at `start_offset`. A segment in a flush has none.
    pub fn upload_limits(&self, partition: &PartitionId, start_offset: Offset) -> RateLimits {
        if self.flush_end_offsets.lock().get(partition).is_some_and(|end| start_offset < *end) {
            return RateLimits::NONE;
        }
        self.topic_limits(&partition.topic, |rates| rates.upload)
    }

    /// Returns the limits on a topic's downloads.
    ///
    /// The limits exist so that a server does not take its broker's bandwidth. They therefore apply only to a sidecar
    /// or a replay endpoint, and not to commands such as `restore`.
    pub fn download_limits(&self, topic: &Topic) -> RateLimits {
        if self.server_name.is_some() { self.topic_limits(topic, |rates| rates.download) } else { RateLimits::NONE }
    }

    /// Lifts the upload limits from the segments that start below these offsets, and restores them for all others.
    pub(crate) fn set_flush_end_offsets(&self, end_offsets: BTreeMap<PartitionId, Offset>) {
        *self.flush_end_offsets.lock() = end_offsets;
    }
}
