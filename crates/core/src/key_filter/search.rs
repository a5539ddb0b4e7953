//! Finds the offsets that a search must read, by leaving out the segments that filters rule out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    sync::Arc,
};

use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_format::{
    kafka::Offset,
    segment::{
        Entry, StoreId,
        filter::{RecordQuery, SegmentDigest},
    },
};
use futures::{StreamExt, stream};

use super::objects::{FilterListing, ListedFilter};
use crate::{index::Partition, read::Selection};

const PARALLEL_FILTERS: usize = 32;
/// How often the filters are listed, if merges keep deleting them before they are read.
const MAX_LISTINGS: usize = 3;

/// The part of a selection that may have matching records.
#[derive(Default)]
pub struct Candidates {
    /// The offsets to read, in ascending order.
    pub ranges: Vec<Range<Offset>>,
    /// The number of segments that are read because no filter covers them for this query.
    pub unfiltered_segments: usize,
    /// The errors of the filters that could not be used.
    pub errors: Vec<Error>,
}

/// Whether a segment may have a matching record, for each segment whose filter indexes a field of the query.
type Verdicts = HashMap<SegmentDigest, bool>;

/// Consults the filters of the selected segments.
pub async fn find_candidates(selection: &Selection, query: &RecordQuery) -> Candidates {
    let wanted = &selection.offsets;
    let mut segments = Vec::new();
    let mut owners = BTreeMap::<_, (Arc<Partition>, BTreeSet<StoreId>)>::new();
    for span in &selection.lineage.spans {
        let offsets = span.offsets.start.max(wanted.start)..span.offsets.end.min(wanted.end);
        if !offsets.is_empty() {
            let (owner, entry) = stored_copy(&selection.partition, span.entry);
            segments.push((offsets, SegmentDigest::of(&entry)));
            owners.entry(owner.id.clone()).or_insert((owner, BTreeSet::new())).1.insert(entry.store);
        }
    }
    let mut candidates = Candidates::default();
    let mut verdicts = Verdicts::new();
    for (owner, stores) in owners.into_values().filter(|_| !query.is_empty()) {
        candidates.errors.extend(consult_all(&owner, stores, query, &mut verdicts).await);
    }
    for (offsets, digest) in segments {
        let verdict = verdicts.get(&digest);
        candidates.unfiltered_segments += usize::from(verdict.is_none() && !query.is_empty());
        match candidates.ranges.last_mut() {
            _ if verdict == Some(&false) => {}
            Some(last) if last.end == offsets.start => last.end = offsets.end,
            _ => candidates.ranges.push(offsets),
        }
    }
    candidates
}

/// Returns the partition that stores a segment, and the segment's entry there. An attached segment's filter is with
/// the partition that it was restored from.
fn stored_copy(partition: &Arc<Partition>, entry: Entry) -> (Arc<Partition>, Entry) {
    let source = entry.key.is_attached().then(|| partition.attached_source(&entry.key)).flatten();
    match source.and_then(|(source, key)| Some((*source.cached_view().get(&key)?, source))) {
        Some((entry, source)) => stored_copy(&source, entry),
        None => (partition.clone(), entry),
    }
}

/// Adds the verdicts of a partition's filters, and returns the errors.
async fn consult_all(
    partition: &Partition,
    stores: BTreeSet<StoreId>,
    query: &RecordQuery,
    verdicts: &mut Verdicts,
) -> Vec<Error> {
    let mut errors = Vec::new();
    for _ in 0..MAX_LISTINGS {
        let listing = match FilterListing::of(&partition.archive, &partition.id, stores.clone()).await {
            Ok(listing) => listing,
            Err(error) => return vec![error],
        };
        errors.clear();
        let consult = |listed| consult(partition, listed, query);
        let mut results = stream::iter(listing.filters).map(consult).buffer_unordered(PARALLEL_FILTERS);
        while let Some(result) = results.next().await {
            for (digest, may_match) in result.map_err(|error| errors.push(error)).unwrap_or_default() {
                *verdicts.entry(digest).or_insert(true) &= may_match;
            }
        }
        if errors.iter().all(|error| error.kind != Kind::NotFound) {
            break;
        }
    }
    errors
}

async fn consult(
    partition: &Partition,
    listed: ListedFilter,
    query: &RecordQuery,
) -> Result<Vec<(SegmentDigest, bool)>> {
    let (filter, _) = listed.open(partition).await?;
    let field_sets: BTreeSet<_> = filter.segments().iter().map(|segment| &*segment.fields).collect();
    let conditions: BTreeMap<_, _> =
        field_sets.into_iter().map(|fields| (fields, query.conditions_on(fields))).collect();
    let mut found = BTreeMap::new();
    for &term in conditions.values().flatten().flatten().collect::<BTreeSet<_>>() {
        let page = match filter.only_page() {
            Some(page) => page,
            None => listed.read_pages(partition, filter.page_range(filter.page_of(term))).await?,
        };
        found.insert(term, filter.segments_with(term, page).context(listed.name.key(&partition.id))?);
    }
    let verdicts = filter.segments().iter().enumerate().filter_map(|(position, segment)| {
        let conditions = conditions.get(&*segment.fields).filter(|conditions| !conditions.is_empty())?;
        Some((segment.digest, conditions.iter().all(|terms| terms.iter().any(|term| found[term][position]))))
    });
    Ok(verdicts.collect())
}
