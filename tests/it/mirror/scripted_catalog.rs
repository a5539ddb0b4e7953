//! A REST catalog in memory, for the faults and features that the real one in tests/kafka cannot show.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use http::request::Parts;
use iceberg::{
    TableRequirement, TableUpdate,
    spec::{FormatVersion, SortOrder, TableMetadata, TableMetadataBuilder, UnboundPartitionSpec},
};
use serde_json::{Value, from_value, json};

use super::scripted::{Script, header};

pub const PREFIX: &str = "호수";

type Answer = Box<dyn FnMut(&mut Catalog, &Parts, Bytes) -> (u16, Value) + Send>;

/// What happens to the next commit of a snapshot.
#[derive(Clone, Copy)]
pub enum Fault {
    None,
    Refuse(u16),
    ApplyAndAnswer(u16),
    /// It answers 504, and applies the commit just before the next one.
    ApplyLate,
}

#[derive(Default)]
pub struct Catalog {
    pub location: String,
    pub tables: HashMap<String, TableMetadata>,
    pub faults: VecDeque<Fault>,
    pub honours_keys: bool,
    /// Each load, and each commit of a snapshot with its key.
    pub calls: Vec<String>,
    pub token_seconds: Option<u32>,
    pub tokens_issued: usize,
    /// The only one that it takes, if it asks for any.
    pub token: String,
    pub vend: Option<Box<dyn FnMut() -> Value + Send>>,
    pub late: Option<(String, Value)>,
    pub endpoints: Option<Vec<&'static str>>,
    /// How many commits each table has had. It names the metadata file, which is not written.
    pub versions: HashMap<String, u32>,
    /// In place of `usual_answer`.
    pub own_answer: Option<Answer>,
}

fn error(status: u16) -> (u16, Value) {
    (status, json!({ "error": { "message": "the script says so", "code": status } }))
}

fn unescape(part: &str) -> String {
    url::form_urlencoded::parse(part.as_bytes()).map(|(text, _)| text).collect()
}

impl Catalog {
    pub fn answering(self, answer: impl FnMut(&mut Self, &Parts, Bytes) -> (u16, Value) + Send + 'static) -> Self {
        Self { own_answer: Some(Box::new(answer)), ..self }
    }

    /// Another engine's commit, with the same files as the current snapshot.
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

    fn grant(&mut self, form: &[u8]) -> (u16, Value) {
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
        let (name, mut properties): (String, HashMap<_, _>) =
            (from_value(body["name"].take()).unwrap(), from_value(body["properties"].take()).unwrap());
        assert_eq!(properties.remove("format-version").as_deref(), Some("2"));
        let (schema, spec): (_, UnboundPartitionSpec) =
            (from_value(body["schema"].take()).unwrap(), from_value(body["partition-spec"].take()).unwrap());
        let location = body["location"].as_str().map_or(format!("{}/{name}", self.location), Into::into);
        if let Some(folder) = location.strip_prefix("file://") {
            std::fs::create_dir_all(folder).unwrap();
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
        self.show(&name)
    }

    fn show(&self, name: &str) -> (u16, Value) {
        let show = |table: &TableMetadata| {
            let version = self.versions.get(name).unwrap_or(&0);
            let file = format!("{}/metadata/{version:05}.metadata.json", table.location());
            (200, json!({ "metadata": table, "metadata-location": file }))
        };
        self.tables.get(name).map_or(error(404), show)
    }

    fn apply(&mut self, name: &str, mut body: Value) -> (u16, Value) {
        let (table, requirements): (_, Vec<TableRequirement>) =
            (&self.tables[name], from_value(body["requirements"].take()).unwrap());
        if requirements.iter().any(|requirement| requirement.check(Some(table)).is_err()) {
            return error(409);
        }
        let updates: Vec<TableUpdate> = from_value(body["updates"].take()).unwrap();
        let changed =
            updates.into_iter().try_fold(table.clone().into_builder(None), |table, update| update.apply(table));
        self.tables.insert(name.into(), changed.unwrap().build().unwrap().metadata);
        *self.versions.entry(name.into()).or_default() += 1;
        self.show(name)
    }

    fn commit_several(&mut self, mut body: Value) -> (u16, Value) {
        let (before, changes): (_, Vec<Value>) =
            ((self.tables.clone(), self.versions.clone()), from_value(body["table-changes"].take()).unwrap());
        let status = match self.faults.pop_front() {
            Some(Fault::Refuse(status)) => return error(status),
            Some(Fault::ApplyAndAnswer(status)) => status,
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
        if let Some((name, body)) = self.late.take() {
            self.apply(&name, body);
        }
        match self.faults.pop_front().unwrap_or(Fault::None) {
            Fault::None => self.apply(name, body),
            Fault::Refuse(status) => error(status),
            Fault::ApplyAndAnswer(status) => (status, self.apply(name, body).1["nothing"].take()),
            Fault::ApplyLate => {
                self.late = Some((name.into(), body));
                error(504)
            }
        }
    }

    pub fn usual_answer(&mut self, request: &Parts, body: Bytes) -> (u16, Value) {
        let path = request.uri.path().split('/').map(unescape).collect::<Vec<_>>();
        let json = || serde_json::from_slice(&body).unwrap();
        match (request.method.as_str(), &path.iter().skip(2).map(String::as_str).collect::<Vec<_>>()[..]) {
            (_, ["oauth", "tokens"]) => self.grant(&body),
            _ if self.token_seconds.is_some()
                && header(request, "authorization") != Some(&format!("Bearer {}", self.token)) =>
            {
                error(401)
            }
            (_, ["config"]) => (
                200,
                json!({
                    "overrides": { "prefix": PREFIX },
                    "idempotency-key-lifetime": self.honours_keys.then_some("PT30M"),
                    "endpoints": self.endpoints,
                }),
            ),
            (_, [PREFIX, "transactions", "commit"]) => self.commit_several(json()),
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
                let (status, mut table) = self.show(name);
                if let Some(vend) =
                    self.vend.as_mut().filter(|_| header(request, "x-iceberg-access-delegation").is_some())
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

impl Script for Catalog {
    fn answer(&mut self, request: &Parts, body: Bytes) -> (u16, Value) {
        let Some(mut answer) = self.own_answer.take() else { return self.usual_answer(request, body) };
        let reply = answer(self, request, body);
        self.own_answer = Some(answer);
        reply
    }
}
