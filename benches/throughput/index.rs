//! Measures the index at scale, through the simulated cloud network, with one long partition and many short ones.
//!
//! The index entries are written directly to the store without any segment data, because loading a partition only lists
//! them.

use std::time::{Duration, Instant};

use bytes::Bytes;
use coldlog::v1::Partition;
use futures::{StreamExt, stream};

use crate::{
    report::{Target, print_table},
    support::{
        archive::Archive,
        lookups::Replica,
        proxy::{Op, Proxy, any, on},
        sidecar::Sidecar,
    },
    usage::Usage,
};

const SEGMENTS: i64 = 100_000;
const OFFSETS_PER_SEGMENT: i64 = 1000;
const SEGMENTS_PER_EPOCH: i64 = 1000;
const LOOKUPS: i64 = 20_000;
const PARTITIONS: i32 = 4000;
const FEW_PARTITIONS: usize = 40;
const IDLE: Duration = Duration::from_secs(30);

pub async fn run() -> Vec<Target> {
    let (archive, proxy) = Archive::behind_proxy().await;
    let many: Vec<Partition> = (0..PARTITIONS).map(|number| partition("many", number)).collect();
    let keys = entries(&partition("long", 0), SEGMENTS).chain(many.iter().flat_map(|partition| entries(partition, 5)));
    stream::iter(keys).for_each_concurrent(16, async |key| archive.put(&key, Bytes::new()).await).await;
    let _far = proxy.simulate_cloud_network();

    let sidecar = archive.sidecar().await;
    // This warm-up keeps the first connection and call from counting as the long partition's memory.
    sidecar.load(&[sidecar.replica(&many[0])]).await.unwrap();
    let before = Usage::of(sidecar.pid()).memory;
    let long = [sidecar.replica(&partition("long", 0))];
    proxy.reset_traffic();
    let load_time = timed(sidecar.load(&long)).await;
    let gets = proxy.traffic().count(on(Op::Get, ""));
    let lists = proxy.traffic().count(on(Op::List, ""));
    let memory = Usage::of(sidecar.pid()).memory.saturating_sub(before) / SEGMENTS as usize;
    let (lookup_us, call_us) = lookups(&sidecar, &long[0]).await;

    let (_, few_idle) = start_with(&archive, &proxy, &many[..FEW_PARTITIONS]).await;
    let (ready, many_idle) = start_with(&archive, &proxy, &many).await;
    let idle_label = |count| format!("Store requests in {} s of idling, with {count} partitions", IDLE.as_secs());
    let rows = [
        (format!("Loading a partition of {SEGMENTS} segments"), format!("{load_time:.1} s, {lists} LIST, {gets} GET")),
        ("Memory for each segment of that partition".into(), format!("{memory} bytes")),
        ("A warm lookup, inside the sidecar".into(), format!("{lookup_us:.1} µs")),
        ("A warm lookup, including the gRPC call".into(), format!("{call_us:.0} µs")),
        (format!("The time from start to ready, with {PARTITIONS} partitions"), format!("{ready:.1} s")),
        (idle_label(FEW_PARTITIONS), few_idle.to_string()),
        (idle_label(many.len()), many_idle.to_string()),
    ];
    print_table(["Measure", "Result"], 1, rows.map(Into::into));
    vec![
        (gets == 0, format!("A long partition loads with {gets} GETs (target: none)")),
        (memory < 300, format!("Its index takes {memory} bytes per segment (target: under 300)")),
        (lookup_us < 10.0, format!("A warm lookup takes {lookup_us:.1} µs (target: under 10)")),
        (ready < 15.0, format!("{PARTITIONS} partitions are ready in {ready:.1} s (target: under 15)")),
        // Two polls and the four requests of one heartbeat may fall just inside or outside the measured interval.
        (
            many_idle <= few_idle + 6,
            format!(
                "Idle requests go from {few_idle} to {many_idle} with 100 times the partitions (target: no growth)"
            ),
        ),
    ]
}

fn partition(topic: &str, partition: i32) -> Partition {
    Partition { topic: topic.into(), topic_id: vec![0x11; 16].into(), partition }
}

fn entries(partition: &Partition, count: i64) -> impl Iterator<Item = String> + use<> {
    let prefix = format!("index/_{}_/{}/{:010}", partition.topic, "11".repeat(16), partition.partition);
    let live = |number: i64| {
        let start = number * OFFSETS_PER_SEGMENT;
        let epoch = number / SEGMENTS_PER_EPOCH;
        let time = 1_700_000_000_000 + number;
        let last = start + OFFSETS_PER_SEGMENT - 1;
        let id = rand::random::<u128>();
        let size = 1 << 30;
        let copy = format!("000001-{number:016x}-000001-00000000-{epoch:010}-{size:012}-{size:012}");
        format!("{epoch:010}-{last:020}-{start:020}-{id:032x}-{copy}-{time:020}-{time:013}-p-0.live")
    };
    (0..count).map(live).chain(["since-1700000000000".into()]).map(move |name| format!("{prefix}/{name}"))
}

async fn timed<E: std::fmt::Debug>(work: impl Future<Output = Result<(), E>>) -> f64 {
    let start = Instant::now();
    work.await.unwrap();
    start.elapsed().as_secs_f64()
}

/// Returns the mean microseconds of a lookup at a random offset, as measured inside the sidecar and by its caller.
async fn lookups(sidecar: &Sidecar, replica: &Replica) -> (f64, f64) {
    let seconds = timed(async {
        for _ in 0..LOOKUPS {
            let offset = rand::random_range(0..SEGMENTS * OFFSETS_PER_SEGMENT);
            let found =
                replica.find((offset / OFFSETS_PER_SEGMENT / SEGMENTS_PER_EPOCH) as i32, offset).await?.unwrap();
            assert!((found.start_offset..=found.end_offset).contains(&offset));
        }
        Ok::<_, tonic::Status>(())
    });
    let seconds = seconds.await;
    let inside = sidecar.metric("coldlog_lookup_seconds_total").await;
    (1e6 * inside / sidecar.metric("coldlog_lookups_total").await, 1e6 * seconds / LOOKUPS as f64)
}

/// Starts a sidecar. Returns the seconds until it has loaded `partitions`, and the number of store requests that it
/// then makes while a broker keeps querying each partition.
async fn start_with(archive: &Archive, proxy: &Proxy, partitions: &[Partition]) -> (f64, usize) {
    let start = Instant::now();
    let sidecar = archive.node().without("control").serve().await;
    let replicas: Vec<Replica> = partitions.iter().map(|partition| sidecar.replica(partition)).collect();
    sidecar.load(&replicas).await.unwrap();
    let ready = start.elapsed().as_secs_f64();
    let idle = Instant::now();
    proxy.reset_traffic();
    for replica in replicas.iter().cycle().take_while(|_| idle.elapsed() < IDLE) {
        assert_eq!(replica.highest(0).await.unwrap(), Some(5 * OFFSETS_PER_SEGMENT - 1));
        assert_eq!(replica.list(None).await.unwrap().len(), 5);
    }
    (ready, proxy.traffic().count(any("")))
}
