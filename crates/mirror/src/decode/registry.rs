//! Fetches schemas from a registry that implements Confluent's API.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use moka::{policy::EvictionPolicy, sync::Cache};
use prost_reflect::FileDescriptor;
use serde::Deserialize;
use url::Url;

use super::{avro_schema, frame::SchemaId, protobuf};
use crate::{
    http::{Headers, Http, basic_auth, escape},
    settings::RegistrySettings,
};

const MAX_CACHED_SCHEMAS: u64 = 1000;
const MAX_REFERENCES: usize = 200;
/// Confluent's codes for a subject, a version and a schema that the registry does not have.
const NOT_FOUND_CODES: [u64; 3] = [40401, 40402, 40403];
/// The file name under which a record's own Protobuf schema is compiled. Its imports have their registered names.
const ROOT_FILE: &str = "<schema>.proto";

/// A schema registry client with a cache of compiled schemas.
pub struct Registry {
    url: String,
    http: Http,
    headers: Headers,
    /// The cache, keyed by schema id and subject.
    schemas: Cache<(SchemaId, String), Arc<RegisteredSchema>>,
}

/// A compiled schema from the registry.
pub enum RegisteredSchema {
    Avro(Arc<avro_schema::Schema>),
    Protobuf(FileDescriptor),
    Json,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    schema: String,
    /// The subject, which starts with `:.NAME:` if the schema is not in the default context.
    subject: Option<String>,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

impl Registry {
    pub fn new(url: &Url, settings: &RegistrySettings) -> Result<Self> {
        Ok(Self {
            url: url.as_str().trim_end_matches('/').into(),
            http: Http::new(settings.ca.as_deref())?,
            headers: basic_auth(settings.login.as_ref()),
            schemas: Cache::builder().max_capacity(MAX_CACHED_SCHEMAS).eviction_policy(EvictionPolicy::lru()).build(),
        })
    }

    /// Returns a compiled schema. Fails with `Kind::Invalid` if the registry lacks it or it does not compile.
    pub fn schema(&self, id: SchemaId, subject: &str) -> Result<Arc<RegisteredSchema>> {
        self.schemas.try_get_with((id, subject.to_owned()), || self.load(id, subject)).map_err(Arc::unwrap_or_clone)
    }

    /// Fetches a schema with its references, and compiles it.
    fn load(&self, id: SchemaId, subject: &str) -> Result<Arc<RegisteredSchema>> {
        let document = self.find(id, subject)?;
        let mut sources = Vec::new();
        let kind = document.schema_type.clone();
        self.collect_sources(ROOT_FILE, document, &mut Vec::new(), &mut sources)?;
        Ok(Arc::new(match kind.as_deref() {
            None | Some("AVRO") => RegisteredSchema::Avro(Arc::new(avro_schema::Schema::parse(
                sources.iter().map(|(_, text)| text.as_str()),
            )?)),
            Some("PROTOBUF") => {
                RegisteredSchema::Protobuf(protobuf::compile(ROOT_FILE, sources.into_iter().collect())?)
            }
            Some("JSON") => RegisteredSchema::Json,
            Some(other) => bail!(Invalid, "its type, {other}, is unknown"),
        }))
    }

    fn find(&self, id: SchemaId, subject: &str) -> Result<Document> {
        let number = match id {
            SchemaId::Guid(guid) => return self.fetch(&format!("schemas/guids/{guid}")),
            SchemaId::Number(number) => number,
        };
        // The subject selects the context. With another naming strategy, the id may not exist under this subject.
        match self.fetch(&format!("schemas/ids/{number}?subject={}", escape(subject))) {
            Err(error) if error.kind == Kind::Invalid => self.fetch(&format!("schemas/ids/{number}")),
            found => found,
        }
    }

    /// Appends the texts of the document and its references to `sources`, each after the texts that it references.
    fn collect_sources(
        &self,
        name: &str,
        document: Document,
        seen: &mut Vec<String>,
        sources: &mut Vec<(String, String)>,
    ) -> Result<()> {
        let context = document.subject.as_deref().and_then(|subject| subject.strip_prefix(":.")?.split_once(':'));
        for Reference { name, subject, version } in document.references.into_iter().flatten() {
            let subject = match context {
                Some((context, _)) if !subject.starts_with(":.") => format!(":.{context}:{subject}"),
                _ => subject,
            };
            if seen.len() >= MAX_REFERENCES {
                bail!(Invalid, "it refers to over {MAX_REFERENCES} others");
            }
            if !seen.contains(&name) {
                seen.push(name.clone());
                let referred = self.fetch(&format!("subjects/{}/versions/{version}?deleted=true", escape(&subject)));
                let referred = referred.context(format_args!("its reference {name}"))?;
                self.collect_sources(&name, referred, seen, sources)?;
            }
        }
        sources.push((name.into(), document.schema));
        Ok(())
    }

    fn fetch(&self, path: &str) -> Result<Document> {
        let url = format!("{}/{path}", self.url);
        let reply = self.http.send_with_retries(&url, &self.headers, None).context(&url)?;
        // Only a 404 with one of these codes proves that the schema is missing, since any other may mean a wrong URL.
        // GUIDs are the exception: an older registry lacks that endpoint, and so has no schema with a GUID.
        let has_code = reply.document()["error_code"].as_u64().is_some_and(|code| NOT_FOUND_CODES.contains(&code));
        if reply.status == 404 && (has_code || path.starts_with("schemas/guids/")) {
            return Err(Error::new(Kind::Invalid, "the registry does not have it"));
        }
        reply.json().context(&url)
    }
}
