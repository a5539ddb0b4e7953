//! Helpers that register schemas in a real Apicurio registry, and produce records with Confluent's Python serializers.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokio::{process::Command, sync::Mutex};

use super::fixture::MirrorFixture;
use crate::support::{
    archive::required_env,
    kafka::{
        batch::{Format, Record},
        log::Log,
    },
};

/// The tests share one registry, which can fail when two of them create the same subject at once.
static REGISTERING: Mutex<()> = Mutex::const_new(());

pub fn url() -> String {
    required_env("COLDLOG_TEST_REGISTRY_URL")
}

/// Registers a schema and returns its id. `document` is the body of the API request.
pub async fn register(subject: &str, document: Value) -> u32 {
    let _guard = REGISTERING.lock().await;
    let request = reqwest::Client::new().post(format!("{}/subjects/{subject}/versions", url()));
    let request = request.header("content-type", "application/json").body(document.to_string());
    let reply = request.send().await.unwrap().text().await.unwrap();
    let id = serde_json::from_str::<Value>(&reply).ok().and_then(|reply| reply["id"].as_u64());
    id.unwrap_or_else(|| panic!("the registry refuses {document}: {reply}")) as u32
}

pub async fn register_avro(schema: &str) -> u32 {
    register("orders-value", json!({ "schema": schema })).await
}

/// Registers a schema as text, which is what Confluent's serializer for Java does.
pub async fn register_protobuf(schema: &str) -> u32 {
    register("texts-value", json!({ "schemaType": "PROTOBUF", "schema": schema })).await
}

/// Prefixes a value with the magic byte and schema id of Confluent's wire format.
pub fn with_schema_id(id: u32, body: &[u8]) -> Vec<u8> {
    [&[0], &id.to_be_bytes()[..], body].concat()
}

/// Archives the records that the serializers produce for the topic `orders`. See tests/python/serialize.py for the
/// format of `request`.
pub async fn add_serialized(fixture: &MirrorFixture, log: &mut Log, registry_url: &str, request: Value) {
    #[derive(serde::Deserialize)]
    struct Serialized {
        value: String,
        headers: HashMap<String, String>,
    }
    let mut command = Command::new(required_env("COLDLOG_TEST_SERIALIZERS"));
    command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/serialize.py"), registry_url, "orders"]);
    let output = {
        let _guard = REGISTERING.lock().await;
        command.arg(request.to_string()).output().await.unwrap()
    };
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines: Vec<&str> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    let record = |(line, record): (&&str, Record)| {
        let Serialized { value, headers } = serde_json::from_str(line).unwrap();
        let bytes = |text: String| Some(hex::decode(text).unwrap().into());
        let headers = headers.into_iter().map(|(name, header)| (&*name.leak(), bytes(header))).collect();
        Record { value: bytes(value), headers, ..record }
    };
    let records: Vec<Record> = lines.iter().zip(log.next_records(lines.len() as i64)).map(record).collect();
    let start = log.end;
    log.push(Format::PLAIN, &records);
    fixture.sidecar.roll(log, start..log.end).await.unwrap();
}
