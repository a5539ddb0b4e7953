//! The conformance suite, which checks a store against the contract of the [`Store`] trait. The tests run it on every
//! back end, and `coldlog doctor --conformance` runs it on an operator's own store.

#[cfg(test)]
pub(crate) mod tests;

use std::{fmt::Debug, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    runtime,
};
use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, try_join_all},
    stream,
};

use crate::{Filter, Location, PART_BYTES, Store, StoreFailure};

const PARALLEL_REQUESTS: usize = 16;

/// One check of the suite. The checks use different keys, and expect a store that was empty before the first.
pub struct Check {
    /// A short name for reports.
    pub name: &'static str,
    function: fn(&dyn Store) -> BoxFuture<'_, Result<()>>,
}

impl Check {
    /// Runs the check, and fails with a description of the first difference from the contract.
    pub async fn run(&self, store: &dyn Store) -> Result<()> {
        (self.function)(store).await
    }
}

/// Returns the checks of everything that coldlog relies on in this kind of store.
pub fn checks_for(location: &Location) -> Vec<Check> {
    let check = |name, function| Check { name, function };
    let mut checks = vec![
        check("round trip", |store| Box::pin(objects_round_trip(store))),
        check("ranges", |store| Box::pin(ranges_are_truncated_at_the_end_of_the_object(store))),
        check("parts", |store| Box::pin(parts_join_in_order(store))),
        check("metadata", |store| Box::pin(status_reports_size_and_modification_time(store))),
        check("failed write", |store| Box::pin(a_failed_stream_leaves_no_object(store))),
        check("racing writes", |store| Box::pin(racing_writes_of_one_content_all_succeed(store))),
    ];
    if location.has_consistent_listings() {
        checks.extend([
            check("overwrite", |store| Box::pin(an_overwrite_is_atomic(store))),
            check("listing", |store| Box::pin(listings_are_one_level_deep_and_current(store))),
            check("paged listing", |store| Box::pin(a_listing_spans_pages(store))),
        ]);
    }
    // The others cannot list their unfinished uploads, or their listings lag.
    let lists_unfinished = match location {
        Location::Azure(_) => false,
        Location::Opendal(location) => location.service.is_webhdfs(),
        _ => true,
    };
    checks.extend(
        lists_unfinished
            .then(|| check("abandoned write", |store| Box::pin(an_abandoned_write_can_be_discarded(store)))),
    );
    checks
}

/// Deletes every object in the store, which must be the scratch prefix that the checks ran in.
pub async fn delete_everything(store: &dyn Store) -> Result<()> {
    let mut directories = vec![String::new()];
    while let Some(directory) = directories.pop() {
        let keys = store.list(&directory, Filter::All).await?.into_iter().map(|name| format!("{directory}{name}"));
        let (inside, objects): (Vec<_>, Vec<_>) = keys.partition(|key| key.ends_with('/'));
        directories.extend(inside);
        let delete = |key: String| async move { store.delete(&key).await };
        stream::iter(objects).map(Ok).try_for_each_concurrent(PARALLEL_REQUESTS, delete).await?;
    }
    Ok(())
}

/// Returns `length` bytes of test data that depend on `seed`.
pub(crate) fn pattern(length: usize, seed: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|index| (index + seed) as u8).collect();
    Bytes::from(period.repeat(length / period.len() + 1)).slice(..length)
}

fn parts() -> Vec<Bytes> {
    vec![pattern(PART_BYTES, 3), pattern(PART_BYTES, 4), pattern(7, 5)]
}

fn expect_equal<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    if found != expected {
        bail!(Refused, "{what} is {:.200}, but should be {:.200}", format!("{found:?}"), format!("{expected:?}"));
    }
    Ok(())
}

async fn expect_content(store: &dyn Store, key: &str, expected: &[u8]) -> Result<()> {
    if store.read(key).await? != expected {
        bail!(DataLoss, "the bytes that were read from {key} differ from the bytes that were last written");
    }
    Ok(())
}

fn expect_not_found<T>(key: &str, result: Result<T>) -> Result<()> {
    match result {
        Ok(_) => bail!(Refused, "{key} can be read, but it was deleted or never written"),
        Err(error) if error.kind == Kind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

async fn expect_listing(store: &dyn Store, directory: &str, filter: Filter<'_>, expected: &[&str]) -> Result<()> {
    let names = store.list(directory, filter).await?;
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    expect_equal(&format!("the listing of {directory} with the filter {filter:?}"), &names[..], expected)
        .map_err(|error| error.with_source(StoreFailure::StaleListing))
}

async fn objects_round_trip(store: &dyn Store) -> Result<()> {
    let longest = format!("round/_{}_/{}", ".".repeat(249), "n".repeat(230));
    for (key, body) in
        [("round/empty", Bytes::new()), ("round/_.snapshot_/a", pattern(9, 0)), (&longest, pattern(5, 1))]
    {
        expect_not_found(key, store.read(key).await)?;
        store.put(key, body.clone()).await?;
        expect_content(store, key, &body).await?;
        store.delete(key).await?;
        store.delete(key).await?;
        expect_not_found(key, store.read(key).await)?;
    }
    for _ in 0..2 {
        store.put_new("round/new", "first".into()).await?;
    }
    expect_content(store, "round/new", b"first").await
}

async fn an_overwrite_is_atomic(store: &dyn Store) -> Result<()> {
    const KEY: &str = "overwritten/a";
    let versions = [pattern(3000, 0), pattern(3000, 1), pattern(50_000, 2), pattern(20, 3)];
    store.put_new(KEY, versions[0].clone()).await?;
    for pair in versions.windows(2) {
        let (_, seen) = tokio::try_join!(store.put(KEY, pair[1].clone()), store.read(KEY))?;
        if !pair.contains(&seen) {
            bail!(DataLoss, "a read of {KEY} during a write returned neither the old bytes nor the new");
        }
        expect_content(store, KEY, &pair[1]).await?;
    }
    Ok(())
}

async fn ranges_are_truncated_at_the_end_of_the_object(store: &dyn Store) -> Result<()> {
    let body = pattern(1000, 2);
    store.put("range/a", body.clone()).await?;
    for (requested, returned) in
        [(0..1, 0..1), (10..500, 10..500), (990..2000, 990..1000), (1000..1001, 0..0), (5000..6000, 0..0)]
    {
        let download = store.retry_policy().retry(|| store.get("range/a", Some(requested.clone()))).await?;
        expect_equal("the object's size in the reply", download.object_size, 1000)?;
        let bytes = store.retry_policy().once(download.body.try_collect::<Vec<_>>()).await?.concat();
        expect_equal(&format!("the range {requested:?} of 1,000 bytes"), &bytes[..], &body[returned])?;
    }
    expect_not_found("range/b", store.read_range("range/b", 0..1).await)
}

async fn status_reports_size_and_modification_time(store: &dyn Store) -> Result<()> {
    for (key, size) in [("dated/empty", 0), ("dated/full", 100)] {
        expect_not_found(key, store.status(key).await)?;
        store.put(key, pattern(size, 0)).await?;
        let status = store.status(key).await?;
        expect_equal(&format!("the size of {key}"), status.size, size as u64)?;
        if status.modified_ms.is_none_or(|ms| ms.abs_diff(runtime::now_ms()) > 3_600_000) {
            let message =
                format!("{key} has no modification time, or one that is over an hour from this machine's time");
            return Err(Error::new(Kind::Refused, message).with_source(StoreFailure::ClockSkew));
        }
    }
    Ok(())
}

async fn an_abandoned_write_can_be_discarded(store: &dyn Store) -> Result<()> {
    for key in ["data/_a_/abandoned.log", "backup/data/1700000000000-abandoned"] {
        abandon_and_discard(store, key).await?;
    }
    Ok(())
}

async fn abandon_and_discard(store: &dyn Store, key: &str) -> Result<()> {
    let stalled = stream::iter(parts()).take(2).map(Ok).chain(stream::pending());
    let mut write = store.put_parts(key, stalled.boxed());
    let appears = async {
        loop {
            match store.list_unfinished().await? {
                found if found.is_empty() => tokio::time::sleep(Duration::from_millis(100)).await,
                found => return Ok(found),
            }
        }
    };
    let found = tokio::select! {
        ended = &mut write => return ended.and(Err(Error::new(Kind::Refused, "an upload ended before its last part"))),
        found = runtime::with_timeout(Duration::from_secs(60), appears) => found.context("listing an unfinished upload")?,
    };
    // Skip the write's clean-up, as a crash would.
    std::mem::forget(write);
    try_join_all(found.iter().map(|write| store.discard_unfinished(write))).await?;
    let left = store.list_unfinished().await?;
    let is_left = left.iter().any(|upload| found.iter().any(|discarded| discarded.key == upload.key));
    expect_equal("whether a discarded upload is still listed", is_left, false)
}

async fn parts_join_in_order(store: &dyn Store) -> Result<()> {
    for (key, parts) in [("data/three", parts()), ("data/one", vec![pattern(100, 6)])] {
        store.put_parts(key, stream::iter(parts.clone()).map(Ok).boxed()).await?;
        expect_content(store, key, &parts.concat()).await?;
    }
    Ok(())
}

async fn a_failed_stream_leaves_no_object(store: &dyn Store) -> Result<()> {
    let torn = Error::new(Kind::Invalid, "torn");
    let parts = stream::iter(parts()).take(2).map(Ok).chain(stream::iter([Err(torn)]));
    let outcome = store.put_parts("failed/a", parts.boxed()).await.map_err(|error| (error.kind, error.to_string()));
    expect_equal("the outcome of an upload whose source failed", outcome, Err((Kind::Invalid, "torn".into())))?;
    expect_not_found("failed/a", store.read("failed/a").await)?;
    expect_listing(store, "failed/", Filter::All, &[]).await
}

async fn racing_writes_of_one_content_all_succeed(store: &dyn Store) -> Result<()> {
    try_join_all((0..8).map(|_| store.put("race/small", pattern(100, 8)))).await?;
    expect_content(store, "race/small", &pattern(100, 8)).await?;
    try_join_all((0..2).map(|_| store.put_parts("race/large", stream::iter(parts()).map(Ok).boxed()))).await?;
    expect_content(store, "race/large", &parts().concat()).await
}

async fn listings_are_one_level_deep_and_current(store: &dyn Store) -> Result<()> {
    for key in ["list/a1", "list/a2", "list/b1", "list/c/d", "listless/e"] {
        store.put(key, Bytes::new()).await?;
    }
    expect_listing(store, "list/", Filter::All, &["a1", "a2", "b1", "c/"]).await?;
    expect_listing(store, "list/", Filter::StartingWith("a"), &["a1", "a2"]).await?;
    expect_listing(store, "list/", Filter::After("a2"), &["b1", "c/"]).await?;
    expect_listing(store, "never/written/", Filter::All, &[]).await?;
    store.delete("list/a2").await?;
    expect_listing(store, "list/", Filter::All, &["a1", "b1", "c/"]).await
}

async fn a_listing_spans_pages(store: &dyn Store) -> Result<()> {
    let names: Vec<String> = (0..1010).map(|index| format!("{index:04}")).collect();
    let put = |name: String| async move { store.put(&format!("pages/{name}"), Bytes::new()).await };
    stream::iter(names.clone()).map(Ok).try_for_each_concurrent(PARALLEL_REQUESTS, put).await?;
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    expect_listing(store, "pages/", Filter::All, &names).await?;
    expect_listing(store, "pages/", Filter::After("0004"), &names[5..]).await
}
