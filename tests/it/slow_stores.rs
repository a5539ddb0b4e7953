//! Tests that a command reports which store it is waiting for, and that its error names that store.

use std::{fs, net::TcpListener, process::Stdio};

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{
    KIB,
    archive::Archive,
    expect::assert_mentions,
    kafka::{log::Log, log_dir::write_partition, segment::Segment},
    node::Node,
    proxy::{Fault, any},
    wait::with_timeout,
};

/// A server that behaves as if it had received SIGSTOP: the kernel accepts connections, but nothing answers.
struct StoppedServer(TcpListener);

impl StoppedServer {
    fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    /// Returns a node whose store is this server, and the store's URL.
    fn node(&self, scheme: &str) -> (Node, String) {
        let address = self.0.local_addr().unwrap();
        let endpoint = format!("http://{address}");
        let url = if scheme == "hdfs" { format!("hdfs://{address}/prod") } else { format!("{scheme}://logs/prod") };
        let node = Node::new().set("stores.default", "url", url.as_str());
        write_partition(&node.log_dir(), &Log::with_records("orders", 20), &[0, 10]);
        let with_credentials = |node: Node, text: &str| {
            fs::write(node.root().join("credentials"), text).unwrap();
            node.set("stores.default", "credentials_file", "credentials").set("stores.default", "endpoint", &*endpoint)
        };
        let node = match scheme {
            "s3" => {
                with_credentials(node, "aws_access_key_id=a\naws_secret_access_key=b").env("AWS_REGION", "us-east-1")
            }
            "az" => with_credentials(node, "AccountName=account;AccountKey=a2V5"),
            "gs" => node.env("STORAGE_EMULATOR_HOST", &endpoint),
            _ => node,
        };
        (node, url)
    }
}

/// Runs a command, and returns the first line in which it reports that it is waiting for a store.
async fn waiting_line(node: &Node, command: &str) -> String {
    let arguments: Vec<&str> = command.split(' ').collect();
    let mut process = node.command(&arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
    let mut earlier = Vec::new();
    while let Some(line) = with_timeout(command, lines.next_line()).await.unwrap() {
        if line.contains("waiting for the store") {
            return line;
        }
        earlier.push(line);
    }
    panic!("`{command}` never said what it waits for: {earlier:?}");
}

#[tokio::test]
async fn every_command_names_a_stopped_store_before_its_first_request_times_out() {
    let server = StoppedServer::new();
    let commands = [
        "init",
        "serve --listen 127.0.0.1:0",
        "replay --listen 127.0.0.1:0",
        #[cfg(feature = "mirror")]
        "mirror orders --once",
        "tier logs",
        "ls",
        "cat orders",
        "status",
        "pause",
        "resume",
        "flush",
        "job 0000000001-00000000",
        "forget kafka-1",
        "policy",
        "move orders --to default",
        "rekey orders --to main",
        "doctor",
        "verify",
        "gc",
        "restore orders --into restored",
    ];
    join_all(commands.map(async |command| {
        let (node, url) = server.node("s3");
        let line = waiting_line(&node.key("main", 1).request_timeout("10m"), command).await;
        assert_mentions(&line, &[&format!("waiting for the store {url}"), "check that"]);
    }))
    .await;
}

#[tokio::test]
async fn the_final_error_names_a_stopped_store_of_each_kind() {
    let server = StoppedServer::new();
    let commands: [&[&str]; 4] = [&["ls"], &["status"], &["cat", "orders"], &["tier", "logs"]];
    let cases = ["s3", "az", "gs", "hdfs"].into_iter().flat_map(|scheme| commands.map(|command| (scheme, command)));
    join_all(cases.map(async |(scheme, command)| {
        let (node, url) = server.node(scheme);
        let waiting = format!("waiting for the store {url}");
        let outcome = node.request_timeout("1s").run(command).await.exited(1, &[&waiting]);
        assert_mentions(outcome.stderr.lines().last().unwrap(), &["error: ", &url, "timed out", "check that"]);
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_store_that_stops_in_the_middle_of_a_command_is_named() {
    let (archive, proxy) = Archive::behind_proxy().await;
    archive.seed([&Segment::of_size("orders", 100 * KIB)]).await;
    let url = format!("s3://{}/{}", archive.bucket().name, archive.bucket().prefix.trim_end_matches('/'));
    let waiting = format!("waiting for the store {url}");

    let stop = proxy.always(any(".log"), Fault::HangInReply);
    let cat = archive.node().request_timeout("4s").run(&["cat", "orders"]).await.exited(1, &[&waiting]);
    assert_mentions(cat.stderr.lines().last().unwrap(), &[&url, "timed out"]);
    stop.lift();

    // `status` has its own deadline, which expires before the request times out.
    let _stop = proxy.always(any("control/sidecars/"), Fault::Hang);
    let status = archive.node().run(&["status"]).await.exited(1, &[&waiting]);
    assert_mentions(status.text(), &["cannot read the heartbeats", &waiting]);
}
