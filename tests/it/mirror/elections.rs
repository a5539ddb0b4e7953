//! A mirror whose table has records that an unclean election replaces. tests/kafka has the same with real brokers.

use iceberg::spec::{MAIN_BRANCH, Snapshot, Summary};
use serde_json::{Value, json};

use super::lake::{Lake, hex};
use crate::support::{
    kafka::{
        log::Log,
        log_dir::{topic_id_text, write_partition},
    },
    wait::until,
};

/// Mirrors offsets 0 to 19 and then 20 to 39. Gives the log of a replica that has only the first 30.
async fn mirror_past_a_replica(lake: &Lake) -> Log {
    let mut log = Log::new("orders");
    lake.add(&mut log, 20).await;
    lake.mirror("", &["orders"]).await;
    let replica = log.append(10).clone();
    lake.sidecar.roll(log.append(10), 20..40).await.unwrap();
    lake.mirror("", &["orders"]).await;
    replica
}

fn values(offsets: std::ops::Range<i64>, epoch: i32) -> impl Iterator<Item = String> {
    offsets.map(move |offset| hex(format!("record {offset} of epoch {epoch}")))
}

async fn assert_values(lake: &Lake, expected: impl Iterator<Item = String>) {
    let mut found = lake.table("orders").rows("kafka_value").await;
    let mut expected: Vec<String> = expected.collect();
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[tokio::test]
async fn it_stops_and_names_the_snapshot_that_a_rollback_refills_the_table_from() {
    let lake = Lake::new().await;
    let mut replica = mirror_past_a_replica(&lake).await;
    lake.add(replica.elect(), 20).await;

    let first = lake.table("orders").0.current_snapshot().unwrap().parent_snapshot_id().unwrap();
    let advice = format!("roll kafka.orders back to snapshot {first}");
    lake.try_mirror("", &["orders"]).await.exited(1, &["orders-0", "offsets 30 to 39", "--accept-divergence", &advice]);
    assert_values(&lake, values(0..40, 0)).await;

    lake.roll_back("orders", first);
    lake.mirror("", &["orders"]).await;
    assert_values(&lake, values(0..30, 0).chain(values(30..50, 1))).await;
}

#[tokio::test]
async fn an_accepted_divergence_keeps_the_lost_records_and_adds_their_replacements_once() {
    let lake = Lake::new().await;
    let mut replica = mirror_past_a_replica(&lake).await;
    lake.add(replica.elect(), 5).await;

    lake.try_mirror("", &["orders", "--accept-divergence"]).await.exited(0, &["offsets 30 to 39"]);
    lake.add(&mut replica, 15).await;
    lake.mirror("", &["orders"]).await;
    assert_values(&lake, values(0..40, 0).chain(values(30..50, 1))).await;
    assert_eq!(lake.table("orders_errors").rows("error_stage kafka_offset skipped_until").await, ["replaced|30|40"]);
}

#[tokio::test]
async fn a_running_mirror_notices_although_the_new_log_ends_where_the_table_does() {
    let lake = Lake::new().await;
    let mut replica = mirror_past_a_replica(&lake).await;
    let mirror = lake.follow("", &["orders"]).await;
    mirror
        .node
        .status_when("an idle table", |cluster| {
            cluster.mirrors.iter().flat_map(|it| &it.tables).any(|table| table.state == "ok")
        })
        .await;

    lake.add(replica.elect(), 10).await;
    let is_reported = |problem: &String| problem.contains("replaced offsets 30 to 39");
    mirror.node.status_when("the divergence", |cluster| cluster.problems.iter().any(is_reported)).await;
}

#[tokio::test]
async fn it_notices_an_election_before_the_new_leader_has_closed_a_segment() {
    let lake = Lake::new().await;
    let mut replica = mirror_past_a_replica(&lake).await;
    let node = lake.archive.node().lively("broker-2");
    write_partition(&node.log_dir(), replica.elect().append(5), &[0, 20]);
    let _sidecar = node.serve().await;

    until("the mirror to stop", async || {
        lake.try_mirror("", &["orders"]).await.stderr.contains("replaced offsets 30 to 39")
    })
    .await;
}

#[tokio::test]
async fn clean_elections_do_not_stop_it_and_an_epoch_that_is_lost_whole_does() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for _ in 0..6 {
        lake.add(&mut log, 10).await;
        lake.mirror("", &["orders"]).await;
        log.elect();
    }
    let mut replica = log.clone();
    lake.add(log.elect(), 10).await;
    lake.mirror("", &["orders"]).await;
    lake.table("orders").assert_offsets(0..70).await;

    // The replica goes on under an epoch that the table never saw, and then leads after the lost one.
    replica.append(20).elect();
    replica.epochs.last_mut().unwrap().epoch = log.epoch() + 1;
    lake.sidecar.roll(replica.append(10), 60..90).await.unwrap();
    lake.try_mirror("", &["orders"]).await.exited(1, &["offsets 60 to 69"]);
}

#[tokio::test]
async fn progress_keeps_the_form_of_the_first_release_and_gains_its_epochs_when_it_lacks_them() {
    let lake = Lake::new().await;
    let mut replica = mirror_past_a_replica(&lake).await;
    let metadata = lake.table("orders").0;
    let current = metadata.current_snapshot().unwrap();
    let mut properties = current.summary().additional_properties.clone();
    let progress = |commit| json!({ "commit": commit, "topics": { "orders": { topic_id_text(&replica.partition): { "0": 40 } } } });
    assert_eq!(serde_json::from_str::<Value>(&properties["coldlog.progress"]).unwrap(), progress(2));

    // A commit as the first release makes it, which leaves the table's property with the epochs outdated.
    properties.remove("coldlog.epochs").unwrap();
    properties.insert("coldlog.progress".into(), progress(3).to_string());
    let snapshot = Snapshot::builder()
        .with_snapshot_id(7)
        .with_parent_snapshot_id(Some(current.snapshot_id()))
        .with_sequence_number(3)
        .with_timestamp_ms(metadata.last_updated_ms())
        .with_manifest_list(current.manifest_list())
        .with_summary(Summary { operation: current.summary().operation.clone(), additional_properties: properties });
    lake.alter("orders", |table| table.set_branch_snapshot(snapshot.build(), MAIN_BRANCH));
    assert_eq!(lake.mirror("", &["orders"]).await["rows"], 0);

    lake.add(replica.elect(), 20).await;
    lake.try_mirror("", &["orders"]).await.exited(1, &["offsets 30 to 39"]);
}
