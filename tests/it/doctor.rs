//! Tests `coldlog doctor`.

use serde_json::Value;

use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::{log::Log, log_dir::write_partition},
    proxy::{Fault, Op, on},
    stores::{ENCRYPTED_RULE, Stores},
};

/// Returns each failed check, with its detail and its remedy.
fn failures(report: &Value) -> Vec<String> {
    let failed = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "failed");
    failed.map(|check| format!("{}: {} / {}", check["check"], check["detail"], check["remedy"])).collect()
}

#[tokio::test]
async fn doctor_measures_a_healthy_setup_and_leaves_nothing_behind() {
    let stores = Stores::directories().await;
    let log = Log::with_records("payments.eu", 110);
    let node = stores.node(ENCRYPTED_RULE);
    write_partition(&node.log_dir(), &log, &[0, 100]);
    node.tier(&[]).await.succeeded();
    let report = node.run(&["doctor", "--json", "--log-dir", "logs"]).await.succeeded().json();
    let checks = report["checks"].as_array().unwrap();
    for (name, figure) in [("write", "latency_ms"), ("read by range", "latency_ms"), ("download", "bytes_per_second")] {
        assert_eq!(
            checks.iter().filter(|check| check["check"] == name && check[figure].is_number()).count(),
            2,
            "{name}"
        );
    }
    stores.default.assert_no("doctor").await;
    stores.vault.assert_no("doctor").await;
    assert!(!node.data_dir().exists());
}

#[tokio::test]
async fn doctor_reports_every_failed_check_with_its_remedy() {
    let stores = Stores::directories().await;
    let uninitialized = Archive::uninitialized();
    stores.node(ENCRYPTED_RULE).serve().await.roll_at(&Log::with_records("payments.eu", 10), &[0, 10]).await;
    let node = uninitialized.add_to(stores.node("").without("keys.main"), "new");
    let failures = failures(&node.run(&["doctor", "--json", "--log-dir", "nowhere"]).await.exited(1, &[]).json());
    let expected =
        [["marker", "coldlog init"], ["writable", "--config"], ["payments.eu", "key `main`"], ["nowhere", "mount it"]];
    assert_eq!(failures.len(), expected.len(), "{failures:?}");
    failures.iter().zip(expected).for_each(|(failure, words)| assert_mentions(failure, &words));
    uninitialized.assert_no("").await;
}

#[tokio::test]
async fn each_problem_with_a_marker_has_its_remedy() {
    let marker = |format: u32, store: &str| {
        format!(r#"{{"coldlog_format":{format},"archive":"{}","store":"{store}"}}"#, "a".repeat(32))
    };
    for (contents, remedy) in [
        (None, "the store is new, run `coldlog init`"),
        (Some("junk".into()), "this archive's store"),
        (Some(marker(1, "00000007")), "this archive's store"),
        (Some(marker(2, "00000000")), "release that the other sidecars run"),
    ] {
        let root = tempfile::tempdir().unwrap();
        if let Some(contents) = contents {
            std::fs::write(root.path().join("archive"), contents).unwrap();
        }
        let node = crate::support::node::Node::new().set("stores.default", "url", root.path().to_str().unwrap());
        let failures = failures(&node.run(&["doctor", "--json"]).await.exited(1, &[]).json());
        assert_mentions(&failures.concat(), &["marker", remedy]);
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn doctor_finds_a_missing_permission() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let denied = "<Error><Code>AccessDenied</Code><Message>No deleting here</Message></Error>";
    let _denied = proxy.always(on(Op::Delete, ""), Fault::Reply(403, denied));
    let failures = failures(&archive.node().run(&["doctor", "--json"]).await.exited(1, &[]).json());
    assert_mentions(&failures.concat(), &["\"delete\"", "No deleting here", "grant the permissions"]);
    assert_eq!(failures.len(), 1);
}
