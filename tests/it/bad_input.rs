//! Tests that invalid input gets an error that names the problem, that nothing is indexed for it, and that the sidecar
//! keeps working.

use std::fs;

use bytes::Bytes;
use coldlog::v1::{CopyHeader, CopyRequest, OffsetRange, Partition, RollHeader, copy_request};
use futures::stream;
use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    client::{committed, reply},
    expect::{assert_fails, assert_same_bytes, has_not_indexed_trailer},
    kafka::{
        batch::Format,
        log::Log,
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    sidecar::Sidecar,
};

async fn assert_unharmed(archive: &Archive, sidecar: &Sidecar) {
    archive.assert_no(".live").await;
    let segment = Segment::of_size("healthy", KIB);
    sidecar.copy(&segment).await.unwrap();
    sidecar.assert_reads(&segment).await;
}

#[tokio::test]
async fn a_torn_or_corrupt_batch_is_refused_in_every_magic() {
    // Each function damages the log. Its second argument is the position of the last batch.
    type Damage = fn(&mut Vec<u8>, usize);
    let damages: [(&str, Damage); 5] = [
        ("CRC", |log, _| *log.last_mut().unwrap() ^= 1),
        ("torn", |log, _| log.truncate(log.len() - 1)),
        ("torn", |log, last| log.truncate(last + 10)),
        ("magic", |log, last| log[last + 16] = 9),
        ("size", |log, last| log[last + 8..last + 12].fill(0xff)),
    ];
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    for magic in 0..=2 {
        for (cause, damage) in damages {
            let mut log = Log::new("orders");
            let format = Format { magic, ..Format::PLAIN };
            log.push(format, &log.next_records(9));
            log.push(format, &log.next_records(1));
            let mut bytes = log.bytes(0..10).to_vec();
            let last = log.bytes(0..9).len();
            damage(&mut bytes, last);
            let segment = Segment { bytes: bytes.into(), ..log.segment(0..10) };
            let path = write_segment(&sidecar.node.log_dir(), &segment);

            let words = [cause, &last.to_string(), path.to_str().unwrap()];
            let by_path = sidecar.copy_file(&segment, file_source(&path)).await;
            assert!(has_not_indexed_trailer(&assert_fails(by_path, Code::InvalidArgument, &words)));
            let streamed = sidecar.send_roll(segment.roll_header(0, segment.streamed()), segment.bytes.clone()).await;
            assert_fails(streamed, Code::InvalidArgument, &words[..2]);
            assert_same_bytes(&fs::read(path).unwrap(), &segment.bytes);
        }
    }
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_corrupt_batch_after_the_first_part_leaves_no_object() {
    let archive = Archive::minio().await;
    let sidecar = archive.sidecar().await;
    let mut segment = Segment::of_size("orders", 18 * MIB);
    let mut bytes = segment.bytes.to_vec();
    *bytes.last_mut().unwrap() ^= 1;
    segment.bytes = bytes.into();

    assert_fails(sidecar.copy(&segment).await, Code::InvalidArgument, &["CRC"]);
    archive.assert_no("data/").await;
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
async fn a_stream_with_the_wrong_size_or_checksum_is_refused() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 110);
    let segment = log.segment(0..100);
    let size = segment.bytes.len().to_string();
    // A batch's leader epoch lies outside its own CRC, so only the stream's checksum can catch this.
    let mut altered = segment.bytes.to_vec();
    altered[12..16].fill(0xff);

    // The short and the long stream both end on a batch boundary.
    for (sent, cause) in
        [(log.bytes(0..90), &size[..]), (Bytes::new(), &size), (log.bytes(0..110), &size), (altered.into(), "crc")]
    {
        assert_fails(
            sidecar.send_copy(segment.copy_header(segment.streamed()), sent).await,
            Code::InvalidArgument,
            &[cause],
        );
    }
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
async fn batches_that_do_not_fit_the_declared_offsets_are_refused() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let log = Log::with_records("orders", 100);
    let backwards = [log.bytes(50..100), log.bytes(0..50)].concat().into();
    for (offsets, bytes) in [(0..50, log.bytes(0..100)), (50..100, log.bytes(0..100)), (0..100, backwards)] {
        let segment = Segment { bytes, ..log.segment(offsets) };
        assert_fails(sidecar.copy(&segment).await, Code::InvalidArgument, &["offset"]);
    }
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
async fn a_topic_name_that_kafka_would_refuse_is_refused() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    for topic in ["", ".", "..", "../escape", "a/b", "a b", "nul\0", "주문", &"x".repeat(250)] {
        let log = Log::with_records(topic, 10);
        let segment = log.segment(0..10);
        for result in [
            sidecar.copy(&segment).await,
            sidecar.delete(&segment).await,
            sidecar.roll(&log, 0..10).await.map(drop),
            sidecar.fetch(committed(&log, 0)).await.map(drop),
            sidecar.trim(&log, 5).await,
        ] {
            assert_fails(result, Code::InvalidArgument, &["topic"]);
        }
    }
    assert_eq!(archive.contents().await, ["archive"]);
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
async fn awkward_topic_names_that_kafka_allows_work() {
    let archive = Archive::directory().await;
    let logs = [".snapshot", "a.", "...", "_", "-", &"x".repeat(249)].map(|topic| Log::with_records(topic, 10));
    let writer = archive.sidecar().await;
    let reader = archive.sidecar().await;
    for log in &logs {
        writer.roll_at(log, &[0, 10]).await;
        reader.assert_fetches(log, 0..10).await;
    }
}

#[tokio::test]
async fn an_invalid_field_is_named_in_the_error() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", KIB);
    let partition = || segment.partition.clone();

    let copy = || segment.copy_header(segment.streamed());
    let named = |change: fn(&mut coldlog::v1::Segment)| {
        let mut header = copy();
        change(header.segment.as_mut().unwrap());
        header
    };
    for (field, header) in [
        ("segment", CopyHeader { segment: None, ..copy() }),
        ("log", CopyHeader { log: None, ..copy() }),
        ("partition", named(|segment| segment.partition = None)),
        ("id", named(|segment| segment.id.truncate(15))),
        ("offset", named(|segment| segment.start_offset = -1)),
        ("offset", named(|segment| segment.end_offset = i64::MAX)),
        ("epochs", named(|segment| segment.epochs.clear())),
    ] {
        assert_fails(sidecar.send_copy(header, segment.bytes.clone()).await, Code::InvalidArgument, &[field]);
    }

    let roll = || segment.roll_header(0, segment.streamed());
    for (field, header) in [
        ("topic_id", RollHeader { partition: Some(Partition { topic_id: "short".into(), ..partition() }), ..roll() }),
        ("partition", RollHeader { partition: Some(Partition { partition: -1, ..partition() }), ..roll() }),
        ("leader_epoch", RollHeader { leader_epoch: -1, ..roll() }),
        ("offsets", RollHeader { offsets: None, ..roll() }),
        ("offsets", RollHeader { offsets: Some(OffsetRange { start: 5, end: 0 }), ..roll() }),
        ("epochs", RollHeader { epochs: Log::new("orders").elect().epochs.iter().rev().copied().collect(), ..roll() }),
    ] {
        assert_fails(sidecar.send_roll(header, segment.bytes.clone()).await, Code::InvalidArgument, &[field]);
    }

    let chunk = CopyRequest { part: Some(copy_request::Part::Chunk(segment.bytes.clone())) };
    for headless in [vec![], vec![chunk]] {
        assert_fails(reply(sidecar.segments().copy(stream::iter(headless))).await, Code::InvalidArgument, &["header"]);
    }
    assert_unharmed(&archive, &sidecar).await;
}

#[tokio::test]
async fn different_bytes_under_a_stored_segment_id_are_refused() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    let segment = log.segment(0..10);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&segment).await.unwrap();
    sidecar.roll_at(&log, &[0, 10]).await;
    let stored = archive.keys("").await;

    // The first value gives the segment the same size as the stored one.
    for value in ["RECORD 0 OF EPOCH 0", "shorter"] {
        let mut other = Log::of(log.partition.clone());
        let mut records = other.next_records(10);
        records[0].value = Some(value.into());
        other.push(Format::PLAIN, &records);

        let impostor = Segment { bytes: other.bytes(0..10), ..segment.clone() };
        for result in [sidecar.copy(&impostor).await, sidecar.copy_file(&impostor, sidecar.on_disk(&impostor)).await] {
            assert!(!has_not_indexed_trailer(&assert_fails(result, Code::AlreadyExists, &["other bytes"])));
        }
        assert_fails(sidecar.roll(&other, 0..10).await, Code::AlreadyExists, &["other bytes"]);
    }
    assert_eq!(archive.keys("").await, stored);
    archive.sidecar().await.assert_reads(&segment).await;
}
