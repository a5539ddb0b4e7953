//! Merges a partition's filters, so that their number grows with the logarithm of their size.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{
        StoreId,
        filter::{Filter, FilterName, MergeStep, Merger, SegmentDigest},
    },
};
use coldlog_store::{BufferPool, put_stream, split_into_parts};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};

use super::objects::{FilterListing, FilterTarget, ListedFilter, NewFilter};
use crate::index::{Index, Partition};

/// The most filters in one merge. Each takes up to 2 MiB of memory.
const MAX_INPUTS: usize = 32;
/// The size limit of a merge's inputs. Beyond it, a filter's pages would grow instead of their number.
const MAX_MERGED_BYTES: u64 = 2 << 30;
/// A filter is merged with the smaller ones unless it is this many times as large as all of them together.
const SIZE_RATIO: u64 = 4;
/// Filters up to this size are always merged.
const SMALL_FILTER_BYTES: u64 = 1 << 20;
/// Enough rounds to merge a billion filters.
const MAX_ROUNDS: usize = 6;

/// Returns the groups of filters to merge. The filters of a group have the same store and key.
fn plan(filters: &[ListedFilter]) -> Vec<Vec<ListedFilter>> {
    let mut alike = BTreeMap::<_, Vec<ListedFilter>>::new();
    for filter in filters.iter().filter(|filter| filter.name.bytes <= MAX_MERGED_BYTES / 2) {
        alike.entry((filter.store, filter.name.key_digest)).or_default().push(*filter);
    }
    let mut groups = Vec::new();
    for mut filters in alike.into_values() {
        filters.sort_by_key(|filter| filter.name.bytes);
        let mut smaller_bytes = 0;
        let mut count = 0;
        for (position, filter) in filters.iter().enumerate() {
            if filter.name.bytes <= SMALL_FILTER_BYTES.max(SIZE_RATIO * smaller_bytes) {
                count = position + 1;
            }
            smaller_bytes += filter.name.bytes;
        }
        let mut rest = &filters[..count];
        while rest.len() > 1 {
            let mut bytes = 0;
            let fits = |filter: &&ListedFilter| {
                bytes += filter.name.bytes;
                bytes <= MAX_MERGED_BYTES
            };
            let group: Vec<_> = rest.iter().take(MAX_INPUTS).take_while(fits).copied().collect();
            rest = &rest[group.len()..];
            groups.push(group);
        }
    }
    groups
}

/// Merges a partition's filters as far as their sizes call for it. Returns how many filters the partition then has.
pub async fn merge_filters(partition: &Arc<Partition>) -> Result<usize> {
    let mut filters = FilterListing::everywhere(partition).await?.filters;
    for _ in 0..MAX_ROUNDS {
        let groups = plan(&filters);
        if groups.is_empty() {
            break;
        }
        let stored = stored_segments(partition).await?;
        for group in groups {
            unless_merged(merge(partition, &group, &stored, None).await)?;
        }
        filters = FilterListing::everywhere(partition).await?.filters;
    }
    Ok(filters.len())
}

/// Merges the filters of the assigned partitions of each topic whose policy indexes something. Returns the errors.
pub async fn merge_indexed_topics(index: &Index, is_assigned: impl Fn(&PartitionId) -> bool) -> Vec<Error> {
    let setup = &index.archive.setup;
    let mut errors = Vec::new();
    if !setup.has_policy(|policy| !policy.indexed.is_empty()) {
        return errors;
    }
    let names = index.topic_names().await.map_err(|error| errors.push(error)).unwrap_or_default();
    for name in names.iter().filter(|name| !setup.policy(name).indexed.is_empty()) {
        let partitions = index.partitions_named(name).await.map_err(|error| errors.push(error)).unwrap_or_default();
        for partition in partitions {
            if is_assigned(&partition.id) {
                errors.extend(merge_filters(&partition).await.context(&partition.id).err());
            }
        }
    }
    errors
}

/// A change to the place or the encryption of filters, which follows the same change to their segments.
#[derive(Clone, Copy)]
pub(crate) enum FilterChange<'a> {
    Move(StoreId),
    Rekey(&'a str),
}

/// Moves or rekeys a partition's filters. It lists them again afterward, because a merge may have replaced some.
pub(crate) async fn change_filters(partition: &Arc<Partition>, change: FilterChange<'_>) -> Result<()> {
    for _ in 0..MAX_ROUNDS {
        let mut filters = FilterListing::everywhere(partition).await?.filters;
        filters.retain(|filter| match change {
            FilterChange::Move(store) => filter.store != store,
            FilterChange::Rekey(name) => {
                ![None, Some(name)].map(FilterName::digest_of_key).contains(&filter.name.key_digest)
            }
        });
        if filters.is_empty() {
            return Ok(());
        }
        let stored = stored_segments(partition).await?;
        for filter in filters {
            unless_merged(match change {
                FilterChange::Move(store) => match filter.move_to(partition, store).await {
                    Err(error) if error.kind == Kind::NotFound => filter.delete(partition, false).await,
                    moved => moved,
                },
                FilterChange::Rekey(name) => match filter.open(partition).await {
                    Err(error) if error.kind == Kind::Refused => delete_unusable(partition, filter, &error).await,
                    _ => merge(partition, &[filter], &stored, Some(name)).await,
                },
            })?;
        }
    }
    bail!(Unavailable, "new filters keep arriving; change the topic's policy first, and run this command again")
}

/// Ignores the failure to read a filter that another process has merged meanwhile.
fn unless_merged(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind == Kind::NotFound { Ok(()) } else { Err(error) })
}

/// Removes the deleted segments from a filter.
pub(crate) async fn rewrite_filter(partition: &Arc<Partition>, filter: ListedFilter) -> Result<()> {
    unless_merged(merge(partition, &[filter], &stored_segments(partition).await?, None).await)
}

/// Returns the segments that still have data. Call it after listing the filters, so that it has all that they cover.
async fn stored_segments(partition: &Arc<Partition>) -> Result<HashSet<SegmentDigest>> {
    Ok(partition.confirmed_view().await?.copies().iter().map(SegmentDigest::of).collect())
}

/// Replaces filters that have the same store and key with one filter of their `stored` segments.
async fn merge(
    partition: &Partition,
    group: &[ListedFilter],
    stored: &HashSet<SegmentDigest>,
    new_key_name: Option<&str>,
) -> Result<()> {
    let opened = try_join_all(group.iter().map(|listed| open_input(partition, *listed))).await?;
    let mut inputs = Vec::new();
    let mut filters = Vec::new();
    let mut target = None;
    for (listed, (filter, key_name)) in group.iter().zip(opened).filter_map(|(listed, it)| Some((*listed, it?))) {
        inputs.push((listed, filter.only_page().is_some()));
        filters.push(filter);
        target = Some(FilterTarget { store: listed.store, key_name });
    }
    let Some(mut target) = target else { return Ok(()) };
    let setup = partition.archive.setup.current();
    target.key_name = new_key_name.map(Into::into).or(target.key_name);
    let encryption = target.key_name.as_deref().map(|name| (&setup.keys, name));
    let merger = Merger::new(filters, |digest| stored.contains(&digest), &partition.id, encryption)?;
    if !merger.is_empty() {
        write_merged(partition, merger, &inputs, &target).await?;
    }
    try_join_all(inputs.into_iter().map(|(listed, is_one_page)| listed.delete(partition, is_one_page))).await.map(drop)
}

/// Opens a filter, or returns `None` if another process has merged it, if its key is missing, or if it was damaged.
async fn open_input(partition: &Partition, listed: ListedFilter) -> Result<Option<(Filter, Option<String>)>> {
    match listed.open(partition).await {
        Err(error) if matches!(error.kind, Kind::NotFound | Kind::Refused) => Ok(None),
        Err(error) if error.kind == Kind::DataLoss => delete_unusable(partition, listed, &error).await.map(|()| None),
        opened => opened.map(Some),
    }
}

async fn delete_unusable(partition: &Partition, listed: ListedFilter, error: &Error) -> Result<()> {
    tracing::warn!(partition = %partition.id, %error, "deleting an unusable key filter; `coldlog index` builds it again");
    listed.delete(partition, false).await
}

async fn write_merged(
    partition: &Partition,
    merger: Merger,
    inputs: &[(ListedFilter, bool)],
    target: &FilterTarget,
) -> Result<()> {
    let new = NewFilter::begin(partition, target).await?;
    let max_bytes = merger.max_page_bytes();
    let mut description = None;
    let mut page_bytes = 0;
    let next_chunk = |(mut merger, description): (Merger, _)| async move {
        let description: &mut Option<_> = description;
        loop {
            let step;
            (step, merger) = blocking(move || Ok((merger.step()?, merger))).await?;
            match step {
                MergeStep::Read { input, range } => {
                    let listed = inputs[input].0;
                    let read = listed.read_pages(partition, range).await;
                    if let Err(error) = read.and_then(|bytes| merger.supply(input, bytes)) {
                        // A merge deletes a filter's description before its pages.
                        let lacks_pages = error.kind == Kind::NotFound && listed.read(partition).await.is_ok();
                        if lacks_pages || error.kind == Kind::DataLoss {
                            delete_unusable(partition, listed, &error).await?;
                        }
                        return Err(error);
                    }
                }
                MergeStep::Write(bytes) => return Ok(Some((bytes, (merger, description)))),
                MergeStep::Finish => {
                    *description = Some(merger.finish()?);
                    return Ok(None);
                }
            }
        }
    };
    let chunks = stream::try_unfold((merger, &mut description), next_chunk);
    let chunks = chunks.inspect_ok(|bytes| page_bytes += bytes.len() as u64).boxed();
    if let Some(max_bytes) = max_bytes {
        let buffers = Arc::new(BufferPool::default()).for_upload();
        let parts = split_into_parts(chunks, max_bytes, &buffers);
        put_stream(&*new.store, &new.id.pages_key(&partition.id), parts, max_bytes).await?;
    } else {
        chunks.try_collect::<Vec<_>>().await?;
    }
    let unread = || Error::new(Kind::Unavailable, "the store stopped reading before the end of a key filter");
    new.publish(description.ok_or_else(unread)?, page_bytes).await
}

#[cfg(test)]
mod tests {
    use coldlog_format::segment::filter::FilterId;

    use super::*;

    fn sizes_of_groups(filters: &[(u64, u64)]) -> Vec<Vec<u64>> {
        let listed = |&(mib, key_digest): &(u64, u64)| ListedFilter {
            store: StoreId::DEFAULT,
            name: FilterName { id: FilterId { at_ms: 0, random: 0 }, bytes: mib << 20, key_digest },
        };
        let groups = plan(&filters.iter().map(listed).collect::<Vec<_>>());
        groups.iter().map(|group| group.iter().map(|filter| filter.name.bytes >> 20).collect()).collect()
    }

    #[test]
    fn filters_of_similar_size_and_the_same_key_are_merged_up_to_a_limit() {
        assert_eq!(sizes_of_groups(&[(100, 0), (2, 0), (2, 0), (16, 0)]), [[2, 2, 16]]);
        assert!(sizes_of_groups(&[(2, 0), (9, 0), (2, 1)]).is_empty());
        assert_eq!(sizes_of_groups(&[(900, 0), (900, 0), (900, 0), (1500, 0)]), [[900, 900]]);
        assert_eq!(sizes_of_groups(&[(1, 0); 40]).iter().map(Vec::len).collect::<Vec<_>>(), [32, 8]);
    }
}
