//! Tests the `Segments` service in normal operation.

use bytes::Bytes;
use coldlog::v1::{IndexFiles, IndexKind};
use tonic::Code;

use crate::support::{
    KIB, MIB,
    archive::Archive,
    expect::{assert_fails, assert_same_bytes},
    kafka::{log::Log, segment::Segment},
    proxy::{Fault, Op, on},
};

#[tokio::test]
async fn an_empty_sidecar_finds_everything_in_a_directory() {
    assert_empty_sidecar_finds_everything(Archive::directory().await).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_empty_sidecar_finds_everything_in_s3() {
    assert_empty_sidecar_finds_everything(Archive::minio().await).await;
}

async fn assert_empty_sidecar_finds_everything(archive: Archive) {
    let mut log = Log::new("orders");
    // The sizes lie below and above that of one upload part. Each is uploaded once by path and once as a stream.
    let segments = [KIB, 9 * MIB, KIB, 9 * MIB].map(|size| log.fill(size).roll());
    let rolled = Log::with_records("payments", 200);
    let writer = archive.sidecar().await;
    for (by_path, streamed) in segments[..2].iter().zip(&segments[2..]) {
        writer.copy_file(by_path, writer.on_disk(by_path)).await.unwrap();
        writer.copy(streamed).await.unwrap();
    }
    writer.roll_at(&rolled, &[0, 100, 200]).await;
    writer.kill().await;

    let reader = archive.sidecar().await;
    reader.assert_fetches(&rolled, 0..200).await;
    for segment in &segments {
        reader.assert_reads(segment).await;
        assert_eq!(reader.read_index(segment, IndexKind::Time).await.unwrap(), segment.indexes.time);
        let keys = archive.keys(&segment.hex_id()).await;
        let stored = keys.iter().find(|key| key.ends_with(".log")).unwrap();
        assert_same_bytes(&archive.get(stored).await, &segment.bytes);
    }
}

#[tokio::test]
async fn any_byte_range_can_be_read() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 3 * MIB + 500 * KIB);
    archive.seed([&segment]).await;
    let sidecar = archive.sidecar().await;
    let size = segment.bytes.len();

    for range in [MIB - 1..MIB + 1, 0..1, 7..7, MIB..2 * MIB, 5..3 * MIB + 5, size - 1..size + 99, size..size + 1] {
        sidecar.assert_reads_range(&segment, range).await;
    }
    assert_same_bytes(&sidecar.read(&segment, 9, usize::MAX).await.unwrap(), &segment.bytes[9..]);
    assert_fails(sidecar.read(&segment, size + 1, 1).await, Code::OutOfRange, &[]);
}

#[tokio::test]
async fn absent_and_empty_index_files_stay_distinct() {
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let full = log.append(30).transact(7, 5).abort(7).roll();
    let nothing = || Some(Bytes::new());
    let indexes = IndexFiles {
        offset: nothing(),
        time: nothing(),
        transaction: nothing(),
        producer_snapshot: nothing(),
        leader_epochs: nothing(),
    };
    let empty = Segment { indexes, ..log.append(30).roll() };
    let absent = Segment { indexes: IndexFiles::default(), ..log.fill(200 * KIB).roll() };
    archive.seed([&full, &empty, &absent]).await;

    let sidecar = archive.sidecar().await;
    for segment in [&full, &empty, &absent] {
        sidecar.assert_reads(segment).await;
        for (kind, sent) in [
            (IndexKind::Offset, &segment.indexes.offset),
            (IndexKind::Time, &segment.indexes.time),
            (IndexKind::Transaction, &segment.indexes.transaction),
            (IndexKind::ProducerSnapshot, &segment.indexes.producer_snapshot),
            (IndexKind::LeaderEpochs, &segment.indexes.leader_epochs),
        ] {
            let is_built = sent.is_none() && matches!(kind, IndexKind::Offset | IndexKind::Time);
            if !is_built {
                assert_eq!(&sidecar.read_index(segment, kind).await.unwrap(), sent, "{kind:?}");
            }
        }
    }
}

#[tokio::test]
async fn an_absent_offset_or_time_index_is_built() {
    let archive = Archive::directory().await;
    let mut log = Log::with_records("orders", 10);
    log.roll();
    let segment = log.fill(500 * KIB).roll();
    archive.seed([&Segment { indexes: IndexFiles::default(), ..segment.clone() }]).await;

    let sidecar = archive.sidecar().await;
    // The test segment's indexes have an entry for every batch, so they contain every entry that the sidecar builds.
    for (kind, entry_size, dense) in
        [(IndexKind::Offset, 8, &segment.indexes.offset), (IndexKind::Time, 12, &segment.indexes.time)]
    {
        let built = sidecar.read_index(&segment, kind).await.unwrap().unwrap();
        let dense: Vec<_> = dense.as_ref().unwrap().chunks(entry_size).collect();
        assert!(!built.is_empty() && built.chunks(entry_size).all(|entry| dense.contains(&entry)), "{kind:?}");
    }
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn an_interrupted_index_comes_whole_or_fails_and_is_never_absent() {
    let (archive, proxy) = Archive::behind_proxy().await;
    let mut segment = Log::new("orders").transact(7, 5).abort(7).roll();
    // This makes the index long enough to need several messages.
    segment.indexes.transaction = segment.indexes.transaction.map(|entry| entry.repeat(70_000).into());
    archive.seed([&segment]).await;
    let sidecar = archive.sidecar().await;

    let cut = proxy.always(on(Op::Get, ".meta"), Fault::CutReply);
    assert_fails(sidecar.read_index(&segment, IndexKind::Transaction).await, Code::Unavailable, &[]);
    cut.lift();

    let cut = proxy.once(on(Op::Get, ".meta"), Fault::CutReply);
    let index = sidecar.read_index(&segment, IndexKind::Transaction).await.unwrap();
    cut.lift();
    assert_same_bytes(&index.unwrap(), &segment.indexes.transaction.unwrap());
}

#[tokio::test]
async fn a_repeated_copy_stores_nothing_more() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 100 * KIB);
    let sidecar = archive.sidecar().await;
    sidecar.copy(&segment).await.unwrap();
    let stored = archive.contents().await;

    sidecar.copy_file(&segment, sidecar.on_disk(&segment)).await.unwrap();
    archive.sidecar().await.copy(&segment).await.unwrap();
    assert_eq!(archive.contents().await, stored);
}

#[tokio::test]
async fn a_deleted_segment_is_gone_and_its_neighbour_is_not() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let deleted = log.segment(0..100);
    let kept = log.segment(100..200);
    archive.seed([&deleted, &kept]).await;
    let sidecar = archive.sidecar().await;
    sidecar.assert_reads(&deleted).await;

    // The second delete finds the segment already gone, and the third names an id that was never stored.
    for segment in [&deleted, &deleted, &log.segment(100..200)] {
        sidecar.delete(segment).await.unwrap();
    }
    for sidecar in [sidecar, archive.sidecar().await] {
        assert_fails(sidecar.read_all(&deleted).await, Code::NotFound, &[]);
        assert_fails(sidecar.read_index(&deleted, IndexKind::Transaction).await, Code::NotFound, &[]);
        sidecar.assert_reads(&kept).await;
    }
    assert!(archive.key(&deleted.hex_id()).await.ends_with(".gone"));
}

#[tokio::test]
async fn a_segment_that_another_sidecar_just_stored_is_found() {
    let archive = Archive::directory().await;
    let log = Log::with_records("orders", 200);
    let first = log.segment(0..100);
    let second = log.segment(100..200);
    let leader = archive.sidecar().await;
    let follower = archive.sidecar().await;
    leader.copy(&first).await.unwrap();
    follower.assert_reads(&first).await;
    assert_fails(follower.read_all(&second).await, Code::NotFound, &[]);

    leader.copy(&second).await.unwrap();
    follower.assert_reads(&second).await;
}
