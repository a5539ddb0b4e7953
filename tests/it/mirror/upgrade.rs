//! Tests upgrading tables that the last release wrote. `scripts/with-released` provides its binary.

use super::fixture::MirrorFixture;
use crate::support::{archive::required_env, kafka::log::Log, node::Outcome};

const RULES: &str = "[[tables]]\ntopics = 'orders'\nformat = 'json'";

async fn mirror_with_the_release(fixture: &MirrorFixture) -> Outcome {
    let node = fixture.node(RULES);
    Outcome::of(node.command_of(&required_env("COLDLOG_RELEASED_BIN"), &["mirror", "--once"])).await
}

#[tokio::test]
#[ignore = "needs the last release"]
async fn slow_a_table_from_the_last_release_keeps_working_and_its_bad_records_can_be_retried() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for record in [r#"{"price": 10}"#, r#"{"price": 10.5}"#, "[1]"] {
        fixture.add_values(&mut log, [record]).await;
        mirror_with_the_release(&fixture).await.succeeded();
    }
    fixture.table("orders_errors").assert_offsets(1..3).await;

    // The two releases take turns.
    fixture.add_values(&mut log, [r#"{"price": 11}"#]).await;
    assert_eq!(fixture.mirror(RULES, &[]).await["rows"], 1);
    fixture.add_values(&mut log, [r#"{"price": 12}"#]).await;
    mirror_with_the_release(&fixture).await.succeeded();
    fixture.table("orders").assert_offsets([0, 3, 4]).await;

    let rows = ["10.0|null", "10.5|null", r#"null|{"":[1]}"#, "11.0|null", "12.0|null"];
    for command in ["retry", "rebuild"] {
        fixture.node(RULES).run(&[command]).await.succeeded();
        assert_eq!(fixture.table("orders").rows("price kafka_rescued").await, rows);
        fixture.table("orders_errors").assert_offsets([]).await;
    }

    // The old release does not know about replaced columns, so it must refuse to write to the table from now on.
    fixture.add_values(&mut log, [r#"{"price": 13}"#]).await;
    mirror_with_the_release(&fixture).await.exited(1, &["a later coldlog"]);
    fixture.mirror(RULES, &[]).await;
    fixture.table("orders").assert_offsets(0..6).await;
}
