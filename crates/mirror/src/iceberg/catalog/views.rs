//! Builds the REST API's requests to create and replace a view.

use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use serde_json::{Value, json};
use twox_hash::XxHash3_128;

use super::{TableName, View};

/// The view property that holds a digest of the definition that the mirror last wrote.
const DEFINITION: &str = "coldlog.definition";
/// The id by which an update refers to the schema or view version that the same request has just added.
const JUST_ADDED: i32 = -1;

fn definition(view: &View) -> String {
    format!("{:032x}", XxHash3_128::oneshot(json!([view.schema, view.queries]).to_string().as_bytes()))
}

fn version(name: &TableName, view: &View, schema_id: i32) -> Value {
    let query = |(dialect, sql): &(&str, String)| json!({ "type": "sql", "dialect": dialect, "sql": sql });
    json!({
        "version-id": 1,
        "timestamp-ms": runtime::now_ms(),
        "schema-id": schema_id,
        "summary": { "engine-name": "coldlog", "engine-version": env!("CARGO_PKG_VERSION") },
        "representations": view.queries.iter().map(query).collect::<Vec<_>>(),
        "default-namespace": name.namespace,
    })
}

/// Returns the body of a request that creates the view.
pub fn creation(name: &TableName, view: &View) -> Value {
    json!({
        "name": name.table,
        "schema": view.schema,
        "view-version": version(name, view, view.schema.schema_id()),
        "properties": { DEFINITION: definition(view) },
    })
}

/// Returns the body of a request that replaces the view, or `None` if the view is up to date.
pub fn replacement(name: &TableName, view: &View, metadata: &Value) -> Result<Option<Value>> {
    match metadata["properties"][DEFINITION].as_str() {
        None => bail!(Refused, "a view of this name exists that the mirror did not create; rename or drop it"),
        Some(known) if known == definition(view) => Ok(None),
        Some(_) => Ok(Some(json!({
            "requirements": [{ "type": "assert-view-uuid", "uuid": metadata["view-uuid"] }],
            "updates": [
                { "action": "add-schema", "schema": view.schema },
                { "action": "add-view-version", "view-version": version(name, view, JUST_ADDED) },
                { "action": "set-current-view-version", "view-version-id": JUST_ADDED },
                { "action": "set-properties", "updates": { DEFINITION: definition(view) } },
            ],
        }))),
    }
}
