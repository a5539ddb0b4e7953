//! Chooses the point to restore: where each partition ends, and the group offsets that go with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coldlog_common::error::Result;
use coldlog_core::{
    backup::{Checkpoint, GroupOffsets, PartitionOffsets},
    read::Reader,
};
use coldlog_format::kafka::{Offset, PartitionId, Uuid, epochs::Epochs};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    PARALLEL_PARTITIONS, format_time,
    source::{Source, SourcePartition},
    transactions::{read_batches, unproven_producers},
};

/// How much older than the newest checkpoint one may be, to be chosen because the archive has all of its records.
const MAX_STEP_BACK_MS: i64 = 30_000;
/// How much earlier the point may be, so that it holds for all producers at once.
const MAX_STEP_BACK_FOR_ALL_MS: i64 = 4_000;

/// The state to restore.
#[derive(Default)]
pub struct Point {
    /// The time of the checkpoint, if one is used.
    pub at_ms: Option<i64>,
    pub cuts: BTreeMap<PartitionId, Cut>,
    pub groups: GroupOffsets,
    /// The producers that go back to an earlier probe, each with an index into every cut's `abort_from`.
    pub rolled_back: BTreeMap<i64, usize>,
    /// The reason why the point may split a transaction.
    pub doubt: Option<String>,
}

/// The part of one partition that is restored.
pub struct Cut {
    /// Kafka's log start at the time, if it is known.
    pub start: Option<Offset>,
    pub end: Offset,
    /// An offset before which every transaction has ended by `end`, with a marker that the restore keeps.
    pub stable: Offset,
    pub abort_from: Vec<Offset>,
    /// Kafka's high watermark at the time, if it is known and the archive ends before it.
    pub lost_until: Option<Offset>,
}

/// A checkpoint, with its partitions by topic id.
struct Indexed<'a> {
    at_ms: i64,
    checkpoint: &'a Checkpoint,
    topics: BTreeMap<Uuid, &'a [Option<PartitionOffsets>]>,
}

/// One probe, and the producers that it proves nothing for.
struct Candidate<'a> {
    of: &'a Indexed<'a>,
    number: usize,
    unproven: BTreeSet<i64>,
}

impl Indexed<'_> {
    /// Returns a partition's offsets, or `None` if its leader did not answer. A partition that did not exist is empty.
    fn offsets(&self, id: &PartitionId) -> Option<PartitionOffsets> {
        let ends = vec![Offset::ZERO; self.checkpoint.probes.len() + 1];
        let found = self.topics.get(&id.topic_id).and_then(|partitions| partitions.get(id.number as usize));
        let offsets =
            found.cloned().unwrap_or(Some(PartitionOffsets { start: Offset::ZERO, stable: Offset::ZERO, ends }));
        offsets.filter(|offsets| offsets.ends.len() == self.checkpoint.probes.len() + 1)
    }

    /// Returns a partition's offsets if the archive reaches their end.
    fn archived_offsets(&self, source: &SourcePartition) -> Option<PartitionOffsets> {
        let is_archived = |it: &PartitionOffsets| it.ends.iter().all(|end| *end <= source.archived_end().max(it.start));
        self.offsets(&source.partition.id).filter(is_archived)
    }
}

impl Candidate<'_> {
    fn holds_for_all(&self) -> bool {
        self.unproven.is_empty() && self.of.checkpoint.probes[self.number].ending_producers.is_empty()
    }
}

/// Returns the latest point that splits no transaction or, if the archive cannot prove one, the latest that it has.
pub async fn choose(reader: &Arc<Reader>, source: &Source, until_ms: Option<i64>) -> Result<Point> {
    let partitions: Vec<&SourcePartition> = source.topics.iter().flat_map(|topic| &topic.partitions).collect();
    let all: Vec<Indexed> = source
        .checkpoints
        .iter()
        .filter(|(_, checkpoint)| !checkpoint.probes.is_empty())
        .map(|(id, checkpoint)| Indexed {
            at_ms: id.at_ms,
            checkpoint,
            topics: checkpoint.topics.iter().map(|topic| (topic.id, &topic.partitions[..])).collect(),
        })
        .collect();
    let Some(newest) = all.first() else {
        return without_proof(reader, &partitions, None, until_ms, "no backup has run".into()).await;
    };
    if source.has_backup_stopped {
        let reason = format!("the backup stopped at {}, and Kafka tiered later records", format_time(newest.at_ms));
        let point = without_proof(reader, &partitions, None, until_ms, reason).await?;
        return Ok(Point { groups: last_groups(newest.checkpoint), ..point });
    }
    let lacking = |of: &Indexed| partitions.iter().find(|it| of.archived_offsets(it).is_none());
    let usable: Vec<&Indexed> = all.iter().filter(|it| lacking(it).is_none()).collect();
    // An idle cluster's checkpoint can be of any age, so the next checkpoint tells until when it held.
    let held_until_ms = |of: &Indexed| all.iter().map(|it| it.at_ms).filter(|at_ms| *at_ms > of.at_ms).min();
    if usable
        .first()
        .is_none_or(|first| held_until_ms(first).is_some_and(|at_ms| newest.at_ms - at_ms > MAX_STEP_BACK_MS))
    {
        let id = lacking(newest).map(|it| it.partition.id.to_string()).unwrap_or_default();
        let reason = format!("the backup lacks the last records of {id}");
        return without_proof(reader, &partitions, Some(newest), until_ms, reason).await;
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for (position, of) in usable.iter().enumerate() {
        candidates.extend(evaluate(reader, &partitions, of).await?);
        let is_near = |other: &Indexed| usable[0].at_ms - other.at_ms <= MAX_STEP_BACK_FOR_ALL_MS;
        if let Some(found) = candidates.iter().find(|it| it.holds_for_all() && is_near(it.of)) {
            return Ok(at_probes(&partitions, found, &[]));
        }
        let is_proven = |producer| candidates.iter().any(|it| !it.unproven.contains(producer));
        if candidates[0].unproven.iter().all(is_proven) && usable.get(position + 1).is_none_or(|next| !is_near(next)) {
            break;
        }
    }
    Ok(at_probes(&partitions, &candidates[0], &candidates[1..]))
}

/// Returns the checkpoint's probes, newest first.
async fn evaluate<'a>(
    reader: &Arc<Reader>,
    partitions: &[&SourcePartition],
    of: &'a Indexed<'a>,
) -> Result<Vec<Candidate<'a>>> {
    let probes = &of.checkpoint.probes;
    let mut candidates: Vec<_> =
        (0..probes.len()).map(|number| Candidate { of, number, unproven: BTreeSet::new() }).collect();
    let reads = partitions.iter().filter_map(|source| Some((source, of.archived_offsets(source)?))).map(
        async |(source, offsets)| {
            let first = source.lineage.offsets().map_or(Offset::MAX, |archived| archived.start);
            let batches = read_batches(reader, source, offsets.stable.max(first)..offsets.ends[probes.len()]).await?;
            Result::<_>::Ok((offsets.ends, batches))
        },
    );
    let mut reads = stream::iter(reads).buffer_unordered(PARALLEL_PARTITIONS);
    while let Some((ends, batches)) = reads.try_next().await? {
        for Candidate { number, unproven, .. } in &mut candidates {
            unproven.extend(unproven_producers(&batches, ends[*number]..ends[*number + 1], &probes[*number]));
        }
    }
    candidates.reverse();
    Ok(candidates)
}

/// Ends the partitions at one probe. Each producer that it proves nothing for goes back to the newest of the `earlier`
/// probes that does, by having its later transactions aborted.
fn at_probes(partitions: &[&SourcePartition], last: &Candidate, earlier: &[Candidate]) -> Point {
    let mut point = Point { at_ms: Some(last.of.at_ms), ..Point::default() };
    for producer in &last.unproven {
        match earlier.iter().position(|it| !it.unproven.contains(producer)) {
            Some(index) => drop(point.rolled_back.insert(*producer, index)),
            None => {
                point.doubt = Some(format!(
                    "no checkpoint shows a moment between two transactions of producer {producer}. Check that the \
                     backup's user may describe all transactional ids, or pass an earlier --until"
                ))
            }
        }
    }
    let used = &earlier[..point.rolled_back.values().max().map_or(0, |index| index + 1)];
    // The earliest offsets make consumers read some records twice, and skip none.
    let oldest = used.last().unwrap_or(last);
    point.groups = oldest.of.checkpoint.probes[oldest.number].groups.clone();
    for source in partitions {
        let id = &source.partition.id;
        let Some(offsets) = last.of.offsets(id) else { continue };
        let cut = Cut {
            start: Some(offsets.start),
            end: offsets.ends[last.number + 1],
            stable: oldest.of.offsets(id).map_or(Offset::ZERO, |oldest| oldest.stable),
            abort_from: used
                .iter()
                .map(|it| it.of.offsets(id).map_or(Offset::ZERO, |of| of.ends[it.number + 1]))
                .collect(),
            lost_until: None,
        };
        point.cuts.insert(id.clone(), cut);
    }
    point
}

/// Ends each partition where the checkpoint or the archive does, whichever comes first.
async fn without_proof(
    reader: &Arc<Reader>,
    partitions: &[&SourcePartition],
    checkpoint: Option<&Indexed<'_>>,
    until_ms: Option<i64>,
    reason: String,
) -> Result<Point> {
    let cuts = partitions.iter().map(async |source| {
        let SourcePartition { partition, lineage, .. } = source;
        let offsets = checkpoint.and_then(|checkpoint| checkpoint.offsets(&partition.id));
        let kafka_end = offsets.as_ref().and_then(|offsets| offsets.ends.last().copied());
        let mut end = source.archived_end().min(kafka_end.unwrap_or(Offset::MAX));
        if let Some(until_ms) = until_ms.filter(|_| kafka_end.is_none() && !lineage.spans.is_empty())
            && let Some(later) =
                reader.offset_for_time(partition, &Epochs::default(), until_ms.saturating_add(1)).await?
        {
            end = reader.batch_start(partition, later.offset).await?;
        }
        let restored = lineage.until(end);
        let cut = Cut {
            start: offsets.map(|offsets| offsets.start).or(lineage.kafka_start),
            end,
            stable: reader.last_stable_offset(partition, &restored).await?,
            abort_from: Vec::new(),
            lost_until: kafka_end.filter(|kafka_end| *kafka_end > end),
        };
        Result::<_>::Ok((partition.id.clone(), cut, reader.ends_with_transactions(partition, &restored).await?))
    });
    let cuts: Vec<_> = stream::iter(cuts).buffered(PARALLEL_PARTITIONS).try_collect().await?;
    Ok(Point {
        at_ms: checkpoint.map(|checkpoint| checkpoint.at_ms),
        doubt: cuts.iter().any(|(.., has_transactions)| *has_transactions).then_some(reason),
        cuts: cuts.into_iter().map(|(id, cut, _)| (id, cut)).collect(),
        groups: checkpoint.map(|it| last_groups(it.checkpoint)).unwrap_or_default(),
        rolled_back: BTreeMap::new(),
    })
}

fn last_groups(checkpoint: &Checkpoint) -> GroupOffsets {
    checkpoint.probes.last().map(|probe| probe.groups.clone()).unwrap_or_default()
}
