//! Tests that the files in `deploy/` and the docs agree with the binary. `scripts/check-deploy` checks their syntax.

use std::{collections::BTreeSet, fs, path::Path};

use crate::support::{
    archive::{Archive, files_under},
    kafka::{log::Log, log_dir::write_partition},
    node::Node,
    process::Running,
    wait::until,
};

fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn words_beginning(prefix: &str, text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(prefix)).map(Into::into).collect()
}

#[tokio::test]
async fn every_metric_that_is_named_exists_and_every_metric_and_alert_is_documented() {
    let archive = Archive::directory().await;
    let node = archive.node().with("[[topics]]\nmatch = '*'\nquota = '1GB'\nupload_rate = '1GB/s'").fast_polling("a");
    let sidecar = node.set("upkeep", "scrub_rate", "1GB/s").serve().await;
    archive.node().run(&["pause", "orders"]).await.succeeded();
    let documented = words_beginning("coldlog_", &text("docs/reference/monitoring.md"));
    let mut log = Log::with_records("orders", 20);
    // These metrics need a broker, so tests in tests/kafka check that they are served.
    let of_backup = ["lag_offsets", "lag_seconds", "failing_partitions", "missed_offsets_total"];
    let mut served = BTreeSet::from(of_backup.map(|name| format!("coldlog_backup_{name}")));
    served.insert("coldlog_mirror_source_silence_seconds".into());
    let backup = Running::spawn(archive.node(), "backup", &["--brokers", "127.0.0.1:1", "--http", "127.0.0.1:0"]).await;
    let endpoint = archive.node().replay(&[]).await;
    endpoint.connect().await.topics().await;
    archive.seed([&Log::with_records("clicks", 10).segment(0..10)]).await;
    let mirror = Running::spawn(archive.node(), "mirror", &["clicks", "--http", "127.0.0.1:0"]).await;
    until("each documented metric", async || {
        write_partition(&sidecar.node.log_dir(), log.append(10), &[0, 10]);
        let page = sidecar.page("/metrics").await + &endpoint.page("/metrics").await + &mirror.page("/metrics").await;
        let page = page + &backup.page("/metrics").await;
        served.extend(
            page.lines().filter(|line| !line.starts_with('#')).flat_map(|line| words_beginning("coldlog_", line)),
        );
        served.is_superset(&documented)
    })
    .await;
    assert_eq!(served, documented);

    for file in files_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy")) {
        assert_eq!(&words_beginning("coldlog_", &text(&file)) - &served, [].into(), "{file:?}");
    }
    let alerts = ["deploy/prometheus/alerts.yaml", "docs/reference/monitoring.md", "tests/deploy/alerts.yaml"];
    let [shipped, remedied, tested] = alerts.map(|file| words_beginning("Coldlog", &text(file)));
    assert!(shipped.len() > 4 && shipped == remedied && shipped == tested);
}

#[tokio::test]
async fn the_starter_configuration_asks_for_a_store_and_all_its_settings_are_valid() {
    let node = Node::new().key("main.key", 1).without("keys");
    let starter = text("deploy/coldlog.toml");
    let config = node.root().join("starter.toml");
    fs::write(&config, &starter).unwrap();
    node.run(&["init", "--config", "starter.toml"]).await.exited(2, &["the table needs a url"]);

    let settings = starter.lines().filter(|line| !line.starts_with("# ")).map(|line| line.trim_start_matches('#'));
    let settings =
        settings.map(|line| if line.starts_with("endpoint") { "endpoint = 'http://127.0.0.1:1'" } else { line });
    fs::write(&config, settings.collect::<Vec<_>>().join("\n")).unwrap();
    let node = node.env("AWS_ACCESS_KEY_ID", "none").env("AWS_SECRET_ACCESS_KEY", "none");
    let explained = node.run(&["policy", "payments.eu", "--json", "--config", "starter.toml"]).await.succeeded().json();
    assert_eq!(explained["topics"][0]["quota_bytes"], 10u64 << 40);
}
