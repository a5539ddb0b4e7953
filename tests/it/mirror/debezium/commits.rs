//! Tests Debezium commits with concurrent mirrors, lost replies, table maintenance and a damaged key index.

use iceberg::spec::Operation;

use super::{CdcFixture, MIRROR, sorted_rows, use_mock_catalog};
use crate::{
    mirror::{
        fixture::{Table, start_mirror},
        mock_catalog::{Fault, MockCatalog},
    },
    support::{archive::files_under, wait::until},
};

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32 v:string"];

async fn with_mirrored_rows() -> CdcFixture {
    let mut cdc = CdcFixture::new(2, &TABLES).await;
    cdc.source.commit(&(0..60).map(|id| format!("put a {id} x big{id}; put b {id} x")).collect::<Vec<_>>().join(";"));
    cdc.mirror().await;
    cdc
}

fn commit_change(cdc: &mut CdcFixture, number: i32) {
    cdc.source.commit(&format!("put a {number} v{number} ~; put a 50 v{number} ~; delete b {number}"));
}

#[tokio::test]
async fn maintenance_keeps_the_number_of_data_and_delete_files_small() {
    let mut cdc = with_mirrored_rows().await;
    for number in 0..18 {
        commit_change(&mut cdc, number);
        cdc.mirror().await;
    }
    for table in ["a", "b"].map(|name| cdc.fixture.table(name)) {
        assert!(table.total("data-files") < 8 && table.total("delete-files") < 5, "{:?}", table.0.current_snapshot());
    }
    assert!(cdc.fixture.table("b").total("records") < 60);
    cdc.assert_history().await;
}

#[tokio::test]
async fn the_key_index_is_rebuilt_when_it_is_missing_damaged_or_stale() {
    let mut cdc = with_mirrored_rows().await;
    let [index] = &files_under(&cdc.node.data_dir().join("keys"))[..] else { panic!("there should be one index") };
    let first = cdc.fixture.table("a").0.current_snapshot_id().unwrap();
    let old = std::fs::read(index).unwrap();
    for number in 0..6 {
        match number {
            1 => std::fs::remove_file(index).unwrap(),
            2 => std::fs::write(index, "junk".repeat(5000)).unwrap(),
            3 => std::fs::write(index, &old).unwrap(),
            4 => cdc.fixture.roll_back("a", first),
            5 => cdc.fixture.add_foreign_snapshot(
                "a",
                7,
                Operation::Overwrite,
                cdc.fixture.table("a").0.current_snapshot_id().unwrap(),
            ),
            _ => {}
        }
        commit_change(&mut cdc, number);
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_change_log_that_is_rolled_back_behind_its_current_state_table_is_refused() {
    let mut cdc = with_mirrored_rows().await;
    let first = ["a", "a_changes"].map(|name| cdc.fixture.table(name).0.current_snapshot_id().unwrap());
    commit_change(&mut cdc, 1);
    cdc.mirror().await;
    cdc.fixture.roll_back("a_changes", first[1]);
    cdc.run().await.exited(1, &["bank.a_changes was rolled back", "drop the current-state table too"]);
    cdc.fixture.roll_back("a", first[0]);
    cdc.mirror().await;
}

#[tokio::test]
async fn concurrent_mirrors_and_crashes_lose_and_duplicate_no_change() {
    let mut cdc = with_mirrored_rows().await;
    let flags = ["bank.*", "--format", "debezium", "--unchecked-source", "--apply-interval", "200ms"];
    let steady = cdc.fixture.start_mirror("", &flags).await;
    let mut killed = cdc.fixture.start_mirror("", &flags).await;
    for number in 0..12 {
        commit_change(&mut cdc, number);
        cdc.source.archive_some(&cdc.fixture, |_, pending| pending).await;
        if number % 3 == 2 {
            killed = start_mirror(killed.kill().await, &flags).await;
        }
    }
    until("the last change", async || cdc.current_states(None).await == cdc.source.dump()).await;
    tokio::join!(steady.stop(), killed.stop());
    assert_eq!(cdc.changes("b", "cdc_op").await.len(), 72);
    cdc.assert_history().await;
}

#[tokio::test]
async fn changes_stay_in_the_change_log_until_a_flush_applies_them() {
    let mut cdc = with_mirrored_rows().await;
    let mirror = cdc
        .fixture
        .start_mirror("", &["bank.*", "--format", "debezium", "--unchecked-source", "--apply-interval", "1h"])
        .await;
    commit_change(&mut cdc, 1);
    cdc.source.archive_some(&cdc.fixture, |_, pending| pending).await;
    mirror.await_metric(r#"coldlog_mirror_rows_total{table="bank.meta_log"}"#, 3.0).await;
    assert_eq!(cdc.rows("b", "id").await.len(), 60);
    cdc.node.status_when("the mirror", |cluster| cluster.mirrors.iter().any(|mirror| !mirror.tables.is_empty())).await;
    cdc.node.run(&["flush", "--mirror", "--wait"]).await.succeeded();
    assert_eq!(cdc.current_states(None).await, cdc.source.dump());
}

#[tokio::test]
async fn a_lost_reply_or_a_rejected_commit_duplicates_no_change() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    let catalog = use_mock_catalog(&mut cdc, MockCatalog::default()).await;
    let lost = Fault::ApplyAndRespond(504);
    let refused = Fault::Refuse(503);
    for (number, faults) in [[lost, lost], [refused, Fault::ApplyAndRespond(409)], [Fault::None, Fault::Refuse(409)]]
        .into_iter()
        .enumerate()
    {
        cdc.source.commit(&format!("put a 1 v{number} x; put b {number} x"));
        catalog.handler().faults.extend(faults);
        cdc.try_mirror().await.succeeded();
        let [state, log] = ["a", "a_changes"].map(|name| Table(catalog.handler().tables[name].clone()));
        assert_eq!(sorted_rows(&state, None, "id v big").await, cdc.source.dump()["a"]);
        assert!(catalog.handler().faults.is_empty() && log.total("records") == number as u64 + 1);
    }
}

#[tokio::test]
async fn a_catalog_that_commits_one_table_at_a_time_needs_per_table() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    let endpoints = Some(vec!["POST /v1/{prefix}/namespaces/{namespace}/tables/{table}"]);
    let catalog = use_mock_catalog(&mut cdc, MockCatalog { endpoints, ..MockCatalog::default() }).await;
    cdc.source.commit("put a 1 x x; put b 1 x");
    cdc.try_mirror().await.exited(2, &["cannot commit several tables", "--per-table"]);
    assert!(catalog.handler().tables.is_empty());
    cdc.node.run(&[&MIRROR[..], &["--per-table"]].concat()).await.succeeded();
    let state = Table(catalog.handler().tables["b"].clone());
    assert_eq!(sorted_rows(&state, None, "id v").await, ["1|x"]);
}
