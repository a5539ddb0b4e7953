//! Measures `coldlog mirror`: its CPU time, its wall time on a distant store, and its memory with large records.

use std::{fs, process::Stdio, time::Duration};

use bytes::Bytes;
use coldlog::v1::Partition;
use serde_json::json;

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
const TABLE_TOPIC: &str = "bank.public.orders";
const MIRROR: [&str; 3] = ["mirror", "--once", "orders*"];
/// The memory that the manual promises.
const MAX_MEMORY_MIB: usize = 512;
const DEBEZIUM: [&str; 7] = ["mirror", "--once", "bank.*", "--format", "debezium", "--unchecked-source", "--per-table"];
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
    let debezium = async |count| {
        let archive = Archive::directory().await;
        let node = archive.node();
        let first = Log::new(TABLE_TOPIC).partition;
        for number in 0..count {
            let mut log = Log::of(Partition { partition: number as i32, ..first.clone() });
            (0..20).for_each(|round| add_event(&mut log, round * count + number, "c", round * count + number, "a"));
            write_log(&node, &log);
        }
        run(&node, &["tier", "logs"]).await;
        vec![("mirror, Debezium", run(&node, &DEBEZIUM).await.cpu)]
    };
    targets.extend(compare("partitions of one table", 300, debezium).await);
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
    let mut noise = vec![0; 8 * MIB];
    rand::fill(&mut noise[..]);
    let repeated = |block: &[u8], mib: usize| {
        let mut bytes = block.repeat(mib.div_ceil(8));
        bytes.truncate(scaled(mib * MIB));
        bytes
    };
    let raw = |mib| vec![Bytes::from(repeated(&noise, mib))];
    let json = |mib| vec![Bytes::from(format!(r#"{{"text":"{}"}}"#, letters(mib)))];
    let zeros = vec![Bytes::from(vec![0; 64 << 10]); scaled(6400)];
    let peaks = [
        ("A record of 100 MiB", peak_memory_mib(1, Format::PLAIN, raw(100), "raw").await),
        ("A record of 250 MiB", peak_memory_mib(1, Format::PLAIN, raw(250), "raw").await),
        ("A JSON record of 250 MiB", peak_memory_mib(1, Format::PLAIN, json(250), "json").await),
        ("Two topics, each with a record of 250 MiB in Zstandard", peak_memory_mib(2, ZSTD, raw(250), "raw").await),
        ("Two topics, each with a batch that expands to 400 MiB", peak_memory_mib(2, ZSTD, zeros, "raw").await),
    ];
    report_peaks(peaks.map(|(name, peak)| (name.into(), peak)).into())
}

/// Measures the peak memory of the work that reads large records or rows again.
pub async fn rereading_memory() -> Vec<Target> {
    use Ending::{Done, Refused};
    let mut peaks = Vec::new();
    for mib in [100, 250] {
        let text = letters(mib);
        let value = [Bytes::from(format!(r#"{{"n":1,"text":"{text}"}}"#))];
        // A divisor makes every record small enough.
        let ending = if value[0].len() > 160 * MIB { Refused } else { Done };
        let mut add =
            |name: &str, ending: Ending, peak| peaks.push((format!("{name}, {mib} MiB{}", ending.suffix()), peak));
        let json = |command: &[&'static str]| [command, &[TOPIC, "--format", "json"]].concat();
        let mirror = json(&MIRROR[..2]);

        let archive = Archive::directory().await;
        let node = archive.node();
        let mut log = log_of(TOPIC, Format::PLAIN, &value);
        write_log(&node, &log);
        peak_of(&node, &[&mirror[..], &["--max-record-memory", "1MiB"]].concat(), Refused).await;
        add("`retry`", ending, peak_of(&node, &json(&["retry"]), ending).await);
        run(&node, &json(&["retry", "--max-record-memory", "1GiB"])).await;
        add("`rebuild`", Done, peak_of(&node, &json(&["rebuild"]), Done).await);
        let mut records = log.next_records(1);
        records[0].value = Some(r#"{"n":1.5}"#.into());
        log.push(Format::PLAIN, &records);
        write_partition(&node.log_dir(), &log, &[0, 1, 2]);
        add("A change of type", ending, peak_of(&node, &mirror, ending).await);

        let archive = Archive::directory().await;
        let node = archive.node();
        write_log(&node, &log_of(TOPIC, Format::PLAIN, &value));
        peak_of(&node, &MIRROR, Done).await;
        fs::remove_dir_all(node.log_dir()).unwrap();
        write_log(&node, &log_of(TOPIC, Format::PLAIN, &value));
        add("A restored topic", ending, peak_of(&node, &MIRROR, ending).await);
    }
    for (mib, events, updates) in [(35, 3, 0), (30, 1, 20), (100, 1, 0), (250, 1, 0)] {
        let text = letters(mib);
        let archive = Archive::directory().await;
        let node = archive.node();
        let mut log = Log::new(TABLE_TOPIC);
        (0..events).for_each(|id| add_event(&mut log, id, "c", id, &text));
        (0..updates).for_each(|number| add_event(&mut log, events + number, "u", 0, "__debezium_unavailable_value"));
        write_log(&node, &log);
        let ending = if text.len() > 35 * MIB { Refused } else { Done };
        let name = format!("Debezium, {events} × {mib} MiB and {updates} updates{}", ending.suffix());
        peaks.push((name, peak_of(&node, &DEBEZIUM, ending).await));
    }
    report_peaks(peaks)
}

/// How a command is expected to end.
#[derive(Clone, Copy)]
enum Ending {
    Done,
    /// It asks for a higher `--max-record-memory`.
    Refused,
}

impl Ending {
    fn suffix(self) -> &'static str {
        match self {
            Self::Done => "",
            Self::Refused => " (refused)",
        }
    }
}

fn report_peaks(peaks: Vec<(String, usize)>) -> Vec<Target> {
    print_table(["Input", "Peak memory, MiB"], 1, peaks.iter().map(|(name, peak)| [name.clone(), peak.to_string()]));
    let target = |(name, peak)| (peak < MAX_MEMORY_MIB, format!("{name} takes under {MAX_MEMORY_MIB} MiB: {peak}"));
    peaks.into_iter().map(target).collect()
}

/// Returns random text that needs no escape in JSON.
fn letters(mib: usize) -> String {
    let block: String = (0..8 * MIB).map(|_| rand::random_range('#'..='Z')).collect();
    let mut text = block.repeat(mib.div_ceil(8));
    text.truncate(scaled(mib * MIB));
    text
}

/// Returns a new topic that has one batch of these values.
fn log_of(topic: &str, format: Format, values: &[Bytes]) -> Log {
    let mut log = Log::new(topic);
    let mut records = log.next_records(values.len() as i64);
    records.iter_mut().zip(values).for_each(|(record, value)| record.value = Some(value.clone()));
    log.push(format, &records);
    log
}

fn write_log(node: &Node, log: &Log) {
    write_partition(&node.log_dir(), log, &[0, log.end]);
}

/// Appends a Debezium event without a schema, as the only event of transaction `number`.
fn add_event(log: &mut Log, number: usize, op: &str, id: usize, text: &str) {
    let lsn = 1000 + 100 * number;
    let source = json!({
    "connector": "postgresql", "table": "orders", "snapshot": "false", "ts_ms": 1_700_000_000_000_i64,
    "lsn": lsn, "txId": number + 1, "sequence": format!(r#"["{}","{lsn}"]"#, lsn - 50),
    });
    let mut records = log.next_records(1);
    records[0].key = Some(json!({ "id": id }).to_string().into());
    let after = format!(r#"{{"id":{id},"text":"{text}"}}"#);
    records[0].value = Some(format!(r#"{{"before":null,"after":{after},"source":{source},"op":"{op}"}}"#).into());
    log.push(Format::PLAIN, &records);
}

/// Mirrors topics that each have one batch of these values. The command fails if a record does not become a row.
async fn peak_memory_mib(topics: usize, batch_format: Format, values: Vec<Bytes>, format: &str) -> usize {
    let archive = Archive::directory().await;
    let node = archive.node();
    for number in 0..topics {
        write_log(&node, &log_of(&format!("{TOPIC}{number}"), batch_format, &values));
    }
    peak_of(&node, &[&MIRROR[..], &["--format", format]].concat(), Ending::Done).await
}

/// Archives the node's log dir, runs a command, and returns its peak memory in MiB.
async fn peak_of(node: &Node, args: &[&str], ending: Ending) -> usize {
    run(node, &["tier", "logs"]).await;
    let mut command = node.command(args);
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
    let stderr = String::from_utf8_lossy(&output.stderr);
    let is_expected = match ending {
        Ending::Done => output.status.success(),
        Ending::Refused => !output.status.success() && stderr.contains("raise --max-record-memory"),
    };
    assert!(is_expected, "coldlog {args:?} ended with {}: {stderr}", output.status);
    peak_kib >> 10
}
