//! Tests commits through a REST catalog that loses replies, rejects requests, and issues credentials that expire.

use std::{
    collections::BTreeSet,
    time::{SystemTime, UNIX_EPOCH},
};

use serde_json::json;

use super::{
    fixture::{MirrorFixture, Table, start_mirror},
    mock_catalog::{Fault, MockCatalog},
    mock_server::MockServer,
};
use crate::support::{
    archive::Archive,
    clouds::minio_session,
    kafka::log::Log,
    node::{Node, Outcome},
    wait::until,
};

/// A mirror fixture with a mock REST catalog, and a JSON table whose name needs escaping.
struct CommitFixture {
    fixture: MirrorFixture,
    catalog: MockServer<MockCatalog>,
    log: Log,
}

impl CommitFixture {
    async fn new(catalog: MockCatalog) -> Self {
        let fixture = MirrorFixture::new().await;
        let location = format!("file://{}", fixture.dir.path().display());
        Self { fixture, catalog: MockServer::start(MockCatalog { location, ..catalog }).await, log: Log::new("orders") }
    }

    fn node(&self) -> Node {
        self.fixture.node("[[tables]]\nname = 'a.b.주문 +'\ntopics = 'orders'\nformat = 'json'").set(
            "catalog",
            "url",
            self.catalog.url.as_str(),
        )
    }

    fn node_with_login(&self, login: &str) -> Node {
        let node = self.node().set("catalog", "credentials_file", "login");
        std::fs::write(node.root().join("login"), login).unwrap();
        node
    }

    fn table(&self, suffix: &str) -> Table {
        Table(self.catalog.handler().tables[&format!("주문 +{suffix}")].clone())
    }

    /// Archives the values, and runs the mirror once while the catalog injects these faults.
    async fn mirror_with_faults(&mut self, values: &[&'static str], faults: &[Fault]) -> Outcome {
        if !values.is_empty() {
            self.fixture.add_values(&mut self.log, values.iter().copied()).await;
        }
        self.catalog.handler().calls.clear();
        self.catalog.handler().faults.extend(faults);
        let outcome = self.node().run(&["mirror", "--once"]).await;
        assert!(self.catalog.handler().faults.is_empty(), "{}", outcome.stderr);
        outcome
    }

    async fn add_and_await(&mut self) {
        self.fixture.add_values(&mut self.log, ["{}"]).await;
        let has_row =
            |table: &iceberg::spec::TableMetadata| Table(table.clone()).total("records") == self.log.end as u64;
        until("the row", async || self.catalog.handler().tables.values().any(has_row)).await;
    }
}

#[tokio::test]
async fn each_row_is_written_once_when_a_commit_fails_or_its_reply_is_lost() {
    let mut rest = CommitFixture::new(MockCatalog::default()).await;
    let applied = [504, 500, 409, 200].map(Fault::ApplyAndRespond);
    for fault in applied.into_iter().chain([Fault::Refuse(502), Fault::Refuse(409), Fault::ApplyLate]) {
        rest.mirror_with_faults(&["{}"], &[fault]).await.succeeded();
        rest.table("").assert_offsets(0..rest.log.end).await;
        let calls = rest.catalog.handler().calls.clone();
        assert!(calls.iter().all(|call| ["load", "commit without a key"].contains(&call.as_str())), "{calls:?}");
    }
}

#[tokio::test]
async fn an_idempotency_key_is_reused_only_for_the_same_commit_and_after_a_reload() {
    let mut rest = CommitFixture::new(MockCatalog { supports_idempotency_keys: true, ..MockCatalog::default() }).await;
    rest.mirror_with_faults(&["{}"], &[Fault::Refuse(503), Fault::Refuse(409)]).await.succeeded();
    let calls = rest.catalog.handler().calls.clone();
    let from_first: Vec<&String> = calls.iter().skip_while(|call| *call == "load").take(5).collect();
    let [first, reload, same, reload_again, new_commit] = from_first[..] else { panic!("{calls:?}") };
    assert!(first == same && same != new_commit && [reload, reload_again] == ["load"; 2], "{calls:?}");
    assert_eq!(uuid::Uuid::parse_str(&new_commit["commit ".len()..]).unwrap().get_version_num(), 7);
}

#[tokio::test]
async fn files_are_deleted_after_a_rejected_commit_and_kept_while_the_outcome_is_unknown() {
    let mut rest = CommitFixture::new(MockCatalog::default()).await;
    rest.mirror_with_faults(&["{}", "junk"], &[Fault::Refuse(403)])
        .await
        .exited(1, &["HTTP 403", "the script says so"]);
    assert_eq!([rest.table("").files(""), rest.table("_errors").files("")].concat(), rest.table("").files("hint.text"));

    rest.mirror_with_faults(&[], &[Fault::Refuse(504), Fault::Refuse(403)]).await.exited(1, &["HTTP 403"]);
    assert_eq!([rest.table("").files(".parquet"), rest.table("_errors").files(".parquet")].concat().len(), 2);
}

#[tokio::test]
async fn a_bad_record_reaches_the_dead_letter_table_once_even_if_that_tables_commit_fails() {
    let mut rest = CommitFixture::new(MockCatalog::default()).await;
    rest.mirror_with_faults(&["{}", "junk"], &[Fault::None, Fault::Refuse(403)]).await.exited(1, &["_errors"]);
    assert_eq!((rest.table("").total("records"), rest.table("_errors").total("records")), (1, 0));
    super::maintenance::backdate_files(&rest.table("_errors"));
    let found = rest.node().run(&["orphans", "a.b.주문 +_errors", "--apply", "--json"]).await.succeeded().json();
    assert_eq!(found["orphans"], json!([]));

    rest.mirror_with_faults(&["junk", "{}"], &[Fault::ApplyAndRespond(504)]).await.exited(1, &["most frequent causes"]);
    rest.mirror_with_faults(&[], &[]).await.succeeded();
    rest.table("").assert_offsets([0, 3]).await;
    rest.table("_errors").assert_offsets([1, 2]).await;
}

#[tokio::test]
async fn a_token_is_renewed_before_it_expires_and_when_it_is_refused() {
    let mut rest = CommitFixture::new(MockCatalog { token_seconds: Some(3600), ..MockCatalog::default() }).await;
    rest.fixture.add_values(&mut rest.log, ["{}"]).await;
    let refused = start_mirror(rest.node_with_login("mirror:hush-wrong"), &[]).await;
    let errors = r#"coldlog_mirror_errors_total{table="a.b.주문 +",stage="credentials"}"#;
    until("the refusal", async || refused.metric_if_any(errors).await > Some(0.0)).await;
    assert!(refused.stderr.text().contains("unauthorized_client") && !refused.stderr.text().contains("hush"));

    std::fs::write(refused.node.root().join("login"), "mirror:hush&+").unwrap();
    rest.add_and_await().await;
    assert_eq!(rest.catalog.handler().tokens_issued, 1);
    rest.catalog.handler().token_seconds = Some(1);
    rest.catalog.handler().token.clear();
    rest.add_and_await().await;
    until("a token renewal that no 401 caused", async || rest.catalog.handler().tokens_issued > 2).await;
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn vended_credentials_are_used_and_renewed_before_they_expire() {
    let mut rest = CommitFixture::new(MockCatalog::default()).await;
    let (store, proxy) = Archive::behind_proxy().await;
    let sessions = [minio_session(None).await, minio_session(None).await];
    let endpoint = proxy.endpoint();
    let mut turn = 0;
    let tokens: BTreeSet<String> = sessions.iter().map(|keys| keys.session_token().unwrap().into()).collect();
    rest.catalog.handler().location = format!("s3://{}/{}창고", store.bucket().name, store.bucket().prefix);
    rest.catalog.handler().vended_properties = Some(Box::new(move || {
        turn += 1;
        let keys = &sessions[turn % 2];
        let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis();
        json!({
            "s3.access-key-id": keys.access_key_id(), "s3.secret-access-key": keys.secret_access_key(),
            "s3.session-token": keys.session_token(), "s3.session-token-expires-at-ms": (now_ms + 1000).to_string(),
            "s3.endpoint": endpoint, "s3.path-style-access": "true", "client.region": "us-east-1",
        })
    }));
    proxy.reset_traffic();
    let (sender, used) = std::sync::mpsc::channel();
    let recorder = move |request: &crate::support::proxy::Request| {
        sender.send(request.headers["x-amz-security-token"].to_str().unwrap().to_owned()).is_err()
    };
    let _recording = proxy.always(recorder, crate::support::proxy::Fault::ERROR);
    let _mirror =
        start_mirror(rest.node().env("AWS_ACCESS_KEY_ID", "none").env("AWS_SECRET_ACCESS_KEY", "none"), &[]).await;
    let mut seen = BTreeSet::new();
    until("both sets of keys to be used", async || {
        rest.add_and_await().await;
        seen.extend(used.try_iter());
        seen == tokens
    })
    .await;
    assert!(!store.keys("창고/주문 +/data/").await.is_empty());
}
