//! Starts `coldlog serve` and connects a gRPC client to it.

use coldlog::v1::LogSource;
use tonic::Status;

use super::{
    client::Client,
    kafka::{
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    node::Node,
    process::Running,
    proxy::Injection,
};

pub type Sidecar = Running<Client>;

impl Sidecar {
    pub async fn start(node: Node, flags: &[&str]) -> Self {
        let running = Running::spawn(node, "serve", flags).await;
        let address = match running.addresses.listen.strip_prefix("unix:") {
            Some(socket) => format!("unix:{}", running.node.root().join(socket).display()),
            None => format!("http://{}", running.addresses.listen),
        };
        running.with_client(Client::connect(address).await)
    }

    /// Makes a call, kills the sidecar as soon as one of its store requests hits `fault`, and then lifts the fault.
    pub async fn kill_at<T>(self, fault: Injection, call: impl AsyncFnOnce(Client) -> Result<T, Status>) -> Node {
        let (result, node) = tokio::join!(call(Client::clone(&self)), async {
            fault.await_hits(1).await;
            self.kill().await
        });
        assert!(result.is_err(), "the call succeeded although the sidecar was killed");
        node
    }

    /// Writes the segment into the log dir, for an upload by path.
    pub fn on_disk(&self, segment: &Segment) -> LogSource {
        file_source(&write_segment(&self.node.log_dir(), segment))
    }
}
