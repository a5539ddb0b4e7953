//! Turns one table's events, in their order, into rows of its change log.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::{Topic, records::Record};

use super::{
    ambiguity,
    nested_arrays::NestedArrayCheck,
    toast,
    toast::{RecordPlace, Row},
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
    decode::{Envelope, Envelopes, Part, as_declared},
    rows::{Declared, Fields, Value},
    settings::TableRule,
};

pub struct EventConverter<'a> {
    pub log_writer: ChangeLogWriter<'a>,
    rule: &'a TableRule,
    stream: Stream,
    nested_arrays: NestedArrayCheck<'a>,
    /// Of the last event that the shape was checked against.
    checked: Option<Arc<Envelope>>,
    /// The LSN of the last row, if that was a delete.
    deleted_at: Option<Lsn>,
    /// Of the last event that was found to have no nullable column with a default.
    lacks_defaults: Option<Arc<Envelope>>,
}

/// What is known of the events that a scribe is given.
pub struct Stream {
    /// False where a partition's may come after another's later ones.
    pub is_in_order: bool,
    /// Where the table is dropped, in this cut or a later one.
    pub dropped_at: Option<StreamPosition>,
    /// Whether the operator has accepted that some are lost.
    pub may_lack_events: bool,
    /// The nullable columns that have a default, if the source is checked.
    pub nullable_defaults: Option<Vec<String>>,
}

/// Why an event was not logged.
pub enum Refusal {
    /// The mirror has to stop before it.
    Event(Error),
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

fn blame(error: Error) -> Refusal {
    if error.kind == Kind::Invalid { Refusal::Event(error) } else { Refusal::Other(error) }
}

impl<'a> EventConverter<'a> {
    pub fn new(
        log_writer: ChangeLogWriter<'a>,
        rule: &'a TableRule,
        stream: Stream,
        nested_arrays: NestedArrayCheck<'a>,
    ) -> Self {
        Self { log_writer, rule, stream, nested_arrays, checked: None, deleted_at: None, lacks_defaults: None }
    }

    /// Begins one of Debezium's snapshots. One that is whole takes the place of all that came before.
    pub fn load(&mut self, snapshot: SourceSnapshot, is_whole: bool) -> Result<()> {
        if is_whole {
            if !self.log_writer.logged.is_empty() {
                self.clear(snapshot.lsn, snapshot.txid, snapshot.time_us)?;
            }
            let logged = &mut self.log_writer.logged;
            (logged.cleared_at, logged.source_schema.lsn) = Default::default();
            // LSNs may have gone back.
            logged.high = logged.high.min(StreamPosition { last_commit: snapshot.lsn, lsn: snapshot.lsn });
        }
        (self.log_writer.logged.snapshot, self.checked) = (Some(snapshot), None);
        Ok(())
    }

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
        log_writer.count_truncation()
    }

    /// Whether a snapshot or a truncation that came by another partition has made it moot.
    fn is_moot(&self, event: &EventMetadata) -> bool {
        let logged = &self.log_writer.logged;
        logged.snapshot.is_some_and(|snapshot| snapshot.supersedes(event)) || event.position() < logged.cleared_at
    }

    fn note(&mut self, event: &EventMetadata) {
        let logged = &mut self.log_writer.logged;
        if !event.op.is_read() {
            logged.sent_ms = logged.sent_ms.max(event.sent_ms);
            if (event.position(), event.order) > (logged.high, logged.order) {
                (logged.high, logged.txid, logged.order) = (event.position(), event.txid, event.order);
            }
        }
    }

    pub fn truncate(&mut self, event: &EventMetadata) -> Result<(), Refusal> {
        if self.is_moot(event) || event.position() == self.log_writer.logged.cleared_at {
            return Ok(());
        }
        if event.position() < self.log_writer.logged.high {
            let why = format!("it empties the table, and came after later changes did; {TAKE_A_SNAPSHOT}");
            return Err(Refusal::Event(Error::new(Kind::Invalid, why)));
        }
        self.clear(event.lsn, event.txid, event.time_us)?;
        self.log_writer.logged.cleared_at = event.position();
        self.note(event);
        Ok(())
    }

    pub fn take(
        &mut self,
        event: &EventMetadata,
        partition: usize,
        topic: &Topic,
        record: &Record,
        envelopes: &mut Envelopes,
    ) -> Result<(), Refusal> {
        if event.op == Op::Truncate {
            return self.truncate(event);
        }
        let (Some(value), false) = (record.value.as_deref(), self.is_moot(event)) else { return Ok(()) };
        let envelope = envelopes.of(topic, record, Part::Value).map_err(blame)?;
        let keyed = record
            .key
            .as_deref()
            .map(|key| Ok((envelopes.of(topic, record, Part::Key)?, key)))
            .transpose()
            .map_err(blame)?;
        let key = keyed.as_ref().map(|(envelope, key)| envelope.typed(envelope.decode(key)?)).transpose();
        let key = key.context("its key").map_err(blame)?.unwrap_or_default();
        let (mut row, table) = self.row(event, &envelope, value).map_err(blame)?;
        if !event.has_key && !self.admit_keyless(event).map_err(blame)? {
            return Ok(());
        }
        if event.replaces_nulls && event.op != Op::Delete {
            self.check_defaults(&envelope, value).map_err(blame)?;
        }
        let logged = &self.log_writer.logged;
        // Debezium asks the database for the key, so it finds none for a table that has been dropped or renamed since.
        let names = match event.has_key || logged.is_empty() {
            true => key.iter().map(|(name, _)| name.to_string()).collect(),
            false => logged.source_schema.key.clone(),
        };
        let is_stale = self.follow_shape(event, &envelope, &row, table, &names)?;
        let is_delete = event.op == Op::Delete;
        let is_moved = event.op == Op::Create && self.deleted_at == Some(event.lsn);
        if is_delete && row.is_empty() {
            row = key;
        } else if is_delete {
            // The rest may be defaults that stand for what PostgreSQL did not log. The record's key may have no schema.
            row.retain(|(name, _)| names.iter().any(|own| own == name));
        }
        if envelope.sample.is_none() {
            for (name, value) in &mut row {
                if let Some(declared) = self.declared(name) {
                    ambiguity::check_unit(declared, value).map_err(blame)?;
                    let digits = declared.unit.map_or(0, |unit| unit as i32);
                    *value = as_declared(&declared.sample, digits, std::mem::take(value));
                }
            }
        }
        if !is_moved {
            self.log_writer.write_if_due()?;
        }
        let lacking = if is_stale { self.adapt(&mut row) } else { Vec::new() };
        let unchanged =
            row.iter().filter(|(_, value)| (is_moved || event.op == Op::Update) && toast::is_placeholder(value));
        let unchanged: Vec<String> = unchanged.map(|(name, _)| name.to_string()).collect();
        let is_exact = !self.may_be_in_snapshot(event, is_moved);
        let needs_earlier = is_exact && !unchanged.is_empty();
        let has_new_key = is_exact && event.op == Op::Create && !self.stream.may_lack_events;
        let holes: Vec<String> = unchanged.into_iter().chain(lacking).filter(|_| !is_delete).collect();
        let lsn = Some(event.lsn).filter(|_| event.op != Op::Incremental);
        let sequence = self.log_writer.logged.sequence + 1;
        let mut fields = log_columns(sequence, event.op.letter(), lsn, event.txid, event.time_us, row.len());
        fields.extend(row);
        self.push(Value::Struct(fields), &holes, envelope.sample.is_none())?;
        let columns = self.log_writer.schema.as_struct().fields();
        let holes = holes.iter().filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();
        let record = RecordPlace { partition, offset: record.offset };
        self.log_writer.count(Row { record, is_delete, is_moved, holes, needs_earlier, has_new_key });
        self.deleted_at = is_delete.then_some(event.lsn);
        self.note(event);
        Ok(())
    }

    /// Whether the last snapshot may show the table after this change. One of the whole database overlaps the stream
    /// only if it was taken on a slot that existed, and then by so little that a key change is not expected there.
    fn may_be_in_snapshot(&self, event: &EventMetadata, is_moved: bool) -> bool {
        let overlaps =
            |snapshot: SourceSnapshot| event.time_us <= snapshot.read_until_us() && (snapshot.is_ahead || !is_moved);
        self.log_writer.logged.snapshot.is_some_and(overlaps)
    }

    /// For an event whose converter writes a column's default in place of null.
    fn check_defaults(&mut self, envelope: &Arc<Envelope>, value: &[u8]) -> Result<()> {
        if self.lacks_defaults.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)) {
            return Ok(());
        }
        let columns = ambiguity::nullable_defaults(value).or_else(|| self.stream.nullable_defaults.clone());
        let column =
            match columns.map(|columns| columns.into_iter().find(|name| !source_schema::is_dropped(self.rule, name))) {
                Some(None) => {
                    self.lacks_defaults = Some(envelope.clone());
                    return Ok(());
                }
                Some(Some(name)) => format!("column {name}"),
                None => "any column that has one".into(),
            };
        bail!(
            Invalid,
            "its converter writes the default in place of null, in {column}; set \
             value.converter=org.apache.kafka.connect.json.JsonConverter and \
             value.converter.replace.null.with.default=false, and take a blocking snapshot of each table that has a \
             nullable column with a default"
        )
    }

    /// False for a repeat that came by another partition, or a change that cannot be made and will not last.
    fn admit_keyless(&self, event: &EventMetadata) -> Result<bool> {
        let logged = &self.log_writer.logged;
        let is_streamed = !event.op.is_read();
        if is_streamed
            && self.stream.is_in_order
            && event.order.is_some()
            && (event.position(), event.order) <= (logged.high, logged.order)
        {
            return Ok(false);
        }
        let is_in_snapshot =
            logged.snapshot.is_some_and(|snapshot| snapshot.is_ahead && event.time_us <= snapshot.read_until_us());
        let trouble = match event.op {
            _ if !logged.is_empty() && !logged.source_schema.key.is_empty() => return Ok(true),
            Op::Snapshot(_) => return Ok(true),
            Op::Incremental | Op::Update | Op::Delete => "its rows can only be added to",
            _ if !self.stream.is_in_order => "its topic must have one partition",
            _ if event.order.is_none() => "it needs provide.transaction.metadata = true",
            _ if is_in_snapshot => "a row that was added during its snapshot might be there twice",
            _ => return Ok(true),
        };
        if self.stream.dropped_at.is_some_and(|dropped_at| event.position() <= dropped_at) {
            return Ok(false);
        }
        bail!(
            Invalid,
            "the table has no key, so {trouble}; give it one, or message.key.columns, and {TAKE_A_SNAPSHOT}. If the \
             table has been dropped, the mirror goes on once Debezium has sent a coldlog.drop message for it"
        )
    }

    /// With the table that it is of.
    fn row<'r>(
        &mut self,
        event: &EventMetadata,
        envelope: &'r Envelope,
        value: &'r [u8],
    ) -> Result<(Fields<'r>, [String; 2])> {
        let side = if event.op == Op::Delete { "before" } else { "after" };
        let mut fields = envelope.decode(value)?;
        let table = event::table(&fields);
        fields.retain(|(name, _)| name == side);
        if let Some((_, Value::Struct(row))) = fields.last_mut() {
            row.retain(|(name, _)| !source_schema::is_dropped(self.rule, name));
            if event.op != Op::Delete {
                self.nested_arrays.check(row)?;
            }
        }
        match envelope.typed(fields)?.pop() {
            Some((_, Value::Struct(row))) => Ok((row, table)),
            _ if event.op == Op::Delete && event.has_key => Ok((Vec::new(), table)),
            _ => bail!(Invalid, "it has no `{side}`"),
        }
    }

    fn declared(&self, name: &str) -> Option<&'a Declared> {
        self.rule.declared.iter().find(|declared| declared.path == name)
    }

    /// Gives whether the event has the columns of an earlier time.
    fn follow_shape(
        &mut self,
        event: &EventMetadata,
        envelope: &Arc<Envelope>,
        row: &Fields,
        table: [String; 2],
        key: &[String],
    ) -> Result<bool, Refusal> {
        let logged = &self.log_writer.logged;
        let source_schema = &logged.source_schema;
        let names = || row.iter().map(|(name, _)| &**name);
        let has_columns = row.is_empty() || names().eq(&source_schema.columns);
        let has_key = key.len() == source_schema.key.len() && key.iter().all(|name| source_schema.key.contains(name));
        if table != source_schema.table && !logged.is_empty() {
            let why = format!(
                "it is of {}, and earlier ones of {}, whose names give one topic; have Debezium leave one out, and {TAKE_A_SNAPSHOT}",
                table.join("."),
                source_schema.table.join(".")
            );
            return Err(Refusal::Event(Error::new(Kind::Invalid, why)));
        }
        if has_columns
            && has_key
            && table == source_schema.table
            && (row.is_empty() || self.checked.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)))
        {
            return Ok(false);
        }
        let is_known = |name: &str| {
            source_schema::column(&self.log_writer.schema, name).is_some() || source_schema.renamed.contains_key(name)
        };
        let is_stale = match event.op {
            _ if row.is_empty() => true,
            _ if logged.is_empty() => false,
            Op::Snapshot(_) => event.lsn < source_schema.lsn,
            // It was read a while before it was sent, so it can only add columns.
            Op::Incremental => {
                !names().take(source_schema.columns.len()).eq(&source_schema.columns)
                    || names().skip(source_schema.columns.len()).any(is_known)
            }
            _ => {
                event.lsn < source_schema.lsn
                    || logged.snapshot.is_some_and(|snapshot| event.time_us < snapshot.time_us && !has_columns)
            }
        };
        if is_stale {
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
        let shown = EventSchema {
            columns: names().map(|name| (name.into(), sample(name))).collect(),
            key,
            lsn: event.lsn.max(source_schema.lsn),
        };
        let mut new = SourceSchema { table, ..source_schema.clone() };
        let mut draft = self.log_writer.draft();
        new.follow(&mut draft, shown, self.rule, logged.is_empty()).map_err(blame)?;
        let is_same = (&new.table, &new.columns, &new.key)
            == (&source_schema.table, &source_schema.columns, &source_schema.key)
            && draft.schema.as_struct() == self.log_writer.schema.as_struct();
        if !is_same {
            self.log_writer.write()?;
            self.log_writer.adopt(draft.schema)?;
            self.log_writer.logged.source_schema = new;
        }
        self.checked = Some(envelope.clone());
        Ok(false)
    }

    /// Gives a row of an earlier time the present columns, and names those that it lacks.
    fn adapt(&self, row: &mut Fields) -> Vec<String> {
        let source_schema = &self.log_writer.logged.source_schema;
        row.retain_mut(|(name, _)| {
            if let Some(new) = source_schema.renamed.get(&**name) {
                *name = new.clone().into();
            }
            source_schema.columns.iter().any(|own| own == name)
        });
        source_schema.columns.iter().filter(|own| row.iter().all(|(name, _)| name != *own)).cloned().collect()
    }

    fn push(&mut self, mut row: Value, holes: &[String], is_untyped: bool) -> Result<(), Refusal> {
        if self.log_writer.push(&row).is_ok() {
            return Ok(());
        }
        if let Value::Struct(fields) = &mut row {
            fields.retain(|(name, _)| !holes.iter().any(|hole| hole == name));
        }
        if is_untyped {
            let mut draft = self.log_writer.draft();
            if draft.absorb_row(&row).is_ok() {
                self.log_writer.adopt(draft.schema)?;
            }
        }
        let remedy = |error: Error| {
            Error::new(
                Kind::Invalid,
                format!("column {error}; put it in `drop`, or give its type in `schema` and {TAKE_A_SNAPSHOT}"),
            )
        };
        self.log_writer.push(&row).map_err(|error| Refusal::Event(remedy(error)))
    }
}
