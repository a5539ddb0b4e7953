//! The segment ids by which a backup's copies and attached segments are recognized.

use std::ops::Range;

use twox_hash::XxHash3_128;

use super::{LogVersion, SegmentKey};
use crate::kafka::{LeaderEpoch, Offset, Uuid};

/// The first half of the id of a backup's segment in the first log version.
const BACKUP: [u8; 8] = *b"coldlogb";
/// The first half of the id of an attached segment. The Kafka plugin knows this value too.
const ATTACHED: [u8; 8] = *b"coldloga";
/// The high 20 bits of the source of a log version that a backup began.
const BACKUP_SOURCE: u32 = 0xbacc0;
const RANDOM_SOURCE_BITS: u32 = 12;

fn id(kind: [u8; 8], identity: &[u8]) -> Uuid {
    let digest = XxHash3_128::oneshot(identity) as u64;
    Uuid((u128::from(u64::from_be_bytes(kind)) << 64 | u128::from(digest)).to_be_bytes())
}

impl LogVersion {
    /// Returns a version for a backup to begin. The random number tells two processes' versions apart.
    pub fn for_backup(number: u32, random: u64) -> Self {
        Self { number, source: BACKUP_SOURCE << RANDOM_SOURCE_BITS | random as u32 >> (32 - RANDOM_SOURCE_BITS) }
    }

    /// Returns true if a backup began this version.
    pub fn is_from_backup(self) -> bool {
        self.source >> RANDOM_SOURCE_BITS == BACKUP_SOURCE
    }
}

impl SegmentKey {
    /// Returns the key of a segment that `coldlog backup` stores.
    pub fn for_backup(version: LogVersion, offsets: Range<Offset>, last_epoch: LeaderEpoch) -> Self {
        if version != LogVersion::FIRST {
            return version.key(offsets, last_epoch);
        }
        let fields = [offsets.start.0, offsets.end.0, last_epoch.0.into()].map(i64::to_be_bytes);
        Self { start: offsets.start, end: offsets.end, last_epoch, id: id(BACKUP, fields.as_flattened()) }
    }

    /// Returns true if `coldlog backup` stored the segment.
    pub fn is_from_backup(&self) -> bool {
        self.id.0.starts_with(&BACKUP) || LogVersion::of(self).is_from_backup()
    }

    /// Returns the key that this segment has in a restored topic to which it is attached.
    pub fn attached_to(&self, topic_id: Uuid) -> Self {
        Self { last_epoch: LeaderEpoch::ZERO, id: id(ATTACHED, &[topic_id.0, self.id.0].concat()), ..*self }
    }

    /// Returns true if the key stands for a segment of the topic from which this topic was restored.
    pub fn is_attached(&self) -> bool {
        self.id.0.starts_with(&ATTACHED)
    }
}
