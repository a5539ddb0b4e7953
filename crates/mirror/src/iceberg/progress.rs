//! Tracks which offsets of each partition are in a table. The progress is stored in each of the mirror's snapshots, so
//! it is committed atomically with the rows.
//!
//! The same commit also stores the progress in a table property, in case other engines expire all of the mirror's
//! snapshots. The snapshots take precedence, so after a rollback the mirror resumes from the restored snapshot.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::kafka::{Offset, PartitionId, Topic};
use coldlog_kafka_client::ReadEpochs;
use iceberg::spec::Snapshot;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{catalog::TableName, table::Table};

/// The key of the progress in snapshot summaries and table properties.
pub const PROGRESS: &str = "coldlog.progress";
/// The key of the positions' leader epochs. It is separate because release 0.1.0 rejects unknown fields in the
/// progress.
pub const EPOCHS: &str = "coldlog.epochs";
/// The key of `Progress::has_exact_times`, which is separate for the same reason. Its value is the progress's `commit`,
/// so any commit by release 0.1.0 makes it invalid.
const EXACT_TIMES: &str = "coldlog.exact-times";
/// The fields of the stored progress that hold a `ProgressExtension`.
const EXTENSION_KEYS: [&str; 3] = ["logged", "applied", "batch"];
const MAX_SKIPPED_RANGES: usize = 64;

/// A map keyed by topic name, topic id and partition.
type ByPartition<T> = BTreeMap<String, BTreeMap<String, BTreeMap<i32, T>>>;

#[derive(Deserialize)]
struct StoredEpochs {
    /// The `commit` of the progress that these epochs were stored with. Release 0.1.0 updates the progress but not the
    /// epochs, so epochs with another `commit` are outdated.
    commit: i64,
    topics: ByPartition<ReadEpochs>,
}

/// A table's position in each partition. Parsing rejects unknown fields, which could change the meaning of the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The sequence number of the commit that stored this progress.
    pub commit: i64,
    topics: ByPartition<StoredPosition>,
    #[serde(skip)]
    epochs: ByPartition<ReadEpochs>,
    /// True if release 0.1.0, which clamped extreme dates and times, wrote none of a change log's rows since its last
    /// truncation.
    #[serde(skip)]
    pub has_exact_times: bool,
    /// The manifests of rows staged for the dead-letter table, by the sequence number of the commit that staged them.
    #[serde(rename = "rejects", skip_serializing_if = "BTreeMap::is_empty")]
    pub staged_dead_letters: BTreeMap<i64, String>,
    /// The last commit of the main table whose staged rows this dead-letter table has appended. It is `None` in any
    /// other table.
    #[serde(rename = "taken", skip_serializing_if = "Option::is_none")]
    pub last_appended: Option<MainTableCommit>,
    /// The sequence number of the last commit that replaced columns with columns of another type.
    ///
    /// Release 0.1.0 refuses a progress that has this field. A mirror of that release therefore cannot commit rows that
    /// it has written to the old columns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced_at: Option<i64>,
    #[serde(flatten)]
    extensions: Extensions,
}

/// State that one kind of mirror stores in a table's progress. Other code carries it over without reading it.
pub trait ProgressExtension: Serialize + DeserializeOwned {
    /// The name of its field in the stored progress, which must be in `EXTENSION_KEYS`.
    const KEY: &str;
}

/// The stored extensions by key. Any field that is neither in `Progress` nor in `EXTENSION_KEYS` is refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
struct Extensions(BTreeMap<String, Value>);

impl TryFrom<BTreeMap<String, Value>> for Extensions {
    type Error = String;

    fn try_from(fields: BTreeMap<String, Value>) -> Result<Self, String> {
        match fields.keys().find(|key| !EXTENSION_KEYS.contains(&key.as_str())) {
            Some(key) => Err(format!("unknown field `{key}`")),
            None => Ok(Self(fields)),
        }
    }
}

/// The last commit of a main table whose staged rows a dead-letter table has appended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(String, i64)", into = "(String, i64)")]
pub struct MainTableCommit {
    pub table_uuid: String,
    pub sequence_number: i64,
}

impl From<(String, i64)> for MainTableCommit {
    fn from((table_uuid, sequence_number): (String, i64)) -> Self {
        Self { table_uuid, sequence_number }
    }
}

impl From<MainTableCommit> for (String, i64) {
    fn from(commit: MainTableCommit) -> Self {
        (commit.table_uuid, commit.sequence_number)
    }
}

/// Parses an extension of the named table's progress.
pub fn parse_extension<T: DeserializeOwned>(stored: Option<&Value>, table: &TableName) -> Result<Option<T>> {
    stored.map(T::deserialize).transpose().map_err(|error| unreadable(table, &error))
}

fn unreadable(table: &TableName, error: &serde_json::Error) -> Error {
    Error::new(
        Kind::Refused,
        format!("cannot read {PROGRESS} of {table} ({error}); a later coldlog may have written it"),
    )
}

/// The stored form of a `Position`, which is a bare offset if no other field is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum StoredPosition {
    Next(Offset),
    Full(Position),
}

/// The mirror's position in one partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Position {
    /// The first offset that has been neither read nor skipped.
    pub next: Offset,
    /// The ascending ranges below `next` that were skipped, and so are not in the table.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    skipped: Vec<Range<Offset>>,
    /// The ascending ranges below `next` that were skipped and are now to be read after all.
    #[serde(rename = "owed", skip_serializing_if = "Vec::is_empty")]
    to_refill: Vec<Range<Offset>>,
    /// The id of the last `resume --from` command that was applied. A new position starts with the id of the last
    /// earlier command, so that the command is not applied to it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resumed: String,
    /// State that one kind of mirror stores with the position. Other code carries it over without reading it.
    #[serde(rename = "sieve", skip_serializing_if = "Option::is_none")]
    pub extension: Option<Value>,
    /// The leader epochs of the last records before `next`, as far as they are known.
    #[serde(skip)]
    pub epochs: ReadEpochs,
}

fn find<'a, T>(all: &'a ByPartition<T>, id: &PartitionId) -> Option<&'a T> {
    all.get(id.topic.as_str())?.get(&id.topic_id.to_string())?.get(&id.number)
}

fn partitions_of<'a, T>(all: &'a mut ByPartition<T>, id: &PartitionId) -> &'a mut BTreeMap<i32, T> {
    all.entry(id.topic.to_string()).or_default().entry(id.topic_id.to_string()).or_default()
}

/// Returns the progress JSON in a snapshot's summary, or `None` if the snapshot has none.
pub fn progress_in(snapshot: &Snapshot) -> Option<&str> {
    snapshot.summary().additional_properties.get(PROGRESS).map(String::as_str)
}

impl Progress {
    /// Reads the table's current progress.
    pub fn of(table: &Table) -> Result<Self> {
        if table.metadata().current_snapshot_id().is_none() {
            return Ok(Self::default());
        }
        let in_snapshot = table.ancestry().find_map(progress_in);
        // If no remaining snapshot has a progress, the one in the table property is used. Its own snapshot must have
        // expired, so a remaining ancestor that is older shows that a rollback has undone that commit.
        let is_undone = |progress: &Self| {
            in_snapshot.is_none() && table.ancestry().any(|kept| kept.sequence_number() < progress.commit)
        };
        match in_snapshot.or(table.property(PROGRESS)).map(serde_json::from_str::<Self>) {
            Some(Ok(progress)) if is_undone(&progress) => bail!(
                Refused,
                "{} was rolled back to a snapshot whose progress has expired; restore a snapshot that the mirror \
                 wrote, or drop the table",
                table.name
            ),
            Some(Ok(progress)) => Ok(progress.with_separate_keys_from(table)),
            Some(Err(error)) => Err(unreadable(&table.name, &error)),
            None => bail!(
                Refused,
                "{} has no {PROGRESS}, so its rows may not have been written by a mirror; use another table",
                table.name
            ),
        }
    }

    /// Adds the state that is stored next to the progress. Epochs that are absent or unreadable are read from the log
    /// again later.
    fn with_separate_keys_from(mut self, table: &Table) -> Self {
        let snapshot_with_progress = table.ancestry().find(|snapshot| progress_in(snapshot).is_some());
        let stored = |key: &str| {
            let in_snapshot = snapshot_with_progress.and_then(|it| it.summary().additional_properties.get(key));
            in_snapshot.map(String::as_str).or(table.property(key))
        };
        self.has_exact_times = stored(EXACT_TIMES).is_some_and(|commit| commit.parse() == Ok(self.commit));
        match stored(EPOCHS).and_then(|json| serde_json::from_str::<StoredEpochs>(json).ok()) {
            Some(stored) if stored.commit == self.commit => Self { epochs: stored.topics, ..self },
            _ => self,
        }
    }

    /// Reads an extension from the table's current progress.
    pub fn extension_of<T: ProgressExtension>(table: &Table) -> Result<Option<T>> {
        Self::of(table)?.extension(&table.name)
    }

    /// Reads an extension from this progress of the named table.
    pub fn extension<T: ProgressExtension>(&self, table: &TableName) -> Result<Option<T>> {
        parse_extension(self.extensions.0.get(T::KEY), table)
    }

    /// Stores an extension, in place of its earlier value.
    pub fn set_extension<T: ProgressExtension>(&mut self, extension: &T) {
        self.extensions.0.insert(T::KEY.into(), serde_json::json!(extension));
    }

    /// Returns the stored JSON form.
    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Returns the entries that a commit stores in its snapshot's summary and in the table's properties.
    pub fn properties(&self) -> HashMap<String, String> {
        let mut properties = HashMap::from([(PROGRESS.into(), self.encode())]);
        if !self.epochs.is_empty() {
            let epochs = serde_json::json!({ "commit": self.commit, "topics": self.epochs });
            properties.insert(EPOCHS.into(), epochs.to_string());
        }
        if self.has_exact_times {
            properties.insert(EXACT_TIMES.into(), self.commit.to_string());
        }
        properties
    }

    /// Returns true if the two differ only in their commit, as they do after maintenance.
    pub fn equals_ignoring_commit(&self, other: &Self) -> bool {
        Self { commit: other.commit, ..self.clone() } == *other
    }

    /// Returns the last commit of the main table with this UUID that this dead-letter table has appended, or 0.
    pub fn last_appended_from(&self, uuid: &str) -> i64 {
        self.last_appended
            .as_ref()
            .filter(|commit| commit.table_uuid == uuid)
            .map_or(0, |commit| commit.sequence_number)
    }

    /// Returns the topics that have a position.
    pub fn topics(&self) -> Vec<Topic> {
        self.topics.keys().filter_map(|name| Topic::new(name).ok()).collect()
    }

    /// Returns true if this offset is mirrored from any topic of this name.
    pub fn has_mirrored(&self, topic: &str, partition: i32, offset: Offset) -> bool {
        let positions =
            self.topics.get(topic).into_iter().flat_map(BTreeMap::values).filter_map(|it| it.get(&partition));
        positions.flat_map(|stored| stored.position().mirrored_ranges()).any(|taken| taken.contains(&offset))
    }

    /// Returns true if every offset that is mirrored in `other` is mirrored here too.
    pub fn includes(&self, other: &Self) -> bool {
        let taken = |stored: &StoredPosition| stored.position().mirrored_ranges();
        other.topics.iter().all(|(topic, ids)| {
            ids.iter().all(|(id, partitions)| {
                let own = self.topics.get(topic).and_then(|ids| ids.get(id));
                partitions.iter().all(|(number, theirs)| {
                    let own = own.and_then(|own| own.get(number)).map(taken).unwrap_or_default();
                    taken(theirs).iter().all(|it| own.iter().any(|own| own.start <= it.start && it.end <= own.end))
                })
            })
        })
    }

    /// Returns the offsets that were mirrored from this partition number of other topics with the same name and another
    /// topic id. Returns `None` if there are no such topics.
    pub fn mirrored_from_other_topics(&self, id: &PartitionId) -> Option<Vec<Range<Offset>>> {
        let own = id.topic_id.to_string();
        let mut others = self.topics.get(id.topic.as_str())?.iter().filter(|(other, _)| **other != own).peekable();
        others.peek()?;
        let positions = others.filter_map(|(_, partitions)| partitions.get(&id.number));
        Some(positions.flat_map(|stored| stored.position().mirrored_ranges()).collect())
    }

    /// Returns each partition's number and mirrored offsets, once for each topic id that has had this name.
    pub fn mirrored_by_partition(&self, topic: &Topic) -> impl Iterator<Item = (i32, Vec<Range<Offset>>)> {
        let partitions = self.topics.get(topic.as_str()).into_iter().flat_map(|ids| ids.values().flatten());
        partitions.map(|(number, stored)| (*number, stored.position().mirrored_ranges()))
    }

    /// Returns true if any partition of the same topic name and id has a position.
    pub fn has_topic_of(&self, id: &PartitionId) -> bool {
        self.topics.get(id.topic.as_str()).is_some_and(|ids| ids.contains_key(&id.topic_id.to_string()))
    }

    pub fn get(&self, id: &PartitionId) -> Option<Position> {
        let epochs = find(&self.epochs, id).cloned().unwrap_or_default();
        Some(Position { epochs, ..find(&self.topics, id)?.position() })
    }

    pub fn set(&mut self, id: &PartitionId, mut position: Position) {
        let epochs = std::mem::take(&mut position.epochs);
        if !epochs.is_empty() || find(&self.epochs, id).is_some() {
            partitions_of(&mut self.epochs, id).insert(id.number, epochs);
        }
        let is_plain = position == Position { next: position.next, ..Position::default() };
        let stored = if is_plain { StoredPosition::Next(position.next) } else { StoredPosition::Full(position) };
        partitions_of(&mut self.topics, id).insert(id.number, stored);
    }
}

impl StoredPosition {
    fn position(&self) -> Position {
        match self {
            Self::Next(next) => Position { next: *next, ..Position::default() },
            Self::Full(position) => position.clone(),
        }
    }
}

impl Position {
    /// Creates a position at offset 0 that treats the `resume --from` command with this id as applied.
    pub fn new(resumed: &str) -> Self {
        Self { resumed: resumed.into(), ..Self::default() }
    }

    /// Creates a position that has skipped nothing below `next`.
    pub fn at(next: Offset) -> Self {
        Self { next, ..Self::default() }
    }

    /// Returns the offsets to read next: the first range to refill, or else everything from `next` on.
    pub fn next_range(&self) -> Range<Offset> {
        self.to_refill.first().cloned().unwrap_or(self.next..Offset::MAX)
    }

    /// Returns the ascending ranges below `next` that are neither skipped nor waiting to be refilled.
    pub fn mirrored_ranges(&self) -> Vec<Range<Offset>> {
        let mut gaps: Vec<&Range<Offset>> = self.skipped.iter().chain(&self.to_refill).collect();
        gaps.sort_by_key(|gap| gap.start);
        let starts = [Offset::ZERO].into_iter().chain(gaps.iter().map(|gap| gap.end));
        let ends = gaps.iter().map(|gap| gap.start).chain([self.next]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }

    /// Returns true if skipped offsets are waiting to be read.
    pub fn is_refilling(&self) -> bool {
        !self.to_refill.is_empty()
    }

    /// Returns the number of offsets left to read before `end`, including those to refill.
    pub fn lag(&self, end: Offset) -> u64 {
        self.to_refill
            .iter()
            .chain([&(self.next..end)])
            .map(|range| range.end.saturating_distance_from(range.start).max(0) as u64)
            .sum()
    }

    /// Records that the offsets in `next_range` have been mirrored up to `offset`.
    pub fn advance_to(&mut self, offset: Offset) {
        self.to_refill.retain_mut(|range| {
            range.start = range.start.max(offset);
            !range.is_empty()
        });
        self.next = self.next.max(offset);
    }

    /// Skips the next range to read, up to `offset`.
    pub fn skip_unavailable(&mut self, offset: Offset) {
        let wanted = self.next_range();
        self.record_skip(wanted.start..offset.min(wanted.end));
        self.advance_to(offset.min(wanted.end));
    }

    /// Skips from `next` to `end`. The ranges to refill are unchanged.
    pub fn skip_to(&mut self, end: Offset) {
        self.record_skip(self.next..end);
        self.next = self.next.max(end);
    }

    /// Goes back to `offset`, so that everything from there on is read again.
    pub fn rewind(&mut self, offset: Offset) {
        for ranges in [&mut self.skipped, &mut self.to_refill] {
            ranges.iter_mut().for_each(|range| range.end = range.end.min(offset));
            ranges.retain(|range| !range.is_empty());
        }
        self.next = self.next.min(offset);
        self.epochs = self.epochs.before(self.next);
    }

    /// Returns true if the record before `next` was read without storing its epoch, as release 0.1.0 did.
    pub fn lacks_last_epoch(&self) -> bool {
        let is_after_skip = self.skipped.iter().chain(&self.to_refill).any(|range| range.end == self.next);
        self.epochs.end() < self.next && !is_after_skip
    }

    /// Schedules all skipped ranges to be read.
    pub fn refill(&mut self) {
        self.to_refill.append(&mut self.skipped);
        self.to_refill.sort_by_key(|range| range.start);
    }

    /// Marks the ranges that are not refilled yet as skipped again.
    pub fn stop_refilling(&mut self) {
        std::mem::take(&mut self.to_refill).into_iter().for_each(|range| self.record_skip(range));
    }

    /// Records a skipped range. Only the last `MAX_SKIPPED_RANGES` ranges are kept.
    fn record_skip(&mut self, range: Range<Offset>) {
        self.skipped.extend(Some(range).filter(|range| !range.is_empty()));
        self.skipped.sort_by_key(|range| range.start);
        self.skipped.dedup_by(|later, earlier| (earlier.end == later.start).then(|| earlier.end = later.end).is_some());
        self.skipped.drain(..self.skipped.len().saturating_sub(MAX_SKIPPED_RANGES));
    }
}

#[cfg(test)]
mod tests {
    use coldlog_format::kafka::{Topic, Uuid};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_stored_form_stays_readable() {
        let stored = r#"{"commit":7,"rejects":{"7":"file:///m.avro"},"taken":["u",3],"topics":{"a":{"AAAAAAAAAAAAAAAAAAAAAA":{"0":5,"1":{"next":9,"owed":[{"end":4,"start":3}],"resumed":"r","skipped":[{"end":2,"start":0}]}}}}}"#;
        let progress: Progress = serde_json::from_str(stored).unwrap();
        let position =
            |number| progress.get(&PartitionId { topic: Topic::new("a").unwrap(), topic_id: Uuid::ZERO, number });
        assert_eq!(
            [0, 1, 2].map(|number| position(number).map(|position| position.next_range())),
            [Some(Offset(5)..Offset::MAX), Some(Offset(3)..Offset(4)), None]
        );
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&progress.encode()).unwrap(),
            serde_json::from_str::<serde_json::Value>(stored).unwrap()
        );
    }

    #[test]
    fn extensions_are_carried_over_and_unknown_fields_are_refused() {
        let stored = r#"{"commit":1,"logged":{"x":1},"topics":{"a":{"id":{"0":{"next":9,"sieve":{"y":2}}}}}}"#;
        assert_eq!(serde_json::from_str::<Progress>(stored).unwrap().encode(), stored);
        assert!(serde_json::from_str::<Progress>(r#"{"commit":1,"later":{}}"#).is_err());
    }

    proptest! {
        #[test]
        fn however_it_skips_and_refills_each_offset_is_taken_once(steps in prop::collection::vec((0..5, 1..10i64), 0..60)) {
            let mut position = Position::default();
            let mut taken = Vec::new();
            let mut read = |position: &mut Position, count: i64| {
                let wanted = position.next_range();
                let end = wanted.end.min(wanted.start + count);
                taken.extend(wanted.start.0..end.0);
                position.advance_to(end);
            };
            for (step, count) in steps {
                match step {
                    0 => read(&mut position, count),
                    1 => position.skip_unavailable(position.next_range().start + count),
                    2 => position.skip_to(position.next + count),
                    3 => position.refill(),
                    _ => position.stop_refilling(),
                }
            }
            position.refill();
            while position.is_refilling() {
                read(&mut position, 7);
            }
            taken.sort();
            prop_assert_eq!(taken, (0..position.next.0).collect::<Vec<_>>());
        }
    }
}
