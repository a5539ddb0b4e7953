//! Tests that the disk cache stays within its size limit, survives a restart, and can fail without failing a read.

use std::{fs, path::PathBuf};

use coldlog::v1::IndexKind;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::support::{
    KIB, MIB,
    archive::{Archive, files_under},
    kafka::{log::Log, segment::Segment},
    node::Node,
    wait::{abandon, until},
};

fn cache_dir(node: &Node) -> PathBuf {
    node.data_dir().join("cache")
}

fn cache_files(node: &Node) -> Vec<PathBuf> {
    files_under(&cache_dir(node))
}

/// Returns the path at which the cache would keep a block of an unrelated segment.
fn block_file(node: &Node, block: usize, length: usize) -> PathBuf {
    cache_dir(node).join(format!("{:032x}-{:016x}-{block}-{length}.block", 1, 1))
}

/// Returns the size of the cache's files. It lists the names before it reads any size, so that it never counts both a
/// file and the one that replaces it.
fn disk_use(node: &Node) -> usize {
    cache_files(node).iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len() as usize).sum()
}

/// Returns a stopped node whose disk cache holds the whole of a segment.
async fn warm_node() -> (Archive, Node, Segment) {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 4 * MIB);
    archive.seed([&segment]).await;
    let sidecar = archive.sidecar().await;
    sidecar.assert_reads(&segment).await;
    until("the disk cache to fill", async || disk_use(&sidecar.node) >= segment.bytes.len()).await;
    (archive, sidecar.stop().await, segment)
}

#[tokio::test]
async fn the_cache_survives_a_restart() {
    let (archive, node, segment) = warm_node().await;
    archive.remove(".log").await;
    node.serve().await.assert_reads(&segment).await;
}

#[tokio::test]
async fn a_long_scan_reaches_the_disk_only_when_it_is_repeated() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 80 * MIB);
    archive.seed([&segment]).await;
    let sidecar = archive.node().cache("16MiB", "1GiB").serve().await;
    sidecar.assert_reads(&segment).await;
    assert!(disk_use(&sidecar.node) < 50 * MIB, "{} bytes", disk_use(&sidecar.node));

    // A write is skipped while the disk is slow, so more than one repetition may be needed.
    until("the disk cache to fill", async || {
        sidecar.assert_reads(&segment).await;
        disk_use(&sidecar.node) >= segment.bytes.len()
    })
    .await;
    archive.remove(".log").await;
    sidecar.stop().await.serve().await.assert_reads(&segment).await;
}

#[tokio::test]
async fn damaged_cache_files_are_never_served() {
    let damages: [fn(&mut Vec<Vec<u8>>); 4] = [
        |files| files.iter_mut().for_each(|file| *file.iter_mut().nth_back(50).unwrap() ^= 1),
        |files| files.iter_mut().for_each(|file| file.truncate(file.len() / 2)),
        |files| files.iter_mut().for_each(Vec::clear),
        // Each file is intact, but has another file's name.
        |files| files.rotate_left(1),
    ];
    for damage in damages {
        let (_archive, node, segment) = warm_node().await;
        let paths = cache_files(&node);
        let mut contents = paths.iter().map(|path| fs::read(path).unwrap()).collect();
        damage(&mut contents);
        paths.iter().zip(contents).for_each(|(path, content)| fs::write(path, content).unwrap());
        node.serve().await.assert_reads(&segment).await;
    }
}

#[tokio::test]
async fn disk_use_stays_within_the_limit_and_partial_files_are_deleted_at_start() {
    const LIMIT: usize = 20 * MIB;
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let mut segments: Vec<_> = (0..20).map(|_| log.fill(3 * MIB).roll()).collect();
    for segment in &mut segments {
        // This size would exceed the limit if the cache did not count index files.
        segment.indexes.producer_snapshot = Some(segment.bytes.slice(..300 * KIB));
    }
    archive.seed(&segments).await;

    let sidecar = archive.node().cache("4MiB", &LIMIT.to_string()).serve().await;
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..200 {
        let segment = &segments[random.random_range(0..segments.len())];
        let position = random.random_range(0..segment.bytes.len());
        sidecar.read_index(segment, IndexKind::Offset).await.unwrap();
        sidecar.assert_reads_range(segment, position..position + MIB).await;
        assert!(disk_use(&sidecar.node) <= LIMIT);
    }
    assert!(disk_use(&sidecar.node) > 0);

    let before = cache_files(&sidecar.node);
    let read_on = async {
        for segment in segments.iter().cycle().take(1000) {
            sidecar.assert_reads(segment).await;
        }
    };
    abandon(read_on, until("the cache to change", async || cache_files(&sidecar.node) != before)).await;
    let node = sidecar.kill().await;
    assert!(disk_use(&node) <= LIMIT);
    // The kill may not have interrupted a write, so the test creates a partial file itself.
    let leftover = block_file(&node, 0, 2 * LIMIT);
    fs::write(&leftover, vec![0; LIMIT]).unwrap();

    let sidecar = node.serve().await;
    until("the leftover to go", async || !leftover.exists()).await;
    sidecar.assert_reads(&segments[0]).await;
    assert!(disk_use(&sidecar.node) <= LIMIT);
}

#[tokio::test]
async fn a_smaller_limit_shrinks_the_cache_at_start() {
    let (_archive, node, segment) = warm_node().await;
    let sidecar = node.cache("8MiB", "2MiB").serve().await;
    until("the cache to shrink", async || disk_use(&sidecar.node) <= 2 * MIB).await;
    sidecar.assert_reads(&segment).await;
}

#[tokio::test]
async fn a_cache_full_of_small_entries_evicts_a_few_at_a_time() {
    const LIMIT: usize = 2 * MIB;
    let archive = Archive::directory().await;
    let mut log = Log::new("orders");
    let segments: Vec<_> = (0..200).map(|_| log.fill(20 * KIB).roll()).collect();
    archive.seed(&segments).await;
    let sidecar = archive.node().cache("4MiB", &LIMIT.to_string()).serve().await;

    // Reading backwards keeps read-ahead from caching other segments.
    for (read, segment) in segments.iter().rev().enumerate() {
        sidecar.assert_reads(segment).await;
        let used = disk_use(&sidecar.node);
        assert!(used <= LIMIT && (read < 120 || used > LIMIT / 2), "{used} bytes after {read} reads");
    }
}

#[tokio::test]
async fn a_cache_of_fifty_thousand_files_evicts_only_as_much_as_needed() {
    const FILES: usize = 50_000;
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 2 * MIB);
    archive.seed([&segment]).await;
    let node = archive.node().cache("4MiB", &(FILES * 4 * KIB).to_string());
    fs::create_dir_all(cache_dir(&node)).unwrap();
    (0..FILES).for_each(|block| fs::write(block_file(&node, block, 0), "").unwrap());

    let sidecar = node.serve().await;
    sidecar.assert_reads(&segment).await;
    until("the segment to be cached", async || disk_use(&sidecar.node) > segment.bytes.len()).await;
    assert!((FILES - 520..FILES - 500).contains(&cache_files(&sidecar.node).len()));
}

#[tokio::test]
async fn reads_go_to_the_store_when_the_cache_cannot_be_written() {
    let (archive, node, warm) = warm_node().await;
    let cold = Segment::of_size("payments", 4 * MIB);
    archive.seed([&cold]).await;
    let sidecar = node.serve().await;

    // Unlike a permission, a file in the directory's place stops root too.
    fs::remove_dir_all(cache_dir(&sidecar.node)).unwrap();
    fs::write(cache_dir(&sidecar.node), "").unwrap();
    sidecar.assert_reads(&warm).await;
    sidecar.assert_reads(&cold).await;
    sidecar.stop().await.serve().await.assert_reads(&cold).await;
}

#[tokio::test]
async fn a_disk_cache_that_is_off_or_smaller_than_a_block_still_serves_reads() {
    let archive = Archive::directory().await;
    let segment = Segment::of_size("orders", 5 * MIB);
    archive.seed([&segment]).await;
    for disk in ["0", "100KiB"] {
        let sidecar = archive.node().cache("4MiB", disk).serve().await;
        sidecar.assert_reads(&segment).await;
        assert!(disk_use(&sidecar.node) <= 100 * KIB);
    }
}
