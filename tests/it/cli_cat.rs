//! Tests `coldlog cat`.

use std::process::Stdio;

use coldlog::v1::Partition;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::support::{
    MIB,
    archive::Archive,
    expect::assert_same_bytes,
    kafka::{
        batch::{Format, Record},
        log::{Log, time_of},
    },
    node::Outcome,
    wait::with_timeout,
};

async fn archive_of(log: &Log, boundaries: &[i64]) -> Archive {
    let archive = Archive::directory().await;
    archive.sidecar().await.roll_at(log, boundaries).await;
    archive
}

async fn cat(archive: &Archive, flags: &[&str]) -> Outcome {
    archive.node().run(&[&["cat", "orders"], flags].concat()).await
}

#[tokio::test]
async fn cat_reads_every_codec_in_every_magic() {
    let mut log = Log::new("orders");
    let mut expected = Vec::new();
    for format in Format::all() {
        expected.extend((log.end..log.end + 10).map(|offset| {
            json!({
                "topic": "orders", "partition": 0, "offset": offset,
                "timestamp": if format.magic == 0 { -1 } else { time_of(offset) },
                "key": format!("key {offset}"), "value": format!("record {offset} of epoch 0"), "headers": [],
            })
        }));
        log.push(format, &log.next_records(10));
    }
    let archive = archive_of(&log, &[0, 70, log.end]).await;

    let printed = cat(&archive, &[]).await.succeeded().json_lines();
    assert_eq!(printed.len(), expected.len());
    printed.iter().zip(&expected).for_each(|(printed, expected)| assert_eq!(printed, expected));
    let values: String = expected.iter().map(|record| format!("{}\n", record["value"].as_str().unwrap())).collect();
    assert_eq!(cat(&archive, &["--format", "value"]).await.succeeded().text(), values);
    assert_same_bytes(&cat(&archive, &["--format", "raw"]).await.succeeded().stdout, &log.bytes(0..log.end));
}

#[tokio::test]
async fn cat_distinguishes_null_empty_and_binary_fields() {
    let mut log = Log::new("orders");
    let headers = vec![("trace", Some("\"주문\"\n".into())), ("trace", None), ("raw", Some(vec![0x80].into()))];
    let records = [
        Record { offset: 0, timestamp: 5, key: None, value: Some(vec![0xff, 0xfe].into()), headers },
        Record { offset: 1, timestamp: 6, key: Some("".into()), value: None, headers: Vec::new() },
    ];
    let archive = archive_of(log.push(Format::PLAIN, &records), &[0, 2]).await;

    let printed = cat(&archive, &[]).await.succeeded().json_lines();
    let fields: Vec<_> =
        printed.iter().map(|record| json!([record["key"], record["value"], record["headers"]])).collect();
    let headers = json!([
        {"key": "trace", "value": "\"주문\"\n"}, {"key": "trace", "value": null}, {"key": "raw", "value": {"base64": "gA=="}},
    ]);
    assert_eq!(fields, [json!([null, {"base64": "//4="}, headers]), json!(["", null, []])]);
    assert_eq!(cat(&archive, &["--format", "value"]).await.succeeded().stdout, b"\xff\xfe\n\n");
}

#[tokio::test]
async fn from_and_to_take_offsets_or_times() {
    let archive = archive_of(&Log::with_records("orders", 200), &[0, 100, 200]).await;
    let cases: [(&[&str], _); 7] = [
        (&["--from", "95", "--to", "103"], 95..103),
        (&["--to", "3"], 0..3),
        (&["--from", "198", "--to", "9999"], 198..200),
        (&["--from", "200"], 0..0),
        // Offset 0 is at 22:13:20, and each record is a second later than the last.
        (&["--from", "2023-11-14T22:14:55Z", "--to", "2023-11-15T07:15:03+09:00"], 95..103),
        (&["--from", "2023-11-14T22:16:37.5Z", "--to", "2030-01-01T00:00:00Z"], 198..200),
        (&["--from", "2030-01-01T00:00:00Z"], 0..0),
    ];
    for (flags, offsets) in cases {
        assert_eq!(cat(&archive, flags).await.succeeded().offsets(), Vec::from_iter(offsets), "{flags:?}");
    }
    cat(&archive, &["--from", "yesterday"]).await.exited(2, &["yesterday"]);
}

#[tokio::test]
async fn a_time_can_be_local_or_an_age() {
    let mut log = Log::with_records("orders", 200);
    let now_ms = coldlog_common::runtime::now_ms();
    let recent = [3, 1].map(|hours| Record {
        offset: 200 + (3 - hours) / 2,
        timestamp: now_ms - hours * 3_600_000,
        ..Record::default()
    });
    let archive = archive_of(log.push(Format::PLAIN, &recent), &[0, 100, 202]).await;
    let node = archive.node().env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3");
    let from = async |time: &str| node.run(&["cat", "orders", "--from", time]).await;

    // Offset 0 is at 23:13:20 in this zone.
    for (time, first) in [
        ("2023-11-14", 0),
        ("2023-11-15", 200),
        ("2023-11-14 23:15", 100),
        ("2023-11-14T23:15:01", 101),
        ("2023-11-14 22:15Z", 100),
        ("2h ago", 201),
        ("4 hours ago", 200),
    ] {
        assert_eq!(from(time).await.succeeded().offsets(), Vec::from_iter(first..202), "{time}");
    }
    from("2023-10-29 02:30").await.exited(2, &["repeats that time"]);
    assert_eq!(from("2023-10-29T02:30:00+01:00").await.succeeded().offsets().len(), 202);
    from("2M ago").await.exited(2, &["minutes or months"]);
    node.run(&["trim", "orders", "--before", "2023-11-15"]).await.exited(2, &["with its zone"]);
}

#[tokio::test]
async fn tail_counts_the_records_that_would_be_printed() {
    let mut log = Log::with_records("orders", 100);
    log.transact(1, 2).commit(1).transact(2, 50).abort(2).transact(3, 1).append(1);
    let archive = archive_of(&log, &[0, 90, 153, log.end]).await;

    let last = cat(&archive, &["--tail", "4"]).await.exited(0, &["from offset 154 are left out"]);
    assert_eq!(last.offsets(), [99, 100, 101, 155]);
    assert_eq!(cat(&archive, &["--tail", "3", "--uncommitted"]).await.succeeded().offsets(), [152, 154, 155]);
    assert_eq!(cat(&archive, &["--tail", "2", "--to", "91"]).await.succeeded().offsets(), [89, 90]);
    assert_eq!(
        cat(&archive, &["--tail", "500", "--from", "98", "--to", "101"]).await.succeeded().offsets(),
        [98, 99, 100]
    );
    cat(&archive, &["--tail", "0"]).await.exited(2, &["from 1 to"]);
    cat(&archive, &["--tail", "1", "--format", "raw"]).await.exited(2, &["whole batches"]);
}

#[tokio::test]
async fn cat_reads_all_partitions_or_only_the_requested_one() {
    let first = Log::with_records("orders", 2);
    let archive = archive_of(&first, &[0, 2]).await;
    archive.seed([&Log::of(Partition { partition: 10, ..first.partition }).append(1).roll()]).await;
    let partitions = async |flags| {
        let records = cat(&archive, flags).await.succeeded().json_lines();
        records.iter().map(|record| record["partition"].as_i64().unwrap()).collect::<Vec<_>>()
    };

    assert_eq!(partitions(&[]).await, [0, 0, 10]);
    assert_eq!(partitions(&["--partition", "10"]).await, [10]);
    cat(&archive, &["--partition", "3"]).await.exited(1, &["3"]);
}

#[tokio::test]
async fn aborted_records_show_only_on_request() {
    let mut log = Log::new("orders");
    log.transact(1, 2).transact(2, 2).abort(1).commit(2);
    let archive = archive_of(&log, &[0, 4, 6]).await;

    assert_eq!(cat(&archive, &[]).await.succeeded().offsets(), [2, 3]);
    assert_eq!(cat(&archive, &["--from", "1", "--to", "3"]).await.succeeded().offsets(), [2]);
    assert_eq!(cat(&archive, &["--uncommitted"]).await.succeeded().offsets(), [0, 1, 2, 3]);
    assert_same_bytes(&cat(&archive, &["--format", "raw"]).await.succeeded().stdout, &log.bytes(0..6));
}

#[tokio::test]
async fn cat_reports_a_gap_continues_and_exits_1() {
    let log = Log::with_records("orders", 300);
    let archive = archive_of(&log, &[0, 100]).await;
    archive.sidecar().await.roll_at(&log, &[200, 300]).await;

    assert_eq!(cat(&archive, &[]).await.exited(1, &["100"]).offsets(), Vec::from_iter((0..100).chain(200..300)));
    cat(&archive, &["--to", "100"]).await.succeeded();
}

#[tokio::test]
async fn cat_exits_quietly_when_its_output_is_closed() {
    let mut log = Log::new("orders");
    log.fill(2 * MIB);
    let archive = archive_of(&log, &[0, log.end]).await;
    let node = archive.node();
    let mut command = node.command(&["cat", "orders", "--format", "raw"]);
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    // The test reads one byte and closes the pipe, like `| head -c 1`.
    with_timeout("the first byte", process.stdout.take().unwrap().read_u8()).await.unwrap();
    let output = with_timeout("cat to exit", process.wait_with_output()).await.unwrap();
    assert_eq!((output.status.code(), str::from_utf8(&output.stderr).unwrap()), (Some(0), ""));
}

#[tokio::test]
async fn cat_explains_a_range_that_the_archive_does_not_cover() {
    let archive = Archive::directory().await;
    archive.seed([&Log::with_records("orders", 600).roll()]).await;
    let node = archive.node();
    let cat = async |flags: &[&str]| node.run(&[&["cat", "orders"], flags].concat()).await;
    let short = cat(&["--to", "2030-01-01T00:00:00Z"]).await.exited(0, &["--to 2030", "ends before offset 600"]);
    assert_eq!(short.offsets().len(), 600);
    cat(&["--from", "1790000000055"]).await.exited(0, &["ends before offset 600", "2026-09-21T14:13:20.055Z"]);
    cat(&["--from", "500", "--to", "100"]).await.exited(2, &["--from 500 is after --to 100"]);
    cat(&["--from", "500", "--to", "2023-11-14T22:15:00Z"]).await.exited(0, &["before offset 500"]);
    assert_eq!(cat(&["--from", "100", "--to", "600"]).await.succeeded().stderr, "");
}
