//! Bounded waits. The bound only turns a hang into a failure, so it is far above what any step takes.

use std::time::Duration;

use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(120);

pub async fn bounded<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    bounded(what, async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// Drops a call at the given moment, as a caller that gives up does. It must still be running then.
pub async fn abandon<T>(call: impl Future<Output = T>, moment: impl Future<Output = ()>) {
    tokio::select! {
        _ = call => panic!("the call ended before it could be abandoned"),
        () = moment => {}
    }
}
