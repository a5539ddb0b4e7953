//! Once the faults stop, everything works, and the archive can be made clean.

use std::time::Duration;

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::{
    kafka::PartitionId,
    segment::{IndexName, layout::Tree},
};
use tokio::time::sleep;

use super::{
    actors::Actors,
    chance::{one_in, one_of},
    cluster::{Cluster, GRACE, STORES},
    operator,
};
use crate::{
    maintenance,
    maintenance::verify::{Problem, ProblemKind, Verify},
    node::Node,
};

pub async fn run(actors: &Actors<'_>) {
    let world = &actors.cluster.world;
    world.state.lock().fault_odds = 0;
    let recovered = recover(actors).await;
    world.expect(recovered.is_ok(), || format!("no progress with no faults: {recovered:?}"));
}

async fn recover(actors: &Actors<'_>) -> Result<()> {
    let cluster = actors.cluster;
    let before = actors.log.borrow().end();
    for _ in 0..2 {
        cluster.call(async |node| actors.tier(node).await).await.unwrap()?;
    }
    if actors.local_start.get() <= before {
        bail!(Unavailable, "the broker cannot delete what it rolled");
    }
    actors.compacted.tier(0).await;
    actors.compacted.read().await;
    for id in [&cluster.api, &cluster.kafka, &cluster.compacted] {
        let node = &cluster.new_process().await.node;
        maintenance::repair(&node.archive, id).await?;
        // `rekey` and `move` refuse a topic that was never archived.
        if cluster.world.state.lock().view(id).since_ms().is_some() {
            first_error(operator::rekey_topic(&node.index, id).await)?;
            // The objects of a killed move are removed only when the same move is run again.
            for store in STORES {
                first_error(operator::move_topic(&node.index, id, store).await)?;
            }
        }
        clean_up(actors, node, id).await?;
        if one_in(3) {
            lose_and_rebuild_the_index(actors, id).await?;
        }
    }
    read_everything(actors, &cluster.new_process().await.node).await?;
    purge(cluster, one_of(&[&cluster.api, &cluster.kafka, &cluster.compacted])).await
}

fn first_error(errors: Vec<Error>) -> Result<()> {
    errors.into_iter().next().map_or(Ok(()), Err)
}

/// Checks that a purge is refused within the grace period, and that a purge that faults interrupt can be finished.
async fn purge(cluster: &Cluster, id: &PartitionId) -> Result<()> {
    let world = &cluster.world;
    let live_keys = || world.state.lock().view(id).live().map(|entry| entry.key).collect::<Vec<_>>();
    let keys = live_keys();
    if keys.is_empty() {
        return Ok(());
    }
    let node = &cluster.new_process().await.node;
    let errors = operator::purge(&node.index, id, 1000 * GRACE).await;
    let is_refused = matches!(&errors[..], [error] if error.kind == Kind::Refused) && live_keys() == keys;
    world.expect(is_refused, || format!("{id} was purged within the grace period"));

    world.tell(id, |told| told.stored.clear());
    world.state.lock().fault_odds = 6;
    let errors = cluster.call(async |node| operator::purge(&node.index, id, GRACE).await).await;
    errors.iter().flatten().for_each(|error| cluster.check_error(error));
    world.state.lock().fault_odds = 0;

    first_error(operator::purge(&node.index, id, GRACE).await)?;
    world.tell(id, |told| told.deleted.extend(keys));
    maintenance::repair(&node.archive, id).await.map(drop)
}

async fn clean_up(actors: &Actors<'_>, node: &Node, id: &PartitionId) -> Result<()> {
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
    let verify = Verify {
        index: &node.index,
        reader: &node.reader,
        deep: true,
        parallel_segments: 2,
        pace: &|_| Duration::ZERO,
    };
    // Kafka's deletes leave true gaps, and only some processes have a policy that encrypts.
    let is_expected = |problem: &&Problem| matches!(problem.kind, ProblemKind::Gap | ProblemKind::Plaintext);
    if let Some(problem) = verify.partition(id).await.problems.iter().find(|problem| !is_expected(problem)) {
        bail!(DataLoss, "{problem}");
    }
    let state = actors.cluster.world.state.lock();
    let folder = Tree::Data.partition(id);
    let is_fact = |name: &str| matches!(IndexName::parse(name), Some(IndexName::Start(_) | IndexName::Fact(_)));
    let objects = (0..2).flat_map(|store| state.names_in(store, &folder)).filter(|name| !is_fact(name));
    let objects = objects.collect::<Vec<_>>();
    let segments = state.view(id).live().count();
    if objects.len() != 2 * segments {
        bail!(Unavailable, "for {segments} segments of {id}, these are left: {objects:?}");
    }
    Ok(())
}

async fn lose_and_rebuild_the_index(actors: &Actors<'_>, id: &PartitionId) -> Result<()> {
    let world = &actors.cluster.world;
    let folder = Tree::Index.partition(id);
    let (told, before) = {
        let mut state = world.state.lock();
        let kept = (state.told.remove(id).unwrap(), state.view(id));
        state.stores[0].retain(|key, _| !key.starts_with(&folder));
        kept
    };
    maintenance::repair(&actors.cluster.new_process().await.node.archive, id).await?;
    world.tell(id, |again| *again = told);
    let after = world.state.lock().view(id);
    let is_same = after.live().eq(before.live()) && after.facts().names_in_force().eq(before.facts().names_in_force());
    world.expect(is_same, || format!("the rebuilt index of {id} differs"));
    Ok(())
}

async fn read_everything(actors: &Actors<'_>, node: &Node) -> Result<()> {
    for key in actors.kafkas_segments() {
        actors.read_for_kafka(node, &key).await?;
    }
    actors.compacted.read().await;
    let mut offset = (0..).find(|offset| !actors.is_erased(*offset)).unwrap();
    while offset < actors.local_start.get() {
        // A committed fetch may stop at an open transaction.
        offset = actors.fetch(node, offset).await?.max(offset + 1);
    }
    Ok(())
}
