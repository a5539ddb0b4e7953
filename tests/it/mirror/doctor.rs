//! `coldlog doctor` on what a mirror connects to. tests/kafka has it with a real broker.

use std::fs;

use bytes::Bytes;
use http::request::Parts;
use serde_json::{Value, json};

use super::{
    catalogs::{Setup, with_file},
    lake::Lake,
    scripted::{Script, Scripted, header},
    vendors,
};
use crate::support::{
    archive::{Archive, files_under, required},
    expect::assert_mentions,
    kafka::log::Log,
    node::{Node, Outcome},
    proxy::{Fault, Op, on},
};

const ORDERS: &str = "[[tables]]\ntopics = 'orders'";

/// It takes the login `a:b`.
struct Registry;

impl Script for Registry {
    fn answer(&mut self, request: &Parts, _: Bytes) -> (u16, Value) {
        match (request.uri.path(), header(request, "authorization")) {
            ("/subjects", Some("Basic YTpi")) => (200, json!(["orders-value"])),
            _ => (401, json!({ "error_code": 40101, "message": "Unauthorized" })),
        }
    }
}

async fn doctor(node: &Node, flags: &[&str]) -> Outcome {
    node.run(&[&["doctor", "--json"], flags].concat()).await
}

/// Each check of this status, as "KIND CHECK: DETAIL / REMEDY".
fn with_status(status: &str, outcome: &Outcome) -> Vec<String> {
    let line = |check: &Value| {
        let [subject, name, detail, remedy] =
            ["subject", "check", "detail", "remedy"].map(|field| check[field].as_str().unwrap_or_default());
        format!("{} {name}: {detail} / {remedy}", subject.split([' ', ',']).next().unwrap())
    };
    outcome.json()["checks"].as_array().unwrap().iter().filter(|check| check["status"] == status).map(line).collect()
}

#[track_caller]
fn assert_failures(outcome: Outcome, expected: &[&[&str]]) {
    let failures = with_status("failed", &outcome.exited(1, &[]));
    assert_eq!(failures.len(), expected.len(), "{failures:?}");
    failures.iter().zip(expected).for_each(|(failure, words)| assert_mentions(failure, words));
}

#[tokio::test]
async fn the_catalog_the_warehouse_and_the_registry_are_tried_and_nothing_is_left_behind() {
    let lake = Lake::new().await;
    lake.add(&mut Log::new("orders"), 3).await;
    let registry = Scripted::start(Registry).await;
    let node = with_file(lake.node(ORDERS), "registry", "credentials_file", "a:b");
    let flags = ["--registry", &registry.url];
    let passed = with_status("ok", &doctor(&node, &flags).await.succeeded()).join("\n");
    assert_mentions(&passed, &["catalog create", "warehouse delete", "registry list subjects: 1 found"]);
    assert_eq!(fs::read_dir(lake.folder.path()).unwrap().count(), 0);

    lake.mirror(ORDERS, &[]).await;
    let contents = || {
        let mut files = files_under(lake.folder.path());
        files.sort();
        files.into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>()
    };
    let before = contents();
    let passed = with_status("ok", &doctor(&lake.node(""), &[]).await.succeeded()).join("\n");
    assert_mentions(&passed, &["catalog connect", "load a table: kafka.orders, in file://", "warehouse delete"]);
    assert!(before == contents() && !passed.contains("registry") && !passed.contains("brokers"));
}

#[tokio::test]
async fn each_fault_has_its_remedy_and_hides_no_other() {
    let lake = Lake::new().await;
    fs::write(lake.catalog_file(), "junk".repeat(1000)).unwrap();
    let registry = Scripted::start(Registry).await;
    let node = lake.node("").set("registry", "url", registry.url.as_str());
    let node = node.set("brokers", "bootstrap", registry.url.trim_start_matches("http://"));
    let expected: [&[&str]; 3] = [
        &["catalog connect", "not a database", "names a SQLite catalog"],
        &["registry list subjects", "HTTP 401", "credentials_file in [registry]"],
        &["brokers list topics", "tls and mechanism in [brokers]"],
    ];
    assert_failures(doctor(&node, &[]).await, &expected);
}

/// It gives its settings to anyone, and nothing else.
struct Locked;

impl Script for Locked {
    fn answer(&mut self, request: &Parts, _: Bytes) -> (u16, Value) {
        match request.uri.path() {
            "/v1/config" => (200, json!({ "defaults": {}, "overrides": {} })),
            _ => {
                (401, json!({ "error": { "message": "Unauthorized", "type": "NotAuthorizedException", "code": 401 } }))
            }
        }
    }
}

#[tokio::test]
async fn a_catalog_that_refuses_the_login_fails_though_no_table_is_named() {
    let lake = Lake::new().await;
    let catalog = Scripted::start(Locked).await;
    assert_failures(doctor(&lake.node(""), &["--catalog", &catalog.url]).await, &[&["catalog load a table", "401"]]);
}

#[tokio::test]
async fn another_programs_database_is_no_catalog_and_is_not_changed() {
    let lake = Lake::new().await;
    rusqlite::Connection::open(lake.catalog_file()).unwrap().execute("CREATE TABLE notes (text)", ()).unwrap();
    let before = fs::read(lake.catalog_file()).unwrap();
    assert_failures(doctor(&lake.node(""), &[]).await, &[&["catalog connect", "names a SQLite catalog"]]);
    assert!(before == fs::read(lake.catalog_file()).unwrap());
}

#[tokio::test]
async fn a_rest_catalogs_warehouse_is_tried_with_the_credentials_of_a_mirrored_table() {
    let mut setup = Setup::new(vendors::polaris()).await;
    let node = with_file(setup.node(ORDERS), "catalog", "credentials_file", "mirror:hush&+");
    assert_failures(doctor(&node, &[]).await, &[&["catalog connect", "/ name the realm"]]);
    let node = node.set("catalog.headers", "Polaris-Realm", "lake");
    let warnings = with_status("warning", &doctor(&node, &[]).await.succeeded()).concat();
    assert_mentions(&warnings, &["warehouse write: not checked", "coldlog mirror --once"]);
    assert!(setup.catalog.script().tables.is_empty());

    setup.mirror(&node).await.exited(1, &[]);
    assert_failures(doctor(&node, &[]).await, &[&["warehouse open", "/ turn on STS"]]);
    let node = node.set("catalog", "vended_credentials", false).without("tables");
    assert_mentions(&with_status("ok", &doctor(&node, &[]).await.succeeded()).concat(), &["warehouse delete"]);
    assert!(setup.table().files("").is_empty());
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_permission_that_the_warehouse_lacks_is_found() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let denied = "<Error><Code>AccessDenied</Code><Message>No writing here</Message></Error>";
    let warehouse = format!("s3://{}/{}lake", archive.bucket().name, archive.bucket().prefix);
    let flags = ["--catalog", "sqlite:///lake.db", "--warehouse", &warehouse];
    let fault = proxy.always(on(Op::Put, "lake/"), Fault::Reply(403, denied));
    assert_failures(doctor(&archive.node(), &flags).await, &[&["warehouse write", "No writing here", "grant the"]]);
    fault.lift();
    doctor(&archive.node(), &flags).await.succeeded();
    archive.assert_no("lake/").await;
}

#[tokio::test]
#[ignore = "needs HDFS"]
async fn a_warehouse_in_hdfs_is_tried_once_the_mirror_has_made_its_folder() {
    let lake = Lake::new().await;
    lake.add(&mut Log::new("orders"), 1).await;
    let url = format!("{}/{:x}", required("COLDLOG_TEST_HDFS_URL"), rand::random::<u64>());
    let node = lake.node(ORDERS).set("warehouse", "url", url).set("warehouse", "user", "broker");
    let warnings = with_status("warning", &doctor(&node, &[]).await.succeeded()).concat();
    assert_mentions(&warnings, &["warehouse write", "does not exist yet"]);
    assert_eq!(node.run(&["mirror", "--once"]).await.succeeded().stderr, "");
    assert_mentions(&with_status("ok", &doctor(&node, &[]).await.succeeded()).concat(), &["warehouse delete"]);
}

#[tokio::test]
async fn the_help_says_that_the_data_dir_holds_the_tables_of_a_mirror_with_no_catalog() {
    let lake = Lake::new().await;
    lake.add(&mut Log::new("orders"), 1).await;
    let node = lake.archive.node();
    node.run(&["mirror", "orders", "--once"]).await.succeeded();
    assert!(node.data_dir().join("catalog.db").exists() && node.data_dir().join("warehouse/kafka").exists());
    let help = Node::new().run(&["mirror", "--help"]).await.succeeded();
    let help = help.text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&help, &["a mirror's catalog and tables; do not delete it"]);
}
