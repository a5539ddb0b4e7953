//! Folds this process's bundles, applies retention to its partitions, and removes what the backup no longer needs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_common::error::{Context as _, Error, Kind, Result};
use coldlog_core::{
    backup::{Checkpoints, Folder, apply_retention, delete_orphaned_data, keeps_longer_than_kafka},
    key_filter::merge_indexed_topics,
    policy::RetentionLimits,
};
use coldlog_format::kafka::PartitionId;
use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::context::Context;

const PARALLEL_PARTITIONS: usize = 8;
/// The age up to which retention reuses the listing that the fold made.
const LISTING_TTL: Duration = Duration::from_secs(300);

/// Runs one pass. It continues after a failure, and returns the first one.
pub async fn run(context: &Context) -> Result<()> {
    let began = Instant::now();
    let node = &context.node;
    let archive = &node.archive;
    // Nothing expires while the cluster is unreachable, since its records may be all that is left of it.
    let cluster = context.layout().await?.id;
    node.control.refresh().await?;
    let members = context.members();
    let newest = Checkpoints(archive).newest().await?;
    let partitions = newest.iter().flat_map(|(_, checkpoint)| checkpoint.all_partitions());
    let limits: BTreeMap<PartitionId, RetentionLimits> =
        partitions.map(|(id, settings)| (id, settings.retention_of_copies())).collect();

    let listing = archive.objects.bundles.list().await?;
    let own: Vec<_> = listing.bundles.values().filter(|bundle| members.folds_for(&bundle.writer)).cloned().collect();
    let mut errors: Vec<Error> = listing.damaged.values().cloned().collect();
    drop(listing);
    let relies_on_tiering = |id: &PartitionId| {
        limits.get(id).is_some_and(|kafka| !keeps_longer_than_kafka(archive.setup.policy(&id.topic).retention, *kafka))
    };
    let folder = Folder {
        node,
        cluster: &cluster,
        spool_dir: &context.options.spool_dir,
        relies_on_tiering: &relies_on_tiering,
    };
    errors.extend(folder.fold(&own).await);
    tracing::debug!(bundles = own.len(), seconds = began.elapsed().as_secs(), "folded");
    drop(own);
    archive.objects.bundles.forget();

    let since = Some(began).max(Instant::now().checked_sub(LISTING_TTL));
    let expire = |(id, kafka): (PartitionId, RetentionLimits)| async move {
        let partition: Arc<_> = node.index.partition(&id);
        let apply = async { apply_retention(node, &partition, partition.full_view_since(since).await?, kafka).await };
        apply.await.context(format_args!("cannot apply retention to {id}")).err()
    };
    let own: Vec<_> = limits.into_iter().filter(|(id, _)| members.owns(id)).collect();
    let failures: Vec<_> = stream::iter(own).map(expire).buffer_unordered(PARALLEL_PARTITIONS).collect().await;
    errors.extend(failures.into_iter().flatten());
    errors.extend(merge_indexed_topics(&node.index, |id| members.owns(id)).await);
    if let Some((id, checkpoint)) = newest.filter(|_| members.is_first()) {
        errors.extend(Checkpoints(archive).thin(id, &checkpoint).await.err());
        errors.extend(delete_orphaned_data(archive).await.err());
    }
    // A pause postpones a fold on purpose.
    errors.into_iter().find(|error| error.kind != Kind::Deferred).map_or(Ok(()), Err)
}
