//! Changes, repeats and transaction boundaries.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::Bank;

const TABLES: [&str; 2] = ["a id:int32 v:string big:string", "b id:int32,part:string v:string big:string"];

#[tokio::test]
async fn each_change_is_logged_once_and_the_state_follows() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.unseen("put a 1 x L1; put a 2 x L2; put b 1 p x L3").snapshot();
    bank.source.commit("put a 1 y ~; put a 3 x L4; put b 1 q x null").commit("delete a 2; move a 3 4 y ~").resend(9);
    bank.mirror().await;
    let logged = ["r|1|x|L1", "r|2|x|L2", "u|1|y|L1", "c|3|x|L4", "d|2|null|null", "d|3|null|null", "c|4|y|L4"];
    assert_eq!(bank.changes("a", "cdc_op id v big").await, logged);
    // Repeats that come after a commit, and values that only the current state has.
    bank.source.resend(100).commit("move a 1 9 z ~; put b 1 p y ~; truncate b; put b 2 p y L5").commit("put b 2 p z ~");
    bank.mirror().await;
    assert_eq!(
        bank.changes("b", "cdc_op v big").await,
        ["r|x|L3", "c|x|null", "u|y|L3", "t|null|null", "c|y|L5", "u|z|L5"]
    );
    assert_eq!(bank.changes("a", "cdc_op").await.len(), logged.len() + 2);
    let state = bank.lake.table("a");
    assert_eq!([state.total("position-deletes") + state.total("records"), state.total("equality-deletes")], [2, 0]);
    assert_eq!(bank.check_history().await, 6);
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
async fn however_partitions_lag_and_debezium_repeats_each_commit_is_at_a_transactions_end() {
    for seed in 0..3 {
        let mut bank = Bank::new(3, &TABLES).await;
        let mut rng = StdRng::seed_from_u64(seed);
        bank.source.unseen("put a 1 x L; put a 2 x L; put b 1 p x L").snapshot();
        bank.mirror().await;
        for number in 0..60 {
            let statements = random_transaction(&mut rng, number);
            bank.source.commit_begun(&statements, if number == 0 { 0 } else { rng.random_range(0..500) });
            if rng.random_bool(0.15) {
                bank.source.resend(rng.random_range(1..40));
            }
            if number % 6 == 5 {
                bank.source.archive_some(&bank.lake, |_, waiting| waiting - rng.random_range(0..=waiting / 3)).await;
                bank.run().await.succeeded();
            }
        }
        bank.mirror().await;
        assert!(bank.check_history().await > 10, "seed {seed}");
    }
}

#[tokio::test]
async fn a_transaction_waits_for_a_table_whose_topic_is_not_archived_yet() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.commit("put a 1 x x").commit("put a 2 x x; put b 2 p x x");
    bank.source.archive_some(&bank.lake, |topic, waiting| if topic.ends_with(".b") { 0 } else { waiting }).await;
    bank.run().await.succeeded();
    assert_eq!(bank.rows("a", "id").await, ["1"]);
    bank.mirror().await;
    bank.check_history().await;
}

#[tokio::test]
async fn a_table_that_joins_later_gets_its_history() {
    let mut bank = Bank::new(2, &TABLES).await;
    bank.source
        .unseen("put a 1 x x; put b 1 p x L")
        .snapshot()
        .commit("put a 2 x x; put b 1 p y ~")
        .commit("put b 2 p x x");
    bank.source.archive_some(&bank.lake, |_, waiting| waiting).await;
    bank.node
        .run(&["mirror", "bank.public.a", "--format", "debezium", "--unchecked-source", "--once"])
        .await
        .succeeded();
    assert!(bank.rows("a", "id").await == ["1", "2"] && bank.lake.table_if_any("b").is_none());
    bank.source.commit("put a 3 x x; delete b 2 p");
    bank.mirror().await;
}

#[tokio::test]
async fn many_unchanged_values_are_filled_across_batches() {
    let mut bank = Bank::new(2, &TABLES[..1]).await;
    let each = |statement: fn(i32) -> String| (0..700).map(statement).collect::<Vec<_>>().join(";");
    bank.source.commit(&each(|id| format!("put a {id} x big{id}")));
    bank.mirror().await;
    bank.source
        .commit(&each(|id| format!("put a {} y ~", id / 2 * 2)))
        .commit(&each(|id| format!("move a {id} {} z ~", id + 1000)));
    bank.mirror().await;
}

#[tokio::test]
async fn without_transaction_metadata_it_names_the_other_mode() {
    let mut bank = Bank::new(2, &TABLES).await;
    bank.source.lacks_transactions = true;
    bank.source
        .commit("put a 1 x L; put a 2 x L; put b 1 p x L")
        .commit("move a 1 4 y ~; truncate b; put b 2 p x x")
        .resend(5);
    bank.try_mirror().await.exited(1, &["bank.transaction is missing", "provide.transaction.metadata", "--per-table"]);
    bank.flags.push("--per-table");
    bank.mirror().await;
    bank.source.unseen("delete a 2").snapshot().commit("put a 4 z ~");
    bank.mirror().await;
}

#[tokio::test]
async fn a_table_with_no_key_can_only_grow() {
    let mut bank = Bank::new(2, &["events - v:string"]).await;
    bank.source.unseen("put events x").snapshot().commit("put events x; put events x").resend(3);
    bank.mirror().await;
    bank.source.commit("truncate events; put events y").commit("put events y");
    bank.mirror().await;
    bank.source.define("events v:string");
    bank.source.lacks_keys = true;
    bank.source.commit("delete events y");
    bank.try_mirror().await.exited(1, &["no key", "message.key.columns"]);
}

#[tokio::test]
async fn the_live_view_has_the_changes_that_are_not_applied() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source
        .commit("put a 1 x x; put a 2 x x; put a 3 x x; put b 1 p x x; put b 1 q x x")
        .commit("put a 4 x x; delete a 4");
    bank.mirror().await;
    let pins = ["a", "b"].map(|name| bank.lake.table(name).0.current_snapshot_id());
    bank.source
        .commit("put a 1 y x; delete a 2; put a 4 y x; put a 4 z x")
        .commit("put b 2 p x x; truncate b; put b 1 q y x");
    bank.mirror().await;
    let engine = rusqlite::Connection::open_in_memory().unwrap();
    engine.execute_batch("ATTACH ':memory:' AS bank").unwrap();
    for (name, pin) in ["a", "b"].into_iter().zip(pins) {
        for (table, pin, own) in
            [(name.into(), pin, "cdc_sequence"), (format!("{name}_changes"), None, "cdc_sequence cdc_op")]
        {
            let columns = format!("{own} {}", bank.columns(name));
            let declared = columns.replace(' ', ", ").replacen(',', " INTEGER,", 1);
            engine.execute_batch(&format!("CREATE TABLE bank.{table} ({declared})")).unwrap();
            for row in bank.lake.table(&table).cells(pin, &columns).await {
                engine.execute_batch(&format!("INSERT INTO bank.{table} VALUES ('{}')", row.join("', '"))).unwrap();
            }
        }
        let view = bank.node.run(&["view", &format!("bank.{name}"), "--dialect", "duckdb"]).await.succeeded();
        let query = format!(
            "SELECT {} AS row FROM ({}) ORDER BY row",
            bank.columns(name).replace(' ', " || '|' || "),
            view.text()
        );
        let rows: Result<Vec<String>, _> =
            engine.prepare(&query).unwrap().query_map((), |row| row.get(0)).unwrap().collect();
        assert_eq!(rows.unwrap(), bank.source.dump()[name]);
    }
    bank.node.run(&["view", "bank.a_changes"]).await.exited(1, &["not the current state"]);
}

#[tokio::test]
async fn an_end_that_is_late_in_another_partition_is_waited_for() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.transaction_partitions = 3;
    bank.source.commit("put a 1 x x").commit("put a 2 x x; put b 2 p x x").commit("put a 3 x x").commit("put a 4 x x");
    let mut partitions = 0..;
    let mut is_late =
        |topic: &str| topic.ends_with(".b") || topic.ends_with("transaction") && partitions.next() == Some(2);
    bank.source.archive_some(&bank.lake, |topic, waiting| if is_late(topic) { 0 } else { waiting }).await;
    bank.run().await.exited(0, &["waits for records of bank.transaction"]);
    assert_eq!(bank.rows("a", "id").await, ["1"]);
}

#[tokio::test]
async fn junk_among_the_ends_stops_it_unless_gaps_are_skipped() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.commit("put a 1 x x").send_raw("bank.transaction", "junk");
    bank.source.commit("put a 2 x x");
    bank.try_mirror().await.exited(1, &["bank.transaction", "--skip-gaps"]);
    bank.flags.push("--skip-gaps");
    bank.mirror().await;
}

#[tokio::test]
async fn by_table_the_halves_of_a_key_change_go_in_together() {
    for late in 0..2 {
        let mut bank = Bank::new(2, &TABLES[..1]).await;
        bank.flags.push("--per-table");
        bank.source.commit("put a 1 x L; put a 2 x L2");
        bank.mirror().await;
        let mut partitions = 0..;
        bank.source.commit("move a 1 4 y ~");
        bank.source
            .archive_some(&bank.lake, |_, waiting| if partitions.next() == Some(late) { 0 } else { waiting })
            .await;
        bank.run().await.succeeded();
        bank.mirror().await;
    }
}

#[tokio::test]
async fn an_unclean_election_stops_the_database_until_it_is_accepted_and_then_no_new_change_is_missed() {
    let mut bank = Bank::new(1, &TABLES).await;
    bank.source.unseen("put a 1 x L1; put b 1 p x L2").snapshot().commit("put a 2 x L3");
    bank.mirror().await;
    let replica = bank.source.replica("bank.public.a");
    bank.source.commit("put a 3 x L4; put a 4 x L5");
    bank.mirror().await;

    bank.source.elect_replica(replica);
    bank.source.commit("put a 5 x L6").commit("put a 1 y ~; put a 6 x L7");
    bank.try_mirror().await.exited(1, &["bank.public.a-0", "offsets 2 to 3", "--accept-divergence", "snapshot"]);
    bank.flags.push("--accept-divergence");
    bank.mirror().await;
    bank.flags.clear();
    bank.source.commit("delete a 2");
    bank.mirror().await;
    assert_eq!(bank.changes("a", "id").await, ["1", "2", "3", "4", "5", "1", "6", "2"]);
}
