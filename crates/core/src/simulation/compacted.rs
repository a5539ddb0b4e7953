//! A compacted topic on two replicas, whose log cleaners run at different times while `tier` reads their directories.

use std::{cell::RefCell, collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use coldlog_common::error::Result;
use coldlog_format::kafka::{Offset, epochs::Epochs, fixtures, records};
use futures::StreamExt;
use tempfile::TempDir;

use super::{
    cluster::{Cluster, OWNER},
    random::{one_in, within},
};
use crate::{
    node::Node,
    read::{Cursor, FetchedBatch, Selection},
    upload::tier::Tier,
};

const KEYS: i64 = 4;

#[derive(Clone, Copy, PartialEq)]
struct Record {
    key: i64,
    is_tombstone: bool,
}

pub struct CompactedTopic<'a> {
    cluster: &'a Cluster,
    /// Every record that was ever produced, by offset.
    produced: RefCell<Vec<Record>>,
    replicas: [RefCell<Replica>; 2],
}

struct Replica {
    log_dir: TempDir,
    path: PathBuf,
    /// The offsets that each segment still has, by base offset. The last segment is the active one.
    segments: BTreeMap<i64, Vec<i64>>,
    files_replaced: usize,
    has_cleaner_checkpoint: bool,
}

impl<'a> CompactedTopic<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let replica = |_| {
            let log_dir = TempDir::new().unwrap();
            let id = &cluster.compacted;
            let path = log_dir.path().join(id.to_string());
            fs::create_dir(&path).unwrap();
            fs::write(log_dir.path().join("meta.properties"), format!("cluster.id={OWNER}\n")).unwrap();
            fs::write(path.join("partition.metadata"), format!("version: 0\ntopic_id: {}", id.topic_id)).unwrap();
            fs::write(path.join("leader-epoch-checkpoint"), "0\n1\n0 0\n").unwrap();
            let mut replica =
                Replica { log_dir, path, segments: BTreeMap::new(), files_replaced: 0, has_cleaner_checkpoint: false };
            replica.put(0, Some(Vec::new()));
            RefCell::new(replica)
        };
        Self { cluster, produced: RefCell::default(), replicas: [0, 1].map(replica) }
    }

    /// Appends records to both replicas. At random, it also runs a log cleaner or replaces a replica's disk.
    pub fn produce_and_clean(&self) {
        let mut produced = self.produced.borrow_mut();
        let first = produced.len() as i64;
        produced.extend((0..within(1..6)).map(|_| Record { key: within(0..KEYS), is_tombstone: one_in(3) }));
        for replica in &self.replicas {
            let mut replica = replica.borrow_mut();
            replica.append(first, produced.len() as i64);
            if one_in(3) {
                replica.clean(&produced);
            }
        }
        if one_in(5) {
            let lost = usize::from(one_in(2));
            self.replicas[lost].borrow_mut().copy_from(&self.replicas[1 - lost].borrow());
        }
    }

    /// Runs `tier` in a new process. If it succeeds, readers must reach the end of the replica's closed segments.
    pub async fn tier(&self, replica: usize) {
        let include_active = one_in(3);
        let (path, closed_end) = {
            let replica = self.replicas[replica].borrow();
            (replica.path.clone(), replica.closed_end())
        };
        let run = async |node: &Node| {
            let index = &node.index;
            let reader = &node.reader;
            let uploader = &node.uploader;
            let tier =
                Tier { index, reader, uploader, include_active, new_log_version: false, progress: Arc::new(|_| {}) };
            let plan = tier.plan(vec![path]).await?;
            assert!(plan.errors.is_empty(), "{:?}", plan.errors);
            let outcomes: Vec<_> = tier.run(plan).collect().await;
            outcomes
                .iter()
                .filter_map(|outcome| outcome.as_ref().err())
                .for_each(|error| self.cluster.check_error(error));
            Ok(outcomes.iter().all(Result::is_ok))
        };
        let version_before = self.cluster.environment.state.lock().view(&self.cluster.compacted).version().version;
        let has_succeeded = self.cluster.checked(self.cluster.new_process().await.call(run).await);
        if has_succeeded == Some(true)
            && let Some(lineage) = self.cluster.lineage_for_reader(&self.cluster.compacted).await
            // The check is skipped if the log version has changed, because a run on the other replica may have created
            // the new version.
            && lineage.version == version_before
        {
            let end = lineage.complete_until(Offset::ZERO).0;
            self.cluster
                .environment
                .expect(end >= closed_end, || format!("readers lack offsets {end} to {closed_end} after `tier`"));
        }
    }

    /// Checks that replaying an archive without gaps gives each key the value that it had at the archive's end offset.
    pub async fn read(&self) {
        let read = async |node: &Node| {
            let partition = node.index.partition(&self.cluster.compacted);
            let lineage =
                node.reader.lineage(&partition, partition.confirmed_view().await?, &Epochs::default()).await?;
            let Some(offsets) = lineage.offsets().filter(|_| lineage.gaps().next().is_none()) else { return Ok(None) };
            let selection = Selection { partition, lineage, offsets: offsets.clone() };
            let mut walk = Cursor::new(&node.reader, &selection, true);
            let mut read = Vec::new();
            while let Some(chunk) = walk.next().await? {
                for FetchedBatch { batch, .. } in chunk.batches {
                    read.push(records::first_offset(&batch.header, &batch.bytes)?.0);
                }
            }
            Ok(Some((offsets.start.0..offsets.end.0, read)))
        };
        let Some(Some((offsets, read))) = self.cluster.checked(self.cluster.call(read).await) else { return };
        let produced = self.produced.borrow();
        for key in 0..KEYS {
            let has_key = |offset: &i64| produced[*offset as usize].key == key;
            let is_value = |offset: &i64| !produced[*offset as usize].is_tombstone;
            let expected = offsets.clone().rfind(has_key).filter(is_value);
            let found = read.iter().copied().rfind(has_key).filter(is_value);
            let is_superseded = found.is_none() && (offsets.end..produced.len() as i64).any(|offset| has_key(&offset));
            self.cluster.environment.expect(found == expected || is_superseded, || {
                format!("key {key} has the value of offset {found:?}, not {expected:?}, in {offsets:?}")
            });
        }
    }
}

impl Replica {
    fn active(&self) -> i64 {
        *self.segments.keys().next_back().unwrap()
    }

    /// Returns the offset up to which `tier` must archive this replica without a gap. Until the cleaner has run here,
    /// missing offsets between two segments look like a lost file.
    fn closed_end(&self) -> i64 {
        let ends = self.segments.iter().map(|(base, offsets)| offsets.last().map_or(*base, |last| last + 1));
        let gap = ends.zip(self.segments.keys().skip(1)).find(|(end, next)| end < *next);
        gap.filter(|_| !self.has_cleaner_checkpoint).map_or(self.active(), |(end, _)| end)
    }

    /// Simulates the replacement of a lost disk. The new log has the leader's records in different segments, and no
    /// cleaner checkpoint.
    fn copy_from(&mut self, leader: &Self) {
        let mut copied = BTreeMap::from([(0, Vec::new())]);
        for offset in leader.segments.values().flatten() {
            let mut last = copied.last_entry().unwrap();
            if last.get().is_empty() || !one_in(3) {
                last.get_mut().push(*offset);
            } else {
                copied.insert(*offset, vec![*offset]);
            }
        }
        for base in self.segments.keys().copied().collect::<Vec<_>>() {
            self.put(base, None);
        }
        copied.into_iter().for_each(|(base, offsets)| self.put(base, Some(offsets)));
        fs::write(self.log_dir.path().join("cleaner-offset-checkpoint"), "0\n0\n").unwrap();
        self.has_cleaner_checkpoint = false;
    }

    fn append(&mut self, first: i64, end: i64) {
        let active = self.active();
        let rolls_at = within(first + 1..end + 1);
        self.put(active, Some(self.segments[&active].iter().copied().chain(first..rolls_at).collect()));
        self.put(rolls_at, Some((rolls_at..end).collect()));
    }

    /// Removes the superseded records from the closed segments. At random, it also removes tombstones and merges
    /// segments.
    fn clean(&mut self, produced: &[Record]) {
        let active = self.active();
        let drops_tombstones = one_in(2);
        let is_kept = |offset: &i64| {
            let record = produced[*offset as usize];
            let is_superseded = produced[*offset as usize + 1..active as usize].iter().any(|it| it.key == record.key);
            !(is_superseded || record.is_tombstone && drops_tombstones)
        };
        let mut cleaned = BTreeMap::<i64, Vec<i64>>::new();
        for (base, offsets) in self.segments.range(..active) {
            let merges_into = cleaned.keys().next_back().copied().filter(|_| one_in(2));
            cleaned.entry(merges_into.unwrap_or(*base)).or_default().extend(offsets.iter().copied().filter(is_kept));
        }
        for base in self.segments.range(..active).map(|(base, _)| *base).collect::<Vec<_>>() {
            self.put(base, cleaned.remove(&base));
        }
        let checkpoint = format!("0\n1\ncompacted 0 {active}\n");
        fs::write(self.log_dir.path().join("cleaner-offset-checkpoint"), checkpoint).unwrap();
        self.has_cleaner_checkpoint = true;
    }

    /// Writes a segment file, or removes it if `offsets` is `None`. The old file is kept under another name, so that
    /// its inode is not reused and the seed replays exactly.
    fn put(&mut self, base: i64, offsets: Option<Vec<i64>>) {
        let path = self.path.join(format!("{base:020}.log"));
        if self.segments.remove(&base).is_some() {
            self.files_replaced += 1;
            fs::rename(&path, self.log_dir.path().join(format!("{}.deleted", self.files_replaced))).unwrap();
        }
        if let Some(offsets) = offsets {
            fs::write(path, offsets.iter().flat_map(|offset| fixtures::plain(*offset, b"value")).collect::<Vec<_>>())
                .unwrap();
            self.segments.insert(base, offsets);
        }
    }
}
