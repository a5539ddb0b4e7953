//! Tests Debezium's column types, and schema changes in the source database.

use super::CdcFixture;

const PRICE: &str = "bytes/org.apache.kafka.connect.data.Decimal/2";

#[tokio::test]
async fn values_keep_their_types() {
    let table = format!(
        "t id:string/io.debezium.data.Uuid n:{PRICE}/9 wide:{PRICE}/50 d:int32/io.debezium.time.Date \
         ms:int64/io.debezium.time.Timestamp z:string/io.debezium.time.ZonedTimestamp t:int64/io.debezium.time.MicroTime \
         f:double b:bytes l:[int64]"
    );
    let mut cdc = CdcFixture::new(1, &[&table]).await;
    let id = "00000000-0000-0000-0000-00000000000";
    cdc.source.commit(&format!("put t {id}1 /w== AQA= 1 1500 2024-02-29T10:00:00.5Z 1 0.5 AP8= [1,null]"));
    cdc.source
        .commit(&format!("put t {id}2 null null 3663382 316516204800000 -0043-03-15T00:00:00Z null NaN null null"));
    cdc.try_mirror().await.succeeded();
    let types =
        "b:binary d:date f:double id:uuid l.element:long ms:timestamp n:decimal(9,2) t:time wide:string z:timestamptz";
    assert_eq!(cdc.fixture.table("t").columns(), types);
    let rows = [
        "-0.01|2.56|1970-01-02|1970-01-01T00:00:01.500|2024-02-29T10:00:00.500Z|00:00:00.000001|0.5|00ff|[1, null]",
        "null|null|+12000-01-01|+12000-01-01T00:00:00|-0043-03-15T00:00:00Z|null|NaN|null|null",
    ];
    assert_eq!(cdc.rows("t", "n wide d ms z t f b l").await, rows);
}

#[tokio::test]
async fn a_delete_finds_its_row_where_only_the_value_has_a_schema() {
    let mut cdc = CdcFixture::new(1, &["t at:int64/io.debezium.time.MicroTimestamp"]).await;
    cdc.source.lacks_key_schemas = true;
    cdc.source.commit("put t 1000; put t 1000000").commit("delete t 1000");
    cdc.try_mirror().await.succeeded();
    assert_eq!(cdc.rows("t", "at").await, ["1970-01-01T00:00:01"]);
}

#[tokio::test]
async fn with_no_schemas_types_are_declared_or_inferred() {
    let mut cdc = CdcFixture::new(1, &["t id:- n:- at:- b:- late:-"]).await;
    cdc.source.lacks_schemas = true;
    cdc.configure("schema = { n = 'decimal(9,2)', at = 'timestamp(us)', b = 'binary' }");
    cdc.source
        .commit(r#"put t 1 "1.50" 1500000 AP8= null"#)
        .commit("put t 1 ~ 1500000 ~ true; put t 2 null null null null; delete t 2");
    cdc.try_mirror().await.succeeded();
    assert_eq!(cdc.fixture.table("t").columns(), "at:timestamp b:binary id:long late:boolean n:decimal(9,2)");
    assert_eq!(cdc.rows("t", "id n at b late").await, ["1|1.50|1970-01-01T00:00:01.500|00ff|true"]);
    cdc.source.commit("put t 1 null null null maybe");
    cdc.try_mirror().await.exited(1, &["column late", "does not fit", "`schema`"]);
}

#[tokio::test]
async fn columns_are_added_widened_renamed_and_dropped_in_order() {
    let mut cdc = CdcFixture::new(2, &["t id:int32 a:string b:string c:int32"]).await;
    cdc.source.commit("put t 1 a1 b1 1; put t 2 a2 b2 2; put t 9 a9 b9 9");
    cdc.mirror().await;
    let steps = [
        ("t id:int64 a:string b:string c:int64 d:string", "put t 1 ~ b1 5000000000 d1"),
        ("t id>key:int64 a>x:string b:string c:int64 d:string", "put t 2 ~ b2 2 d2"),
        ("t key:int64 x:string c:int64 d:string", "delete t 9"),
        ("t key:int64 x:string c:int64 d:string b:boolean", "put t 5000000000 x3 3 d3 true"),
    ];
    for (table, statement) in steps {
        cdc.source.define(table);
        cdc.source.commit(statement);
    }
    cdc.mirror().await;
    assert_eq!(cdc.fixture.table("t").columns(), "b:boolean c:long d:string key:long x:string");
    assert_eq!(cdc.rows("t_changes", "key b_8").await[..2], ["1|b1", "1|b1"]);
}

#[tokio::test]
async fn a_change_that_could_be_a_rename_or_a_drop_stops_the_mirror_until_it_is_configured() {
    for (table, setting) in [("t id:int32 a>b:string", "rename = { a = 'b' }"), ("t id:int32 b:string", "drop = ['a']")]
    {
        let mut cdc = CdcFixture::new(1, &["t id:int32 a:string"]).await;
        cdc.source.commit("put t 1 x").define(table);
        cdc.source.commit("put t 2 y");
        cdc.try_mirror().await.exited(1, &["column a is gone and b is new", "rename = ", "drop = "]);
        assert_eq!(cdc.rows("t", "id a").await, ["1|x"]);
        cdc.configure(setting);
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn an_incompatible_type_or_key_change_stops_the_mirror_until_a_snapshot() {
    for (table, words) in
        [("t id:int32 a:string", "column a has changed from int to string"), ("t id:int32,a:int32", "key has changed")]
    {
        let mut cdc = CdcFixture::new(2, &["other id:int32", "t id:int32 a:int32"]).await;
        let new = if words.contains("key") { "7" } else { r#""7""# };
        cdc.source.commit("put t 1 1; put other 1").commit("put t 2 2; put other 2").define(table);
        cdc.source.commit(&format!("put other 3; put t 3 {new}")).commit(&format!("put t 4 {new}"));
        cdc.try_mirror().await.exited(1, &[words, "snapshot of the table"]);
        assert_eq!([cdc.rows("t", "id").await, cdc.rows("other", "id").await], [["1", "2"]; 2]);
        cdc.source
            .apply_without_events(&format!("put t 1 {new}; put t 2 {new}"))
            .snapshot_ahead("t", &[])
            .commit(&format!("put t 5 {new}"));
        cdc.mirror().await;
    }
}

#[tokio::test]
async fn a_dropped_table_is_emptied_and_can_be_recreated_with_another_schema() {
    let mut cdc = CdcFixture::new(2, &["t id:int32 a:int32"]).await;
    cdc.source.commit("put t 1 1; put t 2 2");
    cdc.mirror().await;
    cdc.source.commit("put t 3 3; drop t").resend(4);
    cdc.mirror().await;
    cdc.source.define("t name:string a:boolean");
    cdc.source.define("new id:int32");
    cdc.source.commit("put t x true; put new 1");
    cdc.mirror().await;
    assert_eq!(cdc.fixture.table("t").columns(), "a:boolean name:string");
}

#[tokio::test]
async fn conflicting_table_names_and_flags_are_refused() {
    let mut cdc = CdcFixture::new(1, &["t id:int32", "t_changes id:int32"]).await;
    cdc.source.commit("put t 1; put t_changes 1");
    cdc.try_mirror().await.exited(2, &["bank.t_changes", "name in [[tables]]"]);
    let run = async |args: &str| cdc.node.run(&args.split(' ').collect::<Vec<_>>()).await;
    run("mirror bank.public.t --format debezium --share 1/2").await.exited(2, &["--share"]);
    run("mirror orders --format debezium").await.exited(2, &["PREFIX.SCHEMA.TABLE"]);
    run("mirror orders --per-table").await.exited(2, &["--format debezium"]);
    cdc.node = cdc.fixture.node("[[tables]]\ntopics = 'bank.public.t_changes'\nname = 'other.u'");
    cdc.run().await.succeeded();
    assert_eq!(cdc.rows("u", "id").await, ["1"]);
}

#[tokio::test]
async fn changes_without_keys_from_a_table_that_was_since_dropped_are_accepted() {
    let mut cdc = CdcFixture::new(2, &["known id:int32 a:int32", "unknown id:int32 a:int32"]).await;
    cdc.source.commit("put known 1 1; put known 2 2");
    cdc.source.lacks_keys = true;
    cdc.source.commit("put known 1 5; delete known 2; put known 3 3").resend(6);
    cdc.mirror().await;
    assert_eq!(cdc.changes("known", "cdc_op id").await[2..], ["u|1", "d|2", "c|3"]);
    cdc.source.commit("put unknown 1 1").commit("put unknown 1 2").commit("drop unknown; drop known");
    cdc.mirror().await;
}

#[tokio::test]
async fn two_tables_in_one_topic_are_not_merged() {
    let mut cdc = CdcFixture::new(1, &["a$b id:int32", "a_b id:int32"]).await;
    cdc.source.commit("put a_b 1").commit("put a$b 2");
    cdc.try_mirror().await.exited(1, &["a$b", "one topic"]);
    assert_eq!(cdc.rows("a_b", "id").await, ["1"]);
}
