//! Reads and writes the marker: the `archive` object at the root of each store.

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result};
use serde::Deserialize;

use super::StoreId;
use crate::kafka::Uuid;

const FORMAT: u32 = 1;

/// The contents of a marker, which identify a store and the archive that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArchiveMarker {
    /// The archive's random id.
    pub archive: Uuid,
    /// The id by which index entries refer to this store.
    pub store: StoreId,
}

#[derive(Deserialize)]
struct MarkerJson {
    coldlog_format: u32,
    #[serde(default)]
    archive: String,
    #[serde(default)]
    store: String,
}

/// The reason why a store's marker was rejected. Find it with `error.source_as::<MarkerError>()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MarkerError {
    /// The store has no marker, so it is new, or its URL or mount is wrong.
    #[error("the marker is missing")]
    Missing,
    /// The object is not a marker that coldlog wrote.
    #[error("the marker is invalid")]
    Invalid,
    /// The marker has a format version that this release cannot read.
    #[error("the marker has an unsupported format")]
    UnsupportedFormat,
    /// The marker belongs to another archive, or to another store of this archive.
    #[error("the marker belongs to another store")]
    WrongStore,
}

impl ArchiveMarker {
    /// Returns the marker as one line of JSON.
    pub fn encode(&self) -> Bytes {
        let archive = self.archive.hex();
        let store = self.store;
        format!("{{\"coldlog_format\":{FORMAT},\"archive\":\"{archive}\",\"store\":\"{store}\"}}\n").into()
    }

    /// Parses a marker, and refuses a format that this release does not know.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let invalid = || {
            Error::new(Kind::Refused, "its `archive` marker is not one that coldlog wrote")
                .with_source(MarkerError::Invalid)
        };
        let fields: MarkerJson = serde_json::from_slice(bytes).map_err(|_| invalid())?;
        if fields.coldlog_format != FORMAT {
            let format = fields.coldlog_format;
            return Err(Error::new(
                Kind::Refused,
                format!("its marker names format {format}, and this release reads format {FORMAT}; upgrade coldlog"),
            )
            .with_source(MarkerError::UnsupportedFormat));
        }
        let store = u32::from_str_radix(&fields.store, 16).map_err(|_| invalid())?;
        Ok(Self { archive: Uuid::from_hex(&fields.archive).ok_or_else(invalid)?, store: StoreId(store) })
    }
}
