//! Tests the commands on an HDFS store. The HDFS back end also has its own unit tests.

use crate::support::{
    kafka::{log::Log, log_dir::write_partition},
    node::{Node, Outcome},
};

#[tokio::test]
#[ignore = "needs HDFS: run make test"]
async fn a_log_dir_is_tiered_and_read_back_with_no_token_in_the_log() {
    let cluster = std::env::var("COLDLOG_TEST_HDFS_URL").expect("run this under scripts/with-servers");
    let url = format!("{cluster}/{:x}/보관 함/", rand::random::<u64>());
    let node = Node::new().set("stores.default", "url", url).set("stores.default", "user", "broker");
    write_partition(&node.log_dir(), &Log::with_records("orders", 110), &[0, 50, 100]);
    node.run(&["ls"]).await.exited(2, &["coldlog init"]);
    node.tier(&[]).await.succeeded();

    let mut cat = node.command(&["cat", "orders"]);
    cat.env("RUST_LOG", "trace,hdfs_native::hdfs=trace");
    let cat = Outcome::of(cat).await.succeeded();
    assert_eq!(cat.offsets(), (0..100).collect::<Vec<_>>());
    assert!(!cat.stderr.contains("TokenProto"), "block tokens are logged");

    node.set("stores.default", "user", "stranger").run(&["ls"]).await.exited(2, &["user=stranger"]);
}

#[tokio::test]
async fn a_hadoop_conf_dir_that_is_not_there_stops_start_up() {
    let node = Node::new().set("stores.default", "url", "hdfs://localhost/kafka");
    let mut ls = node.command(&["ls"]);
    ls.env("HADOOP_CONF_DIR", "no/such/conf");
    Outcome::of(ls).await.exited(2, &["no/such/conf", "hdfs-site.xml"]);
}
