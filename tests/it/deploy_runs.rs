//! Runs what `deploy/` has that needs no container engine: the units' command lines, and Prometheus with the rules.

use std::{
    fs,
    path::Path,
    process::Stdio,
    time::{Duration, SystemTime},
};

use serde_json::Value;
use tokio::process::Command;
use url::Url;

use crate::support::{
    archive::{Archive, required_env},
    kafka::{
        log::Log,
        log_dir::{segment_file, write_partition},
    },
    node::Node,
    process::Running,
    wait::until,
};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

fn deployed(path: &str) -> String {
    fs::read_to_string(Path::new(DEPLOY).join(path)).unwrap()
}

/// Returns a unit's arguments with the flags from its environment file. Paths and ports are moved out of the way.
fn unit_arguments(unit: &str, root: &Path) -> Vec<String> {
    let unit = deployed(&format!("systemd/{unit}.service"));
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/coldlog ")).unwrap();
    let (fixed, variable) = line.split_once('$').unwrap();
    let environment = deployed("systemd/default");
    let flags = environment.lines().find_map(|line| line.strip_prefix(&format!("{variable}="))).unwrap();
    let relocate = |word: &str| match word {
        _ if word.starts_with('/') => format!("{}{word}", root.display()),
        // No broker listens there, and the backup waits for one.
        "127.0.0.1:9092" => "127.0.0.1:1".into(),
        _ if word.starts_with("127.0.0.1:") => "127.0.0.1:0".into(),
        _ => word.into(),
    };
    fixed.split_whitespace().chain(flags.trim_matches('"').split_whitespace()).map(relocate).collect()
}

#[tokio::test]
async fn each_units_command_line_becomes_ready_and_stops_cleanly() {
    let archive = Archive::directory().await;
    let root = tempfile::tempdir().unwrap();
    let catalog = format!("sqlite:///{}/lake.db", root.path().display());
    let config = archive.node().with("[[tables]]\ntopics = 'orders'").set("catalog", "url", catalog).config_text();
    fs::create_dir_all(root.path().join("etc/coldlog")).unwrap();
    fs::write(root.path().join("etc/coldlog/coldlog.toml"), config).unwrap();
    for unit in ["coldlog", "coldlog-replay", "coldlog-mirror", "coldlog-backup"] {
        let arguments = unit_arguments(unit, root.path());
        let flags: Vec<&str> = arguments[1..].iter().map(String::as_str).collect();
        let process = Running::spawn(Node::new(), &arguments[0], &flags).await;
        let ready = format!("http://{}/readyz", process.addresses.http.as_ref().unwrap());
        assert_eq!(client().get(ready).send().await.unwrap().status(), 200, "{unit}");
        process.stop().await;
    }
}

fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Returns the series that a query finds, or `None` if Prometheus does not answer or rejects the query.
async fn query(address: &str, expression: &str) -> Option<Vec<Value>> {
    let url = Url::parse_with_params(&format!("http://{address}/api/v1/query"), [("query", expression)]).unwrap();
    let reply: Value = serde_json::from_slice(&client().get(url).send().await.ok()?.bytes().await.ok()?).ok()?;
    reply["data"]["result"].as_array().cloned()
}

#[tokio::test]
#[ignore = "needs Prometheus: run make test"]
async fn prometheus_scrapes_a_sidecar_until_an_alert_fires_and_answers_the_dashboard() {
    let archive = Archive::directory().await;
    let node = archive.node().with("[[topics]]\nmatch = '*'\nquota = '1KB'").fast_polling("a");
    let log = Log::with_records("orders", 200);
    let active = segment_file(&write_partition(&node.log_dir(), &log, &[0, 100]), 100, "log");
    fs::File::open(active).unwrap().set_modified(SystemTime::now() - Duration::from_secs(2 * 86_400)).unwrap();
    let sidecar = node.serve().await;
    sidecar.copy(&log.segment(0..100)).await.unwrap();

    let dir = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [format!("{DEPLOY}/prometheus/alerts.yaml")],
        "scrape_configs": [{ "job_name": "coldlog", "static_configs": [{ "targets": [sidecar.addresses.http] }] }],
    });
    fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut prometheus = Command::new(required_env("COLDLOG_TEST_PROMETHEUS"));
    prometheus.current_dir(dir.path()).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    prometheus.arg(format!("--web.listen-address={address}")).stderr(Stdio::null()).kill_on_drop(true);
    let _prometheus = prometheus.spawn().unwrap();

    // The second alert fires only after ten minutes.
    for (alert, state) in [("ColdlogQuotaExceeded", "firing"), ("ColdlogRecordsAtRisk", "pending")] {
        let expression = format!(r#"ALERTS{{alertname="{alert}", alertstate="{state}", topic="orders"}}"#);
        until(alert, async || query(&address, &expression).await.is_some_and(|series| series.len() == 1)).await;
    }
    let dashboard: Value = serde_json::from_str(&deployed("grafana/dashboard.json")).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let expression =
                target["expr"].as_str().unwrap().replace("$instance", ".+").replace("$__rate_interval", "1m");
            let series = query(&address, &expression).await.unwrap_or_else(|| panic!("{expression}"));
            assert!(!series.is_empty() || !expression.contains("at_risk"), "{expression}");
        }
    }
}
