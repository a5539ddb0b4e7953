//! Starts, observes and stops long-running `coldlog` processes.

use std::{fs, ops::Deref, path::PathBuf, process::Stdio, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use super::{
    http,
    node::Node,
    wait::{until, with_timeout},
};

/// A running `coldlog serve`, `replay` or `mirror`. It dereferences to its client of type `C`. Dropping it kills the
/// process.
pub struct Running<C = ()> {
    process: Child,
    client: C,
    pub addresses: Addresses,
    pub stderr: Stderr,
    pub node: Node,
}

/// The addresses that the process printed when it started.
#[derive(Deserialize)]
pub struct Addresses {
    #[serde(default)]
    pub listen: String,
    pub http: Option<String>,
}

/// The file that holds the process's log. The log is printed if the test fails.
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

impl Running {
    /// Starts `coldlog ROLE`, and returns once the process has printed its addresses.
    pub async fn spawn(node: Node, role: &str, flags: &[&str]) -> Self {
        let stderr = Stderr(node.root().join(format!("{role}.stderr")));
        let mut command = node.command(&[&[role, "--json"], flags].concat());
        let mut process = command.stdout(Stdio::piped()).stderr(fs::File::create(&stderr.0).unwrap()).spawn().unwrap();
        let mut line = String::new();
        let mut stdout = BufReader::new(process.stdout.as_mut().unwrap());
        with_timeout("coldlog to start", stdout.read_line(&mut line)).await.unwrap();
        let addresses =
            serde_json::from_str(&line).unwrap_or_else(|_| panic!("{role} did not start: {}", stderr.text()));
        Self { process, client: (), addresses, stderr, node }
    }

    pub fn with_client<C>(self, client: C) -> Running<C> {
        let Self { process, addresses, stderr, node, .. } = self;
        Running { process, client, addresses, stderr, node }
    }
}

impl<C> Running<C> {
    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    /// Sends SIGTERM without waiting for the process to exit.
    pub fn terminate(&self) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), Signal::TERM).unwrap();
    }

    /// Stops the process with SIGTERM, and asserts that it exits cleanly.
    pub async fn stop(mut self) -> Node {
        self.terminate();
        let status = with_timeout("coldlog to stop", self.process.wait()).await.unwrap();
        assert!(status.success(), "{status}");
        self.node
    }

    /// Kills the process with SIGKILL.
    pub async fn kill(mut self) -> Node {
        self.process.kill().await.unwrap();
        self.node
    }

    /// Returns a page from the process's HTTP server.
    pub async fn page(&self, path: &str) -> String {
        http::get(self.addresses.http.as_ref().unwrap(), path).await
    }

    /// Returns the value of one series in `/metrics`. `series` includes the labels.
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

impl<C> Deref for Running<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.client
    }
}
