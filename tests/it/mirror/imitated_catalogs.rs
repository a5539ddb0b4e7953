//! Configures the mock catalog to imitate the distinctive behaviour of Polaris, Lakekeeper, Nessie, Glue and S3 Tables.

use bytes::Bytes;
use http::request::Parts;
use serde_json::{Value, json};

use super::{
    mock_catalog::{MockCatalog, PREFIX},
    mock_server::header,
    sigv4,
};

pub const AWS_REGION: &str = "eu-west-1";
pub const TABLE_BUCKET_ARN: &str = "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake";
const ESCAPED_ARN: &str = "arn%3Aaws%3As3tables%3Aeu-west-1%3A111122223333%3Abucket%2Flake";

fn error_response(status: u16, kind: &str, message: &str) -> (u16, Value) {
    (status, json!({ "error": { "code": status, "type": kind, "message": message } }))
}

fn is_create(request: &Parts) -> bool {
    request.method == "POST" && request.uri.path().ends_with("/tables")
}

fn parse(body: &Bytes) -> Value {
    serde_json::from_slice(body).unwrap_or_default()
}

/// Imitates a Polaris server that has several realms, and whose store has no STS.
pub fn polaris() -> MockCatalog {
    let catalog = MockCatalog { token_seconds: Some(3600), ..MockCatalog::default() };
    catalog.with_handler(|catalog, request, body| {
        if header(request, "polaris-realm") != Some("lake") {
            return error_response(404, "MissingOrInvalidRealm", "Missing or invalid realm");
        }
        if header(request, "x-iceberg-access-delegation").is_some() {
            let message = "Credential vending was requested for table t, but no credentials are available";
            return error_response(400, "IllegalArgumentException", message);
        }
        catalog.default_response(request, body)
    })
}

/// Imitates a Lakekeeper server whose store has no STS, so it offers remote signing.
pub fn lakekeeper() -> MockCatalog {
    MockCatalog::default().with_handler(|catalog, request, body| {
        if String::from_utf8_lossy(&body).contains("write.data.path") {
            catalog.calls.push("refused a property".into());
            return error_response(
                409,
                "FailedToSetProperties",
                "Properties contain unsupported property: 'write.data.path'",
            );
        }
        let (status, mut reply) = catalog.default_response(request, body);
        if reply.get("metadata").is_some() {
            reply["config"] = json!({ "s3.remote-signing-enabled": "true", "s3.signer": "S3V4RestSigner" });
        }
        (status, reply)
    })
}

/// Imitates Nessie, which returns only the current snapshot, without its parent or earlier metadata files.
pub fn nessie() -> MockCatalog {
    MockCatalog::default().with_handler(respond_as_nessie)
}

pub fn respond_as_nessie(catalog: &mut MockCatalog, request: &Parts, body: Bytes) -> (u16, Value) {
    let (status, mut reply) = catalog.default_response(request, body);
    if let Some(overrides) = reply.get_mut("overrides") {
        overrides["nessie.is-nessie-catalog"] = "true".into();
    }
    if let Some(table) = reply.get_mut("metadata") {
        let mut snapshots = table["snapshots"].as_array().into_iter().flatten();
        let mut current = snapshots.find(|snapshot| snapshot["snapshot-id"] == table["current-snapshot-id"]).cloned();
        if let Some(Value::Object(snapshot)) = &mut current {
            snapshot.remove("parent-snapshot-id");
        }
        table["snapshots"] = current.into_iter().collect();
        table["snapshot-log"] = json!([]);
        table["metadata-log"] = json!([]);
        table["properties"]["nessie.commit.id"] = "2e1cfa82".into();
    }
    (status, reply)
}

/// Imitates Glue, which does not choose table locations, and responds to an unsupported call with 200.
pub fn glue(secret: &str, namespace_location: Option<String>) -> MockCatalog {
    let secret = secret.to_owned();
    MockCatalog::default().with_handler(move |catalog, request, body| {
        if let Some(response) = sigv4::check_signature(request, &body, "glue", &secret) {
            return response;
        }
        if is_create(request) && parse(&body)["location"].is_null() {
            let message = "Location information cannot be null while creating an iceberg table";
            return error_response(400, "InvalidInputException", message);
        }
        if request.uri.path().rsplit('/').nth(1) == Some("namespaces") {
            return (200, json!({ "properties": { "location": namespace_location } }));
        }
        respond_under_prefix("catalogs/111122223333", catalog, request, body)
    })
}

pub fn unknown_operation() -> (u16, Value) {
    (200, json!({ "Output": { "__type": "com.amazon.coral.service#UnknownOperationException" }, "Version": "1.0" }))
}

/// Imitates S3 Tables, which requires the bucket's ARN as the warehouse, and `stage-create` in each create request.
pub fn s3_tables(secret: &str) -> MockCatalog {
    let secret = secret.to_owned();
    MockCatalog::default().with_handler(move |catalog, request, body| {
        if let Some(response) = sigv4::check_signature(request, &body, "s3tables", &secret) {
            return response;
        }
        if request.uri.path() == "/v1/config" && request.uri.query() != Some(&format!("warehouse={ESCAPED_ARN}")) {
            return error_response(404, "no_such_bucket", "The specified bucket does not exist.");
        }
        if is_create(request) && parse(&body)["stage-create"] != false {
            return error_response(400, "bad_request", "stage-create is a required field and cannot be null");
        }
        respond_under_prefix(ESCAPED_ARN, catalog, request, body)
    })
}

/// Serves the catalog under another URL prefix, which the client must send back unchanged.
fn respond_under_prefix(prefix: &str, catalog: &mut MockCatalog, request: &Parts, body: Bytes) -> (u16, Value) {
    if request.uri.path() == "/v1/config" {
        return (200, json!({ "defaults": { "prefix": prefix }, "overrides": {} }));
    }
    let uri = request.uri.to_string();
    let Some(suffix) = uri.strip_prefix(&format!("/v1/{prefix}/")).filter(|suffix| *suffix != "transactions/commit")
    else {
        return unknown_operation();
    };
    let mut request = request.clone();
    let mock_prefix: String = url::form_urlencoded::byte_serialize(PREFIX.as_bytes()).collect();
    request.uri = format!("/v1/{mock_prefix}/{suffix}").parse().unwrap();
    catalog.default_response(&request, body)
}
