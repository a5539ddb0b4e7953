//! Looks for a record among the rows that a table has from the earlier topics of its name.

use std::{
    cmp::Reverse,
    collections::HashSet,
    ops::{Range, RangeInclusive},
};

use coldlog_common::error::Result;
use coldlog_format::kafka::{Offset, PartitionId, records::Record};
use iceberg::spec::{ManifestContentType, Snapshot};
use rusqlite::Connection;

use crate::{
    commit_cycle::RecordInput,
    dead_letter::bad_records,
    fingerprint::{Fingerprint, Fingerprinter, has_changed_columns, has_lost_fields},
    iceberg::{
        edits::{Edits, is_edit},
        identity,
        identity::{Identities, Identity},
        progress::progress_in,
        table::{StoredFile, Table, arrow_schema_of},
    },
    library_errors::index_error,
    settings::TableRule,
    source::PartitionExtent,
};

/// The number of offsets whose rows are indexed at once.
const WINDOW: i64 = 500_000;
const CREATE_TABLE: &str = "
    CREATE TABLE stored (offset INTEGER, time_ms INTEGER, key_hash INTEGER, value_hash INTEGER, fingerprint BLOB);
    CREATE INDEX by_offset ON stored (offset)";

/// A lookup of the rows that a table and its dead-letter table have from earlier topics, which loads one window of
/// offsets at a time. It includes the rows that another engine has deleted, while a snapshot still has them.
pub struct EarlierRows<'a> {
    input: RecordInput<'a>,
    rule: &'a TableRule,
    id: PartitionId,
    /// The offsets of the earlier topics that the table has mirrored.
    mirrored: Vec<Range<Offset>>,
    /// The time of the oldest snapshot whose progress has this topic id. A newer record cannot be a restored one, so
    /// newly produced records cause no reads of the table.
    known_since_ms: i64,
    edits: Edits,
    has_warned_of_deletes: bool,
    has_warned_of_contents: bool,
    window: Option<Window<'a>>,
    /// The memory for reading a row, or for converting a record to one.
    pub spare_bytes: usize,
}

/// The partition's rows in one range of offsets.
struct Window<'a> {
    offsets: Range<Offset>,
    dead_letter_table: Option<Table>,
    /// The files that start after the last offset that was looked up, in descending order of their first offset.
    later: Vec<Candidate>,
    /// The files that span that offset and have not been read yet.
    unread: Vec<Candidate>,
    /// A temporary index of the rows from the files that have been read.
    index: Connection,
    fingerprinter: Fingerprinter<'a>,
    has_lost_fields: bool,
    has_changed_columns: bool,
}

struct Candidate {
    file: StoredFile,
    has_dead_letters: bool,
    offsets: RangeInclusive<Offset>,
    micros: RangeInclusive<i64>,
}

impl<'a> EarlierRows<'a> {
    pub fn new(
        input: RecordInput<'a>,
        table: &Table,
        rule: &'a TableRule,
        extent: &PartitionExtent,
        mirrored: Vec<Range<Offset>>,
    ) -> Self {
        let topic_id = extent.id.topic_id.to_string();
        let with_topic = table.ancestry().filter(|it| progress_in(it).is_some_and(|json| json.contains(&topic_id)));
        let known_since_ms = with_topic.last().map_or(i64::MAX, |snapshot| snapshot.timestamp_ms());
        Self {
            input,
            rule,
            id: extent.id.clone(),
            mirrored,
            known_since_ms,
            edits: Edits::of(table),
            has_warned_of_deletes: false,
            has_warned_of_contents: false,
            window: None,
            spare_bytes: 0,
        }
    }

    fn may_be_copy(&self, record: &Record) -> bool {
        record.timestamp <= self.known_since_ms && self.mirrored.iter().any(|range| range.contains(&record.offset))
    }

    /// Returns true if another engine has edited the table, no row is known at the record's offset, and the record
    /// would get one.
    pub fn may_have_been_deleted(&mut self, table: &Table, record: &Record) -> Result<bool> {
        if self.edits.snapshot.is_none() || !self.may_be_copy(record) {
            return Ok(false);
        }
        let id = self.id.clone();
        let spare_bytes = self.spare_bytes;
        let rule = self.rule;
        let window = self.load(table, record.offset, None)?;
        let mut query = window.index.prepare_cached("SELECT 1 FROM stored WHERE offset = ?1").map_err(index_error)?;
        let has_row = query.exists([record.offset.0]).map_err(index_error)?;
        Ok(!has_row && !window.fingerprinter.is_filtered_out(rule, &id, record, spare_bytes)?)
    }

    /// Returns true if a row has the record's offset, timestamp and key, and nothing shows that its contents differ.
    pub fn has(&mut self, table: &Table, record: &Record) -> Result<bool> {
        if !self.may_be_copy(record) {
            return Ok(false);
        }
        let id = self.id.clone();
        let spare_bytes = self.spare_bytes;
        let edits = self.edits;
        let window = self.load(table, record.offset, identity::storable_timestamp(record.timestamp))?;
        let rows = window.find(record)?;
        if rows.is_empty() {
            if edits.snapshot.is_some() && !std::mem::replace(&mut self.has_warned_of_deletes, true) {
                tracing::warn!(
                    "{} gets rows from offset {} of {id} on that another engine may have deleted, because the earlier \
                     topic of this name is no longer archived; if this topic was restored, repeat those deletes",
                    table.name,
                    record.offset
                );
            }
            return Ok(false);
        }
        // After an edit or a change of type, a row can differ from its own record.
        if edits.require_none().is_err() || window.has_changed_columns {
            return Ok(true);
        }
        let Some(own) = window.fingerprinter.of_record(&id, record, spare_bytes)? else { return Ok(true) };
        let has_row =
            rows.iter().any(|row| row.as_ref().is_none_or(|row| !row.differs_from(&own, window.has_lost_fields)));
        if !has_row && !std::mem::replace(&mut self.has_warned_of_contents, true) {
            tracing::warn!(
                "{} gets rows from offset {} of {id} on that differ only in contents from the rows of the earlier topic \
                 of this name; if this topic was restored and the table's settings have changed, delete the older rows",
                table.name,
                record.offset
            );
        }
        Ok(has_row)
    }

    /// Indexes the files that may have a row with this offset and, if one is given, this timestamp.
    fn load(&mut self, table: &Table, offset: Offset, time_ms: Option<i64>) -> Result<&mut Window<'a>> {
        let window = match self.window.take().filter(|window| window.offsets.contains(&offset)) {
            Some(window) => window,
            None => self.begin_window(table, offset)?,
        };
        let window = self.window.insert(window);
        // A lookup of an earlier offset begins a new window, so the files that end before this one can be forgotten.
        window.offsets.start = offset;
        window.unread.extend(std::iter::from_fn(|| window.later.pop_if(|it| *it.offsets.start() <= offset)));
        window.unread.retain(|it| *it.offsets.end() >= offset);
        let may_have = |it: &mut Candidate| time_ms.is_none_or(|time_ms| it.micros.contains(&(time_ms * 1000)));
        for candidate in window.unread.extract_if(.., may_have).collect::<Vec<_>>() {
            window.read(table, self.rule, &self.id, &candidate, self.spare_bytes)?;
        }
        Ok(window)
    }

    fn begin_window(&self, main: &Table, start: Offset) -> Result<Window<'a>> {
        let offsets = start..start.saturating_add(WINDOW);
        let dead_letter_table = Table::load(&main.lakehouse, &main.name.dead_letter_table())?;
        let mut later = Vec::new();
        let mut seen_paths = HashSet::new();
        for table in dead_letter_table.iter().chain([main]) {
            for snapshot in self.snapshots_to_search(table) {
                for listed in table.manifests_of(snapshot)? {
                    if listed.content != ManifestContentType::Data || !seen_paths.insert(listed.manifest_path.clone()) {
                        continue;
                    }
                    let candidates = table.live_files(&listed)?.into_iter().map(|file| Candidate {
                        offsets: identity::offset_bounds(table, &file),
                        micros: identity::bounds(table, &file, "kafka_timestamp"),
                        file: StoredFile::of(&file),
                        has_dead_letters: table.name != main.name,
                    });
                    let in_window =
                        candidates.filter(|it| *it.offsets.end() >= start && *it.offsets.start() < offsets.end);
                    later.extend(in_window.filter(|it| seen_paths.insert(it.file.path.clone())));
                }
            }
        }
        later.sort_by_key(|it| Reverse(*it.offsets.start()));
        Ok(Window {
            offsets,
            dead_letter_table,
            later,
            unread: Vec::new(),
            index: main.lakehouse.scratch_database(CREATE_TABLE)?,
            fingerprinter: Fingerprinter::new(self.input, main, self.rule)?,
            has_lost_fields: has_lost_fields(main),
            has_changed_columns: has_changed_columns(main),
        })
    }

    /// Returns the current snapshot, and the one before each of another engine's edits unless those were discarded.
    fn snapshots_to_search<'t>(&self, table: &'t Table) -> Vec<&'t Snapshot> {
        let with_parents = table.ancestry().zip(table.ancestry().skip(1));
        let edited = with_parents.filter(|(child, _)| self.edits.snapshot.is_some() && is_edit(child));
        table.ancestry().take(1).chain(edited.map(|(_, parent)| parent)).collect()
    }

    pub fn release(&mut self) {
        self.window = None;
    }
}

impl Window<'_> {
    /// Indexes the file's rows that are in this partition and window.
    fn read(
        &self,
        main: &Table,
        rule: &TableRule,
        id: &PartitionId,
        candidate: &Candidate,
        spare_bytes: usize,
    ) -> Result<()> {
        let table = self.dead_letter_table.as_ref().filter(|_| candidate.has_dead_letters).unwrap_or(main);
        let table = &table.clone().with_row_memory(spare_bytes);
        let schema = table.metadata().current_schema();
        let mut insert = self.index.prepare("INSERT INTO stored VALUES (?1, ?2, ?3, ?4, ?5)").map_err(index_error)?;
        let is_wanted = |(_, row): &(usize, Identity)| {
            row.topic == id.topic.as_str()
                && row.partition == id.number
                && self.offsets.contains(&row.offset)
                && !row.is_batch
        };
        candidate.file.read(table, &arrow_schema_of(schema.as_struct().fields().iter().cloned())?, |_, rows| {
            let identities =
                if candidate.has_dead_letters { bad_records::identities(&rows)? } else { Identities::all(&rows)? };
            for (at, row) in identities.into_iter().filter(is_wanted) {
                let fingerprint =
                    (!candidate.has_dead_letters).then(|| Fingerprint::of_row(rule, schema, &rows, at)).flatten();
                let [key_hash, value_hash] = [row.key, row.value].map(|bytes| bytes.map(identity::key_hash));
                let values = (row.offset.0, row.time_ms, key_hash, value_hash, fingerprint.map(|it| it.0));
                insert.execute(values).map_err(index_error)?;
            }
            Ok(())
        })
    }

    /// Returns the fingerprints of the rows that match the record's identity. A dead-letter row has none.
    fn find(&self, record: &Record) -> Result<Vec<Option<Fingerprint>>> {
        // A row has no key if the rule drops it.
        let query = "SELECT fingerprint FROM stored WHERE offset = ?1 AND time_ms IS ?2
            AND (key_hash IS NULL OR key_hash = ?3) AND (value_hash IS NULL OR value_hash = ?4)";
        let [key_hash, value_hash] = [&record.key, &record.value].map(|bytes| bytes.as_deref().map(identity::key_hash));
        let values = (record.offset.0, identity::storable_timestamp(record.timestamp), key_hash, value_hash);
        let mut query = self.index.prepare_cached(query).map_err(index_error)?;
        let found = query.query_map(values, |row| Ok(row.get::<_, Option<_>>(0)?.map(Fingerprint)));
        found.and_then(Iterator::collect).map_err(index_error)
    }
}
