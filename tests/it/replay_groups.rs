//! Tests how the replay endpoint stores consumer group offsets, and how several endpoints divide partitions and groups.

use std::fs;

use kafka_protocol::{
    ResponseError::*,
    messages::{
        join_group_request::JoinGroupRequestProtocol, offset_fetch_request::OffsetFetchRequestTopic,
        sync_group_request::SyncGroupRequestAssignment, *,
    },
};
use serde_json::json;

use crate::support::{
    archive::{Archive, files_under},
    clouds::{Cloud, CloudArchive, minio_session, s3_login},
    expect::assert_mentions,
    kafka::log::Log,
    proxy::{Fault, Op, on},
    wait::until,
};

async fn with_orders(archive: Archive) -> Archive {
    archive.seed(&[Log::with_records("orders", 10).segment(0..10)]).await;
    archive
}

#[tokio::test]
async fn offsets_survive_a_kill_and_maintenance_and_use_one_object_per_group() {
    let archive = with_orders(Archive::directory().await).await;
    let endpoint = archive.node().replay(&[]).await;
    let groups = ["backfill", "../Ünï code/.", "Backfill"];
    let mut client = endpoint.connect().await;
    assert_eq!(client.committed_offset("backfill", "orders").await, Ok(-1));
    for (group, last) in groups.into_iter().zip(3..) {
        for offset in 0..=last {
            client.commit(group, "orders", offset).await.unwrap();
        }
    }
    assert_eq!(client.commit("backfill", "other", 1).await, Err(UnknownTopicOrPartition));
    until("older offsets to be deleted", async || archive.keys("groups/").await.len() == 3).await;
    endpoint.kill().await;
    for command in [&["gc", "--grace", "1h", "--apply"][..], &["verify", "--deep"], &["doctor"]] {
        archive.node().run(command).await.succeeded();
    }

    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    for (group, last) in groups.into_iter().zip(3..) {
        assert_eq!(client.committed_offset(group, "orders").await, Ok(last));
    }
    let deletion = DeleteGroupsRequest::default().with_groups_names(vec![GroupId("backfill".into())]);
    assert_eq!(client.call(&deletion, 1).await.results[0].error_code, 0);
    assert_eq!(client.committed_offset("backfill", "orders").await, Ok(-1));
    assert_eq!(client.call(&ListGroupsRequest::default(), 2).await.groups.len(), 2);
}

#[tokio::test]
async fn an_offset_does_not_carry_over_to_a_recreated_topic() {
    let archive = with_orders(Archive::directory().await).await;
    let endpoint = archive.node().replay(&[]).await;
    endpoint.connect().await.commit("backfill", "orders", 5).await.unwrap();
    let archive = with_orders(archive).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("backfill", "orders").await, Ok(-1));
}

#[tokio::test]
async fn unreadable_offsets_are_an_error_and_not_a_new_group() {
    let archive = with_orders(Archive::directory().await).await;
    let endpoint = archive.node().replay(&[]).await;
    endpoint.connect().await.commit("backfill", "orders", 5).await.unwrap();
    let key = archive.keys("groups/").await.pop().unwrap();
    endpoint.connect().await.commit("sound", "orders", 5).await.unwrap();
    archive.put(&key, "{".into()).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("backfill", "orders").await, Err(UnknownServerError));
    assert_mentions(&endpoint.stderr.text(), &[&key]);
    assert_eq!(endpoint.connect().await.call(&ListGroupsRequest::default(), 2).await.groups.len(), 1);
}

#[tokio::test]
async fn an_offset_fetch_with_duplicate_partitions_returns_each_once() {
    let archive = with_orders(Archive::directory().await).await;
    let endpoint = archive.node().replay(&[]).await;
    let topic = OffsetFetchRequestTopic::default().with_name(TopicName("orders".into()));
    let topics = vec![topic.with_partition_indexes(vec![0; 1000]); 2];
    let request = OffsetFetchRequest::default().with_group_id(GroupId("a".into())).with_topics(Some(topics));
    let reply = endpoint.connect().await.call(&request, 5).await;
    assert_eq!(reply.topics.iter().map(|topic| topic.partitions.len()).collect::<Vec<_>>(), [1]);
}

#[tokio::test]
async fn a_new_partition_begins_a_rebalance() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    archive.seed(&[log.segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let group = GroupId("a".into());
    let mut client = endpoint.connect().await;
    let orders = &b"\0\0\0\0\0\x01\0\x06orders"[..];
    assert_eq!(client.partitions("orders").await, Ok(1));
    let protocols = vec![JoinGroupRequestProtocol::default().with_name("range".into()).with_metadata(orders.into())];
    let join = JoinGroupRequest::default().with_group_id(group.clone()).with_session_timeout_ms(600_000);
    let joined = client.call(&join.with_protocol_type("consumer".into()).with_protocols(protocols), 3).await;
    let id = joined.member_id;
    let generation = joined.generation_id;
    let share = SyncGroupRequestAssignment::default().with_member_id(id.clone()).with_assignment(orders.into());
    let sync = SyncGroupRequest::default().with_group_id(group.clone()).with_generation_id(generation);
    client.call(&sync.with_member_id(id.clone()).with_assignments(vec![share]), 2).await;
    let beat = HeartbeatRequest::default().with_group_id(group).with_generation_id(generation).with_member_id(id);
    assert_eq!(client.call(&beat, 2).await.error_code, 0);

    log.partition.partition = 1;
    archive.seed(&[log.segment(0..10)]).await;
    until("the rebalance", async || client.call(&beat, 2).await.error_code == RebalanceInProgress.code()).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_commit_is_acknowledged_only_when_stored_and_an_uncertain_one_is_overwritten() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let archive = with_orders(archive).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    client.commit("backfill", "orders", 3).await.unwrap();
    client.commit("backfill", "orders", 3).await.unwrap();
    assert_eq!(proxy.traffic().count(on(Op::Put, "groups/")), 1);

    let lost_replies = proxy.always(on(Op::Put, "groups/"), Fault::DropReply);
    assert_eq!(client.commit("backfill", "orders", 8).await, Err(CoordinatorLoadInProgress));
    lost_replies.lift();
    client.commit("backfill", "orders", 3).await.unwrap();
    let endpoint = endpoint.kill().await.replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("backfill", "orders").await, Ok(3));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_denied_read_of_the_offsets_is_not_retriable() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let archive = with_orders(archive).await;
    let endpoint = archive.node().replay(&[]).await;
    endpoint.connect().await.commit("backfill", "orders", 3).await.unwrap();
    let endpoint = endpoint.stop().await.replay(&[]).await;
    let mut client = endpoint.connect().await;

    let denial = proxy.always(on(Op::Get, "groups/"), Fault::Reply(403, "<Error><Code>AccessDenied</Code></Error>"));
    assert_eq!(client.committed_offset("backfill", "orders").await, Err(GroupAuthorizationFailed));
    denial.lift();
    let replaced = proxy.always(on(Op::Get, "groups/"), Fault::Reply(404, "<Error><Code>NoSuchKey</Code></Error>"));
    assert_eq!(client.committed_offset("backfill", "orders").await, Err(CoordinatorLoadInProgress));
    replaced.lift();
    assert_eq!(client.committed_offset("backfill", "orders").await, Ok(3));
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn credentials_that_cannot_write_suffice_with_a_group_store() {
    let remote = CloudArchive::new(Cloud::S3).await;
    let log = Log::with_records("orders", 10);
    remote.node().await.serve().await.roll_at(&log, &[0, 10]).await;
    let allowed = json!({"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": "arn:aws:s3:::*"});
    let login = s3_login(&minio_session(Some(json!({"Version": "2012-10-17", "Statement": [allowed]}))).await);

    let endpoint = remote.node_with(&login.text).replay(&[]).await;
    assert_eq!(endpoint.connect().await.commit("backfill", "orders", 5).await, Err(GroupAuthorizationFailed));
    assert_mentions(&endpoint.stderr.text(), &["--group-store"]);

    remote.proxy.reset_traffic();
    let flags = ["--group-store", "offsets"];
    let endpoint = endpoint.stop().await.replay(&flags).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.read_from("orders", 0).await, (log.bytes(0..10).into(), Ok(10)));
    client.commit("backfill", "orders", 5).await.unwrap();
    let node = endpoint.kill().await;
    fs::remove_dir_all(node.data_dir()).unwrap();
    assert_eq!(files_under(&node.root().join("offsets")).len(), 1);
    let endpoint = node.replay(&flags).await;
    assert_eq!(endpoint.connect().await.committed_offset("backfill", "orders").await, Ok(5));
    assert_eq!(remote.proxy.traffic().count(|request| !matches!(request.op, Op::Get | Op::Head | Op::List)), 0);
}

#[tokio::test]
async fn nodes_agree_on_leaders_and_coordinators_whatever_the_order_of_their_list() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    log.partition.partition = 3;
    archive.seed(&[log.segment(0..10)]).await;
    let a = archive.node().replay(&["--advertise", "a.test:1", "--nodes", "a.test:1,b.test:1"]).await;
    let b = archive.node().replay(&["--advertise", "b.test:1", "--nodes", "b.test:1,a.test:1"]).await;
    let mut clients = [a.connect().await, b.connect().await];

    let of_a = clients[0].metadata(None).await;
    let of_b = clients[1].metadata(None).await;
    assert_eq!((&of_a.brokers, &of_a.topics), (&of_b.brokers, &of_b.topics));
    assert_eq!(of_a.topics[0].partitions.iter().filter(|partition| *partition.leader_id == 0).count(), 2);
    let mut coordinated = [0; 2];
    for group in (0..12).map(|number| format!("group {number}")) {
        let request = FindCoordinatorRequest::default().with_key(group.clone().into());
        let owner = *clients[0].call(&request, 2).await.node_id as usize;
        assert_eq!(clients[owner].commit(&group, "orders", 1).await, Ok(()));
        assert_eq!(clients[1 - owner].commit(&group, "orders", 2).await, Err(NotCoordinator));
        coordinated[owner] += 1;
    }
    assert!(!coordinated.contains(&0));
    let stranger = ["replay", "--listen", "127.0.0.1:0", "--nodes", "a.test:1"];
    archive.node().run(&stranger).await.exited(2, &["--nodes does not include this process"]);
}
