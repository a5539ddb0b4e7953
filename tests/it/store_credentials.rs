//! Credentials come from a file or from the cloud's chain, change with no restart, and are never shown.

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
    clouds::{Cloud, Login, Remote, azure_sas, minio_session, s3_login},
    expect::assert_mentions,
    kafka::segment::Segment,
    proxy::{Fault, Request, any},
    wait::until,
};

/// What shows who is calling: a session token, a SAS signature or a bearer token.
fn proof(request: &Request) -> String {
    let header = |name| request.headers.get(name).map(|value| value.to_str().unwrap().trim_start_matches("Bearer "));
    let sas = request.query.get("sig").map(String::as_str);
    header("x-amz-security-token").or(sas).or(header("authorization")).unwrap().into()
}

fn proofs(remote: &Remote) -> BTreeSet<String> {
    remote.proxy.traffic().matching(any("")).map(|exchange| proof(&exchange.request)).collect()
}

fn assert_hidden(shown: &str, secrets: impl IntoIterator<Item = String>) {
    for secret in secrets {
        assert!(!shown.contains(&secret), "{secret} is shown");
    }
}

async fn a_file_is_followed(cloud: Cloud) {
    let remote = Remote::new(cloud).await;
    let (old, new) = (remote.login().await, remote.login().await);
    let sidecar = remote.node_with(&old.text).env("RUST_LOG", "trace").serve().await;
    let (file, segment) = (sidecar.node.root().join("credentials"), Segment::of_size("orders", KIB));
    sidecar.copy(&Segment::of_size("before", KIB)).await.unwrap();

    let outage = remote.proxy.always(any(""), Fault::DropReply);
    let mut shown = format!("{:?}", sidecar.copy(&segment).await.unwrap_err());
    outage.lift();
    let revoked = proofs(&remote);
    let _revoked =
        remote.proxy.always(move |request: &Request| revoked.contains(&proof(request)), Fault::Reply(403, ""));
    shown += &format!("{:?}", sidecar.copy(&segment).await.unwrap_err());

    fs::write(&file, &new.secret).unwrap();
    until("the refusal", async || format!("{:?}", sidecar.status().await).contains("credentials_file")).await;
    shown += &format!("{:?}", sidecar.status().await);

    fs::write(&file, &new.text).unwrap();
    until("a copy with the new credentials", async || sidecar.copy(&segment).await.is_ok()).await;
    sidecar.assert_reads(&segment).await;
    shown += &sidecar.stderr.text();
    assert_mentions(&shown, &["TRACE", "HTTP 403"]);
    assert_hidden(&shown, proofs(&remote).into_iter().chain([old.secret, new.secret]));
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn a_credentials_file_is_followed_and_never_shown() {
    futures::future::join_all([Cloud::S3, Cloud::Azure, Cloud::Gcs].map(a_file_is_followed)).await;
}

/// Stands in for a machine's metadata service. Its credentials are all about to expire.
async fn token_service(cloud: Cloud) -> (String, AbortOnDropHandle<()>) {
    let count = Arc::new(AtomicUsize::new(0));
    let issue = move || async move {
        let (token, expiry) =
            (format!("token-{}-", count.fetch_add(1, SeqCst)), Timestamp::now() + SignedDuration::from_secs(2));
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

async fn the_chain_is_asked_again(cloud: Cloud) {
    let (remote, (service, _running)) = (Remote::new(cloud).await, token_service(cloud).await);
    // Azurite takes a bearer token only over TLS, so here the token gets no further than the proxy.
    let _outage = (cloud == Cloud::Azure).then(|| remote.proxy.always(any(""), Fault::ERROR));
    let node = remote.node_without_credentials().env("RUST_LOG", "trace");
    let node = node.env("GCE_METADATA_HOST", &service).env("GCE_METADATA_IP", &service);
    let url = format!("http://{service}/token");
    let sidecar = node.env("IDENTITY_ENDPOINT", &url).env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url).serve().await;
    until("a third token", async || {
        assert_eq!(sidecar.copy(&Segment::of_size("orders", KIB)).await.is_ok(), cloud != Cloud::Azure);
        proofs(&remote).len() >= 3
    })
    .await;
    assert_hidden(&format!("{}{:?}", sidecar.stderr.text(), sidecar.status().await), proofs(&remote));
}

#[tokio::test]
#[ignore = "needs MinIO, Azurite and fake-gcs-server: run make test"]
async fn a_machines_own_credentials_are_renewed_and_never_shown() {
    futures::future::join_all([Cloud::S3, Cloud::Azure, Cloud::Gcs].map(the_chain_is_asked_again)).await;
}

async fn permissions_suffice(remote: &Remote, reader: Login, writer: Login) {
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
    let remote = Remote::new(Cloud::S3).await;
    let documented = include_str!("../../docs/stores.md").split("```json").nth(1).unwrap().split("```").next().unwrap();
    let root = remote.url.trim_start_matches("s3://");
    let policy = documented.replace("BUCKET/PREFIX", root).replace("BUCKET", root.split('/').next().unwrap());
    let writing: Value = serde_json::from_str(&policy).unwrap();
    let mut reading = writing.clone();
    reading["Statement"].as_array_mut().unwrap().pop();
    let (reader, writer) = (minio_session(Some(reading)).await, minio_session(Some(writing)).await);
    permissions_suffice(&remote, s3_login(&reader), s3_login(&writer)).await;

    permissions_suffice(&Remote::new(Cloud::Azure).await, azure_sas("rl"), azure_sas("rwdl")).await;
}
