//! Tests that the commands' requests grow only with their work, and that requests for different partitions overlap.

use std::fs;

use coldlog::v1::Partition;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    kafka::{
        log::Log,
        log_dir::{segment_file, write_partition},
    },
    node::{Node, Outcome},
    proxy::{Fault, Matcher, Op, Proxy, Request, on},
    stores::Stores,
};

const RULE: &str = "[[topics]]\nmatch = 'orders'\nencryption_key = 'main'";

/// Writes a topic's partitions into the node's log dir. `fill` appends the one closed segment of each.
fn write_partitions(node: &Node, count: i32, fill: impl Fn(&mut Log)) {
    let first = Log::new("orders").partition;
    for partition in 0..count {
        let mut log = Log::of(Partition { partition, ..first.clone() });
        fill(&mut log);
        write_partition(&node.log_dir(), &log, &[0, log.end]);
    }
}

/// Archives one partition of `count` segments with ten records each.
async fn tier_segments(node: &Node, count: i64) {
    let base_offsets: Vec<i64> = (0..=count).map(|number| number * 10).collect();
    write_partition(&node.log_dir(), &Log::with_records("orders", count * 10), &base_offsets);
    node.tier(&[]).await.succeeded();
}

/// Runs a command, and holds its matching requests until eight of them are waiting. A command that sends them one at a
/// time never gets that far.
async fn run_overlapping(node: &Node, proxy: &Proxy, args: &[&str], matcher: impl Matcher) -> Outcome {
    let held = proxy.always(matcher, Fault::Hold);
    let (outcome, ()) = tokio::join!(node.run(args), async {
        held.await_hits(8).await;
        held.lift();
    });
    outcome.succeeded()
}

/// Matches a listing of one partition's index, or of a part of it.
fn lists_a_partition(request: &Request) -> bool {
    request.op == Op::List && request.key.split_once("index/").is_some_and(|(_, path)| path.split('/').count() > 3)
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_marker_of_a_long_transaction_is_searched_for_once() {
    const SEGMENTS: usize = 60;
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let mut base_offsets = vec![0];
    for number in 1..=SEGMENTS {
        log.transact(7, 1).transact(8, 1);
        if number == SEGMENTS {
            log.commit(7).abort(8);
        }
        base_offsets.push(log.end);
    }
    // The snapshots make the `.meta` objects too large for the cache, so that every search shows as requests.
    let node = archive.node().cache("8MiB", "0");
    let dir = write_partition(&node.log_dir(), &log, &base_offsets);
    for offset in &base_offsets {
        fs::write(segment_file(&dir, *offset, "snapshot"), vec![1; 512 * KIB]).unwrap();
    }
    node.tier(&[]).await.succeeded();
    proxy.reset_traffic();

    let printed = node.run(&["cat", "orders"]).await.succeeded();
    assert_eq!(printed.offsets(), Vec::from_iter((0..2 * SEGMENTS as i64).step_by(2)));
    // The object is read for each of the two searches, for read-ahead, and for the records. Repeating the searches for
    // each segment would take 60 reads of it on average.
    let reads = proxy.traffic().count(on(Op::Get, ".meta"));
    assert!((2 * SEGMENTS..8 * SEGMENTS).contains(&reads), "{reads}");
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_commands_overlap_the_requests_of_different_partitions() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(archive).await;
    let node = stores.node(RULE);
    // Each segment has two leader epochs, so that resolving its lineage needs its `.meta`.
    write_partitions(&node, 10, |log| _ = log.append(2).elect().append(2));
    node.tier(&[]).await.succeeded();
    let run = async |args: &[&str], op, part| run_overlapping(&node, &proxy, args, on(op, part)).await;

    let records = run(&["cat", "orders"], Op::Get, ".log").await.json_lines();
    let printed = records.iter().map(|record| ["partition", "offset"].map(|field| record[field].as_i64().unwrap()));
    assert!(printed.eq((0..10).flat_map(|partition| (0..4).map(move |offset| [partition, offset]))), "{records:?}");
    let restored = run(&["restore", "orders", "--into", "out", "--json"], Op::Get, ".log").await.json();
    let partitions = restored["partitions"].as_array().unwrap();
    assert!(partitions.iter().map(|restored| restored["partition"].as_i64().unwrap()).eq(0..10), "{restored}");

    run(&["cat", "orders", "--from", "2023-11-14T22:13:21Z"], Op::Get, ".log").await;
    for args in [&["ls", "orders"][..], &["verify"], &["doctor"], &["rekey", "orders", "--to", "next"]] {
        run(args, Op::Get, ".meta").await;
    }
    run(&["move", "orders", "--to", "vault"], Op::Get, ".log").await;
    let trimmed = run(&["trim", "orders", "--before", "4", "--yes", "--json"], Op::Put, ".gone").await.json();
    let partitions = trimmed["partitions"].as_array().unwrap();
    assert!(partitions.iter().map(|trimmed| trimmed["partition"].as_i64().unwrap()).eq(0..10), "{trimmed}");
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn cat_does_not_hold_large_segments_of_later_partitions() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let node = archive.node();
    write_partitions(&node, 3, |log| _ = log.fill(5 * MIB));
    node.tier(&[]).await.succeeded();
    proxy.reset_traffic();
    node.run(&["cat", "orders", "--format", "raw"]).await.succeeded();
    let traffic = proxy.traffic();
    let keys: Vec<&String> = traffic.matching(on(Op::Get, ".log")).map(|exchange| &exchange.request.key).collect();
    assert!(keys.len() >= 3 && keys.is_sorted(), "{keys:?}");
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_commands_do_not_list_the_index_for_each_segment() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(archive).await;
    let node = stores.node(RULE);
    tier_segments(&node, 18).await;
    let run = async |args: &[&str], code| {
        proxy.reset_traffic();
        let outcome = node.run(args).await.exited(code, &[]);
        let listings = proxy.traffic().count(lists_a_partition);
        assert!((1..=5).contains(&listings), "{args:?} listed the index {listings} times");
        outcome.json()
    };
    assert_eq!(run(&["rekey", "orders", "--to", "next", "--json"], 0).await["changed"], 18);
    assert_eq!(run(&["move", "orders", "--to", "vault", "--json"], 0).await["changed"], 18);
    stores.default.assert_no(".log").await;
    run(&["trim", "orders", "--before", "60", "--yes", "--json"], 0).await;
    assert_eq!(stores.vault.keys(".log").await.len(), 12);

    // This trim records its log start, and leaves the segments for `gc`.
    let refusal = proxy.always(on(Op::Put, ".gone"), Fault::Reply(403, ""));
    node.run(&["trim", "orders", "--before", "120", "--yes"]).await.exited(1, &[]);
    refusal.lift();
    run(&["gc", "--apply", "--grace", "0s", "--json"], 0).await;
    assert_eq!(stores.vault.keys(".log").await.len(), 6);

    stores.vault.remove(".log").await;
    assert_eq!(run(&["verify", "--json"], 1).await["problems"].as_array().unwrap().len(), 6);
}
