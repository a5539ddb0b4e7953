//! The Unix signals that the long-running commands handle.

use coldlog_common::error::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals of a server: `serve`, `replay`, `mirror` or `backup`.
pub struct ServerSignals {
    pub shutdown: ShutdownSignals,
    /// SIGHUP, which requests a reload of the configuration file.
    pub hangup: Signal,
}

/// SIGTERM and SIGINT, which request a clean shutdown.
pub struct ShutdownSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl ServerSignals {
    /// Installs the handlers. Call it first, so that a signal during startup does not kill the process.
    pub fn install() -> Result<Self> {
        Ok(Self { shutdown: ShutdownSignals::install()?, hangup: signal(SignalKind::hangup())? })
    }
}

impl ShutdownSignals {
    /// Installs the handlers for SIGTERM and SIGINT only.
    pub fn install() -> Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for the next SIGTERM or SIGINT.
    pub async fn wait(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// Waits for the next SIGINT.
    pub async fn wait_for_interrupt(&mut self) {
        self.interrupt.recv().await;
    }

    /// Returns a token that is cancelled by the next SIGTERM or SIGINT.
    pub fn into_token(mut self) -> tokio_util::sync::CancellationToken {
        let token = tokio_util::sync::CancellationToken::new();
        let cancelled_by_signal = token.clone();
        tokio::spawn(async move {
            self.wait().await;
            cancelled_by_signal.cancel();
        });
        token
    }
}
