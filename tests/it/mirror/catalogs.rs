//! What Polaris, Lakekeeper, Nessie, Glue and S3 Tables each need, and how a table's store is reached.

use std::{fs, sync::mpsc};

use http::HeaderMap;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    lake::{Lake, Table},
    scripted::{Scripted, header},
    scripted_catalog::{Catalog, Fault},
    upkeep::age,
    vendors::{self, AWS_REGION, TABLE_BUCKET_ARN},
};
use crate::support::{
    archive::{Archive, minio_endpoint, required, s3_client},
    clouds::{minio_session, s3_login},
    kafka::log::Log,
    node::{Node, Outcome},
    proxy::{self, Injection, Op, Proxy, Request},
};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0\n\
    properties.history.expire.min-snapshots-to-keep = 1\nproperties.gc.enabled = true";

pub struct Setup {
    pub lake: Lake,
    pub catalog: Scripted<Catalog>,
    pub log: Log,
}

impl Setup {
    pub async fn new(catalog: Catalog) -> Self {
        Self::over(Archive::directory().await, catalog).await
    }

    async fn over(archive: Archive, catalog: Catalog) -> Self {
        let lake = Lake { sidecar: archive.sidecar().await, archive, folder: TempDir::new().unwrap() };
        let location = format!("file://{}", lake.folder.path().display());
        Self { lake, catalog: Scripted::start(Catalog { location, ..catalog }).await, log: Log::new("orders") }
    }

    pub fn node(&self, tables: &str) -> Node {
        self.lake.node(tables).set("catalog", "url", self.catalog.url.as_str())
    }

    /// Archives one more record, and mirrors.
    pub async fn mirror(&mut self, node: &Node) -> Outcome {
        self.lake.add(&mut self.log, 1).await;
        node.run(&["mirror", "orders", "--once"]).await
    }

    pub fn table(&self) -> Table {
        Table(self.catalog.script().tables["orders"].clone())
    }

    /// New tables go under `lake/` in this store.
    /// The scripted catalog keeps its metadata in memory, but the mirror looks for the file to know the server.
    async fn put_metadata_files(&self) {
        let location = self.catalog.script().location.clone();
        let (bucket, prefix) = location.trim_start_matches("s3://").split_once('/').unwrap_or((&location[5..], ""));
        let client = s3_client(&minio_endpoint());
        for version in 0..20 {
            let key = format!("{prefix}/orders/metadata/{version:05}.metadata.json");
            client.put_object().bucket(bucket).key(key.trim_start_matches('/')).send().await.unwrap();
        }
    }

    fn keep_tables_in(&self, store: &Archive) {
        self.catalog.script().location = format!("s3://{}/{}lake", store.bucket().name, store.bucket().prefix);
    }
}

pub fn with_file(node: Node, table: &str, key: &str, text: &str) -> Node {
    fs::write(node.root().join(key), text).unwrap();
    node.set(table, key, key)
}

pub fn signing(node: Node, name: &str, secret: &str) -> Node {
    let node = node.set("catalog", "signing_name", name).set("catalog", "signing_region", AWS_REGION);
    node.env("AWS_ACCESS_KEY_ID", "mirror").env("AWS_SECRET_ACCESS_KEY", secret).env("AWS_SESSION_TOKEN", "hush-token")
}

/// The headers of each request that passes the proxy and matches.
fn record(proxy: &Proxy, matcher: impl proxy::Matcher) -> (mpsc::Receiver<HeaderMap>, Injection) {
    let (sender, receiver) = mpsc::channel();
    let note = move |request: &Request| matcher(request) && sender.send(request.headers.clone()).is_err();
    (receiver, proxy.always(note, proxy::Fault::ERROR))
}

fn vend(catalog: &Scripted<Catalog>, properties: Value) {
    catalog.script().vend = Some(Box::new(move || properties.clone()));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn with_vended_credentials_a_table_has_the_catalogs_encryption_and_not_the_archives_endpoint_or_key() {
    let (archive, archive_proxy) = Archive::behind_proxy().await;
    let mut setup = Setup::over(archive, Catalog::default()).await;
    setup.keep_tables_in(&setup.lake.archive);
    // It stands for AWS, which a catalog names no endpoint for.
    let usual_endpoint = Proxy::start(&minio_endpoint()).await;
    let node = setup.node("").env("AWS_ENDPOINT_URL_S3", &usual_endpoint.endpoint());
    let node = node.set("stores.default", "server_side_encryption", "sse-kms");
    let node = node.set("stores.default", "kms_key_id", "archive-key");
    let (misdirected, _watch) = record(&archive_proxy, proxy::any("lake/"));
    let (writes, _watch) = record(&usual_endpoint, proxy::on(Op::Put, "lake/"));
    let keys = minio_session(None).await;
    for key in [None, Some("coldlog-test")] {
        let properties = json!({
            "s3.access-key-id": keys.access_key_id(), "s3.secret-access-key": keys.secret_access_key(),
            "s3.session-token": keys.session_token(), "client.region": "us-east-1",
            "s3.sse.type": key.map_or("none", |_| "kms"), "s3.sse.key": key.unwrap_or_default(),
        });
        vend(&setup.catalog, properties);
        if key.is_none() {
            setup.mirror(&node).await.exited(1, &["cannot find the table's metadata"]);
            assert_eq!(writes.try_iter().count(), 0);
            setup.put_metadata_files().await;
        }
        setup.mirror(&node).await.succeeded();
        let writes: Vec<HeaderMap> = writes.try_iter().collect();
        assert!(writes.len() >= 3);
        for headers in writes {
            let sent = |name| headers.get(name).map(|value| value.to_str().unwrap());
            assert_eq!(sent("x-amz-server-side-encryption"), key.map(|_| "aws:kms"));
            assert_eq!(sent("x-amz-server-side-encryption-aws-kms-key-id"), key);
        }
    }
    assert_eq!((misdirected.try_iter().count(), setup.table().total("records")), (0, 3));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn without_vended_credentials_nothing_is_written_to_an_archives_server_that_lacks_the_table() {
    let mut setup = Setup::over(Archive::minio().await, Catalog::default()).await;
    setup.keep_tables_in(&setup.lake.archive);
    setup.mirror(&setup.node("")).await.exited(1, &["cannot find the table's metadata", "give [warehouse] the url"]);
    setup.lake.archive.assert_no("lake/").await;

    let tables_server = Proxy::start(&minio_endpoint()).await;
    let node = setup.node("").set("warehouse", "url", setup.catalog.script().location.as_str());
    let (writes, _watch) = record(&tables_server, proxy::on(Op::Put, ".parquet"));
    setup.mirror(&node.set("warehouse", "endpoint", tables_server.endpoint())).await.succeeded();
    assert_eq!((writes.try_iter().count(), setup.table().total("records")), (1, 2));
}

#[tokio::test]
#[ignore = "needs fake-gcs-server"]
async fn a_vended_gcs_token_is_sent_with_every_request() {
    let mut setup = Setup::new(Catalog::default()).await;
    let gcs = Proxy::start(&required("STORAGE_EMULATOR_HOST")).await;
    setup.catalog.script().location =
        format!("gs://{}/{:x}", required("COLDLOG_TEST_GCS_BUCKET"), rand::random::<u64>());
    vend(&setup.catalog, json!({ "gcs.oauth2.token": "ya29.vended", "gcs.service.host": gcs.endpoint() }));
    let (requests, _watch) = record(&gcs, proxy::any(""));
    // The variable keeps a mirror that ignored the token from looking for Google's metadata service.
    let node = setup.node("").env("STORAGE_EMULATOR_HOST", &required("STORAGE_EMULATOR_HOST"));
    setup.mirror(&node).await.succeeded();
    let requests: Vec<HeaderMap> = requests.try_iter().collect();
    assert!(requests.len() >= 3 && requests.iter().all(|headers| headers["authorization"] == "Bearer ya29.vended"));
    assert_eq!(setup.table().total("records"), 1);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_catalog_that_offers_only_remote_signing_is_refused_until_the_warehouse_has_credentials() {
    let mut setup = Setup::new(vendors::lakekeeper()).await;
    let store = Archive::minio().await;
    setup.keep_tables_in(&store);
    let node = setup.node("").set("warehouse", "url", setup.catalog.script().location.as_str());
    let node = node.set("warehouse", "endpoint", minio_endpoint());
    setup.mirror(&node).await.exited(1, &["only remote signing", "vended_credentials = false"]);
    store.assert_no("lake/").await;

    let keys = s3_login(&minio_session(None).await).text;
    let node = with_file(node, "warehouse", "credentials_file", &keys).set("catalog", "vended_credentials", false);
    setup.mirror(&node).await.succeeded();
    assert_eq!((setup.table().total("records"), store.keys(".parquet").await.len()), (2, 1));
}

#[tokio::test]
async fn polaris_names_the_remedy_for_a_missing_realm_and_for_a_store_with_no_sts() {
    let mut setup = Setup::new(vendors::polaris()).await;
    let node = with_file(setup.node(""), "catalog", "credentials_file", "mirror:hush&+");
    setup.mirror(&node).await.exited(1, &["Missing or invalid realm", "headers.Polaris-Realm"]);
    let node = node.set("catalog.headers", "Polaris-Realm", "lake");
    setup.mirror(&node).await.exited(1, &["no credentials are available", "vended_credentials = false"]);
    setup.mirror(&node.set("catalog", "vended_credentials", false)).await.succeeded();
    setup.table().assert_offsets(0..3).await;
}

#[tokio::test]
async fn extra_headers_reach_no_other_server_and_no_error() {
    let only_with_key = |catalog: &mut Catalog, request: &http::request::Parts, body| match header(request, "x-api-key")
    {
        Some("hush") => catalog.usual_answer(request, body),
        _ => (400, Value::Null),
    };
    let mut setup = Setup::new(Catalog::default().answering(only_with_key)).await;
    let identity_provider = Scripted::start(Catalog::default().answering(|catalog, request, body| {
        catalog.calls.extend(header(request, "x-api-key").map(String::from));
        catalog.usual_answer(request, body)
    }))
    .await;
    let node = with_file(setup.node(""), "catalog", "credentials_file", "mirror:hush&+");
    let node = node.set("catalog", "oauth_url", format!("{}/v1/oauth/tokens", identity_provider.url));
    setup.mirror(&node.set("catalog.headers", "X-Api-Key", "hush")).await.succeeded();
    assert_eq!(identity_provider.script().tokens_issued, 1);
    assert!(identity_provider.script().calls.is_empty());

    for (name, value, words) in
        [("Authorization", "hush", "token_file"), ("a b", "hush", "valid name"), ("a", "hush\r\nb: c", "one line")]
    {
        let node = setup.node("").set("catalog.headers", name, value);
        assert!(!node.run(&["mirror", "orders", "--once"]).await.exited(2, &[words]).stderr.contains("hush"));
    }
}

#[tokio::test]
async fn a_property_that_lakekeeper_refuses_is_taken_neither_for_an_existing_table_nor_for_a_rival() {
    let mut setup = Setup::new(vendors::lakekeeper()).await;
    let refused = setup.node("[[tables]]\ntopics = 'orders'\nproperties.write.data.path = '/elsewhere'");
    for _at_creation_and_then_in_a_commit in 0..2 {
        setup.catalog.script().calls.clear();
        setup.mirror(&refused).await.exited(2, &["unsupported property: 'write.data.path'", "remove that property"]);
        assert_eq!(setup.catalog.script().calls.iter().filter(|call| *call == "refused a property").count(), 1);
        setup.mirror(&setup.node("")).await.succeeded();
    }
    setup.table().assert_offsets(0..4).await;
}

#[tokio::test]
async fn a_name_that_a_view_has_is_reported_in_the_catalogs_words() {
    let catalog =
        Catalog::default().answering(|catalog, request, body| match request.uri.path().ends_with("/tables") {
            true => (409, json!({ "error": { "message": "View with same name already exists" } })),
            false => catalog.usual_answer(request, body),
        });
    let mut setup = Setup::new(catalog).await;
    setup.mirror(&setup.node("")).await.exited(1, &["cannot create kafka.orders", "View with same name"]);
}

#[tokio::test]
async fn in_nessie_each_row_is_there_once_and_no_earlier_commit_loses_a_file() {
    let mut setup = Setup::new(vendors::nessie()).await;
    let node = setup.node(SHORT_HISTORY);
    let mut commits = Vec::new();
    for fault in [Fault::ApplyAndAnswer(504), Fault::None, Fault::ApplyLate, Fault::Refuse(409), Fault::None] {
        setup.catalog.script().faults.push_back(fault);
        setup.mirror(&node).await.succeeded();
        commits.push(setup.table());
    }
    assert_eq!(setup.table().total("data-files"), 1, "the files should have been merged");
    age(&setup.table());
    node.run(&["orphans", "kafka.orders", "--apply"]).await.exited(1, &["is in Nessie", "nessie-gc"]);
    for (table, rows) in commits.iter().zip(1..) {
        table.assert_offsets(0..rows).await;
    }
    assert!(setup.table().files("version-hint.text").is_empty());
}

#[tokio::test]
async fn in_nessie_a_first_commit_keeps_its_files_though_it_is_answered_409_and_then_hidden_by_the_next() {
    let catalog = Catalog::default().answering(|catalog, request, body| {
        let answer = vendors::answer_as_nessie(catalog, request, body);
        if answer.0 == 409 {
            catalog.add_foreign_snapshot("orders");
        }
        answer
    });
    let mut setup = Setup::new(catalog).await;
    setup.catalog.script().faults.push_back(Fault::ApplyAndAnswer(409));
    setup.mirror(&setup.node("")).await.succeeded();
    setup.table().assert_offsets([0]).await;
}

#[tokio::test]
async fn glue_gets_signed_requests_and_a_location() {
    let mut setup = Setup::new(vendors::glue("hush-secret", None)).await;
    setup.mirror(&setup.node("")).await.exited(1, &["Missing Authentication Token", "set signing_name"]);
    let wrong = setup.mirror(&signing(setup.node(""), "glue", "hush-wrong")).await.exited(1, &["does not match"]);
    assert!(!wrong.stderr.contains("hush"), "{}", wrong.stderr);

    // The name needs escaping, and the file's keys beat the environment's.
    let node = signing(setup.node("[[tables]]\ntopics = 'orders'\nname = '주문 +.orders'"), "glue", "hush-wrong");
    let keys = "aws_access_key_id = mirror\naws_secret_access_key = hush-secret";
    let node = with_file(node, "catalog", "signing_credentials_file", keys);
    setup.mirror(&node).await.exited(2, &["does not choose a table's location", "set url in [warehouse]"]);
    let warehouse = setup.lake.folder.path().join("warehouse");
    setup.mirror(&node.set("warehouse", "url", warehouse.to_str().unwrap())).await.succeeded();
    assert!(setup.table().folder().starts_with(warehouse.join("주문 +")));
    setup.table().assert_offsets(0..4).await;
}

#[tokio::test]
async fn in_glue_a_table_goes_under_its_databases_location() {
    let database = TempDir::new().unwrap();
    let mut setup = Setup::new(vendors::glue("secret", Some(format!("file://{}/", database.path().display())))).await;
    setup.mirror(&signing(setup.node(""), "glue", "secret")).await.succeeded();
    assert_eq!(setup.table().folder().parent(), Some(database.path()));
    setup.table().assert_offsets([0]).await;
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn in_s3_tables_files_are_neither_listed_nor_deleted() {
    let secret = required("AWS_SECRET_ACCESS_KEY");
    let mut setup = Setup::over(Archive::minio().await, vendors::s3_tables(&secret)).await;
    let bucket = format!("{:016x}--table-s3", rand::random::<u64>());
    s3_client(&minio_endpoint()).create_bucket().bucket(&bucket).send().await.unwrap();
    setup.catalog.script().location = format!("s3://{bucket}");
    setup.put_metadata_files().await;
    let aws = Proxy::start(&minio_endpoint()).await;
    let (forbidden, _watch) = record(&aws, |request: &Request| {
        matches!(request.op, Op::List | Op::Delete) || request.key.contains("version-hint")
    });
    let (writes, _watch) = record(&aws, proxy::on(Op::Put, ".parquet"));
    let node = setup.node(SHORT_HISTORY).env("AWS_ENDPOINT_URL_S3", &aws.endpoint());
    let node = node.set("catalog", "signing_name", "s3tables").set("catalog", "signing_region", AWS_REGION);
    let node = node.set("catalog", "warehouse", TABLE_BUCKET_ARN);
    for _ in 0..3 {
        setup.mirror(&node).await.succeeded();
    }
    assert_eq!((setup.table().total("records"), setup.table().0.snapshots().len()), (3, 1));
    node.run(&["orphans", "kafka.orders"]).await.exited(1, &["S3 Tables, which removes unused files itself"]);
    assert_eq!(forbidden.try_iter().count(), 0);
    let is_for_region = |headers: &HeaderMap| headers["authorization"].to_str().unwrap().contains(AWS_REGION);
    assert_eq!(writes.try_iter().filter(is_for_region).count(), 3);
}
