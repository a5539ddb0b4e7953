//! The `--registry` flag of `cat`, which decodes keys and values. A build without the mirror has no decoders.

use clap::Args;
use coldlog_common::error::Result;
use coldlog_format::kafka::{Topic, records::Record};

use crate::config::ConfigFile;

/// Returns a record's key and value as JSON. Each is `None` if it has no schema id.
///
/// An error of the kind `Invalid` means that the bytes cannot be decoded. Any other means that the registry failed.
pub type RecordDecoder = Box<dyn FnMut(&Record) -> [Result<Option<String>>; 2]>;

#[derive(Args)]
pub struct RegistryFlag {
    /// Print Avro, Protobuf and JSON Schema keys and values as JSON, with the schemas from the registry at this URL
    #[cfg(feature = "mirror")]
    #[arg(long, value_name = "URL", value_parser = coldlog_store::parse_endpoint)]
    registry: Option<url::Url>,
}

impl RegistryFlag {
    #[cfg(feature = "mirror")]
    pub fn decoder(&self, file: &ConfigFile, topic: &Topic) -> Result<Option<RecordDecoder>> {
        use coldlog_mirror::{JsonConverter, Part};

        let Some(url) = &self.registry else { return Ok(None) };
        let mut converter = JsonConverter::new(url, &file.mirror.registry, topic)?;
        Ok(Some(Box::new(move |record| {
            tokio::task::block_in_place(|| [Part::Key, Part::Value].map(|part| converter.convert(record, part)))
        })))
    }

    #[cfg(not(feature = "mirror"))]
    pub fn decoder(&self, _: &ConfigFile, _: &Topic) -> Result<Option<RecordDecoder>> {
        Ok(None)
    }
}
