//! Tests the documented size limits: large but valid input works, and input over a limit is refused without being read.

use bytes::Bytes;
use coldlog::v1::{CopyRequest, LogSource, copy_request::Part};
use futures::{StreamExt, stream};
use tonic::{Code, Status};

use crate::support::{
    KIB, MIB,
    archive::Archive,
    client::reply,
    expect::{assert_fails, assert_mentions},
    kafka::{
        batch::Format,
        codec::Codec,
        log::{Log, time_of},
        segment::Segment,
    },
    sidecar::Sidecar,
};

/// Declares `size` bytes, sends `first` and keeps the stream open, so only an early refusal can end the call.
async fn begin_copy(sidecar: &Sidecar, size: u64, first: Bytes) -> Result<(), Status> {
    let segment = Segment::of_size("orders", KIB);
    let parts = [Part::Header(segment.copy_header(LogSource { size, ..segment.streamed() })), Part::Chunk(first)];
    let requests = stream::iter(parts.map(|part| CopyRequest { part: Some(part) })).chain(stream::pending());
    reply(sidecar.segments().copy(requests)).await.map(drop)
}

#[tokio::test]
async fn a_batch_of_many_blocks_is_stored_and_fetched_whole() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    let mut records = log.next_records(1);
    records[0].value = Some(vec![b'x'; 20 * MIB].into());
    log.push(Format::PLAIN, &records).append(10);

    let sidecar = archive.sidecar().await;
    sidecar.roll_at(&log, &[0, 21]).await;
    sidecar.assert_fetches(&log, 0..21).await;
}

#[tokio::test]
async fn a_segment_batch_or_message_over_its_limit_is_refused_at_once() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let batch = Segment::of_size("orders", KIB).bytes;
    let mut huge_batch = batch.to_vec();
    huge_batch[8..12].copy_from_slice(&(256 * MIB as u32).to_be_bytes());
    // The sidecar checks a log one upload part at a time.
    huge_batch.resize(8 * MIB, 0);

    assert_fails(begin_copy(&sidecar, (64 << 30) + 1, batch).await, Code::InvalidArgument, &["64 GiB"]);
    assert_fails(begin_copy(&sidecar, 1 << 30, huge_batch.into()).await, Code::InvalidArgument, &["256 MiB"]);
    let huge_message = begin_copy(&sidecar, 1 << 30, vec![0; 128 * MIB].into()).await.unwrap_err();
    assert_mentions(huge_message.message(), &["limit", &(128 * MIB).to_string()]);
    assert!(matches!(huge_message.code(), Code::InvalidArgument | Code::OutOfRange), "{huge_message}");
    archive.assert_no(".live").await;
    sidecar.assert_healthy().await;
}

#[tokio::test]
async fn a_batch_that_decompresses_past_the_limit_fails_only_reads_that_decompress_it() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 10);
    // Zstandard frames can be concatenated, which gives 16 GiB of zeros without compressing that much.
    let zeros = Codec::Zstd.compress(2, vec![0; 16 * MIB]).repeat(1024);
    // The first record declares a length of 1 GiB, so that a lookup has to read past the limit to reach the second.
    let bomb = [Codec::Zstd.compress(2, vec![0x80, 0x80, 0x80, 0x80, 0x08]), zeros].concat();
    let records = Log::new("orders").next_records(10);
    let bytes = Format { codec: Codec::Zstd, ..Format::PLAIN }.frame(0, &records, &bomb).into();
    let segment = Segment { bytes, ..log.segment(0..10) };
    let sidecar = archive.sidecar().await;
    sidecar.copy(&segment).await.unwrap();

    assert_mentions(sidecar.offset_for_time(&log, time_of(5)).await.unwrap_err().message(), &["512 MiB"]);
    archive.node().run(&["cat", "orders"]).await.exited(1, &["512 MiB"]);
    sidecar.assert_reads(&segment).await;
}
