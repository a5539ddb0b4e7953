//! Stores and reads the one object in which a running process describes itself.
//!
//! Sidecars' heartbeats and mirrors' reports both work this way. Unlike archived data, they are overwritten in place.

use std::collections::BTreeMap;

use async_trait::async_trait;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use coldlog_format::kafka::Topic;
use coldlog_store::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Serialize, de::DeserializeOwned};

use crate::{compressed_json, index::Archive};

const PARALLEL_READS: usize = 16;

/// A JSON object in the default store that is named after a process, and that the process keeps overwriting.
///
/// Releases read each other's objects during an upgrade, so a field may be added but must keep its stored name.
#[async_trait]
pub trait StatusObject: Serialize + DeserializeOwned + Send + 'static {
    /// The key prefix of all objects of this type.
    const PREFIX: &'static str;
    /// True if the JSON is compressed with zstd.
    const IS_COMPRESSED: bool;

    /// Returns the name of the process that this object describes.
    fn process_name(&self) -> &str;

    /// Replaces the process's stored object with this one.
    async fn write(self, archive: &Archive) -> Result<()> {
        let key = key::<Self>(self.process_name());
        let encode = move || match Self::IS_COMPRESSED {
            true => compressed_json::encode(&self),
            false => serde_json::to_vec(&self).map_err(|error| Error::new(Kind::Invalid, error)),
        };
        // The marker is checked first, because nothing may be written to a location that no longer has the archive's
        // marker.
        let (bytes, _) = tokio::try_join!(blocking(encode), archive.stores.check_marker())?;
        archive.stores.default_store().put(&key, bytes.into()).await
    }

    /// Reads one process's object, if it has one. The inner error means that the object is damaged.
    async fn read(archive: &Archive, name: &str) -> Result<Option<Result<Self>>> {
        let store = archive.stores.default_store();
        let key = key::<Self>(name);
        let bytes = match store.read(&key).await {
            Err(error) if error.kind == Kind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let decode = move || match Self::IS_COMPRESSED {
            true => compressed_json::decode(&bytes),
            false => serde_json::from_slice(&bytes).map_err(|error| Error::new(Kind::DataLoss, error)),
        };
        Ok(Some(blocking(decode).await.context(format_args!("cannot read {store}/{key}"))))
    }

    /// Lists the processes that have an object.
    async fn names(archive: &Archive) -> Result<Vec<String>> {
        let objects = archive.stores.default_store().list(Self::PREFIX, Filter::All).await?;
        Ok(objects
            .iter()
            .filter_map(|object| parse_process_name(object.strip_suffix(suffix::<Self>())?).ok())
            .collect())
    }

    /// Reads every process's object, by name. A damaged object gives an error for its name only.
    async fn read_all(archive: &Archive) -> Result<BTreeMap<String, Result<Self>>> {
        let names = Self::names(archive).await?;
        let read = |name: String| async move {
            Result::<_>::Ok(Self::read(archive, &name).await?.map(|object| (name, object)))
        };
        let all: Vec<_> = stream::iter(names).map(read).buffered(PARALLEL_READS).try_collect().await?;
        Ok(all.into_iter().flatten().collect())
    }

    /// Deletes one process's object.
    async fn delete(archive: &Archive, name: &str) -> Result<()> {
        archive.stores.default_store().delete(&key::<Self>(name)).await
    }
}

/// Validates the name of a sidecar or a mirror, which becomes part of an object's key.
pub fn parse_process_name(text: &str) -> Result<String> {
    if text.len() > 200 || Topic::new(text).is_err() {
        bail!(Config, "the name of a sidecar or mirror must have 1 to 200 characters from `a-z A-Z 0-9 . _ -`");
    }
    Ok(text.into())
}

fn suffix<T: StatusObject>() -> &'static str {
    if T::IS_COMPRESSED { ".json.zst" } else { ".json" }
}

fn key<T: StatusObject>(name: &str) -> String {
    format!("{}{name}{}", T::PREFIX, suffix::<T>())
}
