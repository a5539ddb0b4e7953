//! Public JSON feeds, with default settings: no record is bad, and each can be rebuilt from its row.

use std::path::Path;

use serde_json::Value;

use super::{
    lake::Lake,
    rebuilt::{Json, rebuild},
};
use crate::support::{archive::required, kafka::log::Log};

/// Reads a file of the npm package that this variable names.
fn read(variable: &str, file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(Path::new(&required(variable)).join(file)).unwrap()).unwrap()
}

/// The first run sees only the first record.
async fn assert_all_are_rows<'a>(records: impl IntoIterator<Item = &'a Value>, count: usize) {
    let records: Vec<String> = records.into_iter().map(Value::to_string).collect();
    assert_eq!(records.len(), count);
    let lake = Lake::new().await;
    let mut log = Log::new("orders");
    for run in [&records[..1], &records[1..]] {
        lake.add_values(&mut log, run.to_vec()).await;
        assert_eq!(lake.mirror("", &["orders", "--format", "json"]).await["bad_records"], 0);
    }
    assert_eq!(lake.table_if_any("orders_errors").map_or(0, |errors| errors.total("records")), 0);
    let rebuilt = rebuild(&lake.table("orders")).await;
    assert_eq!(rebuilt.len(), count);
    for (offset, (rebuilt, record)) in rebuilt.iter().zip(&records).enumerate() {
        assert_eq!(*rebuilt, Json::parse(record), "offset {offset}");
    }
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn github_s_webhook_examples_are_one_table() {
    let events = read("COLDLOG_TEST_WEBHOOKS", "api.github.com/index.json");
    let examples = events.as_array().unwrap().iter().flat_map(|event| event["examples"].as_array().unwrap());
    assert_all_are_rows(examples, 329).await;
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn earthquakes_are_rows_though_the_first_has_whole_numbers() {
    let collection = read("COLDLOG_TEST_VEGA_DATASETS", "data/earthquakes.json");
    assert_all_are_rows(collection["features"].as_array().unwrap(), 1707).await;
}

#[tokio::test]
#[ignore = "needs packages from npm: run make test"]
async fn cars_are_rows_though_the_first_has_whole_numbers() {
    assert_all_are_rows(read("COLDLOG_TEST_VEGA_DATASETS", "data/cars.json").as_array().unwrap(), 406).await;
}
