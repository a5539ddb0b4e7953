//! Lists the supported Kafka APIs, and parses their requests.

use std::ops::RangeInclusive;

use bytes::{Buf, Bytes};
use coldlog_common::error::{Result, bail};
use kafka_protocol::{
    ResponseError,
    messages::{ApiKey, ApiVersionsResponse, RequestHeader, api_versions_response::ApiVersion},
    protocol::{Decodable, Encodable},
};

use crate::wire::{self, Reply};

/// The `isolation_level` of a `read_committed` consumer.
pub const READ_COMMITTED: i8 = 1;
/// The memory for one element of an array in a request, and for the element of the response that answers it.
const BYTES_PER_ELEMENT: usize = 256;

struct SupportedApi {
    key: ApiKey,
    name: &'static str,
    versions: RangeInclusive<i16>,
}

macro_rules! supported_apis {
    ($($api:ident $versions:expr,)*) => { &[$(SupportedApi { key: ApiKey::$api, name: stringify!($api), versions: $versions }),*] };
}

/// The supported APIs and their versions.
///
/// Metadata goes up to version 9, from which clients trust the leader epochs in it. Fetch must end before its flexible
/// versions, because `Reply::with_open_field` cannot write their lengths.
const SUPPORTED_APIS: &[SupportedApi] = supported_apis![
    ApiVersions 0..=3,
    SaslHandshake 0..=1,
    SaslAuthenticate 0..=1,
    Metadata 0..=9,
    DescribeConfigs 1..=3,
    ListOffsets 1..=5,
    OffsetForLeaderEpoch 2..=3,
    Fetch 4..=11,
    FindCoordinator 0..=2,
    JoinGroup 0..=5,
    SyncGroup 0..=3,
    Heartbeat 0..=3,
    LeaveGroup 0..=3,
    OffsetCommit 2..=7,
    OffsetFetch 1..=5,
    DescribeGroups 0..=4,
    ListGroups 0..=2,
    DeleteGroups 0..=1,
    // The APIs below are advertised, but their requests are always refused. Produce must be advertised, because
    // librdkafka reads magic 2 batches only from a server that offers Produce 3.
    Produce 3..=8,
    InitProducerId 0..=1,
    CreateTopics 2..=4,
    DeleteTopics 1..=3,
    CreatePartitions 0..=1,
    DeleteRecords 0..=1,
    AlterConfigs 0..=1,
    IncrementalAlterConfigs 0..=0,
];

/// A request whose header is decoded, and whose body is not yet.
#[derive(Clone)]
pub struct Request {
    pub api: ApiKey,
    pub api_name: &'static str,
    header: RequestHeader,
    body: Bytes,
}

impl Request {
    pub fn parse(mut frame: Bytes) -> Result<Self> {
        let Some(mut start) = frame.get(..8) else { bail!(Invalid, "a frame is too short for a request") };
        let key = start.get_i16();
        let version = start.get_i16();
        let correlation_id = start.get_i32();
        let api = SUPPORTED_APIS.iter().find(|api| api.key as i16 == key);
        let Some(api) = api.filter(|api| api.versions.contains(&version) || api.key == ApiKey::ApiVersions) else {
            bail!(Invalid, "version {version} of API {key} is not supported");
        };
        let header = if api.versions.contains(&version) {
            wire::decode(&mut frame, api.key.request_header_version(version))?
        } else {
            // A newer client still gets an ApiVersions response, which tells it the versions that it can use.
            RequestHeader::default().with_correlation_id(correlation_id).with_request_api_version(-1)
        };
        Ok(Self { api: api.key, api_name: api.name, header, body: frame })
    }

    /// Returns true if the handler may wait for a long time, and so must be cancelled when the client disconnects.
    pub fn can_wait_long(&self) -> bool {
        matches!(self.api, ApiKey::Fetch | ApiKey::JoinGroup | ApiKey::SyncGroup)
    }

    /// Returns true if the handler waits for other clients' requests, which must be able to get memory meanwhile. The
    /// coordinator has its own limit on the data that it keeps.
    pub fn waits_for_other_clients(&self) -> bool {
        matches!(self.api, ApiKey::JoinGroup | ApiKey::SyncGroup)
    }

    /// Returns true if the request's size does not limit that of its response. Such a request changes nothing, so it can
    /// be answered twice.
    pub fn can_have_large_response(&self) -> bool {
        use ApiKey::{DescribeGroups, ListGroups, Metadata, OffsetFetch};
        matches!(self.api, Metadata | OffsetFetch | DescribeGroups | ListGroups)
    }

    pub fn client_id(&self) -> &str {
        self.header.client_id.as_deref().unwrap_or_default()
    }

    /// Returns the API version, or -1 for an ApiVersions request whose version is not supported.
    pub fn version(&self) -> i16 {
        self.header.request_api_version
    }

    /// Decodes the body. It can be called only once.
    pub fn body<T: Decodable>(&mut self) -> Result<T> {
        wire::decode(&mut std::mem::take(&mut self.body), self.version())
    }

    /// Decodes the body and frees the header, for a handler that waits.
    pub fn into_body<T: Decodable>(mut self) -> Result<T> {
        self.body()
    }

    /// Returns a reply that has only its header.
    pub fn empty_reply(&self) -> Result<Reply> {
        let version = self.version().max(0);
        Reply::new(self.header.correlation_id, self.api.response_header_version(version), version)
    }

    pub fn reply(&self, body: impl Encodable) -> Result<Reply> {
        self.empty_reply()?.with(&body)
    }
}

/// Returns the most memory that a request with a frame of `size` bytes takes, together with its decoded form and its
/// response. The record batches of a fetch have their own budget, and a larger response is added once it is known.
pub fn memory_needed(api_key: i16, size: usize) -> usize {
    // An array's element can be one field of 2 bytes. Those of a fetch that take much memory have 16 bytes or more.
    let elements = if api_key == ApiKey::Fetch as i16 { size / 5 } else { size / 2 };
    size + elements.min(wire::MAX_FIELDS) * BYTES_PER_ELEMENT
}

/// Builds the ApiVersions response, which lists the supported APIs even if the request's own version is not supported.
pub fn api_versions(is_supported_version: bool) -> ApiVersionsResponse {
    let apis = SUPPORTED_APIS.iter().map(|api| {
        ApiVersion::default()
            .with_api_key(api.key as i16)
            .with_min_version(*api.versions.start())
            .with_max_version(*api.versions.end())
    });
    let error_code = if is_supported_version { 0 } else { ResponseError::UnsupportedVersion.code() };
    ApiVersionsResponse::default().with_error_code(error_code).with_api_keys(apis.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_protocol_library_knows_every_supported_version() {
        for SupportedApi { key: api, name, versions } in SUPPORTED_APIS {
            let known = api.valid_versions();
            assert!(known.min <= *versions.start() && *versions.end() <= known.max, "{name}");
        }
    }
}
