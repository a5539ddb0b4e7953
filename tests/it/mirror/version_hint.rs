//! Tests `version-hint.text`, which lets a query engine open a table by its directory, without a catalog.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use coldlog::v1::Partition;
use iceberg::spec::TableMetadata;
use tokio::process::Command;

use super::{
    catalogs::RestFixture,
    fixture::{MirrorFixture, Table},
    maintenance::backdate_files,
    mock_catalog::MockCatalog,
};
use crate::support::{
    archive::{Archive, minio_endpoint, required_env},
    kafka::log::Log,
    process::Running,
    proxy::{Fault, Op, on},
    wait::{until, with_timeout},
};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0\n\
    properties.history.expire.min-snapshots-to-keep = 1\nproperties.write.metadata.previous-versions-max = 1";

fn hint(dir: &Path) -> Option<String> {
    fs::read_to_string(dir.join("metadata/version-hint.text")).ok()
}

/// Opens a table as DuckDB's `iceberg_scan` does with its default options. It does not trim whitespace from the hint.
fn open(dir: &Path) -> Table {
    let hint = hint(dir).unwrap();
    let names = [format!("metadata/v{hint}.metadata.json"), format!("metadata/{hint}.metadata.json")];
    let json = names.iter().find_map(|name| fs::read(dir.join(name)).ok()).unwrap();
    Table(serde_json::from_slice::<TableMetadata>(&json).unwrap())
}

async fn offsets_in_pyiceberg(dir: &str) -> String {
    let script = "import os, sys
from pyiceberg.table import StaticTable
table = StaticTable.from_metadata(sys.argv[1], {'s3.endpoint': sys.argv[2], 's3.region': os.environ['AWS_REGION']})
print(sorted(table.scan().to_arrow()['kafka_offset'].to_pylist()))";
    let mut python = Command::new(required_env("COLDLOG_TEST_PYICEBERG"));
    let output = with_timeout("PyIceberg", python.args(["-c", script, dir, &minio_endpoint()]).output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[tokio::test]
async fn the_directory_opens_as_the_current_table_after_concurrent_commits_merging_and_expiry() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add(&mut log, 1).await;
    fixture.mirror(SHORT_HISTORY, &[]).await;
    for _ in 0..6 {
        fixture.add(&mut log, 1).await;
        // One mirror may expire the snapshot that the other is reading. The other then fails without changing anything.
        tokio::join!(fixture.try_mirror(SHORT_HISTORY, &[]), fixture.try_mirror(SHORT_HISTORY, &[]));
        let table = fixture.table("orders");
        assert_eq!(open(&table.dir()).0, table.0);
        open(&table.dir()).assert_offsets(0..log.end).await;
    }
}

#[tokio::test]
async fn a_missing_or_stale_hint_is_repaired_by_maintenance_and_before_orphans_are_deleted() {
    let fixture = MirrorFixture::new().await;
    fixture.add(&mut Log::new("orders"), 3).await;
    fixture.mirror(SHORT_HISTORY, &[]).await;
    let dir = fixture.table("orders").dir();
    fs::remove_file(dir.join("metadata/version-hint.text")).unwrap();
    fixture.mirror(SHORT_HISTORY, &[]).await;
    open(&dir).assert_offsets(0..3).await;

    let hinted = dir.join(format!("metadata/{}.metadata.json", hint(&dir).unwrap()));
    for owner in ["a", "b"] {
        fixture.alter("orders", |table| table.set_properties([("owner".into(), owner.into())].into()));
    }
    backdate_files(&fixture.table("orders"));
    fixture.node("").run(&["orphans", "kafka.orders"]).await.succeeded();
    assert_ne!(open(&dir).0, fixture.table("orders").0, "a dry run should write nothing");
    fixture.node("").run(&["orphans", "kafka.orders", "--apply"]).await.succeeded();
    assert!(!hinted.exists());
    assert_eq!(open(&dir).0, fixture.table("orders").0);
}

#[tokio::test]
async fn an_idle_mirror_follows_another_engines_commit_and_repairs_a_rollback_before_its_next_maintenance() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::of(Partition { partition: 1, ..Log::new("orders").partition });
    let rules = "[[tables]]\ntopics = 'orders'\nformat = 'json'";
    fixture.add_values(&mut log, [r#"{"price": 10}"#]).await;
    fixture.mirror(rules, &[]).await;
    let first = fixture.table("orders").0.current_snapshot_id().unwrap();
    let rules = format!("{rules}\nschema.price = 'double'");
    fixture.mirror(&rules, &[]).await;
    let dir = fixture.table("orders").dir();

    // The second share does no maintenance, and its progress is reloaded only after 12 intervals.
    let mirror = Running::spawn(fixture.node(&rules), "mirror", &["--interval", "1s", "--share", "2/2"]).await;
    mirror
        .node
        .status_when("an idle table", |cluster| {
            cluster.mirrors.iter().flat_map(|it| &it.tables).any(|it| it.state == "ok")
        })
        .await;
    let began = Instant::now();
    fixture.alter("orders", |table| table.set_properties([("owner".into(), "a".into())].into()));
    until("the hint to follow", async || open(&dir).0.properties().contains_key("owner")).await;
    fixture.roll_back("orders", first);
    until("the repair", async || fixture.table("orders").0.current_snapshot_id() != Some(first)).await;
    assert!(began.elapsed() < Duration::from_secs(12));
    assert_eq!(fixture.table("orders").rows("price").await, ["10.0"]);
}

#[tokio::test]
async fn the_hint_names_the_newer_commit_when_another_writer_commits_before_it_is_written() {
    let catalog = MockCatalog::default().with_handler(|catalog, request, body| {
        let adds_snapshot = String::from_utf8_lossy(&body).contains("add-snapshot");
        let answer = catalog.default_response(request, body);
        if adds_snapshot {
            catalog.add_foreign_snapshot("orders");
        }
        answer
    });
    let mut rest = RestFixture::new(catalog).await;
    rest.fixture.add(&mut rest.log, 1).await;
    // The long interval keeps maintenance from running during the test.
    let _mirror = Running::spawn(rest.node(""), "mirror", &["orders", "--interval", "1h"]).await;
    let dir = rest.fixture.dir.path().join("orders");
    until("the hint to name the other writer's commit", async || hint(&dir).as_deref() == Some("00002")).await;
    assert_eq!(rest.catalog.handler().versions["orders"], 2);
    assert_eq!(rest.table().0.snapshots().len(), 2);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_failed_hint_write_does_not_stop_the_commit_and_is_an_error_only_if_a_stale_hint_remains() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let (store, proxy) = Archive::behind_proxy().await;
    let warehouse = format!("s3://{}/{}lake", store.bucket().name, store.bucket().prefix);
    let node = fixture.node("").set("warehouse", "url", warehouse).set("warehouse", "endpoint", proxy.endpoint());
    let mirror = async || node.run(&["mirror", "orders", "--once", "--json"]).await;
    let denied = Fault::Reply(403, "<Error><Code>AccessDenied</Code><Message>Not that file</Message></Error>");
    let mut hints = Vec::new();
    for words in
        [["WARN", "cannot write the version hint"], ["error: maintenance", "let the mirror overwrite that file"]]
    {
        let fault = proxy.always(on(Op::Put, "version-hint.text"), denied);
        fixture.add(&mut log, 1).await;
        assert_eq!(mirror().await.exited(0, &words).json()["tables"][0]["rows"], 1);
        fault.lift();
        assert_eq!(mirror().await.succeeded().stderr, "");
        hints.push(store.get(&store.key("version-hint.text").await).await);
    }
    assert!(hints[0].starts_with(b"00001-") && hints[1].starts_with(b"00002-"), "{hints:?}");
}

#[tokio::test]
#[ignore = "needs MinIO, the Iceberg REST server and PyIceberg"]
async fn pyiceberg_opens_the_directory_of_a_table_in_sqlite_or_in_a_rest_catalog() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let name = format!("folders_{:x}.orders", rand::random::<u64>());
    let rest_node = fixture.node(&format!("[[tables]]\ntopics = 'orders'\nname = '{name}'"));
    let rest_node = rest_node.set("catalog", "url", required_env("COLDLOG_TEST_ICEBERG_URL"));
    let rest_node = rest_node.env("AWS_ENDPOINT_URL_S3", &minio_endpoint());
    for _ in 0..2 {
        fixture.add(&mut log, 2).await;
        fixture.mirror("", &["orders"]).await;
        rest_node.run(&["mirror", "--once"]).await.succeeded();
    }
    let report = rest_node.run(&["doctor", "--json"]).await.succeeded().json();
    let loaded = report["checks"].as_array().unwrap().iter().find(|check| check["check"] == "load a table").unwrap();
    let in_rest = loaded["detail"].as_str().unwrap().strip_prefix(&format!("{name}, in ")).unwrap();
    for dir in [fixture.table("orders").dir().to_str().unwrap(), in_rest] {
        assert_eq!(offsets_in_pyiceberg(dir).await, "[0, 1, 2, 3]");
    }
}
