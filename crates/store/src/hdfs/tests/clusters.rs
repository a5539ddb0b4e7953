//! Tests that start their own HDFS cluster, because they inject faults or need a special configuration.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::error::Kind;
use futures::{StreamExt, stream};
use rustix::process::Signal;

use super::support::{
    Cluster, DEFAULT_TIMEOUT, SHORT_TIMEOUT, all_files, create_store, in_parts, raw_client, wait_until,
};
use crate::{
    Filter, HdfsSettings, PART_BYTES, Store,
    conformance::{pattern, tests::required_env},
    hdfs::HdfsStore,
};

/// Returns a body that spans several blocks, and does not end on the boundary of a packet or a cell.
fn large_body() -> Bytes {
    pattern(PART_BYTES + (5 << 20) + 77, 3)
}

async fn assert_reads_back(store: &HdfsStore, key: &str, body: &Bytes) {
    assert!(store.read(key).await.unwrap() == body);
    for range in [1..2, (1 << 20) - 5..(4 << 20) + 9, (12 << 20) - 1..20 << 20] {
        let expected = &body[range.start.min(body.len())..range.end.min(body.len())];
        assert!(store.read_range(key, range.start as u64..range.end as u64).await.unwrap() == expected, "{range:?}");
    }
}

async fn assert_round_trips(store: &HdfsStore, large: &Bytes) {
    store.put_parts("a/large", in_parts(large)).await.unwrap();
    assert_reads_back(store, "a/large", large).await;
    for small in [Bytes::new(), pattern(1000, 4)] {
        store.put("a/small", small.clone()).await.unwrap();
        assert_reads_back(store, "a/small", &small).await;
    }
    assert_eq!(store.list("a/", Filter::All).await.unwrap(), ["large", "small"]);
}

async fn start_ha_cluster() -> (Cluster, Cluster) {
    let name_nodes = Cluster::start("ha").await;
    let data_node = Cluster::start_in(name_nodes.directory.clone(), "datanode").await;
    (name_nodes, data_node)
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn an_upload_survives_namenode_failovers() {
    let (mut cluster, _data_node) = start_ha_cluster().await;
    let store = create_store(&cluster.settings("kafka"), DEFAULT_TIMEOUT).await;
    let body = large_body();
    for (key, command) in [("a", "fail over"), ("b", "stop the active")] {
        let rest = stream::once(async {
            cluster.run(command).await;
            Ok(body.slice(PART_BYTES..))
        });
        store.put_parts(key, in_parts(&body).take(1).chain(rest).boxed()).await.unwrap();
    }
    assert_eq!(store.list("", Filter::All).await.unwrap(), ["a", "b"]);
    for key in ["a", "b"] {
        assert_reads_back(&store, key, &body).await;
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_suspended_datanode_times_an_upload_out_and_leaves_no_file() {
    let (cluster, data_node) = start_ha_cluster().await;
    let settings = cluster.settings("kafka");
    let body = large_body();
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    let short_timeout_store = HdfsStore::new(&settings, SHORT_TIMEOUT).await.unwrap();
    // The first part ends inside a block, so that the second waits for acknowledgements rather than for a connection.
    let rest = stream::once(async {
        data_node.signal(Signal::STOP);
        Ok(body.slice(1 << 20..))
    });
    let error = short_timeout_store
        .put_parts("a", stream::iter([Ok(body.slice(..1 << 20))]).chain(rest).boxed())
        .await
        .unwrap_err();
    assert_eq!(error.kind, Kind::TimedOut, "{error}");
    assert_eq!(store.read("a").await.unwrap_err().kind, Kind::NotFound);

    data_node.signal(Signal::CONT);
    wait_until("the temporary file to go", async || all_files(&settings).await.is_empty()).await;
    wait_until("another attempt to succeed", async || {
        short_timeout_store.put_parts("a", in_parts(&body)).await.is_ok()
    })
    .await;
    assert_reads_back(&store, "a", &body).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_write_is_not_acknowledged_with_one_replica_of_two() {
    let mut cluster = Cluster::start("replicated").await;
    let settings = cluster.settings("kafka");
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    assert_round_trips(&store, &large_body()).await;

    // Both parts are in one block, which the library finishes on the DataNode that is left.
    let body = Bytes::from(b"written twice ".repeat(150_000));
    let rest = stream::once(async {
        cluster.run("stop a datanode").await;
        Ok(body.slice(1 << 20..))
    });
    let in_mid_write = store.put_parts("b/0", stream::iter([Ok(body.slice(..1 << 20))]).chain(rest).boxed()).await;
    // From now on the NameNode offers one DataNode, so no request fails.
    cluster.run("mark it dead").await;
    let from_the_start = store.put("b/1", body.clone()).await;
    for error in [in_mid_write.unwrap_err(), from_the_start.unwrap_err()] {
        assert!(error.is_transient() && error.to_string().contains("only 1 of the 2 replicas"), "{error}");
    }
    wait_until("the temporary files to go", async || all_files(&settings).await == ["a/large", "a/small"]).await;

    cluster.run("start it again").await;
    let body = Bytes::from(b"on two disks ".repeat(150_000));
    store.put("b/2", body.clone()).await.unwrap();
    assert_eq!(count_blocks_containing(cluster.directory.path(), &body[..1000]), 2);
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn an_upload_resumes_after_the_namenode_throttles_it() {
    let mut cluster = Cluster::start("throttling").await;
    let store = create_store(&cluster.settings("kafka"), DEFAULT_TIMEOUT).await;
    let body = large_body();
    for method in ["create", "addBlock", "complete"] {
        let command = format!("throttle {method}");
        if method == "create" {
            cluster.run(&command).await;
        }
        // The first part ends inside a block, so the second has to resume from its middle.
        let rest = stream::once(async {
            if method != "create" {
                cluster.run(&command).await;
            }
            Ok(body.slice(5 << 20..))
        });
        store.put_parts(method, stream::iter([Ok(body.slice(..5 << 20))]).chain(rest).boxed()).await.unwrap();
        cluster.run("check that it throttled").await;
        assert_reads_back(&store, method, &body).await;
    }
    cluster.run("throttle getListing").await;
    assert_eq!(store.list("", Filter::All).await.unwrap(), ["addBlock", "complete", "create"]);
    cluster.run("check that it throttled").await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_keytab_login_is_renewed_after_its_ticket_expires_with_wire_privacy_on() {
    /// This is slightly longer than the `ticket_lifetime` that Realm.java writes.
    const TICKET_LIFETIME: Duration = Duration::from_secs(7);
    let mut cluster = Cluster::start("kerberos").await;
    let directory = cluster.directory.path().to_owned();
    fs::copy(directory.join("krb5.conf"), required_env("COLDLOG_TEST_KRB5_CONFIG")).unwrap();
    let keytab = directory.join("coldlog.keytab");
    let moved_keytab = directory.join("moved_keytab");
    let login = |name: &str| HdfsSettings {
        principal: Some(format!("{name}@COLDLOG.TEST")),
        keytab: Some(keytab.clone()),
        ..cluster.settings("kafka")
    };
    let no_login = HdfsSettings { conf_dir: None, ..cluster.settings("kafka") };
    for (wrong_login, expected) in [(login("nobody"), "Kerberos login failed"), (no_login, "kerberos_principal")] {
        let error = HdfsStore::new(&wrong_login, DEFAULT_TIMEOUT).await.unwrap().create_root().await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let store = create_store(&login("coldlog"), DEFAULT_TIMEOUT).await;
    let body = pattern(5 << 20, 5);
    assert_round_trips(&store, &body).await;
    an_encryption_zone_holds_only_ciphertext(
        HdfsSettings { root: "/zone/kafka/".into(), ..login("coldlog") },
        &directory,
    )
    .await;

    // Without the keytab the ticket cannot be renewed. An open connection keeps working, but a new one fails.
    fs::rename(&keytab, &moved_keytab).unwrap();
    tokio::time::sleep(TICKET_LIFETIME).await;
    assert_reads_back(&store, "a/large", &body).await;
    cluster.run("restart").await;
    let error = store.list("a/", Filter::All).await.unwrap_err();
    assert_eq!(error.kind, Kind::Denied, "{error}");

    fs::rename(&moved_keytab, &keytab).unwrap();
    wait_until("the DataNode to be back", async || store.read("a/small").await.is_ok()).await;
    assert_round_trips(&store, &body).await;
}

/// This runs inside the Kerberos test, because a process can have only one `krb5.conf`.
async fn an_encryption_zone_holds_only_ciphertext(settings: HdfsSettings, directory: &Path) {
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    let body = pattern((5 << 20) + 1, 5);
    let before = count_blocks_containing(directory, &body[..1000]);
    assert_round_trips(&store, &body).await;
    assert!(before > 0, "the same pattern, written outside the zone, should be found");
    assert_eq!(count_blocks_containing(directory, &body[..1000]), before);

    let no_kms = HdfsStore::new(&HdfsSettings { conf_dir: None, ..settings }, DEFAULT_TIMEOUT).await.unwrap();
    let error = no_kms.read("a/large").await.unwrap_err();
    assert!(error.to_string().contains("hadoop.security.key.provider.path"), "{error}");
}

/// Counts the DataNode's files of a megabyte or more that have `bytes` near their start.
fn count_blocks_containing(directory: &Path, bytes: &[u8]) -> usize {
    let count = |path: PathBuf| match fs::read(&path) {
        Ok(file) => usize::from(file.len() >= 1 << 20 && file[..4096].windows(bytes.len()).any(|some| some == bytes)),
        Err(_) => count_blocks_containing(&path, bytes),
    };
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| count(entry.path())).sum()
}

#[tokio::test]
#[ignore = "needs HDFS: run make test-full"]
async fn slow_erasure_coded_files_are_read_with_two_of_five_datanodes_gone() {
    let mut cluster = Cluster::start("coded").await;
    let settings = cluster.settings("coded/kafka");
    let body = large_body();
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    assert_round_trips(&store, &body).await;
    let used = raw_client(&settings).get_content_summary(&store.path("a/large")).await.unwrap();
    assert!(used.space_consumed > used.length && used.space_consumed < 2 * used.length, "not coded: {used:?}");
    for _ in 0..2 {
        cluster.run("stop a datanode").await;
        assert_reads_back(&store, "a/large", &body).await;
        assert_reads_back(&store, "a/small", &pattern(1000, 4)).await;
    }
    let error = store.put_parts("a/no-spare", in_parts(&body)).await.unwrap_err();
    assert!(error.to_string().contains("only 3 of the 4 erasure-coded parts"), "{error}");
    cluster.run("stop a datanode").await;
    assert!(store.read("a/large").await.unwrap_err().is_transient());
}
