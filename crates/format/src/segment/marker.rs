//! Reads and writes the marker: the `archive` object at the root of each store.

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use serde::Deserialize;

use super::StoreId;
use crate::kafka::Uuid;

const FORMAT: u32 = 1;

/// The contents of a marker, which identify a store and the archive that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// RENAME ArchiveMarker
pub struct Marker {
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

impl Marker {
    /// Returns the marker as one line of JSON.
    pub fn encode(&self) -> Bytes {
        let archive = self.archive.hex();
        let store = self.store;
        format!("{{\"coldlog_format\":{FORMAT},\"archive\":\"{archive}\",\"store\":\"{store}\"}}\n").into()
    }

    /// Parses a marker, and refuses a format that this release does not know.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let invalid = || Error::new(Kind::Refused, "its `archive` marker is not one that coldlog wrote");
        let fields: MarkerJson = serde_json::from_slice(bytes).map_err(|_| invalid())?;
        if fields.coldlog_format != FORMAT {
            let format = fields.coldlog_format;
            bail!(Refused, "its marker names format {format}, and this release reads format {FORMAT}; upgrade coldlog");
        }
        let store = u32::from_str_radix(&fields.store, 16).map_err(|_| invalid())?;
        Ok(Self { archive: Uuid::from_hex(&fields.archive).ok_or_else(invalid)?, store: StoreId(store) })
    }
}
