//! Measures the commands that walk segments or partitions.

use std::time::Duration;

use crate::{
    growth::{CpuTimes, compare, scaled},
    measure::{Cost, run},
    report::{Target, print_table},
    support::{archive::Archive, node::Node, stores::Stores},
    workload::{RECORDS_PER_SEGMENT, write_long_transaction, write_topic},
};

const TOPIC: &str = "orders";
/// The topic is encrypted, so that it can be rekeyed.
const RULE: &str = "[[topics]]\nmatch = 'orders'\nencryption_key = 'main'";
/// A command that changes nothing runs again until it has taken this long, because a short run is noisy.
const REPEAT_FOR: Duration = Duration::from_millis(500);

/// The name and the cost of each command.
type Costs = Vec<(&'static str, Cost)>;

/// Measures every command on one partition with many segments.
pub async fn segments() -> Vec<Target> {
    compare("segments", 500, async |count| cpu_times(every_command(&Stores::directories().await, 1, count).await)).await
}

/// Measures every command on many partitions with one segment each.
pub async fn partitions() -> Vec<Target> {
    let workload = async |count| cpu_times(every_command(&Stores::directories().await, count, 1).await);
    compare("partitions", 500, workload).await
}

/// Measures the readers of a transaction that spans every segment of a partition.
pub async fn transaction() -> Vec<Target> {
    compare("segments in one transaction", 500, async |count| {
        let archive = Archive::directory().await;
        let node = archive.node();
        write_long_transaction(&node.log_dir(), TOPIC, count);
        run(&node, &["tier", "logs"]).await;
        cpu_times(vec![
            ("cat", average(&node, &["cat", TOPIC]).await),
            ("restore", run(&node, &["restore", TOPIC, "--into", "restored"]).await),
        ])
    })
    .await
}

/// Measures the commands that change the index of a very long partition.
pub async fn tier() -> Vec<Target> {
    compare("segments", 5000, async |count| {
        let stores = Stores::directories().await;
        let node = &stores.node("");
        write_topic(&node.log_dir(), TOPIC, 1, count);
        let end = (count as i64 * RECORDS_PER_SEGMENT).to_string();
        cpu_times(vec![
            ("tier", run(node, &["tier", "logs"]).await),
            ("tier, again", average(node, &["tier", "logs"]).await),
            ("move", run(node, &["move", TOPIC, "--to", "vault"]).await),
            ("trim --yes", run(node, &["trim", TOPIC, "--before", &end, "--yes"]).await),
        ])
    })
    .await
}

/// Prints the wall time of every command on many partitions, in a store that answers after 30 ms.
pub async fn far() -> Vec<Target> {
    let count = scaled(200);
    let (archive, proxy) = Archive::behind_proxy().await;
    let stores = Stores::with_default_store(archive).await;
    let _latency = proxy.simulate_cloud_network();
    let costs = every_command(&stores, count, 1).await;
    let rows = costs.iter().map(|(name, cost)| [format!("`{name}`"), format!("{:.1}", cost.wall.as_secs_f64())]);
    print_table(["Operation", &format!("Seconds, {count} partitions 30 ms away")], 1, rows);
    Vec::new()
}

/// Archives a topic, and runs each command on it. The last one erases it.
async fn every_command(stores: &Stores, partitions: usize, segments: usize) -> Costs {
    let node = &stores.node(RULE);
    write_topic(&node.log_dir(), TOPIC, partitions, segments);
    let end = (segments as i64 * RECORDS_PER_SEGMENT).to_string();
    vec![
        ("tier", run(node, &["tier", "logs"]).await),
        ("tier, again", average(node, &["tier", "logs"]).await),
        ("ls", average(node, &["ls"]).await),
        ("ls TOPIC", average(node, &["ls", TOPIC]).await),
        ("status TOPIC", average(node, &["status", TOPIC]).await),
        ("doctor", run(node, &["doctor"]).await),
        ("cat", average(node, &["cat", TOPIC]).await),
        ("cat --from TIME", average(node, &["cat", TOPIC, "--from", "2023-11-14T22:13:25Z"]).await),
        ("restore", run(node, &["restore", TOPIC, "--into", "restored"]).await),
        ("verify", average(node, &["verify"]).await),
        ("verify --deep --repair", average(node, &["verify", "--deep", "--repair"]).await),
        ("rekey", run(node, &["rekey", TOPIC, "--to", "next"]).await),
        ("move", run(node, &["move", TOPIC, "--to", "vault"]).await),
        ("gc --apply", average(node, &["gc", "--apply"]).await),
        ("trim --yes", run(node, &["trim", TOPIC, "--before", &end, "--yes"]).await),
    ]
}

/// Returns the average cost of a command that changes nothing.
async fn average(node: &Node, args: &[&str]) -> Cost {
    let mut total = Cost { cpu: Duration::ZERO, wall: Duration::ZERO };
    let mut runs = 0;
    while total.wall < REPEAT_FOR {
        let cost = run(node, args).await;
        total.cpu += cost.cpu;
        total.wall += cost.wall;
        runs += 1;
    }
    Cost { cpu: total.cpu / runs, wall: total.wall / runs }
}

fn cpu_times(costs: Costs) -> CpuTimes {
    costs.into_iter().map(|(name, cost)| (name, cost.cpu)).collect()
}
