//! Tests that every valid JSON record becomes a row that preserves all of its values.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{
    fixture::MirrorFixture,
    reconstruct::{Json, reconstruct_records},
};
use crate::support::kafka::{batch::Format, log::Log};

const JSON: &[&str] = &["orders", "--format", "json"];

/// Mirrors each list of records in a separate run.
async fn mirrored(rules: &str, runs: &[&[&str]]) -> MirrorFixture {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    for run in runs {
        fixture.add_values(&mut log, run.iter().map(|record| record.to_string())).await;
        assert_eq!(fixture.mirror(&format!("[[tables]]\ntopics = 'orders'\n{rules}"), JSON).await["bad_records"], 0);
    }
    fixture
}

#[tokio::test]
async fn a_value_that_fits_no_column_is_rescued_and_counted() {
    let cases = [
        (r#"{"n": 1, "e": "trade", "E": 1}"#, r#"{"/E":1}"#),
        (r#"{"E": 2, "e": "trade"}"#, r#"{"/E":2}"#),
        (r#"{"list": [1, "a"]}"#, r#"{"/list/1":"a"}"#),
        (r#"[1, {"a": 2}]"#, r#"{"":[1,{"a":2}]}"#),
        ("7.50", r#"{"":7.50}"#),
        (r#"{"": 1, "a/b~": []}"#, r#"{"/":1,"/a~1b~0":[]}"#),
        (r#"{"kafka_offset": 99, "kafka_rescued": "x"}"#, r#"{"/kafka_offset":99,"/kafka_rescued":"x"}"#),
        (r#"{"n": "one"}"#, r#"{"/n":"one"}"#),
        (r#"{"e": 5}"#, r#"{"/e":5}"#),
        (r#"{"N": 3}"#, r#"{"/n":null,"/N":3}"#),
        (r#"{"n": 1, "n": 2}"#, r#"{"/n":2}"#),
        (r#"{"x": 0.5}"#, "null"),
        (r#"{"x": 9007199254740993}"#, r#"{"/x":9007199254740993}"#),
    ];
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    fixture.add_values(&mut log, cases.map(|(record, _)| record)).await;
    let totals = fixture.mirror("", JSON).await;
    assert_eq!([&totals["rows"], &totals["rescued_rows"]], [13, 12]);
    let table = fixture.table("orders");
    assert_eq!(table.columns(), "e:string list.element:long n:long x:double");
    assert_eq!(table.rows("kafka_rescued").await, cases.map(|(_, rescued)| rescued));
    assert_eq!(table.rows("n e").await[7..11], ["null|null", "null|5", "3|null", "1|null"]);
    table.assert_offsets(0..13).await;
}

#[tokio::test]
async fn a_tombstone_differs_from_an_empty_object_and_from_null() {
    let fixture = mirrored("", &[&["tombstone", "{}", "null"]]).await;
    let rows = ["true|null", "false|null", r#"false|{"":null}"#];
    assert_eq!(fixture.table("orders").rows("kafka_tombstone kafka_rescued").await, rows);
}

#[tokio::test]
async fn a_null_field_differs_from_an_absent_one_unless_kafka_nulls_is_dropped() {
    let records = ["{}", r#"{"a": null}"#, r#"{"a": 1, "b": [{"c": 1, "d/": null}, null], "card": null}"#];
    let fixture = mirrored("drop = 'card'", &[&records]).await;
    let rows = ["null|null|null", "null|[/a]|null", "1|[/b/0/d~1]|null"];
    assert_eq!(fixture.table("orders").rows("a kafka_nulls kafka_rescued").await, rows);
    let fixture = mirrored("drop = 'kafka_nulls'", &[&records]).await;
    assert!(fixture.table("orders").0.current_schema().field_by_name("kafka_nulls").is_none());
}

#[tokio::test]
async fn a_number_becomes_a_timestamp_only_if_its_unit_is_known() {
    let rules = "schema = { plain = 'timestamptz', seconds = 'timestamptz(s)', day = 'date' }\nevent_time = 'at'";
    let records = [
        r#"{"plain": 1790000000, "seconds": 1790000000, "day": 5, "at": 1790000000}"#,
        r#"{"plain": "2026-09-21T14:13:20.123456789Z", "seconds": 0.0000015, "at": 1790000000000}"#,
        r#"{"at": "noon"}"#,
    ];
    let rows = [
        r#"null|2026-09-21T14:13:20Z|null|{"/plain":1790000000,"/day":5,"/at":1790000000}"#,
        concat!(
            "2026-09-21T14:13:20.123456Z|1970-01-01T00:00:00.000001Z|2026-09-21T14:13:20Z|",
            r#"{"/plain":"2026-09-21T14:13:20.123456789Z","/seconds":0.0000015}"#
        ),
        r#"null|null|null|{"/at":"noon"}"#,
    ];
    let fixture = mirrored(rules, &[&records]).await;
    assert_eq!(fixture.table("orders").rows("plain seconds at kafka_rescued").await, rows);
}

#[tokio::test]
async fn a_time_of_day_with_an_offset_is_rescued() {
    let fixture = mirrored("schema.at = 'time'", &[&[r#"{"at": "10:00:00.5"}"#, r#"{"at": "10:00:00+02:00"}"#]]).await;
    let rows = ["10:00:00.500|null", r#"10:00:00|{"/at":"10:00:00+02:00"}"#];
    assert_eq!(fixture.table("orders").rows("at kafka_rescued").await, rows);
}

#[tokio::test]
async fn an_out_of_range_kafka_timestamp_is_rescued_in_a_raw_table_too() {
    let fixture = MirrorFixture::new().await;
    let mut log = Log::new("orders");
    let mut records = log.next_records(3);
    records.iter_mut().zip([-1, -2, i64::MAX / 2]).for_each(|(record, time)| record.timestamp = time);
    records.chunks(1).for_each(|record| _ = log.push(Format::PLAIN, record));
    fixture.sidecar.roll(&log, 0..3).await.unwrap();
    fixture.mirror("", &["orders"]).await;
    let rows = ["null|null", r#"null|{"kafka_timestamp":-2}"#, r#"null|{"kafka_timestamp":4611686018427387903}"#];
    assert_eq!(fixture.table("orders").rows("kafka_timestamp kafka_rescued").await, rows);
}

#[tokio::test]
async fn records_of_any_depth_or_width_are_rows() {
    let object = |keys: std::ops::Range<i32>| {
        format!("{{{}}}", keys.map(|at| format!(r#""k{at}":1"#)).collect::<Vec<_>>().join(","))
    };
    let records = [
        format!("{}1{}", r#"{"a":"#.repeat(60), "}".repeat(60)),
        r#"{"a.a": 1, "b": 2}"#.into(),
        format!(r#"{{"wide": {}, "grows": {}}}"#, object(0..300), object(0..150)),
        format!(r#"{{"wide": "text", "grows": {}}}"#, object(150..300)),
        object(0..500),
        r#"{"late": {"a": 1}}"#.into(),
        object(0..1500),
    ];
    let records: Vec<&str> = records.iter().map(String::as_str).collect();
    let (early, late) = records.split_at(3);
    let fixture = mirrored("", &[early, late]).await;
    let table = fixture.table("orders");
    let schema = table.0.current_schema();
    let doc = |name: &str| schema.field_by_name(name).unwrap().doc.as_deref();
    assert_eq!(
        [doc("wide"), doc(&"a.".repeat(16)[..31]), doc("grows"), doc("b")],
        [Some("JSON text"), Some("JSON text"), Some("JSON text"), None]
    );
    assert_eq!(schema.field_id_to_fields().len(), 1000);
    assert_eq!(reconstruct_records(&table).await, records.iter().map(|record| Json::parse(record)).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_list_whose_objects_grow_too_wide_becomes_json_text() {
    let records = [0..150, 150..300].map(|keys| {
        format!(r#"{{"list": [{{{}}}, "text"]}}"#, keys.map(|at| format!(r#""k{at}":1"#)).collect::<Vec<_>>().join(","))
    });
    let fixture = mirrored("", &[&[&records[0]], &[&records[1]]]).await;
    let table = fixture.table("orders");
    assert_eq!(table.columns(), "list:string");
    assert_eq!(reconstruct_records(&table).await, records.map(|record| Json::parse(&record)));
}

fn random_json(random: &mut StdRng, depth: usize) -> String {
    const SCALARS: [&str; 16] = [
        "null",
        "true",
        "0",
        "10",
        "-7",
        "10.5",
        "0.1",
        "0.10000000000000001",
        "9007199254740993",
        "-9223372036854775808",
        "18446744073709551615",
        "123456789012345678901234567890123456789012345",
        r#""""#,
        r#""10""#,
        r#""{\"a\":1}""#,
        r#""Zoë\n""#,
    ];
    const NAMES: [&str; 9] = ["a", "A", "b", "c", "a.b", "", "x/y", "kafka_offset", "kafka_nulls"];
    match random.random_range(if depth == 0 {
        5..12
    } else if depth < 4 {
        0..9
    } else {
        0..6
    }) {
        ..6 => SCALARS.choose(random).unwrap().to_string(),
        6 => {
            let items: Vec<String> = (0..random.random_range(0..3)).map(|_| random_json(random, depth + 1)).collect();
            format!("[{}]", items.join(","))
        }
        _ => {
            let names: Vec<&str> = NAMES.into_iter().filter(|_| random.random_bool(0.3)).collect();
            let fields: Vec<String> =
                names.iter().map(|name| format!(r#""{name}":{}"#, random_json(random, depth + 1))).collect();
            format!("{{{}}}", fields.join(","))
        }
    }
}

#[tokio::test]
async fn every_record_can_be_reconstructed_from_its_row_however_the_records_are_split_into_runs() {
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let records: Vec<String> = (0..60).map(|_| random_json(&mut random, 0)).collect();
        let records: Vec<&str> = records.iter().map(String::as_str).collect();
        let runs: Vec<&[&str]> = records.chunks(random.random_range(8..40)).collect();
        let fixture = mirrored("", &runs).await;
        let reconstructed = reconstruct_records(&fixture.table("orders")).await;
        assert_eq!(reconstructed.len(), records.len());
        for (reconstructed, record) in reconstructed.iter().zip(&records) {
            assert_eq!(*reconstructed, Json::parse(record), "seed {seed}: {record}");
        }
    }
}
