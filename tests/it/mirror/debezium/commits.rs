//! Rivals, lost replies, upkeep and the key index.

use iceberg::spec::{MAIN_BRANCH, Operation, SnapshotReference, SnapshotRetention};

use super::{Bank, MIRROR, sorted};
use crate::{
    mirror::{
        lake::{Table, follow},
        scripted::Scripted,
        scripted_catalog::{Catalog, Fault},
    },
    support::{archive::files_under, wait::until},
};

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32 v:string"];

async fn filled() -> Bank {
    let mut bank = Bank::new(2, &TABLES).await;
    bank.source.commit(&(0..60).map(|id| format!("put a {id} x big{id}; put b {id} x")).collect::<Vec<_>>().join(";"));
    bank.mirror().await;
    bank
}

fn change(bank: &mut Bank, number: i32) {
    bank.source.commit(&format!("put a {number} v{number} ~; put a 50 v{number} ~; delete b {number}"));
}

fn roll_back(bank: &Bank, table: &str, snapshot_id: i64) {
    let reference = SnapshotReference { snapshot_id, retention: SnapshotRetention::branch(None, None, None) };
    bank.lake.alter(table, |table| table.set_ref(MAIN_BRANCH, reference));
}

#[tokio::test]
async fn upkeep_keeps_files_and_deletes_few() {
    let mut bank = filled().await;
    for number in 0..18 {
        change(&mut bank, number);
        bank.mirror().await;
    }
    for table in ["a", "b"].map(|name| bank.lake.table(name)) {
        assert!(table.total("data-files") < 8 && table.total("delete-files") < 5, "{:?}", table.0.current_snapshot());
    }
    assert!(bank.lake.table("b").total("records") < 60);
    bank.check_history().await;
}

#[tokio::test]
async fn the_key_index_is_made_again_when_it_is_lost_damaged_or_behind() {
    let mut bank = filled().await;
    let [index] = &files_under(&bank.node.data_dir().join("keys"))[..] else { panic!("there should be one index") };
    let first = bank.lake.table("a").0.current_snapshot_id().unwrap();
    let old = std::fs::read(index).unwrap();
    for number in 0..6 {
        match number {
            1 => std::fs::remove_file(index).unwrap(),
            2 => std::fs::write(index, "junk".repeat(5000)).unwrap(),
            3 => std::fs::write(index, &old).unwrap(),
            4 => roll_back(&bank, "a", first),
            5 => bank.lake.add_foreign_snapshot(
                "a",
                7,
                Operation::Overwrite,
                bank.lake.table("a").0.current_snapshot_id().unwrap(),
            ),
            _ => {}
        }
        change(&mut bank, number);
        bank.mirror().await;
    }
}

#[tokio::test]
async fn a_log_that_is_rolled_back_behind_its_state_is_refused() {
    let mut bank = filled().await;
    let first = ["a", "a_changes"].map(|name| bank.lake.table(name).0.current_snapshot_id().unwrap());
    change(&mut bank, 1);
    bank.mirror().await;
    roll_back(&bank, "a_changes", first[1]);
    bank.run().await.exited(1, &["bank.a_changes was rolled back", "drop that too"]);
    roll_back(&bank, "a", first[0]);
    bank.mirror().await;
}

#[tokio::test]
async fn two_mirrors_and_kills_change_nothing() {
    let mut bank = filled().await;
    let flags = ["bank.*", "--format", "debezium", "--unchecked-source", "--apply-interval", "200ms"];
    let steady = bank.lake.follow("", &flags).await;
    let mut killed = bank.lake.follow("", &flags).await;
    for number in 0..12 {
        change(&mut bank, number);
        bank.source.archive_some(&bank.lake, |_, waiting| waiting).await;
        if number % 3 == 2 {
            killed = follow(killed.kill().await, &flags).await;
        }
    }
    until("the last change", async || bank.states(None).await == bank.source.dump()).await;
    tokio::join!(steady.stop(), killed.stop());
    assert_eq!(bank.changes("b", "cdc_op").await.len(), 72);
    bank.check_history().await;
}

#[tokio::test]
async fn changes_wait_in_the_log_until_a_flush() {
    let mut bank = filled().await;
    let mirror =
        bank.lake.follow("", &["bank.*", "--format", "debezium", "--unchecked-source", "--apply-interval", "1h"]).await;
    change(&mut bank, 1);
    bank.source.archive_some(&bank.lake, |_, waiting| waiting).await;
    mirror.await_metric(r#"coldlog_mirror_rows_total{table="bank.meta_log"}"#, 3.0).await;
    assert_eq!(bank.rows("b", "id").await.len(), 60);
    bank.node.status_when("the mirror", |cluster| cluster.mirrors.iter().any(|mirror| !mirror.tables.is_empty())).await;
    bank.node.run(&["flush", "--mirror", "--wait"]).await.succeeded();
    assert_eq!(bank.states(None).await, bank.source.dump());
}

async fn through(bank: &mut Bank, catalog: Catalog) -> Scripted<Catalog> {
    let location = format!("file://{}", bank.lake.folder.path().display());
    let catalog = Scripted::start(Catalog { location, ..catalog }).await;
    bank.node = bank.lake.node("").set("catalog", "url", catalog.url.as_str());
    catalog
}

#[tokio::test]
async fn a_lost_reply_or_a_refusal_repeats_nothing() {
    let mut bank = Bank::new(1, &TABLES).await;
    let catalog = through(&mut bank, Catalog::default()).await;
    let lost = Fault::ApplyAndAnswer(504);
    let refused = Fault::Refuse(503);
    for (number, faults) in
        [[lost, lost], [refused, Fault::ApplyAndAnswer(409)], [Fault::None, Fault::Refuse(409)]].into_iter().enumerate()
    {
        bank.source.commit(&format!("put a 1 v{number} x; put b {number} x"));
        catalog.script().faults.extend(faults);
        bank.try_mirror().await.succeeded();
        let [state, log] = ["a", "a_changes"].map(|name| Table(catalog.script().tables[name].clone()));
        assert_eq!(sorted(&state, None, "id v big").await, bank.source.dump()["a"]);
        assert!(catalog.script().faults.is_empty() && log.total("records") == number as u64 + 1);
    }
}

#[tokio::test]
async fn a_catalog_that_commits_one_table_at_a_time_needs_per_table() {
    let mut bank = Bank::new(1, &TABLES).await;
    let endpoints = Some(vec!["POST /v1/{prefix}/namespaces/{namespace}/tables/{table}"]);
    let catalog = through(&mut bank, Catalog { endpoints, ..Catalog::default() }).await;
    bank.source.commit("put a 1 x x; put b 1 x");
    bank.try_mirror().await.exited(2, &["cannot commit several tables", "--per-table"]);
    assert!(catalog.script().tables.is_empty());
    bank.node.run(&[&MIRROR[..], &["--per-table"]].concat()).await.succeeded();
    let state = Table(catalog.script().tables["b"].clone());
    assert_eq!(sorted(&state, None, "id v").await, ["1|x"]);
}
