//! Finds the partitions and segments in a Kafka broker's log directories. All functions here do blocking I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{ErrorKind, Read},
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use coldlog_common::error::{Context, Error, Result, bail};
use coldlog_format::kafka::{
    ClusterId, Offset, PartitionId, Topic,
    batch::{HEADER_BYTES, Header},
    checkpoint,
    epochs::Epochs,
};

const EPOCHS_FILE: &str = "leader-epoch-checkpoint";
const HIGH_WATERMARKS_FILE: &str = "replication-offset-checkpoint";
const LOG_STARTS_FILE: &str = "log-start-offset-checkpoint";
const CLUSTER_FILE: &str = "meta.properties";
const TOPIC_ID_FILE: &str = "partition.metadata";
/// The suffixes of partition directories that await deletion, are being moved, or no longer belong to the cluster.
const IGNORED_SUFFIXES: [&str; 3] = ["-delete", "-future", "-stray"];
/// Kafka's internal topics, which it compacts or rewrites and never tiers.
const INTERNAL_TOPICS: [&str; 5] =
    ["__cluster_metadata", "__consumer_offsets", "__remote_log_metadata", "__share_group_state", "__transaction_state"];
/// The maximum number of attempts to list a partition while the log cleaner renames its files. The renames take a few
/// milliseconds.
const MAX_LISTING_ATTEMPTS: u32 = 20;
const LISTING_RETRY_DELAY: Duration = Duration::from_millis(25);

/// The directory of one partition, with the broker's checkpoints for it.
pub struct PartitionDir {
    /// The path of the directory.
    pub path: PathBuf,
    /// The partition. Its topic id is zero if `partition.metadata` is missing or empty.
    pub id: PartitionId,
    /// The cluster id from the log directory's `meta.properties`.
    pub cluster: Option<ClusterId>,
    /// The leader epoch history from `leader-epoch-checkpoint`.
    pub history: Epochs,
    /// The checkpointed high watermark. It is `None` if there is no checkpoint file, and 0 if the file lacks the
    /// partition.
    pub high_watermark: Option<Offset>,
    /// The modification time of the high watermark's checkpoint file, rounded down to a second, or 0 if there is no
    /// such file. It is never later than the time at which the broker wrote `high_watermark`.
    pub high_watermark_ms: i64,
    /// True if the log cleaner has processed the partition, in which case missing offsets between segments are not a
    /// gap.
    pub compacted: bool,
    /// The checkpointed log start, if the broker has written one.
    pub log_start: Option<Offset>,
    /// The segments in ascending order. The last one is the active segment.
    pub segments: Vec<SegmentFile>,
}

/// The `.log` file of one segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentFile {
    /// The offset in the file's name.
    pub base_offset: Offset,
    /// The file's size in bytes.
    pub size: u64,
    /// The file's modification time, rounded down to a second.
    pub modified_ms: i64,
    /// The file's inode, which changes when the log cleaner replaces the file under the same name.
    pub inode: u64,
}

impl PartitionDir {
    /// Returns the path of a segment's file with the given suffix, such as `log` or `index`.
    pub fn file(&self, base_offset: Offset, suffix: &str) -> PathBuf {
        self.path.join(format!("{base_offset:020}.{suffix}"))
    }
}

/// Reads the partitions at `paths`, each of which is a log directory or a partition directory.
///
/// Returns the partitions that could be read, and an error for each path or partition that could not.
pub fn discover(paths: &[PathBuf]) -> (Vec<PartitionDir>, Vec<Error>) {
    let mut dirs = BTreeSet::new();
    let mut found = Vec::new();
    let mut errors = Vec::new();
    for path in paths {
        match partition_dirs(path).context(path.display()) {
            Ok(inside) => dirs.extend(inside),
            Err(error) => errors.push(error),
        }
    }
    let mut log_dirs: BTreeMap<PathBuf, Result<LogDir>> = BTreeMap::new();
    for dir in dirs {
        let parent = dir.parent().unwrap_or(&dir).to_owned();
        let log_dir = log_dirs.entry(parent).or_insert_with_key(|parent| LogDir::read(parent));
        match log_dir.as_ref().map_err(Error::clone).and_then(|log_dir| read_partition(&dir, log_dir)) {
            Ok(partition) => found.push(partition),
            Err(error) => errors.push(error.context(dir.display())),
        }
    }
    (found, errors)
}

/// Returns the cluster that the log directories belong to, and fails if they disagree. Unreadable ones are ignored.
pub fn cluster_of(log_dirs: &[PathBuf]) -> Result<Option<ClusterId>> {
    let mut ids =
        log_dirs.iter().filter_map(|dir| Some((dir, parse_file(dir, CLUSTER_FILE, checkpoint::cluster_id).ok()???)));
    let Some((first_dir, first)) = ids.next() else { return Ok(None) };
    if let Some((dir, other)) = ids.find(|(_, id)| *id != first) {
        let first_dir = first_dir.display();
        let dir = dir.display();
        bail!(
            Refused,
            "{first_dir} belongs to Kafka cluster {first}, but {dir} belongs to {other}; pass the log directories of \
             only one broker"
        );
    }
    Ok(Some(first))
}

/// The cluster id and the checkpoints of one log directory. The maps are keyed by the partition directory's name.
struct LogDir {
    cluster: Option<ClusterId>,
    high_watermarks_ms: i64,
    high_watermarks: Option<BTreeMap<String, Offset>>,
    cleaned: BTreeMap<String, Offset>,
    log_starts: BTreeMap<String, Offset>,
}

impl LogDir {
    fn read(path: &Path) -> Result<Self> {
        let offsets = |name| parse_file(path, name, checkpoint::offsets).map(Option::unwrap_or_default);
        Ok(Self {
            high_watermarks_ms: fs::metadata(path.join(HIGH_WATERMARKS_FILE))
                .map_or(0, |metadata| modified_ms(&metadata)),
            high_watermarks: parse_file(path, HIGH_WATERMARKS_FILE, checkpoint::offsets)?,
            cluster: parse_file(path, CLUSTER_FILE, checkpoint::cluster_id)?.flatten(),
            cleaned: offsets("cleaner-offset-checkpoint")?,
            log_starts: offsets(LOG_STARTS_FILE)?,
        })
    }
}

fn partition_dirs(path: &Path) -> Result<Vec<PathBuf>> {
    // Do not resolve a symbolic link, because the broker identifies the partition by the link's name.
    let path = if path.file_name().is_some() { std::path::absolute(path)? } else { fs::canonicalize(path)? };
    if is_partition(&path)? {
        return Ok(vec![path]);
    }
    let mut dirs = Vec::new();
    let mut is_log_dir = false;
    for entry in fs::read_dir(&path)? {
        let (name, dir) = entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
        is_log_dir |= name == CLUSTER_FILE || name.ends_with("-checkpoint");
        let topic = name.rsplit_once('-').filter(|(_, number)| number.parse::<u32>().is_ok()).map(|(topic, _)| topic);
        let is_wanted = topic.is_some_and(|topic| !INTERNAL_TOPICS.contains(&topic));
        let is_ignored = IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        if is_wanted && !is_ignored && dir.is_dir() && is_partition(&dir).unwrap_or(true) {
            dirs.push(dir);
        }
    }
    if dirs.is_empty() && !is_log_dir {
        bail!(
            Invalid,
            "the path is neither a partition directory nor a log directory: it contains no TOPIC-N directory with \
             segments"
        );
    }
    Ok(dirs)
}

fn is_partition(path: &Path) -> Result<bool> {
    Ok(path.join(TOPIC_ID_FILE).exists() || !list_logs(path)?.logs.is_empty())
}

fn read_partition(path: &Path, log_dir: &LogDir) -> Result<PartitionDir> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some((topic, Ok(number))) = name.rsplit_once('-').map(|(topic, number)| (topic, number.parse())) else {
        bail!(
            Invalid,
            "a partition directory must be named TOPIC-N; directories that end in -delete, -future or -stray are not \
             tiered"
        );
    };
    // Kafka creates the file empty, and writes the id a moment later.
    let topic_id =
        parse_file(
            path,
            TOPIC_ID_FILE,
            |text| if text.is_empty() { Ok(None) } else { checkpoint::topic_id(text).map(Some) },
        )?;
    Ok(PartitionDir {
        path: path.into(),
        id: PartitionId { topic: Topic::new(topic)?, topic_id: topic_id.flatten().unwrap_or_default(), number },
        history: parse_file(path, EPOCHS_FILE, checkpoint::leader_epochs)?.unwrap_or_default(),
        cluster: log_dir.cluster.clone(),
        high_watermark: log_dir.high_watermarks.as_ref().map(|all| all.get(&*name).copied().unwrap_or(Offset::ZERO)),
        high_watermark_ms: log_dir.high_watermarks_ms,
        compacted: log_dir.cleaned.contains_key(&*name),
        log_start: log_dir.log_starts.get(&*name).copied(),
        segments: list_segments(path)?,
    })
}

/// Lists a partition's segments. Retries until no swap is pending and a second listing confirms the first, apart from
/// new segments at the end.
///
/// A listing is not atomic, and one that runs between the log cleaner's renames lacks segments.
fn list_segments(path: &Path) -> Result<Vec<SegmentFile>> {
    let mut swap = None;
    for _ in 0..MAX_LISTING_ATTEMPTS {
        let first = list_logs(path)?;
        let describe = |&LogFile { base_offset, .. }: &LogFile| {
            // An unreadable file is not an error here. It fails later, with its name, when it is opened.
            let metadata = fs::metadata(path.join(format!("{base_offset:020}.log")));
            let metadata = metadata.map(|metadata| (metadata.len(), modified_ms(&metadata), metadata.ino()));
            let (size, modified_ms, inode) = metadata.unwrap_or_default();
            SegmentFile { base_offset, size, modified_ms, inode }
        };
        let segments = first.logs.iter().map(describe).collect();
        let second = list_logs(path)?;
        swap = second.pending_swap.or(first.pending_swap);
        if swap.is_none() && second.logs.starts_with(&first.logs) {
            return Ok(segments);
        }
        #[expect(
            clippy::disallowed_methods,
            reason = "this runs on a blocking thread, and waits for the broker's real disk"
        )]
        std::thread::sleep(LISTING_RETRY_DELAY);
    }
    match swap {
        Some(base_offset) => bail!(
            Unavailable,
            "the log cleaner is replacing segments with {base_offset:020}.log.swap. Try again or, if the broker \
             stopped during the replacement, start it first"
        ),
        None => bail!(Unavailable, "the partition's segments kept changing while they were being listed; try again"),
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LogFile {
    base_offset: Offset,
    inode: u64,
}

struct LogListing {
    /// The `.log` files in ascending order.
    logs: Vec<LogFile>,
    /// The base offset of a `.log.swap` file whose `.log` file is missing.
    pending_swap: Option<Offset>,
}

fn list_logs(path: &Path) -> Result<LogListing> {
    let mut logs = Vec::new();
    let mut swaps = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let base_offset = |suffix: &str| {
            let digits = name.strip_suffix(suffix).filter(|digits| digits.len() == 20)?;
            digits.parse::<Offset>().ok().filter(|offset| *offset >= Offset::ZERO)
        };
        logs.extend(base_offset(".log").map(|base_offset| LogFile { base_offset, inode: entry.ino() }));
        swaps.extend(base_offset(".log.swap"));
    }
    logs.sort();
    // The log cleaner first removes the segment that has the same base offset as the swap file.
    let pending_swap = swaps.into_iter().find(|swap| logs.binary_search_by_key(swap, |log| log.base_offset).is_err());
    Ok(LogListing { logs, pending_swap })
}

/// Estimates when a segment's first record was written: at its timestamp, unless the file's own times rule that out.
/// Producers choose timestamps, and can send old records.
pub fn first_write_ms(log: &Path) -> Option<i64> {
    let mut file = fs::File::open(log).ok()?;
    let metadata = file.metadata().ok()?;
    let created_ms = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let mut header = [0; HEADER_BYTES];
    let timestamp =
        file.read_exact(&mut header).ok().and_then(|()| Header::parse(&header).ok()).map(|it| it.max_timestamp);
    let estimate = timestamp.filter(|ms| *ms >= 0).max(created_ms.map(|time| time.as_millis() as i64))?;
    Some(estimate.min(modified_ms(&metadata)))
}

/// Returns the timestamp in the last entry of a closed segment's time index, which is the segment's newest.
pub fn newest_timestamp(time_index: &Path) -> Result<Option<i64>> {
    const ENTRY_BYTES: u64 = 12;
    let file = fs::File::open(time_index)?;
    let Some(last) = (file.metadata()?.len() / ENTRY_BYTES).checked_sub(1) else { return Ok(None) };
    let mut timestamp = [0; 8];
    std::os::unix::fs::FileExt::read_exact_at(&file, &mut timestamp, last * ENTRY_BYTES)?;
    Ok(Some(i64::from_be_bytes(timestamp)).filter(|ms| *ms >= 0))
}

fn modified_ms(metadata: &fs::Metadata) -> i64 {
    metadata.mtime().saturating_mul(1000)
}

/// Reads and parses a file in `dir`, or returns `None` if it does not exist.
fn parse_file<T>(dir: &Path, name: &str, parse: impl Fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let path = dir.join(name);
    read_if_present(&path)?.map(|text| parse(&text).context(path.display())).transpose()
}

/// Reads a file, or returns `None` if it does not exist.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).context(path.display()),
    }
}
