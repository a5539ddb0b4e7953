//! Tests how `coldlog doctor` checks a mirror's catalog, warehouse and schema registry. tests/kafka covers the checks
//! of a real broker.

use std::fs;

use bytes::Bytes;
use http::request::Parts;
use serde_json::{Value, json};

use super::{
    catalogs::{RestFixture, with_setting_file},
    fixture::MirrorFixture,
    imitated_catalogs,
    mock_server::{Handler, MockServer, header},
};
use crate::support::{
    archive::{Archive, files_under, required_env},
    expect::assert_mentions,
    kafka::log::Log,
    node::{Node, Outcome},
    proxy::{Fault, Op, on},
};

const ORDERS: &str = "[[tables]]\ntopics = 'orders'";

/// A mock schema registry that accepts only the login `a:b`.
struct MockRegistry;

impl Handler for MockRegistry {
    fn respond(&mut self, request: &Parts, _: Bytes) -> (u16, Value) {
        match (request.uri.path(), header(request, "authorization")) {
            ("/subjects", Some("Basic YTpi")) => (200, json!(["orders-value"])),
            _ => (401, json!({ "error_code": 40101, "message": "Unauthorized" })),
        }
    }
}

async fn doctor(node: &Node, flags: &[&str]) -> Outcome {
    node.run(&[&["doctor", "--json"], flags].concat()).await
}

/// Returns each check that has this status, formatted as "KIND CHECK: DETAIL / REMEDY".
fn checks_with_status(status: &str, outcome: &Outcome) -> Vec<String> {
    let line = |check: &Value| {
        let [subject, name, detail, remedy] =
            ["subject", "check", "detail", "remedy"].map(|field| check[field].as_str().unwrap_or_default());
        format!("{} {name}: {detail} / {remedy}", subject.split([' ', ',']).next().unwrap())
    };
    outcome.json()["checks"].as_array().unwrap().iter().filter(|check| check["status"] == status).map(line).collect()
}

#[track_caller]
fn assert_failures(outcome: Outcome, expected: &[&[&str]]) {
    let failures = checks_with_status("failed", &outcome.exited(1, &[]));
    assert_eq!(failures.len(), expected.len(), "{failures:?}");
    failures.iter().zip(expected).for_each(|(failure, words)| assert_mentions(failure, words));
}

#[tokio::test]
async fn doctor_checks_the_catalog_warehouse_and_registry_and_leaves_no_files_behind() {
    let fixture = MirrorFixture::new().await;
    fixture.add(&mut Log::new("orders"), 3).await;
    let registry = MockServer::start(MockRegistry).await;
    let node = with_setting_file(fixture.node(ORDERS), "registry", "credentials_file", "a:b");
    let flags = ["--registry", &registry.url];
    let passed = checks_with_status("ok", &doctor(&node, &flags).await.succeeded()).join("\n");
    assert_mentions(&passed, &["catalog create", "warehouse delete", "registry list subjects: 1 found"]);
    assert_eq!(fs::read_dir(fixture.dir.path()).unwrap().count(), 0);

    fixture.mirror(ORDERS, &[]).await;
    let contents = || {
        let mut files = files_under(fixture.dir.path());
        files.sort();
        files.into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>()
    };
    let before = contents();
    let passed = checks_with_status("ok", &doctor(&fixture.node(""), &[]).await.succeeded()).join("\n");
    assert_mentions(&passed, &["catalog connect", "load a table: kafka.orders, in file://", "warehouse delete"]);
    assert!(before == contents() && !passed.contains("registry") && !passed.contains("brokers"));
}

#[tokio::test]
async fn doctor_reports_every_failed_check_with_its_remedy() {
    let fixture = MirrorFixture::new().await;
    fs::write(fixture.catalog_file(), "junk".repeat(1000)).unwrap();
    let registry = MockServer::start(MockRegistry).await;
    let node = fixture.node("").set("registry", "url", registry.url.as_str());
    let node = node.set("brokers", "bootstrap", registry.url.trim_start_matches("http://"));
    let expected: [&[&str]; 3] = [
        &["catalog connect", "not a database", "names a SQLite catalog"],
        &["registry list subjects", "HTTP 401", "credentials_file in [registry]"],
        &["brokers list topics", "tls and mechanism in [brokers]"],
    ];
    assert_failures(doctor(&node, &[]).await, &expected);
}

/// A mock catalog that serves its configuration to anyone, and answers every other request with 401.
struct UnauthorizedCatalog;

impl Handler for UnauthorizedCatalog {
    fn respond(&mut self, request: &Parts, _: Bytes) -> (u16, Value) {
        match request.uri.path() {
            "/v1/config" => (200, json!({ "defaults": {}, "overrides": {} })),
            _ => {
                (401, json!({ "error": { "message": "Unauthorized", "type": "NotAuthorizedException", "code": 401 } }))
            }
        }
    }
}

#[tokio::test]
async fn a_catalog_that_rejects_the_login_fails_the_check_even_if_no_table_is_configured() {
    let fixture = MirrorFixture::new().await;
    let catalog = MockServer::start(UnauthorizedCatalog).await;
    assert_failures(doctor(&fixture.node(""), &["--catalog", &catalog.url]).await, &[&["catalog load a table", "401"]]);
}

#[tokio::test]
async fn another_programs_sqlite_database_fails_the_check_and_is_not_changed() {
    let fixture = MirrorFixture::new().await;
    rusqlite::Connection::open(fixture.catalog_file()).unwrap().execute("CREATE TABLE notes (text)", ()).unwrap();
    let before = fs::read(fixture.catalog_file()).unwrap();
    assert_failures(doctor(&fixture.node(""), &[]).await, &[&["catalog connect", "names a SQLite catalog"]]);
    assert!(before == fs::read(fixture.catalog_file()).unwrap());
}

#[tokio::test]
async fn a_rest_catalogs_warehouse_is_checked_with_the_credentials_of_a_mirrored_table() {
    let mut rest = RestFixture::new(imitated_catalogs::polaris()).await;
    let node = with_setting_file(rest.node(ORDERS), "catalog", "credentials_file", "mirror:hush&+");
    assert_failures(doctor(&node, &[]).await, &[&["catalog connect", "/ name the realm"]]);
    let node = node.set("catalog.headers", "Polaris-Realm", "lake");
    let warnings = checks_with_status("warning", &doctor(&node, &[]).await.succeeded()).concat();
    assert_mentions(&warnings, &["warehouse write: not checked", "coldlog mirror --once"]);
    assert!(rest.catalog.handler().tables.is_empty());

    rest.mirror(&node).await.exited(1, &[]);
    assert_failures(doctor(&node, &[]).await, &[&["warehouse open", "/ turn on STS"]]);
    let node = node.set("catalog", "vended_credentials", false).without("tables");
    assert_mentions(&checks_with_status("ok", &doctor(&node, &[]).await.succeeded()).concat(), &["warehouse delete"]);
    assert!(rest.table().files("").is_empty());
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_missing_warehouse_permission_is_reported() {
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
async fn a_warehouse_in_hdfs_is_checked_once_the_mirror_has_created_its_directory() {
    let fixture = MirrorFixture::new().await;
    fixture.add(&mut Log::new("orders"), 1).await;
    let url = format!("{}/{:x}", required_env("COLDLOG_TEST_HDFS_URL"), rand::random::<u64>());
    let node = fixture.node(ORDERS).set("warehouse", "url", url).set("warehouse", "user", "broker");
    let warnings = checks_with_status("warning", &doctor(&node, &[]).await.succeeded()).concat();
    assert_mentions(&warnings, &["warehouse write", "does not exist yet"]);
    assert_eq!(node.run(&["mirror", "--once"]).await.succeeded().stderr, "");
    assert_mentions(&checks_with_status("ok", &doctor(&node, &[]).await.succeeded()).concat(), &["warehouse delete"]);
}

#[tokio::test]
async fn the_help_says_that_the_data_dir_holds_the_tables_of_a_mirror_with_no_catalog() {
    let fixture = MirrorFixture::new().await;
    fixture.add(&mut Log::new("orders"), 1).await;
    let node = fixture.archive.node();
    node.run(&["mirror", "orders", "--once"]).await.succeeded();
    assert!(node.data_dir().join("catalog.db").exists() && node.data_dir().join("warehouse/kafka").exists());
    let help = Node::new().run(&["mirror", "--help"]).await.succeeded();
    let help = help.text().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&help, &["the mirror's catalog and tables. Do not delete it"]);
}
