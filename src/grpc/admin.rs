//! `Admin`, for operators.

use coldlog::v1;
use tonic::{Request, Response};

use super::{Api, Reply, generated::admin_server::Admin, translate::partition_message};

#[tonic::async_trait]
impl Admin for Api {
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
}
