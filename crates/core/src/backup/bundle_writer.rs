//! Writes a bundle: first its data object, and then the manifest that makes it visible.

use std::sync::Arc;

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Result},
    runtime,
};
use coldlog_format::{
    kafka::{ClusterId, Topic},
    segment::{Batches, BlockEncoder, Bundle, BundleId, StoreId, layout},
};
use coldlog_store::{Filter, PART_BYTES, put_stream};
use futures::{StreamExt, stream};

use crate::{index::Archive, node::Node, policy::DEFAULT_STORE};

/// The age at which a data object without a manifest is no longer a write in progress.
const ORPHANED_AFTER_MS: i64 = 12 * 3600 * 1000;
/// The room that is reserved for each segment's `.meta`.
const META_BYTES: u64 = 1024;

/// Tells readers to look for bundles from now on.
pub async fn mark_started(archive: &Archive) -> Result<()> {
    archive.stores.get_checked(StoreId::DEFAULT).await?.put(layout::BACKUP_MARKER, Bytes::new()).await
}

/// Fails if the key or the store that the topic's policy names cannot be used.
pub async fn check_policy(archive: &Arc<Archive>, topic: &Topic) -> Result<()> {
    let setup = archive.setup.current();
    let policy = archive.setup.policy(topic);
    if let Some(name) = &policy.encryption_key {
        archive.admit_key(&setup, name).await?;
    }
    if policy.store != DEFAULT_STORE {
        archive.stores.check_marker_of(setup.store_named(&policy.store)?).await?;
    }
    Ok(())
}

/// Stores the batches as one bundle in the named store, compressed and encrypted as each topic's policy requires.
///
/// The partitions must have their `since-` markers. `writer` is the name of this process.
pub async fn write_bundle(
    node: &Node,
    cluster: &ClusterId,
    writer: &str,
    store: &str,
    mut all: Vec<Batches>,
) -> Result<()> {
    let archive = &node.archive;
    let setup = archive.setup.current();
    let target = setup.store_named(store)?;
    // The sort is stable, so a partition's segments stay in the order in which they were fetched.
    all.sort_by(|a, b| a.partition.cmp(&b.partition));
    let mut policies = Vec::with_capacity(all.len());
    for of_topic in all.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
        let topic = &of_topic[0].partition.topic;
        let policy = archive.setup.policy(topic);
        if let Some(name) = &policy.encryption_key {
            archive.admit_key(&setup, name).await?;
        }
        policies.extend(of_topic.iter().map(|_| (policy.zstd, policy.encryption_key.clone())));
    }
    let id = BundleId { at_ms: runtime::now_ms(), random: runtime::random() };
    let mut bundle = Bundle::new(id, writer.into(), archive.stores.identify(target).await?);
    let keys = setup.keys.clone();
    let encode = move || {
        let mut data = Vec::with_capacity(all.iter().map(|batches| batches.size() + META_BYTES).sum::<u64>() as usize);
        for (batches, (zstd, key_name)) in all.into_iter().zip(policies) {
            let partition = batches.partition.clone();
            let mut encoder = BlockEncoder::new(zstd)?;
            if let Some(name) = key_name {
                encoder = encoder.with_encryption(&keys, &name, &partition, &batches.key(), batches.size())?;
            }
            bundle.add(batches, encoder, &mut data).context(partition)?;
        }
        Ok((bundle.encode(), Bytes::from(data)))
    };
    let (manifest, data) = runtime::blocking(encode).await?;
    let parts = (0..data.len()).step_by(PART_BYTES).map(|at| Ok(data.slice(at..data.len().min(at + PART_BYTES))));
    put_stream(&*target.store, &layout::bundle_data(id), stream::iter(parts).boxed(), data.len() as u64).await?;
    // This comes last, so that a cluster that was replaced during the upload adds nothing.
    archive.admission.admit_writer(Some(cluster)).await?;
    setup.default.store.put(&layout::bundle_manifest(id), manifest).await
}

/// Deletes the data objects that a crash left without a manifest.
pub async fn delete_orphaned_data(archive: &Archive) -> Result<()> {
    let manifests = archive.stores.get_checked(StoreId::DEFAULT).await?.list(layout::BUNDLES, Filter::All).await?;
    for (_, named) in archive.stores.all_checked().await? {
        for name in named.store.list(layout::BUNDLE_DATA, Filter::All).await? {
            let is_old = BundleId::parse(&name).is_some_and(|id| runtime::now_ms() - id.at_ms > ORPHANED_AFTER_MS);
            if is_old && manifests.binary_search(&name).is_err() {
                named.store.delete(&format!("{}{name}", layout::BUNDLE_DATA)).await?;
            }
        }
    }
    Ok(())
}
