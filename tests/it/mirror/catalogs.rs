//! Tests the mirror against mocks of Polaris, Lakekeeper, Nessie, Glue and S3 Tables, and tests which endpoint and
//! credentials it uses for a table's files.

use std::{fs, sync::mpsc};

use http::HeaderMap;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    fixture::{MirrorFixture, Table},
    imitated_catalogs::{self, AWS_REGION, TABLE_BUCKET_ARN},
    maintenance::backdate_files,
    mock_catalog::{Fault, MockCatalog},
    mock_server::{MockServer, header},
};
use crate::support::{
    archive::{Archive, minio_endpoint, required_env, s3_client},
    clouds::{minio_session, s3_login},
    kafka::log::Log,
    node::{Node, Outcome},
    proxy::{self, Injection, Op, Proxy, Request},
};

const SHORT_HISTORY: &str = "[[tables]]\ntopics = 'orders'\nproperties.history.expire.max-snapshot-age-ms = 0\n\
    properties.history.expire.min-snapshots-to-keep = 1\nproperties.gc.enabled = true";

/// A mirror fixture with a mock REST catalog in place of SQLite, and the log of the topic `orders`.
pub struct RestFixture {
    pub fixture: MirrorFixture,
    pub catalog: MockServer<MockCatalog>,
    pub log: Log,
}

impl RestFixture {
    pub async fn new(catalog: MockCatalog) -> Self {
        Self::with_archive(Archive::directory().await, catalog).await
    }

    async fn with_archive(archive: Archive, catalog: MockCatalog) -> Self {
        let fixture = MirrorFixture { sidecar: archive.sidecar().await, archive, dir: TempDir::new().unwrap() };
        let location = format!("file://{}", fixture.dir.path().display());
        Self { fixture, catalog: MockServer::start(MockCatalog { location, ..catalog }).await, log: Log::new("orders") }
    }

    pub fn node(&self, tables: &str) -> Node {
        self.fixture.node(tables).set("catalog", "url", self.catalog.url.as_str())
    }

    /// Archives one more record, and runs the mirror once.
    pub async fn mirror(&mut self, node: &Node) -> Outcome {
        self.fixture.add(&mut self.log, 1).await;
        node.run(&["mirror", "orders", "--once"]).await
    }

    pub fn table(&self) -> Table {
        Table(self.catalog.handler().tables["orders"].clone())
    }

    /// Creates empty metadata files in MinIO. The mock catalog keeps its metadata in memory, but the mirror looks for
    /// the file to check that it has the right server.
    async fn put_metadata_files(&self) {
        let location = self.catalog.handler().location.clone();
        let (bucket, prefix) = location.trim_start_matches("s3://").split_once('/').unwrap_or((&location[5..], ""));
        let client = s3_client(&minio_endpoint());
        for version in 0..20 {
            let key = format!("{prefix}/orders/metadata/{version:05}.metadata.json");
            client.put_object().bucket(bucket).key(key.trim_start_matches('/')).send().await.unwrap();
        }
    }

    /// Makes the catalog create new tables under `lake/` in this store.
    fn keep_tables_in(&self, store: &Archive) {
        self.catalog.handler().location = format!("s3://{}/{}lake", store.bucket().name, store.bucket().prefix);
    }
}

/// Writes `text` to a file, and points the setting `key` in the section `table` at that file.
pub fn with_setting_file(node: Node, table: &str, key: &str, text: &str) -> Node {
    fs::write(node.root().join(key), text).unwrap();
    node.set(table, key, key)
}

/// Configures the node to sign catalog requests with SigV4 for the service `name`.
pub fn with_sigv4(node: Node, name: &str, secret: &str) -> Node {
    let node = node.set("catalog", "signing_name", name).set("catalog", "signing_region", AWS_REGION);
    node.env("AWS_ACCESS_KEY_ID", "mirror").env("AWS_SECRET_ACCESS_KEY", secret).env("AWS_SESSION_TOKEN", "hush-token")
}

/// Records the headers of each matching request that passes through the proxy.
fn record_headers(proxy: &Proxy, matcher: impl proxy::Matcher) -> (mpsc::Receiver<HeaderMap>, Injection) {
    let (sender, receiver) = mpsc::channel();
    let recorder = move |request: &Request| matcher(request) && sender.send(request.headers.clone()).is_err();
    (receiver, proxy.always(recorder, proxy::Fault::ERROR))
}

/// Makes the catalog vend these storage properties with each table.
fn set_vended_properties(catalog: &MockServer<MockCatalog>, properties: Value) {
    catalog.handler().vended_properties = Some(Box::new(move || properties.clone()));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn with_vended_credentials_a_table_uses_the_catalogs_encryption_and_not_the_archives_endpoint_or_key() {
    let (archive, archive_proxy) = Archive::behind_proxy().await;
    let mut rest = RestFixture::with_archive(archive, MockCatalog::default()).await;
    rest.keep_tables_in(&rest.fixture.archive);
    // This proxy stands in for AWS's default endpoint, which a catalog does not name.
    let default_endpoint = Proxy::start(&minio_endpoint()).await;
    let node = rest.node("").env("AWS_ENDPOINT_URL_S3", &default_endpoint.endpoint());
    let node = node.set("stores.default", "server_side_encryption", "sse-kms");
    let node = node.set("stores.default", "kms_key_id", "archive-key");
    let (misdirected, _recording) = record_headers(&archive_proxy, proxy::any("lake/"));
    let (writes, _recording) = record_headers(&default_endpoint, proxy::on(Op::Put, "lake/"));
    let keys = minio_session(None).await;
    for key in [None, Some("coldlog-test")] {
        let properties = json!({
            "s3.access-key-id": keys.access_key_id(), "s3.secret-access-key": keys.secret_access_key(),
            "s3.session-token": keys.session_token(), "client.region": "us-east-1",
            "s3.sse.type": key.map_or("none", |_| "kms"), "s3.sse.key": key.unwrap_or_default(),
        });
        set_vended_properties(&rest.catalog, properties);
        if key.is_none() {
            rest.mirror(&node).await.exited(1, &["cannot find the table's metadata"]);
            assert_eq!(writes.try_iter().count(), 0);
            rest.put_metadata_files().await;
        }
        rest.mirror(&node).await.succeeded();
        let writes: Vec<HeaderMap> = writes.try_iter().collect();
        assert!(writes.len() >= 3);
        for headers in writes {
            let sent = |name| headers.get(name).map(|value| value.to_str().unwrap());
            assert_eq!(sent("x-amz-server-side-encryption"), key.map(|_| "aws:kms"));
            assert_eq!(sent("x-amz-server-side-encryption-aws-kms-key-id"), key);
        }
    }
    assert_eq!((misdirected.try_iter().count(), rest.table().total("records")), (0, 3));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn without_vended_credentials_nothing_is_written_to_the_archives_server_unless_it_has_the_table() {
    let mut rest = RestFixture::with_archive(Archive::minio().await, MockCatalog::default()).await;
    rest.keep_tables_in(&rest.fixture.archive);
    rest.mirror(&rest.node(""))
        .await
        .exited(1, &["cannot find the table's metadata", "set url, endpoint and credentials_file in [warehouse]"]);
    rest.fixture.archive.assert_no("lake/").await;

    let tables_server = Proxy::start(&minio_endpoint()).await;
    let node = rest.node("").set("warehouse", "url", rest.catalog.handler().location.as_str());
    let (writes, _recording) = record_headers(&tables_server, proxy::on(Op::Put, ".parquet"));
    rest.mirror(&node.set("warehouse", "endpoint", tables_server.endpoint())).await.succeeded();
    assert_eq!((writes.try_iter().count(), rest.table().total("records")), (1, 2));
}

#[tokio::test]
#[ignore = "needs fake-gcs-server"]
async fn a_vended_gcs_token_is_sent_with_every_request() {
    let mut rest = RestFixture::new(MockCatalog::default()).await;
    let gcs = Proxy::start(&required_env("STORAGE_EMULATOR_HOST")).await;
    rest.catalog.handler().location =
        format!("gs://{}/{:x}", required_env("COLDLOG_TEST_GCS_BUCKET"), rand::random::<u64>());
    set_vended_properties(
        &rest.catalog,
        json!({ "gcs.oauth2.token": "ya29.vended", "gcs.service.host": gcs.endpoint() }),
    );
    let (requests, _recording) = record_headers(&gcs, proxy::any(""));
    // The variable keeps a mirror that ignored the token from looking for Google's metadata service.
    let node = rest.node("").env("STORAGE_EMULATOR_HOST", &required_env("STORAGE_EMULATOR_HOST"));
    rest.mirror(&node).await.succeeded();
    let requests: Vec<HeaderMap> = requests.try_iter().collect();
    assert!(requests.len() >= 3 && requests.iter().all(|headers| headers["authorization"] == "Bearer ya29.vended"));
    assert_eq!(rest.table().total("records"), 1);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_catalog_that_offers_only_remote_signing_is_refused_until_the_warehouse_has_credentials() {
    let mut rest = RestFixture::new(imitated_catalogs::lakekeeper()).await;
    let store = Archive::minio().await;
    rest.keep_tables_in(&store);
    let node = rest.node("").set("warehouse", "url", rest.catalog.handler().location.as_str());
    let node = node.set("warehouse", "endpoint", minio_endpoint());
    rest.mirror(&node).await.exited(1, &["only remote signing", "vended_credentials = false"]);
    store.assert_no("lake/").await;

    let keys = s3_login(&minio_session(None).await).text;
    let node =
        with_setting_file(node, "warehouse", "credentials_file", &keys).set("catalog", "vended_credentials", false);
    rest.mirror(&node).await.succeeded();
    assert_eq!((rest.table().total("records"), store.keys(".parquet").await.len()), (2, 1));
}

#[tokio::test]
async fn polaris_errors_explain_how_to_fix_a_missing_realm_and_a_store_without_sts() {
    let mut rest = RestFixture::new(imitated_catalogs::polaris()).await;
    let node = with_setting_file(rest.node(""), "catalog", "credentials_file", "mirror:hush&+");
    rest.mirror(&node).await.exited(1, &["Missing or invalid realm", "headers.Polaris-Realm"]);
    let node = node.set("catalog.headers", "Polaris-Realm", "lake");
    rest.mirror(&node).await.exited(1, &["no credentials are available", "vended_credentials = false"]);
    rest.mirror(&node.set("catalog", "vended_credentials", false)).await.succeeded();
    rest.table().assert_offsets(0..3).await;
}

#[tokio::test]
async fn extra_headers_are_not_sent_to_other_servers_or_shown_in_errors() {
    let only_with_key =
        |catalog: &mut MockCatalog, request: &http::request::Parts, body| match header(request, "x-api-key") {
            Some("hush") => catalog.default_response(request, body),
            _ => (400, Value::Null),
        };
    let mut rest = RestFixture::new(MockCatalog::default().with_handler(only_with_key)).await;
    let identity_provider = MockServer::start(MockCatalog::default().with_handler(|catalog, request, body| {
        catalog.calls.extend(header(request, "x-api-key").map(String::from));
        catalog.default_response(request, body)
    }))
    .await;
    let node = with_setting_file(rest.node(""), "catalog", "credentials_file", "mirror:hush&+");
    let node = node.set("catalog", "oauth_url", format!("{}/v1/oauth/tokens", identity_provider.url));
    rest.mirror(&node.set("catalog.headers", "X-Api-Key", "hush")).await.succeeded();
    assert_eq!(identity_provider.handler().tokens_issued, 1);
    assert!(identity_provider.handler().calls.is_empty());

    for (name, value, words) in
        [("Authorization", "hush", "token_file"), ("a b", "hush", "valid name"), ("a", "hush\r\nb: c", "one line")]
    {
        let node = rest.node("").set("catalog.headers", name, value);
        assert!(!node.run(&["mirror", "orders", "--once"]).await.exited(2, &[words]).stderr.contains("hush"));
    }
}

#[tokio::test]
async fn a_property_that_lakekeeper_rejects_is_not_mistaken_for_an_existing_table_or_a_commit_conflict() {
    let mut rest = RestFixture::new(imitated_catalogs::lakekeeper()).await;
    let refused = rest.node("[[tables]]\ntopics = 'orders'\nproperties.write.data.path = '/elsewhere'");
    for _at_creation_and_then_in_a_commit in 0..2 {
        rest.catalog.handler().calls.clear();
        rest.mirror(&refused).await.exited(2, &["unsupported property: 'write.data.path'", "remove that property"]);
        assert_eq!(rest.catalog.handler().calls.iter().filter(|call| *call == "refused a property").count(), 1);
        rest.mirror(&rest.node("")).await.succeeded();
    }
    rest.table().assert_offsets(0..4).await;
}

#[tokio::test]
async fn a_name_clash_with_a_view_is_reported_with_the_catalogs_message() {
    let catalog =
        MockCatalog::default().with_handler(|catalog, request, body| match request.uri.path().ends_with("/tables") {
            true => (409, json!({ "error": { "message": "View with same name already exists" } })),
            false => catalog.default_response(request, body),
        });
    let mut rest = RestFixture::new(catalog).await;
    rest.mirror(&rest.node("")).await.exited(1, &["cannot create kafka.orders", "View with same name"]);
}

#[tokio::test]
async fn in_nessie_each_row_is_written_once_and_earlier_commits_keep_their_files() {
    let mut rest = RestFixture::new(imitated_catalogs::nessie()).await;
    let node = rest.node(SHORT_HISTORY);
    let mut commits = Vec::new();
    for fault in [Fault::ApplyAndRespond(504), Fault::None, Fault::ApplyLate, Fault::Refuse(409), Fault::None] {
        rest.catalog.handler().faults.push_back(fault);
        rest.mirror(&node).await.succeeded();
        commits.push(rest.table());
    }
    assert_eq!(rest.table().total("data-files"), 1, "the files should have been merged");
    backdate_files(&rest.table());
    node.run(&["orphans", "kafka.orders", "--apply"]).await.exited(1, &["is in Nessie", "nessie-gc"]);
    for (table, rows) in commits.iter().zip(1..) {
        table.assert_offsets(0..rows).await;
    }
    assert!(rest.table().files("version-hint.text").is_empty());
}

#[tokio::test]
async fn in_nessie_an_applied_first_commit_keeps_its_files_when_it_gets_a_409_and_a_later_commit_hides_it() {
    let catalog = MockCatalog::default().with_handler(|catalog, request, body| {
        let answer = imitated_catalogs::respond_as_nessie(catalog, request, body);
        if answer.0 == 409 {
            catalog.add_foreign_snapshot("orders");
        }
        answer
    });
    let mut rest = RestFixture::new(catalog).await;
    rest.catalog.handler().faults.push_back(Fault::ApplyAndRespond(409));
    rest.mirror(&rest.node("")).await.succeeded();
    rest.table().assert_offsets([0]).await;
}

#[tokio::test]
async fn requests_to_glue_are_signed_and_include_a_table_location() {
    let mut rest = RestFixture::new(imitated_catalogs::glue("hush-secret", None)).await;
    rest.mirror(&rest.node("")).await.exited(1, &["Missing Authentication Token", "set signing_name"]);
    let wrong = rest.mirror(&with_sigv4(rest.node(""), "glue", "hush-wrong")).await.exited(1, &["does not match"]);
    assert!(!wrong.stderr.contains("hush"), "{}", wrong.stderr);

    // The table name needs escaping, and the keys in the file take precedence over those in the environment.
    let node = with_sigv4(rest.node("[[tables]]\ntopics = 'orders'\nname = '주문 +.orders'"), "glue", "hush-wrong");
    let keys = "aws_access_key_id = mirror\naws_secret_access_key = hush-secret";
    let node = with_setting_file(node, "catalog", "signing_credentials_file", keys);
    rest.mirror(&node).await.exited(2, &["does not choose a table's location", "set url in [warehouse]"]);
    let warehouse = rest.fixture.dir.path().join("warehouse");
    rest.mirror(&node.set("warehouse", "url", warehouse.to_str().unwrap())).await.succeeded();
    assert!(rest.table().dir().starts_with(warehouse.join("주문 +")));
    rest.table().assert_offsets(0..4).await;
}

#[tokio::test]
async fn in_glue_a_table_goes_under_its_databases_location() {
    let database = TempDir::new().unwrap();
    let mut rest =
        RestFixture::new(imitated_catalogs::glue("secret", Some(format!("file://{}/", database.path().display()))))
            .await;
    rest.mirror(&with_sigv4(rest.node(""), "glue", "secret")).await.succeeded();
    assert_eq!(rest.table().dir().parent(), Some(database.path()));
    rest.table().assert_offsets([0]).await;
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn in_s3_tables_files_are_neither_listed_nor_deleted() {
    let secret = required_env("AWS_SECRET_ACCESS_KEY");
    let mut rest = RestFixture::with_archive(Archive::minio().await, imitated_catalogs::s3_tables(&secret)).await;
    let bucket = format!("{:016x}--table-s3", rand::random::<u64>());
    s3_client(&minio_endpoint()).create_bucket().bucket(&bucket).send().await.unwrap();
    rest.catalog.handler().location = format!("s3://{bucket}");
    rest.put_metadata_files().await;
    let aws = Proxy::start(&minio_endpoint()).await;
    let (forbidden, _recording) = record_headers(&aws, |request: &Request| {
        matches!(request.op, Op::List | Op::Delete) || request.key.contains("version-hint")
    });
    let (writes, _recording) = record_headers(&aws, proxy::on(Op::Put, ".parquet"));
    let node = rest.node(SHORT_HISTORY).env("AWS_ENDPOINT_URL_S3", &aws.endpoint());
    let node = node.set("catalog", "signing_name", "s3tables").set("catalog", "signing_region", AWS_REGION);
    let node = node.set("catalog", "warehouse", TABLE_BUCKET_ARN);
    for _ in 0..3 {
        rest.mirror(&node).await.succeeded();
    }
    assert_eq!((rest.table().total("records"), rest.table().0.snapshots().len()), (3, 1));
    node.run(&["orphans", "kafka.orders"]).await.exited(1, &["S3 Tables, which removes unused files itself"]);
    assert_eq!(forbidden.try_iter().count(), 0);
    let is_for_region = |headers: &HeaderMap| headers["authorization"].to_str().unwrap().contains(AWS_REGION);
    assert_eq!(writes.try_iter().filter(is_for_region).count(), 3);
}
