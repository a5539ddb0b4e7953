//! The gRPC services. They translate and call down.

mod accept;
mod admin;
mod guard;
mod listen;
mod lookups;
mod segments;
mod tiering;
mod translate;

use std::{future::Future, sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind, Result, with_causes};
use coldlog_core::{cluster::Watch, metrics::Stage, node::Node, upload::LogDirs};
use coldlog_format::kafka::{ClusterId, Topic};
pub use listen::{Address, Listener};
use tokio::sync::Semaphore;
use tonic::{Code, Status, service::Routes, transport::Server};

use self::generated::{admin_server::AdminServer, segments_server::SegmentsServer, tiering_server::TieringServer};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/coldlog.v1.rs"));
}

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.descriptors"));
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// Anyone may send these.
const MAX_HEALTH_REQUEST_BYTES: usize = 1 << 10;
const MAX_CALLS_PER_CONNECTION: u32 = 512;
/// What a streamed upload can have in memory while it waits for its turn.
const STREAM_WINDOW: u32 = 2 << 20;
const PING_EVERY: Duration = Duration::from_secs(60);

type Reply<T> = Result<tonic::Response<T>, Status>;

#[derive(Clone)]
struct Api {
    node: Arc<Node>,
    watch: Arc<Watch>,
    log_dirs: LogDirs,
    fetch_memory: Arc<Semaphore>,
}

/// Returns once `stop` has come and the calls under way have ended.
pub async fn serve(
    watch: Arc<Watch>,
    log_dirs: LogDirs,
    listener: Listener,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let failed = |error: &dyn std::error::Error| Error::new(Kind::Unavailable, with_causes(error));
    let node = watch.node.clone();
    let api =
        Api { node: node.clone(), watch, log_dirs, fetch_memory: Arc::new(Semaphore::new(tiering::FETCH_MEMORY)) };
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TieringServer<Api>>().await;
    reporter.set_serving::<SegmentsServer<Api>>().await;
    reporter.set_serving::<AdminServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(health.max_decoding_message_size(MAX_HEALTH_REQUEST_BYTES))
        .add_service(reflection().build_v1().map_err(|error| failed(&error))?)
        .add_service(reflection().build_v1alpha().map_err(|error| failed(&error))?)
        .add_service(TieringServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(SegmentsServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(AdminServer::new(api))
        .into_axum_router()
        .layer(axum::middleware::from_fn_with_state(node.clone(), guard::guard));
    Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream's window, or uploads that wait would starve those that run.
        .initial_connection_window_size(STREAM_WINDOW * MAX_CALLS_PER_CONNECTION)
        .max_frame_size(1 << 20)
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_EVERY))
        .add_routes(routes.into())
        .serve_with_incoming_shutdown(accept::connections(listener, node), stop)
        .await
        .map_err(|error| failed(&error))
}

impl Api {
    /// By a policy that is up to date, since it says how long deleted data stays.
    async fn deleting(
        &self,
        cluster: Option<ClusterId>,
        topic: &Topic,
        delete: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let deleted = async {
            tokio::try_join!(self.node.control.current(), self.watch.admit_writer(cluster))?;
            delete.await
        };
        let deleted = deleted.await;
        deleted.inspect_err(|error| self.node.metrics.note_error(Stage::Delete, Some(topic), error))
    }

    fn looked_up<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.node.metrics.note_error(Stage::Lookup, None, error))
    }
}

/// Maps an error to its gRPC status.
fn to_status(error: Error) -> Status {
    let code = match error.kind {
        Kind::Invalid => Code::InvalidArgument,
        Kind::Config | Kind::Refused => Code::FailedPrecondition,
        Kind::Denied => Code::PermissionDenied,
        Kind::NotFound => Code::NotFound,
        Kind::OutOfRange => Code::OutOfRange,
        Kind::Conflict => Code::AlreadyExists,
        Kind::DataLoss => Code::DataLoss,
        Kind::Unavailable | Kind::Deferred => Code::Unavailable,
        Kind::TimedOut => Code::DeadlineExceeded,
        Kind::Busy => Code::ResourceExhausted,
    };
    match code {
        _ if error.kind == Kind::Deferred => tracing::debug!(%error, "an upload was put off"),
        Code::DataLoss => tracing::error!(%error, "a call failed"),
        Code::NotFound | Code::OutOfRange | Code::PermissionDenied => tracing::debug!(%error, "a call failed"),
        _ => tracing::warn!(%error, "a call failed"),
    }
    // Clients drop a reply whose headers pass a few KiB, and the code with it.
    let message = error.to_string();
    Status::new(code, &message[..message.floor_char_boundary(2000)])
}
