//! A read-only Kafka endpoint over the archive. docs/replay.md is its reference.
//!
//! It writes nothing but groups' offsets. Each connection has one request in hand at a time, as on a broker.

mod connection;
mod dispatch;
mod encrypted;
mod fetch;
mod groups;
mod login;
mod metadata;
mod metrics;
mod nodes;
mod offsets;
mod refusals;
mod requests;
mod room;
mod topics;
mod wire;

use std::{sync::Arc, time::Duration};

use coldlog_common::error::{Error, Kind};
use coldlog_core::{
    auth::{Connections, complain, log_data_loss},
    metrics::Stage,
    node::Node,
};
use coldlog_format::kafka::Uuid;
use coldlog_store::Store;
use kafka_protocol::ResponseError;
pub use nodes::Nodes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use self::{
    groups::Groups,
    metrics::{Metrics, Refusal},
    room::Room,
    topics::Topics,
};

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
const REQUEST_ROOM: u64 = 16 << 20;
/// For the stores, the cache and the rest.
const SPARE_FILES: u64 = 512;

/// What a client is told of one topic, partition or group.
type Answer<T> = Result<T, ResponseError>;

pub struct Settings {
    pub archive_id: Uuid,
    pub nodes: Nodes,
    pub group_store: Option<Arc<dyn Store>>,
    pub skip_gaps: bool,
    /// Whether encrypted topics are served although the configuration has no clients who could log in.
    pub allows_anonymous: bool,
    pub max_connections: usize,
}

pub struct Endpoint {
    node: Arc<Node>,
    settings: Settings,
    topics: Topics,
    groups: Groups,
    connections: Connections,
    /// For large requests, and for the records of replies.
    request_room: Room,
    reply_room: Room,
    metrics: Metrics,
}

impl Endpoint {
    pub fn new(node: Arc<Node>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            topics: Topics::new(node.clone()),
            groups: Groups::new(node.archive.clone(), settings.archive_id, settings.group_store.clone()),
            connections: Connections::new(affordable_connections(settings.max_connections)),
            request_room: Room::new(REQUEST_ROOM),
            reply_room: Room::new(node.config().cache.memory / 4),
            metrics: Metrics::default(),
            node,
            settings,
        })
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let accept = async {
            loop {
                match listener.accept().await.map(|accepted| (accepted, self.connections.admit())) {
                    Ok(((stream, peer), Some(seat))) => {
                        drop(tokio::spawn(connection::serve(self.clone(), stream, peer, seat)))
                    }
                    Ok(((_, peer), None)) => {
                        self.metrics.refuse(Refusal::Limit, format_args!("refused {peer}: --max-connections are open"));
                    }
                    Err(error) => {
                        complain(format_args!("cannot accept a connection: {error}"));
                        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    }
                }
            }
        };
        tokio::join!(accept, self.groups.keep_time());
    }

    /// The protocol has no room for the reason, so the log gets it.
    fn read_failure(&self, error: &Error) -> ResponseError {
        let code = match error.kind {
            Kind::OutOfRange => return ResponseError::OffsetOutOfRange,
            // A consumer hands this one to its application. "Out of range" would have it skip or repeat in silence.
            Kind::NotFound | Kind::DataLoss => ResponseError::CorruptMessage,
            // Every version of every client knows to try again after it.
            _ if error.is_transient() => ResponseError::NotLeaderOrFollower,
            _ => ResponseError::UnknownServerError,
        };
        self.node.metrics.note_error(Stage::Lookup, None, error);
        match error.kind {
            Kind::NotFound => {
                self.metrics.count_refusal(Refusal::Gap);
                log_data_loss(format_args!("{error}; seek past it, or use --skip-gaps"));
            }
            // A lost index and a missing key are refusals.
            Kind::DataLoss | Kind::Refused => log_data_loss(format_args!("cannot read for a client: {error}")),
            _ if error.is_transient() => complain(format_args!("cannot read for a client at present: {error}")),
            _ => complain(format_args!("cannot read for a client: {error}")),
        }
        code
    }
}

fn code_of<T>(answer: &Answer<T>) -> i16 {
    answer.as_ref().err().map_or(0, ResponseError::code)
}

/// Raises the limit on open files as far as need be, or as far as it goes.
fn affordable_connections(wanted: usize) -> usize {
    let limit = getrlimit(Resource::Nofile);
    let needed = wanted as u64 + SPARE_FILES;
    if limit.current.is_some_and(|current| current < needed) {
        let current = Some(limit.maximum.unwrap_or(needed).min(needed));
        let _it_is_read_back = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
    match getrlimit(Resource::Nofile).current.filter(|files| *files < needed) {
        Some(files) => {
            let most = files.saturating_sub(SPARE_FILES).max(files / 2) as usize;
            tracing::warn!("the limit of {files} open files allows only {most} connections");
            most.min(wanted)
        }
        None => wanted,
    }
}
