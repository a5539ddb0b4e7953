//! Fetches from every leader until a bundle is due.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use coldlog_common::{
    error::{Error, Kind},
    host_port::HostPort,
    runtime::{self, now_ms, with_timeout},
};
use coldlog_format::kafka::{LeaderEpoch, PartitionId};
use coldlog_kafka_client::{ClusterLayout, KafkaClient, RawFetch};
use futures::future::join_all;
use tokio::time::Instant;

use super::{REQUEST_TIMEOUT, cursor::Cursor};

/// The size at which a bundle is written before its time.
const BUNDLE_BYTES: u64 = 64 << 20;
/// How long a leader waits for more records before it answers.
const MAX_WAIT: Duration = Duration::from_millis(500);

/// Fetches into the cursors until the deadline, or until they hold a bundle's worth of bytes. Returns the partitions
/// that failed, and whether the bytes ended it.
pub async fn fetch_until<'a>(
    client: &KafkaClient,
    layout: &ClusterLayout,
    cursors: impl Iterator<Item = &'a mut Cursor>,
    deadline: Instant,
) -> (Vec<(PartitionId, Error)>, bool) {
    let mut failed = Vec::new();
    let mut by_leader = BTreeMap::<&HostPort, Vec<_>>::new();
    for cursor in cursors {
        let partition = layout.partition(&cursor.id);
        match partition.and_then(|it| Some((layout.brokers.get(&it.leader)?, it.leader_epoch))) {
            Some((leader, epoch)) => by_leader.entry(&leader.address).or_default().push((cursor, epoch)),
            None => failed.push((cursor.id.clone(), Error::new(Kind::Unavailable, "the partition has no leader"))),
        }
    }
    let bytes = AtomicU64::new(0);
    let fetches = by_leader.into_iter().map(|(leader, cursors)| fetch_from(client, leader, cursors, deadline, &bytes));
    failed.extend(join_all(fetches.collect::<Vec<_>>()).await.into_iter().flatten());
    (failed, bytes.into_inner() >= BUNDLE_BYTES)
}

async fn fetch_from(
    client: &KafkaClient,
    leader: &HostPort,
    mut cursors: Vec<(&mut Cursor, LeaderEpoch)>,
    deadline: Instant,
    bytes: &AtomicU64,
) -> Vec<(PartitionId, Error)> {
    let mut failed = Vec::new();
    // A response has room for only the first partitions' backlog, so the order must vary.
    let first = runtime::random() as usize % cursors.len();
    cursors.rotate_left(first);
    while !cursors.is_empty() && bytes.load(Ordering::Relaxed) < BUNDLE_BYTES {
        let request = |(cursor, leader_epoch): &(&mut Cursor, LeaderEpoch)| RawFetch {
            partition: cursor.id.clone(),
            leader_epoch: *leader_epoch,
            offset: cursor.position.next,
            last_epoch: cursor.position.last_epoch(),
        };
        let requests: Vec<RawFetch> = cursors.iter().map(request).collect();
        let began_ms = now_ms();
        let max_wait = deadline.saturating_duration_since(Instant::now()).min(MAX_WAIT);
        let mut results = with_timeout(REQUEST_TIMEOUT, client.fetch_raw(leader, &requests, max_wait)).await;
        let mut served = Vec::new();
        for (cursor, leader_epoch) in std::mem::take(&mut cursors) {
            let lacking = || Err(Error::new(Kind::Unavailable, "the leader's response lacks the partition"));
            let results = results.as_mut().map_err(|error| error.clone());
            let fetched =
                results.and_then(|all| all.remove(&(cursor.id.topic_id, cursor.id.number)).unwrap_or_else(lacking));
            match fetched.and_then(|fetched| cursor.apply(fetched, began_ms)) {
                Err(error) => failed.push((cursor.id.clone(), error)),
                Ok(_) if cursor.need.is_some() => {}
                Ok(0) => cursors.push((cursor, leader_epoch)),
                Ok(size) => {
                    bytes.fetch_add(size, Ordering::Relaxed);
                    served.push((cursor, leader_epoch));
                }
            }
        }
        cursors.append(&mut served);
        if Instant::now() >= deadline {
            break;
        }
    }
    failed
}
