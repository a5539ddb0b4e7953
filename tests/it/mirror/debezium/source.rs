//! A model of PostgreSQL and Debezium. It produces event orders that the real ones in tests/kafka cannot be forced to
//! produce.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog::v1::Partition;
use serde_json::{Value, json};

use crate::{
    mirror::fixture::MirrorFixture,
    support::kafka::{
        batch::{Format, Record},
        log::Log,
    },
};

const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// The sorted rows of each table, with each row's cells joined by `|`.
pub type Dump = BTreeMap<String, Vec<String>>;

#[derive(Clone)]
pub struct SourceTable {
    /// The name and type of each column. The key columns come first.
    pub columns: Vec<(String, String)>,
    /// The number of key columns.
    pub key: usize,
    pub rows: Vec<Vec<Value>>,
}

#[derive(Clone, Default)]
pub struct SourceRecord {
    topic: String,
    partition: i32,
    key: Option<String>,
    value: Option<String>,
    /// True if the record is the delete or the insert that makes up half of a key change.
    is_key_change: bool,
}

#[derive(Default)]
pub struct Source {
    pub tables: BTreeMap<String, SourceTable>,
    pub partitions: i32,
    pub lacks_schemas: bool,
    pub lacks_key_schemas: bool,
    /// Omits record keys, as Debezium does for a table that is dropped before it reads the table's changes.
    pub lacks_keys: bool,
    pub transaction_partitions: i64,
    pub lacks_transactions: bool,
    pub lsn: i64,
    /// The contents of the tables by LSN, after each commit and at each snapshot.
    pub history: BTreeMap<i64, Dump>,
    last_commit: Option<i64>,
    txid: i64,
    clock_ms: i64,
    /// The timestamp of every record that is sent, if they all get the same one.
    fixed_timestamp: Option<i64>,
    /// The records sent since the last snapshot.
    stream: Vec<SourceRecord>,
    /// Each partition's log, and its records that are not archived yet.
    logs: BTreeMap<(String, i32), (Log, Vec<Record>)>,
}

fn cell(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn object(columns: &[(String, String)], row: &[Value]) -> String {
    let pairs = columns.iter().zip(row).map(|((name, _), value)| format!("{}:{value}", json!(name)));
    format!("{{{}}}", pairs.collect::<Vec<_>>().join(","))
}

/// Returns the Kafka Connect schema of a type, which is written as `TYPE`, `TYPE/NAME[/SCALE/PRECISION]` or `[TYPE]`.
fn schema(kind: &str) -> Value {
    match kind.split('/').collect::<Vec<_>>()[..] {
        _ if kind.starts_with('[') => json!({ "type": "array", "items": schema(&kind[1..kind.len() - 1]) }),
        [kind, name, scale, precision] => {
            json!({ "type": kind, "name": name, "parameters": { "scale": scale, "connect.decimal.precision": precision } })
        }
        [kind, name] => json!({ "type": kind, "name": name }),
        _ => json!({ "type": kind }),
    }
}

fn struct_of(columns: &[(String, String)], field: &str) -> Value {
    let column = |(name, kind): &(String, String)| {
        let mut schema = schema(kind);
        schema["field"] = json!(name);
        schema
    };
    json!({ "type": "struct", "field": field, "fields": columns.iter().map(column).collect::<Vec<_>>() })
}

impl Source {
    /// Creates a database. Each table is written as `name key:type,key:type column:type …`, with `-` for no key.
    pub fn new(partitions: i32, tables: &[&str]) -> Self {
        let mut source = Self { partitions, lsn: 1_000_000, clock_ms: 1_700_000_000_000, ..Self::default() };
        tables.iter().for_each(|table| source.define(table));
        source
    }

    /// Creates or alters a table. A column keeps its values if its name stays the same, or if `old>new:type` renames
    /// it.
    pub fn define(&mut self, table: &str) {
        let [name, key, rest @ ..] = &table.split(' ').collect::<Vec<_>>()[..] else { panic!("{table}") };
        let key: Vec<&str> = key.split(',').filter(|column| *column != "-").collect();
        let columns: Vec<(&str, &str)> = key.iter().chain(rest).map(|column| column.split_once(':').unwrap()).collect();
        let rows = self.tables.get(*name).map_or(Vec::new(), |old| {
            let old_position =
                |name: &str| old.columns.iter().position(|(other, _)| Some(&**other) == name.split('>').next());
            let row = |row: &Vec<Value>| {
                columns.iter().map(|(name, _)| old_position(name).map_or(Value::Null, |at| row[at].clone())).collect()
            };
            old.rows.iter().map(row).collect()
        });
        let columns =
            columns.iter().map(|(name, kind)| (name.rsplit('>').next().unwrap().into(), kind.to_string())).collect();
        self.tables.insert(name.to_string(), SourceTable { columns, key: key.len(), rows });
        self.lsn += 1000;
    }

    pub fn dump(&self) -> Dump {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let rows = |table: &SourceTable| {
            let mut rows: Vec<String> =
                table.rows.iter().map(|row| row.iter().map(text).collect::<Vec<_>>().join("|")).collect();
            rows.sort();
            rows
        };
        self.tables.iter().map(|(name, table)| (name.clone(), rows(table))).collect()
    }

    fn source(&self, lsn: i64, snapshot: &str, time_ms: i64) -> Value {
        let sequence = json!([self.last_commit.map(|lsn| lsn.to_string()), lsn.to_string()]).to_string();
        let unless_incremental = |number: i64| Some(number).filter(|_| snapshot != "incremental");
        json!({
            "connector": "postgresql", "ts_ms": time_ms, "snapshot": snapshot, "sequence": sequence,
            "lsn": unless_incremental(lsn), "txId": unless_incremental(self.txid),
        })
    }

    fn event(
        &self,
        name: &str,
        op: &str,
        row: Option<&[Value]>,
        mut source: Value,
        order: Option<usize>,
    ) -> SourceRecord {
        let table = &self.tables[name];
        let order_number = order.unwrap_or(0) as i32;
        source["table"] = json!(name);
        let wrap = |schema: Value, payload: String| {
            if self.lacks_schemas { payload } else { format!(r#"{{"schema":{schema},"payload":{payload}}}"#) }
        };
        let key_columns = &table.columns[..table.key];
        let key = row.filter(|_| table.key > 0 && !self.lacks_keys);
        let key = key.map(|row| object(key_columns, row));
        let key = key.map(|key| if self.lacks_key_schemas { key } else { wrap(struct_of(key_columns, ""), key) });
        let mut sides = ["null".into(), row.map_or("null".into(), |row| object(&table.columns, row))];
        sides.rotate_left(usize::from(op == "d"));
        let [before, after] = sides;
        let order = json!(order.filter(|_| !self.lacks_transactions).map(|order| json!({ "total_order": order })));
        let payload =
            format!(r#"{{"before":{before},"after":{after},"source":{source},"op":"{op}","transaction":{order}}}"#);
        let fields = ["before", "after"].map(|side| struct_of(&table.columns, side));
        let key_hash = match row.filter(|_| key.is_some()) {
            Some(row) => row[0].to_string().bytes().map(i32::from).sum(),
            None => order_number,
        };
        let value = Some(wrap(json!({ "type": "struct", "fields": fields }), payload));
        let topic = format!("bank.public.{}", name.replace('$', "_"));
        SourceRecord { topic, partition: key_hash % self.partitions, key, value, is_key_change: false }
    }

    pub fn send(&mut self, sent: SourceRecord) {
        let known =
            self.logs.iter().find(|((topic, _), _)| *topic == sent.topic).map(|(_, (log, _))| log.partition.clone());
        let first = known.unwrap_or_else(|| Log::new(&sent.topic).partition);
        let new = || (Log::of(Partition { partition: sent.partition, ..first }), Vec::new());
        let (log, pending) = self.logs.entry((sent.topic.clone(), sent.partition)).or_insert_with(new);
        self.clock_ms += 1;
        let offset = log.end + pending.len() as i64;
        let key = sent.key.clone().map(Into::into);
        let value = sent.value.clone().map(Into::into);
        let headers = Vec::from_iter(sent.is_key_change.then_some(("__debezium.oldkey", None)));
        let timestamp = self.fixed_timestamp.unwrap_or(self.clock_ms);
        pending.push(Record { offset, timestamp, key, value, headers });
        self.stream.push(sent);
    }

    /// Gives one timestamp to all the records that `send` produces. Kafka Connect does so when it sends the events that
    /// Debezium has queued since the last poll.
    pub fn in_one_millisecond(&mut self, send: impl FnOnce(&mut Self)) -> &mut Self {
        self.with_timestamp_offset(1, send)
    }

    /// Gives the records that `send` produces a timestamp that is `offset_ms` from the current time.
    pub fn with_timestamp_offset(&mut self, offset_ms: i64, send: impl FnOnce(&mut Self)) -> &mut Self {
        self.fixed_timestamp = Some(self.clock_ms + offset_ms);
        send(self);
        self.fixed_timestamp = None;
        self
    }

    pub fn send_raw(&mut self, topic: &str, value: &str) {
        self.send(SourceRecord { topic: topic.into(), value: Some(value.into()), ..SourceRecord::default() });
    }

    /// Commits a transaction. The statements are joined by `;`, and each is `put TABLE CELL…`, `move TABLE OLD_KEY
    /// CELL…`, `delete TABLE KEY…`, `truncate TABLE` or `drop TABLE`. The cell `~` is an unchanged TOAST value.
    pub fn commit(&mut self, statements: &str) -> &mut Self {
        self.commit_started_earlier(statements, 0)
    }

    /// Commits a transaction that began `back` bytes before the current end of the WAL.
    pub fn commit_started_earlier(&mut self, statements: &str, back: i64) -> &mut Self {
        self.txid += 1;
        self.clock_ms += 300;
        let mut lsn = self.lsn - back;
        let time_ms = self.clock_ms;
        let mut collections = Vec::new();
        let mut events = Vec::new();
        for statement in statements.split(';') {
            let [verb, name, cells @ ..] = &statement.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!("{statement}")
            };
            let source = self.source(lsn, "false", time_ms);
            let changes = self.execute(verb, name, cells);
            let is_key_change = changes.len() == 2;
            for (op, row) in changes {
                collections.push(if op == "m" {
                    "LogicalDecodingMessageMonitor$Id@1".into()
                } else {
                    format!("public.{name}")
                });
                let mut event = self.event(name, op, row.as_deref(), source.clone(), Some(collections.len()));
                event.is_key_change = is_key_change;
                if op == "m" {
                    let message = json!({ "prefix": "coldlog.drop", "content": BASE64_STANDARD.encode(format!("public.{name}")) });
                    let value = json!({ "op": op, "source": source, "message": message, "transaction": { "total_order": collections.len() } });
                    event = SourceRecord {
                        topic: "bank.message".into(),
                        value: Some(value.to_string()),
                        ..SourceRecord::default()
                    };
                }
                events.extend(
                    [event.clone()].into_iter().chain((op == "d").then_some(SourceRecord { value: None, ..event })),
                );
            }
            lsn += 8;
        }
        self.lsn = self.lsn.max(lsn) + 100;
        let count = |name: &String| json!({ "data_collection": name, "event_count": collections.iter().filter(|other| *other == name).count() });
        let counts: Vec<Value> = std::collections::BTreeSet::from_iter(&collections).into_iter().map(count).collect();
        let [begin, end] = [("BEGIN", lsn), ("END", self.lsn)].map(|(status, lsn)| {
            let value = json!({ "status": status, "id": format!("{}:{lsn}", self.txid), "ts_ms": time_ms, "data_collections": counts });
            let sent = SourceRecord { topic: "bank.transaction".into(), partition: (self.txid % self.transaction_partitions.max(1)) as i32, value: Some(value.to_string()), ..SourceRecord::default() };
            Some(sent).filter(|_| !self.lacks_transactions)
        });
        begin.into_iter().chain(events).chain(end).for_each(|sent| self.send(sent));
        self.last_commit = Some(self.lsn);
        self.history.insert(self.lsn, self.dump());
        self
    }

    fn execute(&mut self, verb: &str, name: &str, cells: &[&str]) -> Vec<(&'static str, Option<Vec<Value>>)> {
        let table = self.tables.get_mut(name).unwrap();
        if let "truncate" | "drop" = verb {
            table.rows.clear();
            return vec![(if verb == "drop" { "m" } else { "t" }, None)];
        }
        let cells: Vec<Value> = cells.iter().map(|text| cell(text)).collect();
        let key = &cells[..table.key];
        let new = &cells[if verb == "move" { table.key } else { 0 }..];
        let old =
            table.rows.iter().position(|row| table.key > 0 && row.starts_with(key)).map(|at| table.rows.remove(at));
        let mut sent = Vec::new();
        let mut key_only_row = key.to_vec();
        key_only_row.resize(table.columns.len(), Value::Null);
        sent.extend((verb != "put" && old.is_some()).then_some(("d", Some(key_only_row))));
        if verb != "delete" {
            let is_unchanged = |value: &Value| value == "~" && old.is_some();
            let shown =
                new.iter().map(|value| if is_unchanged(value) { PLACEHOLDER.into() } else { value.clone() }).collect();
            sent.push((if old.is_some() && verb == "put" { "u" } else { "c" }, Some(shown)));
            let kept = |(at, value): (usize, &Value)| {
                if is_unchanged(value) { old.as_ref().unwrap()[at].clone() } else { value.clone() }
            };
            table.rows.push(new.iter().enumerate().map(kept).collect());
        }
        sent
    }

    pub fn forget_last_commit(&mut self) -> &mut Self {
        self.last_commit = None;
        self
    }

    /// Applies changes that Debezium never sends.
    pub fn apply_without_events(&mut self, statements: &str) -> &mut Self {
        for statement in statements.split(';') {
            let words: Vec<&str> = statement.split_whitespace().collect();
            self.execute(words[0], words[1], &words[2..]);
        }
        self.lsn += 1000;
        self
    }

    /// Takes a snapshot with a new replication slot, and interrupts it after `max_rows` rows.
    pub fn snapshot_until(&mut self, max_rows: usize) -> &mut Self {
        self.last_commit = None;
        self.txid += 1;
        self.lsn += 100;
        self.history.insert(self.lsn, self.dump());
        self.send_snapshot(&self.tables.keys().cloned().collect::<Vec<_>>(), self.lsn, 0, max_rows)
    }

    pub fn snapshot(&mut self) -> &mut Self {
        self.snapshot_until(usize::MAX)
    }

    /// Takes a blocking snapshot, which sees the transactions in `ahead` before the stream has sent them.
    pub fn snapshot_ahead(&mut self, name: &str, ahead: &[&str]) -> &mut Self {
        let before = self.tables.clone();
        let lsn = self.lsn;
        ahead.iter().for_each(|statements| _ = self.apply_without_events(statements));
        self.send_snapshot(&[name.into()], lsn, 400 * ahead.len() as i64, usize::MAX);
        self.tables = before;
        self.lsn = lsn;
        self
    }

    /// Takes back the last record, as if Debezium had paused before it.
    pub fn unsend(&mut self) -> SourceRecord {
        let last = self.stream.pop().unwrap();
        self.logs.get_mut(&(last.topic.clone(), last.partition)).unwrap().1.pop();
        last
    }

    fn send_snapshot(&mut self, names: &[String], lsn: i64, ahead_ms: i64, max_rows: usize) -> &mut Self {
        self.clock_ms += 10;
        let rows = names
            .iter()
            .flat_map(|name| self.tables[name].rows.iter().enumerate().map(move |(at, row)| (name, at, row)));
        let rows: Vec<_> = rows.collect();
        let events = rows.iter().enumerate().map(|(number, (name, at, row))| {
            let snapshot_marker = match () {
                () if number + 1 == rows.len() => "last",
                () if number == 0 => "first",
                () if at + 1 == self.tables[*name].rows.len() => "last_in_data_collection",
                () if *at == 0 => "first_in_data_collection",
                () => "true",
            };
            self.event(name, "r", Some(row), self.source(lsn, snapshot_marker, self.clock_ms + ahead_ms), None)
        });
        events.take(max_rows).collect::<Vec<_>>().into_iter().for_each(|sent| self.send(sent));
        self.stream.clear();
        self
    }

    pub fn snapshot_incrementally(&mut self, name: &str) -> &mut Self {
        for row in self.tables[name].rows.clone() {
            self.send(self.event(name, "r", Some(&row), self.source(self.lsn, "incremental", self.clock_ms), None));
            self.stream.pop();
        }
        self
    }

    /// Resends the last `count` records, as Debezium does after a restart. A record without a key may go to another
    /// partition.
    pub fn resend(&mut self, count: usize) -> &mut Self {
        for mut sent in self.stream.split_off(self.stream.len().saturating_sub(count)) {
            if sent.key.is_none() && sent.topic.contains(".public.") {
                sent.partition = (sent.partition + 1) % self.partitions;
            }
            self.send(sent);
        }
        self
    }

    /// Archives pending records. `how_many` receives each partition's topic and number of pending records, and returns
    /// the number to archive.
    pub async fn archive_some(&mut self, fixture: &MirrorFixture, mut how_many: impl FnMut(&str, usize) -> usize) {
        for ((topic, _), (log, pending)) in &mut self.logs {
            let start = log.end;
            let records = pending.drain(..how_many(topic, pending.len())).collect::<Vec<_>>();
            records.chunks(50).for_each(|batch| _ = log.push(Format::PLAIN, batch));
            if !records.is_empty() {
                fixture.sidecar.roll(log, start..log.end).await.unwrap();
            }
        }
    }

    /// Returns a copy of a topic's logs, to pass to `elect_replica` later.
    pub fn replica(&self, topic: &str) -> Vec<Log> {
        self.logs.iter().filter(|((other, _), _)| other == topic).map(|(_, (log, _))| log.clone()).collect()
    }

    /// Simulates an unclean election, which loses every record written since the replica was copied.
    pub fn elect_replica(&mut self, replica: Vec<Log>) {
        for mut log in replica {
            log.elect();
            self.logs.insert((log.partition.topic.clone(), log.partition.partition), (log, Vec::new()));
        }
    }

    /// Simulates retention deleting a topic's pending records before they are archived.
    pub fn lose(&mut self, topic: &str) {
        for (log, pending) in self.logs.iter_mut().filter(|((other, _), _)| other == topic).map(|(_, log)| log) {
            std::mem::take(pending).chunks(50).for_each(|batch| _ = log.push(Format::PLAIN, batch));
        }
    }
}
