//! Tests that no consumer of the replay endpoint silently skips the records that an unclean election has replaced.

use kafka_protocol::ResponseError::OffsetOutOfRange;

use crate::support::{
    MIB,
    archive::Archive,
    kafka::log::Log,
    process::Running,
    replay::{LATEST, batches, fetch_request},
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
        for (group, offset) in [("ahead", 80), ("behind", 80), ("later", 90)] {
            assert_eq!(endpoint.connect().await.committed_offset(group, "orders").await, Ok(offset), "{group}");
        }
    }
}
