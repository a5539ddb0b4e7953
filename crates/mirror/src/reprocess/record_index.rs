//! Remembers which records were read again, so that their older rows can be found.

use std::{collections::HashMap, ops::RangeInclusive};

use bytes::Bytes;
use coldlog_common::error::{Context, Result};
use coldlog_format::kafka::{Offset, PartitionId, records::Record};
use roaring::RoaringTreemap;
use rusqlite::{Connection, OptionalExtension};
use twox_hash::XxHash3_128;

use crate::{
    fingerprint::Fingerprint,
    iceberg::{
        identity::{Identity, key_hash, storable_timestamp},
        lakehouse::Lakehouse,
    },
    library_errors::index_error,
};

const CREATE_TABLES: &str = "
    CREATE TABLE records (
        partition INTEGER, offset INTEGER, id INTEGER, time_ms INTEGER, key_hash INTEGER, content_hash INTEGER, is_bad INTEGER,
        value_hash INTEGER, fingerprint BLOB, offset_uses INTEGER, is_recovered INTEGER,
        PRIMARY KEY (partition, offset, id)) WITHOUT ROWID;
    CREATE TABLE unread_records (
        partition INTEGER, offset INTEGER, time_ms INTEGER, key_hash INTEGER,
        PRIMARY KEY (partition, offset, time_ms, key_hash)) WITHOUT ROWID";

/// An index of records in a temporary SQLite file, since a table can have more records than fit in memory.
pub struct RecordIndex {
    connection: Connection,
    /// The number that stands for each topic name and partition in the SQLite column `partition`.
    partitions: HashMap<String, HashMap<i32, i64>>,
    record_count: u64,
    partition_count: i64,
    /// The offsets that have a record in any partition.
    offsets: RoaringTreemap,
    /// Whether any record has a fingerprint.
    pub has_fingerprints: bool,
    /// The ids of the records that repeat an indexed record of an earlier topic, and so need no row of their own.
    pub copies: RoaringTreemap,
    /// True once the added records come from the dead-letter table. Such a record may be from a dropped table, so it
    /// does not count as one of those that the mirror read at its offset.
    pub is_recovering: bool,
    /// The lowest and highest offset of the recovered records that share their offset with another record.
    pub recovered_offsets: Option<[Offset; 2]>,
}

pub struct IndexedRecord {
    pub id: u64,
    pub is_bad: bool,
    /// The record's fingerprint, if a record at this offset was not read again and may have the same timestamp and key.
    pub fingerprint: Option<Fingerprint>,
}

fn content_hash(record: &Record) -> i64 {
    let headers = record.headers.clone().flat_map(|(key, value)| [Some(key), value]);
    let parts = [record.key.clone(), record.value.clone()].into_iter().chain(headers);
    let add = |hash: u64, part: Option<Bytes>| match part {
        Some(bytes) => XxHash3_128::oneshot_with_seed(hash, &bytes) as u64,
        None => hash.wrapping_add(1),
    };
    parts.fold(record.timestamp as u64, add) as i64
}

impl RecordIndex {
    pub fn new(lakehouse: &Lakehouse) -> Result<Self> {
        let connection = lakehouse.scratch_database(CREATE_TABLES)?;
        Ok(Self {
            connection,
            partitions: HashMap::new(),
            record_count: 0,
            partition_count: 0,
            offsets: RoaringTreemap::new(),
            has_fingerprints: false,
            copies: RoaringTreemap::new(),
            is_recovering: false,
            recovered_offsets: None,
        })
    }

    /// Indexes a record. `offset_uses` is the number of records that the mirror may have read at its offset.
    pub fn add(
        &mut self,
        id: &PartitionId,
        record: &Record,
        is_bad: bool,
        fingerprint: Option<Fingerprint>,
        offset_uses: i64,
    ) -> Result<()> {
        self.has_fingerprints |= fingerprint.is_some();
        self.record_count += 1;
        self.offsets.insert(record.offset.0.max(0) as u64);
        let number = match self.number_of(id.topic.as_str(), id.number) {
            Some(number) => number,
            None => {
                let number = self.partition_count;
                self.partition_count += 1;
                self.partitions.entry(id.topic.to_string()).or_default().insert(id.number, number);
                number
            }
        };
        if self.is_recovering && (offset_uses > 1 || self.has_in_partition(number, record.offset)?) {
            let [low, high] = self.recovered_offsets.unwrap_or([record.offset; 2]);
            self.recovered_offsets = Some([low.min(record.offset), high.max(record.offset)]);
        }
        let [key_hash, value_hash] = [&record.key, &record.value].map(|bytes| bytes.as_deref().map(key_hash));
        let time_ms = storable_timestamp(record.timestamp);
        let values = (
            number,
            record.offset.0,
            self.record_count as i64,
            time_ms,
            key_hash,
            content_hash(record),
            is_bad,
            value_hash,
            fingerprint.map(|it| it.0),
            offset_uses,
            self.is_recovering,
        );
        let mut insert = self
            .connection
            .prepare_cached("INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)")
            .map_err(index_error)?;
        insert.execute(values).map(drop).map_err(index_error).context("cannot write to the data dir")
    }

    /// Returns true if an earlier topic of this name had an identical record at this offset. In that case, it also
    /// indexes this record, as bad if the earlier record was bad.
    pub fn add_if_copy(&mut self, id: &PartitionId, record: &Record) -> Result<bool> {
        let Some(number) = self.number_of(id.topic.as_str(), id.number) else { return Ok(false) };
        let query = "SELECT is_bad, fingerprint, offset_uses FROM records
            WHERE partition = ?1 AND offset = ?2 AND content_hash = ?3";
        let values = (number, record.offset.0, content_hash(record));
        let original = self
            .connection
            .prepare_cached(query)
            .map_err(index_error)?
            .query_row(values, |found| <(bool, Option<Vec<u8>>, i64)>::try_from(found))
            .optional()
            .map_err(index_error)?;
        let Some((is_bad, fingerprint, offset_uses)) = original else { return Ok(false) };
        self.add(id, record, is_bad, fingerprint.map(Fingerprint), offset_uses)?;
        self.copies.insert(self.record_count);
        Ok(true)
    }

    /// Notes the record of a row whose timestamp and key match no indexed record. That record was not read again, but
    /// its row cannot be mistaken for another's. Call this only after all records are indexed.
    pub fn add_if_unread(&mut self, row: &Identity) -> Result<()> {
        let Some(number) = self.number_of(row.topic, row.partition) else { return Ok(()) };
        if !self.find(row)?.is_empty() {
            return Ok(());
        }
        let insert = "INSERT OR IGNORE INTO unread_records VALUES (?1, ?2, ?3, ?4)";
        let values = (number, row.offset.0, row.time_ms.unwrap_or(-1), row.key.map_or(0, key_hash));
        let mut insert = self.connection.prepare_cached(insert).map_err(index_error)?;
        insert.execute(values).map(drop).map_err(index_error).context("cannot write to the data dir")
    }

    /// Describes the range of offsets that these records span in each partition.
    pub fn describe(&self, ids: &RoaringTreemap) -> Result<String> {
        let query = "SELECT id, offset FROM records WHERE partition = ?1 ORDER BY offset";
        let mut query = self.connection.prepare(query).map_err(index_error)?;
        let mut ranges = Vec::new();
        for (topic, partitions) in &self.partitions {
            for (partition, number) in partitions {
                let mut range = None;
                for found in query.query_map([number], |found| <(i64, i64)>::try_from(found)).map_err(index_error)? {
                    let (id, offset) = found.map_err(index_error)?;
                    if ids.contains(id as u64) {
                        range.get_or_insert((offset, offset)).1 = offset;
                    }
                }
                ranges.extend(range.map(|(first, last)| format!("{first} to {last} of {topic}-{partition}")));
            }
        }
        ranges.sort();
        Ok(ranges.join(", "))
    }

    fn number_of(&self, topic: &str, partition: i32) -> Option<i64> {
        self.partitions.get(topic)?.get(&partition).copied()
    }

    /// Returns the records that this row could have come from.
    pub fn find(&self, row: &Identity) -> Result<Vec<IndexedRecord>> {
        let Some(number) = self.number_of(row.topic, row.partition) else { return Ok(Vec::new()) };
        let mut query = self
            .connection
            .prepare_cached(
                "SELECT id, is_bad, CASE WHEN fingerprint IS NOT NULL
                 AND offset_uses > (SELECT count(*) FROM records WHERE partition = ?1 AND offset = ?2 AND NOT is_recovered)
                     + (SELECT count(*) FROM unread_records WHERE partition = ?1 AND offset = ?2) THEN fingerprint END
             FROM records WHERE partition = ?1 AND offset = ?2
             AND (time_ms IS ?4 OR ?3 AND time_ms <= ?4) AND (?5 IS NULL OR key_hash = ?5)
             AND (?6 IS NULL OR value_hash = ?6)",
            )
            .map_err(index_error)?;
        let values = (
            number,
            row.offset.0,
            row.is_batch,
            row.time_ms.and_then(storable_timestamp),
            row.key.map(key_hash),
            row.value.map(key_hash),
        );
        let found = query
            .query_map(values, |found| {
                Ok(IndexedRecord {
                    id: found.get::<_, i64>(0)? as u64,
                    is_bad: found.get(1)?,
                    fingerprint: found.get::<_, Option<_>>(2)?.map(Fingerprint),
                })
            })
            .map_err(index_error)?;
        found.collect::<Result<_, _>>().map_err(index_error)
    }

    /// Returns true if any partition has a record at one of these offsets.
    pub fn has_any(&self, offsets: RangeInclusive<Offset>) -> bool {
        let mut later = self.offsets.iter();
        later.advance_to(offsets.start().0.max(0) as u64);
        later.next().is_some_and(|offset| offset <= offsets.end().0.max(0) as u64)
    }

    fn has_in_partition(&self, number: i64, offset: Offset) -> Result<bool> {
        let query = "SELECT 1 FROM records WHERE partition = ?1 AND offset = ?2";
        let mut query = self.connection.prepare_cached(query).map_err(index_error)?;
        query.exists((number, offset.0)).map_err(index_error)
    }
}
