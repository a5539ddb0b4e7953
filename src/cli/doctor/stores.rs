//! Checks a store by sending it each kind of request, on temporary objects.

use std::future::Future;

use bytes::Bytes;
use bytesize::ByteSize;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime,
};
use coldlog_core::index::{Archive, NamedStore};
use coldlog_format::segment::layout;
use coldlog_store::{Filter, PART_BYTES, StoreFailure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{CheckStatus, Finding, remedy};

/// The number of upload parts in the large object that is used to measure throughput.
const LARGE_PARTS: usize = 4;

/// Checks one store. The first finding is always about the store's archive marker. Unless `lists_at_once`, the
/// store holds only data, and its listings may lag.
pub async fn check(archive: &Archive, named_store: &NamedStore, lists_at_once: bool) -> Vec<Finding> {
    let store = &*named_store.store;
    let mut probe = Probe { subject: subject(named_store), findings: Vec::new() };
    // Without the right marker, the location may belong to someone else, so nothing is written to it.
    if !probe.run("marker", 0, async { archive.stores.check_marker_of(named_store).await.map(drop) }).await {
        return probe.findings;
    }
    let run_id = format!("{:016x}", runtime::random());
    let key = |name| format!("{}{run_id}-{name}", layout::DOCTOR);
    let small_key = key("small");
    let large_key = key("large");
    let part: Bytes =
        (0..PART_BYTES as u64 / 8).flat_map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()).collect();
    let count_listed = async || Result::Ok(store.list(layout::DOCTOR, Filter::StartingWith(&run_id)).await?.len());

    if !probe.run("write", 0, store.put(&small_key, part.slice(..4096))).await {
        probe.run("list", 0, async { count_listed().await.map(drop) }).await;
        return probe.findings;
    }
    probe
        .run("read by range", 0, async {
            check_same_bytes(&store.read_range(&small_key, 100..300).await?, &part[100..300])
        })
        .await;
    let list = async {
        if count_listed().await? != 1 && lists_at_once {
            return Err(stale_listing("an object that was just written is not in the listing"));
        }
        Ok(())
    };
    probe.run("list", 0, list).await;
    let parts = stream::repeat(Ok(part.clone())).take(LARGE_PARTS);
    let bytes = (LARGE_PARTS * PART_BYTES) as u64;
    if probe.run("upload", bytes, store.put_parts(&large_key, parts.boxed())).await {
        let read = async |start| {
            check_same_bytes(&store.read_range(&large_key, start..start + PART_BYTES as u64).await?, &part)
        };
        let reads = stream::iter((0..bytes).step_by(PART_BYTES)).map(read);
        probe.run("download", bytes, reads.buffer_unordered(LARGE_PARTS).try_collect()).await;
    }
    let delete = async {
        tokio::try_join!(store.delete(&small_key), store.delete(&large_key))?;
        if count_listed().await.is_ok_and(|count| count > 0) && lists_at_once {
            return Err(stale_listing("an object that was just deleted is still in the listing"));
        }
        Ok(())
    };
    probe.run("delete", 0, delete).await;
    probe.findings
}

/// Returns the finding for a store that is skipped because the default store's marker check failed.
pub fn not_checked(named_store: &NamedStore) -> Vec<Finding> {
    let detail = "not checked, because the default store's marker is needed to identify the archive";
    vec![Finding::warning(&subject(named_store), "marker", detail, "fix the default store first")]
}

fn subject(named_store: &NamedStore) -> String {
    format!("store `{}`, {}", named_store.name, named_store.store)
}

fn stale_listing(message: &str) -> Error {
    Error::new(Kind::Refused, message).with_source(StoreFailure::StaleListing)
}

fn check_same_bytes(read: &[u8], written: &[u8]) -> Result<()> {
    if read != written {
        bail!(DataLoss, "the bytes that were read differ from the bytes that were written");
    }
    Ok(())
}

/// Collects the findings about one store.
struct Probe {
    subject: String,
    findings: Vec<Finding>,
}

impl Probe {
    /// Times a request and records a finding: the latency if `bytes` is 0, and the throughput otherwise. Returns true
    /// if the request succeeded.
    async fn run(&mut self, check: &'static str, bytes: u64, request: impl Future<Output = Result<()>>) -> bool {
        let started = Instant::now();
        let outcome = request.await;
        let seconds = started.elapsed().as_secs_f64();
        let ms = seconds * 1000.0;
        let rate = (bytes as f64 / seconds) as u64;
        let finding = match outcome {
            Ok(()) if bytes == 0 => {
                Finding { latency_ms: Some(ms), ..Finding::ok(&self.subject, check, format!("{ms:.1} ms")) }
            }
            Ok(()) => {
                let detail = format!("{}/s, over {}", ByteSize(rate), ByteSize(bytes));
                Finding { bytes_per_second: Some(rate), ..Finding::ok(&self.subject, check, detail) }
            }
            Err(error) => Finding::failed(&self.subject, check, &error, remedy::for_store(check, &error)),
        };
        let passed = finding.status == CheckStatus::Ok;
        self.findings.push(finding);
        passed
    }
}
