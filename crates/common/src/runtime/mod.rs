//! Access to the wall clock, random numbers and background threads. It is in one place so that the simulation tests can
//! replace all three.

use crate::error::Error;
#[cfg(feature = "test-support")]
pub mod simulated;

use std::{
    future::Future,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::error::{Kind, Result};

/// Returns the current time in milliseconds since the Unix epoch.
pub fn now_ms() -> i64 {
    #[cfg(feature = "test-support")]
    if let Some(now) = simulated::now_ms() {
        return now;
    }
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Returns a random number. It is not meant for keys or nonces.
pub fn random() -> u64 {
    #[cfg(feature = "test-support")]
    if let Some(random) = simulated::random() {
        return random;
    }
    rand::random()
}

/// Runs file I/O or heavy computation off the async runtime.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    #[cfg(feature = "test-support")]
    if simulated::is_simulated() {
        return work();
    }
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(Kind::Unavailable, error))?
}

/// Runs `work` in its own task, so that it continues if the caller is cancelled.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|error| Error::new(Kind::Unavailable, error))?
}

/// Runs a task that the process cannot do without. If it panics, the process exits, so that its supervisor restarts it.
pub fn spawn_essential(name: &'static str, task: impl Future<Output: Send> + Send + 'static) {
    let task = tokio::spawn(async { drop(task.await) });
    tokio::spawn(async move {
        if let Err(error) = task.await
            && error.is_panic()
        {
            tracing::error!(%error, "exiting because the {name} task failed; restart coldlog, and report this bug");
            std::process::exit(1);
        }
    });
}

/// Runs `work` with a deadline. The timeout error names the store requests that are slow at that moment.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = std::pin::pin!(tokio::time::timeout(limit, work));
    work.as_mut().await.unwrap_or_else(|_| Err(crate::slow_requests::timed_out(limit)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The test runs itself again in a child process, which is the one that exits.
    #[tokio::test]
    async fn a_panic_in_an_essential_task_ends_the_process() {
        const IS_CHILD: &str = "COLDLOG_TEST_PANICKING_CHILD";
        if std::env::var_os(IS_CHILD).is_some() {
            tracing_subscriber::fmt().with_writer(std::io::stderr).init();
            spawn_essential("heartbeat", async { panic!("a planted bug") });
            return tokio::time::sleep(Duration::from_secs(60)).await;
        }
        let mut child = tokio::process::Command::new(std::env::current_exe().unwrap());
        child.args(["a_panic_in_an_essential_task", "--nocapture"]).env(IS_CHILD, "1");
        let output = child.output().await.unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains("the heartbeat task failed"));
    }
}
