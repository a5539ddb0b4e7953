//! The settings that apply only to S3.

use coldlog_common::error::{Result, bail};

/// The settings that apply only to S3 and S3-compatible servers.
#[derive(Clone, Debug, PartialEq)]
pub struct S3Settings {
    /// Whether the bucket goes in the URL's path instead of its host name. The default is true for a custom endpoint.
    pub path_style: Option<bool>,
    /// Whether uploads carry a CRC-32C. If they do not, the request's signature covers the body.
    pub checksums: bool,
    /// The storage class of objects of 128 KiB or more, spelled as in S3's API. Smaller objects get the default class.
    pub storage_class: Option<&'static str>,
    /// The server-side encryption to request for every object.
    pub encryption: Option<ServerSideEncryption>,
    /// The KMS key for server-side encryption, if it is not the store's default key.
    pub kms_key_id: Option<String>,
}

/// A kind of server-side encryption in S3.
#[derive(Clone, Debug, PartialEq)]
pub enum ServerSideEncryption {
    /// SSE-S3, with keys that S3 manages.
    Aes256,
    /// SSE-KMS, with a key in KMS.
    AwsKms,
    /// DSSE-KMS, which is two layers of SSE-KMS. Only an Iceberg catalog can request it.
    AwsKmsDsse,
}

impl Default for S3Settings {
    fn default() -> Self {
        Self { path_style: None, checksums: true, storage_class: None, encryption: None, kms_key_id: None }
    }
}

impl S3Settings {
    /// Parses the `storage_class` setting. Rejects the classes whose objects cannot be read immediately.
    pub fn parse_storage_class(text: &str) -> Result<&'static str> {
        const READABLE: [&str; 6] =
            ["STANDARD", "STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "GLACIER_IR", "REDUCED_REDUNDANCY"];
        let class = text.to_ascii_uppercase().replace(['-', ' '], "_");
        match READABLE.into_iter().find(|readable| *readable == class) {
            Some(class) => Ok(class),
            None if class == "GLACIER" || class == "DEEP_ARCHIVE" => {
                bail!(Config, "{class} has to be restored before each read; the coldest that works is GLACIER_IR")
            }
            None => bail!(Config, "{text:?} should be one of {}", READABLE.join(", ")),
        }
    }

    /// Parses the `server_side_encryption` setting.
    pub fn parse_encryption(text: &str) -> Result<ServerSideEncryption> {
        match text.to_ascii_lowercase().as_str() {
            "sse-s3" | "aes256" => Ok(ServerSideEncryption::Aes256),
            "sse-kms" | "aws:kms" => Ok(ServerSideEncryption::AwsKms),
            _ => bail!(Config, "{text:?} should be \"sse-s3\" or \"sse-kms\""),
        }
    }

    /// Returns true if the server-side encryption is SSE-KMS.
    pub fn uses_kms(&self) -> bool {
        self.encryption == Some(ServerSideEncryption::AwsKms)
    }

    /// Returns the storage class for an object of this size. Small objects, such as index entries and markers, get the
    /// default class, because the colder classes bill every object as at least 128 KiB.
    pub(crate) fn storage_class_for(&self, size: usize) -> Option<&'static str> {
        self.storage_class.filter(|_| size >= 128 << 10)
    }
}
