//! Tests streamed changes, the deduplication of resent events, and transaction boundaries.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::CdcFixture;

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32,part:string v:string big:string"];

#[tokio::test]
async fn each_change_is_logged_once_and_applied_to_the_current_state_table() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.apply_without_events("put a 1 x L1; put a 2 x L2; put b 1 p x L3").snapshot();
    cdc.source.commit("put a 1 y ~; put a 3 x L4; put b 1 q x null").commit("delete a 2; move a 3 4 y ~").resend(9);
    cdc.mirror().await;
    let logged = ["r|1|x|L1", "r|2|x|L2", "u|1|y|L1", "c|3|x|L4", "d|2|null|null", "d|3|null|null", "c|4|y|L4"];
    assert_eq!(cdc.changes("a", "cdc_op id v big").await, logged);
    // These events repeat ones that are already committed, and need values that only the current-state table has.
    cdc.source.resend(100).commit("move a 1 9 z ~; put b 1 p y ~; truncate b; put b 2 p y L5").commit("put b 2 p z ~");
    cdc.mirror().await;
    assert_eq!(
        cdc.changes("b", "cdc_op v big").await,
        ["r|x|L3", "c|x|null", "u|y|L3", "t|null|null", "c|y|L5", "u|z|L5"]
    );
    assert_eq!(cdc.changes("a", "cdc_op").await.len(), logged.len() + 2);
    let state = cdc.fixture.table("a");
    assert_eq!([state.total("position-deletes") + state.total("records"), state.total("equality-deletes")], [2, 0]);
    assert_eq!(cdc.assert_history().await, 6);
}

fn random_transaction(rng: &mut StdRng, number: usize) -> String {
    let statement = |step: usize| {
        let id = rng.random_range(0..12);
        let table = rng.random_range(0..2);
        let (name, part) = [("a", ""), ("b", "p")][table];
        match rng.random_range(0..40) {
            0 => format!("truncate {name}"),
            1..8 => format!("delete {name} {id} {part}"),
            8..12 => format!("move {name} {id} {part} {} {part} v{number} ~", 100 + number * 10 + step),
            12..26 => format!("put {name} {id} {part} v{number} ~"),
            _ => format!("put {name} {id} {part} v{number} big{number}"),
        }
    };
    (0..4).map(statement).chain([format!("put a 99 v{number} x")]).collect::<Vec<_>>().join(";")
}

#[tokio::test]
async fn each_commit_ends_at_a_transaction_boundary_despite_lagging_partitions_and_resent_events() {
    for seed in 0..3 {
        let mut cdc = CdcFixture::new(3, &TABLES).await;
        let mut rng = StdRng::seed_from_u64(seed);
        cdc.source.apply_without_events("put a 1 x L; put a 2 x L; put b 1 p x L").snapshot();
        cdc.mirror().await;
        for number in 0..60 {
            let statements = random_transaction(&mut rng, number);
            cdc.source.commit_started_earlier(&statements, if number == 0 { 0 } else { rng.random_range(0..500) });
            if rng.random_bool(0.15) {
                cdc.source.resend(rng.random_range(1..40));
            }
            if number % 6 == 5 {
                cdc.source.archive_some(&cdc.fixture, |_, pending| pending - rng.random_range(0..=pending / 3)).await;
                cdc.run().await.succeeded();
            }
        }
        cdc.mirror().await;
        assert!(cdc.assert_history().await > 10, "seed {seed}");
    }
}

#[tokio::test]
async fn a_transaction_waits_for_a_table_whose_topic_is_not_archived_yet() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.commit("put a 1 x x").commit("put a 2 x x; put b 2 p x x");
    cdc.source.archive_some(&cdc.fixture, |topic, pending| if topic.ends_with(".b") { 0 } else { pending }).await;
    cdc.run().await.succeeded();
    assert_eq!(cdc.rows("a", "id").await, ["1"]);
    cdc.mirror().await;
    cdc.assert_history().await;
}

#[tokio::test]
async fn a_table_that_joins_later_gets_its_history() {
    let mut cdc = CdcFixture::new(2, &TABLES).await;
    cdc.source
        .apply_without_events("put a 1 x x; put b 1 p x L")
        .snapshot()
        .commit("put a 2 x x; put b 1 p y ~")
        .commit("put b 2 p x x");
    cdc.source.archive_some(&cdc.fixture, |_, pending| pending).await;
    cdc.node
        .run(&["mirror", "bank.public.a", "--format", "debezium", "--unchecked-source", "--once"])
        .await
        .succeeded();
    assert!(cdc.rows("a", "id").await == ["1", "2"] && cdc.fixture.table_if_any("b").is_none());
    cdc.source.commit("put a 3 x x; delete b 2 p");
    cdc.mirror().await;
}

#[tokio::test]
async fn many_unchanged_values_are_filled_across_batches() {
    let mut cdc = CdcFixture::new(2, &TABLES[..1]).await;
    let each = |statement: fn(i32) -> String| (0..700).map(statement).collect::<Vec<_>>().join(";");
    cdc.source.commit(&each(|id| format!("put a {id} x big{id}")));
    cdc.mirror().await;
    cdc.source
        .commit(&each(|id| format!("put a {} y ~", id / 2 * 2)))
        .commit(&each(|id| format!("move a {id} {} z ~", id + 1000)));
    cdc.mirror().await;
}

#[tokio::test]
async fn missing_transaction_metadata_is_reported_and_per_table_works_without_it() {
    let mut cdc = CdcFixture::new(2, &TABLES).await;
    cdc.source.lacks_transactions = true;
    cdc.source
        .commit("put a 1 x L; put a 2 x L; put b 1 p x L")
        .commit("move a 1 4 y ~; truncate b; put b 2 p x x")
        .resend(5);
    cdc.try_mirror().await.exited(1, &["bank.transaction is missing", "provide.transaction.metadata", "--per-table"]);
    cdc.flags.push("--per-table");
    cdc.mirror().await;
    cdc.source.apply_without_events("delete a 2").snapshot().commit("put a 4 z ~");
    cdc.mirror().await;
}

#[tokio::test]
async fn a_table_without_a_key_accepts_inserts_and_truncates_but_not_deletes() {
    let mut cdc = CdcFixture::new(2, &["events - v:string"]).await;
    cdc.source.apply_without_events("put events x").snapshot().commit("put events x; put events x").resend(3);
    cdc.mirror().await;
    cdc.source.commit("truncate events; put events y").commit("put events y");
    cdc.mirror().await;
    cdc.source.define("events v:string");
    cdc.source.lacks_keys = true;
    cdc.source.commit("delete events y");
    cdc.try_mirror().await.exited(1, &["no key", "message.key.columns"]);
}

#[tokio::test]
async fn the_live_view_has_the_changes_that_are_not_applied() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source
        .commit("put a 1 x x; put a 2 x x; put a 3 x x; put b 1 p x x; put b 1 q x x")
        .commit("put a 4 x x; delete a 4");
    cdc.mirror().await;
    let pins = ["a", "b"].map(|name| cdc.fixture.table(name).0.current_snapshot_id());
    cdc.source
        .commit("put a 1 y x; delete a 2; put a 4 y x; put a 4 z x")
        .commit("put b 2 p x x; truncate b; put b 1 q y x");
    cdc.mirror().await;
    let engine = rusqlite::Connection::open_in_memory().unwrap();
    engine.execute_batch("ATTACH ':memory:' AS bank").unwrap();
    for (name, pin) in ["a", "b"].into_iter().zip(pins) {
        for (table, pin, cdc_columns) in
            [(name.into(), pin, "cdc_sequence"), (format!("{name}_changes"), None, "cdc_sequence cdc_op")]
        {
            let columns = format!("{cdc_columns} {}", cdc.columns(name));
            let declared = columns.replace(' ', ", ").replacen(',', " INTEGER,", 1);
            engine.execute_batch(&format!("CREATE TABLE bank.{table} ({declared})")).unwrap();
            for row in cdc.fixture.table(&table).cells(pin, &columns).await {
                engine.execute_batch(&format!("INSERT INTO bank.{table} VALUES ('{}')", row.join("', '"))).unwrap();
            }
        }
        let view = cdc.node.run(&["view", &format!("bank.{name}"), "--dialect", "duckdb"]).await.succeeded();
        let query = format!(
            "SELECT {} AS row FROM ({}) ORDER BY row",
            cdc.columns(name).replace(' ', " || '|' || "),
            view.text()
        );
        let rows: Result<Vec<String>, _> =
            engine.prepare(&query).unwrap().query_map((), |row| row.get(0)).unwrap().collect();
        assert_eq!(rows.unwrap(), cdc.source.dump()[name]);
    }
    cdc.node.run(&["view", "bank.a_changes"]).await.exited(1, &["not the current state"]);
}

#[tokio::test]
async fn a_transaction_waits_for_an_end_event_that_is_late_in_another_partition() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.transaction_partitions = 3;
    cdc.source.commit("put a 1 x x").commit("put a 2 x x; put b 2 p x x").commit("put a 3 x x").commit("put a 4 x x");
    let mut partitions = 0..;
    let mut is_late =
        |topic: &str| topic.ends_with(".b") || topic.ends_with("transaction") && partitions.next() == Some(2);
    cdc.source.archive_some(&cdc.fixture, |topic, pending| if is_late(topic) { 0 } else { pending }).await;
    cdc.run().await.exited(0, &["waits for records of bank.transaction"]);
    assert_eq!(cdc.rows("a", "id").await, ["1"]);
}

#[tokio::test]
async fn an_invalid_record_in_the_transaction_topic_stops_the_mirror_unless_gaps_are_skipped() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.commit("put a 1 x x").send_raw("bank.transaction", "junk");
    cdc.source.commit("put a 2 x x");
    cdc.try_mirror().await.exited(1, &["bank.transaction", "--skip-gaps"]);
    cdc.flags.push("--skip-gaps");
    cdc.mirror().await;
}

#[tokio::test]
async fn with_per_table_the_delete_and_insert_of_a_key_change_are_committed_together() {
    for late in 0..2 {
        let mut cdc = CdcFixture::new(2, &TABLES[..1]).await;
        cdc.flags.push("--per-table");
        cdc.source.commit("put a 1 x L; put a 2 x L2");
        cdc.mirror().await;
        let mut partitions = 0..;
        cdc.source.commit("move a 1 4 y ~");
        cdc.source
            .archive_some(&cdc.fixture, |_, pending| if partitions.next() == Some(late) { 0 } else { pending })
            .await;
        cdc.run().await.succeeded();
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn an_unclean_election_stops_the_database_until_it_is_accepted_and_then_no_new_change_is_missed() {
    let mut cdc = CdcFixture::new(1, &TABLES).await;
    cdc.source.apply_without_events("put a 1 x L1; put b 1 p x L2").snapshot().commit("put a 2 x L3");
    cdc.mirror().await;
    let replica = cdc.source.replica("bank.public.a");
    cdc.source.commit("put a 3 x L4; put a 4 x L5");
    cdc.mirror().await;

    cdc.source.elect_replica(replica);
    cdc.source.commit("put a 5 x L6").commit("put a 1 y ~; put a 6 x L7");
    cdc.try_mirror().await.exited(1, &["bank.public.a-0", "offsets 2 to 3", "--accept-divergence", "snapshot"]);
    cdc.flags.push("--accept-divergence");
    cdc.mirror().await;
    cdc.flags.clear();
    cdc.source.commit("delete a 2");
    cdc.mirror().await;
    assert_eq!(cdc.changes("a", "id").await, ["1", "2", "3", "4", "5", "1", "6", "2"]);
}
