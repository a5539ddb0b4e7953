//! Refuses topics that do not hold untransformed events from Debezium's PostgreSQL connector, before creating tables.

use std::{collections::HashMap, sync::Arc};

use coldlog_common::{
    error::{Context, Result},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::Offset;

use crate::{
    cdc::{
        event,
        event::EventMetadata,
        names::{CapturedTable, Database, log_of},
    },
    commit_cycle::RecordInput,
    decode::{Envelopes, Part},
    iceberg::{lakehouse::Lakehouse, table::Table},
    source::{
        PartitionExtent, PartitionSurvey,
        cursor::{CursorItem, RecordCursor},
    },
};

/// The number of offsets to probe at the end of a partition, enough to get past tombstones and transaction markers.
const LAST_OFFSETS: i64 = 16;

/// Probes the topic of each table that has no change log yet.
pub fn refuse_foreign_topics(
    input: RecordInput,
    lakehouse: &Arc<Lakehouse>,
    database: &Database,
    survey: &PartitionSurvey,
) -> Result<()> {
    let by_topic: HashMap<_, _> = survey.by_topic().collect();
    for table in &database.tables {
        if Table::load(lakehouse, &log_of(&table.name))?.is_none() {
            check_latest_records(input, table, by_topic.get(&table.topic).copied().unwrap_or_default())
                .context(&table.topic)?;
        }
    }
    Ok(())
}

/// Checks a topic's latest records.
///
/// One valid record is enough: if the connector's settings were corrected, a new Debezium snapshot lets the mirror skip
/// the older records. Unreadable records are left for the scan to report.
fn check_latest_records(input: RecordInput, table: &CapturedTable, extents: &[PartitionExtent]) -> Result<()> {
    let mut envelopes = Envelopes::new(input.registry);
    let mut refusal = None;
    for extent in extents {
        let start = (extent.end() - LAST_OFFSETS).max(Offset::ZERO);
        let mut cursor =
            RecordCursor::new(input.source, extent.clone(), start, table.rule.allows_plaintext, input.read_limits());
        while let Some(Some(item)) = unless_unreadable(cursor.take(extent.end()))? {
            let CursorItem::Record(record) = item else { continue };
            let Some(value) = &record.value else { continue };
            let Ok(envelope) = envelopes.of(&table.topic, &record, Part::Value) else { continue };
            let spare_bytes = input.record_memory().saturating_sub(value.len());
            let Some(fields) = unless_unreadable(envelope.decode_within(value, spare_bytes))? else { continue };
            if EventMetadata::from_change(&fields, &record).is_ok() {
                return Ok(());
            }
            refusal = event::check_origin(&fields).err().or(refusal);
        }
    }
    refusal.map_or(Ok(()), Err)
}

/// Returns `None` for any error but a lack of memory, which may hide the only valid record.
fn unless_unreadable<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if OverBudget::caused(&error) => Err(error),
        outcome => Ok(outcome.ok()),
    }
}
