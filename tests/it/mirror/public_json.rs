//! Tests that public JSON data sets are mirrored with the default settings, with no bad record and no lost value.

use std::path::Path;

use serde_json::Value;

use super::{
    fixture::MirrorFixture,
    reconstruct::{Json, reconstruct_records},
};
use crate::support::{archive::required_env, kafka::log::Log};

/// Reads a file of the npm package that this variable names.
fn read(variable: &str, file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(Path::new(&required_env(variable)).join(file)).unwrap()).unwrap()
}

/// Asserts that every record becomes a row from which it can be reconstructed. The first run sees only the first
/// record, so the second run has to change the schema.
async fn assert_all_are_rows<'a>(records: impl IntoIterator<Item = &'a Value>, count: usize) {
    let records: Vec<String> = records.into_iter().map(Value::to_string).collect();
    assert_eq!(records.len(), count);
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for run in [&records[..1], &records[1..]] {
        fixture.add_values(&mut log, run.to_vec()).await;
        assert_eq!(fixture.mirror("", &["orders", "--format", "json"]).await["bad_records"], 0);
    }
    assert_eq!(fixture.table_if_any("orders_errors").map_or(0, |errors| errors.total("records")), 0);
    let reconstructed = reconstruct_records(&fixture.table("orders")).await;
    assert_eq!(reconstructed.len(), count);
    for (offset, (reconstructed, record)) in reconstructed.iter().zip(&records).enumerate() {
        assert_eq!(*reconstructed, Json::parse(record), "offset {offset}");
    }
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn githubs_webhook_examples_fit_in_one_table() {
    let events = read("COLDLOG_TEST_WEBHOOKS", "api.github.com/index.json");
    let examples = events.as_array().unwrap().iter().flat_map(|event| event["examples"].as_array().unwrap());
    assert_all_are_rows(examples, 329).await;
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn every_earthquake_becomes_a_row_although_the_first_has_whole_numbers() {
    let collection = read("COLDLOG_TEST_VEGA_DATASETS", "data/earthquakes.json");
    assert_all_are_rows(collection["features"].as_array().unwrap(), 1707).await;
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn every_car_becomes_a_row_although_the_first_has_whole_numbers() {
    assert_all_are_rows(read("COLDLOG_TEST_VEGA_DATASETS", "data/cars.json").as_array().unwrap(), 406).await;
}
