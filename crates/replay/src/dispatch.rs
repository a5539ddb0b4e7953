//! Which code answers each request.

use bytes::Bytes;
use coldlog_common::error::{Result, bail};
use kafka_protocol::messages::{ApiKey, ProduceRequest};

use super::{
    connection::Session,
    login::Permit,
    metrics::Refusal,
    refusals,
    requests::{Request, api_versions},
    wire::Reply,
};

impl Session {
    /// An error closes the connection.
    pub async fn answer(&mut self, mut request: Request) -> Result<Reply> {
        self.endpoint.metrics.note_request(request.name);
        let config = self.endpoint.node.config();
        let version = request.version();
        match request.api {
            ApiKey::ApiVersions => request.reply(api_versions(version >= 0)),
            ApiKey::SaslHandshake => {
                let body = request.body()?;
                request.reply(self.login.shake_hands(&config.access, body, version))
            }
            ApiKey::SaslAuthenticate => {
                let body = request.body()?;
                request.reply(self.login.authenticate(&config.access, body).await)
            }
            _ => {
                let permit = self.login.permit(config, self.endpoint.settings.allows_anonymous)?;
                self.seat.keep();
                self.answer_permitted(request, &permit).await
            }
        }
    }

    pub async fn log_in_bare(&mut self, frame: Bytes) -> Result<Reply> {
        self.login.step(&self.endpoint.node.config().access, frame).await.map(Reply::bare)
    }

    async fn answer_permitted(&mut self, mut request: Request, permit: &Permit) -> Result<Reply> {
        let endpoint = &self.endpoint;
        let version = request.version();
        let reply = request.empty_reply()?;
        match request.api {
            ApiKey::Metadata => reply.with(&endpoint.metadata(permit, request.body()?, version).await?),
            ApiKey::DescribeConfigs => reply.with(&endpoint.describe_configs(permit, request.body()?).await),
            ApiKey::ListOffsets => reply.with(&endpoint.list_offsets(permit, request.body()?).await),
            ApiKey::Fetch => self.fetcher.fetch(endpoint, permit, request.body()?, reply).await,
            ApiKey::FindCoordinator => reply.with(&endpoint.find_coordinator(permit, request.body()?)),
            ApiKey::JoinGroup => {
                let client = (request.header.client_id.as_deref().unwrap_or_default().to_owned(), self.peer.ip());
                let body = request.body_for_group()?;
                // It is a slice of the frame.
                drop(request);
                reply.with(&endpoint.join_group(permit, body, client, version).await)
            }
            ApiKey::SyncGroup => {
                let body = request.body_for_group()?;
                drop(request);
                reply.with(&endpoint.sync_group(permit, body).await)
            }
            ApiKey::Heartbeat => {
                let body = request.body()?;
                endpoint.notice_growth(permit, &body, self.opened)?;
                reply.with(&endpoint.heartbeat(permit, body))
            }
            ApiKey::LeaveGroup => reply.with(&endpoint.leave_group(permit, request.body()?, version)),
            ApiKey::OffsetCommit => reply.with(&endpoint.commit_offsets(permit, request.body()?).await),
            ApiKey::OffsetFetch => reply.with(&endpoint.fetch_offsets(permit, request.body()?).await),
            ApiKey::DescribeGroups => reply.with(&endpoint.describe_groups(permit, request.body()?).await),
            ApiKey::ListGroups => reply.with(&endpoint.list_groups(permit).await),
            ApiKey::DeleteGroups => reply.with(&endpoint.delete_groups(permit, request.body()?).await),
            _ => self.refuse_write(request, reply),
        }
    }

    fn refuse_write(&self, mut request: Request, reply: Reply) -> Result<Reply> {
        let name = request.name;
        let peer = self.peer;
        self.endpoint.metrics.refuse(Refusal::Write, format_args!("refused {name} of {peer}: {}", refusals::WHY));
        match request.api {
            ApiKey::Produce => match request.body::<ProduceRequest>()? {
                // Closing is the only way to tell a producer that expects no reply.
                body if body.acks == 0 => bail!(Refused, "{}", refusals::WHY),
                body => reply.with(&refusals::produce(body)),
            },
            ApiKey::InitProducerId => reply.with(&refusals::init_producer_id()),
            ApiKey::CreateTopics => reply.with(&refusals::create_topics(request.body()?)),
            ApiKey::DeleteTopics => reply.with(&refusals::delete_topics(request.body()?)),
            ApiKey::CreatePartitions => reply.with(&refusals::create_partitions(request.body()?)),
            ApiKey::DeleteRecords => reply.with(&refusals::delete_records(request.body()?)),
            ApiKey::AlterConfigs => reply.with(&refusals::alter_configs(request.body()?)),
            ApiKey::IncrementalAlterConfigs => reply.with(&refusals::incremental_alter_configs(request.body()?)),
            _ => bail!(Invalid, "{name} is not spoken here"),
        }
    }
}
