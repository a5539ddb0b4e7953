//! The APIs that are spoken, and the parser of their requests.

use std::ops::RangeInclusive;

use bytes::{Buf, Bytes};
use coldlog_common::error::{Result, bail};
use kafka_protocol::{
    ResponseError,
    messages::{ApiKey, ApiVersionsResponse, RequestHeader, api_versions_response::ApiVersion},
    protocol::{Decodable, Encodable},
};

use super::{
    room::Space,
    wire::{self, Reply},
};

macro_rules! spoken {
    ($($api:ident $versions:expr,)*) => { &[$((ApiKey::$api, stringify!($api), $versions)),*] };
}

/// Each ends before its flexible versions: see `wire`. With Metadata 9, clients would also check leader epochs.
const SPOKEN: &[(ApiKey, &str, RangeInclusive<i16>)] = spoken![
    ApiVersions 0..=3,
    SaslHandshake 0..=1,
    SaslAuthenticate 0..=1,
    Metadata 0..=8,
    DescribeConfigs 1..=3,
    ListOffsets 1..=5,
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
    // Always refused. librdkafka reads the present record format only from a server that offers Produce 3.
    Produce 3..=8,
    InitProducerId 0..=1,
    CreateTopics 2..=4,
    DeleteTopics 1..=3,
    CreatePartitions 0..=1,
    DeleteRecords 0..=1,
    AlterConfigs 0..=1,
    IncrementalAlterConfigs 0..=0,
];

pub struct Request {
    pub api: ApiKey,
    pub name: &'static str,
    pub header: RequestHeader,
    body: Bytes,
    space: Space,
}

impl Request {
    pub fn parse(mut frame: Bytes, space: Space) -> Result<Self> {
        let Some(mut start) = frame.get(..8) else { bail!(Invalid, "a frame is too short for a request") };
        let key = start.get_i16();
        let version = start.get_i16();
        let correlation_id = start.get_i32();
        let (api, name, header) = match SPOKEN.iter().find(|(api, ..)| *api as i16 == key) {
            Some((api, name, versions)) if versions.contains(&version) => {
                (*api, *name, wire::decode(&mut frame, api.request_header_version(version))?)
            }
            // A newer client is told which versions there are.
            Some((api @ ApiKey::ApiVersions, name, _)) => {
                (*api, *name, RequestHeader::default().with_correlation_id(correlation_id).with_request_api_version(-1))
            }
            _ => bail!(Invalid, "version {version} of API {key} is not spoken here"),
        };
        Ok(Self { api, name, header, body: frame, space })
    }

    /// These are given up when their client leaves.
    pub fn can_wait_long(&self) -> bool {
        matches!(self.api, ApiKey::Fetch | ApiKey::JoinGroup | ApiKey::SyncGroup)
    }

    pub fn version(&self) -> i16 {
        self.header.request_api_version
    }

    pub fn body<T: Decodable>(&mut self) -> Result<T> {
        wire::decode(&mut std::mem::take(&mut self.body), self.version())
    }

    /// For a request that waits on other clients, whose own requests need the room. A group counts what it keeps.
    pub fn body_for_group<T: Decodable>(&mut self) -> Result<T> {
        self.space = Space::default();
        self.body()
    }

    pub fn empty_reply(&self) -> Result<Reply> {
        Reply::to(self.header.correlation_id, self.version().max(0))
    }

    pub fn reply(&self, body: impl Encodable) -> Result<Reply> {
        self.empty_reply()?.with(&body)
    }
}

pub fn api_versions(is_spoken: bool) -> ApiVersionsResponse {
    let apis = SPOKEN.iter().map(|(api, _, versions)| {
        ApiVersion::default()
            .with_api_key(*api as i16)
            .with_min_version(*versions.start())
            .with_max_version(*versions.end())
    });
    let error_code = if is_spoken { 0 } else { ResponseError::UnsupportedVersion.code() };
    ApiVersionsResponse::default().with_error_code(error_code).with_api_keys(apis.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_body_that_is_decoded_is_flexible() {
        for (api, name, versions) in SPOKEN {
            let known = api.valid_versions();
            let newest = *versions.end();
            assert!(known.min <= *versions.start() && newest <= known.max, "{name}");
            assert_eq!(api.response_header_version(newest), 0, "{name}");
            assert!(api.request_header_version(newest) == 1 || *api == ApiKey::ApiVersions, "{name}");
        }
    }
}
