//! Converts one table's events, in stream order, to rows of its change log.

use std::sync::Arc;

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    memory_budget::OverBudget,
};
use coldlog_format::kafka::{Topic, records::Record};

use super::{
    ambiguity,
    nested_arrays::NestedArrayCheck,
    toast,
    toast::{RecordLocation, RowMetadata},
    writer::ChangeLogWriter,
};
use crate::{
    cdc::{
        checkpoint::{SourceSchema, SourceSnapshot},
        event,
        event::{EventMetadata, Op, field},
        lsn::{Lsn, StreamPosition},
        source_schema,
        source_schema::{EventSchema, TAKE_A_SNAPSHOT},
        table_pair::log_columns,
    },
    decode::{Envelope, Envelopes, Part, as_declared, extreme_times},
    rows::{Declared, Fields, Value},
    settings::TableRule,
};

/// The converter for one table in one commit.
pub struct EventConverter<'a> {
    pub log_writer: ChangeLogWriter<'a>,
    rule: &'a TableRule,
    stream: StreamProperties,
    nested_arrays: NestedArrayCheck<'a>,
    /// The envelope (record schema) of the last event that was compared with the source schema.
    checked_envelope: Option<Arc<Envelope>>,
    /// The LSN of the last row, if that was a delete.
    deleted_at: Option<Lsn>,
    /// The envelope of the last event that was found to have no nullable column with a default.
    envelope_without_defaults: Option<Arc<Envelope>>,
}

/// The facts about a table's event stream that affect conversion.
pub struct StreamProperties {
    /// False if an event may arrive after later events from another partition.
    pub is_in_order: bool,
    /// The position of the last `coldlog.drop` message for the table, in this cut or a later one.
    pub dropped_at: Option<StreamPosition>,
    /// True if the operator has accepted that some events are lost.
    pub may_lack_events: bool,
    /// The nullable columns that have a default, from PostgreSQL's catalog. `None` with `--unchecked-source`, or if the
    /// database no longer has the table.
    pub nullable_defaults: Option<Vec<String>>,
}

/// Why an event was not logged.
pub enum ConversionError {
    /// The event is invalid, so the mirror must stop before it.
    Event(Error),
    /// The failure is not caused by the event.
    Other(Error),
}

impl From<Error> for ConversionError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Attributes an `Invalid` error to the event, and any other error to something else.
fn classify_error(error: Error) -> ConversionError {
    if error.kind == Kind::Invalid { ConversionError::Event(error) } else { ConversionError::Other(error) }
}

impl<'a> EventConverter<'a> {
    pub fn new(
        log_writer: ChangeLogWriter<'a>,
        rule: &'a TableRule,
        stream: StreamProperties,
        nested_arrays: NestedArrayCheck<'a>,
    ) -> Self {
        Self {
            log_writer,
            rule,
            stream,
            nested_arrays,
            checked_envelope: None,
            deleted_at: None,
            envelope_without_defaults: None,
        }
    }

    /// Starts loading a Debezium snapshot. If `is_whole` is true, the snapshot replaces all earlier rows.
    pub fn load(&mut self, snapshot: SourceSnapshot, is_whole: bool) -> Result<()> {
        if is_whole {
            if !self.log_writer.logged.is_empty() {
                self.clear(snapshot.lsn, snapshot.txid, snapshot.time_us)?;
            }
            let logged = &mut self.log_writer.logged;
            logged.truncated_at = StreamPosition::default();
            logged.source_schema.lsn = Lsn::default();
            // LSNs may have gone backwards, as after a restore of the source database.
            logged.high_position =
                logged.high_position.min(StreamPosition { last_commit: snapshot.lsn, lsn: snapshot.lsn });
        }
        self.log_writer.logged.snapshot = Some(snapshot);
        self.checked_envelope = None;
        Ok(())
    }

    /// Writes a truncation row.
    fn clear(&mut self, lsn: Lsn, txid: Option<i64>, time_us: i64) -> Result<()> {
        let log_writer = &mut self.log_writer;
        log_writer.push(&Value::Struct(log_columns(
            log_writer.logged.sequence + 1,
            Op::Truncate.letter(),
            Some(lsn),
            txid,
            time_us,
            0,
        )))?;
        self.deleted_at = None;
        log_writer.register_truncation()
    }

    /// Returns true if a snapshot or truncation from another partition has superseded the event.
    fn is_obsolete(&self, event: &EventMetadata) -> bool {
        let logged = &self.log_writer.logged;
        logged.snapshot.is_some_and(|snapshot| snapshot.supersedes(event)) || event.position() < logged.truncated_at
    }

    fn advance_checkpoint(&mut self, event: &EventMetadata) {
        let logged = &mut self.log_writer.logged;
        if !event.op.is_read() {
            logged.sent_ms = logged.sent_ms.max(event.sent_ms);
            if (event.position(), event.order) > (logged.high_position, logged.order) {
                logged.high_position = event.position();
                logged.txid = event.txid;
                logged.order = event.order;
            }
        }
    }

    /// Empties the table for a truncation or a drop message.
    pub fn truncate(&mut self, event: &EventMetadata) -> Result<(), ConversionError> {
        if self.is_obsolete(event) || event.position() == self.log_writer.logged.truncated_at {
            return Ok(());
        }
        if event.position() < self.log_writer.logged.high_position {
            let message = format!(
                "the event empties the table, but later changes are already in the change log; {TAKE_A_SNAPSHOT}"
            );
            return Err(ConversionError::Event(Error::new(Kind::Invalid, message)));
        }
        self.clear(event.lsn, event.txid, event.time_us)?;
        self.log_writer.logged.truncated_at = event.position();
        self.advance_checkpoint(event);
        Ok(())
    }

    /// Converts one event and adds its row to the change log.
    pub fn convert(
        &mut self,
        event: &EventMetadata,
        partition: usize,
        topic: &Topic,
        record: &Record,
        envelopes: &mut Envelopes,
    ) -> Result<(), ConversionError> {
        if event.op == Op::Truncate {
            return self.truncate(event);
        }
        let (Some(value), false) = (record.value.as_deref(), self.is_obsolete(event)) else { return Ok(()) };
        let envelope = envelopes.of(topic, record, Part::Value).map_err(classify_error)?;
        let keyed = record
            .key
            .as_deref()
            .map(|key| Ok((envelopes.of(topic, record, Part::Key)?, key)))
            .transpose()
            .map_err(classify_error)?;
        let spare_bytes = self.log_writer.spare_bytes;
        let key =
            keyed.as_ref().map(|(envelope, key)| envelope.typed(envelope.decode_within(key, spare_bytes)?)).transpose();
        let key = key.context("the record's key").map_err(classify_error)?.unwrap_or_default();
        let (mut row, table) = self.decode_row(event, &envelope, value).map_err(classify_error)?;
        if !event.has_key && !self.admit_keyless(event).map_err(classify_error)? {
            return Ok(());
        }
        if event.replaces_nulls && event.op != Op::Delete {
            self.check_defaults(&envelope, value).map_err(classify_error)?;
        }
        let logged = &self.log_writer.logged;
        // Debezium looks up the key's columns in the database, so an event has no key if its table has since been
        // dropped or renamed. The known key is then kept.
        let names = match event.has_key || logged.is_empty() {
            true => key.iter().map(|(name, _)| name.to_string()).collect(),
            false => logged.source_schema.key.clone(),
        };
        let has_old_schema = self.update_schema(event, &envelope, &row, table, &names)?;
        let is_delete = event.op == Op::Delete;
        let is_rekeyed = event.op == Op::Create && self.deleted_at == Some(event.lsn);
        if is_delete && row.is_empty() {
            row = key;
        } else if is_delete {
            // Keep only the key columns, because the others may hold defaults in place of values that PostgreSQL did
            // not log. They are taken from the row because the Kafka record's key may lack a schema.
            row.retain(|(name, _)| names.iter().any(|column| column == name));
        }
        if envelope.sample.is_none() {
            for (name, value) in &mut row {
                if let Some(declared) = self.declared(name) {
                    ambiguity::check_unit(declared, value).map_err(classify_error)?;
                    let digits = declared.unit.map_or(0, |unit| unit as i32);
                    *value = as_declared(&declared.sample, digits, std::mem::take(value));
                }
            }
        }
        self.check_times(&row, &names).map_err(classify_error)?;
        if !is_rekeyed {
            self.log_writer.write_if_due()?;
        }
        let lacking = if has_old_schema { self.adapt_to_current_schema(&mut row) } else { Vec::new() };
        let unchanged =
            row.iter().filter(|(_, value)| (is_rekeyed || event.op == Op::Update) && toast::is_placeholder(value));
        let unchanged: Vec<String> = unchanged.map(|(name, _)| name.to_string()).collect();
        let is_exact = !self.may_be_in_snapshot(event, is_rekeyed);
        let requires_previous_row = is_exact && !unchanged.is_empty();
        let requires_new_key = is_exact && event.op == Op::Create && !self.stream.may_lack_events;
        let missing_columns: Vec<String> = unchanged.into_iter().chain(lacking).filter(|_| !is_delete).collect();
        let lsn = Some(event.lsn).filter(|_| event.op != Op::Incremental);
        let sequence = self.log_writer.logged.sequence + 1;
        let mut fields = log_columns(sequence, event.op.letter(), lsn, event.txid, event.time_us, row.len());
        fields.extend(row);
        self.push(Value::Struct(fields), &missing_columns, envelope.sample.is_none())?;
        let columns = self.log_writer.schema.as_struct().fields();
        let missing_columns =
            missing_columns.iter().filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();
        let record = RecordLocation { partition, offset: record.offset };
        self.log_writer.register_row(RowMetadata {
            record,
            is_delete,
            is_rekeyed,
            missing_columns,
            requires_previous_row,
            requires_new_key,
        });
        self.deleted_at = is_delete.then_some(event.lsn);
        self.advance_checkpoint(event);
        // A large row is written before the next record is read. A delete waits, since it may be half of a key change.
        if !is_delete {
            self.log_writer.write_if_due()?;
        }
        Ok(())
    }

    /// Fails at a time that has overflowed, and at a key that the table may hold in a clamped form.
    fn check_times(&mut self, row: &Fields, key: &[String]) -> Result<()> {
        if let Some((name, _)) = row.iter().find(|(_, value)| extreme_times::has_overflowed(value)) {
            bail!(
                Invalid,
                "column {name} has a time that overflowed in Debezium; set time.precision.mode=microseconds or correct \
                 the value, and {TAKE_A_SNAPSHOT}, or put the column in `drop`"
            );
        }
        let logged = &mut self.log_writer.logged;
        logged.has_exact_times |= logged.is_empty();
        let mut key = key.iter().filter(|_| !logged.has_exact_times);
        if let Some(name) = key.find(|name| extreme_times::is_extreme(field(row, name))) {
            bail!(
                Invalid,
                "key column {name} is infinite, outside the years 1 to 9999, or 24:00, and the table has rows from \
                 release 0.1.0, which stored such a key as another value; {TAKE_A_SNAPSHOT}"
            );
        }
        Ok(())
    }

    /// Returns true if the last loaded Debezium snapshot may already include this change.
    ///
    /// A snapshot of the whole database overlaps the stream only if it used an existing replication slot. That overlap
    /// is so brief that a key change is assumed to be outside it.
    fn may_be_in_snapshot(&self, event: &EventMetadata, is_rekeyed: bool) -> bool {
        let overlaps = |snapshot: SourceSnapshot| {
            event.time_us <= snapshot.read_until_us() && (snapshot.is_ahead_of_stream || !is_rekeyed)
        };
        self.log_writer.logged.snapshot.is_some_and(overlaps)
    }

    /// Fails if a mirrored column is nullable and has a default, or if that cannot be determined. Call it if Kafka
    /// Connect's converter replaces nulls with defaults.
    fn check_defaults(&mut self, envelope: &Arc<Envelope>, value: &[u8]) -> Result<()> {
        if self.envelope_without_defaults.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)) {
            return Ok(());
        }
        let columns = ambiguity::nullable_defaults(value).or_else(|| self.stream.nullable_defaults.clone());
        let column =
            match columns.map(|columns| columns.into_iter().find(|name| !source_schema::is_dropped(self.rule, name))) {
                Some(None) => {
                    self.envelope_without_defaults = Some(envelope.clone());
                    return Ok(());
                }
                Some(Some(name)) => format!("column {name}"),
                None => "any column that has one".into(),
            };
        bail!(
            Invalid,
            "the connector's converter writes the default in place of null, in {column}; set \
             value.converter=org.apache.kafka.connect.json.JsonConverter and \
             value.converter.replace.null.with.default=false, and take a blocking snapshot of each table that has a \
             nullable column with a default"
        )
    }

    /// Checks an event that has no key, and returns true if it should be logged.
    ///
    /// Returns false for a duplicate of an event from another partition. A change that cannot be mirrored without a key
    /// is an error, unless the table is dropped later, in which case the result is also false.
    fn admit_keyless(&self, event: &EventMetadata) -> Result<bool> {
        let logged = &self.log_writer.logged;
        let is_streamed = !event.op.is_read();
        if is_streamed
            && self.stream.is_in_order
            && event.order.is_some()
            && (event.position(), event.order) <= (logged.high_position, logged.order)
        {
            return Ok(false);
        }
        let is_in_snapshot = logged
            .snapshot
            .is_some_and(|snapshot| snapshot.is_ahead_of_stream && event.time_us <= snapshot.read_until_us());
        let limitation = match event.op {
            _ if !logged.is_empty() && !logged.source_schema.key.is_empty() => return Ok(true),
            Op::Snapshot(_) => return Ok(true),
            Op::Incremental | Op::Update | Op::Delete => "only inserts can be mirrored",
            _ if !self.stream.is_in_order => "its topic must have one partition",
            _ if event.order.is_none() => "the connector needs provide.transaction.metadata = true",
            _ if is_in_snapshot => "a row that was added during its snapshot might be there twice",
            _ => return Ok(true),
        };
        if self.stream.dropped_at.is_some_and(|dropped_at| event.position() <= dropped_at) {
            return Ok(false);
        }
        bail!(
            Invalid,
            "the table has no key, so {limitation}; add a primary key or set message.key.columns, and {TAKE_A_SNAPSHOT}. If the \
             table has been dropped, the mirror resumes once Debezium has sent a coldlog.drop message for it"
        )
    }

    /// Decodes the event's row, and returns it with the source table's name.
    fn decode_row<'r>(
        &mut self,
        event: &EventMetadata,
        envelope: &'r Envelope,
        value: &'r [u8],
    ) -> Result<(Fields<'r>, [String; 2])> {
        let side = if event.op == Op::Delete { "before" } else { "after" };
        let mut fields = envelope.decode(value)?;
        let table = event::source_table(&fields);
        fields.retain(|(name, _)| name == side);
        if let Some((_, Value::Struct(row))) = fields.last_mut() {
            row.retain(|(name, _)| !source_schema::is_dropped(self.rule, name));
            if event.op != Op::Delete {
                let loaded = self.log_writer.logged.snapshot;
                self.nested_arrays.check(row, event, loaded, self.log_writer.log_mut())?;
            }
        }
        match envelope.typed(fields)?.pop() {
            Some((_, Value::Struct(row))) => Ok((row, table)),
            _ if event.op == Op::Delete && event.has_key => Ok((Vec::new(), table)),
            _ => bail!(Invalid, "the event has no `{side}`"),
        }
    }

    fn declared(&self, name: &str) -> Option<&'a Declared> {
        self.rule.declared.iter().find(|declared| declared.path == name)
    }

    /// Updates the source schema from an event. If the event's schema is older than the current one, changes nothing
    /// and returns true.
    fn update_schema(
        &mut self,
        event: &EventMetadata,
        envelope: &Arc<Envelope>,
        row: &Fields,
        table: [String; 2],
        key: &[String],
    ) -> Result<bool, ConversionError> {
        let logged = &self.log_writer.logged;
        let source_schema = &logged.source_schema;
        let names = || row.iter().map(|(name, _)| &**name);
        let has_columns = row.is_empty() || names().eq(&source_schema.columns);
        let has_key = key.len() == source_schema.key.len() && key.iter().all(|name| source_schema.key.contains(name));
        if table != source_schema.table && !logged.is_empty() {
            let message = format!(
                "the event is from {}, but earlier events are from {}, and both names map to one topic; exclude one table in the connector, and {TAKE_A_SNAPSHOT}",
                table.join("."),
                source_schema.table.join(".")
            );
            return Err(ConversionError::Event(Error::new(Kind::Invalid, message)));
        }
        if has_columns
            && has_key
            && table == source_schema.table
            && (row.is_empty() || self.checked_envelope.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)))
        {
            return Ok(false);
        }
        let is_known = |name: &str| {
            source_schema::column(&self.log_writer.schema, name).is_some() || source_schema.renamed.contains_key(name)
        };
        let has_old_schema = match event.op {
            _ if row.is_empty() => true,
            _ if logged.is_empty() => false,
            Op::Snapshot(_) => event.lsn < source_schema.lsn,
            // Debezium read the row some time before sending it, so its schema may be outdated. It counts as current
            // only if it has the current columns, followed by nothing but new ones.
            Op::Incremental => {
                !names().take(source_schema.columns.len()).eq(&source_schema.columns)
                    || names().skip(source_schema.columns.len()).any(is_known)
            }
            _ => {
                event.lsn < source_schema.lsn
                    || logged.snapshot.is_some_and(|snapshot| event.time_us < snapshot.time_us && !has_columns)
            }
        };
        if has_old_schema {
            return Ok(true);
        }
        let typed = envelope.sample.as_ref().map(|sample| field(sample, "after"));
        let sample = |name: &str| match (self.declared(name), typed) {
            (Some(declared), _) => declared.sample.clone(),
            (None, Some(Value::Struct(columns))) => field(columns, name).clone(),
            _ => Value::Null,
        };
        let mut key = key.to_vec();
        key.sort();
        let event_schema = EventSchema {
            columns: names().map(|name| (name.into(), sample(name))).collect(),
            key,
            lsn: event.lsn.max(source_schema.lsn),
        };
        let mut new = SourceSchema { table, ..source_schema.clone() };
        let mut draft = self.log_writer.draft();
        new.follow(&mut draft, event_schema, self.rule, logged.is_empty()).map_err(classify_error)?;
        let is_same = (&new.table, &new.columns, &new.key)
            == (&source_schema.table, &source_schema.columns, &source_schema.key)
            && draft.schema.as_struct() == self.log_writer.schema.as_struct();
        if !is_same {
            self.log_writer.write()?;
            self.log_writer.set_schema(draft.schema)?;
            self.log_writer.logged.source_schema = new;
        }
        self.checked_envelope = Some(envelope.clone());
        Ok(false)
    }

    /// Converts a row with an older schema to the current columns, and returns the columns that it lacks.
    fn adapt_to_current_schema(&self, row: &mut Fields) -> Vec<String> {
        let source_schema = &self.log_writer.logged.source_schema;
        row.retain_mut(|(name, _)| {
            if let Some(new) = source_schema.renamed.get(&**name) {
                *name = new.clone().into();
            }
            source_schema.columns.iter().any(|column| column == name)
        });
        source_schema.columns.iter().filter(|column| row.iter().all(|(name, _)| name != *column)).cloned().collect()
    }

    /// Adds a row to the change log. If the row does not fit the schema, retries without the `missing_columns`. If
    /// `is_untyped` is true, the schema is extended with types inferred from the row before that retry.
    fn push(&mut self, mut row: Value, missing_columns: &[String], is_untyped: bool) -> Result<(), ConversionError> {
        match self.log_writer.push(&row) {
            Err(error) if !OverBudget::caused(&error) => {}
            pushed => return Ok(pushed?),
        }
        if let Value::Struct(fields) = &mut row {
            fields.retain(|(name, _)| !missing_columns.iter().any(|hole| hole == name));
        }
        if is_untyped {
            let mut draft = self.log_writer.draft();
            if draft.absorb_row(&row).is_ok() {
                self.log_writer.set_schema(draft.schema)?;
            }
        }
        let remedy = |error: Error| {
            Error::new(
                Kind::Invalid,
                format!("column {error}; put it in `drop`, or declare its type in `schema` and {TAKE_A_SNAPSHOT}"),
            )
        };
        self.log_writer.push(&row).map_err(|error| {
            if OverBudget::caused(&error) {
                ConversionError::Other(error)
            } else {
                ConversionError::Event(remedy(error))
            }
        })
    }
}
