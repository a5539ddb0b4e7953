//! What a sidecar does by itself. Any number of them may do so at the same time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    delete::finish_deletes,
    retention,
    verify::{ProblemKind, Verify},
};
use crate::{
    error::{About, Error},
    index::Index,
    metrics::Metrics,
    policy::Policy,
    read::Reader,
};

/// Applies retention, and removes deleted data that is due: whose delete failed, or whose `keep_deleted` is over.
pub async fn round(index: &Index, reader: &Arc<Reader>) -> Vec<Error> {
    let (setup, mut errors) = (index.archive.setup(), Vec::new());
    let has_work = |policy: &Policy| policy.retention.is_set() || !policy.keep_deleted.is_zero();
    // Other partitions cost no request unless this process saw a delete left undone.
    let undone = index.known_partitions().into_iter().filter(|partition| partition.known().has_deleted_data());
    let mut partitions: BTreeMap<_, _> = undone.map(|partition| (partition.id.clone(), partition)).collect();
    if setup.policies.rules.iter().any(|rule| has_work(&rule.policy)) {
        let names = index.topic_names().await.map_err(|error| errors.push(error)).unwrap_or_default();
        for name in names.iter().filter(|name| has_work(&setup.policies.of(name))) {
            let named = index.partitions_named(name).await.map_err(|error| errors.push(error)).unwrap_or_default();
            partitions.extend(named.into_iter().map(|partition| (partition.id.clone(), partition)));
        }
    }
    for (id, partition) in &partitions {
        let tend = async {
            retention::enforce(&index.archive, reader, partition, partition.confirmed_view().await?).await?;
            finish_deletes(&index.archive, partition).await
        };
        errors.extend(tend.await.about(id).err());
    }
    errors
}

/// Verifies every byte of the archive once, at a gentle rate.
pub async fn scrub(index: &Index, reader: &Arc<Reader>, bytes_per_second: u64, metrics: &Metrics) -> Result<(), Error> {
    /// So that small segments do not become a flood of requests.
    const REQUEST_COSTS_BYTES: u64 = 256 << 10;
    let pace = |bytes: u64| Duration::from_secs_f64(bytes.max(REQUEST_COSTS_BYTES) as f64 / bytes_per_second as f64);
    let verify = Verify { index, reader, deep: true, parallel_segments: 1, pace: &pace };
    let mut found = 0;
    for partition in index.archive.all_partitions(None).await? {
        for problem in verify.partition(&partition).await.problems {
            tracing::error!("the scrub found a problem: {problem}");
            found += i64::from(problem.kind != ProblemKind::Unchecked);
            metrics.scrub_problems.set(metrics.scrub_problems.get().max(found));
        }
        tokio::time::sleep(pace(0)).await;
    }
    metrics.scrub_problems.set(found);
    Ok(())
}
