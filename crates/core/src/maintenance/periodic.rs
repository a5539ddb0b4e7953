//! The maintenance that a sidecar runs periodically: retention, garbage collection and scrubbing.
//!
//! Any number of sidecars may run it at the same time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_common::error::{Context, Error};
use coldlog_format::kafka::PartitionId;
use tokio::sync::Semaphore;

use super::{
    delete::{finish_deletes, is_kept},
    gc::{Garbage, GarbageCollector},
    retention,
    verify::{ProblemKind, Verifier},
};
use crate::{
    index::{Index, Partition},
    metrics::Metrics,
    policy::Policy,
    read::Reader,
};

/// The grace period of automatic garbage collection.
const SWEEP_GRACE: Duration = Duration::from_secs(24 * 3600);

/// Applies retention, and removes the data of deleted segments whose delete failed or whose `keep_deleted` has expired.
/// Returns the errors of the partitions that failed.
///
/// If `is_thorough` is true, it also lists every partition whose policy sets `keep_deleted`, to find
/// retained data that other processes marked as deleted.
pub async fn enforce_retention(index: &Index, reader: &Arc<Reader>, is_thorough: bool) -> Vec<Error> {
    let mut errors = Vec::new();
    let has_work = |policy: &Policy| policy.retention.is_set() || is_thorough && policy.keep_deleted.is_some();
    let has_data_due = |partition: &Arc<Partition>| {
        let keep_deleted = index.archive.setup.policy(&partition.id.topic).keep_deleted;
        partition.cached_view().tombstones_with_data().any(|tombstone| !is_kept(tombstone, keep_deleted))
    };
    let with_data_due = index.cached_partitions().into_iter().filter(has_data_due);
    let mut partitions: BTreeMap<_, _> = with_data_due.map(|partition| (partition.id.clone(), partition)).collect();
    if index.archive.setup.has_policy(has_work) {
        let names = index.topic_names().await.map_err(|error| errors.push(error)).unwrap_or_default();
        for name in names.iter().filter(|name| has_work(&index.archive.setup.policy(name))) {
            let named = index.partitions_named(name).await.map_err(|error| errors.push(error)).unwrap_or_default();
            partitions.extend(named.into_iter().map(|partition| (partition.id.clone(), partition)));
        }
    }
    for (id, partition) in &partitions {
        let maintain = async {
            retention::enforce(&index.archive, reader, partition, partition.confirmed_view().await?).await?;
            finish_deletes(&index.archive, partition).await
        };
        errors.extend(maintain.await.context(id).err());
    }
    errors
}

/// The result of one unattended garbage collection.
pub struct SweepResult {
    /// The number of objects that were removed.
    pub removed: usize,
    /// The errors of the steps that failed.
    pub errors: Vec<Error>,
}

/// Runs unattended garbage collection.
///
/// `is_assigned` selects this process's share of the partitions. It is called with `None` for the objects that belong
/// to no partition.
pub async fn sweep(index: &Index, is_assigned: impl Fn(Option<&PartitionId>) -> bool) -> SweepResult {
    let gc = GarbageCollector { index, grace: SWEEP_GRACE, is_unattended: true };
    let mut removed = 0;
    let mut errors = Vec::new();
    // Every store must be available, because a tombstone may be removed only after its data is gone from all stores.
    let listed = async {
        index.archive.stores.check_all_configured().await.and(index.archive.objects.all_partitions(None).await)
    };
    let partitions = match listed.await {
        Ok(partitions) => partitions,
        Err(error) => return SweepResult { removed: 0, errors: vec![error] },
    };
    let scopes: Vec<Option<&PartitionId>> =
        partitions.iter().map(Some).chain([None]).filter(|it| is_assigned(*it)).collect();
    for scope in scopes {
        let sweep = async {
            let garbage = match scope {
                Some(id) => gc.scan(id).await.context(id)?.garbage,
                None => gc.scan_abandoned_writes().await?,
            };
            for group in Garbage::groups(&garbage) {
                gc.remove(group).await?;
                removed += group.len();
            }
            Ok(())
        };
        errors.extend(sweep.await.err());
    }
    SweepResult { removed, errors }
}

/// Verifies every byte of the archive once at the given rate, and reports problems in the log and the metrics.
pub async fn scrub(index: &Index, reader: &Arc<Reader>, bytes_per_second: u64, metrics: &Metrics) -> Result<(), Error> {
    /// Each request counts as at least this many bytes, so that small segments do not cause a flood of requests.
    const MIN_BYTES_PER_REQUEST: u64 = 256 << 10;
    let pace = |bytes: u64| Duration::from_secs_f64(bytes.max(MIN_BYTES_PER_REQUEST) as f64 / bytes_per_second as f64);
    let verify = Verifier { index, reader, deep: true, segment_slots: Semaphore::new(1), pace: &pace };
    let mut counts = BTreeMap::<&str, i64>::new();
    let gauge = |kind| metrics.scrub_problems.get_or_create_owned(&[("kind", kind)]);
    for partition in index.archive.objects.all_partitions(None).await? {
        for problem in verify.partition(&partition).await.problems {
            tracing::error!("the scrub found a problem: {problem}");
            let count = counts.entry(problem.kind.name()).or_default();
            let gauge = gauge(problem.kind.name());
            *count += 1;
            gauge.set(gauge.get().max(*count));
        }
        tokio::time::sleep(pace(0)).await;
    }
    for kind in ProblemKind::ALL.map(ProblemKind::name) {
        gauge(kind).set(counts.get(kind).copied().unwrap_or(0));
    }
    Ok(())
}
