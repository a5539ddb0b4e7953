//! Refuses topics that Debezium's PostgreSQL connector did not write as it is, before tables are made for them.

use coldlog_common::error::{Context, Result};

use super::{
    event::{self, Mark},
    feed::{Feed, Item},
    names::{Captured, Database, log_of},
};
use crate::{
    Mirror,
    decode::{Envelopes, Part},
    source::Survey,
    table::Table,
};

/// Enough to get past tombstones and transaction markers.
const LAST_OFFSETS: i64 = 16;

pub fn refuse_foreign_topics(mirror: &Mirror, database: &Database, survey: &Survey) -> Result<()> {
    for table in &database.tables {
        if Table::load(&mirror.lake, &log_of(&table.name))?.is_none() {
            check_latest_records(mirror, table, survey).context(&table.topic)?;
        }
    }
    Ok(())
}

/// One good record is enough, since a snapshot after a change of settings leads past the older ones. The scan reports
/// whatever cannot be read here.
fn check_latest_records(mirror: &Mirror, table: &Captured, survey: &Survey) -> Result<()> {
    let mut envelopes = Envelopes::new(mirror.registry.as_ref());
    let mut refusal = None;
    for extent in survey.extents.iter().filter(|extent| extent.id.topic == table.topic) {
        let start = (extent.end() - LAST_OFFSETS).max(0);
        let mut feed = Feed::new(&mirror.source, extent.clone(), start, table.rule.allows_plaintext);
        while let Ok(Some(item)) = feed.take(extent.end()) {
            let Item::Record(record) = item else { continue };
            let Some(value) = &record.value else { continue };
            let Ok(envelope) = envelopes.of(&table.topic, &record, Part::Value) else { continue };
            let Ok(fields) = envelope.decode(value) else { continue };
            if Mark::of_change(&fields, &record).is_ok() {
                return Ok(());
            }
            refusal = event::check_origin(&fields).err().or(refusal);
        }
    }
    refusal.map_or(Ok(()), Err)
}
