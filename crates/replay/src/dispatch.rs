//! Routes each request of an authenticated client to its handler.

use std::{net::SocketAddr, sync::Arc};

use coldlog_common::error::Result;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;

use crate::{
    archive_reader::ArchiveReader,
    epoch_end_offsets::epoch_end_offsets,
    fetch::{ClientIdentity, FetchHandler, FetchState},
    groups::{ClientInfo, Coordinator},
    list_offsets::list_offsets,
    metadata::MetadataHandler,
    metrics::{RefusalCause, ReplayMetrics},
    permissions::Permissions,
    read_only,
    requests::Request,
    wire::Reply,
};

/// The state that handlers keep for one connection between its requests.
pub struct Session {
    peer: SocketAddr,
    opened_at: Instant,
    fetch: FetchState,
}

/// The request handlers.
pub struct Dispatcher {
    pub metadata: MetadataHandler,
    pub fetch: FetchHandler,
    pub coordinator: Arc<Coordinator>,
    pub archive: Arc<ArchiveReader>,
    pub metrics: Arc<ReplayMetrics>,
}

impl Dispatcher {
    pub fn new_session(&self, peer: SocketAddr) -> Session {
        Session { peer, opened_at: Instant::now(), fetch: self.fetch.new_state() }
    }

    /// Handles one request. An error closes the connection.
    pub async fn dispatch(
        &self,
        mut request: Request,
        permissions: &Permissions,
        session: &mut Session,
    ) -> Result<Reply> {
        let Self { metadata, fetch, coordinator, archive, metrics } = self;
        let version = request.version();
        let reply = request.empty_reply()?;
        match request.api {
            ApiKey::Metadata => reply.with(&metadata.metadata(permissions, request.body()?, version).await?),
            ApiKey::DescribeConfigs => reply.with(&metadata.describe_configs(permissions, request.body()?).await),
            ApiKey::ListOffsets => reply.with(&list_offsets(archive, permissions, request.body()?).await),
            ApiKey::OffsetForLeaderEpoch => {
                let response = epoch_end_offsets(archive, permissions, request.body()?).await;
                let client = ClientIdentity { address: session.peer.ip(), id: request.client_id() };
                session.fetch.note_validation(client, &response);
                reply.with(&response)
            }
            ApiKey::Fetch => {
                let body = request.body()?;
                let client = ClientIdentity { address: session.peer.ip(), id: request.client_id() };
                fetch.fetch(&mut session.fetch, permissions, client, body, reply).await
            }
            ApiKey::FindCoordinator => reply.with(&coordinator.find_coordinator(permissions, request.body()?)),
            ApiKey::JoinGroup => {
                let client = ClientInfo { id: request.client_id().to_owned(), address: session.peer.ip() };
                let body = request.into_body()?;
                reply.with(&coordinator.join_group(permissions, body, client, version).await)
            }
            ApiKey::SyncGroup => {
                let body = request.into_body()?;
                reply.with(&coordinator.sync_group(permissions, body).await)
            }
            ApiKey::Heartbeat => {
                let body = request.body()?;
                coordinator.propagate_topic_changes(permissions, &body, session.opened_at)?;
                reply.with(&coordinator.heartbeat(permissions, body))
            }
            ApiKey::LeaveGroup => reply.with(&coordinator.leave_group(permissions, request.body()?, version)),
            ApiKey::OffsetCommit => reply.with(&coordinator.commit_offsets(permissions, request.body()?).await),
            ApiKey::OffsetFetch => reply.with(&coordinator.fetch_offsets(permissions, request.body()?).await),
            ApiKey::DescribeGroups => reply.with(&coordinator.describe_groups(permissions, request.body()?).await),
            ApiKey::ListGroups => reply.with(&coordinator.list_groups(permissions).await),
            ApiKey::DeleteGroups => reply.with(&coordinator.delete_groups(permissions, request.body()?).await),
            _ => {
                metrics.refuse(
                    RefusalCause::Write,
                    format_args!("refused {} from {}: {}", request.api_name, session.peer, read_only::MESSAGE),
                );
                read_only::refuse(request, reply)
            }
        }
    }
}
