//! Parses a flag whose value is an offset or a time, and resolves it to an offset.

use std::{fmt, ops::Range, sync::Arc};

use coldlog_common::{
    error::{Result, bail},
    runtime::now_ms,
    units,
};
use coldlog_core::{index::Partition, read::Reader};
use coldlog_format::kafka::{Offset, epochs::Epochs};

/// The numbers that, read as milliseconds since 1970, fall between the years 2001 and 2286.
const LIKELY_TIMES: Range<i64> = 1_000_000_000_000..10_000_000_000_000;

/// A position in a partition, given as an offset or as a time.
#[derive(Clone, Copy)]
pub enum Bound {
    Offset(Offset),
    TimeMs(i64),
}

impl Bound {
    /// Parses an offset, an RFC 3339 time, a local date or time, or an age such as `2h ago`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(exact) = Self::parse_exact(text) {
            return Ok(exact);
        }
        if let Some(age) = text.strip_suffix("ago") {
            return Ok(Self::TimeMs((now_ms() - units::duration(age.trim_end())?.as_millis() as i64).max(0)));
        }
        let Ok(local) = text.parse::<jiff::civil::DateTime>() else {
            bail!(
                Config,
                "expected an offset, or a time such as 2026-09-21, '2026-09-21 14:00', 2026-09-21T14:00:00Z or '2h ago'"
            );
        };
        match jiff::tz::TimeZone::system().to_ambiguous_timestamp(local).unambiguous() {
            Ok(time) => Ok(Self::TimeMs(time.as_millisecond().max(0))),
            Err(_) => bail!(Config, "the local clock skips or repeats that time; add its zone, as in {local}+01:00"),
        }
    }

    /// Parses an offset or an RFC 3339 time. A command that deletes takes only these, which mean the same everywhere.
    pub fn parse_exact(text: &str) -> Result<Self> {
        match (text.parse(), text.parse::<jiff::Timestamp>()) {
            (Ok(offset @ 0..), _) => Ok(Self::Offset(Offset(offset))),
            (_, Ok(time)) => Ok(Self::TimeMs(time.as_millisecond().max(0))),
            _ => bail!(Config, "expected an offset, or a time with its zone, such as 2026-01-31T09:00:00Z"),
        }
    }

    /// Resolves the bound to a range of offsets. The range is normally empty, and lies at the bound's offset. If the
    /// record for a time may be missing in a gap of the archive, the range is that gap.
    ///
    /// A time after the newest record resolves to `Offset::MAX`.
    pub async fn offsets(self, reader: &Arc<Reader>, partition: &Arc<Partition>) -> Result<Range<Offset>> {
        Ok(match self {
            Self::Offset(offset) => offset..offset,
            Self::TimeMs(time) => match reader.offset_for_time(partition, &Epochs::default(), time).await? {
                Some(found) => found.after_gap.unwrap_or(found.offset..found.offset),
                None => Offset::MAX..Offset::MAX,
            },
        })
    }

    /// Returns true if this bound is later than `other`. An offset and a time cannot be compared, and give false.
    pub fn is_after(self, other: Self) -> bool {
        match (self, other) {
            (Self::Offset(a), Self::Offset(b)) => a > b,
            (Self::TimeMs(a), Self::TimeMs(b)) => a > b,
            _ => false,
        }
    }

    /// Returns a sentence to append to a message if the offset looks like a time in milliseconds, or else an empty
    /// string.
    pub fn hint(self) -> String {
        match self {
            Self::Offset(Offset(number)) if LIKELY_TIMES.contains(&number) => {
                format!(". A number is read as an offset; to give a time, write {}", Self::TimeMs(number))
            }
            _ => String::new(),
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Offset(offset) => offset.fmt(f),
            Self::TimeMs(time) => match jiff::Timestamp::from_millisecond(time) {
                Ok(time) => time.fmt(f),
                Err(_) => time.fmt(f),
            },
        }
    }
}
