//! Puts a store through each kind of request, on objects of its own.

use std::future::Future;

use bytes::Bytes;
use bytesize::ByteSize;
use coldlog_common::{
    error::{Result, bail},
    runtime,
};
use coldlog_core::index::{Archive, Site};
use coldlog_format::segment::layout;
use coldlog_store::{Filter, PART_BYTES};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{Finding, Status, remedy};

const LARGE_PARTS: usize = 4;

/// The first finding is that of the marker.
pub async fn check(archive: &Archive, site: &Site) -> Vec<Finding> {
    let store = &*site.store;
    let mut probe = Probe { subject: subject(site), findings: Vec::new() };
    // Writing to a place that is not the archive's would litter it.
    if !probe.time("marker", 0, async { archive.check_site(site).await.map(drop) }).await {
        return probe.findings;
    }
    let run = format!("{:016x}", runtime::random());
    let key = |name| format!("{}{run}-{name}", layout::DOCTOR);
    let small_key = key("small");
    let large_key = key("large");
    let part: Bytes =
        (0..PART_BYTES as u64 / 8).flat_map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()).collect();
    let listed = async || Result::Ok(store.list(layout::DOCTOR, Filter::StartingWith(&run)).await?.len());

    if !probe.time("write", 0, store.put(&small_key, part.slice(..4096))).await {
        probe.time("list", 0, async { listed().await.map(drop) }).await;
        return probe.findings;
    }
    probe
        .time("read by range", 0, async { same(&store.read_range(&small_key, 100..300).await?, &part[100..300]) })
        .await;
    let list = async {
        if listed().await? != 1 {
            bail!(Refused, "an object that was just written is not in the listing");
        }
        Ok(())
    };
    probe.time("list", 0, list).await;
    let parts = stream::repeat(Ok(part.clone())).take(LARGE_PARTS);
    let bytes = (LARGE_PARTS * PART_BYTES) as u64;
    if probe.time("upload", bytes, store.put_parts(&large_key, parts.boxed())).await {
        let read = async |start| same(&store.read_range(&large_key, start..start + PART_BYTES as u64).await?, &part);
        let reads = stream::iter((0..bytes).step_by(PART_BYTES)).map(read);
        probe.time("download", bytes, reads.buffer_unordered(LARGE_PARTS).try_collect()).await;
    }
    let delete = async {
        tokio::try_join!(store.delete(&small_key), store.delete(&large_key))?;
        if listed().await.is_ok_and(|left| left > 0) {
            bail!(Refused, "an object that was just deleted is still in the listing");
        }
        Ok(())
    };
    probe.time("delete", 0, delete).await;
    probe.findings
}

pub fn not_checked(site: &Site) -> Vec<Finding> {
    let detail = "not checked, since only the default store says which archive this is";
    vec![Finding::warning(&subject(site), "marker", detail.to_owned(), "mend the default store first")]
}

fn subject(site: &Site) -> String {
    format!("store `{}`, {}", site.name, site.store)
}

fn same(read: &[u8], written: &[u8]) -> Result<()> {
    if read != written {
        bail!(DataLoss, "other bytes came back than were written");
    }
    Ok(())
}

struct Probe {
    subject: String,
    findings: Vec<Finding>,
}

impl Probe {
    /// With `bytes`, the finding is a rate.
    async fn time(&mut self, check: &'static str, bytes: u64, request: impl Future<Output = Result<()>>) -> bool {
        let began = Instant::now();
        let outcome = request.await;
        let seconds = began.elapsed().as_secs_f64();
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
        let passed = finding.status == Status::Ok;
        self.findings.push(finding);
        passed
    }
}
