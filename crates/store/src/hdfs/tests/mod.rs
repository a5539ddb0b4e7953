//! Tests the HDFS back end. Most tests here use the cluster that `scripts/with-servers` starts.

mod clusters;
mod support;

use std::fs;

use bytes::Bytes;
use coldlog_common::error::Kind;
use futures::TryStreamExt;
use tokio::net::TcpListener;

use self::support::{
    DEFAULT_TIMEOUT, Loss, Relay, SHORT_TIMEOUT, all_files, create_store, in_parts, new_root, parse_settings,
    raw_client, wait_until,
};
use super::{HdfsStore, metadata::file_status, pending_file::PendingFile};
use crate::{
    Filter, HdfsSettings, Location, Store, StoreFailure, StoreSettings,
    conformance::{pattern, tests::conforms},
};

#[test]
fn hdfs_urls_are_normalized_and_validated() {
    for (given, shown, nameservice) in [
        ("HDFS://nn:8020//카프카 logs/a%20b/", "hdfs://nn:8020/카프카 logs/a%20b", None),
        ("hdfs://[::1]:8020", "hdfs://[::1]:8020", None),
        ("hdfs://Prod_1/kafka", "hdfs://Prod_1/kafka", Some("Prod_1")),
    ] {
        assert_eq!(
            (parse_settings(given).to_string().as_str(), parse_settings(given).nameservice()),
            (shown, nameservice)
        );
    }
    for invalid in ["hdfs:///a", "hdfs://nn:port/a", "hdfs://nn:/a", "hdfs://nn:1/a/../b", "hdfs://me:hunter2@nn:1/a"] {
        let error = Location::parse(invalid).unwrap_err();
        assert!(error.kind == Kind::Config && !error.to_string().contains("hunter2"), "{invalid}: {error}");
    }
}

#[tokio::test]
async fn opening_sends_no_request_and_an_unreachable_namenode_is_unavailable() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let store =
        HdfsStore::new(&parse_settings(&format!("hdfs://{}/a", listener.local_addr().unwrap())), DEFAULT_TIMEOUT)
            .await
            .unwrap();
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    std::thread::spawn(move || {
        listener.set_nonblocking(false).unwrap();
        listener.incoming().take(100).for_each(drop)
    });
    let (listed, read) = tokio::join!(store.list("index/", Filter::All), store.read("a"));
    assert_eq!((listed.unwrap_err().kind, read.unwrap_err().kind), (Kind::Unavailable, Kind::Unavailable));
}

#[tokio::test]
async fn invalid_hadoop_configuration_fails_to_open() {
    let directory = tempfile::tempdir().unwrap();
    let settings = HdfsSettings { conf_dir: Some(directory.path().into()), ..parse_settings("hdfs://localhost/a") };
    for (text, expected) in [("<configuration/>", "no nameservice localhost"), ("<configuration", "XML")] {
        fs::write(directory.path().join("hdfs-site.xml"), text).unwrap();
        let error = HdfsStore::new(&settings, DEFAULT_TIMEOUT).await.err().unwrap();
        assert!(error.kind == Kind::Config && error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn hdfs_conforms() {
    let mut settings = new_root();
    settings.root += "카프카 logs/";
    conforms(StoreSettings::at(Location::Hdfs(settings))).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_missing_root_is_an_error_and_is_not_created() {
    let settings = new_root();
    let store = HdfsStore::new(&settings, DEFAULT_TIMEOUT).await.unwrap();
    for directory in ["", "index/"] {
        let key = format!("{directory}a");
        assert_eq!(store.list(directory, Filter::All).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.put(&key, Bytes::new()).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.put_parts(&key, in_parts(&"a".into())).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.delete(&key).await.unwrap_err().kind, Kind::Refused);
    }
    let error = store.list("", Filter::All).await.unwrap_err();
    assert_eq!(error.source_as(), Some(&StoreFailure::RootMissing));
    assert!(file_status(&raw_client(&settings), &settings.root).await.unwrap().is_none());
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn the_roots_mode_decides_who_reads_and_writes() {
    let as_user = |user: &str, settings: &HdfsSettings| HdfsSettings { user: Some(user.into()), ..settings.clone() };
    let settings = as_user("broker", &new_root());
    let broker = create_store(&settings, DEFAULT_TIMEOUT).await;
    let reader = HdfsStore::new(&as_user("reader", &settings), DEFAULT_TIMEOUT).await.unwrap();
    broker.put("early/a", "x".into()).await.unwrap();
    assert_eq!(reader.list("early/", Filter::All).await.unwrap_err().kind, Kind::Denied);
    assert_eq!(reader.read("early/a").await.unwrap_err().kind, Kind::Denied);

    raw_client(&settings).set_permission(&settings.root, 0o755).await.unwrap();
    broker.put("a/b/c", "x".into()).await.unwrap();
    assert_eq!(reader.list("a/", Filter::All).await.unwrap(), ["b/"]);
    assert_eq!(reader.read("a/b/c").await.unwrap(), "x");
    assert_eq!(reader.delete("a/b/c").await.unwrap_err().kind, Kind::Denied);
    let error = reader.put("a/b/d", "x".into()).await.unwrap_err();
    assert!(error.kind == Kind::Denied && error.to_string().contains("user=reader"), "{error}");
    assert_eq!(error.to_string().lines().count(), 1);
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_temporary_file_is_hidden_and_then_removed() {
    let settings = new_root();
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    let file = PendingFile::create(&store, "a/b").await.unwrap();
    file.append(&pattern(1 << 20, 0)).await.unwrap();
    assert_eq!(all_files(&settings).await.len(), 1);
    assert_eq!(store.list("a/", Filter::All).await.unwrap(), [""; 0]);
    drop(file);
    wait_until("the temporary file to go", async || all_files(&settings).await.is_empty()).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_deleted_temporary_file_is_not_mistaken_for_a_lost_rename_reply() {
    let settings = new_root();
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    // An empty file has no replicas to count, so the rename is the first request to find it missing.
    for body in ["x", ""] {
        let file = PendingFile::create(&store, "a").await.unwrap();
        file.append(&body.into()).await.unwrap();
        file.close().await.unwrap();
        store.delete(&all_files(&settings).await[0]).await.unwrap();
        assert_eq!(file.publish(true).await.unwrap_err().kind, Kind::Unavailable);
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_rename_whose_request_or_reply_is_lost_leaves_one_whole_file() {
    let body = pattern(100_000, 1);
    for (loss, timeout) in
        [(Loss::Reply, DEFAULT_TIMEOUT), (Loss::Request, DEFAULT_TIMEOUT), (Loss::AllReplies, SHORT_TIMEOUT)]
    {
        for in_one_request in [true, false] {
            let settings = new_root();
            let relay = Relay::in_front_of(&settings).await;
            let store =
                create_store(&HdfsSettings { authority: relay.authority.clone(), ..settings.clone() }, timeout).await;
            *relay.next_rename.lock() = Some(loss);
            match in_one_request {
                true => store.put_new("a/b", body.clone()).await.unwrap(),
                false => store.put_parts("a/b", in_parts(&body)).await.unwrap(),
            }
            assert!(relay.next_rename.lock().is_none(), "the fault {loss:?} was never injected");
            assert_eq!(all_files(&settings).await, ["a/b"]);
            assert!(store.read("a/b").await.unwrap() == body);
        }
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn an_unresponsive_namenode_causes_a_failover() {
    let real = new_root();
    let directory = tempfile::tempdir().unwrap();
    create_store(&real, DEFAULT_TIMEOUT).await.put("a", "x".into()).await.unwrap();
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let properties = [
        ("dfs.ha.namenodes.pair", "0,1".to_owned()),
        ("dfs.namenode.rpc-address.pair.0", unresponsive.local_addr().unwrap().to_string()),
        ("dfs.namenode.rpc-address.pair.1", real.authority.clone()),
    ]
    .map(|(name, value)| format!("<property><name>{name}</name><value>{value}</value></property>"));
    let xml = format!("<configuration>{}</configuration>", properties.concat());
    fs::write(directory.path().join("hdfs-site.xml"), xml).unwrap();
    let pair = HdfsSettings { authority: "pair".into(), conf_dir: Some(directory.path().into()), ..real };
    // The first NameNode is chosen at random, so repeat until a store starts with the unresponsive one.
    wait_until("a store to start with the unresponsive NameNode", async || {
        let store = HdfsStore::new(&pair, SHORT_TIMEOUT / 3).await.unwrap();
        let first = store.retry_policy().once(store.get("a", None)).await;
        wait_until("the store to find the other", async || store.read("a").await.is_ok()).await;
        first.is_err_and(|error| error.kind == Kind::TimedOut)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_file_deleted_under_a_read_fails_it_and_is_then_not_found() {
    let settings = new_root();
    let store = create_store(&settings, DEFAULT_TIMEOUT).await;
    store.put("a", pattern(1000, 2)).await.unwrap();
    // The reader gets the block's locations before the delete, and the DataNode drops the block shortly after it.
    let session = store.sessions.current().await.unwrap();
    let reader = session.client.read(&store.path("a")).await.unwrap();
    store.delete("a").await.unwrap();
    wait_until("the DataNode to drop the block", async || {
        let body = super::download(session.clone(), &reader, 0..1000);
        match body.try_collect::<Vec<_>>().await {
            Ok(chunks) => assert!(chunks.concat() == pattern(1000, 2)),
            Err(error) => return error.is_transient(),
        }
        false
    })
    .await;
    assert_eq!(store.read_range("a", 500..1000).await.unwrap_err().kind, Kind::NotFound);
}
