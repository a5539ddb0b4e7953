//! The Blob API's XML.

use std::time::Duration;

use coldlog_common::error::{Error, Kind, Result};
use object_store::client::HttpResponse;
use serde::Deserialize;

use crate::{
    rest,
    throttling::{ErrorReply, retry_after},
};

/// A reply with a status other than success.
pub struct Failure {
    status: u16,
    pub code: String,
    message: String,
    retry_after: Option<Duration>,
}

impl Failure {
    pub async fn of(reply: HttpResponse) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Document {
            code: String,
            message: String,
        }
        let status = reply.status().as_u16();
        let code = rest::header(&reply, "x-ms-error-code").map(String::from);
        let retry_after = retry_after(|name| rest::header(&reply, name));
        let body = rest::document(reply).await.unwrap_or_default();
        // The document's other fields can quote a signature.
        let document: Document = quick_xml::de::from_reader(&body[..]).unwrap_or_default();
        let message = document.message.lines().next().unwrap_or("no message").into();
        Self { status, code: code.unwrap_or(document.code), message, retry_after }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.code.as_str(), "BlobNotFound" | "PathNotFound")
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let Failure { status, code, message, retry_after } = &failure;
        let kind = match code.as_str() {
            "" if *status == 404 => Kind::Unavailable,
            // The store has dropped blocks of the unfinished upload.
            "InvalidBlockList" => Kind::NotFound,
            "Crc64Mismatch" => Kind::Unavailable,
            _ if failure.is_absent() => Kind::NotFound,
            _ => rest::kind_of(*status),
        };
        let reply = ErrorReply { status: *status, code, message, retry_after: *retry_after };
        reply.error(kind, format!("HTTP {status} {code}: {message}"))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Page {
    blobs: Blobs,
    /// Empty on the last page.
    #[serde(default)]
    pub next_marker: String,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "Blob")]
    blobs: Vec<Item>,
    #[serde(default, rename = "BlobPrefix")]
    folders: Vec<Item>,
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

impl Page {
    pub fn parse(body: &[u8]) -> Result<Self> {
        quick_xml::de::from_reader(body)
            .map_err(|error| Error::new(Kind::Unavailable, format!("the reply is not a listing: {error}")))
    }

    /// With a hierarchical namespace a folder is real, and may come as a blob, as a prefix or as both.
    pub fn keys(self) -> impl Iterator<Item = String> {
        self.blobs.blobs.into_iter().chain(self.blobs.folders).map(|Item { name, properties }| {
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
    fn a_real_folder_is_listed_as_a_folder() {
        let page = Page::parse(HIERARCHICAL.as_bytes()).unwrap();
        assert_eq!(page.next_marker, "");
        assert_eq!(page.keys().collect::<Vec<_>>(), ["p/a/", "p/c&d", "p/b/"]);
    }

    #[test]
    fn only_a_whole_listing_is_one() {
        for body in ["", "<html><body>Welcome</body></html>", HIERARCHICAL.split("<NextMarker").next().unwrap()] {
            assert!(Page::parse(body.as_bytes()).is_err(), "{body}");
        }
    }
}
