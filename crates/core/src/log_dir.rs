//! Finds the partitions and segments in directories as brokers leave them. Everything here blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use coldlog_common::error::{Context, Error, Result, bail};
use coldlog_format::kafka::{ClusterId, PartitionId, Topic, checkpoint, epochs::Epochs};

const EPOCHS_FILE: &str = "leader-epoch-checkpoint";
const HIGH_WATERMARKS_FILE: &str = "replication-offset-checkpoint";
const LOG_STARTS_FILE: &str = "log-start-offset-checkpoint";
const CLUSTER_FILE: &str = "meta.properties";
const TOPIC_ID_FILE: &str = "partition.metadata";
/// Awaiting deletion, being moved between log dirs, or disowned by the cluster.
const IGNORED_SUFFIXES: [&str; 3] = ["-delete", "-future", "-stray"];
/// Kafka compacts or rewrites these, and never tiers them.
const INTERNAL_TOPICS: [&str; 5] =
    ["__cluster_metadata", "__consumer_offsets", "__remote_log_metadata", "__share_group_state", "__transaction_state"];
/// The log cleaner's renames take a few milliseconds.
const MAX_LISTING_ATTEMPTS: u32 = 20;
const LISTING_RETRY_DELAY: Duration = Duration::from_millis(25);

pub struct PartitionDir {
    pub path: PathBuf,
    pub id: PartitionId,
    pub cluster: Option<ClusterId>,
    pub history: Epochs,
    /// None if the log dir has no checkpoint of them, and 0 if that lacks the partition.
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
    /// The log cleaner puts another file under the same name.
    pub inode: u64,
}

impl PartitionDir {
    pub fn file(&self, base_offset: i64, suffix: &str) -> PathBuf {
        self.path.join(format!("{base_offset:020}.{suffix}"))
    }
}

/// What cannot be read is an error of its own, and does not hide the rest.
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

/// The cluster that the log dirs belong to. One that cannot be read, such as a failed disk, has no say.
pub fn cluster_of(log_dirs: &[PathBuf]) -> Result<Option<ClusterId>> {
    let mut ids =
        log_dirs.iter().filter_map(|dir| Some((dir, parse_file(dir, CLUSTER_FILE, checkpoint::cluster_id).ok()???)));
    let Some((first_dir, first)) = ids.next() else { return Ok(None) };
    if let Some((dir, other)) = ids.find(|(_, id)| *id != first) {
        let first_dir = first_dir.display();
        let dir = dir.display();
        bail!(
            Refused,
            "{first_dir} is of Kafka cluster {first}, and {dir} of {other}; give the log dirs of one broker"
        );
    }
    Ok(Some(first))
}

struct LogDir {
    cluster: Option<ClusterId>,
    high_watermarks_ms: i64,
    high_watermarks: Option<BTreeMap<String, i64>>,
    cleaned: BTreeMap<String, i64>,
    log_starts: BTreeMap<String, i64>,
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
    // A link is known by its own name, as the broker knows it.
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
            "it is neither a partition directory nor a log dir: no TOPIC-N directory with segments is in it"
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
        bail!(Invalid, "a partition directory is named TOPIC-N; those that a broker has set aside are not tiered");
    };
    // Kafka makes the file empty, and writes the id a moment later.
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
        high_watermark: log_dir.high_watermarks.as_ref().map(|all| all.get(&*name).copied().unwrap_or(0)),
        high_watermark_ms: log_dir.high_watermarks_ms,
        compacted: log_dir.cleaned.contains_key(&*name),
        log_start: log_dir.log_starts.get(&*name).copied(),
        segments: list_segments(path)?,
    })
}

/// A listing is not atomic, and between the log cleaner's renames it lacks segments. So two listings must agree.
fn list_segments(path: &Path) -> Result<Vec<SegmentFile>> {
    let mut swap = None;
    for _ in 0..MAX_LISTING_ATTEMPTS {
        let first = list_logs(path)?;
        let describe = |&LogFile { base_offset, .. }: &LogFile| {
            // One that cannot be read fails, by name, when its turn comes.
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
        std::thread::sleep(LISTING_RETRY_DELAY);
    }
    match swap {
        Some(base_offset) => bail!(
            Unavailable,
            "the log cleaner is replacing segments with {base_offset:020}.log.swap. Try again, or start the broker if it stopped meanwhile"
        ),
        None => bail!(Unavailable, "its segments kept changing while they were listed; try again"),
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LogFile {
    base_offset: i64,
    inode: u64,
}

struct LogListing {
    logs: Vec<LogFile>,
    pending_swap: Option<i64>,
}

fn list_logs(path: &Path) -> Result<LogListing> {
    let mut logs = Vec::new();
    let mut swaps = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let base_offset = |suffix: &str| {
            let digits = name.strip_suffix(suffix).filter(|digits| digits.len() == 20)?;
            digits.parse::<i64>().ok().filter(|offset| *offset >= 0)
        };
        logs.extend(base_offset(".log").map(|base_offset| LogFile { base_offset, inode: entry.ino() }));
        swaps.extend(base_offset(".log.swap"));
    }
    logs.sort();
    // The cleaner takes away the segment with the same base offset first.
    let pending_swap = swaps.into_iter().find(|swap| logs.binary_search_by_key(swap, |log| log.base_offset).is_err());
    Ok(LogListing { logs, pending_swap })
}

fn modified_ms(metadata: &fs::Metadata) -> i64 {
    metadata.mtime().saturating_mul(1000)
}

fn parse_file<T>(dir: &Path, name: &str, parse: impl Fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
    let path = dir.join(name);
    read_if_present(&path)?.map(|text| parse(&text).context(path.display())).transpose()
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).context(path.display()),
    }
}
