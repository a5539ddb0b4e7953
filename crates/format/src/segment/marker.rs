//! The `archive` object at the root of each store.

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use serde::Deserialize;

use super::StoreId;
use crate::kafka::Uuid;

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub archive: Uuid,
    pub store: StoreId,
}

#[derive(Deserialize)]
struct Fields {
    coldlog_format: u32,
    #[serde(default)]
    archive: String,
    #[serde(default)]
    store: String,
}

impl Marker {
    pub fn encode(&self) -> Bytes {
        let archive = self.archive.hex();
        let store = self.store;
        format!("{{\"coldlog_format\":{FORMAT},\"archive\":\"{archive}\",\"store\":\"{store}\"}}\n").into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let foreign = || Error::new(Kind::Refused, "its `archive` marker is not one that coldlog wrote");
        let fields: Fields = serde_json::from_slice(bytes).map_err(|_| foreign())?;
        if fields.coldlog_format != FORMAT {
            let format = fields.coldlog_format;
            bail!(Refused, "its marker names format {format}, and this release reads format {FORMAT}; upgrade coldlog");
        }
        let store = u32::from_str_radix(&fields.store, 16).map_err(|_| foreign())?;
        Ok(Self { archive: Uuid::from_hex(&fields.archive).ok_or_else(foreign)?, store: StoreId(store) })
    }
}
