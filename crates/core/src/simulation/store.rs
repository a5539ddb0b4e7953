//! One process's client for one simulated store, with fault injection.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result, bail};
use coldlog_format::segment::{IndexName, PartitionFact};
use coldlog_store::{Chunks, Download, Filter, NameVisitor, RetryPolicy, Store};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Bug,
    invariants::{Environment, EnvironmentState, StoredObject},
    random::{millis, one_in, within},
};

const NAMES_PER_PAGE: usize = 12;
/// The delay of a late request. It can be far longer than a request's deadline, and is far below the grace period.
const LATE_MS: Range<i64> = 0..120_000;

pub struct SimulatedStore {
    pub environment: Arc<Environment>,
    pub number: usize,
    /// Cancelled when the process crashes.
    pub crashed: CancellationToken,
}

impl SimulatedStore {
    /// Sends a request, possibly with a fault. A request that was sent takes effect even if its caller has stopped
    /// waiting.
    async fn request<T: Send + 'static>(
        &self,
        effect: impl Fn(&mut EnvironmentState) -> T + Clone + Send + 'static,
    ) -> Result<T> {
        if self.crashed.is_cancelled() {
            return std::future::pending().await;
        }
        let send = |delay: Duration| {
            let environment = self.environment.clone();
            let effect = effect.clone();
            tokio::spawn(async move {
                sleep(delay).await;
                effect(&mut environment.state.lock())
            })
        };
        let odds = self.environment.state.lock().fault_odds;
        let fault = if odds > 0 && one_in(odds) { within(0..12) } else { -1 };
        self.environment.state.lock().trace(fault);
        match fault {
            // Faults 0 to 2 fail without any effect, 3 and 4 deliver a late duplicate, and 5 crashes the process.
            0 | 1 => bail!(Unavailable, "refused before acting"),
            2 => {
                sleep(millis(0..3000)).await;
                bail!(Unavailable, "slow down")
            }
            3 | 4 => drop(send(millis(LATE_MS))),
            5 => self.crashed.cancel(),
            _ => {}
        }
        // Faults 6 to 8 delay the request, and faults 9 to 11 lose its reply. -1 means no fault.
        let reply = send(millis(if matches!(fault, 6..=8) { LATE_MS } else { 1..50 })).await.unwrap();
        sleep(millis(0..20)).await;
        if fault > 8 || self.crashed.is_cancelled() {
            bail!(Unavailable, "the reply was lost");
        }
        Ok(reply)
    }

    /// Writes or deletes an object, unless the planted bug drops this write.
    async fn write(&self, key: &str, body: Option<Bytes>) -> Result<()> {
        let number = self.number;
        let name = key.to_owned();
        let effect = move |state: &mut EnvironmentState| state.write(number, &name, body.clone());
        let fact = match key.rsplit('/').next().and_then(IndexName::parse) {
            Some(IndexName::Fact(fact)) => Some(fact),
            _ => None,
        };
        match self.environment.bug {
            Some(Bug::DeleteWithNoTombstone) if key.ends_with(".gone") => {}
            Some(Bug::FoldedSegmentIsNotIndexed) if key.starts_with("index/_backed-up") && key.ends_with(".live") => {}
            Some(Bug::TrimWithNoLogStart) if key.contains("/start-") => {}
            Some(Bug::LogStartIgnoresEpochs) if matches!(fact, Some(PartitionFact::Trim(_))) => {}
            Some(Bug::ElectionIsNotRecorded) if matches!(fact, Some(PartitionFact::Epoch { .. })) => {}
            Some(Bug::KafkaStartIsNotRecorded) if matches!(fact, Some(PartitionFact::KafkaStart(_))) => {}
            Some(Bug::LogVersionIsNotRecorded) if matches!(fact, Some(PartitionFact::Version { .. })) => {}
            _ => return self.retry_policy().retry(|| self.request(effect.clone())).await,
        }
        Ok(())
    }

    async fn list_in_pages(&self, prefix: &str) -> Result<Vec<String>> {
        let mut names: Vec<String> = Vec::new();
        loop {
            let number = self.number;
            let prefix = prefix.to_owned();
            let after = names.last().cloned().unwrap_or_default();
            let read_page = move |state: &mut EnvironmentState| {
                let direct =
                    state.names_in(number, &prefix).map(|name| name.split_inclusive('/').next().unwrap_or(name));
                let mut page: Vec<&str> = direct.filter(|name| **name > *after).collect();
                page.dedup();
                page.into_iter().take(NAMES_PER_PAGE).map(String::from).collect::<Vec<_>>()
            };
            let page = self.retry_policy().retry(|| self.request(read_page.clone())).await?;
            let is_last = page.len() < NAMES_PER_PAGE;
            names.extend(page);
            if is_last {
                return Ok(names);
            }
        }
    }
}

#[async_trait]
impl Store for SimulatedStore {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        // The body is copied because the caller's buffer must return to its pool.
        let body = Bytes::copy_from_slice(&body);
        if self.environment.bug == Some(Bug::AcknowledgeBeforeTheIndexWrite) && key.ends_with(".live") {
            let store = Self { environment: self.environment.clone(), crashed: self.crashed.clone(), ..*self };
            let key = key.to_owned();
            tokio::spawn(async move { store.write(&key, Some(body)).await });
            return Ok(());
        }
        self.write(key, Some(body)).await
    }

    async fn put_new(&self, key: &str, body: Bytes) -> Result<()> {
        self.put(key, body).await
    }

    async fn put_parts(&self, key: &str, parts: Chunks<'_>) -> Result<()> {
        self.put(key, parts.try_collect::<Vec<_>>().await?.concat().into()).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Download> {
        let number = self.number;
        let name = key.to_owned();
        let found = self.request(move |state| state.stores[number].get(&name).cloned()).await?;
        let StoredObject { body: object, modified_ms } =
            found.ok_or_else(|| Error::new(Kind::NotFound, format!("no such key as {key}")))?;
        let clamp = |position: u64| position.min(object.len() as u64) as usize;
        let mut body = range.map_or(object.clone(), |range| object.slice(clamp(range.start)..clamp(range.end)));
        let odds = self.environment.state.lock().fault_odds;
        if odds > 0 && one_in(odds * 4) {
            body.truncate(body.len() / 2);
        }
        Ok(Download {
            object_size: object.len() as u64,
            modified_ms: Some(if self.environment.bug == Some(Bug::StoreBackdatesObjects) { 0 } else { modified_ms }),
            body: stream::iter([Ok(body)]).boxed(),
        })
    }

    async fn list_each(&self, prefix: &str, filter: Filter<'_>, take: NameVisitor<'_>) -> Result<()> {
        let has_faults = self.environment.state.lock().fault_odds > 0;
        if self.environment.bug == Some(Bug::FailedListingIsEmpty) && has_faults && one_in(2) {
            return Ok(());
        }
        self.list_in_pages(prefix).await?.iter().for_each(|name| filter.visit_if_selected(name, take));
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.write(key, None).await
    }

    fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy::new(Duration::from_secs(10))
    }
}

impl fmt::Display for SimulatedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "store{}", self.number)
    }
}
