//! The fault-free phase at the end of a run. It checks that every operation succeeds and that all garbage can be
//! removed.

use std::time::Duration;

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{
    kafka::{Offset, PartitionId},
    segment::{IndexName, layout::Tree},
};
use tokio::time::sleep;

use super::{
    cluster::{Cluster, GRACE, STORES},
    operator,
    random::{one_in, one_of},
    workload::Workload,
};
use crate::{
    maintenance,
    maintenance::verify::{Problem, ProblemKind, Verifier},
    node::Node,
};

pub async fn run(workload: &Workload<'_>) {
    let environment = &workload.cluster.environment;
    environment.state.lock().fault_odds = 0;
    let recovered = recover(workload).await;
    environment
        .expect(recovered.is_ok(), || format!("recovery failed although the faults have stopped: {recovered:?}"));
}

async fn recover(workload: &Workload<'_>) -> Result<()> {
    let cluster = workload.cluster;
    let before = workload.log.borrow().end();
    for _ in 0..2 {
        cluster.call(async |node| workload.tier(node).await).await.unwrap()?;
    }
    if workload.local_start.get() <= before {
        bail!(Unavailable, "the broker is still not allowed to delete its uploaded segments");
    }
    workload.compacted.tier(0).await;
    workload.compacted.read().await;
    workload.backed_up.recover().await?;
    for id in cluster.partitions() {
        let node = &cluster.new_process().await.node;
        maintenance::repair(&node.archive, id).await?;
        // `rekey` and `move` refuse a topic that was never archived.
        if cluster.environment.state.lock().view(id).since_ms().is_some() {
            first_error(operator::rekey_topic(&node.index, id).await)?;
            // The objects of a killed move are removed only when the same move is run again.
            for store in STORES {
                first_error(operator::move_topic(&node.index, id, store).await)?;
            }
        }
        clean_up(workload, node, id).await?;
        if one_in(3) {
            lose_and_rebuild_the_index(workload, id).await?;
        }
    }
    read_everything(workload, &cluster.new_process().await.node).await?;
    purge(cluster, one_of(&cluster.partitions())).await
}

fn first_error(errors: Vec<Error>) -> Result<()> {
    errors.into_iter().next().map_or(Ok(()), Err)
}

/// Checks that a purge is refused within the grace period, and that a purge that faults interrupt can be finished.
async fn purge(cluster: &Cluster, id: &PartitionId) -> Result<()> {
    let environment = &cluster.environment;
    let live_keys = || environment.state.lock().view(id).live().map(|entry| entry.key).collect::<Vec<_>>();
    let keys = live_keys();
    if keys.is_empty() {
        return Ok(());
    }
    let node = &cluster.new_process().await.node;
    let errors = operator::purge(&node.index, id, 1000 * GRACE).await;
    let is_refused = matches!(&errors[..], [error] if error.kind == Kind::Refused) && live_keys() == keys;
    environment.expect(is_refused, || format!("{id} was purged within the grace period"));

    environment.update_expected(id, |expected| expected.stored.clear());
    environment.state.lock().fault_odds = 6;
    let errors = cluster.call(async |node| operator::purge(&node.index, id, GRACE).await).await;
    errors.iter().flatten().for_each(|error| cluster.check_error(error));
    environment.state.lock().fault_odds = 0;

    first_error(operator::purge(&node.index, id, GRACE).await)?;
    environment.update_expected(id, |expected| expected.deleted.extend(keys));
    maintenance::repair(&node.archive, id).await.map(drop)
}

/// Runs `gc` until it finds nothing, and then checks that only the objects of live segments remain.
async fn clean_up(workload: &Workload<'_>, node: &Node, id: &PartitionId) -> Result<()> {
    for round in 0.. {
        sleep(2 * GRACE).await;
        let collected = operator::collect_garbage(&node.index, id, GRACE).await;
        first_error(collected.errors)?;
        match collected.found {
            0 => break,
            _ if round > 4 => bail!(Unavailable, "gc never ends"),
            _ => {}
        }
    }
    let verify = Verifier {
        index: &node.index,
        reader: &node.reader,
        deep: true,
        segment_slots: tokio::sync::Semaphore::new(2),
        pace: &|_| Duration::ZERO,
    };
    // Kafka's deletes leave real gaps, and only some processes have a policy that encrypts.
    let is_expected = |problem: &&Problem| matches!(problem.kind, ProblemKind::Gap | ProblemKind::Plaintext);
    if let Some(problem) = verify.partition(id).await.problems.iter().find(|problem| !is_expected(problem)) {
        bail!(DataLoss, "{problem}");
    }
    let state = workload.cluster.environment.state.lock();
    let prefix = Tree::Data.partition(id);
    let is_fact = |name: &str| matches!(IndexName::parse(name), Some(IndexName::Start(_) | IndexName::Fact(_)));
    let objects = (0..2).flat_map(|store| state.names_in(store, &prefix)).filter(|name| !is_fact(name));
    let objects = objects.collect::<Vec<_>>();
    let segments = state.view(id).live().count();
    if objects.len() != 2 * segments {
        bail!(Unavailable, "for {segments} segments of {id}, these are left: {objects:?}");
    }
    Ok(())
}

/// Deletes the partition's index, and checks that a repair rebuilds the same one.
async fn lose_and_rebuild_the_index(workload: &Workload<'_>, id: &PartitionId) -> Result<()> {
    let environment = &workload.cluster.environment;
    let prefix = Tree::Index.partition(id);
    let expected = environment.state.lock().expected.remove(id).unwrap();
    let before = environment.state.lock().view(id);
    environment.state.lock().stores[0].retain(|key, _| !key.starts_with(&prefix));
    maintenance::repair(&workload.cluster.new_process().await.node.archive, id).await?;
    environment.update_expected(id, |current| *current = expected);
    let after = environment.state.lock().view(id);
    let is_same =
        after.live().eq(before.live()) && after.facts().effective_names().eq(before.facts().effective_names());
    environment.expect(is_same, || format!("the rebuilt index of {id} differs"));
    Ok(())
}

async fn read_everything(workload: &Workload<'_>, node: &Node) -> Result<()> {
    for key in workload.plugin_segments() {
        workload.read_for_kafka(node, &key).await?;
    }
    workload.compacted.read().await;
    workload.backed_up.read().await;
    let mut offset = (0..).map(Offset).find(|offset| !workload.is_erased(*offset)).unwrap();
    while offset < workload.local_start.get() {
        // A read-committed fetch may make no progress at an open transaction, so always advance by at least one.
        offset = workload.fetch(node, offset).await?.max(offset + 1);
    }
    Ok(())
}
