//! Checks a partition's index against its data objects. The check itself changes nothing.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::{Offset, PartitionId, epochs::Epochs},
    segment::{Entry, IndexName, LogScanner, Origin, PartitionFact, ScanResult, SegmentMeta, StoredMeta, layout},
};
use coldlog_store::Store;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::{relocate::checked_chunks, repair};
use crate::{
    index::{DataObject, Index, IndexView, Inventory, Partition},
    read::Reader,
};

/// The most segments of one partition that are being checked, or are waiting for a slot.
const PARALLEL_SEGMENTS: usize = 32;

/// A problem that a check found in a partition.
#[derive(Debug)]
pub struct Problem {
    /// The affected partition.
    pub partition: PartitionId,
    /// The category of the problem.
    pub kind: ProblemKind,
    /// The affected offsets, if they are known.
    pub offsets: Option<Range<Offset>>,
    /// A description for the operator.
    pub detail: String,
    /// A fact that fixes the problem when it is recorded.
    fix: Option<PartitionFact>,
}

/// The category of a problem.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProblemKind {
    /// An object does not exist.
    Missing,
    /// A `.log` object is smaller than its index entry says.
    Short,
    /// An object is too large, fails a checksum, or cannot be parsed.
    Corrupt,
    /// No segment has a range of offsets that readers expect.
    Gap,
    /// A complete copy is missing from the index. A repair adds it.
    Unindexed,
    /// The partition has data, but its index is lost.
    IndexLost,
    /// An earlier release stored the segment without a fact that readers need.
    Outdated,
    /// Segments are stored unencrypted, although the topic's policy requires encryption.
    Plaintext,
    /// The check could not run, for example because a store or a key is unavailable.
    Unchecked,
}

impl ProblemKind {
    /// Every kind of problem.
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

    /// Returns the name that the JSON output and the metrics use.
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
    /// Returns the problem for a `.log` or `.meta` object that lacks its counterpart.
    pub fn unpaired_object(id: &PartitionId, object: &DataObject) -> Self {
        let other = if object.name.revision.is_some() { ".log" } else { ".meta" };
        let detail = format!("{} has no {other}; copy it elsewhere before `gc` removes it", object.name.key(id));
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

/// Checks partitions of the archive.
pub struct Verifier<'a> {
    /// The archive's index.
    pub index: &'a Index,
    /// Resolves each partition's lineage, to find gaps.
    pub reader: &'a Arc<Reader>,
    /// If true, the check reads, decrypts and validates every byte.
    pub deep: bool,
    /// Has one permit for each segment that may be checked at the same time. All partitions share the permits.
    pub segment_slots: Semaphore,
    /// Called with the size of each read. It returns how long to sleep, which limits the rate.
    pub pace: &'a (dyn Fn(u64) -> Duration + Sync),
}

/// The result of checking one partition.
#[derive(Default)]
pub struct VerifyResult {
    /// The number of segments that were checked.
    pub segments: usize,
    /// The problems that were found.
    pub problems: Vec<Problem>,
}

impl VerifyResult {
    /// Fixes the problems that only need a fact to be recorded, removes them from the list, and returns their number.
    pub async fn fix_problems(&mut self, index: &Index) -> Result<usize> {
        let before = self.problems.len();
        for problem in &self.problems {
            if let Some(fact) = problem.fix {
                index.partition(&problem.partition).record_fact(fact).await?;
            }
        }
        self.problems.retain(|problem| problem.fix.is_none());
        Ok(before - self.problems.len())
    }
}

/// The reason why a copy failed its check.
struct CheckFailure {
    kind: ProblemKind,
    error: Error,
}

/// A copy that passed its check.
struct CheckedCopy {
    envelope: StoredMeta,
    /// The facts that a deep check derived from the records.
    facts: Vec<PartitionFact>,
}

impl Verifier<'_> {
    /// Checks one partition. An error that stops the check is reported as a problem.
    pub async fn partition(&self, id: &PartitionId) -> VerifyResult {
        let mut verified = VerifyResult::default();
        if let Err(error) = self.check_partition(id, &mut verified).await {
            verified.problems.push(problem(id, ProblemKind::Unchecked, None, error));
        }
        verified
    }

    async fn check_partition(&self, id: &PartitionId, verified: &mut VerifyResult) -> Result<()> {
        let archive = &self.index.archive;
        let partition = self.index.partition(id);
        let inventory = archive.objects.inventory(id).await?;
        if inventory.is_index_lost() {
            verified.problems.push(problem(
                id,
                ProblemKind::IndexLost,
                None,
                "run `verify --repair` to rebuild the index",
            ));
            return Ok(());
        }
        let unindexed = repair::indexable_copies(archive, &inventory).await?;
        verified.problems.extend(self.find_damaged_unindexed(&inventory).await?);
        drop(inventory);
        let view = partition.confirmed_view().await?;
        // A copy that has been indexed since the first listing was an upload in progress.
        for entry in unindexed
            .iter()
            .filter(|entry| !view.copies_of(&entry.key).contains(entry) && !view.has_tombstone(&entry.key))
        {
            let detail = format!(
                "{} is complete but not in the index; run `verify --repair` to add it",
                layout::meta(id, entry)
            );
            verified.problems.push(problem(id, ProblemKind::Unindexed, Some(entry.key.offsets()), detail));
        }
        let entries: Vec<Entry> = view.own_segments().copied().collect();
        verified.segments = entries.len();
        let partition = &partition;
        let checked = self.check_segments(partition, &view, entries).await.into_iter();
        let (plaintext, others): (Vec<_>, Vec<_>) = checked.partition(|it| it.kind == ProblemKind::Plaintext);
        verified.problems.extend(others.into_iter().chain(merge_plaintext_problems(plaintext)));
        if !view.is_deleted() {
            let lineage = self.reader.lineage(partition, view, &Epochs::default()).await?;
            verified.problems.extend(
                lineage.gaps().map(|gap| problem(id, ProblemKind::Gap, Some(gap), "no segment has these offsets")),
            );
        }
        Ok(())
    }

    /// Finds unindexed copies that are damaged, which a repair cannot add. A crash never leaves a partly written
    /// `.meta` or `.log`, so such copies are not just leftovers of an interrupted upload.
    async fn find_damaged_unindexed(&self, inventory: &Inventory) -> Result<Vec<Problem>> {
        let id = &inventory.partition;
        let view = inventory.combined_view();
        let mut problems = Vec::new();
        for DataObject { store, name } in inventory.unindexed() {
            let deleted = view.tombstones_starting_at(name.start).iter().map(|tombstone| tombstone.key);
            let mut known = deleted.chain(view.live_starting_at(name.start).map(|entry| entry.key));
            if name.revision.is_none() || view.is_deleted() || known.any(|key| key.id == name.id) {
                continue;
            }
            let store = self.index.archive.stores.get(store).await?;
            let key = name.key(id);
            let check = async {
                let envelope = store.read(&key).await.and_then(|bytes| StoredMeta::decode(&bytes));
                let entry = envelope.context(format_args!("{store}/{key}")).map_err(classify)?.entry;
                if repair::is_deleted(&view, &entry) { Ok(()) } else { check_size(&*store, id, &entry).await }
            };
            match check.await {
                Ok(()) | Err(CheckFailure { kind: ProblemKind::Missing, .. }) => {}
                Err(CheckFailure { kind, error }) => {
                    problems.push(problem(id, kind, None, format!("{error}; the object is not in the index")))
                }
            }
        }
        Ok(problems)
    }

    /// Checks these segments of the view, and returns their problems in order.
    async fn check_segments(&self, partition: &Arc<Partition>, view: &IndexView, entries: Vec<Entry>) -> Vec<Problem> {
        let id = &partition.id;
        let is_plugin_only = entries.iter().all(|entry| entry.origin == Origin::Plugin);
        let check = |entry: Entry| async move {
            let _slot = self.segment_slots.acquire().await;
            let problems = self.check_copy(id, &entry).await.map(|CheckedCopy { envelope, facts }| {
                let plaintext = self.index.archive.setup.check_encrypted(&id.topic, &envelope).err();
                let plaintext =
                    plaintext.map(|error| problem(id, ProblemKind::Plaintext, Some(entry.key.offsets()), error));
                let missing = facts.into_iter().filter_map(|fact| missing_fact(id, view, is_plugin_only, &entry, fact));
                missing.chain(plaintext).collect::<Vec<_>>()
            });
            (entry, problems)
        };
        let checked: Vec<_> = stream::iter(entries).map(check).buffered(PARALLEL_SEGMENTS).collect().await;
        // A segment that failed may have been deleted, moved or rekeyed since the listing.
        let has_failures = checked.iter().any(|(_, problems)| problems.is_err());
        let current = if has_failures { partition.confirmed_view().await.ok() } else { None };
        let is_replaced = |entry: &Entry| current.as_ref().is_some_and(|view| view.get(&entry.key) != Some(entry));
        let problems_of = |(entry, problems): (Entry, Result<_, CheckFailure>)| match problems {
            Ok(problems) => problems,
            Err(_) if is_replaced(&entry) => Vec::new(),
            Err(CheckFailure { kind, error }) => vec![problem(id, kind, Some(entry.key.offsets()), error)],
        };
        checked.into_iter().flat_map(problems_of).collect()
    }

    /// Checks the objects of one copy.
    async fn check_copy(&self, id: &PartitionId, entry: &Entry) -> Result<CheckedCopy, CheckFailure> {
        let archive = &self.index.archive;
        // A bundled `.log` is directly followed by its `.meta`, so the read of that shows a truncation.
        if !entry.is_bundled() {
            check_size(&*archive.stores.get(entry.store).await.map_err(classify)?, id, entry).await?;
        }
        let envelope = archive.objects.envelope(id, entry).await.map_err(classify)?;
        tokio::time::sleep((self.pace)(envelope.contents_bytes())).await;
        let sealed = envelope.clone();
        let partition = id.clone();
        let setup = archive.setup.current();
        let meta = blocking(move || sealed.unpack(&partition, &setup.keys)).await.map_err(classify)?;
        let facts =
            if self.deep { self.scan_log(id, &envelope, Arc::new(meta)).await.map_err(classify)? } else { Vec::new() };
        Ok(CheckedCopy { envelope, facts })
    }

    /// Reads and validates a whole `.log`, and returns the facts that its records imply.
    async fn scan_log(
        &self,
        id: &PartitionId,
        envelope: &StoredMeta,
        meta: Arc<SegmentMeta>,
    ) -> Result<Vec<PartitionFact>> {
        let archive = &self.index.archive;
        let entry = envelope.entry;
        let store = archive.stores.get(entry.store).await?;
        let objects = archive.objects.locate(id, &entry).await?;
        let key = &objects.log_key;
        let url = format!("{store}/{key}");
        let mut scanner = Box::new(LogScanner::new(entry.key.offsets()));
        let mut block = 0;
        let mut chunks = match entry.is_bundled() {
            true => stream::once(store.read_range(key, objects.log_range(0..entry.stored_size))).boxed(),
            false => checked_chunks(&*store, key, envelope).boxed(),
        };
        while let Some(mut chunk) = chunks.try_next().await? {
            tokio::time::sleep((self.pace)(chunk.len() as u64)).await;
            let meta = meta.clone();
            let scan = blocking(move || {
                while !chunk.is_empty() {
                    scanner
                        .feed(&meta.decode_block(block, chunk.split_to(meta.stored_length(block).min(chunk.len())))?)?;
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

/// Returns the facts that a scan of the segment's records implies: timestamps that its `.meta` misses, and records that
/// the log cleaner removed from one of the plugin's segments.
fn facts_of(meta: &SegmentMeta, scan: &ScanResult) -> Vec<PartitionFact> {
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

/// Returns a problem if the fact is not recorded and readers need it. The first release recorded no facts.
fn missing_fact(
    id: &PartitionId,
    view: &IndexView,
    is_plugin_only: bool,
    entry: &Entry,
    fact: PartitionFact,
) -> Option<Problem> {
    let name = IndexName::Fact(fact);
    let effect = match fact {
        _ if view.contains(&name) || view.facts().supersedes(&name, view.facts()) => return None,
        PartitionFact::RecordTimes { .. } => "lookups by time skip some of these records",
        _ if is_plugin_only => return None,
        _ => "the log cleaner has removed some of these records, so the copies that `tier` made may show deleted keys",
    };
    let detail = format!("{effect}; run `verify --deep --repair` to fix this");
    Some(Problem { fix: Some(fact), ..problem(id, ProblemKind::Outdated, Some(entry.key.offsets()), detail) })
}

/// Merges a partition's plaintext problems into one. Enabling encryption late leaves every older segment unencrypted,
/// which would otherwise be thousands of problems.
fn merge_plaintext_problems(problems: Vec<Problem>) -> Option<Problem> {
    let count = problems.len();
    let end = problems.iter().filter_map(|problem| Some(problem.offsets.as_ref()?.end)).max()?;
    let first = problems.into_iter().next()?;
    let detail = format!("{} ({count} segments)", first.detail);
    Some(Problem { offsets: Some(first.offsets?.start..end), detail, ..first })
}

async fn check_size(store: &dyn Store, id: &PartitionId, entry: &Entry) -> Result<(), CheckFailure> {
    let key = layout::log(id, &entry.key, entry.attempt);
    let actual = store.status(&key).await.map_err(classify)?.size;
    let expected = entry.stored_size;
    if actual != expected {
        let error = Error::new(Kind::DataLoss, format!("{store}/{key} has {actual} bytes, and should have {expected}"));
        let kind = if actual < expected { ProblemKind::Short } else { ProblemKind::Corrupt };
        return Err(CheckFailure { kind, error });
    }
    Ok(())
}

fn classify(error: Error) -> CheckFailure {
    let kind = match error.kind {
        Kind::NotFound => ProblemKind::Missing,
        Kind::DataLoss | Kind::Invalid => ProblemKind::Corrupt,
        _ => ProblemKind::Unchecked,
    };
    CheckFailure { kind, error }
}

fn problem(
    partition: &PartitionId,
    kind: ProblemKind,
    offsets: Option<Range<Offset>>,
    detail: impl ToString,
) -> Problem {
    Problem { partition: partition.clone(), kind, offsets, detail: detail.to_string(), fix: None }
}
