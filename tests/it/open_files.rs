//! Tests that the sidecar keeps no files open, so that deleting a file frees its disk space at once.

use std::{fs, path::PathBuf};

use futures::{StreamExt, stream};

use crate::support::{
    KIB, MIB,
    archive::Archive,
    kafka::{
        log::Log,
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    sidecar::Sidecar,
    wait::until,
};

fn open_files(sidecar: &Sidecar) -> Vec<PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", sidecar.pid())).unwrap();
    descriptors.filter_map(|descriptor| fs::read_link(descriptor.ok()?.path()).ok()).collect()
}

#[tokio::test]
async fn uploads_and_abandoned_reads_leave_no_file_open() {
    let archive = Archive::directory().await;
    let sidecar = archive.node().cache("4MiB", "6MiB").serve().await;
    sidecar.assert_healthy().await;
    let idle = open_files(&sidecar).len();

    let mut log = Log::new("small");
    for _ in 0..200 {
        let segment = log.fill(KIB).roll();
        let path = write_segment(&sidecar.node.log_dir(), &segment);
        sidecar.copy_file(&segment, file_source(&path)).await.unwrap();
        fs::remove_file(path).unwrap();
    }
    let large = Segment::of_size("large", 16 * MIB);
    sidecar.copy(&large).await.unwrap();
    let abandon_a_read = async |number: usize| {
        // Each read takes the last bytes of a block and drops the rest of the stream.
        let position = (1 + number / 20 % 15) * MIB - KIB;
        sidecar.open(&large, position, Some(MIB)).await.unwrap().next().await.unwrap();
    };
    stream::iter(0..1000).for_each_concurrent(4, abandon_a_read).await;

    until("the open files to close", async || open_files(&sidecar).len() <= idle).await;
    let files = open_files(&sidecar);
    assert!(!files.iter().any(|file| file.to_string_lossy().ends_with("(deleted)")), "{files:?}");
}
