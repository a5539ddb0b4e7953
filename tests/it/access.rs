//! Tests access control on the gRPC API: the socket's permissions, TLS, clients and their roles, and changes to them
//! while the sidecar runs.

use std::{fs, os::unix::fs::PermissionsExt};

use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
};
use tonic::{
    Code, Request, Status,
    client::Grpc,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_prost::ProstCodec;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    certificates::{Authority, IssuedCertificate},
    client::{Client, reply},
    expect::{assert_fails, assert_same_bytes},
    kafka::{log::Log, segment::Segment},
    node::Node,
    sidecar::Sidecar,
    wait::{until, with_timeout},
};

const ROLES: [&str; 3] = ["read", "broker", "admin"];
const STATUS: &str = "/coldlog.v1.Admin/GetStatus";

fn token(role: &str) -> String {
    format!("secret-of-{role}-0123456789")
}

fn write(node: &Node, name: &str, text: &str) {
    fs::write(node.root().join(name), text).unwrap();
}

fn write_identity(node: &Node, authority: &Authority) {
    let issued = authority.issue("127.0.0.1");
    write(node, "server.pem", &issued.certificate);
    write(node, "server.key", &issued.key);
}

fn with_tls(node: Node, authority: &Authority) -> Node {
    write_identity(&node, authority);
    node.set("tls", "certificate", "server.pem").set("tls", "private_key", "server.key")
}

/// Configures one token client for each role, named after the role.
fn with_tokens(node: Node) -> Node {
    ROLES.iter().fold(node, |node, role| {
        write(&node, role, &format!("\u{feff}{}\r\n", token(role)));
        node.set(&format!("clients.{role}"), "role", role.to_uppercase()).set(
            &format!("clients.{role}"),
            "token_file",
            *role,
        )
    })
}

/// Returns a node with TLS, the token clients, and two clients that authenticate with certificates.
fn secured(archive: &Archive, authority: &Authority) -> Node {
    let node = with_tokens(with_tls(archive.node(), authority));
    write(&node, "ca.pem", &authority.pem());
    node.set("tls", "client_ca", "ca.pem")
        .set("clients.kafka", "role", "broker")
        .set("clients.kafka", "certificate_name", "Kafka.example.test")
        .set("clients.spark", "role", "read")
        .set("clients.spark", "certificate_name", "spiffe://example.test/spark")
}

fn connect(sidecar: &Sidecar, trusted: &Authority, identity: Option<IssuedCertificate>) -> Client {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trusted.pem()));
    if let Some(issued) = identity {
        tls = tls.identity(Identity::from_pem(issued.certificate, issued.key));
    }
    let endpoint = Endpoint::from_shared(format!("https://{}", sidecar.addresses.listen)).unwrap();
    Client { channel: endpoint.tls_config(tls).unwrap().connect_lazy() }
}

/// Calls `method` with an empty message. Most methods reject that as invalid, but only after authorization.
async fn call(client: &Client, method: &'static str, token: Option<&str>) -> Result<(), Status> {
    let mut request = Request::new(());
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    let mut grpc = Grpc::new(client.channel.clone());
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    reply(grpc.unary(request, method.parse().unwrap(), ProstCodec::<(), ()>::default())).await
}

fn is_refused<T>(result: Result<T, Status>) -> bool {
    result.is_err_and(|status| status.code() == Code::Unauthenticated)
}

fn edit_config(sidecar: &Sidecar, edit: impl FnOnce(&mut toml::Table)) {
    let mut config = fs::read_to_string(sidecar.node.root().join("coldlog.toml")).unwrap().parse().unwrap();
    edit(&mut config);
    write(&sidecar.node, "coldlog.toml", &config.to_string());
}

async fn await_log(sidecar: &Sidecar, words: &str) {
    until(words, async || sidecar.stderr.text().contains(words)).await;
}

#[tokio::test]
async fn each_method_requires_its_role_and_the_health_check_requires_none() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let sidecar = secured(&archive, &authority).serve().await;
    let client = connect(&sidecar, &authority, None);
    client.assert_healthy().await;
    for (method, least) in [
        ("/coldlog.v1.Segments/Read", 0),
        ("/coldlog.v1.Segments/ReadIndex", 0),
        ("/coldlog.v1.Tiering/Fetch", 0),
        ("/coldlog.v1.Tiering/OffsetForTime", 0),
        ("/coldlog.v1.Tiering/GetProgress", 0),
        ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", 0),
        ("/coldlog.v1.Segments/Copy", 1),
        ("/coldlog.v1.Segments/Delete", 1),
        ("/coldlog.v1.Tiering/Roll", 1),
        ("/coldlog.v1.Tiering/Trim", 1),
        ("/coldlog.v1.Tiering/DeletePartition", 1),
        (STATUS, 2),
        ("/coldlog.v1.Admin/NotInTheTable", 3),
    ] {
        assert_fails(call(&client, method, None).await, Code::Unauthenticated, &["send a token"]);
        assert_fails(call(&client, method, Some(&token("other"))).await, Code::Unauthenticated, &["no client"]);
        for (rank, role) in ROLES.iter().enumerate() {
            let result = call(&client, method, Some(&token(role))).await;
            if rank < least {
                let refusal = assert_fails(result, Code::PermissionDenied, &[&format!("has the role `{role}`")]);
                assert_eq!(refusal.metadata().get("coldlog-refused").unwrap(), "caller");
            } else if let Err(status) = result {
                assert_eq!(status.code(), Code::InvalidArgument, "{method} as {role}: {status}");
            }
        }
    }
    assert!(!sidecar.stderr.text().contains("secret-of"));
}

#[tokio::test]
async fn the_read_role_can_read_segments_but_cannot_delete_or_fence() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let sidecar = secured(&archive, &authority).serve().await;
    let broker = connect(&sidecar, &authority, Some(authority.issue("kafka.example.test")));
    let reader = connect(&sidecar, &authority, Some(authority.issue("spiffe://example.test/spark")));
    let segment = Segment::of_size("orders", 3 * MIB);
    broker.copy(&segment).await.unwrap();
    assert_fails(reader.delete(&segment).await, Code::PermissionDenied, &["spark", "needs `broker`"]);
    reader.assert_reads(&segment).await;

    let log = Log::new("events");
    reader.progress(&log, 0).await.unwrap();
    assert_fails(reader.progress_as_leader(&log, 0).await, Code::PermissionDenied, &["leader_epoch", "needs `broker`"]);
    archive.assert_no("events").await;
    broker.progress_as_leader(&log, 0).await.unwrap();
}

#[tokio::test]
async fn a_client_certificate_must_be_trusted_unexpired_and_match_a_client() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let sidecar = secured(&archive, &authority).serve().await;
    let segment = Segment::of_size("orders", KIB);
    for name in ["other.example.test", "*.example.test"] {
        let client = connect(&sidecar, &authority, Some(authority.issue(name)));
        assert_fails(client.delete(&segment).await, Code::Unauthenticated, &["certificate_name", name]);
    }
    let name = "kafka.example.test";
    for issued in [Authority::new("ca").issue(name), authority.issue_until(name, 2001)] {
        connect(&sidecar, &authority, Some(issued)).delete(&segment).await.unwrap_err();
    }
    call(&sidecar, STATUS, Some(&token("admin"))).await.expect_err("it did not use TLS");
    archive.assert_no("orders").await;
}

#[tokio::test]
async fn a_removed_client_loses_its_open_connection_and_its_running_read() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let segment = Segment::of_size("orders", 16 * MIB);
    archive.seed([&segment]).await;
    let sidecar = secured(&archive, &authority).serve().await;
    let broker = connect(&sidecar, &authority, Some(authority.issue("kafka.example.test")));
    let mut running = broker.open(&segment, 0, None).await.unwrap();
    running.next().await.unwrap();

    edit_config(&sidecar, |config| drop(config["clients"].as_table_mut().unwrap().remove("kafka")));
    until("the refusal", async || is_refused(broker.open(&segment, 0, Some(0)).await)).await;
    assert_fails(running.rest().await, Code::Unauthenticated, &["no client"]);
}

#[tokio::test]
async fn tokens_and_certificates_change_without_a_restart() {
    let archive = Archive::directory().await;
    let old = Authority::new("old");
    let new = Authority::new("new");
    let sidecar = secured(&archive, &old).serve().await;
    let admin = connect(&sidecar, &old, None);
    let broker = connect(&sidecar, &old, Some(old.issue("kafka.example.test")));
    let segment = Segment::of_size("orders", KIB);
    broker.copy(&segment).await.unwrap();

    write(&sidecar.node, "admin", &token("next"));
    until("the new token", async || call(&admin, STATUS, Some(&token("next"))).await.is_ok()).await;
    assert!(is_refused(call(&admin, STATUS, Some(&token("admin"))).await));

    write(&sidecar.node, "ca.pem", &(old.pem() + &new.pem()));
    write_identity(&sidecar.node, &new);
    let renewed = connect(&sidecar, &new, Some(new.issue("kafka.example.test")));
    until("the new certificates", async || renewed.read_all(&segment).await.is_ok()).await;
    broker.assert_reads(&segment).await;

    write(&sidecar.node, "ca.pem", &new.pem());
    until("the old issuer to go", async || is_refused(broker.read_all(&segment).await)).await;
    renewed.assert_reads(&segment).await;
}

#[tokio::test]
async fn a_reload_can_tighten_access_but_cannot_remove_tls_or_all_clients() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let sidecar = with_tokens(archive.node()).serve().await;
    call(&sidecar, STATUS, Some(&token("admin"))).await.unwrap();
    write_identity(&sidecar.node, &authority);
    let tls = toml::toml! { certificate = "server.pem" private_key = "server.key" };
    edit_config(&sidecar, |config| drop(config.insert("tls".into(), tls.clone().into())));
    until("plain text to end", async || is_refused(call(&sidecar, STATUS, Some(&token("admin"))).await)).await;

    edit_config(&sidecar, |config| drop(config.remove("tls")));
    await_log(&sidecar, "removing [tls]").await;
    edit_config(&sidecar, |config| {
        config.insert("tls".into(), tls.into());
        config.remove("clients");
    });
    await_log(&sidecar, "removing the last client").await;
    let client = connect(&sidecar, &authority, None);
    assert!(is_refused(call(&client, STATUS, None).await));
    call(&client, STATUS, Some(&token("admin"))).await.unwrap();
}

#[tokio::test]
async fn the_socket_admits_its_owner_and_group_without_credentials() {
    let archive = Archive::directory().await;
    let sidecar = Sidecar::start(secured(&archive, &Authority::new("ca")), &[]).await;
    let socket = fs::metadata(sidecar.node.data_dir().join("coldlog.sock")).unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o660);
    sidecar.copy(&Segment::of_size("orders", KIB)).await.unwrap();
    sidecar.status().await;
}

#[tokio::test]
async fn an_address_beyond_loopback_is_refused_without_both_tls_and_clients() {
    // The port is already taken, so the sidecar could not bind it even if the check were broken.
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let serve = ["serve", "--listen", &format!("0.0.0.0:{}", taken.local_addr().unwrap().port())];
    let archive = Archive::directory().await;
    archive.node().run(&serve).await.exited(2, &["not loopback", "add [tls] and [clients.NAME] to", "--insecure"]);
    with_tokens(archive.node()).run(&serve).await.exited(2, &["add [tls] to"]);
    with_tls(archive.node(), &Authority::new("ca")).run(&serve).await.exited(2, &["add [clients.NAME] to"]);
}

#[tokio::test]
async fn stalled_and_idle_connections_do_not_lock_out_clients() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let segment = Segment::of_size("orders", 8 * MIB);
    archive.seed([&segment]).await;
    let sidecar = secured(&archive, &authority).serve().await;
    let broker = connect(&sidecar, &authority, Some(authority.issue("kafka.example.test")));
    let running = broker.open(&segment, 0, None).await.unwrap();
    let mut stranger = HealthClient::new(connect(&sidecar, &authority, None).channel);
    let mut idle = reply(stranger.watch(HealthCheckRequest::default())).await.unwrap();
    idle.message().await.unwrap();

    let mut stalled = Vec::new();
    for _ in 0..260 {
        stalled.push(TcpStream::connect(&sidecar.addresses.listen).await.unwrap());
    }
    with_timeout("the unauthenticated connection to be closed", idle.message()).await.unwrap_err();
    call(&connect(&sidecar, &authority, None), STATUS, Some(&token("admin"))).await.unwrap();
    assert_same_bytes(&running.rest().await.unwrap(), &segment.bytes);
    for mut connection in stalled {
        assert_eq!(with_timeout("the deadline", connection.read(&mut [0])).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn an_invalid_access_setting_is_reported_without_printing_secrets() {
    let archive = Archive::directory().await;
    let authority = Authority::new("ca");
    let other = authority.issue("127.0.0.1");
    for (table, key, value, expected) in [
        ("clients.read", "role", "reader", "clients.read.role: \"reader\" is not a role; did you mean `read`?"),
        ("clients.read", "token", "secret-of-mine", "did you mean `token_file`?"),
        ("clients.read", "token_file", "short", "short: the file must hold 16 to"),
        ("clients.read", "token_file", "admin", "has the same credential"),
        ("clients.read", "certificate_name", "a.test", "and not both"),
        ("clients.new", "role", "read", "the table needs a token_file or a certificate_name"),
        ("clients.kafka", "certificate_name", "CN=kafka", "must be a DNS name or a URI"),
        ("tls", "private_key", "other.key", "tls: private_key is not the key of"),
        ("tls", "private_key", "admin", "should hold a private key in PEM"),
        ("tls", "client_ca", "other.key", "should hold certificates in PEM"),
        ("tls", "certificate", "absent.pem", "absent.pem: No such file"),
    ] {
        let node = secured(&archive, &authority).set(table, key, value);
        write(&node, "short", "secret-of-x");
        write(&node, "other.key", &other.key);
        let stderr = node.run(&["serve"]).await.exited(2, &["coldlog.toml, line", expected]).stderr;
        assert!(!stderr.contains("secret-of") && !stderr.contains(other.key.lines().nth(1).unwrap()), "{stderr}");
    }
    let unchecked = archive.node().set("clients.a", "role", "read").set("clients.a", "certificate_name", "a.test");
    unchecked.run(&["serve"]).await.exited(2, &["needs a client_ca"]);
    let open = with_tls(archive.node(), &authority).set("tls", "client_ca", "server.pem");
    open.run(&["serve"]).await.exited(2, &["client_ca alone does not restrict access"]);
}
