//! The sidecar's gRPC server. Its services validate and convert messages, and leave the work to the core crate.

mod accept;
mod admin;
mod authorization;
mod listen;
mod lookups;
mod memory_socket;
mod restores;
mod segments;
mod tiering;
mod translate;

use std::{sync::Arc, time::Duration};

use coldlog_common::{
    error::{Error, Kind, Result, with_causes},
    memory_budget::MemoryBudget,
};
use coldlog_core::{metrics::Stage, node::Node, sidecar::SidecarMonitor, upload::LogDirs};
use coldlog_format::kafka::{ClusterId, Topic};
pub use listen::{Address, Listener};
pub use memory_socket::MemorySocket;
use tonic::{Code, Status, service::Routes, transport::Server};

use self::generated::{admin_server::AdminServer, segments_server::SegmentsServer, tiering_server::TieringServer};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/coldlog.v1.rs"));
}

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.descriptors"));
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// The size limit of a health check request. It is small, because health checks need no credentials.
const MAX_HEALTH_REQUEST_BYTES: usize = 1 << 10;
const MAX_CALLS_PER_CONNECTION: u32 = 512;
/// The HTTP/2 flow control window of one stream. It limits how much of a streamed upload is buffered while the upload
/// waits for an upload slot.
const STREAM_WINDOW: u32 = 2 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(60);

type Reply<T> = Result<tonic::Response<T>, Status>;

/// The state that the `Tiering`, `Segments` and `Admin` services share.
#[derive(Clone)]
struct Services {
    node: Arc<Node>,
    monitor: Arc<SidecarMonitor>,
    log_dirs: LogDirs,
    fetch_memory: Arc<MemoryBudget>,
}

/// Serves gRPC calls until `stop` completes and the calls in flight have finished.
pub async fn serve(
    watch: Arc<SidecarMonitor>,
    log_dirs: LogDirs,
    listener: Listener,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let failed = |error: &dyn std::error::Error| Error::new(Kind::Unavailable, with_causes(error));
    let node = watch.node.clone();
    let api = Services {
        node: node.clone(),
        monitor: watch,
        log_dirs,
        fetch_memory: Arc::new(MemoryBudget::new(tiering::FETCH_MEMORY_BYTES)),
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TieringServer<Services>>().await;
    reporter.set_serving::<SegmentsServer<Services>>().await;
    reporter.set_serving::<AdminServer<Services>>().await;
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
        .layer(axum::middleware::from_fn_with_state(node.clone(), authorization::authorize));
    Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW)
        // The connection's window must be as large as all streams' windows together. Otherwise the buffered bytes of
        // waiting uploads could fill it, and starve the running uploads.
        .initial_connection_window_size(STREAM_WINDOW * MAX_CALLS_PER_CONNECTION)
        .max_frame_size(1 << 20)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_INTERVAL))
        .add_routes(routes.into())
        .serve_with_incoming_shutdown(accept::connections(listener, node), stop)
        .await
        .map_err(|error| failed(&error))
}

impl Services {
    /// Checks that the caller's cluster may write, runs a delete, and counts a failure.
    ///
    /// It first brings the policy up to date, since the policy says how long deleted data is kept.
    async fn run_delete(
        &self,
        cluster: Option<ClusterId>,
        topic: &Topic,
        delete: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let deleted = async {
            tokio::try_join!(self.node.control.recent_state(), self.monitor.admit_writer(cluster))?;
            delete.await
        };
        let deleted = deleted.await;
        deleted.inspect_err(|error| self.node.metrics.record_error(Stage::Delete, Some(topic), error))
    }

    /// Counts a failed lookup, and returns the result unchanged.
    fn record_lookup<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.node.metrics.record_error(Stage::Lookup, None, error))
    }
}

/// Runs the body of an RPC, and converts its result to a gRPC response or status.
async fn respond<T>(body: impl Future<Output = Result<T>>) -> Reply<T> {
    body.await.map(tonic::Response::new).map_err(to_status)
}

/// Logs an error, and converts it to its gRPC status.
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
        _ if error.kind == Kind::Deferred => tracing::debug!(%error, "an upload was deferred"),
        Code::DataLoss => tracing::error!(%error, "a call failed"),
        Code::NotFound | Code::OutOfRange | Code::PermissionDenied => tracing::debug!(%error, "a call failed"),
        _ => tracing::warn!(%error, "a call failed"),
    }
    // The message is truncated because it is sent in a header. If the headers exceed a few KiB, clients discard the
    // whole response, including its status code.
    let message = error.to_string();
    Status::new(code, &message[..message.floor_char_boundary(2000)])
}
