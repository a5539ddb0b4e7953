//! Tests that the settings of a cloud store take effect, and that invalid ones are refused.

use std::{fs, sync::Arc};

use aws_sdk_s3::types::{ServerSideEncryption, StorageClass};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    certificates::Authority,
    clouds::{Cloud, CloudArchive},
    expect::assert_mentions,
    kafka::segment::Segment,
    node::Node,
    proxy::{Fault, Request},
};

const STORE: &str = "stores.default";

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_s3_compatible_store_that_rejects_checksums_works_with_checksums_off() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let has_checksum = |request: &Request| {
        let headers = format!("{:?}", request.headers);
        ["x-amz-checksum", "x-amz-sdk-checksum", "x-amz-trailer", "aws-chunked"]
            .iter()
            .any(|word| headers.contains(word))
    };
    let refusal = "<Error><Code>InvalidArgument</Code><Message>this clone has no checksums</Message></Error>";
    let _clone = proxy.always(has_checksum, Fault::Reply(400, refusal));
    let segment = Segment::of_size("orders", 32 * MIB);
    let refused = archive.sidecar().await.copy(&Segment::of_size("orders", KIB)).await.unwrap_err();
    assert_mentions(refused.message(), &["InvalidArgument", "this clone has no checksums"]);

    proxy.reset_traffic();
    let sidecar = archive.node().set(STORE, "checksums", false).serve().await;
    sidecar.copy(&segment).await.unwrap();
    assert!(archive.get(&archive.key(".log").await).await == segment.bytes);
    sidecar.delete(&segment).await.unwrap();
    archive.assert_no(".log").await;
    let is_unchecked = |request: &Request| request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD";
    assert_eq!(proxy.traffic().count(is_unchecked), 0);
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn encryption_covers_every_object_and_a_storage_class_only_large_ones() {
    for (setting, expected) in [("SSE-S3", ServerSideEncryption::Aes256), ("sse-kms", ServerSideEncryption::AwsKms)] {
        let archive = Archive::minio().await;
        let node = archive.node().set(STORE, "storage_class", "reduced_redundancy");
        let key_id = (expected == ServerSideEncryption::AwsKms).then_some("coldlog-test");
        let node = key_id.iter().fold(node, |node, id| node.set(STORE, "kms_key_id", *id));
        let sidecar = node.set(STORE, "server_side_encryption", setting).serve().await;
        for segment in [Segment::of_size("whole", MIB), Segment::of_size("parts", 9 * MIB)] {
            sidecar.copy(&segment).await.unwrap();
            archive.sidecar().await.assert_reads(&segment).await;
        }
        let bucket = archive.bucket();
        let keys = [archive.keys("data/").await, archive.keys("index/").await].concat();
        assert!(keys.len() >= 6, "{keys:?}");
        for key in keys {
            let head = bucket.client.head_object().bucket(&bucket.name).key(format!("{}{key}", bucket.prefix));
            let head = head.send().await.unwrap();
            assert_eq!(head.storage_class, key.ends_with(".log").then_some(StorageClass::ReducedRedundancy), "{key}");
            assert_eq!(head.server_side_encryption(), Some(&expected), "{key}");
            assert_eq!(head.ssekms_key_id().map(|id| id.trim_start_matches("arn:aws:kms:")), key_id, "{key}");
        }
    }
}

/// Starts a TLS proxy in front of `server`, and returns its origin.
async fn tls_front(server: &str, authority: &Authority) -> (String, AbortOnDropHandle<()>) {
    let issued = authority.issue("127.0.0.1");
    let chain = vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).unwrap();
    let provider = tokio_rustls::rustls::crypto::aws_lc_rs::default_provider();
    let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions().unwrap();
    let config = builder.with_no_client_auth().with_single_cert(chain, key).unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let server = server.trim_start_matches("http://").to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("https://{}", listener.local_addr().unwrap());
    let accept = async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            let server = TcpStream::connect(server.clone());
            connections.spawn(async { copy_bidirectional(&mut handshake.await?, &mut server.await?).await });
        }
    };
    (origin, AbortOnDropHandle::new(tokio::spawn(accept)))
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn a_private_certificate_authority_is_trusted_only_when_configured() {
    futures::future::join_all([Cloud::S3, Cloud::Azure, Cloud::Gcs].map(async |cloud| {
        let remote = CloudArchive::new(cloud).await;
        let authority = Authority::new("private");
        let (origin, _running) = tls_front(&remote.server, &authority).await;
        let node = remote.with_endpoint(&origin, remote.node().await);
        node.run(&["ls"]).await.exited(1, &["certificate"]);
        let node = node.set(STORE, "ca_file", "ca.pem");
        fs::write(node.root().join("ca.pem"), Authority::new("another").pem()).unwrap();
        node.run(&["ls"]).await.exited(1, &["certificate"]);
        fs::write(node.root().join("ca.pem"), authority.pem()).unwrap();
        node.run(&["ls"]).await.succeeded();
    }))
    .await;
}

#[tokio::test]
async fn a_wrong_setting_is_explained_and_a_secret_in_it_is_not_shown() {
    for (url, key, value, expected) in [
        ("s3://b", "storage_class", "glacier", "GLACIER has to be restored"),
        ("s3://b", "storage_class", "DEEP_ARCHIVE", "the coldest that works is GLACIER_IR"),
        ("s3://b", "storage_class", "STANDART", "should be one of STANDARD, "),
        ("s3://b", "server_side_encryption", "yes", "\"sse-s3\" or \"sse-kms\""),
        ("s3://b", "kms_key_id", "k", "this setting needs server_side_encryption"),
        ("s3://b", "ca_file", "junk", "must hold only certificates"),
        ("s3://b", "credentials_file", "junk", "profile needs aws_access_key_id"),
        ("gs://b", "credentials_file", "junk", "a service account's JSON key"),
        ("az://logs", "credentials_file", "junk", "a connection string"),
        ("az://logs", "credentials_file", "AccountKey=hush", "must be the path of a file"),
        ("az://logs", "endpoint", "https://a.example/?sig=hush", "no query or credentials"),
        ("az://logs", "storage_class", "STANDARD", "only an S3 store has this setting"),
        ("gs://b", "region", "eu", "only an S3 store has this setting"),
        ("folder", "endpoint", "http://a.example", "does not have this setting"),
        ("", "url", "az://logs/p?sig=hush", "no query or credentials"),
        ("", "url", "s3://id:hush@b/p", "no query or credentials"),
        ("", "url", "az://Logs", "3 to 63 of"),
        ("", "url", "abfss://logs@account/p", "CONTAINER@ACCOUNT.dfs.core.windows.net"),
        ("", "url", "gs://b/../p", "end in a dot"),
    ] {
        // The invalid cache size stops the command from contacting a store, in case the setting under test is accepted.
        let node = Node::new().set(STORE, "url", url).set(STORE, key, value).set("cache", "memory", "1");
        fs::write(node.root().join("junk"), "-----BEGIN CERTIFICATE-----\nhush\n-----END CERTIFICATE-----").unwrap();
        let outcome =
            node.run(&["ls"]).await.exited(2, &["coldlog.toml, line ", &format!("{STORE}.{key}: "), expected]);
        assert!(!outcome.stderr.contains("hush"), "{}", outcome.stderr);
    }
}
