//! Tests that a field named in `drop` is written neither to the table nor to its dead-letter table.

use super::fixture::MirrorFixture;
use crate::support::{expect::assert_mentions, kafka::log::Log};

const CARD: &str = "4111111111111111";

fn rules(more: &str) -> String {
    format!("[[tables]]\ntopics = 'orders'\n{more}")
}

#[tokio::test]
async fn a_dropped_field_appears_in_no_column_rescued_value_or_dead_letter_row() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let records = [
        r#"{"card": "CARD", "e": "trade", "E": "CARD"}"#,
        r#"{"Card": "CARD"}"#,
        r#"{"card": "CARD", "card": "CARD"}"#,
        r#"[{"card": "CARD", "n": 1}]"#,
        r#"{"card": "CARD""#,
        r#"{"card": ["CARD"]}"#,
        r#""{\"card\": CARD}""#,
        r#"{"payload": {"card": "CARD"}, "schema": null}"#,
        r#"{"schema": {"type": "struct"}, "payload": {"card": "CARD"}}"#,
    ];
    fixture.add_values(&mut log, records.map(|record| record.replace("CARD", CARD))).await;
    let rules = rules("format = 'json'\ndrop = ['card', 'E']\nfilter = \"card != '' or card is null\"");
    let outcome = fixture.try_mirror(&rules, &[]).await.exited(1, &["kafka.orders_errors", "not JSON"]);
    assert!(!outcome.stderr.contains(CARD));

    let table = fixture.table("orders");
    let errors = fixture.table("orders_errors");
    assert_eq!(table.columns(), "e:string");
    assert_eq!(
        table.rows("e kafka_rescued").await,
        ["trade|null", "null|null", "null|null", r#"null|{"":[{"n":1}]}"#, r#"null|{"/payload":{}}"#, "null|null"]
    );
    assert_eq!(
        errors.rows("kafka_offset kafka_key kafka_value kafka_headers").await,
        ["4|null|null|[]", "5|null|null|[]", "6|null|null|[]"]
    );
    assert!(!errors.rows("error_cause").await.concat().contains(CARD));
}

#[tokio::test]
async fn a_drop_that_cannot_apply_is_refused_and_the_suggested_fix_works() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [format!(r#"{{"id": 1, "user": {{"card": "{CARD}"}}}}"#)]).await;
    let renames = "format = 'json'\nrename = { user = 'buyer', 'user.card' = 'pan' }";
    fixture.try_mirror(&rules("drop = 'user.card'"), &[]).await.exited(2, &["user.card", "format raw"]);
    for wrong_path in ["user.card", "buyer.card", "user.pan"] {
        fixture
            .try_mirror(&rules(&format!("{renames}\ndrop = '{wrong_path}'")), &[])
            .await
            .exited(2, &["drop buyer.pan"]);
    }
    assert!(fixture.table_if_any("orders").is_none());
    fixture.mirror(&rules(&format!("{renames}\ndrop = 'buyer.pan'")), &[]).await;
    assert_eq!(fixture.table("orders").rows("id kafka_rescued").await, [r#"1|{"/buyer":{}}"#]);
}

#[tokio::test]
async fn a_drop_that_has_matched_nothing_is_reported() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [r#"{"card": 1, "pin": 2}"#]).await;
    let outcome = fixture.try_mirror(&rules("format = 'json'\ndrop = ['crad', 'pin']"), &[]).await.succeeded();
    assert_mentions(&outcome.stderr, &["drop has not matched crad"]);
    assert_eq!(outcome.json()["tables"][0]["unmatched_drops"], serde_json::json!(["crad"]));
}

#[tokio::test]
async fn a_drop_applies_inside_a_payload_only_in_a_kafka_connect_envelope() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let records =
        [r#"{"id": 1, "schema": "v1", "payload": {"id": 2}}"#, r#"{"schema": null, "payload": "{\"id\": 3}"}"#];
    fixture.add_values(&mut log, records).await;
    fixture.mirror(&rules("format = 'json'\ndrop = 'id'"), &[]).await;
    assert_eq!(fixture.table("orders").rows("payload").await, ["{id: 2}"]);
    fixture.table("orders_errors").assert_offsets([1]).await;
}
