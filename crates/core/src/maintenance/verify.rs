//! Checks a partition's index against its objects. The check itself changes nothing.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{PartitionId, epochs::Epochs},
    segment::{Entry, Envelope, IndexName, Meta, Origin, PartitionFact, Scan, Scanner, layout},
};
use coldlog_store::Store;
use futures::{StreamExt, TryStreamExt, stream};

use super::{relocate::checked_chunks, repair};
use crate::{
    index::{DataObject, Index, Inventory, Partition, View},
    read::Reader,
};

#[derive(Debug)]
pub struct Problem {
    pub partition: PartitionId,
    pub kind: ProblemKind,
    pub offsets: Option<Range<i64>>,
    pub detail: String,
    /// The fact that mends it.
    remedy: Option<PartitionFact>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProblemKind {
    Missing,
    Short,
    Corrupt,
    Gap,
    /// Data that `repair` would put in the index.
    Unindexed,
    IndexLost,
    /// A segment that an earlier release stored without a fact that readers need.
    Outdated,
    /// Segments that are stored in the clear, although the topic's policy encrypts.
    Plaintext,
    /// A store or a key is not to be had, so nothing is known.
    Unchecked,
}

impl ProblemKind {
    pub const ALL: [Self; 9] = [
        Self::Missing,
        Self::Short,
        Self::Corrupt,
        Self::Gap,
        Self::Unindexed,
        Self::IndexLost,
        Self::Outdated,
        Self::Plaintext,
        Self::Unchecked,
    ];
    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Short => "short",
            Self::Corrupt => "corrupt",
            Self::Gap => "gap",
            Self::Unindexed => "unindexed",
            Self::IndexLost => "index_lost",
            Self::Outdated => "outdated",
            Self::Plaintext => "plaintext",
            Self::Unchecked => "unchecked",
        }
    }
}

impl Problem {
    pub fn of_half(id: &PartitionId, half: &DataObject) -> Self {
        let other = if half.name.revision.is_some() { ".log" } else { ".meta" };
        let detail = format!("{} has no {other}; copy it elsewhere before `gc` removes it", half.name.key(id));
        problem(id, ProblemKind::Missing, None, detail)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind.name().replace('_', " "), self.partition)?;
        if let Some(offsets) = &self.offsets {
            write!(f, ", offsets {} to {}", offsets.start, offsets.end - 1)?;
        }
        write!(f, ": {}", self.detail)
    }
}

pub struct Verify<'a> {
    pub index: &'a Index,
    pub reader: &'a Arc<Reader>,
    /// Whether to read, decrypt and scan every byte.
    pub deep: bool,
    pub parallel_segments: usize,
    /// Told of each stretch of bytes read, and answers how long to rest.
    pub pace: &'a (dyn Fn(u64) -> Duration + Sync),
}

#[derive(Default)]
pub struct Verified {
    pub segments: usize,
    pub problems: Vec<Problem>,
}

impl Verified {
    /// Records the facts that mend problems, and returns how many it mended.
    pub async fn mend(&mut self, index: &Index) -> Result<usize> {
        let before = self.problems.len();
        for problem in &self.problems {
            if let Some(fact) = problem.remedy {
                index.partition(&problem.partition).record_fact(fact).await?;
            }
        }
        self.problems.retain(|problem| problem.remedy.is_none());
        Ok(before - self.problems.len())
    }
}

type Fault = (ProblemKind, Error);

impl Verify<'_> {
    pub async fn partition(&self, id: &PartitionId) -> Verified {
        let mut verified = Verified::default();
        if let Err(error) = self.check_partition(id, &mut verified).await {
            verified.problems.push(problem(id, ProblemKind::Unchecked, None, error));
        }
        verified
    }

    async fn check_partition(&self, id: &PartitionId, verified: &mut Verified) -> Result<()> {
        let archive = &self.index.archive;
        let partition = self.index.partition(id);
        let inventory = archive.inventory(id).await?;
        if inventory.is_index_lost() {
            verified.problems.push(problem(id, ProblemKind::IndexLost, None, "`verify --repair` rebuilds it"));
            return Ok(());
        }
        let unindexed = repair::candidates(archive, &inventory).await?;
        verified.problems.extend(self.damaged_strays(&inventory).await?);
        drop(inventory);
        let view = partition.confirmed_view().await?;
        // Those that have been indexed since were uploads under way.
        for entry in
            unindexed.iter().filter(|entry| !view.copies_of(&entry.key).contains(entry) && !view.is_gone(&entry.key))
        {
            let detail =
                format!("{} is whole but not in the index; `verify --repair` adds it", layout::meta(id, entry));
            verified.problems.push(problem(id, ProblemKind::Unindexed, Some(entry.key.offsets()), detail));
        }
        let entries: Vec<Entry> = view.live().copied().collect();
        verified.segments = entries.len();
        let partition = &partition;
        let checks = stream::iter(entries).map(|entry| async move { self.segment(partition, entry).await });
        let checked = checks.buffered(self.parallel_segments).collect::<Vec<_>>().await.into_iter().flatten();
        let (plaintext, others): (Vec<_>, Vec<_>) = checked.partition(|it| it.kind == ProblemKind::Plaintext);
        verified.problems.extend(others.into_iter().chain(merged_plaintext(plaintext)));
        if !view.is_deleted() {
            let lineage = self.reader.lineage(partition, view, &Epochs::default()).await?;
            verified
                .problems
                .extend(lineage.gaps().map(|gap| problem(id, ProblemKind::Gap, Some(gap), "no segment has them")));
        }
        Ok(())
    }

    /// Data that the index lacks and a repair cannot add. No crash leaves a `.meta` or a `.log` in part.
    async fn damaged_strays(&self, inventory: &Inventory) -> Result<Vec<Problem>> {
        let id = &inventory.partition;
        let view = inventory.view_with_notes();
        let mut problems = Vec::new();
        for DataObject { store, name } in inventory.unindexed() {
            let deleted = view.tombstones_from(name.start).iter().map(|tombstone| tombstone.key);
            let mut known = deleted.chain(view.live_from(name.start).map(|entry| entry.key));
            if name.revision.is_none() || view.is_deleted() || known.any(|key| key.id == name.id) {
                continue;
            }
            let store = self.index.archive.store(store).await?;
            let key = name.key(id);
            let check = async {
                let envelope = store.read(&key).await.and_then(|bytes| Envelope::decode(&bytes));
                let entry = envelope.context(format_args!("{store}/{key}")).map_err(sort)?.entry;
                if repair::is_deleted(&view, &entry) { Ok(()) } else { check_size(&*store, id, &entry).await }
            };
            match check.await {
                Ok(()) | Err((ProblemKind::Missing, _)) => {}
                Err((kind, error)) => {
                    problems.push(problem(id, kind, None, format!("{error}; it is not in the index")))
                }
            }
        }
        Ok(problems)
    }

    async fn segment(&self, partition: &Arc<Partition>, entry: Entry) -> Vec<Problem> {
        let id = &partition.id;
        let offsets = entry.key.offsets();
        let (kind, error) = match self.check_copy(id, &entry).await {
            Ok((envelope, facts)) => {
                let view = partition.known();
                let plaintext = self.index.archive.check_encrypted(&id.topic, &envelope).err();
                let plaintext = plaintext.map(|error| problem(id, ProblemKind::Plaintext, Some(offsets), error));
                return facts
                    .into_iter()
                    .filter_map(|fact| missing_fact(id, &view, &entry, fact))
                    .chain(plaintext)
                    .collect();
            }
            Err(fault) => fault,
        };
        // It may have been deleted, moved or rekeyed since the listing.
        let is_replaced = |view: Arc<View>| view.get(&entry.key) != Some(&entry);
        if partition.confirmed_view().await.is_ok_and(is_replaced) {
            return Vec::new();
        }
        vec![problem(id, kind, Some(offsets), error)]
    }

    /// With the envelope come the facts that a deep check finds to be true of the segment.
    async fn check_copy(&self, id: &PartitionId, entry: &Entry) -> Result<(Envelope, Vec<PartitionFact>), Fault> {
        let archive = &self.index.archive;
        check_size(&*archive.store(entry.store).await.map_err(sort)?, id, entry).await?;
        let envelope = archive.envelope(id, entry).await.map_err(sort)?;
        tokio::time::sleep((self.pace)(envelope.contents_bytes())).await;
        let sealed = envelope.clone();
        let partition = id.clone();
        let setup = archive.setup();
        let meta = blocking(move || sealed.open(&partition, &setup.keys)).await.map_err(sort)?;
        let facts =
            if self.deep { self.read_through(id, &envelope, Arc::new(meta)).await.map_err(sort)? } else { Vec::new() };
        Ok((envelope, facts))
    }

    async fn read_through(&self, id: &PartitionId, envelope: &Envelope, meta: Arc<Meta>) -> Result<Vec<PartitionFact>> {
        let archive = &self.index.archive;
        let entry = envelope.entry;
        let store = archive.store(entry.store).await?;
        let key = layout::log(id, &entry.key, entry.attempt);
        let url = format!("{store}/{key}");
        let mut scanner = Box::new(Scanner::new(entry.key.offsets()));
        let mut block = 0;
        let mut chunks = checked_chunks(&*store, &key, envelope);
        while let Some(mut chunk) = chunks.try_next().await? {
            tokio::time::sleep((self.pace)(chunk.len() as u64)).await;
            let meta = meta.clone();
            let scan = blocking(move || {
                while !chunk.is_empty() {
                    scanner.feed(&meta.open_block(block, chunk.split_to(meta.stored_length(block)))?)?;
                    block += 1;
                }
                Ok((scanner, block))
            });
            (scanner, block) = scan.await.context(&url)?;
        }
        let scan = scanner.finish().context(&url)?;
        if scan.crc32c != meta.crc32c {
            bail!(DataLoss, "{url} does not have the checksum of the broker's file");
        }
        Ok(facts_of(&meta, &scan))
    }
}

fn facts_of(meta: &Meta, scan: &Scan) -> Vec<PartitionFact> {
    let Entry { key, origin, .. } = meta.entry;
    let max_timestamp = scan.max_timestamp.max(meta.entry.max_timestamp);
    let times = meta.misses_times_of(scan).then_some(PartitionFact::RecordTimes {
        start: key.start,
        end: key.end,
        max_timestamp,
    });
    let cleaned = scan.cleaned_until.filter(|_| origin == Origin::Plugin).map(PartitionFact::KafkaCleaned);
    times.into_iter().chain(cleaned).collect()
}

/// The first release recorded no facts. One is a problem only if readers go wrong without it.
fn missing_fact(id: &PartitionId, view: &View, entry: &Entry, fact: PartitionFact) -> Option<Problem> {
    let name = IndexName::Fact(fact);
    let effect = match fact {
        _ if view.knows(&name) || view.facts().replaces(&name, view.facts()) => return None,
        PartitionFact::RecordTimes { .. } => "lookups by time pass over some of these records",
        _ if view.live().all(|other| other.origin == Origin::Plugin) => return None,
        _ => "the log cleaner has removed some of these records, so the copies that `tier` made may show deleted keys",
    };
    let detail = format!("{effect}; `verify --deep --repair` mends that");
    Some(Problem { remedy: Some(fact), ..problem(id, ProblemKind::Outdated, Some(entry.key.offsets()), detail) })
}

/// A rule that was added late leaves every older segment in the clear, which is one problem and not thousands.
fn merged_plaintext(problems: Vec<Problem>) -> Option<Problem> {
    let count = problems.len();
    let end = problems.iter().filter_map(|problem| Some(problem.offsets.as_ref()?.end)).max()?;
    let first = problems.into_iter().next()?;
    let detail = format!("{} ({count} segments)", first.detail);
    Some(Problem { offsets: Some(first.offsets?.start..end), detail, ..first })
}

async fn check_size(store: &dyn Store, id: &PartitionId, entry: &Entry) -> Result<(), Fault> {
    let key = layout::log(id, &entry.key, entry.attempt);
    let actual = store.status(&key).await.map_err(sort)?.size;
    let expected = entry.stored_size;
    if actual != expected {
        let error = Error::new(Kind::DataLoss, format!("{store}/{key} has {actual} bytes, and should have {expected}"));
        return Err((if actual < expected { ProblemKind::Short } else { ProblemKind::Corrupt }, error));
    }
    Ok(())
}

fn sort(error: Error) -> Fault {
    let kind = match error.kind {
        Kind::NotFound => ProblemKind::Missing,
        Kind::DataLoss | Kind::Invalid => ProblemKind::Corrupt,
        _ => ProblemKind::Unchecked,
    };
    (kind, error)
}

fn problem(partition: &PartitionId, kind: ProblemKind, offsets: Option<Range<i64>>, detail: impl ToString) -> Problem {
    Problem { partition: partition.clone(), kind, offsets, detail: detail.to_string(), remedy: None }
}
