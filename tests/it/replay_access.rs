//! Tests authentication and authorization on the replay endpoint. TLS and SCRAM are tested with real clients in
//! tests/kafka.

use std::fs;

use kafka_protocol::{
    ResponseError::*,
    messages::{ListGroupsRequest, MetadataRequest},
};
use tonic::Code;

use crate::support::{
    archive::Archive,
    client::uncommitted,
    expect::{assert_fails, assert_mentions},
    kafka::log::{Log, time_of},
    node::Node,
    replay::{LATEST, frame},
    stores::{ENCRYPTED_RULE, Stores},
    wait::until,
};

const PASSWORD: &str = "0123456789abcdef";

fn with_clients(node: Node) -> Node {
    fs::write(node.root().join("analyst"), PASSWORD).unwrap();
    fs::write(node.root().join("auditor"), PASSWORD.repeat(2)).unwrap();
    node.with(
        "clients.analyst = { role = 'replay', token_file = 'analyst', topics = ['orders*'], groups = ['analyst-*'] }
        clients.auditor = { role = 'read', token_file = 'auditor' }",
    )
}

#[tokio::test]
async fn a_user_gets_only_its_own_topics_and_groups() {
    let archive = Archive::directory().await;
    archive.seed(&["orders", "salaries"].map(|topic| Log::with_records(topic, 10).segment(0..10))).await;
    let endpoint = with_clients(archive.node()).replay(&[]).await;
    let mut analyst = endpoint.connect().await;
    let mut auditor = endpoint.connect().await;
    analyst.log_in("analyst", PASSWORD).await.unwrap();
    auditor.log_in("auditor", &PASSWORD.repeat(2)).await.unwrap();

    assert_eq!(auditor.topics().await, ["orders", "salaries"]);
    assert_eq!(analyst.topics().await, ["orders"]);
    assert_eq!(analyst.read_from("orders", 0).await.1, Ok(10));
    auditor.commit("analyst-1", "salaries", 1).await.unwrap();
    for topic in ["salaries", "absent"] {
        let errors = [
            analyst.partitions(topic).await.err(),
            analyst.offset(topic, LATEST).await.err(),
            analyst.fetch(topic, 0).await.err(),
            analyst.commit("analyst-1", topic, 1).await.err(),
            analyst.committed_offset("analyst-1", topic).await.err(),
        ];
        assert_eq!(errors, [Some(TopicAuthorizationFailed); 5]);
    }
    auditor.commit("audit", "orders", 1).await.unwrap();
    assert_eq!(analyst.commit("audit", "orders", 2).await, Err(GroupAuthorizationFailed));
    assert_eq!(analyst.committed_offset("audit", "orders").await, Err(GroupAuthorizationFailed));
    assert_eq!(analyst.call(&ListGroupsRequest::default(), 2).await.groups.len(), 1);
}

#[tokio::test]
async fn nothing_is_answered_without_a_login_or_after_its_removal() {
    let archive = Archive::directory().await;
    let endpoint = with_clients(archive.node()).replay(&[]).await;
    let ask = frame(&MetadataRequest::default(), 8);
    let mut stranger = endpoint.connect().await;
    stranger.send(&ask).await;
    assert_eq!(stranger.await_close().await, 0);
    for (user, password) in [("analyst", "wrong"), ("auditor", PASSWORD), ("nobody", PASSWORD), ("", "")] {
        let mut client = endpoint.connect().await;
        assert_eq!(client.log_in(user, password).await, Err(SaslAuthenticationFailed));
        assert_eq!(client.await_close().await, 0);
    }
    endpoint.await_refusals("login", 5).await;

    let mut analyst = endpoint.connect().await;
    analyst.log_in("analyst", PASSWORD).await.unwrap();
    let renewed = PASSWORD.repeat(3);
    fs::write(endpoint.node.root().join("analyst"), &renewed).unwrap();
    until("the new password", async || endpoint.connect().await.log_in("analyst", &renewed).await.is_ok()).await;
    analyst.send(&ask).await;
    assert_eq!(analyst.await_close().await, 0);
}

#[tokio::test]
async fn a_replay_client_cannot_bypass_its_topic_list_through_a_sidecar() {
    let archive = Archive::directory().await;
    let sidecar = with_clients(archive.node()).serve().await;
    let mut request = tonic::Request::new(uncommitted(&Log::new("salaries"), 0));
    request.metadata_mut().insert("authorization", format!("Bearer {PASSWORD}").parse().unwrap());
    assert_fails(sidecar.tiering().fetch(request).await, Code::PermissionDenied, &["replay"]);

    let node = with_clients(archive.node()).set("clients.analyst", "role", "read");
    node.run(&["ls"]).await.exited(2, &["clients.analyst", "role = \"replay\""]);
}

#[tokio::test]
async fn an_address_beyond_loopback_is_refused_without_tls_and_clients() {
    let archive = Archive::directory().await;
    // This address is reserved for documentation, so it could not be bound even if the check were broken.
    let beyond = ["replay", "--listen", "192.0.2.1:9192"];
    archive.node().run(&beyond).await.exited(2, &["[tls] and [clients.NAME]", "--insecure"]);
    with_clients(archive.node()).run(&beyond).await.exited(2, &["add [tls] to"]);
    Archive::uninitialized().node().run(&["replay", "--listen", "127.0.0.1:0"]).await.exited(2, &["no archive"]);
}

#[tokio::test]
async fn an_encrypted_topic_needs_a_login_even_once_its_policy_has_changed() {
    let stores = Stores::directories().await;
    let [secret, public] = ["payments.eu", "orders"].map(|topic| Log::with_records(topic, 10));
    let sidecar = stores.node(ENCRYPTED_RULE).serve().await;
    sidecar.roll_at(&secret, &[0, 10]).await;
    sidecar.roll_at(&public, &[0, 10]).await;
    let whole = (secret.bytes(0..10).to_vec(), Ok(10));

    for rules in [ENCRYPTED_RULE, ""] {
        let endpoint = stores.node(rules).replay(&[]).await;
        let mut anyone = endpoint.connect().await;
        assert_eq!(anyone.fetch("payments.eu", 0).await.err(), Some(TopicAuthorizationFailed));
        assert_eq!(anyone.offset("payments.eu", time_of(5)).await, Err(TopicAuthorizationFailed));
        assert_eq!(anyone.topics().await.contains(&"payments.eu".into()), rules.is_empty());
        assert_eq!(anyone.read_from("orders", 0).await.1, Ok(10));
        assert_mentions(&endpoint.stderr.text(), &["payments.eu", "[clients.NAME]", "--allow-anonymous"]);

        let endpoint = with_clients(stores.node(rules)).replay(&[]).await;
        let mut auditor = endpoint.connect().await;
        auditor.log_in("auditor", &PASSWORD.repeat(2)).await.unwrap();
        assert_eq!(auditor.read_from("payments.eu", 0).await, whole);

        let endpoint = stores.node(rules).replay(&["--allow-anonymous"]).await;
        assert_eq!(endpoint.connect().await.read_from("payments.eu", 0).await, whole);
    }
}
