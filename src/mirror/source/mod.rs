//! Committed records by offset: from the archive wherever it has them, and otherwise from a broker.
//!
//! The choice is made afresh for each read, so there is no hand-over that could leave a gap or a repeat.

mod brokers;
mod survey;

use std::{ops::Range, sync::Arc};

pub use brokers::Brokers;
pub use survey::{Listings, Survey};

use self::brokers::Live;
use super::board::Cause;
use crate::{
    error::{Result, bail},
    index::{Lineage, Partition},
    kafka::{
        PartitionId, Topic,
        epochs::Epochs,
        records::{self, Record},
    },
    node::Node,
    read::{Batch, FetchQuery},
};

pub struct Source {
    pub node: Arc<Node>,
    pub brokers: Option<Brokers>,
}

/// Where one partition's records are.
#[derive(Clone)]
pub struct Extent {
    pub id: PartitionId,
    /// False for an earlier topic of the same name, which is followed only by a table that has begun on it.
    pub is_current: bool,
    partition: Arc<Partition>,
    archived: Option<Arc<Lineage>>,
    live: Option<Live>,
    /// Whether the brokers have said what they hold of it, or there are none.
    is_certain: bool,
}

pub enum Found {
    /// With no marker and nothing aborted. The first may begin before the offset that was asked for.
    Batches { batches: Vec<Batch>, next: i64 },
    /// Nothing has the offsets up to this one.
    Missing { until: i64, cause: Cause },
    /// The end, or a transaction that is still open.
    Nothing,
}

pub const FETCH_BYTES: usize = 1 << 20;

/// A batch whose offsets do not ascend within its own range is corrupt.
pub fn each_record(Batch { header, bytes }: &Batch, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    let mut previous = -1;
    records::for_each(header, bytes, |record| {
        if record.offset <= std::mem::replace(&mut previous, record.offset) || record.offset > header.last_offset {
            bail!(Invalid, "corrupt batch: its offsets are out of order");
        }
        visit(record)
    })
}

impl Extent {
    pub fn end(&self) -> i64 {
        let archived = self.archived.as_ref().and_then(|lineage| lineage.offsets()).map(|offsets| offsets.end);
        archived.max(self.live.as_ref().map(|live| live.offsets.end)).unwrap_or(0)
    }

    pub fn is_certain(&self) -> bool {
        self.is_certain
    }

    /// Whether the brokers' log ends before `offset`, which only an unclean election or a restore can bring about.
    pub fn ends_before(&self, offset: i64) -> bool {
        self.live.as_ref().is_some_and(|live| live.offsets.end < offset) && self.end() < offset
    }

    pub fn check_reaches(&self, offset: i64) -> Result<()> {
        if self.ends_before(offset) {
            let end = self.end();
            bail!(
                Refused,
                "its log ends at offset {end}, and the table has it up to {offset}; was there an unclean election?"
            );
        }
        Ok(())
    }

    fn gaps(&self) -> impl Iterator<Item = Range<i64>> {
        self.archived.iter().flat_map(|lineage| lineage.gaps())
    }
}

impl Source {
    pub fn check_plaintext(&self, topic: &Topic, is_allowed: bool) -> Result<()> {
        if !is_allowed && self.node.archive.policy(topic).encryption_key.is_some() {
            return Err(super::plan::encrypted(topic));
        }
        Ok(())
    }

    pub async fn read(
        &self,
        extent: &mut Extent,
        offset: i64,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<Found> {
        if let Some(found) = self.read_known(extent, offset, max_bytes, allows_plaintext).await? {
            return Ok(found);
        }
        if offset >= extent.end() {
            return Ok(Found::Nothing);
        }
        // After the brokers' answer, so that a segment cannot slip from them to the archive between the two.
        let view = extent.partition.confirmed_view().await?;
        let lineage = extent
            .archived
            .insert(self.node.reader.lineage(&extent.partition, view, &Epochs::default()).await?)
            .clone();
        if let Some(found) = self.read_known(extent, offset, max_bytes, allows_plaintext).await? {
            return Ok(found);
        }
        if !extent.is_certain {
            bail!(
                Unavailable,
                "offset {offset} is not in the archive, and the brokers have not said whether they have it"
            );
        }
        let archived =
            lineage.spans.iter().map(|span| span.offsets.start).chain(lineage.offsets().map(|offsets| offsets.start));
        let starts = archived.chain(extent.live.as_ref().map(|live| live.offsets.start));
        let cause = match offset {
            _ if extent.gaps().any(|gap| gap.contains(&offset)) => Cause::Gap,
            0 => Cause::Start,
            _ => Cause::Retention,
        };
        Ok(starts.filter(|start| *start > offset).min().map_or(Found::Nothing, |until| Found::Missing { until, cause }))
    }

    /// The first offset from this one on that can be read, with about when its record was written.
    pub async fn oldest(&self, extent: &mut Extent, mut offset: i64) -> Result<Option<(i64, Option<i64>)>> {
        const TRIES: usize = 8;
        for _ in 0..TRIES {
            match self.read(extent, offset, 1, true).await? {
                Found::Batches { ref batches, .. } if let Some(first) = batches.first() => {
                    return Ok(Some((offset, Some(first.header.max_timestamp).filter(|time_ms| *time_ms >= 0))));
                }
                Found::Batches { next, .. } | Found::Missing { until: next, .. } => offset = next,
                Found::Nothing => return Ok(None),
            }
        }
        Ok(Some((offset, None)))
    }

    async fn read_known(
        &self,
        extent: &Extent,
        offset: i64,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<Option<Found>> {
        let live = self.brokers.as_ref().zip(extent.live.as_ref().filter(|live| live.offsets.contains(&offset)));
        let span = extent.archived.as_ref().and_then(|lineage| lineage.run_from(offset).next());
        let archived = match span {
            Some(_) => self.read_archive(extent, offset, max_bytes, allows_plaintext).await.map(Some),
            None => Ok(None),
        };
        match (archived, live) {
            // A broker may know how a transaction ended before the archive does.
            (Ok(None | Some(Found::Nothing | Found::Missing { .. })), Some((brokers, live))) => {
                brokers.read(&extent.id, live, offset, max_bytes).await.map(Some)
            }
            (archived, _) => archived,
        }
    }

    async fn read_archive(
        &self,
        extent: &Extent,
        offset: i64,
        max_bytes: usize,
        allows_plaintext: bool,
    ) -> Result<Found> {
        let (reader, history) = (&self.node.reader, Epochs::default());
        let query = FetchQuery { offset, max_bytes, committed: true, history: &history };
        let fetched = reader.fetch(&extent.partition, &query).await?;
        if fetched.next_offset == offset {
            if fetched.awaits_gap {
                return Ok(Found::Missing {
                    until: reader.batch_end(&extent.partition, offset).await?,
                    cause: Cause::Gap,
                });
            }
            return Ok(Found::Nothing);
        }
        // The policy says nothing of what an earlier one encrypted.
        let lineage = reader.lineage(&extent.partition, extent.partition.known(), &history).await?;
        for span in lineage.run_from(offset).take_while(|span| span.offsets.start < fetched.next_offset) {
            if !allows_plaintext && reader.open(&extent.partition, &span.entry.key).await?.meta().is_encrypted() {
                return Err(super::plan::encrypted(&extent.id.topic));
            }
        }
        let wanted =
            fetched.batches.into_iter().filter(|(batch, is_aborted)| !is_aborted && !batch.header.is_control());
        Ok(Found::Batches { batches: wanted.map(|(batch, _)| batch).collect(), next: fetched.next_offset })
    }
}
