//! Finds the partitions and segments in directories as brokers leave them. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    error::{About, Error, Result, bail},
    kafka::{PartitionId, Topic, checkpoint, epochs::Epochs},
};

const EPOCHS_FILE: &str = "leader-epoch-checkpoint";
const HIGH_WATERMARKS_FILE: &str = "replication-offset-checkpoint";
const TOPIC_ID_FILE: &str = "partition.metadata";
/// Awaiting deletion, being moved between log dirs, or disowned by the cluster.
const SET_ASIDE: [&str; 3] = ["-delete", "-future", "-stray"];

pub struct PartitionDir {
    pub path: PathBuf,
    pub id: PartitionId,
    pub history: Epochs,
    pub high_watermark: Option<i64>,
    /// No later than when the broker wrote it.
    pub high_watermark_ms: i64,
    /// The cleaner has worked on it, so offsets missing between segments are no gap.
    pub compacted: bool,
    /// Where the broker has noted one.
    pub log_start: Option<i64>,
    /// Ascending. The last is the active one.
    pub segments: Vec<SegmentFile>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentFile {
    pub base_offset: i64,
    pub size: u64,
    pub modified_ms: i64,
}

impl PartitionDir {
    pub fn file(&self, base_offset: i64, suffix: &str) -> PathBuf {
        self.path.join(format!("{base_offset:020}.{suffix}"))
    }
}

/// What cannot be read is an error of its own, and does not hide the rest.
pub fn discover(paths: &[PathBuf]) -> (Vec<PartitionDir>, Vec<Error>) {
    let (mut folders, mut found, mut errors) = (BTreeSet::new(), Vec::new(), Vec::new());
    for path in paths {
        match partition_folders(path).about(path.display()) {
            Ok(inside) => folders.extend(inside),
            Err(error) => errors.push(error),
        }
    }
    let mut log_dirs: BTreeMap<PathBuf, Result<LogDir>> = BTreeMap::new();
    for folder in folders {
        let parent = folder.parent().unwrap_or(&folder).to_owned();
        let log_dir = log_dirs.entry(parent).or_insert_with_key(|parent| LogDir::read(parent));
        match log_dir.as_ref().map_err(Error::clone).and_then(|log_dir| read_partition(&folder, log_dir)) {
            Ok(partition) => found.push(partition),
            Err(error) => errors.push(error.about(folder.display())),
        }
    }
    (found, errors)
}

struct LogDir {
    high_watermarks_ms: i64,
    high_watermarks: BTreeMap<String, i64>,
    cleaned: BTreeMap<String, i64>,
    log_starts: BTreeMap<String, i64>,
}

impl LogDir {
    fn read(path: &Path) -> Result<Self> {
        let offsets = |name| parsed(path, name, checkpoint::offsets).map(Option::unwrap_or_default);
        Ok(Self {
            high_watermarks_ms: fs::metadata(path.join(HIGH_WATERMARKS_FILE)).map_or(0, |status| modified_ms(&status)),
            high_watermarks: offsets(HIGH_WATERMARKS_FILE)?,
            cleaned: offsets("cleaner-offset-checkpoint")?,
            // Nothing is lost for want of it.
            log_starts: offsets("log-start-offset-checkpoint").unwrap_or_default(),
        })
    }
}

fn partition_folders(path: &Path) -> Result<Vec<PathBuf>> {
    // A link is known by its own name, as the broker knows it.
    let path = if path.file_name().is_some() { std::path::absolute(path)? } else { fs::canonicalize(path)? };
    if is_partition(&path)? {
        return Ok(vec![path]);
    }
    let (mut folders, mut is_log_dir) = (Vec::new(), false);
    for entry in fs::read_dir(&path)? {
        let (name, folder) = entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
        is_log_dir |= name == "meta.properties" || name.ends_with("-checkpoint");
        let numbered = name.rsplit_once('-').is_some_and(|(_, number)| number.parse::<u32>().is_ok());
        let set_aside = SET_ASIDE.iter().any(|suffix| name.ends_with(suffix));
        // Kafka's own topics are compacted or rewritten, and it never tiers them.
        if numbered && !set_aside && !name.starts_with("__") && folder.is_dir() && is_partition(&folder).unwrap_or(true)
        {
            folders.push(folder);
        }
    }
    if folders.is_empty() && !is_log_dir {
        bail!(
            Invalid,
            "it is neither a partition directory nor a log dir: no TOPIC-N directory with segments is in it"
        );
    }
    Ok(folders)
}

fn is_partition(path: &Path) -> Result<bool> {
    Ok(!segments(path)?.is_empty() || path.join(TOPIC_ID_FILE).exists())
}

fn read_partition(path: &Path, log_dir: &LogDir) -> Result<PartitionDir> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some((topic, Ok(number))) = name.rsplit_once('-').map(|(topic, number)| (topic, number.parse())) else {
        bail!(Invalid, "a partition directory is named TOPIC-N; those that a broker has set aside are not tiered");
    };
    // Kafka makes the file empty, and writes the id a moment later.
    let topic_id =
        parsed(
            path,
            TOPIC_ID_FILE,
            |text| if text.is_empty() { Ok(None) } else { checkpoint::topic_id(text).map(Some) },
        )?;
    Ok(PartitionDir {
        path: path.into(),
        id: PartitionId { topic: Topic::new(topic)?, topic_id: topic_id.flatten().unwrap_or_default(), number },
        history: parsed(path, EPOCHS_FILE, checkpoint::leader_epochs)?.unwrap_or_default(),
        high_watermark: log_dir.high_watermarks.get(&*name).copied(),
        high_watermark_ms: log_dir.high_watermarks_ms,
        compacted: log_dir.cleaned.contains_key(&*name),
        log_start: log_dir.log_starts.get(&*name).copied(),
        segments: segments(path)?,
    })
}

fn segments(path: &Path) -> Result<Vec<SegmentFile>> {
    let mut segments = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name();
        let digits = name.to_str().and_then(|name| name.strip_suffix(".log")).filter(|digits| digits.len() == 20);
        if let Some(base_offset) = digits.and_then(|digits| digits.parse().ok()).filter(|offset| *offset >= 0) {
            // One that vanishes now fails, by name, when its turn comes.
            let status = fs::metadata(entry.path()).map(|status| (status.len(), modified_ms(&status)));
            let (size, modified_ms) = status.unwrap_or_default();
            segments.push(SegmentFile { base_offset, size, modified_ms });
        }
    }
    segments.sort();
    Ok(segments)
}

fn modified_ms(status: &fs::Metadata) -> i64 {
    status.mtime().saturating_mul(1000)
}

fn parsed<T>(folder: &Path, name: &str, parse: impl Fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let path = folder.join(name);
    read_if_present(&path)?.map(|text| parse(&text).about(path.display())).transpose()
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).about(path.display()),
    }
}
