//! What a sidecar does by itself. Any number of them may do so at the same time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_common::error::{Context, Error};
use coldlog_format::kafka::PartitionId;

use super::{
    delete::{finish_deletes, is_kept},
    gc::GarbageCollector,
    retention,
    verify::{ProblemKind, Verify},
};
use crate::{
    index::{Index, Partition},
    metrics::Metrics,
    policy::{Policy, Settings},
    read::Reader,
};

const SWEEP_GRACE: Duration = Duration::from_secs(24 * 3600);

/// Applies retention, and removes deleted data that is due: whose delete failed, or whose `keep_deleted` is over.
/// `is_thorough` also looks for what other processes have kept, at the cost of listing every partition that may have some.
pub async fn round(index: &Index, reader: &Arc<Reader>, is_thorough: bool) -> Vec<Error> {
    let setup = index.archive.setup();
    let mut errors = Vec::new();
    let has_work = |policy: &Policy| policy.retention.is_set() || is_thorough && policy.keep_deleted.is_some();
    let has_data_due = |partition: &Arc<Partition>| {
        let keep_deleted = index.archive.policy(&partition.id.topic).keep_deleted;
        partition.known().tombstones_with_data().any(|tombstone| !is_kept(tombstone, keep_deleted))
    };
    let undone = index.known_partitions().into_iter().filter(has_data_due);
    let mut partitions: BTreeMap<_, _> = undone.map(|partition| (partition.id.clone(), partition)).collect();
    let is_overridden = index.archive.overrides().iter().any(|set| {
        let mut policy = Policy::default();
        policy.set(&set.key, &set.value).is_ok() && has_work(&policy)
    });
    if is_overridden || setup.policies.rules.iter().any(|rule| has_work(&rule.policy)) {
        let names = index.topic_names().await.map_err(|error| errors.push(error)).unwrap_or_default();
        for name in names.iter().filter(|name| has_work(&index.archive.policy(name))) {
            let named = index.partitions_named(name).await.map_err(|error| errors.push(error)).unwrap_or_default();
            partitions.extend(named.into_iter().map(|partition| (partition.id.clone(), partition)));
        }
    }
    for (id, partition) in &partitions {
        let tend = async {
            retention::enforce(&index.archive, reader, partition, partition.confirmed_view().await?).await?;
            finish_deletes(&index.archive, partition).await
        };
        errors.extend(tend.await.context(id).err());
    }
    errors
}

/// Removes what is certainly garbage, and returns how much. `is_own` picks this process's share of the partitions, and
/// is asked with None about what belongs to no partition.
pub async fn sweep(index: &Index, is_own: impl Fn(Option<&PartitionId>) -> bool) -> (usize, Vec<Error>) {
    let gc = GarbageCollector { index, grace: SWEEP_GRACE, is_unattended: true };
    let mut removed = 0;
    let mut errors = Vec::new();
    // A tombstone must outlast its data, in every store.
    let listed = async { index.archive.check_has_every_store().await.and(index.archive.all_partitions(None).await) };
    let partitions = match listed.await {
        Ok(partitions) => partitions,
        Err(error) => return (0, vec![error]),
    };
    let parts: Vec<Option<&PartitionId>> = partitions.iter().map(Some).chain([None]).filter(|it| is_own(*it)).collect();
    for part in parts {
        let sweep = async {
            let garbage = match part {
                Some(id) => gc.scan(id).await.context(id)?.garbage,
                None => gc.scan_abandoned_writes().await?,
            };
            for garbage in &garbage {
                gc.remove(garbage).await?;
                removed += 1;
            }
            Ok(())
        };
        errors.extend(sweep.await.err());
    }
    (removed, errors)
}

/// Verifies every byte of the archive once, at a gentle rate.
pub async fn scrub(index: &Index, reader: &Arc<Reader>, bytes_per_second: u64, metrics: &Metrics) -> Result<(), Error> {
    /// So that small segments do not become a flood of requests.
    const REQUEST_COSTS_BYTES: u64 = 256 << 10;
    let pace = |bytes: u64| Duration::from_secs_f64(bytes.max(REQUEST_COSTS_BYTES) as f64 / bytes_per_second as f64);
    let verify = Verify { index, reader, deep: true, parallel_segments: 1, pace: &pace };
    let mut found = BTreeMap::<&str, i64>::new();
    let gauge = |kind| metrics.scrub_problems.get_or_create_owned(&[("kind", kind)]);
    for partition in index.archive.all_partitions(None).await? {
        for problem in verify.partition(&partition).await.problems {
            tracing::error!("the scrub found a problem: {problem}");
            let count = found.entry(problem.kind.name()).or_default();
            let gauge = gauge(problem.kind.name());
            *count += 1;
            gauge.set(gauge.get().max(*count));
        }
        tokio::time::sleep(pace(0)).await;
    }
    for kind in ProblemKind::ALL.map(ProblemKind::name) {
        gauge(kind).set(found.get(kind).copied().unwrap_or(0));
    }
    Ok(())
}
