//! Reads from a partition directory the information that a broker would send with an upload, such as a segment's end
//! offset and leader epochs. Every function here blocks.

use std::{
    fs::File,
    hash::Hasher,
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use bytes::Bytes;
use coldlog_common::error::{Context, Kind, Result, bail};
use coldlog_format::{
    kafka::{
        LeaderEpoch, Offset,
        batch::{HEADER_BYTES, Header},
        checkpoint,
        epochs::{EpochStart, Epochs},
        indexes::{IndexLayout, OffsetIndexEntry, last_offset_entry},
        records, rewrite,
    },
    segment::{BrokerMetadata, IndexFiles},
};
use twox_hash::XxHash32;

use crate::{
    index::BrokerState,
    log_dir::{PartitionDir, SegmentFile, read_if_present},
};

/// An open segment file, and the properties of its batches below the high watermark.
pub struct SegmentInfo {
    pub file: File,
    pub base_offset: Offset,
    /// The time when the file last changed (its ctime), in milliseconds since the Unix epoch.
    pub changed_ms: i64,
    /// The size of the batches below the high watermark. A preallocated tail of zeros is not included.
    pub size: u64,
    /// The offset after the last one that the segment covers.
    pub end_offset: Offset,
    /// True if the file continues beyond the high watermark.
    pub exceeds_limit: bool,
    pub epochs: Epochs,
}

/// Opens and inspects the segment at position `index` in the directory.
pub fn inspect_segment(dir: &PartitionDir, index: usize) -> Result<SegmentInfo> {
    let base_offset = dir.segments[index].base_offset;
    let next_base_offset = dir.segments.get(index + 1).map(|next| next.base_offset);
    let path = dir.file(base_offset, "log");
    let file = open_as_listed(dir, index)?;
    let limit = dir.high_watermark.unwrap_or(Offset::MAX);
    let history_covers_segment = dir.history.first().is_some_and(|first| first.start <= base_offset);
    // If the offset index is valid and the epochs are known, only the batches after its last entry need reading.
    let last_index_entry = index_file(dir, base_offset, limit, IndexLayout::Offset)?
        .and_then(|index| last_offset_entry(&index, base_offset));
    let tail_scan =
        last_index_entry.filter(|_| history_covers_segment).and_then(|OffsetIndexEntry { offset, position }| {
            scan_headers(&file, position, base_offset, limit)
                .ok()
                .filter(|scan| scan.size > position && scan.end_offset > offset)
        });
    let mut scan = tail_scan.map_or_else(|| scan_headers(&file, 0, base_offset, limit), Ok).context(path.display())?;
    if scan.size == 0 && !scan.exceeds_limit && next_base_offset.is_some() && file.metadata()?.len() > 0 {
        bail!(Invalid, "{}: the segment is closed, but holds nothing but zeros", path.display());
    }
    if let Some(next) = next_base_offset.filter(|_| dir.compacted && !scan.exceeds_limit) {
        scan.end_offset = scan.end_offset.max(next.min(limit));
    }
    if scan.epochs.is_empty() && !history_covers_segment && scan.end_offset > base_offset {
        scan.epochs.push(EpochStart { epoch: nearest_epoch(dir, index)?, start: base_offset });
    }
    let epochs = if history_covers_segment {
        dir.history.within(base_offset..scan.end_offset)
    } else {
        Epochs::new(scan.epochs)?
    };
    let status = file.metadata().context(path.display())?;
    let changed_ms = status.ctime() * 1000 + status.ctime_nsec() / 1_000_000;
    Ok(SegmentInfo {
        file,
        base_offset,
        changed_ms,
        size: scan.size,
        end_offset: scan.end_offset,
        exceeds_limit: scan.exceeds_limit,
        epochs,
    })
}

/// Opens a segment file, and fails if it has been replaced since the directory was listed.
fn open_as_listed(dir: &PartitionDir, index: usize) -> Result<File> {
    let listed = dir.segments[index];
    let is_closed = index + 1 < dir.segments.len();
    let path = dir.file(listed.base_offset, "log");
    let file = File::open(&path).context(path.display())?;
    let status = file.metadata().context(path.display())?;
    // The size is compared too, because a file system can reuse the inode of a deleted file.
    let has_other_size = dir.compacted && is_closed && status.len() != listed.size;
    if status.ino() != listed.inode || has_other_size {
        bail!(Unavailable, "{}: the log cleaner replaced the file during this run; run `tier` again", path.display());
    }
    Ok(file)
}

/// Returns the leader epoch for a segment that the log cleaner emptied. That is the epoch of the last batch before the
/// segment or, if there is none, of the first batch after it.
fn nearest_epoch(dir: &PartitionDir, index: usize) -> Result<LeaderEpoch> {
    let (before, after) = dir.segments.split_at(index);
    let epochs_of = |segment: &SegmentFile| {
        let path = dir.file(segment.base_offset, "log");
        let scanned = File::open(&path)
            .map_err(Into::into)
            .and_then(|file| scan_headers(&file, 0, segment.base_offset, Offset::MAX));
        scanned.map(|scan| scan.epochs).context(path.display())
    };
    if let Some(earlier) = before.iter().rfind(|segment| segment.size > 0) {
        return Ok(epochs_of(earlier)?.last().map_or(LeaderEpoch::ZERO, |last| last.epoch));
    }
    let Some(later) = after.iter().find(|segment| segment.size > 0) else { return Ok(LeaderEpoch::ZERO) };
    let first = header_at(&File::open(dir.file(later.base_offset, "log"))?, 0);
    Ok(first.map_or(LeaderEpoch::ZERO, |first| first.leader_epoch.max(LeaderEpoch::ZERO)))
}

fn header_at(file: &File, position: u64) -> Option<Header> {
    let mut bytes = [0; HEADER_BYTES];
    let length = file.read_at(&mut bytes, position).ok()?;
    Header::parse(&bytes[..length]).ok()
}

/// Returns the first offset that the broker would serve from this directory.
pub fn log_start(dir: &PartitionDir) -> Offset {
    let first = dir.segments.iter().find(|segment| segment.size > 0 || dir.compacted).or(dir.segments.last());
    let Some((first, active)) = first.zip(dir.segments.last()) else { return Offset::ZERO };
    let open = |segment: &SegmentFile| File::open(dir.file(segment.base_offset, "log")).ok();
    // The checkpoint is keyed by topic name, so an offset beyond the end of the log belongs to an earlier topic.
    let is_inside = |start: &Offset| {
        let scanned = || scan_headers(&open(active)?, 0, active.base_offset, *start).ok();
        *start <= active.base_offset || scanned().is_some_and(|scan| scan.exceeds_limit || scan.end_offset >= *start)
    };
    // Kafka truncates the epoch file as soon as the log start moves, but updates the checkpoint up to a minute later.
    let implied_start = dir.history.first().and_then(|entry| {
        let segment = dir.segments.iter().rfind(|segment| segment.base_offset < entry.start)?;
        let file = open(segment)?;
        let last_before = scan_headers(&file, 0, segment.base_offset, entry.start - 1).ok()?.size;
        BrokerState::log_start_after(&dir.history, &header_at(&file, last_before)?)
    });
    dir.log_start.filter(is_inside).max(implied_start).unwrap_or(Offset::ZERO).max(first.base_offset)
}

/// Returns the offset after the last record that `tier` would archive from the directory's first `count` segments.
pub fn end_offset_of_first_segments(dir: &PartitionDir, count: usize) -> Result<Offset> {
    let limit = dir.high_watermark.unwrap_or(Offset::MAX);
    if count == dir.segments.len() && count > 0 {
        return Ok(inspect_segment(dir, count - 1)?.end_offset.min(limit));
    }
    let bounds = dir.segments.iter().take(count + 1).map(|segment| segment.base_offset);
    Ok(bounds.take_while(|offset| *offset <= limit).last().unwrap_or(Offset::ZERO))
}

/// Returns true if it is certain that the log cleaner has removed no record from this directory.
///
/// The cleaner checkpoint alone cannot show this. A replica that copied a cleaned log has no such checkpoint, and may
/// lack records even in its active segment.
pub fn is_uncleaned(dir: &PartitionDir) -> bool {
    // The epoch history can extend beyond the high watermark, so the records up to its last epoch are checked too.
    let last_epoch_start = dir.history.last().map_or(Offset::ZERO, |last| last.start);
    let is_complete = |(index, segment): (usize, &SegmentFile)| {
        let next = dir.segments.get(index + 1).map(|next| next.base_offset);
        let limit = dir.high_watermark.filter(|_| next.is_none()).unwrap_or(Offset::MAX).max(last_epoch_start);
        let scanned = open_as_listed(dir, index).and_then(|file| scan_headers(&file, 0, segment.base_offset, limit));
        scanned.is_ok_and(|scan| {
            let reaches_end = next.map_or(scan.end_offset >= last_epoch_start, |next| scan.end_offset == next);
            scan.complete_from == segment.base_offset && reaches_end
        })
    };
    !dir.compacted && dir.segments.iter().enumerate().all(is_complete)
}

/// Returns a hash that distinguishes two cleaned logs. It covers the bounds and batch headers of the closed segments.
///
/// The active segment is included only up to `cleaned_until`, so that appends do not change the hash.
pub fn digest(dir: &PartitionDir, log_start: Offset, cleaned_until: Offset) -> Result<u32> {
    let mut digest = XxHash32::with_seed(0);
    digest.write(&log_start.0.to_be_bytes());
    for (index, pair) in dir.segments.windows(2).enumerate() {
        // The upload of a damaged segment reports the damage, so it is ignored here.
        let scanned = scan_headers(&open_as_listed(dir, index)?, 0, pair[0].base_offset, Offset::MAX);
        digest.write(&scanned.map_or(0, |scan| scan.header_hash.finish_32()).to_be_bytes());
        digest.write(&pair[1].base_offset.0.to_be_bytes());
    }
    if let Some(active) = dir.segments.last().filter(|active| active.base_offset < cleaned_until) {
        let scanned =
            scan_headers(&open_as_listed(dir, dir.segments.len() - 1)?, 0, active.base_offset, cleaned_until)?;
        digest.write(&scanned.header_hash.finish_32().to_be_bytes());
        digest.write(&cleaned_until.0.to_be_bytes());
    }
    Ok(digest.finish_32())
}

/// Returns the offset from which the directory's first `count` segments are known to lack no record.
///
/// The log cleaner never changes the active segment, but a replica may have copied a cleaned log into it.
pub fn cleaned_until(dir: &PartitionDir, count: usize) -> Result<Offset> {
    let Some(active) = dir.segments.last() else { return Ok(Offset::ZERO) };
    if count < dir.segments.len() {
        return Ok(active.base_offset);
    }
    let limit = dir.high_watermark.unwrap_or(Offset::MAX);
    match scan_headers(&open_as_listed(dir, count - 1)?, 0, active.base_offset, limit) {
        // The active segment is damaged, and its own upload will report that. An error here would also stop the upload
        // of the closed segments.
        Err(error) if error.kind == Kind::Invalid => Ok(active.base_offset),
        scanned => Ok(scanned.context(dir.file(active.base_offset, "log").display())?.complete_from),
    }
}

/// The point at which a segment is split, so that the uploaded part has no record below a given offset.
pub struct SplitPoint {
    /// The remaining records of a batch that begins below the offset, as a new batch. Empty if no batch is split.
    pub head: Bytes,
    /// The file position of the first whole batch, which follows `head`.
    pub position: u64,
    /// The first offset after `head`.
    pub next_offset: Offset,
}

/// Finds where to split a segment so that the rest has no record below `offset`.
pub fn find_split_point(file: &File, base_offset: Offset, offset: Offset) -> Result<SplitPoint> {
    let position = scan_headers(file, 0, base_offset, offset)?.size;
    let unsplit = SplitPoint { head: Bytes::new(), position, next_offset: offset };
    let Some(header) = header_at(file, position).filter(|it| it.magic < 2 || it.base_offset < offset) else {
        return Ok(unsplit);
    };
    let mut batch = vec![0; header.size];
    file.read_exact_at(&mut batch, position)?;
    let batch = Bytes::from(batch);
    header.check(&batch).context(format_args!("at byte {position}"))?;
    if records::first_offset(&header, &batch)? >= offset {
        return Ok(unsplit);
    }
    let head = rewrite::from_offset(&header, &batch, offset)?.into();
    Ok(SplitPoint { head, position: position + header.size as u64, next_offset: header.last_offset + 1 })
}

impl SegmentInfo {
    /// Returns the offset from which the log cleaner is known to have removed nothing. Reads every batch header.
    pub fn complete_from(&self, dir: &PartitionDir) -> Result<Offset> {
        let scan = scan_headers(&self.file, 0, self.base_offset, self.end_offset)?;
        let is_unknown = dir.compacted && scan.has_compressed_messages;
        Ok(if scan.end_offset < self.end_offset || is_unknown { self.end_offset } else { scan.complete_from })
    }
}

/// Returns true if any of these offsets has no record in the segment. Reads every batch header.
pub fn lacks_records(file: &File, base_offset: Offset, offsets: Range<Offset>) -> Result<bool> {
    Ok(scan_headers(file, 0, base_offset, offsets.end)?.complete_from > offsets.start)
}

/// Returns the epochs and index files for these offsets of the segment.
///
/// If the offsets start after the base offset, the broker's offset, time and transaction indexes are left out, because
/// they do not match a segment whose start is removed.
pub fn describe(
    dir: &PartitionDir,
    base_offset: Offset,
    offsets: Range<Offset>,
    epochs: &Epochs,
) -> Result<BrokerMetadata> {
    let Range { start, end: end_offset } = offsets;
    let history = dir.history.before(end_offset);
    let epochs = epochs.within(offsets);
    let index = |layout| if start == base_offset { index_file(dir, base_offset, end_offset, layout) } else { Ok(None) };
    let indexes = IndexFiles {
        offset: index(IndexLayout::Offset)?,
        time: index(IndexLayout::Time)?,
        transaction: index(IndexLayout::Transaction)?,
        producer_snapshot: read_if_present(&dir.file(end_offset, "snapshot"))?.map(Bytes::from),
        leader_epochs: history.first().map(|_| checkpoint::encode_leader_epochs(&history).into()),
    };
    Ok(BrokerMetadata { epochs, history, broker_id: -1, indexes })
}

/// Reads one of the segment's index files, without the entries at or after `end_offset`.
fn index_file(
    dir: &PartitionDir,
    base_offset: Offset,
    end_offset: Offset,
    layout: IndexLayout,
) -> Result<Option<Bytes>> {
    let suffix = match layout {
        IndexLayout::Offset => "index",
        IndexLayout::Time => "timeindex",
        IndexLayout::Transaction => "txnindex",
    };
    let index = read_if_present(&dir.file(base_offset, suffix))?;
    Ok(index.map(|index| Bytes::copy_from_slice(&index[..layout.length_before(&index, base_offset, end_offset)])))
}

/// The result of reading a segment's batch headers.
#[derive(Default)]
struct HeaderScan {
    /// The file position after the last batch that was read.
    size: u64,
    end_offset: Offset,
    /// True if the scan stopped at the offset limit, before the end of the data.
    exceeds_limit: bool,
    epochs: Vec<EpochStart>,
    /// Every offset from this one onwards has a record.
    complete_from: Offset,
    /// True if a compressed message in a format before magic 2 was read. Such a message has no record count.
    has_compressed_messages: bool,
    /// A hash of the headers.
    header_hash: XxHash32,
}

/// Reads the batch headers from `position` up to the offset `limit`. The upload validates the rest of each batch.
fn scan_headers(file: &File, position: u64, base_offset: Offset, limit: Offset) -> Result<HeaderScan> {
    let length = file.metadata()?.len();
    let mut reader = BufReader::new(file);
    reader.seek(SeekFrom::Start(position))?;
    let mut scan =
        HeaderScan { size: position, end_offset: base_offset, complete_from: base_offset, ..HeaderScan::default() };
    let mut bytes = Vec::new();
    while scan.size < length {
        bytes.clear();
        reader.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        if is_zeros(&bytes) && rest_is_zeros(&mut reader)? {
            break;
        }
        // Beyond the high watermark, the broker may be in the middle of a write.
        scan.exceeds_limit = scan.end_offset >= limit;
        if scan.exceeds_limit {
            break;
        }
        let location = format!("at byte {}", scan.size);
        let header = Header::parse(&bytes).context(&location)?;
        scan.exceeds_limit = header.last_offset >= limit;
        if scan.exceeds_limit {
            break;
        }
        if header.size as u64 > length - scan.size {
            bail!(
                Invalid,
                "{location}: torn batch: the file has only {} of its {} bytes",
                length - scan.size,
                header.size
            );
        }
        if header.base_offset < scan.end_offset {
            bail!(Invalid, "{location}: a batch has offset {}, below {}", header.base_offset, scan.end_offset);
        }
        scan.header_hash.write(&bytes);
        scan.has_compressed_messages |= header.magic < 2 && header.codec() != 0;
        scan.complete_from = header.cleaned_until(&bytes, scan.end_offset)?.unwrap_or(scan.complete_from);
        let epoch = header.leader_epoch.max(LeaderEpoch::ZERO);
        if scan.epochs.last().is_none_or(|last| epoch > last.epoch) {
            let start = if scan.epochs.is_empty() { base_offset } else { header.base_offset };
            scan.epochs.push(EpochStart { epoch, start });
        }
        scan.size += header.size as u64;
        scan.end_offset = header.last_offset + 1;
        reader.seek_relative(header.size as i64 - bytes.len() as i64)?;
    }
    Ok(scan)
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

fn rest_is_zeros(reader: &mut impl BufRead) -> Result<bool> {
    loop {
        let bytes = reader.fill_buf()?;
        if bytes.is_empty() || !is_zeros(bytes) {
            return Ok(bytes.is_empty());
        }
        let length = bytes.len();
        reader.consume(length);
    }
}
