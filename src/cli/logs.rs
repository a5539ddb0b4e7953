//! The log, on standard error.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, Layer, filter::filter_fn, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::store::is_safe_to_log;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

/// `RUST_LOG` replaces the level.
pub fn start(format: LogFormat, level: &str) {
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let level = EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into());
    tracing_subscriber::registry().with(lines).with(level).with(filter_fn(is_safe_to_log)).init();
    if format == LogFormat::Json {
        super::output::log_notes();
    }
}
