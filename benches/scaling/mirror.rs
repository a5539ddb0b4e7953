//! Measures `coldlog mirror`: its CPU time, its wall time on a distant store, and its memory with large records.

use std::{fs, process::Stdio, time::Duration};

use bytes::Bytes;

use crate::{
    growth::{compare, scaled},
    measure::run,
    report::{Target, print_table},
    support::{
        MIB,
        archive::Archive,
        kafka::{batch::Format, codec::Codec, log::Log, log_dir::write_partition},
        node::Node,
    },
    workload::{write_long_transaction, write_topic},
};

const TOPIC: &str = "orders";
const MIRROR: [&str; 3] = ["mirror", "--once", "orders*"];
/// The memory that the manual promises.
const MAX_MEMORY_MIB: usize = 512;
const ZSTD: Format = Format { codec: Codec::Zstd, ..Format::PLAIN };

/// Measures the CPU time for many segments, many partitions and a long transaction.
pub async fn growth() -> Vec<Target> {
    let cpu = async |write: &dyn Fn(&Node)| {
        let archive = Archive::directory().await;
        let node = archive.node();
        write(&node);
        run(&node, &["tier", "logs"]).await;
        vec![("mirror", run(&node, &MIRROR).await.cpu), ("mirror, again", run(&node, &MIRROR).await.cpu)]
    };
    let segments = async |count| cpu(&|node| write_topic(&node.log_dir(), TOPIC, 1, count)).await;
    let partitions = async |count| cpu(&|node| write_topic(&node.log_dir(), TOPIC, count, 1)).await;
    let transaction = async |count| cpu(&|node| write_long_transaction(&node.log_dir(), TOPIC, count)).await;
    let mut targets = compare("segments", 300, segments).await;
    targets.extend(compare("partitions", 300, partitions).await);
    targets.extend(compare("segments in one transaction", 300, transaction).await);
    targets
}

/// Prints the wall time for many partitions, in a store that answers after 30 ms.
pub async fn far() -> Vec<Target> {
    let count = scaled(200);
    let (archive, proxy) = Archive::behind_proxy().await;
    let node = archive.node();
    write_topic(&node.log_dir(), TOPIC, count, 1);
    run(&node, &["tier", "logs"]).await;
    let _latency = proxy.simulate_cloud_network();
    let seconds = format!("{:.1}", run(&node, &MIRROR).await.wall.as_secs_f64());
    print_table(["Operation", &format!("Seconds, {count} partitions 30 ms away")], 1, [["`mirror`".into(), seconds]]);
    Vec::new()
}

/// Measures the peak memory for large records, and for a batch that expands greatly.
pub async fn memory() -> Vec<Target> {
    let letters: Vec<u8> = (0..8 * MIB).map(|_| rand::random_range(b'#'..=b'Z')).collect();
    let mut noise = vec![0; 8 * MIB];
    rand::fill(&mut noise[..]);
    let repeated = |block: &[u8], mib: usize| {
        let mut bytes = block.repeat(mib.div_ceil(8));
        bytes.truncate(scaled(mib * MIB));
        bytes
    };
    let raw = |mib| vec![Bytes::from(repeated(&noise, mib))];
    let json = |mib| vec![Bytes::from([br#"{"text":""#, &repeated(&letters, mib)[..], br#""}"#].concat())];
    let zeros = vec![Bytes::from(vec![0; 64 << 10]); scaled(6400)];
    let peaks = [
        ("A record of 100 MiB", peak_memory_mib(1, Format::PLAIN, raw(100), "raw").await),
        ("A record of 250 MiB", peak_memory_mib(1, Format::PLAIN, raw(250), "raw").await),
        ("A JSON record of 250 MiB", peak_memory_mib(1, Format::PLAIN, json(250), "json").await),
        ("Two topics, each with a record of 250 MiB in Zstandard", peak_memory_mib(2, ZSTD, raw(250), "raw").await),
        ("Two topics, each with a batch that expands to 400 MiB", peak_memory_mib(2, ZSTD, zeros, "raw").await),
    ];
    print_table(["Input", "Peak memory, MiB"], 1, peaks.map(|(name, peak)| [name.into(), peak.to_string()]));
    let target = |(name, peak)| (peak < MAX_MEMORY_MIB, format!("{name} takes under {MAX_MEMORY_MIB} MiB: {peak}"));
    peaks.map(target).into()
}

/// Mirrors topics that each have one batch of these values. The command fails if a record does not become a row.
async fn peak_memory_mib(topics: usize, batch_format: Format, values: Vec<Bytes>, format: &str) -> usize {
    let archive = Archive::directory().await;
    let node = archive.node();
    for number in 0..topics {
        let mut log = Log::new(&format!("{TOPIC}{number}"));
        let mut records = log.next_records(values.len() as i64);
        records.iter_mut().zip(&values).for_each(|(record, value)| record.value = Some(value.clone()));
        log.push(batch_format, &records);
        write_partition(&node.log_dir(), &log, &[0, log.end]);
    }
    run(&node, &["tier", "logs"]).await;
    let mut command = node.command(&[&MIRROR[..], &["--format", format]].concat());
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let status_file = format!("/proc/{}/status", child.id().unwrap());
    // The kernel's figure for an exited child includes this process's own memory at the time of the fork.
    let mut peak_kib = 0;
    while child.try_wait().unwrap().is_none() {
        tokio::time::sleep(Duration::from_millis(2)).await;
        let status = fs::read_to_string(&status_file).expect("the benchmark needs Linux's /proc");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak_kib = peak.map_or(peak_kib, |peak| peak.trim().parse().unwrap());
    }
    let output = child.wait_with_output().await.unwrap();
    assert!(output.status.success(), "the mirror failed: {}", String::from_utf8_lossy(&output.stderr));
    peak_kib >> 10
}
