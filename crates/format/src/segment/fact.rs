//! Formats and parses the names of facts, which record information that the segments do not contain.
//!
//! A fact is an empty object whose name holds all its data. A fact is never modified, so any process may write one at
//! any time, and every process derives the same state from the same names. A release ignores the facts that it does not
//! know.

use std::{fmt, ops::Range};

use twox_hash::XxHash3_128;

use super::{SegmentKey, entry::number};
use crate::kafka::{ClusterId, LeaderEpoch, Offset, Uuid};

/// A fact about one partition. It is stored in the partition's index directory, and also beside its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartitionFact {
    /// A trim or retention moved the log start. The move also writes an `IndexName::Start` with the same offset, which
    /// by itself would apply to every leader epoch. This fact limits it to the epochs up to the given one.
    Trim(LogStart),
    /// Kafka's own log start. It hides the records that the plugin stored, and erases nothing.
    KafkaStart(LogStart),
    /// One entry of the leader epoch history.
    Epoch {
        /// The leader epoch.
        epoch: LeaderEpoch,
        /// The offset of the epoch's first record.
        start: Offset,
        /// The epoch of the previous entry, if there is one.
        previous: Option<LeaderEpoch>,
    },
    /// The log cleaner removed the records just below this offset from a segment that the plugin stored. This happens
    /// if the topic was once compacted.
    KafkaCleaned(Offset),
    /// A segment has records whose timestamps are not reflected in its index entry or its seek points. This fact gives
    /// the true newest timestamp.
    RecordTimes {
        /// The segment's base offset.
        start: Offset,
        /// The offset after the segment's last offset.
        end: Offset,
        /// The newest record timestamp in the segment.
        max_timestamp: i64,
    },
    /// The partition was restored, and its `attachment` object names the segments of the earlier topic that it serves.
    Attached,
    /// A log version is available to read.
    Version {
        /// The version's identity.
        version: LogVersion,
        /// The offset at which the version's records begin.
        start: Offset,
        /// The records below this offset come from one replica's compacted log.
        cleaned_until: Offset,
        /// Whether the version is still being uploaded. Readers prefer a complete version that has segments.
        is_partial: bool,
    },
}

/// A log start that applies only to the records of leader epochs up to `epoch`. The limit exists because a later leader
/// may write new records at offsets below the log start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogStart {
    /// The first offset that is kept.
    pub offset: Offset,
    /// The highest leader epoch to which the log start applies.
    pub epoch: LeaderEpoch,
}

impl LogStart {
    /// The log start of a deleted partition.
    pub const DELETED: Self = Self { offset: Offset::MAX, epoch: LeaderEpoch::MAX };

    /// Returns true if this log start covers every record that `other` covers.
    pub fn includes(&self, other: &Self) -> bool {
        self.offset >= other.offset && self.epoch >= other.epoch
    }

    /// Returns true if this log start covers every record of the segment.
    pub fn covers(&self, key: &SegmentKey) -> bool {
        self.includes(&Self { offset: key.end, epoch: key.last_epoch })
    }
}

/// A set of segment copies from `coldlog tier` that are read together. If compaction has changed a log so that its
/// segments no longer continue the archived ones, `coldlog tier` uploads them as a new version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogVersion {
    /// The version's number, counted from 0.
    pub number: u32,
    /// A digest of the batch headers in the uploaded log. It tells two replicas' uploads apart if both chose the same
    /// version number.
    pub source: u32,
}

impl LogVersion {
    /// The version of every segment whose id does not encode a version.
    pub const FIRST: Self = Self { number: 0, source: 0 };

    /// Returns the key of a segment in any version except [`Self::FIRST`]. The segment id consists of the version and a
    /// checksum. The checksum distinguishes such an id from a random one.
    pub fn key(self, offsets: Range<Offset>, last_epoch: LeaderEpoch) -> SegmentKey {
        let version = u64::from(self.number) << 32 | u64::from(self.source);
        let fields = [version as i64, offsets.start.0, offsets.end.0, last_epoch.0.into()].map(i64::to_be_bytes);
        let checksum = XxHash3_128::oneshot(fields.as_flattened()) as u64;
        let id = Uuid((u128::from(version) << 64 | u128::from(checksum)).to_be_bytes());
        SegmentKey { start: offsets.start, end: offsets.end, last_epoch, id }
    }

    /// Returns the version that a segment belongs to.
    pub fn of(key: &SegmentKey) -> Self {
        let id = u128::from_be_bytes(key.id.0);
        let named = Self { number: (id >> 96) as u32, source: (id >> 64) as u32 };
        if named.key(key.offsets(), key.last_epoch) == *key { named } else { Self::FIRST }
    }
}

impl PartitionFact {
    /// Parses a name. This accepts more spellings than `Display` produces, so the caller must check that the result
    /// displays as `name`.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let log_start = |offset, epoch| Some(LogStart { offset: number(offset)?, epoch: number(epoch)? });
        Some(match name.split('-').collect::<Vec<_>>()[..] {
            ["start", offset, epoch] => Self::Trim(log_start(offset, epoch)?),
            ["kafka", "start", offset, epoch] => Self::KafkaStart(log_start(offset, epoch)?),
            ["epoch", epoch, start] => Self::Epoch { epoch: number(epoch)?, start: number(start)?, previous: None },
            ["epoch", epoch, start, previous] => {
                let epoch = number(epoch)?;
                let previous = number(previous).filter(|previous| *previous < epoch)?;
                Self::Epoch {
                    epoch,
                    start: number(start).filter(|start| *start > Offset::ZERO)?,
                    previous: Some(previous),
                }
            }
            ["attached", "history"] => Self::Attached,
            ["kafka", "cleaned", offset] => Self::KafkaCleaned(number(offset)?),
            ["times", start, end, max_timestamp] => {
                Self::RecordTimes { start: number(start)?, end: number(end)?, max_timestamp: number(max_timestamp)? }
            }
            ["version", version, source, start, cleaned_until, ref partial @ ..] => {
                let version = LogVersion { number: number(version)?, source: u32::from_str_radix(source, 16).ok()? };
                let is_partial = !partial.is_empty();
                Self::Version { version, start: number(start)?, cleaned_until: number(cleaned_until)?, is_partial }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for PartitionFact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Trim(LogStart { offset, epoch }) => write!(f, "start-{offset:020}-{epoch:010}"),
            Self::KafkaStart(LogStart { offset, epoch }) => write!(f, "kafka-start-{offset:020}-{epoch:010}"),
            Self::Epoch { epoch, start, previous: None } => write!(f, "epoch-{epoch:010}-{start:020}"),
            Self::Epoch { epoch, start, previous: Some(previous) } => {
                write!(f, "epoch-{epoch:010}-{start:020}-{previous:010}")
            }
            Self::Attached => f.write_str("attached-history"),
            Self::KafkaCleaned(offset) => write!(f, "kafka-cleaned-{offset:020}"),
            Self::RecordTimes { start, end, max_timestamp } => {
                write!(f, "times-{start:020}-{end:020}-{max_timestamp:020}")
            }
            Self::Version { version: LogVersion { number, source }, start, cleaned_until, is_partial } => {
                let partial = if *is_partial { "-partial" } else { "" };
                write!(f, "version-{number:010}-{source:08x}-{start:020}-{cleaned_until:020}{partial}")
            }
        }
    }
}

/// A fact about the whole archive. It is stored under `control/facts/`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ArchiveFact {
    /// A Kafka cluster claimed ownership of the archive. The claim with the highest number is in force. If several
    /// claims have that number, the earliest wins.
    Owner {
        /// The claim's number.
        number: u32,
        /// The time of the claim, in milliseconds since the Unix epoch.
        at_ms: i64,
        /// The cluster that made the claim.
        cluster: ClusterId,
    },
    /// An operator allowed another cluster to claim the archive.
    Takeover {
        /// The number of the claim that is allowed.
        number: u32,
        /// The time of the permission, in milliseconds since the Unix epoch.
        at_ms: i64,
    },
    /// A process wrote to the archive with topic rules that protect data. A later process that writes with no rules is
    /// therefore treated as misconfigured.
    PolicyRequired,
    /// The key with this name and fingerprint was used to encrypt segments.
    Key {
        /// The digest of the key's name.
        name_digest: u64,
        /// The fingerprint of the key's bytes.
        fingerprint: String,
    },
}

impl ArchiveFact {
    /// Returns the digest that a fact stores for a key's name, since the name may be too long for an object name.
    pub fn key_name_digest(name: &str) -> u64 {
        XxHash3_128::oneshot(name.as_bytes()) as u64
    }

    /// Parses a name, or returns `None` if this release does not know it.
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name.split('-').collect::<Vec<_>>()[..] {
            ["owner", claim, at_ms, cluster] => {
                Self::Owner { number: number(claim)?, at_ms: number(at_ms)?, cluster: ClusterId::from_hex(cluster)? }
            }
            ["takeover", claim, at_ms] => Self::Takeover { number: number(claim)?, at_ms: number(at_ms)? },
            ["policy", "required"] => Self::PolicyRequired,
            ["key", name, fingerprint] => {
                Self::Key { name_digest: u64::from_str_radix(name, 16).ok()?, fingerprint: fingerprint.into() }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for ArchiveFact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Owner { number, at_ms, cluster } => write!(f, "owner-{number:010}-{at_ms:013}-{}", cluster.hex()),
            Self::Takeover { number, at_ms } => write!(f, "takeover-{number:010}-{at_ms:013}"),
            Self::PolicyRequired => f.write_str("policy-required"),
            Self::Key { name_digest, fingerprint } => write!(f, "key-{name_digest:016x}-{fingerprint}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::segment::{Entry, IndexName};

    #[test]
    fn the_spelling_of_each_partition_fact_is_fixed() {
        let start = LogStart { offset: Offset(200), epoch: LeaderEpoch(3) };
        let version = LogVersion { number: 1, source: 0xab };
        for (fact, name) in [
            (PartitionFact::Trim(start), "start-00000000000000000200-0000000003"),
            (PartitionFact::KafkaStart(start), "kafka-start-00000000000000000200-0000000003"),
            (
                PartitionFact::Epoch { epoch: LeaderEpoch(3), start: Offset(7), previous: None },
                "epoch-0000000003-00000000000000000007",
            ),
            (
                PartitionFact::Epoch { epoch: LeaderEpoch(3), start: Offset(7), previous: Some(LeaderEpoch(1)) },
                "epoch-0000000003-00000000000000000007-0000000001",
            ),
            (
                PartitionFact::Version { version, start: Offset(7), cleaned_until: Offset(9), is_partial: false },
                "version-0000000001-000000ab-00000000000000000007-00000000000000000009",
            ),
            (
                PartitionFact::Version { version, start: Offset(7), cleaned_until: Offset(9), is_partial: true },
                "version-0000000001-000000ab-00000000000000000007-00000000000000000009-partial",
            ),
            (PartitionFact::KafkaCleaned(Offset(7)), "kafka-cleaned-00000000000000000007"),
            (
                PartitionFact::RecordTimes { start: Offset(7), end: Offset(9), max_timestamp: 5 },
                "times-00000000000000000007-00000000000000000009-00000000000000000005",
            ),
        ] {
            assert_eq!(fact.to_string(), name);
            assert_eq!(IndexName::parse(name), Some(IndexName::Fact(fact)));
        }
    }

    #[test]
    fn the_spelling_of_each_archive_fact_is_fixed() {
        let cluster = ClusterId::new("a-b").unwrap();
        let name_digest = 0xcd;
        for (fact, name) in [
            (ArchiveFact::Owner { number: 1, at_ms: 5, cluster }, "owner-0000000001-0000000000005-612d62"),
            (ArchiveFact::Takeover { number: 2, at_ms: 5 }, "takeover-0000000002-0000000000005"),
            (ArchiveFact::PolicyRequired, "policy-required"),
            (ArchiveFact::Key { name_digest, fingerprint: "ef".into() }, "key-00000000000000cd-ef"),
        ] {
            assert_eq!(fact.to_string(), name);
            assert_eq!(ArchiveFact::parse(name), Some(fact));
        }
    }

    #[test]
    fn a_segment_id_names_its_log_version() {
        let version = LogVersion { number: 2, source: 7 };
        assert_eq!(LogVersion::of(&version.key(Offset(10)..Offset(20), LeaderEpoch(4))), version);
        assert_eq!(LogVersion::of(&Entry::example(10..20, 4, 4).key), LogVersion::FIRST);
    }
}
