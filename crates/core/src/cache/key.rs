//! Cache keys and their file names. Stored objects never change, so a cached value never becomes stale.

use coldlog_format::{kafka::Uuid, segment::Entry};

/// Identifies one block or one `.meta` revision of a segment copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    segment: Uuid,
    attempt: u64,
    part: SegmentPart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum SegmentPart {
    Meta { revision: u32 },
    Block(u32),
}

impl Key {
    pub fn meta(entry: &Entry) -> Self {
        Self { segment: entry.key.id, attempt: entry.attempt, part: SegmentPart::Meta { revision: entry.revision } }
    }

    pub fn block(entry: &Entry, block: u32) -> Self {
        Self { segment: entry.key.id, attempt: entry.attempt, part: SegmentPart::Block(block) }
    }

    /// Returns the name of the cache file. It includes the length, so that a truncated file is detected without a read.
    pub fn file_name(&self, length: u64) -> String {
        let (kind, number) = match self.part {
            SegmentPart::Meta { revision } => ("meta", revision),
            SegmentPart::Block(block) => ("block", block),
        };
        format!("{}-{:016x}-{number}-{length}.{kind}", self.segment.hex(), self.attempt)
    }

    /// Parses the name of a cache file into its key and length.
    pub fn from_file_name(name: &str) -> Option<(Self, u64)> {
        let (stem, kind) = name.split_once('.')?;
        let [segment, attempt, number, length] = stem.split('-').collect::<Vec<_>>().try_into().ok()?;
        let part = match kind {
            "meta" => SegmentPart::Meta { revision: number.parse().ok()? },
            "block" => SegmentPart::Block(number.parse().ok()?),
            _ => return None,
        };
        let key = Self { segment: Uuid::from_hex(segment)?, attempt: u64::from_str_radix(attempt, 16).ok()?, part };
        let length = length.parse().ok()?;
        (key.file_name(length) == name).then_some((key, length))
    }
}
