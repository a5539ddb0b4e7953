//! The settings that only S3 has.

use aws_sdk_s3::types::{ServerSideEncryption, StorageClass};
use coldlog_common::error::{Result, bail};

#[derive(Clone, Debug, PartialEq)]
pub struct S3Settings {
    /// By default, only for an endpoint other than Amazon's.
    pub path_style: Option<bool>,
    pub checksums: bool,
    pub storage_class: Option<StorageClass>,
    pub encryption: Option<ServerSideEncryption>,
    pub kms_key_id: Option<String>,
}

impl Default for S3Settings {
    fn default() -> Self {
        Self { path_style: None, checksums: true, storage_class: None, encryption: None, kms_key_id: None }
    }
}

impl S3Settings {
    pub fn parse_storage_class(text: &str) -> Result<StorageClass> {
        const READABLE: [&str; 6] =
            ["STANDARD", "STANDARD_IA", "ONEZONE_IA", "INTELLIGENT_TIERING", "GLACIER_IR", "REDUCED_REDUNDANCY"];
        match text.to_ascii_uppercase().replace(['-', ' '], "_").as_str() {
            class if READABLE.contains(&class) => Ok(class.into()),
            class @ ("GLACIER" | "DEEP_ARCHIVE") => {
                bail!(Config, "{class} has to be restored before each read; the coldest that works is GLACIER_IR")
            }
            _ => bail!(Config, "{text:?} should be one of {}", READABLE.join(", ")),
        }
    }

    pub fn parse_encryption(text: &str) -> Result<ServerSideEncryption> {
        match text.to_ascii_lowercase().as_str() {
            "sse-s3" | "aes256" => Ok(ServerSideEncryption::Aes256),
            "sse-kms" | "aws:kms" => Ok(ServerSideEncryption::AwsKms),
            _ => bail!(Config, "{text:?} should be \"sse-s3\" or \"sse-kms\""),
        }
    }

    pub fn uses_kms(&self) -> bool {
        self.encryption == Some(ServerSideEncryption::AwsKms)
    }

    /// The colder classes bill any object as 128 KiB or more, and index entries and markers are far smaller.
    pub(super) fn class_for(&self, size: usize) -> Option<StorageClass> {
        self.storage_class.clone().filter(|_| size >= 128 << 10)
    }
}
