//! Looks for a record among the rows that a table has from the earlier topics of its name.

use std::{
    collections::HashSet,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Result;
use coldlog_format::kafka::{PartitionId, records::Record};
use iceberg::spec::ManifestContentType;

use crate::{
    iceberg::{
        identity,
        identity::{IDENTITY_COLUMNS, Identities},
        progress::progress_in,
        table::{StoredFile, Table},
    },
    source::PartitionExtent,
};

/// How many offsets' rows are in memory at once.
const WINDOW: i64 = 500_000;

pub struct EarlierRows {
    id: PartitionId,
    /// The offsets that the table has taken of those topics.
    taken: Vec<Range<i64>>,
    /// When the table had this topic already. A later record is no copy, so a live topic costs no reads.
    known_since_ms: i64,
    window: Range<i64>,
    /// The files with offsets in the window that have not been read yet.
    unread: Vec<Candidate>,
    /// The offset, timestamp and key hash of the partition's rows in the window, from the other files.
    rows: HashSet<(i64, Option<i64>, Option<i32>)>,
}

struct Candidate {
    file: StoredFile,
    offsets: RangeInclusive<i64>,
    micros: RangeInclusive<i64>,
}

impl EarlierRows {
    pub fn new(table: &Table, own: &PartitionExtent, taken: Vec<Range<i64>>) -> Self {
        let topic_id = own.id.topic_id.to_string();
        let with_topic = table.ancestry().filter(|it| progress_in(it).is_some_and(|json| json.contains(&topic_id)));
        let known_since_ms = with_topic.last().map_or(i64::MAX, |snapshot| snapshot.timestamp_ms());
        Self { id: own.id.clone(), taken, known_since_ms, window: 0..0, unread: Vec::new(), rows: HashSet::new() }
    }

    /// True if a row has the record's offset, timestamp and key.
    pub fn has(&mut self, table: &Table, record: &Record) -> Result<bool> {
        if record.timestamp > self.known_since_ms || !self.taken.iter().any(|taken| taken.contains(&record.offset)) {
            return Ok(false);
        }
        if !self.window.contains(&record.offset) {
            self.begin_window(table, record.offset)?;
        }
        let time_ms = identity::held_time(record.timestamp);
        let may_have = |it: &mut Candidate| {
            it.offsets.contains(&record.offset) && time_ms.is_none_or(|time_ms| it.micros.contains(&(time_ms * 1000)))
        };
        for candidate in self.unread.extract_if(.., may_have).collect::<Vec<_>>() {
            self.read(table, &candidate.file)?;
        }
        // A row lacks its key if that is dropped.
        let keys = [record.key.as_deref().map(identity::key_hash), None];
        Ok(keys.into_iter().any(|key| self.rows.contains(&(record.offset, time_ms, key))))
    }

    fn begin_window(&mut self, table: &Table, start: i64) -> Result<()> {
        self.release();
        let window = start..start.saturating_add(WINDOW);
        for listed in table.current_manifests()?.iter().filter(|it| it.content == ManifestContentType::Data) {
            let candidates = table.live_files(listed)?.into_iter().map(|file| Candidate {
                offsets: identity::bounds(table, &file, "kafka_offset"),
                micros: identity::bounds(table, &file, "kafka_timestamp"),
                file: StoredFile::of(&file),
            });
            self.unread.extend(candidates.filter(|it| *it.offsets.end() >= start && *it.offsets.start() < window.end));
        }
        self.window = window;
        Ok(())
    }

    fn read(&mut self, table: &Table, file: &StoredFile) -> Result<()> {
        file.read(table, &table.arrow_schema_of(IDENTITY_COLUMNS.into_iter())?, |_, rows| {
            let identities = Identities::of(&rows)?;
            let own = (0..rows.num_rows()).filter_map(|at| identities.get(at)).filter(|row| {
                row.topic == self.id.topic.as_str()
                    && row.partition == self.id.number
                    && self.window.contains(&row.offset)
            });
            self.rows.extend(own.map(|row| (row.offset, row.time_ms, row.key.map(identity::key_hash))));
            Ok(())
        })
    }

    pub fn release(&mut self) {
        self.window = 0..0;
        self.unread = Vec::new();
        self.rows = HashSet::new();
    }
}
