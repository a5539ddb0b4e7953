//! Writes a partition to disk, and uploads and reads it with the calls that the Kafka plugin makes.

use std::{
    fmt,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use coldlog::v1::IndexKind;
use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};
use tempfile::TempDir;

use crate::support::{
    MIB,
    kafka::{
        log::{Log, time_of},
        log_dir::segment_file,
        segment::{Segment, file_source},
    },
    sidecar::Sidecar,
};

pub const SEGMENT_BYTES: usize = 128 * MIB;
/// The size of one fetch. It is a little under a block, because real fetches end at batch boundaries and so are not
/// aligned with blocks.
const FETCH_BYTES: usize = MIB - 4096;

/// A function that appends about the given number of bytes to a log.
type Fill = fn(&mut Log, usize) -> &mut Log;

pub struct Workload {
    log_dir: TempDir,
    segments: Vec<SegmentFile>,
}

struct SegmentFile {
    /// The segment's description. Its bytes are only in the file.
    segment: Segment,
    path: PathBuf,
    size: usize,
    checksum: u64,
}

impl Workload {
    pub fn write(bytes: usize, segment_bytes: usize, fill: Fill) -> Self {
        let log_dir = TempDir::new().unwrap();
        let mut log = Log::new("bench");
        let sizes = pieces(bytes, segment_bytes);
        let segments = sizes.map(|size| SegmentFile::write(log_dir.path(), &mut log, size, fill)).collect();
        Self { log_dir, segments }
    }

    pub fn log_dir(&self) -> &Path {
        self.log_dir.path()
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|file| file.size).sum()
    }

    /// Uploads one segment at a time, as Kafka does within a partition.
    pub async fn upload(&self, sidecar: &Sidecar) {
        for file in &self.segments {
            sidecar.copy_file(&file.segment, file_source(&file.path)).await.unwrap();
        }
    }

    /// Reads each segment as Kafka does: its three indexes first, and then one call for each fetch.
    pub async fn read(&self, sidecar: &Sidecar) {
        for SegmentFile { segment, size, checksum, .. } in &self.segments {
            for kind in [IndexKind::Offset, IndexKind::Time, IndexKind::Transaction] {
                sidecar.read_index(segment, kind).await.unwrap();
            }
            let mut digest = Digest::new(Crc32Iscsi);
            for position in (0..*size).step_by(FETCH_BYTES) {
                let mut reader = sidecar.open(segment, position, Some(FETCH_BYTES)).await.unwrap();
                while let Some(data) = reader.next().await.unwrap() {
                    digest.update(&data);
                }
            }
            assert_eq!((digest.get_amount(), digest.finalize()), (*size as u64, *checksum), "the bytes read are wrong");
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} MiB in ", self.bytes().div_ceil(MIB))?;
        match self.segments.len() {
            1 => write!(f, "one segment"),
            count => write!(f, "{count} segments"),
        }
    }
}

impl SegmentFile {
    /// Writes the segment in pieces, so that a large segment is never entirely in memory.
    fn write(dir: &Path, log: &mut Log, size: usize, fill: Fill) -> Self {
        let start = log.end;
        let mut digest = Digest::new(Crc32Iscsi);
        let path = segment_file(dir, start, "log");
        let mut file = File::create(&path).unwrap();
        for piece in pieces(size, 16 * MIB) {
            let bytes = fill(log, piece).roll().bytes;
            digest.update(&bytes);
            file.write_all(&bytes).unwrap();
        }
        let mut segment = Segment { max_timestamp: time_of(log.end - 1), ..log.segment(start..log.end) };
        // The sidecar builds the omitted indexes, so the read benchmark gets indexes of a realistic size.
        segment.indexes.offset = None;
        segment.indexes.time = None;
        Self { segment, size: fs::metadata(&path).unwrap().len() as usize, path, checksum: digest.finalize() }
    }
}

fn pieces(total: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..total).step_by(most).map(move |done| most.min(total - done))
}
