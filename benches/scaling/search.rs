//! Measures a search by key, and what key filters cost, in a store that answers after 30 ms.

use std::time::Instant;

use crate::{
    growth::scaled,
    measure::run,
    report::{Target, print_table},
    support::{
        archive::Archive,
        kafka::{batch::Format, codec::Codec, log::Log},
    },
    workload::write_segments,
};

const RULE: &str = "[[topics]]\nmatch = 'orders'\nindex_keys = true";
const RUNS: usize = 3;

/// Appends batches of 100 records, each with a key of its own and about 200 bytes of JSON.
fn append_orders(log: &mut Log, codec: Codec, batches: usize) {
    for _ in 0..batches {
        let mut records = log.next_records(100);
        for record in &mut records {
            let [customer, item, price] = rand::random::<[u32; 3]>();
            let order = format!(
                r#"{{"order":{},"customer":"customer-{customer:08x}","item":"item-{item:08x}","price":{price},{}}}"#,
                record.offset,
                r#""currency":"EUR","status":"accepted","channel":"web","warehouse":"north","gift":false"#
            );
            record.value = Some(order.into());
        }
        log.push(Format { codec, ..Format::PLAIN }, &records);
    }
}

/// Finds one key among many segments of 500 keys each.
pub async fn far() -> Vec<Target> {
    const BATCHES: usize = 5;
    let segments = scaled(10_000);
    let keys = segments * BATCHES * 100;
    let (archive, proxy) = Archive::behind_proxy().await;
    let node = archive.node().with(RULE);
    write_segments(&node.log_dir(), Log::new("orders"), segments, |log, _| append_orders(log, Codec::None, BATCHES));
    run(&node, &["tier", "logs"]).await;
    let archive_bytes = node.run(&["ls", "--json"]).await.json()[0]["stored_bytes"].as_f64().unwrap();
    let mut filter_bytes = 0;
    for key in archive.keys("filters/").await {
        filter_bytes += archive.get(&key).await.len();
    }
    let bytes_per_key = filter_bytes as f64 / keys as f64;
    let mut targets = vec![(bytes_per_key < 2.0, format!("filters take under 2 bytes a key: {bytes_per_key:.2}"))];
    let _latency = proxy.simulate_cloud_network();
    let mut rows = Vec::new();
    for offset in (0..RUNS).map(|run| keys * (2 * run + 1) / (2 * RUNS)) {
        proxy.reset_traffic();
        let started = Instant::now();
        let found = node.run(&["cat", "orders", "--key", &format!("key {offset}")]).await.succeeded();
        let seconds = started.elapsed().as_secs_f64();
        assert_eq!(found.offsets(), [offset as i64]);
        let traffic = proxy.settled_traffic().await;
        let requests = traffic.count(|_| true);
        let percent = 100.0 * traffic.downloaded(|_| true) as f64 / archive_bytes;
        rows.push([format!("key {offset}"), format!("{seconds:.2}"), requests.to_string(), format!("{percent:.2}")]);
        let is_met = seconds < 2.0 && requests < 100 && percent < 1.0;
        targets.push((is_met, format!("key {offset} is found in under 2 s, 100 requests and 1% of the archive")));
    }
    print_table([&format!("Search in {segments} segments"), "Seconds", "Requests", "Percent of the bytes"], 1, rows);
    println!("The archive has {archive_bytes} bytes, and its filters take {bytes_per_key:.2} bytes a key.\n");
    targets
}

/// Compares the upload rate of compressed batches with and without filters.
pub async fn upload() -> Vec<Target> {
    let mut targets = Vec::new();
    let mut rows = Vec::new();
    for codec in [Codec::Zstd, Codec::Lz4] {
        let logs = tempfile::tempdir().unwrap();
        write_segments(logs.path(), Log::new("orders"), 4, |log, _| append_orders(log, codec, scaled(10_000)));
        let mut seconds = [Vec::new(), Vec::new()];
        for (rule, position) in [("", 0), (RULE, 1)].repeat(RUNS) {
            let (archive, proxy) = Archive::behind_proxy().await;
            let _latency = proxy.simulate_cloud_network();
            let cost = run(&archive.node().with(rule), &["tier", logs.path().to_str().unwrap()]).await;
            seconds[position].push(cost.wall);
        }
        let [plain, indexed] = seconds.map(|mut runs| runs.select_nth_unstable(RUNS / 2).1.as_secs_f64());
        rows.push([format!("{codec:?}"), format!("{plain:.2}"), format!("{indexed:.2}")]);
        targets
            .push((indexed <= 2.0 * plain, format!("uploads of {codec:?} batches keep half their rate with filters")));
    }
    print_table(["Codec", "Seconds without filters", "Seconds with filters"], 1, rows);
    targets
}
