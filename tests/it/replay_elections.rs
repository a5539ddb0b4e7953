//! Tests that no consumer of the replay endpoint silently skips the records that an unclean election has replaced.

use bytes::Bytes;
use kafka_protocol::{
    ResponseError::{FencedLeaderEpoch, OffsetOutOfRange},
    messages::{DeleteGroupsRequest, GroupId},
};

use crate::support::{
    MIB,
    archive::Archive,
    kafka::log::Log,
    process::Running,
    replay::{Connection, LATEST, batches, fetch_request},
    wait::until,
};

/// Starts an endpoint on an archive of 100 records. Also returns the log of a replica that has only the first 80.
async fn before_election() -> (Archive, Running, Log) {
    let archive = Archive::directory().await;
    let winner = Log::with_records("orders", 80);
    archive.seed([&winner.clone().append(20).segment(0..100)]).await;
    let endpoint = archive.node().replay(&[]).await;
    (archive, endpoint, winner)
}

/// Archives the winner's log up to `end`, and waits until the endpoint knows of it.
async fn elect(archive: &Archive, endpoint: &Running, mut winner: Log, end: i64) {
    archive.seed([&winner.elect().append(end - 80).segment(0..end)]).await;
    until("the election", async || endpoint.connect().await.offset("orders", LATEST).await == Ok(end)).await;
}

/// Removes the index entries of the segments that end in this epoch, as `gc` does once their tombstones have expired.
async fn remove_segments_of_epoch(archive: &Archive, epoch: i32) {
    archive.remove(&format!("/{epoch:010}-")).await;
}

/// Refreshes the metadata until a fetch is not fenced, as a client does. Returns the leader epoch of that fetch.
async fn accepted_epoch(client: &mut Connection, offset: i64) -> i32 {
    let mut epoch = 0;
    until("a valid leader epoch", async || {
        epoch = client.leader_epoch("orders").await;
        client.fetch_with_epoch("orders", offset, epoch).await != Err(FencedLeaderEpoch)
    })
    .await;
    epoch
}

#[tokio::test]
async fn a_consumer_is_fenced_after_an_election_and_is_told_where_its_epoch_ends() {
    let (archive, endpoint, winner) = before_election().await;
    let mut client = endpoint.connect().await;
    let epoch = accepted_epoch(&mut client, 100).await;
    assert_eq!(client.end_of_epoch("orders", 0).await, Ok((i64::MAX, 0)));
    elect(&archive, &endpoint, winner, 120).await;
    assert_eq!(client.fetch_with_epoch("orders", 100, epoch).await, Err(FencedLeaderEpoch));
    assert_eq!(client.end_of_epoch("orders", 0).await, Ok((80, 0)));
    let new_epoch = accepted_epoch(&mut client, 80).await;
    assert!(new_epoch > epoch);
    assert_eq!(client.fetch_with_epoch("orders", 80, new_epoch).await, Ok(()));
    assert_eq!(client.end_of_epoch("orders", 1).await, Ok((i64::MAX, 1)));
}

#[tokio::test]
async fn a_consumer_is_fenced_by_an_election_while_the_endpoint_was_down() {
    let (archive, endpoint, mut winner) = before_election().await;
    let epoch = accepted_epoch(&mut endpoint.connect().await, 100).await;
    endpoint.kill().await;
    archive.seed([&winner.elect().append(40).segment(0..120)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.fetch_with_epoch("orders", 100, epoch).await, Err(FencedLeaderEpoch));
    assert_eq!(client.end_of_epoch("orders", 0).await, Ok((80, 0)));
    for (offset, epoch) in [(0, epoch), (100, -1), (100, 0)] {
        assert_eq!(endpoint.connect().await.fetch_with_epoch("orders", offset, epoch).await, Ok(()));
    }
}

#[tokio::test]
async fn a_consumer_that_has_validated_its_position_may_continue_among_the_offsets_that_were_replaced() {
    let (archive, endpoint, winner) = before_election().await;
    let mut client = endpoint.connect().await;
    client.poll_until("orders", &mut [0], &[100]).await;
    elect(&archive, &endpoint, winner, 120).await;
    assert_eq!(client.end_of_epoch("orders", 1).await, Ok((i64::MAX, 1)));
    // A consumer that sends no epoch is another one, although it has the same address and client id.
    assert_eq!(endpoint.connect().await.fetch("orders", 95).await.err(), Some(OffsetOutOfRange));
    assert_eq!(endpoint.connect().await.fetch_with_epoch("orders", 95, i32::MAX).await, Ok(()));
    assert_eq!(client.fetch_with_epoch("orders", 95, i32::MAX).await, Ok(()));
}

#[tokio::test]
async fn the_advertised_epoch_does_not_fall_when_a_topic_is_created_again() {
    let (archive, endpoint, winner) = before_election().await;
    let mut client = endpoint.connect().await;
    let first = accepted_epoch(&mut client, 100).await;
    // The election must come in a later second than the start, or both would advertise the same epoch.
    let started = std::time::Instant::now();
    until("a later second", async || started.elapsed().as_secs() > 0).await;
    elect(&archive, &endpoint, winner, 120).await;
    let second = accepted_epoch(&mut client, 80).await;
    assert!(second > first);
    archive.seed([&Log::with_records("orders", 10).segment(0..10)]).await;
    until("the new topic", async || {
        client.leader_epoch("orders").await;
        client.offset("orders", LATEST).await == Ok(10)
    })
    .await;
    assert!(client.leader_epoch("orders").await >= second);
}

#[tokio::test]
async fn a_node_with_peers_advertises_an_epoch_that_another_node_accepts_after_an_election() {
    let (archive, leader, winner) = before_election().await;
    let peer = archive.node().replay(&["--advertise", "127.0.0.1:1", "--nodes", "127.0.0.1:1,127.0.0.1:2"]).await;
    let mut client = leader.connect().await;
    accepted_epoch(&mut client, 100).await;
    elect(&archive, &leader, winner, 120).await;
    until("the peer's epoch to be accepted", async || {
        let epoch = peer.connect().await.leader_epoch("orders").await;
        client.fetch_with_epoch("orders", 80, epoch).await == Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_waiting_consumer_learns_of_an_election_even_if_the_new_log_has_passed_its_offset() {
    let (archive, endpoint, mut winner) = before_election().await;
    let mut client = endpoint.connect().await;
    client.poll_until("orders", &mut [0], &[100]).await;
    assert_eq!(client.poll("orders", &mut [100]).await, 0);

    archive.seed([&winner.elect().append(40).segment(0..120)]).await;
    until("the error", async || {
        let reply = client.fetch_with(fetch_request("orders", &[100], MIB)).await;
        assert!(batches(&reply[0]).is_empty());
        reply[0].error_code == OffsetOutOfRange.code()
    })
    .await;
    client.poll_until("orders", &mut [80], &[120]).await;
}

#[tokio::test]
async fn a_consumer_that_continues_inside_its_last_reply_learns_of_an_election() {
    for (offset, is_replaced) in [(100, true), (90, true), (80, false)] {
        let (archive, endpoint, winner) = before_election().await;
        let mut client = endpoint.connect().await;
        client.poll_until("orders", &mut [0], &[100]).await;
        elect(&archive, &endpoint, winner, 120).await;
        assert_eq!(client.fetch("orders", offset).await.err(), is_replaced.then_some(OffsetOutOfRange));
    }
}

#[tokio::test]
async fn a_consumer_learns_of_an_election_on_each_new_connection_until_it_fetches_again() {
    let (archive, endpoint, winner) = before_election().await;
    endpoint.connect().await.poll_until("orders", &mut [0], &[100]).await;
    elect(&archive, &endpoint, winner, 120).await;
    assert_eq!(endpoint.connect().await.fetch("orders", 100).await.err(), Some(OffsetOutOfRange));
    let mut client = endpoint.connect().await;
    assert_eq!(client.fetch("orders", 100).await.err(), Some(OffsetOutOfRange));
    assert_eq!(client.fetch("orders", 100).await.err(), None);
    assert_eq!(endpoint.connect().await.fetch("orders", 100).await.err(), None);
}

#[tokio::test]
async fn a_group_continues_at_the_first_replaced_record_after_a_restart() {
    for end in [120, 90] {
        let (archive, endpoint, winner) = before_election().await;
        let mut client = endpoint.connect().await;
        client.commit_with_epoch("ahead", "orders", 100, 0).await.unwrap();
        client.commit_with_epoch("behind", "orders", 80, 0).await.unwrap();
        assert_eq!(client.committed_offset("ahead", "orders").await, Ok(100));
        elect(&archive, &endpoint, winner, end).await;
        client.commit_with_epoch("later", "orders", 90, 1).await.unwrap();
        endpoint.kill().await;

        let endpoint = archive.node().replay(&[]).await;
        for (group, commit) in [("ahead", (80, 0)), ("behind", (80, 0)), ("later", (90, 1))] {
            assert_eq!(
                endpoint.connect().await.committed_offset_and_epoch(group, "orders").await,
                Ok(commit),
                "{group}"
            );
        }
    }
}

#[tokio::test]
async fn a_group_is_not_moved_back_by_a_wrong_epoch_in_its_commit() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 20);
    log.elect().append(30).elect().append(100);
    archive.seed([&log.segment(0..100), &log.segment(100..150)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    for claimed in [0, 1] {
        for (offset, epoch) in [(70, 2), (150, 2), (200, -1)] {
            client.commit_with_epoch("group", "orders", offset, claimed).await.unwrap();
            assert_eq!(client.committed_offset_and_epoch("group", "orders").await, Ok((offset, epoch)));
        }
    }
}

#[tokio::test]
async fn a_group_is_moved_back_if_it_commits_replaced_records_after_the_election() {
    let (archive, endpoint, winner) = before_election().await;
    elect(&archive, &endpoint, winner, 120).await;
    let mut client = endpoint.connect().await;
    client.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    assert_eq!(client.committed_offset("group", "orders").await, Ok(80));
}

#[tokio::test]
async fn a_commit_keeps_the_epoch_of_a_segment_that_its_coordinator_has_not_listed_yet() {
    let (archive, endpoint, mut log) = before_election().await;
    let mut client = endpoint.connect().await;
    client.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    archive.seed([&log.append(20).elect().append(20).segment(100..120)]).await;
    client.commit_with_epoch("group", "orders", 120, 1).await.unwrap();
    assert_eq!(client.committed_offset_and_epoch("group", "orders").await, Ok((120, 1)));
}

#[tokio::test]
async fn an_idle_group_that_commits_without_an_epoch_is_still_moved_back() {
    let (archive, endpoint, winner) = before_election().await;
    let mut client = endpoint.connect().await;
    client.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    client.commit("group", "orders", 100).await.unwrap();
    elect(&archive, &endpoint, winner, 120).await;
    assert_eq!(client.committed_offset("group", "orders").await, Ok(80));
    let deletion = DeleteGroupsRequest::default().with_groups_names(vec![GroupId("group".into())]);
    assert_eq!(client.call(&deletion, 1).await.results[0].error_code, 0);
    client.commit("group", "orders", 100).await.unwrap();
    assert_eq!(client.committed_offset("group", "orders").await, Ok(100));
}

#[tokio::test]
async fn a_group_is_moved_back_before_the_new_leaders_first_segment_closes() {
    let (archive, endpoint, mut winner) = before_election().await;
    let mut client = endpoint.connect().await;
    client.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    let sidecar = archive.node().fast_polling("one").serve().await;
    sidecar.report(&[winner.elect().append(5)]).await;
    until("the election", async || client.offset("orders", LATEST).await == Ok(80)).await;
    assert_eq!(client.committed_offset("group", "orders").await, Ok(80));
}

#[tokio::test]
async fn a_group_that_read_an_abandoned_epoch_continues_where_that_epoch_began() {
    let archive = Archive::directory().await;
    let shared = Log::with_records("orders", 40);
    let mut loser = shared.clone();
    loser.elect().append(60);
    archive.seed([&loser.segment(0..60), &loser.segment(60..100)]).await;
    let endpoint = archive.node().replay(&[]).await;
    endpoint.connect().await.commit_with_epoch("group", "orders", 100, 1).await.unwrap();
    endpoint.kill().await;
    let mut winner = shared.clone();
    winner.append(80).elect().elect().append(30);
    archive.seed([&winner.segment(0..150)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.committed_offset("group", "orders").await, Ok(40));
    assert_eq!(client.end_of_epoch("orders", 1).await, Ok((40, 0)));
    endpoint.kill().await;

    // Without the replaced segments, nothing shows where the epoch began.
    remove_segments_of_epoch(&archive, 1).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("group", "orders").await, Ok(0));
}

#[tokio::test]
async fn a_group_is_moved_back_although_the_replaced_segment_is_no_longer_in_the_archive() {
    let (archive, endpoint, mut winner) = before_election().await;
    endpoint.connect().await.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    endpoint.kill().await;
    archive.seed([&winner.elect().append(40).segment(0..120)]).await;
    remove_segments_of_epoch(&archive, 0).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("group", "orders").await, Ok(80));
}

#[tokio::test]
async fn a_group_is_moved_back_within_compacted_offsets() {
    let (archive, endpoint, mut winner) = before_election().await;
    endpoint.connect().await.commit_with_epoch("group", "orders", 100, 0).await.unwrap();
    endpoint.kill().await;
    archive.seed([&winner.elect().append(40).segment(0..120)]).await;
    let entry = archive.keys(".live").await.remove(0);
    let (index, _) = entry.rsplit_once('/').unwrap();
    archive.put(&format!("{index}/kafka-cleaned-{:020}", 110), Bytes::new()).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(endpoint.connect().await.committed_offset("group", "orders").await, Ok(80));
}
