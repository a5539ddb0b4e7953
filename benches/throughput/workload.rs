//! A partition on disk, and the calls that the Kafka plugin makes to upload and replay it.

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
/// A little under a block, since a fetch ends at a batch boundary and so is never aligned with one.
const FETCH_BYTES: usize = MIB - 4096;

/// Appends about so many bytes.
type Fill = fn(&mut Log, usize) -> &mut Log;

pub struct Workload {
    log_dir: TempDir,
    segments: Vec<SegmentFile>,
}

struct SegmentFile {
    /// Its bytes are in the file alone.
    segment: Segment,
    path: PathBuf,
    size: usize,
    checksum: u64,
}

impl Workload {
    pub fn write(bytes: usize, segment_bytes: usize, fill: Fill) -> Self {
        let (log_dir, mut log) = (TempDir::new().unwrap(), Log::new("bench"));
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

    /// One segment at a time, as Kafka copies a partition.
    pub async fn upload(&self, sidecar: &Sidecar) {
        for file in &self.segments {
            sidecar.copy_file(&file.segment, file_source(&file.path)).await.unwrap();
        }
    }

    /// For each segment its three indexes, and then a new call for each fetch.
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
    /// Writes a piece at a time, so that a large segment is never in memory.
    fn write(dir: &Path, log: &mut Log, size: usize, fill: Fill) -> Self {
        let (start, mut digest) = (log.end, Digest::new(Crc32Iscsi));
        let path = segment_file(dir, start, "log");
        let mut file = File::create(&path).unwrap();
        for piece in pieces(size, 16 * MIB) {
            let bytes = fill(log, piece).roll().bytes;
            digest.update(&bytes);
            file.write_all(&bytes).unwrap();
        }
        let mut segment = Segment { max_timestamp: time_of(log.end - 1), ..log.segment(start..log.end) };
        // The sidecar builds these, so there is something of a real size to read back.
        (segment.indexes.offset, segment.indexes.time) = (None, None);
        Self { segment, size: fs::metadata(&path).unwrap().len() as usize, path, checksum: digest.finalize() }
    }
}

fn pieces(total: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..total).step_by(most).map(move |done| most.min(total - done))
}
