//! Commits through a REST catalog that loses replies, refuses, and hands out credentials that expire.

use std::{
    collections::BTreeSet,
    time::{SystemTime, UNIX_EPOCH},
};

use serde_json::json;

use super::{
    lake::{Lake, Table, follow},
    scripted::Scripted,
    scripted_catalog::{Catalog, Fault},
};
use crate::support::{
    archive::Archive,
    clouds::minio_session,
    kafka::log::Log,
    node::{Node, Outcome},
    wait::until,
};

struct Rest {
    lake: Lake,
    catalog: Scripted<Catalog>,
    log: Log,
}

impl Rest {
    async fn new(catalog: Catalog) -> Self {
        let lake = Lake::new().await;
        let location = format!("file://{}", lake.folder.path().display());
        Self { lake, catalog: Scripted::start(Catalog { location, ..catalog }).await, log: Log::new("orders") }
    }

    fn node(&self) -> Node {
        self.lake.node("[[tables]]\nname = 'a.b.주문 +'\ntopics = 'orders'\nformat = 'json'").set(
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
        Table(self.catalog.script().tables[&format!("주문 +{suffix}")].clone())
    }

    async fn mirror_through(&mut self, values: &[&'static str], faults: &[Fault]) -> Outcome {
        if !values.is_empty() {
            self.lake.add_values(&mut self.log, values.iter().copied()).await;
        }
        self.catalog.script().calls.clear();
        self.catalog.script().faults.extend(faults);
        let outcome = self.node().run(&["mirror", "--once"]).await;
        assert!(self.catalog.script().faults.is_empty(), "{}", outcome.stderr);
        outcome
    }

    async fn add_and_await(&mut self) {
        self.lake.add_values(&mut self.log, ["{}"]).await;
        let has_it =
            |table: &iceberg::spec::TableMetadata| Table(table.clone()).total("records") == self.log.end as u64;
        until("the row", async || self.catalog.script().tables.values().any(has_it)).await;
    }
}

#[tokio::test]
async fn whatever_becomes_of_a_commit_or_its_reply_each_row_is_there_once() {
    let mut rest = Rest::new(Catalog::default()).await;
    let applied = [504, 500, 409, 200].map(Fault::ApplyAndAnswer);
    for fault in applied.into_iter().chain([Fault::Refuse(502), Fault::Refuse(409), Fault::ApplyLate]) {
        rest.mirror_through(&["{}"], &[fault]).await.succeeded();
        rest.table("").assert_offsets(0..rest.log.end).await;
        let calls = rest.catalog.script().calls.clone();
        assert!(calls.iter().all(|call| ["load", "commit without a key"].contains(&call.as_str())), "{calls:?}");
    }
}

#[tokio::test]
async fn a_key_is_sent_again_only_with_the_same_commit_and_only_after_a_reload() {
    let mut rest = Rest::new(Catalog { honours_keys: true, ..Catalog::default() }).await;
    rest.mirror_through(&["{}"], &[Fault::Refuse(503), Fault::Refuse(409)]).await.succeeded();
    let calls = rest.catalog.script().calls.clone();
    let from_first: Vec<&String> = calls.iter().skip_while(|call| *call == "load").take(5).collect();
    let [first, reload, same, reload_again, rebuilt] = from_first[..] else { panic!("{calls:?}") };
    assert!(first == same && same != rebuilt && [reload, reload_again] == ["load"; 2], "{calls:?}");
    assert_eq!(uuid::Uuid::parse_str(&rebuilt["commit ".len()..]).unwrap().get_version_num(), 7);
}

#[tokio::test]
async fn files_are_deleted_after_a_refusal_and_kept_while_the_outcome_is_unknown() {
    let mut rest = Rest::new(Catalog::default()).await;
    rest.mirror_through(&["{}", "junk"], &[Fault::Refuse(403)]).await.exited(1, &["HTTP 403", "the script says so"]);
    assert_eq!([rest.table("").files(""), rest.table("_errors").files("")].concat(), rest.table("").files("hint.text"));

    rest.mirror_through(&[], &[Fault::Refuse(504), Fault::Refuse(403)]).await.exited(1, &["HTTP 403"]);
    assert_eq!([rest.table("").files(".parquet"), rest.table("_errors").files(".parquet")].concat().len(), 2);
}

#[tokio::test]
async fn a_bad_record_reaches_the_errors_table_once_though_its_own_commit_fails() {
    let mut rest = Rest::new(Catalog::default()).await;
    rest.mirror_through(&["{}", "junk"], &[Fault::None, Fault::Refuse(403)]).await.exited(1, &["_errors"]);
    assert_eq!((rest.table("").total("records"), rest.table("_errors").total("records")), (1, 0));
    super::upkeep::age(&rest.table("_errors"));
    let found = rest.node().run(&["orphans", "a.b.주문 +_errors", "--apply", "--json"]).await.succeeded().json();
    assert_eq!(found["orphans"], json!([]));

    rest.mirror_through(&["junk", "{}"], &[Fault::ApplyAndAnswer(504)]).await.exited(1, &["commonest causes"]);
    rest.mirror_through(&[], &[]).await.succeeded();
    rest.table("").assert_offsets([0, 3]).await;
    rest.table("_errors").assert_offsets([1, 2]).await;
}

#[tokio::test]
async fn a_token_is_renewed_before_it_expires_and_when_it_is_refused() {
    let mut rest = Rest::new(Catalog { token_seconds: Some(3600), ..Catalog::default() }).await;
    rest.lake.add_values(&mut rest.log, ["{}"]).await;
    let refused = follow(rest.node_with_login("mirror:hush-wrong"), &[]).await;
    let errors = r#"coldlog_mirror_errors_total{table="a.b.주문 +",stage="credentials"}"#;
    until("the refusal", async || refused.metric_if_any(errors).await > Some(0.0)).await;
    assert!(refused.stderr.text().contains("unauthorized_client") && !refused.stderr.text().contains("hush"));

    std::fs::write(refused.node.root().join("login"), "mirror:hush&+").unwrap();
    rest.add_and_await().await;
    assert_eq!(rest.catalog.script().tokens_issued, 1);
    rest.catalog.script().token_seconds = Some(1);
    rest.catalog.script().token.clear();
    rest.add_and_await().await;
    until("a renewal that no refusal asked for", async || rest.catalog.script().tokens_issued > 2).await;
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn vended_credentials_are_used_and_renewed_before_they_expire() {
    let mut rest = Rest::new(Catalog::default()).await;
    let (store, proxy) = Archive::behind_proxy().await;
    let sessions = [minio_session(None).await, minio_session(None).await];
    let endpoint = proxy.endpoint();
    let mut turn = 0;
    let tokens: BTreeSet<String> = sessions.iter().map(|keys| keys.session_token().unwrap().into()).collect();
    rest.catalog.script().location = format!("s3://{}/{}창고", store.bucket().name, store.bucket().prefix);
    rest.catalog.script().vend = Some(Box::new(move || {
        turn += 1;
        let keys = &sessions[turn % 2];
        let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis();
        json!({
            "s3.access-key-id": keys.access_key_id(), "s3.secret-access-key": keys.secret_access_key(),
            "s3.session-token": keys.session_token(), "s3.session-token-expires-at-ms": (now_ms + 1000).to_string(),
            "s3.endpoint": endpoint, "s3.path-style-access": "true", "client.region": "us-east-1",
        })
    }));
    proxy.forget();
    let (sender, used) = std::sync::mpsc::channel();
    let note = move |request: &crate::support::proxy::Request| {
        sender.send(request.headers["x-amz-security-token"].to_str().unwrap().to_owned()).is_err()
    };
    let _watch = proxy.always(note, crate::support::proxy::Fault::ERROR);
    let _mirror = follow(rest.node().env("AWS_ACCESS_KEY_ID", "none").env("AWS_SECRET_ACCESS_KEY", "none"), &[]).await;
    let mut seen = BTreeSet::new();
    until("both sets of keys to be used", async || {
        rest.add_and_await().await;
        seen.extend(used.try_iter());
        seen == tokens
    })
    .await;
    assert!(!store.keys("창고/주문 +/data/").await.is_empty());
}
