//! Looks for a record among the rows that a table has from the earlier topics of its name.

use std::{
    collections::HashSet,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Result;
use coldlog_format::kafka::{Offset, PartitionId, records::Record};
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

/// The number of offsets whose rows are in memory at once.
const WINDOW: i64 = 500_000;

/// A lookup of the rows that a table has from earlier topics, which loads one window of offsets at a time.
pub struct EarlierRows {
    id: PartitionId,
    /// The offsets of the earlier topics that the table has mirrored.
    mirrored: Vec<Range<Offset>>,
    /// The time when the table first had this topic. A later record cannot be a copy, so a live topic causes no reads.
    known_since_ms: i64,
    window: Range<Offset>,
    /// The files with offsets in the window that have not been read yet.
    unread: Vec<Candidate>,
    /// The offset, timestamp and key hash of the partition's rows in the window, from the files that have been read.
    rows: HashSet<(Offset, Option<i64>, Option<i32>)>,
}

struct Candidate {
    file: StoredFile,
    offsets: RangeInclusive<Offset>,
    micros: RangeInclusive<i64>,
}

impl EarlierRows {
    pub fn new(table: &Table, extent: &PartitionExtent, mirrored: Vec<Range<Offset>>) -> Self {
        let topic_id = extent.id.topic_id.to_string();
        let with_topic = table.ancestry().filter(|it| progress_in(it).is_some_and(|json| json.contains(&topic_id)));
        let known_since_ms = with_topic.last().map_or(i64::MAX, |snapshot| snapshot.timestamp_ms());
        Self {
            id: extent.id.clone(),
            mirrored,
            known_since_ms,
            window: Offset::ZERO..Offset::ZERO,
            unread: Vec::new(),
            rows: HashSet::new(),
        }
    }

    /// Returns true if a row has the record's offset, timestamp and key.
    pub fn has(&mut self, table: &Table, record: &Record) -> Result<bool> {
        if record.timestamp > self.known_since_ms
            || !self.mirrored.iter().any(|mirrored| mirrored.contains(&record.offset))
        {
            return Ok(false);
        }
        if !self.window.contains(&record.offset) {
            self.begin_window(table, record.offset)?;
        }
        let time_ms = identity::storable_timestamp(record.timestamp);
        let may_have = |it: &mut Candidate| {
            it.offsets.contains(&record.offset) && time_ms.is_none_or(|time_ms| it.micros.contains(&(time_ms * 1000)))
        };
        for candidate in self.unread.extract_if(.., may_have).collect::<Vec<_>>() {
            self.read(table, &candidate.file)?;
        }
        // A row has no key if the rule drops it.
        let keys = [record.key.as_deref().map(identity::key_hash), None];
        Ok(keys.into_iter().any(|key| self.rows.contains(&(record.offset, time_ms, key))))
    }

    fn begin_window(&mut self, table: &Table, start: Offset) -> Result<()> {
        self.release();
        let window = start..start.saturating_add(WINDOW);
        for listed in table.current_manifests()?.iter().filter(|it| it.content == ManifestContentType::Data) {
            let candidates = table.live_files(listed)?.into_iter().map(|file| Candidate {
                offsets: identity::offset_bounds(table, &file),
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
            let in_window = (0..rows.num_rows()).filter_map(|at| identities.get(at)).filter(|row| {
                row.topic == self.id.topic.as_str()
                    && row.partition == self.id.number
                    && self.window.contains(&row.offset)
            });
            self.rows.extend(in_window.map(|row| (row.offset, row.time_ms, row.key.map(identity::key_hash))));
            Ok(())
        })
    }

    pub fn release(&mut self) {
        self.window = Offset::ZERO..Offset::ZERO;
        self.unread = Vec::new();
        self.rows = HashSet::new();
    }
}
