//! Schemas by id, from a registry that speaks Confluent's API.

use std::{num::NonZeroUsize, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use lru::LruCache;
use parking_lot::Mutex;
use prost_reflect::FileDescriptor;
use serde::Deserialize;
use url::Url;

use super::{avro_schema, protobuf};
use crate::{
    error::{About, Kind, Result, bail},
    mirror::{
        http::{Headers, Http, escape},
        settings::RegistrySettings,
    },
};

const SCHEMAS_KEPT: NonZeroUsize = NonZeroUsize::new(1000).unwrap();
const MAX_REFERENCES: usize = 200;
const NO_SUCH_SCHEMA: u64 = 40403;
const OWN_FILE: &str = "<schema>.proto";

pub struct Registry {
    url: String,
    http: Http,
    headers: Headers,
    known: Mutex<LruCache<u32, Arc<Registered>>>,
}

pub enum Registered {
    Avro(Arc<avro_schema::Schema>),
    Protobuf(FileDescriptor),
    Json,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    schema: String,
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
        let login = settings
            .login
            .iter()
            .map(|login| BASE64_STANDARD.encode(format!("{}:{}", login.user, login.password.text())));
        Ok(Self {
            url: url.as_str().trim_end_matches('/').into(),
            http: Http::new(settings.ca.as_deref())?,
            headers: login.map(|login| ("authorization", format!("Basic {login}"))).collect(),
            known: Mutex::new(LruCache::sparse(SCHEMAS_KEPT)),
        })
    }

    pub fn schema(&self, id: u32) -> Result<Arc<Registered>> {
        if let Some(known) = self.known.lock().get(&id) {
            return Ok(known.clone());
        }
        if id > i32::MAX as u32 {
            bail!(Invalid, "no schema can have this id");
        }
        let (document, mut sources) = (self.fetch(&format!("schemas/ids/{id}"))?, Vec::new());
        let kind = document.schema_type.clone();
        self.gather(OWN_FILE, document, &mut Vec::new(), &mut sources)?;
        let schema = Arc::new(match kind.as_deref() {
            None | Some("AVRO") => {
                Registered::Avro(Arc::new(avro_schema::Schema::parse(sources.iter().map(|(_, text)| text.as_str()))?))
            }
            Some("PROTOBUF") => Registered::Protobuf(protobuf::compile(OWN_FILE, sources.into_iter().collect())?),
            Some("JSON") => Registered::Json,
            Some(other) => bail!(Invalid, "its type, {other}, is unknown"),
        });
        self.known.lock().put(id, schema.clone());
        Ok(schema)
    }

    /// Each text comes after those that it refers to.
    fn gather(
        &self,
        name: &str,
        document: Document,
        seen: &mut Vec<String>,
        sources: &mut Vec<(String, String)>,
    ) -> Result<()> {
        for Reference { name, subject, version } in document.references.into_iter().flatten() {
            if seen.len() >= MAX_REFERENCES {
                bail!(Invalid, "it refers to over {MAX_REFERENCES} others");
            }
            if !seen.contains(&name) {
                seen.push(name.clone());
                let referred = self.fetch(&format!("subjects/{}/versions/{version}?deleted=true", escape(&subject)))?;
                self.gather(&name, referred, seen, sources)?;
            }
        }
        sources.push((name.into(), document.schema));
        Ok(())
    }

    fn fetch(&self, path: &str) -> Result<Document> {
        let url = format!("{}/{path}", self.url);
        let reply = self.http.ask(&url, &self.headers, None).about(&url)?;
        // Any other 404 may be a wrong URL, which must not send a whole topic to the errors table.
        if reply.status == 404 && reply.document()["error_code"] == NO_SUCH_SCHEMA {
            return Err(Kind::Invalid.because("the registry does not have it"));
        }
        reply.json().about(&url)
    }
}
