//! Tests that store credentials come from a file or the cloud's default provider chain, change without a restart, and
//! are never printed.

use std::{
    collections::BTreeSet,
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{
    KIB, MIB,
    clouds::{Cloud, CloudArchive, Login, azure_sas, minio_session, s3_login},
    expect::assert_mentions,
    kafka::segment::Segment,
    proxy::{Fault, Request, any},
    wait::until,
};

/// Returns the credential in a request: a session token, a SAS signature or a bearer token.
fn credential_of(request: &Request) -> String {
    let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap().trim_start_matches("Bearer "));
    let sas = request.query.get("sig").map(String::as_str);
    header("x-amz-security-token").or(sas).or(header("authorization")).unwrap().into()
}

fn credentials_seen(remote: &CloudArchive) -> BTreeSet<String> {
    remote.proxy.traffic().matching(any("")).map(|exchange| credential_of(&exchange.request)).collect()
}

fn assert_hidden(shown: &str, secrets: impl IntoIterator<Item = String>) {
    for secret in secrets {
        assert!(!shown.contains(&secret), "{secret} is shown");
    }
}

async fn assert_credentials_file_is_reloaded(cloud: Cloud) {
    let remote = CloudArchive::new(cloud).await;
    let old = remote.login().await;
    let new = remote.login().await;
    let sidecar = remote.node_with(&old.text).env("RUST_LOG", "trace").serve().await;
    let file = sidecar.node.root().join("credentials");
    let segment = Segment::of_size("orders", KIB);
    sidecar.copy(&Segment::of_size("before", KIB)).await.unwrap();

    let outage = remote.proxy.always(any(""), Fault::DropReply);
    let mut shown = format!("{:?}", sidecar.copy(&segment).await.unwrap_err());
    outage.lift();
    let revoked = credentials_seen(&remote);
    let _revoked =
        remote.proxy.always(move |request: &Request| revoked.contains(&credential_of(request)), Fault::Reply(403, ""));
    shown += &format!("{:?}", sidecar.copy(&segment).await.unwrap_err());

    fs::write(&file, &new.secret).unwrap();
    until("the refusal", async || format!("{:?}", sidecar.status().await).contains("credentials_file")).await;
    shown += &format!("{:?}", sidecar.status().await);

    fs::write(&file, &new.text).unwrap();
    until("a copy with the new credentials", async || sidecar.copy(&segment).await.is_ok()).await;
    sidecar.assert_reads(&segment).await;
    shown += &sidecar.stderr.text();
    assert_mentions(&shown, &["TRACE", "HTTP 403"]);
    assert_hidden(&shown, credentials_seen(&remote).into_iter().chain([old.secret, new.secret]));
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn a_credentials_file_is_reloaded_and_never_shown() {
    futures::future::join_all([Cloud::S3, Cloud::Azure, Cloud::Gcs].map(assert_credentials_file_is_reloaded)).await;
}

/// Starts a mock of a cloud metadata service on loopback. The credentials that it issues expire after two seconds.
async fn token_service(cloud: Cloud) -> (String, AbortOnDropHandle<()>) {
    let count = Arc::new(AtomicUsize::new(0));
    let issue = move || async move {
        let token = format!("token-{}-", count.fetch_add(1, SeqCst));
        let expiry = Timestamp::now() + SignedDuration::from_secs(2);
        let reply = match cloud {
            Cloud::S3 => {
                let keys = minio_session(None).await;
                json!({"AccessKeyId": keys.access_key_id(), "SecretAccessKey": keys.secret_access_key(),
                    "Token": keys.session_token(), "Expiration": expiry.to_string()})
            }
            _ => json!({"access_token": token, "expires_in": 2, "expires_on": expiry.as_second().to_string()}),
        };
        reply.to_string()
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let serve = async { axum::serve(listener, axum::Router::new().fallback(issue)).await.unwrap() };
    (address, AbortOnDropHandle::new(tokio::spawn(serve)))
}

async fn assert_provider_credentials_are_renewed(cloud: Cloud) {
    let remote = CloudArchive::new(cloud).await;
    let (service, _running) = token_service(cloud).await;
    // Azurite accepts a bearer token only over TLS, so the proxy fails Azure's requests after recording the token.
    let _outage = (cloud == Cloud::Azure).then(|| remote.proxy.always(any(""), Fault::ERROR));
    let node = remote.node_without_credentials().env("RUST_LOG", "trace");
    let node = node.env("GCE_METADATA_HOST", &service).env("GCE_METADATA_IP", &service);
    let url = format!("http://{service}/token");
    let sidecar = node.env("IDENTITY_ENDPOINT", &url).env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url).serve().await;
    until("a third token", async || {
        assert_eq!(sidecar.copy(&Segment::of_size("orders", KIB)).await.is_ok(), cloud != Cloud::Azure);
        credentials_seen(&remote).len() >= 3
    })
    .await;
    assert_hidden(&format!("{}{:?}", sidecar.stderr.text(), sidecar.status().await), credentials_seen(&remote));
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn credentials_from_a_metadata_service_are_renewed_and_never_shown() {
    futures::future::join_all([Cloud::S3, Cloud::Azure, Cloud::Gcs].map(assert_provider_credentials_are_renewed)).await;
}

async fn assert_permissions_suffice(remote: &CloudArchive, reader: Login, writer: Login) {
    let segment = Segment::of_size("orders", 9 * MIB);
    let writer = remote.node_with(&writer.text).serve().await;
    writer.copy(&segment).await.unwrap();
    let reader = remote.node_with(&reader.text).serve().await;
    reader.assert_reads(&segment).await;
    assert_mentions(reader.delete(&segment).await.unwrap_err().message(), &["HTTP 403"]);
    writer.delete(&segment).await.unwrap();
}

#[tokio::test]
#[ignore = "needs MinIO and Azurite: run make test"]
async fn the_documented_permissions_suffice() {
    let remote = CloudArchive::new(Cloud::S3).await;
    let documented =
        include_str!("../../docs/reference/stores.md").split("```json").nth(1).unwrap().split("```").next().unwrap();
    let root = remote.url.trim_start_matches("s3://");
    let policy = documented.replace("BUCKET/PREFIX", root).replace("BUCKET", root.split('/').next().unwrap());
    let writing: Value = serde_json::from_str(&policy).unwrap();
    let mut reading = writing.clone();
    reading["Statement"].as_array_mut().unwrap().pop();
    let reader = minio_session(Some(reading)).await;
    let writer = minio_session(Some(writing)).await;
    assert_permissions_suffice(&remote, s3_login(&reader), s3_login(&writer)).await;

    assert_permissions_suffice(&CloudArchive::new(Cloud::Azure).await, azure_sas("rl"), azure_sas("rwdl")).await;
}
