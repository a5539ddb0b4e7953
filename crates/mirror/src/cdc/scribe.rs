//! Turns one table's events, in their order, into rows of its change log.

use std::sync::Arc;

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_format::kafka::{Topic, records::Record};

use super::{
    ambiguity,
    event::{self, Mark, Op, Place, field},
    journal::Journal,
    marks::{Loaded, Shape},
    member::stamps,
    nested_arrays::NestedArrayCheck,
    shape::{self, Shown, TAKE_A_SNAPSHOT},
    toast::{self, RecordPlace, Row},
};
use crate::{
    decode::{Envelope, Envelopes, Part, as_declared},
    rows::{Declared, Fields, Value},
    settings::TableRule,
};

pub struct Scribe<'a> {
    pub journal: Journal<'a>,
    rule: &'a TableRule,
    stream: Stream,
    nested_arrays: NestedArrayCheck<'a>,
    /// Of the last event that the shape was checked against.
    checked: Option<Arc<Envelope>>,
    /// The LSN of the last row, if that was a delete.
    deleted_at: Option<i64>,
    /// Of the last event that was found to have no nullable column with a default.
    lacks_defaults: Option<Arc<Envelope>>,
}

/// What is known of the events that a scribe is given.
pub struct Stream {
    /// False where a partition's may come after another's later ones.
    pub is_in_order: bool,
    /// Where the table is dropped, in this cut or a later one.
    pub dropped_at: Option<Place>,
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

impl<'a> Scribe<'a> {
    pub fn new(journal: Journal<'a>, rule: &'a TableRule, stream: Stream, nested_arrays: NestedArrayCheck<'a>) -> Self {
        Self { journal, rule, stream, nested_arrays, checked: None, deleted_at: None, lacks_defaults: None }
    }

    /// Begins one of Debezium's snapshots. One that is whole takes the place of all that came before.
    pub fn load(&mut self, snapshot: Loaded, is_whole: bool) -> Result<()> {
        if is_whole {
            if !self.journal.logged.is_empty() {
                self.clear(snapshot.lsn, snapshot.txid, snapshot.time_us)?;
            }
            let logged = &mut self.journal.logged;
            (logged.cleared_at, logged.shape.lsn) = Default::default();
            // LSNs may have gone back.
            logged.high = logged.high.min((snapshot.lsn, snapshot.lsn));
        }
        (self.journal.logged.snapshot, self.checked) = (Some(snapshot), None);
        Ok(())
    }

    fn clear(&mut self, lsn: i64, txid: Option<i64>, time_us: i64) -> Result<()> {
        let journal = &mut self.journal;
        journal.push(&Value::Struct(stamps(
            journal.logged.sequence + 1,
            Op::Truncate.letter(),
            Some(lsn),
            txid,
            time_us,
            0,
        )))?;
        self.deleted_at = None;
        journal.count_truncation()
    }

    /// Whether a snapshot or a truncation that came by another partition has made it moot.
    fn is_moot(&self, mark: &Mark) -> bool {
        let logged = &self.journal.logged;
        logged.snapshot.is_some_and(|snapshot| snapshot.supersedes(mark)) || mark.place() < logged.cleared_at
    }

    fn note(&mut self, mark: &Mark) {
        let logged = &mut self.journal.logged;
        if !mark.op.is_read() {
            logged.sent_ms = logged.sent_ms.max(mark.sent_ms);
            if (mark.place(), mark.order) > (logged.high, logged.order) {
                (logged.high, logged.txid, logged.order) = (mark.place(), mark.txid, mark.order);
            }
        }
    }

    pub fn truncate(&mut self, mark: &Mark) -> Result<(), Refusal> {
        if self.is_moot(mark) || mark.place() == self.journal.logged.cleared_at {
            return Ok(());
        }
        if mark.place() < self.journal.logged.high {
            let why = format!("it empties the table, and came after later changes did; {TAKE_A_SNAPSHOT}");
            return Err(Refusal::Event(Error::new(Kind::Invalid, why)));
        }
        self.clear(mark.lsn, mark.txid, mark.time_us)?;
        self.journal.logged.cleared_at = mark.place();
        self.note(mark);
        Ok(())
    }

    pub fn take(
        &mut self,
        mark: &Mark,
        lane: usize,
        topic: &Topic,
        record: &Record,
        envelopes: &mut Envelopes,
    ) -> Result<(), Refusal> {
        if mark.op == Op::Truncate {
            return self.truncate(mark);
        }
        let (Some(value), false) = (record.value.as_deref(), self.is_moot(mark)) else { return Ok(()) };
        let envelope = envelopes.of(topic, record, Part::Value).map_err(blame)?;
        let keyed = record
            .key
            .as_deref()
            .map(|key| Ok((envelopes.of(topic, record, Part::Key)?, key)))
            .transpose()
            .map_err(blame)?;
        let key = keyed.as_ref().map(|(envelope, key)| envelope.typed(envelope.decode(key)?)).transpose();
        let key = key.context("its key").map_err(blame)?.unwrap_or_default();
        let (mut row, table) = self.row(mark, &envelope, value).map_err(blame)?;
        if !mark.has_key && !self.admit_keyless(mark).map_err(blame)? {
            return Ok(());
        }
        if mark.replaces_nulls && mark.op != Op::Delete {
            self.check_defaults(&envelope, value).map_err(blame)?;
        }
        let logged = &self.journal.logged;
        // Debezium asks the database for the key, so it finds none for a table that has been dropped or renamed since.
        let names = match mark.has_key || logged.is_empty() {
            true => key.iter().map(|(name, _)| name.to_string()).collect(),
            false => logged.shape.key.clone(),
        };
        let is_stale = self.follow_shape(mark, &envelope, &row, table, &names)?;
        let is_delete = mark.op == Op::Delete;
        let is_moved = mark.op == Op::Create && self.deleted_at == Some(mark.lsn);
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
            self.journal.write_if_due()?;
        }
        let lacking = if is_stale { self.adapt(&mut row) } else { Vec::new() };
        let unchanged =
            row.iter().filter(|(_, value)| (is_moved || mark.op == Op::Update) && toast::is_placeholder(value));
        let unchanged: Vec<String> = unchanged.map(|(name, _)| name.to_string()).collect();
        let is_exact = !self.may_be_in_snapshot(mark, is_moved);
        let needs_earlier = is_exact && !unchanged.is_empty();
        let has_new_key = is_exact && mark.op == Op::Create && !self.stream.may_lack_events;
        let holes: Vec<String> = unchanged.into_iter().chain(lacking).filter(|_| !is_delete).collect();
        let lsn = Some(mark.lsn).filter(|_| mark.op != Op::Incremental);
        let sequence = self.journal.logged.sequence + 1;
        let mut fields = stamps(sequence, mark.op.letter(), lsn, mark.txid, mark.time_us, row.len());
        fields.extend(row);
        self.push(Value::Struct(fields), &holes, envelope.sample.is_none())?;
        let columns = self.journal.schema.as_struct().fields();
        let holes = holes.iter().filter_map(|name| columns.iter().position(|column| column.name == *name)).collect();
        let record = RecordPlace { lane, offset: record.offset };
        self.journal.count(Row { record, is_delete, is_moved, holes, needs_earlier, has_new_key });
        self.deleted_at = is_delete.then_some(mark.lsn);
        self.note(mark);
        Ok(())
    }

    /// Whether the last snapshot may show the table after this change. One of the whole database overlaps the stream
    /// only if it was taken on a slot that existed, and then by so little that a key change is not expected there.
    fn may_be_in_snapshot(&self, mark: &Mark, is_moved: bool) -> bool {
        let overlaps = |snapshot: Loaded| mark.time_us <= snapshot.read_until_us() && (snapshot.is_ahead || !is_moved);
        self.journal.logged.snapshot.is_some_and(overlaps)
    }

    /// For an event whose converter writes a column's default in place of null.
    fn check_defaults(&mut self, envelope: &Arc<Envelope>, value: &[u8]) -> Result<()> {
        if self.lacks_defaults.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)) {
            return Ok(());
        }
        let columns = ambiguity::nullable_defaults(value).or_else(|| self.stream.nullable_defaults.clone());
        let column = match columns.map(|columns| columns.into_iter().find(|name| !shape::is_dropped(self.rule, name))) {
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
    fn admit_keyless(&self, mark: &Mark) -> Result<bool> {
        let logged = &self.journal.logged;
        let is_streamed = !mark.op.is_read();
        if is_streamed
            && self.stream.is_in_order
            && mark.order.is_some()
            && (mark.place(), mark.order) <= (logged.high, logged.order)
        {
            return Ok(false);
        }
        let is_in_snapshot =
            logged.snapshot.is_some_and(|snapshot| snapshot.is_ahead && mark.time_us <= snapshot.read_until_us());
        let trouble = match mark.op {
            _ if !logged.is_empty() && !logged.shape.key.is_empty() => return Ok(true),
            Op::Snapshot(_) => return Ok(true),
            Op::Incremental | Op::Update | Op::Delete => "its rows can only be added to",
            _ if !self.stream.is_in_order => "its topic must have one partition",
            _ if mark.order.is_none() => "it needs provide.transaction.metadata = true",
            _ if is_in_snapshot => "a row that was added during its snapshot might be there twice",
            _ => return Ok(true),
        };
        if self.stream.dropped_at.is_some_and(|dropped_at| mark.place() <= dropped_at) {
            return Ok(false);
        }
        bail!(
            Invalid,
            "the table has no key, so {trouble}; give it one, or message.key.columns, and {TAKE_A_SNAPSHOT}. If the \
             table has been dropped, the mirror goes on once Debezium has sent a coldlog.drop message for it"
        )
    }

    /// With the table that it is of.
    fn row<'r>(&mut self, mark: &Mark, envelope: &'r Envelope, value: &'r [u8]) -> Result<(Fields<'r>, [String; 2])> {
        let side = if mark.op == Op::Delete { "before" } else { "after" };
        let mut fields = envelope.decode(value)?;
        let table = event::table(&fields);
        fields.retain(|(name, _)| name == side);
        if let Some((_, Value::Struct(row))) = fields.last_mut() {
            row.retain(|(name, _)| !shape::is_dropped(self.rule, name));
            if mark.op != Op::Delete {
                self.nested_arrays.check(row)?;
            }
        }
        match envelope.typed(fields)?.pop() {
            Some((_, Value::Struct(row))) => Ok((row, table)),
            _ if mark.op == Op::Delete && mark.has_key => Ok((Vec::new(), table)),
            _ => bail!(Invalid, "it has no `{side}`"),
        }
    }

    fn declared(&self, name: &str) -> Option<&'a Declared> {
        self.rule.declared.iter().find(|declared| declared.path == name)
    }

    /// Gives whether the event has the columns of an earlier time.
    fn follow_shape(
        &mut self,
        mark: &Mark,
        envelope: &Arc<Envelope>,
        row: &Fields,
        table: [String; 2],
        key: &[String],
    ) -> Result<bool, Refusal> {
        let logged = &self.journal.logged;
        let shape = &logged.shape;
        let names = || row.iter().map(|(name, _)| &**name);
        let has_columns = row.is_empty() || names().eq(&shape.columns);
        let has_key = key.len() == shape.key.len() && key.iter().all(|name| shape.key.contains(name));
        if table != shape.table && !logged.is_empty() {
            let why = format!(
                "it is of {}, and earlier ones of {}, whose names give one topic; have Debezium leave one out, and {TAKE_A_SNAPSHOT}",
                table.join("."),
                shape.table.join(".")
            );
            return Err(Refusal::Event(Error::new(Kind::Invalid, why)));
        }
        if has_columns
            && has_key
            && table == shape.table
            && (row.is_empty() || self.checked.as_ref().is_some_and(|known| Arc::ptr_eq(known, envelope)))
        {
            return Ok(false);
        }
        let is_known =
            |name: &str| shape::column(&self.journal.schema, name).is_some() || shape.renamed.contains_key(name);
        let is_stale = match mark.op {
            _ if row.is_empty() => true,
            _ if logged.is_empty() => false,
            Op::Snapshot(_) => mark.lsn < shape.lsn,
            // It was read a while before it was sent, so it can only add columns.
            Op::Incremental => {
                !names().take(shape.columns.len()).eq(&shape.columns) || names().skip(shape.columns.len()).any(is_known)
            }
            _ => {
                mark.lsn < shape.lsn
                    || logged.snapshot.is_some_and(|snapshot| mark.time_us < snapshot.time_us && !has_columns)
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
        let shown = Shown {
            columns: names().map(|name| (name.into(), sample(name))).collect(),
            key,
            lsn: mark.lsn.max(shape.lsn),
        };
        let mut new = Shape { table, ..shape.clone() };
        let mut draft = self.journal.draft();
        new.follow(&mut draft, shown, self.rule, logged.is_empty()).map_err(blame)?;
        let is_same = (&new.table, &new.columns, &new.key) == (&shape.table, &shape.columns, &shape.key)
            && draft.schema.as_struct() == self.journal.schema.as_struct();
        if !is_same {
            self.journal.write()?;
            self.journal.adopt(draft.schema)?;
            self.journal.logged.shape = new;
        }
        self.checked = Some(envelope.clone());
        Ok(false)
    }

    /// Gives a row of an earlier time the present columns, and names those that it lacks.
    fn adapt(&self, row: &mut Fields) -> Vec<String> {
        let shape = &self.journal.logged.shape;
        row.retain_mut(|(name, _)| {
            if let Some(new) = shape.renamed.get(&**name) {
                *name = new.clone().into();
            }
            shape.columns.iter().any(|own| own == name)
        });
        shape.columns.iter().filter(|own| row.iter().all(|(name, _)| name != *own)).cloned().collect()
    }

    fn push(&mut self, mut row: Value, holes: &[String], is_untyped: bool) -> Result<(), Refusal> {
        if self.journal.push(&row).is_ok() {
            return Ok(());
        }
        if let Value::Struct(fields) = &mut row {
            fields.retain(|(name, _)| !holes.iter().any(|hole| hole == name));
        }
        if is_untyped {
            let mut draft = self.journal.draft();
            if draft.absorb_row(&row).is_ok() {
                self.journal.adopt(draft.schema)?;
            }
        }
        let remedy = |error: Error| {
            Error::new(
                Kind::Invalid,
                format!("column {error}; put it in `drop`, or give its type in `schema` and {TAKE_A_SNAPSHOT}"),
            )
        };
        self.journal.push(&row).map_err(|error| Refusal::Event(remedy(error)))
    }
}
