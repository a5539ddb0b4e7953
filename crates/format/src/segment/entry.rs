//! Formats and parses the names of the objects in a partition's index directory, such as `.live` and `.gone`.
//!
//! The objects are empty. Their names hold all the data, so one listing loads a partition's index.

use std::{
    cmp::{Ordering, Reverse},
    fmt,
    ops::Range,
    str::FromStr,
};

use super::{BLOCK_BYTES, PartitionFact};
use crate::kafka::{LeaderEpoch, Offset, Uuid};

/// The id by which index entries refer to a store. The id is kept in the store's marker object, so the entries stay
/// valid if the store's name or URL changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreId(pub u32);

impl StoreId {
    /// The id of the default store, which holds the index.
    pub const DEFAULT: Self = Self(0);
}

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// The way in which a segment was uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The Kafka plugin uploaded it, and Kafka controls its retention.
    Plugin,
    /// A broker uploaded it through the `Tiering` service.
    Api,
    /// `coldlog tier` or `coldlog backup` uploaded it.
    Tier,
}

impl Origin {
    /// Returns the origin's name. Index entries store its first letter.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plugin => "plugin",
            Self::Api => "api",
            Self::Tier => "tier",
        }
    }
}

/// The identity of a segment, which all its copies and its tombstone share. Keys are ordered by start offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentKey {
    /// The segment's base offset.
    pub start: Offset,
    /// The offset after the segment's last offset.
    pub end: Offset,
    /// The leader epoch at the segment's end.
    pub last_epoch: LeaderEpoch,
    /// The segment id, which Kafka assigns or coldlog derives.
    pub id: Uuid,
}

impl SegmentKey {
    /// Returns the segment's range of offsets.
    pub fn offsets(&self) -> Range<Offset> {
        self.start..self.end
    }

    /// Returns the prefix of all the segment's index names. The names of newer segments sort later, so a listing can
    /// skip the segments that are already known.
    pub fn prefix(&self) -> String {
        format!("{}-{:020}-{}", Self::prefix_for_end(self.last_epoch, self.end), self.start, self.id.hex())
    }

    /// Returns the prefix of the index names of all segments with this last epoch and exclusive end.
    pub fn prefix_for_end(last_epoch: LeaderEpoch, end: Offset) -> String {
        format!("{}{:020}", Self::prefix_for_epoch(last_epoch), end - 1)
    }

    /// Returns the prefix of the index names of all segments with this last epoch.
    pub fn prefix_for_epoch(last_epoch: LeaderEpoch) -> String {
        format!("{last_epoch:010}-")
    }
}

/// The index entry of one stored copy of a segment. If a segment has several entries, reads use the greatest by `Ord`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The segment that this is a copy of.
    pub key: SegmentKey,
    /// A counter that starts at 1, and rises when the `.log` is written again.
    pub generation: u32,
    /// A number in the names of the `.log` and `.meta`, which keeps two upload attempts from sharing an object.
    pub attempt: u64,
    /// A counter that starts at 1, and rises when only the `.meta` is written again.
    pub revision: u32,
    /// The store that holds the `.log` and `.meta`.
    pub store: StoreId,
    /// The leader epoch at the segment's start.
    pub first_epoch: LeaderEpoch,
    /// The size of the broker's file in bytes.
    pub size: u64,
    /// The size of the `.log` object in bytes, after compression and encryption.
    pub stored_size: u64,
    /// The newest record timestamp in milliseconds, or -1 if no record has one.
    pub max_timestamp: i64,
    /// The time of the upload, in milliseconds since the Unix epoch.
    pub stored_at_ms: i64,
    /// The way in which the segment was uploaded.
    pub origin: Origin,
    /// Whether the segment contains an abort marker.
    pub has_aborts: bool,
}

impl Ord for Entry {
    /// Compares by segment key and then by generation. Within a generation, the earlier of two upload attempts is the
    /// greater, since that upload may already have been acknowledged. The revision is compared after the attempt, so
    /// rewriting a `.meta` never changes which `.log` is in use.
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |e: &Self| (e.key, e.generation, Reverse(e.stored_at_ms), e.attempt, e.revision);
        let rest = |e: &Self| (e.store, e.first_epoch, e.size, e.stored_size, e.max_timestamp, e.origin, e.has_aborts);
        rank(self).cmp(&rank(other)).then_with(|| rest(self).cmp(&rest(other)))
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The record that a segment is deleted. It overrides every copy of the segment, even one that is written later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tombstone {
    /// The deleted segment.
    pub key: SegmentKey,
    /// The time of the delete, in milliseconds since the Unix epoch.
    pub at_ms: i64,
    /// The reason for the delete.
    pub reason: DeleteReason,
    /// The `keep_deleted` setting in milliseconds at the time of the delete. It is stored here so that a process with
    /// no policy also keeps the data for that long.
    pub keep_ms: i64,
}

/// The reason why a segment was deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeleteReason {
    /// Kafka deleted the segment through the plugin. Kafka does not tell the plugin why.
    Kafka,
    /// The segment fell below the log start.
    Trimmed,
    /// The segment's partition was deleted.
    PartitionDeleted,
}

impl DeleteReason {
    /// Returns the name that a tombstone stores.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::Trimmed => "trimmed",
            Self::PartitionDeleted => "deleted",
        }
    }
}

impl Entry {
    /// The generation of a segment in a bundle. It ranks below every copy that has objects of its own.
    pub const BUNDLED_GENERATION: u32 = 0;

    /// Returns true if the segment is part of a bundle, and so has neither objects nor an index name of its own.
    pub fn is_bundled(&self) -> bool {
        self.generation == Self::BUNDLED_GENERATION
    }

    /// Returns the entry of this copy after a move to `store`. It is deterministic, so a repeated move writes the same
    /// names.
    pub fn moved_to(&self, store: StoreId) -> Self {
        let attempt = twox_hash::XxHash3_128::oneshot(format!("{}>{store}", IndexName::Live(*self)).as_bytes()) as u64;
        Self { generation: self.generation + 1, attempt, revision: 1, store, ..*self }
    }

    /// Returns the number of blocks in the log.
    pub fn blocks(&self) -> u32 {
        self.size.div_ceil(BLOCK_BYTES) as u32
    }
}

/// The parsed name of an object in a partition's index directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexName {
    /// A `.live` name, which records a complete copy of a segment.
    Live(Entry),
    /// A `.gone` name, which records that a segment is deleted.
    Gone(Tombstone),
    /// A `since-` name, which holds the time in milliseconds when the partition was first written to. This name is
    /// written before any data. If a partition has data but no such name, its index was lost.
    Since(i64),
    /// A `start-` name, which holds a log start offset. It applies to the records of every leader epoch, unless a
    /// [`PartitionFact::Trim`] with the same offset limits it to some epochs.
    Start(Offset),
    /// A `leader-` name, which holds a leader epoch. The highest one fences `Tiering` calls from older leaders.
    Leader(LeaderEpoch),
    /// A fact about the partition.
    Fact(PartitionFact),
}

impl IndexName {
    /// The log start of a deleted partition.
    pub const DELETED: Offset = Offset::MAX;

    /// Parses a name. It accepts only the exact spelling that `Display` produces.
    pub fn parse(name: &str) -> Option<Self> {
        let parsed = match name.split_once('-')? {
            ("since", time) => Self::Since(number(time)?),
            ("start", offset) if !offset.contains('-') => Self::Start(number(offset)?),
            ("start" | "kafka" | "epoch" | "times" | "version" | "attached", _) => {
                Self::Fact(PartitionFact::parse(name)?)
            }
            ("leader", epoch) => Self::Leader(number(epoch)?),
            _ => Self::parse_segment(name)?,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    fn parse_segment(name: &str) -> Option<Self> {
        let (stem, suffix) = name.split_once('.')?;
        let mut fields = stem.split('-');
        let mut next = || fields.next();
        let last_epoch = number(next()?)?;
        let end = number::<Offset>(next()?)?.checked_add(1)?;
        let key = SegmentKey { last_epoch, end, start: number(next()?)?, id: Uuid::from_hex(next()?)? };
        if key.start >= key.end {
            return None;
        }
        if suffix == "gone" {
            let at_ms = number(next()?)?;
            let reason = next()?;
            let reasons = [DeleteReason::Kafka, DeleteReason::Trimmed, DeleteReason::PartitionDeleted];
            let reason = reasons.into_iter().find(|known| known.name() == reason)?;
            let keep_ms = next().map_or(Some(0), number)?;
            return Some(Self::Gone(Tombstone { key, at_ms, reason, keep_ms }));
        }
        Some(Self::Live(Entry {
            key,
            generation: number(next()?)?,
            attempt: u64::from_str_radix(next()?, 16).ok()?,
            revision: number(next()?)?,
            store: StoreId(u32::from_str_radix(next()?, 16).ok()?),
            first_epoch: number(next()?)?,
            size: number(next()?).filter(|size| *size <= super::MAX_SEGMENT_BYTES)?,
            stored_size: number(next()?)?,
            max_timestamp: i64::try_from(number::<i128>(next()?)? - 1).ok()?,
            stored_at_ms: number(next()?)?,
            origin: next().and_then(|letter| {
                [Origin::Plugin, Origin::Api, Origin::Tier].into_iter().find(|origin| origin.name()[..1] == *letter)
            })?,
            has_aborts: next()? == "1",
        }))
    }
}

/// Parses a decimal number that has no sign.
pub(super) fn number<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

impl fmt::Display for IndexName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Live(entry) => write!(
                f,
                "{}-{:06}-{:016x}-{:06}-{}-{:010}-{:012}-{:012}-{:020}-{:013}-{}-{}.live",
                entry.key.prefix(),
                entry.generation,
                entry.attempt,
                entry.revision,
                entry.store,
                entry.first_epoch,
                entry.size,
                entry.stored_size,
                i128::from(entry.max_timestamp) + 1,
                entry.stored_at_ms,
                &entry.origin.name()[..1],
                u8::from(entry.has_aborts),
            ),
            Self::Gone(Tombstone { key, at_ms, reason, keep_ms }) => {
                let kept = if *keep_ms > 0 { format!("-{keep_ms}") } else { String::new() };
                write!(f, "{}-{at_ms:013}-{}{kept}.gone", key.prefix(), reason.name())
            }
            Self::Since(time) => write!(f, "since-{time:013}"),
            Self::Start(offset) => write!(f, "start-{offset:020}"),
            Self::Leader(epoch) => write!(f, "leader-{epoch:010}"),
            Self::Fact(fact) => fact.fmt(f),
        }
    }
}

#[cfg(any(test, feature = "test-support"))]
impl Entry {
    /// Returns an entry for tests.
    pub fn example(offsets: Range<i64>, first_epoch: i32, last_epoch: i32) -> Self {
        Self {
            key: SegmentKey {
                start: Offset(offsets.start),
                end: Offset(offsets.end),
                last_epoch: LeaderEpoch(last_epoch),
                id: Uuid([0xab; 16]),
            },
            generation: 1,
            attempt: 0xcd,
            store: StoreId::DEFAULT,
            first_epoch: LeaderEpoch(first_epoch),
            size: 1000,
            revision: 1,
            stored_size: 900,
            max_timestamp: -1,
            stored_at_ms: 1_700_000_000_000,
            origin: Origin::Api,
            has_aborts: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIVE: &str = "0000000003-00000000000000000199-00000000000000000100-abababababababababababababababab-000001-\
        00000000000000cd-000001-00000000-0000000002-000000001000-000000000900-00000000000000000000-1700000000000-\
        a-1.live";

    #[test]
    fn the_spelling_of_an_entry_is_fixed() {
        let live = IndexName::Live(Entry::example(100..200, 2, 3));
        assert_eq!(live.to_string(), LIVE);
        assert_eq!(IndexName::parse(LIVE), Some(live));
    }

    #[test]
    fn the_largest_values_round_trip_within_a_file_name() {
        let entry = Entry { max_timestamp: i64::MAX, ..Entry::example(0..i64::MAX, i32::MAX, i32::MAX) };
        let gone = Tombstone { key: entry.key, at_ms: 7, reason: DeleteReason::Trimmed, keep_ms: i64::MAX };
        let names = [IndexName::Live(entry), IndexName::Gone(gone), IndexName::Start(IndexName::DELETED)];
        for name in names.into_iter().chain([IndexName::Since(5), IndexName::Leader(LeaderEpoch::MAX)]) {
            assert!(name.to_string().len() <= LIVE.len() && LIVE.len() <= 255);
            assert_eq!(IndexName::parse(&name.to_string()), Some(name));
        }
    }

    #[test]
    fn malformed_names_do_not_parse() {
        for name in ["start-5", "start--0000000000000000005", ".DS_Store", &LIVE[1..], &format!("{LIVE}.bak")] {
            assert_eq!(IndexName::parse(name), None, "{name}");
        }
    }
}
