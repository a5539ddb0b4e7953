//! Sets up logging to standard error, with secrets redacted.

use std::io::{self, IsTerminal, Write};

use clap::ValueEnum;
use coldlog_common::redact;
use coldlog_store::{is_safe_to_log, route_library_logs};
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, fmt, layer::SubscriberExt};

/// The values of `--log-format`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    /// Plain text
    Text,
    /// One JSON object per line
    Json,
}

/// Standard error, with the secrets in URLs redacted. The subscriber writes each event in one call, so a URL is never
/// split between two writes.
struct RedactedStderr;

impl Write for RedactedStderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(redact::text(&String::from_utf8_lossy(event)).as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Installs the global subscriber. `default_filter` applies unless `RUST_LOG` is set.
pub fn start(format: LogFormat, default_filter: &str) {
    let lines = fmt::layer().with_writer(|| RedactedStderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    let subscriber = tracing_subscriber::registry().with(lines).with(filter).with(filter_fn(is_safe_to_log));
    if tracing::subscriber::set_global_default(subscriber).is_ok() {
        route_library_logs();
    }
    if format == LogFormat::Json {
        super::output::log_notes();
    }
}
