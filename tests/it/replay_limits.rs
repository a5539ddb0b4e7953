//! Tests that malformed requests and clients that use too many resources do not affect the replay endpoint's other
//! clients.

use kafka_protocol::{
    ResponseError::UnsupportedVersion,
    messages::{ApiVersionsRequest, ApiVersionsResponse, MetadataRequest},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::io::AsyncWriteExt;

use crate::support::{
    MIB,
    archive::Archive,
    kafka::log::Log,
    replay::{fetch_request, frame},
    wait::until,
};

#[tokio::test]
async fn a_bad_frame_closes_its_own_connection() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    archive.seed(&[log.segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut bystander = endpoint.connect().await;

    let mut endless_array = frame(&MetadataRequest::default().with_topics(Some(Vec::new())), 1);
    let count_at = endless_array.len() - 4;
    endless_array[count_at..].copy_from_slice(&i32::MAX.to_be_bytes());
    let frames: [&[u8]; 8] = [
        &u32::MAX.to_be_bytes(),
        &(4 * MIB as u32 + 1).to_be_bytes(),
        b"GET / HTTP/1.1\r\n\r\n",
        &[0x16, 3, 1, 2],
        &[0, 0, 0, 0],
        &[0, 0, 0, 8, 0x7f, 0, 0, 0, 0, 0, 0, 1],
        &frame(&MetadataRequest::default(), 10),
        &endless_array,
    ];
    for bytes in frames {
        let mut client = endpoint.connect().await;
        client.send(bytes).await;
        assert_eq!(client.await_close().await, 0, "{bytes:?}");
    }
    endpoint.await_refusals("malformed", frames.len()).await;
    assert_eq!(bystander.read_from("orders", 0).await, (log.bytes(0..10).into(), Ok(10)));
}

#[tokio::test]
async fn no_garbled_request_panics() {
    let archive = Archive::directory().await;
    archive.seed(&[Log::with_records("orders", 10).segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut random = StdRng::seed_from_u64(1);
    let mut bystander = endpoint.connect().await;

    for api in bystander.call(&ApiVersionsRequest::default(), 0).await.api_keys {
        for _ in 0..100 {
            let version = random.random_range(api.min_version..=api.max_version);
            let mut body = [&api.api_key.to_be_bytes()[..], &version.to_be_bytes(), &[0; 6]].concat();
            // Bytes that look like fields get further into the parser than random bytes do.
            let pieces: [&[u8]; 8] =
                [b"\0\x06orders", &[0; 2], &[0; 4], &[0, 0, 0, 1], &[0, 0, 0, 1], &[0xff; 4], &[0x7f; 4], &[1]];
            (0..30).for_each(|_| body.extend(pieces[random.random_range(0..pieces.len())]));
            let mut client = endpoint.connect().await;
            client.send(&[&(body.len() as u32).to_be_bytes()[..], &body].concat()).await;
            let _it_may_be_closed = client.stream.shutdown().await;
            client.await_close().await;
        }
    }
    assert_eq!(bystander.partitions("orders").await, Ok(1));
    assert!(!endpoint.stderr.text().contains("panicked"));
}

#[tokio::test]
async fn a_newer_client_gets_the_supported_versions() {
    let archive = Archive::directory().await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    client.send(&[0, 0, 0, 8, 0, 18, 0, 99, 0, 0, 0, 7]).await;
    let reply: ApiVersionsResponse = client.receive(0).await;
    assert_eq!(reply.error_code, UnsupportedVersion.code());
    assert!(reply.api_keys.iter().any(|api| (api.api_key, api.max_version) == (18, 3)));
}

#[tokio::test]
async fn connections_are_limited_and_an_idle_new_one_is_closed_first() {
    let archive = Archive::directory().await;
    let endpoint = archive.node().replay(&["--max-connections", "2"]).await;
    let silent = endpoint.connect().await;
    let mut first = endpoint.connect().await;
    first.topics().await;
    let mut second = endpoint.connect().await;
    second.topics().await;
    silent.await_close().await;

    assert_eq!(endpoint.connect().await.await_close().await, 0);
    endpoint.await_refusals("limit", 2).await;
    drop(first);
    endpoint.await_metric("coldlog_replay_connections", 1.0).await;
    assert_eq!(endpoint.connect().await.topics().await, second.topics().await);
}

#[tokio::test]
async fn a_client_that_reads_no_replies_cannot_exhaust_the_memory_budget() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let segment = log.fill(20 * MIB).roll();
    archive.seed([&segment]).await;
    let endpoint = archive.node().cache("32MiB", "1GiB").replay(&[]).await;
    let mut stalled = endpoint.connect().await;
    let mut reader = endpoint.connect().await;
    stalled.send(&frame(&fetch_request("orders", &[0], 16 * MIB), 11).repeat(10)).await;
    let reserved = async || endpoint.metric("coldlog_replay_buffered_bytes{kind=\"replies\"}").await as usize;
    until("the replies to hold the budget", async || reserved().await > 7 * MIB).await;

    assert!(reader.read_from("orders", 0).await.0 == segment.bytes);
    endpoint.await_refusals("limit", 1).await;
    endpoint.await_metric("coldlog_replay_buffered_bytes{kind=\"replies\"}", 0.0).await;
}

#[tokio::test]
async fn large_fetches_that_wait_for_records_give_up_their_memory_to_other_requests() {
    let archive = Archive::directory().await;
    archive.seed(&[Log::with_records("orders", 10).segment(0..10)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut request = fetch_request("orders", &[10], MIB).with_min_bytes(1).with_max_wait_ms(60_000);
    request.topics[0].partitions = vec![request.topics[0].partitions[0].clone(); 35_000];
    let mut waiting = [endpoint.connect().await, endpoint.connect().await];
    for client in &mut waiting {
        client.send(&frame(&request, 11)).await;
    }
    let reserved = async || endpoint.metric("coldlog_replay_buffered_bytes{kind=\"requests\"}").await as usize;
    until("the decoded size to be reserved", async || reserved().await > 90 * MIB).await;
    // This fetch fits only after another has ended, which would otherwise be later than the limit on a frame's time.
    assert_eq!(endpoint.connect().await.fetch_with(request.with_max_wait_ms(0)).await.len(), 35_000);
}

#[tokio::test]
async fn a_large_response_to_a_small_request_counts_against_the_memory_budget() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    log.partition.partition = 9_999;
    archive.seed(&[log.append(1).segment(0..1)]).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    assert_eq!(client.partitions("orders").await, Ok(10_000));
    // The client reads nothing, so the responses fill the socket's buffers, and the next one stays in memory.
    client.send(&frame(&MetadataRequest::default().with_topics(None), 1).repeat(200)).await;
    let reserved = async || endpoint.metric("coldlog_replay_buffered_bytes{kind=\"requests\"}").await;
    until("the response to be reserved", async || reserved().await > 200_000.0).await;
}
