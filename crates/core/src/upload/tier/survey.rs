//! Works out what a broker would have said of a segment: where it ends, and under which epochs. Everything here blocks.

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
        batch::{HEADER_BYTES, Header},
        checkpoint,
        epochs::{EpochStart, Epochs},
        indexes::{IndexLayout, last_offset_entry},
        records, rewrite,
    },
    segment::{Description, IndexFiles},
};
use twox_hash::XxHash32;

use crate::{
    index::BrokerState,
    log_dir::{PartitionDir, SegmentFile, read_if_present},
};

pub struct Survey {
    pub file: File,
    pub base_offset: i64,
    pub changed_ms: i64,
    /// Of the batches below the high watermark, without a preallocated tail.
    pub size: u64,
    pub end_offset: i64,
    /// Whether the high watermark left anything out.
    pub held_back: bool,
    pub epochs: Epochs,
}

/// Surveys the directory's segment with this index.
pub fn survey(dir: &PartitionDir, index: usize) -> Result<Survey> {
    let base_offset = dir.segments[index].base_offset;
    let next_base_offset = dir.segments.get(index + 1).map(|next| next.base_offset);
    let path = dir.file(base_offset, "log");
    let file = open_as_listed(dir, index)?;
    let limit = dir.high_watermark.unwrap_or(i64::MAX);
    let history_reaches = dir.history.first().is_some_and(|first| first.start <= base_offset);
    // The offset index saves reading the file twice, if it is sound and the epochs are known.
    let hint = index_file(dir, base_offset, limit, IndexLayout::Offset)?
        .and_then(|index| last_offset_entry(&index, base_offset));
    let from_hint = hint.filter(|_| history_reaches).and_then(|(offset, position)| {
        walk(&file, position, base_offset, limit).ok().filter(|walk| walk.size > position && walk.end_offset > offset)
    });
    let mut walk = from_hint.map_or_else(|| walk(&file, 0, base_offset, limit), Ok).context(path.display())?;
    if walk.size == 0 && !walk.held_back && next_base_offset.is_some() && file.metadata()?.len() > 0 {
        bail!(Invalid, "{}: the segment is closed, but holds nothing but zeros", path.display());
    }
    if let Some(next) = next_base_offset.filter(|_| dir.compacted && !walk.held_back) {
        walk.end_offset = walk.end_offset.max(next.min(limit));
    }
    if walk.epochs.is_empty() && !history_reaches && walk.end_offset > base_offset {
        walk.epochs.push(EpochStart { epoch: nearest_epoch(dir, index)?, start: base_offset });
    }
    let epochs =
        if history_reaches { dir.history.within(base_offset..walk.end_offset) } else { Epochs::new(walk.epochs)? };
    let status = file.metadata().context(path.display())?;
    let changed_ms = status.ctime() * 1000 + status.ctime_nsec() / 1_000_000;
    Ok(Survey {
        file,
        base_offset,
        changed_ms,
        size: walk.size,
        end_offset: walk.end_offset,
        held_back: walk.held_back,
        epochs,
    })
}

fn open_as_listed(dir: &PartitionDir, index: usize) -> Result<File> {
    let listed = dir.segments[index];
    let is_closed = index + 1 < dir.segments.len();
    let path = dir.file(listed.base_offset, "log");
    let file = File::open(&path).context(path.display())?;
    let status = file.metadata().context(path.display())?;
    // A file system reuses the inode of a deleted file.
    let has_other_size = dir.compacted && is_closed && status.len() != listed.size;
    if status.ino() != listed.inode || has_other_size {
        bail!(Unavailable, "{}: the log cleaner replaced it during this run; run `tier` again", path.display());
    }
    Ok(file)
}

/// The epoch for a segment that the log cleaner emptied: that of the batch before it, or else of the one after it.
fn nearest_epoch(dir: &PartitionDir, index: usize) -> Result<i32> {
    let (before, after) = dir.segments.split_at(index);
    let epochs_of = |segment: &SegmentFile| {
        let path = dir.file(segment.base_offset, "log");
        let walked =
            File::open(&path).map_err(Into::into).and_then(|file| walk(&file, 0, segment.base_offset, i64::MAX));
        walked.map(|walk| walk.epochs).context(path.display())
    };
    if let Some(earlier) = before.iter().rfind(|segment| segment.size > 0) {
        return Ok(epochs_of(earlier)?.last().map_or(0, |last| last.epoch));
    }
    let Some(later) = after.iter().find(|segment| segment.size > 0) else { return Ok(0) };
    let first = header_at(&File::open(dir.file(later.base_offset, "log"))?, 0);
    Ok(first.map_or(0, |first| first.leader_epoch.max(0)))
}

fn header_at(file: &File, position: u64) -> Option<Header> {
    let mut bytes = [0; HEADER_BYTES];
    let length = file.read_at(&mut bytes, position).ok()?;
    Header::parse(&bytes[..length]).ok()
}

/// The first offset that the broker would serve from this directory.
pub fn log_start(dir: &PartitionDir) -> i64 {
    let first = dir.segments.iter().find(|segment| segment.size > 0 || dir.compacted).or(dir.segments.last());
    let Some((first, active)) = first.zip(dir.segments.last()) else { return 0 };
    let open = |segment: &SegmentFile| File::open(dir.file(segment.base_offset, "log")).ok();
    // The checkpoint is keyed by name, so an entry beyond the end of the log is an earlier topic's.
    let is_inside = |start: &i64| {
        let walked = || walk(&open(active)?, 0, active.base_offset, *start).ok();
        *start <= active.base_offset || walked().is_some_and(|walk| walk.held_back || walk.end_offset >= *start)
    };
    // The epoch file is cut at once, and the checkpoint follows up to a minute later.
    let proven = dir.history.first().and_then(|entry| {
        let segment = dir.segments.iter().rfind(|segment| segment.base_offset < entry.start)?;
        let file = open(segment)?;
        let last_before = walk(&file, 0, segment.base_offset, entry.start - 1).ok()?.size;
        BrokerState::log_start_after(&dir.history, &header_at(&file, last_before)?)
    });
    dir.log_start.filter(is_inside).max(proven).unwrap_or(0).max(first.base_offset)
}

/// The offset after the last record that a run of the directory's first `count` segments archives.
pub fn end_of_first(dir: &PartitionDir, count: usize) -> Result<i64> {
    let limit = dir.high_watermark.unwrap_or(i64::MAX);
    if count == dir.segments.len() && count > 0 {
        return Ok(survey(dir, count - 1)?.end_offset.min(limit));
    }
    let bounds = dir.segments.iter().take(count + 1).map(|segment| segment.base_offset);
    Ok(bounds.take_while(|offset| *offset <= limit).last().unwrap_or(0))
}

/// True if the log cleaner has certainly removed no record.
///
/// A replica that copied a cleaned log has no cleaner checkpoint, and lacks records even in its active segment.
pub fn is_uncleaned(dir: &PartitionDir) -> bool {
    // The history can reach beyond the high watermark, and the records up to its last epoch have to confirm it.
    let last_epoch_start = dir.history.last().map_or(0, |last| last.start);
    let is_complete = |(index, segment): (usize, &SegmentFile)| {
        let next = dir.segments.get(index + 1).map(|next| next.base_offset);
        let limit = dir.high_watermark.filter(|_| next.is_none()).unwrap_or(i64::MAX).max(last_epoch_start);
        let walked = open_as_listed(dir, index).and_then(|file| walk(&file, 0, segment.base_offset, limit));
        walked.is_ok_and(|walk| {
            let reaches_end = next.map_or(walk.end_offset >= last_epoch_start, |next| walk.end_offset == next);
            walk.complete_from == segment.base_offset && reaches_end
        })
    };
    !dir.compacted && dir.segments.iter().enumerate().all(is_complete)
}

/// Tells apart two cleaned logs, by the bounds of their closed segments and the headers of those segments' batches.
///
/// The active segment counts up to `cleaned_until`, which appends leave as it is.
pub fn digest(dir: &PartitionDir, log_start: i64, cleaned_until: i64) -> Result<u32> {
    let mut digest = XxHash32::with_seed(0);
    digest.write(&log_start.to_be_bytes());
    for (index, pair) in dir.segments.windows(2).enumerate() {
        // A damaged segment fails by itself.
        let walked = walk(&open_as_listed(dir, index)?, 0, pair[0].base_offset, i64::MAX);
        digest.write(&walked.map_or(0, |walk| walk.headers.finish_32()).to_be_bytes());
        digest.write(&pair[1].base_offset.to_be_bytes());
    }
    if let Some(active) = dir.segments.last().filter(|active| active.base_offset < cleaned_until) {
        let walked = walk(&open_as_listed(dir, dir.segments.len() - 1)?, 0, active.base_offset, cleaned_until)?;
        digest.write(&walked.headers.finish_32().to_be_bytes());
        digest.write(&cleaned_until.to_be_bytes());
    }
    Ok(digest.finish_32())
}

/// The offset from which the directory's first `count` segments certainly lack no record.
///
/// The log cleaner never touches the active segment, but a replica may have copied a cleaned log into it.
pub fn cleaned_until(dir: &PartitionDir, count: usize) -> Result<i64> {
    let Some(active) = dir.segments.last() else { return Ok(0) };
    if count < dir.segments.len() {
        return Ok(active.base_offset);
    }
    let limit = dir.high_watermark.unwrap_or(i64::MAX);
    match walk(&open_as_listed(dir, count - 1)?, 0, active.base_offset, limit) {
        // The active segment's own upload reports the damage. An error here would stop the closed segments too.
        Err(error) if error.kind == Kind::Invalid => Ok(active.base_offset),
        walked => Ok(walked.context(dir.file(active.base_offset, "log").display())?.complete_from),
    }
}

/// The first whole batch from an offset on.
pub struct Cut {
    /// What is left of a batch that begins below the offset. It comes before the position.
    pub head: Bytes,
    pub position: u64,
    /// The offset after the head.
    pub next_offset: i64,
}

/// Finds where a segment is to be cut so that it holds no record below `offset`.
pub fn cut_at(file: &File, base_offset: i64, offset: i64) -> Result<Cut> {
    let position = walk(file, 0, base_offset, offset)?.size;
    let whole = Cut { head: Bytes::new(), position, next_offset: offset };
    let Some(header) = header_at(file, position).filter(|it| it.magic < 2 || it.base_offset < offset) else {
        return Ok(whole);
    };
    let mut batch = vec![0; header.size];
    file.read_exact_at(&mut batch, position)?;
    let batch = Bytes::from(batch);
    header.check(&batch).context(format_args!("at byte {position}"))?;
    if records::first_offset(&header, &batch)? >= offset {
        return Ok(whole);
    }
    let head = rewrite::from_offset(&header, &batch, offset)?.into();
    Ok(Cut { head, position: position + header.size as u64, next_offset: header.last_offset + 1 })
}

impl Survey {
    /// The offset from which the log cleaner has certainly removed nothing. It reads every batch's header.
    pub fn complete_from(&self, dir: &PartitionDir) -> Result<i64> {
        let walk = walk(&self.file, 0, self.base_offset, self.end_offset)?;
        let is_unknown = dir.compacted && walk.has_compressed_messages;
        Ok(if walk.end_offset < self.end_offset || is_unknown { self.end_offset } else { walk.complete_from })
    }
}

/// True if some of these offsets have no record in the segment. It reads every batch's header.
pub fn lacks_records(file: &File, base_offset: i64, offsets: Range<i64>) -> Result<bool> {
    Ok(walk(file, 0, base_offset, offsets.end)?.complete_from > offsets.start)
}

/// Describes these offsets of the segment. The broker's index files do not fit a segment whose start is cut off.
pub fn describe(dir: &PartitionDir, base_offset: i64, offsets: Range<i64>, epochs: &Epochs) -> Result<Description> {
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
    Ok(Description { epochs, history, broker_id: -1, indexes })
}

fn index_file(dir: &PartitionDir, base_offset: i64, end_offset: i64, layout: IndexLayout) -> Result<Option<Bytes>> {
    let suffix = match layout {
        IndexLayout::Offset => "index",
        IndexLayout::Time => "timeindex",
        IndexLayout::Transaction => "txnindex",
    };
    let index = read_if_present(&dir.file(base_offset, suffix))?;
    Ok(index.map(|index| Bytes::copy_from_slice(&index[..layout.length_before(&index, base_offset, end_offset)])))
}

#[derive(Default)]
struct Walk {
    size: u64,
    end_offset: i64,
    held_back: bool,
    epochs: Vec<EpochStart>,
    /// No offset from here on lacks its record.
    complete_from: i64,
    /// Before magic 2, a compressed message does not say how many records it has.
    has_compressed_messages: bool,
    headers: XxHash32,
}

/// Reads headers alone; the upload checks the rest.
fn walk(file: &File, position: u64, base_offset: i64, limit: i64) -> Result<Walk> {
    let length = file.metadata()?.len();
    let mut reader = BufReader::new(file);
    reader.seek(SeekFrom::Start(position))?;
    let mut walk = Walk { size: position, end_offset: base_offset, complete_from: base_offset, ..Walk::default() };
    let mut bytes = Vec::new();
    while walk.size < length {
        bytes.clear();
        reader.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        if is_zeros(&bytes) && rest_is_zeros(&mut reader)? {
            break;
        }
        // Past the high watermark the broker may be in mid-write.
        walk.held_back = walk.end_offset >= limit;
        if walk.held_back {
            break;
        }
        let at = format!("at byte {}", walk.size);
        let header = Header::parse(&bytes).context(&at)?;
        walk.held_back = header.last_offset >= limit;
        if walk.held_back {
            break;
        }
        if header.size as u64 > length - walk.size {
            bail!(Invalid, "{at}: torn batch: it has {} of its {} bytes", length - walk.size, header.size);
        }
        if header.base_offset < walk.end_offset {
            bail!(Invalid, "{at}: a batch has offset {}, below {}", header.base_offset, walk.end_offset);
        }
        walk.headers.write(&bytes);
        walk.has_compressed_messages |= header.magic < 2 && header.codec() != 0;
        walk.complete_from = header.cleaned_until(&bytes, walk.end_offset)?.unwrap_or(walk.complete_from);
        let epoch = header.leader_epoch.max(0);
        if walk.epochs.last().is_none_or(|last| epoch > last.epoch) {
            let start = if walk.epochs.is_empty() { base_offset } else { header.base_offset };
            walk.epochs.push(EpochStart { epoch, start });
        }
        (walk.size, walk.end_offset) = (walk.size + header.size as u64, header.last_offset + 1);
        reader.seek_relative(header.size as i64 - bytes.len() as i64)?;
    }
    Ok(walk)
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
