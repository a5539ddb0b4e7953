//! Tests starting `coldlog serve`, connecting to it and stopping it.

use std::fs;

use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{
    KIB,
    archive::{Archive, files_under},
    client::{Client, reply},
    expect::assert_mentions,
    kafka::segment::Segment,
    node::{Node, Outcome},
    sidecar::Sidecar,
    wait::with_timeout,
};

#[tokio::test]
async fn with_no_configuration_it_serves_a_local_directory_on_a_socket() {
    let sidecar = Sidecar::start(Node::new(), &[]).await;
    let segment = Segment::of_size("orders", KIB);
    assert_mentions(&sidecar.addresses.listen, &["unix:", "coldlog-data", "coldlog.sock"]);
    assert_eq!(sidecar.addresses.http, None);
    assert_mentions(&sidecar.stderr.text(), &["only for testing"]);
    sidecar.copy(&segment).await.unwrap();

    let node = sidecar.stop().await;
    assert!(files_under(&node.root().join("coldlog-data")).iter().any(|file| file.extension() == Some("log".as_ref())));
    assert_eq!(node.ls("orders").await["end_offset"], segment.offsets.end);
}

#[tokio::test]
async fn a_stale_socket_is_replaced_and_one_in_use_is_not() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let listen = format!("unix:{}", node.root().join("broker.sock").display());
    let node = Sidecar::start(node, &["--listen", &listen]).await.kill().await;
    let sidecar = Sidecar::start(node, &["--listen", &listen]).await;
    assert_eq!(sidecar.addresses.listen, listen);

    let second = archive.node().run(&["serve", "--listen", &listen]).await;
    assert!(matches!(second.code, Some(1 | 2)));
    assert_mentions(&second.stderr, &["broker.sock"]);
    Client::connect(listen).await.assert_healthy().await;
}

#[tokio::test]
async fn reflection_lists_the_services() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let request = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices("".into())),
        ..Default::default()
    };
    let mut reflection = ServerReflectionClient::new(sidecar.channel.clone());
    let mut responses = reply(reflection.server_reflection_info(tokio_stream::once(request))).await.unwrap();

    let response = with_timeout("the list", responses.message()).await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = response else { panic!("{response:?}") };
    for service in ["coldlog.v1.Admin", "coldlog.v1.Segments", "coldlog.v1.Tiering", "grpc.health.v1.Health"] {
        assert!(list.service.iter().any(|listed| listed.name == service), "{service} is not in {list:?}");
    }
}

#[tokio::test]
async fn metrics_count_uploaded_and_downloaded_bytes() {
    let archive = Archive::directory().await;
    let writer = archive.sidecar().await;
    let reader = archive.sidecar().await;
    let segment = Segment::of_size("orders", 500 * KIB);
    writer.copy(&segment).await.unwrap();
    reader.assert_reads(&segment).await;
    reader.assert_reads(&segment).await;

    let once = segment.bytes.len() as f64..1.1 * segment.bytes.len() as f64;
    assert!(once.contains(&writer.metric("coldlog_uploaded_bytes_total").await));
    assert!(once.contains(&reader.metric("coldlog_downloaded_bytes_total").await));
}

#[tokio::test]
async fn the_store_may_come_from_a_flag_or_the_environment() {
    let node = Node::new();
    node.run(&["init", "--store", "a store"]).await.succeeded();
    assert!(fs::exists(node.root().join("a store/archive")).unwrap());

    let mut command = node.command(&["init"]);
    command.env("COLDLOG_STORE", format!("file://{}/other", node.root().display()));
    Outcome::of(command).await.succeeded();
    assert!(fs::exists(node.root().join("other/archive")).unwrap());
}

#[tokio::test]
async fn a_wrong_setting_or_flag_stops_start_up_and_is_named() {
    let archive = Archive::directory().await;
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    archive.node().set("cache", "memroy", "1GiB").run(&serve).await.exited(2, &["coldlog.toml", "memroy"]);
    archive.node().set("cache", "memory", "plenty").run(&serve).await.exited(2, &["coldlog.toml", "plenty"]);
    archive.node().set("upload", "slots", 0).run(&serve).await.exited(2, &["slots"]);
    archive.node().run(&["serve", "--listen", "nowhere"]).await.exited(2, &["nowhere"]);
    Node::new().run(&["ls", "--store", "gopher://127.0.0.1/logs"]).await.exited(2, &["gopher"]);
}
