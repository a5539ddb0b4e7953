//! Tests shutdown on SIGTERM, and the JSON log format.

use serde_json::Value;

use crate::support::{
    KIB,
    archive::Archive,
    client::Client,
    http,
    kafka::segment::Segment,
    node::Node,
    proxy::{Fault, Op, on},
    sidecar::Sidecar,
    wait::until,
};

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn shutdown_finishes_a_running_upload_and_fails_the_readiness_probe() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let flags = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--drain", "1h"];
    let sidecar = Sidecar::start(archive.node(), &flags).await;
    let segment = Segment::of_size("orders", KIB);
    let stop = async {
        sidecar.terminate();
        let address = sidecar.addresses.http.as_ref().unwrap();
        until("it to be unready", async || http::get_with_status(address, "/readyz").await.0 == 503).await;
        sidecar.page("/healthz").await;
    };
    proxy.always(on(Op::Put, ".log"), Fault::Hold).interpose(sidecar.copy(&segment), stop).await.unwrap();
    sidecar.stop().await;
    archive.sidecar().await.assert_reads(&segment).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_upload_that_hangs_is_cut_off_at_the_deadline() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let sidecar = Sidecar::start(archive.node().request_timeout("1h"), &["--drain", "200ms"]).await;
    let client = Client::clone(&sidecar);
    let segment = Segment::of_size("orders", KIB);
    let hang = proxy.always(on(Op::Put, ".log"), Fault::Hang);
    let (copied, _) = tokio::join!(client.copy(&segment), async {
        hang.await_hits(1).await;
        sidecar.stop().await
    });
    copied.unwrap_err();
    archive.assert_no(".live").await;
}

#[tokio::test]
async fn every_line_of_a_json_log_is_json() {
    let lines = |log: &str| log.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let node = Sidecar::start(Node::new(), &["--log-format", "json"]).await.stop().await;
    let log = lines(&std::fs::read_to_string(node.root().join("serve.stderr")).unwrap());
    assert!(log[0]["message"].as_str().unwrap().contains("only for testing"));
    assert!(
        log.iter()
            .any(|line| line["message"] == "stopping" && line["level"] == "INFO" && line["timestamp"].is_string())
    );

    let failed = node.env("COLDLOG_LOG_FORMAT", "json").run(&["serve", "--store", "gopher://a"]).await.exited(2, &[]);
    assert_eq!(lines(&failed.stderr)[0]["level"], "ERROR");
}
