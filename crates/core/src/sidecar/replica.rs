//! Compares one replica on the broker's disk with the archive.

use std::{ops::Range, sync::Arc};

use coldlog_api::v1;
use coldlog_common::runtime;
use coldlog_format::{kafka::Offset, segment::Origin};

use super::tiering::TopicTiering;
use crate::{
    cluster::PartitionReport,
    index::Lineage,
    log_dir::{PartitionDir, first_write_ms, newest_timestamp},
};

/// A partition directory on the broker, and what the archive has of it.
pub struct LocalReplica {
    pub dir: PartitionDir,
    pub is_enabled: bool,
    /// Kafka's settings for the topic, if the plugin has reported them.
    pub tiering: Option<TopicTiering>,
    /// The time at which the oldest unarchived segment got its first record, if that could be read.
    pub unarchived_since_ms: Option<i64>,
    /// The offset from which Kafka holds closed segments back on purpose.
    pub held_back_from: Option<Offset>,
    /// The archived segments that match this replica's leader epochs, or `None` if they are unknown.
    pub archived: Option<Arc<Lineage>>,
    /// True if `archived` comes from a full listing that began after the sidecar saw the newest flush.
    pub is_listed_since_flush: bool,
}

/// A closed segment that is not known to be fully archived.
pub struct UnarchivedSegment {
    /// The segment's offsets, from the first that is not known to be archived.
    pub offsets: Range<Offset>,
    pub bytes: u64,
    base_offset: Offset,
    modified_ms: i64,
}

impl LocalReplica {
    /// Describes a replica that has not been compared with the archive yet.
    pub fn new(dir: PartitionDir, is_enabled: bool, tiering: Option<TopicTiering>) -> Self {
        Self {
            dir,
            is_enabled,
            tiering,
            unarchived_since_ms: None,
            held_back_from: None,
            archived: None,
            is_listed_since_flush: false,
        }
    }

    /// Returns true if Kafka does not tier the topic, and neither `tier` nor the `Tiering` API archives it instead.
    /// Returns `None` if the topic's settings or its index are unknown.
    pub fn is_untiered(&self) -> Option<bool> {
        if self.tiering?.is_tiered {
            return Some(false);
        }
        Some(
            self.archived
                .as_ref()?
                .spans
                .last()
                .is_none_or(|span| span.entry.origin == Origin::Plugin || span.entry.key.is_from_backup()),
        )
    }

    /// Reads from the segments' files what their sizes and times do not show. This blocks.
    pub fn read_files(&mut self) {
        let first_write = |base_offset| first_write_ms(&self.dir.file(base_offset, "log"));
        self.unarchived_since_ms = self.oldest_unarchived_segment().and_then(first_write);
        self.held_back_from = self.find_held_back();
    }

    fn find_held_back(&self) -> Option<Offset> {
        // If Kafka would not hold back even a new segment, no file needs to be read.
        let tiering = self.tiering.filter(|tiering| tiering.holds_back(0, 0))?;
        let first_unarchived = self.oldest_unarchived_segment()?;
        let mut newer_bytes: u64 = self.dir.segments.iter().map(|segment| segment.size).sum();
        let (_active, closed) = self.dir.segments.split_last()?;
        let held = closed.iter().find(|segment| {
            newer_bytes -= segment.size;
            let age_ms = || {
                let newest_ms = newest_timestamp(&self.dir.file(segment.base_offset, "timeindex")).ok()?;
                Some(runtime::now_ms().saturating_sub(newest_ms.unwrap_or(segment.modified_ms)))
            };
            segment.base_offset >= first_unarchived && age_ms().is_some_and(|age| tiering.holds_back(age, newer_bytes))
        });
        held.map(|segment| segment.base_offset)
    }

    /// Returns the replica's first offset: the base offset of its first segment, or its log start if that is higher.
    pub fn start_offset(&self) -> Offset {
        self.dir.segments.first().map(|first| first.base_offset).max(self.dir.log_start).unwrap_or(Offset::ZERO)
    }

    /// Returns true if all offsets before `end` are below the high watermark, or if the broker has no checkpoint of the
    /// high watermark.
    pub fn is_committed(&self, end: Offset) -> bool {
        self.dir.high_watermark.is_none_or(|high_watermark| end <= high_watermark)
    }

    /// Returns the first local offset, at or after `offset`, that is not known to be archived.
    fn first_unarchived(&self, offset: Offset) -> Offset {
        let offset = offset.max(self.start_offset());
        self.archived.as_ref().map_or(offset, |archived| archived.complete_until(offset))
    }

    /// Returns the closed segments that are not known to be fully archived, including those above the high watermark.
    pub fn unarchived_segments(&self) -> Vec<UnarchivedSegment> {
        let mut unarchived = Vec::new();
        let mut from = Offset::MIN;
        for (segment, next) in self.dir.segments.iter().zip(self.dir.segments.iter().skip(1)) {
            if from <= segment.base_offset {
                from = self.first_unarchived(segment.base_offset);
            }
            if from < next.base_offset && segment.size > 0 {
                let offsets = from..next.base_offset;
                unarchived.push(UnarchivedSegment {
                    offsets,
                    bytes: segment.size,
                    base_offset: segment.base_offset,
                    modified_ms: segment.modified_ms,
                });
            }
        }
        unarchived
    }

    /// Returns the part of the active segment that is not known to be archived. Its start may be archived already,
    /// because replicas roll their segments at different offsets.
    fn unarchived_tail(&self) -> Option<UnarchivedSegment> {
        let active = self.dir.segments.last().filter(|active| active.size > 0)?;
        let start = self.first_unarchived(active.base_offset);
        let has_tail = start == active.base_offset || self.dir.high_watermark.is_none_or(|end| start < end);
        has_tail.then_some(UnarchivedSegment {
            offsets: start..self.dir.high_watermark.map_or(start, |end| end.max(start)),
            bytes: active.size,
            base_offset: active.base_offset,
            modified_ms: active.modified_ms,
        })
    }

    /// Returns the base offset of the first segment that has unarchived records.
    fn oldest_unarchived_segment(&self) -> Option<Offset> {
        self.unarchived_segments().into_iter().chain(self.unarchived_tail()).next().map(|segment| segment.base_offset)
    }

    fn lag(&self, unarchived: &[UnarchivedSegment], held_back_from: Option<Offset>) -> v1::Lag {
        let is_due = |segment: &&UnarchivedSegment| {
            self.is_committed(segment.offsets.end) && held_back_from.is_none_or(|from| segment.base_offset < from)
        };
        let mut lag = v1::Lag::default();
        for segment in unarchived.iter().filter(is_due) {
            lag.offsets += segment.offsets.end.abs_diff(segment.offsets.start);
            lag.bytes += segment.bytes;
            lag.age_ms = lag.age_ms.max(age_ms(segment.modified_ms));
        }
        lag
    }

    fn at_risk(&self, unarchived: &[UnarchivedSegment]) -> v1::AtRisk {
        let high_watermark = self.dir.high_watermark.unwrap_or(Offset::MAX);
        let committed =
            |offsets: &Range<Offset>| offsets.end.min(high_watermark).max(offsets.start).abs_diff(offsets.start);
        // A segment that could not be read has just been deleted or replaced.
        let since_ms = self.unarchived_since_ms.or(unarchived.first().map(|oldest| oldest.modified_ms));
        v1::AtRisk {
            offsets: unarchived.iter().map(|segment| committed(&segment.offsets)).sum(),
            bytes: unarchived.iter().map(|segment| segment.bytes).sum(),
            age_ms: Some(since_ms.map_or(0, age_ms)),
        }
    }

    /// Summarizes the replica and its lag for the heartbeat.
    pub fn report(&self) -> PartitionReport {
        let mut unarchived = self.unarchived_segments();
        let held_back_from = self.held_back_from;
        let lag = self.lag(&unarchived, held_back_from);
        let is_held_back =
            unarchived.last().is_some_and(|last| held_back_from.is_some_and(|from| from <= last.base_offset));
        unarchived.extend(self.unarchived_tail());
        let at_risk = self.at_risk(&unarchived);
        let is_untiered = self.is_untiered();
        PartitionReport {
            name: (&self.dir.id).into(),
            start_offset: self.start_offset(),
            active_segment_start: self.dir.segments.last().map_or(Offset::ZERO, |active| active.base_offset),
            high_watermark: self.dir.high_watermark,
            lag: (self.archived.is_some() && is_untiered != Some(true)).then_some(lag),
            unarchived_from: self.first_unarchived(Offset::ZERO),
            unarchived_bytes: at_risk.bytes,
            // The index of a disabled topic is not listed, so all of its records count.
            at_risk: (self.archived.is_some() || !self.is_enabled).then_some(at_risk),
            is_untiered,
            is_held_back,
        }
    }
}

fn age_ms(since_ms: i64) -> u64 {
    runtime::now_ms().saturating_sub(since_ms).max(0) as u64
}
