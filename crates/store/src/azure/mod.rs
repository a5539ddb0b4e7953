//! The back end for Azure Blob Storage and ADLS Gen2. Both are reached through the Blob API, and the server checks each
//! body against a CRC-64.

mod auth;
mod replies;

use std::{fmt, ops::Range};

use async_trait::async_trait;
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime::blocking,
};
use crc_fast::CrcAlgorithm;
use futures::{StreamExt, stream};
use http::{HeaderValue, Method, header, request::Builder};
use object_store::{
    azure::{AzureAuthorizer, AzureCredential},
    client::HttpResponse,
};
use url::Url;

pub use self::auth::AzureLogin;
use self::{
    auth::AzureAccess,
    replies::{FailedReply, ListingPage},
};
use crate::{
    AzureLocation, BucketReview, BucketRisk, Chunks, Download, Filter, NameVisitor, RetryPolicy, Store, StoreFailure,
    StoreSettings, parts::send_in_parallel, rest,
};

/// Azure's largest page size. Tests use a smaller one, so that the conformance suite's listing spans pages.
const NAMES_PER_PAGE: &str = if cfg!(test) { "1000" } else { "5000" };
const CHECKSUM_HEADER: &str = "x-ms-content-crc64";

pub struct AzureStore {
    client: rest::Client,
    location: AzureLocation,
    access: AzureAccess,
    retry_policy: RetryPolicy,
}

impl AzureStore {
    pub async fn new(location: &AzureLocation, settings: &StoreSettings, retry_policy: RetryPolicy) -> Result<Self> {
        let location = location.clone();
        let settings = settings.clone();
        blocking(move || {
            let login =
                settings.credentials.map_or_else(AzureLogin::from_environment, |file| AzureLogin::parse(file.text()));
            let login = login.map_err(|error| error.with_source(StoreFailure::Credentials))?;
            let access = login.resolve(&location, settings.endpoint.as_deref())?;
            Ok(Self { client: rest::Client::new(settings.ca.as_deref())?, location, access, retry_policy })
        })
        .await
    }

    fn blob_url(&self, key: &str, query: &[(&str, &str)]) -> Url {
        let AzureLocation { container, prefix, .. } = &self.location;
        rest::url(&self.access.endpoint, format!("{container}/{prefix}{key}").split('/'), query)
    }

    /// Signs and sends a request. The outer `Result` fails if no reply arrived. The inner one fails if the reply has an
    /// error status.
    async fn send(&self, request: Builder, body: Bytes) -> Result<Result<HttpResponse, FailedReply>> {
        let mut request = rest::with_body(request, body.into())?;
        let credential = self.access.credentials.get_credential().await.map_err(rest::token_error)?;
        // Signing would panic on a token that is not a valid header value.
        if matches!(&*credential, AzureCredential::BearerToken(token) if HeaderValue::from_str(token).is_err()) {
            let error = Error::new(Kind::Unavailable, "cannot get credentials: the token is malformed");
            return Err(error.with_source(StoreFailure::Credentials));
        }
        AzureAuthorizer::new(&credential, &self.access.account)
            .try_authorize(&mut request)
            .map_err(rest::token_error)?;
        let reply = self.client.send(request).await?;
        Ok(if reply.status().is_success() { Ok(reply) } else { Err(FailedReply::read(reply).await) })
    }

    async fn put_blob(&self, key: &str, body: Bytes, only_if_new: bool) -> Result<()> {
        let url = self.blob_url(key, &[]);
        let checksum = STANDARD.encode(crc64(&body));
        let send = || async {
            let request = rest::request(Method::PUT, &url).header("x-ms-blob-type", "BlockBlob");
            let request = if only_if_new { request.header(header::IF_NONE_MATCH, "*") } else { request };
            match self.send(request.header(CHECKSUM_HEADER, &checksum), body.clone()).await? {
                Err(failure) if only_if_new && matches!(&*failure.code, "BlobAlreadyExists" | "ConditionNotMet") => {
                    Ok(())
                }
                reply => expect_status(&reply?, 201),
            }
        };
        self.retry_policy.retry(send).await
    }

    /// Uploads one block and returns its id.
    ///
    /// A block's id consists of its index and its checksum, because committing a blob discards the uncommitted blocks
    /// of every other upload to that blob. A concurrent upload of the same bytes uses the same ids, so it finds its
    /// blocks among the committed ones. A concurrent upload of different bytes can fail, but cannot produce a mixture.
    ///
    /// Azure removes blocks that stay uncommitted for a week.
    async fn put_block(&self, key: &str, index: usize, body: Bytes) -> Result<String> {
        let checksum = crc64(&body);
        let id = STANDARD.encode([&(index as u32).to_be_bytes()[..], &checksum].concat());
        let url = self.blob_url(key, &[("comp", "block"), ("blockid", &id)]);
        let send = || async {
            let request = rest::request(Method::PUT, &url).header(CHECKSUM_HEADER, STANDARD.encode(checksum));
            expect_status(&self.send(request, body.clone()).await??, 201)
        };
        self.retry_policy.retry(send).await.context(format!("part {}", index + 1))?;
        Ok(id)
    }

    async fn get_blob(&self, key: &str, range: Option<&Range<u64>>) -> Result<Download> {
        let url = self.blob_url(key, &[]);
        match self.send(rest::get_request(&url, range), Bytes::new()).await? {
            Err(failure) if failure.code == "InvalidRange" => {
                let head = self.send(rest::request(Method::HEAD, &url), Bytes::new()).await??;
                Ok(Download { body: stream::empty().boxed(), ..rest::download(head, None)? })
            }
            reply => rest::download(reply?, range),
        }
    }

    async fn list_page(&self, prefix: &str, start: &str, marker: &str) -> Result<ListingPage> {
        let mut query = vec![("restype", "container"), ("comp", "list"), ("delimiter", "/")];
        query.extend([("maxresults", NAMES_PER_PAGE), ("prefix", prefix), ("marker", marker)]);
        query.extend(marker.is_empty().then_some(("startFrom", start)));
        query.retain(|(_, value)| !value.is_empty());
        let url = rest::url(&self.access.endpoint, [self.location.container.as_str()], &query);
        let reply = self.send(rest::request(Method::GET, &url), Bytes::new()).await??;
        ListingPage::parse(&rest::read_body(reply).await?)
    }

    /// Returns the number of days for which the account keeps deleted blobs, if soft delete is on.
    async fn soft_delete_days(&self) -> Result<Option<u64>> {
        let url = rest::url(&self.access.endpoint, [""], &[("restype", "service"), ("comp", "properties")]);
        let reply = self.send(rest::request(Method::GET, &url), Bytes::new()).await??;
        replies::soft_delete_days(&rest::read_body(reply).await?)
    }

    /// Lists every page.
    async fn list_directory(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        let full_directory = format!("{}{directory}", self.location.prefix);
        let prefix = if let Filter::StartingWith(start) = filter {
            format!("{full_directory}{start}")
        } else {
            full_directory.clone()
        };
        // An account with a hierarchical namespace orders subdirectories differently, but only directories without them
        // are listed from a name onward. Fabric's OneLake is left out, as nothing says that it supports `startFrom`.
        let is_onelake = self.access.endpoint.host_str().is_some_and(|host| host.ends_with(".fabric.microsoft.com"));
        let start = match filter {
            Filter::After(last) if !is_onelake => format!("{full_directory}{last}"),
            _ => String::new(),
        };
        let mut marker = String::new();
        loop {
            let page = self.retry_policy.retry(|| self.list_page(&prefix, &start, &marker)).await?;
            let previous = std::mem::replace(&mut marker, page.next_marker.clone());
            for key in page.keys() {
                filter.visit_if_selected(rest::relative_name(&full_directory, &key)?, visit);
            }
            if marker.is_empty() {
                return Ok(());
            } else if marker == previous {
                bail!(Unavailable, "the listing does not advance: the server returned the same page marker twice");
            }
        }
    }
}

fn crc64(body: &[u8]) -> [u8; 8] {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, body).to_le_bytes()
}

/// Checks for the exact status that Azure returns. Any other success status comes from another server, such as a proxy.
fn expect_status(reply: &HttpResponse, status: u16) -> Result<()> {
    if reply.status() == status {
        return Ok(());
    }
    bail!(Unavailable, "HTTP {}, but Azure would answer {status}", reply.status().as_u16())
}

#[async_trait]
impl Store for AzureStore {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.put_blob(key, body, false).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.put_blob(key, body, true).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        let ids = send_in_parallel(parts, |index, part| self.put_block(key, index, part)).await?;
        let blocks: String = ids.iter().map(|id| format!("<Latest>{id}</Latest>")).collect();
        let list = Bytes::from(format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>"));
        let url = self.blob_url(key, &[("comp", "blocklist")]);
        let send = || async { expect_status(&self.send(rest::request(Method::PUT, &url), list.clone()).await??, 201) };
        self.retry_policy.retry(send).await.context("completing the upload")
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_blob(key, range.as_ref()).await
    }

    async fn list_each(&self, directory: &str, filter: Filter<'_>, visit: NameVisitor<'_>) -> Result<()> {
        self.list_directory(directory, filter, visit).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let url = self.blob_url(key, &[]);
        let send = || async {
            match self.send(rest::request(Method::DELETE, &url), Bytes::new()).await? {
                Err(failure) if failure.is_absent() => Ok(()),
                reply => expect_status(&reply?, 202),
            }
        };
        self.retry_policy.retry(send).await
    }

    async fn review_bucket(&self) -> BucketReview {
        let mut review = BucketReview::default();
        let days = review.record("soft delete", self.retry_policy.retry(|| self.soft_delete_days()).await);
        review.risks.extend(days.flatten().map(BucketRisk::SoftDeletes));
        let reason = Error::new(Kind::Refused, "Azure shows them only through its management API");
        review.unreadable.push(("lifecycle rules and versioning", reason));
        review
    }

    fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }
}

impl fmt::Display for AzureStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.location.to_string().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Location, conformance::tests::required_env};

    #[tokio::test]
    #[ignore = "needs Azurite: run make test"]
    async fn soft_delete_is_found() {
        let url = format!("az://{}", required_env("COLDLOG_TEST_AZURE_CONTAINER"));
        let settings = StoreSettings::at(Location::parse(&url).unwrap());
        let Location::Azure(location) = &settings.location else { unreachable!() };
        let store = AzureStore::new(location, &settings, RetryPolicy::new(settings.request_timeout)).await.unwrap();
        let url = rest::url(&store.access.endpoint, [""], &[("restype", "service"), ("comp", "properties")]);
        for (policy, expected) in [
            ("<Enabled>true</Enabled><Days>14</Days>", vec![BucketRisk::SoftDeletes(14)]),
            ("<Enabled>false</Enabled>", vec![]),
        ] {
            let body = format!(
                "<StorageServiceProperties><DeleteRetentionPolicy>{policy}</DeleteRetentionPolicy></StorageServiceProperties>"
            );
            assert!(store.send(rest::request(Method::PUT, &url), body.into()).await.unwrap().is_ok());
            let review = store.review_bucket().await;
            assert_eq!((review.checked, review.risks), (vec!["soft delete"], expected));
        }
    }
}
