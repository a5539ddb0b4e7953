//! Catalogs that cannot commit several tables or are slow to, and a table's damaged files.

use std::{fs, time::Duration};

use super::{Bank, sorted};
use crate::{
    mirror::{
        catalogs::signing,
        lake::Table,
        scripted::Scripted,
        scripted_catalog::Catalog,
        vendors::{self, unknown_operation},
    },
    support::{
        archive::files_under,
        proxy::{Fault, Proxy, any},
    },
};

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32 v:string"];

async fn through(bank: &mut Bank, catalog: Catalog) -> Scripted<Catalog> {
    let location = format!("file://{}", bank.lake.folder.path().display());
    let catalog = Scripted::start(Catalog { location, ..catalog }).await;
    bank.node = bank.lake.node("").set("catalog", "url", catalog.url.as_str());
    catalog
}

async fn assert_equal_to_source(bank: &Bank, catalog: &Scripted<Catalog>) {
    for (name, rows) in bank.source.dump() {
        let state = Table(catalog.script().tables[&name].clone());
        assert_eq!(sorted(&state, None, &bank.columns(&name)).await, rows);
    }
}

#[tokio::test]
async fn nessie_needs_per_table_and_then_has_the_right_rows_through_merging() {
    let mut bank = Bank::new(1, &TABLES).await;
    let catalog = through(&mut bank, vendors::nessie()).await;
    bank.source.commit("put a 1 x big; put a 2 x big; put b 1 x");
    bank.try_mirror().await.exited(2, &["Nessie shows only a table's current snapshot", "--per-table"]);
    assert!(catalog.script().tables.is_empty());
    bank.flags.push("--per-table");
    for number in 0..7 {
        bank.source.commit(&format!("put a 1 v{number} ~; put b {} x; delete b {}", number + 2, number + 1));
        bank.try_mirror().await.succeeded();
        assert_equal_to_source(&bank, &catalog).await;
    }
}

#[tokio::test]
async fn glue_needs_per_table_though_it_lists_no_endpoints() {
    let mut bank = Bank::new(1, &TABLES).await;
    let database = format!("file://{}", bank.lake.folder.path().display());
    let catalog = through(&mut bank, vendors::glue("secret", Some(database))).await;
    bank.node = signing(bank.node, "glue", "secret");
    bank.source.commit("put a 1 x x; put b 1 x");
    bank.try_mirror().await.exited(2, &["cannot commit several tables", "--per-table"]);
    bank.flags.push("--per-table");
    bank.run().await.succeeded();
    assert_equal_to_source(&bank, &catalog).await;
}

#[tokio::test]
async fn a_commit_of_several_tables_that_is_answered_200_but_not_made_is_a_failure() {
    let mut bank = Bank::new(1, &TABLES).await;
    let catalog =
        Catalog::default().answering(|catalog, request, body| match request.uri.path().ends_with("/commit") {
            true => unknown_operation(),
            false => catalog.usual_answer(request, body),
        });
    let catalog = through(&mut bank, catalog).await;
    bank.source.commit("put a 1 x x; put b 1 x");
    bank.try_mirror().await.exited(1, &["has not changed", "--per-table"]);
    bank.flags.push("--per-table");
    bank.run().await.succeeded();
    assert_equal_to_source(&bank, &catalog).await;
}

#[tokio::test]
async fn a_commit_of_a_hundred_tables_may_take_longer_than_the_request_timeout() {
    let tables: Vec<String> = (0..100).map(|number| format!("t{number} id:int32")).collect();
    let mut bank = Bank::new(1, &tables.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let catalog = through(&mut bank, Catalog::default()).await;
    let proxy = Proxy::start(&catalog.url).await;
    bank.node = bank.node.set("catalog", "url", proxy.endpoint()).set("catalog", "request_timeout", "3s");
    let slow = proxy.always(any("transactions/commit"), Fault::Delay(Duration::from_millis(3500)));
    bank.source.commit(&(0..100).map(|number| format!("put t{number} 1")).collect::<Vec<_>>().join(";"));
    bank.try_mirror().await.succeeded();
    assert_eq!(slow.hits(), 2, "one commit is of the change logs, and one of the current states");
    assert_equal_to_source(&bank, &catalog).await;
}

#[tokio::test]
async fn a_damaged_parquet_file_is_named_and_leaves_the_key_index() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.commit("put a 1 x big; put b 1 x");
    bank.mirror().await;
    let [file] = &bank.lake.table("a").files(".parquet")[..] else { panic!("there should be one file") };
    let [index] = &files_under(&bank.node.data_dir().join("keys"))[..] else { panic!("there should be one index") };
    let whole = fs::read(file).unwrap();
    // The unchanged large value has to be read from the file.
    bank.source.commit("put a 1 y ~");
    for damaged in [whole[..whole.len() / 2].to_vec(), Vec::new(), vec![0; whole.len()]] {
        fs::write(file, damaged).unwrap();
        let named = format!("{} is damaged", file.display());
        let outcome = bank.try_mirror().await.exited(1, &[&named, "restore that file"]);
        assert!(index.exists() && !outcome.stderr.contains("key index"), "{}", outcome.stderr);
    }
    fs::write(file, whole).unwrap();
    let before = bank.lake.table("a").0.current_snapshot_id().unwrap();
    bank.mirror().await;

    let newer = bank.lake.table("a").files(".parquet").into_iter().filter(|other| other != file);
    newer.for_each(|file| fs::write(file, "").unwrap());
    bank.source.commit("put a 1 z ~");
    bank.try_mirror().await.exited(1, &["is damaged", "roll the table back"]);
    bank.lake.roll_back("a", before);
    bank.mirror().await;
}
