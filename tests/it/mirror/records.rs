//! Tests that each committed record reaches the table exactly once.

use std::time::Duration;

use coldlog::v1::Partition;
use iceberg::spec::Operation;

use super::fixture::{MirrorFixture, hex};
use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_mentions,
    kafka::{batch::Format, log::Log},
    proxy::{Fault, Op, on},
    stores::{ENCRYPTED_RULE, Stores},
};

#[tokio::test]
async fn a_row_has_its_records_bytes_and_position_in_every_batch_format() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("shop.orders-eu");
    let mut unusual = log.next_records(2);
    unusual[0].headers = vec![("trace", Some("t".into())), ("trace", None)];
    (unusual[1].key, unusual[1].value, unusual[1].timestamp) = (None, None, -1);
    log.push(Format::PLAIN, &unusual);
    Format::all().for_each(|format| _ = log.push(format, &log.next_records(3)));
    fixture.sidecar.roll(&log, 0..log.end).await.unwrap();

    assert_eq!(fixture.mirror("", &["shop.orders-eu"]).await["rows"], log.end);
    assert_eq!(fixture.mirror("", &["shop.*"]).await["rows"], 0);
    let table = fixture.table("shop_orders_eu");
    let rows = table.rows("kafka_topic kafka_partition kafka_timestamp kafka_key kafka_headers").await;
    let headers = "[{key: trace, value: 74}, {key: trace, value: null}]";
    assert_eq!(
        rows[..2],
        [
            format!("shop.orders-eu|0|2023-11-14T22:13:20Z|{}|{headers}", hex("key 0")),
            "shop.orders-eu|0|null|null|[]".into()
        ]
    );
    let value = |offset| if offset == 1 { "null".into() } else { hex(format!("record {offset} of epoch 0")) };
    assert_eq!(table.rows("kafka_value").await, (0..log.end).map(value).collect::<Vec<_>>());
    assert_eq!(table.partitioning(), ["day(kafka_timestamp)"]);
}

#[tokio::test]
async fn each_data_file_holds_one_table_partition_in_any_record_order() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for (days, files) in [(&[0, 0, 0][..], 1), (&[1, 1, 2], 3), (&[3, 4, 3], 5), (&[5, -1], 7)] {
        let start = log.end;
        let mut records = log.next_records(days.len() as i64);
        records.iter_mut().zip(days).for_each(|(record, day)| record.timestamp = day * 86_400_000);
        fixture.sidecar.roll(log.push(Format::PLAIN, &records), start..start + days.len() as i64).await.unwrap();
        fixture.mirror("", &["orders"]).await;
        assert_eq!(fixture.table("orders").total("data-files"), files);
    }
}

#[tokio::test]
async fn a_transaction_is_mirrored_once_its_commit_is_archived_and_an_aborted_one_is_skipped() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::with_records("orders", 2);
    log.transact(1, 2).abort(1).transact(2, 2).append(1);
    fixture.sidecar.roll(&log, 0..8).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(0..2).await;

    fixture.sidecar.roll(log.commit(2).append(1), 8..10).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets([0, 1, 5, 6, 7, 9]).await;
}

#[tokio::test]
async fn records_lost_to_retention_are_reported_and_a_gap_requires_skip_gaps() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.sidecar.roll_at(log.append(50), &[10, 20, 30]).await;
    fixture.sidecar.trim(&log, 20).await.unwrap();
    fixture.sidecar.copy(&log.segment(40..60)).await.unwrap();

    let blocked = fixture
        .try_mirror("", &["orders"])
        .await
        .exited(1, &["10 to 19", "retention", "30 to 39", "--skip-gaps"])
        .json();
    assert_eq!(
        (&blocked["tables"][0]["skipped_offsets"], &blocked["tables"][0]["complete"]),
        (&10.into(), &false.into())
    );
    fixture.table("orders").assert_offsets((0..10).chain(20..30)).await;
    fixture.mirror("", &["orders", "--skip-gaps"]).await;
    fixture.table("orders").assert_offsets((0..10).chain(20..30).chain(40..60)).await;
    let skips = fixture.table("orders_errors").rows("error_stage kafka_offset skipped_until error_cause").await;
    assert_eq!(
        skips,
        ["skipped|10|20|retention removed them before they were mirrored", "skipped|30|40|the archive has a gap"]
    );

    fixture.sidecar.copy(&log.segment(30..40)).await.unwrap();
    fixture.node("").run(&["resume", "--mirror", "--from", "earliest"]).await.succeeded();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets((0..10).chain(20..60)).await;
    assert_eq!(fixture.table("orders_errors").total("records"), 2);
}

#[tokio::test]
async fn concurrent_mirrors_with_overlapping_shares_write_each_record_and_bad_record_once() {
    let fixture = MirrorFixture::new().await;
    let first = Log::new("orders");
    let mut logs: Vec<Log> =
        (0..4).map(|partition| Log::of(Partition { partition, ..first.partition.clone() })).collect();
    let mut mirrors = Vec::new();
    for share in ["1/2", "2/2", "1/1"] {
        mirrors.push(fixture.start_mirror("", &["orders", "--format", "json", "--share", share]).await);
    }
    for round in 0..6 {
        for log in &mut logs {
            fixture.add_values(log, [format!(r#"{{"field{round}": 1}}"#), "junk".into()]).await;
        }
        fixture.await_rows("orders", round * 4 + 1).await;
        let node = mirrors.pop().unwrap().kill().await;
        mirrors.push(super::fixture::start_mirror(node, &["orders", "--format", "json"]).await);
    }
    fixture.await_rows("orders", 24).await;
    for mirror in mirrors {
        mirror.stop().await;
    }
    fixture.mirror("", &["orders", "--format", "json"]).await;
    for (table, first) in [("orders", 0), ("orders_errors", 1)] {
        fixture.table(table).assert_offsets((0..4).flat_map(|_| (first..12).step_by(2))).await;
    }
    assert_eq!(fixture.table("orders").columns().matches(":long").count(), 6);
}

#[tokio::test]
async fn a_share_mirrors_only_its_own_partitions() {
    let fixture = MirrorFixture::new().await;
    let first = Log::new("orders");
    for partition in 0..5 {
        fixture.add(&mut Log::of(Partition { partition, ..first.partition.clone() }), 1).await;
    }
    fixture.mirror("", &["orders", "--share", "2/3"]).await;
    assert_eq!(fixture.table("orders").rows("kafka_partition").await, ["1", "4"]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn the_reads_of_small_partitions_overlap_and_are_not_repeated() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let first = Log::new("orders").partition;
    let segment = |partition| Log::of(Partition { partition, ..first.clone() }).append(10).roll();
    archive.seed(&(0..40).map(segment).collect::<Vec<_>>()).await;
    let log_reads = || on(Op::Get, ".log");
    let _latency = proxy.always(log_reads(), Fault::Delay(Duration::from_millis(300)));
    let outcome = archive.node().run(&["mirror", "orders", "--once", "--json"]).await.succeeded();
    assert_eq!(outcome.json()["tables"][0]["rows"], 400);
    let traffic = proxy.settled_traffic().await;
    assert!(traffic.max_concurrent(log_reads()) >= 8);
    // A slow request may be hedged.
    assert!(traffic.count(log_reads()) < 60, "{} requests for 40 segments", traffic.count(log_reads()));
}

#[tokio::test]
async fn progress_follows_a_rollback_and_survives_the_expiry_of_the_mirrors_snapshots() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for _ in 0..2 {
        fixture.add(&mut log, 10).await;
        fixture.mirror("", &["orders"]).await;
    }
    let first = fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
    fixture.roll_back("orders", first);
    assert_eq!(fixture.mirror("", &["orders"]).await["rows"], 10);

    let metadata = fixture.table("orders").0;
    let mirror_snapshots: Vec<i64> = metadata.snapshots().map(|snapshot| snapshot.snapshot_id()).collect();
    fixture.add_foreign_snapshot("orders", 7, Operation::Replace, metadata.current_snapshot_id().unwrap());
    fixture.alter("orders", |table| Ok(table.remove_snapshots(&mirror_snapshots)));
    fixture.add(&mut log, 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(0..30).await;

    fixture.roll_back("orders", 7);
    fixture.try_mirror("", &["orders"]).await.exited(1, &["rolled back to a snapshot whose progress has expired"]);
    fixture.alter("orders", |table| table.remove_properties(&["coldlog.progress".into()]));
    fixture.try_mirror("", &["orders"]).await.exited(1, &["has no coldlog.progress"]);
}

#[tokio::test]
async fn a_recreated_topic_is_mirrored_from_its_start_after_the_old_topic_is_finished() {
    let fixture = MirrorFixture::new().await;
    let mut old = Log::new("orders");
    let mut new = Log::new("orders");
    fixture.add(&mut old, 2).await;
    fixture.mirror("", &["orders"]).await;
    fixture.add(&mut old, 1).await;
    fixture.add(new.elect(), 2).await;
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets([0, 0, 1, 1, 2]).await;
    fixture.mirror("[[tables]]\nname = 'fresh'\ntopics = 'orders'", &[]).await;
    fixture.table("fresh").assert_offsets(0..2).await;
}

#[tokio::test]
async fn an_unreadable_batch_is_written_whole_to_the_dead_letter_table() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::with_records("orders", 10);
    let mut swapped = log.next_records(4);
    swapped.swap(1, 2);
    log.push(Format::PLAIN, &swapped).append(10);
    fixture.sidecar.roll(&log, 0..24).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets((0..11).chain([12]).chain(14..24)).await;
    assert_eq!(
        fixture.table("orders_errors").rows("kafka_offset kafka_value").await,
        [format!("13|{}", hex(log.bytes(10..14)))]
    );
}

#[tokio::test]
async fn a_backfill_writes_files_near_the_target_size() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    log.fill(40 * MIB);
    fixture.sidecar.roll(&log, 0..log.end).await.unwrap();
    let properties = "write.target-file-size-bytes = 12_000_000, write.parquet.compression-codec = 'uncompressed'";
    fixture.mirror(&format!("[[tables]]\ntopics = 'orders'\nproperties = {{ {properties} }}"), &[]).await;
    let table = fixture.table("orders");
    let mut sizes: Vec<u64> =
        table.files(".parquet").iter().map(|file| file.metadata().unwrap().len() / 1_000_000).collect();
    sizes.sort();
    assert!(sizes.len() == 4 && sizes[1..].iter().all(|size| (12..=14).contains(size)), "{sizes:?}");
    table.assert_offsets(0..log.end).await;
}

#[tokio::test]
async fn arguments_that_would_mix_topics_or_formats_in_one_table_are_refused() {
    let fixture = MirrorFixture::new().await;
    for topic in ["a.b", "a-b", "a.b.errors"] {
        fixture.add(&mut Log::new(topic), 1).await;
    }
    fixture.try_mirror("", &["a.b", "a-b"]).await.exited(2, &["would both be kafka.a_b"]);
    fixture.try_mirror("", &["a?b"]).await.exited(2, &["would both be kafka.a_b"]);
    fixture.try_mirror("", &["a.b", "a.b.errors"]).await.exited(2, &["dead-letter table"]);
    fixture.mirror("", &["a.b"]).await;
    fixture.try_mirror("", &["a-b"]).await.exited(2, &["coldlog.named-for = a.b"]);
    fixture.try_mirror("", &["a.b", "--format", "json"]).await.exited(2, &["coldlog.format = raw"]);
    fixture.try_mirror("", &["a.b", "--format", "avro"]).await.exited(2, &["--registry"]);
    fixture.try_mirror("", &["absent"]).await.exited(1, &["no topic absent"]);
    assert!(fixture.table_if_any("absent").is_none());
    fixture.table("a_b").assert_offsets([0]).await;
}

#[tokio::test]
async fn an_encrypted_topic_requires_allow_plaintext_even_after_its_policy_has_changed() {
    let stores = Stores::directories().await;
    stores.node(ENCRYPTED_RULE).serve().await.roll(&Log::with_records("payments.eu", 10), 0..10).await.unwrap();
    for rules in [ENCRYPTED_RULE, ""] {
        let node = stores.node(rules);
        node.run(&["mirror", "payments.eu", "--once"]).await.exited(2, &["encrypted", "--allow-plaintext"]);
        let allowed = node.run(&["mirror", "payments.eu", "--once", "--json", "--allow-plaintext"]).await.succeeded();
        assert_eq!(allowed.json()["tables"][0]["rows"], 10);
        assert_mentions(&allowed.stderr, &["only for testing"]);
    }
}
