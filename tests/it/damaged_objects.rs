//! Tests that a read of a damaged or missing object returns an error, and never wrong bytes.

use bytes::Bytes;
use coldlog::v1::IndexKind;
use tonic::Code;

use crate::support::{
    MIB,
    archive::Archive,
    client::committed,
    expect::assert_fails,
    kafka::{log::Log, segment::Segment},
};

#[tokio::test]
async fn a_truncated_log_in_a_directory_is_data_loss() {
    assert_truncated_log_is_data_loss(Archive::directory().await).await;
}

#[tokio::test]
#[ignore = "needs MinIO: run make test"]
async fn a_truncated_log_in_s3_is_data_loss() {
    assert_truncated_log_is_data_loss(Archive::minio().await).await;
}

async fn assert_truncated_log_is_data_loss(archive: Archive) {
    let mut log = Log::new("orders");
    log.fill(3 * MIB);
    let segment = log.segment(0..log.end);
    archive.seed([&segment]).await;
    let key = archive.key(".log").await;
    let size = segment.bytes.len();

    let batch_boundary = log.bytes(0..30).len();
    for cut in [batch_boundary + 100, batch_boundary, 2 * MIB, 0] {
        archive.put(&key, segment.bytes.slice(..cut)).await;
        let sidecar = archive.sidecar().await;
        let sizes = [&size.to_string()[..], &cut.to_string()];
        assert_fails(sidecar.read_all(&segment).await, Code::DataLoss, &sizes);
        assert_fails(sidecar.read(&segment, size - 1, 1).await, Code::DataLoss, &sizes);
        assert_fails(sidecar.fetch_all(committed(&log, 0)).await, Code::DataLoss, &sizes);

        // Neither the short block nor the error was cached.
        archive.put(&key, segment.bytes.clone()).await;
        sidecar.assert_reads(&segment).await;
    }
}

fn with_a_flipped_bit(bytes: &[u8], position: usize) -> Bytes {
    let mut bytes = bytes.to_vec();
    bytes[position] ^= 1;
    bytes.into()
}

async fn stored_segment() -> (Archive, Segment) {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 3 * MIB);
    archive.seed([&segment]).await;
    (archive, segment)
}

#[tokio::test]
async fn a_flipped_bit_fails_only_the_block_that_holds_it() {
    let (archive, segment) = stored_segment().await;
    let key = archive.key(".log").await;
    archive.put(&key, with_a_flipped_bit(&segment.bytes, MIB + 5)).await;

    let sidecar = archive.sidecar().await;
    assert_fails(sidecar.read_all(&segment).await, Code::DataLoss, &[&key]);
    sidecar.assert_reads_range(&segment, 0..MIB).await;
    sidecar.assert_reads_range(&segment, 2 * MIB..3 * MIB).await;
    archive.node().run(&["cat", "orders", "--format", "raw"]).await.exited(1, &[&key]);
}

#[tokio::test]
async fn a_damaged_meta_is_data_loss() {
    let (archive, segment) = stored_segment().await;
    let key = archive.key(".meta").await;
    let meta = archive.get(&key).await;
    for damaged in [with_a_flipped_bit(&meta, meta.len() / 2), meta.slice(..meta.len() - 1), Bytes::new()] {
        archive.put(&key, damaged).await;
        let sidecar = archive.sidecar().await;
        assert_fails(sidecar.read_index(&segment, IndexKind::Transaction).await, Code::DataLoss, &[&key]);
        assert_fails(sidecar.read_all(&segment).await, Code::DataLoss, &[&key]);
    }
}

#[tokio::test]
async fn an_indexed_segment_whose_object_is_missing_is_data_loss_and_not_absent() {
    let (archive, segment) = stored_segment().await;
    for kind in [".log", ".meta"] {
        archive.remove(kind).await;
        assert_fails(archive.sidecar().await.read_all(&segment).await, Code::DataLoss, &[kind]);
    }
}

#[tokio::test]
async fn a_segment_that_another_sidecar_deleted_is_absent_and_not_data_loss() {
    let (archive, segment) = stored_segment().await;
    let reader = archive.sidecar().await;
    reader.assert_reads_range(&segment, 0..1).await;

    archive.sidecar().await.delete(&segment).await.unwrap();
    assert_fails(reader.read(&segment, 2 * MIB, 1).await, Code::NotFound, &[]);
}
