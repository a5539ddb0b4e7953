//! Refuses topics that Debezium's PostgreSQL connector did not write as it is, before tables are made for them.

use std::sync::Arc;

use coldlog_common::error::{Context, Result};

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
        PartitionSurvey,
        cursor::{CursorItem, RecordCursor},
    },
};

/// Enough to get past tombstones and transaction markers.
const LAST_OFFSETS: i64 = 16;

pub fn refuse_foreign_topics(
    input: RecordInput,
    lakehouse: &Arc<Lakehouse>,
    database: &Database,
    survey: &PartitionSurvey,
) -> Result<()> {
    for table in &database.tables {
        if Table::load(lakehouse, &log_of(&table.name))?.is_none() {
            check_latest_records(input, table, survey).context(&table.topic)?;
        }
    }
    Ok(())
}

/// One good record is enough, since a snapshot after a change of settings leads past the older ones. The scan reports
/// whatever cannot be read here.
fn check_latest_records(input: RecordInput, table: &CapturedTable, survey: &PartitionSurvey) -> Result<()> {
    let mut envelopes = Envelopes::new(input.registry);
    let mut refusal = None;
    for extent in survey.extents.iter().filter(|extent| extent.id.topic == table.topic) {
        let start = (extent.end() - LAST_OFFSETS).max(0);
        let mut cursor = RecordCursor::new(input.source, extent.clone(), start, table.rule.allows_plaintext);
        while let Ok(Some(item)) = cursor.take(extent.end()) {
            let CursorItem::Record(record) = item else { continue };
            let Some(value) = &record.value else { continue };
            let Ok(envelope) = envelopes.of(&table.topic, &record, Part::Value) else { continue };
            let Ok(fields) = envelope.decode(value) else { continue };
            if EventMetadata::of_change(&fields, &record).is_ok() {
                return Ok(());
            }
            refusal = event::check_origin(&fields).err().or(refusal);
        }
    }
    refusal.map_or(Ok(()), Err)
}
