//! The `Admin` gRPC service, which offers the operator's commands to programs.

use std::time::Duration;

use coldlog_api::v1;
use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_core::{
    admin::{Operator, flush_job_status},
    control::{Seek, Target},
};
use coldlog_format::kafka::Topic;
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status};

use super::{
    Reply, Services, authorization::Caller, generated::admin_server::Admin, to_status, translate::partition_message,
};

impl Services {
    /// Returns a handle that issues control commands in the name of the authenticated client.
    fn operator<T>(&self, request: &Request<T>, comment: &str) -> Result<Operator<'_>, Status> {
        let author = format!("{} through {}", Caller::of(request)?.name(), self.monitor.name());
        Ok(self.node.operator(author, comment.into()))
    }
}

fn parse_topic(name: Option<String>) -> Result<Option<Topic>> {
    name.as_deref().map(Topic::new).transpose().context("topic")
}

/// Converts the outcome of a control command to a reply. A `Config` error, which means a bad flag on the command line,
/// becomes `Invalid`, because here the value came from a field of the request.
fn to_reply(change: Result<v1::Change>) -> Reply<v1::Change> {
    let as_invalid = |error: Error| if error.kind == Kind::Config { error.with_kind(Kind::Invalid) } else { error };
    Ok(Response::new(change.map_err(as_invalid).map_err(to_status)?))
}

#[tonic::async_trait]
impl Admin for Services {
    type GetHistoryStream = BoxStream<'static, Result<v1::Change, Status>>;

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::GetStatusResponse> {
        let activity = &self.node.uploader.activity;
        let uploads = activity.running().into_iter().map(|upload| v1::RunningUpload {
            partition: Some(partition_message(&upload.partition)),
            start_offset: upload.start_offset.0,
            age_ms: upload.age.as_millis() as u64,
        });
        let failing = activity.failing().into_iter().map(|(partition, failing)| v1::FailingPartition {
            partition: Some(partition_message(&partition)),
            last_error: failing.last_error.to_string(),
            since_ms: failing.since_ms,
        });
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(Response::new(v1::GetStatusResponse {
            version,
            uploads: uploads.collect(),
            failing: failing.collect(),
            config_error: self.node.config_error().map(|error| error.to_string()),
        }))
    }

    async fn get_cluster(&self, _: Request<v1::GetClusterRequest>) -> Reply<v1::Cluster> {
        Ok(Response::new(self.node.status().collect(Some(self.monitor.heartbeat())).await))
    }

    async fn set_policy(&self, request: Request<v1::SetPolicyRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        to_reply(
            operator
                .set_overrides(
                    Target::from_sidecars_flag(request.sidecars),
                    &request.r#match,
                    request.settings,
                    request.confirmed,
                )
                .await,
        )
    }

    async fn unset_policy(&self, request: Request<v1::UnsetPolicyRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        to_reply(
            operator
                .unset_overrides(
                    Target::from_sidecars_flag(request.sidecars),
                    &request.r#match,
                    request.keys,
                    request.confirmed,
                )
                .await,
        )
    }

    async fn get_history(&self, _: Request<v1::GetHistoryRequest>) -> Reply<Self::GetHistoryStream> {
        let state = self.node.control.refresh().await.map_err(to_status)?;
        Ok(Response::new(stream::iter(state.history()).map(Ok).boxed()))
    }

    async fn pause(&self, request: Request<v1::PauseRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        let topic = parse_topic(request.topic).map_err(to_status)?;
        let duration = request.duration_ms.map(Duration::from_millis);
        to_reply(operator.for_mirrors(request.mirror).pause(topic, &request.reason, duration).await)
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        let from = Some(&request.from).filter(|from| !from.is_empty()).map(|from| Seek::parse(from)).transpose();
        to_reply(
            async {
                operator.for_mirrors(request.mirror).resume(parse_topic(request.topic)?, from.context("from")?).await
            }
            .await,
        )
    }

    async fn flush(&self, request: Request<v1::FlushRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        to_reply(operator.for_mirrors(request.mirror).flush(parse_topic(request.topic).map_err(to_status)?).await)
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Reply<v1::Job> {
        let job = flush_job_status(&self.node.archive, &self.node.control, &request.into_inner().id).await;
        Ok(Response::new(job.map_err(to_status)?))
    }
}
