//! Tests Debezium mirroring with catalogs whose multi-table commits are missing or slow, and with damaged data files.

use std::{fs, time::Duration};

use super::{CdcFixture, sorted_rows, use_mock_catalog};
use crate::{
    mirror::{
        catalogs::with_sigv4,
        fixture::Table,
        imitated_catalogs::{self, unknown_operation},
        mock_catalog::MockCatalog,
        mock_server::MockServer,
    },
    support::{
        archive::files_under,
        proxy::{Fault, Proxy, any},
    },
};

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32 v:string"];

async fn assert_equal_to_source(cdc: &CdcFixture, catalog: &MockServer<MockCatalog>) {
    for (name, rows) in cdc.source.dump() {
        let state = Table(catalog.handler().tables[&name].clone());
        assert_eq!(sorted_rows(&state, None, &cdc.columns(&name)).await, rows);
    }
}

#[tokio::test]
async fn nessie_requires_per_table_and_the_rows_stay_correct_after_merging() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    let catalog = use_mock_catalog(&mut cdc, imitated_catalogs::nessie()).await;
    cdc.source.commit("put a 1 x big; put a 2 x big; put b 1 x");
    cdc.try_mirror().await.exited(2, &["Nessie shows only a table's current snapshot", "--per-table"]);
    assert!(catalog.handler().tables.is_empty());
    cdc.flags.push("--per-table");
    for number in 0..7 {
        cdc.source.commit(&format!("put a 1 v{number} ~; put b {} x; delete b {}", number + 2, number + 1));
        cdc.try_mirror().await.succeeded();
        assert_equal_to_source(&cdc, &catalog).await;
    }
}

#[tokio::test]
async fn glue_requires_per_table_although_it_lists_no_endpoints() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    let database = format!("file://{}", cdc.fixture.dir.path().display());
    let catalog = use_mock_catalog(&mut cdc, imitated_catalogs::glue("secret", Some(database))).await;
    cdc.node = with_sigv4(cdc.node, "glue", "secret");
    cdc.source.commit("put a 1 x x; put b 1 x");
    cdc.try_mirror().await.exited(2, &["cannot commit several tables", "--per-table"]);
    cdc.flags.push("--per-table");
    cdc.run().await.succeeded();
    assert_equal_to_source(&cdc, &catalog).await;
}

#[tokio::test]
async fn a_multi_table_commit_that_gets_a_200_but_is_not_applied_fails() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    let catalog =
        MockCatalog::default().with_handler(|catalog, request, body| match request.uri.path().ends_with("/commit") {
            true => unknown_operation(),
            false => catalog.default_response(request, body),
        });
    let catalog = use_mock_catalog(&mut cdc, catalog).await;
    cdc.source.commit("put a 1 x x; put b 1 x");
    cdc.try_mirror().await.exited(1, &["has not changed", "--per-table"]);
    cdc.flags.push("--per-table");
    cdc.run().await.succeeded();
    assert_equal_to_source(&cdc, &catalog).await;
}

#[tokio::test]
async fn a_commit_of_a_hundred_tables_may_take_longer_than_the_request_timeout() {
    let tables: Vec<String> = (0..100).map(|number| format!("t{number} id:int32")).collect();
    let mut cdc = CdcFixture::new(1, &tables.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let catalog = use_mock_catalog(&mut cdc, MockCatalog::default()).await;
    let proxy = Proxy::start(&catalog.url).await;
    cdc.node = cdc.node.set("catalog", "url", proxy.endpoint()).set("catalog", "request_timeout", "3s");
    let slow = proxy.always(any("transactions/commit"), Fault::Delay(Duration::from_millis(3500)));
    cdc.source.commit(&(0..100).map(|number| format!("put t{number} 1")).collect::<Vec<_>>().join(";"));
    cdc.try_mirror().await.succeeded();
    assert_eq!(slow.hits(), 2, "there should be one commit for the change logs and one for the current-state tables");
    assert_equal_to_source(&cdc, &catalog).await;
}

#[tokio::test]
async fn a_damaged_parquet_file_is_reported_and_the_key_index_is_kept() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.commit("put a 1 x big; put b 1 x");
    cdc.mirror().await;
    let [file] = &cdc.fixture.table("a").files(".parquet")[..] else { panic!("there should be one file") };
    let [index] = &files_under(&cdc.node.data_dir().join("keys"))[..] else { panic!("there should be one index") };
    let intact = fs::read(file).unwrap();
    // The unchanged large value has to be read from the file.
    cdc.source.commit("put a 1 y ~");
    for damaged in [intact[..intact.len() / 2].to_vec(), Vec::new(), vec![0; intact.len()]] {
        fs::write(file, damaged).unwrap();
        let expected_message = format!("{} is damaged", file.display());
        let outcome = cdc.try_mirror().await.exited(1, &[&expected_message, "restore that file"]);
        assert!(index.exists() && !outcome.stderr.contains("key index"), "{}", outcome.stderr);
    }
    fs::write(file, intact).unwrap();
    let before = cdc.fixture.table("a").0.current_snapshot_id().unwrap();
    cdc.mirror().await;

    let newer = cdc.fixture.table("a").files(".parquet").into_iter().filter(|other| other != file);
    newer.for_each(|file| fs::write(file, "").unwrap());
    cdc.source.commit("put a 1 z ~");
    cdc.try_mirror().await.exited(1, &["is damaged", "roll the table back"]);
    cdc.fixture.roll_back("a", before);
    cdc.mirror().await;
}
