//! Stores a value as zstd-compressed JSON.

use std::io::Read;

use coldlog_common::{
    error::{Context, Error, Kind, Result},
    runtime::blocking,
};
use coldlog_store::Store;
use serde::{Serialize, de::DeserializeOwned};

const MAX_DECOMPRESSED_BYTES: u64 = 256 << 20;

/// Returns the compressed JSON, with a checksum. This blocks.
pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(value).map_err(|error| Error::new(Kind::Invalid, error))?;
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    compressor.include_checksum(true)?;
    Ok(compressor.compress(&json)?)
}

/// Parses compressed JSON. This blocks.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut json = Vec::new();
    let read = zstd::Decoder::new(bytes)?.take(MAX_DECOMPRESSED_BYTES).read_to_end(&mut json);
    read.map_err(|error| Error::new(Kind::DataLoss, error))?;
    serde_json::from_slice(&json).map_err(|error| Error::new(Kind::DataLoss, error))
}

pub(crate) async fn write(store: &dyn Store, key: &str, value: impl Serialize + Send + 'static) -> Result<()> {
    store.put(key, blocking(move || encode(&value)).await?.into()).await
}

pub(crate) async fn read<T: DeserializeOwned + Send + 'static>(store: &dyn Store, key: &str) -> Result<T> {
    let bytes = store.read(key).await?;
    blocking(move || decode(&bytes)).await.context(format_args!("cannot read {store}/{key}"))
}
