//! Finds the key filters that still describe deleted segments, and the pages that no filter uses.

use std::collections::HashSet;

use coldlog_common::{
    error::{Kind, Result},
    runtime,
};
use coldlog_format::segment::filter::SegmentDigest;

use super::scan::{Garbage, MINIMUM_AGE, Removal};
use crate::{
    index::{IndexView, Partition},
    key_filter::FilterListing,
};

/// Returns the garbage among a partition's filters. `view` must have been listed after them.
pub(super) async fn filter_garbage(
    partition: &Partition,
    listing: FilterListing,
    view: &IndexView,
) -> Result<Vec<Garbage>> {
    let id = &partition.id;
    let mut garbage = Vec::new();
    let stored: HashSet<_> =
        view.copies().iter().filter(|_| !listing.filters.is_empty()).map(SegmentDigest::of).collect();
    for listed in listing.filters {
        let (reason, removal) = match listed.read(partition).await {
            Ok(filter) if filter.segments().all(|digest| stored.contains(&digest)) => continue,
            Ok(filter) if !filter.segments().any(|digest| stored.contains(&digest)) => {
                ("key filter of deleted segments", Removal::Filter(id.clone(), listed))
            }
            // Without its key, the filter is left to a process that has the key.
            Ok(filter) if filter.unpack(id, &partition.archive.setup.current().keys).is_err() => continue,
            Ok(_) => ("key filter that is rewritten without deleted segments", Removal::FromFilter(id.clone(), listed)),
            Err(error) if error.kind == Kind::NotFound => continue,
            Err(error) if error.kind == Kind::DataLoss => ("damaged key filter", Removal::Filter(id.clone(), listed)),
            Err(error) => return Err(error),
        };
        garbage.push(Garbage { store: listed.store, key: listed.name.key(id), reason, removal });
    }
    for (store, filter) in listing.unpaired_pages {
        if runtime::now_ms().saturating_sub(filter.at_ms) >= MINIMUM_AGE.as_millis() as i64 {
            let key = filter.pages_key(id);
            garbage.push(Garbage { store, key, reason: "unfinished key filter", removal: Removal::Object });
        }
    }
    Ok(garbage)
}
