//! Waits with a timeout. The timeout only turns a hang into a failure, so it is far longer than any step takes.

use std::time::Duration;

use tokio::time::{sleep, timeout};

const WAIT_LIMIT: Duration = Duration::from_secs(120);

/// Awaits `work`, and panics with `what` in the message if it times out.
pub async fn with_timeout<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(WAIT_LIMIT, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls `condition` until it is true, and panics with `what` in the message if that times out.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    with_timeout(what, async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// Drops `call` when `moment` completes, like a caller that gives up. Panics if the call finishes first.
pub async fn abandon<T>(call: impl Future<Output = T>, moment: impl Future<Output = ()>) {
    tokio::select! {
        _ = call => panic!("the call ended before it could be abandoned"),
        () = moment => {}
    }
}
