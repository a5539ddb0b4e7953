//! Azure Blob Storage and ADLS Gen2, both through the Blob API. The store checks each body by CRC-64.

mod address;
mod login;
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

pub use self::{address::Address, login::Login};
use self::{
    login::Access,
    replies::{Failure, Page},
};
use super::{Chunks, Download, Filter, Patience, Store, StoreSettings, Take, parts::send_in_parallel, rest};

/// The most that Azure gives, except where the conformance suite has to span pages.
const PAGE_NAMES: &str = if cfg!(test) { "1000" } else { "5000" };
const CHECKSUM: &str = "x-ms-content-crc64";

pub struct Azure {
    client: rest::Client,
    address: Address,
    access: Access,
    patience: Patience,
}

impl Azure {
    pub async fn new(address: &Address, settings: &StoreSettings, patience: Patience) -> Result<Self> {
        let address = address.clone();
        let settings = settings.clone();
        blocking(move || {
            let login = settings.credentials.map_or_else(Login::from_environment, |file| Login::parse(file.text()))?;
            let access = login.access(&address, settings.endpoint.as_deref())?;
            Ok(Self { client: rest::Client::new(settings.ca.as_deref())?, address, access, patience })
        })
        .await
    }

    fn name(&self, key: &str) -> String {
        format!("{}{key}", self.address)
    }

    fn blob(&self, key: &str, query: &[(&str, &str)]) -> Url {
        let Address { container, prefix, .. } = &self.address;
        rest::url(&self.access.endpoint, format!("{container}/{prefix}{key}").split('/'), query)
    }

    /// The outer error is a request that got no reply.
    async fn send(&self, request: Builder, body: Bytes) -> Result<Result<HttpResponse, Failure>> {
        let mut request = rest::with_body(request, body.into())?;
        let credential = self.access.credentials.get_credential().await.map_err(rest::no_token)?;
        // Signing would panic on it.
        if matches!(&*credential, AzureCredential::BearerToken(token) if HeaderValue::from_str(token).is_err()) {
            bail!(Unavailable, "cannot get credentials: the token is malformed");
        }
        AzureAuthorizer::new(&credential, &self.access.account).try_authorize(&mut request).map_err(rest::no_token)?;
        let reply = self.client.send(request).await?;
        Ok(if reply.status().is_success() { Ok(reply) } else { Err(Failure::of(reply).await) })
    }

    async fn put_blob(&self, key: &str, body: Bytes, only_if_new: bool) -> Result<()> {
        let url = self.blob(key, &[]);
        let checksum = STANDARD.encode(crc64(&body));
        let send = || async {
            let request = rest::request(Method::PUT, &url).header("x-ms-blob-type", "BlockBlob");
            let request = if only_if_new { request.header(header::IF_NONE_MATCH, "*") } else { request };
            match self.send(request.header(CHECKSUM, &checksum), body.clone()).await? {
                Err(failure) if only_if_new && matches!(&*failure.code, "BlobAlreadyExists" | "ConditionNotMet") => {
                    Ok(())
                }
                reply => expect_status(&reply?, 201),
            }
        };
        self.patience.retry(send).await.context(self.name(key))
    }

    /// Committing a blob discards every other upload's blocks. So a block is named by its place and its content: a
    /// second upload of the same bytes then finds its blocks among the committed ones, and one of other bytes can
    /// fail but never mix. Azure itself removes blocks that stay uncommitted for a week.
    async fn put_block(&self, key: &str, at: usize, body: Bytes) -> Result<String> {
        let checksum = crc64(&body);
        let id = STANDARD.encode([&(at as u32).to_be_bytes()[..], &checksum].concat());
        let url = self.blob(key, &[("comp", "block"), ("blockid", &id)]);
        let send = || async {
            let request = rest::request(Method::PUT, &url).header(CHECKSUM, STANDARD.encode(checksum));
            expect_status(&self.send(request, body.clone()).await??, 201)
        };
        self.patience.retry(send).await.context(format!("{}: part {}", self.name(key), at + 1))?;
        Ok(id)
    }

    async fn get_blob(&self, key: &str, range: Option<&Range<u64>>) -> Result<Download> {
        let url = self.blob(key, &[]);
        match self.send(rest::ranged(&url, range), Bytes::new()).await? {
            Err(failure) if failure.code == "InvalidRange" => {
                let head = self.send(rest::request(Method::HEAD, &url), Bytes::new()).await??;
                Ok(Download { body: stream::empty().boxed(), ..rest::download(head, None)? })
            }
            reply => rest::download(reply?, range),
        }
    }

    async fn list_page(&self, prefix: &str, marker: &str) -> Result<Page> {
        let mut query = vec![("restype", "container"), ("comp", "list"), ("delimiter", "/")];
        query.extend([("maxresults", PAGE_NAMES), ("prefix", prefix), ("marker", marker)]);
        query.retain(|(_, value)| !value.is_empty());
        let url = rest::url(&self.access.endpoint, [self.address.container.as_str()], &query);
        let reply = self.send(rest::request(Method::GET, &url), Bytes::new()).await??;
        Page::parse(&rest::document(reply).await?)
    }

    /// A hierarchical account has an order of its own, so `Filter::After` cannot skip anything.
    async fn list_folder(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        let full = format!("{}{folder}", self.address.prefix);
        let prefix = if let Filter::StartingWith(start) = filter { format!("{full}{start}") } else { full.clone() };
        let mut marker = String::new();
        loop {
            let page = self.patience.retry(|| self.list_page(&prefix, &marker)).await?;
            let previous = std::mem::replace(&mut marker, page.next_marker.clone());
            for key in page.keys() {
                filter.offer(rest::inside(&full, &key)?, take);
            }
            if marker.is_empty() {
                return Ok(());
            } else if marker == previous {
                bail!(Unavailable, "the listing does not advance");
            }
        }
    }
}

fn crc64(body: &[u8]) -> [u8; 8] {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, body).to_le_bytes()
}

/// Any other success comes from something that is not the store.
fn expect_status(reply: &HttpResponse, status: u16) -> Result<()> {
    if reply.status() == status {
        return Ok(());
    }
    Err(Error::new(
        Kind::Unavailable,
        format!("HTTP {}, where the store would answer {status}", reply.status().as_u16()),
    ))
}

#[async_trait]
impl Store for Azure {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.put_blob(key, body, false).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.put_blob(key, body, true).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        let ids = send_in_parallel(parts, |at, part| self.put_block(key, at, part)).await?;
        let blocks: String = ids.iter().map(|id| format!("<Latest>{id}</Latest>")).collect();
        let list = Bytes::from(format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>"));
        let url = self.blob(key, &[("comp", "blocklist")]);
        let send = || async { expect_status(&self.send(rest::request(Method::PUT, &url), list.clone()).await??, 201) };
        self.patience.retry(send).await.context(format!("{}: completing the upload", self.name(key)))
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        self.get_blob(key, range.as_ref()).await.context(self.name(key))
    }

    async fn list_each(&self, folder: &str, filter: Filter<'_>, take: Take<'_>) -> Result<()> {
        self.list_folder(folder, filter, take).await.context(self.name(folder))
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let url = self.blob(key, &[]);
        let send = || async {
            match self.send(rest::request(Method::DELETE, &url), Bytes::new()).await? {
                Err(failure) if failure.is_absent() => Ok(()),
                reply => expect_status(&reply?, 202),
            }
        };
        self.patience.retry(send).await.context(self.name(key))
    }

    fn patience(&self) -> Patience {
        self.patience
    }
}

impl fmt::Display for Azure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name("").trim_end_matches('/'))
    }
}
