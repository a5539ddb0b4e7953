//! Tables that the last release wrote. `scripts/with-released` provides its binary.

use super::lake::Lake;
use crate::support::{archive::required, kafka::log::Log, node::Outcome};

const RULES: &str = "[[tables]]\ntopics = 'orders'\nformat = 'json'";

async fn mirror_with_the_release(lake: &Lake) -> Outcome {
    let node = lake.node(RULES);
    Outcome::of(node.command_of(&required("COLDLOG_RELEASED_BIN"), &["mirror", "--once"])).await
}

#[tokio::test]
#[ignore = "needs the last release"]
async fn slow_a_table_of_the_last_release_goes_on_and_gets_its_bad_records_back() {
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for record in [r#"{"price": 10}"#, r#"{"price": 10.5}"#, "[1]"] {
        lake.add_values(&mut log, [record]).await;
        mirror_with_the_release(&lake).await.succeeded();
    }
    lake.table("orders_errors").assert_offsets(1..3).await;

    // The two releases take turns.
    lake.add_values(&mut log, [r#"{"price": 11}"#]).await;
    assert_eq!(lake.mirror(RULES, &[]).await["rows"], 1);
    lake.add_values(&mut log, [r#"{"price": 12}"#]).await;
    mirror_with_the_release(&lake).await.succeeded();
    lake.table("orders").assert_offsets([0, 3, 4]).await;

    let rows = ["10.0|null", "10.5|null", r#"null|{"":[1]}"#, "11.0|null", "12.0|null"];
    for command in ["retry", "rebuild"] {
        lake.node(RULES).run(&[command]).await.succeeded();
        assert_eq!(lake.table("orders").rows("price kafka_rescued").await, rows);
        lake.table("orders_errors").assert_offsets([]).await;
    }

    // It could not know of the replaced column, so it has to keep out of the table from now on.
    lake.add_values(&mut log, [r#"{"price": 13}"#]).await;
    mirror_with_the_release(&lake).await.exited(1, &["a later coldlog"]);
    lake.mirror(RULES, &[]).await;
    lake.table("orders").assert_offsets(0..6).await;
}
