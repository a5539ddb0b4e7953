//! Tests a mirror whose table has records that an unclean leader election then replaces. tests/kafka covers the same
//! with real brokers.

use iceberg::spec::{MAIN_BRANCH, Snapshot, Summary};
use serde_json::{Value, json};

use super::fixture::{MirrorFixture, hex};
use crate::support::{
    kafka::{
        log::Log,
        log_dir::{topic_id_text, write_partition},
    },
    wait::until,
};

/// Mirrors offsets 0 to 19 and then 20 to 39. Returns the log of a replica that has only the first 30 records.
async fn mirror_past_a_replica(fixture: &MirrorFixture) -> Log {
    let mut log = Log::new("orders");
    fixture.add(&mut log, 20).await;
    fixture.mirror("", &["orders"]).await;
    let replica = log.append(10).clone();
    fixture.sidecar.roll(log.append(10), 20..40).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    replica
}

fn values(offsets: std::ops::Range<i64>, epoch: i32) -> impl Iterator<Item = String> {
    offsets.map(move |offset| hex(format!("record {offset} of epoch {epoch}")))
}

async fn assert_values(fixture: &MirrorFixture, expected: impl Iterator<Item = String>) {
    let mut found = fixture.table("orders").rows("kafka_value").await;
    let mut expected: Vec<String> = expected.collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[tokio::test]
async fn a_divergence_stops_the_mirror_and_a_rollback_to_the_named_snapshot_repairs_the_table() {
    let fixture = MirrorFixture::new().await;
    let mut replica = mirror_past_a_replica(&fixture).await;
    fixture.add(replica.elect(), 20).await;

    let first = fixture.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
    let advice = format!("roll kafka.orders back to snapshot {first}");
    fixture
        .try_mirror("", &["orders"])
        .await
        .exited(1, &["orders-0", "offsets 30 to 39", "--accept-divergence", &advice]);
    assert_values(&fixture, values(0..40, 0)).await;

    fixture.roll_back("orders", first);
    fixture.mirror("", &["orders"]).await;
    assert_values(&fixture, values(0..30, 0).chain(values(30..50, 1))).await;
}

#[tokio::test]
async fn an_accepted_divergence_keeps_the_lost_records_and_adds_their_replacements_once() {
    let fixture = MirrorFixture::new().await;
    let mut replica = mirror_past_a_replica(&fixture).await;
    fixture.add(replica.elect(), 5).await;

    fixture.try_mirror("", &["orders", "--accept-divergence"]).await.exited(0, &["offsets 30 to 39"]);
    fixture.add(&mut replica, 15).await;
    fixture.mirror("", &["orders"]).await;
    assert_values(&fixture, values(0..40, 0).chain(values(30..50, 1))).await;
    assert_eq!(fixture.table("orders_errors").rows("error_stage kafka_offset skipped_until").await, ["replaced|30|40"]);
}

#[tokio::test]
async fn a_running_mirror_detects_a_divergence_when_the_new_log_ends_where_the_table_does() {
    let fixture = MirrorFixture::new().await;
    let mut replica = mirror_past_a_replica(&fixture).await;
    let mirror = fixture.start_mirror("", &["orders"]).await;
    mirror
        .node
        .status_when("an idle table", |cluster| {
            cluster.mirrors.iter().flat_map(|mirror| &mirror.tables).any(|table| table.state == "ok")
        })
        .await;

    fixture.add(replica.elect(), 10).await;
    let is_reported = |problem: &String| problem.contains("replaced offsets 30 to 39");
    mirror.node.status_when("the divergence", |cluster| cluster.problems.iter().any(is_reported)).await;
}

#[tokio::test]
async fn a_divergence_is_detected_before_the_new_leader_has_closed_a_segment() {
    let fixture = MirrorFixture::new().await;
    let mut replica = mirror_past_a_replica(&fixture).await;
    let node = fixture.archive.node().fast_polling("broker-2");
    write_partition(&node.log_dir(), replica.elect().append(5), &[0, 20]);
    let _sidecar = node.serve().await;

    until("the mirror to stop", async || {
        fixture.try_mirror("", &["orders"]).await.stderr.contains("replaced offsets 30 to 39")
    })
    .await;
}

#[tokio::test]
async fn clean_elections_do_not_stop_the_mirror_but_the_loss_of_a_whole_epoch_does() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for _ in 0..6 {
        fixture.add(&mut log, 10).await;
        fixture.mirror("", &["orders"]).await;
        log.elect();
    }
    let mut replica = log.clone();
    fixture.add(log.elect(), 10).await;
    fixture.mirror("", &["orders"]).await;
    fixture.table("orders").assert_offsets(0..70).await;

    // The replica continues in an epoch that the table never saw, and then leads in the epoch after the lost one.
    replica.append(20).elect();
    replica.epochs.last_mut().unwrap().epoch = log.epoch() + 1;
    fixture.sidecar.roll(replica.append(10), 60..90).await.unwrap();
    fixture.try_mirror("", &["orders"]).await.exited(1, &["offsets 60 to 69"]);
}

#[tokio::test]
async fn progress_keeps_the_first_releases_format_and_missing_leader_epochs_are_added() {
    let fixture = MirrorFixture::new().await;
    let mut replica = mirror_past_a_replica(&fixture).await;
    let metadata = fixture.table("orders").0;
    let current = metadata.current_snapshot().unwrap();
    let mut properties = current.summary().additional_properties.clone();
    let progress = |commit| json!({ "commit": commit, "topics": { "orders": { topic_id_text(&replica.partition): { "0": 40 } } } });
    assert_eq!(serde_json::from_str::<Value>(&properties["coldlog.progress"]).unwrap(), progress(2));

    // Commit as the first release did, without updating the table property that holds the leader epochs.
    properties.remove("coldlog.epochs").unwrap();
    properties.insert("coldlog.progress".into(), progress(3).to_string());
    let snapshot = Snapshot::builder()
        .with_snapshot_id(7)
        .with_parent_snapshot_id(Some(current.snapshot_id()))
        .with_sequence_number(3)
        .with_timestamp_ms(metadata.last_updated_ms())
        .with_manifest_list(current.manifest_list())
        .with_summary(Summary { operation: current.summary().operation.clone(), additional_properties: properties });
    fixture.alter("orders", |table| table.set_branch_snapshot(snapshot.build(), MAIN_BRANCH));
    assert_eq!(fixture.mirror("", &["orders"]).await["rows"], 0);

    fixture.add(replica.elect(), 20).await;
    fixture.try_mirror("", &["orders"]).await.exited(1, &["offsets 30 to 39"]);
}
