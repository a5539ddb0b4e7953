//! A deterministic simulation of the real upload, `tier`, backup, index, read, retention, move, rekey, repair, gc and
//! purge code.
//!
//! Several processes share two stores. The stores fail before or after a request takes effect, delay, repeat and
//! throttle requests, and return listings in pages. A process can crash at any request. Time is simulated and all
//! randomness comes from a seed, so a failure replays exactly:
//!
//! ```sh
//! COLDLOG_SEEDS=4711..4712 RUST_LOG=debug cargo test --lib simulation::seeds -- --nocapture
//! ```
//!
//! The invariants are checked after every change to a store, and each read is compared with the broker's own log. The
//! faults then stop, and the cluster must make progress and end with an archive that has no garbage.

mod backup;
mod cluster;
mod compacted;
mod invariants;
mod kafka;
mod log;
mod operator;
mod random;
mod recovery;
mod store;
mod workload;

use std::{ops::Range, panic::catch_unwind};

use self::{cluster::Cluster, workload::Workload};

/// A bug that a test plants to show that the simulation detects it. Each bug is injected through the simulated stores
/// or brokers, so the real code is unchanged.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    AcknowledgeBeforeTheIndexWrite,
    DeleteWithNoTombstone,
    TrimWithNoLogStart,
    FailedListingIsEmpty,
    LogStartIgnoresEpochs,
    StoreBackdatesObjects,
    ElectionIsNotRecorded,
    KafkaStartIsNotRecorded,
    LogVersionIsNotRecorded,
    SecondClusterSendsNoId,
    BrokerSendsNoHistory,
    FoldedSegmentIsNotIndexed,
}

/// Runs one seed, and returns a hash of every request with its time and outcome. Panics if an invariant was violated.
fn run(seed: u64, bug: Option<Bug>) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let _simulation = coldlog_common::runtime::simulated::begin(seed);
        let cluster = Cluster::start(bug).await;
        let workload = Workload::new(&cluster);
        workload.run().await;
        recovery::run(&workload).await;
        cluster.environment.finish()
    })
}

fn selected_seeds() -> Range<u64> {
    let Ok(range) = std::env::var("COLDLOG_SEEDS") else { return 0..200 };
    let (start, end) = range.split_once("..").expect("COLDLOG_SEEDS is START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn seeds() {
    if let Ok(filter) = tracing_subscriber::EnvFilter::try_from_default_env() {
        let _ = tracing_subscriber::fmt().with_env_filter(filter).without_time().try_init();
    }
    let seeds = selected_seeds();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let failures_from = |first| {
        let assigned = seeds.clone().skip(first).step_by(threads);
        assigned.filter(|seed| catch_unwind(|| run(*seed, None)).is_err()).take(5).collect::<Vec<_>>()
    };
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || failures_from(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(!seeds.is_empty() && failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let digests: Vec<u64> = (0..10).map(|seed| run(seed, None)).collect();
    assert_eq!((0..10).map(|seed| run(seed, None)).collect::<Vec<_>>(), digests);
    assert!(digests.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, expected_violation) in [
        (Bug::AcknowledgeBeforeTheIndexWrite, "is not in the index"),
        (Bug::DeleteWithNoTombstone, "lacks an object"),
        (Bug::TrimWithNoLogStart, "log start"),
        (Bug::FailedListingIsEmpty, "wrongly reported"),
        (Bug::LogStartIgnoresEpochs, "is not in the index"),
        (Bug::StoreBackdatesObjects, "lacks an object"),
        (Bug::ElectionIsNotRecorded, "that an election replaced"),
        (Bug::KafkaStartIsNotRecorded, "that DeleteRecords erased"),
        (Bug::LogVersionIsNotRecorded, "readers lack"),
        (Bug::SecondClusterSendsNoId, "a second cluster"),
        (Bug::BrokerSendsNoHistory, "came from another log"),
        (Bug::FoldedSegmentIsNotIndexed, "the backup lost"),
    ] {
        let is_caught = |seed| {
            let message = catch_unwind(|| run(seed, Some(bug))).err().and_then(|panic| panic.downcast::<String>().ok());
            message.is_some_and(|message| message.contains(expected_violation))
        };
        assert!((0..1000).any(is_caught), "no seed catches {bug:?}");
    }
}
