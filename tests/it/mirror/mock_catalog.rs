//! An in-memory Iceberg REST catalog, for the faults and features that the real catalog in tests/kafka cannot produce.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use http::request::Parts;
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{FormatVersion, SortOrder, TableMetadata, TableMetadataBuilder, UnboundPartitionSpec},
};
use serde_json::{Value, from_value, json};

use super::mock_server::{Handler, header};

pub const PREFIX: &str = "호수";

type CustomHandler = Box<dyn FnMut(&mut MockCatalog, &Parts, Bytes) -> (u16, Value) + Send>;

/// A fault to inject into the next commit of a snapshot.
#[derive(Clone, Copy)]
pub enum Fault {
    None,
    /// Responds with this status without applying the commit.
    Refuse(u16),
    /// Applies the commit, and then responds with this status.
    ApplyAndRespond(u16),
    /// Responds with 504, and applies the commit just before the next one.
    ApplyLate,
}

#[derive(Default)]
pub struct MockCatalog {
    pub location: String,
    pub tables: HashMap<String, TableMetadata>,
    pub faults: VecDeque<Fault>,
    pub supports_idempotency_keys: bool,
    /// A log of each table load, and of each snapshot commit with its idempotency key.
    pub calls: Vec<String>,
    /// The lifetime of an OAuth token. If it is `None`, the catalog requires no token.
    pub token_seconds: Option<u32>,
    pub tokens_issued: usize,
    /// The only token that the catalog accepts, if it requires one.
    pub token: String,
    /// Produces the storage credentials that the catalog vends with a table.
    pub vended_properties: Option<Box<dyn FnMut() -> Value + Send>>,
    /// The table name and request body of a commit that `Fault::ApplyLate` has delayed.
    pub delayed_commit: Option<(String, Value)>,
    pub endpoints: Option<Vec<&'static str>>,
    /// The number of commits to each table. It appears in the name of the metadata file, which is never written.
    pub versions: HashMap<String, u32>,
    /// A handler that replaces `default_response`.
    pub custom_handler: Option<CustomHandler>,
}

fn error(status: u16) -> (u16, Value) {
    (status, json!({ "error": { "message": "the script says so", "code": status } }))
}

fn unescape(part: &str) -> String {
    url::form_urlencoded::parse(part.as_bytes()).map(|(text, _)| text).collect()
}

impl MockCatalog {
    pub fn with_handler(self, answer: impl FnMut(&mut Self, &Parts, Bytes) -> (u16, Value) + Send + 'static) -> Self {
        Self { custom_handler: Some(Box::new(answer)), ..self }
    }

    /// Commits a snapshot as another engine would. It has the same files as the current snapshot.
    pub fn add_foreign_snapshot(&mut self, name: &str) {
        let table = &self.tables[name];
        let current = table.current_snapshot().unwrap();
        let list = format!("{}-copy.avro", current.manifest_list());
        std::fs::copy(current.manifest_list().trim_start_matches("file://"), list.trim_start_matches("file://"))
            .unwrap();
        let snapshot = json!({
            "snapshot-id": 7, "parent-snapshot-id": current.snapshot_id(), "schema-id": table.current_schema_id(),
            "sequence-number": table.next_sequence_number(), "timestamp-ms": table.last_updated_ms(),
            "manifest-list": list, "summary": { "operation": "replace" },
        });
        let updates = json!([
            { "action": "add-snapshot", "snapshot": snapshot },
            { "action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": 7 },
        ]);
        self.apply(name, json!({ "requirements": [], "updates": updates }));
    }

    fn issue_token(&mut self, form: &[u8]) -> (u16, Value) {
        let form: HashMap<_, _> = url::form_urlencoded::parse(form).collect();
        match [&*form["client_id"], &*form["client_secret"], &*form["scope"]] {
            ["mirror", "hush&+", "PRINCIPAL_ROLE:ALL"] => {
                self.tokens_issued += 1;
                self.token = format!("token-{}", self.tokens_issued);
                (200, json!({ "access_token": self.token, "expires_in": self.token_seconds }))
            }
            ["mirror", "hush&+", _] => (400, json!({ "error": "invalid_scope" })),
            _ => (401, json!({ "error": "unauthorized_client" })),
        }
    }

    fn create(&mut self, mut body: Value) -> (u16, Value) {
        let name: String = from_value(body["name"].take()).unwrap();
        let mut properties: HashMap<_, _> = from_value(body["properties"].take()).unwrap();
        assert_eq!(properties.remove("format-version").as_deref(), Some("2"));
        let schema = from_value(body["schema"].take()).unwrap();
        let spec: UnboundPartitionSpec = from_value(body["partition-spec"].take()).unwrap();
        let location = body["location"].as_str().map_or(format!("{}/{name}", self.location), Into::into);
        if let Some(dir) = location.strip_prefix("file://") {
            std::fs::create_dir_all(dir).unwrap();
        }
        let table = TableMetadataBuilder::new(
            schema,
            spec,
            SortOrder::unsorted_order(),
            location,
            FormatVersion::V2,
            properties,
        );
        self.tables.insert(name.clone(), table.unwrap().build().unwrap().metadata);
        self.table_response(&name)
    }

    fn table_response(&self, name: &str) -> (u16, Value) {
        let table_response = |table: &TableMetadata| {
            let version = self.versions.get(name).unwrap_or(&0);
            let file = format!("{}/metadata/{version:05}.metadata.json", table.location());
            (200, json!({ "metadata": table, "metadata-location": file }))
        };
        self.tables.get(name).map_or(error(404), table_response)
    }

    fn apply(&mut self, name: &str, mut body: Value) -> (u16, Value) {
        let table = &self.tables[name];
        let requirements: Vec<TableRequirement> = from_value(body["requirements"].take()).unwrap();
        if requirements.iter().any(|requirement| requirement.check(Some(table)).is_err()) {
            return error(409);
        }
        let updates: Vec<TableUpdate> = from_value(body["updates"].take()).unwrap();
        let changed =
            updates.into_iter().try_fold(table.clone().into_builder(None), |table, update| update.apply(table));
        self.tables.insert(name.into(), changed.unwrap().build().unwrap().metadata);
        *self.versions.entry(name.into()).or_default() += 1;
        self.table_response(name)
    }

    fn commit_transaction(&mut self, mut body: Value) -> (u16, Value) {
        let before = (self.tables.clone(), self.versions.clone());
        let changes: Vec<Value> = from_value(body["table-changes"].take()).unwrap();
        let status = match self.faults.pop_front() {
            Some(Fault::Refuse(status)) => return error(status),
            Some(Fault::ApplyAndRespond(status)) => status,
            _ => 200,
        };
        for change in changes {
            if self.apply(change["identifier"]["name"].clone().as_str().unwrap(), change).0 != 200 {
                (self.tables, self.versions) = before;
                return error(409);
            }
        }
        (status, Value::Null)
    }

    fn commit(&mut self, name: &str, body: Value, key: Option<&str>) -> (u16, Value) {
        if body["updates"][0]["action"] != "add-snapshot" {
            return self.apply(name, body);
        }
        self.calls.push(format!("commit {}", key.unwrap_or("without a key")));
        if let Some((name, body)) = self.delayed_commit.take() {
            self.apply(&name, body);
        }
        match self.faults.pop_front().unwrap_or(Fault::None) {
            Fault::None => self.apply(name, body),
            Fault::Refuse(status) => error(status),
            Fault::ApplyAndRespond(status) => (status, self.apply(name, body).1["nothing"].take()),
            Fault::ApplyLate => {
                self.delayed_commit = Some((name.into(), body));
                error(504)
            }
        }
    }

    pub fn default_response(&mut self, request: &Parts, body: Bytes) -> (u16, Value) {
        let path = request.uri.path().split('/').map(unescape).collect::<Vec<_>>();
        let json = || serde_json::from_slice(&body).unwrap();
        match (request.method.as_str(), &path.iter().skip(2).map(String::as_str).collect::<Vec<_>>()[..]) {
            (_, ["oauth", "tokens"]) => self.issue_token(&body),
            _ if self.token_seconds.is_some()
                && header(request, "authorization") != Some(&format!("Bearer {}", self.token)) =>
            {
                error(401)
            }
            (_, ["config"]) => (
                200,
                json!({
                    "overrides": { "prefix": PREFIX },
                    "idempotency-key-lifetime": self.supports_idempotency_keys.then_some("PT30M"),
                    "endpoints": self.endpoints,
                }),
            ),
            (_, [PREFIX, "transactions", "commit"]) => self.commit_transaction(json()),
            ("GET", [PREFIX, "namespaces"]) => (200, json!({ "namespaces": [["kafka"]] })),
            ("GET", [PREFIX, "namespaces", _, "tables"]) => {
                let names: Vec<Value> = self.tables.keys().map(|name| json!({ "name": name })).collect();
                (200, json!({ "identifiers": names }))
            }
            (_, [PREFIX, "namespaces", _]) => (200, json!({})),
            (_, [PREFIX, "namespaces", _, "tables"]) => self.create(json()),
            ("POST", [PREFIX, "namespaces", _, "tables", name]) => {
                self.commit(name, json(), header(request, "idempotency-key"))
            }
            ("GET", [PREFIX, "namespaces", _, "tables", name]) => {
                self.calls.push("load".into());
                let (status, mut table) = self.table_response(name);
                if let Some(vend) =
                    self.vended_properties.as_mut().filter(|_| header(request, "x-iceberg-access-delegation").is_some())
                {
                    let wrong = json!({ "prefix": "s3", "config": { "s3.access-key-id": "wrong" } });
                    table["storage-credentials"] = json!([{ "prefix": self.location, "config": vend() }, wrong]);
                }
                (status, table)
            }
            _ => error(400),
        }
    }
}

impl Handler for MockCatalog {
    fn respond(&mut self, request: &Parts, body: Bytes) -> (u16, Value) {
        let Some(mut answer) = self.custom_handler.take() else { return self.default_response(request, body) };
        let reply = answer(self, request, body);
        self.custom_handler = Some(answer);
        reply
    }
}
