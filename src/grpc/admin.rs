//! `Admin`, for operators.

use std::time::Duration;

use coldlog_api::v1;
use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_core::{
    cluster::{job::job, operate::Operator, status},
    control::{Seek, Target},
};
use coldlog_format::kafka::Topic;
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status};

use super::{Api, Reply, generated::admin_server::Admin, guard::Caller, to_status, translate::partition_message};

impl Api {
    fn operator<T>(&self, request: &Request<T>, comment: &str) -> Result<Operator<'_>, Status> {
        let name = format!("{} through {}", Caller::of(request)?.name(), self.watch.name());
        Ok(Operator { node: &self.node, name, comment: comment.into(), mirror: false })
    }
}

fn topic(name: Option<String>) -> Result<Option<Topic>> {
    name.as_deref().map(Topic::new).transpose().context("topic")
}

/// What is a wrong flag on the command line is a wrong field here.
fn changed(change: Result<v1::Change>) -> Reply<v1::Change> {
    let as_invalid = |error: Error| if error.kind == Kind::Config { error.with_kind(Kind::Invalid) } else { error };
    Ok(Response::new(change.map_err(as_invalid).map_err(to_status)?))
}

#[tonic::async_trait]
impl Admin for Api {
    type GetHistoryStream = BoxStream<'static, Result<v1::Change, Status>>;

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::GetStatusResponse> {
        let activity = &self.node.uploader.activity;
        let uploads = activity.running().into_iter().map(|upload| v1::RunningUpload {
            partition: Some(partition_message(&upload.partition)),
            start_offset: upload.start_offset,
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
            config_error: self.node.config_error.lock().as_ref().map(ToString::to_string),
        }))
    }

    async fn get_cluster(&self, _: Request<v1::GetClusterRequest>) -> Reply<v1::Cluster> {
        Ok(Response::new(status::cluster(&self.node, Some(self.watch.heartbeat())).await))
    }

    async fn set_policy(&self, request: Request<v1::SetPolicyRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        changed(operator.set(Target::of(request.sidecars), &request.r#match, request.settings, request.confirmed).await)
    }

    async fn unset_policy(&self, request: Request<v1::UnsetPolicyRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        changed(operator.unset(Target::of(request.sidecars), &request.r#match, request.keys, request.confirmed).await)
    }

    async fn get_history(&self, _: Request<v1::GetHistoryRequest>) -> Reply<Self::GetHistoryStream> {
        let state = self.node.control.refresh().await.map_err(to_status)?;
        let changes: Vec<_> = state.records.iter().map(|(id, record)| Ok(record.message(id))).collect();
        Ok(Response::new(stream::iter(changes).boxed()))
    }

    async fn pause(&self, request: Request<v1::PauseRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        changed(
            operator
                .of_mirrors(request.mirror)
                .pause(
                    topic(request.topic).map_err(to_status)?,
                    &request.reason,
                    request.duration_ms.map(Duration::from_millis),
                )
                .await,
        )
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        let from = Some(&request.from).filter(|from| !from.is_empty()).map(|from| Seek::parse(from)).transpose();
        changed(
            async { operator.of_mirrors(request.mirror).resume(topic(request.topic)?, from.context("from")?).await }
                .await,
        )
    }

    async fn flush(&self, request: Request<v1::FlushRequest>) -> Reply<v1::Change> {
        let operator = self.operator(&request, &request.get_ref().comment)?;
        let request = request.into_inner();
        changed(operator.of_mirrors(request.mirror).flush(topic(request.topic).map_err(to_status)?).await)
    }

    async fn get_job(&self, request: Request<v1::GetJobRequest>) -> Reply<v1::Job> {
        Ok(Response::new(job(&self.node, &request.into_inner().id).await.map_err(to_status)?))
    }
}
