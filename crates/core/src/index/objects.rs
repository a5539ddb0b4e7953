//! What the stores really hold, asked of them and never of the cache.

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Context, Kind, Result, bail},
    runtime::within,
};
use coldlog_format::{
    kafka::{PartitionId, Topic},
    segment::{Entry, Envelope, IndexName, layout, layout::Tree},
};
use coldlog_store::{Filter, Store};
use futures::future::try_join_all;

use super::{Archive, Site};

/// A store that the topic does not use must not stop it.
pub(super) const WAIT_FOR_OTHER_STORES: Duration = Duration::from_secs(2);

impl Archive {
    pub async fn envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Envelope> {
        let store = self.store(entry.store).await?;
        let key = layout::meta(partition, entry);
        Envelope::decode_for(entry, &store.read(&key).await?).context(format_args!("{store}/{key}"))
    }

    /// None if it is missing or damaged.
    pub async fn sound_envelope(&self, partition: &PartitionId, entry: &Entry) -> Result<Option<Envelope>> {
        match self.envelope(partition, entry).await {
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::DataLoss) => Ok(None),
            envelope => envelope.map(Some),
        }
    }

    /// Fails for a segment that is stored in the clear, if the topic's policy encrypts.
    pub fn check_encrypted(&self, topic: &Topic, envelope: &Envelope) -> Result<()> {
        if let Some(key) = self.policy(topic).encryption_key.filter(|_| !envelope.is_encrypted()) {
            bail!(
                Refused,
                "the topic's policy encrypts with key `{key}`, but records that were uploaded without that rule are \
                 stored in the clear until their segments are deleted. Use kafka-delete-records.sh for the plugin's \
                 segments and `coldlog trim` for the others, up to the end of the last such segment"
            );
        }
        Ok(())
    }

    /// Whether the `.log` is there, at its size.
    pub async fn has_log(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let store = self.store(entry.store).await?;
        let key = layout::log(partition, &entry.key, entry.attempt);
        Ok(store.status_if_any(&key).await?.is_some_and(|status| status.size == entry.stored_size))
    }

    pub async fn is_intact(&self, partition: &PartitionId, entry: &Entry) -> Result<bool> {
        let (envelope, has_log) =
            tokio::try_join!(self.sound_envelope(partition, entry), self.has_log(partition, entry))?;
        Ok(envelope.is_some() && has_log)
    }

    pub(super) async fn index_names(&self, partition: &PartitionId, filter: Filter<'_>) -> Result<Vec<IndexName>> {
        let folder = Tree::Index.partition(partition);
        let mut names = Vec::new();
        let mut unreadable = None;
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

    /// The names in the partition's data folder in each store. A store that the topic does not use may fail.
    pub(super) async fn data_listings(&self, partition: &PartitionId) -> Result<Vec<(Arc<dyn Store>, Vec<String>)>> {
        let setup = self.setup();
        let folder = &Tree::Data.partition(partition);
        let in_use = [&setup.default.name, &self.policy(&partition.topic).store];
        let list = |site: &Site| {
            let store = site.store.clone();
            let is_in_use = in_use.contains(&&site.name);
            async move {
                let list = store.list(folder, Filter::All);
                let names =
                    if is_in_use { list.await? } else { within(WAIT_FOR_OTHER_STORES, list).await.unwrap_or_default() };
                Ok((store, names))
            }
        };
        try_join_all(setup.sites().map(|site| list(site)).collect::<Vec<_>>()).await
    }
}
