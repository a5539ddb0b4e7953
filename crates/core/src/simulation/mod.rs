//! A seeded simulation of the real upload, `tier`, index, read, retention, move, rekey, repair and gc code.
//!
//! Several processes share two stores that fail before or after they act, delay, repeat and throttle requests, and list
//! in pages. A process can crash at any request. Time is simulated, and a seed decides everything, so it replays exactly:
//!
//! ```sh
//! COLDLOG_SEEDS=4711..4712 RUST_LOG=debug cargo test --bin coldlog simulation::seeds -- --nocapture
//! ```
//!
//! `promises` is checked after every change to a store, and each read against the broker's own log. Then the faults
//! stop, and the cluster has to make progress and end with a clean archive.

mod actors;
pub mod chance;
mod cluster;
mod compacted;
mod kafka;
mod log;
mod operator;
mod promises;
mod recovery;
mod store;

use std::{ops::Range, panic::catch_unwind};

use self::{actors::Actors, cluster::Cluster};

/// Each breaks one rule that the real code keeps, from outside it.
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
}

/// Gives a digest of every request, with its time and outcome.
fn run(seed: u64, bug: Option<Bug>) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let _chance = coldlog_common::runtime::simulated::begin(seed);
        let cluster = Cluster::start(bug).await;
        let actors = Actors::new(&cluster);
        actors.run().await;
        recovery::run(&actors).await;
        cluster.world.verdict()
    })
}

fn seeds_asked_for() -> Range<u64> {
    let Ok(range) = std::env::var("COLDLOG_SEEDS") else { return 0..200 };
    let (start, end) = range.split_once("..").expect("COLDLOG_SEEDS is START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn seeds() {
    if let Ok(filter) = tracing_subscriber::EnvFilter::try_from_default_env() {
        let _already_set = tracing_subscriber::fmt().with_env_filter(filter).without_time().try_init();
    }
    let seeds = seeds_asked_for();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let failures_from = |first| {
        let share = seeds.clone().skip(first).step_by(threads);
        share.filter(|seed| catch_unwind(|| run(*seed, None)).is_err()).take(5).collect::<Vec<_>>()
    };
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let shares: Vec<_> = (0..threads).map(|first| scope.spawn(move || failures_from(first))).collect();
        shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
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
    for (bug, broken_promise) in [
        (Bug::AcknowledgeBeforeTheIndexWrite, "is not in the index"),
        (Bug::DeleteWithNoTombstone, "lacks an object"),
        (Bug::TrimWithNoLogStart, "log start"),
        (Bug::FailedListingIsEmpty, "wrongly said"),
        (Bug::LogStartIgnoresEpochs, "is not in the index"),
        (Bug::StoreBackdatesObjects, "lacks an object"),
        (Bug::ElectionIsNotRecorded, "that an election replaced"),
        (Bug::KafkaStartIsNotRecorded, "that DeleteRecords erased"),
        (Bug::LogVersionIsNotRecorded, "readers lack"),
        (Bug::SecondClusterSendsNoId, "a second cluster"),
        (Bug::BrokerSendsNoHistory, "another log"),
    ] {
        let is_caught = |seed| {
            let complaint =
                catch_unwind(|| run(seed, Some(bug))).err().and_then(|panic| panic.downcast::<String>().ok());
            complaint.is_some_and(|complaint| complaint.contains(broken_promise))
        };
        assert!((0..1000).any(is_caught), "no seed catches {bug:?}");
    }
}
