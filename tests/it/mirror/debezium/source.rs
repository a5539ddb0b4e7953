//! A model of PostgreSQL and Debezium, for orders of events that the real ones in tests/kafka cannot be made to give.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog::v1::Partition;
use serde_json::{Value, json};

use crate::{
    mirror::lake::Lake,
    support::kafka::{
        batch::{Format, Record},
        log::Log,
    },
};

const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// Each table's rows, with their cells joined by `|`, sorted.
pub type Dump = BTreeMap<String, Vec<String>>;

#[derive(Clone)]
pub struct Relation {
    /// Each with its type. Those of the key come first.
    pub columns: Vec<(String, String)>,
    pub key: usize,
    pub rows: Vec<Vec<Value>>,
}

#[derive(Clone, Default)]
struct Sent {
    topic: String,
    partition: i32,
    key: Option<String>,
    value: Option<String>,
    /// Of a key change.
    is_half: bool,
}

#[derive(Default)]
pub struct Source {
    pub tables: BTreeMap<String, Relation>,
    pub partitions: i32,
    pub lacks_schemas: bool,
    pub lacks_key_schemas: bool,
    /// As for a table that has been dropped by the time that Debezium reads its changes.
    pub lacks_keys: bool,
    pub transaction_partitions: i64,
    pub lacks_transactions: bool,
    pub lsn: i64,
    /// After each commit, and at each snapshot.
    pub history: BTreeMap<i64, Dump>,
    last_commit: Option<i64>,
    txid: i64,
    clock_ms: i64,
    /// Since the last snapshot.
    stream: Vec<Sent>,
    /// With the records that are not archived yet.
    logs: BTreeMap<(String, i32), (Log, Vec<Record>)>,
}

fn cell(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn object(columns: &[(String, String)], row: &[Value]) -> String {
    let pairs = columns.iter().zip(row).map(|((name, _), value)| format!("{}:{value}", json!(name)));
    format!("{{{}}}", pairs.collect::<Vec<_>>().join(","))
}

/// A type is Connect's, or `TYPE/NAME[/SCALE/PRECISION]`, or `[TYPE]`.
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
    /// Each table as `name key:type,key:type column:type …`, with `-` for no key.
    pub fn new(partitions: i32, tables: &[&str]) -> Self {
        let mut source = Self { partitions, lsn: 1_000_000, clock_ms: 1_700_000_000_000, ..Self::default() };
        tables.iter().for_each(|table| source.define(table));
        source
    }

    /// A table that exists keeps the values of the columns whose names stay, or that `old>new:type` renames.
    pub fn define(&mut self, table: &str) {
        let [name, key, rest @ ..] = &table.split(' ').collect::<Vec<_>>()[..] else { panic!("{table}") };
        let key: Vec<&str> = key.split(',').filter(|column| *column != "-").collect();
        let columns: Vec<(&str, &str)> = key.iter().chain(rest).map(|column| column.split_once(':').unwrap()).collect();
        let rows = self.tables.get(*name).map_or(Vec::new(), |old| {
            let place = |name: &str| old.columns.iter().position(|(own, _)| Some(&**own) == name.split('>').next());
            let row = |row: &Vec<Value>| {
                columns.iter().map(|(name, _)| place(name).map_or(Value::Null, |at| row[at].clone())).collect()
            };
            old.rows.iter().map(row).collect()
        });
        let columns =
            columns.iter().map(|(name, kind)| (name.rsplit('>').next().unwrap().into(), kind.to_string())).collect();
        self.tables.insert(name.to_string(), Relation { columns, key: key.len(), rows });
        self.lsn += 1000;
    }

    pub fn dump(&self) -> Dump {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        let rows = |table: &Relation| {
            let mut rows: Vec<String> =
                table.rows.iter().map(|row| row.iter().map(text).collect::<Vec<_>>().join("|")).collect();
            rows.sort();
            rows
        };
        self.tables.iter().map(|(name, table)| (name.clone(), rows(table))).collect()
    }

    fn source(&self, lsn: i64, snapshot: &str, time_ms: i64) -> Value {
        let sequence = json!([self.last_commit.map(|lsn| lsn.to_string()), lsn.to_string()]).to_string();
        let own = |number: i64| Some(number).filter(|_| snapshot != "incremental");
        json!({
            "connector": "postgresql", "ts_ms": time_ms, "snapshot": snapshot, "sequence": sequence,
            "lsn": own(lsn), "txId": own(self.txid),
        })
    }

    fn event(&self, name: &str, op: &str, row: Option<&[Value]>, mut source: Value, order: Option<usize>) -> Sent {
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
        let spread = match row.filter(|_| key.is_some()) {
            Some(row) => row[0].to_string().bytes().map(i32::from).sum(),
            None => order_number,
        };
        let value = Some(wrap(json!({ "type": "struct", "fields": fields }), payload));
        let topic = format!("bank.public.{}", name.replace('$', "_"));
        Sent { topic, partition: spread % self.partitions, key, value, is_half: false }
    }

    fn send(&mut self, sent: Sent) {
        let known =
            self.logs.iter().find(|((topic, _), _)| *topic == sent.topic).map(|(_, (log, _))| log.partition.clone());
        let first = known.unwrap_or_else(|| Log::new(&sent.topic).partition);
        let new = || (Log::of(Partition { partition: sent.partition, ..first }), Vec::new());
        let (log, waiting) = self.logs.entry((sent.topic.clone(), sent.partition)).or_insert_with(new);
        self.clock_ms += 1;
        let offset = log.end + waiting.len() as i64;
        let key = sent.key.clone().map(Into::into);
        let value = sent.value.clone().map(Into::into);
        let headers = Vec::from_iter(sent.is_half.then_some(("__debezium.oldkey", None)));
        waiting.push(Record { offset, timestamp: self.clock_ms, key, value, headers });
        self.stream.push(sent);
    }

    pub fn send_raw(&mut self, topic: &str, value: &str) {
        self.send(Sent { topic: topic.into(), value: Some(value.into()), ..Sent::default() });
    }

    /// Statements, joined by `;`: `put TABLE CELL…`, `move TABLE OLD_KEY CELL…`, `delete TABLE KEY…`, `truncate TABLE` or
    /// `drop TABLE`. The cell `~` is an unchanged TOAST value.
    pub fn commit(&mut self, statements: &str) -> &mut Self {
        self.commit_begun(statements, 0)
    }

    /// It began this far back in the WAL.
    pub fn commit_begun(&mut self, statements: &str, back: i64) -> &mut Self {
        (self.txid, self.clock_ms) = (self.txid + 1, self.clock_ms + 300);
        let mut lsn = self.lsn - back;
        let time_ms = self.clock_ms;
        let mut counted = Vec::new();
        let mut events = Vec::new();
        for statement in statements.split(';') {
            let [verb, name, cells @ ..] = &statement.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!("{statement}")
            };
            let source = self.source(lsn, "false", time_ms);
            let changes = self.execute(verb, name, cells);
            let is_half = changes.len() == 2;
            for (op, row) in changes {
                counted.push(if op == "m" {
                    "LogicalDecodingMessageMonitor$Id@1".into()
                } else {
                    format!("public.{name}")
                });
                let mut event = self.event(name, op, row.as_deref(), source.clone(), Some(counted.len()));
                event.is_half = is_half;
                if op == "m" {
                    let message = json!({ "prefix": "coldlog.drop", "content": BASE64_STANDARD.encode(format!("public.{name}")) });
                    let value = json!({ "op": op, "source": source, "message": message, "transaction": { "total_order": counted.len() } });
                    event = Sent { topic: "bank.message".into(), value: Some(value.to_string()), ..Sent::default() };
                }
                events.extend([event.clone()].into_iter().chain((op == "d").then_some(Sent { value: None, ..event })));
            }
            lsn += 8;
        }
        self.lsn = self.lsn.max(lsn) + 100;
        let count = |name: &String| json!({ "data_collection": name, "event_count": counted.iter().filter(|own| *own == name).count() });
        let counts: Vec<Value> = std::collections::BTreeSet::from_iter(&counted).into_iter().map(count).collect();
        let [begin, end] = [("BEGIN", lsn), ("END", self.lsn)].map(|(status, lsn)| {
            let value = json!({ "status": status, "id": format!("{}:{lsn}", self.txid), "ts_ms": time_ms, "data_collections": counts });
            let sent = Sent { topic: "bank.transaction".into(), partition: (self.txid % self.transaction_partitions.max(1)) as i32, value: Some(value.to_string()), ..Sent::default() };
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
        let mut bare = key.to_vec();
        bare.resize(table.columns.len(), Value::Null);
        sent.extend((verb != "put" && old.is_some()).then_some(("d", Some(bare))));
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

    /// Changes that Debezium never sends.
    pub fn unseen(&mut self, statements: &str) -> &mut Self {
        for statement in statements.split(';') {
            let words: Vec<&str> = statement.split_whitespace().collect();
            self.execute(words[0], words[1], &words[2..]);
        }
        self.lsn += 1000;
        self
    }

    /// With a new slot. It is killed after `most` rows.
    pub fn snapshot_until(&mut self, most: usize) -> &mut Self {
        (self.last_commit, self.txid, self.lsn) = (None, self.txid + 1, self.lsn + 100);
        self.history.insert(self.lsn, self.dump());
        self.read(&self.tables.keys().cloned().collect::<Vec<_>>(), self.lsn, 0, most)
    }

    pub fn snapshot(&mut self) -> &mut Self {
        self.snapshot_until(usize::MAX)
    }

    /// A blocking snapshot, which reads the table after transactions that the stream has yet to send.
    pub fn snapshot_ahead(&mut self, name: &str, ahead: &[&str]) -> &mut Self {
        let before = self.tables.clone();
        let lsn = self.lsn;
        ahead.iter().for_each(|statements| _ = self.unseen(statements));
        self.read(&[name.into()], lsn, 400 * ahead.len() as i64, usize::MAX);
        (self.tables, self.lsn) = (before, lsn);
        self
    }

    fn read(&mut self, names: &[String], lsn: i64, ahead_ms: i64, most: usize) -> &mut Self {
        self.clock_ms += 10;
        let rows = names
            .iter()
            .flat_map(|name| self.tables[name].rows.iter().enumerate().map(move |(at, row)| (name, at, row)));
        let rows: Vec<_> = rows.collect();
        let events = rows.iter().enumerate().map(|(number, (name, at, row))| {
            let edge = match () {
                () if number + 1 == rows.len() => "last",
                () if number == 0 => "first",
                () if at + 1 == self.tables[*name].rows.len() => "last_in_data_collection",
                () if *at == 0 => "first_in_data_collection",
                () => "true",
            };
            self.event(name, "r", Some(row), self.source(lsn, edge, self.clock_ms + ahead_ms), None)
        });
        events.take(most).collect::<Vec<_>>().into_iter().for_each(|sent| self.send(sent));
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

    /// Debezium starts again from this many records back. One with no key may go to another partition.
    pub fn resend(&mut self, count: usize) -> &mut Self {
        for mut sent in self.stream.split_off(self.stream.len().saturating_sub(count)) {
            if sent.key.is_none() && sent.topic.contains(".public.") {
                sent.partition = (sent.partition + 1) % self.partitions;
            }
            self.send(sent);
        }
        self
    }

    /// `share` is given each partition's topic and how many records wait there, and says how many to archive.
    pub async fn archive_some(&mut self, lake: &Lake, mut share: impl FnMut(&str, usize) -> usize) {
        for ((topic, _), (log, waiting)) in &mut self.logs {
            let start = log.end;
            let records = waiting.drain(..share(topic, waiting.len())).collect::<Vec<_>>();
            records.chunks(50).for_each(|batch| _ = log.push(Format::PLAIN, batch));
            if !records.is_empty() {
                lake.sidecar.roll(log, start..log.end).await.unwrap();
            }
        }
    }

    /// The logs as they are now, for `elect_replica`.
    pub fn replica(&self, topic: &str) -> Vec<Log> {
        self.logs.iter().filter(|((own, _), _)| own == topic).map(|(_, (log, _))| log.clone()).collect()
    }

    /// An unclean election loses all that these partitions have had since.
    pub fn elect_replica(&mut self, replica: Vec<Log>) {
        for mut log in replica {
            log.elect();
            self.logs.insert((log.partition.topic.clone(), log.partition.partition), (log, Vec::new()));
        }
    }

    /// Retention takes a topic's waiting records before they are archived.
    pub fn lose(&mut self, topic: &str) {
        for (log, waiting) in self.logs.iter_mut().filter(|((own, _), _)| own == topic).map(|(_, log)| log) {
            std::mem::take(waiting).chunks(50).for_each(|batch| _ = log.push(Format::PLAIN, batch));
        }
    }
}
