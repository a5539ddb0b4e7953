//! Tests the lookups that the plugin's metadata manager makes. The Java tests compare the results with those of Kafka's
//! own metadata manager.

use coldlog::v1::Partition;
use tonic::Code;

use crate::support::{
    archive::Archive,
    expect::assert_fails,
    kafka::{log::Log, log_dir::write_partition},
    lookups::Replica,
    proxy::{Fault, any},
    wait::until,
};

#[tokio::test]
async fn lookups_omit_segments_that_the_plugin_did_not_copy() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 210);
    let node = archive.node();
    write_partition(&node.log_dir(), &log, &[100, 200]);
    node.tier(&[]).await.succeeded();
    let sidecar = node.serve().await;
    sidecar.roll_at(&log, &[50, 100]).await;

    let replica = sidecar.replica(&log.partition);
    assert_eq!((replica.highest(0).await.unwrap(), replica.list(None).await.unwrap()), (None, vec![]));
    assert_eq!(replica.find(0, 150).await.unwrap(), None);
}

#[tokio::test]
async fn a_new_segment_is_visible_at_once_to_reads_and_new_leaders_and_soon_to_followers() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let leader = archive.sidecar().await;
    let other = archive.sidecar().await;
    let follower = other.replica(&log.partition);
    assert_eq!(follower.highest(0).await.unwrap(), None);

    let read = log.append(10).elect().append(10).roll();
    leader.copy(&read).await.unwrap();
    assert_eq!(follower.find(0, 9).await.unwrap(), Some(read.to_proto()));

    leader.copy(&log.append(10).roll()).await.unwrap();
    assert_eq!(other.replica(&log.partition).highest(1).await.unwrap(), Some(29));

    // Change notifications from a restarted sidecar must reach the follower too.
    let leader = leader.kill().await.serve().await;
    leader.copy(&log.append(10).roll()).await.unwrap();
    until("the follower to see the segment", async || follower.highest(1).await.unwrap() == Some(39)).await;
}

#[tokio::test]
async fn a_lost_index_or_entry_is_an_error_and_never_an_empty_answer() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let segments = [(); 3].map(|()| log.append(10).roll());
    archive.seed(&segments).await;
    archive.remove(&format!("{}-000001-", segments[1].hex_id())).await;
    let sidecar = archive.sidecar().await;

    let replica = sidecar.replica(&log.partition);
    assert_fails(replica.find(0, 15).await, Code::DataLoss, &["orders-0", "10 to 19"]);
    assert_fails(replica.search(0, 5, true).await, Code::DataLoss, &["10 to 19"]);
    assert_eq!(replica.find(0, 25).await.unwrap(), Some(segments[2].to_proto()));

    archive.remove("index/").await;
    let replica = sidecar.replica(&log.partition);
    assert_fails(replica.list(None).await, Code::FailedPrecondition, &["not ready"]);
    assert_fails(replica.highest(0).await, Code::FailedPrecondition, &["not ready"]);
    archive.node().run(&["verify", "--repair"]).await.succeeded();
    assert_eq!(replica.find(0, 15).await.unwrap(), Some(segments[1].to_proto()));
}

#[tokio::test]
async fn a_deleted_segment_that_is_being_kept_is_not_listed() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let sidecar = archive.node().with("[[topics]]\nmatch = '*'\nkeep_deleted = '1d'").serve().await;
    let segments = [(); 2].map(|()| log.append(10).roll());
    for segment in &segments {
        sidecar.copy(segment).await.unwrap();
    }
    sidecar.delete(&segments[0]).await.unwrap();

    let listed = sidecar.replica(&log.partition).list(None).await.unwrap();
    assert_eq!(listed.into_iter().map(|stored| stored.segment).collect::<Vec<_>>(), [Some(segments[1].to_proto())]);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn lookups_in_loaded_partitions_need_no_store_request() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut log = Log::new("orders");
    let segment = log.append(10).roll();
    archive.seed([&segment]).await;
    let sidecar = archive.sidecar().await;
    let partitions = (0..20).map(|partition| Partition { partition, ..log.partition.clone() });
    let mut replicas: Vec<_> = partitions.map(|partition| sidecar.replica(&partition)).collect();
    sidecar.load(&replicas).await.unwrap();
    replicas.iter_mut().for_each(Replica::delay_calls);

    proxy.reset_traffic();
    let _outage = proxy.always(any(""), Fault::Reply(403, ""));
    for replica in &replicas[1..] {
        assert_eq!(replica.highest(0).await.unwrap(), None);
    }
    assert_eq!(replicas[0].find(0, 5).await.unwrap(), Some(segment.to_proto()));
    assert_eq!(replicas[0].search(0, 5, true).await.unwrap(), None);
    assert_eq!(proxy.traffic().count(any("index")), 0);
    assert!(replicas[0].find(0, 10).await.is_err(), "the sidecar reported an absent segment without listing the index");
}
