//! The names in a partition's index folder. The objects are empty: a name says everything.

use std::{
    cmp::{Ordering, Reverse},
    fmt,
    ops::Range,
    str::FromStr,
};

use super::{BLOCK_BYTES, PartitionFact};
use crate::kafka::Uuid;

/// Named in each store's marker, so that renaming a store or changing its URL strands nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreId(pub u32);

impl StoreId {
    /// The store that holds the index.
    pub const DEFAULT: Self = Self(0);
}

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// Kafka owns its retention.
    Plugin,
    Api,
    Tier,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plugin => "plugin",
            Self::Api => "api",
            Self::Tier => "tier",
        }
    }
}

/// What every copy of a segment shares, and what a tombstone names. Ordered by start offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentKey {
    pub start: i64,
    /// Exclusive.
    pub end: i64,
    pub last_epoch: i32,
    pub id: Uuid,
}

impl SegmentKey {
    pub fn offsets(&self) -> Range<i64> {
        self.start..self.end
    }

    /// How all of the segment's index names begin. Newer segments sort later, so a listing can start after the known.
    pub fn prefix(&self) -> String {
        format!("{}-{:020}-{}", Self::prefix_for_end(self.last_epoch, self.end), self.start, self.id.hex())
    }

    pub fn prefix_for_end(last_epoch: i32, end: i64) -> String {
        format!("{}{:020}", Self::prefix_for_epoch(last_epoch), end - 1)
    }

    pub fn prefix_for_epoch(last_epoch: i32) -> String {
        format!("{last_epoch:010}-")
    }
}

/// One stored copy of a segment. Of the copies of one key, the greatest is the one in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: SegmentKey,
    /// Rises when the `.log` is written again.
    pub generation: u32,
    /// Part of the data's names, so that two tries never share an object.
    pub attempt: u64,
    /// Rises when only the `.meta` is written again.
    pub revision: u32,
    pub store: StoreId,
    pub first_epoch: i32,
    /// Of the broker's file.
    pub size: u64,
    /// Of the `.log` object.
    pub stored_size: u64,
    /// -1 if no record has one.
    pub max_timestamp: i64,
    pub stored_at_ms: i64,
    pub origin: Origin,
    pub has_aborts: bool,
}

impl Ord for Entry {
    /// Of two tries, the earlier wins: it may be acknowledged already. A revision never lifts its `.log` above another.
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

/// Beats every copy of the segment, even one that lands later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tombstone {
    pub key: SegmentKey,
    pub at_ms: i64,
    pub reason: Reason,
    /// The deleter's `keep_deleted`, so that a process with no policy honours it too.
    pub keep_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// Kafka asked, and never says why.
    Kafka,
    /// It fell below the log start.
    Trimmed,
    PartitionDeleted,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::Trimmed => "trimmed",
            Self::PartitionDeleted => "deleted",
        }
    }
}

impl Entry {
    /// The copy that a move makes. It follows from this one, so a move that is run again writes the same names.
    pub fn moved_to(&self, store: StoreId) -> Self {
        let attempt = twox_hash::XxHash3_128::oneshot(format!("{}>{store}", IndexName::Live(*self)).as_bytes()) as u64;
        Self { generation: self.generation + 1, attempt, revision: 1, store, ..*self }
    }

    pub fn blocks(&self) -> u32 {
        self.size.div_ceil(BLOCK_BYTES) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexName {
    Live(Entry),
    Gone(Tombstone),
    /// Written before the partition's first data, with the time. Data without it means that the index was lost.
    Since(i64),
    /// A log start. It holds under every epoch, unless a `PartitionFact::Trim` of the same offset says otherwise.
    Start(i64),
    /// The highest fences older leaders.
    Leader(i32),
    Fact(PartitionFact),
}

impl IndexName {
    /// The log start of a deleted partition.
    pub const DELETED: i64 = i64::MAX;

    /// Only the exact spelling that `Display` gives.
    pub fn parse(name: &str) -> Option<Self> {
        let parsed = match name.split_once('-')? {
            ("since", time) => Self::Since(number(time)?),
            ("start", offset) if !offset.contains('-') => Self::Start(number(offset)?),
            ("start" | "kafka" | "epoch" | "times" | "version", _) => Self::Fact(PartitionFact::parse(name)?),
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
        let end = number::<i64>(next()?)?.checked_add(1)?;
        let key = SegmentKey { last_epoch, end, start: number(next()?)?, id: Uuid::from_hex(next()?)? };
        if key.start >= key.end {
            return None;
        }
        if suffix == "gone" {
            let at_ms = number(next()?)?;
            let reason = next()?;
            let reasons = [Reason::Kafka, Reason::Trimmed, Reason::PartitionDeleted];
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
    pub fn example(offsets: Range<i64>, first_epoch: i32, last_epoch: i32) -> Self {
        Self {
            key: SegmentKey { start: offsets.start, end: offsets.end, last_epoch, id: Uuid([0xab; 16]) },
            generation: 1,
            attempt: 0xcd,
            store: StoreId::DEFAULT,
            first_epoch,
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
        let gone = Tombstone { key: entry.key, at_ms: 7, reason: Reason::Trimmed, keep_ms: i64::MAX };
        let names = [IndexName::Live(entry), IndexName::Gone(gone), IndexName::Start(IndexName::DELETED)];
        for name in names.into_iter().chain([IndexName::Since(5), IndexName::Leader(i32::MAX)]) {
            assert!(name.to_string().len() <= LIVE.len() && LIVE.len() <= 255);
            assert_eq!(IndexName::parse(&name.to_string()), Some(name));
        }
    }

    #[test]
    fn near_misses_are_not_names() {
        for name in ["start-5", "start--0000000000000000005", ".DS_Store", &LIVE[1..], &format!("{LIVE}.bak")] {
            assert_eq!(IndexName::parse(name), None, "{name}");
        }
    }
}
