//! Parses the XML in the Blob API's error replies and listings.

use std::time::Duration;

use coldlog_common::error::{Error, Kind, Result};
use object_store::client::HttpResponse;
use serde::Deserialize;

use crate::{
    rest,
    throttling::{ErrorReply, retry_after},
};

/// A reply with a status other than success.
pub struct FailedReply {
    status: u16,
    pub code: String,
    message: String,
    retry_after: Option<Duration>,
}

impl FailedReply {
    pub async fn read(reply: HttpResponse) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct ErrorBody {
            code: String,
            message: String,
        }
        let status = reply.status().as_u16();
        let code = rest::header(&reply, "x-ms-error-code").map(String::from);
        let retry_after = retry_after(|name| rest::header(&reply, name));
        let body = rest::read_body(reply).await.unwrap_or_default();
        // The body's other fields are left out, because they can quote a signature.
        let document: ErrorBody = quick_xml::de::from_reader(&body[..]).unwrap_or_default();
        let message = document.message.lines().next().unwrap_or("no message").into();
        Self { status, code: code.unwrap_or(document.code), message, retry_after }
    }

    /// Returns true if the reply proves that the blob does not exist.
    pub fn is_absent(&self) -> bool {
        matches!(self.code.as_str(), "BlobNotFound" | "PathNotFound")
    }
}

/// Reads from the account's service properties for how many days deleted blobs are kept, if soft delete is on.
pub fn soft_delete_days(body: &[u8]) -> Result<Option<u64>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Properties {
        delete_retention_policy: Option<Policy>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Policy {
        enabled: bool,
        days: Option<u64>,
    }
    let properties: Properties = quick_xml::de::from_reader(body).map_err(|error| {
        Error::new(Kind::Unavailable, format!("the reply is not the XML that Azure sends: {error}"))
    })?;
    Ok(properties.delete_retention_policy.filter(|policy| policy.enabled).and_then(|policy| policy.days))
}

impl From<FailedReply> for Error {
    fn from(failure: FailedReply) -> Self {
        let FailedReply { status, code, message, retry_after } = &failure;
        let kind = match code.as_str() {
            // A 404 with no error code may come from a proxy.
            "" if *status == 404 => Kind::Unavailable,
            // The store has dropped blocks of the unfinished upload.
            "InvalidBlockList" => Kind::NotFound,
            "Crc64Mismatch" => Kind::Unavailable,
            _ if failure.is_absent() => Kind::NotFound,
            _ => rest::error_kind_for_status(*status),
        };
        let reply = ErrorReply { status: *status, code, message, retry_after: *retry_after };
        reply.to_error(kind, format!("HTTP {status} {code}: {message}"))
    }
}

/// One page of a listing.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ListingPage {
    blobs: Blobs,
    /// The marker that requests the next page. It is empty on the last page.
    #[serde(default)]
    pub next_marker: String,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "Blob")]
    blobs: Vec<Item>,
    #[serde(default, rename = "BlobPrefix")]
    prefixes: Vec<Item>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Item {
    name: String,
    #[serde(default)]
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Properties {
    resource_type: String,
}

impl ListingPage {
    pub fn parse(body: &[u8]) -> Result<Self> {
        quick_xml::de::from_reader(body)
            .map_err(|error| Error::new(Kind::Unavailable, format!("the reply is not a listing: {error}")))
    }

    /// Returns the keys of the blobs and the subdirectories. In a hierarchical namespace, a directory may be listed as
    /// a blob, as a prefix or as both.
    pub fn keys(self) -> impl Iterator<Item = String> {
        self.blobs.blobs.into_iter().chain(self.blobs.prefixes).map(|Item { name, properties }| {
            if properties.resource_type == "directory" && !name.ends_with('/') { name + "/" } else { name }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HIERARCHICAL: &str = "\u{feff}<?xml version=\"1.0\" encoding=\"utf-8\"?><EnumerationResults><Blobs>\
        <Blob><Name>p/a</Name><Properties><ResourceType>directory</ResourceType></Properties></Blob>\
        <BlobPrefix><Name>p/b/</Name><Properties><ResourceType>directory</ResourceType></Properties></BlobPrefix>\
        <Blob><Name>p/c&amp;d</Name><Properties><ResourceType>file</ResourceType></Properties></Blob>\
        </Blobs><NextMarker /></EnumerationResults>";

    #[test]
    fn a_directory_in_a_hierarchical_namespace_is_listed_as_a_prefix() {
        let page = ListingPage::parse(HIERARCHICAL.as_bytes()).unwrap();
        assert_eq!(page.next_marker, "");
        assert_eq!(page.keys().collect::<Vec<_>>(), ["p/a/", "p/c&d", "p/b/"]);
    }

    #[test]
    fn a_truncated_or_foreign_reply_is_not_a_listing() {
        for body in ["", "<html><body>Welcome</body></html>", HIERARCHICAL.split("<NextMarker").next().unwrap()] {
            assert!(ListingPage::parse(body.as_bytes()).is_err(), "{body}");
        }
    }
}
