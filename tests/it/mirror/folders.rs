//! Opening a table by its folder, with no catalog.

use std::{fs, path::Path};

use iceberg::spec::TableMetadata;
use tokio::process::Command;

use super::{
    catalogs::Setup,
    lake::{Lake, Table},
    scripted_catalog::Catalog,
    upkeep::age,
};
use crate::support::{
    archive::{Archive, minio_endpoint, required},
    kafka::log::Log,
    process::Running,
    proxy::{Fault, Op, on},
    wait::{bounded, until},
};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0\n\
    properties.history.expire.min-snapshots-to-keep = 1\nproperties.write.metadata.previous-versions-max = 1";

fn hint(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join("metadata/version-hint.text")).ok()
}

/// By the rule of DuckDB's `iceberg_scan` with its default options, which does not trim the hint.
fn open(folder: &Path) -> Table {
    let hint = hint(folder).unwrap();
    let names = [format!("metadata/v{hint}.metadata.json"), format!("metadata/{hint}.metadata.json")];
    let json = names.iter().find_map(|name| fs::read(folder.join(name)).ok()).unwrap();
    Table(serde_json::from_slice::<TableMetadata>(&json).unwrap())
}

async fn offsets_in_pyiceberg(folder: &str) -> String {
    let script = "import os, sys
from pyiceberg.table import StaticTable
table = StaticTable.from_metadata(sys.argv[1], {'s3.endpoint': sys.argv[2], 's3.region': os.environ['AWS_REGION']})
print(sorted(table.scan().to_arrow()['kafka_offset'].to_pylist()))";
    let mut python = Command::new(required("COLDLOG_TEST_PYICEBERG"));
    let output = bounded("PyIceberg", python.args(["-c", script, folder, &minio_endpoint()]).output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[tokio::test]
async fn the_folder_opens_as_the_current_table_through_rivals_merging_and_expiry() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    lake.add(&mut log, 1).await;
    lake.mirror(SHORT_HISTORY, &[]).await;
    for _ in 0..6 {
        lake.add(&mut log, 1).await;
        // A rival may expire the snapshot that a mirror is reading, which then fails and changes nothing.
        tokio::join!(lake.try_mirror(SHORT_HISTORY, &[]), lake.try_mirror(SHORT_HISTORY, &[]));
        let table = lake.table("orders");
        assert_eq!(open(&table.folder()).0, table.0);
        open(&table.folder()).assert_offsets(0..log.end).await;
    }
}

#[tokio::test]
async fn a_hint_that_is_missing_or_behind_is_mended_by_upkeep_and_before_orphans_go() {
    let lake = Lake::new().await;
    lake.add(&mut Log::new("orders"), 3).await;
    lake.mirror(SHORT_HISTORY, &[]).await;
    let folder = lake.table("orders").folder();
    fs::remove_file(folder.join("metadata/version-hint.text")).unwrap();
    lake.mirror(SHORT_HISTORY, &[]).await;
    open(&folder).assert_offsets(0..3).await;

    let hinted = folder.join(format!("metadata/{}.metadata.json", hint(&folder).unwrap()));
    for owner in ["a", "b"] {
        lake.alter("orders", |table| table.set_properties([("owner".into(), owner.into())].into()));
    }
    age(&lake.table("orders"));
    lake.node("").run(&["orphans", "kafka.orders"]).await.succeeded();
    assert_ne!(open(&folder).0, lake.table("orders").0, "a dry run should write nothing");
    lake.node("").run(&["orphans", "kafka.orders", "--apply"]).await.succeeded();
    assert!(!hinted.exists());
    assert_eq!(open(&folder).0, lake.table("orders").0);
}

#[tokio::test]
async fn a_writer_that_is_overtaken_before_it_writes_the_hint_leaves_the_newer_one() {
    let catalog = Catalog::default().answering(|catalog, request, body| {
        let adds_snapshot = String::from_utf8_lossy(&body).contains("add-snapshot");
        let answer = catalog.usual_answer(request, body);
        if adds_snapshot {
            catalog.add_foreign_snapshot("orders");
        }
        answer
    });
    let mut setup = Setup::new(catalog).await;
    setup.lake.add(&mut setup.log, 1).await;
    // No upkeep comes in this time.
    let _mirror = Running::spawn(setup.node(""), "mirror", &["orders", "--interval", "1h"]).await;
    let folder = setup.lake.folder.path().join("orders");
    until("the hint to name the rival's commit", async || hint(&folder).as_deref() == Some("00002")).await;
    assert_eq!(setup.catalog.script().versions["orders"], 2);
    assert_eq!(setup.table().0.snapshots().len(), 2);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_hint_that_cannot_be_written_stops_no_commit_and_is_an_error_only_if_an_old_one_stays() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let (store, proxy) = Archive::behind_proxy().await;
    let warehouse = format!("s3://{}/{}lake", store.bucket().name, store.bucket().prefix);
    let node = lake.node("").set("warehouse", "url", warehouse).set("warehouse", "endpoint", proxy.endpoint());
    let mirror = async || node.run(&["mirror", "orders", "--once", "--json"]).await;
    let denied = Fault::Reply(403, "<Error><Code>AccessDenied</Code><Message>Not that file</Message></Error>");
    let mut hints = Vec::new();
    for words in [["WARN", "cannot write the version hint"], ["error: upkeep", "let the mirror overwrite that file"]] {
        let fault = proxy.always(on(Op::Put, "version-hint.text"), denied);
        lake.add(&mut log, 1).await;
        assert_eq!(mirror().await.exited(0, &words).json()["tables"][0]["rows"], 1);
        fault.lift();
        assert_eq!(mirror().await.succeeded().stderr, "");
        hints.push(store.get(&store.key("version-hint.text").await).await);
    }
    assert!(hints[0].starts_with(b"00001-") && hints[1].starts_with(b"00002-"), "{hints:?}");
}

#[tokio::test]
#[ignore = "needs MinIO, the Iceberg REST server and PyIceberg"]
async fn pyiceberg_opens_the_folder_of_a_table_in_sqlite_or_in_a_rest_catalog() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    let name = format!("folders_{:x}.orders", rand::random::<u64>());
    let rest = lake.node(&format!("[[tables]]\ntopics = 'orders'\nname = '{name}'"));
    let rest = rest.set("catalog", "url", required("COLDLOG_TEST_ICEBERG_URL"));
    let rest = rest.env("AWS_ENDPOINT_URL_S3", &minio_endpoint());
    for _ in 0..2 {
        lake.add(&mut log, 2).await;
        lake.mirror("", &["orders"]).await;
        rest.run(&["mirror", "--once"]).await.succeeded();
    }
    let report = rest.run(&["doctor", "--json"]).await.succeeded().json();
    let loaded = report["checks"].as_array().unwrap().iter().find(|check| check["check"] == "load a table").unwrap();
    let in_rest = loaded["detail"].as_str().unwrap().strip_prefix(&format!("{name}, in ")).unwrap();
    for folder in [lake.table("orders").folder().to_str().unwrap(), in_rest] {
        assert_eq!(offsets_in_pyiceberg(folder).await, "[0, 1, 2, 3]");
    }
}
