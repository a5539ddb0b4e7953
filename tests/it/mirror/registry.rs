//! Tests registry failures, and the features that Apicurio lacks, with a mock registry: GUIDs, contexts and Protobuf
//! editions as text.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::request::Parts;
use serde_json::{Value, json};

use super::{
    apicurio::{add_serialized, with_schema_id},
    avro::order_schema,
    fixture::MirrorFixture,
    mock_server::{Handler, MockServer, header},
};
use crate::support::{
    archive::Archive,
    expect::assert_mentions,
    kafka::{batch::Format, log::Log},
};

#[derive(Default)]
pub struct MockRegistry {
    /// The response for each path. A key may include a query string.
    by_path: HashMap<&'static str, Value>,
    outage: Option<u16>,
    login: Option<String>,
}

impl Handler for MockRegistry {
    fn respond(&mut self, request: &Parts, _: Bytes) -> (u16, Value) {
        self.login = header(request, "authorization").map(Into::into);
        let found = self.by_path.get(&*request.uri.to_string()).or(self.by_path.get(request.uri.path()));
        match (self.outage, found) {
            (Some(status), _) => (status, json!({ "error_code": status })),
            (_, Some(schema)) => (200, schema.clone()),
            (_, None) => (404, json!({ "error_code": 40403, "message": "Schema not found" })),
        }
    }
}

pub async fn registry<const N: usize>(schemas: [(&'static str, Value); N]) -> MockServer<MockRegistry> {
    MockServer::start(MockRegistry { by_path: schemas.into(), ..MockRegistry::default() }).await
}

#[tokio::test]
async fn a_schema_that_is_missing_or_does_not_compile_halts_its_partition() {
    let valid = json!({ "schema": order_schema(&[("id", json!("int"))]) });
    let protobuf = |schema: &str| json!({ "schemaType": "PROTOBUF", "schema": schema });
    let reference = json!([{ "name": "a", "subject": "gone", "version": 1 }]);
    let faults = [
        (None, "does not have it"),
        (Some(json!({ "schema": order_schema(&[("id", json!("Money"))]) })), "Money is not defined"),
        (Some(json!({ "schema": "\"int\"", "references": reference })), "its reference a"),
        (Some(protobuf("syntax = 'proto3'; import 'lost.proto';")), "lost.proto"),
        (Some(protobuf("edition = '2099';")), "2099"),
        (Some(protobuf("AAAA")), "not a file descriptor"),
        (Some(protobuf(&BASE64_STANDARD.encode(b"\x62\x06proto4"))), "proto4"),
        (Some(protobuf(&format!("option (a) = {{ {}", "a: <".repeat(100_000)))), "nested over"),
        (Some(protobuf(&"message A {".repeat(100_000))), "nested over"),
    ];
    let registry = registry([("/schemas/ids/1", valid.clone())]).await;
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [with_schema_id(1, &[2]), with_schema_id(2, &[4]), with_schema_id(1, &[6])]).await;
    let args = ["orders", "--format", "avro", "--registry", &registry.url];
    for (schema, cause) in faults {
        registry.handler().by_path.extend(schema.map(|schema| ("/schemas/ids/2", schema)));
        fixture
            .try_mirror("", &args)
            .await
            .exited(1, &["stopped at offset 1", "schema 2", cause, "--skip-bad-schemas"]);
        fixture.table("orders").assert_offsets([0]).await;
    }
    registry.handler().by_path.insert("/schemas/ids/2", valid);
    assert_eq!(fixture.mirror("", &args).await["bad_records"], 0);
    assert_eq!(fixture.table("orders").rows("id").await, ["1", "2", "3"]);
}

#[tokio::test]
async fn cat_prints_avro_and_protobuf_as_json_and_reports_what_it_cannot_decode() {
    let avro = json!({ "schema": order_schema(&[("id", json!("int")), ("item", json!(["null", "string"]))]) });
    let protobuf = json!({ "schemaType": "PROTOBUF", "schema": "syntax = 'proto3'; message Order { int32 id = 1; }" });
    let registry = registry([("/schemas/ids/1", avro), ("/schemas/ids/2", protobuf)]).await;
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let values =
        [with_schema_id(1, b"\x02\x02\x02a"), with_schema_id(2, &[0, 8, 7]), "text".into(), with_schema_id(9, &[])];
    let mut records = log.next_records(4);
    records.iter_mut().zip(values).for_each(|(record, value)| record.value = Some(value.into()));
    archive.seed([&log.push(Format::PLAIN, &records).roll()]).await;
    let cat = async |flags: &[&str]| {
        archive.node().run(&[&["cat", "orders", "--registry", &registry.url], flags].concat()).await
    };

    let printed = cat(&[]).await.exited(1, &["1 keys or values", "the value at offset 3", "schema 9"]).json_lines();
    let values: Value = printed.iter().map(|record| record["value"].clone()).collect();
    assert_eq!(values, json!([{ "id": 1, "item": "a" }, { "id": 7 }, "text", "\0\0\0\0\t"]));
    assert_eq!(printed[0]["key"], "key 0");
    assert_eq!(cat(&["--from", "1", "--to", "3", "--format", "value"]).await.succeeded().text(), "{\"id\":7}\ntext\n");
    registry.handler().outage = Some(401);
    assert_eq!(cat(&[]).await.exited(1, &["401"]).text(), "");
}

#[tokio::test]
#[ignore = "needs Confluent's serializers: run make test"]
async fn a_header_can_name_a_schema_by_its_guid() {
    let text = "syntax = 'proto3'; message Ping { int32 pings = 1; } message Order { int32 id = 1; }";
    let schema =
        json!({ "id": 1, "guid": "01010101-0101-0101-0101-010101010101", "schemaType": "PROTOBUF", "schema": text });
    let registry = registry([
        ("/subjects/orders-value/versions", schema.clone()),
        ("/schemas/guids/01010101-0101-0101-0101-010101010101", schema),
    ])
    .await;
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let item =
        json!({ "files": { "a.proto": text }, "message": "Order", "records": [{ "id": 7 }], "id_in_header": "guid" });
    add_serialized(&fixture, &mut log, &registry.url, json!([item])).await;
    let mut junk = log.next_records(1);
    junk[0].headers = vec![("__value_schema_id", Some(vec![9].into()))];
    fixture.sidecar.roll(log.push(Format::PLAIN, &junk), 1..2).await.unwrap();
    fixture.mirror("", &["orders", "--format", "protobuf", "--registry", &registry.url]).await;
    assert_eq!(fixture.table("orders").rows("id").await, ["7"]);
    assert_mentions(&fixture.table("orders_errors").rows("error_cause").await[0], &["__value_schema_id"]);
}

#[tokio::test]
async fn the_same_id_resolves_to_a_different_schema_in_each_context() {
    let references = json!([{ "name": "shop.Count", "subject": "count", "version": 1 }]);
    let in_context = order_schema(&[("eu", json!("Count"))]);
    let registry = registry([
        ("/schemas/ids/1?subject=us-value", json!({ "schema": order_schema(&[("us", json!("int"))]) })),
        (
            "/schemas/ids/1?subject=eu-value",
            json!({ "subject": ":.eu:eu-value", "schema": in_context, "references": references }),
        ),
        (
            "/subjects/%3A.eu%3Acount/versions/1",
            json!({ "schema": r#"{"type": "fixed", "name": "shop.Count", "size": 1}"# }),
        ),
    ])
    .await;
    let fixture = MirrorFixture::new().await;
    for topic in ["eu", "us"] {
        fixture.add_values(&mut Log::new(topic), [with_schema_id(1, &[2])]).await;
    }
    fixture.mirror("[[tables]]\nname = 'orders'\ntopics = '*'\nformat = 'avro'", &["--registry", &registry.url]).await;
    assert_eq!(fixture.table("orders").rows("eu us").await, ["02|null", "null|1"]);
}

#[tokio::test]
async fn a_record_is_not_skipped_while_the_registry_is_down_or_misconfigured() {
    let reference = json!([{ "name": "shop.Money", "subject": "money/eu", "version": 3 }]);
    let registry = registry([
        ("/schemas/ids/1", json!({ "schema": order_schema(&[("total", json!("Money"))]), "references": reference })),
        (
            "/subjects/money%2Feu/versions/3",
            json!({ "schema": r#"{"type": "fixed", "name": "shop.Money", "size": 2}"# }),
        ),
    ])
    .await;
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, [with_schema_id(1, &[0xab, 0xcd])]).await;
    let node =
        fixture.node("").set("registry", "url", registry.url.as_str()).set("registry", "credentials_file", "login");
    std::fs::write(node.root().join("login"), "a:b\n").unwrap();
    let args = ["mirror", "orders", "--format", "avro", "--once"];
    for status in [503, 404, 401] {
        registry.handler().outage = Some(status);
        node.run(&args).await.exited(1, &["schema 1", &format!("HTTP {status}")]);
    }
    registry.handler().outage = None;
    node.run(&args).await.succeeded();
    assert_eq!(
        (fixture.table("orders").rows("total").await, fixture.table("orders_errors").total("records")),
        (vec!["abcd".into()], 0)
    );
    assert_eq!(registry.handler().login.as_deref(), Some("Basic YTpi"));
}
