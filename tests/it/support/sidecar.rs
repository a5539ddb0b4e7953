//! A running `coldlog serve`. It dereferences to its gRPC client, and dropping it kills the process.

use std::{fs, ops::Deref, path::PathBuf, process::Stdio, thread};

use coldlog::v1::LogSource;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};
use tonic::Status;

use super::{
    client::Client,
    http,
    kafka::{
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    node::Node,
    proxy::Injection,
    wait::{bounded, until},
};

pub struct Sidecar {
    process: Child,
    client: Client,
    pub addresses: Addresses,
    pub stderr: Stderr,
    pub node: Node,
}

#[derive(Deserialize)]
pub struct Addresses {
    pub listen: String,
    pub http: Option<String>,
}

/// The process's log, which a failing test prints.
pub struct Stderr(PathBuf);

impl Stderr {
    pub fn text(&self) -> String {
        fs::read_to_string(&self.0).unwrap_or_default()
    }
}

impl Drop for Stderr {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- {} ---\n{}", self.0.display(), self.text());
        }
    }
}

impl Sidecar {
    pub async fn start(node: Node, flags: &[&str]) -> Self {
        let stderr = Stderr(node.root().join("sidecar.stderr"));
        let mut command = node.command(&[&["serve", "--json"], flags].concat());
        let mut process = command.stdout(Stdio::piped()).stderr(fs::File::create(&stderr.0).unwrap()).spawn().unwrap();
        let mut line = String::new();
        let mut stdout = BufReader::new(process.stdout.as_mut().unwrap());
        bounded("the sidecar to listen", stdout.read_line(&mut line)).await.unwrap();
        let addresses: Addresses =
            serde_json::from_str(&line).unwrap_or_else(|_| panic!("the sidecar did not start: {}", stderr.text()));
        let address = match addresses.listen.strip_prefix("unix:") {
            Some(socket) => format!("unix:{}", node.root().join(socket).display()),
            None => format!("http://{}", addresses.listen),
        };
        Self { process, client: Client::connect(address).await, addresses, stderr, node }
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub fn terminate(&self) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), Signal::TERM).unwrap();
    }

    /// Stops it with SIGTERM, and asserts that it exits cleanly.
    pub async fn stop(mut self) -> Node {
        self.terminate();
        let status = bounded("the sidecar to stop", self.process.wait()).await.unwrap();
        assert!(status.success(), "{status}");
        self.node
    }

    pub async fn kill(mut self) -> Node {
        self.process.kill().await.unwrap();
        self.node
    }

    /// Kills it in the middle of a call, as soon as one of its requests meets `fault`, and then lifts the fault.
    pub async fn kill_at<T>(self, fault: Injection, call: impl AsyncFnOnce(Client) -> Result<T, Status>) -> Node {
        let (result, node) = tokio::join!(call(self.client.clone()), async {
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

    pub async fn page(&self, path: &str) -> String {
        http::get(self.addresses.http.as_ref().unwrap(), path).await
    }

    /// The value of one series of `/metrics`, named with its labels.
    pub async fn metric(&self, series: &str) -> f64 {
        self.metric_if_any(series).await.unwrap_or_else(|| panic!("{series} is not in /metrics"))
    }

    pub async fn metric_if_any(&self, series: &str) -> Option<f64> {
        let page = self.page("/metrics").await;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')).map(|value| value.parse().unwrap())
    }

    pub async fn await_metric(&self, series: &str, value: f64) {
        until(&format!("{series} to be {value}"), async || self.metric_if_any(series).await == Some(value)).await;
    }
}

impl Deref for Sidecar {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
