//! Tests that random records of random, evolving Avro and Protobuf schemas can be reconstructed from their rows.
//!
//! A record is reconstructed from only its row and its schema, which proves that different records have different rows.
//! Set `COLDLOG_SEEDS=0..500` to try other seeds.

mod avro;
mod cells;
mod model;
mod protobuf;
mod reconstruct;

use std::ops::Range;

use bytes::Bytes;
use rand::RngExt;

use self::model::{Datum, Dialect, Generator};
use super::{apicurio, fixture::MirrorFixture};
use crate::support::kafka::{
    batch::{Format, Record},
    log::Log,
};

const VERSIONS: usize = 4;
const RECORDS: usize = 60;
const END_OF_9999: i64 = 253_402_300_800_000;
const TIMESTAMPS: [i64; 9] = [i64::MIN, -2, -1, 0, 1, 1_790_000_000_000, END_OF_9999 - 1, END_OF_9999, i64::MAX];

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("COLDLOG_SEEDS") else { return 0..8 };
    let (start, end) = seeds.split_once("..").expect("COLDLOG_SEEDS is a range, such as 0..500");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Returns a record whose timestamp, key and headers are random edge cases.
fn kafka_record(generator: &mut Generator, offset: i64, value: Option<Vec<u8>>) -> Record {
    let bytes = [None, Some(Bytes::new()), Some(Bytes::from_static(b"\xff\0"))];
    let header_count = generator.random.random_range(0..3);
    Record {
        offset,
        timestamp: generator.pick(&TIMESTAMPS),
        key: generator.pick(&bytes),
        value: value.map(Into::into),
        headers: (0..header_count).map(|_| (generator.pick(&["", "a"]), generator.pick(&bytes))).collect(),
    }
}

/// Describes the first path at which two values differ.
fn difference(actual: &Datum, expected: &Datum) -> String {
    let inner = match (actual, expected) {
        (Datum::Fields(fields), Datum::Fields(other)) => fields
            .iter()
            .filter_map(|(name, fields)| Some((name.clone(), fields, other.get(name)?)))
            .find(|(_, a, b)| a != b),
        (Datum::List(fields), Datum::List(other)) => {
            fields.iter().zip(other).enumerate().map(|(at, (a, b))| (at.to_string(), a, b)).find(|(_, a, b)| a != b)
        }
        _ => None,
    };
    match inner {
        Some((step, actual, expected)) => format!("/{step}{}", difference(actual, expected)),
        None => format!(" is {actual:?}, and should be {expected:?}"),
    }
}

async fn check(dialect: Dialect, seed: u64) {
    let mut generator = Generator::new(dialect, seed);
    let versions = generator.versions(VERSIONS);
    let mut schemas = Vec::new();
    for root in &versions {
        schemas.push(match dialect {
            Dialect::Avro => (apicurio::register_avro(&avro::schema(root)).await, avro::schema(root)),
            Dialect::Protobuf => (apicurio::register_protobuf(&protobuf::schema(root)).await, protobuf::schema(root)),
        });
    }

    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut written = Vec::new();
    let mut run_start = 0;
    for at in 0..RECORDS {
        // Newer versions appear as time goes on, and the older ones stay in use.
        let version = generator.random.random_range(0..=at * VERSIONS / RECORDS);
        let root = &versions[version];
        let datum = generator.random.random_bool(0.95).then(|| generator.datum(root, root, 0));
        let encode = |datum: &Datum| match dialect {
            Dialect::Avro => avro::encode(root, datum),
            Dialect::Protobuf => protobuf::encode(root, datum),
        };
        let value = datum.as_ref().map(|datum| apicurio::with_schema_id(schemas[version].0, &encode(datum)));
        let record = kafka_record(&mut generator, log.end, value);
        log.push(Format::PLAIN, std::slice::from_ref(&record));
        written.push((version, record, datum));
        if at + 1 == RECORDS || generator.random.random_bool(0.04) {
            fixture.sidecar.roll(&log, run_start..log.end).await.unwrap();
            run_start = log.end;
            let format = format!("{dialect:?}").to_lowercase();
            let args = ["orders", "--format", &format, "--registry", &apicurio::url()];
            let outcome = fixture.try_mirror("", &args).await;
            assert!(!outcome.stderr.contains("most frequent causes"), "seed {seed}: {}", outcome.stderr);
            outcome.succeeded();
        }
    }

    let table = fixture.table("orders");
    let rows = cells::rows(&table).await;
    assert_eq!(rows.len(), written.len(), "seed {seed}");
    for (row, (version, record, datum)) in rows.iter().zip(written) {
        let headers = record.headers.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let expected =
            reconstruct::ReconstructedRecord { timestamp: record.timestamp, key: record.key, headers, value: datum };
        let fault = match reconstruct::reconstruct_record(&versions[version], row) {
            Ok(actual) if actual == expected => continue,
            Ok(actual) => match actual.value.as_ref().zip(expected.value.as_ref()) {
                Some((actual, expected)) if actual != expected => difference(actual, expected),
                _ => format!("{actual:?} should be {expected:?}"),
            },
            Err(mismatch) => mismatch,
        };
        panic!(
            "seed {seed}, offset {}: {fault}\ncolumns: {}\nschema: {}",
            record.offset,
            table.columns(),
            schemas[version].1
        );
    }
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn every_avro_record_can_be_reconstructed_from_its_row() {
    for seed in seeds() {
        check(Dialect::Avro, seed).await;
    }
}

#[tokio::test]
#[ignore = "needs a schema registry: run make test"]
async fn every_protobuf_record_can_be_reconstructed_from_its_row() {
    for seed in seeds() {
        check(Dialect::Protobuf, seed).await;
    }
}
