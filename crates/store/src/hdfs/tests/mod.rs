//! The store against real NameNodes and DataNodes.

mod clusters;
mod support;

use std::fs;

use bytes::Bytes;
use coldlog_common::error::Kind;
use futures::TryStreamExt;
use tokio::net::TcpListener;

use self::support::{Loss, Relay, SHORT, USUAL, all_files, created, direct, in_parts, settings, shared, until};
use super::{Hdfs, HdfsSettings, draft::Draft};
use crate::{
    Filter, Location, Store, StoreSettings,
    conformance::{conforms, pattern},
};

#[test]
fn a_url_is_taken_as_people_write_it() {
    for (given, shown, nameservice) in [
        ("HDFS://nn:8020//카프카 logs/a%20b/", "hdfs://nn:8020/카프카 logs/a%20b", None),
        ("hdfs://[::1]:8020", "hdfs://[::1]:8020", None),
        ("hdfs://Prod_1/kafka", "hdfs://Prod_1/kafka", Some("Prod_1")),
    ] {
        assert_eq!((settings(given).to_string().as_str(), settings(given).nameservice()), (shown, nameservice));
    }
    for wrong in ["hdfs:///a", "hdfs://nn:port/a", "hdfs://nn:/a", "hdfs://nn:1/a/../b", "hdfs://me:hunter2@nn:1/a"] {
        let error = Location::parse(wrong).unwrap_err();
        assert!(error.kind == Kind::Config && !error.to_string().contains("hunter2"), "{wrong}: {error}");
    }
}

#[tokio::test]
async fn opening_sends_nothing_and_a_namenode_that_is_down_is_not_an_empty_one() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let store = Hdfs::new(&settings(&format!("hdfs://{}/a", listener.local_addr().unwrap())), USUAL).await.unwrap();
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
async fn wrong_hadoop_files_stop_the_opening() {
    let folder = tempfile::tempdir().unwrap();
    let settings = HdfsSettings { conf_dir: Some(folder.path().into()), ..settings("hdfs://localhost/a") };
    for (text, complaint) in [("<configuration/>", "no nameservice localhost"), ("<configuration", "XML")] {
        fs::write(folder.path().join("hdfs-site.xml"), text).unwrap();
        let error = Hdfs::new(&settings, USUAL).await.err().unwrap();
        assert!(error.kind == Kind::Config && error.to_string().contains(complaint), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn it_conforms() {
    let mut settings = shared();
    settings.root += "카프카 logs/";
    conforms(StoreSettings::at(Location::Hdfs(settings))).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_missing_root_is_neither_empty_nor_made() {
    let settings = shared();
    let store = Hdfs::new(&settings, USUAL).await.unwrap();
    for folder in ["", "index/"] {
        let key = format!("{folder}a");
        assert_eq!(store.list(folder, Filter::All).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.put(&key, Bytes::new()).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.put_parts(&key, in_parts(&"a".into())).await.unwrap_err().kind, Kind::Refused);
        assert_eq!(store.delete(&key).await.unwrap_err().kind, Kind::Refused);
    }
    assert!(super::status(&direct(&settings), &settings.root).await.unwrap().is_none());
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn the_roots_mode_decides_who_reads_and_writes() {
    let as_user = |user: &str, settings: &HdfsSettings| HdfsSettings { user: Some(user.into()), ..settings.clone() };
    let settings = as_user("broker", &shared());
    let broker = created(&settings, USUAL).await;
    let reader = Hdfs::new(&as_user("reader", &settings), USUAL).await.unwrap();
    broker.put("early/a", "x".into()).await.unwrap();
    assert_eq!(reader.list("early/", Filter::All).await.unwrap_err().kind, Kind::Denied);
    assert_eq!(reader.read("early/a").await.unwrap_err().kind, Kind::Denied);

    direct(&settings).set_permission(&settings.root, 0o755).await.unwrap();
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
    let settings = shared();
    let store = created(&settings, USUAL).await;
    let draft = Draft::create(&store, "a/b").await.unwrap();
    draft.append(&pattern(1 << 20, 0)).await.unwrap();
    assert_eq!(all_files(&settings).await.len(), 1);
    assert_eq!(store.list("a/", Filter::All).await.unwrap(), [""; 0]);
    drop(draft);
    until("the temporary file to go", async || all_files(&settings).await.is_empty()).await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_temporary_file_that_vanished_is_not_taken_for_a_lost_reply() {
    let settings = shared();
    let store = created(&settings, USUAL).await;
    // An empty file has no replicas to count, so the rename is the first to miss it.
    for body in ["x", ""] {
        let draft = Draft::create(&store, "a").await.unwrap();
        draft.append(&body.into()).await.unwrap();
        draft.close().await.unwrap();
        store.delete(&all_files(&settings).await[0]).await.unwrap();
        assert_eq!(draft.publish(true).await.unwrap_err().kind, Kind::Unavailable);
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_rename_whose_request_or_reply_is_lost_leaves_one_whole_file() {
    let body = pattern(100_000, 1);
    for (loss, timeout) in [(Loss::Reply, USUAL), (Loss::Request, USUAL), (Loss::AllReplies, SHORT)] {
        for in_one_piece in [true, false] {
            let settings = shared();
            let relay = Relay::before(&settings).await;
            let store =
                created(&HdfsSettings { authority: relay.authority.clone(), ..settings.clone() }, timeout).await;
            *relay.next_rename.lock() = Some(loss);
            match in_one_piece {
                true => store.put_new("a/b", body.clone()).await.unwrap(),
                false => store.put_parts("a/b", in_parts(&body)).await.unwrap(),
            }
            assert!(relay.next_rename.lock().is_none(), "no rename met {loss:?}");
            assert_eq!(all_files(&settings).await, ["a/b"]);
            assert!(store.read("a/b").await.unwrap() == body);
        }
    }
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_namenode_that_never_answers_is_left_for_the_other() {
    let real = shared();
    let folder = tempfile::tempdir().unwrap();
    created(&real, USUAL).await.put("a", "x".into()).await.unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let properties = [
        ("dfs.ha.namenodes.pair", "0,1".to_owned()),
        ("dfs.namenode.rpc-address.pair.0", silent.local_addr().unwrap().to_string()),
        ("dfs.namenode.rpc-address.pair.1", real.authority.clone()),
    ]
    .map(|(name, value)| format!("<property><name>{name}</name><value>{value}</value></property>"));
    let xml = format!("<configuration>{}</configuration>", properties.concat());
    fs::write(folder.path().join("hdfs-site.xml"), xml).unwrap();
    let pair = HdfsSettings { authority: "pair".into(), conf_dir: Some(folder.path().into()), ..real };
    // The first NameNode is drawn by lot, so this goes on until a store has begun with the silent one.
    until("a store to meet the silent NameNode", async || {
        let store = Hdfs::new(&pair, SHORT / 3).await.unwrap();
        let first = store.patience().once(store.get("a", None)).await;
        until("the store to find the other", async || store.read("a").await.is_ok()).await;
        first.is_err_and(|error| error.kind == Kind::TimedOut)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_file_deleted_under_a_read_fails_it_and_is_then_not_found() {
    let settings = shared();
    let store = created(&settings, USUAL).await;
    store.put("a", pattern(1000, 2)).await.unwrap();
    // The block's places are known from before the delete, and the DataNode drops it a little after.
    let session = store.sessions.current().await.unwrap();
    let reader = session.client.read(&store.path("a")).await.unwrap();
    store.delete("a").await.unwrap();
    until("the DataNode to drop the block", async || {
        let body = super::download(session.clone(), &reader, 0..1000, store.url("a"));
        match body.try_collect::<Vec<_>>().await {
            Ok(chunks) => assert!(chunks.concat() == pattern(1000, 2)),
            Err(error) => return error.is_transient(),
        }
        false
    })
    .await;
    assert_eq!(store.read_range("a", 500..1000).await.unwrap_err().kind, Kind::NotFound);
}
