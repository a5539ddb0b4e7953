//! Tests the status page by rendering it in Chromium.

use std::fs;

use tokio::process::Command;

use crate::support::{
    archive::{Archive, required_env},
    expect::assert_mentions,
    kafka::{
        log::Log,
        log_dir::{write_high_watermark, write_partition},
    },
    node::Outcome,
    sidecar::Sidecar,
};

async fn browse(sidecar: &Sidecar, flags: &[&str]) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new(required_env("COLDLOG_TEST_CHROMIUM"));
    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"]);
    chromium.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path().display())).args(flags);
    chromium.arg(format!("http://{}/", sidecar.addresses.http.as_ref().unwrap()));
    chromium.current_dir(sidecar.node.root()).kill_on_drop(true);
    Outcome::of(chromium).await.succeeded().text().into()
}

#[tokio::test]
#[ignore = "needs Chromium: run make test"]
async fn the_page_draws_offsets_in_light_and_dark_mode_and_escapes_comments() {
    let archive = Archive::directory().await;
    let node = archive.node().fast_polling("a");
    let log = Log::with_records("orders", 400);
    write_partition(&node.log_dir(), &log, &[200, 300]);
    write_high_watermark(&node.log_dir(), &log.partition, 400);
    let sidecar = node.set("prices", "gib_month", 1 << 28).serve().await;
    for offsets in [0..100, 200..300] {
        sidecar.roll(&log, offsets).await.unwrap();
    }
    let operator = archive.node();
    operator.run_until_applied(&["pause", "--comment", "<img src=x><script>document.title='run'</script>"]).await;
    operator
        .status_when("a survey", |status| status.topics[0].partitions[0].local.is_some() && status.throughput.len() > 1)
        .await;

    let page = browse(&sidecar, &["--dump-dom"]).await;
    let cost = (log.bytes(0..100).len() + log.bytes(200..300).len()) as f64 / 4.0;
    assert_mentions(
        &page,
        &[
            "<title>coldlog: 1 problem</title>",
            "&lt;img src=x&gt;&lt;script&gt;",
            "<rect class=\"archived\" x=\"0.00%\" width=\"75.00%\"",
            "<rect class=\"gap\" x=\"25.00%\" width=\"25.00%\"",
            "<rect class=\"local\" x=\"50.00%\" width=\"50.00%\"",
            "<polyline class=\"upload\" points=\"0,",
            &format!("id=\"storage-cost\">${cost:.2}<"),
            "id=\"request-cost\">",
            "offsets 0 to 399",
            "you would lose",
        ],
    );
    assert!(!page.contains("<img") && !page.contains("<script"));

    // A window this small shows only the background.
    let mut backgrounds = Vec::new();
    for scheme in [1, 1, 0] {
        let scheme = format!("--blink-settings=preferredColorScheme={scheme}");
        browse(&sidecar, &["--screenshot=shot.png", "--window-size=4,4", "--hide-scrollbars", &scheme]).await;
        backgrounds.push(fs::read(sidecar.node.root().join("shot.png")).unwrap());
    }
    assert!(backgrounds[0] == backgrounds[1] && backgrounds[1] != backgrounds[2]);
}
