//! Measures the replay endpoint: its CPU time, the store requests of an idle consumer, and its memory.

use std::{
    fs,
    time::{Duration, Instant},
};

use coldlog::v1::Partition;
use futures::future::join_all;
use kafka_protocol::messages::{
    ListOffsetsRequest, MetadataRequest, TopicName,
    list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
    metadata_request::MetadataRequestTopic,
};

use crate::{
    growth::{CpuTimes, compare, scaled},
    measure::{cost_of, run},
    report::{Target, print_table},
    support::{
        MIB,
        archive::Archive,
        kafka::{batch::Format, codec::Codec, log::Log, log_dir::write_partition},
        process::Running,
        replay::{LATEST, fetch_request},
    },
    workload::{RECORDS_PER_SEGMENT, write_topic},
};

const TOPIC: &str = "orders";
const IDLE_FOR: Duration = Duration::from_secs(15);
const MAX_IDLE_REQUESTS_PER_SECOND: f64 = 2.0;
/// The default size of the memory cache, and the quarter of it that replies may hold.
const CACHE_MIB: usize = 256;
const REPLIES_MIB: usize = CACHE_MIB / 4;
/// The blocks and batches that lookups by time may hold.
const LOOKUPS_MIB: usize = 48;
/// The memory for requests and their responses.
const REQUESTS_MIB: usize = 128;
/// The allowance for the program itself and its allocator, which no budget covers.
const PROCESS_MIB: usize = 64;

/// Measures the endpoint's CPU time at two numbers of partitions and of segments, and an idle consumer.
pub async fn growth() -> Vec<Target> {
    let mut targets = compare("partitions", 2000, async |count| cpu_times(count, 1).await).await;
    targets.extend(compare("segments", 500, async |count| cpu_times(1, count).await).await);
    targets.push(idle_consumer(scaled(2000)).await);
    targets
}

/// Measures the endpoint's peak memory with very large batches and requests.
pub async fn memory() -> Vec<Target> {
    let expanded = scaled(400 * MIB);
    let archive = with_large_batches(16, Codec::Zstd, expanded).await;
    let endpoint = archive.node().replay(&[]).await;
    assert_eq!(list_offsets(&endpoint, 16, 0).await, [0; 16]);
    let name = format!("A lookup by time in 16 batches that each expand to {} MiB", expanded / MIB);
    let lookup = (name, peak_mib(&endpoint), PROCESS_MIB + LOOKUPS_MIB);

    let size = scaled(100 * MIB);
    let archive = with_large_batches(4, Codec::None, size).await;
    let endpoint = archive.node().replay(&[]).await;
    let consume = async |_| endpoint.connect().await.poll_until(TOPIC, &mut [0; 4], &[1; 4]).await;
    join_all((0..8).map(consume)).await;
    let name = format!("8 consumers of 4 partitions, each with a batch of {} MiB", size / MIB);
    let fetches = (name, peak_mib(&endpoint), PROCESS_MIB + CACHE_MIB + REPLIES_MIB.max(size / MIB));

    let archive = with_topic(1, 1).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut fetch = fetch_request(TOPIC, &[RECORDS_PER_SEGMENT], MIB).with_min_bytes(1).with_max_wait_ms(500);
    fetch.topics[0].partitions = vec![fetch.topics[0].partitions[0].clone(); 60_000];
    // The names are invalid, so that they cause no listings.
    let topic = |number| MetadataRequestTopic::default().with_name(Some(TopicName(format!("?{number}").into())));
    let metadata = MetadataRequest::default().with_topics(Some((0..240_000).map(topic).collect()));
    let call = async |_| {
        let mut client = endpoint.connect().await;
        client.call(&fetch, 4).await;
        client.call(&metadata, 8).await;
    };
    join_all((0..24).map(call)).await;
    let name = "24 clients whose requests name 60,000 partitions and 240,000 topics".to_owned();
    let requests = (name, peak_mib(&endpoint), PROCESS_MIB + REQUESTS_MIB);

    let results = [lookup, fetches, requests];
    let rows = results.iter().map(|(name, peak, budget)| [name.clone(), peak.to_string(), budget.to_string()]);
    print_table(["Work", "Peak memory, MiB", "Budget, MiB"], 1, rows.collect::<Vec<_>>());
    results.map(|(name, peak, budget)| (peak <= budget, format!("{name} takes at most {budget} MiB: {peak}"))).into()
}

/// Measures each operation in a new endpoint, so that it begins with nothing cached.
async fn cpu_times(partitions: usize, segments: usize) -> CpuTimes {
    let archive = with_topic(partitions, segments).await;
    let ends = vec![segments as i64 * RECORDS_PER_SEGMENT; partitions];
    let consume = async |endpoint: &Running| {
        let mut client = endpoint.connect().await;
        assert_eq!(client.partitions(TOPIC).await, Ok(partitions));
        client.poll_until(TOPIC, &mut vec![0; partitions], &ends).await;
    };
    let find_ends = async |endpoint: &Running| assert_eq!(list_offsets(endpoint, partitions, LATEST).await, ends);
    let find_times =
        async |endpoint: &Running| assert_eq!(list_offsets(endpoint, partitions, 0).await, vec![0; partitions]);
    vec![
        ("replay, one consumer", cpu_time(&archive, consume).await),
        ("replay, latest offsets", cpu_time(&archive, find_ends).await),
        ("replay, lookup by time", cpu_time(&archive, find_times).await),
    ]
}

async fn cpu_time(archive: &Archive, work: impl AsyncFnOnce(&Running)) -> Duration {
    let serve = async {
        let endpoint = archive.node().replay(&[]).await;
        work(&endpoint).await;
        endpoint.stop().await;
    };
    cost_of(serve).await.cpu
}

async fn idle_consumer(partitions: usize) -> Target {
    let archive = with_topic(partitions, 1).await;
    let endpoint = archive.node().replay(&[]).await;
    let mut client = endpoint.connect().await;
    let mut offsets = vec![0; partitions];
    client.poll_until(TOPIC, &mut offsets, &vec![RECORDS_PER_SEGMENT; partitions]).await;
    let before = endpoint.store_requests().await;
    let started = Instant::now();
    while started.elapsed() < IDLE_FOR {
        client.poll(TOPIC, &mut offsets).await;
    }
    let rate = (endpoint.store_requests().await - before) as f64 / started.elapsed().as_secs_f64();
    let name = format!("An idle consumer of {partitions} partitions");
    print_table(["Work", "Store requests a second"], 1, vec![[name.clone(), format!("{rate:.2}")]]);
    let target = format!("{name} causes under {MAX_IDLE_REQUESTS_PER_SECOND} store requests a second: {rate:.2}");
    (rate < MAX_IDLE_REQUESTS_PER_SECOND, target)
}

async fn with_topic(partitions: usize, segments: usize) -> Archive {
    let archive = Archive::directory().await;
    let node = archive.node();
    write_topic(&node.log_dir(), TOPIC, partitions, segments);
    run(&node, &["tier", "logs"]).await;
    archive
}

/// Returns an archive in which each partition has one batch, with one value of `bytes`.
async fn with_large_batches(partitions: i32, codec: Codec, bytes: usize) -> Archive {
    let archive = Archive::directory().await;
    let node = archive.node();
    let mut log = Log::new(TOPIC);
    let mut records = log.next_records(1);
    records[0].value = Some(vec![0; bytes].into());
    log.push(Format { codec, ..Format::PLAIN }, &records);
    for partition in 0..partitions {
        log.partition = Partition { partition, ..log.partition };
        write_partition(&node.log_dir(), &log, &[0, 1]);
    }
    run(&node, &["tier", "logs"]).await;
    archive
}

/// Asks for the offset at `time` in every partition, in one request.
async fn list_offsets(endpoint: &Running, partitions: usize, time: i64) -> Vec<i64> {
    let query = |number| ListOffsetsPartition::default().with_partition_index(number).with_timestamp(time);
    let queries = (0..partitions as i32).map(query).collect();
    let topic = ListOffsetsTopic::default().with_name(TopicName(TOPIC.into())).with_partitions(queries);
    let request = ListOffsetsRequest::default().with_topics(vec![topic]);
    let reply = endpoint.connect().await.call(&request, 5).await;
    reply.topics[0].partitions.iter().map(|found| found.offset).collect()
}

/// Returns the most memory that the process has had resident.
fn peak_mib(endpoint: &Running) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", endpoint.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
}
