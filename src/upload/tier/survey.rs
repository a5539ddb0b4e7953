//! Works out what a broker would have said of a segment: where it ends, and under which epochs. Everything here blocks.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
};

use bytes::Bytes;

use crate::{
    error::{About, Result, bail},
    kafka::{
        batch::{HEADER_BYTES, Header},
        checkpoint,
        epochs::{EpochStart, Epochs},
        indexes::{IndexLayout, last_offset_entry},
    },
    log_dir::{PartitionDir, read_if_present},
    segment::{Description, IndexFiles},
};

pub struct Survey {
    pub file: File,
    pub changed_ms: i64,
    /// Of the batches below the high watermark, without a preallocated tail.
    pub size: u64,
    pub end_offset: i64,
    /// Whether the high watermark left anything out.
    pub held_back: bool,
    pub epochs: Epochs,
}

pub fn survey(dir: &PartitionDir, base_offset: i64, next_base_offset: Option<i64>) -> Result<Survey> {
    let path = dir.file(base_offset, "log");
    let file = File::open(&path).about(path.display())?;
    let limit = dir.high_watermark.unwrap_or(i64::MAX);
    let history_reaches = dir.history.first().is_some_and(|first| first.start <= base_offset);
    // The offset index saves reading the file twice, if it is sound and the epochs are known.
    let hint = index_file(dir, base_offset, limit, IndexLayout::Offset)?
        .and_then(|index| last_offset_entry(&index, base_offset));
    let from_hint = hint.filter(|_| history_reaches).and_then(|(offset, position)| {
        walk(&file, position, base_offset, limit).ok().filter(|walk| walk.size > position && walk.end_offset > offset)
    });
    let mut walk = from_hint.map_or_else(|| walk(&file, 0, base_offset, limit), Ok).about(path.display())?;
    if walk.size == 0 && !walk.held_back && next_base_offset.is_some() && file.metadata()?.len() > 0 {
        bail!(Invalid, "{}: the segment is closed, but holds nothing but zeros", path.display());
    }
    if let Some(next) = next_base_offset.filter(|_| dir.compacted && !walk.held_back) {
        walk.end_offset = walk.end_offset.max(next.min(limit));
    }
    let epochs =
        if history_reaches { dir.history.within(base_offset..walk.end_offset) } else { Epochs::new(walk.epochs)? };
    let status = file.metadata().about(path.display())?;
    let changed_ms = status.ctime() * 1000 + status.ctime_nsec() / 1_000_000;
    Ok(Survey { file, changed_ms, size: walk.size, end_offset: walk.end_offset, held_back: walk.held_back, epochs })
}

/// Of the batch that holds `offset`, or else the next one.
pub fn position_of(file: &File, base_offset: i64, offset: i64) -> Result<u64> {
    Ok(walk(file, 0, base_offset, offset)?.size)
}

pub fn describe(dir: &PartitionDir, base_offset: i64, end_offset: i64, epochs: Epochs) -> Result<Description> {
    let history = dir.history.before(end_offset);
    let index = |layout| index_file(dir, base_offset, end_offset, layout);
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

struct Walk {
    size: u64,
    end_offset: i64,
    held_back: bool,
    epochs: Vec<EpochStart>,
}

/// Reads headers alone; the upload checks the rest.
fn walk(file: &File, position: u64, base_offset: i64, limit: i64) -> Result<Walk> {
    let length = file.metadata()?.len();
    let mut reader = BufReader::new(file);
    reader.seek(SeekFrom::Start(position))?;
    let mut walk = Walk { size: position, end_offset: base_offset, held_back: false, epochs: Vec::new() };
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
        let header = Header::parse(&bytes).about(&at)?;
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
