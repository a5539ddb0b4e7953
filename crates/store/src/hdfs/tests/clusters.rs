//! Tests that each start a cluster of their own.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use coldlog_common::error::Kind;
use futures::{StreamExt, stream};
use rustix::process::Signal;

use super::support::{Cluster, SHORT, USUAL, all_files, created, direct, in_parts, until};
use crate::{
    Filter, HdfsSettings, PART_BYTES, Store,
    conformance::{from_env, pattern},
    hdfs::Hdfs,
};

/// Of several blocks, and not ending on the edge of a packet or a cell.
fn large() -> Bytes {
    pattern(PART_BYTES + (5 << 20) + 77, 3)
}

async fn reads_back(store: &Hdfs, key: &str, body: &Bytes) {
    assert!(store.read(key).await.unwrap() == body);
    for range in [1..2, (1 << 20) - 5..(4 << 20) + 9, (12 << 20) - 1..20 << 20] {
        let expected = &body[range.start.min(body.len())..range.end.min(body.len())];
        assert!(store.read_range(key, range.start as u64..range.end as u64).await.unwrap() == expected, "{range:?}");
    }
}

async fn round_trips(store: &Hdfs, large: &Bytes) {
    store.put_parts("a/large", in_parts(large)).await.unwrap();
    reads_back(store, "a/large", large).await;
    for small in [Bytes::new(), pattern(1000, 4)] {
        store.put("a/small", small.clone()).await.unwrap();
        reads_back(store, "a/small", &small).await;
    }
    assert_eq!(store.list("a/", Filter::All).await.unwrap(), ["large", "small"]);
}

async fn pair() -> (Cluster, Cluster) {
    let name_nodes = Cluster::start("ha").await;
    let data_node = Cluster::start_in(name_nodes.folder.clone(), "datanode").await;
    (name_nodes, data_node)
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn an_upload_and_a_store_outlive_namenode_failovers() {
    let (mut cluster, _data_node) = pair().await;
    let store = created(&cluster.settings("kafka"), USUAL).await;
    let body = large();
    for (key, command) in [("a", "fail over"), ("b", "stop the active")] {
        let rest = stream::once(async {
            cluster.tell(command).await;
            Ok(body.slice(PART_BYTES..))
        });
        store.put_parts(key, in_parts(&body).take(1).chain(rest).boxed()).await.unwrap();
    }
    assert_eq!(store.list("", Filter::All).await.unwrap(), ["a", "b"]);
    for key in ["a", "b"] {
        reads_back(&store, key, &body).await;
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_suspended_datanode_times_an_upload_out_and_leaves_no_file() {
    let (cluster, data_node) = pair().await;
    let settings = cluster.settings("kafka");
    let body = large();
    let store = created(&settings, USUAL).await;
    let hasty = Hdfs::new(&settings, SHORT).await.unwrap();
    // A part that ends inside a block, so that what follows waits for acknowledgements and not for a connection.
    let rest = stream::once(async {
        data_node.signal(Signal::STOP);
        Ok(body.slice(1 << 20..))
    });
    let error = hasty.put_parts("a", stream::iter([Ok(body.slice(..1 << 20))]).chain(rest).boxed()).await.unwrap_err();
    assert_eq!(error.kind, Kind::TimedOut, "{error}");
    assert_eq!(store.read("a").await.unwrap_err().kind, Kind::NotFound);

    data_node.signal(Signal::CONT);
    until("the temporary file to go", async || all_files(&settings).await.is_empty()).await;
    until("another try to succeed", async || hasty.put_parts("a", in_parts(&body)).await.is_ok()).await;
    reads_back(&store, "a", &body).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_write_is_not_acknowledged_with_one_replica_of_two() {
    let mut cluster = Cluster::start("replicated").await;
    let settings = cluster.settings("kafka");
    let store = created(&settings, USUAL).await;
    round_trips(&store, &large()).await;

    // Both parts are in one block, which the library finishes on the DataNode that is left.
    let body = Bytes::from(b"written twice ".repeat(150_000));
    let rest = stream::once(async {
        cluster.tell("stop a datanode").await;
        Ok(body.slice(1 << 20..))
    });
    let in_mid_write = store.put_parts("b/0", stream::iter([Ok(body.slice(..1 << 20))]).chain(rest).boxed()).await;
    // From now on the NameNode offers one DataNode, so no request fails.
    cluster.tell("mark it dead").await;
    let from_the_start = store.put("b/1", body.clone()).await;
    for error in [in_mid_write.unwrap_err(), from_the_start.unwrap_err()] {
        assert!(error.is_transient() && error.to_string().contains("only 1 of the 2 replicas"), "{error}");
    }
    until("the temporary files to go", async || all_files(&settings).await == ["a/large", "a/small"]).await;

    cluster.tell("start it again").await;
    let body = Bytes::from(b"on two disks ".repeat(150_000));
    store.put("b/2", body.clone()).await.unwrap();
    assert_eq!(blocks_holding(cluster.folder.path(), &body[..1000]), 2);
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_namenode_that_tells_clients_to_back_off_is_waited_out_in_mid_upload() {
    let mut cluster = Cluster::start("throttling").await;
    let store = created(&cluster.settings("kafka"), USUAL).await;
    let body = large();
    for method in ["create", "addBlock", "complete"] {
        let command = format!("throttle {method}");
        if method == "create" {
            cluster.tell(&command).await;
        }
        // The first part ends inside a block, so the second has to go on from its own middle.
        let rest = stream::once(async {
            if method != "create" {
                cluster.tell(&command).await;
            }
            Ok(body.slice(5 << 20..))
        });
        store.put_parts(method, stream::iter([Ok(body.slice(..5 << 20))]).chain(rest).boxed()).await.unwrap();
        cluster.tell("check that it throttled").await;
        reads_back(&store, method, &body).await;
    }
    cluster.tell("throttle getListing").await;
    assert_eq!(store.list("", Filter::All).await.unwrap(), ["addBlock", "complete", "create"]);
    cluster.tell("check that it throttled").await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_keytab_logs_in_again_after_its_ticket_with_wire_privacy_on() {
    /// A little over the `ticket_lifetime` that Realm.java writes.
    const TICKET: Duration = Duration::from_secs(7);
    let mut cluster = Cluster::start("kerberos").await;
    let folder = cluster.folder.path().to_owned();
    fs::copy(folder.join("krb5.conf"), from_env("COLDLOG_TEST_KRB5_CONFIG")).unwrap();
    let keytab = folder.join("coldlog.keytab");
    let aside = folder.join("aside");
    let login = |name: &str| HdfsSettings {
        principal: Some(format!("{name}@COLDLOG.TEST")),
        keytab: Some(keytab.clone()),
        ..cluster.settings("kafka")
    };
    let no_login = HdfsSettings { conf_dir: None, ..cluster.settings("kafka") };
    for (stranger, complaint) in [(login("nobody"), "Kerberos login failed"), (no_login, "kerberos_principal")] {
        let error = Hdfs::new(&stranger, USUAL).await.unwrap().create_root().await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    let store = created(&login("coldlog"), USUAL).await;
    let body = pattern(5 << 20, 5);
    round_trips(&store, &body).await;
    a_zone_holds_only_ciphertext(HdfsSettings { root: "/zone/kafka/".into(), ..login("coldlog") }, &folder).await;

    // With no keytab there is no new ticket. An open connection needs none; a new one shows that the old has run out.
    fs::rename(&keytab, &aside).unwrap();
    tokio::time::sleep(TICKET).await;
    reads_back(&store, "a/large", &body).await;
    cluster.tell("restart").await;
    let error = store.list("a/", Filter::All).await.unwrap_err();
    assert_eq!(error.kind, Kind::Denied, "{error}");

    fs::rename(&aside, &keytab).unwrap();
    until("the DataNode to be back", async || store.read("a/small").await.is_ok()).await;
    round_trips(&store, &body).await;
}

/// Part of the Kerberos test, because a process has one `krb5.conf`.
async fn a_zone_holds_only_ciphertext(settings: HdfsSettings, folder: &Path) {
    let store = created(&settings, USUAL).await;
    let body = pattern((5 << 20) + 1, 5);
    let before = blocks_holding(folder, &body[..1000]);
    round_trips(&store, &body).await;
    assert!(before > 0, "the same pattern, written outside the zone, should be found");
    assert_eq!(blocks_holding(folder, &body[..1000]), before);

    let no_kms = Hdfs::new(&HdfsSettings { conf_dir: None, ..settings }, USUAL).await.unwrap();
    let error = no_kms.read("a/large").await.unwrap_err();
    assert!(error.to_string().contains("hadoop.security.key.provider.path"), "{error}");
}

/// Counts the DataNode's files of a megabyte or more that have `bytes` near their start.
fn blocks_holding(folder: &Path, bytes: &[u8]) -> usize {
    let count = |path: PathBuf| match fs::read(&path) {
        Ok(file) => usize::from(file.len() >= 1 << 20 && file[..4096].windows(bytes.len()).any(|some| some == bytes)),
        Err(_) => blocks_holding(&path, bytes),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| count(entry.path())).sum()
}

#[tokio::test]
#[ignore = "needs HDFS: run make test-full"]
async fn slow_erasure_coded_files_are_read_with_two_of_five_datanodes_gone() {
    let mut cluster = Cluster::start("coded").await;
    let settings = cluster.settings("coded/kafka");
    let body = large();
    let store = created(&settings, USUAL).await;
    round_trips(&store, &body).await;
    let used = direct(&settings).get_content_summary(&store.path("a/large")).await.unwrap();
    assert!(used.space_consumed > used.length && used.space_consumed < 2 * used.length, "not coded: {used:?}");
    for _ in 0..2 {
        cluster.tell("stop a datanode").await;
        reads_back(&store, "a/large", &body).await;
        reads_back(&store, "a/small", &pattern(1000, 4)).await;
    }
    let error = store.put_parts("a/no-spare", in_parts(&body)).await.unwrap_err();
    assert!(error.to_string().contains("only 3 of the 4 erasure-coded parts"), "{error}");
    cluster.tell("stop a datanode").await;
    assert!(store.read("a/large").await.unwrap_err().is_transient());
}
