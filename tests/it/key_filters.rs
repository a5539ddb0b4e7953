//! Tests key filters: `cat --key` and `--header`, `coldlog index`, and what maintenance does to the filters.

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::support::{
    archive::Archive,
    kafka::{
        batch::{Format, Record, TRANSACTIONAL},
        log::Log,
        log_dir::write_partition,
    },
    node::Node,
    stores::{Stores, contains},
    wait::until,
};

const INDEXED: &str = "[[topics]]\nmatch = 'orders'\nindex_keys = true\nindex_headers = ['region']";

/// Writes the log to the node's log dir in segments that start at these offsets, and archives the closed ones.
async fn tier(node: &Node, log: &Log, base_offsets: &[i64]) {
    write_partition(&node.log_dir(), log, base_offsets);
    node.tier(&[]).await.succeeded();
}

/// Archives 12 segments of 100 records. The record at offset N has the key `key N`.
async fn tier_twelve_segments(node: &Node) {
    tier(node, &Log::with_records("orders", 1200), &Vec::from_iter((0..=1200).step_by(100))).await;
}

/// Checks that a search finds its record without a warning, and that every segment has a filter that the node can read.
async fn assert_found_by_filter(node: &Node, offset: i64) {
    let found = node.run(&["cat", "orders", "--key", &format!("key {offset}")]).await.succeeded();
    assert_eq!((found.offsets(), &*found.stderr), (vec![offset], ""));
    assert_eq!(node.run(&["index", "orders", "--json"]).await.succeeded().json()["indexed"], 0);
}

fn random_log(random: &mut StdRng) -> (Log, Vec<i64>) {
    let formats: Vec<Format> = Format::all().collect();
    let mut log = Log::new("orders");
    let mut base_offsets = vec![0];
    while base_offsets.len() <= 12 {
        let is_transactional = random.random_ratio(1, 4);
        let format = match is_transactional {
            true => Format { flags: TRANSACTIONAL, producer_id: 1, ..Format::PLAIN },
            false => formats[random.random_range(0..formats.len())],
        };
        if is_transactional {
            log.transact(1, 1);
        }
        let mut records = log.next_records(random.random_range(1..6));
        for Record { key, headers, .. } in &mut records {
            let mut text = |count| random.random_ratio(5, 6).then(|| Bytes::from(term(random.random_range(0..count))));
            *key = text(40);
            *headers = if format.magic == 2 { vec![("region", text(20)), ("trace", text(20))] } else { Vec::new() };
        }
        log.push(format, &records);
        base_offsets.extend(random.random_ratio(1, 3).then_some(log.end));
        if is_transactional {
            if random.random() {
                log.commit(1)
            } else {
                log.abort(1)
            };
        }
    }
    base_offsets.push(log.append(1).end);
    (log, base_offsets)
}

/// Returns a key or a header's value. Two of them differ only beyond the bytes that a filter hashes, and one is empty.
fn term(number: usize) -> String {
    match number {
        0 => String::new(),
        1 | 2 => format!("{}{number}", "x".repeat(5000)),
        _ => number.to_string(),
    }
}

#[tokio::test]
async fn a_search_by_filter_equals_a_scan() {
    let mut matches = 0;
    for seed in 0..3 {
        let mut random = StdRng::seed_from_u64(seed);
        let (log, base_offsets) = random_log(&mut random);
        let archive = Archive::directory().await;
        // The first segments get no filter, the next ones get one for keys only, and the last ones get both kinds.
        let rules = ["", "[[topics]]\nmatch = 'orders'\nindex_keys = true", INDEXED];
        for (rule, segments) in rules.into_iter().zip([3, 7, base_offsets.len()]) {
            tier(&archive.node().with(rule), &log, &base_offsets[..segments]).await;
        }
        let node = archive.node().with(INDEXED);
        let all = node.run(&["cat", "orders"]).await.succeeded().json_lines();
        for round in 0..24 {
            if round == 12 {
                assert_eq!(node.run(&["index", "orders", "--json"]).await.succeeded().json()["indexed"], 6);
            }
            let keys: Vec<String> = (0..random.random_range(0..3)).map(|_| term(random.random_range(0..12))).collect();
            let header = (keys.is_empty() || random.random_ratio(1, 5))
                .then(|| (["region", "trace"][random.random_range(0..2)], term(random.random_range(0..6))));
            let tail = random.random_ratio(1, 3).then_some(2);
            let is_wanted = |record: &&Value| {
                let headers = record["headers"].as_array().unwrap();
                (keys.is_empty() || keys.iter().any(|key| record["key"] == **key))
                    && header.iter().all(|(name, value)| headers.contains(&json!({ "key": name, "value": value })))
            };
            let mut expected: Vec<Value> = all.iter().filter(is_wanted).cloned().collect();
            expected.drain(..expected.len().saturating_sub(tail.unwrap_or(usize::MAX)));
            let mut flags: Vec<String> = keys.iter().map(|key| format!("--key={key}")).collect();
            flags.extend(header.iter().map(|(name, value)| format!("--header={name}={value}")));
            flags.extend(tail.map(|count| format!("--tail={count}")));
            let args: Vec<&str> = ["cat", "orders"].into_iter().chain(flags.iter().map(String::as_str)).collect();
            assert_eq!(node.run(&args).await.succeeded().json_lines(), expected, "seed {seed}, round {round}");
            matches += expected.len();
        }
    }
    assert!(matches > 100, "{matches}");
}

#[tokio::test]
async fn a_search_reads_only_the_segments_that_may_have_the_key() {
    let archive = Archive::directory().await;
    tier_twelve_segments(&archive.node()).await;
    let node = archive.node().with(INDEXED);
    let scan = node.run(&["cat", "orders", "--key", "key 550"]).await.exited(0, &["12 segments have no filter"]);
    assert_eq!(scan.offsets(), [550]);
    archive.node().run(&["index", "orders"]).await.exited(2, &["coldlog policy set orders index_keys=true"]);
    node.run(&["index", "missing"]).await.exited(1, &["no such topic"]);

    let index = async || node.run(&["index", "orders", "--json"]).await.succeeded().json();
    assert_eq!(index().await, json!({ "indexed": 12, "skipped": 0, "failed": 0, "filters": 1 }));
    assert_eq!(index().await, json!({ "indexed": 0, "skipped": 12, "failed": 0, "filters": 1 }));
    for key in archive.keys(".log").await.iter().filter(|key| !key.contains(&format!("/{:020}-", 500))) {
        archive.remove(key).await;
    }
    assert_found_by_filter(&node, 550).await;
    assert_eq!(node.run(&["cat", "orders", "--key-base64", "a2V5IDU1MQ=="]).await.succeeded().offsets(), [551]);
    node.run(&["cat", "orders", "--header", "region"]).await.exited(2, &["region=eu"]);
}

#[tokio::test]
async fn a_damaged_filter_changes_no_result_and_is_built_again() {
    let archive = Archive::directory().await;
    let node = archive.node().with(INDEXED);
    tier_twelve_segments(&node).await;
    let key = archive.key(".filter").await;
    let mut bytes = archive.get(&key).await.to_vec();
    bytes[500] ^= 1;
    archive.put(&key, bytes.into()).await;

    let found = node.run(&["cat", "orders", "--key", "key 7"]).await.exited(0, &["cannot use a key filter"]);
    assert_eq!(found.offsets(), [7]);
    node.run(&["index", "orders"]).await.succeeded();
    assert_found_by_filter(&node, 7).await;
}

#[tokio::test]
async fn filters_are_encrypted_and_follow_a_rekey_a_move_and_a_trim() {
    let stores = Stores::directories().await;
    let rule = |key| format!("{INDEXED}\nencryption_key = '{key}'");
    // So many keys need several pages.
    let log = Log::with_records("orders", 40_000);
    tier(&stores.node(&rule("main")), &log, &[0, 1000, 39_000, 39_900, 40_000]).await;
    stores.default.key(".pages").await;
    assert!(!contains(&stores.default.get(&stores.default.key(".filter").await).await, b"region"));

    stores.node(&rule("next")).run(&["rekey", "orders", "--to", "next"]).await.succeeded();
    let without_keys = stores.node("").without("keys.main").without("keys.next");
    without_keys.run(&["move", "orders", "--to", "vault"]).await.succeeded();
    stores.default.assert_no("filters/").await;
    let node = stores.node(&rule("renamed")).without("keys.main").without("keys.next").key("renamed", 2);
    assert_found_by_filter(&node, 1150).await;

    node.run(&["trim", "orders", "--before", "39000", "--yes"]).await.succeeded();
    node.run(&["gc", "--apply"]).await.succeeded();
    stores.vault.assert_no(".pages").await;
    assert_found_by_filter(&node, 39_950).await;
    node.run(&["trim", "orders", "--before", "40000", "--yes"]).await.succeeded();
    node.run(&["gc", "--apply"]).await.succeeded();
    stores.vault.assert_no("filters/").await;
}

#[tokio::test]
async fn a_sidecar_indexes_its_uploads_under_an_override_and_merges_the_filters() {
    let archive = Archive::directory().await;
    let node = archive.node();
    node.run(&["policy", "set", "orders", "index_keys=true", "index_headers=a, b"]).await.succeeded();
    let policy = node.run(&["policy", "orders", "--json"]).await.succeeded().json();
    assert_eq!(policy["topics"][0]["index_headers"], json!(["a", "b"]));
    let sidecar = archive.node().fast_polling("one").set("upkeep", "interval", "100ms").serve().await;
    sidecar.roll_at(&Log::with_records("orders", 1200), &Vec::from_iter((0..=1200).step_by(100))).await;

    until("the filters to be merged", async || archive.keys(".filter").await.len() == 1).await;
    assert_found_by_filter(&node, 1199).await;
}
