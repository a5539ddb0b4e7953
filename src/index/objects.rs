//! What the stores really hold, asked of them and never of the cache.

use std::time::Duration;

use futures::future::try_join_all;

use super::{Archive, Site};
use crate::{
    ambient::within,
    error::{About, Kind, Result, bail},
    kafka::PartitionId,
    segment::{
        Entry, Envelope, IndexName,
        layout::{self, Tree},
    },
    store::Filter,
};

/// A store that the topic does not use must not stop it.
pub(super) const WAIT_FOR_OTHER_STORES: Duration = Duration::from_secs(2);

impl Archive {
    pub async fn envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Envelope> {
        let (store, key) = (self.store(entry.store).await?, layout::meta(partition, entry));
        Envelope::decode_for(entry, &store.read(&key).await?).about(format_args!("{store}/{key}"))
    }

    /// None if it is missing or damaged.
    pub async fn sound_envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Option<Envelope>> {
        match self.envelope(partition, entry).await {
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
            envelope => envelope.map(Some),
        }
    }

    /// Whether the `.log` is there, at its size.
    pub async fn has_log(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let (store, key) = (self.store(entry.store).await?, layout::log(partition, &entry.key, entry.attempt));
        Ok(store.status_if_any(&key).await?.is_some_and(|status| status.size == entry.stored_size))
    }

    pub async fn is_intact(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let (envelope, has_log) =
            tokio::try_join!(self.sound_envelope(partition, entry), self.has_log(partition, entry))?;
        Ok(envelope.is_some() && has_log)
    }

    pub(super) async fn index_names(&self, partition: &PartitionId, filter: Filter<'_>) -> Result<Vec<IndexName>> {
        let (folder, mut names, mut unreadable) = (Tree::Index.partition(partition), Vec::new(), None);
        let take = &mut |name: &str| match IndexName::parse(name) {
            Some(name) => names.push(name),
            // Passing over it could hide a segment, or revive one.
            None if name.ends_with(".live") || name.ends_with(".gone") => unreadable = Some(name.to_owned()),
            None => tracing::debug!(folder, name, "ignoring a stray object"),
        };
        self.default_store().list_each(&folder, filter, take).await?;
        match unreadable {
            Some(name) => bail!(Refused, "{folder}{name} is an index entry that this release cannot read"),
            None => Ok(names),
        }
    }

    /// Whether any store has anything of a partition.
    pub(super) async fn has_data(&self, partition: &PartitionId) -> Result<bool> {
        let (setup, folder) = (self.setup(), &Tree::Data.partition(partition));
        let in_use = [&setup.default.name, &self.policy(&partition.topic).store];
        let has_data = |site: &Site| {
            let (store, is_in_use) = (site.store.clone(), in_use.contains(&&site.name));
            async move {
                let list = async { store.list(folder, Filter::All).await.map(|names| !names.is_empty()) };
                if is_in_use { list.await } else { Ok(within(WAIT_FOR_OTHER_STORES, list).await.unwrap_or(false)) }
            }
        };
        let listings: Vec<_> = setup.sites().map(|site| has_data(site)).collect();
        Ok(try_join_all(listings).await?.contains(&true))
    }
}
