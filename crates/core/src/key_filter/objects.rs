//! Lists, reads, writes and deletes the objects of key filters.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result},
    runtime::{self, with_timeout},
};
use coldlog_format::{
    kafka::PartitionId,
    segment::{
        Entry, StoreId,
        filter::{BuiltFilter, Filter, FilterBuilder, FilterId, FilterName, StoredFilter},
        layout,
    },
};
use coldlog_store::{PART_BYTES, Store, put_stream};
use futures::{StreamExt, stream};

use crate::index::{Archive, Partition, UNUSED_STORE_TIMEOUT};

/// The store and the encryption key of a new filter.
#[derive(Clone)]
pub(crate) struct FilterTarget {
    pub store: StoreId,
    pub key_name: Option<String>,
}

/// A filter that a listing has found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ListedFilter {
    pub store: StoreId,
    pub name: FilterName,
}

/// The filters of one partition.
#[derive(Default)]
pub(crate) struct FilterListing {
    pub filters: Vec<ListedFilter>,
    /// The `.pages` objects that have no `.filter`, because their write is running or has failed.
    pub unpaired_pages: Vec<(StoreId, FilterId)>,
}

impl FilterListing {
    /// Lists a partition's filters in these stores.
    pub async fn of(archive: &Archive, id: &PartitionId, stores: impl IntoIterator<Item = StoreId>) -> Result<Self> {
        let mut listing = Self::default();
        for store in stores {
            let names = archive.stores.get(store).await?.list(&layout::filters(id), coldlog_store::Filter::All).await?;
            let filters: Vec<_> = names.iter().filter_map(|name| FilterName::parse(name)).collect();
            let is_unpaired = |id: &FilterId| filters.binary_search_by_key(id, |name| name.id).is_err();
            let pages = names.iter().filter_map(|name| FilterId::of_pages(name)).filter(is_unpaired);
            listing.unpaired_pages.extend(pages.map(|id| (store, id)));
            listing.filters.extend(filters.into_iter().map(|name| ListedFilter { store, name }));
        }
        Ok(listing)
    }

    /// Lists a partition's filters in every store. One that has none of its segments counts as empty if it is down.
    pub async fn everywhere(partition: &Arc<Partition>) -> Result<Self> {
        let Partition { archive, id, .. } = &**partition;
        let view = partition.view().await?;
        let own_copies = view.copies().iter().filter(|copy| !copy.key.is_attached());
        let mut stores: BTreeSet<StoreId> = own_copies.map(|copy| copy.store).collect();
        let mut listing = Self::of(archive, id, stores.clone()).await?;
        let setup = archive.setup.current();
        for store in setup.stores().filter_map(|named| named.known_id()).collect::<Vec<_>>() {
            if stores.insert(store)
                && let Ok(other) = with_timeout(UNUSED_STORE_TIMEOUT, Self::of(archive, id, [store])).await
            {
                listing.filters.extend(other.filters);
                listing.unpaired_pages.extend(other.unpaired_pages);
            }
        }
        Ok(listing)
    }
}

impl ListedFilter {
    /// Downloads the `.filter` object.
    pub async fn read(self, partition: &Partition) -> Result<StoredFilter> {
        let store = partition.archive.stores.get(self.store).await?;
        let key = self.name.key(&partition.id);
        StoredFilter::decode(&store.read(&key).await?).context(format_args!("{store}/{key}"))
    }

    /// Downloads and decrypts the `.filter` object. Also returns the name of its encryption key.
    pub async fn open(self, partition: &Partition) -> Result<(Filter, Option<String>)> {
        let stored = self.read(partition).await?;
        let setup = partition.archive.setup.current();
        let filter = stored.unpack(&partition.id, &setup.keys).context(self.name.key(&partition.id))?;
        Ok((filter, stored.key_name(&setup.keys).map(Into::into)))
    }

    /// Downloads a range of the `.pages` object.
    pub async fn read_pages(self, partition: &Partition, range: Range<u64>) -> Result<Bytes> {
        let store = partition.archive.stores.get(self.store).await?;
        store.read_range(&self.name.id.pages_key(&partition.id), range).await
    }

    /// Moves the filter's objects to another store as they are, which needs no key.
    pub async fn move_to(self, partition: &Partition, target: StoreId) -> Result<()> {
        let stores = &partition.archive.stores;
        let (from, to) = (stores.get(self.store).await?, stores.get(target).await?);
        let key = self.name.key(&partition.id);
        let description = from.read(&key).await?;
        let page_bytes = self.name.bytes.saturating_sub(description.len() as u64);
        if page_bytes > 0 {
            let read_part = |at| self.read_pages(partition, at..page_bytes.min(at + PART_BYTES as u64));
            let parts = stream::iter((0..page_bytes).step_by(PART_BYTES)).then(read_part).boxed();
            put_stream(&*to, &self.name.id.pages_key(&partition.id), parts, page_bytes).await?;
        }
        to.put(&key, description).await?;
        self.delete(partition, page_bytes == 0).await
    }

    /// Deletes the filter. It has no `.pages` object if `is_one_page` is true.
    pub async fn delete(self, partition: &Partition, is_one_page: bool) -> Result<()> {
        let store = partition.archive.stores.get(self.store).await?;
        store.delete(&self.name.key(&partition.id)).await?;
        if is_one_page { Ok(()) } else { store.delete(&self.name.id.pages_key(&partition.id)).await }
    }
}

/// A filter whose objects are being written.
pub(super) struct NewFilter<'a> {
    pub store: Arc<dyn Store>,
    pub id: FilterId,
    partition: &'a PartitionId,
    key_digest: u64,
}

impl<'a> NewFilter<'a> {
    pub async fn begin(partition: &'a Partition, target: &FilterTarget) -> Result<Self> {
        Ok(Self {
            store: partition.archive.stores.get(target.store).await?,
            id: FilterId { at_ms: runtime::now_ms(), random: runtime::random() },
            partition: &partition.id,
            key_digest: FilterName::digest_of_key(target.key_name.as_deref()),
        })
    }

    /// Writes the `.filter` object, which makes the filter visible.
    pub async fn publish(self, description: Bytes, page_bytes: u64) -> Result<()> {
        let name =
            FilterName { id: self.id, bytes: description.len() as u64 + page_bytes, key_digest: self.key_digest };
        self.store.put(&name.key(self.partition), description).await
    }
}

/// Stores the filter of one indexed segment, which is encrypted under the named key.
pub(crate) async fn write_filter(
    partition: &Partition,
    entry: Entry,
    builder: FilterBuilder,
    key_name: Option<String>,
) -> Result<()> {
    let target = FilterTarget { store: entry.store, key_name };
    let new = NewFilter::begin(partition, &target).await?;
    let setup = partition.archive.setup.current();
    let id = partition.id.clone();
    let finish = move || builder.finish(&id, &entry, target.key_name.as_deref().map(|name| (&setup.keys, name)));
    let BuiltFilter { description, pages } = runtime::blocking(finish).await?;
    if !pages.is_empty() {
        let parts =
            (0..pages.len()).step_by(PART_BYTES).map(|at| Ok(pages.slice(at..pages.len().min(at + PART_BYTES))));
        put_stream(&*new.store, &new.id.pages_key(&partition.id), stream::iter(parts).boxed(), pages.len() as u64)
            .await?;
    }
    new.publish(description, pages.len() as u64).await
}
