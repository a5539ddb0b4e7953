//! Tests that the sidecar reads only regular files under its log dirs.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use coldlog::v1::{LocalFile, LogSource, log_source};
use tonic::Code;

use crate::support::{
    KIB,
    archive::Archive,
    expect::assert_fails,
    kafka::{
        log_dir::write_segment,
        segment::{Segment, file_source},
    },
    sidecar::Sidecar,
};

fn source_at(segment: &Segment, path: &Path, inode: Option<u64>) -> LogSource {
    let file = LocalFile { path: path.to_str().unwrap().into(), inode };
    LogSource { size: segment.bytes.len() as u64, from: Some(log_source::From::File(file)) }
}

#[tokio::test]
async fn a_path_outside_the_log_dirs_is_denied() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", KIB);
    let log_dir = sidecar.node.log_dir();
    // This directory's name starts with the log dir's name, so a string prefix check would accept it.
    let outside = write_segment(&log_dir.with_file_name("logs-other"), &segment);
    let within = outside.strip_prefix(sidecar.node.root()).unwrap();
    symlink(&outside, log_dir.join("linked.log")).unwrap();
    symlink(sidecar.node.root(), log_dir.join("linked-dir")).unwrap();

    for path in [
        log_dir.join("..").join(within),
        log_dir.join("linked.log"),
        log_dir.join("linked-dir").join(within),
        // NOT_FOUND for this path would reveal which files exist outside the log dirs.
        outside.with_file_name("absent.log"),
        outside.clone(),
    ] {
        let result = sidecar.copy_file(&segment, source_at(&segment, &path, None)).await;
        assert_fails(result, Code::PermissionDenied, &[path.to_str().unwrap()]);
    }
    archive.assert_no("data/").await;
}

#[tokio::test]
async fn with_no_log_dir_every_path_is_denied_and_streams_work() {
    let archive = Archive::directory().await;
    let sidecar = Sidecar::start(archive.node(), &["--listen", "127.0.0.1:0"]).await;
    let segment = Segment::of_size("orders", KIB);
    assert_fails(sidecar.copy_file(&segment, sidecar.on_disk(&segment)).await, Code::PermissionDenied, &["--log-dir"]);
    sidecar.copy(&segment).await.unwrap();
}

#[tokio::test]
async fn a_log_dir_may_be_a_symlink_and_may_appear_after_start_up() {
    let archive = Archive::directory().await;
    let node = archive.node();
    let segment = Segment::of_size("orders", KIB);
    let link = node.root().join("kafka-logs");
    let sidecar = Sidecar::start(node, &["--listen", "127.0.0.1:0", "--log-dir", link.to_str().unwrap()]).await;
    symlink(sidecar.node.log_dir(), &link).unwrap();
    sidecar.copy_file(&segment, file_source(&write_segment(&link, &segment))).await.unwrap();
}

#[tokio::test]
async fn a_file_that_is_not_the_one_described_is_refused() {
    let archive = Archive::directory().await;
    let sidecar = archive.sidecar().await;
    let segment = Segment::of_size("orders", KIB);
    let log_dir = sidecar.node.log_dir();
    let path = write_segment(&log_dir, &segment);
    let short = log_dir.join("short.log");
    let pipe = log_dir.join("pipe.log");
    fs::write(&short, &segment.bytes[..100]).unwrap();
    // An ordinary open of a named pipe would block forever.
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());

    for (path, inode, code) in [
        (&*path, Some(0), Code::NotFound),
        (path.strip_prefix(sidecar.node.root()).unwrap(), None, Code::InvalidArgument),
        (&short, None, Code::InvalidArgument),
        (&pipe, None, Code::InvalidArgument),
        (path.parent().unwrap(), None, Code::InvalidArgument),
    ] {
        assert_fails(
            sidecar.copy_file(&segment, source_at(&segment, path, inode)).await,
            code,
            &[path.to_str().unwrap()],
        );
    }
    archive.assert_no(".live").await;
}
