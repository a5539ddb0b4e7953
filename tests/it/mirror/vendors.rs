//! Makes the scripted catalog answer as Polaris, Lakekeeper, Nessie, Glue and S3 Tables do where they differ.

use bytes::Bytes;
use http::request::Parts;
use serde_json::{Value, json};

use super::{
    scripted::header,
    scripted_catalog::{Catalog, PREFIX},
    signature,
};

pub const AWS_REGION: &str = "eu-west-1";
pub const TABLE_BUCKET_ARN: &str = "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake";
const ESCAPED_ARN: &str = "arn%3Aaws%3As3tables%3Aeu-west-1%3A111122223333%3Abucket%2Flake";

fn refusal(status: u16, kind: &str, message: &str) -> (u16, Value) {
    (status, json!({ "error": { "code": status, "type": kind, "message": message } }))
}

fn is_create(request: &Parts) -> bool {
    request.method == "POST" && request.uri.path().ends_with("/tables")
}

fn parse(body: &Bytes) -> Value {
    serde_json::from_slice(body).unwrap_or_default()
}

/// It has several realms, and its store has no STS.
pub fn polaris() -> Catalog {
    let catalog = Catalog { token_seconds: Some(3600), ..Catalog::default() };
    catalog.answering(|catalog, request, body| {
        if header(request, "polaris-realm") != Some("lake") {
            return refusal(404, "MissingOrInvalidRealm", "Missing or invalid realm");
        }
        if header(request, "x-iceberg-access-delegation").is_some() {
            let message = "Credential vending was requested for table t, but no credentials are available";
            return refusal(400, "IllegalArgumentException", message);
        }
        catalog.usual_answer(request, body)
    })
}

/// Its store has no STS, so it offers remote signing.
pub fn lakekeeper() -> Catalog {
    Catalog::default().answering(|catalog, request, body| {
        if String::from_utf8_lossy(&body).contains("write.data.path") {
            catalog.calls.push("refused a property".into());
            return refusal(409, "FailedToSetProperties", "Properties contain unsupported property: 'write.data.path'");
        }
        let (status, mut reply) = catalog.usual_answer(request, body);
        if reply.get("metadata").is_some() {
            reply["config"] = json!({ "s3.remote-signing-enabled": "true", "s3.signer": "S3V4RestSigner" });
        }
        (status, reply)
    })
}

/// It shows only the current snapshot, with no parent, and no earlier metadata files.
pub fn nessie() -> Catalog {
    Catalog::default().answering(answer_as_nessie)
}

pub fn answer_as_nessie(catalog: &mut Catalog, request: &Parts, body: Bytes) -> (u16, Value) {
    let (status, mut reply) = catalog.usual_answer(request, body);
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

/// It chooses no location, and answers 200 to a call that it does not have.
pub fn glue(secret: &str, namespace_location: Option<String>) -> Catalog {
    let secret = secret.to_owned();
    Catalog::default().answering(move |catalog, request, body| {
        if let Some(refusal) = signature::refusal(request, &body, "glue", &secret) {
            return refusal;
        }
        if is_create(request) && parse(&body)["location"].is_null() {
            let message = "Location information cannot be null while creating an iceberg table";
            return refusal(400, "InvalidInputException", message);
        }
        if request.uri.path().rsplit('/').nth(1) == Some("namespaces") {
            return (200, json!({ "properties": { "location": namespace_location } }));
        }
        answer_under("catalogs/111122223333", catalog, request, body)
    })
}

pub fn unknown_operation() -> (u16, Value) {
    (200, json!({ "Output": { "__type": "com.amazon.coral.service#UnknownOperationException" }, "Version": "1.0" }))
}

pub fn s3_tables(secret: &str) -> Catalog {
    let secret = secret.to_owned();
    Catalog::default().answering(move |catalog, request, body| {
        if let Some(refusal) = signature::refusal(request, &body, "s3tables", &secret) {
            return refusal;
        }
        if request.uri.path() == "/v1/config" && request.uri.query() != Some(&format!("warehouse={ESCAPED_ARN}")) {
            return refusal(404, "no_such_bucket", "The specified bucket does not exist.");
        }
        if is_create(request) && parse(&body)["stage-create"] != false {
            return refusal(400, "bad_request", "stage-create is a required field and cannot be null");
        }
        answer_under(ESCAPED_ARN, catalog, request, body)
    })
}

/// With another prefix, which must come back exactly as it was given.
fn answer_under(prefix: &str, catalog: &mut Catalog, request: &Parts, body: Bytes) -> (u16, Value) {
    if request.uri.path() == "/v1/config" {
        return (200, json!({ "defaults": { "prefix": prefix }, "overrides": {} }));
    }
    let uri = request.uri.to_string();
    let Some(rest) = uri.strip_prefix(&format!("/v1/{prefix}/")).filter(|rest| *rest != "transactions/commit") else {
        return unknown_operation();
    };
    let mut request = request.clone();
    let own_prefix: String = url::form_urlencoded::byte_serialize(PREFIX.as_bytes()).collect();
    request.uri = format!("/v1/{own_prefix}/{rest}").parse().unwrap();
    catalog.usual_answer(&request, body)
}
