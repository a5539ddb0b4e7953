//! The deadline and the retries of store requests. The SDKs' own are off.

use std::{future::Future, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};

use crate::{
    ambient,
    error::{Error, Result},
};

const RETRIES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Patience {
    timeout: Duration,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout }
    }

    pub async fn once<T>(self, request: impl Future<Output = Result<T>>) -> Result<T> {
        ambient::within(self.timeout, request).await
    }

    pub async fn retry<T, F: Future<Output = Result<T>>>(self, mut request: impl FnMut() -> F) -> Result<T> {
        (|| self.once(request()))
            .retry(self.pauses())
            .when(Error::is_transient)
            .notify(|error, pause| tracing::debug!(%error, ?pause, "trying a store request again"))
            .await
    }

    pub fn pauses(self) -> impl Iterator<Item = Duration> + Send + Sync + Unpin {
        ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_factor(3.0)
            .with_max_times(RETRIES)
            .with_jitter()
            .with_jitter_seed(ambient::random())
            .build()
    }
}
