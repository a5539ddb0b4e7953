//! Tests dates and times that are infinite, outside the years 1 to 9999, or 24:00.

use arrow_array::{RecordBatch, cast::AsArray, types::Int64Type};
use arrow_schema::DataType;
use futures::TryStreamExt;

use super::CdcFixture;

const DATE: &str = "int32/io.debezium.time.Date";
const INFINITE_DATE: i64 = 2_146_033_979;
/// The days from 1970 to 9999-12-31.
const LAST_DATE: i64 = 2_932_896;
const INFINITY: &str = "9223372036825200000";
const MINUS_INFINITY: &str = "-9223372036832400000";

/// Returns the sorted values of the column `at` as counts, since Arrow cannot format all of them.
async fn stored_counts(cdc: &CdcFixture, table: &str) -> Vec<i64> {
    let scan = cdc.fixture.table(table).scan(None).await;
    let batches: Vec<RecordBatch> = scan.to_arrow().await.unwrap().try_collect().await.unwrap();
    let of_batch = |batch: &RecordBatch| {
        arrow_cast::cast(&batch["at"], &DataType::Int64).unwrap().as_primitive::<Int64Type>().values().to_vec()
    };
    let mut counts: Vec<i64> = batches.iter().flat_map(of_batch).collect();
    counts.sort();
    counts
}

#[tokio::test]
async fn extreme_keys_keep_their_values_and_stay_distinct() {
    const YEAR_12000: i64 = 316_516_204_800_000_000;
    const BC: i64 = -63_517_824_000_000_000;
    let micros = vec![-i64::MAX, BC, YEAR_12000, i64::MAX];
    let zoned = ["-infinity", "-0043-03-15T00:00:00Z", "+12000-01-01T00:00:00Z", "infinity"];
    let days = vec![-i64::from(i32::MAX), -735_160, LAST_DATE, i32::MAX.into()];
    let cases = [
        ("day", DATE, ["-2147472691", "-735160", "2932896", "2146033979"], days),
        (
            "ms",
            "int64/io.debezium.time.Timestamp",
            [MINUS_INFINITY, "-63517824000000", "316516204800000", INFINITY],
            micros.clone(),
        ),
        (
            "us",
            "int64/io.debezium.time.MicroTimestamp",
            [MINUS_INFINITY, "-63517824000000000", "316516204800000000", INFINITY],
            micros.clone(),
        ),
        (
            "ns",
            "int64/io.debezium.time.NanoTimestamp",
            [MINUS_INFINITY, "-1000", "1000", INFINITY],
            vec![-i64::MAX, -1, 1, i64::MAX],
        ),
        ("zoned", "string/io.debezium.time.ZonedTimestamp", zoned, micros),
    ];
    let mut cdc = CdcFixture::new(1, &[]).await;
    for (table, kind, sent, _) in &cases {
        cdc.source.define(&format!("{table} at:{kind} v:string"));
        cdc.source.commit(&sent.map(|at| format!("put {table} {at} x")).join(";"));
    }
    cdc.try_mirror().await.succeeded();
    for (table, _, sent, stored) in &cases {
        assert_eq!(stored_counts(&cdc, table).await, *stored, "{table}");
        cdc.source.commit(&format!("delete {table} {}; put {table} {} ~", sent[0], sent[3]));
    }
    cdc.try_mirror().await.succeeded();
    for (table, _, _, stored) in &cases {
        assert_eq!(stored_counts(&cdc, table).await, stored[1..], "{table}");
        assert_eq!(cdc.rows(table, "v").await, ["x"; 3]);
    }
}

#[tokio::test]
async fn an_extreme_key_stops_a_table_from_the_released_version_until_a_snapshot() {
    let mut cdc = CdcFixture::new(1, &[&format!("t at:{DATE} until:{DATE} v:string")]).await;
    // Release 0.1.0 stored the key infinity as the last date, and its commits have only the progress.
    cdc.source.commit(&format!("put t {LAST_DATE} 0 old"));
    cdc.try_mirror().await.succeeded();
    cdc.source.apply_without_events(&format!("move t {LAST_DATE} {INFINITE_DATE} 0 old"));
    let log = cdc.fixture.table("t_changes").0;
    let snapshot = log.current_snapshot().unwrap();
    let mut summary = snapshot.summary().clone();
    summary.additional_properties.remove("coldlog.exact-times").unwrap();
    cdc.fixture.add_snapshot("t_changes", 7, summary, snapshot.snapshot_id());
    cdc.fixture.alter("t_changes", |table| table.remove_properties(&["coldlog.exact-times".into()]));

    cdc.source.commit(&format!("put t 1 {INFINITE_DATE} ordinary"));
    cdc.try_mirror().await.succeeded();
    cdc.source.commit(&format!("put t {INFINITE_DATE} 0 new"));
    cdc.try_mirror().await.exited(1, &["key column at", "release 0.1.0", "blocking snapshot"]);
    assert_eq!(cdc.rows("t", "v").await, ["old", "ordinary"]);

    cdc.source.snapshot_ahead("t", &[]);
    cdc.try_mirror().await.succeeded();
    assert_eq!(stored_counts(&cdc, "t").await, [1, i32::MAX.into()]);
    cdc.source.commit(&format!("delete t {INFINITE_DATE}"));
    cdc.try_mirror().await.succeeded();
    assert_eq!(stored_counts(&cdc, "t").await, [1]);
}

#[tokio::test]
async fn the_end_of_the_day_stops_the_mirror_until_its_column_is_a_string() {
    let mut cdc = CdcFixture::new(1, &["t at:int64/io.debezium.time.MicroTime"]).await;
    cdc.source.commit("put t 0; put t 86399999999").commit("put t 86400000000");
    cdc.try_mirror().await.exited(1, &["column at", "24:00:00", "its type in `schema`"]);
    cdc.configure("schema.at = 'string'");
    cdc.source.snapshot_ahead("t", &[]);
    cdc.try_mirror().await.succeeded();
    assert_eq!(cdc.rows("t", "at").await, ["00:00:00", "23:59:59.999999", "24:00:00"]);
}

#[tokio::test]
async fn a_timestamp_that_overflowed_as_nanoseconds_stops_the_mirror() {
    const YEAR_3000: i64 = 32_503_680_000_000_000;
    for drops_column in [true, false] {
        let mut cdc = CdcFixture::new(1, &["t id:int32 at:int64/io.debezium.time.NanoTimestamp"]).await;
        cdc.source.commit(&format!("put t 1 {}", YEAR_3000.wrapping_mul(1000)));
        cdc.try_mirror().await.exited(1, &["column at", "overflowed", "time.precision.mode=microseconds", "`drop`"]);
        if drops_column {
            cdc.configure("drop = 'at'");
            cdc.try_mirror().await.succeeded();
            assert_eq!(cdc.rows("t", "id").await, ["1"]);
        } else {
            cdc.source.define("t id:int32 at:int64/io.debezium.time.MicroTimestamp");
            cdc.source.apply_without_events(&format!("put t 1 {YEAR_3000}")).snapshot_ahead("t", &[]);
            cdc.try_mirror().await.succeeded();
            assert_eq!(stored_counts(&cdc, "t").await, [YEAR_3000]);
        }
    }
}
