//! Checks that the replay endpoint's request parser never panics, and never allocates for data that a frame only
//! claims.

use bytes::Bytes;
use coldlog_common::error::{Kind, Result};
use kafka_protocol::messages::*;

use super::requests::Request;

/// Parses a frame that has no length prefix. libFuzzer itself checks the size of each allocation.
pub fn requests(frame: &[u8]) {
    let parsed = Request::parse(Bytes::copy_from_slice(frame)).and_then(parse_body);
    assert!(parsed.err().is_none_or(|error| error.kind == Kind::Invalid));
}

fn parse_body(mut request: Request) -> Result<()> {
    macro_rules! bodies {
        ($($api:ident $body:ty,)*) => {
            match request.api {
                $(ApiKey::$api => request.body::<$body>().map(drop),)*
                // The endpoint does not decode the bodies of these requests.
                ApiKey::ApiVersions | ApiKey::ListGroups | ApiKey::InitProducerId => Ok(()),
                other => panic!("the endpoint supports {other:?}, so add it to this list"),
            }
        };
    }
    request.empty_reply().expect("a parsed request must have a reply header");
    bodies![
        SaslHandshake SaslHandshakeRequest,
        SaslAuthenticate SaslAuthenticateRequest,
        Metadata MetadataRequest,
        DescribeConfigs DescribeConfigsRequest,
        ListOffsets ListOffsetsRequest,
        Fetch FetchRequest,
        FindCoordinator FindCoordinatorRequest,
        JoinGroup JoinGroupRequest,
        SyncGroup SyncGroupRequest,
        Heartbeat HeartbeatRequest,
        LeaveGroup LeaveGroupRequest,
        OffsetCommit OffsetCommitRequest,
        OffsetFetch OffsetFetchRequest,
        DescribeGroups DescribeGroupsRequest,
        DeleteGroups DeleteGroupsRequest,
        Produce ProduceRequest,
        CreateTopics CreateTopicsRequest,
        DeleteTopics DeleteTopicsRequest,
        CreatePartitions CreatePartitionsRequest,
        DeleteRecords DeleteRecordsRequest,
        AlterConfigs AlterConfigsRequest,
        IncrementalAlterConfigs IncrementalAlterConfigsRequest,
    ]
}
